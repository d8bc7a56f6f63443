"""Tiny random models, corpora and NLAs."""

import json
import random
from dataclasses import replace

import jax
import numpy as np
import pytest

from nla_jax.autoencoder.reconstructor import Reconstructor
from nla_jax.autoencoder.verbalizer import Verbalizer
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import Injection, ReconstructorMetadata
from nla_jax.checkpoints.prompts import build_verbalizer_metadata
from nla_jax.models.lora import add_lora
from nla_jax.models.params import VALUE_HEAD, shard_params
from nla_jax.planning.microbatching import MicrobatchPlan
from nla_jax.runtime.config import Runtime
from nla_jax.runtime.platform import PLATFORM_PROFILES
from nla_jax.runtime.sharding import count_shards, make_mesh
from nla_jax.training.data_loader import BatchSampler

FAMILIES = ["llama", "qwen2", "qwen3", "gemma3_text", "gemma3"]
HIDDEN_SIZE = 32
LAYER = 2
WINDOW = 6
WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "under",
    "red",
    "old",
    "mat",
    "house",
    "and",
    "then",
    "slept",
    "barked",
    ",",
    ".",
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n"
    "{% if enable_thinking is false %}ok\n{% endif %}{% endif %}"
)


def make_texts(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(24, 32))) for _ in range(count)]


def save_corpus(path, count=40):
    """Write a JSONL corpus in which every sixth text is 12 times longer."""
    texts = [
        text if index % 6 else " ".join([text] * 12) for index, text in enumerate(make_texts(count))
    ]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def make_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|pad|>", "<|begin|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    example = '<explanation>\nExpects "x".\n\nFinal token " x": x\n</explanation> ─\n─'
    backend.train_from_iterator([*make_texts(20), example, "user\nassistant\nSummary"], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|begin|>",
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
    )


def save_model(family, directory, seed=0):
    import torch
    import transformers as hf

    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(directory)
    common_options = {
        "vocab_size": len(hf.AutoTokenizer.from_pretrained(directory)) + 24,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "eos_token_id": 2,
    }
    llama3_rope_options = {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }
    gemma_options = common_options | {
        "head_dim": 12,
        "query_pre_attn_scalar": 7,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    vision_options = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "image_size": 28,
    }
    config = {
        "llama": lambda: hf.LlamaConfig(
            **common_options,
            rope_scaling={"rope_type": "llama3", "factor": 8.0, **llama3_rope_options},
        ),
        "qwen2": lambda: hf.Qwen2Config(**common_options, tie_word_embeddings=True),
        "qwen3": lambda: hf.Qwen3Config(**common_options, head_dim=12),
        "gemma3_text": lambda: hf.Gemma3TextConfig(**gemma_options),
        "gemma3": lambda: hf.Gemma3Config(
            text_config=gemma_options,
            vision_config=vision_options | {"num_attention_heads": 2, "patch_size": 7},
            mm_tokens_per_image=4,
        ),
    }[family]()
    torch.manual_seed(seed)
    model = hf.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Perturb norms and biases too: their initial values hide bugs.
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    return directory


def make_runtime(data=1, fsdp=1, tensor=1, dtype="float32", rematerialize=False, **options):
    if data * fsdp * tensor > jax.device_count():
        pytest.skip("this platform has too few devices")
    return Runtime(make_mesh(data, fsdp, tensor), dtype, rematerialize, **options)


def make_batch_sampler(rows, batch_size, mesh, *limits, **options):
    return BatchSampler(
        rows,
        batch_size,
        MicrobatchPlan.create(batch_size, count_shards(mesh, "batch"), *limits, **options),
        0,
        mesh,
    )


def add_random_lora(model, num_layers, seed=0):
    """Add adapters that, unlike newly initialized ones, change the model."""
    adapted = add_lora(model, num_layers, 2, 1.5, seed)
    rng = np.random.default_rng(seed)
    trainable_params = {
        name: rng.normal(0, 0.1, factor.shape).astype(np.float32)
        for name, factor in adapted.trainable_params.items()
    }
    return adapted.with_trainable_params(shard_params(trainable_params, model.runtime.mesh))


def make_components(
    directory,
    runtime=None,
    injection=None,
    ar_template="Summary: {explanation}",
    max_new_tokens=12,
    thinking=None,
):
    """Return a tokenizer, an AV and an AR with random adapters."""
    checkpoint = PretrainedModel(directory)
    base = checkpoint.load(runtime or make_runtime())
    template = "the old dog and\n{injection_char}\nthe cat"
    av = build_verbalizer_metadata(
        checkpoint, template, injection or Injection(), max_new_tokens, None, thinking
    )
    ar_model = add_random_lora(base, LAYER + 1, seed=1)
    head = np.eye(HIDDEN_SIZE, dtype=np.float32) + 0.1 * make_vectors(HIDDEN_SIZE, seed=9)
    ar_model = ar_model.with_trainable_params(
        ar_model.trainable_params | shard_params({VALUE_HEAD: head}, base.runtime.mesh)
    )
    return (
        checkpoint.tokenizer,
        Verbalizer(add_random_lora(base, 4), av),
        Reconstructor(ar_model, LAYER, ReconstructorMetadata(template=ar_template, bos=True)),
    )


def make_vectors(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, HIDDEN_SIZE)).astype(np.float32)


def use_profile(monkeypatch, name=None, **changes):
    """Make the platform that runs the tests use another platform's tuning, or other values."""
    platform = jax.default_backend()
    profile = replace(PLATFORM_PROFILES[name or platform], **changes)
    monkeypatch.setitem(PLATFORM_PROFILES, platform, profile)


def assert_close(actual, expected, tolerance=1e-4):
    """Check each leaf's error, relative to that leaf's norm."""

    def check_leaf(path, actual_leaf, expected_leaf):
        actual_leaf = np.asarray(actual_leaf, np.float64)
        expected_leaf = np.asarray(expected_leaf, np.float64)
        assert actual_leaf.shape == expected_leaf.shape, path
        error = np.linalg.norm(actual_leaf - expected_leaf)
        assert error <= tolerance * np.linalg.norm(expected_leaf), path

    jax.tree.map_with_path(check_leaf, actual, expected)


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(actual), jax.device_get(expected))
