"""The AV and the AR in PyTorch, on transformers and peft.

They use whole batches, SDPA, the faster dtype, merged adapters for inference, logits only at
response positions, and an AR truncated at its layer. With CUDA they also use a static cache and
`torch.compile`; that path has never been run.
"""

import timeit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils.rnn import pad_sequence

from benchmark import workload as settings
from benchmark.workload import Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@cache
def get_dtype(name: str) -> str:
    """Resolve `auto` to the faster dtype."""

    def time_matmul(dtype: str) -> float:
        weight = torch.randn(2048, 1024, dtype=getattr(torch, dtype))
        return min(timeit.repeat(lambda: weight[:128] @ weight.T, number=1, repeat=5))

    return min("float32", "bfloat16", key=time_matmul) if name == "auto" else name


def to_tensor(values: Any) -> Any:
    return torch.tensor(values, device=DEVICE)


def pad_rows(rows: Sequence[Sequence[int]]) -> Any:
    """Pad on the right, where causal attention needs no mask."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(DEVICE)


def load_tokenizer(workload: Workload) -> Any:
    """`AutoTokenizer` can replace the pre-tokenizer of `tokenizer.json` with that of its class."""
    return transformers.PreTrainedTokenizerFast.from_pretrained(workload.metadata["base_model"])


def load_base(workload: Workload, truncate: bool) -> Any:
    """Load a causal LM or, if `truncate`, only its blocks up to the NLA's layer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        workload.metadata["base_model"],
        dtype=get_dtype(workload.case.dtype),
        attn_implementation="sdpa",
    )
    if truncate:
        model = model.get_decoder()
        model.layers = model.layers[: workload.metadata["layer"] + 1]
        model.norm = torch.nn.Identity()
    return model.to(DEVICE)


def load_adapted(
    workload: Workload, component: str, adapters: tuple[str, ...] = ("default",)
) -> Any:
    """Load the AV or the AR with the workload's adapter weights."""
    arrays = dict(np.load(workload.directory / f"{component}.npz"))
    config = peft.LoraConfig(
        r=workload.case.lora_rank,
        lora_alpha=settings.LORA_SCALE * workload.case.lora_rank,
        target_modules=[name.split(".")[0] for name in arrays if name.endswith("lora_a")],
    )
    use_float32_adapters = DEVICE == "cpu"  # float32 adapters would miss a GPU's tensor cores
    base = load_base(workload, truncate=component == "ar")
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=use_float32_adapters)
    for name in adapters[1:]:
        model.add_adapter(name, config, autocast_adapter_dtype=use_float32_adapters)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            layer, _, module, factor = name.split("layers.")[1].split(".")[:4]
            parameter.data.copy_(torch.tensor(arrays[f"{module}.{factor.lower()}"][int(layer)]))
    return model


def load_merged(workload: Workload, component: str) -> Any:
    return load_adapted(workload, component).merge_and_unload().eval()


def compile_blocks(model: Any) -> None:
    """Compile each block's `forward`, which leaves the injection hook outside the graph."""
    if DEVICE == "cuda":
        for block in model.get_decoder().layers:
            block.forward = torch.compile(block.forward)


def load_head(workload: Workload) -> Any:
    return to_tensor(np.load(workload.directory / "ar.npz")["value_head"])


@contextmanager
def inject_vectors(model: Any, workload: Workload, vectors: Any) -> Iterator[None]:
    av = workload.metadata["av"]
    position, directions = av["marker_position"], normalize(vectors, dim=-1)

    def add_vectors(_module: Any, _inputs: Any, hidden_states: Any) -> Any:
        if hidden_states.shape[1] > position:  # not a decoding step
            original, hidden_states = hidden_states[:, position], hidden_states.clone()
            hidden_states[:, position] = original + original.norm(dim=-1, keepdim=True) * directions
        return hidden_states

    with model.get_decoder().layers[av["injection"]["block"]].register_forward_hook(add_vectors):
        yield


def make_prompts(workload: Workload, rows: int) -> Any:
    return to_tensor([workload.metadata["av"]["prompt_ids"]] * rows)


def generate(model: Any, workload: Workload, vectors: Any, lengths: list[int], sample: bool) -> Any:
    ends, tokens = settings.PROMPT_LENGTH + to_tensor(lengths), make_prompts(workload, len(vectors))
    model.generation_config.eos_token_id = None
    with torch.no_grad(), inject_vectors(model, workload, vectors):
        return model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=max(lengths),
            stopping_criteria=[lambda ids, _scores, **_: ids.shape[1] >= ends],
            repetition_penalty=1.0,
            # With a static cache, transformers compiles the decoding step on CUDA.
            cache_implementation="static" if workload.case.model else None,
            do_sample=sample,
            **({"temperature": 1.0, "top_k": 0, "top_p": 1.0} if sample else {}),
        )[:, settings.PROMPT_LENGTH :]


def compute_response_logits(model: Any, workload: Workload, vectors: Any, responses: Any) -> Any:
    tokens = torch.cat([make_prompts(workload, len(responses)), responses[:, :-1]], dim=1)
    with inject_vectors(model, workload, vectors):
        return model(input_ids=tokens, logits_to_keep=responses.shape[1], use_cache=False).logits


def gather_logprobs(logits: Any, tokens: Any) -> Any:
    losses = cross_entropy(logits.flatten(0, 1).float(), tokens.flatten(), reduction="none")
    return -losses.view_as(tokens)


def compute_logprobs(model: Any, workload: Workload, vectors: Any, responses: Any) -> Any:
    return gather_logprobs(compute_response_logits(model, workload, vectors, responses), responses)


def make_response_mask(workload: Workload) -> Any:
    return torch.arange(max(workload.lengths), device=DEVICE) < to_tensor(workload.lengths)[:, None]


def encode_ar_prompts(workload: Workload, tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    filled = [workload.metadata["ar"]["template"].format(explanation=text) for text in texts]
    return tokenizer(filled, add_special_tokens=False)["input_ids"]


def predict(ar: Any, head: Any, rows: Sequence[Sequence[int]]) -> Any:
    hidden = ar(input_ids=pad_rows(rows), use_cache=False)[0]
    return hidden[range(len(rows)), [len(row) - 1 for row in rows]].float() @ head.T


def compute_squared_errors(predicted: Any, vectors: Any) -> Any:
    return (normalize(predicted, dim=-1) - normalize(vectors, dim=-1)).square().sum(-1)
