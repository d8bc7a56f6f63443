"""Plan a config's training stages, and build the report of `nla plan`."""

from dataclasses import dataclass, replace
from typing import Any

from nla_jax.arithmetic import ceil_divide
from nla_jax.models.config import ModelConfig
from nla_jax.models.lora import get_lora_shapes
from nla_jax.models.params import VALUE_HEAD, LayerSelection, count_params, get_param_shapes
from nla_jax.planning.cost_model import ComponentSpec, CostModel, Shapes, StageWorkload
from nla_jax.planning.gcg_cost import plan_search
from nla_jax.planning.hardware import Hardware
from nla_jax.planning.mesh_search import (
    USABLE_MEMORY_FRACTION,
    BatchLimits,
    ParallelismPlan,
    choose_parallelism,
    fits_in_memory,
)
from nla_jax.planning.model_presets import get_model_config
from nla_jax.runtime.config import resolve_dtype
from nla_jax.training.config import LoRAConfig, TrainingConfig

MAX_CHIPS = 4096


@dataclass(frozen=True)
class PromptLengths:
    """In tokens. `nla plan` has no tokenizer, so it assumes kitft's prompts, which are longer."""

    av_prefix: int = 111
    av_suffix: int = 14
    ar_prefix: int = 8
    ar_suffix: int = 5


def plan_parallelism(
    config: TrainingConfig,
    model: ModelConfig,
    hardware: Hardware,
    prompts: PromptLengths = PromptLengths(),
) -> ParallelismPlan:
    """Choose the mesh and each stage's micro-batches for a run of `model` on `hardware`."""
    av, ar = _build_components(config, model, prompts)
    dtype = resolve_dtype(
        config.dtype, hardware.chip.platform, count_params(get_param_shapes(model))
    )

    def make_workload(stage: str, batch_size: int, *components: ComponentSpec) -> StageWorkload:
        num_frozen_models = sum(not component.is_fully_trained for component in components)
        if not (config.start.av or config.start.ar):  # the adapters share the base model
            num_frozen_models = min(num_frozen_models, 1)
        return StageWorkload(stage, model, dtype, components, num_frozen_models, batch_size)

    av_sft, ar_sft, rl, remat = config.av_sft, config.ar_sft, config.rl, config.rematerialize
    stages = []
    if av_sft.steps != 0:
        workload = make_workload("av_sft", av_sft.batch_size, av)
        if av_sft.drills_per_step:
            workload = replace(workload, excerpt_batch_size=av_sft.drill_batch_size)
        stages.append((workload, BatchLimits(av_sft.micro_batch, rematerialize=remat)))
    if ar_sft.steps != 0:
        workload = make_workload("ar_sft", ar_sft.batch_size, ar)
        stages.append((workload, BatchLimits(ar_sft.micro_batch, rematerialize=remat)))
    if rl.steps:
        workload = replace(
            make_workload("rl", rl.prompts_per_step, av, ar),
            group_size=rl.group_size,
            validation_rows=rl.eval_rows if rl.eval_every else 0,
        )
        stages.append((workload, BatchLimits(rl.micro_batch, rl.sampling_batch, remat)))
    return choose_parallelism(stages, hardware, config.mesh.model_dump())


def build_plan_report(config: TrainingConfig, topology: str) -> dict[str, Any]:
    hardware, model = Hardware.from_topology(topology), get_model_config(config.model)
    plan = plan_parallelism(config, model, hardware)
    components = _build_components(config, model, PromptLengths())
    num_trainable = sum(count_params(component.trainable_shapes) for component in components)
    dtype = resolve_dtype(
        config.dtype, hardware.chip.platform, count_params(get_param_shapes(model))
    )
    layer, max_new_tokens = config.get_layer(model), config.av.max_new_tokens
    return {
        "topology": topology,
        "chips": hardware.count,
        "mesh": dict(plan.mesh.shape),
        "fits": plan.fits,
        "bytes_per_device": plan.peak_bytes,
        "bytes_available": int(USABLE_MEMORY_FRACTION * hardware.chip.memory),
        "advice": [] if plan.fits else _suggest_changes(config, model, hardware, topology),
        "stages": {stage: _build_stage_report(costs) for stage, costs in plan.stages.items()},
        "gcg": plan_search(model, layer, num_trainable, max_new_tokens, dtype, hardware),
    }


def _build_components(
    config: TrainingConfig, model: ModelConfig, prompts: PromptLengths
) -> tuple[ComponentSpec, ComponentSpec]:
    def get_trainable_shapes(lora: LoRAConfig | None, selection: LayerSelection) -> Shapes:
        if lora is None:
            return get_param_shapes(model, selection)
        return get_lora_shapes(model, selection.num_layers, lora.rank, lora.targets)

    av_layers, ar_layers = model.num_hidden_layers, config.get_layer(model) + 1
    av_shapes = get_trainable_shapes(config.av.lora, LayerSelection(av_layers))
    ar_shapes = {
        **get_trainable_shapes(config.ar.lora, LayerSelection(ar_layers, False, False)),
        VALUE_HEAD: (model.hidden_size, model.hidden_size),
    }
    length = config.av.max_new_tokens
    return (
        ComponentSpec(av_layers, av_shapes, prompts.av_prefix, prompts.av_suffix + length, True),
        ComponentSpec(ar_layers, ar_shapes, prompts.ar_prefix, prompts.ar_suffix + length, False),
    )


def _build_stage_report(costs: CostModel) -> dict[str, Any]:
    plan, workload = costs.microbatches, costs.workload
    sampling = {
        "sampling_batch": costs.sequences_per_shard
        // workload.group_size
        // plan.num_sampling_batches,
        "gathers_weights_once": costs.gather_to_sample,
    }
    return {
        "fits": fits_in_memory(costs),
        "micro_batch": ceil_divide(plan.microbatch_size, workload.group_size),
        "accumulation_steps": costs.num_microbatches,
        "rematerialize": plan.rematerialize,
        "padding_rows": plan.padded_batch_size - workload.batch_size,
        **(sampling if workload.is_rl else {}),
        "bytes_per_device": costs.peak_bytes,
        "bytes_by_kind": {"state": costs.state_bytes, **costs.phase_bytes},
        "flops_per_step": sum(costs.flops.values()) * costs.mesh.size,
        "collective_bytes_per_device": {
            phase: {kind: int(size) for kind, size in kinds.items() if size}
            for phase, kinds in costs.traffic.items()
        },
        "estimated_step_seconds": sum(costs.seconds.values()),
    }


def _suggest_changes(
    config: TrainingConfig, model: ModelConfig, hardware: Hardware, topology: str
) -> list[str]:
    """List changes that would each make the run fit."""
    defaults = TrainingConfig.parse({"model": config.model}, "defaults")
    unconstrained = config.replace(
        mesh=defaults.mesh,
        rematerialize=None,
        av_sft=config.av_sft.replace(micro_batch=None),
        ar_sft=config.ar_sft.replace(micro_batch=None),
        rl=config.rl.replace(micro_batch=None, sampling_batch=None),
    )
    av, ar = (x.replace(lora=x.lora or LoRAConfig()) for x in (config.av, config.ar))
    changes = {
        "leave mesh, rematerialize, micro_batch and sampling_batch unset": unconstrained,
        "use dtype=bfloat16": config.replace(dtype="bfloat16"),
        "train adapters: av.lora.rank=128 ar.lora.rank=128": config.replace(av=av, ar=ar),
    }
    advice = [text for text, x in changes.items() if plan_parallelism(x, model, hardware).fits]
    larger = hardware
    while (larger := replace(larger, count=2 * larger.count)).count <= MAX_CHIPS:
        if plan_parallelism(unconstrained, model, larger).fits:
            return [*advice, f"use {topology.partition('-')[0]}-{larger.count * larger.chip.cores}"]
    return advice or ["use chips with more memory"]
