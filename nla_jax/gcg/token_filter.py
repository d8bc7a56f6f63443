"""Predicting on the device whether token ids are unchanged by decoding and re-encoding.

A token must round-trip alone, and must not merge with a neighbor. In byte-pair encoding, two tokens
merge if the last piece of the first and the first piece of the second have a merge rule that
applies before either is merged within its own token. So each token's edge pieces are recorded.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, UInt32

from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer

NO_TOKEN = -1
_NO_MERGE_RANK = 2**31 - 1
_MAX_EDGE_PIECES = 8  # later pieces of an edge are not checked

Edge = list[tuple[str, int]]  # each successive piece, and the rank of the merge that replaces it


@struct.dataclass
class TokenFilter:
    """Tables of a BPE vocabulary. The last axis of an edge holds a piece id and a merge rank."""

    round_trips: Bool[Array, " V"]
    left_edges: Int[Array, "V pieces 2"]
    right_edges: Int[Array, "V pieces 2"]
    merge_keys: UInt32[Array, " M"]  # sorted
    merge_ranks: Int[Array, " M"]

    def is_stable_boundary(
        self, left: Int[Array, " *B"], right: Int[Array, " *B"]
    ) -> Bool[Array, " *B"]:
        """Return whether no merge crosses the boundary of the tokens `left` and `right`."""
        before = self.right_edges[left][..., :, None, :]
        after = self.left_edges[right][..., None, :, :]
        keys = _compute_pair_key(before[..., 0], after[..., 0], len(self.round_trips))
        indices = jnp.minimum(jnp.searchsorted(self.merge_keys, keys), len(self.merge_keys) - 1)
        ranks = self.merge_ranks[indices]
        has_rule = self.merge_keys[indices] == keys
        # Among merges of equal rank, the leftmost applies first.
        merges = has_rule & (ranks < before[..., 1]) & (ranks <= after[..., 1])
        return ~merges.any((-1, -2)) | (left == NO_TOKEN) | (right == NO_TOKEN)


@lru_cache(maxsize=2)
def build_token_filter(tokenizer: Tokenizer, vocab_size: int) -> TokenFilter:
    """Build the tables for a model's `vocab_size`, which may exceed the size of `tokenizer`."""
    round_trips = np.zeros(vocab_size, bool)
    encodings = tokenizer.encode_all(tokenizer.token_texts)[:vocab_size]
    round_trips[: len(encodings)] = [ids == [token_id] for token_id, ids in enumerate(encodings)]
    round_trips[[token_id for token_id in tokenizer.special_ids if token_id < vocab_size]] = False

    vocab, merges = tokenizer.get_bpe_merges()
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    edges = np.full((2, vocab_size, _MAX_EDGE_PIECES, 2), (0, -1), np.int32)
    for token, token_id in vocab.items():
        if token_id < vocab_size and all(character in vocab for character in token):
            for side, edge in enumerate(_trace_edges(token, ranks)):
                entries = [(vocab[piece], rank) for piece, rank in edge[:_MAX_EDGE_PIECES]]
                edges[side, token_id, : len(entries)] = entries
    pairs = np.array([(vocab[left], vocab[right]) for left, right in merges] or [(0, 0)])
    keys = _compute_pair_key(pairs[:, 0], pairs[:, 1], vocab_size)
    order = np.argsort(keys).astype(np.int32)
    return TokenFilter(round_trips, edges[0], edges[1], keys[order], order)  # type: ignore[arg-type]


def _compute_pair_key(
    left: Array | np.ndarray, right: Array | np.ndarray, vocab_size: int
) -> Array | np.ndarray:
    # This overflows above 65,536 tokens. A rare collision rejects a valid substitution.
    return left.astype(np.uint32) * np.uint32(vocab_size) + right.astype(np.uint32)


def _trace_edges(token: str, ranks: Mapping[tuple[str, str], int]) -> tuple[Edge, Edge]:
    """Run BPE on the characters of `token`, recording its first and its last piece."""
    pieces = list(token)
    left_edge: Edge = []
    right_edge: Edge = []
    while len(pieces) > 1:
        pair_ranks = [ranks.get(pair, _NO_MERGE_RANK) for pair in pairwise(pieces)]
        if (rank := min(pair_ranks)) == _NO_MERGE_RANK:
            break
        index = pair_ranks.index(rank)
        if index == 0:
            left_edge.append((pieces[0], rank))
        if index == len(pair_ranks) - 1:
            right_edge.append((pieces[-1], rank))
        pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
    return [*left_edge, (pieces[0], _NO_MERGE_RANK)], [*right_edge, (pieces[-1], _NO_MERGE_RANK)]
