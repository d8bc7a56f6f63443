"""What remains after an interrupted write."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nla_jax import make_mesh
from nla_jax.storage.chunk_cache import ChunkedMap
from nla_jax.storage.files import atomic_write
from nla_jax.storage.parquet import write_parquet


def test_interrupted_atomic_write_keeps_old_file(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary_path:
        temporary_path.write_text("incomplete")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("result", "old")]


@pytest.mark.parametrize(
    ("key", "chunk_size", "expected_starts"),
    [("a", 3, [6, 9]), ("b", 3, [0, 3, 6, 9]), ("a", 4, [0, 4, 8])],
)
def test_chunks_are_reused_only_with_same_key_and_size(tmp_path, key, chunk_size, expected_starts):
    path = tmp_path / "rows.parquet"
    computed_starts = []

    def write_rows(key, chunk_size, interrupt_at=None):
        def compute_chunk(chunk):
            if chunk.start == interrupt_at:
                raise KeyboardInterrupt
            computed_starts.append(chunk.start)
            return pa.table({"row": list(range(10))[chunk]})

        chunks = ChunkedMap("rows", 10, chunk_size, compute_chunk)
        with chunks.run_resumable(path, key, make_mesh(1, 1)) as tables:
            write_parquet(path, tables)

    with pytest.raises(KeyboardInterrupt):
        write_rows("a", 3, interrupt_at=6)
    computed_starts.clear()
    write_rows(key, chunk_size)
    assert computed_starts == expected_starts
    assert pq.read_table(path)["row"].to_pylist() == list(range(10))
    assert list(tmp_path.iterdir()) == [path]
