"""An append-only JSONL file of results, from which interrupted work resumes."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nla_jax.errors import InputError
from nla_jax.runtime import distributed
from nla_jax.storage.files import check_output, wrap_write_errors, write_jsonl
from nla_jax.storage.locks import lock_output
from nla_jax.storage.paths import is_stream

Row = dict[str, Any]
RowId = tuple[Any, ...]


class ResultLog:
    """Result rows, each with a `key` field that is a digest of its inputs.

    Every process holds all rows, and the main process writes them.

    Args:
        path: The JSONL file. With None, rows stay in memory. A stream is written once, at the end.
        id_fields: The fields that identify a row. Each row must start with the first of them.

    Raises:
        InputError: If `path` has a line that is not such a row.
    """

    def __init__(self, path: Path | None, id_fields: Sequence[str]) -> None:
        self.path = path
        self._id_fields = id_fields
        self._resumable_path = None if path is None or is_stream(path) else path
        stored_rows = distributed.run_on_main_process(self._read_rows)
        self._rows = {self._get_row_id(row): row for row in stored_rows}
        self._is_appendable = False

    def __contains__(self, row_id: RowId) -> bool:
        return row_id in self._rows

    def __getitem__(self, row_id: RowId) -> Row:
        return self._rows[row_id]

    @property
    def rows(self) -> list[Row]:
        return [self._rows[row_id] for row_id in sorted(self._rows)]

    def check(self, compute_key: Callable[[Row], str], input_names: str) -> None:
        """Check that the stored rows were computed from the current inputs.

        Args:
            compute_key: Returns the `key` that the current inputs give a row.
            input_names: What the key depends on, for the error message.

        Raises:
            InputError: If any row has another key.
        """
        for row in self._rows.values():
            try:
                is_current = row["key"] == compute_key(row)
            except (LookupError, TypeError):
                is_current = False
            if not is_current:
                raise InputError(
                    f"{self.path} holds results from other {input_names}; "
                    "choose another output, or delete it"
                )

    def add(self, local_rows: Sequence[Row]) -> None:
        """Append the rows of every process. This is collective."""
        rows = [row for batch in distributed.all_gather_object(list(local_rows)) for row in batch]
        path = self._resumable_path
        if path and rows and distributed.is_main_process():
            if not self._is_appendable:  # A killed writer may have left a truncated line.
                self.rewrite()
            with wrap_write_errors(path), path.open("ab") as file:
                file.write(b"".join(json.dumps(row).encode() + b"\n" for row in rows))
                file.flush()
                os.fsync(file.fileno())
        self._rows |= {self._get_row_id(row): row for row in rows}

    def rewrite(self) -> None:
        """Replace the file with all rows, sorted by id."""
        if self.path and (self._rows or self._has_file()):
            write_jsonl(self.path, self.rows)
        self._is_appendable = True

    def _has_file(self) -> bool:
        return self._resumable_path is not None and self._resumable_path.exists()

    def _get_row_id(self, row: Row) -> RowId:
        return tuple(row[field] for field in self._id_fields)

    def _read_rows(self) -> list[Row]:
        if self.path is None or not self._has_file():
            return []
        rows = []
        for line_number, line in enumerate(self.path.read_bytes().splitlines(keepends=True), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                hash((self._get_row_id(row), row["key"]))  # The fields exist and are scalars.
            except (ValueError, LookupError, TypeError) as error:
                if isinstance(error, ValueError) and self._is_truncated_row(line):
                    continue
                raise InputError(
                    f"{self.path}: line {line_number} is not a result of this command; "
                    "choose another output"
                ) from error
            rows.append(row)
        return rows

    def _is_truncated_row(self, line: bytes) -> bool:
        prefix = f"{{{json.dumps(self._id_fields[0])}: ".encode()
        return not line.endswith(b"\n") and prefix.startswith(line[: len(prefix)])


@contextmanager
def open_result_log(path: Path | None, id_fields: Sequence[str]) -> Iterator[ResultLog]:
    """Lock and open a log, and sort its file if the block succeeds. This is collective.

    Args:
        path: The JSONL file, or None to keep the rows in memory only.
        id_fields: The fields that identify a row.

    Yields:
        The log, with any rows that the file already has.

    Raises:
        InputError: If `path` is not writable, is locked, or has other content.
    """
    if path is None:
        yield ResultLog(None, id_fields)
        return
    distributed.run_on_main_process(lambda: check_output(path))
    with lock_output(path):
        log = ResultLog(path, id_fields)
        yield log
        distributed.run_on_main_process(log.rewrite)
