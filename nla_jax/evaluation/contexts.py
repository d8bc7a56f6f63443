"""Contexts: the text up to and including the token at which an activation was read.

Text alone does not determine the tokens: a token may end inside a character, and a prefix or a
sampled reply may tokenize differently on its own. Dataset files therefore store the ids as well.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Int

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.errors import InputError


class TokenizedContext(str):
    """A context with the ids that it was decoded from. String operations return plain `str`."""

    token_ids: Int[np.ndarray, " T"]

    @classmethod
    def create(cls, text: str, token_ids: Sequence[int] | np.ndarray) -> Self:
        context = cls(text)
        context.token_ids = np.asarray(token_ids, np.int32)
        return context


def decode_contexts(tokenizer: Tokenizer, token_rows: Sequence[Sequence[int]]) -> list[str]:
    """Decode each row with its special tokens, except the BOS that encoding adds again."""
    texts = tokenizer.decode_all(token_rows, keep_special=True)
    return [text.removeprefix(tokenizer.bos_text) for text in texts]


def encode_contexts(
    base: PretrainedModel, contexts: Sequence[str], source: object = "contexts", first_row: int = 0
) -> list[list[int]]:
    """Convert stored contexts to the ids whose last position gives the activation.

    Stored ids are used if they decode to the text. Otherwise they belong to another tokenizer or
    the text was edited, and the text is encoded, with one BOS in the families that have one.

    Args:
        base: The model that will read the ids.
        contexts: Plain strings or `TokenizedContext`s.
        source: Their file, for messages.
        first_row: The index of the first context in that file, for messages.

    Returns:
        A non-empty list of ids for each context. An empty context is encoded as a space.

    Raises:
        InputError: If an id is outside the embedding table of `base`.
    """
    tokenizer = base.tokenizer
    stored = {
        index: context.token_ids.tolist()
        for index, context in enumerate(contexts)
        if isinstance(context, TokenizedContext) and context.token_ids.size
        if context.token_ids.min() >= 0
    }
    decoded = decode_contexts(tokenizer, list(stored.values()))
    token_rows = {
        index: token_ids
        for (index, token_ids), text in zip(stored.items(), decoded, strict=True)
        if text == contexts[index]
    }
    missing = [index for index in range(len(contexts)) if index not in token_rows]
    texts = [contexts[index] or " " for index in missing]
    token_rows.update(zip(missing, tokenizer.encode_all(texts, bos=True), strict=True))
    for index, token_ids in token_rows.items():
        _check_token_ids(base, token_ids, f"{source}: row {first_row + index}")
    return [token_rows[index] for index in range(len(contexts))]


def _check_token_ids(base: PretrainedModel, token_ids: Sequence[int], subject: str) -> None:
    largest_id = max(token_ids, default=0)
    if largest_id >= base.config.vocab_size:
        token = base.tokenizer.decode([largest_id], keep_special=True)
        raise InputError(
            f"{subject} has token id {largest_id} ({token!r}), but the embedding table of "
            f"{base.name} has {base.config.vocab_size} rows"
        )
