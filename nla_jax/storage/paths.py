"""Paths to local files, streams and Google Cloud Storage buckets.

Bucket support has been tested against a local fake only.
"""

import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import IO, cast

from etils import epath

from nla_jax.errors import InputError


def make_path(name: str | Path) -> Path:
    """Return a local or `gs://` path. The latter has the `Path` methods that a run needs."""
    return cast(Path, epath.Path(name)) if is_bucket_path(name) else Path(name)


def is_bucket_path(name: str | Path) -> bool:
    return str(name).startswith("gs://")


def check_local_path(path: Path) -> None:
    """Reject a URL, which `Path` would treat as a local directory such as `gs:`."""
    if re.match(r"[a-z][a-z0-9]+:/", str(path)):
        url = re.sub(":/+", "://", str(path), count=1)
        raise InputError(
            f"cannot write {url}: an output must be a local path; "
            "only a training run can be written to a gs:// bucket"
        )


def resolve_links(path: Path) -> Path:
    """Return the absolute path that `path` refers to, whether or not it exists."""
    return path if is_bucket_path(path) else Path(os.path.realpath(path))


def is_stream(path: Path) -> bool:
    """Return whether `path` is a FIFO, a device or an open descriptor such as `/dev/stdout`."""
    if is_bucket_path(path) or not path.exists() or path.is_dir():
        return False
    return not path.is_file() or _find_file_descriptor(path) is not None


def is_stdout(path: Path) -> bool:
    """Return whether `path` names this process's standard output, as `/dev/stdout` does."""
    return is_stream(path) and _find_file_descriptor(path) == 1


def open_stream(path: Path) -> IO[bytes]:
    """Open a stream for writing."""
    descriptor = _find_file_descriptor(path)
    # Reopening a redirected stdout by name would truncate the file behind it.
    return path.open("wb") if descriptor is None else os.fdopen(descriptor, "wb", closefd=False)


def get_orbax_path(path: Path) -> Path:
    """Return `path` in the absolute form that Orbax requires."""
    return path if is_bucket_path(path) else path.absolute()


def open_for_seeking(path: Path) -> IO[bytes]:
    """Open a file for small random reads."""
    if not is_bucket_path(path):
        return path.open("rb")
    import fsspec

    # The default read-ahead cache would fetch megabytes for each read.
    return fsspec.filesystem("gcs").open(str(path), cache_type="none")


def copy_to_local_directory(directory: Path) -> Path:
    """Return a local path to a directory of small files, downloading it if it is in a bucket."""
    if not is_bucket_path(directory):
        return directory
    local_directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, local_directory, ignore_errors=True)
    for path in directory.iterdir():
        (local_directory / path.name).write_bytes(path.read_bytes())
    return local_directory


def _find_file_descriptor(path: Path) -> int | None:
    """Return the descriptor that the existing `path` names through `/dev/fd`, if any."""
    while resolve_links(path.parent) != resolve_links(Path("/dev/fd")):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)
