import jax
import numpy as np
import pytest

from nla_jax.models.sequence_packing import PackedSequences, PackingShape
from nla_jax.planning.microbatching import MicrobatchPlan
from tests.helpers import tiny_models

pack = jax.jit(PackedSequences.from_lengths, static_argnums=(1, 2, 3))


@pytest.mark.parametrize("num_shards", [1, 4])
def test_packing_holds_every_token_once_in_order(num_shards):
    mesh, lengths = (
        tiny_models.make_runtime(num_shards).mesh,
        np.random.default_rng(0).integers(12, size=40),
    )
    tokens = np.arange(40 * 11).reshape(40, 11)
    sequences = pack(lengths, 11, PackingShape(2, 22, 3), mesh)

    @jax.jit
    def unpack(index):
        rows = sequences.get_microbatch(index)
        return rows.gather_tokens(tokens), rows.offsets, rows.scatter_sequences(rows.lengths, 40)

    packed, offsets, scattered = map(
        np.array, zip(*map(unpack, range(sequences.num_microbatches)), strict=True)
    )
    is_token = offsets >= 0
    assert sorted(packed[is_token]) == tokens[np.arange(11) < lengths[:, None]].tolist()
    assert (packed[is_token] % 11 == offsets[is_token]).all()
    assert (scattered.sum(0) == lengths).all()


def test_computed_tokens_follow_lengths_and_not_their_maximum():
    mesh, plan = tiny_models.make_runtime().mesh, MicrobatchPlan(256, microbatch_size=4)
    for max_length in (62, 206, 400):
        shape = plan.get_packing_shape(mesh, max_length)
        num_microbatches = pack(np.full(256, 50), max_length, shape, mesh).num_microbatches
        assert num_microbatches * shape.num_rows * shape.row_length < 1.3 * 256 * 50


def test_fit_packing_shape_packs_around_an_outlier():
    lengths = np.array([[[10] * 15 + [50]]])
    shape = MicrobatchPlan(16, 16).fit_packing_shape(tiny_models.make_runtime().mesh, lengths, 50)
    assert shape.num_rows * shape.row_length == lengths.sum()
