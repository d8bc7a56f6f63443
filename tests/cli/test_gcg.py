"""Searches through `optimize` and `nla gcg`."""

import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from nla_jax import NLA, InputError, make_mesh, mse, optimize
from nla_jax.data import synthetic
from nla_jax.data.activations import get_vectors
from nla_jax.evaluation.likelihood import compute_av_nll
from nla_jax.gcg import runner
from nla_jax.gcg.results import ExplanationVersion, SearchTask, select_best_versions
from nla_jax.gcg.search import run_search
from tests.helpers import tiny_models
from tests.helpers.cli import (
    ROOT,
    launch_processes,
    read_jsonl,
    run_cli,
    run_cli_json,
    wait_for_processes,
)

TEXTS = [
    "the old cat sat on a red mat",
    " ",
    "<script>a</script> é dog",
    "dog",
    "a cat " * 400,
    "a",
]
BETAS, BUDGET = (0.0, 0.05), {"steps": 4, "candidates": 16, "top_k": 8}
OPTIONS = ("--beta", "0,0.05", "--steps", "4", "--candidates", "16", "--top-k", "8")
VECTORS = tiny_models.make_vectors(len(TEXTS))


@pytest.fixture(scope="module")
def nla(run):
    return NLA.load(run, mesh=make_mesh(1, 1))


@pytest.fixture(scope="module")
def result(nla):
    return optimize(nla, VECTORS, TEXTS, beta=BETAS, **BUDGET)


@pytest.fixture
def inputs(tmp_path):
    np.save(tmp_path / "vectors.npy", VECTORS)
    records = [{"row": row, "Explanation": text} for row, text in enumerate(TEXTS)]
    lines = (json.dumps(record) + "\n" for record in reversed(records))
    (tmp_path / "texts.jsonl").write_text("".join(lines))
    return "--vectors", tmp_path / "vectors.npy", "--texts", tmp_path / "texts.jsonl", *OPTIONS


def assert_same_rows(rows, expected):
    for key in ("row", "beta", "optimized", "control", "edits", "error"):
        assert [row.get(key) for row in rows] == [row.get(key) for row in expected], key
    for key in ("mse_after", "nll_av_after", "nll_plain_before"):
        assert [r.get(key) for r in rows] == pytest.approx([r.get(key) for r in expected], abs=1e-4)


def test_optimize_metrics_match_returned_text(nla, result):
    rows = [row for row in result.rows if not row["error"]]
    vectors, variance = VECTORS[[row["row"] for row in rows]], result.summary["variance"]
    for phase, key in (("before", "original"), ("after", "optimized"), ("control", "control")):
        errors = mse(nla.reconstruct([row[key] for row in rows]), vectors)
        assert [row[f"mse_{phase}"] for row in rows] == pytest.approx(errors, abs=1e-5)
    nlls = compute_av_nll(nla, vectors, [row["optimized"] for row in rows])
    for row, nll in zip(rows, nlls, strict=True):
        assert row["loss_after"] == pytest.approx(row["mse_after"] / variance + row["beta"] * nll)
        assert row["loss_after"] < row["loss_before"] and 1 <= row["edits"] == len(row["changes"])
        assert not row["stable"] or abs(row["search_gap"]) < 1e-4
        for change in row["changes"]:
            assert row["optimized"][change["at"] :].startswith(change["new"])
    assert all("é" in row["optimized"] for row in rows if row["row"] == 2)
    assert all(summary["gain"]["interval"][0] > 0 for summary in result.summary["betas"])


def test_select_best_versions_rescores_candidate_texts(nla, result):
    row = result.rows[0]
    ids = [nla.tokenizer.encode(row[key]) for key in ("optimized", "original")]
    task = SearchTask(0, 0.0, VECTORS[0], row["optimized"], ids[0])
    versions = [ExplanationVersion(ids[0], task.text, None, True)]
    versions.append(ExplanationVersion(ids[0], row["original"], -1.0, False))
    [best] = select_best_versions(nla, [task], [versions], 1.0)
    assert (best["optimized"], best["edits"]) == (task.text, 0)


def test_optimize_reports_empty_and_overlong_texts_per_row(result):
    errors = {row["row"]: row["error"] for row in result.rows if row["error"]}
    assert errors.keys() == {1, 4} and "empty" in errors[1] and "limit is 512" in errors[4]
    assert (result.summary["rows"], result.summary["rows_not_searched"]) == (4, 2)


def test_optimize_resumes_without_recompiling(nla, result, tmp_path, monkeypatch):
    out, num_programs, calls = tmp_path / "rows.jsonl", run_search.get_jitted()._cache_size(), []
    monkeypatch.setattr(
        runner, "run_search", lambda *arguments: calls.append(1) or run_search(*arguments)
    )
    optimize(nla, VECTORS, TEXTS, beta=0.05, limit=3, output=out, **BUDGET)
    with out.open("ab") as file:
        file.write(b'{"row": 3, "beta": 0.0, "orig')  # a partial line from a killed process
    resumed = optimize(nla, VECTORS, TEXTS, beta=BETAS, output=out, **BUDGET)
    assert resumed.rows == result.rows == read_jsonl(out)
    assert len(calls) == 8 and run_search.get_jitted()._cache_size() == num_programs

    for changed in ({"seed": 1}, {"variance": 0.5}, {"texts": TEXTS[::-1]}):
        with pytest.raises(InputError, match="holds results from other"):
            optimize(nla, VECTORS, **({"texts": TEXTS} | changed), output=out, **BUDGET)
    assert read_jsonl(out) == result.rows
    other_seed = optimize(nla, VECTORS, TEXTS, beta=0.0, limit=1, seed=1, **BUDGET)
    assert other_seed.rows[0]["optimized"] != result.rows[0]["optimized"]


@pytest.mark.slow
def test_gcg_command_on_two_processes_matches_one(run, result, inputs, tmp_path):
    out = tmp_path / "rows.jsonl"
    statuses, outputs, errors = wait_for_processes(launch_processes("gcg", out, run, *inputs), out)
    assert statuses == [0, 0], errors
    assert_same_rows(read_jsonl(out), result.rows)
    assert json.loads(outputs[0].splitlines()[-1])["rows"] == 4 and "rows" not in outputs[1]
    page = out.with_suffix(".html").read_text()
    assert "<script" not in page and "&lt;script" in page
    assert page.count("<mark") == sum(row["edits"] or 0 for row in result.rows)
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_optimize_on_sharded_mesh_matches_one_device(run, result):
    sharded_nla = NLA.load(run, mesh=make_mesh(1, 2, 2))
    rows = optimize(
        sharded_nla, VECTORS, TEXTS, beta=BETAS, batch_size=2, controls=False, **BUDGET
    ).rows
    assert [row["optimized"] for row in rows] == [row["optimized"] for row in result.rows]


def test_gcg_command_extracts_vectors_from_prompts(run, tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "MAX_REPLY_TOKENS", 6)
    prompts, out = tmp_path / "prompts.csv", tmp_path / "rows.jsonl"
    prompts.write_text("Instruction;input\nthe cat;\nthe cat;\nthe dog;a mat\na house;\n")
    assert synthetic.read_prompts(str(prompts), 2) == ["the cat", "the dog\n\nInput:\na mat"]
    summary = run_cli_json("gcg", run, "--prompts", prompts, "--limit", "2", "--out", out, *OPTIONS)
    assert summary["variance_source"] == "the 3 rows of this set"
    [vectors] = tmp_path.glob("rows.vectors-*.parquet")
    recomputed = tmp_path / "recomputed.parquet"
    model = ("--model", run.parent / "llama", "--layer", tiny_models.LAYER)
    run_cli("dataset", vectors, *model, "--out", recomputed)
    tiny_models.assert_close(*(get_vectors(pq.read_table(path)) for path in (recomputed, vectors)))
    explained = run_cli_json("explain", run, "--vectors", vectors, "--limit", "2")["rows"]
    assert [row["original"] for row in read_jsonl(out)[::2]] == [
        r["explanation"] for r in explained
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--beta", "-1"), "betas.2: Input should be greater"),
        (("--beta", "much"), "--beta: could not convert"),
        (("--prompts", "p.jsonl"), "one of --vectors and --prompts"),
        (("--out", "{}/texts.jsonl"), "is an input"),
        (("--out", "{}/rows.html"), "where the report goes"),
        (("--out", "{}/notes.jsonl"), "line 1 is not a result"),
        (("--texts", "{}/notes.jsonl"), "has 1 rows, and .* has 6"),
    ],
)
def test_gcg_command_rejects_invalid_input(run, inputs, tmp_path, arguments, message):
    (tmp_path / "notes.jsonl").write_text('{"explanation": "mine"}')
    arguments = [argument.format(tmp_path) for argument in arguments]
    with pytest.raises(InputError, match=message):
        run_cli("gcg", run, *inputs, "--out", tmp_path / "rows.jsonl", *arguments)
    assert (tmp_path / "notes.jsonl").read_text() == '{"explanation": "mine"}'


def test_gcg_script_runs_the_command():
    help_text = subprocess.check_output(
        [sys.executable, ROOT / "scripts/gcg.py", "--help"], text=True
    )
    assert "nla gcg" in help_text and "--beta" in help_text
