"""The NLA that both implementations run."""

from pathlib import Path

import numpy as np

from benchmark import workload as settings
from benchmark.random_models import MODEL_SHAPES, write_random_model
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import Injection, NLAMetadata, ReconstructorMetadata
from nla_jax.checkpoints.native import save_nla
from nla_jax.checkpoints.prompts import build_verbalizer_metadata
from nla_jax.models.lora import get_lora_shapes
from nla_jax.models.params import PROJECTIONS, VALUE_HEAD, shard_params
from nla_jax.runtime.sharding import make_host_mesh


def write_random_nla(model: str, rank: int, directory: Path) -> None:
    """Write random adapters, a prompt of the released NLAs' length, and no stop tokens."""
    if model in MODEL_SHAPES:
        write_random_model(model, directory / "base")
    base = PretrainedModel(directory / "base" if model in MODEL_SHAPES else model)
    rng, depth = np.random.default_rng(0), base.config.num_hidden_layers
    layer, components = 2 * depth // 3, {}
    for name, num_layers in (("av", depth), ("ar", layer + 1)):
        shapes = get_lora_shapes(base.config, num_layers, rank, PROJECTIONS)
        arrays = {key: 0.01 * rng.standard_normal(s, np.float32) for key, s in shapes.items()}
        if name == "ar":
            arrays[VALUE_HEAD] = np.eye(base.config.hidden_size, dtype=np.float32)
        np.savez(directory / f"{name}.npz", allow_pickle=False, **arrays)
        components[name] = shard_params(arrays, make_host_mesh())

    av = build_verbalizer_metadata(
        base, "<v>{injection_char}</v>", Injection(), settings.MAX_NEW_TOKENS
    )
    prefix, suffix = av.prompt_ids[: av.marker_position], av.prompt_ids[av.marker_position :]
    filler = tuple(base.tokenizer.encode(" Describe what this activation vector is about." * 30))
    marker = settings.PROMPT_LENGTH - settings.PROMPT_SUFFIX_LENGTH
    prefix = prefix[:-2] + filler[: marker - len(prefix)] + prefix[-2:]
    suffix = suffix[:1] + filler[: settings.PROMPT_SUFFIX_LENGTH - len(suffix)] + suffix[1:]
    assert len(prefix + suffix) == settings.PROMPT_LENGTH
    metadata = NLAMetadata(
        base_model=base.name,
        base_fingerprint=base.fingerprint,
        layer=layer,
        av=av.replace(
            prompt_ids=prefix + suffix,
            marker_position=marker,
            stop_ids=(),
            lora_scale=settings.LORA_SCALE,
        ),
        ar=ReconstructorMetadata(
            template="Summary of the following text: <text>{explanation}</text> <summary>",
            bos=False,
            lora_scale=settings.LORA_SCALE,
        ),
    )
    save_nla(directory / "nla", metadata, base, components.items())
