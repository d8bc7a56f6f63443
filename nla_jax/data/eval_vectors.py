"""Inputs of the commands that explain, evaluate or optimize: vectors and their explanations."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from nla_jax.autoencoder.metrics import check_vectors
from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.sidecar import read_dataset_sidecar
from nla_jax.data.activations import DOCUMENT_COLUMN, ActivationDataset, read_vector_file
from nla_jax.data.corpus import Document
from nla_jax.data.extraction import ExtractionConfig, Extractor
from nla_jax.data.formats import Row
from nla_jax.data.readers import is_missing
from nla_jax.errors import InputError


def read_vectors(nla: NLA, path: Path, with_contexts: bool = False) -> ActivationDataset:
    """Read a vector file and check it against an NLA.

    Args:
        nla: Gives the required model, layer and width.
        path: A file that `read_vector_file` accepts.
        with_contexts: Whether to read the contexts.

    Returns:
        All rows of the file.

    Raises:
        InputError: If the file is from another model or layer, or has an invalid vector.
    """
    sidecar = read_dataset_sidecar(path)
    if sidecar and not (sidecar.layer == nla.layer and nla.checkpoint.matches_dataset(sidecar)):
        raise InputError(
            f"{sidecar.path} says layer {sidecar.layer} of {sidecar.base_model}, and the NLA reads "
            f"layer {nla.layer} of {nla.description.base_model or 'its base model'}"
        )
    dataset = read_vector_file(path, nla.layer, with_contexts)
    return replace(dataset, vectors=check_vectors(dataset.vectors, nla.width, path))


def extract_corpus_vectors(
    nla: NLA, documents: list[Document], config: ExtractionConfig, seed: int, source: str
) -> ActivationDataset:
    """Extract the base model's activations at the NLA's layer into memory.

    Args:
        nla: Gives the model and layer.
        documents: The texts.
        config: Which positions to sample.
        seed: Seeds the positions.
        source: The name of the corpus, for messages.

    Returns:
        The vectors, with document ids and contexts.
    """
    extractor = Extractor(nla.base_model, nla.runtime, nla.layer, config, seed)
    extractor.validate(documents, source)
    return ActivationDataset.from_table(pa.concat_tables(extractor.make_chunks(documents)))


def align_explanations(
    records: list[Row], source: str, dataset: ActivationDataset, vectors_path: Path
) -> list[str]:
    """Order a table's explanations like the vectors that they explain.

    Args:
        records: Rows with an `explanation`. A `row` column, as `nla explain` writes it, gives each
            one's vector index. Without that column, the table's order does.
        source: The table's name, for messages.
        dataset: The vectors.
        vectors_path: Their file, for messages.

    Returns:
        One explanation for each vector.

    Raises:
        InputError: Unless each vector has exactly one record, with the same `doc_id` if both have
            one.
    """
    num_vectors = len(dataset.vectors)
    has_indices = not all(is_missing(record.get("row")) for record in records)
    if has_indices:
        records = [record for record in records if not all(map(is_missing, record.values()))]
    if len(records) != num_vectors:
        raise InputError(f"{source} has {len(records)} rows, and {vectors_path} has {num_vectors}")
    explanations: dict[int, str] = {}
    for position, record in enumerate(records):
        subject = f"{source}: record {position + 1}"
        value = str(record.get("row") if has_indices else position).strip().removesuffix(".0")
        if not value.isdecimal() or int(value) >= num_vectors:
            raise InputError(
                f"{subject}: `row` must be an index from 0 to {num_vectors - 1}, "
                f"got {record.get('row')!r}"
            )
        index = int(value)
        if index in explanations:
            raise InputError(f"{subject} repeats `row` {index}")
        document_id = record.get(DOCUMENT_COLUMN)
        expected_id = dataset.documents[index] if dataset.documents else None
        if expected_id and not is_missing(document_id) and str(document_id) != expected_id:
            raise InputError(
                f"{subject} has {DOCUMENT_COLUMN} {document_id!r}, but row {index} of "
                f"{vectors_path} has {expected_id!r}"
            )
        explanations[index] = record["explanation"]
    return [explanations[index] for index in range(num_vectors)]
