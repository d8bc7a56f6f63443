import shutil

import pytest


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    """An editable copy of the tiny Llama model."""
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


@pytest.fixture
def checkpoints(reference, tmp_path, monkeypatch):
    """An editable copy of the reference checkpoints, which is also the working directory."""
    for name in ("base", "kitft", "easynla/qwen3"):
        shutil.copytree(reference / name, tmp_path / name, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)
    return tmp_path
