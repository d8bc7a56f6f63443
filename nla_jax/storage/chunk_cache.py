"""A resumable map over row ranges, divided among processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax
import pyarrow as pa
import pyarrow.parquet as pq
from jax.sharding import Mesh

from nla_jax.progress import make_progress_bar
from nla_jax.runtime import distributed
from nla_jax.runtime.sharding import ProcessShards, get_process_shards
from nla_jax.storage.files import remove_path
from nla_jax.storage.locks import lock_output
from nla_jax.storage.parquet import write_parquet
from nla_jax.storage.paths import is_stream


@dataclass(frozen=True)
class ChunkedMap:
    """Applies `compute` to consecutive slices of `range(num_rows)`.

    Attributes:
        title: The label of the progress bar.
        num_rows: The number of input rows.
        chunk_size: The number of rows in each slice but the last.
        compute: Returns the table for one slice. It must accept an empty slice.
    """

    title: str
    num_rows: int
    chunk_size: int
    compute: Callable[[slice], pa.Table]

    def __iter__(self) -> Iterator[pa.Table]:
        """Compute every chunk in this process, without caching."""
        with make_progress_bar(self.title, self.num_rows) as progress_bar:
            for chunk in self._get_chunks():
                distributed.stop_if_terminated()
                yield self.compute(chunk)
                progress_bar.update(_count_rows([chunk]))

    @contextmanager
    def run_resumable(
        self, output: Path | None, key: str, mesh: Mesh | None
    ) -> Iterator[Iterator[pa.Table]]:
        """Lock `output` and compute all chunks. This is collective.

        The chunks are cached beside `output` until the `with` block has succeeded.

        Args:
            output: The file that the block writes. With None or a stream, nothing is cached.
            key: A digest of everything that the result depends on. Only its chunks are reused.
            mesh: The mesh that `compute` uses. With None, every process takes its own chunks.

        Yields:
            An iterator over the tables, in row order.

        Raises:
            InputError: If another command is writing `output`, or a write fails.
            PreemptionError: After SIGTERM, once the current chunk is saved.
        """
        if output is None or is_stream(output):
            yield iter(self)
            return
        cache_directory = output.with_name(f".{output.name}.chunks")

        def get_path(chunk: slice) -> Path:
            return cache_directory / f"{key}-{chunk.start}-{chunk.stop}.parquet"

        with lock_output(output):
            self._compute_missing_chunks(get_path, mesh)
            distributed.synchronize_processes("chunks written")
            yield (
                pq.read_table(pa.BufferReader(get_path(chunk).read_bytes()))
                for chunk in self._get_chunks()
            )
            distributed.synchronize_processes("chunks read")
            distributed.run_on_main_process(lambda: remove_path(cache_directory))

    def _compute_missing_chunks(self, get_path: Callable[[slice], Path], mesh: Mesh | None) -> None:
        if mesh is None:
            shards = ProcessShards((), jax.process_index(), jax.process_count(), True)
        else:
            shards = get_process_shards(mesh)
        chunks = self._get_chunks()
        missing_indices = distributed.run_on_main_process(
            lambda: [index for index, chunk in enumerate(chunks) if not get_path(chunk).exists()]
        )
        missing_chunks = [chunks[index] for index in missing_indices]
        num_cached_rows = self.num_rows - _count_rows(missing_chunks)
        with make_progress_bar(self.title, self.num_rows, num_cached_rows) as progress_bar:
            for start in range(0, len(missing_chunks), shards.count):
                distributed.stop_if_requested()
                batch = missing_chunks[start : start + shards.count]
                # A process without a chunk still takes part in the collectives of `compute`.
                chunk = batch[shards.index] if shards.index < len(batch) else slice(0, 0)
                table = self.compute(chunk)
                if shards.is_writer and chunk.stop:
                    write_parquet(get_path(chunk), [table])
                progress_bar.update(_count_rows(batch))

    def _get_chunks(self) -> list[slice]:
        starts = range(0, self.num_rows, self.chunk_size)
        return [slice(start, min(start + self.chunk_size, self.num_rows)) for start in starts]


def _count_rows(chunks: list[slice]) -> int:
    return sum(chunk.stop - chunk.start for chunk in chunks)
