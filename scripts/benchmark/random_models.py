"""Hugging Face models with random weights at real shapes, so that nothing is downloaded."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmark.workload import get_paragraphs
from nla_jax.checkpoints.huggingface.config import read_config
from nla_jax.checkpoints.huggingface.writer import iterate_hf_tensors, write_model
from nla_jax.models.params import get_param_shapes
from nla_jax.planning.model_presets import MODEL_PRESETS
from nla_jax.storage.files import write_json

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}assistant\n"
)
_NUM_DISTINCT_VALUES = 2**24 - 3  # a prime, so that repeats do not line up with rows


def _make_config(family: str, *sizes: int, **extra: Any) -> dict[str, Any]:
    return {"model_type": family, **dict(zip(_SIZES, sizes, strict=True)), **extra}


_FULL_SIZE_SHAPES = {
    name: _make_config(family, *(getattr(MODEL_PRESETS[preset], size) for size in _SIZES))
    for name, family, preset in (
        ("qwen2.5-7b", "qwen2", "Qwen/Qwen2.5-7B-Instruct"),
        ("qwen3-8b", "qwen3", "Qwen/Qwen3-8B"),
        ("gemma3-12b", "gemma3_text", "google/gemma-3-12b-it"),
    )
}
MODEL_SHAPES = {
    **_FULL_SIZE_SHAPES,
    **{
        f"{k}-tiny": _make_config(v["model_type"], 4200, 32, 48, 3, 4, 2, 8)
        for k, v in _FULL_SIZE_SHAPES.items()
    },
    "gemma3-270m": _make_config(
        "gemma3_text", 262144, 640, 2048, 18, 4, 1, 256, sliding_window=512
    ),
}


def write_random_model(name: str, directory: Path) -> None:
    write_json(directory / "config.json", MODEL_SHAPES[name])
    config, rng = read_config(directory), np.random.default_rng(0)
    _train_tokenizer(config.vocab_size).save_pretrained(directory)
    values = (0.02 * rng.standard_normal(_NUM_DISTINCT_VALUES, np.float32)).astype(jnp.bfloat16)

    def make_weight(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if "norm" in key:
            return np.full(shape, 1 - config.norm_offset, jnp.bfloat16)
        return np.resize(np.roll(values, rng.integers(len(values))), shape)

    tensors = (
        tensor
        for key, shape in get_param_shapes(config).items()
        for tensor in iterate_hf_tensors({key: make_weight(key, shape)}, "model.")
    )
    write_model(directory, tensors, config, config.num_hidden_layers, stop_ids=[0])


def _train_tokenizer(size: int) -> Any:
    """Train a BPE tokenizer on the benchmark's texts, and pad it to `size` with unused tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=4096, special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(get_paragraphs(), trainer)
    serialized = json.loads(backend.to_str())
    vocabulary = serialized["model"]["vocab"]
    vocabulary |= {f"unused{token}": token for token in range(len(vocabulary), size - 8)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(serialized)),
        eos_token="<|end|>",
        chat_template=_CHAT_TEMPLATE,
    )
