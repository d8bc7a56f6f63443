"""Export an NLA in the layout of the PyTorch project that implements its injection mode."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from nla_jax.checkpoints.huggingface.writer import (
    HostParams,
    NamedTensors,
    iterate_hf_tensors,
    save_tensors,
    write_model,
)
from nla_jax.checkpoints.lazy_weights import LazyWeights
from nla_jax.checkpoints.metadata import ReconstructorMetadata
from nla_jax.checkpoints.native import NLACheckpoint
from nla_jax.checkpoints.pytorch.base_resolution import MERGED_DIRECTORY
from nla_jax.checkpoints.pytorch.directory import (
    ADAPTER_CONFIG_FILES,
    ADAPTER_WEIGHT_FILES,
    RUN_CONFIG_FILE,
    VALUE_HEAD_FILE,
)
from nla_jax.checkpoints.sidecar import (
    MODEL_SIDECAR,
    SidecarExtras,
    build_dataset_fields,
    build_token_fields,
    get_suffix_ids,
    write_sidecar,
)
from nla_jax.errors import InputError
from nla_jax.models.params import (
    VALUE_HEAD,
    LayerSelection,
    get_hf_module_path,
    get_param_shapes,
    is_adapter_or_head,
)
from nla_jax.progress import logger
from nla_jax.runtime.sharding import make_host_mesh
from nla_jax.storage.files import atomic_write, read_json, write_json, write_text


class PyTorchExporter:
    """Writes an NLA for kitft (injection mode `replace`) or EasyNLA (mode `add`).

    Args:
        checkpoint: The NLA.
        merge: Whether to merge adapters into full models. kitft always requires that.
        dtype: The dtype to cast to. None keeps the stored dtypes, and merges in float32.

    Raises:
        InputError: The target project would compute a different function.
    """

    def __init__(
        self, checkpoint: NLACheckpoint, merge: bool = False, dtype: str | None = None
    ) -> None:
        av = checkpoint.metadata.av
        if av is None:
            raise InputError("export requires the AV, whose injection mode determines the layout")
        if av.injection.mode == "add" and av.injection.block != 1:
            raise InputError(
                f"EasyNLA injects at block 1, but this AV injects at block {av.injection.block}"
            )
        last_index = len(av.prompt_ids) - 1
        if not 0 < av.marker_position < last_index:
            raise InputError(
                f"export requires 0 < marker_position < {last_index}, got {av.marker_position}"
            )
        self.for_kitft = av.injection.mode == "replace"
        self.roles = [role for role in ("av", "ar") if role in checkpoint.components]
        self._checkpoint = checkpoint
        self._metadata = checkpoint.metadata
        self._config = checkpoint.config_source.config
        self._tokenizer = checkpoint.config_source.tokenizer
        self._merge = merge or self.for_kitft
        self._dtype = dtype
        self._av = av
        self._ar = checkpoint.metadata.ar if "ar" in self.roles else None
        self._ar_template = self._build_ar_template(self._ar) if self._ar else None

    def write(self, directory: Path) -> None:
        """Create `directory` atomically, with a subdirectory for each of `roles`."""
        with atomic_write(directory.absolute()) as temporary_path:
            for role in self.roles:
                self._write_component(role, temporary_path)
            if not self.for_kitft:
                run_config = yaml.safe_dump(self._build_run_config())
                write_text(temporary_path / RUN_CONFIG_FILE, run_config)

    @property
    def _quantization(self) -> str:
        return "4bit" if self._metadata.approximate else "none"

    @property
    def _requires_thinking_flag(self) -> bool:
        """Whether the prompt depends on `enable_thinking`, which neither project passes."""
        encode = self._tokenizer.encode_chat_prompt
        return encode("?", self._av.thinking) != encode("?")

    def _build_ar_template(self, ar: ReconstructorMetadata) -> str:
        """kitft always adds BOS and EasyNLA never does, but a template can contain it as text."""
        tokenizer = self._tokenizer
        if ar.bos == self.for_kitft or not tokenizer.bos_text:
            return ar.template
        prompt = ar.template.format(explanation="a")
        template_prefix = "" if prompt.startswith(tokenizer.bos_text) else tokenizer.bos_text
        expected_ids = tokenizer.encode(prompt, ar.bos)
        if self.for_kitft or tokenizer.encode(template_prefix + prompt) != expected_ids:
            project = "kitft" if self.for_kitft else "EasyNLA"
            raise InputError(f"{project} cannot reproduce the BOS of an AR with bos={ar.bos}")
        return template_prefix + ar.template

    def _write_component(self, role: str, root: Path) -> None:
        component = self._checkpoint.components[role]
        lora_scale = self._ar.lora_scale if self._ar and role == "ar" else self._av.lora_scale
        params = _load_on_host(component)
        adapters = {name: params.pop(name) for name in list(params) if is_adapter_or_head(name)}
        # EasyNLA can apply an adapter to a fine-tuned AV, but not to a fine-tuned AR.
        must_merge = self._merge or (component.is_full_model and role == "ar")
        if component.has_adapters and not must_merge:
            if component.is_full_model:
                self._write_full_model(role, root / MERGED_DIRECTORY, params, {}, lora_scale)
            self._write_adapter(role, root / role, adapters, lora_scale)
        else:
            if not component.is_full_model:
                params = _load_on_host(self._checkpoint.base.lazy_weights)
            self._write_full_model(role, root / role, params, adapters, lora_scale)

    def _write_adapter(
        self, role: str, directory: Path, params: HostParams, lora_scale: float
    ) -> None:
        self._write_metadata_files(role, directory)
        is_multimodal = "text_config" in read_json(directory / "config.json")
        for name in ("config.json", "generation_config.json"):  # These identify a full model.
            (directory / name).unlink(missing_ok=True)

        factors = {name: value for name, value in params.items() if name != VALUE_HEAD}
        rank = next(value.shape[1] for name, value in factors.items() if name.endswith("lora_a"))
        modules = sorted({get_hf_module_path(name.partition(".")[0]) for name in factors})
        alpha = lora_scale * math.sqrt(rank)
        adapter_config: dict[str, Any] = {
            "lora_alpha": round(alpha) if math.isclose(alpha, round(alpha)) else alpha,
            "target_modules": rf"(?!.*vision_tower).*\.({'|'.join(modules)})",
        }
        if self._ar and role == "ar":
            adapter_config |= {
                "ar_num_layers": self._metadata.layer + 1,
                "lora_r": rank,
                "quant": self._quantization,
                "final_norm_stripped": not self._ar.final_norm,
            }
            factor_tensors = iterate_hf_tensors(factors, "backbone.model.", ".default.weight")
            head = (f"{VALUE_HEAD}.weight", params[VALUE_HEAD])
            tensors = [*_cast_tensors(factor_tensors, self._dtype), head]
        else:
            adapter_config |= {
                "peft_type": "LORA",
                "task_type": "CAUSAL_LM",
                "use_rslora": True,
                "r": rank,
                "base_model_name_or_path": self._metadata.base_model,
            }
            prefix = "base_model.model.model." + ("language_model." if is_multimodal else "")
            factor_tensors = iterate_hf_tensors(factors, prefix, ".weight")
            tensors = list(_cast_tensors(factor_tensors, self._dtype))
            if self._requires_thinking_flag:
                logger.warning(
                    "EasyNLA renders the base model's chat template, without the thinking flag"
                )
        write_json(directory / ADAPTER_CONFIG_FILES[role], adapter_config)
        save_tensors(directory / ADAPTER_WEIGHT_FILES[role], tensors)

    def _write_full_model(
        self,
        role: str,
        directory: Path,
        params: HostParams,
        adapters: HostParams,
        lora_scale: float,
    ) -> None:
        is_av = role == "av"
        num_layers = self._config.num_hidden_layers if is_av else self._metadata.layer + 1
        selection = LayerSelection(num_layers, final_norm=is_av, lm_head=is_av)
        shapes = get_param_shapes(self._config, selection)
        selected_params = {name: params[name][: shape[0]] for name, shape in shapes.items()}
        dtype = self._dtype
        if dtype is None and adapters.keys() - {VALUE_HEAD}:
            dtype = "float32"  # bfloat16 would round away much of a merged update.
        tensors = iterate_hf_tensors(
            selected_params, "model.", adapters=adapters, lora_scale=lora_scale
        )
        self._write_metadata_files(role, directory)
        write_model(
            directory, _cast_tensors(tensors, dtype), self._config, num_layers, self._av.stop_ids
        )
        if not is_av:
            head = adapters[VALUE_HEAD]
            if self._ar and self._ar.final_norm:  # Both projects drop a full AR's final norm.
                norm_scale = params["norm"].astype(np.float32) + self._config.norm_offset
                head = head.astype(np.float32) * norm_scale
            save_tensors(directory / VALUE_HEAD_FILE, [("weight", head)])

    def _write_metadata_files(self, role: str, directory: Path) -> None:
        self._checkpoint.config_source.copy_metadata_files(directory)
        if self._requires_thinking_flag:
            assignment = f"{{%- set enable_thinking = {str(self._av.thinking).lower()} %}}"
            chat_template = f"{assignment}{self._tokenizer.chat_template}"
            write_text(directory / "chat_template.jinja", chat_template)

        if self.for_kitft:
            fields = self._build_kitft_fields(role)
            fields["prompt_templates"] = {"av": self._av.template, "ar": self._ar_template}
        else:
            base_model = self._metadata.base_model or self._checkpoint.base.name
            fields = build_dataset_fields(
                f"{role}_sft", 0, base_model, self._config.hidden_size, self._metadata.layer
            )
            fields["prompt_templates"] = {"actor": self._av.template, "critic": self._ar_template}
        suffix_ids = []
        if role == "ar" and self._ar_template:
            suffix_ids = get_suffix_ids(self._tokenizer, self._ar_template)
        fields["tokens"] = build_token_fields(self._av, suffix_ids)
        extras = SidecarExtras(
            **self._metadata.model_dump(include=set(SidecarExtras.model_fields)),
            **self._av.model_dump(include={"thinking", "max_new_tokens"}),
        )
        write_sidecar(directory / MODEL_SIDECAR, fields, extras)

    def _build_kitft_fields(self, role: str) -> dict[str, Any]:
        fields = {
            "kind": "nla_model",
            "schema_version": 2,
            "role": role,
            "stage": "rl" if "frozen_ar" in self._checkpoint.components else "sl",
            "d_model": self._config.hidden_size,
            "extraction": {
                "injection_scale": self._av.injection.scale if role == "av" else None,
                "mse_scale": math.sqrt(self._config.hidden_size),
            },
            "extraction_layer_index": self._metadata.layer,
        }
        if role == "ar":
            fields["critic"] = {"extraction_layer_index": self._metadata.layer}
        return fields

    def _build_run_config(self) -> dict[str, Any]:
        av = self._checkpoint.components["av"]
        run_config = {"base_ckpt": self._metadata.base_model, "quant": self._quantization}
        if av.is_full_model and av.has_adapters and not self._merge:
            return run_config | {"av_ckpt": MERGED_DIRECTORY, "av_adapter": None}
        return run_config | {"mode": "av"}


def _load_on_host(weights: LazyWeights) -> dict[str, np.ndarray]:
    return {name: np.asarray(value) for name, value in weights.load(make_host_mesh()).items()}


def _cast_tensors(tensors: NamedTensors, dtype: str | None) -> Iterator[tuple[str, np.ndarray]]:
    for key, tensor in tensors:
        yield key, tensor.astype(dtype or tensor.dtype, copy=False)
