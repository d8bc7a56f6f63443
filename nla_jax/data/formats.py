"""Streaming parsers for the file formats of corpora and other text tables.

JSON and CSV rows are parsed one at a time and without a schema, so the types of unused fields never
matter. PyArrow decompresses files and reads the columnar formats.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nla_jax.errors import InputError
from nla_jax.progress import logger

Row = dict[str, Any]

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".md")
COLUMNAR_SUFFIXES = (".parquet", ".arrow")
SUFFIXES = (*JSON_SUFFIXES, *DELIMITED_SUFFIXES, *TEXT_SUFFIXES, *COLUMNAR_SUFFIXES)
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4"}

ROWS_PER_BATCH = 256
_DELIMITERS = ",;\t|"
_MAX_CSV_FIELD_LENGTH = 2**31 - 1  # the default is 131,072 characters
_JSON_DECODER = json.JSONDecoder(strict=False)
_NON_WHITESPACE = re.compile(r"\S")


def get_format_suffix(path: Path) -> str | None:
    """Return the entry of `SUFFIXES` that `path` has before any compression suffix."""
    suffix = path.suffix.lower()
    if suffix not in CODECS:
        return suffix if suffix in SUFFIXES else None
    suffix = Path(path.stem).suffix.lower()
    return suffix if suffix in SUFFIXES and suffix not in COLUMNAR_SUFFIXES else None


def normalize_column_name(name: str) -> str:
    return name.strip().lower()


def read_file_rows(
    path: Path, text_column: str, columns: Collection[str] | None = None
) -> Iterator[Row]:
    """Stream the rows of one file.

    Args:
        path: A file for which `get_format_suffix` is not None.
        text_column: A column that the file must have. It identifies a CSV file's delimiter.
        columns: Normalized names of the columns to read from a columnar file. Default: all.

    Yields:
        Each row, with the column names as stored. A text file is one row with the column `text`.

    Raises:
        InputError: If the file is malformed. Decoding and I/O errors are not converted.
    """
    suffix = get_format_suffix(path)
    if suffix in JSON_SUFFIXES:
        yield from _read_json(path, text_column)
    elif suffix in DELIMITED_SUFFIXES:
        yield from _read_delimited(path, text_column, is_tsv=suffix == ".tsv")
    elif suffix in TEXT_SUFFIXES:
        with _open_text(path) as file:
            yield {"text": file.read()}
    elif suffix == ".parquet":
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as parquet:
            names = select_columns(path, parquet.schema_arrow.names, text_column, columns)
            for batch in parquet.iter_batches(ROWS_PER_BATCH, columns=names):
                yield from batch.to_pylist()
    else:
        yield from _read_arrow(path, text_column, columns)


def select_columns(
    source: object, names: list[str], text_column: str, columns: Collection[str] | None
) -> list[str]:
    """Return the `names` that are in `columns`. Raise `InputError` if none is `text_column`."""
    if normalize_column_name(text_column) not in map(normalize_column_name, names):
        raise InputError(f"{source} has no {text_column!r} column; it has {names}")
    return [name for name in names if columns is None or normalize_column_name(name) in columns]


def _open_text(path: Path, newline: str | None = None) -> io.TextIOWrapper:
    stream = pa.input_stream(path, compression=CODECS.get(path.suffix.lower()))
    return io.TextIOWrapper(stream, encoding="utf-8-sig", newline=newline)


def _read_arrow(path: Path, text_column: str, columns: Collection[str] | None) -> Iterator[Row]:
    """Read the IPC stream format, which `datasets` writes, or the IPC file format."""
    with pa.memory_map(str(path)) as file:
        is_file_format = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_file(file) if is_file_format else pa.ipc.open_stream(file)
        names = select_columns(path, reader.schema.names, text_column, columns)
        for batch in reader.read_all().select(names).to_batches(ROWS_PER_BATCH):
            yield from batch.to_pylist()


def _read_json(path: Path, text_column: str) -> Iterator[Row]:
    for line_number, value in _read_json_values(path):
        if isinstance(value, dict) and _is_column_oriented(path, value, text_column):
            yield from _transpose_columns(value)
            continue
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield item
            elif isinstance(value, list) and isinstance(item, str | None):
                yield {"text": item}
            else:
                raise InputError(
                    f"cannot read {path}: line {line_number}: expected a JSON object, "
                    f"got {type(item).__name__}"
                )


def _read_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value, with the number of the line on which parsing started."""
    # A JSONL file is not read whole because of one malformed line.
    may_span_lines = True
    with _open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                try:
                    values = _decode_json_values(line.rstrip())
                except json.JSONDecodeError:
                    if not may_span_lines:
                        raise
                    values = _decode_json_values((line + file.read()).rstrip())  # indented JSON
            except json.JSONDecodeError as error:
                raise InputError(
                    f"cannot read {path}: line {line_number + error.lineno - 1}, "
                    f"column {error.colno}: invalid JSON ({error.msg})"
                ) from error
            may_span_lines = get_format_suffix(path) == ".json"
            yield from ((line_number, value) for value in values)


def _decode_json_values(text: str) -> list[Any]:
    values = []
    end = 0
    while match := _NON_WHITESPACE.search(text, end):
        value, end = _JSON_DECODER.raw_decode(text, match.start())
        values.append(value)
    return values


def _is_column_oriented(path: Path, value: Row, text_column: str) -> bool:
    """Whether `value` maps column names to columns, as `DataFrame.to_json` writes it."""
    return (
        all(isinstance(column, list | dict) for column in value.values())
        and normalize_column_name(text_column) in map(normalize_column_name, value)
        and get_format_suffix(path) == ".json"
    )


def _transpose_columns(columns: Row) -> Iterator[Row]:
    rows: dict[Any, Row] = {}
    for name, column in columns.items():
        for index, cell in column.items() if isinstance(column, dict) else enumerate(column):
            rows.setdefault(index, {})[name] = cell
    return iter(rows.values())


def _read_delimited(path: Path, text_column: str, is_tsv: bool) -> Iterator[Row]:
    csv.field_size_limit(_MAX_CSV_FIELD_LENGTH)
    delimiter, names = _read_header(path, text_column, is_tsv)
    is_quoted = not (is_tsv and delimiter == "\t") or _is_quoted_tsv(path, len(names))
    with _open_text(path, newline="") as file:
        reader = csv.reader(
            file,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            strict=True,
        )
        records = (fields for fields in reader if len(fields) > 1 or "".join(fields).strip())
        try:
            next(records, None)
            for fields in records:
                # Without quoting, a short row may be part of a text that contains a line break.
                if len(fields) > len(names) or (not is_quoted and len(fields) < len(names)):
                    raise InputError(
                        f"cannot read {path}: Expected {len(names)} fields in line "
                        f"{reader.line_num}, got {len(fields)}; check its delimiters and quotes"
                    )
                yield dict(zip_longest(names, fields, fillvalue=""))
        except csv.Error as error:
            raise InputError(
                f"cannot read {path}: line {reader.line_num}: invalid quoting ({error})"
            ) from error


def _read_header(path: Path, text_column: str, is_tsv: bool) -> tuple[str, list[str]]:
    """Return the delimiter that makes `text_column` a field of the first line, and the fields."""
    with _open_text(path) as file:
        line = next((line for line in file if line.strip()), "")
    for delimiter in chain("\t" if is_tsv else "", _DELIMITERS):
        names = next(csv.reader([line], delimiter=delimiter), [])
        if normalize_column_name(text_column) in map(normalize_column_name, names):
            names = [name or f"column {index}" for index, name in enumerate(names)]
            if len(set(names)) < len(names):
                raise InputError(f"{path} has duplicate column names: {names}")
            return delimiter, names
    raise InputError(
        f"{path} has no {text_column!r} column: its first line should name the columns, "
        f"and is {line.strip()[:80]!r}"
    )


def _is_quoted_tsv(path: Path, num_columns: int) -> bool:
    """Whether quotes delimit fields, as spreadsheets and pandas write TSV, or are plain text.

    Raises:
        InputError: If both readings are valid and they give different numbers of rows.
    """
    record_lines: list[str] = []

    def track_lines(lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    ambiguous_lines = None
    with _open_text(path, newline="") as file:
        reader = csv.reader(track_lines(file), delimiter="\t", strict=True)
        try:
            for _ in reader:
                tab_counts = {line.count("\t") for line in record_lines if line.strip()}
                if len(record_lines) > 1 and tab_counts == {num_columns - 1}:
                    first_line = reader.line_num - len(record_lines) + 1
                    ambiguous_lines = ambiguous_lines or f"{first_line} to {reader.line_num}"
                record_lines.clear()
        except csv.Error:
            return False
    if ambiguous_lines:
        message = f"{path}: lines {ambiguous_lines} are either one quoted row or separate rows"
        if num_columns > 1:
            raise InputError(f"{message}; rename the file to .csv for the first, or use JSONL")
        # With one column, every quoted text that contains a line break looks like this.
        logger.warning(f"{message}; they are read as one")
    return True
