"""The AR: blocks 0 to K of the base model, and a linear head on the last token of its prompt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.checkpoints.metadata import ReconstructorMetadata
from nla_jax.checkpoints.prompts import split_template
from nla_jax.errors import InputError
from nla_jax.inference.packing import PackedBatch, map_packed_batches
from nla_jax.models.attention import KeyValues
from nla_jax.models.hooks import l2_normalize
from nla_jax.models.matmul import einsum_with_dtype
from nla_jax.models.params import VALUE_HEAD, Model, Params
from nla_jax.models.sequence_packing import PackedRows
from nla_jax.models.transformer import apply_final_norm, encode_prefix, forward, should_share_prefix
from nla_jax.runtime import distributed
from nla_jax.runtime.platform import JitFunction
from nla_jax.runtime.sharding import replicate


@struct.dataclass
class ARPrompts:
    """Rows of the AR's input, with their common prefix stored once. Padding rows have length 0."""

    prefix: Int[Array, " S"]
    tokens: Int[Array, "B T"]
    lengths: Int[Array, " B"]

    def inline_short_prefix(self, model: Model) -> "ARPrompts":
        """Copy the prefix into every row, unless sharing it repays a pass of `model`."""
        if should_share_prefix(model, len(self.prefix), len(self.tokens)):
            return self
        tokens = jnp.concatenate([jnp.tile(self.prefix, (len(self.tokens), 1)), self.tokens], 1)
        lengths = (self.lengths + len(self.prefix)) * (self.lengths > 0)
        return ARPrompts(self.prefix[:0], tokens, lengths)


@struct.dataclass
class Reconstructor:
    model: Model
    layer: int = struct.field(pytree_node=False)
    metadata: ReconstructorMetadata = struct.field(pytree_node=False)

    def with_trainable_params(self, trainable_params: Params) -> "Reconstructor":
        return replace(self, model=self.model.with_trainable_params(trainable_params))

    def encode_prefix(self, tokens: Int[Array, " S"]) -> tuple[KeyValues, ...]:
        return encode_prefix(self.model, tokens, self.layer)

    def predict_packed(
        self, prefixes: Sequence[KeyValues], rows: PackedRows, prompts: ARPrompts
    ) -> Float[Array, "R P D"]:
        """Predict a vector for each prompt that `rows` selects."""
        positions = rows.get_positions(len(prompts.prefix))
        output = forward(
            self.model,
            rows.gather_tokens(prompts.tokens),
            positions,
            prefixes=prefixes,
            last_layer=self.layer,
            output_indices=rows.last_columns,
            branch_positions=jnp.full_like(positions, len(prompts.prefix)),
        )
        return self.apply_head(output.hidden)

    def apply_head(self, hidden: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        features = self.compute_features(hidden).reshape(-1, hidden.shape[-1])
        vectors = einsum_with_dtype("bi,oi->bo", features, self.model.params[VALUE_HEAD], "float32")
        return vectors.reshape(hidden.shape)

    def compute_features(self, hidden: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        """Compute the head's input. With its norm fixed at sqrt(d), the head cannot diverge."""
        if self.metadata.final_norm:
            hidden = apply_final_norm(self.model, hidden)
        return l2_normalize(hidden) * hidden.shape[-1] ** 0.5 if self.metadata.normalize else hidden

    def encode(
        self, tokenizer: Tokenizer, texts: Sequence[str]
    ) -> tuple[list[int], list[list[int]]]:
        """Tokenize each filled template whole; return the common prefix and the rest of each row.

        Raises:
            InputError: If a prompt has no tokens, or more than the model's context.
        """
        before, after = split_template(self.metadata.template, "explanation")
        # A space stands in for an empty explanation, so that no prompt is empty.
        prompts = [before + (text or " ") + after for text in texts]
        rows = tokenizer.encode_all(prompts, self.metadata.bos)
        for index, row in enumerate(rows):
            if not row:
                raise InputError(f"explanation {index} and the AR's template give no tokens")
            self.model.config.check_length(len(row), f"explanation {index}")
        # The template's last token may merge with the explanation's first.
        template_ids = tokenizer.encode(before, self.metadata.bos)
        columns = zip(*(row[:-1] for row in [template_ids, *rows]), strict=False)
        prefix = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        prefix = prefix[: min(distributed.all_gather_object(len(prefix)))]
        return prefix, [row[len(prefix) :] for row in rows]


def reconstruct_vectors(
    ar: Reconstructor, prefix: Sequence[int], rows: Sequence[Sequence[int]], head: bool = True
) -> Float[np.ndarray, "B D"]:
    """Run the AR on the result of its `encode`. Without the `head`, return the head's inputs."""
    mesh = ar.model.runtime.mesh
    total_rows = sum(distributed.all_gather_object(len(rows)))
    if not should_share_prefix(ar.model, len(prefix), total_rows):
        prefix, rows = [], [[*prefix, *row] for row in rows]
    prefixes = _prefix_step(ar, replicate(np.asarray(prefix, np.int32), mesh)) if prefix else ()
    step = partial(_reconstruct_step, ar, head, prefixes)
    vectors = map_packed_batches(step, mesh, rows, [[len(row) - 1] for row in rows])
    return np.array(vectors, np.float32).reshape(len(rows), ar.model.config.hidden_size)


_prefix_step = JitFunction(Reconstructor.encode_prefix)


@partial(JitFunction, static_argnums=1)
def _reconstruct_step(
    ar: Reconstructor, head: bool, prefixes: tuple[KeyValues, ...], batch: PackedBatch
) -> Float[Array, "B P D"]:
    hidden = batch.compute_hidden_states(ar.model, ar.layer, prefixes)
    return ar.apply_head(hidden) if head else ar.compute_features(hidden)
