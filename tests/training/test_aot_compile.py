"""The planner, and the real steps at pod size: lowered for TPUs, compiled for simulated devices."""

import json
import math
import os
import subprocess
import sys

import pytest
from benchmark.programs import ProgramBuilder, plan_stage

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.config import read_config
from nla_jax.models.params import get_param_shapes, is_stacked
from nla_jax.planning.hardware import Hardware
from nla_jax.planning.mesh_search import fits_in_memory
from nla_jax.planning.microbatching import MicrobatchPlan
from nla_jax.planning.model_presets import MODEL_PRESETS
from nla_jax.training.config import get_recipe_path, load_config
from nla_jax.training.planner import build_plan_report
from tests.helpers import aot_compile
from tests.helpers.cli import run_cli, run_cli_json

GEMMA, LLAMA = "easynla/gemma3-12b-L32", "kitft/llama3.3-70b-L53"
STEPS = [
    *(f"{GEMMA} v5e-64 {stage}" for stage in ("av_sft", "rl")),
    *(f"{LLAMA} v5p-512 {stage}" for stage in ("av_sft", "ar_sft", "rl")),
]
LARGE_MESH, SMALL_MESH = STEPS[2], f"{LLAMA} v5p-32 av_sft"
IN_FLOAT32 = "easynla/qwen3-8b-L24 h200-4 av_sft dtype=float32 mesh.fsdp=4"
RECIPES = sorted(get_recipe_path("demo").parent.rglob("*.yaml"))


@pytest.fixture(scope="module")
def compiled():
    cases = [*STEPS, SMALL_MESH, IN_FLOAT32]
    process = subprocess.run(
        [sys.executable, "-m", "tests.helpers.aot_compile", *cases, "bad-sharding", STEPS[0]],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "256", "PYTHONPATH": "scripts"},
        cwd=get_recipe_path("demo").parents[1],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert "Involuntary full rematerialization" not in process.stderr
    return dict(
        zip([*cases, "bad-sharding"], map(json.loads, process.stdout.splitlines()), strict=True)
    )


def check_gathers(case, gathers):
    _, costs = plan_stage(*case.split())
    config, tensor = costs.workload.config, costs.mesh.shape["tensor"]
    depths = {component.num_layers for component in costs.workload.components}
    matrix = math.prod(get_param_shapes(config)["k_proj.weight"][1:]) // tensor
    for shape, in_decoding in gathers:
        assert config.vocab_size not in shape, f"logits or a whole vocabulary: {shape}"
        assert not in_decoding or math.prod(shape) < matrix, f"weights, for each token: {shape}"
        if len(shape) == 3 and shape[0] in depths and math.prod(shape[1:]) >= matrix:
            assert costs.gather_to_sample, f"all layers at once: {shape}"
    stacks = [shape for name, shape in get_param_shapes(config).items() if is_stacked(name)]
    largest = max(config.vocab_size * config.hidden_size, *map(math.prod, stacks))
    assert max(math.prod(shape) for shape, _ in gathers) <= largest // tensor


@pytest.mark.parametrize("case", STEPS)
def test_step_lowers_for_tpus(case):
    config, costs = plan_stage(*case.split())
    traced = aot_compile.build_step(config, costs, costs.mesh).trace()
    assert (
        f"num_partitions = {costs.mesh.size}" in traced.lower(lowering_platforms=("tpu",)).as_text()
    )


def test_long_extraction_lowers_to_splash_for_tpus():
    config, costs = plan_stage(*STEPS[0].split())
    program = ProgramBuilder.for_stage(config, costs, costs.mesh).build_extraction(64, 2048, 16)
    assert "tpu_custom_call" in program.trace().lower(lowering_platforms=("tpu",)).as_text()


def test_planned_gcg_search_lowers_for_tpus():
    search = run_cli_json("plan", GEMMA, "--topology", "v5e-64")["gcg"]
    assert search["fits"] and not run_cli_json("plan", GEMMA, "--topology", "v5e-1")["gcg"]["fits"]
    mesh = Hardware.from_topology("v5e-64").make_mesh(**search["mesh"])
    builder = ProgramBuilder.for_stage(*plan_stage(*STEPS[1].split()), mesh)
    traced = builder.build_search(search["searches_at_once"], 256).trace()
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "num_partitions = 64" in program and "callback" not in program


@pytest.mark.slow
@pytest.mark.parametrize("case", STEPS)
def test_compiled_step_holds_planned_state_and_gathers_by_layer(compiled, case):
    _, costs = plan_stage(*case.split())
    state = sum(costs.state_bytes.values())
    if costs.workload.is_rl:
        state -= costs.get_copy_bytes(costs.workload.components[1])  # not an argument of the step
    assert compiled[case]["state"] == pytest.approx(state, rel=0.005)  # the rest is the batch
    check_gathers(case, compiled[case]["gathers"])


@pytest.mark.slow
def test_check_gathers_catches_bad_sharding(compiled):
    with pytest.raises(AssertionError, match="all layers at once"):
        check_gathers(STEPS[0], compiled["bad-sharding"]["gathers"])


@pytest.mark.slow
def test_state_shrinks_with_mesh(compiled):
    assert compiled[SMALL_MESH]["state"] / compiled[LARGE_MESH]["state"] > 3.95


@pytest.mark.slow
def test_working_memory_estimate_is_near_compiled_size(compiled):
    """In float32, since for bfloat16 the CPU's compiler keeps float32 copies."""
    _, costs = plan_stage(*IN_FLOAT32.split())
    ratio = sum(costs.phase_bytes["learning"].values()) / compiled[IN_FLOAT32]["temporary"]
    assert 0.67 < ratio < 1.5


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_recipe_loads_and_has_plan(path):
    config = load_config(path)
    assert "SmolLM2" in config.model or (
        config.model in MODEL_PRESETS and build_plan_report(config, "h200-64")["fits"]
    )
    assert "-L" not in path.stem or path.stem.endswith(f"-L{config.layer}")


def test_seed_recipes_differ_only_in_seeds():
    one, two, _, four = (load_config(get_recipe_path(f"studies/seeds-{n}")) for n in "1234")
    assert two.seeds == one.seeds.replace(rollouts=1) and four.get_seed("rl_order") == 1
    assert (two.get_split_fractions(), two.get_used_splits()) == (
        one.get_split_fractions(),
        ["heldout", "rl"],
    )


def test_model_presets_match_real_configs(data):
    for name, config in MODEL_PRESETS.items():
        assert config == read_config(data / "configs" / name.partition("/")[2]), name


def test_plan_that_does_not_fit_suggests_topology():
    report = run_cli_json("plan", LLAMA, "--topology", "v5e-64")
    assert not report["fits"] and report["bytes_per_device"] > report["bytes_available"]
    assert run_cli_json("plan", LLAMA, "--topology", report["advice"][-1].split()[-1])["fits"]
    assert "roofline estimate" in run_cli("plan", GEMMA, "--topology", "h100-8")
    assert Hardware.from_topology("v4-32").count == 16
    with pytest.raises(InputError, match="not a topology"):
        run_cli("plan", GEMMA, "--topology", "a100-8")


def test_planner_rematerializes_only_when_memory_is_short():
    recipe = "easynla/qwen2.5-7b-L20"
    assert plan_stage(recipe, "h100-1", "av_sft")[1].microbatches.rematerialize is False
    assert plan_stage(recipe, "h100-1", "av_sft", "av_sft.micro_batch=64")[
        1
    ].microbatches.rematerialize
    assert plan_stage(recipe, "h100-1", "av_sft", "rematerialize=true")[
        1
    ].microbatches.rematerialize


def test_planner_counts_excerpt_batches():
    overrides = ("av_sft.drills_per_step=1", "av_sft.drill_batch_size=4096")
    assert not fits_in_memory(
        plan_stage("easynla/qwen2.5-7b-L20", "h100-1", "av_sft", *overrides)[1]
    )


def test_microbatch_plan_splits_evenly_with_least_padding():
    assert MicrobatchPlan.create(64, 8) == MicrobatchPlan(64, 8, 1)
    assert MicrobatchPlan.create(3, 4) == MicrobatchPlan(4, 1, 1)
    assert MicrobatchPlan.create(50, 5, 9, 4, group_size=2) == MicrobatchPlan(60, 7, 3)
