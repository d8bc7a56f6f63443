"""A study's `seed` determines its random draws."""

import json

import numpy as np
import pytest

from nla_jax.studies.base import StudyOutputs
from nla_jax.studies.runner import make_study

NUM_ROWS = 30


def assert_depends_only_on_seed(compute_result):
    assert compute_result(0) == compute_result(0) != compute_result(1)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("icl", {"queries": 3}),
        ("ioi", {"count": 20, "shots": [2]}),
        ("redirect", {"seeds": 1}),
        ("task-switch", {"seeds": 1}),
        ("donor-sweep", {"seeds": 1}),
    ],
)
def test_trials_depend_on_seed(name, settings):
    assert_depends_only_on_seed(
        lambda seed: make_study(name, None, settings | {"seed": seed}).make_trials()
    )


def test_benchmark_order_depends_on_seed(tmp_path):
    path = tmp_path / "gsm8k.jsonl"
    items = ({"question": f"{index}?", "answer": f"#### {index}"} for index in range(NUM_ROWS))
    path.write_text("\n".join(map(json.dumps, items)))
    settings = {"only": ["gsm8k"], "gsm8k": path}
    assert_depends_only_on_seed(
        lambda seed: make_study("benchmarks", None, settings | {"seed": seed}).make_trials()
    )


def make_fve_row(name, index, rng):
    fves = rng.random(4).tolist()
    row = {"doc_id": index, "context": "", "explanations": ["a", "b"], "unclosed": 0}
    return (
        row
        | {
            "swap": {
                "explanations": ["a"],
                "paraphrases": ["b"],
                "fve": [fves[:2]],
                "incomplete": 0,
            },
            "drift": {"fve": fves, "cosine": 1.0},
            "recursion": {"fve": fves[:2], "cosine": [1, 1], "cosine_to_previous": [1, 1]},
            "surgical": {
                "texts": ["a", "b"],
                "fve": fves[:2],
                "kept": True,
                "wrong": False,
                "true_token": "a",
            },
        }[name]
    )


@pytest.mark.parametrize("name", ["swap", "drift", "recursion", "surgical"])
def test_fve_intervals_depend_on_seed(name, tmp_path):
    rng = np.random.default_rng(0)
    rows = [make_fve_row(name, index, rng) for index in range(NUM_ROWS)]
    outputs = StudyOutputs(tmp_path, rows, {"editor": "mock"})
    settings = {"rounds": 2} if name == "recursion" else {}
    assert_depends_only_on_seed(
        lambda seed: make_study(name, None, settings | {"seed": seed}).summarize(outputs).results
    )


@pytest.mark.parametrize("name", ["redirect", "donor-sweep", "ioi", "benchmarks"])
def test_rate_intervals_depend_on_seed(name):
    rng = np.random.default_rng(0)
    rows = []
    for cluster in rng.integers(NUM_ROWS, size=10 * NUM_ROWS).tolist():
        followed = (rng.random(cluster % 3 + 1) < 0.5).tolist()
        result = {"arm": "unpatched", "correct": all(followed), "followed": followed}
        result |= {"own_answer": False, "logit_gap": 0.0}
        rows.append({"task": "ifeval", "item": cluster, "sentence": cluster, "arms": [result]})
    assert_depends_only_on_seed(
        lambda seed: make_study(name, None, {"seed": seed}).aggregate_rows(rows)
    )
