"""The AV and the AR against plain passes over whole sequences, including gradients."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nla_jax.autoencoder.metrics import compute_squared_error
from nla_jax.autoencoder.reconstructor import ARPrompts, reconstruct_vectors
from nla_jax.checkpoints.metadata import Injection
from nla_jax.inference.batching import pad_rows
from nla_jax.inference.generation import GenerationRequest
from nla_jax.inference.sampling import SamplingParams, make_row_keys, make_row_seeds
from nla_jax.models.hooks import EMBEDDING_LAYER, ActivationEdit
from nla_jax.models.logprobs import compute_token_logprobs
from nla_jax.models.params import VALUE_HEAD
from nla_jax.models.sequence_packing import PackingShape
from nla_jax.models.transformer import compute_logits, forward
from nla_jax.training.sft import ARBatch, AVBatch, compute_ar_gradients
from tests.helpers import tiny_models

RESPONSES = np.random.default_rng(0).integers(3, 300, (6, 9))
LENGTHS = np.array([9, 1, 5, 0, 8, 2])
MASK = np.arange(9) < LENGTHS[:, None]
VECTORS = tiny_models.make_vectors(6)
REPLACE = Injection(mode="replace", scale=7.0)


@pytest.fixture(autouse=True)
def share_every_prefix(monkeypatch):
    """Batches this small would otherwise repeat their prefixes, as in the other tests."""
    tiny_models.use_profile(monkeypatch, tokens_per_weight_read=0)


def compute_plain_states(av, vectors, responses):
    prompt, marker = av.metadata.prompt_ids, av.metadata.marker_position
    tokens = jnp.concatenate([jnp.tile(jnp.array(prompt), (len(responses), 1)), responses], axis=1)
    vectors = jnp.repeat(vectors, len(responses) // len(vectors), axis=0)[:, None]
    markers = jnp.full((len(tokens), 1), marker)
    edit = ActivationEdit(1, markers, vectors, add=True, norm_matched=True)
    if av.metadata.injection.mode == "replace":
        scaled = 7.0 * vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)
        edit = ActivationEdit(EMBEDDING_LAYER, markers, scaled)
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return forward(av.model, tokens, positions, edits=[edit]).hidden[:, len(prompt) - 1 : -1]


@pytest.mark.parametrize(
    ("family", "injection", "options", "packing"),
    [
        ("gemma3_text", REPLACE, {}, PackingShape(1, 30, 4)),
        ("gemma3_text", None, {"rematerialize": True}, PackingShape(2, 48, 3)),
        ("qwen2", None, {"attention": "cudnn"}, PackingShape(1, 41, 2)),
    ],
)
def test_packed_av_gradients_equal_plain_pass(tiny_model, family, injection, options, packing):
    if "attention" in options and jax.default_backend() != "cpu":
        pytest.skip("only a CPU simulates cuDNN's call in float32")
    _, av, _ = tiny_models.make_components(
        tiny_model(family), tiny_models.make_runtime(**options), injection
    )
    _, plain_av, _ = tiny_models.make_components(tiny_model(family), injection=injection)
    responses, marker = RESPONSES.copy(), av.metadata.marker_position
    responses[0, 2:5] = av.metadata.prompt_ids[
        marker - 1 : marker + 2
    ]  # only the first is injected

    def compute_plain_loss(params):
        model = plain_av.with_trainable_params(params)
        hidden = compute_plain_states(model, VECTORS, responses)
        return -jnp.sum(compute_token_logprobs(model.model, hidden, responses) * MASK) / MASK.sum()

    params, batch = av.model.trainable_params, AVBatch(VECTORS, responses, LENGTHS, packing)
    metrics, gradients = jax.jit(AVBatch.compute_gradients)(batch, av, params)
    expected = jax.jit(jax.value_and_grad(compute_plain_loss))(params)
    tiny_models.assert_close((metrics["loss"], gradients), expected)


def test_av_response_states_equal_plain_pass(tiny_model):
    _, av, _ = tiny_models.make_components(tiny_model("gemma3_text"))
    actual = jax.jit(type(av).compute_response_states)(av, VECTORS, RESPONSES, LENGTHS)
    expected = jax.jit(compute_plain_states)(av, VECTORS, RESPONSES)
    tiny_models.assert_close(actual[MASK], expected[MASK])


@pytest.mark.parametrize(("injection", "num_rows"), [(None, 8), (REPLACE, 8), (None, 1)])
def test_av_greedy_samples_match_plain_pass(tiny_model, injection, num_rows):
    _, av, _ = tiny_models.make_components(tiny_model("gemma3_text"), injection=injection)

    @jax.jit
    def sample_and_score(av, vectors):
        keys, greedy = make_row_keys(make_row_seeds(0, num_rows)), SamplingParams.create(0.0)
        request = GenerationRequest(keys, jnp.full(num_rows, 12), greedy, 12, av.metadata.stop_ids)
        completions = av.sample(vectors, request)
        hidden = compute_plain_states(av, vectors, completions.tokens)
        return completions, compute_logits(av.model, hidden).argmax(-1)

    completions, likeliest = sample_and_score(av, VECTORS[: min(4, num_rows)])
    np.testing.assert_array_equal(completions.tokens, likeliest * completions.mask)
    assert num_rows == 1 or len(set(map(tuple, completions.to_lists()))) > 1


def test_av_excerpt_of_whole_response_equals_plain_pass(tiny_model):
    _, av, _ = tiny_models.make_components(tiny_model("llama"))
    ids = av.metadata.prompt_ids[: av.metadata.marker_position + 1]
    av = av.replace(metadata=av.metadata.replace(prompt_ids=ids))
    offsets = np.indices(RESPONSES[:, :-1].shape)[1]
    actual = av.compute_excerpt_states(VECTORS, RESPONSES[:, :-1], offsets, offsets[:, -1] + 1)
    tiny_models.assert_close(actual, compute_plain_states(av, VECTORS, RESPONSES)[:, 1:])


@pytest.mark.parametrize("template", ["the cat: <text>{explanation}</text> <s>", "{explanation}"])
def test_packed_ar_predictions_and_gradients_equal_plain_pass(tiny_model, template):
    tokenizer, _, ar = tiny_models.make_components(tiny_model("gemma3_text"), ar_template=template)
    texts, vectors = (
        ["a dog {0} sat on the mat and then slept under the old red house", ">>", " "],
        VECTORS[:3],
    )
    full_prompts = [
        tokenizer.encode(template.replace("{explanation}", text), bos=True) for text in texts
    ]
    prefix, rows = ar.encode(tokenizer, [*texts[:2], ""])
    assert [prefix + row for row in rows] == full_prompts
    tokens, lengths = pad_rows(full_prompts, max(map(len, full_prompts)))

    def compute_plain_loss(params):
        model, positions = ar.model.with_trainable_params(params), jnp.indices(tokens.shape)[1]
        hidden = forward(model, tokens, positions, last_layer=ar.layer).hidden[
            np.arange(3), lengths - 1
        ]
        hidden *= tiny_models.HIDDEN_SIZE**0.5 / jnp.linalg.norm(hidden, axis=-1, keepdims=True)
        predictions = jnp.matmul(hidden, params[VALUE_HEAD].T, precision="highest")
        errors = compute_squared_error(predictions, vectors)
        return errors[:2].mean(), (errors, predictions)

    params = ar.model.trainable_params
    (loss, (errors, predictions)), gradients = jax.jit(
        jax.value_and_grad(compute_plain_loss, has_aux=True)
    )(params)
    prompts = ARPrompts(np.array(prefix, np.int32), *pad_rows(rows, 40))
    actual = jax.jit(compute_ar_gradients, static_argnums=5)(
        ar, params, prompts, vectors, np.arange(3) < 2, PackingShape(1, 40, 2)
    )
    tiny_models.assert_close(actual, (loss, errors, gradients))
    tiny_models.assert_close(reconstruct_vectors(ar, prefix, rows), predictions)
    tiny_models.assert_close(reconstruct_vectors(ar, prefix, rows[:1]), predictions[:1])


def list_lowered_matmuls(dtype, directory):
    _, _, ar = tiny_models.make_components(directory, tiny_models.make_runtime(dtype=dtype))
    prompts = ARPrompts(np.ones(2, np.int32), *pad_rows([[5, 6, 7]], 4))
    compute_loss = jax.jit(
        lambda batch, ar: batch.compute_gradients(ar, ar.model.trainable_params)[0]
    )
    lowered = compute_loss.lower(ARBatch(VECTORS[:1], prompts, PackingShape(1, 8, 2)), ar)
    return re.findall(r"stablehlo\.dot_general.*", lowered.as_text())


def test_float32_and_ar_head_use_highest_precision(tiny_model):
    highest = "precision = [HIGHEST, HIGHEST]"
    float32_matmuls = list_lowered_matmuls("float32", tiny_model("llama"))
    assert float32_matmuls and all(highest in line for line in float32_matmuls)
    [head] = [x for x in list_lowered_matmuls("bfloat16", tiny_model("llama")) if "xbf16" not in x]
    assert highest in head and "tensor<32x32xf32>" in head
