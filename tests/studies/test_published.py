"""The articles' saved results, passed through this package's statistics."""

import csv
import json

import numpy as np
import pytest

from nla_jax.autoencoder.metrics import convert_mse_to_fve
from nla_jax.reporting.statistics import compute_wilson_interval
from nla_jax.studies.base import StudyOutputs
from nla_jax.studies.runner import make_study
from nla_jax.studies.stability.human_test import SPLITS, score_answers
from tests.helpers.cli import read_jsonl


@pytest.fixture(scope="module")
def published(data):
    return data / "explanations/published"


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_wilson_interval_reproduces_published_tables(published):
    cases = [
        (int(row["correct"]), int(row["total"]), row["ci_low"], row["ci_high"])
        for row in read_csv(published / "benchmark_accuracy.csv")
        if row["correct"]
    ]
    cases += [
        (round(float(row["rate"]) * int(row["n"])), int(row["n"]), row["low"], row["high"])
        for row in read_csv(published / "ioi_patching.csv")
    ]
    assert len(cases) == 30
    for num_correct, num_trials, low, high in cases:
        interval = compute_wilson_interval(num_correct, num_trials)
        assert interval == pytest.approx([float(low), float(high)], abs=2e-6)


def test_human_test_reproduces_published_score(published):
    trials = read_jsonl(published / "human_test_trials.jsonl")
    answers = [SPLITS[trial["picked_split"]] for trial in trials]
    correct_splits = [SPLITS[trial["correct_split"]] for trial in trials]
    score = score_answers(answers, correct_splits)
    assert (score["right"], score["n"], round(score["p"], 5)) == (23, 42, 0.00343)
    for trial, split in zip(trials, correct_splits, strict=True):
        slots = dict(zip("ABCD", trial["nla_in_slots_ABCD"], strict=True))
        assert slots[split[0]] == slots[split[1]]


def test_swap_reproduces_published_cells_on_shared_rows(published, tmp_path):
    stored = json.loads((published / "swap_matrix.json").read_text())
    rows = [
        {
            "doc_id": index,
            "context": "",
            "unclosed": second is None,
            "incomplete": 0,
            "explanations": ["", ""],
            "paraphrases": ["", ""],
            "fve": convert_mse_to_fve(
                [[first] * 3, [second or 4] * 3], stored["variance"]
            ).tolist(),
        }
        for index, (first, second) in enumerate(zip(*stored["mse_per_row"].values(), strict=True))
    ]
    outputs = StudyOutputs(tmp_path, rows)
    cells = make_study("swap", None, {"drop_unclosed": True}).summarize(outputs).results
    first_column = [(round(100 * cell["fve"], 1), cell["n"]) for cell in cells[::3]]
    assert first_column == [(73.2, 127), (72.0, 127)]
    cells = make_study("swap", None, {}).summarize(outputs).results
    assert round(100 * cells[0]["fve"], 2) == 73.03


def test_surgical_reproduces_published_gain(published, tmp_path):
    errors = [
        [float(row["original_mse"]), float(row["corrected_mse"])]
        for row in read_csv(published / "surgical_edits_mse.csv")
    ]
    fields = {"texts": ["a", "b"], "context": "", "kept": True, "wrong": False, "true_token": "."}
    rows = [
        fields | {"doc_id": index, "fve": convert_mse_to_fve(pair, 0.02973727).tolist()}
        for index, pair in enumerate(errors)
    ]
    report = make_study("surgical", None, {}).summarize(
        StudyOutputs(tmp_path, rows, {"editor": ""})
    )
    stats = report.results[0]
    assert round(stats["fve_before"], 5) == 0.72246
    assert round(stats["fve_before"] + stats["fve"], 5) == 0.72073
    assert stats["improved"] == 0.695
    assert stats["interval"] == pytest.approx([-0.022, 0.016], abs=2e-3)
    assert report.tables["gain"][-1] == ["word tokens", "missing", "0"]


def test_fve_reproduces_means_of_released_nlas(data):
    rows = read_jsonl(data / "explanations/av_released_per_token.jsonl")
    names = dict.fromkeys(row["nla"] for row in rows)
    means = []
    for name, min_position in zip(names, (24, 4, 4, 30), strict=True):
        subset = [row for row in rows if row["nla"] == name and row["position"] >= min_position]
        mean_error = np.mean([row["mse"] for row in subset])
        means.append(convert_mse_to_fve(mean_error, subset[0]["variance"]))
    # The stored errors have three decimals, and Gemma's variance is 0.03.
    assert means == pytest.approx([0.700, 0.748, 0.821, 0.742], abs=2e-3)
