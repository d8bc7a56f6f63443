"""A run resumes only with its own inputs, and deletes only its own files."""

import json
import shutil

import pytest

from nla_jax import NLA, InputError
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.training.config import load_config
from nla_jax.training.context import TrainingContext
from nla_jax.training.run_directory import RunDirectory
from tests.helpers import tiny_models
from tests.helpers.cli import run_cli

pytestmark = pytest.mark.usefixtures("forbid_weight_loading")


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("user data")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def claim_directory(config, directory, *overrides):
    """Start or resume a run without running any stage."""
    context = TrainingContext(load_config(config, overrides), directory)
    with context.acquire_lock():
        return context


@pytest.fixture(params=["recorded", "legacy"])
def run_copy(request, run, tmp_path):
    """A finished run, with `run.json` or as versions without it wrote one."""
    directory = shutil.copytree(run, tmp_path / "run")
    if request.param == "legacy":
        (directory / "run.json").unlink()
    return directory


@pytest.fixture
def model_copy(run, run_copy, tmp_path):
    """A copy of the base model that `run_copy` refers to."""
    directory = shutil.copytree(run.parent / "llama", tmp_path / "model")
    for path in [run_copy / "config.yaml", *run_copy.glob("run.json")]:
        replace_text(path, str(run.parent / "llama"), str(directory))
    return directory


@pytest.mark.parametrize("user_files", [[], ["nla/notes.py", "data/splits.json", "av_sft/a.csv"]])
@pytest.mark.parametrize("is_copied_from_run", [False, True])
def test_train_rejects_directory_with_user_config(
    config, run, tmp_path, user_files, is_copied_from_run
):
    shutil.copy(run / "config.yaml" if is_copied_from_run else config, tmp_path / "config.yaml")
    create_files(tmp_path, user_files)
    expected = read_files(tmp_path)
    with pytest.raises(InputError, match="is not empty and is not a run"):
        run_cli("train", tmp_path / "config.yaml", "--out", tmp_path)
    assert read_files(tmp_path) == expected


def test_train_rejects_user_file_in_directory_that_it_replaces(config, tmp_path):
    claim_directory(config, tmp_path)
    create_files(tmp_path, ["nla/notes.py"])
    with pytest.raises(InputError, match=r"notes\.py was not written by this run"):
        run_cli("train", config, "--out", tmp_path)
    assert (tmp_path / "nla/notes.py").exists()


def test_remove_temporary_files_keeps_user_files(tmp_path):
    user_files = ["data/.git/HEAD", "data/.gitignore", "data/.mine.parquet.chunks/0", ".env"]
    temporary_files = [
        "data/.rl.rows/index",
        "data/.av_sft_explained.parquet.chunks/0",
        "data/.heldout.parquet.0123456789ab.partial",
        ".sft_rows.lock",
    ]
    create_files(tmp_path, user_files + temporary_files)
    RunDirectory(tmp_path).remove_temporary_files()
    assert read_files(tmp_path).keys() == {tmp_path / name for name in user_files}


def test_train_rejects_second_writer(config, run_copy):
    with (
        TrainingContext(load_config(config), run_copy).acquire_lock(),
        pytest.raises(InputError, match="in use"),
    ):
        run_cli("train", config, "--out", run_copy)


def test_resume_rejects_changed_setting(config, run_copy):
    with pytest.raises(InputError, match=r"started with rl\.steps=3, not 4"):
        run_cli("train", config, "rl.steps=4", "--out", run_copy)


def test_resume_rejects_edited_run_config(run_copy):
    replace_text(run_copy / "config.yaml", "layer: 2", "layer: 1")
    with pytest.raises(InputError, match="started with layer=2, not 1"):
        run_cli("train", run_copy / "config.yaml", "--out", run_copy)


def test_resume_keeps_comments_in_run_config(run_copy):
    config = run_copy / "config.yaml"
    replace_text(config, "layer: 2", "layer: 2  # comment")
    claim_directory(config, run_copy, "save_seconds=5")
    assert "# comment" in config.read_text()
    assert RunDirectory(run_copy).read_config().save_seconds == 5


def test_resume_rejects_changed_base_weights(run_copy, model_copy, tmp_path):
    other_model = tiny_models.save_model("llama", tmp_path / "other", seed=1)
    shutil.copy(other_model / "model.safetensors", model_copy)
    with pytest.raises(InputError, match=f"the weights of {model_copy} changed"):
        claim_directory(run_copy / "config.yaml", run_copy)


def test_resume_rejects_changed_architecture(run_copy, model_copy):
    update_json(model_copy / "config.json", rms_norm_eps=0.5)
    with pytest.raises(InputError, match=r"the architecture of .* \(rms_norm_eps\) changed"):
        claim_directory(run_copy / "config.yaml", run_copy)


def test_resume_accepts_resaved_model_config(run_copy, model_copy):
    update_json(model_copy / "config.json", transformers_version="5.99.0")
    claim_directory(run_copy / "config.yaml", run_copy)
    assert RunDirectory(run_copy).read_record().base_config["transformers_version"] == "5.99.0"


def test_resume_rejects_changed_start_checkpoint(config, run, tmp_path):
    start = shutil.copytree(run / "av_sft", tmp_path / "start")
    claim_directory(config, tmp_path / "run", f"start.av={start}")
    claim_directory(config, tmp_path / "run", f"start.av={start}")
    shutil.rmtree(start)
    shutil.copytree(run / "nla", start)
    with pytest.raises(InputError, match=f"the checkpoint start.av={start} changed"):
        claim_directory(config, tmp_path / "run", f"start.av={start}")


def test_resume_reuses_prompt_of_dated_chat_template(config, run, run_copy, monkeypatch):
    expected = NLA.load(run).description.av
    encode_chat_prompt = Tokenizer.encode_chat_prompt
    monkeypatch.setattr(
        Tokenizer,
        "encode_chat_prompt",
        lambda self, text, thinking: encode_chat_prompt(self, f"the next day {text}", thinking),
    )
    assert claim_directory(config, run_copy).av_metadata == expected
    new_context = claim_directory(config, run_copy.with_name("new"))
    assert new_context.av_metadata.prompt_ids != expected.prompt_ids
