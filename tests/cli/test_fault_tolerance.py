"""A run gives the same result across processes, signals, kills, full disks and buckets."""

import json
import resource
import signal
import subprocess
import sys
import time

import fsspec
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from nla_jax import InputError
from nla_jax.data.activations import VECTOR_COLUMN, get_vectors
from nla_jax.errors import PreemptionError
from nla_jax.storage import locks
from nla_jax.storage.locks import lock_directory
from nla_jax.storage.paths import make_path
from nla_jax.storage.tensorboard import EventLog
from tests.helpers import tiny_models
from tests.helpers.cli import (
    ROOT,
    launch_processes,
    load_params,
    read_jsonl,
    run_cli,
    run_cli_json,
    wait_for_processes,
)


def assert_same_run(directory, run, tolerance=None):
    actual, expected = (read_jsonl(path / "eval_rows.jsonl") for path in (directory, run))
    if tolerance is None:
        tiny_models.assert_identical(load_params(directory), load_params(run))
        assert actual == expected and (directory / "best").exists() == (run / "best").exists()
        return
    tiny_models.assert_close(load_params(directory), load_params(run), tolerance)
    assert [row["explanation"] for row in actual] == [row["explanation"] for row in expected]
    assert [row["mse"] for row in actual] == pytest.approx(
        [row["mse"] for row in expected], abs=1e-4
    )


def call_after_step(monkeypatch, stage, step, callback):
    write = EventLog.write

    def write_and_call(log, logged_step, metrics):
        write(log, logged_step, metrics)
        if (log.stage, logged_step) == (stage, step):
            callback()

    monkeypatch.setattr(EventLog, "write", write_and_call)


@pytest.mark.slow
def test_two_process_run_with_sigterm_matches_one_process(config, run, tmp_path):
    out = tmp_path / "run"
    overrides = ("mesh.fsdp=2", "mesh.tensor=2", "save_seconds=1000")
    processes = launch_processes("train", out, config, *overrides)
    while not (out / "checkpoints/av_sft").exists() and processes[1].poll() is None:
        time.sleep(0.05)
    processes[1].send_signal(signal.SIGTERM)
    statuses, _, errors = wait_for_processes(processes, out)
    assert statuses == [143, 143], errors
    assert [path.name for path in (out / "checkpoints/av_sft").iterdir()] == ["1"]

    # Resume on another mesh.
    statuses, outputs, errors = wait_for_processes(
        launch_processes("train", out, config, "mesh.data=2", "mesh.fsdp=2"), out
    )
    assert statuses == [0, 0], errors
    assert json.loads(outputs[0].splitlines()[-1])["rows"] == 20 and "rows" not in outputs[1]
    actual, expected = (
        pq.read_table(path / "data/ar_sft_explained.parquet") for path in (out, run)
    )
    assert actual.drop_columns(VECTOR_COLUMN) == expected.drop_columns(VECTOR_COLUMN)
    tiny_models.assert_close(get_vectors(actual), get_vectors(expected))
    assert len(list((out / "tensorboard/rl").iterdir())) == 1
    # Adam divides by the gradient's size, which magnifies rounding in the smallest gradients.
    assert_same_run(out, run, 1e-3)


@pytest.mark.slow
def test_sigterm_during_corpus_scan_stops_all_processes(config, tmp_path):
    out = tmp_path / "run"
    setup_code = (
        "import signal, nla_jax.training.stages.extract as e; split_ids = e.split_ids\n"
        "e.split_ids = lambda *a: (signal.raise_signal(signal.SIGTERM), split_ids(*a))[1]"
    )
    processes = launch_processes("train", out, config, "mesh.data=4", setup_code=setup_code)
    statuses, _, errors = wait_for_processes(processes, out)
    assert statuses == [143, 143], errors
    assert "cache is off" not in errors
    assert not out.exists()


@pytest.mark.slow
def test_unshared_compilation_cache_is_disabled(config, tmp_path):
    out = tmp_path / "run"
    cache_directory = tmp_path / "cache"
    setup_code = (
        "import os, sys\n"
        f"os.environ['JAX_COMPILATION_CACHE_DIR'] = '{cache_directory}/' + sys.argv[-1]"
    )
    arguments = (config, "mesh.data=4", "--stage", "extract")
    processes = launch_processes("train", out, *arguments, setup_code=setup_code)
    statuses, _, errors = wait_for_processes(processes, out)
    assert statuses == [0, 0], errors
    stderr = (tmp_path / "stderr0").read_text()
    assert "cache is off" in stderr and "devices: 4 x cpu in 2 processes" in stderr
    assert not [path for path in cache_directory.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_killed_run_resumes_bit_for_bit(config, run, tmp_path):
    process = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.helpers.fault_injection",
            "0",
            tmp_path / "run",
            "train",
            config,
        ],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr[-3000:]
    kills = [line for line in process.stdout.splitlines() if line.startswith("killed")]
    assert len(kills) >= 10
    for path_fragment in ("/data/", "checkpoints/av_sft", "checkpoints/ar_sft", "checkpoints/rl"):
        assert any(path_fragment in line for line in kills), kills
    assert_same_run(tmp_path / "run", run)
    assert not list((tmp_path / "run").rglob(".*"))


def test_run_resumes_after_full_disk_and_sigterm(config, run, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        call_after_step(
            patch, "av_sft", 2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (900, limits[1]))
        )
        try:
            with pytest.raises(InputError, match=f"cannot write {tmp_path}"):
                run_cli("train", config, "--out", tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with monkeypatch.context() as patch:
        call_after_step(patch, "rl", 1, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(PreemptionError):
            run_cli("train", config, "--out", tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints/rl").iterdir()] == ["1"]
    run_cli("train", config, "--out", tmp_path)
    assert_same_run(tmp_path, run)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Map `gs://` paths to a local directory, for fsspec and for Orbax."""

    class Bucket(DirFileSystem):
        protocol, cachable = ("gcs", "gs"), False

        def __init__(self, **_):
            super().__init__(str(tmp_path), LocalFileSystem(auto_mkdir=True))

        def open(self, path, mode="rb", **_):
            assert "a" not in mode, "an object cannot be appended to"
            return super().open(path, mode)

    def get_local_path(path):
        return tmp_path / str(path).removeprefix("gs://")

    monkeypatch.setattr(
        fsspec,
        "filesystem",
        lambda name, **options: (
            Bucket() if name == "gcs" else fsspec.get_filesystem_class(name)(**options)
        ),
    )
    for module in ("checkpoints.native", "training.checkpointing"):
        monkeypatch.setattr(f"nla_jax.{module}.get_orbax_path", get_local_path)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.1)
    return get_local_path


def test_run_in_bucket_matches_local_run(config, run, bucket, monkeypatch):
    out = "gs://bucket/run"
    bucket(out).mkdir(parents=True)
    bucket(f"{out}/.lock").write_text("left by a killed command")
    assert (
        run_cli_json("train", config, "--out", out)["fve"]
        == json.loads((run / "eval.json").read_text())["fve"]
    )
    tiny_models.assert_identical(load_params(out), load_params(run))
    assert list(bucket(out).glob("tensorboard/rl/*")) and not list(bucket(out).rglob(".*"))
    with lock_directory(make_path(out)), pytest.raises(InputError, match="in use"):
        run_cli("train", config, "--out", out)

    # etils caches the file system of the first `bucket` fixture, so the demo shares this test.
    monkeypatch.setattr("nla_jax.training.config.get_recipe_path", lambda name: config)
    monkeypatch.setattr("nla_jax.cli.demo.PAGE_TEXT", "the old cat sat")
    assert run_cli_json("demo", "--out", out)["page"] == f"{out}/demo.html"
    assert bucket(f"{out}/demo.html").exists()
