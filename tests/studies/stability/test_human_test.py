"""The answer keys of the blind trials."""

from collections import Counter

import numpy as np
import pytest

from nla_jax.studies.stability.human_test import make_answer_keys


@pytest.mark.parametrize("num_runs", [2, 3, 4])
def test_answer_keys_are_balanced(num_runs):
    keys = make_answer_keys(num_runs, 42, seed=0)
    assert set(Counter(key["split"] for key in keys).values()) == {14}
    counts = Counter((frozenset(key["slots"]), key["split"]) for key in keys)
    assert len(counts) == 3 * num_runs * (num_runs - 1) // 2
    assert np.ptp(list(counts.values())) <= 1


@pytest.mark.parametrize("num_runs", [2, 3, 4])
def test_answer_key_split_separates_two_runs(num_runs):
    for key in make_answer_keys(num_runs, 42, seed=0):
        first, second = (
            {key["slots"]["ABCD".index(letter)] for letter in letters}
            for letters in key["split"].split("/")
        )
        assert len(first) == len(second) == 1 and first != second


def test_answer_keys_depend_on_seed():
    assert make_answer_keys(2, 42, seed=0) != make_answer_keys(2, 42, seed=1)
