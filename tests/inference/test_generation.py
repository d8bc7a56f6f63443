from functools import partial

import jax
import numpy as np
import pytest

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.inference.batching import pad_rows
from nla_jax.inference.generation import GenerationRequest, generate
from nla_jax.inference.sampling import SamplingParams, make_row_keys, make_row_seeds
from nla_jax.models import matmul
from nla_jax.models.transformer import make_position_ids
from nla_jax.runtime.sharding import shard_batch
from tests.helpers import tiny_models

NUM_ROWS, MAX_NEW_TOKENS = 64, 14
STOP_IDS = tuple(range(40, 70))
RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(3, 300, RNG.integers(1, 10)).tolist() for _ in range(NUM_ROWS)]
MAX_LENGTHS = RNG.integers(0, MAX_NEW_TOKENS + 1, NUM_ROWS).astype(np.int32)
ALL_ROWS = np.arange(NUM_ROWS)


def generate_rows(model, tokens, lengths, seeds, max_lengths, max_active_rows=None):
    sampling = SamplingParams.create(1.0, top_k=200, top_p=0.98)
    request = GenerationRequest(
        make_row_keys(seeds), max_lengths, sampling, MAX_NEW_TOKENS, STOP_IDS, True, max_active_rows
    )
    return generate(model, tokens, make_position_ids(lengths, tokens.shape[1]), request)


generate_step = jax.jit(generate_rows)


def sample(model, rows, prompt_length=9, seed=3, step=generate_step):
    tokens, lengths = pad_rows([PROMPTS[row] for row in rows], prompt_length)
    batch = (tokens, lengths, make_row_seeds(seed, NUM_ROWS)[rows], MAX_LENGTHS[rows])
    return step(model, *shard_batch(batch, model.runtime.mesh))


@pytest.fixture(scope="module")
def load_model(tiny_model):
    checkpoint = PretrainedModel(tiny_model("gemma3_text"))
    return lambda *mesh_shape: checkpoint.load(tiny_models.make_runtime(*mesh_shape))


@pytest.fixture(scope="module")
def expected(load_model):
    """The completions of one batch that is large enough to shrink twice."""
    return sample(load_model(), ALL_ROWS)


def test_generate_ends_rows_at_stop_id_or_max_length(expected):
    rows, stopped = expected.to_lists(), expected.stopped.tolist()
    for row, max_length, is_stopped in zip(rows, MAX_LENGTHS, stopped, strict=True):
        assert not set(row[:-1]) & set(STOP_IDS)
        assert is_stopped == (bool(row) and row[-1] in STOP_IDS)
        assert len(row) <= max_length if is_stopped else len(row) == max_length
    assert len({row[-1] for row, is_stopped in zip(rows, stopped, strict=True) if is_stopped}) > 1
    assert not np.asarray(expected.tokens)[~np.asarray(expected.mask)].any()


def test_generate_does_not_depend_on_batch_or_padding(load_model, expected):
    for rows in np.random.default_rng(1).permutation(NUM_ROWS).reshape(-1, 2):
        completions = sample(load_model(), rows, prompt_length=13)
        assert completions.to_lists() == [expected.to_lists()[row] for row in rows]


def test_generate_does_not_depend_on_mesh(load_model, expected):
    assert sample(load_model(1, 2, 2), ALL_ROWS).to_lists() == expected.to_lists()


@pytest.mark.parametrize(("num_shards", "max_active_rows"), [(1, 16), (4, 12)])
def test_refill_and_cache_growth_give_same_completions(
    load_model, expected, monkeypatch, num_shards, max_active_rows
):
    """Several times as many rows as are active make the cache wrap around."""
    tiny_models.use_profile(monkeypatch, "gpu")
    step = jax.jit(partial(generate_rows, max_active_rows=max_active_rows))
    completions = sample(load_model(num_shards), ALL_ROWS, step=step)
    assert completions.to_lists() == expected.to_lists()
    tiny_models.assert_close(completions.logprobs, expected.logprobs, 1e-5)


def test_gpu_single_row_matmul_gives_same_completion(load_model, expected, monkeypatch):
    monkeypatch.setattr(matmul, "get_platform", lambda _: "gpu")
    row = np.argmax(expected.lengths)
    assert sample(load_model(), [row]).to_lists() == [expected.to_lists()[row]]


def test_generate_depends_on_seed(load_model, expected):
    assert sample(load_model(), ALL_ROWS, seed=4).to_lists() != expected.to_lists()
