"""Extraction of activations at sampled positions of documents."""

import hashlib
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
from pydantic import NonNegativeInt, PositiveInt

from nla_jax.base_config import BaseConfig
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.data.activations import DOCUMENT_COLUMN, build_activation_table
from nla_jax.data.corpus import DOCUMENTS_PER_CHUNK, Document, DocumentFile
from nla_jax.data.dataset_files import write_dataset
from nla_jax.errors import InputError
from nla_jax.evaluation.contexts import decode_contexts
from nla_jax.inference.activations import extract_activations, extract_last_token_outputs
from nla_jax.runtime import distributed
from nla_jax.runtime.config import Runtime
from nla_jax.storage.chunk_cache import ChunkedMap
from nla_jax.storage.hashing import compute_digest

# Far above any tokenizer's average. It avoids tokenizing the unused part of a long document.
MAX_CHARACTERS_PER_TOKEN = 32
# Each row stores its whole context, so a document's rows take positions * tokens of memory.
BYTES_PER_CONTEXT_TOKEN = 8  # an int32 id and about four bytes of text
MAX_CHUNK_BYTES = 2**28
MAX_CONTEXT_TOKENS_PER_DOCUMENT = 2**26  # every position of 11,584 tokens


class ExtractionConfig(BaseConfig):
    """Which positions of a document are sampled. The defaults are those of kitft and EasyNLA."""

    DIGEST_NAME: ClassVar[str] = "Extraction"

    positions_per_document: PositiveInt = 10
    min_position: NonNegativeInt = 50
    max_tokens: PositiveInt = 4096


@dataclass(frozen=True)
class DocumentPositions:
    """A document's id, its token ids, and the positions sampled from it."""

    DIGEST_NAME: ClassVar[str] = "Site"

    document: str
    tokens: list[int]
    positions: list[int]


@dataclass(frozen=True)
class ExtractionCounts:
    """The number of rows written, and the number of documents that have at least one."""

    num_rows: int
    num_documents: int


@dataclass(frozen=True)
class Extractor:
    """Extracts the output of block `layer` of `base`, in chunks of bounded size."""

    base: PretrainedModel
    runtime: Runtime
    layer: int
    config: ExtractionConfig
    seed: int

    def validate(self, documents: Iterable[Document], source: str) -> None:
        """Check `documents` without running the model.

        Args:
            documents: Read to the end only if the model and config allow an invalid one.
            source: The name of the corpus, for messages.

        Raises:
            InputError: If no document is long enough, or one has a token outside the embedding
                table or exceeds `MAX_CONTEXT_TOKENS_PER_DOCUMENT`.
        """
        max_context_tokens = self._max_tokens * min(
            self._max_tokens, self.config.positions_per_document
        )
        first_token_without_embedding = self.base.tokenizer.decode(
            [self.base.config.vocab_size], keep_special=True
        )
        needs_full_scan = (
            bool(first_token_without_embedding)
            or max_context_tokens > MAX_CONTEXT_TOKENS_PER_DOCUMENT
        )
        remaining = iter(documents)
        has_positions = False
        while batch := list(islice(remaining, DOCUMENTS_PER_CHUNK if needs_full_scan else 1)):
            for sample in self._sample_positions(batch):
                _check_context_tokens(sample)
                has_positions = True
            if has_positions and not needs_full_scan:
                return
        if not has_positions:
            raise InputError(
                f"{source}: none of its documents has a token at or after position "
                f"{self.config.min_position} (min_position) and before {self._max_tokens} "
                "(max_tokens)"
            )

    def make_chunks(
        self, documents: list[Document] | DocumentFile, title: str = "extract"
    ) -> ChunkedMap:
        """Return a lazy sequence of tables in the `base` schema. `title` labels its progress."""

        def extract_chunk(rows: slice) -> pa.Table:
            samples = self._sample_positions(documents[rows])
            return extract_activation_table(self.base, self.runtime, self.layer, samples)

        chunk_size = self._compute_chunk_size(self._max_tokens)
        if chunk_size < DOCUMENTS_PER_CHUNK:
            # The documents may all be far shorter than max_tokens. A token has at least one byte.
            max_bytes = max(len(document.text.encode()) for document in documents)
            chunk_size = self._compute_chunk_size(min(self._max_tokens, max_bytes + 1))
        return ChunkedMap(title, len(documents), chunk_size, extract_chunk)

    def write(
        self, documents: DocumentFile, version: str, corpus: str, output: Path
    ) -> ExtractionCounts:
        """Extract into a dataset file. An interrupted call resumes from its finished chunks.

        Args:
            documents: The texts.
            version: A digest that identifies `documents`.
            corpus: The name of the corpus, for the sidecar.
            output: The parquet file.

        Returns:
            The numbers of rows and documents in `output`.
        """
        job_key = compute_digest(
            version, self.base.fingerprint, self.runtime.dtype, self.layer, self.config, self.seed
        )
        chunks = self.make_chunks(documents, f"extract {output.stem}")
        document_ids: set[str] = set()

        def record_document_ids(table: pa.Table) -> pa.Table:
            document_ids.update(table[DOCUMENT_COLUMN].unique().to_pylist())
            return table

        def write_tables(tables: Iterable[pa.Table]) -> tuple[int, int]:
            num_rows = write_dataset(
                output,
                map(record_document_ids, tables),
                self.base,
                self.layer,
                corpus=corpus,
                corpus_slice={"start": 0, "length": len(documents)},
                positions_per_doc=self.config.positions_per_document,
            )
            return num_rows, len(document_ids)

        with chunks.run_resumable(output, job_key, self.runtime.mesh) as tables:
            return ExtractionCounts(*distributed.run_on_main_process(lambda: write_tables(tables)))

    @property
    def _max_tokens(self) -> int:
        return min(self.config.max_tokens, self.base.config.max_position_embeddings)

    def _compute_chunk_size(self, num_tokens: int) -> int:
        num_rows = min(self.config.positions_per_document, num_tokens)
        return compute_documents_per_chunk(self.base, num_rows, num_tokens)

    def _sample_positions(self, documents: Sequence[Document]) -> list[DocumentPositions]:
        return sample_positions([self.base], documents, self.config, self.seed)[0]


def compute_documents_per_chunk(base: PretrainedModel, num_rows: int, num_tokens: int) -> int:
    """Return how many documents of `num_rows` rows and `num_tokens` tokens fit in one chunk."""
    row_bytes = 4 * base.config.hidden_size + BYTES_PER_CONTEXT_TOKEN * num_tokens
    return max(1, min(DOCUMENTS_PER_CHUNK, MAX_CHUNK_BYTES // (num_rows * row_bytes)))


def sample_positions(
    models: Sequence[PretrainedModel],
    documents: Sequence[Document],
    settings: ExtractionConfig,
    seed: int,
) -> list[list[DocumentPositions]]:
    """Sample positions as kitft and EasyNLA do, with a generator seeded for each document.

    Args:
        models: With several, only positions where all their tokenizers end a token at the same
            character are sampled.
        documents: The texts. One without an eligible position is skipped.
        settings: The number and range of positions. Special tokens are never sampled.
        seed: Combined with each document's id.

    Returns:
        For each model, the positions of the same documents.
    """
    max_tokens = min(
        settings.max_tokens, *(model.config.max_position_embeddings for model in models)
    )
    texts = [document.text[: max_tokens * MAX_CHARACTERS_PER_TOKEN] for document in documents]
    tokenizers = [model.tokenizer for model in models]
    encodings = zip(*(t.encode_all(texts, bos=True) for t in tokenizers), strict=True)
    samples: list[list[DocumentPositions]] = [[] for _ in models]
    for document, text, token_rows in zip(documents, texts, encodings, strict=True):
        if len(models) > 1:
            aligned_positions = find_aligned_positions(tokenizers, text)
        else:
            aligned_positions = list(zip(range(min(max_tokens, len(token_rows[0])))))
        candidates = [
            positions
            for positions in aligned_positions
            if all(
                settings.min_position <= position < max_tokens
                and token_ids[position] not in tokenizer.special_ids
                for position, token_ids, tokenizer in zip(
                    positions, token_rows, tokenizers, strict=True
                )
            )
        ]
        if not candidates:
            continue
        rng = random.Random(hashlib.sha256(f"{seed}|{document.id}".encode()).digest())
        selected = rng.sample(candidates, min(settings.positions_per_document, len(candidates)))
        for index, positions in enumerate(zip(*selected, strict=True)):
            token_ids = token_rows[index][: max(positions) + 1]
            samples[index].append(DocumentPositions(document.id, token_ids, list(positions)))
    return samples


def find_aligned_positions(tokenizers: Sequence[Tokenizer], text: str) -> list[tuple[int, ...]]:
    """Return each tokenizer's position at every character offset where all of them end a token."""
    boundaries = [tokenizer.get_token_boundaries(text) for tokenizer in tokenizers]
    return [
        tuple(positions[offset] for positions in boundaries)
        for offset in boundaries[0]
        if all(offset in positions for positions in boundaries)
    ]


def _check_context_tokens(sample: DocumentPositions) -> None:
    """Raise `InputError` if the rows of `sample` would take too much memory."""
    num_context_tokens = sum(sample.positions) + len(sample.positions)
    if num_context_tokens > MAX_CONTEXT_TOKENS_PER_DOCUMENT:
        raise InputError(
            f"document {sample.document}: its {len(sample.positions)} contexts have "
            f"{num_context_tokens} tokens in total, and the limit is "
            f"{MAX_CONTEXT_TOKENS_PER_DOCUMENT}; lower positions_per_document or max_tokens"
        )


def extract_activation_table(
    base: PretrainedModel, runtime: Runtime, layer: int, samples: Sequence[DocumentPositions]
) -> pa.Table:
    """Run the model on sampled positions. Contexts that are prefixes of another share its pass.

    Args:
        base: The model.
        runtime: Its dtype and mesh.
        layer: The block whose output is read.
        samples: The documents and their positions.

    Returns:
        A table in the `base` schema, with token ids, that has a row for each position.

    Raises:
        InputError: If a sample exceeds `MAX_CONTEXT_TOKENS_PER_DOCUMENT`.
    """
    for sample in samples:
        _check_context_tokens(sample)
    token_rows = [
        sample.tokens[: position + 1] for sample in samples for position in sample.positions
    ]
    extract = partial(extract_activations, base.load(runtime), layer)
    vectors = np.array(extract_last_token_outputs(extract, token_rows), np.float32)
    return build_activation_table(
        vectors.reshape(len(token_rows), base.config.hidden_size),
        decode_contexts(base.tokenizer, token_rows),
        list(map(len, token_rows)),
        [sample.document for sample in samples for _ in sample.positions],
        layer,
        token_ids=token_rows,
    )
