"""Reading passages that come with explanations: gold ones, or the results of GCG."""

from collections.abc import Sequence
from pathlib import Path

from nla_jax.autoencoder.nla import NLA
from nla_jax.data.activations import ActivationDataset
from nla_jax.data.corpus import Document
from nla_jax.data.decontamination import TrainingDocumentIndex
from nla_jax.data.extraction import DocumentPositions
from nla_jax.data.readers import read_records
from nla_jax.errors import InputError
from nla_jax.gcg.runner import ROW_ID_FIELDS
from nla_jax.progress import logger
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.result_log import ResultLog, Row
from nla_jax.studies import eval_data

MAX_PASSAGE_TOKENS = 2048


def read_gold(
    source: str, nlas: Sequence[NLA], min_tokens: int, seed: int
) -> tuple[list[DocumentPositions], list[str]]:
    """Read passages with reference explanations.

    Args:
        source: A table with `text`, `explanation` and optionally `doc_id`.
        nlas: Their training documents are excluded.
        min_tokens: Shorter passages are excluded.
        seed: Seeds the order.

    Returns:
        The last position of each passage, and its explanation, shuffled.

    Raises:
        InputError: A row has no explanation, or no passage remains.
    """
    documents = []
    explanations = []
    for row_number, row in enumerate(read_records(source, "text"), 1):
        if not row["text"].strip():
            continue
        explanation = row.get("explanation")
        if not isinstance(explanation, str) or not explanation.strip():
            raise InputError(f"{source}: row {row_number} has no `explanation`")
        doc_id = row.get("doc_id") or f"gold:{compute_digest(row['text'].encode())}"
        documents.append(Document(str(doc_id), row["text"]))
        explanations.append(explanation.strip())
    if not documents:
        raise InputError(f"{source} has no passages")
    positions = eval_data.select_last_positions(nlas[0], documents, MAX_PASSAGE_TOKENS)
    trained = TrainingDocumentIndex.from_nlas(nlas)
    unseen = trained.find_unseen_indices(documents, source)
    indices = [index for index in unseen if len(positions[index].tokens) >= min_tokens]
    if not indices:
        raise InputError(f"{source}: no passage has min_position={min_tokens} tokens")
    if num_short := len(unseen) - len(indices):
        logger.warning(f"{source}: excluded {num_short} passages of under {min_tokens} tokens")
    indices.sort(key=lambda index: compute_digest(seed, documents[index].text))
    return [positions[index] for index in indices], [explanations[index] for index in indices]


def read_gcg_results(path: Path, dataset: ActivationDataset) -> dict[int, list[Row]]:
    """Read the output of `nla gcg`.

    Args:
        path: The JSONL file.
        dataset: The vectors that were searched.

    Returns:
        The successful searches, by the index of their vector.

    Raises:
        InputError: The file is missing, has no successful search, or is from other vectors.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    searches: dict[int, list[Row]] = {}
    for search in ResultLog(path, ROW_ID_FIELDS).rows:
        index = search["row"]
        if search.get("vector") != compute_digest(dataset.vectors[index : index + 1].tobytes()):
            raise InputError(f"{path}: row {index} was searched on other vectors")
        if not search["error"]:
            searches.setdefault(index, []).append(search)
    if not searches:
        raise InputError(f"{path} holds no finished search")
    return searches
