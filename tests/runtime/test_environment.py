import ctypes
import os
import signal
from unittest.mock import Mock

import jax
import pytest

from nla_jax.errors import InputError
from nla_jax.runtime import distributed, environment
from nla_jax.runtime.devices import check_backend


@pytest.fixture
def mallopt(monkeypatch):
    """Give the test an empty environment, and return a mock of glibc's `mallopt`."""
    libc = Mock()
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": "cache"})
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: libc)
    return libc.mallopt


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/xla_fake.py").touch()
    monkeypatch.syspath_prepend(tmp_path)


def test_get_host_memory_respects_container_limit(tmp_path):
    limit_file = tmp_path / "memory.max"
    physical_bytes = environment.get_host_memory(limit_file)
    for limit, expected in (("max", physical_bytes), (4096, 4096), (2**62, physical_bytes)):
        limit_file.write_text(f"{limit}\n")
        assert environment.get_host_memory(limit_file) == expected


@pytest.mark.parametrize(
    "user_variables",
    [{}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}],
)
def test_configure_environment_sets_one_memory_fraction(mallopt, user_variables):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    os.environ.update(user_variables)
    environment.configure_environment()
    expected = 0.5 if user_variables else environment.GPU_MEMORY_FRACTION
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == expected


@pytest.mark.parametrize(("platforms", "is_cpu"), [("", False), ("cuda,cpu", False), ("cpu", True)])
def test_configure_malloc_applies_only_to_cpu_backend(mallopt, installed_plugin, platforms, is_cpu):
    os.environ["JAX_PLATFORMS"] = platforms
    environment.configure_malloc()
    assert mallopt.called == is_cpu


def test_check_backend_accepts_only_explicit_cpu_beside_plugin(installed_plugin, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    check_backend()
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(InputError, match=r"fell back to the CPU.*JAX_PLATFORMS=cpu"):
        check_backend()


def test_nested_sigterm_handler_keeps_signal():
    with distributed.handle_sigterm():
        with distributed.handle_sigterm():
            signal.raise_signal(signal.SIGTERM)
        assert distributed.is_stop_requested()
    assert not distributed.is_stop_requested()
