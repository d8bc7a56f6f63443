"""Sentence spans and the judge's labels."""

import pytest

from nla_jax.llm.config import Reply
from nla_jax.studies.faithfulness.sentences import LABELS, remap_spans, split_sentences


def slice_spans(text, spans):
    return [(text[span.start : span.end].strip(), span.paragraph) for span in spans]


def test_split_sentences_breaks_at_newlines_and_terminators():
    text = '\nOne at 3.5 m. Two?  Three\nFour\n \nFinal token "." ends!'
    assert slice_spans(text, split_sentences(text)) == [
        *((sentence, 0) for sentence in ("One at 3.5 m.", "Two?", "Three", "Four")),
        ('Final token "." ends!', 1),
    ]


def test_split_sentences_is_empty_for_blank_text():
    assert split_sentences(" ") == []


def test_remap_spans_follows_gcg_changes():
    original = "A cat sat. It slept.\n\nEnd"
    optimized = "A giraffe satX so! slept.\n\nEnd"
    changes = [
        {"at": 1, "old": " cat", "new": " giraffe"},
        {"at": 13, "old": ".", "new": "X"},
        {"at": 14, "old": " It", "new": " so!"},
    ]
    spans = remap_spans(split_sentences(original), changes)
    assert slice_spans(optimized, spans) == [("A giraffe satX", 0), ("so! slept.", 0), ("End", 1)]


@pytest.mark.parametrize(
    ("status", "text", "expected"),
    [
        ("ok", " **unsupported.**\n", "Unsupported"),
        ("ok", "Not supported", None),
        ("ok", "Supported or Unsupported", None),
        ("cut off", "Supported", None),
    ],
)
def test_label_requires_unambiguous_reply(status, text, expected):
    assert Reply(status, text).match_option(LABELS) == expected
