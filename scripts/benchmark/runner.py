"""Time cases beside their baselines, and compare the outputs."""

import multiprocessing
import signal
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmark.cases import Case
from benchmark.workers import Worker
from benchmark.workload import Workload, call_in_subprocess

Row = dict[str, Any]
MAX_REPEAT_SECONDS = 20  # a case is not repeated once an implementation has run this long
# The largest relative difference between the implementations' outputs.
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.02}
GRADIENT_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


def run_cases(
    cases: Sequence[Case], default_model: str, repeats: int, use_torch: bool = True
) -> Iterator[Row]:
    """Yield each case's result. A case that fails, for example out of memory, is skipped.

    Args:
        cases: Consecutive cases of one model share its files.
        default_model: For the cases that name none.
        repeats: The maximum number of timed runs.
        use_torch: Whether to run the PyTorch baseline.
    """
    for (model, rank), group in groupby(cases, lambda x: (x.model or default_model, x.lora_rank)):
        with tempfile.TemporaryDirectory() as directory:
            call_in_subprocess(_write_nla, model, rank, Path(directory))
            for case in group:
                try:
                    results = _time_case(Workload(Path(directory), case), repeats, use_torch)
                except TimeoutError:
                    raise
                except Exception:
                    traceback.print_exc()
                    _kill_workers()
                else:
                    yield {"model": model} | results


@contextmanager
def limit_time(seconds: int) -> Iterator[None]:
    """Kill the workers and raise `TimeoutError` after `seconds`. Zero means no limit."""

    def handle_alarm(*_: object) -> None:
        _kill_workers()
        raise TimeoutError

    signal.signal(signal.SIGALRM, handle_alarm)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def get_device_info() -> dict[str, Any]:
    """Call this in a subprocess, since it takes the accelerator's memory."""
    import jax

    has_torch_gpu = False
    if find_spec("torch"):
        import torch

        has_torch_gpu = torch.cuda.is_available()
    return {
        "jax_version": jax.__version__,
        "platform": jax.default_backend(),
        "devices": [device.device_kind for device in jax.devices()],
        "has_torch_gpu": has_torch_gpu,
    }


def _write_nla(model: str, rank: int, directory: Path) -> None:
    from benchmark.random_nla import write_random_nla

    write_random_nla(model, rank, directory)


def _time_case(workload: Workload, repeats: int, use_torch: bool) -> Row:
    case = workload.case
    trials = [("jax", workload)]
    if case.baseline_max_new_tokens:
        baseline_case = replace(case, max_new_tokens=case.baseline_max_new_tokens)
        trials.append(("jax", Workload(workload.directory, baseline_case)))
    elif use_torch and case.measure != "seconds":
        trials.append(("torch", workload))
    # Runs alternate, since a shared CPU's speed drifts. A GPU holds one implementation at a time.
    results = []
    for group in [[trial] for trial in trials] if case.model else [trials]:
        workers = [Worker(*trial) for trial in group]
        for _ in range(repeats):
            for worker in workers:
                worker.time_run()
            if max(sum(worker.run_seconds) for worker in workers) > MAX_REPEAT_SECONDS:
                break
        results += [worker.finish() for worker in workers]
    return _build_row(workload, *results)


def _build_row(workload: Workload, result: Row, baseline: Row | None = None) -> Row:
    case, seconds = workload.case, result["seconds"]
    measures: Row = result | {
        "ratio": baseline["seconds"] / seconds if baseline else None,
        "slowdown": seconds / baseline["seconds"] if baseline else None,
        "rows_per_second": case.num_rows / seconds,
        "tokens_per_second": sum(workload.lengths) / seconds,
    }
    return {
        "name": case.name,
        "ratio": measures["ratio"],
        "measure": case.measure,
        "value": measures[case.measure],
        "target": case.target,
        "met": case.meets_target(measures[case.measure]),
        "agree": _outputs_agree(result, baseline) if baseline else None,
        "compile_seconds": max(0, result["first_seconds"] - seconds),
        "ours": result,
        "baseline": baseline,
    }


def _outputs_agree(result: Row, baseline: Row) -> bool:
    dtype = "bfloat16" if "bfloat16" in result["dtype"] + baseline["dtype"] else "float32"
    return all(
        abs(result["output"][key] - expected)
        <= (GRADIENT_TOLERANCE if "grad" in key else TOLERANCE)[dtype] * abs(expected)
        for key, expected in baseline["output"].items()
    )


def _kill_workers() -> None:
    for child in multiprocessing.active_children():
        child.kill()
