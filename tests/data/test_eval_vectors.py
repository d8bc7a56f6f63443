import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from nla_jax import NLA, InputError
from nla_jax.data.activations import VECTOR_COLUMN, ActivationDataset, read_vector_file
from nla_jax.data.eval_vectors import align_explanations, read_vectors

DATASET = ActivationDataset(np.eye(3), ["x", "y", "z"])


def test_read_vectors_accepts_four_formats(reference, tmp_path):
    nla = NLA.load(base=reference / "base/qwen3", layer=3)
    vectors = read_vectors(nla, reference / "easynla/qwen3/data/base.parquet").vectors
    np.save(tmp_path / "a.npy", vectors.astype(np.float64))
    np.savez(tmp_path / "a.npz", vectors=vectors, labels=np.arange(3))
    save_file({"anything": vectors}, tmp_path / "a.safetensors")
    pq.write_table(pa.table({VECTOR_COLUMN: vectors.tolist()}), tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_vectors(nla, path).vectors, vectors)


@pytest.mark.parametrize(("base", "layer"), [("qwen2", 3), ("qwen3", 2)])
def test_read_vectors_rejects_other_model_or_layer(reference, base, layer):
    nla = NLA.load(base=reference / "base" / base, layer=layer)
    with pytest.raises(InputError, match="says layer 3 of base/qwen3"):
        read_vectors(nla, reference / "easynla/qwen3/data/rl.parquet")


def test_vector_file_with_two_arrays_is_rejected(tmp_path):
    np.savez(tmp_path / "two.npz", a=np.eye(2), b=np.eye(2))
    with pytest.raises(InputError, match=r"arrays \['a', 'b'\]"):
        read_vector_file(tmp_path / "two.npz", 0)


def test_pytorch_vector_file_error_names_the_format(tmp_path):
    (tmp_path / "vectors.pt").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"PyTorch or pickle file .* \.safetensors"):
        read_vector_file(tmp_path / "vectors.pt", 0)


def make_records(rows, **fields):
    return [{"row": row, "explanation": f"text {row}", **fields} for row in rows]


@pytest.mark.parametrize("rows", [(2, 0, 1), ("2", "0", "1"), (2.0, 0.0, 1.0)])
def test_align_explanations_orders_by_row_column(rows):
    texts = align_explanations(make_records(rows), "texts", DATASET, "vectors")
    assert texts == [f"text {row}" for row in sorted(rows)]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (make_records([0, 1, 1]), "record 3 repeats `row` 1"),
        (make_records([0, 1, 3]), "record 3: `row` must be an index from 0 to 2, got 3"),
        (make_records([0, None, 2]), "record 2: `row` must be"),
        (make_records([0, 1, 2], doc_id="x"), "record 2 has doc_id 'x', but row 1 of vectors"),
    ],
)
def test_align_explanations_rejects_mismatched_records(records, message):
    with pytest.raises(InputError, match=message):
        align_explanations(records, "texts", DATASET, "vectors")
