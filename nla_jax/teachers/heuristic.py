"""The built-in teacher, which fills a template with quantities computed from the base model.

    Related words: shopping bought town morning

    Expects: store market

    Final token " the": to the

The label ends with a quotation so that the AR's input ends with the activation's own token. The
final token is named before the quotation because the AV predicts it most reliably.
"""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
from jaxtyping import Float
from pydantic import NonNegativeInt, PositiveInt

from nla_jax.base_config import BaseConfig
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.inference.activations import extract_last_token_outputs, predict_top_k_tokens
from nla_jax.models.params import Model
from nla_jax.teachers.topics import TopicModel

# Line breaks would split paragraphs, and trailing whitespace is stripped before the AR reads it.
_WHITESPACE_SYMBOLS = str.maketrans({"\n": "¶", "\r": "¶", "\t": "→"})
_TRAILING_SPACE_SYMBOL = "·"


class HeuristicTeacher(BaseConfig):
    """The number of tokens in each of a label's three paragraphs."""

    related_words: NonNegativeInt = 10
    continuations: PositiveInt = 4
    quoted_tokens: PositiveInt = 2

    def explain(
        self,
        model: Model,
        tokenizer: Tokenizer,
        topics: TopicModel | None,
        vectors: Float[np.ndarray, "B D"],
        contexts: Sequence[list[int]],
    ) -> list[str]:
        """Label activations.

        Args:
            model: The base model, which predicts the next tokens.
            tokenizer: Its tokenizer.
            topics: Selects the related words. With None, that paragraph is omitted.
            vectors: The activation at the last token of each context.
            contexts: Token ids, from `encode_contexts`.

        Returns:
            One label for each vector.
        """
        predict = partial(predict_top_k_tokens, model, self.continuations)
        next_tokens = extract_last_token_outputs(predict, contexts)
        related_words: list[list[int]] = [[] for _ in contexts]
        if topics:  # collective, so also with no contexts
            last_tokens = [context[-1] for context in contexts]
            related_words = topics.select_words(vectors, last_tokens, self.related_words)
        return [
            self.format_label(tokenizer, context, tokens.tolist(), words)
            for context, tokens, words in zip(contexts, next_tokens, related_words, strict=True)
        ]

    def format_label(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int],
        next_tokens: Sequence[int],
        related_words: Sequence[int] = (),
    ) -> str:
        """Fill the template from token ids. Lists have no commas, which would each cost a token."""
        paragraphs = []
        for title, tokens in (("Related words:", related_words), ("Expects:", next_tokens)):
            if tokens:
                items = (_decode_escaped(tokenizer, [token]).strip() or "…" for token in tokens)
                paragraphs.append(" ".join([title, *items]))
        final_token = _decode_escaped(tokenizer, context[-1:])
        quotation = _decode_escaped(tokenizer, context[-self.quoted_tokens :])
        return "\n\n".join([*paragraphs, f'Final token "{final_token}":{quotation}'])


def _decode_escaped(tokenizer: Tokenizer, token_ids: Sequence[int]) -> str:
    """Decode to text that cannot add a paragraph, an explanation tag or a stop token to a label."""
    text = tokenizer.decode(token_ids).translate(_WHITESPACE_SYMBOLS)
    return re.sub(r"\s\Z", _TRAILING_SPACE_SYMBOL, text.replace("explanation>", "explanation >"))
