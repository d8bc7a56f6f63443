"""kitft and EasyNLA checkpoints give the outputs that those projects' own code computed."""

import json
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from nla_jax import mse
from nla_jax.autoencoder.reconstructor import ARPrompts
from nla_jax.autoencoder.verbalizer import logprobs_step
from nla_jax.data.activations import get_vectors
from nla_jax.data.dataset_files import DatasetFile
from nla_jax.inference.activations import extract_activations, extract_last_token_outputs
from nla_jax.inference.batching import pad_rows
from nla_jax.inference.generation import Completions
from nla_jax.models.sequence_packing import PackingShape
from nla_jax.planning.microbatching import MicrobatchPlan
from nla_jax.training.grpo.rewards import ObjectiveConfig
from nla_jax.training.grpo.step import GRPOFrozenInputs, GRPOState, Rollouts, update_step
from nla_jax.training.optimizer import TrainState
from nla_jax.training.sft import ARBatch, AVBatch, sft_step
from nla_jax.training.sft_tasks import encode_responses
from tests.helpers.checkpoint_files import load_nla
from tests.helpers.cli import PYTORCH_CHECKPOINTS

PACKING = PackingShape(num_rows=2, row_length=192, num_slots=4)
# Each GRPO metric's name in the expected outputs.
GRPO_METRIC_NAMES = {
    "loss": "loss",
    "av_grad_norm": "grad_norm",
    "kl": "kl_mean",
    "ar_loss": "ar_loss",
    "ar_grad_norm": "ar_grad_norm",
}


def read_expected(reference, name):
    return json.loads((reference / f"{name}.json").read_text())


def load_reference_nla(reference, **paths):
    return load_nla(**{key: reference / path for key, path in paths.items()})


def transpose_rows(rows):
    return {key: [row[key] for row in rows] for key in rows[0]}


@pytest.mark.parametrize("name", PYTORCH_CHECKPOINTS)
def test_inference_matches_reference(reference, name):
    expected = read_expected(reference, name)
    nla = load_reference_nla(reference, av=expected["av"], ar=expected["ar"], base=expected["base"])
    cases = transpose_rows(expected["cases"])
    assert nla.layer == expected["layer"]
    assert list(nla.description.av.prompt_ids) == expected["av_prompt_ids"]
    assert set(nla.description.av.stop_ids) == set(expected["stop_ids"])

    assert list(map(nla.token_ids, cases["text"])) == cases["input_ids"]
    extract = partial(extract_activations, nla.base, nla.layer)
    activations = extract_last_token_outputs(extract, cases["input_ids"])
    np.testing.assert_allclose(activations, cases["activation"], atol=1e-3)

    explanations = nla.explain(cases["activation"], 0.0, 24)
    assert [explanation.token_ids for explanation in explanations] == cases["greedy_ids"]
    responses, lengths = pad_rows(cases["greedy_ids"], 24)
    # The reference does not mask the logits of ids that the tokenizer lacks.
    model = nla.verbalizer.model
    unmasked = replace(model, config=replace(model.config, num_tokens=None))
    logprobs = logprobs_step(
        replace(nla.verbalizer, model=unmasked), np.float32(cases["activation"]), responses, lengths
    )
    for actual_row, expected_row in zip(logprobs, cases["greedy_logprobs"], strict=True):
        np.testing.assert_allclose(actual_row[: len(expected_row)], expected_row, atol=1e-3)

    prefix, rows = nla.reconstructor.encode(nla.tokenizer, cases["explanation"])
    assert [prefix + row for row in rows] == cases["ar_input_ids"]
    predicted = nla.reconstruct(cases["explanation"])
    np.testing.assert_allclose(predicted, cases["reconstruction"], atol=1e-3)
    np.testing.assert_allclose(mse(predicted, cases["activation"]), cases["mse"], atol=1e-3)


@pytest.mark.parametrize("role", ["av", "ar"])
@pytest.mark.parametrize(
    ("family", "kind"), [("qwen3", "lora"), ("qwen3", "full"), ("gemma3_wrapper", "lora")]
)
def test_sft_loss_and_gradient_norm_match_reference(reference, family, kind, role):
    expected = read_expected(reference, f"easynla/{family}/sft_expected")[f"{role}_{kind}"]
    nla = load_reference_nla(reference, **{role: expected["checkpoint"]})
    dataset = DatasetFile(reference / expected["data"])
    table = dataset.rows[:].take(expected["rows"])
    texts = dataset.get_explanations(table, 0)
    vectors = get_vectors(table)
    if role == "av":
        component = nla.load_verbalizer(trainable=True)
        _, rows = encode_responses(nla.tokenizer, component.metadata, texts)
        # EasyNLA ends a target with the tokenizer's EOS, which is not Gemma's end-of-turn token.
        rows = [[*row[:-1], nla.tokenizer.eos_id] for row in rows]
        prefix = component.metadata.prompt_ids
        batch = AVBatch(vectors, *pad_rows(rows, 48), PACKING)
    else:
        component = nla.load_reconstructor(trainable=True)
        prefix, rows = component.encode(nla.tokenizer, texts)
        batch = ARBatch(vectors, ARPrompts(np.array(prefix), *pad_rows(rows, 48)), PACKING)
    assert [[*prefix, *row] for row in rows] == expected["input_ids"]
    state = TrainState.create(component.model.trainable_params, nla.runtime.mesh)
    _, metrics = jax.jit(sft_step)(state, component, batch, 0.0)
    assert float(metrics["loss"]) == pytest.approx(expected["loss"], rel=1e-3)
    assert float(metrics["grad_norm"]) == pytest.approx(expected["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("kl", ["k3", "exact"])
def test_grpo_loss_and_gradient_norms_match_reference(reference, kl):
    expected = read_expected(reference, "easynla/qwen3/grpo_expected")
    base = expected["base"]
    nla = load_reference_nla(reference, av=expected["policy"], ar=expected["ar"], base=base)
    sft_av = load_reference_nla(reference, av=expected["reference"], base=base).load_verbalizer()
    columns = transpose_rows(expected["rollouts"])
    completions = Completions(*pad_rows(columns["response_ids"], 64), ~np.array(columns["capped"]))
    # EasyNLA computes rewards from re-tokenized text.
    texts = [text or "" for text in columns["explanation"]]
    prefix, rows = nla.reconstructor.encode(nla.tokenizer, texts)
    closed = np.array([text is not None for text in columns["explanation"]])
    rollouts = Rollouts(completions, ARPrompts(np.array(prefix), *pad_rows(rows, 64)), closed)
    objective = ObjectiveConfig(
        group_size=4, kl=kl, length_threshold=expected["settings"]["length_threshold"]
    )
    av = nla.load_verbalizer()
    ar = nla.load_reconstructor()
    state = GRPOState(
        TrainState.create(av.model.trainable_params, nla.runtime.mesh),
        TrainState.create(ar.model.trainable_params, nla.runtime.mesh),
    )
    microbatches = MicrobatchPlan.create(len(expected["vectors"]), 1, group_size=4)
    frozen_inputs = GRPOFrozenInputs.create(sft_av, ar, None, objective, microbatches)

    _, (metrics, _) = jax.jit(update_step)(
        state, frozen_inputs, np.array(expected["vectors"], np.float32), rollouts, np.zeros(2)
    )

    if kl == "exact":
        expected |= expected["exact_kl"]
    for name, expected_name in GRPO_METRIC_NAMES.items():
        assert float(metrics[name]) == pytest.approx(expected[expected_name], rel=1e-3), name
    assert float(metrics["reward"]) == pytest.approx(np.mean(columns["reward"]), rel=1e-4)
