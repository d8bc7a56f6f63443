from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from nla_jax import InputError
from nla_jax.data.activations import ActivationDataset, build_activation_table
from nla_jax.data.corpus import Document, write_documents
from nla_jax.data.decontamination import TrainingDocumentIndex


def make_text(seed, num_words=80):
    words = np.random.default_rng(seed).integers(10**4, size=num_words)
    return " ".join(f"w{word}" for word in words)


def make_index(*texts):
    documents = [Document(f"train:{index}", text) for index, text in enumerate(texts)]
    return TrainingDocumentIndex.from_documents(documents)


@pytest.mark.parametrize(
    ("trained", "candidate", "expected"),
    [
        (make_text(0), make_text(0).upper().replace(" ", "\n "), True),
        (make_text(0), make_text(0)[:150] + make_text(1), True),
        (make_text(0), make_text(0)[:60] + "\ufffd", True),
        (make_text(0)[:60], make_text(0), True),
        ("short", "short", True),
        (make_text(0), make_text(0)[:100] + make_text(1), False),
        (make_text(0), make_text(0)[:10], False),
        (make_text(0), make_text(1), False),
    ],
    ids=range(8),
)
def test_index_matches_copies_and_truncations(trained, candidate, expected):
    assert (Document("other:0", candidate) in make_index(trained, make_text(2))) == expected


def test_index_ignores_shared_system_prompt():
    prompt = make_text(100)
    index = make_index(*(prompt + make_text(seed) for seed in range(6)))
    assert Document("other:0", prompt + make_text(7)) not in index
    assert Document("other:0", prompt[:200]) not in index
    assert Document("other:0", prompt + make_text(3)[:50]) in index
    exported = TrainingDocumentIndex(index.export_digests())
    assert Document("other:0", prompt + make_text(7)) not in exported


def test_unseen_mask_excludes_every_piece_of_a_trained_document():
    pieces = [Document(id_, make_text(seed)) for seed, id_ in enumerate("aab")]
    assert make_index(make_text(1)).compute_unseen_mask(pieces) == [False, False, True]


def test_unseen_mask_uses_longest_context_of_a_document():
    opening = make_text(0)[:40]
    contexts = [Document("a", opening), Document("a", opening + make_text(1))]
    assert make_index(make_text(0)).compute_unseen_mask(contexts) == [True, True]


def test_index_reads_corpus_texts_and_imported_contexts_of_a_run(tmp_path):
    pieces = [Document("article", make_text(0)), Document("article", make_text(1))]
    write_documents(tmp_path / "data/av_sft_corpus.parquet", iter(pieces))
    write_documents(tmp_path / "data/heldout_corpus.parquet", iter([Document("h", make_text(3))]))
    table = build_activation_table(np.ones((1, 2)), [make_text(2)[:200]], [1], ["c:train:7"], 0)
    pq.write_table(table, tmp_path / "data/rl.parquet")
    index = TrainingDocumentIndex.from_nlas(
        [SimpleNamespace(trained_on=frozenset(), run_directory=tmp_path)]
    )
    moved = SimpleNamespace(trained_on=index.export_digests(), run_directory=None)
    candidates = [Document(f"new:{seed}", make_text(seed)) for seed in range(4)]
    assert index.find_unseen_indices(candidates, "corpus") == [3]
    assert TrainingDocumentIndex.from_nlas([moved]).find_unseen_indices(candidates, "corpus") == [3]


def test_drop_trained_rows_without_document_ids():
    dataset = ActivationDataset(np.eye(2), None, [make_text(0), make_text(1)])
    assert make_index(make_text(0)).drop_trained_rows(dataset, "file").contexts == [make_text(1)]
    with pytest.raises(InputError, match="trained on all of it"):
        make_index(*dataset.contexts).drop_trained_rows(dataset, "file")
