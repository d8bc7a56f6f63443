"""Extract a model's activations and next-token predictions at given positions of texts."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from nla_jax.inference.batching import make_padded_batches
from nla_jax.inference.packing import IndexRows, PackedBatch, map_packed_batches
from nla_jax.models.logprobs import map_sequence_chunks
from nla_jax.models.params import Model
from nla_jax.models.transformer import compute_logits, embed_tokens
from nla_jax.runtime.platform import JitFunction
from nla_jax.runtime.sharding import get_local_rows, shard_batch

EMBEDDING_BATCH_SIZE = 2048


def extract_activations(
    model: Model, layer: int, tokens: IndexRows, positions: IndexRows
) -> list[Float[np.ndarray, "P D"]]:
    """Return the output of block `layer` at each text's positions. No later block runs."""
    model.config.check_layer(layer)
    step = partial(extraction_step, model, layer)
    return map_packed_batches(step, model.runtime.mesh, tokens, positions)


def predict_top_k_tokens(
    model: Model, top_k: int, tokens: IndexRows, positions: IndexRows
) -> list[Int[np.ndarray, "P k"]]:
    """Return the ids of the `top_k` likeliest next tokens at each text's positions."""
    step = partial(_top_k_step, model, top_k)
    return map_packed_batches(step, model.runtime.mesh, tokens, positions)


def lookup_embeddings(model: Model, tokens: Sequence[int]) -> Float[np.ndarray, "B D"]:
    mesh = model.runtime.mesh
    embeddings = [np.empty((0, model.config.hidden_size), np.float32)]
    ids = np.array(tokens, np.int32)[:, None]
    for num_rows, batch in make_padded_batches(ids, mesh, EMBEDDING_BATCH_SIZE):
        outputs = _embedding_step(model, shard_batch(batch, mesh))
        embeddings.append(get_local_rows(outputs, mesh)[:num_rows, 0])
    return np.concatenate(embeddings)


def extract_last_token_outputs(
    extract: Callable[[IndexRows, IndexRows], list[np.ndarray]], contexts: Sequence[list[int]]
) -> list[np.ndarray]:
    """Call `extract` at each context's last token. A context's prefixes share its pass."""
    sequences: list[list[int]] = []
    groups: list[list[int]] = []
    # In descending order, a context follows one that it is a prefix of, if there is any.
    for row in sorted(range(len(contexts)), key=contexts.__getitem__, reverse=True):
        if not sequences or sequences[-1][: len(contexts[row])] != contexts[row]:
            sequences.append(contexts[row])
            groups.append([])
        groups[-1].append(row)
    last_positions = [sorted({len(contexts[row]) - 1 for row in group}) for group in groups]
    all_outputs = extract(sequences, last_positions)
    results: dict[int, np.ndarray] = {}
    for group, positions, outputs in zip(groups, last_positions, all_outputs, strict=True):
        by_position = dict(zip(positions, outputs, strict=True))
        results |= {row: by_position[len(contexts[row]) - 1] for row in group}
    return [results[row] for row in range(len(contexts))]


_embedding_step = JitFunction(embed_tokens)


@partial(JitFunction, static_argnums=1)
def extraction_step(model: Model, layer: int, batch: PackedBatch) -> Float[Array, "B P D"]:
    return batch.compute_hidden_states(model, layer)


@partial(JitFunction, static_argnums=1)
def _top_k_step(model: Model, top_k: int, batch: PackedBatch) -> Int[Array, "B P k"]:
    hidden = batch.compute_hidden_states(model, None)
    model = model.with_head_gathered()
    return map_sequence_chunks(
        model, lambda chunk: jax.lax.top_k(compute_logits(model, chunk), top_k)[1], hidden
    )
