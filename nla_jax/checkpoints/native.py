"""`NLACheckpoint`, and the native format: `nla.json` and one Orbax checkpoint per component."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import jax

from nla_jax.checkpoints.base_model import matches_base_model, open_recorded_model
from nla_jax.checkpoints.huggingface.config import read_config
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.lazy_weights import LazyWeights, ParamSpecs
from nla_jax.checkpoints.metadata import FORMAT_VERSION, NLAMetadata
from nla_jax.checkpoints.sidecar import Sidecar
from nla_jax.errors import InputError, wrap_errors
from nla_jax.models.config import ModelConfig
from nla_jax.models.params import Params
from nla_jax.runtime import distributed
from nla_jax.runtime.sharding import make_host_mesh
from nla_jax.storage.files import atomic_write, read_json, remove_path, write_json
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.paths import copy_to_local_directory, get_orbax_path, open_for_seeking

COMPONENT_NAMES = ("av", "ar", "frozen_ar")  # `frozen_ar` is the AR before RL.
FINAL_NLA_DIRECTORY = "nla"  # Relative to a run directory.
MODEL_CONFIG_DIRECTORY = "model"
METADATA_FILE = "nla.json"
DOCUMENTS_FILE = "documents.json"


@dataclass(frozen=True)
class NLACheckpoint:
    """A validated NLA, from any format, whose weights have not been loaded.

    Attributes:
        metadata: The layer, prompts and other settings.
        config_source: The model whose config and tokenizer the components use.
        components: The weights of each of `COMPONENT_NAMES` that is present.
        opened_base: The base model, if the user specified it or an adapter requires it.
        directories: Where the components are stored.
        trained_on: The digests of the training documents.
        recorded_base: The base model's name in the files, even if the user specified another.
    """

    metadata: NLAMetadata
    config_source: PretrainedModel
    components: Mapping[str, LazyWeights]
    opened_base: PretrainedModel | None = None
    directories: tuple[Path, ...] = ()
    trained_on: frozenset[str] = frozenset()
    recorded_base: str | None = None
    # Holds the base model once `base` has opened it on demand.
    _lazy_base: list[PretrainedModel] = field(
        default_factory=list, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.opened_base:
            self._check_base(self.opened_base)

    @property
    def base(self) -> PretrainedModel:
        """The model whose activations the NLA explains. It is opened on demand."""
        if self.opened_base:
            return self.opened_base
        if not self._lazy_base:
            requirement = "this operation requires the NLA's base model"
            base = open_recorded_model(self.metadata.base_model, requirement, "--base")
            self._check_base(base)
            self._lazy_base.append(base)
        return self._lazy_base[0]

    @property
    def has_base(self) -> bool:
        """Whether the base model was opened with the NLA, so that using it downloads nothing."""
        return self.opened_base is not None

    @property
    def num_params(self) -> int:
        """The number of parameters in the components and the base model."""
        specs = (spec for weights in self.components.values() for spec in weights.specs.values())
        return self.config_source.num_params + sum(spec.size for spec in specs)

    @property
    def run_directory(self) -> Path | None:
        """The run directory that contains this NLA, if any."""
        if not self.directories:
            return None
        parent = self.directories[0].parent
        return parent if (parent / "config.yaml").exists() and (parent / "data").exists() else None

    @cached_property
    def version(self) -> str:
        """A digest of the weights and metadata that does not depend on their location."""
        paths = [
            path
            for directory in self.directories
            # Orbax's metadata file contains the save time.
            for pattern in ("*.safetensors", "*/_CHECKPOINT_METADATA")
            for path in sorted(directory.glob(pattern))
        ]
        return compute_digest(self.metadata.replace(base_model=None), *map(_sample_file, paths))

    def matches_dataset(self, dataset: Sidecar) -> bool:
        """Return False if the dataset's activations are known to come from another model."""
        opened_name = self.opened_base.name if self.opened_base else None
        names = list(filter(None, [self.metadata.base_model, self.recorded_base, opened_name]))
        return not names or matches_base_model(dataset, names, self.metadata.base_fingerprint)

    def release_base(self) -> None:
        """Free the base model's loaded weights, without opening it if it is not open."""
        for base in filter(None, [self.opened_base, *self._lazy_base]):
            base.release()

    def _check_base(self, base: PretrainedModel) -> None:
        metadata = self.metadata
        base.config.check_layer(metadata.layer)
        check_same_blocks(base.name, base.config, self.config_source, metadata.layer + 1)
        if av := metadata.av:
            expected_ids = [av.prompt_ids[av.marker_position]]
            if (marker_ids := base.tokenizer.encode(av.marker)) != expected_ids:
                raise InputError(
                    f"{base.name} has a different tokenizer than the AV: the marker encodes to "
                    f"{marker_ids}, expected {expected_ids}"
                )
        if metadata.base_fingerprint and metadata.base_fingerprint != base.fingerprint:
            raise InputError(
                f"{base.name} does not have the weights that this NLA was trained on; "
                "pass that model as --base"
            )


def check_same_blocks(
    name: str, config: ModelConfig, expected: PretrainedModel, num_blocks: int
) -> None:
    """Raise an `InputError` unless the model `name` starts with the same blocks as `expected`."""
    if difference := config.find_block_difference(expected.config, num_blocks):
        raise InputError(f"{name} has a different architecture than {expected.name}: {difference}")


def save_nla(
    directory: Path,
    metadata: NLAMetadata,
    config_source: PretrainedModel,
    components: Iterable[tuple[str, Params]],
    trained_on: Collection[str] = (),
) -> None:
    """Save an NLA in the native format. Every process must call this.

    Args:
        directory: The destination, which is replaced. `nla.json` is written last, to mark it
            complete.
        metadata: The contents of `nla.json`.
        config_source: The model whose config and tokenizer files are copied.
        components: Each component's name and parameters. One is referenced at a time.
        trained_on: The digests of the training documents.

    Raises:
        InputError: Writing fails.
    """
    import orbax.checkpoint as ocp

    def initialize_directory() -> None:
        remove_path(directory)
        write_json(directory / DOCUMENTS_FILE, sorted(trained_on))
        config_source.copy_metadata_files(directory / MODEL_CONFIG_DIRECTORY)

    distributed.run_on_main_process(initialize_directory)
    for name, params in components:
        with (
            wrap_errors(f"cannot write {directory}", Exception),
            ocp.StandardCheckpointer() as checkpointer,
        ):
            checkpointer.save(get_orbax_path(directory / name), params)
        del params
    distributed.run_on_main_process(
        lambda: write_json(directory / METADATA_FILE, metadata.model_dump())
    )


def save_checkpoint(directory: Path, checkpoint: NLACheckpoint, dtype: str | None = None) -> None:
    """Convert a checkpoint to the native format, atomically.

    Args:
        directory: The destination.
        checkpoint: An NLA from any format.
        dtype: The dtype to cast to. None keeps the stored dtypes.

    Raises:
        InputError: Reading or writing fails.
    """
    components = (
        (name, weights.load(make_host_mesh(), dtype))
        for name, weights in checkpoint.components.items()
    )
    with atomic_write(directory.absolute()) as temporary_path:
        save_nla(
            temporary_path,
            checkpoint.metadata,
            checkpoint.config_source,
            components,
            checkpoint.trained_on,
        )


def is_native_checkpoint(directory: Path) -> bool:
    """Return whether `directory` is a saved NLA or a finished run."""
    candidates = (directory, directory / FINAL_NLA_DIRECTORY)
    return any((candidate / METADATA_FILE).exists() for candidate in candidates)


def load_native_checkpoint(
    directory: Path, base: str | Path | PretrainedModel | None = None
) -> NLACheckpoint:
    """Open and validate a native checkpoint without loading its weights.

    Args:
        directory: A saved NLA or a finished run.
        base: The base model, if it is already open or is not at its recorded location.

    Returns:
        The checkpoint.

    Raises:
        InputError: The files are missing or corrupt, or the base model's architecture or weights
            differ from those that the NLA was trained on.
    """
    if (directory / FINAL_NLA_DIRECTORY / METADATA_FILE).exists():
        directory = directory / FINAL_NLA_DIRECTORY
    metadata = _read_metadata(directory)
    components = {
        name: _open_component(directory / name)
        for name in COMPONENT_NAMES
        if (directory / name).exists()
    }
    is_full_model = [weights.is_full_model for weights in components.values()]
    opened_base = base if isinstance(base, PretrainedModel | None) else PretrainedModel(base)
    if not opened_base and not all(is_full_model):
        requirement = f"{directory} requires its base model"
        opened_base = open_recorded_model(metadata.base_model, requirement, "--base")

    config_directory = copy_to_local_directory(directory / MODEL_CONFIG_DIRECTORY)
    if opened_base and not any(is_full_model):
        _check_architecture_unchanged(opened_base, read_config(config_directory), directory)
        config_source = opened_base
    else:
        config_source = PretrainedModel(config_directory)
    trained_on = frozenset(read_json(directory / DOCUMENTS_FILE))
    return NLACheckpoint(metadata, config_source, components, opened_base, (directory,), trained_on)


def load_sft_checkpoint(run_directory: Path, base: PretrainedModel | None) -> NLACheckpoint:
    """Open a run's AV and AR as they were after SFT; see `load_native_checkpoint`."""
    av = load_native_checkpoint(run_directory / "av_sft", base)
    ar = load_native_checkpoint(run_directory / "ar_sft", base)
    return replace(
        av,
        components={**av.components, **ar.components},
        directories=av.directories + ar.directories,
    )


def _read_metadata(directory: Path) -> NLAMetadata:
    path = directory / METADATA_FILE
    if not path.exists():
        if (directory / "config.yaml").exists():
            raise InputError(f"{directory} is an unfinished run; repeat its command to finish it")
        raise InputError(
            f"{directory} is not a run or a saved NLA: it has no {METADATA_FILE}; "
            "pass PyTorch checkpoints as --av and --ar"
        )
    values = read_json(path)
    if isinstance(values, dict) and values.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {values.get('format_version')}, expected "
            f"{FORMAT_VERSION}; upgrade nla-jax"
        )
    return NLAMetadata.parse(values, path)


def _check_architecture_unchanged(
    base: PretrainedModel, saved_config: ModelConfig, directory: Path
) -> None:
    """Compare the entire model, since adapters depend on all of it."""
    num_blocks = max(base.config.num_hidden_layers, saved_config.num_hidden_layers)
    difference = base.config.find_block_difference(saved_config, num_blocks)
    if base.config.tie_word_embeddings != saved_config.tie_word_embeddings:
        difference = f"tie_word_embeddings is {base.config.tie_word_embeddings}"
    if difference:
        raise InputError(
            f"{base.name} has a different architecture than {directory} was trained with: "
            f"{difference}; pass the original model as --base"
        )


def _sample_file(path: Path) -> bytes:
    """Read about 256 evenly spaced 4 KiB blocks."""
    blocks = []
    with open_for_seeking(path) as file:
        size = file.seek(0, os.SEEK_END)
        for offset in range(0, size, max(4096, size // 256)):
            file.seek(offset)
            blocks.append(file.read(4096))
    return b"".join(blocks)


def _open_component(path: Path) -> LazyWeights:
    import orbax.checkpoint as ocp

    with wrap_errors(f"{path} is corrupt", Exception), ocp.StandardCheckpointer() as checkpointer:
        leaves = checkpointer.metadata(get_orbax_path(path)).item_metadata.items()
        specs = {name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for name, leaf in leaves}
    return LazyWeights(specs, partial(_restore_component, path))


def _restore_component(path: Path, specs: ParamSpecs) -> Params:
    import orbax.checkpoint as ocp

    with wrap_errors(f"{path} is corrupt", Exception), ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(get_orbax_path(path), dict(specs))
