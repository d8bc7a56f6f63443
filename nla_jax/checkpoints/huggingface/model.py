"""Open a Hugging Face model from a directory or a hub id."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nla_jax.checkpoints.huggingface.config import read_config
from nla_jax.checkpoints.huggingface.metadata_cache import METADATA_FILES
from nla_jax.checkpoints.huggingface.reader import TensorFiles
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.checkpoints.lazy_weights import LazyWeights
from nla_jax.errors import InputError, wrap_errors
from nla_jax.models.params import Model, count_params, get_param_shapes
from nla_jax.runtime.config import Runtime
from nla_jax.storage.files import read_json
from nla_jax.storage.hub import get_hub_id, locate_directory, resolve_source

INDEX_FILE = "model.safetensors.index.json"
_MEGATRON_PLACEHOLDER_FILE = "model-megatron-compat.safetensors"


class PretrainedModel:
    """A model's config and tokenizer. Its weights are downloaded and read on demand."""

    def __init__(self, source: str | Path) -> None:
        self.name = resolve_source(source)
        self.directory = locate_directory(source, weights=False)
        config = read_config(self.directory)
        self.tokenizer = Tokenizer(self.directory, config.vocab_size)
        self.config = replace(config, num_tokens=self.tokenizer.size)
        self.num_params = count_params(get_param_shapes(config))
        self._checked_weights: LazyWeights | None = None
        self._loaded_models: dict[Runtime, Model] = {}

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The stop ids of the generation config, the tokenizer and the chat template."""
        path = self.directory / "generation_config.json"
        config = read_json(path if path.exists() else self.directory / "config.json")
        eos_ids = config.get("eos_token_id")
        eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
        stop_ids = [*eos_ids, self.tokenizer.eos_id, self.tokenizer.end_of_turn_id]
        return tuple(dict.fromkeys(id_ for id_ in stop_ids if id_ is not None))

    @property
    def lazy_weights(self) -> LazyWeights:
        return self.check_weights()

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the weights."""
        self.check_weights()  # Report a malformed model as such, not as a fingerprint mismatch.
        return self._tensor_files.compute_fingerprint()

    @property
    def known_fingerprint(self) -> str | None:
        """The fingerprint, or None if the weights have not been downloaded."""
        return self.fingerprint if any(self.directory.glob("*.safetensors")) else None

    def check_weights(self) -> LazyWeights:
        """Download the weights if necessary, check them against the config, and return them."""
        if self._checked_weights is None:
            files = self._tensor_files
            weights = files.select_weights(get_param_shapes(self.config), ["lm_head"])
            has_tied_copy = self.config.tie_word_embeddings and files.has_tensor("lm_head")
            if has_tied_copy and not files.are_tensors_equal("lm_head", "embed_tokens"):
                raise InputError(
                    f"{self.name}: tie_word_embeddings is true, but lm_head.weight differs from "
                    "embed_tokens.weight; set it to false in config.json to use the stored lm_head"
                )
            self._checked_weights = weights
        return self._checked_weights

    def load(self, runtime: Runtime) -> Model:
        """Load the model on the runtime's mesh. Repeated calls return the same copy."""
        if runtime not in self._loaded_models:
            params = self.lazy_weights.load(runtime.mesh, runtime.dtype)
            self._loaded_models[runtime] = Model(self.config, runtime, params)
        return self._loaded_models[runtime]

    def release(self) -> None:
        """Drop this object's references to loaded weights."""
        self._loaded_models.clear()

    def copy_metadata_files(self, directory: Path) -> None:
        """Copy the config and tokenizer files to `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        for name in METADATA_FILES:
            if (self.directory / name).exists():
                (directory / name).write_bytes((self.directory / name).read_bytes())

    @cached_property
    def _tensor_files(self) -> TensorFiles:
        return open_weight_files(self.name, self.directory)


def open_weight_files(source: str, directory: Path, *extra_names: str) -> TensorFiles:
    """Open a model's safetensors shards and `extra_names`; see `fetch_files`."""
    names = {"model.safetensors"}
    index_path = directory / INDEX_FILE
    if index_path.exists():
        with wrap_errors(f"{index_path} is malformed", KeyError, TypeError, AttributeError):
            names = set(read_json(index_path)["weight_map"].values()) - {_MEGATRON_PLACEHOLDER_FILE}
    return TensorFiles(fetch_files(source, directory, *extra_names, *sorted(names)), directory)


def fetch_files(source: str, directory: Path, *names: str) -> list[Path]:
    """Return the local paths of a model's weight files, and download them if necessary.

    Args:
        source: The model's directory or hub id.
        directory: Its local directory.
        names: The file names.

    Returns:
        One path for each name.

    Raises:
        InputError: The model lacks a file.
    """
    if not all((directory / name).exists() for name in names):
        directory = locate_directory(get_hub_id(source) or source)
    for name in names:
        if not (directory / name).exists():
            raise InputError(f"{source} has no {name}; pickled weights are never read")
    return [directory / name for name in names]
