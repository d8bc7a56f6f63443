"""Write stacked parameters as a Hugging Face model directory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from nla_jax.checkpoints.huggingface.model import INDEX_FILE
from nla_jax.models.config import ModelConfig
from nla_jax.models.params import get_hf_module_path, is_stacked
from nla_jax.progress import make_progress_bar
from nla_jax.storage.files import read_json, write_json

BYTES_PER_SHARD = 2**32
_PEFT_NAMES = {"lora_a": "lora_A", "lora_b": "lora_B"}

HostParams = Mapping[str, np.ndarray]
NamedTensors = Iterable[tuple[str, np.ndarray]]


def iterate_hf_tensors(
    weights: HostParams,
    prefix: str,
    suffix: str = "",
    adapters: HostParams | None = None,
    lora_scale: float = 1.0,
) -> Iterator[tuple[str, np.ndarray]]:
    """Unstack parameters into tensors with PyTorch names.

    Args:
        weights: The parameters.
        prefix: The decoder's module path, such as `model.`.
        suffix: Appended to the name of each block's tensors.
        adapters: LoRA factors to merge into `weights`, in float32.
        lora_scale: The scale of `adapters`.

    Yields:
        Each tensor's name and value.
    """
    for name, value in weights.items():
        if not is_stacked(name):
            yield f"{'' if name == 'lm_head' else prefix}{name}.weight", value
            continue
        module, kind = name.split(".")
        key = f"{get_hf_module_path(module)}.{_PEFT_NAMES.get(kind, kind)}{suffix}"
        for block, tensor in enumerate(value):
            if adapters and kind == "weight" and f"{module}.lora_a" in adapters:
                lora_a = adapters[f"{module}.lora_a"][block].astype(np.float32)
                lora_b = adapters[f"{module}.lora_b"][block].astype(np.float32)
                tensor = tensor.astype(np.float32) + lora_scale * lora_b @ lora_a
            yield f"{prefix}layers.{block}.{key}", tensor


def save_tensors(path: Path, tensors: NamedTensors) -> None:
    """Write one safetensors file."""
    # safetensors writes an array's buffer and ignores its strides.
    contiguous = {key: np.ascontiguousarray(tensor) for key, tensor in tensors}
    save_file(contiguous, path, metadata={"format": "pt"})


def write_model(
    directory: Path,
    tensors: NamedTensors,
    config: ModelConfig,
    num_layers: int,
    stop_ids: Sequence[int],
) -> None:
    """Write sharded weights, and update the directory's configs to describe a text-only model.

    Args:
        directory: A directory that already contains the source model's `config.json`.
        tensors: The weights. One shard is in memory at a time.
        config: The source model's architecture.
        num_layers: The number of blocks in `tensors`.
        stop_ids: The `eos_token_id` of the generation config.
    """
    weight_map: dict[str, str] = {}
    total_bytes = 0
    title = f"write {directory.name}"
    with make_progress_bar(title, None, delay=3, unit="B", unit_scale=True) as progress:
        for shard_number, shard in enumerate(_split_into_shards(tensors), 1):
            filename = f"model-{shard_number:05}.safetensors"
            save_tensors(directory / filename, shard)
            weight_map |= {key: filename for key, _ in shard}
            dtype = str(shard[0][1].dtype)
            total_bytes += sum(tensor.nbytes for _, tensor in shard)
            progress.update(total_bytes - progress.n)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_json(directory / INDEX_FILE, index)

    hf_config = read_json(directory / "config.json")
    if "text_config" in hf_config:
        text_only = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
        hf_config = hf_config["text_config"] | text_only
    if hf_config.get("layer_types"):
        hf_config["layer_types"] = hf_config["layer_types"][:num_layers]
    hf_config |= {
        "num_hidden_layers": num_layers,
        "tie_word_embeddings": config.tie_word_embeddings,
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    write_json(directory / "config.json", hf_config)
    write_json(directory / "generation_config.json", {"eos_token_id": list(stop_ids)})


def _split_into_shards(tensors: NamedTensors) -> Iterator[list[tuple[str, np.ndarray]]]:
    shard: list[tuple[str, np.ndarray]] = []
    for named_tensor in tensors:
        if sum(tensor.nbytes for _, tensor in shard) >= BYTES_PER_SHARD:
            yield shard
            shard = []
        shard.append(named_tensor)
    yield shard
