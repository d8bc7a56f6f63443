import os
import shutil

import pytest
import yaml
from filelock import FileLock

from tests.helpers import tiny_models
from tests.helpers.cli import run_cli

SETTINGS = {
    "layer": tiny_models.LAYER,
    "data": {
        "extraction": {"positions_per_document": 4, "min_position": 16, "max_tokens": 20},
        "splits": {"heldout": {"share": 0.15}, "rl": {"max_tokens": 300}},
    },
    "teacher": {"related_words": 2, "continuations": 1, "quoted_tokens": 3},
    "av": {"template": "the cat\n{injection_char}", "max_new_tokens": 48, "lora": {"rank": 4}},
    "ar": {"lora": {"rank": 2}},
    "av_sft": {"steps": 3, "batch_size": 4, "warmup_steps": 0, "learning_rate": 1e-3},
    "ar_sft": {"steps": 3, "batch_size": 4, "warmup_steps": 0, "learning_rate": 1e-3},
    "rl": {
        "steps": 3,
        "prompts_per_step": 4,
        "group_size": 2,
        "require_tags": False,
        "eval_every": 1,
        "eval_rows": 4,
    },
    "mesh": {"data": 1, "fsdp": 1},
    "save_seconds": 0,
}


@pytest.fixture(scope="session")
def config(shared_directory):
    """The config file of a tiny run. It and the run are created once for all workers."""
    path = shared_directory / "tiny.yaml"
    with FileLock(shared_directory / "config.lock"):
        if not path.exists():
            model = tiny_models.save_model("llama", shared_directory / "llama")
            data = SETTINGS["data"] | {
                "corpus": str(tiny_models.save_corpus(shared_directory / "texts.jsonl"))
            }
            path.write_text(yaml.safe_dump(SETTINGS | {"model": str(model), "data": data}))
    return path


@pytest.fixture(scope="session")
def run(config):
    with FileLock(config.parent / "run.lock"):
        run_cli("train", config, "--out", config.parent / "run")
    return config.parent / "run"


@pytest.fixture
def forbid_weight_loading(monkeypatch):
    monkeypatch.setattr(
        "nla_jax.checkpoints.huggingface.reader.TensorFiles.load",
        lambda *_: pytest.fail("weights were loaded before the input was validated"),
    )


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("NLA_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on PATH, and NLA_TEST_BROWSER does not name it")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error or a content security policy violation."""
    with browser.new_context() as context:
        errors = []
        new_page = context.new_page()
        new_page.on("pageerror", errors.append)
        messages = []
        new_page.on("console", lambda message: messages.append(message.text))
        new_page.set_default_timeout(60_000)
        yield new_page
    assert not errors
    assert not [message for message in messages if "Security" in message]
