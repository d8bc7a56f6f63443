"""The record of what a run was computed from, and the check that it resumes with the same."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

from nla_jax.base_config import BaseConfig
from nla_jax.checkpoints.huggingface.config import read_config
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import VerbalizerMetadata
from nla_jax.checkpoints.native import NLACheckpoint
from nla_jax.errors import InputError
from nla_jax.models.config import ModelConfig
from nla_jax.storage.files import read_json, write_json
from nla_jax.storage.hashing import compute_file_digest
from nla_jax.storage.resume import check_same_settings
from nla_jax.training.config import TrainingConfig


class AVPrompt(BaseConfig):
    """The rendered AV prompt. A resumed run reuses it, since a chat template may add the date."""

    marker: str
    marker_position: int
    prompt_ids: tuple[int, ...]
    stop_ids: tuple[int, ...]

    @classmethod
    def from_metadata(cls, metadata: VerbalizerMetadata) -> Self:
        return cls(**metadata.model_dump(include=set(cls.model_fields)))


class RunRecord(BaseConfig):
    """The content of `run.json`. An optional field is None if its value is unknown.

    Attributes:
        settings: The resolved config.
        layer: The block whose output is read.
        base_fingerprint: The fingerprint of the base model's weights.
        base_config: The base model's `config.json`.
        tokenizer_digest: The digest of the base model's `tokenizer.json`.
        start_digests: The digest of each `start` checkpoint, by component.
        av_prompt: The prompt that the AV is trained with.
    """

    created_by: Literal["nla_jax"] = "nla_jax"
    format_version: Literal[1] = 1
    settings: TrainingConfig
    layer: int | None = None
    base_fingerprint: str | None = None
    base_config: dict[str, Any] | None = None
    tokenizer_digest: str | None = None
    start_digests: dict[str, str] | None = None
    av_prompt: AVPrompt | None = None


def build_run_record(
    config: TrainingConfig,
    base_model: PretrainedModel,
    initial_checkpoints: Mapping[str, NLACheckpoint],
    av_prompt: AVPrompt,
) -> RunRecord:
    """Describe the current inputs of a run. This downloads the base model's weights.

    Args:
        config: The run's settings.
        base_model: The model that `config.model` names.
        initial_checkpoints: The checkpoints that `config.start` names, by component.
        av_prompt: The prompt that the AV is trained with.

    Returns:
        The record to compare with the stored one, and then to store.

    Raises:
        InputError: If the base model's weights are missing or malformed.
    """
    tokenizer_file = base_model.directory / "tokenizer.json"
    return RunRecord(
        settings=config,
        layer=config.get_layer(base_model.config),
        base_fingerprint=base_model.fingerprint,
        base_config=read_json(base_model.directory / "config.json"),
        tokenizer_digest=compute_file_digest(tokenizer_file) if tokenizer_file.exists() else None,
        start_digests={
            # The AV metadata of a PyTorch checkpoint has today's prompt, so it is left out.
            name: replace(checkpoint, metadata=checkpoint.metadata.replace(av=None)).version
            for name, checkpoint in initial_checkpoints.items()
        },
        av_prompt=av_prompt,
    )


def check_same_inputs(directory: Path, recorded: RunRecord, current: RunRecord) -> None:
    """Check that the files which a run's settings name have not changed since it started.

    Args:
        directory: The run directory, for the error message.
        recorded: The stored record.
        current: The record of the current command, with the same settings.

    Raises:
        InputError: Naming the input that changed.
    """
    if recorded.layer is not None:
        check_same_settings(directory, {"layer": recorded.layer}, {"layer": current.layer})
    if change := _describe_changed_input(recorded, current):
        raise InputError(
            f"{change} changed after {directory} was started; "
            "restore that to resume, or choose another --out"
        )


def _describe_changed_input(recorded: RunRecord, current: RunRecord) -> str | None:
    model = current.settings.model
    if recorded.base_fingerprint not in (None, current.base_fingerprint):
        return f"the weights of {model}"
    if recorded.tokenizer_digest not in (None, current.tokenizer_digest):
        return f"the tokenizer of {model}"
    if recorded.base_config not in (None, current.base_config):
        # The files may differ in keys that do not affect the computation.
        before = vars(_parse_model_config(recorded.base_config))
        after = vars(_parse_model_config(current.base_config))
        if fields := [name for name in before if before[name] != after[name]]:
            return f"the architecture of {model} ({', '.join(fields)})"
    for name, digest in (current.start_digests or {}).items():
        if (recorded.start_digests or {}).get(name) not in (None, digest):
            return f"the checkpoint start.{name}={getattr(current.settings.start, name)}"
    return None


def _parse_model_config(content: object) -> ModelConfig:
    with TemporaryDirectory() as directory:
        write_json(Path(directory, "config.json"), content)
        return read_config(Path(directory))
