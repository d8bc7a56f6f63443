"""Mean negative log-likelihood per token, in nats, under the AV and under the base model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nla_jax.autoencoder.explanation import OPEN_TAG
from nla_jax.autoencoder.nla import NLA
from nla_jax.autoencoder.verbalizer import Verbalizer, logprobs_step
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.inference.batching import BatchShape, map_by_length, pad_rows, pad_to
from nla_jax.models.logprobs import compute_token_logprobs
from nla_jax.models.params import Model
from nla_jax.models.transformer import forward, make_position_ids
from nla_jax.runtime.config import Runtime
from nla_jax.runtime.platform import JitFunction
from nla_jax.runtime.sharding import get_local_rows, shard_batch


def append_open_tag(nla: NLA) -> Verbalizer:
    """Return the AV with the opening tag appended to its prompt."""
    av = nla.verbalizer
    prompt_ids = (*av.metadata.prompt_ids, *nla.tokenizer.encode(f"{OPEN_TAG}\n"))
    return replace(av, metadata=av.metadata.replace(prompt_ids=prompt_ids))


def compute_av_nll(
    nla: NLA, vectors: Float[np.ndarray, "B D"], texts: Sequence[str]
) -> Float[np.ndarray, " B"]:
    """Score each text as the AV's explanation of its vector.

    Args:
        nla: An NLA with an AV.
        vectors: The injected activations.
        texts: The explanations, without tags. The tags are not scored.

    Returns:
        Each text's mean NLL, or NaN if it is empty.
    """
    token_rows = nla.tokenizer.encode_all(texts)
    step = partial(logprobs_step, append_open_tag(nla))
    return _compute_mean_nlls(_compute_logprobs(step, nla.runtime.mesh, token_rows, vectors))


def compute_base_nll(
    base: PretrainedModel, runtime: Runtime, texts: Sequence[str], skip: int
) -> Float[np.ndarray, " B"]:
    """Score texts under the base model, without a prompt.

    Args:
        base: The model.
        runtime: Its dtype and mesh.
        texts: The texts.
        skip: The number of leading tokens, after any BOS, that are not scored. At least 1.

    Returns:
        Each text's mean NLL, or NaN if no token remains.
    """
    token_rows = base.tokenizer.encode_all(texts, bos=True)
    num_bos_tokens = len(base.tokenizer.encode("", bos=True))
    step = partial(_next_token_step, base.load(runtime))
    logprobs = _compute_logprobs(step, runtime.mesh, token_rows)
    # Position i holds the log-probability of token i + 1.
    return _compute_mean_nlls([row[num_bos_tokens + skip - 1 : -1] for row in logprobs])


@JitFunction
def _next_token_step(
    model: Model, tokens: Int[Array, "B T"], lengths: Int[Array, " B"]
) -> Float[Array, "B T"]:
    hidden = forward(model, tokens, make_position_ids(lengths, tokens.shape[1])).hidden
    return compute_token_logprobs(model, hidden, tokens[:, np.roll(np.arange(tokens.shape[1]), -1)])


def _compute_logprobs(
    step: Callable[..., Array], mesh: Mesh, rows: Sequence[Sequence[int]], *row_inputs: np.ndarray
) -> list[np.ndarray]:
    """Call `step(*row_inputs, tokens, lengths)` on length-bucketed batches, and unpad its rows."""

    def run_batch(indices: list[int], shape: BatchShape) -> np.ndarray:
        batch = [pad_to(array[indices], shape.num_rows) for array in row_inputs]
        batch += pad_rows([rows[index] for index in indices], shape.length, shape.num_rows)
        return get_local_rows(step(*shard_batch(batch, mesh)), mesh)

    padded = map_by_length(run_batch, list(map(len, rows)), mesh)
    return [logprobs[: len(row)] for logprobs, row in zip(padded, rows, strict=True)]


def _compute_mean_nlls(logprobs: Sequence[np.ndarray]) -> Float[np.ndarray, " B"]:
    return np.array([-row.mean(dtype=float) if len(row) else np.nan for row in logprobs])
