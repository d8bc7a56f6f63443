import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.data import extraction
from nla_jax.data.activations import (
    CONTEXT_COLUMN,
    TOKEN_IDS_COLUMN,
    VECTOR_COLUMN,
    get_contexts,
    get_vectors,
    read_vector_file,
)
from nla_jax.data.conversion import convert_dataset
from nla_jax.data.corpus import Document
from nla_jax.data.dataset_files import DatasetFile, write_dataset
from nla_jax.data.extraction import ExtractionConfig, Extractor
from nla_jax.evaluation.contexts import encode_contexts
from tests.helpers import tiny_models


@pytest.fixture(scope="module")
def base(tiny_model):
    return PretrainedModel(tiny_model("llama"))


def make_dense_extractor(base):
    config = ExtractionConfig(positions_per_document=512, min_position=0, max_tokens=512)
    return Extractor(base, tiny_models.make_runtime(), tiny_models.LAYER, config, 0)


def test_extraction_reproduces_easynla_file(reference):
    expected = pq.read_table(reference / "easynla/gemma3_wrapper/data/base.parquet")
    texts = pq.read_table(reference / "easynla/corpus.parquet")["text"].to_pylist()
    ids = dict.fromkeys(expected["doc_id"].to_pylist())
    documents = [Document(id_, texts[int(id_.rpartition(":")[2])]) for id_ in ids]
    base = PretrainedModel(reference / "base/gemma3_wrapper")
    config = ExtractionConfig(positions_per_document=3)
    extractor = Extractor(base, tiny_models.make_runtime(), 6, config, 42)
    actual = pa.concat_tables(extractor.make_chunks(documents)).drop_columns(TOKEN_IDS_COLUMN)
    assert actual.schema == expected.schema
    assert actual.drop_columns(VECTOR_COLUMN).equals(expected.drop_columns(VECTOR_COLUMN))
    # EasyNLA's vectors were computed in bfloat16.
    tiny_models.assert_close(get_vectors(actual), get_vectors(expected), 0.05)


def test_stored_contexts_reproduce_their_vectors(base, tmp_path):
    eos_text = base.tokenizer.decode([base.tokenizer.eos_id], keep_special=True)
    text = f"the cat{eos_text} sat 猫 on"
    [table] = make_dense_extractor(base).make_chunks([Document("a", text)])
    contexts = table[CONTEXT_COLUMN].to_pylist()
    assert text in contexts
    assert encode_contexts(base, contexts) != encode_contexts(base, get_contexts(table))
    original, recomputed = tmp_path / "original.parquet", tmp_path / "recomputed.parquet"
    write_dataset(original, [table], base, tiny_models.LAYER)
    convert_dataset(DatasetFile(original), recomputed, "float32", "rl", layer=tiny_models.LAYER)
    dataset = read_vector_file(recomputed, tiny_models.LAYER, with_contexts=True)
    tiny_models.assert_close(dataset.vectors, get_vectors(table))
    assert encode_contexts(base, dataset.contexts) == table[TOKEN_IDS_COLUMN].to_pylist()


def test_dense_chunks_are_bounded_by_bytes(base, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_CHUNK_BYTES", 2**23)
    extractor = make_dense_extractor(base)
    assert extractor.make_chunks([Document("a", "cat " * 600)] * 9).chunk_size == 3
    assert extractor.make_chunks([Document("a", "the cat")] * 9).chunk_size == 256


def test_validate_rejects_document_above_context_token_limit(base, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_CONTEXT_TOKENS_PER_DOCUMENT", 1000)
    documents = [Document("short", "the cat sat"), Document("long", " cat" * 100)]
    with pytest.raises(InputError, match="document long: its 100 contexts have 5150 tokens"):
        make_dense_extractor(base).validate(documents, "corpus")
