"""Selecting documents and positions for a study, and extracting their activations."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa

from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.data.activations import ActivationDataset, conform_schemas, read_vector_file
from nla_jax.data.corpus import Corpus, Document
from nla_jax.data.decontamination import TrainingDocumentIndex
from nla_jax.data.extraction import (
    DocumentPositions,
    ExtractionConfig,
    compute_documents_per_chunk,
    extract_activation_table,
    sample_positions,
)
from nla_jax.errors import InputError
from nla_jax.evaluation.contexts import encode_contexts
from nla_jax.storage.chunk_cache import ChunkedMap
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.parquet import write_parquet


def split_documents(
    corpus: str, trained: TrainingDocumentIndex, num_eval: int, num_fit: int, seed: int
) -> tuple[list[Document], list[Document]]:
    """Sample disjoint evaluation and fitting documents.

    Args:
        corpus: The corpus to sample from.
        trained: Excluded from the evaluation documents, but not from the fitting documents.
        num_eval: The maximum number of evaluation documents.
        num_fit: The maximum number of documents for fitting mappings or PCA; may be 0.
        seed: Seeds the sampling.

    Returns:
        The evaluation documents and the fitting documents.

    Raises:
        InputError: No evaluation document remains, or fewer than 2 fitting documents.
    """
    sampled = list(Corpus(corpus, num_eval, seed, exclude=trained.digests).read_shuffled())
    eval_documents = [sampled[index] for index in trained.find_unseen_indices(sampled, corpus)]
    if not num_fit:
        return eval_documents, []
    eval_index = TrainingDocumentIndex.from_documents(eval_documents)
    candidates = Corpus(corpus, num_fit + num_eval, seed).read_shuffled()
    fit_documents = [document for document in candidates if document not in eval_index][:num_fit]
    if len({document.id for document in fit_documents}) < 2:
        raise InputError(f"{corpus} has no documents left to fit to; lower documents={num_eval}")
    return eval_documents, fit_documents


def check_disjoint_documents(
    fit_ids: Iterable[str], eval_ids: Iterable[str], fit_source: Path
) -> None:
    """Raise `InputError`, naming `fit_source`, if a document id is in both sets."""
    eval_index = TrainingDocumentIndex.from_documents(Document(doc_id, "") for doc_id in eval_ids)
    for doc_id in dict.fromkeys(fit_ids):
        if Document(doc_id, "") in eval_index:
            raise InputError(f"{fit_source} shares the document {doc_id} with the evaluation rows")


def select_positions(
    nlas: Sequence[NLA],
    documents: Sequence[Document],
    config: ExtractionConfig,
    seed: int,
    source: str,
) -> list[list[DocumentPositions]]:
    """Sample positions at which the tokenizers of all NLAs end a token at the same character.

    Args:
        nlas: Provide the base models.
        documents: The texts.
        config: The range and the number of positions.
        seed: Seeds the sampling.
        source: The name of the corpus, for error messages.

    Returns:
        For each NLA, the positions in each document that has any.

    Raises:
        InputError: No document is long enough.
    """
    positions = sample_positions([nla.base_model for nla in nlas], documents, config, seed)
    if not positions[0]:
        raise InputError(
            f"{source}: no document has a token from min_position={config.min_position} "
            f"to max_tokens={config.max_tokens}"
        )
    return positions


def select_last_positions(
    nla: NLA, documents: Sequence[Document], max_tokens: int | None = None
) -> list[DocumentPositions]:
    """Select the last token of each text.

    Args:
        nla: Provides the base model.
        documents: Texts or stored contexts.
        max_tokens: A longer text keeps its BOS and its end. Default: the model's context length.

    Returns:
        One position per document.
    """
    base = nla.base_model
    num_bos_tokens = len(base.tokenizer.encode("", bos=True))
    context_length = base.config.max_position_embeddings
    max_text_tokens = min(context_length, max_tokens or context_length) - num_bos_tokens
    token_rows = encode_contexts(base, [document.text for document in documents])
    positions = []
    for document, all_ids in zip(documents, token_rows, strict=True):
        ids = all_ids[:num_bos_tokens] + all_ids[num_bos_tokens:][-max_text_tokens:]
        positions.append(DocumentPositions(document.id, ids, [len(ids) - 1]))
    return positions


def extract_cached(
    nla: NLA,
    positions: Sequence[DocumentPositions],
    cache_directory: Path,
    model: PretrainedModel | None = None,
) -> ActivationDataset:
    """Extract activations at the NLA's layer, or read them from the cache.

    Args:
        nla: Provides the layer and the runtime.
        positions: The tokens and the positions to read.
        cache_directory: Stores the result, and the chunks of an interrupted extraction.
        model: The model to run. Default: the NLA's base model.

    Returns:
        One row per position, with its context.
    """
    model = model or nla.base_model
    digest = compute_digest(model.fingerprint, nla.runtime.dtype, nla.layer, *positions)
    path = cache_directory / f"{digest}.parquet"
    if not path.exists():

        def extract_chunk(chunk: slice) -> pa.Table:
            return extract_activation_table(model, nla.runtime, nla.layer, positions[chunk])

        max_rows = max((len(document.positions) for document in positions), default=1)
        max_tokens = max((len(document.tokens) for document in positions), default=1)
        chunk_size = compute_documents_per_chunk(model, max(1, max_rows), max_tokens)
        chunks = ChunkedMap("extract", len(positions), chunk_size, extract_chunk)
        with chunks.run_resumable(path, digest, nla.runtime.mesh) as tables:
            write_parquet(path, conform_schemas(tables))
    return read_vector_file(path, nla.layer, with_contexts=True)


def interleave_documents(
    dataset: ActivationDataset,
    max_documents: float = math.inf,
    max_rows_per_document: float = math.inf,
) -> ActivationDataset:
    """Order rows round-robin by document, so that every prefix is a representative sample.

    Args:
        dataset: The rows. Without document ids, each row is its own document.
        max_documents: Keep only the first documents.
        max_rows_per_document: Keep only the first rows of each.

    Returns:
        The reordered rows, with document ids.
    """
    document_ids = dataset.documents or list(map(str, range(len(dataset.vectors))))
    row_counts: dict[str, int] = {}
    ranked_indices = []
    for index, doc_id in enumerate(document_ids):
        if doc_id not in row_counts and len(row_counts) >= max_documents:
            continue
        rank = row_counts.get(doc_id, 0)
        if rank < max_rows_per_document:
            ranked_indices.append((rank, index))
            row_counts[doc_id] = rank + 1
    dataset = ActivationDataset(dataset.vectors, document_ids, dataset.contexts)
    return dataset.take([index for _, index in sorted(ranked_indices)])
