import shutil

import pytest

from nla_jax import InputError
from nla_jax.checkpoints.loading import load_checkpoint
from nla_jax.checkpoints.native import NLACheckpoint, load_native_checkpoint
from nla_jax.checkpoints.pytorch.loader import PyTorchSources
from tests.helpers.checkpoint_files import save_tiny_nla, update_file
from tests.helpers.tiny_models import make_runtime


@pytest.fixture(scope="module")
def saved_nla(tiny_model, tmp_path_factory):
    return save_tiny_nla(tiny_model("llama"), tmp_path_factory.mktemp("native") / "nla")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({("rope_parameters", "rope_theta"): 5.0}, r"ropes\[0\] is RopeConfig\(theta=5.0"),
        ({"rms_norm_eps": 0.5}, "rms_norm_eps is 0.5, expected 1e-06"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings is True"),
        ({"num_hidden_layers": 3}, r"ropes\[3\] is absent"),
    ],
)
def test_load_rejects_base_with_edited_architecture(saved_nla, model_directory, changes, message):
    update_file(model_directory / "config.json", changes)
    with pytest.raises(InputError, match=f"different architecture.*{message}"):
        load_native_checkpoint(saved_nla, model_directory)


def test_version_is_independent_of_locations(saved_nla, model_directory, tmp_path):
    update_file(model_directory / "config.json", {"max_position_embeddings": 4096})
    moved = load_native_checkpoint(shutil.copytree(saved_nla, tmp_path / "nla"), model_directory)
    assert moved.version == load_native_checkpoint(saved_nla).version


def test_opening_base_on_demand_does_not_change_has_base(saved_nla):
    loaded = load_native_checkpoint(saved_nla)
    checkpoint = NLACheckpoint(loaded.metadata, loaded.config_source, {})
    assert checkpoint.base.name == loaded.base.name
    assert (checkpoint.has_base, loaded.has_base) == (False, True)


def test_release_base_frees_base_opened_on_demand(saved_nla):
    loaded = load_native_checkpoint(saved_nla)
    checkpoint = NLACheckpoint(loaded.metadata, loaded.config_source, {})
    runtime = make_runtime()
    model = checkpoint.base.load(runtime)
    assert checkpoint.base.load(runtime) is model
    checkpoint.release_base()
    assert checkpoint.base.load(runtime) is not model


def test_load_rejects_pytorch_option_with_native_checkpoint(saved_nla):
    with pytest.raises(InputError, match="--ar-bos cannot be combined"):
        load_checkpoint(saved_nla, PyTorchSources(ar_bos=False))
