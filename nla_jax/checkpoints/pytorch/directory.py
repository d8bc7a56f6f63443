"""Identify and open a directory in which kitft or EasyNLA saved an AV or an AR."""

import re
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from nla_jax.checkpoints.huggingface.config import read_config
from nla_jax.checkpoints.huggingface.model import fetch_files, open_weight_files
from nla_jax.checkpoints.huggingface.reader import TensorFiles
from nla_jax.checkpoints.lazy_weights import LazyWeights
from nla_jax.checkpoints.pytorch.adapter_config import check_adapter_config, find_target_modules
from nla_jax.checkpoints.sidecar import MODEL_SIDECAR, read_sidecar
from nla_jax.errors import InputError, wrap_errors
from nla_jax.models.config import ModelConfig
from nla_jax.models.lora import compute_lora_scale, get_lora_shapes
from nla_jax.models.params import PROJECTIONS, VALUE_HEAD, LayerSelection, get_param_shapes
from nla_jax.storage.files import read_json, read_yaml
from nla_jax.storage.hub import is_accessible, locate_directory, resolve_source

ADAPTER_CONFIG_FILES = {"av": "adapter_config.json", "ar": "ar_meta.json"}
ADAPTER_WEIGHT_FILES = {"av": "adapter_model.safetensors", "ar": "ar_lora_value_head.safetensors"}
VALUE_HEAD_FILE = f"{VALUE_HEAD}.safetensors"
RUN_CONFIG_FILE = "run_config.yaml"
STEP_FILE = "saved_at_step.txt"
_AR_FILES = (ADAPTER_CONFIG_FILES["ar"], ADAPTER_WEIGHT_FILES["ar"], VALUE_HEAD_FILE, STEP_FILE)
_ROLES = {"av": "av", "actor": "av", "ar": "ar", "critic": "ar"}


class PyTorchDirectory:
    """One component's files. The constructor validates them without downloading weights.

    Args:
        role: `av` or `ar`.
        source: A directory or a hub id.
    """

    def __init__(self, role: str, source: str | Path) -> None:
        self.role = role
        self.name = resolve_source(source)
        self.directory = locate_directory(source, weights=False)
        # A merged AR keeps its `ar_meta.json`, so only `config.json` identifies a full model.
        self.is_adapter = not self.has_file("config.json")
        sidecar_path = self.find_nearest(MODEL_SIDECAR)
        self.sidecar = read_sidecar(sidecar_path) if sidecar_path else None
        self._check_role()
        self.run_config = self._read_run_config()
        self.adapter_config = self._read_adapter_config()

    def has_file(self, name: str) -> bool:
        return (self.directory / name).exists()

    def find_nearest(self, name: str) -> Path | None:
        """Search this directory and two ancestors, since RL saves some files at a run's root."""
        roots = (self.directory, *self.directory.resolve().parents[:2])
        return next((root / name for root in roots if is_accessible(root / name)), None)

    @cached_property
    def model_config(self) -> ModelConfig:
        """The architecture of a full model."""
        return read_config(self.directory)

    @property
    def has_easynla_files(self) -> bool:
        """Whether any file other than the sidecar shows that EasyNLA wrote the directory."""
        return (
            self.is_adapter
            or self.has_file(ADAPTER_CONFIG_FILES["ar"])
            or self.has_file(STEP_FILE)
            or not self.run_config.keys().isdisjoint({"av_ckpt", "mode"})
        )

    @property
    def has_quantized_base(self) -> bool:
        """Whether this is an adapter that was trained on a 4-bit base model."""
        config = self.run_config if self.role == "av" else self.adapter_config
        return self.is_adapter and config.get("quant") not in (None, "none")

    @property
    def has_final_norm(self) -> bool:
        """Whether `ar_meta.json` specifies that the final norm precedes the value head."""
        return not self.adapter_config.get("final_norm_stripped", False)

    @property
    def layer(self) -> int | None:
        """The index of an AR's last block, or None for an AV."""
        if self.role == "av":
            return None
        if not self.is_adapter:
            return self.model_config.num_hidden_layers - 1
        with self._wrap_adapter_config_errors():
            return self.adapter_config["ar_num_layers"] - 1

    def open_adapter(self, config: ModelConfig, num_layers: int) -> tuple[LazyWeights, float]:
        """Open the LoRA factors, and the value head of an AR.

        Args:
            config: The architecture of the model that the adapter applies to.
            num_layers: The number of blocks that the component uses.

        Returns:
            The weights and the LoRA scale. A targeted projection has zero factors in any block
            that the adapter config omits.

        Raises:
            InputError: The adapter config is invalid, or does not match the stored tensors.
        """
        is_av = self.role == "av"
        with self._wrap_adapter_config_errors():
            rank = self.adapter_config["r" if is_av else "lora_r"]
            use_rslora = self.adapter_config.get("use_rslora", not is_av)
            scale = compute_lora_scale(rank, self.adapter_config["lora_alpha"], use_rslora)
            targets = find_target_modules(self.adapter_config, num_layers)
        if not targets:
            raise InputError(f"{self.name}: target_modules matches no projection in the model")
        projections = sorted({projection for projection, _ in targets}, key=PROJECTIONS.index)
        shapes = get_lora_shapes(config, num_layers, rank, projections)
        zero_filled = {
            (name, block)
            for name in shapes
            for block in range(num_layers)
            if (name.partition(".")[0], block) not in targets
        }
        if not is_av:
            shapes[VALUE_HEAD] = (config.hidden_size, config.hidden_size)
        [path] = fetch_files(self.name, self.directory, ADAPTER_WEIGHT_FILES[self.role])
        return TensorFiles([path], path).select_weights(shapes, zero_filled=zero_filled), scale

    def open_full_reconstructor(self, allow_final_norm: bool) -> LazyWeights:
        """Open a full AR. Without `ar_meta.json`, a stored norm requires `allow_final_norm`."""
        files = open_weight_files(self.name, self.directory, VALUE_HEAD_FILE)
        if self.adapter_config:
            final_norm = self.has_final_norm
        else:
            final_norm = allow_final_norm and files.has_tensor("norm")
        config = self.model_config
        selection = LayerSelection(config.num_hidden_layers, final_norm, lm_head=False)
        head_shape = (config.hidden_size, config.hidden_size)
        return files.select_weights(get_param_shapes(config, selection) | {VALUE_HEAD: head_shape})

    def _read_run_config(self) -> dict[str, Any]:
        # kitft writes no run config, so one above its checkpoint belongs to another run.
        has_model_sidecar = self.sidecar is not None and self.sidecar.kind == "nla_model"
        if has_model_sidecar and self.has_file(MODEL_SIDECAR) and not self.is_adapter:
            return {}
        path = self.find_nearest(RUN_CONFIG_FILE)
        return read_yaml(path) if path else {}

    def _read_adapter_config(self) -> dict[str, Any]:
        path = self.directory / ADAPTER_CONFIG_FILES[self.role]
        if not path.exists() or (self.role == "av" and not self.is_adapter):
            return {}
        config = read_json(path)
        with self._wrap_adapter_config_errors():
            check_adapter_config(path, config)
        return config

    def _wrap_adapter_config_errors(self) -> AbstractContextManager[None]:
        subject = f"{self.directory / ADAPTER_CONFIG_FILES[self.role]} is incomplete or invalid"
        errors = (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError, re.error)
        return wrap_errors(subject, *errors)

    def _check_role(self) -> None:
        actual_role = _ROLES.get(self.sidecar.role or "") if self.sidecar else None
        if any(map(self.has_file, _AR_FILES)):
            actual_role = "ar"
        elif self.has_file(ADAPTER_CONFIG_FILES["av"]):
            actual_role = "av"
        elif self.is_adapter:
            steps = sorted(path.name for path in self.directory.glob("iter_*"))
            hint = f"; pass one of its checkpoints, such as {steps[-1]}" if steps else ""
            raise InputError(f"{self.name} contains no Hugging Face model or adapter{hint}")
        if actual_role and actual_role != self.role:
            raise InputError(
                f"{self.name} is an {actual_role.upper()}, but was passed as --{self.role}; "
                "are --av and --ar swapped?"
            )
