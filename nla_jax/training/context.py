"""The state that the stages of a run share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import Injection, NLAMetadata, VerbalizerMetadata
from nla_jax.checkpoints.prompts import split_template
from nla_jax.data.activations import VECTOR_COLUMN, get_vectors
from nla_jax.errors import InputError
from nla_jax.models.params import Model
from nla_jax.planning.hardware import Hardware
from nla_jax.progress import logger
from nla_jax.runtime import distributed
from nla_jax.runtime.config import Runtime, resolve_dtype
from nla_jax.runtime.sharding import get_platform, make_mesh
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.parquet import ParquetRows
from nla_jax.training.config import TrainingConfig
from nla_jax.training.initialization import build_component_metadata, load_initial_checkpoints
from nla_jax.training.planner import PromptLengths, plan_parallelism
from nla_jax.training.provenance import AVPrompt, build_run_record
from nla_jax.training.run_directory import RunDirectory

LABELLED_SPLITS = ("av_sft", "ar_sft")
INJECTION_SCALE_FACTOR = 1.15  # The default `replace` scale, relative to the median vector norm.
INJECTION_SCALE_ROWS = 2048


class TrainingContext:
    """A run's settings, base model, mesh and directory.

    Constructing one is collective. It validates the settings, and writes nothing.

    Args:
        config: The run's settings.
        directory: The local or `gs://` run directory, which need not exist.

    Raises:
        InputError: If `config` does not fit the model, the devices or the directory.
    """

    def __init__(self, config: TrainingConfig, directory: Path) -> None:
        self.config = config
        self.run_directory = RunDirectory(directory)
        command_digest = compute_digest(config, str(directory.resolve()))
        if len(set(distributed.all_gather_object(command_digest))) > 1:
            raise InputError("the processes were given different settings or output directories")
        recorded_prompt = distributed.run_on_main_process(self._check_directory)

        self.base_model = PretrainedModel(config.model)
        self.tokenizer = self.base_model.tokenizer
        architecture = self.base_model.config
        self.layer = config.get_layer(architecture)
        self.initial_checkpoints = load_initial_checkpoints(config, self.base_model, self.layer)
        av, self.ar_metadata = build_component_metadata(
            config, self.base_model, self.initial_checkpoints
        )
        # A dated chat template renders differently on another day, or in another time zone.
        prompt = recorded_prompt or AVPrompt.from_metadata(av).model_dump()
        self._av_prompt = AVPrompt(**distributed.all_gather_object(prompt)[0])
        self._av = av.replace(**dict(self._av_prompt))
        max_length = len(self._av.prompt_ids) + config.av.max_new_tokens
        architecture.check_length(max_length, "the AV's prompt with av.max_new_tokens")

        ar_prefix, ar_suffix = split_template(self.ar_metadata.template, "explanation")
        prompt_lengths = PromptLengths(
            self._av.marker_position,
            len(self._av.prompt_ids) - self._av.marker_position,
            len(self.tokenizer.encode(ar_prefix, self.ar_metadata.bos)),
            len(self.tokenizer.encode(ar_suffix)) + 1,  # the prefix's last token stays in each row
        )
        hardware = Hardware.from_devices()
        self.parallelism_plan = plan_parallelism(config, architecture, hardware, prompt_lengths)
        if not self.parallelism_plan.fits:
            peak_gib = self.parallelism_plan.peak_bytes / 2**30
            logger.warning(f"this run may not fit: it needs about {peak_gib:.0f} GiB a device")
        mesh = make_mesh(**self.parallelism_plan.mesh.shape)
        num_params = 2 * self.base_model.num_params
        dtype = resolve_dtype(config.dtype, get_platform(mesh), self.base_model.num_params)
        self.runtime = Runtime.choose(
            dtype, mesh, config.rematerialize, config.attention, num_params
        )
        if rl := self.parallelism_plan.stages.get("rl"):
            self.runtime = replace(self.runtime, gather_to_sample=rl.gather_to_sample)

    @property
    def base(self) -> Model:
        """The base model on the run's mesh, loaded on first use."""
        return self.base_model.load(self.runtime)

    def release_base_model(self) -> None:
        """Drop the cached base weights, so that they are freed once no model refers to them."""
        self.base_model.release()
        for initial_checkpoint in self.initial_checkpoints.values():
            initial_checkpoint.base.release()

    @cached_property
    def av_metadata(self) -> VerbalizerMetadata:
        """The AV's metadata. An unset `replace` scale is derived from the extracted vectors."""
        injection = self.config.av.injection
        if "av" in self.initial_checkpoints or injection.mode == "add" or injection.scale:
            return self._av
        used_splits = self.config.get_used_splits()
        split = next(name for name in ("av_sft", "rl", "heldout") if name in used_splits)
        vectors = get_vectors(
            ParquetRows(self.run_directory.get_data_path(split), [VECTOR_COLUMN])[
                :INJECTION_SCALE_ROWS
            ]
        )
        median_norm = np.median(np.linalg.norm(vectors, axis=1))
        scale = float(f"{INJECTION_SCALE_FACTOR * median_norm:.2g}")
        return self._av.replace(injection=Injection(mode="replace", scale=scale))

    @property
    def corpus_name(self) -> str:
        """The corpus that dataset sidecars record."""
        data = self.config.data
        return data.corpus or ("" if data.files else "written by the model")

    @property
    def directory(self) -> Path:
        return self.run_directory.path

    @property
    def splits_file(self) -> Path:
        return self.run_directory.splits_file

    def get_labelled_path(self, split: str) -> Path:
        return self.run_directory.get_labelled_data_path(split, self.config)

    def path_exists(self, path: Path) -> bool:
        """Return whether `path` exists for the main process, whatever the others have cached."""
        return distributed.run_on_main_process(path.exists)

    def build_metadata(self, variance: float | None, variance_source: str) -> NLAMetadata:
        """Return the metadata of an NLA that this run saves."""
        approximations = (
            checkpoint.metadata.approximate for checkpoint in self.initial_checkpoints.values()
        )
        return NLAMetadata(
            base_model=self.base_model.name,
            base_fingerprint=self.base_model.fingerprint,
            layer=self.layer,
            av=self.av_metadata,
            ar=self.ar_metadata,
            variance=variance,
            variance_source=variance_source if variance else None,
            approximate=None if self.config.rl.steps else next(filter(None, approximations), None),
        )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Fetch the base weights, then lock the run directory and record the run's inputs."""
        record = build_run_record(
            self.config, self.base_model, self.initial_checkpoints, self._av_prompt
        )
        distributed.stop_if_requested()
        with self.run_directory.acquire_lock(record):
            yield

    def _check_directory(self) -> dict[str, Any] | None:
        """Check the settings against the run directory, and return any recorded AV prompt."""
        record = self.run_directory.check_settings(self.config)
        return record.av_prompt.model_dump() if record and record.av_prompt else None
