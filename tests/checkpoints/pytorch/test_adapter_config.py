from pathlib import Path

import numpy as np
import pytest

from nla_jax import InputError, make_mesh
from nla_jax.checkpoints.pytorch.adapter_config import check_adapter_config, find_target_modules
from nla_jax.storage.files import read_json
from tests.helpers.checkpoint_files import AR_LORA, AV_LORA, edit_file, load_nla, update_file


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("init_lora_weights", name) for name in ("pissa", "pissa_niter_4", "olora", "loftq")),
        ("peft_type", "ADALORA"),
        ("bias", "all"),
        ("use_dora", True),
        ("alpha_pattern", {"q_proj": 4}),
        ("modules_to_save", ["lm_head"]),
        ("option_of_a_later_version", 0),
    ],
)
def test_check_adapter_config_rejects_option_by_name(data, key, value):
    path = data / "sidecars/gemma-4-e2b-nla-L23-av-step200/adapter_config.json"
    config = read_json(path)
    check_adapter_config(path, config)
    with pytest.raises(InputError, match=f"{key} .*is not supported"):
        check_adapter_config(path, config | {key: value})


@pytest.mark.parametrize(
    ("role", "path", "changes"),
    [
        ("av", f"{AV_LORA}/adapter_config.json", {"init_lora_weights": "olora"}),
        ("ar", f"{AR_LORA}/ar_meta.json", {"normalize_hidden": False}),
    ],
)
def test_load_checks_adapter_config(checkpoints, role, path, changes):
    update_file(path, changes)
    with pytest.raises(InputError, match=next(iter(changes))):
        load_nla(**{role: Path(path).parent})


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": None},
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "mlp.up_proj", "1.self_attn.v_proj"]},
        {"target_modules": ["model.layers.0.self_attn.q_proj", "model.layers.3.mlp.up_proj"]},
        {"target_modules": r"model\.layers\.[12]\.self_attn\.(q|v)_proj"},
        {"target_modules": ["k_proj"], "layers_to_transform": 0},
        {"target_modules": ["k_proj"], "layers_to_transform": [1, 3], "layers_pattern": "layers"},
        {"target_modules": "all-linear", "exclude_modules": ["o_proj"]},
        {"target_modules": ["q_proj", "up_proj"], "exclude_modules": r".*\.2\.mlp\..*"},
    ],
)
def test_find_target_modules_matches_peft(tiny_model, options):
    import peft
    import transformers

    model = transformers.LlamaForCausalLM(
        transformers.AutoConfig.from_pretrained(tiny_model("llama"))
    )
    adapted = peft.get_peft_model(model, peft.LoraConfig(**options))
    paths = [name.split(".") for name in adapted.base_model.targeted_module_names]
    assert find_target_modules(options, 4) == {(path[-1], int(path[2])) for path in paths}


def test_adapter_on_some_blocks_loads_zeros_for_the_others(checkpoints):
    def load_factors():
        return load_nla(av=AV_LORA).checkpoint.components["av"].load(make_mesh(1, 1))

    original = load_factors()
    changes = {"target_modules": ["q_proj"], "layers_to_transform": [1]}
    update_file(f"{AV_LORA}/adapter_config.json", changes)
    with edit_file(f"{AV_LORA}/adapter_model.safetensors") as tensors:
        for key in [key for key in tensors if "layers.1.self_attn.q_proj" not in key]:
            del tensors[key]
    factors = load_factors()
    assert factors.keys() == {"q_proj.lora_a", "q_proj.lora_b"}
    for name, factor in factors.items():
        np.testing.assert_array_equal(factor[1], original[name][1])
        assert not np.delete(factor, 1, axis=0).any()
