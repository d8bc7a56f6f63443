"""Read and write `nla_meta.yaml`, the sidecar of kitft's and EasyNLA's models and datasets."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from nla_jax.base_config import BaseConfig
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.checkpoints.metadata import VerbalizerMetadata
from nla_jax.checkpoints.prompts import split_template
from nla_jax.checkpoints.validation import check_keys
from nla_jax.errors import InputError, wrap_errors
from nla_jax.storage.files import read_yaml, write_text

MODEL_SIDECAR = "nla_meta.yaml"
EXTRAS_KEY = "nla_jax"  # kitft and EasyNLA ignore unknown top-level keys.
MAX_SCHEMA_VERSION = 2
_MARKER_ID_KEYS = [f"injection_{name}_id" for name in ("left_neighbor", "token", "right_neighbor")]

# By section. Any other key is rejected, since forks add keys for features that we lack.
_IMPLEMENTED_KEYS = {
    "": (
        *("kind", "schema_version", "role", "d_model", "extraction_layer_index", "base_model"),
        *("extraction", "tokens", "prompt_templates", "critic", EXTRAS_KEY),
    ),
    "extraction": ("base_model", "d_model", "layer_index", "layer", "norm", "injection_scale"),
    "tokens": ("injection_char", *_MARKER_ID_KEYS, "critic_suffix_ids"),
    "prompt_templates": ("av", "actor", "ar", "critic"),
    "critic": ("extraction_layer_index", "num_hidden_layers"),
}
_HARMLESS_KEYS = {
    "": (
        *("stage", "version", "created_at", "created_by", "git_commit", "provenance_notes"),
        *("dataset_id", "row_count", "keep_debug_metadata", "parent_datasets", "api_summaries"),
        *("base_checkpoint", "parent_checkpoints", "trained_on", "training", "training_data"),
        "eval_provenance",
        *("layer", "role_aliases", "ar", "av_lora"),  # These repeat other keys or files.
    ),
    # `mse_scale` only scales the training loss; scores always compare directions.
    "extraction": ("mse_scale", "corpus", "corpus_slice", "positions_per_doc"),
}


class SidecarExtras(BaseConfig):
    """The fields that nla_jax adds to a sidecar."""

    base_model: str | None = None
    base_fingerprint: str | None = None
    thinking: bool | None = None
    max_new_tokens: PositiveInt | None = None
    variance: PositiveFloat | None = None
    variance_source: str | None = None
    approximate: str | None = None


class Sidecar(BaseConfig):
    """A model or dataset sidecar, with alternative key names resolved."""

    path: Path
    kind: Literal["nla_model", "nla_dataset"]
    role: Literal["av", "ar", "actor", "critic"] | None
    hidden_size: PositiveInt
    layer: NonNegativeInt | None
    base_model: str | None
    injection_scale: PositiveFloat | None
    marker: str | None
    marker_ids: tuple[int, int, int] | None  # Left neighbor, marker, right neighbor.
    suffix_ids: tuple[int, ...] | None
    av_template: str | None
    ar_template: str | None
    extras: SidecarExtras | None
    raw: dict[str, Any]  # The file's unparsed contents.

    def check_model_keys(self) -> None:
        """Reject any unknown key. `read_sidecar` checks only those that describe activations."""
        for section in _IMPLEMENTED_KEYS:
            _check_section(self.path, self.raw, section)

    def check_prompt(self, av: VerbalizerMetadata, model_name: str) -> None:
        """Check the ids around the marker in the AV's tokenized prompt."""
        actual = _get_marker_ids(av)
        if actual != self.marker_ids:
            raise InputError(
                f"the tokenizer of {model_name} does not match {self.path}: the marker and its "
                f"neighbors are {actual}, expected {self.marker_ids}"
            )

    def check_tokenizer(self, tokenizer: Tokenizer, model_name: str) -> None:
        """Check the ids of the marker and the AR's suffix, which need no chat template."""
        actual: list[int] = []
        expected: list[int] = []
        if self.marker and self.marker_ids:
            actual += tokenizer.encode(self.marker)
            expected.append(self.marker_ids[1])
        if self.suffix_ids and self.ar_template:
            actual += get_suffix_ids(tokenizer, self.ar_template)
            expected += self.suffix_ids
        if actual != expected:
            raise InputError(
                f"the tokenizer of {model_name} does not match {self.path}: the marker and the "
                f"AR's suffix are {actual}, expected {expected}"
            )


def get_dataset_sidecar_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.{MODEL_SIDECAR}")


def read_dataset_sidecar(path: Path) -> Sidecar | None:
    """Read the sidecar of the dataset file `path`, if it has one."""
    sidecar_path = get_dataset_sidecar_path(path)
    return read_sidecar(sidecar_path) if sidecar_path.exists() else None


def read_sidecar(path: Path) -> Sidecar:
    """Read a sidecar, and raise an `InputError` unless it describes raw activations."""
    raw = read_yaml(path)
    with (
        wrap_errors(f"{path} is malformed", TypeError, AttributeError, ValueError),
        wrap_errors(f"{path} lacks a required key", KeyError),
    ):
        _check_activation_format(path, raw)
        values = _resolve_fields(raw)
    return Sidecar.parse(values | {"path": path, "raw": raw}, path)


def get_suffix_ids(tokenizer: Tokenizer, ar_template: str) -> list[int]:
    """Encode the text after the explanation, without its first token, which may merge with it."""
    return tokenizer.encode(split_template(ar_template, "explanation")[1])[1:]


def build_token_fields(av: VerbalizerMetadata, suffix: Sequence[int] = ()) -> dict[str, Any]:
    """Build the `tokens` section. `suffix` is the result of `get_suffix_ids`, for an AR."""
    marker_ids = dict(zip(_MARKER_ID_KEYS, _get_marker_ids(av), strict=True))
    return {"injection_char": av.marker, **marker_ids, "critic_suffix_ids": list(suffix) or None}


def build_dataset_fields(
    stage: str, num_rows: int, base_model: str, hidden_size: int, layer: int, /, **extraction: Any
) -> dict[str, Any]:
    """Build the required fields of a dataset sidecar.

    Args:
        stage: `base`, `av_sft`, `ar_sft` or `rl`.
        num_rows: The number of rows in the dataset.
        base_model: The path or hub id of the model that produced the activations.
        hidden_size: The length of an activation vector.
        layer: The block that the activations come from.
        extraction: `corpus`, `corpus_slice` and `positions_per_doc`. Other keys are dropped,
            because kitft and EasyNLA reject them.

    Returns:
        The fields, for `write_sidecar`.
    """
    defaults = {"corpus": "", "corpus_slice": {"start": 0, "length": 0}, "positions_per_doc": 0}
    return {
        "kind": "nla_dataset",
        "schema_version": 1,
        "dataset_id": f"{stage}_{Path(base_model).name}_L{layer}",
        "stage": stage,
        "row_count": num_rows,
        "extraction": {
            "base_model": base_model,
            "d_model": hidden_size,
            "layer_index": layer,
            "norm": "none",
            **{key: extraction.get(key, default) for key, default in defaults.items()},
        },
    }


def write_sidecar(path: Path, fields: dict[str, Any], extras: SidecarExtras) -> None:
    """Write `fields` and `extras` to `path`, with the creation time."""
    provenance = {"created_at": datetime.now(UTC).isoformat(), "created_by": "nla_jax"}
    content = fields | provenance | {EXTRAS_KEY: extras.model_dump()}
    write_text(path, yaml.safe_dump(content, sort_keys=False))


def _check_activation_format(path: Path, raw: dict[str, Any]) -> None:
    if (raw.get("schema_version") or 0) > MAX_SCHEMA_VERSION:
        raise InputError(
            f"{path}: schema_version {raw['schema_version']} is not supported; "
            f"expected at most {MAX_SCHEMA_VERSION}"
        )
    norm = (raw.get("extraction") or {}).get("norm")
    if norm not in (None, "none"):
        raise InputError(
            f"{path}: extraction.norm {norm!r} is not supported; expected 'none' (raw activations)"
        )
    _check_section(path, raw, "extraction")


def _check_section(path: Path, raw: dict[str, Any], section: str) -> None:
    known_keys = (*_IMPLEMENTED_KEYS[section], *_HARMLESS_KEYS.get(section, ()))
    if section:
        check_keys(path, raw.get(section) or {}, known_keys, prefix=f"{section}.")
    else:
        check_keys(path, raw, known_keys)


def _resolve_fields(raw: dict[str, Any]) -> dict[str, Any]:
    extraction, tokens, templates, critic, extras = (
        raw.get(section) or {}
        for section in ("extraction", "tokens", "prompt_templates", "critic", EXTRAS_KEY)
    )
    hidden_size = raw.get("d_model") or extraction["d_model"]
    scale = extraction.get("injection_scale")
    named_scales: dict[Any, float | None] = {
        "raw": None,
        "none": None,
        "sqrt_d_model": math.sqrt(hidden_size),
    }
    layers = (
        critic.get("extraction_layer_index"),
        critic.get("num_hidden_layers"),  # Despite its name, this is the layer index.
        raw.get("extraction_layer_index"),
        extraction.get("layer_index"),
        extraction.get("layer"),
    )
    base_models = (section.get("base_model") for section in (extraction, extras, raw))
    return {
        "kind": raw["kind"],
        "role": raw.get("role"),
        "hidden_size": hidden_size,
        "layer": next((layer for layer in layers if layer is not None), None),
        "base_model": next(filter(None, base_models), None),
        "injection_scale": named_scales.get(scale, scale),
        "marker": tokens["injection_char"] if tokens else None,
        "marker_ids": [tokens[key] for key in _MARKER_ID_KEYS] if tokens else None,
        "suffix_ids": tokens.get("critic_suffix_ids"),
        "av_template": templates.get("av") or templates.get("actor"),
        "ar_template": templates.get("ar") or templates.get("critic"),
        "extras": extras or None,
    }


def _get_marker_ids(av: VerbalizerMetadata) -> tuple[int, ...]:
    return av.prompt_ids[av.marker_position - 1 : av.marker_position + 2]
