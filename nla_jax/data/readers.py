"""Text tables from a file, a directory or a Hugging Face Hub dataset."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nla_jax.arithmetic import ceil_divide
from nla_jax.data.formats import (
    CODECS,
    SUFFIXES,
    Row,
    get_format_suffix,
    normalize_column_name,
    read_file_rows,
    select_columns,
)
from nla_jax.errors import InputError, wrap_errors
from nla_jax.progress import logger

Table = tuple[str, Iterable[Row]]  # a name and its rows

MAX_ROWS_WITHOUT_COLUMN = 10_000
MAX_FILES_NAMED = 5
# A hub sample of N documents is drawn from max(N * HUB_OVERSAMPLING, MIN_HUB_ROWS) rows.
HUB_OVERSAMPLING = 10
MIN_HUB_ROWS = 20_000
MAX_HUB_SHARDS = 1024

_SUPPORTED_FORMATS = f"{', '.join(SUFFIXES)} (text formats may add {', '.join(CODECS)})"
# What `datasets` and the Hub store beside the data.
_METADATA_FILE = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow|readme\.md", re.IGNORECASE
)
_NOTICE_FILE = re.compile(r"(readme|licen[cs]e)\.(txt|md)", re.IGNORECASE)


def is_hub_dataset(source: str) -> bool:
    """Whether `source` is not a local path and has the form `owner/name[:subset[:split]]`."""
    path = Path(source)
    return (
        not path.exists()
        and bool(re.fullmatch(r"\w[^/]*/[^/]+", source))
        and not get_format_suffix(path)
    )


def list_data_files(path: Path, log_skipped: bool = True) -> list[Path]:
    """List the data files of a corpus.

    Args:
        path: A file, or a directory that is searched recursively. Hidden entries and dataset
            metadata are ignored.
        log_skipped: Whether to warn about the other files that are not read.

    Returns:
        The files, sorted by path.

    Raises:
        InputError: If `path` is missing or unreadable, or has no file in a supported format.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        if not (path.is_file() and get_format_suffix(path)):
            raise InputError(f"{path} is not a file in a supported format: {_SUPPORTED_FORMATS}")
        return [path]
    with wrap_errors(f"cannot read {path}", OSError):
        candidates = sorted(_walk_directory(path, ()))
    files: list[Path] = []
    skipped: list[Path] = []
    for file in candidates:
        if not _METADATA_FILE.fullmatch(file.name):
            is_data = get_format_suffix(file) and not _NOTICE_FILE.fullmatch(file.name)
            (files if is_data and file.is_file() else skipped).append(file)
    if skipped and log_skipped:
        names = ", ".join(str(file.relative_to(path)) for file in skipped[:MAX_FILES_NAMED])
        logger.warning(
            f"{path}: skipped {len(skipped)} files that are not data in a supported format: "
            f"{names}{', ...' if len(skipped) > MAX_FILES_NAMED else ''}"
        )
    if not files:
        raise InputError(f"{path} is empty: it has no data file of type {_SUPPORTED_FORMATS}")
    return files


def open_tables(source: str, text_column: str) -> Iterator[Table]:
    """Yield a table for each file of `source`, or one for a whole hub dataset, in stored order."""
    if is_hub_dataset(source):
        yield source, _load_hub_dataset(source)
    else:
        yield from open_file_tables(list_data_files(Path(source)), text_column)


def open_file_tables(
    files: Iterable[Path], text_column: str, columns: Collection[str] | None = None
) -> Iterator[Table]:
    """Yield a table for each non-empty file. The other arguments are those of `read_file_rows`."""
    for file in files:
        if file.stat().st_size:
            yield str(file), read_file_rows(file, text_column, columns)


def sample_hub_rows(
    source: str, num_documents: int, seed: int, text_column: str, columns: Collection[str]
) -> Iterator[Row]:
    """Stream a pool of rows, from randomly chosen shards, to sample documents from.

    A stream cannot seek, so each shard gives its first rows. A dataset that is smaller than the
    pool is read whole.

    Args:
        source: A hub dataset.
        num_documents: The size of the sample that will be drawn from the pool.
        seed: Determines the shards.
        text_column: A column that the dataset must have.
        columns: Normalized names of the columns that are needed.

    Yields:
        Rows, shard by shard.
    """
    dataset = _load_hub_dataset(source)
    if dataset.column_names:
        names = select_columns(source, dataset.column_names, text_column, columns)
        dataset = dataset.select_columns(names)
    num_shards = dataset.num_shards
    num_sampled_shards = min(num_shards, num_documents, MAX_HUB_SHARDS)
    num_remaining = max(num_documents * HUB_OVERSAMPLING, MIN_HUB_ROWS)
    truncated_shards = []
    for num_visited, index in enumerate(np.random.default_rng(seed).permutation(num_shards)):
        quota = ceil_divide(num_remaining, max(1, num_sampled_shards - num_visited))
        shard = dataset.shard(num_shards, int(index))
        num_read = 0
        for row in islice(shard, quota):
            num_read += 1
            yield row
        num_remaining -= num_read
        if not num_remaining:
            return
        if num_read == quota:
            truncated_shards.append((shard, quota))
    # Later shards were shorter than their quotas.
    rest = (row for shard, quota in truncated_shards for row in islice(shard, quota, None))
    yield from islice(rest, num_remaining)


def read_records(source: str, column: str) -> Iterator[Row]:
    """Yield the rows of all tables of `source`, as `require_text_column` returns them."""
    for name, rows in open_tables(source, column):
        yield from require_text_column(name, rows, column)


def require_text_column(name: str, rows: Iterable[Row], column: str) -> Iterator[Row]:
    """Validate a table's text column while streaming it.

    Args:
        name: The table's name, for messages.
        rows: Its rows.
        column: The text column, in any letter case.

    Yields:
        Each row with normalized column names, and with "" for a missing text.

    Raises:
        InputError: If the table cannot be parsed, lacks `column`, or has a non-string in it.
    """
    key = normalize_column_name(column)
    has_column = False
    first_row = None
    # Parsers, codecs and the hub client each raise their own exception types.
    with wrap_errors(f"cannot read {name}", Exception):
        for row_number, stored_row in enumerate(rows, 1):
            first_row = first_row or stored_row
            row = {normalize_column_name(field): value for field, value in stored_row.items()}
            has_column = has_column or key in row
            if not has_column and row_number > MAX_ROWS_WITHOUT_COLUMN:
                break
            if is_missing(row.get(key)):
                row[key] = ""
            if not isinstance(row[key], str):
                raise InputError(f"{name}: row {row_number}: {column!r} is not a string")
            yield row
    if first_row and not has_column:
        raise InputError(f"{name} has no {column!r} column; it has {list(first_row)}")


def is_missing(value: object) -> bool:
    """Whether a cell is null, empty, or the NaN that pandas writes for a missing value."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _walk_directory(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Unlike `Path.rglob`, this follows directory links and does not ignore permission errors."""
    resolved = directory.resolve()
    if resolved in ancestors:
        return
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk_directory(path, (*ancestors, resolved))
        else:
            yield path


def _load_hub_dataset(source: str) -> Any:
    """Open `owner/name[:subset[:split]]` for streaming. The default split is `train`."""
    import datasets

    datasets.logging.set_verbosity(datasets.logging.CRITICAL + 1)  # it logs errors that it raises
    name, subset, split, *_ = f"{source}::".split(":")
    with wrap_errors(f"{source} is neither a path nor a reachable hub dataset", Exception):
        return datasets.load_dataset(name, subset or None, split=split or "train", streaming=True)
