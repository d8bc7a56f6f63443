"""Compare the outputs of the base model, AV and AR with the PyTorch reference's.

Each model receives the reference's inputs, so that an error does not propagate to later checks.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from jaxtyping import Array, Float, Int

from nla_jax.autoencoder.metrics import compute_variance, fve, mse, normalize_rows
from nla_jax.autoencoder.nla import NLA
from nla_jax.autoencoder.verbalizer import logprobs_step
from nla_jax.errors import InputError
from nla_jax.inference.batching import pad_rows
from nla_jax.models.hooks import ActivationCapture
from nla_jax.models.params import Model
from nla_jax.models.transformer import forward, make_position_ids
from nla_jax.parity.reference import NUM_COMPARED_TOKENS, ReferenceOutputs
from nla_jax.runtime.platform import JitFunction

# In bfloat16, PyTorch rounds the residual stream and nla_jax keeps it in float32, so most of the
# difference is the reference's rounding error.
TOLERANCES = {
    "float32": {"residual": 1e-3, "logprob": 1e-3, "margin": 1e-2, "cosine": 1e-5, "fve": 1e-3},
    "bfloat16": {"residual": 0.08, "logprob": 0.08, "margin": 1.0, "cosine": 5e-3, "fve": 0.02},
}
MAX_TEXT_TOKENS = 2048
_MAX_CHARACTERS_PER_TOKEN = 32  # Bounds how much of a long text is tokenized.
TEXTS = (
    "The ferry left before dawn, and by the time the fog had lifted we could see the",
    "To make the dough, rub the cold butter into the flour until it looks like coarse",
    "The central bank kept its rate at 4.25% on Thursday, saying that inflation had",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) //",
    "In the second half, the visitors scored twice within five minutes and never",
    "Mitochondria carry their own DNA, which in most animals is inherited only from the",
    '"I never said that," she replied, folding the letter and putting it back in her',
    "Le train pour Lyon partira avec dix minutes de retard, voie numéro",
)


@dataclass(frozen=True)
class Check:
    """A measured value and its upper limit. A check with no limit is informational."""

    name: str
    value: float
    limit: float | None = None

    @property
    def passed(self) -> bool:
        return self.limit is None or bool(self.value <= self.limit)  # NaN fails.


def select_texts(nla: NLA, texts: Sequence[str]) -> list[str]:
    """Truncate long texts and drop short ones; raise an `InputError` if none remains."""
    tokenizer = nla.base_model.tokenizer
    context_length = nla.base_model.config.max_position_embeddings
    max_length = min(MAX_TEXT_TOKENS, context_length) - NUM_COMPARED_TOKENS
    selected = []
    for text in texts:
        ids = tokenizer.encode(text[: _MAX_CHARACTERS_PER_TOKEN * max_length])
        if len(ids) > NUM_COMPARED_TOKENS:
            selected.append(tokenizer.decode(ids[:max_length]) if len(ids) > max_length else text)
    if not selected:
        raise InputError(f"no text has more than {NUM_COMPARED_TOKENS} tokens")
    return selected


def run_checks(
    load_nla: Callable[[], NLA],
    texts: Sequence[str],
    reference: ReferenceOutputs,
    max_new_tokens: int,
) -> list[Check]:
    """Run every check.

    Args:
        load_nla: Opens the NLA. It is called once per model, so that only one is in memory.
        texts: The texts that the reference processed.
        reference: Its outputs.
        max_new_tokens: The length limit that it used.

    Returns:
        The checks of the base model, then those of each component that the NLA has.
    """
    nla = load_nla()
    limits = TOLERANCES[nla.runtime.dtype]
    vectors = np.stack([nla.activations(text)[-1] for text in texts])
    checks = list(_check_base_model(nla, texts, vectors, reference, limits))
    reference_vectors = reference.arrays["residuals"][nla.layer, :, -1]
    if "av" in nla.checkpoint.components:
        nla = load_nla()
        checks += _check_verbalizer(nla, reference_vectors, reference, max_new_tokens, limits)
    if "ar" in nla.checkpoint.components:
        nla = load_nla()
        checks += _check_reconstructor(nla, vectors, reference_vectors, reference, limits)
    return checks


def _check_base_model(
    nla: NLA,
    texts: Sequence[str],
    vectors: Float[np.ndarray, "B D"],
    reference: ReferenceOutputs,
    limits: dict[str, float],
) -> Iterator[Check]:
    rows = reference.results["text_ids"]
    yield _count_mismatches("texts with other token ids", list(map(nla.token_ids, texts)), rows)

    max_length = max(map(len, rows))
    outputs = [_capture_last_tokens(nla.base, *pad_rows([ids], max_length)) for ids in rows]
    actual = np.concatenate(outputs, axis=1)
    expected = reference.arrays["residuals"]
    for layer, (actual_hidden, expected_hidden) in enumerate(zip(actual, expected, strict=True)):
        error = _compute_relative_error(actual_hidden, expected_hidden)
        yield Check(f"layer {layer}, relative error", error, limits["residual"])
    error = _compute_relative_error(vectors, expected[nla.layer, :, -1])
    yield Check("activations, relative error", error, limits["residual"])


def _check_verbalizer(
    nla: NLA,
    vectors: Float[np.ndarray, "B D"],
    reference: ReferenceOutputs,
    max_new_tokens: int,
    limits: dict[str, float],
) -> Iterator[Check]:
    av = nla.verbalizer
    yield _count_mismatches(
        "AV prompts with other token ids",
        [list(av.metadata.prompt_ids)],
        [reference.results["prompt_ids"]],
    )

    completions = reference.results["completions"]
    responses, lengths = pad_rows([completion["ids"] for completion in completions], max_new_tokens)
    logprobs = np.asarray(logprobs_step(av, vectors, responses, lengths))
    differences = [
        row[:length] - completion["logprobs"]
        for row, length, completion in zip(logprobs, lengths, completions, strict=True)
    ]
    error = float(np.abs(np.concatenate(differences)).mean())
    yield Check("AV log-probabilities, mean error", error, limits["logprob"])

    # Tokens after a row's first mismatch have different contexts, so they are not compared.
    num_matches = 0
    margins = []
    explanations = nla.explain(vectors, 0.0, max_new_tokens)
    for explanation, completion in zip(explanations, completions, strict=True):
        matches = map(operator.eq, explanation.token_ids, completion["ids"])
        prefix_length = sum(takewhile(bool, matches))
        num_matches += prefix_length
        margins += completion["margins"][prefix_length : prefix_length + 1]
    yield Check("AV greedy token agreement", num_matches / (num_matches + len(margins)))
    yield Check("AV widest margin at a difference", max(margins, default=0.0), limits["margin"])


def _check_reconstructor(
    nla: NLA,
    vectors: Float[np.ndarray, "B D"],
    reference_vectors: Float[np.ndarray, "B D"],
    reference: ReferenceOutputs,
    limits: dict[str, float],
) -> Iterator[Check]:
    texts = reference.results["explanations"]
    prefix, rows = nla.reconstructor.encode(nla.tokenizer, texts)
    prompts = [prefix + row for row in rows]
    yield _count_mismatches("AR prompts with other token ids", prompts, reference.results["ar_ids"])

    actual = nla.reconstruct(texts)
    expected = reference.arrays["reconstructions"]
    cosines = (normalize_rows(actual) * normalize_rows(expected)).sum(-1)
    yield Check("AR reconstructions, 1 - least cosine", 1 - cosines.min(), limits["cosine"])

    variance = nla.variance or compute_variance(reference_vectors)
    if variance:
        jax_fve = fve(actual, vectors, variance)
        torch_fve = fve(expected, reference_vectors, variance)
        yield Check("FVE, nla_jax", jax_fve)
        yield Check("FVE, PyTorch", torch_fve)
        yield Check("FVE gap", abs(jax_fve - torch_fve), limits["fve"] * max(1, 1 - torch_fve))
    else:
        gap = abs(mse(actual, vectors).mean() - mse(expected, reference_vectors).mean())
        yield Check("MSE gap", gap, limits["fve"])


def _count_mismatches(
    name: str, actual: Sequence[list[int]], expected: Sequence[list[int]]
) -> Check:
    return Check(name, sum(left != right for left, right in zip(actual, expected, strict=True)), 0)


def _compute_relative_error(
    actual: Float[np.ndarray, "*B D"], expected: Float[np.ndarray, "*B D"]
) -> float:
    """Average per-token errors, so that a token with a large norm does not dominate."""
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(errors.mean())


@JitFunction
def _capture_last_tokens(
    model: Model, tokens: Int[Array, "B T"], lengths: Int[Array, " B"]
) -> Float[Array, "L B P D"]:
    positions = lengths[:, None] + np.arange(-NUM_COMPARED_TOKENS, 0)
    capture = ActivationCapture(np.arange(model.config.num_hidden_layers), positions)
    output = forward(model, tokens, make_position_ids(lengths, tokens.shape[1]), capture=capture)
    assert output.captured is not None
    return output.captured
