"""Resolve local paths and Hugging Face Hub ids."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nla_jax.errors import InputError, wrap_errors
from nla_jax.storage.paths import make_path

# Pickles and code are never downloaded.
METADATA_FILE_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "*.yaml"]


def is_accessible(path: str | Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, never raise `PermissionError`.

    Checkpoints record paths from other machines, such as ones in another user's home directory.
    """
    return os.path.exists(path)  # noqa: PTH110


def may_be_hub_id(source: str | Path) -> bool:
    """Return whether `source` has the form `owner/name[/path]` and is not a local path."""
    return not is_accessible(source) and bool(re.match(r"\w[\w.-]*/\w", str(source)))


def get_hub_id(path: str) -> str | None:
    """Return the hub id of a directory in the hub cache, or None for any other path."""
    match = re.search(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+(.*)", path)
    return f"{match[1]}/{match[2]}{match[3]}" if match else None


def resolve_source(source: str | Path) -> str:
    """Make a local path absolute, and return a hub id unchanged."""
    return str(Path(source).resolve()) if is_accessible(source) else str(source)


def locate_directory(source: str | Path, weights: bool = True) -> Path:
    """Return the local directory of a model, and download it if necessary.

    Args:
        source: A local directory, a hub id, or a directory in a hub model (`owner/name/path`).
        weights: Whether to download the safetensors files as well as the metadata files.

    Returns:
        The directory. If the hub is unreachable, it has only the files that were cached.

    Raises:
        InputError: `source` is not found, or its weights do not fit on the disk.
    """
    if is_accessible(source) and Path(source).is_dir():
        return Path(source)
    if not may_be_hub_id(source):
        raise InputError(f"{source} is not an accessible directory")
    from huggingface_hub.utils import disable_progress_bars

    owner, name, *subdirectories = Path(source).parts
    repo_id = f"{owner}/{name}"
    prefix = "".join(f"{part}/" for part in subdirectories)
    # The hub client raises its HTTP library's errors as well as its own.
    with wrap_errors(f"{source} is neither a directory nor a reachable hub model", Exception):
        if weights:
            patterns = {
                "allow_patterns": [*METADATA_FILE_PATTERNS, f"{prefix}*.safetensors"],
                "ignore_patterns": [f"{prefix}*/*.safetensors"],
            }
            _check_disk_space(repo_id, patterns)
            root = _download_snapshot(repo_id, **patterns)
        else:
            with disable_progress_bars():
                root = _download_snapshot(repo_id, allow_patterns=METADATA_FILE_PATTERNS)
    directory = root.joinpath(*subdirectories)
    if not directory.is_dir():
        raise InputError(f"the hub model {repo_id} has no directory {prefix}")
    return directory


def locate_file(source: str | Path, companion: str) -> Path:
    """Return the local path of a file, and download it if necessary.

    Args:
        source: A path, or a file in a hub dataset (`owner/name/path`).
        companion: A suffix. The file named `source + companion` is downloaded too, if it exists.

    Returns:
        The path, which may not exist.

    Raises:
        InputError: The hub dataset is not found.
    """
    if not may_be_hub_id(source) or len(Path(source).parts) < 3:
        return make_path(source)
    from huggingface_hub import snapshot_download

    owner, name, *parts = Path(source).parts
    filename = "/".join(parts)
    with wrap_errors(f"{source} is neither a file nor in a reachable hub dataset", Exception):
        root = snapshot_download(
            f"{owner}/{name}", repo_type="dataset", allow_patterns=[filename, filename + companion]
        )
    return Path(root, filename)


def _download_snapshot(repo_id: str, **patterns: Any) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    try:
        return Path(snapshot_download(repo_id, **patterns))
    except IncompleteSnapshotError as error:
        # Offline, with a cache that transformers filled: the patterns match files that it never
        # downloads. Callers report any missing file that they need.
        return Path(error.snapshot_path)


def _check_disk_space(repo_id: str, patterns: dict[str, Any]) -> None:
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import DryRunError
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            files: Sequence[Any] = snapshot_download(repo_id, dry_run=True, **patterns)
    except DryRunError:  # The hub is unreachable, so nothing will be downloaded.
        return
    cache = Path(constants.HF_HUB_CACHE).expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    # Another process may be downloading the same files.
    partial_files = cache.glob(f"models--{repo_id.replace('/', '--')}/blobs/*.incomplete")
    required_bytes = sum(file.file_size or 0 for file in files if file.will_download)
    required_bytes -= sum(path.stat().st_size for path in partial_files)
    free_bytes = shutil.disk_usage(cache).free
    if required_bytes > free_bytes:
        raise InputError(
            f"downloading {repo_id} requires {required_bytes / 2**30:.1f} GiB, and {cache} has "
            f"{free_bytes / 2**30:.1f} GiB free; set HF_HOME to a directory on a larger disk"
        )
