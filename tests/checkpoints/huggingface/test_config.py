import numpy as np
import pytest

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.config import read_config
from tests.helpers.checkpoint_files import update_file

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}


def test_read_config_parses_published_configs(data):
    gemma = read_config(data / "configs/gemma-3-27b-it")
    assert (gemma.head_dim, gemma.attention_scale) == (128, 168**-0.5)
    assert gemma.windows[4:7] == (1024, None, 1024)
    assert [(rope.theta, rope.factor) for rope in gemma.ropes[4:6]] == [(1e4, 1), (1e6, 8)]
    assert set(read_config(data / "configs/Qwen2.5-7B-Instruct").windows) == {None}
    assert read_config(data / "configs/Qwen3-0.6B").head_dim == 128
    llama = read_config(data / "configs/Llama-3.3-70B-Instruct")
    assert llama.ropes[0].llama3_bands == (1, 4, 8192)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_bias", True),
        ("mlp_bias", True),
        ("quantization_config", {"quant_method": "awq"}),
        ("auto_map", {"AutoModelForCausalLM": "modeling.Custom"}),
        ("sliding_window", 8),
        ("is_causal", False),
        ("partial_rotary_factor", 0.5),
        (("rope_parameters", "mrope_section"), [1, 1, 2]),
        (("rope_parameters", "rope_type"), "dynamic"),
    ],
)
def test_read_config_rejects_unsupported_key_by_name(model_directory, key, value):
    update_file(model_directory / "config.json", {key: value})
    name = key if isinstance(key, str) else key[-1]
    with pytest.raises(InputError, match=f"{name}.* is not supported"):
        read_config(model_directory)


def test_read_config_ignores_keys_without_effect(model_directory):
    expected = read_config(model_directory)
    harmless = {"attention_dropout": 0.1, "unsloth_fixed": True, "partial_rotary_factor": 1.0}
    # Llama's implementation does not read these two of Gemma's keys.
    undeclared = {"query_pre_attn_scalar": 3, "hidden_activation": "gelu_pytorch_tanh"}
    update_file(model_directory / "config.json", harmless | undeclared)
    assert read_config(model_directory) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"original_max_position_embeddings": 2048},
        {"original_max_position_embeddings": 512, "beta_fast": 8, "truncate": False},
        {"original_max_position_embeddings": 512, "attention_factor": 1.5},
        {"original_max_position_embeddings": 512, "mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_yarn_matches_transformers(model_directory, options):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    changes = {"rope_parameters": YARN | options, "head_dim": 64}
    update_file(model_directory / "config.json", changes)
    config = read_config(model_directory)
    hf_config = AutoConfig.from_pretrained(model_directory)
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](hf_config, "cpu")
    np.testing.assert_allclose(config.ropes[0].compute_frequencies(64), frequencies, rtol=1e-5)
    assert config.ropes[0].attention_factor == pytest.approx(attention_factor)
    assert config.max_position_embeddings == 4 * options["original_max_position_embeddings"]
