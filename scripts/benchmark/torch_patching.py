"""Patching in PyTorch: a batched loop over conditions, with forward hooks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import normalize

from benchmark.torch_models import pad_rows

BATCH_SIZE = 64
ANSWER_TOKENS = 8


@dataclass
class Condition:
    ids: list[int]
    layer: int
    positions: list[int]  # from the end
    vectors: Any
    norm_matched: bool


@torch.no_grad()
def capture_activations(blocks: Any, rows: Sequence[list[int]], layers: Sequence[int]) -> list[Any]:
    """Return each row's activations, as `[layers, tokens, hidden_size]`."""
    outputs: list[Any] = []
    with ExitStack() as stack:
        for layer in layers:
            hook = blocks.layers[layer].register_forward_hook(lambda *io: outputs.append(io[2]))
            stack.enter_context(hook)
        blocks(input_ids=pad_rows(rows), use_cache=False)
    stacked = torch.stack(outputs, dim=1).float()
    return [states[:, : len(ids)] for states, ids in zip(stacked, rows, strict=True)]


def generate_replies(model: Any, conditions: Sequence[Condition]) -> Any:
    generate = partial(model.generate, max_new_tokens=ANSWER_TOKENS, do_sample=False)
    return _run_in_batches(model, conditions, generate)


def compute_first_logits(model: Any, conditions: Sequence[Condition]) -> Any:
    run = partial(model, logits_to_keep=1, use_cache=False)
    return torch.cat([output.logits[:, 0] for output in _run_in_batches(model, conditions, run)])


@torch.no_grad()
def _run_in_batches(
    model: Any, conditions: Sequence[Condition], run: Callable[..., Any]
) -> list[Any]:
    def patch(
        layer: int, batch: Sequence[Condition], _module: Any, _in: Any, hidden_states: Any
    ) -> Any:
        for row, condition in enumerate(batch if hidden_states.shape[1] > 1 else ()):
            if condition.layer == layer and condition.positions:
                norms = hidden_states[row, condition.positions].float().norm(dim=-1, keepdim=True)
                new = (
                    normalize(condition.vectors, dim=-1) * norms
                    if condition.norm_matched
                    else condition.vectors
                )
                hidden_states[row, condition.positions] = new.to(hidden_states.dtype)

    results = []
    for start in range(0, len(conditions), BATCH_SIZE):
        batch = conditions[start : start + BATCH_SIZE]
        tokens = pad_rows([condition.ids[::-1] for condition in batch]).flip(1)
        mask = pad_rows([[1] * len(condition.ids) for condition in batch]).flip(1)
        with ExitStack() as stack:
            for layer in {condition.layer for condition in batch}:
                block = model.get_decoder().layers[layer]
                stack.enter_context(block.register_forward_hook(partial(patch, layer, batch)))
            results.append(run(input_ids=tokens, attention_mask=mask))
    return results
