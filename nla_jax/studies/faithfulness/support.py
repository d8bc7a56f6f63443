"""The fraction of an explanation's sentences that its passage supports, and gold texts' FVE."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, TypedDict

import numpy as np
from jaxtyping import Float

from nla_jax.autoencoder.metrics import MIN_VARIANCE, convert_mse_to_fve, mse, normalize_rows
from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.native import load_sft_checkpoint
from nla_jax.checkpoints.prompts import check_template
from nla_jax.data.eval_vectors import read_vectors
from nla_jax.errors import InputError
from nla_jax.llm.client import LLMClient
from nla_jax.reporting.plots import Chart
from nla_jax.reporting.statistics import compute_percentile_interval, run_bootstrap
from nla_jax.reporting.tables import build_chart_table
from nla_jax.storage.hashing import compute_digest
from nla_jax.studies import eval_data
from nla_jax.studies.activation_study import (
    ActivationConfig,
    ActivationStudy,
    ActivationTrial,
    EvalSet,
    load_eval_set,
)
from nla_jax.studies.aggregation import (
    NUM_BOOTSTRAP_SAMPLES,
    GroupStats,
    aggregate_by,
    compute_clustered_mean,
    get_unique_values,
    make_panel,
)
from nla_jax.studies.base import (
    NUM_EXAMPLES,
    Example,
    ExplanationFields,
    Job,
    Plan,
    Record,
    StudyOutputs,
    StudyResults,
    format_judge_note,
    get_explanation_fields,
    make_llm_client,
)
from nla_jax.studies.faithfulness.passages import read_gcg_results, read_gold
from nla_jax.studies.faithfulness.sentences import (
    JUDGE_PROMPT,
    LABELS,
    JudgeRequest,
    LabelledSentence,
    label_sentences,
    remap_spans,
    split_sentences,
)
from nla_jax.studies.model_pool import check_same_activation_space, iterate_and_release

PARAGRAPHS_BY_SCOPE = {"all sentences": np.inf, "first two paragraphs": 2}
AV = "AV"
GOLD = "gold"
GOLD_GAP = "gold less AV"
LOCAL_JUDGE_MAX_TOKENS = 8

# The texts of one trial by name, each with the GCG changes that made it from the first.
NamedTexts = Mapping[str, tuple[str, Sequence[Record]]]


class SupportConfig(ActivationConfig):
    gold: str | None = None  # a table of `text` and `explanation`, instead of a corpus
    gcg: str | None = None  # the rows of `nla gcg`; `vectors` must be the file that it searched
    judge: str | None = None  # None: the base model
    judge_prompt: str = JUDGE_PROMPT


class ReconstructionError(TypedDict):
    pair: str  # the name of the NLA
    text: str  # the source of the explanation
    mse: float


class JudgedFields(TypedDict):
    judged: dict[str, list[LabelledSentence]]  # by the name of the text


class SupportResult(ExplanationFields, JudgedFields):
    mse: list[ReconstructionError]


class SupportRow(ActivationTrial, SupportResult):
    """With `gcg`, the only result field is `judged`."""


class SupportStudy(ActivationStudy[SupportConfig, SupportRow]):
    config_class: ClassVar = SupportConfig
    max_nlas: ClassVar = 2  # the second is the SFT checkpoint, for an NLA without a run
    required_components: ClassVar = ()
    trials_per_chunk: ClassVar = 32
    published_preset: ClassVar = {"explanation_tokens": 256}

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[SupportRow]:
        config = self.config
        check_template(config.judge_prompt, "judge_prompt", "passage", "explanation", "sentence")
        is_local = (config.judge or "local:").startswith("local:")
        defaults = {"max_tokens": LOCAL_JUDGE_MAX_TOKENS} if is_local else {}
        judge = make_llm_client(config.judge, "judge", nlas[0], **defaults)
        if config.gold and (config.corpus or config.vectors or config.gcg):
            raise InputError("gold has the passages; do not combine it with corpus, vectors or gcg")
        if config.gcg:
            job = self._make_gcg_job(Path(config.gcg), nlas[0], judge)
            return Plan([job], lambda _: {"judge": judge.config.model, "fve": []})
        nlas_by_stage = _get_nlas_by_stage(nlas)
        stage_nlas = list(nlas_by_stage.values())
        eval_set, gold_texts = self._load_passages(stage_nlas[::-1], cache_directory)
        control_indices = eval_set.sample_control_indices(config.seed)
        contexts = eval_set.require_contexts()

        def run_trials(indices: Sequence[int]) -> list[SupportResult]:
            vectors = eval_set.vectors[list(indices)]
            control_vectors = eval_set.vectors[control_indices[list(indices)]]
            explanations_by_stage = []
            errors = {}
            for stage, nla in zip(nlas_by_stage, iterate_and_release(stage_nlas), strict=True):
                explanations_by_stage.append(self.explain(nla, vectors))
                texts = {AV: [explanation.text for explanation in explanations_by_stage[-1]]}
                if gold_texts:
                    texts[GOLD] = [gold_texts[index] for index in indices]
                for source, batch in texts.items():
                    predictions = nla.reconstruct(batch)
                    errors[stage, source] = mse(predictions, vectors)
                    errors[stage, f"{source}, mismatched"] = mse(predictions, control_vectors)
            # Only the texts of the last stage are judged.
            named_texts = [
                {source: (batch[offset], ()) for source, batch in texts.items()}
                for offset in range(len(indices))
            ]
            judged = self._judge_texts(judge, [contexts[index] for index in indices], named_texts)
            return [
                {
                    **get_explanation_fields(explanations),
                    "judged": judged[offset],
                    "mse": [
                        {"pair": stage, "text": source, "mse": values[offset]}
                        for (stage, source), values in errors.items()
                    ],
                }
                for offset, explanations in enumerate(zip(*explanations_by_stage, strict=True))
            ]

        def fit_intervals(rows: Sequence[SupportRow]) -> Record:
            return {"judge": judge.config.model, "fve": self._compute_fve_stats(rows, eval_set)}

        return Plan([eval_set.make_job(stage_nlas, run_trials, gold_texts)], fit_intervals)

    def _load_passages(
        self, nlas: Sequence[NLA], cache_directory: Path
    ) -> tuple[EvalSet, list[str]]:
        """Return the activations, and their gold explanations if `gold` is set."""
        config = self.config
        if not config.gold:
            return load_eval_set(config, nlas, cache_directory), []
        check_same_activation_space(nlas)
        positions, gold_texts = read_gold(config.gold, nlas, config.min_position, config.seed)
        dataset = eval_data.extract_cached(nlas[0], positions, cache_directory)
        return EvalSet.from_dataset(nlas[0], dataset, config.variance), gold_texts

    def _make_gcg_job(self, results_path: Path, nla: NLA, judge: LLMClient) -> Job:
        if not self.config.vectors:
            raise InputError("gcg requires vectors, the parquet file that was searched")
        dataset = read_vectors(nla, Path(self.config.vectors), with_contexts=True)
        searches_by_row = read_gcg_results(results_path, dataset)
        eval_set = EvalSet.from_dataset(nla, dataset.take(list(searches_by_row)), 1.0)
        contexts = eval_set.require_contexts()
        named_texts: list[NamedTexts] = [
            {
                "before GCG": (searches[0]["original"], ()),
                **{
                    f"GCG, beta {search['beta']:g}": (search["optimized"], search["changes"])
                    for search in searches
                },
            }
            for searches in searches_by_row.values()
        ]

        def run_trials(indices: Sequence[int]) -> list[JudgedFields]:
            passages = [contexts[index] for index in indices]
            judged = self._judge_texts(judge, passages, [named_texts[index] for index in indices])
            return [{"judged": sentences} for sentences in judged]

        job = eval_set.make_job([], run_trials)
        trials = [
            {**trial, "texts": compute_digest(texts)}
            for trial, texts in zip(job.trials, named_texts, strict=True)
        ]
        return replace(job, version=compute_digest(dataset.vectors.tobytes()), trials=trials)

    def _judge_texts(
        self, judge: LLMClient, passages: Sequence[str], named_texts: Sequence[NamedTexts]
    ) -> list[dict[str, list[LabelledSentence]]]:
        """Label every text. One with GCG changes is split at the same tokens as its original."""
        requests = []
        for passage, texts in zip(passages, named_texts, strict=True):
            original, _ = next(iter(texts.values()))
            for text, changes in texts.values():
                spans = remap_spans(split_sentences(original), changes) if changes else None
                requests.append(JudgeRequest(passage, text, spans or split_sentences(text)))
        labelled = iter(label_sentences(judge, self.config.judge_prompt, requests))
        return [{name: next(labelled) for name in texts} for texts in named_texts]

    def _compute_fve_stats(self, rows: Sequence[SupportRow], eval_set: EvalSet) -> GroupStats:
        errors = np.array([[entry["mse"] for entry in row["mse"]] for row in rows])
        samples = bootstrap_fves(
            errors, eval_set.vectors, eval_set.documents, self.config.seed, self.config.variance
        )
        means = convert_mse_to_fve(errors.mean(0), eval_set.variance)
        estimates = {
            (entry["pair"], entry["text"]): (means[column], samples[:, column])
            for column, entry in enumerate(rows[0]["mse"])
        }
        for stage in [stage for stage, source in estimates if source == GOLD]:
            gold_mean, gold_samples = estimates[stage, GOLD]
            av_mean, av_samples = estimates[stage, AV]
            estimates[stage, GOLD_GAP] = gold_mean - av_mean, gold_samples - av_samples
        return [
            {
                "pair": stage,
                "arm": source,
                "fve": mean,
                "interval": _compute_interval_if_varying(fves),
                "n": len(rows),
            }
            for (stage, source), (mean, fves) in estimates.items()
        ]

    def summarize(self, outputs: StudyOutputs[SupportRow]) -> StudyResults:
        rows = outputs.rows
        fitted = outputs.require_fitted()
        sentences = [
            (row["doc_id"], name, sentence)
            for row in rows
            for name, labelled in row["judged"].items()
            for sentence in labelled
        ]
        records = (
            {
                "doc_id": doc_id,
                "scope": scope,
                "text": name,
                "arm": label,
                "correct": sentence["label"] == label,
            }
            for scope, num_paragraphs in PARAGRAPHS_BY_SCOPE.items()
            for label in LABELS
            for doc_id, name, sentence in sentences
            if sentence["label"] and sentence["paragraph"] < num_paragraphs
        )
        compute_stats = partial(compute_clustered_mean, cluster_key="doc_id", seed=self.config.seed)
        rates = aggregate_by(records, ("scope", "text", "arm"), compute_stats)
        names = list(dict.fromkeys(name for row in rows for name in row["judged"]))
        panels = [
            make_panel(rates, scope, "text", names, LABELS, scope=scope)
            for scope in PARAGRAPHS_BY_SCOPE
        ]
        charts = {"support": Chart("sentences", panels, num_columns=2, is_rate=True)}
        tables = {"support": build_chart_table(charts["support"])}
        if fve_stats := fitted["fve"]:
            stages = get_unique_values(fve_stats, "pair")
            sources = get_unique_values(fve_stats, "arm")
            plotted = [source for source in sources if source != GOLD_GAP]
            charts["fve"] = Chart("FVE", [make_panel(fve_stats, "", "pair", stages, plotted)])
            table_panel = make_panel(fve_stats, "FVE", "pair", stages, sources)
            tables["fve"] = build_chart_table(Chart("", [table_panel]))
        num_unparsed = sum(not sentence["label"] for _, _, sentence in sentences)
        return StudyResults(
            {"support": rates, "fve": fve_stats, "unparsed": num_unparsed},
            tables,
            charts,
            [format_judge_note(fitted["judge"], num_unparsed, len(sentences))],
            list(map(_build_example, rows[:NUM_EXAMPLES])),
        )


def bootstrap_fves(
    errors: Float[np.ndarray, "R C"],
    vectors: Float[np.ndarray, "B D"],
    document_ids: Sequence[str],
    seed: int,
    variance: float | None = None,
) -> Float[np.ndarray, "samples C"]:
    """Resample documents, and compute every column's FVE on the same samples.

    Args:
        errors: The MSEs of the first R rows, under C conditions.
        vectors: All rows.
        document_ids: The document of each row.
        seed: Seeds the bootstrap.
        variance: The FVE denominator. If None, each sample uses its own.

    Returns:
        The FVEs of the samples for which they are defined; none if `errors` span one document.
    """
    unique_ids, groups = np.unique(document_ids, return_inverse=True)
    num_documents = len(unique_ids)
    error_sums = np.zeros((num_documents, errors.shape[1]))
    np.add.at(error_sums, groups[: len(errors)], errors)
    vector_sums = np.zeros((num_documents, vectors.shape[1]))
    np.add.at(vector_sums, groups, normalize_rows(vectors))
    row_counts = np.bincount(groups)
    scored_counts = np.bincount(groups[: len(errors)], minlength=num_documents)
    if np.count_nonzero(scored_counts) < 2:
        return np.empty((0, errors.shape[1]))

    def compute_fves(weights: Float[np.ndarray, "S G"]) -> Float[np.ndarray, "_ C"]:
        if variance:
            variances = np.full(len(weights), variance)
        else:
            means = weights @ vector_sums / (weights @ row_counts)[:, None]
            variances = 1 - np.square(means).sum(1)
        num_scored = weights @ scored_counts
        is_defined = (num_scored > 0) & (variances > MIN_VARIANCE)
        return 1 - weights[is_defined] @ error_sums / (num_scored * variances)[is_defined, None]

    rng = np.random.default_rng(seed)
    return run_bootstrap(compute_fves, num_documents, rng, NUM_BOOTSTRAP_SAMPLES)


def _compute_interval_if_varying(samples: Float[np.ndarray, " samples"]) -> list[float] | None:
    return compute_percentile_interval(samples) if len(set(samples.round(12))) > 1 else None


def _get_nlas_by_stage(nlas: Sequence[NLA]) -> dict[str, NLA]:
    """Return the SFT checkpoint, if there is one, and then the final NLA."""
    for nla in nlas:
        nla.require("av", "ar")
    final = nlas[0]
    if len(nlas) > 1:
        return {"SFT": nlas[1], "RL": final}
    run = final.run_directory
    if run and final.has("frozen_ar") and (run / "av_sft").exists() and (run / "ar_sft").exists():
        sft_checkpoint = load_sft_checkpoint(run, final.checkpoint.opened_base)
        return {"SFT": NLA(sft_checkpoint, final.runtime), "RL": final}
    return {"the NLA": final}


def _build_example(row: SupportRow) -> Example:
    lines = [
        [name, sentence["text"], sentence["label"] or f"did not parse: {sentence['reply']}"]
        for name, sentences in row["judged"].items()
        for sentence in sentences
    ]
    return Example("", row["context"], [["Text", "Sentence", "The judge's label"], *lines])


STUDY = SupportStudy
