"""Host-side coordination among the processes of one command.

Every process must call the functions marked as collective in the same order. With one process they
do not communicate.
"""

import json
import os
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from nla_jax import progress
from nla_jax.errors import USER_ERRORS, InputError, PreemptionError, format_error, wrap_errors

T = TypeVar("T")
MIN_CPU_THREADS = 16
_HEADER_BYTES = 4
_SMALL_MESSAGE_BYTES = 252  # Most messages fit, and then need only one all-gather.
_sigterm_received = threading.Event()


@contextmanager
def join_processes(
    coordinator: str | None, num_processes: int | None, process_id: int | None
) -> Iterator[None]:
    """Run the block as one process of a multi-process command.

    SIGTERM is recorded for the whole block, and an error ends this process immediately.

    Args:
        coordinator: The HOST:PORT of process 0. With None, JAX detects the cluster.
        num_processes: The number of processes, if `coordinator` is given.
        process_id: This process's index, if `coordinator` is given.

    Raises:
        InputError: If the processes cannot connect.
    """
    # On CPUs a collective blocks one of XLA's threads, so a small thread pool deadlocks.
    os.environ.setdefault("PJRT_NPROC", str(max(MIN_CPU_THREADS, os.cpu_count() or 1)))
    options: dict[str, Any] = {}
    if coordinator:
        options["cluster_detection_method"] = "deactivate"
        if coordinator.startswith(("127.", "localhost:")):  # JAX would bind every interface.
            options["coordinator_bind_address"] = coordinator
    with wrap_errors("cannot connect to the other processes", RuntimeError, ValueError):
        jax.distributed.initialize(coordinator, num_processes, process_id, **options)
    # `initialize` installs a SIGTERM handler of its own, which would swallow the signal.
    with handle_sigterm(), _abort_on_error():
        with wrap_errors("cannot initialize the JAX backend", RuntimeError):
            if not is_main_process():
                progress.disable_progress()
        disable_unshared_compilation_cache()
        yield


def disable_unshared_compilation_cache() -> None:
    """Turn off the compilation cache unless every process sees the same one. This is collective.

    Only process 0 writes cache entries. With node-local directories it would skip a compilation
    that the others perform, and on GPUs they would wait forever for its autotuning results.
    """
    directory = jax.config.values["jax_compilation_cache_dir"]
    is_enabled = bool(directory) and jax.config.values["jax_enable_compilation_cache"]
    # The collectives below are compiled too.
    jax.config.update("jax_enable_compilation_cache", False)
    probe_name = all_gather_object(f"probe-{uuid.uuid4().hex}")[0]
    probe_path = epath.Path(directory) / probe_name if is_enabled else None
    if probe_path and is_main_process():
        with suppress(OSError):
            probe_path.parent.mkdir(parents=True, exist_ok=True)
            probe_path.write_text("")
    synchronize_processes("cache probe written")
    is_shared = all(all_gather_object(probe_path is not None and probe_path.exists()))
    if probe_path and is_main_process():
        with suppress(OSError):
            probe_path.unlink()
    jax.config.update("jax_enable_compilation_cache", is_shared)
    compilation_cache.reset_cache()
    if is_enabled and not is_shared:
        progress.logger.info(
            f"the compilation cache is off because the processes do not share {directory}; "
            "set JAX_COMPILATION_CACHE_DIR to shared storage to use it"
        )


def is_main_process() -> bool:
    return jax.process_index() == 0


def synchronize_processes(name: str) -> None:
    """Wait until every process has reached the barrier `name`. This is collective."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def all_gather_object(value: T) -> list[T]:
    """Return every process's JSON-serializable `value`, in process order. This is collective."""
    if jax.process_count() == 1:
        return [value]
    message = json.dumps(value).encode()

    def gather_frames(payload_size: int) -> list[bytes]:
        frame = len(message).to_bytes(_HEADER_BYTES) + message[:payload_size].ljust(payload_size)
        rows = multihost_utils.process_allgather(np.frombuffer(frame, np.uint8))
        return [row.tobytes() for row in rows]

    frames = gather_frames(_SMALL_MESSAGE_BYTES)
    max_length = max(int.from_bytes(frame[:_HEADER_BYTES]) for frame in frames)
    if max_length > _SMALL_MESSAGE_BYTES:
        frames = gather_frames(2 ** max_length.bit_length())
    return [json.loads(frame[_HEADER_BYTES:]) for frame in frames]


def all_reduce_max(value: int) -> int:
    """Return the maximum of `value` over all processes. This is collective."""
    return max(all_gather_object(int(value)))


def run_on_main_process(function: Callable[[], T]) -> T:
    """Call `function` in the main process and broadcast its result. This is collective.

    Raises:
        InputError: In every process, if `function` raises an `InputError` or an `OSError`.
    """
    if jax.process_count() == 1:
        return function()
    outcome: dict[str, Any] = {}
    if is_main_process():
        try:
            outcome["result"] = function()
        except USER_ERRORS as error:
            outcome["error"] = format_error(error)
    outcome = all_gather_object(outcome)[0]
    if "error" in outcome:
        raise InputError(outcome["error"])
    return outcome["result"]


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """Record SIGTERM for `is_stop_requested` instead of exiting. Blocks may be nested."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) is _record_sigterm
    ):
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, _record_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
        _sigterm_received.clear()


def is_stop_requested() -> bool:
    """Return whether any process has received SIGTERM. This is collective."""
    return any(all_gather_object(_sigterm_received.is_set()))


def stop_if_requested() -> None:
    """Raise `PreemptionError` if any process has received SIGTERM. This is collective."""
    if is_stop_requested():
        raise PreemptionError


def stop_if_terminated() -> None:
    """Raise `PreemptionError` after SIGTERM if this is the only process.

    This is for slow work between collectives. Several processes stop together at the next
    `stop_if_requested`.
    """
    if _sigterm_received.is_set() and jax.process_count() == 1:
        raise PreemptionError


def _record_sigterm(*_: object) -> None:
    _sigterm_received.set()


@contextmanager
def _abort_on_error() -> Iterator[None]:
    """Exit without JAX's shutdown barrier, since the other processes may be in a collective."""
    try:
        yield
    except PreemptionError:
        raise
    except Exception as error:
        if isinstance(error, USER_ERRORS):
            print(f"error: {format_error(error)}", file=sys.stderr, flush=True)
        else:
            traceback.print_exc()
        time.sleep(1)  # Let the other processes report the same error.
        os._exit(1)
