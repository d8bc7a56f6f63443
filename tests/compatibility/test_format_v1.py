"""Files written by commit f0a4b94 (format version 1) open, give the same outputs, and resume.

`format_v1.tar.xz` holds a tiny random model and what that commit's commands wrote for it:
`finished/` and `stopped/` are one run, complete and interrupted after the first RL step;
`expected/` has complete outputs, and `partial/` the same commands' unfinished ones.
"""

import json
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from tests.helpers.cli import load_params, make_set_options, read_jsonl, run_cli, run_cli_json
from tests.helpers.tiny_models import assert_close

RECORDED_ROOT = "/tmp/nla-format-v1"
EXPLAIN = ("explain", "finished", "--vectors", "vectors.npy")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Unpack the archive into the working directory, and point its recorded paths there."""
    with tarfile.open(Path(__file__).with_name("format_v1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.yaml")]:
        path.write_text(path.read_text().replace(RECORDED_ROOT, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_json_close(actual, expected):
    """Every stored value is reproduced. Newer files may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_json_close(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_json_close(actual_item, expected_item)
    else:
        assert actual == (
            pytest.approx(expected, abs=1e-4) if type(expected) is float else expected
        )


def fail_on_call(*_, **__):
    pytest.fail("finished work was computed again")


def test_finished_run_gives_same_explanations(root):
    run_cli(*EXPLAIN, "--out", "explain.jsonl")
    assert_json_close(
        read_jsonl(root / "explain.jsonl"), read_jsonl(root / "expected/explain.jsonl")
    )


def test_finished_run_is_not_trained_again(root, monkeypatch):
    expected = json.loads((root / "finished/eval.json").read_text())
    monkeypatch.setattr(PretrainedModel, "load", fail_on_call)
    assert_json_close(run_cli_json("train", "config.yaml", "--out", "finished"), expected)


def test_run_stopped_in_rl_resumes_to_same_result(root):
    run_cli("train", "config.yaml", "--out", "stopped")
    # Adam magnifies rounding differences between CPUs in the smallest gradients.
    assert_close(load_params(root / "stopped"), load_params(root / "finished"), 1e-3)
    assert_json_close(
        *(read_jsonl(root / run / "eval_rows.jsonl") for run in ("stopped", "finished"))
    )


def test_gcg_output_resumes(root):
    inputs = ("--vectors", "vectors.npy", "--texts", "explanations.jsonl")
    search = ("--beta", 0.01, "--steps", 2, "--candidates", 8)
    [finished_row] = read_jsonl(root / "partial/gcg.jsonl")
    run_cli("gcg", "finished", *inputs, *search, "--out", "partial/gcg.jsonl")
    rows = read_jsonl(root / "partial/gcg.jsonl")
    assert rows[0] == finished_row
    assert_json_close(rows, read_jsonl(root / "expected/gcg.jsonl"))


def test_study_output_resumes(root):
    options = make_set_options(
        *("corpus=unseen.jsonl", "min_position=8", "max_tokens=20"),
        *("positions_per_document=1", "explanation_tokens=8"),
    )
    run_cli("study", "recursion", "finished", *options, "--limit", 4, "--out", "partial/recursion")
    assert_json_close(
        *(read_jsonl(root / kind / "recursion/rows.jsonl") for kind in ("partial", "expected"))
    )


def test_explanation_chunks_are_reused(root, monkeypatch):
    monkeypatch.setattr(NLA, "explain", fail_on_call)
    run_cli(*EXPLAIN, "--out", "partial/explain.jsonl")
    assert_json_close(
        *(read_jsonl(root / kind / "explain.jsonl") for kind in ("partial", "expected"))
    )


def test_extraction_chunks_are_reused(root, monkeypatch):
    monkeypatch.setattr(PretrainedModel, "load", fail_on_call)
    options = ("--model", "model", "--layer", 2, "--corpus", "unseen.jsonl", "--min-position", 8)
    run_cli("extract", *options, "--out", "partial/extract.parquet")
    assert pq.read_table("partial/extract.parquet") == pq.read_table("expected/extract.parquet")
