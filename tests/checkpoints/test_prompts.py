import pytest

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import Injection
from nla_jax.checkpoints.prompts import build_verbalizer_metadata


@pytest.fixture
def model(tiny_model):
    return PretrainedModel(tiny_model("llama"))


def build_metadata(model, template="a\n{injection_char}", **options):
    return build_verbalizer_metadata(model, template, Injection(), 8, **options)


def test_prompt_has_one_bos_and_the_marker(model):
    metadata = build_metadata(model)
    assert metadata.prompt_ids.count(1) == 1
    marker_id = metadata.prompt_ids[metadata.marker_position]
    assert model.tokenizer.decode([marker_id]) == metadata.marker


def test_prompt_applies_thinking_flag(model):
    default_length = len(build_metadata(model).prompt_ids)
    prompt_ids = build_metadata(model, thinking=False).prompt_ids
    assert model.tokenizer.decode(prompt_ids[default_length:]) == "ok\n"


def test_prompt_rejects_marker_of_several_tokens(model):
    with pytest.raises(InputError, match="not a single token"):
        build_metadata(model, marker="㈎")


def test_prompt_rejects_template_without_field(model):
    with pytest.raises(InputError, match="exactly once"):
        build_metadata(model, "no field")
