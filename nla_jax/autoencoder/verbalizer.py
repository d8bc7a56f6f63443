"""The AV: a model that reads a vector at the marker in its prompt, and describes it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from nla_jax.autoencoder.explanation import Explanation
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.checkpoints.metadata import VerbalizerMetadata
from nla_jax.inference.batching import (
    get_decode_rows_per_shard,
    make_padded_batches,
    round_to_bucket,
)
from nla_jax.inference.generation import Completions, GenerationRequest, generate
from nla_jax.inference.sampling import SamplingParams, make_row_keys
from nla_jax.models.attention import KeyValues
from nla_jax.models.hooks import EMBEDDING_LAYER, PAD_POSITION, ActivationEdit, l2_normalize
from nla_jax.models.logprobs import compute_token_logprobs
from nla_jax.models.params import Model, Params
from nla_jax.models.sequence_packing import PackedRows, PackedSequences, PackingShape
from nla_jax.models.transformer import encode_prefix, forward, make_position_ids
from nla_jax.runtime import distributed
from nla_jax.runtime.platform import JitFunction, get_platform_profile
from nla_jax.runtime.sharding import (
    count_local_shards,
    get_local_rows,
    get_process_shards,
    shard_batch,
)


@struct.dataclass
class Verbalizer:
    """The prompt's prefix, before the marker, is computed once for a batch. Its suffix is not."""

    model: Model
    metadata: VerbalizerMetadata = struct.field(pytree_node=False)

    @property
    def suffix_ids(self) -> tuple[int, ...]:
        """The prompt from the marker on."""
        return self.metadata.prompt_ids[self.metadata.marker_position :]

    @property
    def response_shift(self) -> int:
        """The offset, from the marker, of the token that predicts a response's first token."""
        return len(self.suffix_ids) - 1

    def with_trainable_params(self, trainable_params: Params) -> "Verbalizer":
        return replace(self, model=self.model.with_trainable_params(trainable_params))

    def encode_prefix(self) -> tuple[KeyValues, ...]:
        ids = self.metadata.prompt_ids[: self.metadata.marker_position]
        return encode_prefix(self.model, jnp.asarray(ids, jnp.int32))

    def make_injection(
        self, vectors: Float[Array, "B P D"], columns: Int[Array, "B P"] | None = None
    ) -> ActivationEdit:
        """Inject at `columns`, by default the first. A marker in a response is just a token."""
        injection = self.metadata.injection
        if columns is None:
            columns = jnp.zeros(vectors.shape[:2], jnp.int32)
        if injection.scale is not None:
            scaled = injection.scale * l2_normalize(vectors)
            return ActivationEdit(EMBEDDING_LAYER, columns, scaled, by_column=True)
        return ActivationEdit(
            injection.block, columns, vectors, add=True, norm_matched=True, by_column=True
        )

    def prepend_suffix(self, responses: Int[Array, "B T"]) -> Int[Array, "B W"]:
        suffixes = jnp.tile(jnp.asarray(self.suffix_ids, jnp.int32), (len(responses), 1))
        return jnp.concatenate([suffixes, responses], axis=1)

    def sample(self, vectors: Float[Array, "G D"], request: GenerationRequest) -> Completions:
        """Sample B / G completions for each vector."""
        tokens = self.prepend_suffix(jnp.zeros((len(vectors), 0), jnp.int32))
        positions = self.metadata.marker_position + jnp.indices(tokens.shape)[1]
        edits = [self.make_injection(vectors[:, None])]
        return generate(self.model, tokens, positions, request, self.encode_prefix(), edits)

    def compute_response_states(
        self, vectors: Float[Array, "B D"], responses: Int[Array, "B T"], lengths: Int[Array, " B"]
    ) -> Float[Array, "B T D"]:
        """Compute the hidden state that predicts each response token."""
        tokens = self.prepend_suffix(responses[:, :-1])
        shift, start = self.response_shift, self.metadata.marker_position
        output = forward(
            self.model,
            tokens,
            make_position_ids(shift + lengths, tokens.shape[1], start),
            prefixes=self.encode_prefix(),
            edits=[self.make_injection(vectors[:, None])],
        )
        return output.hidden[:, shift:]

    def compute_logprobs(
        self, vectors: Float[Array, "B D"], responses: Int[Array, "B T"], lengths: Int[Array, " B"]
    ) -> Float[Array, "B T"]:
        hidden = self.compute_response_states(vectors, responses, lengths)
        return compute_token_logprobs(self.model, hidden, responses)

    def pack_responses(
        self, responses: Int[Array, "B T"], lengths: Int[Array, " B"], shape: PackingShape
    ) -> PackedSequences:
        """Assign responses to the micro-batches of `compute_packed_states`."""
        shift, mesh = self.response_shift, self.model.runtime.mesh
        sequence_lengths = jnp.where(lengths > 0, shift + lengths, 0)
        return PackedSequences.from_lengths(
            sequence_lengths, shift + responses.shape[1], shape, mesh
        )

    def compute_packed_states(
        self,
        prefixes: Sequence[KeyValues],
        rows: PackedRows,
        vectors: Float[Array, "B D"],
        responses: Int[Array, "B T"],
    ) -> Float[Array, "R W D"]:
        """Run the responses that `rows` selects, each after the prompt's suffix.

        The state at offset `response_shift + i` of a sequence predicts token i of its response.
        """
        start = self.metadata.marker_position
        positions = rows.get_positions(start)
        marker_columns = jnp.where(rows.is_filled, rows.first_columns, PAD_POSITION)
        return forward(
            self.model,
            rows.gather_tokens(self.prepend_suffix(responses)),
            positions,
            prefixes=prefixes,
            edits=[self.make_injection(rows.gather_sequences(vectors), marker_columns)],
            branch_positions=jnp.full_like(positions, start),
        ).hidden

    def compute_excerpt_states(
        self,
        vectors: Float[Array, "B D"],
        excerpts: Int[Array, "B T"],
        offsets: Int[Array, "B T"],
        lengths: Int[Array, " B"],
    ) -> Float[Array, "B T D"]:
        """Compute the hidden states of the tokens at some `offsets` of each response.

        All other tokens after the marker are left out, so this is cheap and not exact.
        """
        is_token = jnp.arange(excerpts.shape[1]) < lengths[:, None]
        positions = jnp.where(is_token, len(self.metadata.prompt_ids) + offsets, PAD_POSITION)
        prepend = partial(jnp.pad, pad_width=[(0, 0), (1, 0)])
        output = forward(
            self.model,
            prepend(excerpts, constant_values=self.suffix_ids[0]),
            prepend(positions, constant_values=self.metadata.marker_position),
            prefixes=self.encode_prefix(),
            edits=[self.make_injection(vectors[:, None])],
        )
        return output.hidden[:, 1:]


logprobs_step = JitFunction(Verbalizer.compute_logprobs)


def explain_vectors(
    verbalizer: Verbalizer,
    tokenizer: Tokenizer,
    vectors: Float[np.ndarray, "B D"],
    seeds: Int[np.ndarray, "B 2"],
    max_lengths: Int[np.ndarray, " B"],
    sampling: SamplingParams,
    batch_size: int | None = None,
) -> list[Explanation]:
    """Generate an explanation for each of this process's vectors.

    Args:
        verbalizer: The AV.
        tokenizer: The AV's.
        vectors: The activations to explain.
        seeds: From `make_row_seeds`.
        max_lengths: The most tokens for each row.
        sampling: Temperature and filters.
        batch_size: Rows that this process decodes at once; by default as many as are fastest.
    """
    mesh = verbalizer.model.runtime.mesh
    # Nearby lengths share a compiled program.
    max_new_tokens = round_to_bucket(distributed.all_reduce_max(max_lengths.max(initial=1)))
    if batch_size is None:
        num_tokens = len(verbalizer.suffix_ids) + max_new_tokens
        batch_size = get_decode_rows_per_shard(verbalizer.model, num_tokens) * count_local_shards(
            mesh
        )
    max_active_rows = batch_size * get_process_shards(mesh).count
    queue_size = batch_size * get_platform_profile(mesh).decode_queue_factor
    explanations: list[Explanation] = []
    for num_rows, batch in make_padded_batches((vectors, seeds, max_lengths), mesh, queue_size):
        completions = explain_step(
            verbalizer, max_new_tokens, max_active_rows, sampling, *shard_batch(batch, mesh)
        )
        explanations += parse_completions(tokenizer, get_local_rows(completions, mesh))[:num_rows]
    return explanations


def parse_completions(tokenizer: Tokenizer, completions: Completions) -> list[Explanation]:
    rows = completions.to_lists()
    return list(map(Explanation.parse, tokenizer.decode_all(rows), rows))


@partial(JitFunction, static_argnums=(1, 2))
def explain_step(
    verbalizer: Verbalizer,
    max_new_tokens: int,
    max_active_rows: int,
    sampling: SamplingParams,
    vectors: Float[Array, "B D"],
    seeds: Int[Array, "B 2"],
    max_lengths: Int[Array, " B"],
) -> Completions:
    request = GenerationRequest(
        make_row_keys(seeds),
        max_lengths,
        sampling,
        max_new_tokens,
        verbalizer.metadata.stop_ids,
        max_active_rows=max_active_rows,
    )
    return verbalizer.sample(vectors, request)
