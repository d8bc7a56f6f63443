"""Open checkpoints on one device, and edit their files."""

import json
from contextlib import contextmanager
from pathlib import Path

import yaml
from safetensors.numpy import load_file, save_file

from nla_jax import NLA, make_mesh
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import NLAMetadata
from nla_jax.checkpoints.native import save_nla
from tests.helpers import tiny_models

# Relative to the reference checkpoints.
QWEN3 = "easynla/qwen3"
AV_LORA = f"{QWEN3}/av_lora/iter_0000300"
AR_LORA = f"{QWEN3}/ar_lora/iter_0000040"


def load_nla(*path, **sources):
    return NLA.load(*path, **sources, mesh=make_mesh(1, 1))


@contextmanager
def edit_file(path):
    """Yield the contents of a JSON, YAML or safetensors file as a dict, and write it back."""
    path = Path(path)
    if path.suffix == ".safetensors":
        yield (tensors := load_file(path))
        save_file(tensors, path)
    elif path.suffix == ".json":
        yield (values := json.loads(path.read_bytes()))
        path.write_text(json.dumps(values))
    else:
        yield (values := yaml.safe_load(path.read_bytes()))
        path.write_text(yaml.safe_dump(values))


def update_file(path, changes):
    """Set each key of `changes`. A tuple is the path to a nested key."""
    with edit_file(path) as values:
        for key, value in changes.items():
            *sections, leaf = key if isinstance(key, tuple) else [key]
            target = values
            for section in sections:
                target = target[section]
            target[leaf] = value


def remove_key(path, key):
    with edit_file(path) as values:
        del values[key]


def save_tiny_nla(model_directory, directory, injection=None, bos=True, thinking=None):
    """Save random adapters for a tiny model in the native format."""
    _, av, ar = tiny_models.make_components(model_directory, injection=injection, thinking=thinking)
    base = PretrainedModel(model_directory)
    metadata = NLAMetadata(
        base_model=base.name,
        base_fingerprint=base.fingerprint,
        layer=tiny_models.LAYER,
        av=av.metadata.replace(lora_scale=av.model.lora_scale),
        ar=ar.metadata.replace(lora_scale=ar.model.lora_scale, bos=bos),
    )
    components = {"av": av.model.trainable_params, "ar": ar.model.trainable_params}
    save_nla(directory, metadata, base, components.items())
    return directory
