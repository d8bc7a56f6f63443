"""IOI trials and their renaming edits."""

from nla_jax.studies.interventions.ioi_data import make_renaming_edits
from nla_jax.studies.runner import make_study


def make_trials(**settings):
    return make_study("ioi", None, settings).make_trials()


def test_trials_reproduce_published_prompts(data):
    trials = make_trials(sentences=data / "tasks/ioi/ioi_200.jsonl", seed=1234, shots=[2])[:4]
    assert [trial["sentence"] for trial in trials] == [199, 112, 29, 1]
    demonstration_answers = [
        [line[3:] for line in trial["prompt"].splitlines() if line.startswith("A: ")]
        for trial in trials
    ]
    assert demonstration_answers == [
        ["Susan", "David"],
        ["Doris", "Evelyn"],
        ["Juana", "Jerry"],
        ["Harriet", "Mattie"],
    ]


def test_mismatch_query_has_other_names():
    for trial in make_trials(count=40, shots=[0, 2]):
        words = trial["mismatch"].rpartition("Q:")[2].replace(",", "").split()
        assert {trial["answer"], trial["subject"]}.isdisjoint(words)


def test_renaming_edits_use_unmentioned_names_from_each_source():
    for trial in make_trials(count=40, shots=[0, 2]):
        mentioned_name = trial["names_outside"][0]
        edits = list(make_renaming_edits(trial, f"{trial['answer']} or {mentioned_name}", seed=0))
        for condition, text, name in edits:
            assert trial["answer"] not in text.split() and name != mentioned_name
            assert (f" {name} " in trial["prompt"]) == ("outside" not in condition)
        assert any("in prompt" in edit.condition for edit in edits) == bool(trial["shots"])
