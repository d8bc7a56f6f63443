"""Deduplication and sampling of a corpus's documents."""

import heapq
import itertools
import re
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from nla_jax.data.formats import normalize_column_name
from nla_jax.data.readers import (
    Table,
    is_hub_dataset,
    is_missing,
    list_data_files,
    open_file_tables,
    require_text_column,
    sample_hub_rows,
)
from nla_jax.errors import InputError
from nla_jax.progress import logger
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.parquet import ParquetRows, write_parquet

TEXT_COLUMN = "text"
GROUP_COLUMN = "article"
DOCUMENTS_PER_SHUFFLE = 4096
DOCUMENTS_PER_CHUNK = 256


@dataclass(frozen=True)
class Document:
    """One text. The pieces of a longer text share an `id`, so that they stay in one split."""

    id: str  # <file name>:<digest of the first piece>
    text: str


def compute_text_digest(text: str) -> str:
    return compute_digest(text.encode())


def get_document_digest(document_id: str) -> str:
    """Return the part of an id that does not depend on the document's file or row."""
    match = re.search(r":([0-9a-f]{16})$", document_id)
    # The ids of kitft and EasyNLA end in a row index.
    return match[1] if match else compute_digest(document_id)


class Corpus:
    """A seeded sample of the distinct, non-empty documents of a file, directory or hub dataset.

    Local texts are read again on each iteration. A hub dataset's sample is held in memory.

    Attributes:
        ids: The distinct ids of the sampled documents, shuffled by the seed.
        num_excluded: The number of ids that were excluded before sampling.
    """

    def __init__(
        self,
        source: str,
        max_documents: int | None = None,
        seed: int = 0,
        *,
        text_column: str = TEXT_COLUMN,
        group_column: str = GROUP_COLUMN,
        exclude: Collection[str] = (),
        exclude_documents: Container[Document] = (),
    ) -> None:
        """Scan `source` and draw the sample.

        Args:
            source: A path, or `owner/name[:subset[:split]]`.
            max_documents: The sample size. Default: all documents, for a local source only.
            seed: Determines the sample and its order.
            text_column: The column that holds the text.
            group_column: Rows of a file that have the same value here share an id.
            exclude: Digests of ids that are not sampled.
            exclude_documents: Documents that are not sampled, nor are others with their ids.

        Raises:
            InputError: If `source` cannot be read or no document remains.
        """
        self.source = source
        self._seed = seed
        self._text_column = text_column
        self._group_column = group_column
        self._columns = {normalize_column_name(name) for name in (text_column, group_column)}
        self._is_hub = is_hub_dataset(source)
        tables: Iterable[Table]
        if not self._is_hub:
            self._files = list_data_files(Path(source))
            tables = open_file_tables(self._files, text_column, self._columns)
        elif max_documents:
            rows = sample_hub_rows(source, max_documents, seed, text_column, self._columns)
            tables = [(source, rows)]
        else:
            raise InputError(
                f"{source} is not a file or directory; a hub dataset needs a document limit"
            )

        excluded_ids: set[str] = set()

        def scan_candidates() -> Iterator[tuple[str, int, Document]]:
            for index, document in enumerate(self._read_documents(tables, log_skipped=True)):
                if get_document_digest(document.id) in exclude or document in exclude_documents:
                    excluded_ids.add(document.id)
                else:
                    entry = document if self._is_hub else _replace_text_with_digest(document)
                    yield self._compute_rank(document), index, entry

        candidates = scan_candidates()
        sample = heapq.nsmallest(max_documents, candidates) if max_documents else sorted(candidates)
        self._sample = {index: entry for _, index, entry in sample if entry.id not in excluded_ids}
        self.num_excluded = len(excluded_ids)
        if not self._sample:
            condition = " that the NLA was not trained on" if excluded_ids else ""
            raise InputError(f"the corpus {source} is empty: it has no text{condition}")
        self.ids = list(dict.fromkeys(entry.id for entry in self._sample.values()))

    def read_shuffled(self, ids: Collection[str] | None = None) -> Iterator[Document]:
        """Like `read_in_order`, but shuffled in windows of `DOCUMENTS_PER_SHUFFLE` documents."""
        remaining = self.read_in_order(ids)
        while window := list(itertools.islice(remaining, DOCUMENTS_PER_SHUFFLE)):
            yield from sorted(window, key=self._compute_rank)

    def read_in_order(self, ids: Collection[str] | None = None) -> Iterator[Document]:
        """Yield the sampled documents that have one of `ids` (default: all), in stored order."""
        documents: Iterator[Document]
        if self._is_hub:
            documents = (self._sample[index] for index in sorted(self._sample))
        else:
            documents = self._reread_sample()
        return (document for document in documents if ids is None or document.id in ids)

    def _reread_sample(self) -> Iterator[Document]:
        tables = open_file_tables(self._files, self._text_column, self._columns)
        documents = self._read_documents(tables, log_skipped=False)
        for index in range(max(self._sample) + 1):
            document = next(documents, None)
            if index in self._sample:
                if document is None or _replace_text_with_digest(document) != self._sample[index]:
                    raise InputError(f"{self.source} changed while it was being read")
                yield document

    def _compute_rank(self, document: Document) -> str:
        return compute_digest(self._seed, get_document_digest(document.id))

    def _read_documents(self, tables: Iterable[Table], log_skipped: bool) -> Iterator[Document]:
        text_key = normalize_column_name(self._text_column)
        group_key = normalize_column_name(self._group_column)
        seen_digests: set[str] = set()
        for name, rows in tables:
            file_name = Path(name).name
            group_ids: dict[str, str] = {}
            num_blank = 0
            for row_number, row in enumerate(require_text_column(name, rows, self._text_column), 1):
                text = row[text_key]
                if not text or text.isspace():
                    num_blank += 1
                    continue
                try:
                    digest = compute_text_digest(text)
                except UnicodeError as error:
                    raise InputError(f"cannot read {name}: row {row_number}: {error}") from error
                if digest in seen_digests:  # a duplicate could be assigned to another split
                    continue
                seen_digests.add(digest)
                document_id = f"{file_name}:{digest}"
                group = row.get(group_key)
                if isinstance(group, float) and group.is_integer():
                    group = int(group)  # 1 and 1.0 are the same JSON number
                if not is_missing(group):
                    document_id = group_ids.setdefault(str(group), document_id)
                yield Document(document_id, text)
            if num_blank and seen_digests and log_skipped:
                logger.warning(f"{name}: skipped {num_blank} rows with no text")


def _replace_text_with_digest(document: Document) -> Document:
    return Document(document.id, compute_text_digest(document.text))


def build_documents_table(documents: Iterable[Document]) -> pa.Table:
    schema = pa.schema([("id", pa.string()), ("text", pa.string())])
    return pa.Table.from_pylist([vars(document) for document in documents], schema)


def write_documents(path: Path, documents: Iterator[Document]) -> None:
    """Write `documents` to the parquet file `path`, one chunk at a time."""
    chunks = iter(lambda: list(itertools.islice(documents, DOCUMENTS_PER_CHUNK)), [])
    write_parquet(path, map(build_documents_table, chunks))


class DocumentFile:
    """A file from `write_documents`, read by slices or as a stream."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows = ParquetRows(path)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: slice) -> list[Document]:
        return [Document(**row) for row in self._rows[rows].to_pylist()]

    def __iter__(self) -> Iterator[Document]:
        for table in ParquetRows(self._path):
            yield from (Document(**row) for row in table.to_pylist())
