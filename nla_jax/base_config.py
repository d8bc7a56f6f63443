"""The base class of configs and stored metadata."""

import difflib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from nla_jax.errors import InputError


class BaseConfig(BaseModel):
    """An immutable pydantic model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key in cls.model_fields:
                continue
            if matches := difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1):
                raise ValueError(f"unknown key {key!r}; did you mean {matches[0]!r}?")
            raise ValueError(f"unknown key {key!r}; known: {', '.join(cls.model_fields)}")
        return values

    @classmethod
    def parse(cls, values: Any, source: object) -> Self:
        """Validate user input.

        Args:
            values: A mapping from field names to values.
            source: The file or option that supplied `values`, for the error message.

        Returns:
            The validated config.

        Raises:
            InputError: Naming the first invalid key.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            cause = first_error["msg"].removeprefix("Value error, ")
            raise InputError(": ".join(filter(None, [str(source), key, cause]))) from error

    def replace(self, **values: Any) -> Self:
        """Return a copy with `values` substituted, without validating them."""
        return self.model_copy(update=values)
