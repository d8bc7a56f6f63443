"""Hooks, and each optimization of the forward pass against the plain computation."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.inference import packing
from nla_jax.inference.activations import extract_activations
from nla_jax.inference.lora_merging import merge_lora_if_safe
from nla_jax.models import attention, logprobs
from nla_jax.models.hooks import EMBEDDING_LAYER, PAD_POSITION, ActivationCapture, ActivationEdit
from nla_jax.models.lora import merge_lora
from nla_jax.models.transformer import compute_logits, encode_prefix, forward
from nla_jax.runtime.platform import PLATFORM_PROFILES, JitFunction
from nla_jax.runtime.sharding import shard_batch
from tests.helpers import tiny_models

TOKENS = np.random.default_rng(0).integers(3, 300, (2, 20))
POSITIONS = np.tile(np.arange(20), (2, 1))
CAPTURE_ALL = ActivationCapture(np.arange(-1, 4), POSITIONS)
run = jax.jit(forward, static_argnames="last_layer")


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_models.add_random_lora(
        PretrainedModel(tiny_model("gemma3_text")).load(tiny_models.make_runtime()), 4
    )


@pytest.fixture(scope="module")
def clean(model):
    return np.asarray(run(model, TOKENS, POSITIONS, capture=CAPTURE_ALL).captured)


@pytest.mark.parametrize("norm_matched", [False, True])
@pytest.mark.parametrize("add", [False, True])
def test_edit_changes_only_its_positions_and_later_ones(model, clean, add, norm_matched):
    vectors = tiny_models.make_vectors(4).reshape(2, 2, -1)
    sites = np.array([[5, 9], [7, PAD_POSITION]])
    for layer in (EMBEDDING_LAYER, 0, 2, 3):
        edit = ActivationEdit(np.int32(layer), sites, vectors, add=add, norm_matched=norm_matched)
        edited = np.asarray(
            run(model, TOKENS, POSITIONS, edits=[edit], capture=CAPTURE_ALL).captured
        )
        expected = clean[layer + 1].copy()
        for row, slot in [(0, 0), (0, 1), (1, 0)]:
            old, new = expected[row, sites[row, slot]], vectors[row, slot]
            new = new * np.linalg.norm(old) / np.linalg.norm(new) if norm_matched else new
            expected[row, sites[row, slot]] = old + new if add else new
        tiny_models.assert_close(edited[layer + 1], expected, 1e-5)
        tiny_models.assert_close(edited[: layer + 1], clean[: layer + 1], 1e-5)
        tiny_models.assert_close(edited[:, :, :5], clean[:, :, :5], 1e-5)
        if layer < 3:
            assert np.abs(edited[-1, :, 10] - clean[-1, :, 10]).max() > 1e-3


def test_hook_sweep_compiles_once(model):
    traces = []

    @jax.jit
    def run_with_hooks(edit, capture):
        traces.append(1)
        return forward(
            model, TOKENS, jnp.asarray(POSITIONS), edits=[edit], capture=capture
        ).captured

    for layer in range(4):
        positions, vectors = np.full((2, 1), layer + 3), tiny_models.make_vectors(2, layer)[:, None]
        captured = run_with_hooks(
            ActivationEdit(np.int32(layer), positions, vectors),
            ActivationCapture(np.array([layer]), positions),
        )
        np.testing.assert_array_equal(captured[0], vectors)
    assert len(traces) == 1


@pytest.mark.parametrize("left", [0, 3, 7])
def test_forward_ignores_padding_on_either_side(model, clean, left):
    sides = [(0, 0), (left, 7 - left)]
    positions = np.pad(POSITIONS, sides, constant_values=PAD_POSITION)
    hidden = run(model, np.pad(TOKENS, sides, constant_values=77), positions).hidden
    tiny_models.assert_close(hidden[:, left : left + 20], clean[-1], 1e-5)


def test_extract_activations_equals_full_pass(model, clean):
    rows, requested = [*TOKENS.tolist(), [5, 6]], [[19, 4], [11], [1]]
    first, second, _ = extract_activations(model, 2, rows, requested)
    tiny_models.assert_close([first, second], [clean[3, 0, [19, 4]], clean[3, 1, [11]]], 1e-5)


def test_packed_texts_do_not_attend_to_each_other(model, clean, monkeypatch):
    rng = np.random.default_rng(1)
    sources, ends = rng.integers(2, size=90), rng.integers(20, size=90)
    requested = [sorted({end, end // 2}) for end in ends.tolist()]
    expected = [
        clean[3, source, columns] for source, columns in zip(sources, requested, strict=True)
    ]
    texts = TOKENS[sources].tolist()
    tiny_models.assert_close(extract_activations(model, 2, texts, requested), expected, 1e-5)
    monkeypatch.setattr(packing, "QUERY_CHUNK", 8)  # as for long texts: one to a row
    tiny_models.assert_close(
        extract_activations(model, 2, texts[:3], requested[:3]), expected[:3], 1e-5
    )


def test_extract_activations_runs_no_later_block(model, clean):
    def poison(name, weight):
        return weight.at[3].set(jnp.nan) if "." in name else weight

    base = {
        name: poison(name, weight) for name, weight in model.frozen_params.items() if name != "norm"
    }
    [activations] = extract_activations(
        replace(model, frozen_params=base), 2, TOKENS[:1].tolist(), [[19]]
    )
    tiny_models.assert_close(activations, clean[3, 0, [19]], 1e-5)


def test_merge_lora_preserves_function(model, clean):
    tiny_models.assert_close(run(merge_lora(model), TOKENS, POSITIONS).hidden, clean[-1], 1e-5)


def test_fused_projections_preserve_function_with_biases_and_partial_adapters(
    tiny_model, monkeypatch
):
    profile = replace(PLATFORM_PROFILES["cpu"], fuse_projections=True)
    monkeypatch.setitem(PLATFORM_PROFILES, "cpu", profile)
    base = PretrainedModel(tiny_model("qwen2")).load(tiny_models.make_runtime())
    adapted = tiny_models.add_random_lora(base, 4)
    params = {name: x for name, x in adapted.trainable_params.items() if name[0] in "kd"}
    adapted = adapted.with_trainable_params(params)
    fused = merge_lora(adapted, fuse=True)
    assert "qkv_proj.weight" in fused.params and "up_proj.weight" not in fused.params
    tiny_models.assert_close(*(run(x, TOKENS, POSITIONS).hidden for x in (fused, adapted)), 1e-5)


def compute_loss_and_gradients(model):
    def compute_loss(trainable_params):
        adapted = model.with_trainable_params(trainable_params)
        hidden = forward(adapted, TOKENS, jnp.asarray(POSITIONS)).hidden
        return logprobs.compute_token_logprobs(adapted, hidden, jnp.asarray(TOKENS)).mean()

    return jax.jit(jax.value_and_grad(compute_loss))(model.trainable_params)


def test_chunking_and_rematerialization_preserve_gradients(model, monkeypatch):
    plain = compute_loss_and_gradients(model)
    monkeypatch.setattr(attention, "QUERY_CHUNK", 8)
    chunk_size = 14 * model.config.vocab_size
    tiny_models.use_profile(monkeypatch, logits_per_chunk=chunk_size, min_rows_per_logit_chunk=1)
    rematerialized = replace(model, runtime=tiny_models.make_runtime(rematerialize=True))
    tiny_models.assert_close(compute_loss_and_gradients(rematerialized), plain)


def test_logprob_gradient_never_holds_all_logits(model):
    vocab, rows, length = 2**16, 8, 1024
    wide = replace(model, config=replace(model.config, vocab_size=vocab))
    wide = replace(
        wide,
        frozen_params=wide.frozen_params
        | {"embed_tokens": jnp.zeros((vocab, tiny_models.HIDDEN_SIZE))},
    )
    tokens = jnp.zeros((rows, length), int)
    gradient = jax.jit(jax.grad(lambda h, m: logprobs.compute_token_logprobs(m, h, tokens).sum()))
    compiled = gradient.lower(jnp.zeros((rows, length, tiny_models.HIDDEN_SIZE)), wide).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * vocab * rows * length / 3


def test_compute_logits_masks_ids_beyond_tokenizer(model, clean):
    probabilities = np.asarray(jax.nn.softmax(compute_logits(model, jnp.asarray(clean[-1]))))
    assert model.config.num_tokens < model.config.vocab_size
    assert (probabilities[..., model.config.num_tokens :] == 0).all()
    assert (probabilities[..., : model.config.num_tokens] > 0).all()


def test_bfloat16_forward_is_near_float32(tiny_model, clean):
    narrow = PretrainedModel(tiny_model("gemma3_text")).load(
        tiny_models.make_runtime(dtype="bfloat16")
    )
    assert narrow.frozen_params["q_proj.weight"].dtype == jnp.bfloat16
    # Eight bits of mantissa, through four blocks.
    tiny_models.assert_close(
        run(tiny_models.add_random_lora(narrow, 4), TOKENS, POSITIONS).hidden, clean[-1], 0.05
    )


def test_bfloat16_gradients_use_bfloat16_matmuls_and_are_near_float32(tiny_model, model):
    def compute_loss(trainable_params, model):
        adapted = model.with_trainable_params(trainable_params)
        hidden = forward(adapted, TOKENS, jnp.asarray(POSITIONS)).hidden
        return logprobs.compute_token_logprobs(adapted, hidden, jnp.asarray(TOKENS)).mean()

    narrow = PretrainedModel(tiny_model("gemma3_text")).load(
        tiny_models.make_runtime(dtype="bfloat16")
    )
    narrow, gradient = tiny_models.add_random_lora(narrow, 4), JitFunction(jax.grad(compute_loss))
    # Rounded forward and backward, through four blocks.
    tiny_models.assert_close(
        gradient(narrow.trainable_params, narrow), compute_loss_and_gradients(model)[1], 0.15
    )
    matmuls = re.findall(
        "dot_general.*", gradient.get_jitted().lower(narrow.trainable_params, narrow).as_text()
    )
    assert matmuls and all(line.count("xbf16>") == 2 for line in matmuls)


def test_narrow_matmul_outputs_keep_gradients_near_float32(tiny_model, model, monkeypatch):
    tiny_models.use_profile(monkeypatch, narrow_matmul_outputs=True)
    runtime = tiny_models.make_runtime(dtype="bfloat16")
    narrow = tiny_models.add_random_lora(
        PretrainedModel(tiny_model("gemma3_text")).load(runtime), 4
    )
    # The same tolerance as with float32 outputs.
    tiny_models.assert_close(*map(compute_loss_and_gradients, (narrow, model)), 0.15)


def test_shared_prefix_needs_no_all_gather(tiny_model):
    sharded = PretrainedModel(tiny_model("llama")).load(tiny_models.make_runtime(data=4))
    batch = shard_batch(
        (np.tile(TOKENS, (4, 1)), np.tile(POSITIONS + 5, (4, 1))), sharded.runtime.mesh
    )

    def run_continuation(model, tokens, positions):
        return forward(
            model, tokens, positions, prefixes=encode_prefix(model, TOKENS[0, :5])
        ).hidden

    assert "all-gather" not in jax.jit(run_continuation).lower(sharded, *batch).compile().as_text()


def test_merge_lora_if_safe_keeps_adapters_that_would_round_away(tiny_model):
    narrow = PretrainedModel(tiny_model("llama")).load(tiny_models.make_runtime(dtype="bfloat16"))
    adapted = tiny_models.add_random_lora(narrow, 4)
    assert not merge_lora_if_safe(adapted).trainable_params
    weak = replace(adapted, lora_scale=1e-3)
    assert merge_lora_if_safe(weak) is weak
