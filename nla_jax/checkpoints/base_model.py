"""Locate the base model that a file records, and compare model identities."""

from collections.abc import Iterable
from pathlib import Path

from nla_jax.checkpoints.huggingface.model import PretrainedModel, open_weight_files
from nla_jax.checkpoints.sidecar import Sidecar
from nla_jax.errors import InputError
from nla_jax.storage.hub import get_hub_id, is_accessible, may_be_hub_id
from nla_jax.storage.paths import is_bucket_path


def resolve_recorded_path(name: str, directory: Path) -> str:
    """Resolve a model path that was recorded relative to an unknown working directory.

    Args:
        name: The recorded path or hub id.
        directory: Where it was recorded. Its ancestors are tried, then the working directory.

    Returns:
        The absolute path of the first match, or `name` if there is none.
    """
    ancestors = () if is_bucket_path(directory) else directory.resolve().parents
    for root in (*ancestors, Path()):
        if is_accessible(root / name / "config.json"):
            return str((root / name).resolve())
    return name


def open_recorded_model(name: str | None, requirement: str, option: str) -> PretrainedModel:
    """Open the model that a file records.

    Args:
        name: The recorded path or hub id, if any.
        requirement: The start of the error message, which says what requires the model.
        option: The command-line option that overrides `name`.

    Returns:
        The model.

    Raises:
        InputError: `name` is None, or cannot be opened.
    """
    if name is None:
        raise InputError(f"{requirement}, which its files do not record; pass {option}")
    try:
        return PretrainedModel(name)
    except InputError as error:
        raise InputError(f"{requirement}; pass {option}, because {error}") from error


def is_same_model(first: str, second: str) -> bool | None:
    """Compare two paths or hub ids: by weights if both are local, and otherwise by name.

    Returns None if the result is unknown, since a directory can have any name.
    """
    first_fingerprint = _compute_local_fingerprint(first)
    second_fingerprint = _compute_local_fingerprint(second)
    if first_fingerprint and second_fingerprint:
        return first_fingerprint == second_fingerprint
    if _get_short_name(first) == _get_short_name(second):
        return True
    return False if may_be_hub_id(first) and may_be_hub_id(second) else None


def matches_base_model(sidecar: Sidecar, names: Iterable[str], fingerprint: str | None) -> bool:
    """Return whether a dataset's activations come from a given model.

    Args:
        sidecar: The dataset's sidecar.
        names: Paths or hub ids of the model.
        fingerprint: The model's fingerprint, which takes precedence if the sidecar has one too.

    Returns:
        True on a match, or if the sidecar records no model.
    """
    if fingerprint and sidecar.extras and sidecar.extras.base_fingerprint:
        return fingerprint == sidecar.extras.base_fingerprint
    if not sidecar.base_model:
        return True
    recorded_name = resolve_recorded_path(sidecar.base_model, sidecar.path)
    return any(is_same_model(recorded_name, name) for name in names)


def _get_short_name(name: str) -> str:
    """Return the name without its owner, which mirrors and local copies usually keep."""
    return Path(get_hub_id(name) or name).name.lower()


def _compute_local_fingerprint(name: str) -> str | None:
    if not is_accessible(Path(name, "config.json")):
        return None
    try:
        return open_weight_files(name, Path(name)).compute_fingerprint()
    except InputError:
        return None
