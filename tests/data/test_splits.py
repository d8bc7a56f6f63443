import numpy as np
import pytest

from nla_jax import InputError
from nla_jax.data.splits import get_step_row_indices, split_ids


def test_split_ids_requires_a_document_for_each_split():
    with pytest.raises(InputError, match="need one each"):
        split_ids(["a", "b"], {"heldout": 1, "av_sft": 1, "rl": 1})


def test_step_row_indices_permute_each_epoch():
    rows = np.concatenate([get_step_row_indices(step, 4, 10, seed=1) for step in range(5)])
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert list(rows[:10]) != list(rows[10:])
