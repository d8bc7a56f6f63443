"""Edits of explanations."""

import json

import pytest

from nla_jax import rewrite_last_paragraph, substitute
from nla_jax.studies.runner import make_study


def test_redirect_edits_reproduce_published_example(data):
    example = json.loads((data / "explanations/published/edit_example.json").read_text())
    trial = example | {"answer": example["gold"]}
    edits = make_study("redirect", None, {}).apply_edits(trial, example["original"])
    for name in ("substitution", "rewrite", "combined"):
        assert edits[name] == example[name]


def test_substitute_replaces_whole_words_and_preserves_case():
    text = "cat, Cat, CAT, cats, a-cat, I"
    assert substitute(text, "cat", r"dog\1") == r"dog\1, Dog\1, DOG\1, cats, a-dog\1, I"
    assert substitute(text, "i", "we").endswith(", We")
    assert substitute(text, "Cat", "dog", any_case=False).startswith("cat, dog, CAT")


@pytest.mark.parametrize(
    ("last_paragraph", "expected_prefix"),
    [
        ('FINAL token "x". So', 'FINAL token "x".'),
        ('Final token """: y"', 'Final token """'),
        ("So", "Final token"),
    ],
)
def test_rewrite_keeps_claimed_token_and_other_paragraphs(last_paragraph, expected_prefix):
    rewritten = rewrite_last_paragraph(f'Final token "a"\n \n{last_paragraph}\n\n', "{b}")
    assert rewritten.startswith(f'Final token "a"\n \n{expected_prefix} begins')
    assert rewritten.endswith('"{b}".')
