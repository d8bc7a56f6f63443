"""The settings and reply type that all LLM backends share."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import whitespace
from typing import Any, Literal, Self

from pydantic import (
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from nla_jax.base_config import BaseConfig
from nla_jax.errors import InputError

Status = Literal["ok", "refused", "cut off", "failed"]


class LLMConfig(BaseConfig):
    """A local or hosted language model, and how to call it."""

    kind: Literal["local", "anthropic", "openai"]
    model: str
    max_tokens: PositiveInt = 300
    temperature: NonNegativeFloat | None = None  # None: the server's default, or 1 if local.
    chat: bool = True  # If false, a local model continues the prompt as raw text.
    base_url: str | None = None
    # The provider's default key variable is never sent to `base_url`.
    api_key_env: str | None = None
    # Additional fields of each request's JSON body, such as the one that disables reasoning.
    extra_body: dict[str, JsonValue] | None = None
    concurrency: PositiveInt = 16
    retries: NonNegativeInt = 6
    timeout_seconds: PositiveFloat = 120
    cache: str | None = None  # None: in the user's cache directory.

    @model_validator(mode="after")
    def _check_extra_body(self) -> Self:
        if self.extra_body and self.kind == "local":
            raise ValueError("extra_body requires a server, but kind is 'local'")
        for key in ("model", "messages", "stream"):
            if key in (self.extra_body or {}):
                raise ValueError(f"extra_body cannot set {key!r}")
        return self

    @classmethod
    def from_option(cls, option: str, name: str, **defaults: Any) -> Self:
        """Parse a command-line value. A local model's default temperature is 0.

        Args:
            option: `KIND:MODEL[,KEY=VALUE...]`. A key such as `extra_body.thinking.type` sets a
                nested request field, whose value is parsed as JSON if possible.
            name: The option that errors name.
            defaults: Values for keys that `option` omits.

        Returns:
            The config.

        Raises:
            InputError: `option` is malformed, or has an invalid key or value.
        """
        specifier, *assignments = option.split(",")
        kind, _, model = specifier.partition(":")
        if not model or not all("=" in assignment for assignment in assignments):
            raise InputError(f"{name} takes KIND:MODEL[,KEY=VALUE...], as in local:owner/name")
        values = defaults | {"kind": kind, "model": model}
        if kind == "local":
            values["temperature"] = 0
        for assignment in assignments:
            key, value = assignment.split("=", 1)
            if key.startswith("extra_body."):
                _set_nested_value(values, key, value, name)
            else:
                values[key] = value
        return cls.parse(values, name)


@dataclass(frozen=True)
class Reply:
    """A model's reply. If `status` is `failed`, `text` is the reason."""

    status: Status
    text: str

    def match_option(self, options: Sequence[str]) -> str | None:
        """Return the option that equals the reply, ignoring case and enclosing punctuation."""
        if self.status != "ok":
            return None
        answer = self.text.strip(whitespace + "*_()[].!\"'`").lower()
        return next((option for option in options if option.lower() == answer), None)


# A backend passes each reply to the callback, with its prompt's index, as soon as it arrives.
ReplyCallback = Callable[[int, Reply], None]


def _set_nested_value(values: dict[str, Any], dotted_key: str, text: str, option: str) -> None:
    *parents, leaf = dotted_key.split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
        if not isinstance(values, dict):
            raise InputError(f"{option}: {dotted_key} conflicts with the value of {parent}")
    values[leaf] = text
    with suppress(ValueError):
        values[leaf] = json.loads(text)
