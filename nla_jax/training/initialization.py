"""The initial state of the AV and the AR: new, or from a checkpoint in any format."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from nla_jax.autoencoder.metrics import normalize_rows
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import Injection, ReconstructorMetadata, VerbalizerMetadata
from nla_jax.checkpoints.native import NLACheckpoint, is_native_checkpoint, load_native_checkpoint
from nla_jax.checkpoints.prompts import build_verbalizer_metadata, split_template
from nla_jax.checkpoints.pytorch.loader import PyTorchSources, load_pytorch_checkpoint
from nla_jax.errors import InputError
from nla_jax.storage.paths import make_path
from nla_jax.training.config import AVConfig, LoRAConfig, TrainingConfig

RIDGE_PENALTIES = np.logspace(-2, 2, 17)


def load_initial_checkpoints(
    config: TrainingConfig, base_model: PretrainedModel, layer: int
) -> dict[str, NLACheckpoint]:
    """Open the checkpoints that `config.start` names, without reading their weights.

    Args:
        config: The run's settings.
        base_model: The run's base model.
        layer: The run's layer.

    Returns:
        The checkpoint of each of `av` and `ar` that has one.

    Raises:
        InputError: If a checkpoint lacks its component, or is for another model or layer.
    """
    options = config.start.model_dump()
    sources = {name: source for name in ("av", "ar") if (source := options.pop(name))}
    checkpoints = {
        name: load_native_checkpoint(make_path(source), base_model)
        for name, source in sources.items()
        if is_native_checkpoint(make_path(source))
    }
    if pytorch_sources := {name: sources[name] for name in sources if name not in checkpoints}:
        checkpoint = load_pytorch_checkpoint(
            PyTorchSources(**pytorch_sources, **options, base=base_model.name, layer=layer)
        )
        checkpoints |= dict.fromkeys(pytorch_sources, checkpoint)
    for name, checkpoint in checkpoints.items():
        if name not in checkpoint.components:
            raise InputError(f"start.{name}: {sources[name]} has no {name.upper()}")
        if checkpoint.metadata.layer != layer:
            raise InputError(f"start.{name} reads layer {checkpoint.metadata.layer}, not {layer}")
    return checkpoints


def build_component_metadata(
    config: TrainingConfig, base_model: PretrainedModel, checkpoints: Mapping[str, NLACheckpoint]
) -> tuple[VerbalizerMetadata, ReconstructorMetadata]:
    """Describe the AV and the AR that a run trains.

    Args:
        config: The run's settings.
        base_model: The run's base model.
        checkpoints: The initial checkpoints. Each keeps its prompt, injection and LoRA scale.

    Returns:
        The metadata of the AV and of the AR.

    Raises:
        InputError: If a template, the marker or the injection is invalid.
    """

    def get_lora_scale(name: str, lora: LoRAConfig | None, stored_scale: float) -> float:
        if lora is None:
            return 1.0
        has_adapters = name in checkpoints and checkpoints[name].components[name].has_adapters
        return stored_scale if has_adapters else lora.scale

    av = checkpoints["av"].metadata.av if "av" in checkpoints else None
    if av is None:
        av = _build_new_av_metadata(config.av, base_model)
    ar = checkpoints["ar"].metadata.ar if "ar" in checkpoints else None
    if ar is None:
        split_template(config.ar.template, "explanation")
        ar = ReconstructorMetadata(template=config.ar.template, bos=config.ar.bos)
    return (
        av.replace(
            max_new_tokens=config.av.max_new_tokens,
            lora_scale=get_lora_scale("av", config.av.lora, av.lora_scale),
        ),
        ar.replace(lora_scale=get_lora_scale("ar", config.ar.lora, ar.lora_scale)),
    )


def fit_head(
    features: Float[np.ndarray, "B D"], vectors: Float[np.ndarray, "B D"]
) -> Float[np.ndarray, "D D"]:
    """Fit the AR's head by ridge regression between normalized rows, in float64.

    The penalty minimizes the leave-one-out error. The head shrinks toward a multiple of the
    identity: features and targets come from one layer, so a few hundred rows are then enough.

    Args:
        features: The AR's final hidden states.
        vectors: The target activations.

    Returns:
        The head's `[out, in]` matrix, in float32.
    """
    inputs = normalize_rows(features)
    targets = normalize_rows(vectors)
    # Without centering, the large mean of Gemma's activations would make this scale 1.
    centered_inputs = inputs - inputs.mean(0)
    prior_scale = np.sum(centered_inputs * targets) / max(np.square(centered_inputs).sum(), 1e-12)
    residuals = targets - prior_scale * inputs
    left_vectors, singular_values, right_vectors = np.linalg.svd(inputs, full_matrices=False)
    projected_residuals = left_vectors.T @ residuals

    def compute_leave_one_out_error(penalty: float) -> float:
        shrinkage = singular_values**2 / (singular_values**2 + penalty)
        errors = residuals - (left_vectors * shrinkage) @ projected_residuals
        leverages = np.square(left_vectors) @ shrinkage
        return np.square(errors / (1 - leverages)[:, None]).sum()

    penalty = min(RIDGE_PENALTIES, key=compute_leave_one_out_error)
    inverse_values = singular_values / (singular_values**2 + penalty)
    correction = right_vectors.T * inverse_values @ projected_residuals
    return (prior_scale * np.eye(inputs.shape[1]) + correction).T.astype(np.float32)


def _build_new_av_metadata(config: AVConfig, base_model: PretrainedModel) -> VerbalizerMetadata:
    fields = config.injection.model_dump()
    if config.injection.mode == "replace" and config.injection.scale is None:
        fields["scale"] = 1.0  # `TrainingContext.av_metadata` replaces this after extraction.
    injection = Injection.parse(fields, "av.injection")
    return build_verbalizer_metadata(
        base_model,
        config.template,
        injection,
        config.max_new_tokens,
        config.marker,
        config.thinking,
    )
