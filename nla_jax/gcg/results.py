"""Turning a search's steps into result rows, whose metrics are recomputed from text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from nla_jax.autoencoder.metrics import convert_mse_to_fve, mse
from nla_jax.autoencoder.nla import NLA
from nla_jax.evaluation.likelihood import compute_av_nll, compute_base_nll
from nla_jax.gcg.token_filter import NO_TOKEN
from nla_jax.storage.result_log import Row

NUM_UNSCORED_TOKENS = 8  # the base model has no context for the first tokens of a text


@dataclass(frozen=True)
class SearchTask:
    """One search: a row's vector and initial explanation, at one beta."""

    row: int
    beta: float
    vector: Float[np.ndarray, " D"]
    text: str
    ids: list[int]


@dataclass(frozen=True)
class ExplanationVersion:
    """An explanation at one step of a search."""

    ids: list[int]
    text: str
    search_loss: float | None  # computed from `ids` on the device. None for the initial text
    stable: bool  # whether `text` encodes to `ids`


def replay_steps(
    nla: NLA, task: SearchTask, steps: Sequence[tuple[int, int, float]]
) -> list[ExplanationVersion]:
    """Apply a search's substitutions on the host.

    Args:
        nla: Provides the tokenizer.
        task: The search.
        steps: The column, the new token (or `NO_TOKEN`) and the loss of each step.

    Returns:
        The initial version, and all from the last stable one on. Earlier ones cannot be better.
    """
    ids = task.ids
    versions: list[ExplanationVersion] = []
    for column, token_id, loss in steps:
        if token_id != NO_TOKEN:
            ids = [*ids[:column], token_id, *ids[column + 1 :]]
            text = nla.tokenizer.decode(ids, keep_special=True)
            version = ExplanationVersion(ids, text, loss, nla.tokenizer.encode(text) == ids)
            versions = [version] if version.stable else [*versions, version]
    return [ExplanationVersion(task.ids, task.text, None, True), *versions]


def select_best_versions(
    nla: NLA,
    tasks: Sequence[SearchTask],
    versions: Sequence[Sequence[ExplanationVersion]],
    variance: float,
) -> list[Row]:
    """Rescore every version from its text, and select each task's lowest loss.

    Args:
        nla: Provides the AR and, for beta above 0, the AV.
        tasks: The searches.
        versions: Each task's versions. The first is the initial text, so no result is worse.
        variance: The denominator of the MSE.

    Returns:
        The result fields of each task.
    """
    flat_tasks = [task for task, group in zip(tasks, versions, strict=True) for _ in group]
    texts = [version.text for group in versions for version in group]
    errors = _compute_errors(nla, flat_tasks, texts)
    losses = errors / variance
    if nla.has("av"):
        betas = np.array([task.beta for task in flat_tasks])
        indices = np.flatnonzero(betas)
        vectors = _stack_vectors(nla, flat_tasks)[indices]
        nlls = compute_av_nll(nla, vectors, [texts[index] for index in indices])
        losses[indices] += betas[indices] * nlls

    rows = []
    start = 0
    for task, group in zip(tasks, versions, strict=True):
        best_index = start + int(losses[start : start + len(group)].argmin())
        best = group[best_index - start]
        search_loss = losses[best_index] if best.search_loss is None else best.search_loss
        rows.append(
            {
                "optimized": best.text,
                "edits": sum(old != new for old, new in zip(task.ids, best.ids, strict=True)),
                **_make_score_fields("before", errors[start], variance),
                **_make_score_fields("after", errors[best_index], variance),
                "loss_before": float(losses[start]),
                "loss_after": float(losses[best_index]),
                "search_gap": float(losses[best_index] - search_loss),
                "stable": best.stable,
                "changes": _list_changes(nla, task.ids, best.ids),
            }
        )
        start += len(group)
    return rows


def add_controls(
    nla: NLA,
    tasks: Sequence[SearchTask],
    rows: Sequence[Row],
    is_allowed: Bool[np.ndarray, " V"],
    variance: float,
    seed: int,
) -> list[Row]:
    """Add a control with as many random edits as the search made, and the texts' NLLs.

    Args:
        nla: NLLs are None for a model that it lacks.
        tasks: The searches.
        rows: The result of `select_best_versions`.
        is_allowed: The tokens that a random edit may insert.
        variance: The FVE denominator.
        seed: Seeds the random edits.

    Returns:
        Copies of `rows` with the additional fields.
    """
    controls = [
        _apply_random_edits(nla, task, row["edits"], is_allowed, seed)
        for task, row in zip(tasks, rows, strict=True)
    ]
    errors = _compute_errors(nla, tasks, controls)
    texts = [task.text for task in tasks] + [row["optimized"] for row in rows]
    nlls = {name: np.full(len(texts), np.nan) for name in ("av", "plain")}
    if nla.has("av"):
        nlls["av"] = compute_av_nll(nla, _stack_vectors(nla, [*tasks, *tasks]), texts)
    if nla.has_base:
        nlls["plain"] = compute_base_nll(nla.base_model, nla.runtime, texts, NUM_UNSCORED_TOKENS)
    return [
        row
        | {"control": controls[index]}
        | _make_score_fields(
            "control", errors[index] if row["edits"] else row["mse_before"], variance
        )
        | {
            f"nll_{name}_{suffix}": None if np.isnan(nll) else float(nll)
            for name, values in nlls.items()
            for suffix, nll in (("before", values[index]), ("after", values[len(rows) + index]))
        }
        for index, row in enumerate(rows)
    ]


def _apply_random_edits(
    nla: NLA, task: SearchTask, num_edits: int, is_allowed: Bool[np.ndarray, " V"], seed: int
) -> str:
    if not num_edits:
        return task.text
    rng = np.random.default_rng([seed, task.row, num_edits])
    ids = list(task.ids)
    allowed_ids = np.flatnonzero(is_allowed)
    for column in rng.choice(len(ids), num_edits, replace=False):
        ids[column] = int(rng.choice(allowed_ids[allowed_ids != ids[column]]))
    return nla.tokenizer.decode(ids, keep_special=True)


def _list_changes(nla: NLA, old_ids: list[int], new_ids: list[int]) -> list[Row]:
    """Describe each changed token, with its character offset in the optimized text."""

    def decode_ids(ids: list[int]) -> str:
        return nla.tokenizer.decode(ids, keep_special=True)

    return [
        {
            "at": len(decode_ids(new_ids[:column])),
            "old": decode_ids([old]),
            "new": decode_ids([new]),
        }
        for column, (old, new) in enumerate(zip(old_ids, new_ids, strict=True))
        if old != new
    ]


def _make_score_fields(suffix: str, error: float, variance: float) -> Row:
    fve = convert_mse_to_fve(error, variance)
    return {f"mse_{suffix}": float(error), f"fve_{suffix}": float(fve)}


def _stack_vectors(nla: NLA, tasks: Sequence[SearchTask]) -> Float[np.ndarray, "B D"]:
    return np.array([task.vector for task in tasks], np.float32).reshape(-1, nla.width)


def _compute_errors(
    nla: NLA, tasks: Sequence[SearchTask], texts: Sequence[str]
) -> Float[np.ndarray, " B"]:
    return mse(nla.reconstruct(texts), _stack_vectors(nla, tasks))
