"""Parsing and measuring paraphrases."""

import pytest

from nla_jax.studies.paraphrasing import compute_word_overlap, extract_tagged_text


@pytest.mark.parametrize("reply", ["Sure <transformed_text> a </transformed_text>", "a"])
def test_extract_tagged_text_accepts_reply_with_or_without_tags(reply):
    assert extract_tagged_text(reply) == "a"


def test_word_overlap_counts_distinct_words_in_any_case():
    assert compute_word_overlap("A b b c d", "a B x") == 0.5
