"""Means, rates and their 95% intervals. A statistic of no values is None, never zero."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

NUM_BOOTSTRAP_SAMPLES = 2000
# These bound the memory of one batch of bootstrap samples.
MAX_BATCH_SAMPLES = 500
MAX_BATCH_WEIGHTS = 2**20


def compute_mean_and_error(values: Sequence[float]) -> dict[str, Any] | None:
    """Return the `mean`, its standard error `se` (None for one value), and the count `n`."""
    if not values:
        return None
    error = float(np.std(values, ddof=1) / len(values) ** 0.5) if len(values) > 1 else None
    return {"mean": float(np.mean(values)), "se": error, "n": len(values)}


def compute_paired_difference(
    differences: Sequence[float], seed: int, groups: Sequence[Any] | None = None
) -> dict[str, Any] | None:
    """Average paired differences.

    Args:
        differences: One value per pair.
        seed: Seeds the bootstrap.
        groups: Pairs with equal labels are resampled together. Default: each pair on its own.

    Returns:
        The `mean` and its bootstrap `interval`, or None if there is no pair.
    """
    if not differences:
        return None
    labels = np.arange(len(differences)) if groups is None else groups
    indices = np.unique(labels, return_inverse=True)[1]
    rng = np.random.default_rng(seed)
    interval = compute_bootstrap_interval(np.array(differences), indices, rng)
    return {"mean": float(np.mean(differences)), "interval": interval}


def run_bootstrap(
    compute_statistic: Callable[[Float[np.ndarray, "S G"]], np.ndarray],
    num_groups: int,
    rng: np.random.Generator,
    num_samples: int,
) -> np.ndarray:
    """Resample groups with replacement, and evaluate a statistic on each sample.

    Args:
        compute_statistic: Takes the multiplicity of each group in each sample of a batch.
        num_groups: The number of groups, and of draws in a sample.
        rng: The source of the draws.
        num_samples: The number of bootstrap samples.

    Returns:
        The results of all batches, concatenated.
    """
    batch_size = max(1, min(MAX_BATCH_SAMPLES, MAX_BATCH_WEIGHTS // num_groups))
    results = []
    for start in range(0, num_samples, batch_size):
        draws = rng.integers(num_groups, size=(min(batch_size, num_samples - start), num_groups))
        flat_indices = draws + num_groups * np.arange(len(draws))[:, None]
        weights = np.bincount(flat_indices.ravel(), minlength=draws.size).reshape(draws.shape)
        results.append(compute_statistic(weights.astype(float)))
    return np.concatenate(results)


def compute_percentile_interval(samples: Float[np.ndarray, " S"]) -> list[float]:
    return np.percentile(samples, [2.5, 97.5]).tolist()


def compute_bootstrap_interval(
    values: Float[np.ndarray, " B"],
    groups: Int[np.ndarray, " B"],
    rng: np.random.Generator,
    num_samples: int = NUM_BOOTSTRAP_SAMPLES,
) -> list[float] | None:
    """Compute a cluster bootstrap interval for a mean.

    Args:
        values: One value per row.
        groups: Each row's group, numbered consecutively from 0.
        rng: The source of the draws.
        num_samples: The number of bootstrap samples.

    Returns:
        The lower and the upper bound, or None if there is only one group.
    """
    totals = np.bincount(groups, values)
    sizes = np.bincount(groups)
    return compute_ratio_interval(totals[:, None], sizes[:, None], rng, num_samples)


def compute_ratio_interval(
    totals: Float[np.ndarray, "G R"],
    sizes: Float[np.ndarray, "G R"],
    rng: np.random.Generator,
    num_samples: int,
) -> list[float] | None:
    """Compute a cluster bootstrap interval for the mean of R pooled ratios.

    Args:
        totals: Each group's contribution to the numerators.
        sizes: Each group's contribution to the denominators.
        rng: The source of the draws.
        num_samples: The number of bootstrap samples.

    Returns:
        The lower and the upper bound, or None if there is only one group.
    """
    if len(sizes) < 2:
        return None

    def compute_mean_ratios(weights: Float[np.ndarray, "S G"]) -> Float[np.ndarray, " S"]:
        return (weights @ totals / (weights @ sizes)).mean(1)

    samples = run_bootstrap(compute_mean_ratios, len(sizes), rng, num_samples)
    return compute_percentile_interval(samples)


def compute_wilson_interval(num_successes: int, num_trials: int) -> list[float]:
    from scipy.stats import binomtest

    return list(map(float, binomtest(num_successes, num_trials).proportion_ci(method="wilson")))


def compute_mcnemar_p_value(first: Sequence[bool], second: Sequence[bool]) -> float:
    """Return the exact two-sided p-value for equal rates of paired outcomes."""
    from scipy.stats import binomtest

    discordant = [left for left, right in zip(first, second, strict=True) if left != right]
    return float(binomtest(sum(discordant), len(discordant)).pvalue) if discordant else 1.0


def compute_binomial_tail(num_successes: int, num_trials: int, probability: float) -> float:
    """Return the probability of at least `num_successes` in `num_trials`."""
    from scipy.stats import binom

    return float(binom.sf(num_successes - 1, num_trials, probability))


def sample_negative_indices(
    groups: Int[np.ndarray, " B"], rng: np.random.Generator
) -> Int[np.ndarray, " B"]:
    """Pair each row with another; from another group, unless one has over half of the rows."""
    order = np.lexsort((rng.random(len(groups)), rng.permutation(groups.max() + 1)[groups]))
    partners = np.empty_like(order)
    partners[order] = np.roll(order, min(np.bincount(groups).max(), len(groups) // 2))
    return partners
