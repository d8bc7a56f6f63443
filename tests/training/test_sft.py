from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from nla_jax import InputError, fve, make_mesh
from nla_jax.autoencoder.verbalizer import logprobs_step
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.data.record_store import RecordStore
from nla_jax.models.logprobs import compute_logprobs_with_repeat_margin, gather_logprobs
from nla_jax.models.lora import unfreeze_params
from nla_jax.models.params import LayerSelection
from nla_jax.models.transformer import compute_logits
from nla_jax.training import data_loader
from nla_jax.training.config import AVSFTConfig
from nla_jax.training.data_loader import DataLoader
from nla_jax.training.initialization import fit_head
from nla_jax.training.optimizer import ScheduleConfig
from nla_jax.training.sft_tasks import encode_responses, make_av_sft_task
from nla_jax.training.trainer import run_training
from tests.helpers import tiny_models


def make_task(
    directory, runtime=None, full=False, vectors=None, batch_size=4, microbatch_size=None, **options
):
    tokenizer, av, _ = tiny_models.make_components(directory, runtime)
    if full:
        av = av.with_trainable_params(unfreeze_params(av.model, LayerSelection(4)).trainable_params)
    vectors = tiny_models.make_vectors(12) if vectors is None else vectors
    records = RecordStore.from_arrays(vectors, ["a cat", "the dog", "a mat", "the house"] * 3)
    sampler = tiny_models.make_batch_sampler(
        records, batch_size, av.model.runtime.mesh, microbatch_size
    )
    loader = DataLoader(sampler, partial(encode_responses, tokenizer, av.metadata))
    return make_av_sft_task(
        av, loader, AVSFTConfig(**{"warmup_steps": 0, "learning_rate": 1e-2} | options)
    )


def test_av_task_ends_targets_with_stop_token_and_runs_one_epoch(tiny_model):
    task = make_task(tiny_model("llama"))
    batch, _ = task.inputs(0, None)
    assert (batch.responses[np.arange(4), batch.lengths - 1] == 2).all()
    assert task.num_steps == 3


@pytest.mark.parametrize(("mean_over", "mesh_shape"), [("tokens", (1, 1, 4)), ("rows", (1, 2, 2))])
def test_sharded_microbatched_full_fine_tuning_equals_single_device(
    tiny_model, mean_over, mesh_shape
):
    def run_first_step(runtime, microbatch_size):
        task = make_task(
            tiny_model("qwen2"), runtime, True, None, 5, microbatch_size, mean_over=mean_over
        )
        batch, learning_rate = task.inputs(0, None)
        av = task.frozen_inputs.with_trainable_params(task.state.params)
        logprobs = np.array(logprobs_step(av, batch.vectors, batch.responses, batch.lengths))
        rows = [row[:n] for row, n in zip(logprobs, batch.lengths.tolist(), strict=True) if n]
        expected = np.mean(
            list(map(np.mean, rows)) if mean_over == "rows" else np.concatenate(rows)
        )
        state, metrics = task.jit_step()(task.state, task.frozen_inputs, batch, learning_rate)
        assert (len(rows), float(metrics["loss"])) == (5, pytest.approx(-expected, rel=1e-5))
        return state.optimizer_state, metrics

    tiny_models.assert_close(
        run_first_step(tiny_models.make_runtime(*mesh_shape), 2),
        run_first_step(tiny_models.make_runtime(), None),
    )


def test_excerpts_hold_tokens_that_differ_between_responses(tiny_model):
    task = make_task(tiny_model("llama"), drills_per_step=1, drill_batch_size=12)
    batch, _ = task.inputs(0, None)
    rows = zip(batch.targets.tolist(), batch.lengths.tolist(), strict=True)
    targets = Tokenizer(tiny_model("llama")).decode_all([row[:length] for row, length in rows])
    assert set(targets) == {f"{text}\n" for text in ("a cat", "the dog", "a mat", "the house")}
    assert (np.diff(batch.offsets) == 1).all() and task.num_steps == 2


def test_repeat_margin_raises_logits_of_earlier_tokens_of_same_response(tiny_model):
    model = tiny_models.make_components(tiny_model("gemma3_text"))[1].model
    tokens, hidden = np.array([[5, 9, 5, 7, 9, 8, 4, 9, 5]]), tiny_models.make_vectors(9)[None]
    offsets = np.array([[0, 1, 2, 3, 4, 5, -1, 0, 1]])
    bonus = np.zeros((1, 9, model.config.vocab_size), np.float32)
    for column, (token, offset) in enumerate(zip(tokens[0], offsets[0], strict=True)):
        bonus[0, column, list(set(tokens[0, column - offset : column]) - {token})] = 4

    def compute_expected(states):
        return gather_logprobs(compute_logits(model, states) + bonus, tokens).sum()

    def compute_actual(states):
        return compute_logprobs_with_repeat_margin(model, states, tokens, offsets, 4.0).sum()

    functions = (compute_actual, compute_expected)
    tiny_models.assert_close(*(jax.jit(jax.value_and_grad(f))(hidden) for f in functions))


def test_small_updates_survive_bfloat16_compute(tiny_model):
    runtime = tiny_models.make_runtime(dtype="bfloat16")
    task = make_task(tiny_model("llama"), runtime, True, learning_rate=2e-5)
    before = np.array(task.state.params["up_proj.weight"])
    state, _ = task.jit_step()(task.state, task.frozen_inputs, *task.inputs(0, None))
    assert np.mean(np.asarray(state.params["up_proj.weight"]) != before) > 0.99


def test_non_finite_steps_change_nothing_and_stop_run(tiny_model, tmp_path):
    task = make_task(tiny_model("llama"), vectors=np.full((12, 32), np.nan, np.float32))
    before = jax.tree.map(np.array, task.state)
    state, metrics = task.jit_step()(task.state, task.frozen_inputs, *task.inputs(0, None))
    assert metrics["skipped"]
    tiny_models.assert_identical(state, before)
    with pytest.raises(InputError, match="non-finite"):
        run_training(replace(task, state=state), tmp_path, save_seconds=100)


def test_schedule_warms_up_from_zero_and_decays_to_final_fraction():
    schedule = ScheduleConfig(learning_rate=2.0, warmup_steps=10, final_fraction=0.1)
    last = 0.2 + 1.8 * (1 + np.cos(0.99 * np.pi)) / 2
    learning_rates = schedule.compute_learning_rates(110)
    assert learning_rates[[0, 5, 10, 60, 109]] == pytest.approx([0, 1, 2, 1.1, last])


def test_loader_keeps_rows_longer_than_its_sample_whole(monkeypatch):
    monkeypatch.setattr(data_loader, "NUM_SAMPLE_ROWS", 10)
    texts = ["x" * length for length in [10] * 97 + [9, 8, 50]]
    records = RecordStore.from_arrays(tiny_models.make_vectors(100), texts)
    sampler = tiny_models.make_batch_sampler(records, 4, make_mesh(1, 1))
    loader = DataLoader(sampler, lambda texts: ([], [list(text.encode()) for text in texts]))
    batches = [loader.get_batch(step).tokens for step in range(25)]
    assert {tokens.shape[1] for tokens in batches} == {10, 64}
    assert sum(map(np.count_nonzero, batches)) == sum(map(len, texts))


def test_fit_head_recovers_linear_map_and_shrinks_toward_identity():
    features, rotation = (
        tiny_models.make_vectors(600),
        np.linalg.qr(tiny_models.make_vectors(32, seed=1))[0],
    )
    head = fit_head(features[:500], features[:500] @ rotation.T)
    assert fve(features[500:] @ head.T, features[500:] @ rotation.T) > 0.999
    noisy = features + 0.3 * tiny_models.make_vectors(600, seed=2)
    assert fve(features[500:] @ fit_head(features[:8], noisy[:8]).T, noisy[500:]) > 0.85
