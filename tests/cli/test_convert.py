"""`nla convert` in both directions, and `nla parity`, which runs PyTorch on an export."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from nla_jax import InputError, mse
from nla_jax.autoencoder.verbalizer import Verbalizer
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.checkpoints.metadata import Injection
from tests.helpers.checkpoint_files import load_nla, save_tiny_nla
from tests.helpers.cli import (
    PYTORCH_CHECKPOINTS,
    get_checkpoint_options,
    invoke_cli,
    run_cli,
    run_cli_json,
)
from tests.helpers.tiny_models import make_vectors

REPLACE = Injection(mode="replace", scale=3.0)


def read_text_model_tensors(directory):
    return {
        key.removeprefix("language_model."): (tensor.dtype, tensor.shape, tensor.tobytes())
        for path in directory.glob("*.safetensors")
        for key, tensor in load_file(path).items()
        if not re.search("vision_tower|multi_modal", key)
    }


@pytest.mark.parametrize("name", PYTORCH_CHECKPOINTS)
def test_import_then_export_is_bit_exact(reference, tmp_path, name):
    options = get_checkpoint_options(reference, name)
    av, ar, base = options[1::2]
    native = tmp_path / "native"
    export = tmp_path / "export"
    run_cli("convert", *options, "--out", native)
    layout = run_cli_json("convert", native, "--out", export)["layout"]
    assert layout.lower() == name.partition("/")[0]
    assert read_text_model_tensors(export / "av") == read_text_model_tensors(av)
    assert read_text_model_tensors(export / "ar") == read_text_model_tensors(ar)

    original = load_nla(av=av, ar=ar, base=base)
    expected = original.description
    for converted in (load_nla(native), load_nla(av=export / "av", ar=export / "ar")):
        actual = converted.description
        assert actual.av.replace(lora_scale=0) == expected.av.replace(lora_scale=0)
        assert actual.av.lora_scale == pytest.approx(expected.av.lora_scale)
        assert actual.ar == expected.ar
        assert converted.model_config.has_same_blocks(original.model_config, 99)
        assert converted.base_model.name == original.base_model.name


def test_imported_full_models_are_self_contained(reference, tmp_path):
    av = reference / "kitft/gemma3_text/av"
    ar = reference / "kitft/gemma3_text/ar"
    run_cli("convert", "--av", av, "--ar", ar, "--out", tmp_path)
    native = load_nla(tmp_path)
    original = load_nla(av=av, ar=ar)
    vectors = np.eye(2, 64)
    assert native.explain(vectors, 0.0, 6) == original.explain(vectors, 0.0, 6)
    np.testing.assert_array_equal(native.reconstruct(["a b"]), original.reconstruct(["a b"]))


def test_convert_rejects_nonempty_output_directory(reference, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="not an empty directory"):
        run_cli("convert", "--av", reference / "kitft/llama/av", "--out", tmp_path)


def test_merged_export_preserves_final_norm(reference, tmp_path):
    options = get_checkpoint_options(reference, "easynla/qwen3/expected_norm_kept")
    run_cli("convert", *options, "--to", "pytorch", "--merge", "--out", tmp_path)
    actual = load_nla(ar=tmp_path / "ar").reconstruct(["a b"])
    expected = load_nla(ar=options[3]).reconstruct(["a b"])
    assert mse(actual, expected) < 1e-9


@pytest.mark.parametrize(
    ("family", "injection", "flags"),
    [("gemma3", None, ()), ("gemma3", None, ("--merge",)), ("llama", REPLACE, ())],
)
def test_export_gives_same_outputs(tiny_model, tmp_path, family, injection, flags):
    """EasyNLA has no BOS or thinking option, so the exported templates contain both."""
    path = save_tiny_nla(tiny_model(family), tmp_path / "nla", injection, thinking=False)
    run_cli("convert", path, *flags, "--out", tmp_path / "export")
    original = load_nla(path)
    exported = load_nla(av=tmp_path / "export/av", ar=tmp_path / "export/ar")
    exported_prompt = Tokenizer(tmp_path / "export/av").encode_chat_prompt("?")
    assert exported_prompt == original.tokenizer.encode_chat_prompt("?", thinking=False)
    assert exported_prompt != original.tokenizer.encode_chat_prompt("?")
    assert exported.explain(make_vectors(2)) == original.explain(make_vectors(2))
    assert mse(exported.reconstruct(["a cat"]), original.reconstruct(["a cat"])) < 1e-9


@pytest.mark.parametrize(
    ("injection", "bos", "message"),
    [(Injection(block=2), True, "block 1"), (REPLACE, False, "BOS")],
)
def test_export_rejects_settings_that_target_lacks(tiny_model, tmp_path, injection, bos, message):
    path = save_tiny_nla(tiny_model("llama"), tmp_path / "nla", injection, bos)
    with pytest.raises(InputError, match=message):
        run_cli("convert", path, "--out", tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_parity_passes_on_kitft_checkpoint(reference):
    options = get_checkpoint_options(reference, "kitft/gemma3_text/expected")
    table = run_cli("parity", *options, "--limit", 3, "--max-new-tokens", 8)
    assert table.endswith("Passed\n")
    assert "layer 7, relative error" in table


def test_parity_fails_only_av_checks_for_wrong_injection_block(tiny_model, tmp_path, monkeypatch):
    path = save_tiny_nla(tiny_model("gemma3"), tmp_path / "nla", thinking=False)
    make_injection = Verbalizer.make_injection
    monkeypatch.setattr(
        Verbalizer,
        "make_injection",
        lambda *arguments: replace(make_injection(*arguments), layer=0),
    )
    result = invoke_cli("parity", path, "--limit", 3, "--max-new-tokens", 7, "--json")
    checks = json.loads(result.stdout)["checks"]
    failed_names = {check["name"] for check in checks if not check["passed"]}
    assert result.exit_code == 1
    assert "AV log-probabilities, mean error" in failed_names
    assert all(name.startswith("AV ") for name in failed_names)
