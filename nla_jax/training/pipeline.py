"""The training pipeline. Each stage stores its result, and is skipped if that result exists."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nla_jax.checkpoints.native import FINAL_NLA_DIRECTORY, METADATA_FILE
from nla_jax.errors import InputError
from nla_jax.llm.client import LLMClient
from nla_jax.runtime import distributed
from nla_jax.storage.files import read_json
from nla_jax.training.config import TrainingConfig
from nla_jax.training.context import TrainingContext
from nla_jax.training.run_directory import SUMMARY_FILE
from nla_jax.training.stages.evaluate import evaluate_run
from nla_jax.training.stages.extract import prepare_extraction
from nla_jax.training.stages.label import check_teacher, label_splits
from nla_jax.training.stages.train import train_ar, train_av, train_rl


@dataclass(frozen=True)
class Stage:
    """One stage of the pipeline.

    Attributes:
        dependencies: The stages that must run first.
        function: Runs the stage. Extraction has none, since `prepare_extraction` returns it.
        result_file: The last file that the stage writes. Without one, it tracks its own progress.
    """

    dependencies: tuple[str, ...]
    function: Callable[[TrainingContext], None] | None = None
    result_file: str | None = None


STAGES = {
    "extract": Stage(()),
    "label": Stage(("extract",), label_splits),
    "av_sft": Stage(("label",), train_av, f"av_sft/{METADATA_FILE}"),
    "ar_sft": Stage(("label",), train_ar, f"ar_sft/{METADATA_FILE}"),
    "rl": Stage(("av_sft", "ar_sft"), train_rl, f"{FINAL_NLA_DIRECTORY}/{METADATA_FILE}"),
    "eval": Stage(("rl",), evaluate_run, SUMMARY_FILE),
}


def train(config: TrainingConfig, directory: Path, stage: str = "eval") -> dict[str, Any] | None:
    """Run `stage` and its unfinished dependencies.

    Args:
        config: The run's settings.
        directory: The local or `gs://` run directory. An existing run is resumed.
        stage: The last stage to run.

    Returns:
        The held-out metrics if `stage` is `eval`, and otherwise None.

    Raises:
        InputError: If an input is invalid, or a write fails.
        PreemptionError: After SIGTERM, once the completed work is saved.
    """
    if stage not in STAGES:
        raise InputError(f"unknown stage {stage!r}; the stages are {', '.join(STAGES)}")
    stage_names = dict.fromkeys(_list_with_dependencies(stage, config))

    # Validate every input before anything is written.
    context = TrainingContext(config, directory)
    distributed.stop_if_requested()
    extract = prepare_extraction(context)
    distributed.stop_if_requested()
    if "label" in stage_names:
        check_teacher(context)
    if "rl" in stage_names and config.rl.judge and not _is_finished(context, STAGES["rl"]):
        LLMClient(config.rl.judge, context.runtime)  # The constructor validates the config.

    with context.acquire_lock(), distributed.handle_sigterm():
        extract()
        for current_stage in (STAGES[name] for name in stage_names):
            if current_stage.function and not _is_finished(context, current_stage):
                distributed.stop_if_requested()
                current_stage.function(context)
        if stage != "eval":
            return None
        distributed.run_on_main_process(context.run_directory.remove_temporary_files)
        return distributed.run_on_main_process(lambda: read_json(directory / SUMMARY_FILE))


def _is_finished(context: TrainingContext, stage: Stage) -> bool:
    return stage.result_file is not None and context.path_exists(
        context.directory / stage.result_file
    )


def _list_with_dependencies(stage: str, config: TrainingConfig) -> list[str]:
    """Return `stage` after its transitive dependencies, which may repeat."""
    uses_av_texts = stage == "ar_sft" and config.ar_sft.own_texts
    stage_names = []
    for dependency in ("av_sft",) if uses_av_texts else STAGES[stage].dependencies:
        stage_names += _list_with_dependencies(dependency, config)
    return [*stage_names, stage]
