"""Checking and reporting the devices that a command computes on."""

from functools import cache

import jax

from nla_jax.errors import InputError, wrap_errors
from nla_jax.progress import logger
from nla_jax.runtime.environment import find_expected_accelerator

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@cache
def initialize_devices() -> None:
    """Start the backend, and log its devices when the first program is compiled.

    The log line is deferred so that a command which rejects its input prints only the error.

    Raises:
        InputError: If the backend fails to start, or JAX fell back to the CPU.
    """
    check_backend()
    is_logged = False

    def log_devices_once(event: str, value: float, **metadata: str | int) -> None:
        nonlocal is_logged
        if event == _COMPILE_EVENT and not is_logged:
            is_logged = True
            logger.info(f"devices: {describe_devices()}")

    jax.monitoring.register_scalar_listener(log_devices_once)


def check_backend() -> None:
    """Raise `InputError` if JAX runs on the CPU although an accelerator is expected."""
    with wrap_errors("cannot initialize the JAX backend", RuntimeError):
        backend = jax.default_backend()
    if backend == "cpu" and (accelerator := find_expected_accelerator()):
        raise InputError(
            f"JAX fell back to the CPU because {accelerator} found no usable device; "
            "fix its installation, or set JAX_PLATFORMS=cpu to compute on the CPU"
        )


def describe_devices() -> str:
    """Return a summary such as "16 x NVIDIA H100 in 2 processes"."""
    description = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    if jax.process_count() > 1:
        return f"{description} in {jax.process_count()} processes"
    return description
