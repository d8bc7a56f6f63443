"""Activation tables in the `base` schema of kitft and EasyNLA, and vector files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import ml_dtypes  # noqa: F401  (lets safetensors return bfloat16)
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float
from safetensors import SafetensorError
from safetensors.numpy import load_file

from nla_jax.errors import InputError, wrap_errors
from nla_jax.evaluation.contexts import TokenizedContext
from nla_jax.storage.parquet import ParquetRows

LENGTH_COLUMN = "n_raw_tokens"
CONTEXT_COLUMN = "detokenized_text_truncated"
VECTOR_COLUMN = "activation_vector"
LAYER_COLUMN = "activation_layer"
DOCUMENT_COLUMN = "doc_id"
EXPLANATION_COLUMN = "api_explanation"  # the name in kitft and EasyNLA, for any teacher
TOKEN_IDS_COLUMN = "context_token_ids"  # optional; kitft and EasyNLA do not read it
TOKEN_IDS_TYPE = pa.list_(pa.int32())

_ARRAY_NAMES = (VECTOR_COLUMN, "activations", "vectors")
_ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors")
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle")


@dataclass(frozen=True)
class ActivationDataset:
    """Activation vectors with, if known, each row's document id and context."""

    vectors: Float[np.ndarray, "B D"]
    documents: list[str] | None = None
    contexts: list[str] | None = None

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        contexts = get_contexts(table)
        return cls(
            get_vectors(table),
            _get_document_ids(table) or None,
            contexts if all(contexts) else None,
        )

    def take(self, rows: Sequence[int] | np.ndarray) -> "ActivationDataset":
        """Return the rows at the indices `rows`."""
        documents = [self.documents[row] for row in rows] if self.documents else None
        contexts = [self.contexts[row] for row in rows] if self.contexts else None
        return ActivationDataset(self.vectors[rows], documents, contexts)


def build_activation_table(
    vectors: Float[np.ndarray, "B D"],
    texts: Sequence[str],
    lengths: Sequence[int],
    documents: Sequence[str],
    layer: int,
    explanations: Sequence[str] | None = None,
    token_ids: Sequence[Sequence[int] | np.ndarray | None] | None = None,
) -> pa.Table:
    """Build a table in the `base` schema.

    Args:
        vectors: The activations.
        texts: Each row's context.
        lengths: The number of tokens in each context.
        documents: Each row's document id.
        layer: The block whose output `vectors` are.
        explanations: Each row's label, for an additional column.
        token_ids: Each context's ids, for an additional column.

    Returns:
        A table with one row for each vector.
    """
    values = pa.array(vectors.astype(np.float32).ravel())
    columns = {
        LENGTH_COLUMN: pa.array(lengths, pa.int64()),
        CONTEXT_COLUMN: pa.array(texts, pa.string()),
        VECTOR_COLUMN: pa.FixedSizeListArray.from_arrays(values, vectors.shape[1]),
        LAYER_COLUMN: pa.array([layer] * len(texts), pa.int64()),
        DOCUMENT_COLUMN: pa.array(documents, pa.string()),
    }
    if explanations is not None:
        columns[EXPLANATION_COLUMN] = pa.array(explanations, pa.string())
    if token_ids is not None:
        columns[TOKEN_IDS_COLUMN] = pa.array(token_ids, TOKEN_IDS_TYPE)
    return pa.table(columns)


def conform_schemas(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Give all tables the first one's columns, filling missing ones with nulls.

    Chunks that an earlier release cached can have other optional columns than new chunks.
    """
    schema = None
    for table in tables:
        schema = schema or table.schema
        columns = [
            table[field.name]
            if field.name in table.column_names
            else pa.nulls(len(table), field.type)
            for field in schema
        ]
        yield pa.table(columns, schema=schema)


def get_vectors(
    table: pa.Table, source: object = "activations", width: int | None = None, first_row: int = 0
) -> Float[np.ndarray, "B D"]:
    """Convert the vector column to a float32 array.

    Args:
        table: Rows with a vector column.
        source: The table's file, for messages.
        width: The required vector size. Default: that of the first row.
        first_row: The index of the table's first row in its file, for messages.

    Returns:
        One vector for each row.

    Raises:
        InputError: If a row is not a list of `width` numbers.
    """
    with wrap_errors(
        f"{source}: {VECTOR_COLUMN} must hold lists of numbers", pa.ArrowException, ValueError
    ):
        widths = pc.list_value_length(table[VECTOR_COLUMN]).fill_null(0).to_numpy()
        values = np.array(pc.list_flatten(table[VECTOR_COLUMN]).to_numpy(), np.float32)
    width = int(widths[0]) if width is None else width
    invalid_rows = np.flatnonzero(widths != width)
    if invalid_rows.size:
        row = invalid_rows[0]
        raise InputError(f"{source}: row {first_row + row} has width {widths[row]}, not {width}")
    return values.reshape(len(table), width)


def get_contexts(table: pa.Table) -> list[str]:
    """Return each row's context for `encode_contexts`, or "" where the row has none."""
    if CONTEXT_COLUMN not in table.column_names:
        return [""] * len(table)
    texts = [text if isinstance(text, str) else "" for text in table[CONTEXT_COLUMN].to_pylist()]
    if TOKEN_IDS_COLUMN not in table.column_names:
        return texts
    with wrap_errors(f"{TOKEN_IDS_COLUMN} must hold lists of integers", pa.ArrowException):
        return [
            TokenizedContext.create(text, ids.values.to_numpy()) if ids.is_valid else text
            for text, ids in zip(texts, table[TOKEN_IDS_COLUMN].cast(TOKEN_IDS_TYPE), strict=True)
        ]


def check_layer(table: pa.Table, layer: int, source: object) -> None:
    """Raise `InputError`, naming `source`, if a row records a layer other than `layer`."""
    if LAYER_COLUMN not in table.column_names:
        return
    for stored_layer in pc.unique(table[LAYER_COLUMN]).to_pylist():
        if stored_layer != layer:
            raise InputError(
                f"{source} holds layer {stored_layer}, and the NLA reads layer {layer}"
            )


def reject_pickle(path: Path) -> None:
    """Raise `InputError` for a PyTorch or pickle file, since loading one can run code."""
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise InputError(
            f"{path} is a PyTorch or pickle file ({path.suffix}), which is never loaded because "
            "that can run code; save the vectors as .safetensors, .npy or .parquet"
        )


def read_vector_file(path: Path, layer: int, with_contexts: bool = False) -> ActivationDataset:
    """Read a parquet, `.npy`, `.npz` or safetensors file into memory.

    Args:
        path: The file. An unknown suffix is read as parquet.
        layer: The layer that rows must record, if they record one.
        with_contexts: Whether to read a parquet file's contexts.

    Returns:
        The vectors, with contexts only if every row has one.

    Raises:
        InputError: If the file is missing, malformed, empty, or from another layer.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    reject_pickle(path)
    if path.suffix.lower() not in _ARRAY_SUFFIXES:
        return _read_parquet(path, layer, with_contexts)
    with wrap_errors(path, OSError, ValueError, TypeError, EOFError, BadZipFile, SafetensorError):
        array = _read_array(path)
        if array.dtype.kind not in "fiV" or array.dtype.names:  # bfloat16 is of kind V
            raise InputError(f"{path}: expected real numbers, and the dtype is {array.dtype}")
        if not array.size:
            raise InputError(f"{path} has no rows")
        return ActivationDataset(array.astype(np.float32, copy=False))


def _read_array(path: Path) -> np.ndarray:
    is_numpy = path.suffix.lower() != ".safetensors"
    arrays = np.load(path, allow_pickle=False) if is_numpy else load_file(path)
    if isinstance(arrays, np.ndarray):
        return arrays
    names = [name for name in arrays if len(arrays) == 1 or name in _ARRAY_NAMES]
    if len(names) != 1:
        raise InputError(
            f"{path} holds the arrays {list(arrays)}; keep one, or name one {VECTOR_COLUMN!r}"
        )
    return arrays[names[0]]


def _read_parquet(path: Path, layer: int, with_contexts: bool) -> ActivationDataset:
    columns = [VECTOR_COLUMN, DOCUMENT_COLUMN, LAYER_COLUMN]
    if with_contexts:
        columns += [CONTEXT_COLUMN, TOKEN_IDS_COLUMN]
    rows = ParquetRows(path, columns)
    if VECTOR_COLUMN not in rows.columns:
        raise InputError(
            f"{path} has no {VECTOR_COLUMN} column; it has {', '.join(rows.schema.names)}"
        )
    width = get_vectors(rows[:1], path).shape[1]
    vectors = np.empty((len(rows), width), np.float32)
    document_ids: list[str] = []
    contexts: list[str] = []
    start = 0
    for table in rows:
        check_layer(table, layer, path)
        vectors[start : start + len(table)] = get_vectors(table, path, width, start)
        document_ids += _get_document_ids(table)
        contexts += get_contexts(table)
        start += len(table)
    return ActivationDataset(vectors, document_ids or None, contexts if all(contexts) else None)


def _get_document_ids(table: pa.Table) -> list[str]:
    if DOCUMENT_COLUMN not in table.column_names:
        return []
    return list(map(str, table[DOCUMENT_COLUMN].to_pylist()))
