"""The GRPO step, its rewards and its KL estimators."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nla_jax.data.record_store import RecordStore
from nla_jax.inference.batching import pad_to
from nla_jax.inference.generation import Completions
from nla_jax.models.transformer import compute_logits
from nla_jax.planning.microbatching import MicrobatchPlan
from nla_jax.training.config import GRPOConfig
from nla_jax.training.grpo.rewards import (
    ObjectiveConfig,
    compute_advantages,
    estimate_kl_k2,
    estimate_kl_k3,
)
from nla_jax.training.grpo.step import compute_policy_gradients
from nla_jax.training.grpo.task import make_grpo_task
from tests.helpers import tiny_models

# Random weights close no tags, so these steps score whole completions.
CONFIG = GRPOConfig(
    steps=2, group_size=2, require_tags=False, av_learning_rate=1e-2, ar_learning_rate=1e-2
)
MAX_LENGTHS = [12, 3, 7, 12, 12, 5]


def make_task(directory, runtime=None, config=CONFIG, limits=()):
    tokenizer, av, ar = tiny_models.make_components(directory, runtime)
    records, mesh = RecordStore.from_arrays(tiny_models.make_vectors(8)), av.model.runtime.mesh
    sampler = tiny_models.make_batch_sampler(records, 3, mesh, *limits, group_size=2)
    return make_grpo_task(av, ar, tokenizer, sampler, config, 0)


def get_inputs(task, step):
    """Return a step's inputs, with rollouts of mixed lengths."""
    batch, learning_rates = task.inputs(step, None)
    max_lengths = pad_to(np.int32(MAX_LENGTHS), len(batch.max_lengths))
    max_lengths = jax.device_put(max_lengths, batch.max_lengths.sharding)
    return replace(batch, max_lengths=max_lengths), learning_rates


def copy_arrays(tree):
    return jax.tree.map(jnp.copy, tree)


@pytest.fixture(scope="module")
def task(tiny_model):
    return make_task(tiny_model("gemma3_text"))


@pytest.fixture(scope="module")
def step(task):
    return task.jit_step()


@pytest.fixture(scope="module")
def first(task, step):
    state, (metrics, rollouts) = step(
        copy_arrays(task.state), task.frozen_inputs, *get_inputs(task, 0)
    )
    return SimpleNamespace(state=state, metrics=metrics, completions=rollouts.completions)


def test_step_is_one_program_without_transfers_or_recompilation(task, step, first):
    state, inputs = copy_arrays(first.state), get_inputs(task, 1)
    num_programs = step._cache_size()
    with jax.transfer_guard("disallow_explicit"):
        state, (metrics, _) = jax.block_until_ready(step(state, task.frozen_inputs, *inputs))
    assert step._cache_size() == num_programs
    assert "callback" not in step.lower(state, task.frozen_inputs, *inputs).as_text()
    assert metrics["kl"] > 1e-4, "the reference must not follow the policy"


def test_step_takes_base_weights_once(task):
    leaves = jax.tree.leaves(task.frozen_inputs)
    assert len(set(map(id, leaves))) == len(leaves)


def test_step_updates_both_models_from_zero_kl(task, first):
    assert abs(first.metrics["kl"]) < 1e-9, "the reference is the SFT AV, not the base model"
    for old, new in ((task.state.av, first.state.av), (task.state.ar, first.state.ar)):
        for name, param in new.params.items():
            assert param.dtype == jnp.float32
            assert np.abs(param - old.params[name]).max() > 1e-3, name


def test_sampler_gap_is_small_with_merged_adapters(first, tiny_model):
    assert first.metrics["sampler_gap"] < 1e-4
    task = make_task(
        tiny_model("gemma3_text"), tiny_models.make_runtime(dtype="bfloat16", gather_to_sample=True)
    )
    _, (metrics, _) = task.jit_step()(task.state, task.frozen_inputs, *get_inputs(task, 0))
    assert 0 < metrics["sampler_gap"] < 0.05  # nats per token


def test_rollouts_follow_current_policy_and_differ_within_group(task, step, first):
    before = first.completions.to_lists()
    _, (_, rollouts) = step(copy_arrays(first.state), task.frozen_inputs, *get_inputs(task, 0))
    assert rollouts.completions.to_lists() != before
    assert before[0][:3] != before[1]


def test_sharded_padded_microbatched_step_equals_single_device(tiny_model, first):
    runtime = tiny_models.make_runtime(1, 2, 2, rematerialize=True, gather_to_sample=True)
    task = make_task(tiny_model("gemma3_text"), runtime, limits=(1, 1))
    assert task.frozen_inputs.microbatches == MicrobatchPlan(4, 1, num_sampling_batches=2)
    inputs = get_inputs(task, 0)
    with jax.transfer_guard("disallow_explicit"):
        state, (metrics, rollouts) = task.jit_step()(task.state, task.frozen_inputs, *inputs)
    assert not state.av.params["q_proj.lora_b"].is_fully_replicated
    assert rollouts.completions.to_lists() == [*first.completions.to_lists(), [], []]
    actual, expected = (jax.tree.map(float, values) for values in (metrics, first.metrics))
    # The loss is a sum of terms of size 5 that nearly cancel.
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5)
    # After one step, Adam's moments are the gradients and their squares.
    tiny_models.assert_close(
        [state.av.optimizer_state, state.ar.optimizer_state],
        [first.state.av.optimizer_state, first.state.ar.optimizer_state],
    )


def test_step_with_non_finite_gradients_changes_nothing(task, step, first):
    batch, learning_rates = get_inputs(task, 1)
    vectors = jax.device_put(batch.vectors.at[2, 0].set(jnp.nan), batch.vectors.sharding)
    inputs = (replace(batch, vectors=vectors), learning_rates)
    state, (metrics, _) = step(copy_arrays(first.state), task.frozen_inputs, *inputs)
    assert metrics["skipped"]
    tiny_models.assert_identical(state, first.state)


def test_report_scores_text_and_log_rewards_splice_gap(task, step, first):
    batch, learning_rates = get_inputs(task, 1)
    metrics = task.report(
        1, *step(copy_arrays(first.state), task.frozen_inputs, batch, learning_rates * 0)
    )
    assert metrics["retokenized_rate"] > 0 and metrics["splice_mse_gap"] != 0
    spliced_mse = metrics["text_mse"] - metrics["splice_mse_gap"]
    assert spliced_mse == pytest.approx(metrics["ar_loss"], rel=1e-4)


def test_retokenized_rewards_equal_text_scores(tiny_model, first):
    task = make_task(
        tiny_model("gemma3_text"), config=CONFIG.replace(retokenize=True, check_every=1)
    )
    vectors, rollouts, learning_rates = task.inputs(0, task.state)
    rows = zip(rollouts.completions.to_lists(), MAX_LENGTHS, strict=True)
    assert [row[:length] for row, length in rows] == first.completions.to_lists()
    inputs = (vectors, rollouts, learning_rates * 0)
    metrics = task.report(0, *task.jit_step()(task.state, task.frozen_inputs, *inputs))
    assert metrics["retokenized_rate"] == 0 and metrics["av_grad_norm"] > 0
    assert metrics["ar_loss"] == pytest.approx(metrics["text_mse"], rel=1e-4)


def test_rewards_apply_failures_and_length_penalty():
    lengths = jnp.array([10, 30, 64, 20, 10])
    stopped, closed = jnp.array([1, 1, 0, 1, 1]) > 0, jnp.array([1, 1, 1, 0, 1]) > 0
    rollouts = (Completions(None, lengths, stopped), closed)
    errors = jnp.array([0.5, 0.5, 0.1, 0.1, jnp.nan])
    rewards = ObjectiveConfig(length_threshold=24).compute_rewards(64, errors, *rollouts)
    np.testing.assert_allclose(rewards, [-0.5, -0.56, -2.4, -2, -2], rtol=1e-6)
    log_rewards = ObjectiveConfig(reward="log_mse", length_penalty=0).compute_rewards(
        64, errors.at[1].set(0), *rollouts
    )
    np.testing.assert_allclose(log_rewards, -np.log([0.5, 1e-3, 2, 2, 2]), rtol=1e-6)
    assert [ObjectiveConfig().get_length_threshold(length) for length in (256, 40)] == [192, 30]
    assert ObjectiveConfig().get_ar_loss_mask(*rollouts).tolist() == [1, 1, 1, 0, 1]
    assert ObjectiveConfig(ar_learns_from_capped=False).get_ar_loss_mask(*rollouts).tolist() == [
        1,
        1,
        0,
        0,
        1,
    ]


def test_k2_gradient_is_proportional_to_gap():
    gradients = jax.grad(lambda logprobs: estimate_kl_k2(logprobs, jnp.ones(2)).sum())(
        jnp.array([1.0, -2.0])
    )
    assert gradients.tolist() == [0, -3]


def test_advantages_are_per_group_and_zero_among_equals():
    advantages = compute_advantages(jnp.array([1, 2, 3, -2.13, -2.13, -2.13]), 3)
    np.testing.assert_allclose(advantages[:3], [-1, 0, 1], atol=1e-5)
    assert not advantages[3:].any()


def test_k3_is_clamped_at_twelve():
    gradients = jax.grad(lambda logprobs: estimate_kl_k3(logprobs, jnp.zeros(2)).sum())(
        jnp.array([-11.0, -40.0])
    )
    np.testing.assert_allclose(gradients, [1 - np.exp(11), 0], rtol=1e-5)


@pytest.fixture(scope="module", params=["k3", "exact"])
def frozen_inputs(request, task):
    objective = CONFIG.replace(kl=request.param, kl_beta=1.0)
    return replace(task.frozen_inputs, objective=objective, microbatches=MicrobatchPlan(3, 2))


policy_gradient_step = jax.jit(compute_policy_gradients)
VECTORS = np.repeat(tiny_models.make_vectors(3), 2, axis=0)
ADVANTAGES = np.arange(6, dtype=np.float32)


def test_packed_policy_gradients_equal_padded_computation(first, frozen_inputs):
    reference, completions = frozen_inputs.reference, first.completions
    tokens, lengths = completions.tokens, completions.lengths

    def compute_log_softmax(av):
        hidden = av.compute_response_states(VECTORS, tokens, lengths)
        return jax.nn.log_softmax(compute_logits(av.model, hidden))

    def compute_loss(params):
        new, old = map(compute_log_softmax, (reference.with_trainable_params(params), reference))
        logprobs, old_logprobs = (
            jnp.take_along_axis(x, tokens[..., None], -1)[..., 0] for x in (new, old)
        )
        kl = estimate_kl_k3(logprobs, old_logprobs)
        if frozen_inputs.objective.kl == "exact":
            kl = jnp.sum(jnp.exp(new) * (new - old), axis=-1)
        losses = (kl - ADVANTAGES[:, None] * logprobs) * completions.mask
        return jnp.mean(losses.sum(1) / lengths)

    params = first.state.av.params
    corrupted = replace(completions, tokens=jnp.where(completions.mask, tokens, 123))
    loss, _, gradients = policy_gradient_step(frozen_inputs, params, VECTORS, corrupted, ADVANTAGES)
    tiny_models.assert_close((loss, gradients), jax.jit(jax.value_and_grad(compute_loss))(params))


def test_kl_gradient_moves_policy_toward_reference(first, frozen_inputs):
    params, inputs = first.state.av.params, (VECTORS, first.completions, 0 * ADVANTAGES)
    before, _, gradients = policy_gradient_step(frozen_inputs, params, *inputs)
    updated = jax.tree.map(lambda param, gradient: param - 0.01 * gradient, params, gradients)
    assert 0 < policy_gradient_step(frozen_inputs, updated, *inputs)[0] < 0.99 * before
