"""Load kitft and EasyNLA checkpoints as PyTorch modules."""

import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import yaml
from safetensors.torch import load_file

Job = dict[str, Any]


def load_model(directory: str, job: Job) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        directory,
        dtype=getattr(torch, job["dtype"]),
        device_map="auto" if torch.cuda.is_available() else None,
        use_safetensors=True,
        trust_remote_code=False,
    )


def load_tokenizer(directory: str) -> Any:
    # AutoTokenizer may replace the pre-tokenizer that tokenizer.json specifies.
    has_file = Path(directory, "tokenizer.json").exists()
    loader = transformers.TokenizersBackend if has_file else transformers.AutoTokenizer
    return loader.from_pretrained(directory, trust_remote_code=False)


def load_sidecar(job: Job, role: str) -> Any:
    return yaml.safe_load(Path(job[role]["sidecar"]).read_bytes())


def load_av(job: Job) -> Any:
    """Return the AV as a causal language model."""
    directory = Path(job["av"]["directory"])
    model = load_model(job["av"]["model"], job)
    if not (directory / "config.json").exists():
        config = json.loads((directory / "adapter_config.json").read_text())
        tensors = load_file(directory / "adapter_model.safetensors")
        use_rslora = config.get("use_rslora", False)
        _add_adapter(model.get_decoder(), tensors, config["lora_alpha"], use_rslora)
    return model


def load_ar(job: Job) -> tuple[Any, Any]:
    """Return the AR's decoder, truncated after the job's layer, and its value head's weight."""
    directory = Path(job["ar"]["directory"])
    config_path = directory / "ar_meta.json"
    config = json.loads(config_path.read_text()) if config_path.exists() else {}
    decoder = load_model(job["ar"]["model"], job).get_decoder()
    decoder.layers = decoder.layers[: job["layer"] + 1]
    if (directory / "config.json").exists():
        head = load_file(directory / "value_head.safetensors")["weight"]
    else:
        tensors = load_file(directory / "ar_lora_value_head.safetensors")
        head = tensors.pop("value_head.weight")
        _add_adapter(decoder, tensors, config["lora_alpha"], config.get("use_rslora", True))
    if not config or config.get("final_norm_stripped"):
        decoder.norm = torch.nn.Identity()
    return decoder, head.float()


def _add_adapter(decoder: Any, tensors: dict[str, Any], alpha: float, use_rslora: bool) -> None:
    factors = {
        "layers." + key.partition("layers.")[2].replace(".default", ""): tensor
        for key, tensor in tensors.items()
        if "vision_tower" not in key
    }
    config = peft.LoraConfig(
        r=next(len(tensor) for key, tensor in factors.items() if "lora_A" in key),
        lora_alpha=alpha,
        use_rslora=bool(use_rslora),
        target_modules=sorted({key.partition(".lora_")[0] for key in factors}),
    )
    peft.inject_adapter_in_model(config, decoder)
    parameters = {
        key.replace(".default", ""): parameter
        for key, parameter in decoder.named_parameters()
        if ".lora_" in key
    }
    assert parameters.keys() == factors.keys(), "the adapter's tensors do not match the model"
    for key, parameter in parameters.items():
        parameter.data = factors[key].to(parameter.device, torch.float32)
