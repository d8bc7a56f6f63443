"""What the loader infers from kitft's and EasyNLA's files, and what it rejects."""

import errno
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.config import read_config
from nla_jax.checkpoints.pytorch.base_resolution import find_release
from nla_jax.checkpoints.sidecar import read_sidecar
from nla_jax.models.params import LayerSelection, get_param_shapes, is_stacked
from tests.helpers.checkpoint_files import (
    AR_LORA,
    AV_LORA,
    QWEN3,
    edit_file,
    load_nla,
    remove_key,
    update_file,
)
from tests.helpers.tiny_models import assert_identical

KITFT = {"av": "kitft/qwen2/av", "ar": "kitft/qwen2/ar"}
KITFT_LLAMA = {"av": "kitft/llama/av", "ar": "kitft/llama/ar"}
LORA = {"av": AV_LORA, "ar": AR_LORA}
MERGED = {"av": f"{QWEN3}/av_merged", "ar": f"{QWEN3}/ar_merged"}
FULL = {"av": f"{QWEN3}/av_full/iter_0000150", "ar": f"{QWEN3}/ar_full/iter_0000040"}
AR_TENSORS = f"{AR_LORA}/ar_lora_value_head.safetensors"


def count_tensors(shapes):
    return sum(shape[0] if is_stacked(name) else 1 for name, shape in shapes.items())


@pytest.mark.parametrize(
    ("name", "base", "num_av_tensors", "num_ar_tensors"),
    [
        ("nla-qwen2.5-7b-L20", "Qwen2.5-7B-Instruct", 339, 253),
        ("nla-gemma3-12b-L32", "gemma-3-12b-it", 626, 430),
        ("nla-gemma3-27b-L41", "gemma-3-27b-it", 808, 547),
    ],
)
def test_release_metadata_gives_published_models(data, name, base, num_av_tensors, num_ar_tensors):
    av = read_config(data / f"configs/{name}-av")
    ar = read_config(data / f"configs/{name}-ar")
    av_sidecar = read_sidecar(data / f"sidecars/{name}-av/nla_meta.yaml")
    ar_sidecar = read_sidecar(data / f"sidecars/{name}-ar/nla_meta.yaml")
    num_ar_layers = av_sidecar.layer + 1
    ar_shapes = get_param_shapes(ar, LayerSelection(num_ar_layers, False, False))
    assert count_tensors(get_param_shapes(av)) == num_av_tensors
    assert count_tensors(ar_shapes) == num_ar_tensors
    assert ar.num_hidden_layers == ar_sidecar.layer + 1 == num_ar_layers
    assert ar.has_same_blocks(av, num_ar_layers)
    assert av.has_same_blocks(read_config(data / "configs" / base), av.num_hidden_layers)
    for sidecar in (av_sidecar, ar_sidecar):
        assert sidecar.hidden_size == av.hidden_size
        assert find_release(sidecar, sidecar.layer).base_model.endswith(f"/{base}")
    assert find_release(av_sidecar.replace(role="actor"), av_sidecar.layer) is None


def test_full_models_require_base_only_for_activations(checkpoints):
    nla = load_nla(**KITFT_LLAMA)
    assert nla.reconstruct([nla.explain(np.ones(64), 0.0, 4)[0].text]).shape == (1, 64)
    with pytest.raises(InputError, match="pass --base"):
        nla.activations("text")
    ar_only = load_nla(ar=KITFT_LLAMA["ar"])
    np.testing.assert_array_equal(ar_only.reconstruct(["a"]), nla.reconstruct(["a"]))


@pytest.fixture
def vllm_run(checkpoints):
    """A new adapter on the merged SFT model, and a full AR with no tokenizer or sidecar."""
    run = checkpoints / QWEN3 / "rl"
    update_file(run / "run_config.yaml", {"av_adapter": None, "av_ckpt": MERGED["av"]})
    (run / "critic_latest").mkdir()
    for name in ("config.json", "model.safetensors", "value_head.safetensors"):
        shutil.copy(checkpoints / MERGED["ar"] / name, run / "critic_latest")
    (run / "critic_latest/saved_at_step.txt").write_text("4")
    return run


def test_vllm_av_adapts_merged_model(vllm_run):
    model = load_nla(av=vllm_run / "iter_000004").load_verbalizer().model
    expected = load_nla(av=MERGED["av"]).load_verbalizer().model
    assert_identical(model.frozen_params, expected.frozen_params)
    assert model.trainable_params["q_proj.lora_a"].shape[1] == 8


def test_vllm_ar_loads_without_tokenizer_or_sidecar(vllm_run):
    expected = load_nla(ar=MERGED["ar"]).reconstruct(["a"])
    for av in (vllm_run / "iter_000004", None):
        nla = load_nla(av=av, ar=vllm_run / "critic_latest")
        np.testing.assert_array_equal(nla.reconstruct(["a"]), expected)


def test_vllm_av_rejects_wrong_av_base(vllm_run):
    with pytest.raises(InputError, match="different model"):
        load_nla(av=vllm_run / "iter_000004", av_base="base/qwen3")


def test_vllm_av_finds_moved_merged_model(vllm_run):
    av = vllm_run / "iter_000004"
    update_file(vllm_run / "run_config.yaml", {"av_ckpt": "/missing/merged"})
    with pytest.raises(InputError, match="pass --av-base"):
        load_nla(av=av)
    assert load_nla(av=av, av_base=MERGED["av"]).checkpoint.components["av"].is_full_model
    shutil.copytree(MERGED["av"], vllm_run / "av_base")
    assert load_nla(av=av).checkpoint.components["av"].is_full_model


@pytest.mark.parametrize(
    ("role", "path"), [("av", f"{AV_LORA}/../run_config.yaml"), ("ar", f"{AR_LORA}/ar_meta.json")]
)
def test_4bit_adapter_requires_approximate(checkpoints, role, path):
    update_file(path, {"quant": "4bit"})
    with pytest.raises(InputError, match=r"4-bit.*--approximate"):
        load_nla(**{role: LORA[role]})
    assert "4-bit" in load_nla(**{role: LORA[role]}, approximate=True).description.approximate


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"injection": "add"}, "trained with --injection replace:12, not add"),
        ({"ar_bos": False}, "trained with BOS"),
    ],
)
def test_load_rejects_option_that_conflicts_with_files(checkpoints, options, message):
    with pytest.raises(InputError, match=message):
        load_nla(**KITFT_LLAMA, **options)


def test_load_requires_injection_if_not_recorded(checkpoints):
    av = KITFT_LLAMA["av"]
    with edit_file(f"{av}/nla_meta.yaml") as sidecar:
        del sidecar["extraction"]["injection_scale"]
    with pytest.raises(InputError, match="pass --injection"):
        load_nla(av=av)
    assert load_nla(av=av, injection="replace:12").description.av.injection.scale == 12


def test_load_requires_layer_if_not_recorded(checkpoints):
    remove_key(f"{KITFT_LLAMA['av']}/nla_meta.yaml", "extraction_layer_index")
    with pytest.raises(InputError, match="pass --layer"):
        load_nla(av=KITFT_LLAMA["av"])


def test_load_requires_sidecar_and_ar_bos_if_not_recorded(checkpoints):
    ar = KITFT_LLAMA["ar"]
    sidecar = Path(ar, "nla_meta.yaml").rename("data.yaml")
    with pytest.raises(InputError, match="pass --sidecar"):
        load_nla(ar=ar)
    update_file(sidecar, {"kind": "nla_dataset"})
    with pytest.raises(InputError, match="pass --ar-bos"):
        load_nla(ar=ar, sidecar=sidecar)
    assert load_nla(ar=ar, sidecar=sidecar, ar_bos=True).description.ar.bos


@pytest.mark.parametrize(("ar_bos", "expected"), [(None, False), (True, True)])
def test_ar_bos_applies_to_easynla_ar(checkpoints, ar_bos, expected):
    metadata = load_nla(ar=AR_LORA, ar_bos=ar_bos).description.ar
    assert (metadata.bos, metadata.normalize) == (expected, True)


def test_kitft_checkpoint_ignores_run_config_in_parent_directory(checkpoints):
    (checkpoints / "kitft/run_config.yaml").write_text("mode: av")
    metadata = load_nla(**KITFT_LLAMA).description
    assert (metadata.ar.bos, metadata.av.injection.mode) == (True, "replace")


def test_ar_without_final_norm_flag_keeps_final_norm(checkpoints):
    remove_key(f"{AR_LORA}/ar_meta.json", "final_norm_stripped")
    assert load_nla(ar=AR_LORA).description.ar.final_norm


def test_base_overrides_inaccessible_recorded_path(checkpoints, monkeypatch):
    """File modes do not restrict root, so the error is simulated."""
    recorded_path = str(checkpoints / "private/qwen3")
    update_file(f"{AV_LORA}/nla_meta.yaml", {("extraction", "base_model"): recorded_path})
    update_file(f"{AV_LORA}/../run_config.yaml", {"base_ckpt": recorded_path})
    original_stat = os.stat

    def stat_with_permission_error(path, **options):
        if str(path).startswith(recorded_path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_with_permission_error)
    assert load_nla(av=AV_LORA, base="base/qwen3").layer == 3
    with pytest.raises(InputError, match="pass --base"):
        load_nla(av=AV_LORA)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        *(
            ({"av": sources["ar"], "ar": sources["av"]}, "swapped")
            for sources in (KITFT, LORA, MERGED, FULL)
        ),
        ({"ar": FULL["av"]}, "layers differ|swapped"),
        (KITFT | {"ar": "kitft/gemma3_text/ar"}, "layers differ"),
        (KITFT | {"ar": "kitft/llama/ar"}, "does not match"),
        (KITFT | {"base": "base/llama"}, "different architecture"),
        (KITFT | {"layer": 2}, "layers differ"),
        (LORA | {"base": "base/qwen2"}, "different model"),
        (LORA | {"base": MERGED["av"]}, "is an NLA component"),
        ({"av": f"{QWEN3}/rl"}, "such as iter_000004"),
    ],
)
def test_load_rejects_mismatched_sources(checkpoints, sources, message):
    with pytest.raises(InputError, match=message):
        load_nla(**sources)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("sources", "path", "corrupt_file", "message"),
    [
        (KITFT, "kitft/qwen2/ar/value_head.safetensors", Path.unlink, "no value_head"),
        (KITFT, "kitft/qwen2/av/model-00002-of-00003.safetensors", truncate_file, "00002.*corrupt"),
        (KITFT, "kitft/qwen2/av/model-00002-of-00003.safetensors", Path.unlink, "has no"),
        (KITFT, "kitft/qwen2/av/nla_meta.yaml", partial(remove_key, key="d_model"), "'d_model'"),
        (LORA, AR_TENSORS, partial(remove_key, key="value_head.weight"), "value_head is missing"),
        (
            LORA,
            f"{AV_LORA}/adapter_model.safetensors",
            lambda path: path.rename(path.with_suffix(".bin")),
            "pickled",
        ),
    ],
)
def test_load_rejects_incomplete_files(checkpoints, sources, path, corrupt_file, message):
    corrupt_file(checkpoints / path)
    with pytest.raises(InputError, match=message):
        load_nla(**sources)


@pytest.mark.parametrize(
    ("sources", "path", "changes", "message"),
    [
        (KITFT, "kitft/qwen2/ar/nla_meta.yaml", {"d_model": 72}, "64, but the AR has d_model 72"),
        (
            KITFT,
            "kitft/qwen2/av/nla_meta.yaml",
            {("tokens", "injection_left_neighbor_id"): 1},
            "does not match",
        ),
        (
            KITFT,
            "kitft/qwen2/ar/value_head.safetensors",
            {"weight": np.ones((64, 3), np.float32)},
            "has shape",
        ),
        (LORA, AR_TENSORS, {"extra": np.ones(1, np.float32)}, "extra is unexpected"),
        (LORA, f"{AV_LORA}/nla_meta.yaml", {"injection_block": 0}, "injection_block is not"),
        (LORA, f"{AR_LORA}/nla_meta.yaml", {("tokens", "num_markers"): 4}, "tokens.num_markers"),
        (MERGED, f"{MERGED['ar']}/ar_meta.json", {"final_norm_stripped": False}, "norm is missing"),
    ],
)
def test_load_rejects_invalid_values(checkpoints, sources, path, changes, message):
    update_file(path, changes)
    with pytest.raises(InputError, match=message):
        load_nla(**sources)


def test_adapter_rejects_fine_tuned_copy_of_its_base(checkpoints):
    base = shutil.copytree("base/qwen3", checkpoints / "other/qwen3")
    assert load_nla(**LORA, base=base).checkpoint.base.name == str(base)
    with edit_file(base / "model.safetensors") as tensors:
        tensors.update({key: -tensor for key, tensor in tensors.items()})
    with pytest.raises(InputError, match="different model"):
        load_nla(**LORA, base=base)
