"""Fingerprints of input files, to detect that they changed after a run copied their contents."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nla_jax.errors import wrap_errors
from nla_jax.storage.hashing import compute_file_digest

Fingerprints = Mapping[str, Mapping[str, Any]]  # by path


def compute_fingerprints(files: Iterable[Path], known: Fingerprints | None = None) -> Fingerprints:
    """Compute the SHA-256 digest of each file.

    Args:
        files: Local files.
        known: An earlier result. A file whose size and timestamps match it is not read.

    Returns:
        JSON-serializable `sha256` and `stat` entries for each path.
    """
    fingerprints = {}
    for file in files:
        with wrap_errors(f"cannot read {file}", OSError):
            status = file.stat()
            stat = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            fingerprint = (known or {}).get(str(file))
            if fingerprint is None or fingerprint["stat"] != stat:
                fingerprint = {"sha256": compute_file_digest(file), "stat": stat}
        fingerprints[str(file)] = fingerprint
    return fingerprints


def describe_change(recorded: Fingerprints, files: Iterable[Path]) -> str | None:
    """Describe the first difference between `recorded` and the present `files`, if any."""
    current = compute_fingerprints(files, recorded)
    for path in sorted(recorded.keys() | current.keys()):
        if path not in current:
            return f"{path} was removed"
        if path not in recorded:
            return f"{path} was added"
        if current[path]["sha256"] != recorded[path]["sha256"]:
            return f"{path} has changed"
    return None
