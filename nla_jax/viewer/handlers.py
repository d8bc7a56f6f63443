"""Handlers of the JSON API, built on the public Python API."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from jaxtyping import Float

from nla_jax import NLA, InputError, score, steer
from nla_jax.viewer import schemas
from nla_jax.viewer.schemas import LIMITS

Json = dict[str, Any]
BATCH_SIZES = (1, 4, 16, LIMITS["positions"])  # each size is compiled separately
ACTIVATION_CACHE_SIZE = 2


class RequestHandlers:
    """Stateless apart from a cache, so that any number of pages can share one instance."""

    def __init__(self, nla: NLA) -> None:
        self._nla = nla
        self._get_activations = lru_cache(ACTIVATION_CACHE_SIZE)(nla.activations)

    def tokenize(self, request: schemas.TokenizeRequest) -> Json:
        return self._describe_tokens(self._nla.token_ids(request.text))

    def check_chat(self, request: schemas.ChatRequest) -> None:
        _check_token_count(len(self._nla.chat_ids(request.turns)) + request.max_new_tokens)

    def chat(self, request: schemas.ChatRequest) -> Json:
        chat = self._nla.chat(request.turns, request.max_new_tokens)
        return vars(chat) | self._describe_tokens(chat.token_ids)

    def explain(self, request: schemas.ExplainRequest) -> Json:
        nla = self._nla
        num_rows = len(request.positions)
        vectors = self._select_vectors(request, request.positions)
        batch_size = min(size for size in BATCH_SIZES if size >= num_rows)
        padded = np.resize(vectors, (batch_size, nla.width))
        explanations = nla.explain(padded, request.temperature, seed=request.seed)[:num_rows]
        texts = [explanation.text for explanation in explanations]
        unscored = ({"explanation": text, "mse": None, "fve": None} for text in texts)
        rows = score(nla, vectors, texts) if nla.has("ar") else unscored
        return {
            "rows": [
                {"position": position, **row, "closed": explanation.closed}
                for position, row, explanation in zip(
                    request.positions, rows, explanations, strict=True
                )
            ]
        }

    def score(self, request: schemas.ScoreRequest) -> Json:
        vectors = self._select_vectors(request, [request.position])
        return score(self._nla, vectors, [request.explanation], by_paragraph=True)[0]

    def steer(self, request: schemas.SteerRequest) -> Json:
        edits = request.edits
        return steer(
            self._nla,
            request.token_ids,
            [edit.edited for edit in edits],
            [edit.position for edit in edits],
            request.max_new_tokens,
            [edit.explanation for edit in edits],
        ).as_json()

    def make_warmup_calls(self) -> list[Callable[[], Json]]:
        """Return calls that load the weights and compile `explain` for each batch size."""
        ids = self._nla.token_ids("The weights are read before anyone asks for them.")
        requests = (
            schemas.ExplainRequest(token_ids=ids, positions=[len(ids) - 1] * size)
            for size in BATCH_SIZES
        )
        return [partial(self.explain, request) for request in requests]

    def _describe_tokens(self, ids: Sequence[int]) -> Json:
        _check_token_count(len(ids))
        return {"token_ids": ids, "tokens": self._nla.tokens(ids)}

    def _select_vectors(
        self, request: schemas.TranscriptRequest, positions: list[int]
    ) -> Float[np.ndarray, "P D"]:
        num_tokens = len(request.token_ids)
        if max(positions) >= num_tokens:
            raise InputError(
                f"there is no position {max(positions)}: the text has {num_tokens} tokens"
            )
        return self._get_activations(tuple(request.token_ids))[positions]


def _check_token_count(num_tokens: int) -> None:
    if num_tokens > LIMITS["tokens"]:
        raise InputError(
            f"the transcript needs {num_tokens} tokens; the limit is {LIMITS['tokens']}"
        )
