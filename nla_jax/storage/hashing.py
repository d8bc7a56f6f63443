"""Digests that identify inputs and results.

Digests are stored data: they decide document ids, splits and seeds, and they are the keys by which
interrupted work resumes. The serialization here must never change.
"""

import hashlib
from pathlib import Path


def compute_digest(*values: object) -> str:
    """Hash `values`, each of which is bytes or is fully described by its `repr`."""
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(value if isinstance(value, bytes) else _serialize(value).encode())
    return hasher.hexdigest()[:16]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _serialize(value: object) -> str:
    """Return `repr(value)`, with any `DIGEST_NAME` in place of a class's Python name."""
    digest_name = getattr(value, "DIGEST_NAME", None)
    if digest_name is None:
        return repr(value)
    fields = ", ".join(f"{name}={_serialize(field)}" for name, field in vars(value).items())
    return f"{digest_name}({fields})"
