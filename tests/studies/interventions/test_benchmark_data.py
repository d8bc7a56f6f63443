"""Grading replies to benchmark items."""

from decimal import Decimal

from nla_jax.studies.interventions.benchmark_data import (
    grade_reply,
    parse_last_number,
    parse_option_letter,
    read_items,
)
from tests.helpers.cli import read_jsonl


def test_parse_option_letter_requires_leading_letter():
    replies = ["B", "**(B)** x", "The correct answer is: B.", "Because", "the answer"]
    assert list(map(parse_option_letter, replies)) == ["B", "B", "B", None, None]


def test_parse_last_number_handles_signs_and_separators():
    replies = ["3, then $1,200.50.", "so -4", "9-4", "none"]
    assert list(map(parse_last_number, replies)) == [Decimal("1200.5"), -4, 4, None]


def test_ifeval_grades_match_saved_verdicts(data, monkeypatch):
    import nltk

    monkeypatch.setattr(nltk, "download", lambda *_: None)
    path = data / "benchmarks/ifeval_input_data.jsonl"
    keys = [row["key"] for row in read_jsonl(path)]
    items = dict(zip(keys, read_items("ifeval", str(path)), strict=True))
    matches = []
    for saved in read_jsonl(data / "benchmarks/ifeval_gpt4_responses_checked.jsonl"):
        try:
            grade = grade_reply("ifeval", items[saved["key"]], saved["response"])
        except LookupError:  # two instruction types need NLTK's data, which may be absent
            continue
        matches.append(grade["followed"] == saved["strict"])
    assert len(matches) > 450 and all(matches)
