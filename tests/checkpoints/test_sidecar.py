import shutil

import pytest

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import Injection
from nla_jax.checkpoints.prompts import build_verbalizer_metadata
from nla_jax.checkpoints.sidecar import read_sidecar
from tests.helpers.checkpoint_files import update_file


@pytest.fixture
def sidecar_path(data, tmp_path):
    source = data / "sidecars/qwen3.6-27b-nla-L42/nla_meta.yaml"
    return shutil.copyfile(source, tmp_path / source.name)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("nla-gemma3-12b-L32-av", 32),
        ("nla-gemma3-27b-L41-ar", 41),
        ("nla-qwen36-27b-matryoshka", 42),
        ("qwen3.6-27b-nla-L42", 42),
    ],
)
def test_published_sidecar_has_only_known_keys(data, name, layer):
    sidecar = read_sidecar(data / "sidecars" / name / "nla_meta.yaml")
    sidecar.check_model_keys()
    assert sidecar.layer == layer


def test_read_sidecar_names_missing_key(data):
    with pytest.raises(InputError, match="lacks a required key: 'injection_char'"):
        read_sidecar(data / "sidecars/gemma-4-e2b-nla-L23-av-step200/nla_meta.yaml")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (("extraction", "norm"), "whitened_zca_v1", "extraction.norm 'whitened_zca_v1'"),
        (("extraction", "subtract_mean"), True, "extraction.subtract_mean"),
        ("schema_version", 3, "schema_version 3"),
    ],
)
def test_read_sidecar_rejects_other_activation_formats(sidecar_path, key, value, message):
    update_file(sidecar_path, {key: value})
    with pytest.raises(InputError, match=f"{message} is not supported"):
        read_sidecar(sidecar_path)


def test_sidecar_ids_match_published_qwen_vocabulary(data, qwen):
    sidecar = read_sidecar(data / "sidecars/nla-qwen2.5-7b-L20-ar/nla_meta.yaml")
    model = PretrainedModel(qwen)
    av = build_verbalizer_metadata(model, sidecar.av_template, Injection(), 8)
    assert (av.marker, len(av.prompt_ids), av.stop_ids) == (sidecar.marker, 125, (151645,))
    sidecar.check_prompt(av, "Qwen")
    sidecar.check_tokenizer(model.tokenizer, "Qwen")
    with pytest.raises(InputError, match="does not match"):
        sidecar.replace(suffix_ids=(1318, 29)).check_tokenizer(model.tokenizer, "Qwen")
