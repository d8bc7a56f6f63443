from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

from nla_jax.data import record_store
from nla_jax.data.record_store import RecordStore
from tests.helpers import tiny_models

VECTORS = tiny_models.make_vectors(4)
TEXTS = ["a", "", "ü\n", "d"]


@pytest.fixture
def directory(tmp_path):
    RecordStore.write(tmp_path, [(VECTORS[:1], TEXTS[:1]), (VECTORS[1:], TEXTS[1:])])
    return tmp_path


def test_take_reads_rows_in_any_order(directory):
    store = RecordStore.open(directory)
    vectors, texts = store.take([3, 1, 2, 0])
    assert (len(store), texts) == (4, ["d", "", "ü\n", "a"])
    np.testing.assert_array_equal(vectors, VECTORS[[3, 1, 2, 0]])
    assert store.take([])[0].shape == (0, store.width)


def test_take_from_bucket_sends_one_batch_of_requests(directory, monkeypatch):
    local, batch_sizes = fsspec.filesystem("file"), []

    def cat_ranges(paths, *args, **kwargs):
        batch_sizes.append(len(paths))
        return local.cat_ranges(paths, *args, **kwargs)

    monkeypatch.setattr(record_store, "is_bucket_path", lambda _: True)
    monkeypatch.setattr(fsspec, "filesystem", lambda _: SimpleNamespace(cat_ranges=cat_ranges))
    vectors, texts = RecordStore.open(directory).take([2, 0, 3])
    assert (batch_sizes, texts) == ([3], ["ü\n", "a", "d"])
    np.testing.assert_array_equal(vectors, VECTORS[[2, 0, 3]])
