"""The shapes of the models in the shipped recipes, which are mostly gated on the hub."""

from pathlib import Path

from nla_jax.checkpoints.huggingface.config import FAMILIES, read_config
from nla_jax.models.config import ModelConfig, RopeConfig
from nla_jax.storage.hub import locate_directory


def _make_config(
    family: str, *sizes: int, ropes: list[RopeConfig], query_scalar: int = 0
) -> ModelConfig:
    vocab_size, hidden_size, mlp_size, num_heads, num_kv_heads, head_dim, depth, context_length = (
        sizes
    )
    is_gemma = family == "gemma3"
    windows = [1024] * 5 + [None] if is_gemma else [None]
    return ModelConfig(
        *(vocab_size, hidden_size, mlp_size, num_heads, num_kv_heads, head_dim),
        rms_norm_eps=1e-5 if family == "llama" else 1e-6,
        attention_scale=(query_scalar or head_dim) ** -0.5,
        ropes=tuple((ropes * depth)[:depth]),
        windows=tuple((windows * depth)[:depth]),
        tie_word_embeddings=is_gemma,
        max_position_embeddings=context_length,
        activation="gelu" if is_gemma else "silu",
        **FAMILIES[family],
    )


_QWEN, _GEMMA, _LLAMA = (
    [RopeConfig(1e6)],
    [RopeConfig(1e4)] * 5 + [RopeConfig(1e6, 8)],
    [RopeConfig(5e5, 8, (1, 4, 8192))],
)
MODEL_PRESETS = {
    "Qwen/Qwen2.5-7B-Instruct": _make_config(
        "qwen2", 152064, 3584, 18944, 28, 4, 128, 28, 32768, ropes=_QWEN
    ),
    "Qwen/Qwen3-8B": _make_config("qwen3", 151936, 4096, 12288, 32, 8, 128, 36, 40960, ropes=_QWEN),
    "google/gemma-3-12b-it": _make_config(
        "gemma3", 262208, 3840, 15360, 16, 8, 256, 48, 131072, ropes=_GEMMA
    ),
    "google/gemma-3-27b-it": _make_config(
        "gemma3", 262208, 5376, 21504, 32, 16, 128, 62, 131072, ropes=_GEMMA, query_scalar=168
    ),
    "meta-llama/Llama-3.3-70B-Instruct": _make_config(
        "llama", 128256, 8192, 28672, 64, 8, 128, 80, 131072, ropes=_LLAMA
    ),
}


def get_model_config(model: str) -> ModelConfig:
    if model in MODEL_PRESETS and not Path(model).exists():
        return MODEL_PRESETS[model]
    return read_config(locate_directory(model, weights=False))
