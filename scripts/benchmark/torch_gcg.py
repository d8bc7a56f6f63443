"""GCG in PyTorch by the published protocol: every candidate is scored in full, in batches."""

from typing import Any

import torch

from benchmark import torch_models as models
from benchmark import workload as settings
from benchmark.torch_models import DEVICE, to_tensor
from benchmark.workload import Workload

CANDIDATES_PER_BATCH = 64 if DEVICE == "cuda" else 8  # on a CPU, larger batches are slower


class Search:
    def __init__(self, workload: Workload) -> None:
        self.workload, self.tokenizer = workload, models.load_tokenizer(workload)
        self.ar, self.head = models.load_merged(workload, "ar"), models.load_head(workload)
        self.av: Any = models.load_merged(workload, "av") if workload.beta else None
        before, after = workload.metadata["ar"]["template"].split("{explanation}")
        self.prefix, self.suffix, tag = (
            to_tensor(self.tokenizer.encode(text, add_special_tokens=False))
            for text in (before, after, "<explanation>\n")
        )
        self.prompt = torch.cat([models.make_prompts(workload, 1)[0], tag])

    def run(self, ids: Any, vector: Any) -> Any:
        current = self.compute_losses(ids[None], vector)[0]
        for _ in range(self.workload.case.steps):
            scores = self.score_tokens(ids, vector)
            scores[:, self.tokenizer.all_special_ids] = torch.inf
            scores[:, len(self.tokenizer) :] = torch.inf
            scores[range(len(ids)), ids] = torch.inf
            best = scores.topk(settings.TOP_K, largest=False).indices
            indices = torch.randperm(best.numel(), device=DEVICE)[: settings.NUM_CANDIDATES]
            candidates = ids.repeat(len(indices), 1)
            candidates[range(len(indices)), indices // settings.TOP_K] = best.flatten()[indices]
            batches = candidates.split(CANDIDATES_PER_BATCH)
            losses = torch.cat([self.compute_losses(batch, vector) for batch in batches])
            if losses.min() < current:
                ids, current = candidates[losses.argmin()], losses.min()
        return ids

    @torch.no_grad()
    def compute_losses(self, candidates: Any, vector: Any) -> Any:
        rows = models.encode_ar_prompts(
            self.workload, self.tokenizer, self.tokenizer.batch_decode(candidates)
        )
        losses = models.compute_squared_errors(models.predict(self.ar, self.head, rows), vector)
        losses /= settings.VARIANCE
        if self.av:
            tokens = torch.cat([self.prompt.expand(len(candidates), -1), candidates[:, :-1]], 1)
            logits = self._compute_av_logits(vector, candidates.shape[1], input_ids=tokens)
            losses -= self.workload.beta * models.gather_logprobs(logits, candidates).mean(1)
        return losses

    def score_tokens(self, ids: Any, vector: Any) -> Any:
        """Return the loss's first-order estimate for every token at every position."""
        table, embedded = self._embed_tokens(self.ar, torch.cat([self.prefix, ids, self.suffix]))
        hidden = self.ar(inputs_embeds=embedded, use_cache=False)[0][:, -1].float()
        error = models.compute_squared_errors(hidden @ self.head.T, vector)[0] / settings.VARIANCE
        gradients = torch.autograd.grad(error, embedded)[0][0, len(self.prefix) :][: len(ids)]
        scores = (gradients @ table.T).float()
        if self.av:
            table, embedded = self._embed_tokens(self.av, torch.cat([self.prompt, ids]))
            logits = self._compute_av_logits(vector, len(ids) + 1, inputs_embeds=embedded)[:, :-1]
            nll = -models.gather_logprobs(logits, ids[None]).mean()
            gradients = torch.autograd.grad(nll, embedded)[0][0, len(self.prompt) :]
            label_scores = -logits[0].detach().float().log_softmax(-1) / len(ids)
            scores += self.workload.beta * (gradients @ table.T + label_scores)
        return scores

    def _embed_tokens(self, model: Any, ids: Any) -> tuple[Any, Any]:
        embed = model.get_input_embeddings()
        table = embed.weight * embed.embed_scale if hasattr(embed, "embed_scale") else embed.weight
        return table.detach(), embed(ids)[None].detach().requires_grad_()

    def _compute_av_logits(self, vector: Any, count: int, **inputs: Any) -> Any:
        with models.inject_vectors(self.av, self.workload, vector[None]):
            return self.av(**inputs, logits_to_keep=count, use_cache=False).logits
