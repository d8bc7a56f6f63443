"""Running the patching conditions of many trials in one batch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np
from jaxtyping import Float

from nla_jax.autoencoder.nla import NLA
from nla_jax.inference.patching import Patch, PatchResult, run_patched
from nla_jax.studies.base import Record, make_rng

UNPATCHED = "unpatched"
ROUND_TRIP = "round trip"
RANDOM = "random"


@dataclass(frozen=True)
class Condition:
    """One patch of a prompt.

    Attributes:
        name: Stored as `arm` in the result.
        positions: The patched positions; empty for the unpatched condition.
        vectors: The replacement for each position, unless `texts` is given.
        texts: An explanation for each position, whose reconstruction is the replacement. If any
            is None, the condition is skipped.
        norm_matched: Whether to scale each replacement to the norm of the original activation.
        layer: The patched layer. Default: the NLA's.
        labels: Further fields of the result.
    """

    name: str
    positions: Sequence[int] = ()
    vectors: Float[np.ndarray, "P D"] | None = None
    texts: Sequence[str | None] = ()
    norm_matched: bool = True
    layer: int | None = None
    labels: Record = field(default_factory=dict)


class ConditionResult(TypedDict):
    """The fields common to all studies. The condition's labels and the scorer add others."""

    arm: str
    texts: list[str | None]
    correct: bool | None  # None: skipped
    reply: NotRequired[str]
    first_token: NotRequired[int]


class InterventionResult(TypedDict):
    arms: list[ConditionResult]


# Maps a trial's index, a condition, its output and its decoded reply to fields with `correct`.
Scorer = Callable[[int, Condition, PatchResult, str], Record]


def run_conditions(
    nla: NLA,
    prompts: Sequence[Sequence[int]],
    conditions: Sequence[Sequence[Condition]],
    max_new_tokens: int,
    score_reply: Scorer,
) -> list[list[ConditionResult]]:
    """Continue each prompt greedily under each of its conditions.

    Args:
        nla: Provides the base model and the AR.
        prompts: The token ids of each trial.
        conditions: The conditions of each trial.
        max_new_tokens: The maximum length of a reply.
        score_reply: Scores one reply.

    Returns:
        The results, nested like `conditions`.

    Raises:
        InputError: A prompt with its reply exceeds the model's context length.
    """
    base = nla.base_model
    base.config.check_length(max(map(len, prompts)) + max_new_tokens, "a prompt with its reply")
    all_texts = (text for group in conditions for condition in group for text in condition.texts)
    texts = [text for text in dict.fromkeys(all_texts) if text is not None]
    reconstructions: dict[str | None, np.ndarray] = {}
    if texts:
        reconstructions.update(zip(texts, nla.reconstruct(texts), strict=True))

    def make_patch(condition: Condition) -> Patch:
        vectors = condition.vectors
        if condition.texts:
            vectors = np.array([reconstructions[text] for text in condition.texts])
        layer = nla.layer if condition.layer is None else condition.layer
        return Patch(layer, condition.positions, vectors, condition.norm_matched)

    def make_result(condition: Condition) -> Any:
        texts = list(condition.texts)
        return {"arm": condition.name, **condition.labels, "texts": texts, "correct": None}

    results = [list(map(make_result, group)) for group in conditions]
    runnable_indices = [
        [index for index, condition in enumerate(group) if None not in condition.texts]
        for group in conditions
    ]
    patches = [
        [make_patch(group[index]) for index in indices]
        for group, indices in zip(conditions, runnable_indices, strict=True)
    ]
    for output in run_patched(nla.base, prompts, patches, max_new_tokens, base.stop_ids):
        index = runnable_indices[output.prompt][output.patch]
        reply = base.tokenizer.decode(output.token_ids)
        scores = score_reply(output.prompt, conditions[output.prompt][index], output, reply)
        results[output.prompt][index].update(reply=reply, first_token=output.token_ids[0], **scores)
    return results


def make_random_condition(nla: NLA, positions: Sequence[int], seed: int, prompt: str) -> Condition:
    """Create the control that patches Gaussian vectors, drawn from `seed` and `prompt`."""
    vectors = make_rng(seed, prompt).standard_normal((len(positions), nla.width), np.float32)
    return Condition(RANDOM, positions, vectors)


def flatten_results(rows: Iterable[Record]) -> list[Record]:
    """Return one record per condition that ran, with the fields of its row."""
    return [
        {**row, **result} for row in rows for result in row["arms"] if result["correct"] is not None
    ]
