"""The PyTorch trials. Run as a module, it is the counterpart of `nla explain --text`."""

import copy
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cosine_similarity

from benchmark import torch_models as models
from benchmark import torch_patching as patching
from benchmark import workload as settings
from benchmark.cases import Case
from benchmark.regression import make_sklearn_trial
from benchmark.torch_gcg import Search
from benchmark.torch_models import (
    compile_blocks,
    compute_logprobs,
    get_dtype,
    load_adapted,
    load_merged,
    to_tensor,
)
from benchmark.workload import Trial, Workload, run_python

KL_BETA = 0.01
BATCH_SIZE = 16 if models.DEVICE == "cuda" else 8  # on a CPU, larger batches are slower
LOGIT_TOLERANCE = 0.25  # two bfloat16 ULPs, at the magnitude of a likely token's logit


class Optimizer:
    def __init__(self, model: Any, *extra: Any) -> None:
        self.parameters = [p for p in model.parameters() if p.requires_grad] + list(extra)
        self.adam = torch.optim.Adam(
            self.parameters, settings.LEARNING_RATE, (0.9, 0.95), fused=True
        )

    def step(self, losses: Iterable[Any]) -> tuple[float, float]:
        """Return the sum of the micro-batches' losses, and the gradient norm."""
        before, total = self.parameters[1].detach().clone(), 0.0
        for loss in losses:
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.adam.step()
        self.adam.zero_grad()
        assert not torch.equal(before, self.parameters[1]), "the weights did not change"
        return total, norm.item()


def _list_microbatches(workload: Workload) -> list[slice]:
    return [slice(row, row + BATCH_SIZE) for row in range(0, workload.case.num_rows, BATCH_SIZE)]


def _make_trial(
    workload: Workload, check: Callable[[], dict[str, float]], run: Callable[[], object]
) -> Trial:
    def run_and_wait() -> None:
        run()
        if models.DEVICE == "cuda":
            torch.cuda.synchronize()

    def warm_up() -> dict[str, float]:
        output = check()
        if models.DEVICE == "cuda":  # compiles the timed call
            run_and_wait()
        return output

    return Trial(warm_up, run_and_wait, get_dtype(workload.case.dtype))


def make_explain_trial(workload: Workload) -> Trial:
    model, vectors = load_merged(workload, "av"), to_tensor(workload.vectors)

    @torch.no_grad()
    def warm_up() -> dict[str, float]:
        """Check each of nla_jax's tokens, since one rounding difference changes the rest."""
        models.generate(model, workload, vectors, [2] * len(vectors), sample=False)
        gaps, responses = [], to_tensor(workload.load_outputs()["responses"]).long()
        for vector, tokens in zip(vectors[:8, None], responses[:8, None], strict=True):
            scores = models.compute_response_logits(model, workload, vector, tokens)
            gaps.append(scores.amax(-1) - scores.gather(-1, tokens[..., None])[..., 0])
        is_close = torch.cat(gaps)[models.make_response_mask(workload)[:8]] <= LOGIT_TOLERANCE
        return {"greedy_agreement": is_close.float().mean().item()}

    return _make_trial(
        workload,
        warm_up,
        partial(models.generate, model, workload, vectors, workload.lengths, False),
    )


@torch.no_grad()
def _map_by_length(rows: Sequence[Sequence[int]], compute: Callable[[list[int]], Any]) -> Any:
    order = torch.tensor([len(row) for row in rows]).argsort()
    batches = [compute(indices.tolist()) for indices in order.split(BATCH_SIZE)]
    return torch.cat(batches)[order.argsort()]


def _make_vector_trial(workload: Workload, run: Callable[[], Any]) -> Trial:
    outputs = to_tensor(workload.load_outputs()["vectors"])
    return _make_trial(
        workload, lambda: {"cosine": cosine_similarity(run(), outputs).mean().item()}, run
    )


def make_extract_trial(workload: Workload) -> Trial:
    model, tokenizer = (
        models.load_base(workload, truncate=True).eval(),
        models.load_tokenizer(workload),
    )
    ends = to_tensor(workload.load_outputs()["ends"])

    def run() -> Any:
        token_ids = tokenizer(workload.texts)["input_ids"]
        rows = [ids[:end] for ids, end in zip(token_ids, ends.amax(1).tolist(), strict=True)]

        def extract_batch(indices: list[int]) -> Any:
            hidden = model(input_ids=models.pad_rows([rows[i] for i in indices]), use_cache=False)[
                0
            ]
            return hidden[torch.arange(len(indices))[:, None], ends[indices] - 1].float()

        return _map_by_length(rows, extract_batch).flatten(0, 1)

    return _make_vector_trial(workload, run)


def _make_reconstructor(workload: Workload) -> Callable[[Sequence[str]], Any]:
    ar, head, tokenizer = (
        load_merged(workload, "ar"),
        models.load_head(workload),
        models.load_tokenizer(workload),
    )

    def run(texts: Sequence[str]) -> Any:
        rows = models.encode_ar_prompts(workload, tokenizer, texts)
        return _map_by_length(
            rows, lambda indices: models.predict(ar, head, [rows[i] for i in indices])
        )

    return run


def make_reconstruct_trial(workload: Workload) -> Trial:
    return _make_vector_trial(workload, partial(_make_reconstructor(workload), workload.texts))


def make_gcg_trial(workload: Workload) -> Trial:
    search, outputs = Search(workload), workload.load_outputs()
    vectors, encode = (
        to_tensor(outputs["vectors"]),
        partial(search.tokenizer.encode, add_special_tokens=False),
    )

    def sum_losses(texts: Any) -> float:
        pairs = zip(texts, vectors, strict=True)
        return sum(
            search.compute_losses(to_tensor([encode(str(text))]), v).item() for text, v in pairs
        )

    def run() -> None:
        for text, vector in zip(outputs["texts"], vectors, strict=True):
            search.run(to_tensor(encode(str(text))), vector)

    return _make_trial(
        workload,
        lambda: {
            "loss_before": sum_losses(outputs["texts"]),
            "loss_after": sum_losses(outputs["optimized"]),
        },
        run,
    )


def make_redirect_trial(workload: Workload) -> Trial:
    """Generate explanations, then reconstruct each distinct edited text of nla_jax once."""
    prompts, donors, spans, rows = zip(
        *json.loads(str(workload.load_outputs()["trials"])), strict=True
    )
    model, layer = models.load_base(workload, truncate=False).eval(), workload.metadata["layer"]
    arms = [(index, arm) for index, row in enumerate(rows) for arm in row["arms"]]
    layers = sorted({arm.get("patched_layer", layer) for _, arm in arms})
    texts, blocks = (
        list({text: None for _, arm in arms for text in arm["texts"]}),
        model.get_decoder(),
    )
    if texts:
        av, reconstruct = load_merged(workload, "av"), _make_reconstructor(workload)
        blocks = models.load_base(workload, truncate=True).eval()

    def make_conditions() -> list[patching.Condition]:
        donor_states = patching.capture_activations(blocks, donors, layers)
        vectors, conditions = dict(zip(texts, reconstruct(texts), strict=True)) if texts else {}, []
        for index, arm in arms:
            positions, patched_layer = (
                spans[index].get(arm.get("span"), []),
                arm.get("patched_layer", layer),
            )
            new = donor_states[index][layers.index(patched_layer), positions]
            new = torch.stack([vectors[text] for text in arm["texts"]]) if arm["texts"] else new
            conditions.append(
                patching.Condition(
                    prompts[index], patched_layer, positions, new, bool(arm["texts"])
                )
            )
        return conditions

    def warm_up() -> dict[str, float]:
        scores = patching.compute_first_logits(model, make_conditions()).float()
        selected = scores[range(len(arms)), [arm["first_token"] for _, arm in arms]]
        return {
            "greedy_agreement": (scores.amax(-1) - selected <= LOGIT_TOLERANCE)
            .float()
            .mean()
            .item()
        }

    def run() -> None:
        if texts:
            pairs = zip(patching.capture_activations(blocks, prompts, layers), rows, strict=True)
            vectors = torch.cat([states[0, row["positions"]] for states, row in pairs])
            models.generate(
                av, workload, vectors, [settings.MAX_NEW_TOKENS] * len(vectors), sample=True
            )
        patching.generate_replies(model, make_conditions())

    return _make_trial(workload, warm_up, run)


def make_command_trial(workload: Workload) -> Trial:
    dtype, text = get_dtype(workload.case.dtype), workload.load_outputs()["text"]
    arguments = (workload.directory, text, workload.case.lora_rank, dtype)
    run = partial(run_python, "-m", __name__, *arguments)
    return Trial(lambda: {"mse": float(run())}, run, dtype, uses_subprocess=True)


@torch.no_grad()
def _explain_text(directory: str, text: str, rank: str, dtype: str) -> float:
    workload = Workload(Path(directory), Case("command", 1, 0, dtype=dtype, lora_rank=int(rank)))
    tokenizer = models.load_tokenizer(workload)
    vectors = models.load_base(workload, truncate=True)(to_tensor([tokenizer.encode(text)]))[0][
        0
    ].float()
    lengths = [settings.MAX_NEW_TOKENS] * len(vectors)
    responses = models.generate(
        load_merged(workload, "av"), workload, vectors, lengths, sample=False
    )
    texts = [text.strip() for text in tokenizer.batch_decode(responses, skip_special_tokens=True)]
    return (
        models.compute_squared_errors(_make_reconstructor(workload)(texts), vectors).mean().item()
    )


def _make_sft_trial(
    workload: Workload, optimizer: Optimizer, loss: Callable[[slice], Any]
) -> Trial:
    def step() -> dict[str, float]:
        values = optimizer.step(map(loss, _list_microbatches(workload)))
        return dict(zip(("loss", "grad_norm"), values, strict=True))

    return _make_trial(workload, step, step)


def make_av_sft_trial(workload: Workload) -> Trial:
    model, vectors, mask = (
        load_adapted(workload, "av"),
        to_tensor(workload.vectors),
        models.make_response_mask(workload),
    )
    responses = models.pad_rows(workload.responses)
    compile_blocks(model)

    def compute_loss(rows: slice) -> Any:
        return (
            -compute_logprobs(model, workload, vectors[rows], responses[rows])[mask[rows]].sum()
            / mask.sum()
        )

    return _make_sft_trial(workload, Optimizer(model), compute_loss)


def make_ar_sft_trial(workload: Workload) -> Trial:
    ar, head, tokenizer = (
        load_adapted(workload, "ar"),
        models.load_head(workload),
        models.load_tokenizer(workload),
    )

    compile_blocks(ar)

    def compute_loss(rows: slice) -> Any:
        predicted = models.predict(
            ar, head, models.encode_ar_prompts(workload, tokenizer, workload.texts[rows])
        )
        return (
            models.compute_squared_errors(predicted, to_tensor(workload.vectors[rows])).sum()
            / workload.case.num_rows
        )

    return _make_sft_trial(workload, Optimizer(ar, head.requires_grad_()), compute_loss)


def make_grpo_trial(workload: Workload, is_full: bool = False) -> Trial:
    """One AR pass gives the reward and its gradient. Full fine-tuning keeps no float32 copy."""
    if is_full:
        av, ar = (load_merged(workload, component).requires_grad_() for component in ("av", "ar"))
        frozen = copy.deepcopy(av)
    else:
        frozen = av = load_adapted(workload, "av", ("default", "reference"))
        ar = load_adapted(workload, "ar")
    compile_blocks(av)
    compile_blocks(ar)
    set_adapter = (lambda _name: None) if is_full else av.set_adapter
    head = models.load_head(workload).requires_grad_()
    av_optimizer, ar_optimizer = Optimizer(av), Optimizer(ar, head)
    outputs, mask = workload.load_outputs(), models.make_response_mask(workload)
    vectors = to_tensor(outputs["vectors"]).repeat_interleave(workload.case.group_size, dim=0)
    # The AR always reads nla_jax's first rollouts, so it spends no time on tokenization.
    ar_rows = [
        ids[:i].tolist() for ids, i in zip(outputs["ar_tokens"], outputs["ar_lengths"], strict=True)
    ]

    def learn(responses: Any) -> dict[str, float]:
        errors = torch.empty(len(ar_rows), device=models.DEVICE)

        def compute_ar_loss(rows: slice) -> Any:
            batch_errors = models.compute_squared_errors(
                models.predict(ar, head, ar_rows[rows]), vectors[rows]
            )
            errors[rows] = batch_errors.detach()
            return batch_errors.sum() / len(ar_rows)

        ar_mse, ar_norm = ar_optimizer.step(map(compute_ar_loss, _list_microbatches(workload)))
        rewards = -errors.view(-1, workload.case.group_size)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)

        def compute_av_loss(rows: slice) -> Any:
            set_adapter("reference")
            with torch.no_grad():
                reference = compute_logprobs(frozen, workload, vectors[rows], responses[rows])
            set_adapter("default")
            policy = compute_logprobs(av, workload, vectors[rows], responses[rows])
            log_ratio = (reference - policy).clamp(max=12)
            losses = (
                KL_BETA * (log_ratio.expm1() - log_ratio) - advantages.view(-1, 1)[rows] * policy
            )
            return ((losses * mask[rows]).sum(1) / mask[rows].sum(1)).sum() / len(ar_rows)

        _, av_norm = av_optimizer.step(map(compute_av_loss, _list_microbatches(workload)))
        return {"ar_loss": ar_mse, "av_grad_norm": av_norm, "ar_grad_norm": ar_norm}

    def step() -> None:
        if not is_full:
            av.merge_adapter()
        responses = models.generate(av, workload, vectors, workload.lengths, sample=True)
        if not is_full:
            av.unmerge_adapter()
        learn(responses)

    return _make_trial(
        workload, lambda: learn(to_tensor(outputs["responses"])[:, : mask.shape[1]].long()), step
    )


make_gcg_beta0_trial = make_gcg_trial
make_grpo_full_trial = partial(make_grpo_trial, is_full=True)
make_donor_sweep_trial = make_redirect_trial
make_ridge_trial = make_sklearn_trial

if __name__ == "__main__":
    print(_explain_text(*sys.argv[1:]))
