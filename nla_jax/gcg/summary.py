"""Aggregate metrics of a set of GCG rows."""

from collections.abc import Sequence
from typing import Any

from nla_jax.reporting.statistics import compute_mean_and_error, compute_paired_difference
from nla_jax.storage.result_log import Row


def summarize_rows(rows: Sequence[Row], seed: int) -> dict[str, Any]:
    """Aggregate `rows`, one per vector and beta, by beta. `seed` seeds the bootstrap."""
    betas = dict.fromkeys(row["beta"] for row in rows)
    rows_by_beta = {
        beta: [row for row in rows if row["beta"] == beta and not row["error"]] for beta in betas
    }
    first_beta_rows = next(iter(rows_by_beta.values()))
    return {
        "rows": len(first_beta_rows),
        "rows_not_searched": len(rows) // len(betas) - len(first_beta_rows),
        "unedited": _compute_means(
            first_beta_rows, fve="fve_before", nll_av="nll_av_before", nll_plain="nll_plain_before"
        ),
        "betas": [
            {"beta": beta, **_summarize_beta(beta_rows, seed)}
            for beta, beta_rows in rows_by_beta.items()
        ],
    }


def _summarize_beta(rows: Sequence[Row], seed: int) -> dict[str, Any]:
    def compute_gain(key: str, baseline_key: str) -> dict[str, Any] | None:
        gains = [row[key] - row[baseline_key] for row in rows if key in row and baseline_key in row]
        return compute_paired_difference(gains, seed)

    keys = {"fve": "fve_after", "nll_av": "nll_av_after", "nll_plain": "nll_plain_after"}
    keys |= {name: name for name in ("fve_control", "edits", "search_gap", "stable")}
    return _compute_means(rows, **keys) | {
        "gain": compute_gain("fve_after", "fve_before"),
        "control_gain": compute_gain("fve_control", "fve_before"),
        "gain_over_control": compute_gain("fve_after", "fve_control"),
    }


def _compute_means(rows: Sequence[Row], **row_keys: str) -> dict[str, Any]:
    return {
        name: compute_mean_and_error([row[key] for row in rows if row.get(key) is not None])
        for name, key in row_keys.items()
    }
