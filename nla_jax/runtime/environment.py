"""Process-wide settings and facts about the host. This module does not import JAX."""

import ctypes
import os
import pkgutil
import platform
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

GPU_MEMORY_FRACTION = 0.9  # JAX's default leaves a quarter of the memory unused.
MAX_CORES_FOR_SINGLE_ARENA = 16

# jaxlib rejects the two together. The second is deprecated.
_MEMORY_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# Parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def configure_environment(use_compilation_cache: bool = True) -> None:
    """Set the defaults of a command-line program. Call this before importing JAX.

    Variables that the user has set are kept.

    Args:
        use_compilation_cache: Whether to store compiled programs in the user's cache directory.
    """
    if use_compilation_cache:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(get_cache_directory() / "compiled"))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if not any(os.environ.get(name) for name in _MEMORY_FRACTION_VARIABLES):
        os.environ[_MEMORY_FRACTION_VARIABLES[0]] = str(GPU_MEMORY_FRACTION)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It warns that PyTorch is absent.
    configure_malloc()


def find_expected_accelerator() -> str | None:
    """Return the accelerator that `JAX_PLATFORMS` requests, or else an installed plugin's name.

    Returns:
        None if JAX is meant to run on the CPU.
    """
    if requested_platform := os.environ.get("JAX_PLATFORMS", "").split(",")[0]:
        return None if requested_platform == "cpu" else requested_platform
    # JAX discovers plugins in the same three ways.
    plugins = [entry_point.name for entry_point in entry_points(group="jax_plugins")]
    if namespace := find_spec("jax_plugins"):
        modules = pkgutil.iter_modules(namespace.submodule_search_locations or [])
        plugins += [module.name for module in modules]
    if find_spec("libtpu"):
        plugins.append("libtpu")
    return next(iter(plugins), None)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nla_jax"


def get_host_memory(limit_file: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    """Return the physical memory in bytes, or the container's limit if that is lower."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    return physical_bytes if limit == "max" else min(physical_bytes, int(limit))


def configure_malloc() -> None:
    """Make glibc reuse freed memory, if JAX will run on the CPU.

    XLA's CPU backend allocates its buffers on every call, and each fresh page costs a page fault.
    Reuse needs a single arena, which would slow down a host with many cores.
    """
    if (
        platform.libc_ver()[0] != "glibc"
        or (os.cpu_count() or 1) > MAX_CORES_FOR_SINGLE_ARENA
        or find_expected_accelerator()
    ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_ARENA_MAX, 1)
