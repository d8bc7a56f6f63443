"""The entry point, and the commands that use a trained NLA."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

import numpy as np
import pytest
import yaml
from scipy.special import softmax
from scipy.stats import entropy

from nla_jax import NLA, InputError, fve, make_mesh, mse
from nla_jax.cli import main
from nla_jax.evaluation.ablations import compute_breakdown
from tests.helpers import tiny_models
from tests.helpers.cli import read_jsonl, read_page_state, run_cli, run_cli_json


def test_breakdown_ablates_paragraphs_and_measures_splice_kl(run):
    nla = NLA.load(run)
    contexts = ["the old cat", "the old cat sat"]
    vectors = nla.activations(contexts[-1])[3:]
    breakdown = compute_breakdown(nla, vectors, ["a cat\n\nthe dog"] * 2, contexts, 0.5)
    expected_fves = [
        fve(nla.reconstruct([text] * 2), vectors, 0.5) for text in ("the dog", "a cat")
    ]
    assert breakdown["fve_without_paragraph"] == pytest.approx(expected_fves, abs=1e-4)

    def compute_probabilities(context, vector):
        return softmax(nla.patch(context, vector, max_new_tokens=1).logits)

    [reconstruction] = nla.reconstruct(["a cat\n\nthe dog"])
    kls = [
        entropy(
            compute_probabilities(context, vector), compute_probabilities(context, reconstruction)
        )
        for context, vector in zip(contexts, vectors, strict=True)
    ]
    assert breakdown["splice_kl"]["reconstruction"] == pytest.approx(np.mean(kls), rel=1e-3)


def test_explain_scores_each_token_of_text(run, tmp_path):
    text = "the old cat sat"
    outputs = "--out", tmp_path / "rows.jsonl", "--html", tmp_path / "page.html"
    run_cli("explain", run, "--text", text, *outputs)
    rows = read_jsonl(tmp_path / "rows.jsonl")
    assert [row["token"] for row in rows] == ["<|begin|>", "the", " old", " cat", " sat"]

    nla = NLA.load(run)
    vectors = nla.activations(text)
    expected_texts = [explanation.text for explanation in nla.explain(vectors)]
    assert [row["explanation"] for row in rows] == expected_texts
    errors = mse(nla.reconstruct(expected_texts), vectors)
    np.testing.assert_allclose([row["fve"] for row in rows], 1 - errors / nla.variance, atol=1e-4)
    page_rows = read_page_state(tmp_path / "page.html")["rows"]
    assert [row["fve"] for row in page_rows] == [row["fve"] for row in rows]
    assert page_rows[0]["paragraphs"]
    assert "\x1b" not in run_cli("explain", run, "--text", text)


def test_sampled_explanation_depends_only_on_seed_and_row_index(run):
    nla = NLA.load(run, mesh=make_mesh(1, 1))
    vectors = tiny_models.make_vectors(6)
    full_batch = nla.explain(vectors, 1.0, 8, seed=5)
    assert nla.explain(vectors[2:], 1.0, 8, seed=5, first_row=2, batch_size=3) == full_batch[2:]
    per_row_seeds = nla.explain(vectors[[0, 0, 0]], 1.0, 8, seed=[1, 2, 1])
    assert per_row_seeds[0] == per_row_seeds[2] != per_row_seeds[1]
    assert nla.explain(vectors[:0]) == []


def test_eval_excludes_training_documents(run, tmp_path):
    corpus = run.parent / "texts.jsonl"
    out = tmp_path / "all.parquet"
    window = ("--min-position", 16, "--max-tokens", 20)
    model = ("--model", run.parent / "llama", "--layer", 2)
    assert run_cli_json("extract", *model, "--corpus", corpus, *window, "--out", out)["rows"] == 160
    sidecar = yaml.safe_load(out.with_name("all.parquet.nla_meta.yaml").read_text())
    assert sidecar["row_count"] == 160

    run_summary = json.loads((run / "eval.json").read_text())
    expected_variance = pytest.approx(run_summary["variance"], rel=1e-4)
    scores = []
    for source in (("--vectors", out), ("--corpus", corpus, *window)):
        summary = run_cli_json("eval", run, *source)
        assert summary["documents"] == run_summary["documents"] + 1  # The validation document.
        assert summary["variance"] == expected_variance
        scores.append([summary["fve"], *summary["breakdown"]["splice_kl"].values()])
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    summary = run_cli_json("eval", run, "--vectors", out, "--limit", 5)
    assert (summary["rows"], summary["variance"]) == (5, expected_variance)


@pytest.mark.parametrize("command", ["explain", "eval"])
@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.array([[1.0] * 32, [np.nan] * 32]), "row 1 holds NaN"),
        (np.zeros((1, 32)), "row 0 is zero"),
        (np.ones((2, 31)), "width 31, and the NLA needs 32"),
        (np.array([{}], object), "allow_pickle"),
    ],
)
def test_command_rejects_invalid_vectors(
    run, tmp_path, forbid_weight_loading, command, vectors, message
):
    np.save(tmp_path / "bad.npy", vectors)
    with pytest.raises(InputError, match=rf"bad\.npy: .*{message}"):
        run_cli(command, run, "--vectors", tmp_path / "bad.npy")


@pytest.mark.parametrize("output", ["nla/nla.json", "eval_rows.jsonl", "../llama/config.json"])
def test_explain_rejects_output_among_files_of_nla(run, forbid_weight_loading, output):
    with pytest.raises(InputError, match="is an input of this command"):
        run_cli("explain", run, "--text", "the cat", "--out", run / output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("demo", "--corpus", ""), "--corpus must not be empty"),
        (("train", "demo", "--out", ""), "--out must not be empty"),
        (("explain", "--text", "a", "--base", ""), "--base must not be empty"),
        (("study", "recursion", "--out", "out", "--set", "corpus="), "corpus= has no value"),
    ],
)
def test_command_rejects_empty_value(arguments, message):
    with pytest.raises(InputError, match=message):
        run_cli(*arguments)


def test_load_rejects_other_base_model(run, tmp_path):
    with pytest.raises(InputError, match="does not have the weights"):
        NLA.load(run, base=tiny_models.save_model("llama", tmp_path / "other", seed=1))


def test_load_rejects_newer_format_version(run, tmp_path):
    path = shutil.copytree(run / "nla", tmp_path / "nla") / "nla.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        NLA.load(path.parent)


def test_main_reports_unknown_hub_id_in_one_line(corpus, tmp_path):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        arguments = ["--model", "no/such", "--layer", "1", "--corpus", corpus, "--out", "x.parquet"]
        process = subprocess.run(
            [sys.executable, "-m", "nla_jax.cli", "extract", *arguments],
            env=os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        hub.shutdown()
    assert (process.returncode, process.stdout) == (1, "")
    [line] = process.stderr.splitlines()
    assert line.startswith("error: no/such is neither a directory nor a reachable hub model")


def test_main_reports_os_error_in_one_line(monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device", "rows.jsonl")

    monkeypatch.setattr(main, "app", fail)
    monkeypatch.setattr(main, "configure_environment", lambda: None)
    with pytest.raises(SystemExit, match=r"^error: .*No space left on device: 'rows.jsonl'$"):
        main.main([])


def test_version_option_prints_package_version():
    assert run_cli("--version") == f"nla-jax {version('nla-jax')}\n"


def test_main_does_not_import_jax():
    code = "import sys, nla_jax.cli.main; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
