"""A run's output directory: its paths, its lock and its resume check."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from nla_jax.checkpoints.metadata import NLAMetadata
from nla_jax.checkpoints.native import (
    COMPONENT_NAMES,
    DOCUMENTS_FILE,
    FINAL_NLA_DIRECTORY,
    METADATA_FILE,
    MODEL_CONFIG_DIRECTORY,
)
from nla_jax.checkpoints.sidecar import get_dataset_sidecar_path, read_dataset_sidecar
from nla_jax.data.activations import EXPLANATION_COLUMN
from nla_jax.errors import InputError
from nla_jax.runtime import distributed
from nla_jax.storage.files import (
    check_not_input,
    get_temporary_file_target,
    read_json,
    read_yaml,
    remove_path,
    write_json,
    write_text,
)
from nla_jax.storage.locks import DIRECTORY_LOCK_FILE, lock_directory
from nla_jax.storage.parquet import ParquetRows
from nla_jax.storage.resume import check_same_settings, check_unused_directory
from nla_jax.training.config import TrainingConfig, load_config
from nla_jax.training.provenance import AVPrompt, RunRecord, check_same_inputs

RECORD_FILE = "run.json"
CONFIG_FILE = "config.yaml"
SUMMARY_FILE = "eval.json"
ROWS_FILE = "eval_rows.jsonl"
DATA_DIRECTORY = "data"
CHECKPOINT_DIRECTORY = "checkpoints"
LOG_DIRECTORY = "tensorboard"
BEST_NLA_DIRECTORY = "best"
NLA_DIRECTORIES = ("av_sft", "ar_sft", BEST_NLA_DIRECTORY, FINAL_NLA_DIRECTORY)
RUN_ENTRIES = (
    *(RECORD_FILE, CONFIG_FILE, SUMMARY_FILE, ROWS_FILE),
    *(DATA_DIRECTORY, CHECKPOINT_DIRECTORY, LOG_DIRECTORY, *NLA_DIRECTORIES),
)

# These affect how a run is computed but not its result, so they may change when it resumes.
_MUTABLE_SETTINGS = frozenset(
    {"mesh", "rematerialize", "attention", "micro_batch", "sampling_batch"}
    | {"save_seconds", "keep_checkpoints"}
    | {"api_key_env", "concurrency", "retries", "timeout_seconds", "cache"}
)
# The top-level keys of the `config.yaml` of a run that predates `run.json`.
_LEGACY_CONFIG_KEYS = frozenset(
    {"model", "layer", "seed", "seeds", "start", "dtype", "data", "teacher", "av", "ar", "av_sft"}
    | {"ar_sft", "rl", "eval", "mesh", "rematerialize", "attention"}
    | {"save_seconds", "keep_checkpoints"}
)
_SAVED_NLA_ENTRIES = (METADATA_FILE, MODEL_CONFIG_DIRECTORY, DOCUMENTS_FILE, *COMPONENT_NAMES)
# The chunk caches, record stores, locks and partial files of the stages.
_TEMPORARY_NAME = re.compile(
    r"\.((heldout|av_sft|ar_sft|rl)(_corpus|_explained)?|splits|sources|run|config|eval|(eval|sft)_rows)"
    r"(\..+)?\.(chunks|rows|lock|partial)"
)


@dataclass(frozen=True)
class RunDirectory:
    """A local or `gs://` run directory. It needs neither a mesh nor a model."""

    path: Path

    @property
    def splits_file(self) -> Path:
        return self.path / DATA_DIRECTORY / "splits.json"

    def get_data_path(self, name: str) -> Path:
        return self.path / DATA_DIRECTORY / f"{name}.parquet"

    def get_labelled_data_path(self, split: str, config: TrainingConfig) -> Path:
        """Return the file with the explanations that `split` trains on. This is collective."""
        path = self.get_data_path(split)
        has_explanations = distributed.run_on_main_process(
            lambda: path.exists() and EXPLANATION_COLUMN in ParquetRows(path).columns
        )
        if has_explanations and config.uses_teacher_labels(split):
            return path
        return self.get_data_path(f"{split}_explained")

    def read_record(self) -> RunRecord | None:
        """Return what the run was computed from, or None if the directory is not a run."""
        record_file = self.path / RECORD_FILE
        if not self.path.is_dir():
            return None
        if record_file.exists():
            content = read_json(record_file)
            if isinstance(content, dict) and content.get("created_by") == "nla_jax":
                return RunRecord.parse(content, record_file)
        elif self._is_legacy_run():
            return self._reconstruct_legacy_record()
        return None

    def read_config(self) -> TrainingConfig:
        """Return the recorded settings, whatever `config.yaml` now contains."""
        record = self.read_record()
        if record is None:
            raise InputError(f"{self.path} is not a run: it has no {RECORD_FILE}")
        return record.settings

    def check_settings(self, config: TrainingConfig) -> RunRecord | None:
        """Check that a run with `config` can start or resume here.

        Returns:
            The stored record, or None for a new run.

        Raises:
            InputError: If the directory holds other files, lies inside an input of the run, or was
                started with other settings.
        """
        recorded = self.read_record()
        if recorded is None:
            check_unused_directory(self.path, "run")
            check_not_input(self.path, config.get_input_sources())
            return None
        ignored_keys = _MUTABLE_SETTINGS
        if not (self.path / "av_sft").exists():
            # AV SFT is the first stage to find this too low, and does not depend on it.
            ignored_keys |= {"av.max_new_tokens"}
        check_same_settings(
            self.path, recorded.settings.model_dump(), config.model_dump(), ignored_keys
        )
        return recorded

    @contextmanager
    def acquire_lock(self, record: RunRecord) -> Iterator[None]:
        """Lock the directory, check `record` against the stored one, and store it.

        This is collective.

        Raises:
            InputError: If the directory is in use, belongs to other inputs, or is not shared by
                all processes.
        """

        def lock_and_record() -> None:
            self.check_settings(record.settings)  # Do not put a lock file among a user's files.
            stack.enter_context(lock_directory(self.path))
            recorded = self.check_settings(record.settings)
            if recorded:
                check_same_inputs(self.path, recorded, record)
            if not (self.path / FINAL_NLA_DIRECTORY / METADATA_FILE).exists():
                for name in NLA_DIRECTORIES:
                    if not (self.path / name / METADATA_FILE).exists():
                        self.check_replaceable(name)
            self._write_record(record, recorded)

        with ExitStack() as stack:
            distributed.run_on_main_process(lock_and_record)
            if not all(distributed.all_gather_object((self.path / RECORD_FILE).exists())):
                raise InputError(f"{self.path} must be on storage that every host shares")
            yield

    def check_replaceable(self, name: str) -> None:
        """Check that saving an NLA to the subdirectory `name` would delete only our own files."""
        directory = self.path / name
        if not directory.exists():
            return
        for entry in directory.iterdir() if directory.is_dir() else [directory]:
            target = get_temporary_file_target(entry) or entry.name
            if target.partition(".orbax-checkpoint-tmp")[0] not in _SAVED_NLA_ENTRIES:
                raise InputError(
                    f"{entry} was not written by this run, which must replace {directory}; "
                    "move it elsewhere to resume"
                )

    def remove_temporary_files(self) -> None:
        """Delete what killed attempts left behind. Call this only for a finished run."""
        for directory in filter(
            lambda path: path.exists(), (self.path, self.path / DATA_DIRECTORY)
        ):
            for entry in list(directory.iterdir()):
                if _TEMPORARY_NAME.fullmatch(entry.name):
                    remove_path(entry)

    def _write_record(self, record: RunRecord, previous: RunRecord | None) -> None:
        if record != previous or not (self.path / RECORD_FILE).exists():
            write_json(self.path / RECORD_FILE, record.model_dump(mode="json"))
        config_file = self.path / CONFIG_FILE
        # Once the user has edited `config.yaml`, it is theirs.
        if not config_file.exists() or (
            previous
            and previous.settings != record.settings
            and config_file.read_bytes() == _format_config(previous.settings).encode()
        ):
            write_text(config_file, _format_config(record.settings))

    def _is_legacy_run(self) -> bool:
        """Recognize a run without `run.json` by a complete config and files that only runs have."""
        heldout_sidecar = get_dataset_sidecar_path(self.get_data_path("heldout"))
        has_run_files = (
            (self.path / DIRECTORY_LOCK_FILE).exists()
            or (self.path / "av_sft" / METADATA_FILE).exists()
            or self.get_data_path("heldout_corpus").exists()
            or (self.splits_file.exists() and heldout_sidecar.exists())
        )
        config_file = self.path / CONFIG_FILE
        return (
            has_run_files
            and config_file.exists()
            and read_yaml(config_file).keys() >= _LEGACY_CONFIG_KEYS
        )

    def _reconstruct_legacy_record(self) -> RunRecord:
        """Collect what the earliest outputs of such a run say about its inputs."""
        record = RunRecord(settings=load_config(self.path / CONFIG_FILE))
        directories = (self.path / name for name in NLA_DIRECTORIES)
        if saved := next((path for path in directories if (path / METADATA_FILE).exists()), None):
            metadata = NLAMetadata.parse(read_json(saved / METADATA_FILE), saved / METADATA_FILE)
            record = record.replace(
                layer=metadata.layer,
                base_fingerprint=metadata.base_fingerprint,
                base_config=read_json(saved / MODEL_CONFIG_DIRECTORY / "config.json"),
                av_prompt=AVPrompt.from_metadata(metadata.av) if metadata.av else None,
            )
        if sidecar := read_dataset_sidecar(self.get_data_path("heldout")):
            record = record.replace(layer=sidecar.layer)
            if sidecar.extras and sidecar.extras.base_fingerprint:
                record = record.replace(base_fingerprint=sidecar.extras.base_fingerprint)
        return record


def _format_config(config: TrainingConfig) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
