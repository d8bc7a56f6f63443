"""Open an NLA in any supported format."""

from pathlib import Path

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import NLAMetadata
from nla_jax.checkpoints.native import NLACheckpoint, load_native_checkpoint
from nla_jax.checkpoints.pytorch.loader import PyTorchSources, load_pytorch_checkpoint
from nla_jax.errors import InputError
from nla_jax.progress import logger
from nla_jax.storage.paths import make_path


def load_checkpoint(path: str | Path | None, sources: PyTorchSources) -> NLACheckpoint:
    """Open and validate an NLA without loading its weights.

    Args:
        path: A run directory or a saved NLA. Only `base` and `layer` of `sources` may accompany it.
        sources: PyTorch checkpoints, or only `base` and `layer` for an NLA with no components.

    Returns:
        The checkpoint.

    Raises:
        InputError: The arguments conflict, or the files are invalid or unsupported.
    """
    if path is not None:
        _check_native_options(path, sources)
        checkpoint = load_native_checkpoint(make_path(path), sources.base)
    elif sources.av or sources.ar:
        checkpoint = load_pytorch_checkpoint(sources)
    elif sources.base and sources.layer is not None:
        base = PretrainedModel(sources.base)
        metadata = NLAMetadata(base_model=base.name, layer=sources.layer)
        checkpoint = NLACheckpoint(metadata, base, {}, base)
    else:
        raise InputError("no NLA was specified; pass a run directory, or --av and --ar")

    metadata = checkpoint.metadata
    if sources.layer not in (None, metadata.layer):
        raise InputError(f"--layer is {sources.layer}, but this NLA reads layer {metadata.layer}")
    if metadata.approximate:
        logger.warning(f"results are approximate; {metadata.approximate}")
    return checkpoint


def _check_native_options(path: str | Path, sources: PyTorchSources) -> None:
    defaults = PyTorchSources(base=sources.base, layer=sources.layer)
    for name, value in vars(sources).items():
        if value != getattr(defaults, name):
            option = name.replace("_", "-")
            raise InputError(f"--{option} cannot be combined with the run directory {path}")
