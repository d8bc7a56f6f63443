"""The base model's greedy continuations of patched prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.errors import InputError
from nla_jax.inference.patching import Patch, run_patched
from nla_jax.runtime.config import Runtime

NUM_TOP_TOKENS = 5


@dataclass(frozen=True)
class Continuation:
    """A greedy continuation.

    Attributes:
        text: The decoded continuation.
        token_ids: Its tokens, including any stop token.
        likeliest: The most probable first tokens, with their probabilities.
        logits: The logits of the first token.
    """

    text: str
    token_ids: list[int]
    likeliest: list[tuple[str, float]]
    logits: Float[np.ndarray, " V"] = field(repr=False, compare=False)

    @property
    def likeliest_text(self) -> str:
        return ", ".join(f"{token!r} {probability:.2f}" for token, probability in self.likeliest)


@dataclass(frozen=True)
class Chat:
    """A greedy `reply`, which starts at index `reply_start` of the conversation's `token_ids`."""

    reply: str
    token_ids: list[int]
    reply_start: int


def generate_continuations(
    base: PretrainedModel,
    runtime: Runtime,
    token_ids: Sequence[int],
    patches: Sequence[Patch],
    max_new_tokens: int,
) -> list[Continuation]:
    """Continue one prompt greedily under each patch.

    Args:
        base: The model to run.
        runtime: The mesh and dtype to load it with.
        token_ids: The prompt.
        patches: Applied separately.
        max_new_tokens: The maximum length of each continuation.

    Returns:
        One continuation per patch, in order.
    """
    results = run_patched(base.load(runtime), [token_ids], [patches], max_new_tokens, base.stop_ids)
    continuations = []
    for result in sorted(results, key=lambda result: result.patch):
        top_ids = np.argsort(-result.logits)[:NUM_TOP_TOKENS]
        top_tokens = base.tokenizer.decode_all(top_ids[:, None].tolist(), keep_special=True)
        probabilities = softmax(result.logits)[top_ids].tolist()
        likeliest = list(zip(top_tokens, probabilities, strict=True))
        text = base.tokenizer.decode(result.token_ids)
        continuations.append(Continuation(text, result.token_ids, likeliest, result.logits))
    return continuations


def check_positions(
    base: PretrainedModel, token_ids: Sequence[int], positions: Sequence[int], max_new_tokens: int
) -> list[int]:
    """Validate the positions to patch and the length of the continuation.

    Args:
        base: Provides the context length.
        token_ids: The prompt.
        positions: Indices into `token_ids`; negative ones count from the end.
        max_new_tokens: The maximum length of the continuation.

    Returns:
        The positions as non-negative indices.

    Raises:
        InputError: If `positions` is empty, repeats a token or is out of range, or if
            `max_new_tokens` is below 1 or exceeds the remaining context.
    """
    num_tokens = len(token_ids)
    if max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
    base.config.check_length(num_tokens + max_new_tokens, "the text with max_new_tokens")
    for position in positions:
        if not -num_tokens <= position < num_tokens:
            raise InputError(f"there is no position {position}: the text has {num_tokens} tokens")
    indices = [int(position) % num_tokens for position in positions]
    if not indices or len(set(indices)) < len(indices):
        raise InputError(
            f"positions must have at least one position, each only once, got {indices}"
        )
    return indices
