"""Import of dataset files, with their stored vectors or with vectors recomputed from contexts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nla_jax.autoencoder.metrics import check_vectors
from nla_jax.checkpoints.base_model import (
    matches_base_model,
    open_recorded_model,
    resolve_recorded_path,
)
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import Injection
from nla_jax.checkpoints.prompts import AR_TEMPLATE, AV_TEMPLATE, build_verbalizer_metadata
from nla_jax.data.activations import (
    CONTEXT_COLUMN,
    LENGTH_COLUMN,
    TOKEN_IDS_COLUMN,
    build_activation_table,
    check_layer,
    get_contexts,
    get_vectors,
)
from nla_jax.data.dataset_files import STAGES, DatasetFile, Templates, write_dataset
from nla_jax.errors import InputError
from nla_jax.evaluation.contexts import encode_contexts
from nla_jax.inference.activations import extract_activations, extract_last_token_outputs
from nla_jax.progress import logger, make_progress_bar
from nla_jax.runtime import distributed
from nla_jax.runtime.config import Runtime
from nla_jax.storage.chunk_cache import ChunkedMap
from nla_jax.storage.hashing import compute_digest, compute_file_digest
from nla_jax.storage.locks import lock_output

ROWS_PER_CHUNK = 2048
# Without stored ids, a few contexts re-tokenize to another length. Most of them should not.
MAX_LENGTH_MISMATCH_FRACTION = 0.5

DocumentFilter = Callable[[str], bool]


class DatasetSummary(NamedTuple):
    document_ids: set[str]
    has_contexts: bool


class DatasetImporter:
    """Reads a dataset file as `base` tables for one model and layer."""

    def __init__(
        self, file: DatasetFile, base: PretrainedModel, layer: int, recompute: bool, stage: str
    ) -> None:
        """Check that the file's sidecar is compatible.

        Args:
            file: The file to read.
            base: The model that the vectors must come from.
            layer: The block that they must come from.
            recompute: Whether to recompute the vectors. A file without any is always recomputed.
            stage: The stage or split that the rows are for. It determines how labels are read.

        Raises:
            InputError: If stored vectors would be used and come from another model or layer.
        """
        self.file = file
        self.base = base
        self.layer = layer
        self.recompute = recompute or not file.has_vectors
        self._stage = stage
        self._is_same_model = _is_from_model(file, base)
        sidecar = file.sidecar
        if sidecar and not self.recompute and not (self._is_same_model and sidecar.layer == layer):
            raise InputError(
                f"{file.path} holds layer {sidecar.layer} of {sidecar.base_model}, not layer "
                f"{layer} of {base.name}; recompute its vectors from its text"
            )

    def validate(self) -> DatasetSummary:
        """Read the whole file once, so that an invalid row raises before the model runs."""
        file = self.file
        document_ids: set[str] = set()
        has_contexts = True
        num_mismatches = 0
        start = 0
        with make_progress_bar(f"check {file.path.name}", len(file.rows), delay=3) as progress:
            for table in file.rows:
                document_ids.update(file.get_document_ids(table, start))
                has_contexts &= all(get_contexts(table))
                self._read_labels(table, start)
                if self.recompute:
                    num_mismatches += self._validate_contexts(table, start)
                else:
                    check_layer(table, self.layer, file.path)
                    vectors = get_vectors(table, file.path, self.base.config.hidden_size, start)
                    check_vectors(vectors, source=file.path, first_row=start)
                start += len(table)
                progress.update(len(table))
        if num_mismatches:
            message = f"{file.path}: {num_mismatches} of {start} texts differ from {LENGTH_COLUMN}"
            if num_mismatches > MAX_LENGTH_MISMATCH_FRACTION * start:
                raise InputError(f"{message}, so they were truncated or use another tokenizer")
            logger.warning(f"{message} in length; their last token is read")
        return DatasetSummary(document_ids, has_contexts)

    def open_tables(
        self, runtime: Runtime, output: Path, is_selected: DocumentFilter = lambda _: True
    ) -> AbstractContextManager[Iterator[pa.Table]]:
        """Open the rows as `base` tables.

        Args:
            runtime: Used to recompute vectors.
            output: The file that the caller writes. Recomputed chunks are cached beside it until
                the context exits normally.
            is_selected: Selects rows by document id.

        Returns:
            A context manager that gives the tables, in file order.
        """
        path = self.file.path
        title = f"{'recompute' if self.recompute else 'read'} {path.name}"
        read_chunk = partial(self._read_chunk, runtime, is_selected)
        chunks = ChunkedMap(title, len(self.file.rows), ROWS_PER_CHUNK, read_chunk)
        if not self.recompute:
            return nullcontext(iter(chunks))
        file_digest = distributed.run_on_main_process(lambda: compute_file_digest(path))
        job_key = compute_digest(file_digest, self.base.fingerprint, self.layer, runtime.dtype)
        return chunks.run_resumable(output, job_key, runtime.mesh)

    def _read_chunk(self, runtime: Runtime, is_selected: DocumentFilter, rows: slice) -> pa.Table:
        file = self.file
        width = self.base.config.hidden_size
        table = file.rows[rows]
        document_ids = file.get_document_ids(table, rows.start)
        table = table.filter(pa.array(list(map(is_selected, document_ids)), pa.bool_()))
        contexts = get_contexts(table)
        has_token_ids = TOKEN_IDS_COLUMN in table.column_names
        if self.recompute:
            token_rows = encode_contexts(self.base, contexts)
            extract = partial(extract_activations, self.base.load(runtime), self.layer)
            outputs = extract_last_token_outputs(extract, token_rows)
            vectors = np.reshape(outputs, (len(table), width))
            lengths = list(map(len, token_rows))
        else:
            token_rows = table[TOKEN_IDS_COLUMN].combine_chunks() if has_token_ids else []
            vectors = get_vectors(table, file.path, width)
            lengths = file.get_lengths(table)
        return build_activation_table(
            vectors,
            contexts,
            lengths,
            list(filter(is_selected, document_ids)),
            self.layer,
            self._read_labels(table, rows.start),
            token_rows if has_token_ids else None,
        )

    def _read_labels(self, table: pa.Table, first_row: int) -> list[str] | None:
        if self._stage in ("rl", "heldout"):
            return None
        # A run's AR may be trained on its AV's outputs, and these can be empty.
        is_run_output = bool(self.file.sidecar and self.file.sidecar.extras)
        return self.file.get_explanations(
            table, first_row, is_run_output and self._stage != "av_sft"
        )

    def _validate_contexts(self, table: pa.Table, first_row: int) -> int:
        """Return the number of contexts whose token count differs from the recorded one."""
        path = self.file.path
        contexts = get_contexts(table)
        if not all(contexts):
            row = first_row + contexts.index("")
            raise InputError(
                f"{path}: row {row} has no {CONTEXT_COLUMN} to recompute its vector from"
            )
        token_rows = encode_contexts(self.base, contexts, path, first_row)
        lengths = list(map(len, token_rows))
        self.base.config.check_length(max(lengths), f"{path}: row {first_row + np.argmax(lengths)}")
        if not self._is_same_model:
            return 0
        recorded_lengths = self.file.get_lengths(table)
        return sum(
            1
            for recorded, actual in zip(recorded_lengths, lengths, strict=True)
            if recorded and recorded != actual
        )


def convert_dataset(
    file: DatasetFile,
    output: Path,
    dtype: str = "auto",
    stage: str | None = None,
    model: str | None = None,
    layer: int | None = None,
    templates: Templates | None = None,
) -> int:
    """Rewrite a dataset file in another stage, or for another model or layer.

    Vectors are recomputed if `model` or `layer` is given, or if the file has none.

    Args:
        file: The input.
        output: The parquet file to write.
        dtype: The compute dtype for recomputation.
        stage: One of `STAGES`. Default: the file's.
        model: A model directory or hub id. Default: the sidecar's.
        layer: A block index. Default: the sidecar's, if it is for the same model.
        templates: The output's prompts. Default: the sidecar's, or else the standard ones.

    Returns:
        The number of rows.

    Raises:
        InputError: If the file is invalid, or lacks something that the arguments do not supply.
    """
    stage = stage or file.stage
    if stage not in STAGES:
        raise InputError(f"there is no stage {stage!r}; the stages are {', '.join(STAGES)}")
    if stage in ("av_sft", "ar_sft") and not file.has_explanations:
        raise InputError(f"{file.path} has no explanations, which the stage {stage} needs")
    recompute = bool(model) or layer is not None
    base = PretrainedModel(model) if model else _open_sidecar_model(file)
    if layer is None and file.sidecar and _is_from_model(file, base):
        layer = file.sidecar.layer
    if layer is None:
        raise InputError(
            f"{file.path} does not say which layer of {base.name} to read; give --layer"
        )
    base.config.check_layer(layer)
    if stage != "base" and not templates:
        templates = _build_templates(file, base)
    importer = DatasetImporter(file, base, layer, recompute, stage)
    importer.validate()
    runtime = Runtime.choose(dtype, num_params=base.num_params)
    recorded = file.sidecar.raw["extraction"] if file.sidecar else {"corpus": str(file.path)}
    extraction = {
        key: recorded[key]
        for key in ("corpus", "corpus_slice", "positions_per_doc")
        if key in recorded
    }
    # When it recomputes vectors, `open_tables` takes the lock itself.
    output_lock = nullcontext() if importer.recompute else lock_output(output)
    with output_lock, importer.open_tables(runtime, output) as tables:
        return write_dataset(output, tables, base, layer, stage, templates, **extraction)


def _is_from_model(file: DatasetFile, base: PretrainedModel) -> bool:
    if file.sidecar is None:
        return False
    return matches_base_model(file.sidecar, [base.name], base.known_fingerprint)


def _open_sidecar_model(file: DatasetFile) -> PretrainedModel:
    recorded = file.sidecar.base_model if file.sidecar else None
    source = resolve_recorded_path(recorded, file.path) if recorded else None
    return open_recorded_model(source, f"{file.path} needs a model", "--model")


def _build_templates(file: DatasetFile, base: PretrainedModel) -> Templates:
    sidecar = file.sidecar
    av_template = sidecar.av_template if sidecar else None
    ar_template = sidecar.ar_template if sidecar else None
    marker = sidecar.marker if sidecar and _is_from_model(file, base) else None
    av = build_verbalizer_metadata(base, av_template or AV_TEMPLATE, Injection(), 1, marker)
    return Templates(av, ar_template or AR_TEMPLATE)
