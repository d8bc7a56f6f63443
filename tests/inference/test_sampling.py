import jax
import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from nla_jax.inference.sampling import (
    SamplingParams,
    apply_top_k_top_p,
    make_row_keys,
    make_row_seeds,
    sample_tokens,
)

filter_step = jax.jit(apply_top_k_top_p, static_argnums=2)


def test_sample_tokens_follows_tempered_distribution():
    logits, num_draws = np.random.default_rng(0).normal(size=37).astype(np.float32), 40_000
    keys = make_row_keys(make_row_seeds(0, num_draws))
    tokens = jax.jit(sample_tokens)(
        np.tile(logits, (num_draws, 1)), keys, SamplingParams.create(0.7)
    )
    expected = num_draws * np.asarray(jax.nn.softmax(logits / 0.7))
    chi_square = np.sum((np.bincount(tokens, minlength=37) - expected) ** 2 / expected)
    assert chi_square < 68  # the 99.9th percentile for 36 degrees of freedom


@pytest.mark.parametrize("top_k", [0, 1, 7, 5000])
@pytest.mark.parametrize("top_p", [0.05, 0.6, 0.95, 1.0])
def test_top_k_top_p_matches_transformers(top_k, top_p):
    logits = 2 * np.random.default_rng(0).normal(size=(16, 300)).astype(np.float32)
    expected = torch.tensor(logits)
    if top_k:
        expected = TopKLogitsWarper(top_k)(None, expected)
    if top_p < 1:
        expected = TopPLogitsWarper(top_p)(None, expected)
    for bits_per_pass in (1, 3):
        actual = filter_step(logits, SamplingParams.create(1.0, top_k, top_p), bits_per_pass)
        np.testing.assert_array_equal(actual, expected.numpy())
