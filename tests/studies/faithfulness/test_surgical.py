"""Parsing corrections, and comparing claimed final tokens."""

from nla_jax.llm.config import Reply
from nla_jax.studies.faithfulness.surgical import compare_final_tokens, parse_correction


def test_parse_correction_requires_closed_element():
    assert parse_correction(Reply("ok", "Here: <corrected>\na\nb </corrected>")) == "a\nb"
    assert parse_correction(Reply("cut off", "<corrected>a")) is None


def test_compare_final_tokens_ignores_case_spaces_and_quotes():
    cat = 'Final token " `Cat`" ends'
    dog = 'Final token "dog" ends'
    assert compare_final_tokens('the "cat" ', cat, cat) == {"kept": True, "wrong": False}
    assert compare_final_tokens("the dog", cat, dog) == {"kept": False, "wrong": True}
    assert compare_final_tokens("the dog", 'Final token """', dog)["wrong"]
