"""Cache the configs and tokenizers that transformers parses, since importing it takes seconds."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nla_jax.errors import WriteError, wrap_errors
from nla_jax.runtime.environment import get_cache_directory
from nla_jax.storage.files import write_text
from nla_jax.storage.hashing import compute_digest

METADATA_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
_CACHE_VERSION = 2  # Increment this whenever a `parse` function's result changes.
_LIBRARIES = ("transformers", "tokenizers")


def load_cached_metadata(
    kind: str, directory: Path, filenames: Sequence[str], parse: Callable[[], Any]
) -> Any:
    """Return the result of `parse`, cached by file contents and library versions.

    Args:
        kind: The prefix of the cache entry's name.
        directory: The model directory.
        filenames: The files that the result depends on. They need not exist.
        parse: Computes a JSON-serializable value on a cache miss.

    Returns:
        The value, as deserialized from JSON.

    Raises:
        InputError: A file is unreadable.
    """
    with wrap_errors(directory, OSError):
        existing = [name for name in filenames if (directory / name).exists()]
        contents = [(directory / name).read_bytes() for name in existing]
    key = compute_digest(_CACHE_VERSION, list(map(version, _LIBRARIES)), existing, *contents)
    path = get_cache_directory() / "models" / f"{kind}-{key}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    text = json.dumps(parse())
    with suppress(WriteError):  # The cache may be read-only.
        write_text(path, text)
    return json.loads(text)
