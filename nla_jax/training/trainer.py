"""The training loop of every stage: it runs a jitted step, logs, checkpoints and resumes."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from nla_jax.errors import InputError, PreemptionError
from nla_jax.progress import make_progress_bar
from nla_jax.runtime import distributed
from nla_jax.runtime.platform import JitFunction
from nla_jax.storage.tensorboard import EventLog
from nla_jax.training.checkpointing import CheckpointManager
from nla_jax.training.run_directory import CHECKPOINT_DIRECTORY, LOG_DIRECTORY

MAX_CONSECUTIVE_SKIPPED_STEPS = 10

MetricValues = Mapping[str, float | str]


def fetch_scalar_metrics(step: int, state: Any, metrics: Mapping[str, Any]) -> MetricValues:
    """Copy a step's scalar metrics to the host. This is the default `TrainTask.report`."""
    return {name: float(value) for name, value in jax.device_get(metrics).items()}


@dataclass(frozen=True)
class Validation:
    """Periodic validation, which selects the best checkpoint.

    Attributes:
        interval: The number of steps between validations. The last step is validated too.
        compute_metrics: Maps the training state to validation metrics.
        selection_metric: The metric to maximize.
    """

    interval: int
    compute_metrics: Callable[[Any], MetricValues]
    selection_metric: str

    def get_score(self, metrics: MetricValues) -> float:
        """Return the main process's selection metric, so that all processes agree on the best."""
        return distributed.all_gather_object(float(metrics[self.selection_metric]))[0]


@dataclass(frozen=True)
class TrainTask:
    """Everything that `run_training` needs for one stage.

    Attributes:
        name: The stage's name.
        num_steps: The total number of steps.
        step: Maps `(state, frozen_inputs, *inputs)` to the next state and an output.
        state: The initial state, which is donated.
        frozen_inputs: The arguments that every step shares.
        inputs: Maps a step index and the state to the step's remaining arguments.
        report: Maps a step index, the new state and the output to metrics, including `skipped`.
        validation: The periodic validation, if any.
    """

    name: str
    num_steps: int
    step: Callable[..., tuple[Any, Any]]
    state: Any
    frozen_inputs: Any
    inputs: Callable[[int, Any], tuple[Any, ...]]
    report: Callable[[int, Any, Any], MetricValues] = fetch_scalar_metrics
    validation: Validation | None = None

    def jit_step(self) -> Any:
        """Return the jitted step, which donates the state and keeps its shardings."""
        shardings = jax.tree.map(lambda array: array.sharding, self.state)
        return JitFunction(
            self.step, donate_argnums=0, out_shardings=(shardings, None)
        ).get_jitted()


def run_training(
    task: TrainTask, directory: Path, save_seconds: float, num_to_keep: int = 1
) -> tuple[Any, CheckpointManager]:
    """Train a task to its last step, resuming from its latest checkpoint if it has one.

    Args:
        task: The stage to train.
        directory: The run directory.
        save_seconds: The interval between checkpoints.
        num_to_keep: How many of the latest checkpoints to keep.

    Returns:
        The final state, and the manager of the stage's checkpoints.

    Raises:
        InputError: If the gradients stay non-finite, or a write fails.
        PreemptionError: After SIGTERM, once a checkpoint is saved.
    """
    state = task.state
    train_step = task.jit_step()
    validation = task.validation
    checkpoints = CheckpointManager(
        directory / CHECKPOINT_DIRECTORY / task.name, state, num_to_keep
    )
    if start_step := checkpoints.latest_step:
        delete_arrays(state)
        state = checkpoints.restore(start_step)
    with ExitStack() as stack:
        stack.callback(checkpoints.wait_until_finished)
        log = None
        if distributed.is_main_process():
            purge_step = start_step + 1 if start_step else 0
            log = EventLog(directory / LOG_DIRECTORY, task.name, purge_step)
            stack.enter_context(closing(log))
        progress_bar = stack.enter_context(make_progress_bar(task.name, task.num_steps, start_step))
        if validation and not start_step:
            baseline_metrics = validation.compute_metrics(state)
            checkpoints.set_baseline_score(validation.get_score(baseline_metrics))
            if log:
                log.write(0, baseline_metrics)

        last_save_time = time.monotonic()
        num_skipped = 0
        inputs = task.inputs(start_step, state) if start_step < task.num_steps else ()
        for step in range(start_step + 1, task.num_steps + 1):
            start_time = time.monotonic()
            is_last = step == task.num_steps
            state, output = train_step(state, task.frozen_inputs, *inputs)
            inputs = () if is_last else task.inputs(step, state)  # Overlaps with the device.
            metrics = dict(task.report(step - 1, state, output))
            metrics["seconds"] = time.monotonic() - start_time
            best_score = None
            if validation and (step % validation.interval == 0 or is_last):
                metrics |= validation.compute_metrics(state)
                score = validation.get_score(metrics)
                best_score = score if checkpoints.is_improvement(score) else None
            if log:
                log.write(step, metrics)
            postfix = {name: value for name, value in metrics.items() if name in ("loss", "reward")}
            progress_bar.set_postfix(postfix, refresh=False)
            progress_bar.update()

            num_skipped = num_skipped + 1 if metrics["skipped"] else 0
            if num_skipped == min(MAX_CONSECUTIVE_SKIPPED_STEPS, task.num_steps):
                raise InputError(
                    f"{task.name}: the last {num_skipped} steps had non-finite gradients and were "
                    "skipped; start a new run with a lower learning rate"
                )
            # Clocks and signals differ between processes, and all of them must save together.
            should_stop = distributed.is_stop_requested()
            is_save_due = any(
                distributed.all_gather_object(time.monotonic() - last_save_time >= save_seconds)
            )
            if is_last or should_stop or is_save_due or best_score is not None:
                checkpoints.save(step, state, best_score)
                last_save_time = time.monotonic()
            if should_stop:
                raise PreemptionError
    return state, checkpoints


def delete_arrays(tree: Any) -> None:
    """Free the device memory of every array in `tree`, even if references to it remain."""
    jax.tree.map(lambda array: array.delete(), tree)
