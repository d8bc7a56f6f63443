import numpy as np
import pytest

from nla_jax import InputError
from nla_jax.checkpoints.huggingface import reader
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from tests.helpers.checkpoint_files import edit_file, remove_key, update_file
from tests.helpers.tiny_models import assert_identical, make_runtime

KEY = "model.layers.1.mlp.up_proj.weight"


def load_params(directory, *runtime_arguments, **runtime_options):
    runtime = make_runtime(*runtime_arguments, **runtime_options)
    return PretrainedModel(directory).load(runtime).frozen_params


def test_load_rejects_missing_tensor(model_directory):
    remove_key(model_directory / "model.safetensors", KEY)
    with pytest.raises(InputError, match=r"up_proj\.weight of block 1 is missing"):
        load_params(model_directory)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (KEY, np.ones((3, 3), np.float32), f"{KEY} has shape"),
        (KEY, np.ones((48, 32), np.int8), "quantized"),
        (KEY.replace("1", "9"), np.ones(3, np.float32), "is unexpected"),
    ],
)
def test_load_rejects_invalid_tensor(model_directory, key, tensor, message):
    update_file(model_directory / "model.safetensors", {key: tensor})
    with pytest.raises(InputError, match=message):
        load_params(model_directory)


def test_load_rejects_truncated_file(model_directory):
    path = model_directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors is corrupt"):
        load_params(model_directory)


def test_load_rejects_pickled_weights(model_directory):
    (model_directory / "model.safetensors").rename(model_directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled"):
        load_params(model_directory)


def test_tied_model_accepts_stored_lm_head_only_if_it_equals_embeddings(model_directory):
    update_file(model_directory / "config.json", {"tie_word_embeddings": True})
    with edit_file(model_directory / "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    assert "lm_head" not in PretrainedModel(model_directory).lazy_weights.specs

    with edit_file(model_directory / "model.safetensors") as tensors:
        tensors["lm_head.weight"][-1, -1] += 1
    with pytest.raises(InputError, match=r"tie_word_embeddings is true, but lm_head\.weight"):
        PretrainedModel(model_directory).check_weights()


def test_load_shards_params(model_directory):
    sharded = load_params(model_directory, 1, 2, 2)
    assert sharded["up_proj.weight"].addressable_shards[0].data.shape == (4, 24, 16)
    assert_identical(sharded, load_params(model_directory))


def test_load_in_chunks_gives_same_params(model_directory, monkeypatch):
    expected = load_params(model_directory, dtype="bfloat16")
    monkeypatch.setattr(reader, "VALUES_PER_READ", 100)
    monkeypatch.setattr(reader, "VALUES_PER_TRANSFER", 3 * 48 * 32)
    assert_identical(load_params(model_directory, 1, 2, 2, dtype="bfloat16"), expected)
