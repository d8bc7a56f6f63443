"""A random-access file of (vector, text) records. Parquet cannot read single rows efficiently."""

import io
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Self

import numpy as np
from jaxtyping import Float

from nla_jax.storage.files import atomic_write
from nla_jax.storage.paths import is_bucket_path

Records = tuple[Float[np.ndarray, "B D"], Sequence[str]]
RangeReader = Callable[[list[int], list[int]], list[bytes]]  # from start and end offsets

RECORDS_FILE = "records"
INDEX_FILE = "index"


class RecordStore:
    """Records in two files, of which the index is held in memory.

    `records` has each row's float32 vector followed by its UTF-8 text. `index` is an int64 array:
    the vector width, the offset of each record, and the size of `records`.
    """

    def __init__(self, read_ranges: RangeReader, index: bytes) -> None:
        entries = np.frombuffer(index, "<i8")
        self.width = int(entries[0])
        self._offsets = entries[1:]
        self._read_ranges = read_ranges

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Open a store in a local directory or a bucket."""
        path = directory / RECORDS_FILE
        if is_bucket_path(path):
            read_ranges = partial(_read_bucket_ranges, path)
        else:
            read_ranges = partial(_read_file_ranges, path.open("rb"))
        return cls(read_ranges, (directory / INDEX_FILE).read_bytes())

    @classmethod
    def from_arrays(cls, vectors: Float[np.ndarray, "B D"], texts: Sequence[str] = ()) -> Self:
        """Build a store in memory. Without `texts`, each record's text is empty."""
        records = io.BytesIO()
        index = io.BytesIO()
        _write_records(records, index, [(vectors, texts or [""] * len(vectors))])
        return cls(partial(_read_file_ranges, records), index.getvalue())

    @staticmethod
    def write(directory: Path, chunks: Iterable[Records]) -> None:
        """Write a store. The index appears last, and marks it as complete."""
        with (
            atomic_write(directory / INDEX_FILE) as temporary_path,
            (directory / RECORDS_FILE).open("wb") as records,
            temporary_path.open("wb") as index,
        ):
            _write_records(records, index, chunks)

    @staticmethod
    def exists(directory: Path) -> bool:
        return all((directory / name).exists() for name in (RECORDS_FILE, INDEX_FILE))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def take(self, rows: Sequence[int] | np.ndarray) -> Records:
        """Read the records at the indices `rows`."""
        indices = np.asarray(rows, np.int64)
        records = self._read_ranges(
            self._offsets[indices].tolist(), self._offsets[indices + 1].tolist()
        )
        vectors = [np.frombuffer(record, "<f4", self.width) for record in records]
        texts = [record[4 * self.width :].decode() for record in records]
        return np.array(vectors, np.float32).reshape(len(indices), self.width), texts


def _read_file_ranges(file: IO[bytes], starts: list[int], ends: list[int]) -> list[bytes]:
    records = []
    for start, end in zip(starts, ends, strict=True):
        file.seek(start)
        records.append(file.read(end - start))
    return records


def _read_bucket_ranges(path: Path, starts: list[int], ends: list[int]) -> list[bytes]:
    """gcsfs sends these requests concurrently."""
    import fsspec

    if not starts:
        return []
    paths = [str(path)] * len(starts)
    return fsspec.filesystem("gcs").cat_ranges(paths, starts, ends, on_error="raise")


def _write_records(records: IO[bytes], index: IO[bytes], chunks: Iterable[Records]) -> None:
    offset = 0
    for chunk_index, (vectors, texts) in enumerate(chunks):
        entries = [vectors.shape[1], 0] if chunk_index == 0 else []
        for vector, text in zip(vectors.astype("<f4"), texts, strict=True):
            offset += records.write(vector.tobytes() + text.encode())
            entries.append(offset)
        index.write(np.array(entries, "<i8").tobytes())
