"""Exclusion of training documents from evaluation data.

A document matches by the digest of its id, by the digest of its text, or by its normalized prefix.
Prefixes identify a text that has another id, was truncated to a context, or has another ending.
"""

import bisect
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Protocol, Self

from nla_jax.data.activations import (
    CONTEXT_COLUMN,
    DOCUMENT_COLUMN,
    ActivationDataset,
    get_contexts,
)
from nla_jax.data.corpus import Document, DocumentFile, compute_text_digest, get_document_digest
from nla_jax.errors import InputError
from nla_jax.progress import logger
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.parquet import ParquetRows

TRAINING_SPLITS = ("av_sft", "ar_sft", "rl")
# Prefix lengths, in characters after normalization.
MATCH_LENGTH = 150  # texts that agree this far are copies
MIN_TRUNCATED_LENGTH = 32  # a shorter text may be another's prefix by chance
MAX_PREFIX_LENGTH = 1024
MAX_TEXT_LENGTH = 4 * MAX_PREFIX_LENGTH  # before normalization
# A prefix that this many indexed texts share, such as a system prompt, identifies none of them.
BOILERPLATE_COUNT = 4


class TrainedModel(Protocol):
    """An `NLA` or an `NLACheckpoint`."""

    @property
    def trained_on(self) -> frozenset[str]: ...

    @property
    def run_directory(self) -> Path | None: ...


@dataclass(frozen=True)
class TrainingDocumentIndex:
    """A set of documents that also contains their copies and truncations.

    Attributes:
        digests: Digests of document ids, texts and prefixes.
        prefixes: Normalized prefixes, sorted. None is a prefix of another.
    """

    digests: frozenset[str] = frozenset()
    prefixes: tuple[str, ...] = ()

    @classmethod
    def from_documents(cls, documents: Iterable[Document], digests: Iterable[str] = ()) -> Self:
        """Index `documents`, in addition to those known only by their `digests`."""
        all_digests = set(digests)
        prefixes = set()
        for document in documents:
            all_digests.add(get_document_digest(document.id))
            if document.text:
                all_digests.add(compute_text_digest(document.text))
                prefixes.add(_normalize_prefix(document.text))
        return cls(frozenset(all_digests), tuple(_keep_longest_prefixes(prefixes)))

    @classmethod
    def from_nlas(cls, nlas: Iterable[TrainedModel], run_directory: Path | None = None) -> Self:
        """Index the training documents of several NLAs.

        Args:
            nlas: NLAs or checkpoints. Each gives its recorded digests and, if it is still in its
                run directory, the texts of that run.
            run_directory: One more run whose training splits are indexed.

        Returns:
            The union of all these documents.
        """
        nlas = list(nlas)
        directories = dict.fromkeys([run_directory, *(nla.run_directory for nla in nlas)])
        documents = (
            document
            for directory in filter(None, directories)
            for split in TRAINING_SPLITS
            for document in _read_split_documents(directory, split)
        )
        return cls.from_documents(documents, (digest for nla in nlas for digest in nla.trained_on))

    def export_digests(self) -> frozenset[str]:
        """Return the digests by which a saved NLA recognizes these documents without its run."""
        return self.digests | {
            _compute_prefix_digest(prefix)
            for prefix in self.prefixes
            if len(prefix) >= MATCH_LENGTH and not self._measure_overlap(prefix)[1]
        }

    def __contains__(self, document: object) -> bool:
        return isinstance(document, Document) and self._contains_any(document.id, [document.text])

    def compute_unseen_mask(self, documents: Sequence[Document]) -> list[bool]:
        """Return whether each entry is unseen. Entries that share an id get the same result."""
        texts_by_id = defaultdict(list)
        for document in documents:
            texts_by_id[document.id].append(document.text)
        seen_ids = {id_ for id_, texts in texts_by_id.items() if self._contains_any(id_, texts)}
        return [document.id not in seen_ids for document in documents]

    def find_unseen_indices(self, documents: Sequence[Document], source: object) -> list[int]:
        """Find the entries that are not in the index, and log how many are.

        Args:
            documents: Documents, pieces of documents, or contexts.
            source: The name of their file or corpus, for messages.

        Returns:
            Ascending indices into `documents`.

        Raises:
            InputError: If every entry is in the index.
        """
        mask = self.compute_unseen_mask(documents)
        indices = [index for index, is_unseen in enumerate(mask) if is_unseen]
        if not indices:
            raise InputError(f"{source}: an NLA was trained on all of it")
        if len(indices) < len(documents):
            num_excluded = len(documents) - len(indices)
            logger.warning(f"{source}: left out {num_excluded} rows that an NLA was trained on")
        return indices

    def drop_trained_rows(self, dataset: ActivationDataset, source: object) -> ActivationDataset:
        """Apply `find_unseen_indices` to the rows of `dataset`."""
        return dataset.take(self.find_unseen_indices(get_row_documents(dataset), source))

    def _contains_any(self, document_id: str, texts: Sequence[str]) -> bool:
        if get_document_digest(document_id) in self.digests:
            return True
        # A document's longest context decides: its shorter ones are more likely to be generic.
        return any(
            compute_text_digest(text) in self.digests
            or self._contains_prefix(_normalize_prefix(text))
            for text in _keep_longest_prefixes(filter(None, texts))
        )

    def _contains_prefix(self, prefix: str) -> bool:
        if _compute_prefix_digest(prefix) in self.digests:
            return True
        overlaps, boilerplate_length = self._measure_overlap(prefix)
        return any(
            length >= boilerplate_length + MATCH_LENGTH
            or (
                length == min(len(prefix), len(indexed))
                and length >= max(MIN_TRUNCATED_LENGTH, boilerplate_length + 1)
            )
            for indexed, length in overlaps.items()
        )

    def _measure_overlap(self, prefix: str) -> tuple[dict[str, int], int]:
        """Return the common prefix length with each nearest entry, and the boilerplate length."""
        index = bisect.bisect(self.prefixes, prefix)
        neighbors = self.prefixes[max(0, index - BOILERPLATE_COUNT) : index + BOILERPLATE_COUNT]
        overlaps = {text: len(os.path.commonprefix([prefix, text])) for text in neighbors}  # noqa: RUF071
        lengths = sorted(n for n in overlaps.values() if n >= MIN_TRUNCATED_LENGTH)
        return overlaps, lengths[-BOILERPLATE_COUNT] if len(lengths) >= BOILERPLATE_COUNT else 0


def get_row_documents(dataset: ActivationDataset) -> list[Document]:
    """Return each row's document id and context. A row without an id is its own document."""
    num_rows = len(dataset.vectors)
    document_ids = dataset.documents or [f"unidentified row {row}" for row in range(num_rows)]
    return list(map(Document, document_ids, dataset.contexts or [""] * num_rows))


def _read_split_documents(run_directory: Path, split: str) -> Iterator[Document]:
    """Read a split's corpus texts or, if the run imported dataset files, its longest contexts."""
    corpus_path = run_directory / "data" / f"{split}_corpus.parquet"
    rows_path = run_directory / "data" / f"{split}.parquet"
    if corpus_path.exists():
        yield from DocumentFile(corpus_path)
    elif rows_path.exists():
        contexts: dict[str, list[str]] = defaultdict(list)
        for table in ParquetRows(rows_path, [DOCUMENT_COLUMN, CONTEXT_COLUMN]):
            for id_, text in zip(
                table[DOCUMENT_COLUMN].to_pylist(), get_contexts(table), strict=True
            ):
                contexts[id_] = _keep_longest_prefixes([*contexts[id_], text[:MAX_TEXT_LENGTH]])
        for id_, texts in contexts.items():
            yield from (Document(id_, text) for text in texts or [""])


def _normalize_prefix(text: str) -> str:
    # U+FFFD ends a context whose last token ends inside a character.
    prefix = unicodedata.normalize("NFC", text[:MAX_TEXT_LENGTH].rstrip("\ufffd"))
    return " ".join(prefix.lower().split())[:MAX_PREFIX_LENGTH]


def _keep_longest_prefixes(texts: Iterable[str]) -> list[str]:
    """Sort `texts`, and drop each one that is a prefix of another."""
    ordered = sorted({text.rstrip("\ufffd") for text in texts})
    return [text for text, after in pairwise([*ordered, ""]) if not after.startswith(text)]


def _compute_prefix_digest(prefix: str) -> str:
    return compute_digest("prefix", prefix[:MATCH_LENGTH])
