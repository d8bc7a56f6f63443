"""Request bodies of the JSON API, and their size limits."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

LIMITS = {
    "bytes": 2**20,  # of a request
    "tokens": 4096,  # of a transcript
    "characters": 40_000,  # of a text, or a turn
    "turns": 99,
    "positions": 32,  # to explain or to patch in one request
    "explanation": 4000,  # characters
    "new_tokens": 256,
}

Text = Annotated[str, Field(min_length=1, max_length=LIMITS["characters"])]
ExplanationText = Annotated[str, Field(max_length=LIMITS["explanation"])]
NewTokens = Annotated[int, Field(ge=1, le=LIMITS["new_tokens"])]
_POSITION_COUNT = Field(min_length=1, max_length=LIMITS["positions"])


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class TokenizeRequest(RequestBody):
    text: Text


class ChatRequest(RequestBody):
    turns: Annotated[
        list[Annotated[str, Field(max_length=LIMITS["characters"])]],
        Field(min_length=1, max_length=LIMITS["turns"]),
    ]
    max_new_tokens: NewTokens = 64


class TranscriptRequest(RequestBody):
    token_ids: Annotated[list[NonNegativeInt], Field(min_length=1, max_length=LIMITS["tokens"])]


class ExplainRequest(TranscriptRequest):
    positions: Annotated[list[NonNegativeInt], _POSITION_COUNT]
    temperature: Annotated[float, Field(ge=0, le=10)] = 0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


class ScoreRequest(TranscriptRequest):
    position: NonNegativeInt
    explanation: ExplanationText


class ExplanationEdit(RequestBody):
    position: NonNegativeInt
    explanation: ExplanationText
    edited: ExplanationText


class SteerRequest(TranscriptRequest):
    edits: Annotated[list[ExplanationEdit], _POSITION_COUNT]
    max_new_tokens: NewTokens = 20
