"""Ablations of a round-trip score, and the effect of reconstructions on the next-token logits."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import log_softmax

from nla_jax.arithmetic import ceil_divide
from nla_jax.autoencoder.explanation import remove_paragraph, split_paragraphs
from nla_jax.autoencoder.metrics import fve, normalize_rows
from nla_jax.autoencoder.nla import NLA
from nla_jax.evaluation.contexts import decode_contexts, encode_contexts
from nla_jax.inference.patching import Patch, run_patched

MAX_ROWS = 256
MAX_ROWS_FOR_MEAN = 2**14
MAX_PARAGRAPHS = 6
LAST_TOKEN_COUNTS = (1, 3, 6)


def compute_breakdown(
    nla: NLA,
    vectors: Float[np.ndarray, "B D"],
    texts: Sequence[str],
    contexts: Sequence[str] | None,
    variance: float,
) -> dict[str, Any]:
    """Compute the ablation metrics on up to `MAX_ROWS` evenly spaced explanations.

    Args:
        nla: An NLA with an AR.
        vectors: All activations of the set.
        texts: The explanations of the first `len(texts)` vectors.
        contexts: Each vector's context, if known.
        variance: The denominator of FVE.

    Returns:
        The `breakdown` of `nla eval`. A metric that lacks contexts or the base model is None.
    """
    rows = np.unique(np.linspace(0, len(texts) - 1, MAX_ROWS).astype(int))
    targets = vectors[rows]
    explanations = [texts[row] for row in rows]
    predictions = nla.reconstruct(explanations)

    def compute_fve(candidates: Sequence[str]) -> float:
        return fve(nla.reconstruct(candidates), targets, variance)

    median_paragraphs = int(np.median([len(split_paragraphs(text)) for text in explanations]))
    metrics: dict[str, Any] = {
        "rows": len(rows),
        "fve": fve(predictions, targets, variance),
        "fve_without_paragraph": [
            compute_fve([remove_paragraph(text, index) for text in explanations])
            for index in range(min(median_paragraphs, MAX_PARAGRAPHS))
        ],
        "fve_true_last_tokens": None,
        "splice_kl": None,
    }
    if contexts is None:
        return metrics
    model = nla.base_model if nla.has_base else nla.checkpoint.config_source
    token_rows = encode_contexts(model, [contexts[row] for row in rows])

    def decode_last_tokens(count: int) -> list[str]:
        suffixes = [token_ids[-count:] for token_ids in token_rows]
        return decode_contexts(model.tokenizer, suffixes)

    metrics["fve_true_last_tokens"] = {
        str(count): compute_fve(decode_last_tokens(count)) for count in LAST_TOKEN_COUNTS
    }
    if nla.has_base:
        mean = normalize_rows(vectors[:: ceil_divide(len(vectors), MAX_ROWS_FOR_MEAN)]).mean(0)
        substitutes = [predictions, np.broadcast_to(mean, targets.shape)]
        divergences = compute_splice_kl(nla, token_rows, targets, substitutes).mean(0).tolist()
        metrics["splice_kl"] = {"reconstruction": divergences[0], "mean_vector": divergences[1]}
    return metrics


def compute_splice_kl(
    nla: NLA,
    token_rows: Sequence[list[int]],
    vectors: Float[np.ndarray, "B D"],
    substitutes: Sequence[Float[np.ndarray, "B D"]],
) -> Float[np.ndarray, "B substitutes"]:
    """Measure how far the next-token distribution moves when an activation is replaced.

    Args:
        nla: An NLA with its base model.
        token_rows: Each context's token ids.
        vectors: The true activation at each context's last token.
        substitutes: Sets of replacements, each patched in at the activation's norm.

    Returns:
        KL(true || substitute) in nats, for each row and set.
    """
    max_length = nla.base_model.config.max_position_embeddings
    prompts = [token_ids[-max_length:] for token_ids in token_rows]
    # The true vector is also patched in: a context without stored ids may end on another token.
    patches = [
        [Patch(nla.layer, [-1], source[row, None]) for source in (vectors, *substitutes)]
        for row in range(len(prompts))
    ]
    pending: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    divergences = np.empty((len(prompts), len(substitutes)))
    for result in run_patched(nla.base, prompts, patches, 1):
        logprobs = pending[result.prompt]
        logprobs[result.patch] = log_softmax(result.logits.astype(np.float64))
        if len(logprobs) == 1 + len(substitutes):
            true_logprobs, *patched_logprobs = (logprobs[index] for index in sorted(logprobs))
            divergences[result.prompt] = (true_logprobs - patched_logprobs) @ np.exp(true_logprobs)
            del pending[result.prompt]
    return divergences
