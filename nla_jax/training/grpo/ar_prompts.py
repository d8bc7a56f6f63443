"""Build the AR's prompts from the AV's token ids, on the device.

A tag can be spelled in many token sequences, and one token can hold the end of a tag and the
start of the text. So the search runs on characters, through tables with one entry per token.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from nla_jax.autoencoder.explanation import CLOSE_TAG, OPEN_TAG
from nla_jax.autoencoder.reconstructor import ARPrompts
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.checkpoints.metadata import ReconstructorMetadata
from nla_jax.checkpoints.prompts import split_template
from nla_jax.inference.generation import Completions

# The search's state is how many characters of the two tags, taken together, it has matched.
_TAGS = OPEN_TAG + CLOSE_TAG
_OPENED, _CLOSED = len(OPEN_TAG), len(_TAGS)
_EMPTY = -1  # replaces a token that is removed


@struct.dataclass
class ARPromptBuilder:
    next_state: Int[Array, "states V"]
    has_bracket: Bool[Array, " V"]
    has_close_tag: Bool[Array, " V"]
    is_whitespace: Bool[Array, " V"]
    # Each maps a token to the token for a part of its text.
    unchanged: Int[Array, " V"]
    after_tag: Int[Array, " V"]
    before_tag: Int[Array, " V"]
    left_stripped: Int[Array, " V"]
    right_stripped: Int[Array, " V"]
    template_prefix: Int[Array, " S"]
    template_suffix: Int[Array, " E"]

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, ar: ReconstructorMetadata) -> "ARPromptBuilder":
        texts = tokenizer.token_texts
        # Broken characters all decode alike, so their text identifies no token.
        by_text = {text: id_ for id_, text in enumerate(texts) if "\ufffd" not in text} | {
            "": _EMPTY
        }

        def build_table(transform: Callable[[str], str]) -> np.ndarray:
            parts = enumerate(zip(texts, map(transform, texts), strict=True))
            return np.array(
                [i if part and part == text else by_text.get(part, i) for i, (text, part) in parts],
                np.int32,
            )

        before, after = split_template(ar.template, "explanation")
        arrays: dict[str, Any] = {
            "next_state": _build_transitions(texts),
            "has_bracket": np.array(["<" in text for text in texts]),
            "has_close_tag": np.array([CLOSE_TAG in text for text in texts]),
            "is_whitespace": np.array([not text.strip() for text in texts]),
            "unchanged": build_table(str),
            "after_tag": build_table(lambda text: text.partition(">")[2]),
            "before_tag": build_table(lambda text: text.rpartition("<")[0]),
            "left_stripped": build_table(str.lstrip),
            "right_stripped": build_table(str.rstrip),
            "template_prefix": np.array(tokenizer.encode(before, ar.bos), np.int32),
            "template_suffix": np.array(tokenizer.encode(after), np.int32),
        }
        return cls(**arrays)

    def build_prompts(self, completions: Completions) -> tuple[ARPrompts, Bool[Array, " B"]]:
        """Return the AR's prompt for each completion, and whether its tags closed.

        As on the host, an unclosed completion is used whole. The ids spell the same text as the
        host's, unless a part of a boundary token is no token itself, but may split it otherwise.
        """
        tokens, lengths, closed = jax.vmap(self._build_row)(completions.tokens, completions.mask)
        return ARPrompts(self.template_prefix[:-1], tokens, lengths), closed

    def _build_row(
        self, tokens: Int[Array, " T"], is_token: Bool[Array, " T"]
    ) -> tuple[Int[Array, " W"], Int[Array, ""], Bool[Array, ""]]:
        def advance(state: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
            state = jnp.where(item[1], self.next_state[state, item[0]], state)
            return state, state

        final, states = jax.lax.scan(advance, jnp.int8(0), (tokens, is_token))
        closed, columns = final == _CLOSED, jnp.arange(len(tokens))

        def find_first(mask: Array) -> Array:
            return jnp.where(mask, columns, len(tokens)).min()

        def find_last(mask: Array) -> Array:
            return jnp.where(mask, columns, -1).max()

        def map_tokens(ids: Array, mask: Array, table: Array) -> Array:
            return jnp.where(mask & (ids != _EMPTY), table[ids], ids)

        start, closing_column = find_first(states >= _OPENED), find_first(states == _CLOSED)
        end = find_last(
            jnp.where(
                columns == closing_column,
                self.has_close_tag[tokens],
                self.has_bracket[tokens] & (columns < closing_column),
            )
        )
        is_inside = jnp.where(closed, (columns >= start) & (columns <= end), is_token)
        ids = jnp.where(is_inside, self.unchanged[tokens], _EMPTY)
        ids = map_tokens(ids, closed & (columns == start), self.after_tag)
        ids = map_tokens(ids, closed & (columns == end), self.before_tag)

        is_non_whitespace = (ids != _EMPTY) & ~self.is_whitespace[ids]
        start, end = find_first(is_non_whitespace), find_last(is_non_whitespace)
        ids = jnp.where((columns >= start) & (columns <= end), ids, _EMPTY)
        ids = map_tokens(ids, columns == start, self.left_stripped)
        ids = map_tokens(ids, columns == end, self.right_stripped)

        # The template's last token stays with the row, so that no row is empty.
        row = jnp.concatenate([self.template_prefix[-1:], ids, self.template_suffix])
        packed = row[jnp.argsort(row == _EMPTY, stable=True)]
        return jnp.maximum(packed, 0), (row != _EMPTY).sum(), closed


def _advance(state: int, text: str) -> int:
    for character in text:
        if state == _CLOSED:
            break
        # "<" occurs only at the start of a tag, so a failed match restarts.
        restart = (_OPENED if state >= _OPENED else 0) + (character == "<")
        state = state + 1 if character == _TAGS[state] else restart
    return state


def _build_transitions(texts: Sequence[str]) -> Int[np.ndarray, "states V"]:
    starting_with = defaultdict(list)
    for token, text in enumerate(texts):
        starting_with[text[:1]].append(token)
    bracketed = [token for token, text in enumerate(texts) if "<" in text]
    table = np.full((_CLOSED + 1, len(texts)), _CLOSED, np.int8)
    for state, expected in enumerate(_TAGS):
        table[state] = _advance(state, " ")  # what every token but these few does
        for token in starting_with[expected] + starting_with[""] + bracketed:
            table[state, token] = _advance(state, texts[token])
    return table
