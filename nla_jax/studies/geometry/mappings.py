"""Regression between two activation spaces at several training set sizes."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nla_jax.analysis.mlp import fit_mlp
from nla_jax.analysis.paired_data import FitResult, RegressionData
from nla_jax.analysis.ridge import fit_kernel_ridge, fit_ridge
from nla_jax.data.activations import ActivationDataset
from nla_jax.progress import make_progress_bar
from nla_jax.runtime import distributed
from nla_jax.storage.files import read_json, write_json
from nla_jax.storage.hashing import compute_digest
from nla_jax.studies.activation_study import EvalSet

Method = Literal["ridge", "RBF", "MLP"]
NUM_EXTRAPOLATION_POINTS = 3
MAX_EXTRAPOLATED_SIZE = 1e12  # a curve that needs more pairs counts as flat


def get_nested_sizes(document_ids: Sequence[str], num_sizes: int) -> list[int]:
    """Return ascending prefix lengths that double up to all rows and span at least 2 documents."""
    sizes = (len(document_ids) >> shift for shift in reversed(range(num_sizes)))
    return [size for size in dict.fromkeys(sizes) if len(set(document_ids[:size])) > 1]


def fit_mappings(
    train_sets: Sequence[ActivationDataset],
    eval_sets: Sequence[EvalSet],
    methods: Sequence[Method],
    sizes: Sequence[int],
    seed: int,
    cache_directory: Path,
) -> list[dict[str, Any]]:
    """Fit every method at every size, and evaluate it.

    Args:
        train_sets: Row-aligned activations of the source and the target space.
        eval_sets: The same for evaluation.
        methods: The regression methods.
        sizes: The numbers of training rows.
        seed: Seeds the MLP's initialization and batch order.
        cache_directory: Stores each result, so that an interrupted sweep resumes.

    Returns:
        For each fit: `arm` (the method), `pairs` (the size), the selected `settings`,
        `validation_fve`, and `fves` with one entry per evaluation row.
    """
    train_source, train_target = train_sets
    eval_source, eval_target = eval_sets
    datasets: list[ActivationDataset | EvalSet] = [*train_sets, *eval_sets]
    digest = compute_digest(*(compute_digest(dataset.vectors.tobytes()) for dataset in datasets))
    results = []
    with make_progress_bar("mappings", len(sizes) * len(methods)) as progress:
        for size, method in product(sizes, methods):
            # Only the MLP is stochastic, and a cached MLP without a suffix has seed 0.
            suffix = f"-seed{seed}" if method == "MLP" and seed else ""
            path = cache_directory / f"{digest}-{method}-{size}{suffix}.json"
            if not path.exists():
                distributed.stop_if_requested()
                data = RegressionData.split(
                    train_source.vectors[:size],
                    train_target.vectors[:size],
                    (train_source.documents or ())[:size],
                )
                fit = _fit_method(method, data, seed)
                predictions = fit.predict(eval_source.vectors)
                result = {
                    "arm": method,
                    "pairs": size,
                    "settings": fit.settings,
                    "validation_fve": fit.validation_fve,
                    "fves": eval_target.compute_fves(predictions, range(len(predictions))),
                }
                write_json(path, result)
            results.append(read_json(path))
            progress.update()
    return results


def extrapolate_size(
    target_fve: float, sizes: Sequence[int], fves: Sequence[float]
) -> float | None:
    """Estimate a training set size from a line through log(1 - FVE) against log(size).

    Args:
        target_fve: The FVE to reach.
        sizes: Ascending training set sizes. The largest three are used.
        fves: The FVE at each size.

    Returns:
        The size at which the line reaches `target_fve`, or None if it does not.
    """
    if len(sizes) < 2 or max(target_fve, *fves) >= 1:
        return None
    largest = slice(-NUM_EXTRAPOLATION_POINTS, None)
    slope, intercept = np.polyfit(np.log(sizes[largest]), np.log1p(-np.array(fves[largest])), 1)
    log_size = (np.log1p(-target_fve) - intercept) / slope if slope < 0 else np.inf
    return float(np.exp(log_size)) if log_size < np.log(MAX_EXTRAPOLATED_SIZE) else None


def _fit_method(method: Method, data: RegressionData, seed: int) -> FitResult:
    if method == "MLP":
        return fit_mlp(data, seed)
    return fit_ridge(data) if method == "ridge" else fit_kernel_ridge(data)
