"""Run the PyTorch reference in a subprocess, which exits before JAX loads any weights."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from nla_jax.checkpoints.native import NLACheckpoint
from nla_jax.checkpoints.pytorch.base_resolution import resolve_merged_model
from nla_jax.checkpoints.pytorch.directory import PyTorchDirectory
from nla_jax.checkpoints.pytorch.export import PyTorchExporter
from nla_jax.checkpoints.pytorch.loader import PyTorchSources
from nla_jax.errors import InputError
from nla_jax.storage.files import read_json, write_json

NUM_COMPARED_TOKENS = 8  # Hidden states are compared at this many final tokens of each text.


@dataclass(frozen=True)
class ReferenceOutputs:
    """The contents of the reference's `results.json` and `arrays.npz`."""

    results: dict[str, Any]
    arrays: dict[str, np.ndarray]


def require_pytorch() -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "peft")):
        raise InputError("this command requires PyTorch: pip install '.[parity]' in the checkout")


def run_reference(
    checkpoint: NLACheckpoint,
    sources: PyTorchSources,
    texts: Sequence[str],
    dtype: str,
    max_new_tokens: int,
) -> ReferenceOutputs:
    """Run a round trip in PyTorch.

    Args:
        checkpoint: The NLA. A native one is first exported to a temporary directory.
        sources: The options that `checkpoint` was opened with.
        texts: The base model's inputs.
        dtype: The dtype of the PyTorch models.
        max_new_tokens: The length limit of each explanation.

    Returns:
        The outputs of the base model and of each component.

    Raises:
        InputError: The NLA cannot be exported, or the subprocess fails.
    """
    av = checkpoint.metadata.av
    checkpoint.base.check_weights()
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if checkpoint.components and not (sources.av or sources.ar):
            sources = _export_checkpoint(checkpoint, directory / "export")
        job = {
            "texts": list(texts),
            "num_compared_tokens": NUM_COMPARED_TOKENS,
            "dtype": dtype,
            "max_new_tokens": max_new_tokens,
            "base": str(checkpoint.base.directory),
            "layer": checkpoint.metadata.layer,
            "stop_ids": av.stop_ids if av else None,
            "thinking": av.thinking if av else None,
            # Only the user's overrides: the reference infers these from the files independently.
            "injection": sources.injection,
            "ar_bos": sources.ar_bos,
        }
        write_json(directory / "job.json", job | _get_component_paths(checkpoint, sources))
        process = subprocess.run(
            [sys.executable, "-P", "-m", "nla_jax_reference", directory / "job.json"],
            stdout=sys.__stderr__,
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        )
        if process.returncode:
            raise InputError(f"the PyTorch reference failed with exit status {process.returncode}")
        return ReferenceOutputs(
            read_json(directory / "results.json"), dict(np.load(directory / "arrays.npz"))
        )


def _export_checkpoint(checkpoint: NLACheckpoint, directory: Path) -> PyTorchSources:
    exporter = PyTorchExporter(checkpoint)
    exporter.write(directory)
    paths = {role: directory / role for role in exporter.roles}
    return PyTorchSources(av=paths.get("av"), ar=paths.get("ar"))


def _get_component_paths(
    checkpoint: NLACheckpoint, sources: PyTorchSources
) -> dict[str, dict[str, str]]:
    components = sources.open_directories()
    sidecars = sources.resolve_sidecars(components)
    paths = {}
    for role, component in components.items():
        model_directory = _get_model_directory(component, checkpoint, sources)
        has_tokenizer = (model_directory / "tokenizer_config.json").exists()
        paths[role] = {
            "directory": str(component.directory),
            "model": str(model_directory),
            "tokenizer": str(model_directory if has_tokenizer else checkpoint.base.directory),
            "sidecar": str(sidecars[role].path),
        }
    return paths


def _get_model_directory(
    component: PyTorchDirectory, checkpoint: NLACheckpoint, sources: PyTorchSources
) -> Path:
    """Return the directory of the component's full weights, or of those that it adapts."""
    if not component.is_adapter:
        return component.directory
    merged = resolve_merged_model(component, sources.av_base) if component.role == "av" else None
    return (merged or checkpoint.base).directory
