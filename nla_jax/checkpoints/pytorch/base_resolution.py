"""Determine the base model of a PyTorch checkpoint, and the model that an adapter applies to."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nla_jax.checkpoints.base_model import is_same_model, open_recorded_model, resolve_recorded_path
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.pytorch.directory import PyTorchDirectory
from nla_jax.checkpoints.sidecar import MODEL_SIDECAR, Sidecar
from nla_jax.errors import InputError
from nla_jax.storage.hub import is_accessible

MERGED_DIRECTORY = "av_base"  # Where published runs store the merged SFT model.


@dataclass(frozen=True)
class Release:
    """The properties of a kitft release that its files do not record."""

    base_model: str
    variance: float


# Keyed by hidden size, layer and marker id.
_RELEASES = {
    (3584, 20, 149705): Release("Qwen/Qwen2.5-7B-Instruct", 0.7335),
    (3840, 32, 246566): Release("google/gemma-3-12b-it", 0.0302),
    (5376, 41, 246566): Release("google/gemma-3-27b-it", 0.0579),
    (8192, 53, 105565): Release("meta-llama/Llama-3.3-70B-Instruct", 0.9169),
}


def find_release(sidecar: Sidecar, layer: int) -> Release | None:
    """Return the kitft release that `sidecar` belongs to, if any."""
    # kitft's trainer writes the roles `actor` and `critic`, and our exports have extras.
    if sidecar.role not in ("av", "ar") or sidecar.extras or sidecar.marker_ids is None:
        return None
    return _RELEASES.get((sidecar.hidden_size, layer, sidecar.marker_ids[1]))


def get_recorded_base(components: Sequence[tuple[PyTorchDirectory, Sidecar]]) -> str | None:
    """Return the base model that the sidecars record; raise an `InputError` if they conflict."""
    names = [
        name
        for component, sidecar in components
        if (name := _resolve_name(sidecar.base_model, component))
    ]
    if len(names) == 2 and is_same_model(*names) is False:
        raise InputError(f"the AV's base model is {names[0]}, but the AR's is {names[1]}")
    return names[0] if names else None


def resolve_merged_model(
    av: PyTorchDirectory, av_base: str | Path | None
) -> PretrainedModel | None:
    """Open the merged SFT model that EasyNLA's vLLM trainer adds a new adapter to.

    Args:
        av: The AV adapter.
        av_base: The `--av-base` option.

    Returns:
        The merged model, or None if the adapter applies to the base model.

    Raises:
        InputError: The merged model is not found, or `av_base` is not the recorded model.
    """
    adapts_merged_model = "av_adapter" in av.run_config and av.run_config["av_adapter"] is None
    recorded_key = "av_ckpt" if adapts_merged_model else "base_ckpt"
    recorded_name = _resolve_name(av.run_config.get(recorded_key), av)
    if av_base:
        model = PretrainedModel(av_base)
        _check_same_model(av, recorded_name, model)
        return model
    bundled_directory = av.find_nearest(MERGED_DIRECTORY)
    is_recorded_available = recorded_name is not None and is_accessible(recorded_name)
    may_adapt_merged_model = adapts_merged_model or not av.run_config
    if bundled_directory and may_adapt_merged_model and not is_recorded_available:
        return PretrainedModel(bundled_directory)
    if adapts_merged_model:
        requirement = f"{av.name} requires a merged SFT model"
        return open_recorded_model(recorded_name, requirement, "--av-base")
    return None


def resolve_adapter_base(
    adapters: Sequence[tuple[PyTorchDirectory, Sidecar]],
    recorded_base: str | None,
    base: str | Path | None,
) -> PretrainedModel:
    """Open the base model, and check that the adapters were trained on it.

    Args:
        adapters: The adapters that apply to the base model, with their sidecars.
        recorded_base: The model that the sidecars record.
        base: The `--base` option, which takes precedence.

    Returns:
        The base model.

    Raises:
        InputError: The model is not found, is ambiguous, or differs from the one used in training.
    """
    if base:
        model = PretrainedModel(base)
    else:
        for adapter, _ in adapters:
            _check_unambiguous_base(adapter, recorded_base)
        requirement = f"{adapters[0][0].name} requires its base model"
        model = open_recorded_model(recorded_base, requirement, "--base")
    if (model.directory / MODEL_SIDECAR).exists():
        raise InputError(f"{model.name} is an NLA component, not a base model; see --av-base")
    for adapter, sidecar in adapters:
        fingerprint = sidecar.extras.base_fingerprint if sidecar.extras else None
        if not fingerprint:
            # PEFT's `base_model_name_or_path` is often wrong, so it cannot reject a model.
            name = adapter.run_config.get("base_ckpt") or sidecar.base_model
            _check_same_model(adapter, _resolve_name(name, adapter), model)
        elif fingerprint != model.fingerprint:
            raise InputError(f"{adapter.name} was trained on different weights than {model.name}")
    return model


def _resolve_name(name: object, component: PyTorchDirectory) -> str | None:
    return resolve_recorded_path(str(name), component.directory) if name else None


def _check_unambiguous_base(adapter: PyTorchDirectory, recorded_base: str | None) -> None:
    peft_base = adapter.adapter_config.get("base_model_name_or_path")
    trainer_base = _resolve_name(adapter.run_config.get("base_ckpt") or peft_base, adapter)
    if recorded_base and trainer_base and not is_same_model(trainer_base, recorded_base):
        raise InputError(
            f"{adapter.name} records two base models, {trainer_base} and {recorded_base}; "
            "pass --base, and also --av-base if the AV adapts a merged SFT model"
        )


def _check_same_model(
    component: PyTorchDirectory, recorded_name: str | None, model: PretrainedModel
) -> None:
    if recorded_name and is_same_model(recorded_name, model.name) is False:
        raise InputError(
            f"{component.name} was trained on {recorded_name}, but {model.name} is a "
            "different model"
        )
