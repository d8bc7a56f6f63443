"""Convert a Hugging Face `config.json` to a `ModelConfig`, or reject it."""

import math
from pathlib import Path
from typing import Any

from nla_jax.checkpoints.huggingface.metadata_cache import load_cached_metadata
from nla_jax.checkpoints.validation import check_keys, drop_disabled_flags
from nla_jax.errors import InputError, wrap_errors
from nla_jax.models.config import ModelConfig, RopeConfig
from nla_jax.storage.files import read_json

_GEMMA = {"qk_norm": True, "sandwich_norms": True, "norm_offset": 1.0, "scale_embeddings": True}
FAMILIES: dict[str, dict[str, Any]] = {
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA,
    "llama": {},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
}
_ACTIVATIONS: dict[str, Any] = {"silu": "silu", "gelu_pytorch_tanh": "gelu"}

# Every set key that the family's transformers config class declares must be in one of these lists.
_IMPLEMENTED_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "query_pre_attn_scalar"),
    *("hidden_act", "hidden_activation", "rms_norm_eps", "tie_word_embeddings"),
    *("rope_parameters", "max_position_embeddings", "layer_types", "sliding_window"),
    # transformers converts these to `layer_types`.
    *("use_sliding_window", "max_window_layers", "_sliding_window_pattern"),
)
_HARMLESS_KEYS = (
    *("_name_or_path", "architectures", "transformers_version", "dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "chunk_size_feed_forward"),
)
# Keys that a class does not declare have no effect in transformers, and published configs have
# many. These are the exceptions, which its shared code or a serving engine reads.
_UNDECLARED_UNSUPPORTED_KEYS = (
    *("quantization_config", "compression_config", "auto_map", "per_layer_config"),
    *("sliding_window", "attention_chunk_size", "dual_chunk_attention_config", "rope_interleaved"),
    *("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
)
_COMMON_ROPE_KEYS = (
    *("rope_type", "type", "rope_theta", "original_max_position_embeddings"),
    "finetuned",  # transformers ignores this.
)
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
}


def read_config(directory: Path) -> ModelConfig:
    """Read `config.json`, and raise an `InputError` that names any unsupported key."""
    path = directory / "config.json"
    raw = read_json(path)
    family = raw.get("model_type") if isinstance(raw, dict) else None
    if family not in FAMILIES:
        raise InputError(
            f"{path}: the architecture {family!r} is not supported; "
            f"model_type must be one of {', '.join(FAMILIES)}"
        )
    declared, undeclared = load_cached_metadata(
        "config", directory, [path.name], lambda: _parse_with_transformers(path)
    )
    _check_options(path, declared, undeclared)
    activation = declared.get("hidden_activation") or declared["hidden_act"]
    if activation not in _ACTIVATIONS:
        raise InputError(f"{path}: the activation {activation!r} is not supported")

    # Qwen2 reads `head_dim` without declaring it.
    head_dim = (declared | undeclared).get("head_dim")
    head_dim = head_dim or declared["hidden_size"] // declared["num_attention_heads"]
    layer_types = declared.get("layer_types") or ["full_attention"] * declared["num_hidden_layers"]
    windows = {"full_attention": None, "sliding_attention": declared.get("sliding_window")}
    ropes = {}
    context_length = declared["max_position_embeddings"]
    for layer_type in dict.fromkeys(layer_types):
        if layer_type not in windows:
            raise InputError(f"{path}: layer_types entry {layer_type!r} is not supported")
        parameters = declared["rope_parameters"].get(layer_type, declared["rope_parameters"])
        with wrap_errors(f"{path}: invalid rope_parameters", KeyError, TypeError, ValueError):
            rope = _parse_rope(path, parameters, head_dim, declared["max_position_embeddings"])
        ropes[layer_type] = rope
        if rope.yarn_ramp:  # Qwen's instructions for YaRN leave max_position_embeddings unchanged.
            scaled_length = int(rope.factor * parameters["original_max_position_embeddings"])
            context_length = max(context_length, scaled_length)
    return ModelConfig(
        vocab_size=declared["vocab_size"],
        hidden_size=declared["hidden_size"],
        intermediate_size=declared["intermediate_size"],
        num_attention_heads=declared["num_attention_heads"],
        num_key_value_heads=declared["num_key_value_heads"],
        head_dim=head_dim,
        rms_norm_eps=declared["rms_norm_eps"],
        attention_scale=declared.get("query_pre_attn_scalar", head_dim) ** -0.5,
        ropes=tuple(ropes[layer_type] for layer_type in layer_types),
        windows=tuple(windows[layer_type] for layer_type in layer_types),
        tie_word_embeddings=declared["tie_word_embeddings"],
        activation=_ACTIVATIONS[activation],
        max_position_embeddings=context_length,
        **FAMILIES[family],
    )


def _parse_with_transformers(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fill in defaults and convert legacy keys; return the declared and the undeclared keys."""
    from transformers import AutoConfig

    with wrap_errors(path, Exception):
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    text_config = config.get_text_config()
    declared_keys = type(text_config)().to_dict().keys()
    values = text_config.to_dict() | {"tie_word_embeddings": config.tie_word_embeddings}
    declared = {key: value for key, value in values.items() if key in declared_keys}
    # A multimodal wrapper has its own keys, such as `quantization_config`.
    all_values = config.to_dict() | values
    return declared, {key: value for key, value in all_values.items() if key not in declared}


def _check_options(path: Path, declared: dict[str, Any], undeclared: dict[str, Any]) -> None:
    unsupported = {key: undeclared.get(key) for key in _UNDECLARED_UNSUPPORTED_KEYS}
    check_keys(path, drop_disabled_flags(unsupported), ())
    check_keys(path, drop_disabled_flags(declared), (*_IMPLEMENTED_KEYS, *_HARMLESS_KEYS))
    if undeclared.get("is_causal") is False:
        raise InputError(f"{path}: is_causal=False is not supported")


def _parse_rope(
    path: Path, parameters: dict[str, Any], head_dim: int, context_length: int
) -> RopeConfig:
    rope_type = parameters["rope_type"]
    if rope_type not in _ROPE_KEYS:
        raise InputError(
            f"{path}: rope_type {rope_type!r} is not supported; "
            f"expected one of {', '.join(_ROPE_KEYS)}"
        )
    supported_keys = [*_COMMON_ROPE_KEYS, *_ROPE_KEYS[rope_type]]
    if parameters.get("partial_rotary_factor") == 1:
        supported_keys.append("partial_rotary_factor")
    check_keys(path, parameters, supported_keys, prefix="rope_parameters.")

    theta = parameters["rope_theta"]
    if rope_type == "default":
        return RopeConfig(theta)
    if rope_type == "linear":
        return RopeConfig(theta, parameters["factor"])
    if rope_type == "yarn":
        return _parse_yarn(parameters, head_dim, context_length)
    bands = (
        parameters["low_freq_factor"],
        parameters["high_freq_factor"],
        parameters["original_max_position_embeddings"],
    )
    return RopeConfig(theta, parameters["factor"], llama3_bands=bands)


def _parse_yarn(parameters: dict[str, Any], head_dim: int, context_length: int) -> RopeConfig:
    """Apply the defaults and rounding of transformers' YaRN implementation."""
    theta = parameters["rope_theta"]
    original_length = parameters["original_max_position_embeddings"]
    factor = parameters["factor"] or context_length / original_length

    def find_frequency_index(num_rotations: float) -> float:
        """Find the frequency that completes `num_rotations` in the original context."""
        return head_dim / 2 * math.log(original_length / (2 * math.pi * num_rotations), theta)

    def compute_magnitude(coefficient: float) -> float:
        return 1 + 0.1 * coefficient * math.log(max(factor, 1))

    start = find_frequency_index(parameters.get("beta_fast") or 32)
    end = find_frequency_index(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, head_dim - 1)
    if start == end:
        end += 0.001

    if parameters.get("attention_factor") is not None:
        attention_factor = parameters["attention_factor"]
    elif parameters.get("mscale") and parameters.get("mscale_all_dim"):
        attention_factor = compute_magnitude(parameters["mscale"])
        attention_factor /= compute_magnitude(parameters["mscale_all_dim"])
    else:
        attention_factor = compute_magnitude(1)
    return RopeConfig(theta, factor, yarn_ramp=(start, end), attention_factor=attention_factor)
