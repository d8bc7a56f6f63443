"""Checks that make it safe to resume work in an output directory."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from nla_jax.errors import InputError


def check_unused_directory(directory: Path, kind: str, allowed_names: Collection[str] = ()) -> None:
    """Check that new work can start in `directory` without overwriting anything.

    Args:
        directory: The output directory, which has no marker file. It need not exist.
        kind: What the command writes, such as "run" or "study", for the error message.
        allowed_names: Entries that may be present. Hidden entries always may.

    Raises:
        InputError: If `directory` is a file or has any other entry.
    """
    if not directory.exists():
        return
    if not directory.is_dir() or any(
        not entry.name.startswith(".") and entry.name not in allowed_names
        for entry in directory.iterdir()
    ):
        raise InputError(f"{directory} is not empty and is not a {kind}; choose another --out")


def check_same_settings(
    directory: Path,
    recorded: Mapping[str, Any],
    requested: Mapping[str, Any],
    ignored_keys: Collection[str] = (),
) -> None:
    """Check that work resumes with the settings that it was started with.

    Args:
        directory: The output directory, for the error message.
        recorded: The stored settings, which may be nested. A missing key equals None.
        requested: The current settings, in the same form.
        ignored_keys: Keys that may differ: a dotted path, or a name at any depth.

    Raises:
        InputError: Naming the first key that differs, and both of its values.
    """
    recorded_values = flatten_dict(dict(recorded), sep=".")
    requested_values = flatten_dict(dict(requested), sep=".")
    for key in requested_values | recorded_values:
        if any(name in ignored_keys for name in (key, *key.split("."))):
            continue
        if recorded_values.get(key) != requested_values.get(key):
            raise InputError(
                f"{directory} was started with {key}={recorded_values.get(key)!r}, not "
                f"{requested_values.get(key)!r}; restore that to resume, or choose another --out"
            )
