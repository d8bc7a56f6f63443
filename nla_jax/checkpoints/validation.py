"""Reject configuration keys that could change a checkpoint's computation."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from nla_jax.errors import InputError


def check_keys(
    source: object, values: Mapping[str, Any], known_keys: Collection[str], prefix: str = ""
) -> None:
    """Require every key whose value is not null or empty to be a known one.

    Args:
        source: The file that the error names.
        values: The file's keys and values, or those of one section.
        known_keys: The keys that are implemented or have no effect on the computation.
        prefix: The section's path, which the error prepends to the key.

    Raises:
        InputError: Any other key has a value.
    """
    for key, value in values.items():
        if key not in known_keys and value not in (None, "", [], {}):
            raise InputError(
                f"{source}: {prefix}{key} is not supported (its value is {reprlib.repr(value)}), "
                "and ignoring it could change the results"
            )


def drop_disabled_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """Remove false values, which is how transformers and PEFT serialize unused features."""
    return {key: value for key, value in values.items() if value is not False}
