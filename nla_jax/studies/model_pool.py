"""Using several NLAs without holding all of their weights in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.base_model import is_same_model
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.errors import InputError


def share_base_models(nlas: Sequence[NLA]) -> list[NLA]:
    """Return equivalent NLAs that share one instance of each distinct base model."""
    bases: dict[str, PretrainedModel] = {}

    def share_base(nla: NLA) -> NLA:
        base = nla.checkpoint.opened_base
        if not base or not base.known_fingerprint:
            return nla
        shared_base = bases.setdefault(base.fingerprint, base)
        if shared_base is base:
            return nla
        return NLA(replace(nla.checkpoint, opened_base=shared_base), nla.runtime)

    return list(map(share_base, nlas))


def iterate_and_release(nlas: Sequence[NLA]) -> Iterator[NLA]:
    """Yield each NLA, then free its weights. A base model that all of them share stays loaded."""
    bases = {nla.checkpoint.opened_base for nla in nlas}
    is_base_shared = len(bases) == 1 and None not in bases
    for nla in nlas:
        yield nla
        if len(nlas) > 1:
            nla.release(base=not is_base_shared)


def check_same_activation_space(nlas: Sequence[NLA]) -> None:
    """Raise `InputError` unless all NLAs explain the same layer of the same base model."""
    first = nlas[0].description
    for index, nla in enumerate(nlas[1:], 2):
        other = nla.description
        if first.base_fingerprint and other.base_fingerprint:
            base_differs = first.base_fingerprint != other.base_fingerprint
        else:
            base_differs = is_same_model(first.base_model or "", other.base_model or "") is False
        if base_differs or other.layer != first.layer or nla.width != nlas[0].width:
            raise InputError(
                f"NLA 1 reads layer {first.layer} of {first.base_model}, and NLA {index} layer "
                f"{other.layer} of {other.base_model}; this study needs the same for all"
            )
