"""Parquet files, read and written in bounded memory."""

import bisect
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nla_jax.errors import InputError, wrap_errors
from nla_jax.storage.files import atomic_write

ROWS_PER_READ = 1024


class ParquetRows:
    """A reader whose memory depends on neither the file size nor the row group size.

    Args:
        path: A local or `gs://` file.
        columns: The columns to read, where the file has them. None reads all.

    Raises:
        InputError: If the file is missing, corrupt or empty.
    """

    _batches: Iterator[pa.Table]
    _buffer: pa.Table
    _buffer_start: int  # The row index of the buffer's first row.

    def __init__(self, path: Path, columns: Collection[str] | None = None) -> None:
        if not path.exists():
            raise InputError(f"{path}: no such file")
        self.path = path
        with wrap_errors(path, OSError, pa.ArrowException):
            self._file = pq.ParquetFile(path.open("rb"), buffer_size=2**20, pre_buffer=False)
        self.schema: pa.Schema = self._file.schema_arrow
        self.columns = [name for name in self.schema.names if columns is None or name in columns]
        if not len(self):
            raise InputError(f"{path} has no rows")
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._group_starts = list(accumulate((group.num_rows for group in groups), initial=0))
        self._seek_group(0)

    def __len__(self) -> int:
        return self._file.metadata.num_rows

    def __iter__(self) -> Iterator[pa.Table]:
        return self._read_batches(0)

    def __getitem__(self, rows: slice) -> pa.Table:
        """Read a slice. This is fastest when slices are read in increasing order."""
        start, stop, _ = rows.indices(len(self))
        if start >= stop:
            return self._buffer.slice(0, 0)
        group_index = bisect.bisect_right(self._group_starts, start) - 1
        if start < self._buffer_start or self._group_starts[group_index] > self._buffer_stop:
            self._seek_group(group_index)
        while True:
            num_skipped = min(start - self._buffer_start, len(self._buffer))
            self._buffer = self._buffer.slice(num_skipped)
            self._buffer_start += num_skipped
            if self._buffer_stop >= stop:
                return self._buffer.slice(0, stop - start)
            self._buffer = pa.concat_tables([self._buffer, next(self._batches)])

    @property
    def _buffer_stop(self) -> int:
        return self._buffer_start + len(self._buffer)

    def _read_batches(self, first_group_index: int) -> Iterator[pa.Table]:
        with wrap_errors(self.path, OSError, pa.ArrowException):
            for group_index in range(first_group_index, self._file.num_row_groups):
                for batch in self._file.iter_batches(ROWS_PER_READ, [group_index], self.columns):
                    yield pa.Table.from_batches([batch])

    def _seek_group(self, group_index: int) -> None:
        self._batches = self._read_batches(group_index)
        self._buffer = self.schema.empty_table().select(self.columns)
        self._buffer_start = self._group_starts[group_index]


def write_parquet(path: Path, tables: Iterable[pa.Table]) -> int:
    """Write one or more tables of the same schema atomically, and return the number of rows."""
    remaining_tables = iter(tables)
    first_table = next(remaining_tables)
    num_rows = 0
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("wb") as file,
        pq.ParquetWriter(file, first_table.schema) as writer,
    ):
        for table in chain([first_table], remaining_tables):
            writer.write_table(table)
            num_rows += len(table)
    return num_rows
