"""One GRPO step with AR co-training, from sampling to both updates, as one program.

A group that only pads the batch has maximum lengths of 0, and contributes nothing.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from nla_jax.autoencoder.reconstructor import ARPrompts, Reconstructor
from nla_jax.autoencoder.verbalizer import Verbalizer
from nla_jax.inference.generation import Completions, GenerationRequest
from nla_jax.inference.sampling import SamplingParams, make_row_keys
from nla_jax.models.logprobs import compute_token_logprobs, gather_logprobs, map_sequence_chunks
from nla_jax.models.lora import merge_lora
from nla_jax.models.params import Model, Params
from nla_jax.models.sequence_packing import PackedRows
from nla_jax.models.transformer import compute_logits
from nla_jax.planning.microbatching import MicrobatchPlan
from nla_jax.training.gradient_accumulation import Prefixes, accumulate_gradients, map_microbatches
from nla_jax.training.grpo.ar_prompts import ARPromptBuilder
from nla_jax.training.grpo.rewards import KL_ESTIMATORS, ObjectiveConfig, compute_advantages
from nla_jax.training.optimizer import TrainState, compute_gradient_norm
from nla_jax.training.sft import Metrics, compute_ar_gradients, masked_sum


@struct.dataclass
class GRPOState:
    av: TrainState
    ar: TrainState


@struct.dataclass
class GRPOFrozenInputs:
    """The inputs that no step changes. The policy is `reference` with the state's parameters."""

    reference: Verbalizer  # the SFT AV
    ar_without_base: Reconstructor
    prompt_builder: ARPromptBuilder
    objective: ObjectiveConfig = struct.field(pytree_node=False)
    microbatches: MicrobatchPlan = struct.field(pytree_node=False)
    shared_param_names: tuple[str, ...] = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        reference: Verbalizer,
        ar: Reconstructor,
        prompt_builder: ARPromptBuilder,
        objective: ObjectiveConfig,
        microbatches: MicrobatchPlan,
    ) -> "GRPOFrozenInputs":
        """Hold weights that both models share only once, since XLA counts every argument."""
        av_params, ar_params = reference.model.frozen_params, ar.model.frozen_params
        shared = tuple(name for name, value in ar_params.items() if av_params.get(name) is value)
        unshared = {name: value for name, value in ar_params.items() if name not in shared}
        av_model, ar_model = (
            component.model.with_rematerialization(microbatches.rematerialize)
            for component in (reference, ar)
        )
        return cls(
            replace(reference, model=av_model),
            replace(ar, model=replace(ar_model, frozen_params=unshared, trainable_params={})),
            prompt_builder,
            objective,
            microbatches,
            shared,
        )

    @property
    def reconstructor(self) -> Reconstructor:
        model = self.ar_without_base.model
        shared = {
            name: self.reference.model.frozen_params[name] for name in self.shared_param_names
        }
        model = replace(model, frozen_params=model.frozen_params | shared)
        return replace(self.ar_without_base, model=model)


@struct.dataclass
class GRPOBatch:
    vectors: Float[Array, "G D"]
    seeds: Int[Array, "B 2"]
    max_lengths: Int[Array, " B"]


@struct.dataclass
class Rollouts:
    completions: Completions
    prompts: ARPrompts
    closed: Bool[Array, " B"]


StepOutput = tuple[GRPOState, tuple[Metrics, Rollouts]]


def grpo_step(
    state: GRPOState, frozen: GRPOFrozenInputs, batch: GRPOBatch, learning_rates: Float[Array, " 2"]
) -> StepOutput:
    completions = sample_rollouts(state.av.params, frozen, batch)
    rollouts = Rollouts(completions, *frozen.prompt_builder.build_prompts(completions))
    return update_step(state, frozen, batch.vectors, rollouts, learning_rates)


def sample_rollouts(params: Params, frozen: GRPOFrozenInputs, batch: GRPOBatch) -> Completions:
    policy = frozen.reference.with_trainable_params(params)
    metadata, runtime = policy.metadata, policy.model.runtime
    if runtime.gather_to_sample:  # `sampler_gap` measures what merging rounds away
        merged = merge_lora(policy.model, runtime.dtype, fuse=True)
        policy = replace(policy, model=merged.gather_for_decoding())

    def sample(part: GRPOBatch) -> Completions:
        request = GenerationRequest(
            make_row_keys(part.seeds),
            part.max_lengths,
            SamplingParams.create(temperature=1.0),  # any filter would make rollouts off-policy
            metadata.max_new_tokens,
            metadata.stop_ids,
            return_logprobs=True,
        )
        return policy.sample(part.vectors, request)

    return map_microbatches(sample, batch, frozen.microbatches.num_sampling_batches, runtime.mesh)


def update_step(
    state: GRPOState,
    frozen: GRPOFrozenInputs,
    vectors: Float[Array, "G D"],
    rollouts: Rollouts,
    learning_rates: Float[Array, " 2"],
) -> StepOutput:
    """Update both models. One pass of the AR gives its gradient and the AV's rewards."""
    objective, ar, completions = frozen.objective, frozen.reconstructor, rollouts.completions
    # The prefix passes do not depend on the rollouts, and must not hold memory during sampling.
    state, completions = jax.lax.optimization_barrier((state, completions))
    vectors = jnp.repeat(vectors, objective.group_size, axis=0)
    is_rollout = completions.lengths > 0
    num_rollouts = is_rollout.sum()

    prompts = replace(rollouts.prompts, lengths=rollouts.prompts.lengths * is_rollout)
    prompts = prompts.inline_short_prefix(ar.model)
    ar_loss_mask = objective.get_ar_loss_mask(completions, rollouts.closed)
    packing = frozen.microbatches.get_packing_shape(ar.model.runtime.mesh, prompts.tokens.shape[1])
    ar_loss, errors, ar_gradients = compute_ar_gradients(
        ar, state.ar.params, prompts, vectors, ar_loss_mask, packing
    )

    max_new_tokens = frozen.reference.metadata.max_new_tokens
    rewards = objective.compute_rewards(max_new_tokens, errors, completions, rollouts.closed)
    advantages = compute_advantages(rewards, objective.group_size)
    loss, metrics, av_gradients = compute_policy_gradients(
        frozen, state.av.params, vectors, completions, advantages
    )
    metrics |= {
        "loss": loss,
        "ar_loss": ar_loss,
        "reward": masked_sum(rewards, is_rollout) / num_rollouts,
        "closed_rate": rollouts.closed.sum() / num_rollouts,
        "capped_rate": 1 - completions.stopped.sum() / num_rollouts,
        "length": completions.lengths.sum() / num_rollouts,
        "ar_rows": ar_loss_mask.sum(),
        "av_grad_norm": compute_gradient_norm(av_gradients),
        "ar_grad_norm": compute_gradient_norm(ar_gradients),
    }
    is_finite = jnp.isfinite(metrics["av_grad_norm"]) & jnp.isfinite(metrics["ar_grad_norm"])
    state = GRPOState(
        state.av.apply_gradients(av_gradients, learning_rates[0], is_finite),
        state.ar.apply_gradients(ar_gradients, learning_rates[1], is_finite & ar_loss_mask.any()),
    )
    return state, (metrics | {"skipped": ~is_finite}, rollouts)


def compute_policy_gradients(
    frozen: GRPOFrozenInputs,
    params: Params,
    vectors: Float[Array, "B D"],
    completions: Completions,
    advantages: Float[Array, " B"],
) -> tuple[Float[Array, ""], Metrics, Params]:
    """Return the policy's loss, metrics and gradients.

    The loss is the mean over each rollout's tokens, then over all rollouts, failures included.
    """
    reference, objective, lengths = frozen.reference, frozen.objective, completions.lengths
    shift = reference.response_shift
    token_weights = 1 / (jnp.maximum(lengths, 1) * jnp.sum(lengths > 0))
    reference_prefixes = reference.encode_prefix()

    def compute_loss(params: Params, prefixes: Prefixes, rows: PackedRows) -> tuple[Array, Metrics]:
        policy, inputs = (
            reference.with_trainable_params(params),
            (rows, vectors, completions.tokens),
        )
        hidden = policy.compute_packed_states(prefixes, *inputs)
        reference_hidden = reference.compute_packed_states(reference_prefixes, *inputs)
        targets = rows.gather_tokens(completions.tokens, shift)
        if objective.kl == "exact":
            logprobs, kl = _compute_logprobs_and_exact_kl(
                policy.model, reference.model, hidden, reference_hidden, targets
            )
        else:
            logprobs = compute_token_logprobs(policy.model, hidden, targets)
            reference_logprobs = compute_token_logprobs(reference.model, reference_hidden, targets)
            kl = KL_ESTIMATORS[objective.kl](logprobs, reference_logprobs)
        weights, token_advantages = (
            rows.broadcast_slots(rows.gather_sequences(x)) for x in (token_weights, advantages)
        )

        def compute_token_mean(values: Array) -> Array:
            return masked_sum(weights * values, rows.offsets >= shift)

        metrics = {"kl": compute_token_mean(kl), "entropy": -compute_token_mean(logprobs)}
        if completions.logprobs is not None:
            sampled_logprobs = rows.gather_tokens(completions.logprobs, shift)
            metrics["sampler_gap"] = compute_token_mean(jnp.abs(logprobs - sampled_logprobs))
        return compute_token_mean(objective.beta * kl - token_advantages * logprobs), metrics

    max_length = shift + completions.tokens.shape[1]
    packing = frozen.microbatches.get_packing_shape(reference.model.runtime.mesh, max_length)
    return accumulate_gradients(
        compute_loss,
        lambda params: reference.with_trainable_params(params).encode_prefix(),
        params,
        reference.pack_responses(completions.tokens, lengths, packing),
    )


def _compute_logprobs_and_exact_kl(
    policy: Model,
    reference: Model,
    hidden: Float[Array, "B T D"],
    reference_hidden: Float[Array, "B T D"],
    tokens: Int[Array, "B T"],
) -> tuple[Float[Array, "B T"], Float[Array, "B T"]]:
    policy, reference = policy.with_head_gathered(), reference.with_head_gathered()

    def compute_chunk(hidden: Array, reference_hidden: Array, tokens: Array) -> tuple[Array, Array]:
        logits = compute_logits(policy, hidden)
        logprobs = jax.nn.log_softmax(logits)
        reference_logprobs = jax.nn.log_softmax(compute_logits(reference, reference_hidden))
        kl = jnp.sum(jnp.exp(logprobs) * (logprobs - reference_logprobs), axis=-1)
        return gather_logprobs(logits, tokens), kl

    return map_sequence_chunks(policy, compute_chunk, hidden, reference_hidden, tokens)
