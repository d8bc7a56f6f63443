"""Running GCG on a set of rows: initial texts, batching, multiple processes, and resuming."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from nla_jax.arithmetic import round_up
from nla_jax.autoencoder.metrics import check_vectors
from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.prompts import split_template
from nla_jax.errors import InputError
from nla_jax.evaluation.likelihood import append_open_tag
from nla_jax.gcg.config import (
    MAX_TOKENS,
    WIDTH_STEP,
    GCGConfig,
    SearchConfig,
)
from nla_jax.gcg.losses import NLLLoss, ReconstructionLoss, TokenBatch
from nla_jax.gcg.results import SearchTask, add_controls, replay_steps, select_best_versions
from nla_jax.gcg.search import Searcher, run_search
from nla_jax.gcg.summary import summarize_rows
from nla_jax.gcg.token_filter import TokenFilter, build_token_filter
from nla_jax.inference.batching import pad_rows, pad_to
from nla_jax.progress import make_progress_bar
from nla_jax.runtime import distributed
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import (
    count_shards,
    get_local_rows,
    get_process_shards,
    replicate,
    shard_batch,
)
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.result_log import ResultLog, Row, open_result_log

ROWS_PER_BLOCK = 256  # explained together, and then searched in order of length
ROW_ID_FIELDS = ("row", "beta")  # the fields that identify a row of the output
_NULL_RESULTS = dict.fromkeys(("optimized", "edits", "mse_before", "mse_after"))
_DEFAULTS = GCGConfig()


@dataclass(frozen=True)
class Optimization:
    """The result of `optimize`: aggregate metrics, and one row per vector and beta."""

    summary: dict[str, Any]
    rows: list[Row]


def optimize(
    nla: NLA,
    vectors: ArrayLike,
    texts: Sequence[str] | None = None,
    *,
    beta: float | Sequence[float] = _DEFAULTS.betas,
    steps: int = _DEFAULTS.budget.steps,
    candidates: int = _DEFAULTS.budget.candidates,
    top_k: int = _DEFAULTS.budget.top_k,
    seed: int = 0,
    variance: float | None = None,
    limit: int | None = None,
    controls: bool = True,
    batch_size: int | None = None,
    output: str | Path | None = None,
) -> Optimization:
    """Substitute tokens of each vector's explanation to minimize `MSE / variance + beta * NLL`.

    Args:
        nla: Needs an AR, and an AV unless `texts` is given and every beta is 0.
        vectors: The `[B, D]` target activations.
        texts: The initial explanations. Default: the AV's greedy ones.
        beta: The weight of the AV's mean NLL. Each value is a separate search.
        steps: The number of GCG steps.
        candidates: The number of substitutions that a step scores exactly.
        top_k: The number of tokens per position from which candidates are sampled.
        seed: Seeds the candidates, the controls and the bootstrap.
        variance: The FVE denominator. Default: that of all `vectors`.
        limit: Search only the first `limit` vectors.
        controls: Whether to add the random-edit control and the NLL fields.
        batch_size: The number of concurrent searches per shard. Default: by platform.
        output: A JSONL file that rows are appended to. Rows that it holds are not searched again.

    Returns:
        The summary and the rows.

    Raises:
        InputError: An argument is invalid, or `output` holds the results of other inputs.
    """
    values = {
        "betas": tuple(dict.fromkeys(np.ravel(beta).tolist())),
        "budget": {"steps": steps, "candidates": candidates, "top_k": top_k},
        "seed": seed,
        "controls": controls,
        "batch_size": batch_size,
    }
    config = GCGConfig.parse(values, "gcg")
    vectors = check_vectors(vectors, nla.width)
    nla.require("ar")
    if texts is None or any(config.betas):
        nla.require("av")
    if texts is not None:
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise InputError("texts must be a list of strings, one for each vector")
        if len(texts) != len(vectors):
            raise InputError(f"there are {len(texts)} texts for {len(vectors)} vectors")
        texts = [str(text) for text in texts]
    if not len(vectors) or (limit is not None and limit < 1):
        raise InputError(f"there are no rows to search: {len(vectors)} vectors, limit={limit}")
    variance, variance_source = nla.resolve_variance(vectors, variance)
    get_token_filter(nla)  # raises for an unsupported tokenizer, before any weights are loaded

    num_rows = len(vectors[:limit])
    with open_result_log(Path(output) if output else None, ROW_ID_FIELDS) as log:
        runner = _SearchRunner(nla, vectors, texts, config, variance, log)
        log.check(
            lambda row: runner.compute_row_key(row["row"]), "vectors, texts, settings, dtype or NLA"
        )
        runner.search_rows(num_rows)
        rows = [log[index, beta] for index in range(num_rows) for beta in config.betas]
    summary = summarize_rows(rows, seed) | {
        "variance": variance,
        "variance_source": variance_source,
    }
    return Optimization(summary | config.budget.model_dump(), rows)


@dataclass
class _SearchRunner:
    """Runs the searches that `log` lacks. Every process makes the same calls."""

    nla: NLA
    vectors: Float[np.ndarray, "B D"]
    texts: Sequence[str] | None
    config: GCGConfig
    variance: float
    log: ResultLog

    def __post_init__(self) -> None:
        nla = self.nla
        config = self.config.replace(betas=(), batch_size=None)  # these may change on resume
        digest = compute_digest(nla.version, nla.runtime.dtype, config, float(self.variance))
        self._digest = distributed.all_gather_object(digest)[0]
        self._mesh = nla.runtime.mesh

    def compute_row_key(self, index: int) -> str:
        """Digest every input of a row's results except beta."""
        text = None if self.texts is None else self.texts[index]
        return compute_digest(self._digest, index, self.vectors[index].tobytes(), text)

    def search_rows(self, num_rows: int) -> None:
        mesh = self._mesh
        pending_betas = {
            index: betas
            for index in range(num_rows)
            if (betas := [beta for beta in self.config.betas if (index, beta) not in self.log])
        }
        indices = list(pending_betas)
        searches_per_shard = self.config.batch_size or get_platform_profile(mesh).gcg_searches
        batch_size = searches_per_shard * count_shards(mesh, "batch")
        total = num_rows * len(self.config.betas)
        num_finished = total - sum(map(len, pending_betas.values()))
        with make_progress_bar("gcg", total, num_finished) as progress:
            for block_start in range(0, len(indices), ROWS_PER_BLOCK):
                texts = self._get_initial_texts(indices[block_start : block_start + ROWS_PER_BLOCK])
                tasks = self._make_tasks(texts, pending_betas)
                progress.update(sum(len(pending_betas[index]) for index in texts) - len(tasks))
                # A batch whose betas are all 0 skips the AV.
                tasks.sort(
                    key=lambda task: (_get_padded_length([task]), batch_size > 1 and task.beta > 0)
                )
                for start in range(0, len(tasks), batch_size):
                    distributed.stop_if_requested()
                    batch = tasks[start : start + batch_size]
                    self._search_batch(batch, batch_size)
                    progress.update(len(batch))

    def _get_initial_texts(self, indices: list[int]) -> dict[int, str]:
        if self.texts is not None:
            return {index: self.texts[index] for index in indices}
        texts = {row["row"]: row["original"] for row in self.log.rows}
        shards = get_process_shards(self._mesh)
        missing = [index for index in indices if index not in texts]
        local_indices = missing[shards.index :: shards.count]
        explanations = self.nla.explain(self.vectors[local_indices])
        local_texts = {
            index: explanation.text
            for index, explanation in zip(local_indices, explanations, strict=True)
        }
        for process_texts in distributed.all_gather_object(list(local_texts.items())):
            texts.update(process_texts)
        return {index: texts[index] for index in indices}

    def _make_tasks(self, texts: dict[int, str], betas: dict[int, list[float]]) -> list[SearchTask]:
        """Tokenize `texts`. One that cannot be searched is logged with an `error` instead."""
        av = self.nla.description.av
        av_prompt_length = len(av.prompt_ids) if av else 0
        ar_prompt_length = sum(map(len, encode_ar_template(self.nla)))
        context_length = self.nla.model_config.max_position_embeddings
        # Halved, since an edited text may encode to more tokens.
        max_length = min(
            MAX_TOKENS, (context_length - max(av_prompt_length, ar_prompt_length)) // 2
        )
        tasks = []
        failed_rows = []
        for index, text in texts.items():
            try:
                ids = self._encode_explanation(text, max_length)
            except InputError as error:
                results = _NULL_RESULTS | {"error": str(error)}
                failed_rows += [self._make_row(index, beta, text, results) for beta in betas[index]]
            else:
                tasks += [
                    SearchTask(index, beta, self.vectors[index], text, ids) for beta in betas[index]
                ]
        self.log.add(failed_rows if distributed.is_main_process() else [])
        return tasks

    def _encode_explanation(self, text: str, max_length: int) -> list[int]:
        ids = self.nla.tokenizer.encode(text)
        if not text.strip() or not ids:
            raise InputError("the explanation is empty")
        if len(ids) > max_length:
            raise InputError(f"the explanation has {len(ids)} tokens; the limit is {max_length}")
        return ids

    def _search_batch(self, batch: list[SearchTask], batch_size: int) -> None:
        nla = self.nla
        seed = self.config.seed
        shards = get_process_shards(self._mesh)
        local_indices = shards.get_row_indices(batch_size)
        local_size = len(local_indices)
        tasks = [batch[index] for index in local_indices if index < len(batch)]
        texts = TokenBatch(
            *pad_rows([task.ids for task in tasks], _get_padded_length(batch), local_size),  # type: ignore[arg-type]
            pad_to(self.vectors[[task.row for task in tasks]], local_size),  # type: ignore[arg-type]
        )
        betas = np.array([task.beta for task in tasks], np.float32)
        seeds = np.array([(seed, task.row) for task in tasks], np.uint32).reshape(-1, 2)
        inputs = (texts, pad_to(betas, local_size), pad_to(seeds, local_size))
        steps = run_search(self._searcher, *shard_batch(inputs, self._mesh))
        steps = get_local_rows(steps, self._mesh)
        # The arrays may have padding rows after those of `tasks`.
        versions = [
            replay_steps(nla, task, list(zip(columns, tokens, losses, strict=True)))
            for task, columns, tokens, losses in zip(
                tasks,
                steps.columns.tolist(),
                steps.tokens.tolist(),
                steps.losses.tolist(),
                strict=False,
            )
        ]
        results = select_best_versions(nla, tasks, versions, self.variance)
        if self.config.controls:
            is_allowed = np.asarray(get_token_filter(nla).round_trips)
            results = add_controls(nla, tasks, results, is_allowed, self.variance, seed)
        av_passes = steps.av_passes.sum(1).tolist()
        rows = [
            self._make_row(
                task.row, task.beta, task.text, result | {"av_passes": num_passes, "error": None}
            )
            for task, result, num_passes in zip(tasks, results, av_passes, strict=False)
        ]
        self.log.add(rows if shards.is_writer else [])

    def _make_row(self, index: int, beta: float, text: str, results: Row) -> Row:
        return {
            "row": index,
            "beta": beta,
            "original": text,
            **results,
            "vector": compute_digest(self.vectors[index].tobytes()),
            "key": self.compute_row_key(index),
        }

    @cached_property
    def _searcher(self) -> Searcher:
        return make_searcher(self.nla, self.variance, self.config.budget)


def _get_padded_length(tasks: Sequence[SearchTask]) -> int:
    return round_up(max(len(task.ids) for task in tasks), WIDTH_STEP)


def make_searcher(nla: NLA, variance: float, config: SearchConfig) -> Searcher:
    """Load the models and tables of a search onto the NLA's mesh.

    Args:
        nla: Provides the AR and, if it has one, the AV.
        variance: The denominator of the MSE.
        config: The numbers of steps and candidates.

    Returns:
        The first argument of `run_search`.
    """
    mesh = nla.runtime.mesh
    template_ids = [np.array(ids, np.int32) for ids in encode_ar_template(nla)]
    reconstruction_loss = ReconstructionLoss(
        nla.reconstructor, *replicate([*template_ids, np.float32(variance)], mesh)
    )
    nll_loss = NLLLoss(append_open_tag(nla)) if nla.has("av") else None
    return Searcher(reconstruction_loss, nll_loss, replicate(get_token_filter(nla), mesh), config)


def encode_ar_template(nla: NLA) -> tuple[list[int], list[int]]:
    """Return the ids of the AR prompt before and after the explanation."""
    ar = nla.description.ar
    assert ar is not None
    prefix, suffix = split_template(ar.template, "explanation")
    return nla.tokenizer.encode(prefix, ar.bos), nla.tokenizer.encode(suffix)


def get_token_filter(nla: NLA) -> TokenFilter:
    return build_token_filter(nla.tokenizer, nla.model_config.vocab_size)
