"""Word task files, prompts and answer matching."""

import pytest

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.studies.interventions.few_shot import (
    encode_prompt,
    format_bare_prompt,
    get_span_positions,
    load_tasks,
    matches_answer,
)
from nla_jax.studies.runner import make_study


def make_trials(name, tasks_path):
    return make_study(name, None, {"tasks": tasks_path}).make_trials()


def test_redirect_reads_published_tasks(data):
    trials = make_trials("redirect", data / "tasks/edits/answer_redirection.json")
    trial = next(trial for trial in trials if trial["query"] == "China")
    assert (len(trials), trial["target"], trial["prompt"].count("Q:")) == (600, "Santiago", 11)
    assert trial["donor"] == trial["prompt"].replace("China", "Chile")


def test_task_switch_reads_published_tasks(data):
    assert len(make_trials("task-switch", data / "tasks/edits/task_switching.json")) == 300


def test_load_tasks_reads_function_vector_file(data):
    tasks = load_tasks(str(data / "tasks/function_vectors/country-capital.json"), "", ())
    assert len(tasks["country-capital"].rows) == 197


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Input;Output\nx;y\n;\nz;\n", "row 3 lacks"),
        ("a.json", '{"t": {"demonstrations": [], "items": [["a"], ["b"]]}}', "2 entries"),
        ("a.csv", "input,output\na,b\nc,d\n", "has 0 demonstrations"),
    ],
)
def test_trials_reject_invalid_task_file(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        make_trials("redirect", tmp_path / name)


@pytest.mark.parametrize("chat", [False, True])
def test_query_span_is_last_token_of_query(tiny_model, chat):
    tokenizer = Tokenizer(tiny_model("llama"))
    ids = encode_prompt(tokenizer, format_bare_prompt([("a", "b")], "the cat", chat), chat)
    [position] = get_span_positions(tokenizer, ids, "query")
    assert tokenizer.decode([ids[position]]) == " cat"


def test_matches_answer_normalizes_first_line():
    assert matches_answer("\n A: **Éte**.\nQ:", "ete", exact=False)
    assert not matches_answer("ete", "été", exact=False, match_accents=True)
    assert not matches_answer("lemon", "Lemon", exact=True)
    assert not matches_answer("", "?", exact=False)
