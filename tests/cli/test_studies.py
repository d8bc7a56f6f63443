"""`nla study` and `nla steer`, as a user calls them."""

import json

import numpy as np
import pytest

from nla_jax import NLA, InputError, steer
from tests.helpers.cli import make_set_options, read_jsonl, run_cli, run_cli_json

MARKUP_NAME = "<script>$x^$"
WORD_PAIRS = [["cat", "dog"], ["red", "old"], ["mat", "sat"], ["ran", "the"]]
SHORT_EXPLANATIONS = "explanation_tokens=4"


@pytest.fixture
def write_tasks(tmp_path):
    """Return a function that writes two word tasks, and returns the settings that select them."""

    def write_file(num_columns):
        rows = [[*pair, "house"][:num_columns] for pair in WORD_PAIRS]
        task = {"items": rows[:2], "demonstrations": rows[2:], "lexicon": [["cat", "mat"]]}
        (tmp_path / "tasks.json").write_text(json.dumps({MARKUP_NAME: task, "other": task}))
        return f"tasks={tmp_path / 'tasks.json'}", "shots=1"

    return write_file


def test_redirect_resumes_redraws_and_rejects_changed_inputs(
    run, write_tasks, tmp_path, monkeypatch
):
    out = tmp_path / "study"
    command = (
        "study",
        "redirect",
        run,
        *make_set_options(*write_tasks(2), SHORT_EXPLANATIONS),
        "--out",
    )
    uninterrupted = run_cli_json(*command, tmp_path / "uninterrupted", "--limit", 4)
    run_cli(*command, out, "--limit", 2)
    assert run_cli_json(*command, out, "--limit", 4)["tables"] == uninterrupted["tables"]
    rows = read_jsonl(out / "rows.jsonl")
    assert rows == read_jsonl(tmp_path / "uninterrupted/rows.jsonl") and len(rows[0]["arms"]) == 19
    assert uninterrupted["unclosed"] == uninterrupted["explanations"] == 16

    page = (out / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "Gemma-3-12B" in page
    (out / "edits.png").unlink()
    monkeypatch.setattr(
        "nla_jax.checkpoints.huggingface.reader.TensorFiles.load",
        lambda *_: pytest.fail("loaded weights"),
    )
    assert run_cli_json("study", "--redraw", "--out", out)["results"] == uninterrupted["results"]
    assert (out / "edits.png").exists() and (out / "controls.svg").exists()
    for options, message in (
        (("--preset", "published"), "started with samples=1, not 3"),
        (("--set", "shot=1"), "did you mean 'shots'"),
        (("--also", run), "takes one NLA"),
    ):
        with pytest.raises(InputError, match=message):
            run_cli(*command, out, *options)
    with pytest.raises(InputError, match="not a study"):
        run_cli(*command, tmp_path)
    tasks_file = tmp_path / "tasks.json"
    tasks_file.write_text(tasks_file.read_text().replace("dog", "a"))
    with pytest.raises(InputError, match="other weights, dtypes or input files"):
        run_cli(*command, out)
    assert read_jsonl(out / "rows.jsonl") == rows


def test_task_switch_applies_published_preset(run, write_tasks, tmp_path):
    options = (
        *make_set_options(*write_tasks(3), SHORT_EXPLANATIONS),
        "--preset",
        "published",
        "--limit",
        4,
    )
    summary = run_cli_json("study", "task-switch", run, *options, "--out", tmp_path / "study")
    assert summary["settings"]["samples"] == 3
    assert {cell["arm"] for cell in summary["results"]} >= {"answer", "task", "both", "donor"}


def test_donor_sweep_at_last_layer_gives_donor_token(run, write_tasks, tmp_path):
    base = run.parent / "llama"
    out = tmp_path / "study"
    options = make_set_options(*write_tasks(2))
    run_cli("study", "donor-sweep", "--base", base, *options, "--limit", 4, "--out", out)
    model = NLA.load(base=base, layer=3)
    for row in read_jsonl(out / "rows.jsonl")[:2]:
        results = {(result["span"], result["patched_layer"]): result for result in row["arms"]}
        expected = model.patch(row["donor"], model.activations(row["donor"])[-1], max_new_tokens=1)
        assert [results["last1", 3]["first_token"]] == expected.token_ids


def test_icl_runs_all_conditions(run, write_tasks, tmp_path):
    options = make_set_options(*write_tasks(2), SHORT_EXPLANATIONS, "paraphrase_tokens=2")
    summary = run_cli_json("study", "icl", run, *options, "--limit", 4, "--out", tmp_path / "study")
    overall = [cell for cell in summary["results"] if cell["task"] == "overall"]
    assert [cell["n"] for cell in overall] == [4] * 7 and "overlap" in overall[2]


def test_ioi_reports_empty_groups_as_missing(run, tmp_path):
    options = (
        *make_set_options(SHORT_EXPLANATIONS, "shots=0", "count=8"),
        "--also",
        run / "nla",
        "--limit",
        4,
    )
    summary = run_cli_json("study", "ioi", run, *options, "--out", tmp_path)
    assert summary["trials"] == 8 and summary["tables"]["edits"][2][1:] == ["missing"] * 2
    for row in read_jsonl(tmp_path / "rows.jsonl"):
        unpatched, identity, *_ = row["arms"]
        assert identity["logit_gap"] == pytest.approx(unpatched["logit_gap"], abs=1e-4)
        assert len(row["arms"]) == 16 or row["group"] != "B"


def test_benchmarks_explain_every_position(run, tmp_path):
    choices = {"label": ["1", "2"], "text": ["cat", "dog"]}
    arc = {"question": "the cat", "choices": choices, "answerKey": "2"}
    (tmp_path / "arc.jsonl").write_text(json.dumps(arc))
    (tmp_path / "gsm.csv").write_text('Question;Answer\na dog;"so #### 1,000"\n')
    files = (f"arc_easy={tmp_path / 'arc.jsonl'}", f"gsm8k={tmp_path / 'gsm.csv'}")
    options = make_set_options(
        *files, SHORT_EXPLANATIONS, "only=arc_easy,gsm8k", "reply_tokens=32", "paraphrase_tokens=2"
    )
    run_cli("study", "benchmarks", run, *options, "--out", tmp_path / "study")
    rows = read_jsonl(tmp_path / "study/rows.jsonl")
    nla = NLA.load(run)
    assert [row["answer"] for row in rows] == ["B", "1000"]
    ids = nla.tokenizer.encode_chat_prompt("a dog", thinking=False)
    expected = [explanation.text for explanation in nla.explain(nla.activations(ids), 0, 4)]
    assert rows[1]["explanations"] == rows[1]["arms"][1]["texts"] == expected


def test_steer_patches_reconstruction_of_edited_text(run):
    nla = NLA.load(run)
    text = "the old cat sat"
    result = steer(nla, text, lambda _: "a red house", [-2, 4], max_new_tokens=1)
    patched = nla.patch(text, nla.reconstruct(["a red house"] * 2), [3, -1], max_new_tokens=1)
    np.testing.assert_allclose(result.after.logits, patched.logits, atol=1e-4)
    assert not np.allclose(result.after.logits, result.round_trip.logits, atol=1e-3)
    command = ("steer", run, "--text", text, "--replace", "unsaid", "dog", "--max-new-tokens", 1)
    output = run_cli_json(*command)
    assert not output["changed"] and output["after"]["text"] == output["round_trip"]["text"]
    assert "Unedited round trip" in run_cli(*command)
    with pytest.raises(InputError, match="no position 5: the text has 5 tokens"):
        run_cli(*command, "--position", 5)


def test_list_option_prints_studies_and_settings():
    assert "donor-sweep" in run_cli("study", "--list")
    assert run_cli_json("study", "ioi", "--list")["settings"]["shots"] == [0, 2, 4, 6, 8]
