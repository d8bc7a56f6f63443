"""Training batches from disk. Each process reads and tokenizes only its own shards' rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nla_jax.arithmetic import ceil_divide
from nla_jax.data.record_store import Records, RecordStore
from nla_jax.data.splits import get_step_row_indices
from nla_jax.inference.batching import pad_rows, pad_to, round_to_bucket
from nla_jax.models.sequence_packing import PackingShape
from nla_jax.planning.microbatching import MicrobatchPlan
from nla_jax.runtime import distributed
from nla_jax.runtime.sharding import count_shards, get_process_shards, replicate, shard_batch
from nla_jax.training.sft import ExcerptBatch

NUM_SAMPLE_ROWS = 2048
NUM_SAMPLE_BATCHES = 32
EXCERPT_LENGTH_QUANTILE = 0.8  # longer excerpts are truncated

# Maps texts to the prefix that all of their rows start with, and the rest of each row.
Encoder = Callable[[Sequence[str]], tuple[list[int], list[list[int]]]]


class TokenizedBatch(NamedTuple):
    prefix: Int[Array, " S"]
    vectors: Float[Array, "B D"]
    tokens: Int[Array, "B T"]
    lengths: Int[Array, " B"]


@dataclass(frozen=True)
class BatchSampler:
    """Selects each step's rows. They depend on the seed and the step, and not on the mesh."""

    rows: RecordStore
    batch_size: int
    microbatches: MicrobatchPlan
    seed: int
    mesh: Mesh

    @property
    def batch_indices(self) -> Int[np.ndarray, " B"]:
        """This process's indices in the batch. Those from `batch_size` on are padding."""
        return get_process_shards(self.mesh).get_row_indices(self.microbatches.padded_batch_size)

    @property
    def steps_per_epoch(self) -> int:
        return ceil_divide(len(self.rows), self.batch_size)

    def read_batch(self, step: int) -> Records:
        """Return the vectors for all of `batch_indices`, and the texts of the real rows."""
        row_indices = get_step_row_indices(step, self.batch_size, len(self.rows), self.seed)
        indices = self.batch_indices
        vectors, texts = self.rows.take(row_indices[indices[indices < self.batch_size]])
        return pad_to(vectors, len(indices)), texts


class DataLoader:
    """Tokenizes batches. They have one length, unless a row is longer than any in the sample."""

    def __init__(self, sampler: BatchSampler, encode: Encoder) -> None:
        self.sampler = sampler
        self.encode = encode
        prefix, self.sample = encode(sample_records(sampler.rows)[1])
        self.prefix_length = len(prefix)
        self._lengths = np.array([len(row) for row in self.sample], np.int32)
        self.median_length = int(np.median(self._lengths))

    def fit_packing_shape(self, num_extra_tokens: int) -> PackingShape:
        """Choose the micro-batch shape for rows that each gain `num_extra_tokens` in the step."""
        sampler, lengths = self.sampler, self._lengths + num_extra_tokens
        # Permutations, so that a dataset of one batch is sampled exactly.
        indices = [
            get_step_row_indices(step, sampler.batch_size, len(lengths), seed=0)
            for step in range(NUM_SAMPLE_BATCHES)
        ]
        batches = pad_to(lengths[np.transpose(indices)], sampler.microbatches.padded_batch_size).T
        by_shard = batches.reshape(len(batches), count_shards(sampler.mesh, "batch"), -1)
        return sampler.microbatches.fit_packing_shape(sampler.mesh, by_shard, int(lengths.max()))

    def get_batch(self, step: int) -> TokenizedBatch:
        mesh, length = self.sampler.mesh, int(self._lengths.max())
        vectors, texts = self.sampler.read_batch(step)
        prefix, rows = self.encode(texts)
        longest = distributed.all_reduce_max(max(map(len, rows), default=1))
        if longest > length:
            length = round_to_bucket(longest)
        arrays = shard_batch((vectors, *pad_rows(rows, length, len(vectors))), mesh)
        return TokenizedBatch(replicate(np.array(prefix, np.int32), mesh), *arrays)


def sample_records(rows: RecordStore) -> Records:
    """Read evenly spaced rows, to estimate statistics of all of them."""
    return rows.take(range(0, len(rows), ceil_divide(len(rows), NUM_SAMPLE_ROWS)))


class ExcerptLoader:
    """Loads responses without the boilerplate that most of them share, which is learned quickly.

    It reads the same rows as `loader`, in another order.
    """

    def __init__(self, loader: DataLoader, batch_size: int) -> None:
        sampler, sample = loader.sampler, loader.sample
        microbatches = MicrobatchPlan.create(batch_size, count_shards(sampler.mesh, "batch"))
        self.encode = loader.encode
        self.sampler = replace(
            sampler, batch_size=batch_size, microbatches=microbatches, seed=sampler.seed + 2**31
        )
        counts = Counter(bigram for row in sample for bigram in set(pairwise(row)))
        self._common_bigrams = {key for key, count in counts.items() if count > len(sample) / 2}
        lengths = [len(self._find_offsets(row)) for row in sample]
        self._length = max(1, int(np.quantile(lengths, EXCERPT_LENGTH_QUANTILE)))

    def get_batch(self, step: int) -> ExcerptBatch:
        vectors, texts = self.sampler.read_batch(step)
        responses = self.encode(texts)[1]
        excerpts = [self._find_offsets(row)[: self._length] for row in responses]
        offsets, lengths = pad_rows(excerpts, self._length, len(vectors))
        padded, _ = pad_rows(responses, max(map(len, responses), default=1) + 1, len(vectors))
        tokens, targets = (np.take_along_axis(padded, offsets + n, axis=1) for n in (0, 1))
        arrays = (vectors, tokens, offsets, targets, lengths)
        return ExcerptBatch(*shard_batch(arrays, self.sampler.mesh))

    def _find_offsets(self, response: list[int]) -> list[int]:
        """Return the offsets of the tokens after which responses differ."""
        bigrams = enumerate(pairwise(response))
        return [offset for offset, bigram in bigrams if bigram not in self._common_bigrams]
