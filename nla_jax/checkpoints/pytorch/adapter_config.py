"""Interpret PEFT's `adapter_config.json` and EasyNLA's `ar_meta.json`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nla_jax.checkpoints.validation import check_keys, drop_disabled_flags
from nla_jax.errors import InputError
from nla_jax.models.params import PROJECTIONS, get_hf_module_path

_IMPLEMENTED_KEYS = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform"),
    *("lora_r", "ar_num_layers", "quant", "final_norm_stripped"),  # Only in ar_meta.json.
)
_HARMLESS_KEYS = (
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "runtime_config", "layers_pattern"),
    # Each of these applies only together with an option that is rejected.
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    "eva_config",
)
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Other initializations, such as PiSSA, OLoRA and LoftQ, also modify the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_DEFAULT_TARGET_MODULES = ("q_proj", "v_proj")  # PEFT's default for every supported family.
# The decoder's path in a causal LM, in Gemma's wrapper (two versions), and in EasyNLA's AR.
_DECODER_PATHS = ("model", "model.language_model", "language_model.model", "backbone.model")


def check_adapter_config(path: Path, config: Mapping[str, Any]) -> None:
    """Raise an `InputError` that names any option beyond plain LoRA and rsLoRA."""
    for key, supported_values in _SUPPORTED_VALUES.items():
        if config.get(key) not in (None, *supported_values):
            raise InputError(
                f"{path}: {key} {config[key]!r} is not supported; expected one of "
                f"{', '.join(map(repr, supported_values))}; merge the adapter with PEFT to load it"
            )
    # In ar_meta.json, which PEFT did not write, a false value may disable a default.
    options = drop_disabled_flags(config) if "peft_type" in config else config
    check_keys(path, options, (*_IMPLEMENTED_KEYS, *_HARMLESS_KEYS))


def find_target_modules(config: Mapping[str, Any], num_layers: int) -> set[tuple[str, int]]:
    """Apply PEFT's matching rules to the projections of a decoder.

    Args:
        config: The adapter config.
        num_layers: The number of blocks.

    Returns:
        The name and block index of each projection that has an adapter.
    """
    targets = config.get("target_modules") or _DEFAULT_TARGET_MODULES
    if isinstance(targets, str) and targets.lower() == "all-linear":
        targets = ".*"
    excluded = config.get("exclude_modules") or ()
    blocks = config.get("layers_to_transform")
    selected_blocks = [blocks] if isinstance(blocks, int) else blocks

    def is_target(projection: str, block: int) -> bool:
        module = f"layers.{block}.{get_hf_module_path(projection)}"
        names = [f"{decoder_path}.{module}" for decoder_path in _DECODER_PATHS]
        if any(_matches_module(excluded, name) for name in names):
            return False
        # `layers_to_transform` restricts only targets that are given as suffixes.
        if selected_blocks and block not in selected_blocks and not isinstance(targets, str):
            return any(name in targets for name in names)
        return any(_matches_module(targets, name) for name in names)

    return {
        (projection, block)
        for projection in PROJECTIONS
        for block in range(num_layers)
        if is_target(projection, block)
    }


def _matches_module(pattern: str | Sequence[str], name: str) -> bool:
    """A string is a regular expression, and a list contains full names or dotted suffixes."""
    if isinstance(pattern, str):
        return re.fullmatch(pattern, name) is not None
    return any(name == suffix or name.endswith(f".{suffix}") for suffix in pattern)
