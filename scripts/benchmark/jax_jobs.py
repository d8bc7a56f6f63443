"""The nla_jax trials: its public calls and commands, and the steps that `nla train` runs."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import jax
import numpy as np

from benchmark import workload as settings
from benchmark.regression import make_paired_vectors
from benchmark.roofline import ModelSizes
from benchmark.workload import Trial, Workload, get_paragraphs, run_python
from nla_jax import NLA, optimize
from nla_jax.analysis import pca
from nla_jax.analysis.paired_data import RegressionData
from nla_jax.analysis.ridge import PENALTIES, fit_ridge
from nla_jax.data.activations import LENGTH_COLUMN, get_vectors
from nla_jax.data.corpus import Document
from nla_jax.data.extraction import ExtractionConfig, Extractor
from nla_jax.data.record_store import RecordStore
from nla_jax.inference.batching import pad_rows, pad_to
from nla_jax.models.lora import unfreeze_params
from nla_jax.models.params import LayerSelection
from nla_jax.planning.hardware import Hardware
from nla_jax.runtime.sharding import shard_batch
from nla_jax.studies.interventions.span_editing import SpanStudy
from nla_jax.studies.runner import make_study
from nla_jax.training.config import TrainingConfig
from nla_jax.training.data_loader import BatchSampler, DataLoader
from nla_jax.training.grpo.task import make_grpo_task
from nla_jax.training.planner import plan_parallelism
from nla_jax.training.sft_tasks import make_ar_sft_task, make_av_sft_task
from nla_jax.training.trainer import TrainTask

NUM_EVALUATION_ROWS = 1000


def make_explain_trial(workload: Workload) -> Trial:
    nla, sizes = _load_nla(workload)
    run = partial(nla.explain, workload.vectors, 0.0, workload.lengths)

    def warm_up() -> dict[str, float]:
        tokens, lengths = pad_rows([x.token_ids for x in run()], max(workload.lengths))
        assert lengths.tolist() == workload.lengths
        workload.save_outputs(responses=tokens)
        return {"greedy_agreement": 1.0}

    count_flops = partial(_count_av_flops, sizes, workload)
    bytes_read = sizes.count_decoding_bytes(max(workload.lengths))
    return Trial(warm_up, run, sizes.dtype, count_flops, bytes_read)


def make_extract_trial(workload: Workload) -> Trial:
    nla, sizes = _load_nla(workload)
    config = ExtractionConfig(min_position=8)
    extractor = Extractor(nla.base_model, nla.runtime, nla.layer, config, 0)
    documents = [Document(str(index), text) for index, text in enumerate(workload.texts)]

    def run() -> list[Any]:
        return list(extractor.make_chunks(documents))

    def warm_up() -> dict[str, float]:
        tables = run()
        ends = np.concatenate([table[LENGTH_COLUMN].to_numpy() for table in tables])
        vectors = np.concatenate(list(map(get_vectors, tables)))
        workload.save_outputs(vectors=vectors, ends=ends.reshape(len(documents), -1))
        return {"cosine": 1.0}

    def count_flops() -> float:
        return sizes.count_ar_flops(int(workload.load_outputs()["ends"].max(1).sum()))

    return Trial(warm_up, run, sizes.dtype, count_flops)


def make_reconstruct_trial(workload: Workload) -> Trial:
    nla, sizes = _load_nla(workload)
    run = partial(nla.reconstruct, workload.texts)

    def warm_up() -> dict[str, float]:
        workload.save_outputs(vectors=run())
        return {"cosine": 1.0}

    count_flops = partial(sizes.count_ar_flops, _count_text_tokens(nla, workload))
    return Trial(warm_up, run, sizes.dtype, count_flops)


def make_gcg_trial(workload: Workload) -> Trial:
    (nla, sizes), case = _load_nla(workload), workload.case
    length, rows = case.length_range[1], list[dict[str, Any]]()
    passages = [" ".join(get_paragraphs()[i :: case.num_rows][:8]) for i in range(case.num_rows)]
    texts = nla.tokenizer.decode_all([ids[:length] for ids in nla.tokenizer.encode_all(passages)])
    vectors = np.array([nla.activations(text)[-1] for text in texts])
    options: dict[str, Any] = {"steps": case.steps, "variance": settings.VARIANCE}
    run = partial(optimize, nla, vectors, texts, beta=workload.beta, controls=False, **options)

    def warm_up() -> dict[str, float]:
        rows.extend(run().rows)
        assert case.model or any(row["edits"] for row in rows), "no swap was accepted"
        optimized = [row["optimized"] for row in rows]
        workload.save_outputs(vectors=vectors, texts=texts, optimized=optimized)
        return {key: sum(row[key] for row in rows) for key in ("loss_before", "loss_after")}

    def count_flops() -> float:
        """A gradient takes two passes, and a candidate's suffix half of one on average."""
        num_steps = case.steps * len(rows)
        flops = sizes.count_ar_flops(num_steps * (2 + settings.NUM_CANDIDATES / 2) * length)
        if workload.beta:
            num_passes = 2 * num_steps + sum(row["av_passes"] for row in rows) / 2
            flops += sizes.count_av_flops(0, num_passes * length)
        return flops

    return Trial(warm_up, run, sizes.dtype, count_flops)


def _make_study_trial(name: str, workload: Workload) -> Trial:
    """Time `nla study` without its report, which takes the same time at any size."""
    (nla, sizes), study = _load_nla(workload), make_study(name, None, {})
    assert isinstance(study, SpanStudy)
    trials = study.make_trials()[: workload.case.num_rows]
    run = partial(study.run_trials, nla, trials)

    def warm_up() -> dict[str, float]:
        rows = zip(*study.encode_trials(nla, trials), run(), strict=True)
        workload.save_outputs(trials=json.dumps(list(rows)))
        return {"greedy_agreement": 1.0}

    return Trial(warm_up, run, sizes.dtype)


def make_ridge_trial(workload: Workload) -> Trial:
    vectors = make_paired_vectors(workload.case.num_rows, workload.case.regression_sizes)

    def warm_up() -> dict[str, float]:
        data = RegressionData.split(*vectors)
        fit = fit_ridge(data)
        mean_eigenvalue = np.square(data.inputs).sum() / min(data.inputs.shape)
        penalties = mean_eigenvalue * np.array(PENALTIES)
        workload.save_outputs(penalty=fit.settings["penalty"], penalties=penalties)
        return {"fve": fit.validation_fve}

    def run() -> object:
        return fit_ridge(RegressionData.split(*vectors)).predict(vectors[0][:1])

    return Trial(warm_up, run, "float32")


def make_capacity_trial(workload: Workload) -> Trial:
    """It has no warm-up, so its time includes compilation."""
    num_rows = workload.case.num_rows + NUM_EVALUATION_ROWS
    vectors = make_paired_vectors(num_rows, workload.case.regression_sizes)[0]
    run = partial(pca.capacity, vectors[NUM_EVALUATION_ROWS:], vectors[:NUM_EVALUATION_ROWS])
    return Trial(dict, run, "float32")


def make_command_trial(workload: Workload) -> Trial:
    """The warm-up fills the compilation cache."""
    nla, sizes = _load_nla(workload)
    text = nla.tokenizer.decode(nla.tokenizer.encode(workload.texts[0])[: workload.case.num_rows])
    options = ("--text", text, "--dtype", sizes.dtype, "--json")
    run = partial(run_python, "-m", "nla_jax.cli", "explain", workload.directory, *options)

    def warm_up() -> dict[str, float]:
        workload.save_outputs(text=text)
        return {"mse": np.mean([row["mse"] for row in json.loads(run())["rows"]])}

    return Trial(warm_up, run, sizes.dtype, uses_subprocess=True)


def make_help_trial(workload: Workload) -> Trial:
    return Trial(dict, partial(run_python, "-m", "nla_jax.cli", "--help"), "float32")


def make_av_sft_trial(workload: Workload) -> Trial:
    nla, sizes = _load_nla(workload)
    records = RecordStore.from_arrays(workload.vectors, list(map(json.dumps, workload.responses)))
    config, sampler = _plan_stage(nla, workload, "av_sft", records)
    loader = DataLoader(sampler, lambda texts: ([], list(map(json.loads, texts))))
    task = make_av_sft_task(nla.load_verbalizer(), loader, config.av_sft)
    return _make_sft_trial(task, sizes.dtype, _count_av_flops(sizes, workload, trains=True))


def make_ar_sft_trial(workload: Workload) -> Trial:
    nla, sizes = _load_nla(workload)
    records = RecordStore.from_arrays(workload.vectors, workload.texts)
    config, sampler = _plan_stage(nla, workload, "ar_sft", records)
    ar = nla.load_reconstructor()
    loader = DataLoader(sampler, partial(ar.encode, nla.tokenizer))
    flops = sizes.count_ar_flops(_count_text_tokens(nla, workload), trains=True)
    return _make_sft_trial(make_ar_sft_task(ar, loader, config.ar_sft), sizes.dtype, flops)


def make_grpo_trial(workload: Workload, is_full: bool = False) -> Trial:
    (nla, sizes), case = _load_nla(workload), workload.case
    records = RecordStore.from_arrays(workload.vectors)
    config, sampler = _plan_stage(nla, workload, "rl", records, is_full)
    av, ar = nla.load_verbalizer(), nla.load_reconstructor()
    av = replace(av, metadata=av.metadata.replace(max_new_tokens=case.max_new_tokens))
    if is_full:
        sizes = replace(sizes, lora_rank=0)
        av_layers = LayerSelection(av.model.config.num_hidden_layers)
        av = replace(av, model=unfreeze_params(av.model, av_layers))
        ar_layers = LayerSelection(nla.layer + 1, False, False)
        ar = replace(ar, model=unfreeze_params(ar.model, ar_layers))
        nla.base_model.release()
    param_name = "k_proj.weight" if is_full else "k_proj.lora_b"
    initial_values = [np.array(x.model.trainable_params[param_name]) for x in (av, ar)]
    task = make_grpo_task(av, ar, nla.tokenizer, sampler, config.rl, seed=0)
    num_padded = sampler.microbatches.padded_batch_size * case.group_size
    max_lengths = shard_batch(
        pad_to(np.array(workload.lengths, np.int32), num_padded), sampler.mesh
    )

    def get_inputs(step: int, state: Any) -> tuple[Any, ...]:
        batch, learning_rates = task.inputs(step, state)
        return replace(batch, max_lengths=max_lengths), learning_rates

    run_step = _make_step_runner(replace(task, inputs=get_inputs))

    def warm_up() -> dict[str, float]:
        state, (metrics, rollouts) = run_step()
        completions, prompts = jax.device_get((rollouts.completions, rollouts.prompts))
        assert completions.lengths[: case.num_rows].tolist() == workload.lengths
        for initial, trained in zip(initial_values, (state.av, state.ar), strict=True):
            assert (initial != trained.params[param_name]).any(), "the weights did not change"
        # The baseline learns from these rollouts, since its random numbers differ.
        ar_tokens = np.hstack([np.tile(prompts.prefix, (num_padded, 1)), prompts.tokens])
        workload.save_outputs(
            vectors=sampler.read_batch(0)[0][: case.num_vectors],
            responses=completions.tokens[: case.num_rows],
            ar_tokens=ar_tokens[: case.num_rows],
            ar_lengths=prompts.lengths[: case.num_rows] + len(prompts.prefix),
        )
        return {name: float(metrics[name]) for name in ("ar_loss", "av_grad_norm", "ar_grad_norm")}

    flops = (
        2 * _count_av_flops(sizes, workload)  # sampling, and the reference
        + _count_av_flops(sizes, workload, trains=True)
        + sizes.count_ar_flops(sum(workload.lengths), trains=True)
    )
    bytes_read = sizes.count_decoding_bytes(max(workload.lengths))
    return Trial(warm_up, run_step, sizes.dtype, lambda: flops, bytes_read)


make_gcg_beta0_trial = make_gcg_trial
make_grpo_cap_trial = make_grpo_trial
make_grpo_full_trial = partial(make_grpo_trial, is_full=True)
make_donor_sweep_trial = partial(_make_study_trial, "donor-sweep")
make_redirect_trial = partial(_make_study_trial, "redirect")


def _load_nla(workload: Workload) -> tuple[NLA, ModelSizes]:
    nla = NLA.load(workload.directory, dtype=workload.case.dtype)
    config, rank = nla.base_model.config, workload.case.lora_rank
    return nla, ModelSizes(config, nla.layer, nla.runtime.dtype, rank)


def _plan_stage(
    nla: NLA, workload: Workload, stage: str, records: RecordStore, is_full: bool = False
) -> tuple[TrainingConfig, BatchSampler]:
    """Return a run's config for this batch, and a sampler with the planned micro-batches."""
    case, rate, mesh = workload.case, settings.LEARNING_RATE, nla.runtime.mesh
    lora = None if is_full else {"rank": case.lora_rank}
    sft = {"steps": 1000, "warmup_steps": 0, "learning_rate": rate, "batch_size": len(records)}
    rl = {
        "prompts_per_step": case.num_vectors,
        "group_size": max(2, case.group_size),
        "require_tags": False,
        "length_penalty": 0,
        "av_learning_rate": rate,
        "ar_learning_rate": rate,
    }
    values = {
        "model": nla.base_model.name,
        "layer": nla.layer,
        "dtype": nla.runtime.dtype,
        "mesh": dict(mesh.shape),
        "av": {"lora": lora, "max_new_tokens": case.max_new_tokens},
        "ar": {"lora": lora},
    }
    config = TrainingConfig.parse(values | {"av_sft": sft, "ar_sft": sft, "rl": rl}, case.name)
    plan = plan_parallelism(config, nla.base_model.config, Hardware.from_devices())
    return config, BatchSampler(records, len(records), plan.stages[stage].microbatches, 0, mesh)


def _make_sft_trial(task: TrainTask, dtype: str, flops: float) -> Trial:
    run_step, initial = _make_step_runner(task), np.array(task.state.params["up_proj.lora_b"])

    def warm_up() -> dict[str, float]:
        state, metrics = run_step()
        assert (initial != state.params["up_proj.lora_b"]).any(), "the weights did not change"
        return {name: float(metrics[name]) for name in ("loss", "grad_norm")}

    return Trial(warm_up, run_step, dtype, lambda: flops)


def _make_step_runner(task: TrainTask) -> Callable[[], tuple[Any, Any]]:
    train_step, state, steps = task.jit_step(), task.state, count()

    def run_step() -> tuple[Any, Any]:
        nonlocal state
        state, output = train_step(state, task.frozen_inputs, *task.inputs(next(steps), state))
        return jax.block_until_ready((state, output))

    return run_step


def _count_av_flops(sizes: ModelSizes, workload: Workload, trains: bool = False) -> float:
    num_suffix_tokens = (workload.case.num_vectors - 1) * settings.PROMPT_SUFFIX_LENGTH
    num_prompt_tokens = settings.PROMPT_LENGTH + num_suffix_tokens
    return sizes.count_av_flops(num_prompt_tokens, sum(workload.lengths), trains)


def _count_text_tokens(nla: NLA, workload: Workload) -> int:
    return sum(map(len, nla.tokenizer.encode_all(workload.texts)))
