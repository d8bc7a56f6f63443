import gc
import os
from importlib.metadata import version

# These variables must be set before JAX is imported.
os.environ["JAX_PLATFORMS"] = os.environ.get("NLA_TEST_PLATFORMS", "cpu")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share a GPU
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Tests run tiny models once, so compilation dominates their run time.
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_parallel_codegen_split_count=1"
    )
    if version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import shutil
from pathlib import Path

import jax
import pytest

from tests.helpers import tiny_models
from tests.helpers.mock_server import server  # noqa: F401

gc.set_threshold(100_000)  # At the default threshold, garbage collection takes 1/8 of a run.


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    return root.parent if "PYTEST_XDIST_WORKER" in os.environ else root


@pytest.fixture(scope="session", autouse=True)
def compile_cache(shared_directory):
    """Share one compilation cache among workers and subprocesses.

    Set `JAX_COMPILATION_CACHE_DIR` to keep it between test runs.
    """
    default_directory = str(shared_directory / "compiled")
    settings = {
        "compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", default_directory),
        "persistent_cache_min_compile_time_secs": 0,
    }
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache_directory / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(shared_directory / "cache")
    for name, value in settings.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture(scope="session")
def data():
    if not Path(os.environ.get("NLA_TEST_DATA", "")).joinpath("reference").is_dir():
        pytest.skip("NLA_TEST_DATA does not name the shared test data")
    return Path(os.environ["NLA_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def reference(data):
    return data / "reference"


@pytest.fixture(scope="session")
def qwen(data, tmp_path_factory):
    """Qwen2.5's real config and tokenizer, with no weights."""
    directory = tmp_path_factory.mktemp("qwen")
    for name in ("qwen3/vocab.json", "qwen3/merges.txt", "qwen2.5-vl/tokenizer_config.json"):
        shutil.copy(data / "tokenizers" / name, directory)
    shutil.copy(data / "tokenizers/chat_templates/qwen2_5.jinja", directory / "chat_template.jinja")
    shutil.copy(data / "configs/nla-qwen2.5-7b-L20-av/config.json", directory)
    return directory


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return a function from a family to the directory of a random model saved by transformers."""
    root = tmp_path_factory.mktemp("models")

    def get_model_directory(family):
        if not (root / family).exists():
            tiny_models.save_model(family, root / family)
        return root / family

    return get_model_directory


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return tiny_models.save_corpus(tmp_path_factory.mktemp("corpus") / "texts.jsonl")
