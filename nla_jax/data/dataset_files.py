"""The parquet stages of kitft and EasyNLA, converted from and to the `base` schema."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from nla_jax.autoencoder.explanation import OPEN_TAG, Explanation, wrap_in_tags
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import VerbalizerMetadata
from nla_jax.checkpoints.prompts import split_template
from nla_jax.checkpoints.sidecar import (
    MODEL_SIDECAR,
    SidecarExtras,
    build_dataset_fields,
    build_token_fields,
    get_dataset_sidecar_path,
    get_suffix_ids,
    read_dataset_sidecar,
    write_sidecar,
)
from nla_jax.data.activations import (
    CONTEXT_COLUMN,
    DOCUMENT_COLUMN,
    EXPLANATION_COLUMN,
    LAYER_COLUMN,
    LENGTH_COLUMN,
    TOKEN_IDS_COLUMN,
    VECTOR_COLUMN,
    conform_schemas,
    get_contexts,
    reject_pickle,
)
from nla_jax.errors import InputError
from nla_jax.storage.files import check_output
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.hub import locate_file
from nla_jax.storage.parquet import ParquetRows, write_parquet
from nla_jax.storage.paths import is_stream

STAGES = ("base", "av_sft", "ar_sft", "rl")
MARKER_PLACEHOLDER = "<INJECT>"
PROMPT_COLUMN = "prompt"
RESPONSE_COLUMN = "response"
# Contexts usually have over 50 tokens, so those of one document share this many characters.
DOCUMENT_PREFIX_LENGTH = 100

_LABEL_COLUMNS = (EXPLANATION_COLUMN, "explanation", RESPONSE_COLUMN)  # in order of precedence
_STAGE_COLUMNS = (
    VECTOR_COLUMN,
    LENGTH_COLUMN,
    LAYER_COLUMN,
    DOCUMENT_COLUMN,
    CONTEXT_COLUMN,
    TOKEN_IDS_COLUMN,
)
_MESSAGES_TYPE = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))


class DatasetFile:
    """A parquet file in any stage: a local path, or `owner/name/file.parquet` on the hub."""

    def __init__(self, source: str | Path) -> None:
        reject_pickle(Path(source))
        self.path = locate_file(source, f".{MODEL_SIDECAR}")
        self.rows = ParquetRows(self.path)
        self.sidecar = read_dataset_sidecar(self.path)
        self.has_vectors = VECTOR_COLUMN in self.rows.columns
        if not self.has_vectors and CONTEXT_COLUMN not in self.rows.columns:
            raise InputError(
                f"{self.path} has neither {VECTOR_COLUMN} nor {CONTEXT_COLUMN}; "
                f"it has {', '.join(self.rows.columns)}"
            )

    @property
    def stage(self) -> str:
        has_responses = RESPONSE_COLUMN in self.rows.columns
        if PROMPT_COLUMN not in self.rows.columns:
            return "av_sft" if has_responses else "base"
        if not pa.types.is_nested(self.rows.schema.field(PROMPT_COLUMN).type):
            return "ar_sft"
        return "av_sft" if has_responses else "rl"

    @property
    def has_explanations(self) -> bool:
        return self._label_column is not None

    @property
    def _label_column(self) -> str | None:
        default = PROMPT_COLUMN if self.stage == "ar_sft" else None
        return next((name for name in _LABEL_COLUMNS if name in self.rows.columns), default)

    def get_lengths(self, table: pa.Table) -> list[int]:
        """Return the recorded token count of each row's context, or 0 if there is none."""
        if LENGTH_COLUMN not in table.column_names:
            return [0] * len(table)
        return table[LENGTH_COLUMN].to_pylist()

    def get_document_ids(self, table: pa.Table, first_row: int) -> list[str]:
        """Return each row's id. In a file without ids, contexts with one prefix share an id."""
        if DOCUMENT_COLUMN in table.column_names:
            return list(map(str, table[DOCUMENT_COLUMN].to_pylist()))
        return [
            f"text:{compute_digest(text[:DOCUMENT_PREFIX_LENGTH] or (self.path.name, row))}"
            for row, text in enumerate(get_contexts(table), first_row)
        ]

    def get_explanations(
        self, table: pa.Table, first_row: int, allow_empty: bool = False
    ) -> list[str] | None:
        """Extract each row's label from its tags or template.

        Args:
            table: Consecutive rows of this file.
            first_row: The index of the first of them, for messages.
            allow_empty: Whether a blank label is valid.

        Returns:
            The stripped labels, or None if the file has no label column.

        Raises:
            InputError: If a row's label is missing, truncated or blank.
        """
        column = self._label_column
        if column is None:
            return None
        labels = []
        for row, value in enumerate(table[column].to_pylist(), first_row):
            label = self._unwrap_label(column, value) if isinstance(value, str) else None
            if label is None or not (allow_empty or label.strip()):
                raise InputError(
                    f"{self.path}: row {row}: its {column} holds no complete explanation"
                )
            labels.append(label.strip())
        return labels

    def _unwrap_label(self, column: str, value: str) -> str | None:
        if column == PROMPT_COLUMN:
            if not (self.sidecar and self.sidecar.ar_template):
                raise InputError(f"{self.path} needs its sidecar, for the template of its prompts")
            prefix, suffix = split_template(self.sidecar.ar_template, "explanation")
            matches_template = value.startswith(prefix) and value.endswith(suffix)
            return value[len(prefix) : len(value) - len(suffix)] if matches_template else None
        # This column is verbatim: in a run, it may hold an AV's unclosed completion.
        if column == EXPLANATION_COLUMN or OPEN_TAG not in value:
            return value
        parsed = Explanation.parse(value, [])
        return parsed.text if parsed.closed else None


@dataclass(frozen=True)
class Templates:
    """The prompts that are written into a stage's rows and sidecar."""

    av: VerbalizerMetadata
    ar: str


def check_dataset_output(path: Path, inputs: Sequence[str | Path | None]) -> None:
    """Apply `check_output` to each file that `write_dataset` writes for `path`."""
    check_output(path, inputs)
    if not is_stream(path):
        check_output(get_dataset_sidecar_path(path), inputs)


def write_dataset(
    path: Path,
    tables: Iterable[pa.Table],
    base: PretrainedModel,
    layer: int,
    stage: str = "base",
    templates: Templates | None = None,
    **extraction: Any,
) -> int:
    """Write a dataset file and its sidecar.

    Args:
        path: The parquet file. A FIFO or a device gets no sidecar.
        tables: Rows in the `base` schema.
        base: The model that the vectors come from.
        layer: The block that they come from.
        stage: The schema to write, one of `STAGES`.
        templates: Required unless `stage` is `base`.
        **extraction: Fields of the sidecar's `extraction` section.

    Returns:
        The number of rows.
    """

    def convert_then_write_sidecar() -> Iterator[pa.Table]:
        # The parquet file marks the work as complete, so the sidecar is written before its rename.
        num_rows = 0
        for table in conform_schemas(tables):
            num_rows += len(table)
            yield _convert_to_stage(table, stage, templates)
        if is_stream(path):
            return
        width = base.config.hidden_size
        fields = build_dataset_fields(stage, num_rows, base.name, width, layer, **extraction)
        if templates and stage != "base":
            suffix_ids = get_suffix_ids(base.tokenizer, templates.ar) if stage == "ar_sft" else []
            fields["tokens"] = build_token_fields(templates.av, suffix_ids)
            fields["prompt_templates"] = {"actor": templates.av.template, "critic": templates.ar}
        extras = SidecarExtras(base_fingerprint=base.known_fingerprint)
        write_sidecar(get_dataset_sidecar_path(path), fields, extras)

    return write_parquet(path, convert_then_write_sidecar())


def _convert_to_stage(table: pa.Table, stage: str, templates: Templates | None) -> pa.Table:
    if stage == "base":
        return table
    assert templates is not None
    if stage == "ar_sft":
        # A space replaces an empty explanation, as in `Reconstructor.encode`.
        labels = table[EXPLANATION_COLUMN].to_pylist()
        prompts = [templates.ar.format(explanation=label or " ") for label in labels]
        columns = {PROMPT_COLUMN: pa.array(prompts, pa.string())}
    else:
        content = templates.av.template.format(injection_char=MARKER_PLACEHOLDER)
        messages = [{"role": "user", "content": content}]
        columns = {PROMPT_COLUMN: pa.array([messages] * len(table), _MESSAGES_TYPE)}
    if stage == "av_sft":
        responses = map(wrap_in_tags, table[EXPLANATION_COLUMN].to_pylist())
        columns[RESPONSE_COLUMN] = pa.array(responses, pa.string())
    columns |= {name: table[name] for name in _STAGE_COLUMNS if name in table.column_names}
    return pa.table(columns)
