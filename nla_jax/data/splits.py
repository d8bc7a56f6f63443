"""Assignment of documents to splits, and of rows to training steps."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice

import numpy as np
from jaxtyping import Int

from nla_jax.errors import InputError


def compute_split_sizes(num_documents: int, fractions: Mapping[str, float]) -> dict[str, int]:
    """Divide documents among splits, giving each split at least one.

    Args:
        num_documents: The total.
        fractions: Each split's relative size. They need not sum to 1.

    Returns:
        Each split's number of documents.

    Raises:
        InputError: If there are fewer documents than splits.
    """
    if num_documents < len(fractions):
        raise InputError(
            f"the corpus has {num_documents} documents, and its splits ({', '.join(fractions)}) "
            "need one each"
        )
    cumulative = np.cumsum([0, *fractions.values()]) / sum(fractions.values())
    sizes = np.diff(np.round(cumulative * (num_documents - len(fractions))))
    return {name: 1 + int(size) for name, size in zip(fractions, sizes, strict=True)}


def split_ids(ids: Sequence[str], fractions: Mapping[str, float]) -> dict[str, set[str]]:
    """Partition already shuffled `ids` into consecutive runs, by `compute_split_sizes`."""
    remaining = iter(ids)
    sizes = compute_split_sizes(len(ids), fractions)
    return {name: set(islice(remaining, size)) for name, size in sizes.items()}


def get_step_row_indices(
    step: int, batch_size: int, num_rows: int, seed: int, first: int = 0
) -> Int[np.ndarray, " B"]:
    """Select a training step's rows. It is stateless, so a checkpoint needs no data position.

    Args:
        step: The step index, from 0.
        batch_size: The number of rows. A batch continues into the next epoch if necessary.
        num_rows: The size of the dataset.
        seed: Seeds each epoch's permutation.
        first: The number of rows consumed before step 0.

    Returns:
        Row indices.
    """
    epochs, offsets = np.divmod(first + step * batch_size + np.arange(batch_size), num_rows)
    return np.array(
        [
            _make_permutation(num_rows, seed, epoch)[offset]
            for epoch, offset in zip(epochs.tolist(), offsets, strict=True)
        ]
    )


@lru_cache(maxsize=4)
def _make_permutation(num_rows: int, seed: int, epoch: int) -> Int[np.ndarray, " rows"]:
    return np.random.default_rng([seed, epoch]).permutation(np.arange(num_rows, dtype=np.int32))
