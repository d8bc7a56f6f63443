"""Run each implementation in its own process, which keeps its trial between timed runs."""

import resource
import statistics
import time
from importlib import import_module
from typing import Any

from benchmark.workload import Trial, Workload, make_process_executor

_state: dict[str, Trial] = {}


class Worker:
    """Creates and warms up a trial. `framework` is `jax` or `torch`."""

    def __init__(self, framework: str, workload: Workload) -> None:
        self.run_seconds: list[float] = []
        self._framework = framework
        self._executor = make_process_executor()
        self._warm_up_result = self._executor.submit(_warm_up, framework, workload).result()

    def time_run(self) -> None:
        self.run_seconds.append(self._executor.submit(_time_run).result())

    def finish(self) -> dict[str, Any]:
        """End the process, and return its measurements."""
        seconds = statistics.median(self.run_seconds)
        with self._executor:
            usage = self._executor.submit(_measure_usage, self._framework, seconds).result()
        return {"seconds": seconds, "runs": len(self.run_seconds)} | self._warm_up_result | usage


def _warm_up(framework: str, workload: Workload) -> dict[str, Any]:
    module = import_module(f"benchmark.{framework}_jobs")
    trial = _state["trial"] = getattr(module, f"make_{workload.case.job}_trial")(workload)
    start = time.perf_counter()
    output = trial.warm_up()
    return {"output": output, "first_seconds": time.perf_counter() - start, "dtype": trial.dtype}


def _time_run() -> float:
    time.sleep(0.2)  # the other worker's threads spin for a while after its run
    start = time.perf_counter()
    _state["trial"].run()
    return time.perf_counter() - start


def _measure_usage(framework: str, seconds: float) -> dict[str, Any]:
    scope = resource.RUSAGE_CHILDREN if _state["trial"].uses_subprocess else resource.RUSAGE_SELF
    host_usage = {"peak_host_gib": resource.getrusage(scope).ru_maxrss / 2**20}
    return host_usage | (_measure_jax(seconds) if framework == "jax" else _measure_torch())


def _measure_torch() -> dict[str, Any]:
    import torch

    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None
    return {"peak_device_gib": peak_gib}


def _measure_jax(seconds: float) -> dict[str, Any]:
    import jax

    from benchmark.roofline import measure_bytes_per_second, measure_flops_per_second

    trial, device = _state.pop("trial"), jax.local_devices()[0]
    peak_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use")
    flops, bytes_read, dtype = trial.count_flops(), trial.bytes_read, trial.dtype
    del trial  # frees the device for the measurements below
    peak_rate = measure_flops_per_second(dtype) if flops else None
    bandwidth = measure_bytes_per_second() if bytes_read else None
    return {
        "device": device.device_kind,
        "peak_device_gib": peak_bytes / 2**30 if peak_bytes else None,
        "matmul_rate": peak_rate,
        "matmul_fraction": flops / seconds / peak_rate if peak_rate else None,
        "bandwidth_fraction": bytes_read / seconds / bandwidth if bandwidth else None,
    }
