"""Reading JSON and YAML files, validating output paths, and writing atomically."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from etils import epath

from nla_jax.errors import InputError, WriteError, wrap_errors
from nla_jax.storage.paths import (
    check_local_path,
    is_bucket_path,
    is_stream,
    open_stream,
    resolve_links,
)

# Earlier versions wrote the same names without the random part.
_TEMPORARY_NAME = re.compile(r"\.(?P<target>.+?)(\.[0-9a-f]{12})?\.partial")


def read_json(path: Path) -> Any:
    with wrap_errors(path, OSError, ValueError):
        return json.loads(path.read_bytes())


def read_yaml(path: Path) -> dict[str, Any]:
    with wrap_errors(path, OSError, yaml.YAMLError):
        content = yaml.safe_load(path.read_bytes())
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a YAML mapping, got {type(content).__name__}")
    return content


def wrap_write_errors(path: Path) -> AbstractContextManager[None]:
    """Convert an `OSError` to a `WriteError` that names `path`."""
    return wrap_errors(f"cannot write {path}", OSError, raise_as=WriteError)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a new directory, and move it to `path` on success.

    Concurrent writers of one file are safe: each has its own temporary path, and the last rename
    wins. A symbolic link is followed. A FIFO or a device receives a copy of the finished file.

    Raises:
        WriteError: If writing fails. An existing file at `path` is then unchanged.
    """
    if not is_bucket_path(path):
        check_local_path(path)
    with wrap_write_errors(path):
        write = _copy_on_success if is_stream(path) else _rename_on_success
        with write(path) as temporary_path:
            yield temporary_path


def get_temporary_file_target(path: Path) -> str | None:
    """Return the name that `atomic_write` would rename `path` to; None for any other file."""
    match = _TEMPORARY_NAME.fullmatch(path.name)
    return match["target"] if match else None


def check_output(path: Path, inputs: Iterable[str | Path | None] = ()) -> None:
    """Check an output file before any work is done, and create its parent directory.

    Args:
        path: The local file to write.
        inputs: The files and directories that the command reads. None and hub ids are skipped.

    Raises:
        InputError: If `path` is a URL or a directory, overlaps an input, or is not writable.
    """
    check_local_path(path)
    with wrap_write_errors(path):
        if path.is_dir():
            raise InputError(f"{path} is a directory; the output must be a file")
        check_not_input(path, inputs)
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only")
        if not is_stream(path):
            _create_parent_directory(path)


def check_new_directory(path: Path) -> None:
    """Check that an output directory is absent or empty, and create its parent directory."""
    check_local_path(path)
    with wrap_write_errors(path):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} exists and is not an empty directory; choose another --out")
        _create_parent_directory(path)


def check_not_input(output: Path, inputs: Iterable[str | Path | None]) -> None:
    """Check that writing `output` cannot change an input, whatever links either goes through.

    Args:
        output: A file or directory to write.
        inputs: The files and directories that the command reads. None and hub ids are skipped.

    Raises:
        InputError: If `output` is one of `inputs` or lies inside one.
    """
    if is_bucket_path(output):
        return
    target = resolve_links(output)
    for input_path in (Path(name) for name in inputs if name):
        # `Path.is_dir` would raise for a recorded path that this user may not read.
        is_directory = os.path.isdir(input_path)  # noqa: PTH112
        if target == resolve_links(input_path) or _is_same_file(output, input_path):
            raise InputError(f"{output} is an input of this command; choose another output")
        if not is_directory:
            continue
        # A directory of links, such as a hub snapshot, has its content elsewhere.
        links = (entry for entry in input_path.rglob("*") if entry.is_symlink())
        if any(target.is_relative_to(resolve_links(root)) for root in (input_path, *links)):
            raise InputError(
                f"{output} is inside {input_path}, which is an input of this command; "
                "choose another output"
            )


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree if it exists. A symbolic link is not followed."""
    if not is_bucket_path(path) and path.is_symlink():
        path.unlink()
    elif path.is_dir():
        epath.Path(path).rmtree()
    elif path.exists():
        path.unlink()


@contextmanager
def _rename_on_success(path: Path) -> Iterator[Path]:
    if not is_bucket_path(path) and path.is_symlink():
        path = resolve_links(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")
    try:
        yield temporary_path
        if not is_bucket_path(path) and temporary_path.is_file():
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())  # Otherwise a power loss can leave an empty file.
            if path.is_file():
                shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


@contextmanager
def _copy_on_success(stream_path: Path) -> Iterator[Path]:
    with TemporaryDirectory() as directory:
        temporary_path = Path(directory, stream_path.name)
        yield temporary_path
        with temporary_path.open("rb") as file, open_stream(stream_path) as stream:
            shutil.copyfileobj(file, stream)


def _create_parent_directory(path: Path) -> None:
    directory = resolve_links(path).parent
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise InputError(f"cannot write {path}: the directory {directory} is read-only")


def _is_same_file(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second)
    return False
