"""Round trips from vectors to explanations and back, and their summary metrics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from jaxtyping import Float
from numpy.typing import ArrayLike

from nla_jax.autoencoder.metrics import check_vectors, convert_mse_to_fve, mse
from nla_jax.autoencoder.nla import NLA
from nla_jax.errors import InputError
from nla_jax.evaluation.ablations import compute_breakdown
from nla_jax.reporting.html import render_notebook_tables
from nla_jax.reporting.statistics import compute_bootstrap_interval, sample_negative_indices
from nla_jax.runtime import distributed
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.storage.chunk_cache import ChunkedMap
from nla_jax.storage.hashing import compute_digest

ROWS_PER_CHUNK = 512
MAX_NOTEBOOK_ROWS = 8
# A larger FVE gain over the frozen AR suggests a private code, and is reported as `parted`.
FROZEN_AR_GAP_THRESHOLD = 0.05

Row = dict[str, Any]


@dataclass(frozen=True)
class DecodingConfig:
    """The sampling arguments of `NLA.explain`."""

    DIGEST_NAME: ClassVar[str] = "Decoding"

    temperature: float = 0.0
    max_new_tokens: int | None = None
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Evaluation:
    """The metrics of a set, and each row's explanation and scores."""

    summary: dict[str, Any]
    rows: list[Row]

    def _repr_html_(self) -> str:
        metrics = {key: value for key, value in self.summary.items() if key != "breakdown"}
        for key, value in self.summary["breakdown"].items():
            metrics.setdefault(key, value)
        samples = [[row["explanation"], row["fve"]] for row in self.rows[:MAX_NOTEBOOK_ROWS]]
        return render_notebook_tables(
            [["Metric", "Value"], *([key, value] for key, value in metrics.items())],
            [["The first explanations", "FVE"], *samples],
        )


@contextmanager
def run_round_trips(
    nla: NLA,
    vectors: Float[np.ndarray, "B D"],
    decoding: DecodingConfig,
    variance: float | None,
    output: Path | None = None,
    negatives: Float[np.ndarray, "B D"] | None = None,
) -> Iterator[list[Row]]:
    """Explain each vector, and score the returned text if the NLA has an AR.

    Args:
        nla: An NLA with an AV.
        vectors: The activations.
        decoding: How explanations are sampled.
        variance: The denominator of FVE. With None, `fve` is None.
        output: The file that the caller writes. Finished chunks are cached beside it until the
            `with` block succeeds.
        negatives: An unrelated vector for each row. If given, rows also get `mse_shuffled` and,
            if there is a frozen AR, `mse_frozen_ar`.

    Yields:
        A row for each vector, with `explanation`, `closed`, `mse` and `fve`.
    """

    def explain_chunk(chunk: slice) -> pa.Table:
        explanations = nla.explain(vectors[chunk], **vars(decoding), first_row=chunk.start)
        texts = [explanation.text for explanation in explanations]
        columns: dict[str, Any] = {
            "explanation": texts,
            "closed": [explanation.closed for explanation in explanations],
        }
        if nla.has("ar"):
            predictions = nla.reconstruct(texts)
            columns["mse"] = mse(predictions, vectors[chunk])
        if negatives is not None:
            columns["mse_shuffled"] = mse(predictions, negatives[chunk])
            if nla.has("frozen_ar"):
                columns["mse_frozen_ar"] = mse(nla.reconstruct(texts, frozen=True), vectors[chunk])
        return pa.table(columns)

    inputs = [array.tobytes() for array in (vectors, negatives) if array is not None]
    job_key = compute_digest(nla.version, nla.runtime.dtype, decoding, *inputs)
    job_key = distributed.all_gather_object(job_key)[0]
    chunk_size = ROWS_PER_CHUNK * get_platform_profile(nla.runtime.mesh).decode_queue_factor
    chunks = ChunkedMap("explain", len(vectors), chunk_size, explain_chunk)
    with chunks.run_resumable(output, job_key, nla.runtime.mesh) as tables:
        rows = [row for table in tables for row in table.to_pylist()]
        for row in rows:
            row["fve"] = compute_row_fve(row.setdefault("mse", None), variance)
        yield rows


def compute_row_fve(error: float | None, variance: float | None) -> float | None:
    """Convert one MSE to FVE. The result is None if either argument is."""
    return float(convert_mse_to_fve(error, variance)) if variance and error is not None else None


def evaluate(
    nla: NLA,
    vectors: ArrayLike,
    documents: Sequence[str] | None = None,
    contexts: Sequence[str] | None = None,
    *,
    limit: int | None = None,
    variance: float | None = None,
    variance_source: str = "given",
    decoding: DecodingConfig = DecodingConfig(),
    output: Path | None = None,
) -> Evaluation:
    """Measure the round-trip FVE of a set of activations, with its controls and ablations.

    Args:
        nla: An NLA with an AV and an AR.
        vectors: The activations, `[B, D]`.
        documents: Each row's document id, for the bootstrap. Default: one document for each row.
        contexts: The text up to and including each vector's token.
        limit: Score only this many first rows.
        variance: The denominator of FVE. Default: that of all `vectors`, whatever the limit.
        variance_source: A description of a given `variance`, for the summary.
        decoding: How explanations are sampled. Its seed also seeds the controls.
        output: The file that the caller writes, beside which finished chunks are cached.

    Returns:
        The summary and rows that `nla eval` reports.

    Raises:
        InputError: If there are no rows, a vector is invalid, or the lengths differ.
    """
    nla.require("av", "ar")
    vectors = check_vectors(vectors, nla.width)
    for name, values in (("document names", documents), ("contexts", contexts)):
        if values is not None and len(values) != len(vectors):
            raise InputError(f"there are {len(values)} {name} for {len(vectors)} vectors")
    if not len(vectors) or (limit is not None and limit < 1):
        raise InputError("there are no rows to evaluate")
    variance, variance_source = nla.resolve_variance(vectors, variance, variance_source)

    rng = np.random.default_rng(decoding.seed)
    document_ids = np.arange(len(vectors)) if documents is None else np.asarray(documents)
    groups = np.unique(document_ids, return_inverse=True)[1]
    negatives = vectors[sample_negative_indices(groups, rng)[:limit]]
    with run_round_trips(nla, vectors[:limit], decoding, variance, output, negatives) as rows:
        texts = [row["explanation"] for row in rows]
        breakdown = compute_breakdown(nla, vectors, texts, contexts, variance)
    groups = np.unique(groups[:limit], return_inverse=True)[1]

    errors = np.array([row["mse"] for row in rows])
    fve = float(convert_mse_to_fve(errors.mean(), variance))
    frozen_fve = _compute_mean_fve(rows, "mse_frozen_ar", variance)
    shuffled_fve = _compute_mean_fve(rows, "mse_shuffled", variance)
    closed_rows = [row for row in rows if row["closed"]]
    summary = {
        "fve": fve,
        "fve_interval": compute_bootstrap_interval(
            convert_mse_to_fve(errors, variance), groups, rng
        ),
        "fve_closed_only": _compute_mean_fve(closed_rows, "mse", variance),
        "fve_shuffled": shuffled_fve if len(vectors) > 1 else None,
        "fve_frozen_ar": frozen_fve,
        "parted": None if frozen_fve is None else fve > frozen_fve + FROZEN_AR_GAP_THRESHOLD,
        "closed_rate": len(closed_rows) / len(rows),
        "mse": float(errors.mean()),
        "rows": len(rows),
        "documents": int(groups.max()) + 1,
        "variance": variance,
        "variance_source": variance_source,
        "approximate": nla.description.approximate,
        "breakdown": breakdown,
    }
    return Evaluation(summary, rows)


def _compute_mean_fve(rows: Sequence[Row], column: str, variance: float) -> float | None:
    errors = [row[column] for row in rows if column in row]
    return float(convert_mse_to_fve(np.mean(errors), variance)) if errors else None
