"""Run the base model, the AV and the AR, one row at a time and without optimizations."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import normalize
from tqdm import tqdm

from nla_jax_reference.loading import (
    Job,
    load_ar,
    load_av,
    load_model,
    load_sidecar,
    load_tokenizer,
)


def run_base_model(job: Job) -> tuple[dict[str, Any], np.ndarray]:
    """Return token ids, and block outputs at the last tokens as [layer, text, token, hidden]."""
    tokenizer = load_tokenizer(job["base"])
    decoder = load_model(job["base"], job).get_decoder()
    rows = [_encode_text(tokenizer, text, bos=True) for text in job["texts"]]
    outputs: list[Any] = []

    def capture_output(_module: Any, _inputs: Any, hidden_states: Any) -> None:
        outputs.append(hidden_states[0, -job["num_compared_tokens"] :].float().cpu())

    for block in decoder.layers:
        block.register_forward_hook(capture_output)
    for ids in tqdm(rows, "PyTorch: base model"):
        decoder(torch.tensor([ids], device=decoder.device), use_cache=False)
    outputs_by_text = torch.stack(outputs).unflatten(0, (len(rows), -1))
    return {"text_ids": rows}, outputs_by_text.transpose(0, 1).numpy()


def run_verbalizer(job: Job, vectors: np.ndarray) -> dict[str, Any]:
    """Return the AV's prompt, and its greedy completion and explanation of each vector."""
    sidecar = load_sidecar(job, "av")
    model = load_av(job)
    tokenizer = load_tokenizer(job["av"]["model"])
    templates = sidecar["prompt_templates"]
    template = templates.get("av") or templates["actor"]
    content = template.format(injection_char=sidecar["tokens"]["injection_char"])
    prompt_ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        return_dict=False,
        **({} if job["thinking"] is None else {"enable_thinking": job["thinking"]}),
    )
    marker_position = prompt_ids.index(sidecar["tokens"]["injection_token_id"])
    completions = []
    explanations = []
    for vector in tqdm(torch.tensor(vectors), "PyTorch: AV"):
        direction = normalize(vector, dim=0)
        with _register_injection_hook(model, job, sidecar, marker_position, direction):
            completion = _generate_greedily(model, prompt_ids, len(tokenizer), job)
        text = tokenizer.decode(completion["ids"], skip_special_tokens=True)
        match = re.search("<explanation>(.*?)</explanation>", text, re.DOTALL)
        completions.append(completion)
        explanations.append((match[1] if match else text).strip())
    return {"prompt_ids": prompt_ids, "completions": completions, "explanations": explanations}


def run_reconstructor(job: Job, texts: list[str]) -> tuple[list[list[int]], np.ndarray]:
    """Return the AR's prompt ids and predicted vector for each text."""
    sidecar = load_sidecar(job, "ar")
    decoder, head = load_ar(job)
    tokenizer = load_tokenizer(job["ar"]["tokenizer"])
    templates = sidecar["prompt_templates"]
    template = templates.get("ar") or templates["critic"]
    bos = sidecar["kind"] == "nla_model" if job["ar_bos"] is None else job["ar_bos"]
    # nla_jax defines the reconstruction of an empty explanation as that of a space.
    rows = [
        _encode_text(tokenizer, template.format(explanation=text or " "), bos) for text in texts
    ]
    last_states = []
    for ids in tqdm(rows, "PyTorch: AR"):
        output = decoder(torch.tensor([ids], device=decoder.device), use_cache=False)
        last_states.append(output.last_hidden_state[0, -1].float().cpu())
    return rows, (torch.stack(last_states) @ head.T).numpy()


def _encode_text(tokenizer: Any, text: str, bos: bool) -> list[int]:
    starts_with_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer(text, add_special_tokens=bos and not starts_with_bos)["input_ids"]


def _register_injection_hook(
    model: Any, job: Job, sidecar: Any, position: int, direction: Any
) -> Any:
    """Return the hook's handle, a context manager that removes it on exit."""
    mode, _, argument = (job["injection"] or "").partition(":")
    if not mode and sidecar["kind"] == "nla_model":
        mode = "replace"
        argument = sidecar["extraction"]["injection_scale"]

    def make_hook(transform: Callable[[Any], Any]) -> Callable[..., None]:
        def edit_output(_module: Any, _inputs: Any, hidden_states: Any) -> None:
            if hidden_states.shape[1] > 1:  # Prefill, not a decoding step.
                original = hidden_states[0, position].float().cpu()
                hidden_states[0, position] = transform(original).to(hidden_states)

        return edit_output

    if mode == "replace":
        scale = math.sqrt(len(direction)) if argument == "sqrt_d_model" else float(argument)
        hook = make_hook(lambda _hidden: scale * direction)
        return model.get_input_embeddings().register_forward_hook(hook)
    hook = make_hook(lambda hidden: hidden + hidden.norm() * direction)
    return model.get_decoder().layers[int(argument or 1)].register_forward_hook(hook)


def _generate_greedily(
    model: Any, prompt_ids: list[int], num_tokens: int, job: Job
) -> dict[str, list[Any]]:
    """Return token ids, their log-probabilities, and their margins over the second-best tokens."""
    model.generation_config = transformers.GenerationConfig()  # Ignore the checkpoint's settings.
    input_ids = torch.tensor([prompt_ids], device=model.device)
    padding_ids = list(range(num_tokens, model.get_input_embeddings().num_embeddings))
    output = model.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=job["max_new_tokens"],
        eos_token_id=job["stop_ids"],
        suppress_tokens=padding_ids or None,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
    )
    best, second = torch.cat(output.scores).float().log_softmax(-1).topk(2).values.T
    ids = output.sequences[0, len(prompt_ids) :]
    return {"ids": ids.tolist(), "logprobs": best.tolist(), "margins": (best - second).tolist()}
