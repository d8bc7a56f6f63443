import csv
import gzip
import hashlib
import json
from collections import Counter

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from nla_jax import InputError
from nla_jax.data import corpus, readers
from nla_jax.data.corpus import Corpus, Document, get_document_digest
from nla_jax.data.decontamination import TrainingDocumentIndex
from nla_jax.data.splits import split_ids
from nla_jax.progress import logger


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "warning", messages.append)
    return messages


def read_texts(path, **options):
    return [document.text for document in Corpus(str(path), **options).read_in_order()]


def format_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_jsonl(path, rows):
    path.write_text(format_jsonl(rows))
    return str(path)


def test_corpus_drops_blank_and_duplicate_texts(tmp_path):
    texts = ["one", " ", None, float("nan"), "two"]
    write_jsonl(tmp_path / "a [1].JSONL", [{"id": 0}, *({"Text": text} for text in texts)])
    (tmp_path / "b.json").write_text('[{"text": "three"}, {"text": "one"}]')
    (tmp_path / "c.txt").write_text("four\r\n\r\nfive", encoding="utf-8-sig")
    pq.write_table(pa.table({"text": ["six"]}), tmp_path / "d.parquet")
    assert read_texts(tmp_path) == ["one", "two", "three", "four\n\nfive", "six"]


def test_corpus_sample_is_a_prefix_of_the_shuffled_order(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": str(index)} for index in range(6)])
    documents = list(Corpus(source).read_shuffled())
    assert list(Corpus(source, max_documents=2).read_shuffled()) == documents[:2]
    excluded = {get_document_digest(documents[0].id)}
    assert list(Corpus(source, exclude=excluded).read_shuffled()) == documents[1:]


def test_document_id_is_file_name_and_text_digest(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "é"}])
    assert Corpus(source).ids == [f"a.jsonl:{hashlib.sha256('é'.encode()).hexdigest()[:16]}"]


def test_corpus_excludes_whole_group_of_a_trained_piece(tmp_path):
    rows = [{"text": text, "article": text[0]} for text in ("a1", "a2", "b1")]
    trained = TrainingDocumentIndex.from_documents([Document("other", "a2")])
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    assert read_texts(source, exclude_documents=trained) == ["b1"]


def test_jsonl_unused_fields_may_have_any_type(tmp_path):
    extras = [{"meta": None}, {"meta": 1}, {"meta": {"a": [1, "b"]}}, {"score": float("nan")}]
    rows = [
        {"text": str(index), "article": float("nan"), **extra} for index, extra in enumerate(extras)
    ]
    assert len(Corpus(write_jsonl(tmp_path / "a.jsonl", rows)).ids) == 4


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_corpus_reads_very_long_document(tmp_path, name):
    text = "word " * 400_000
    content = f"text\n{text}\n" if name == "a.csv" else format_jsonl([{"text": text}])
    (tmp_path / name).write_text(content)
    assert read_texts(tmp_path) == [text]


@pytest.mark.parametrize(
    "value",
    [[{"text": "a"}, {"text": "b"}], ["a", "b"], {"text": ["a", "b"]}, {"text": {0: "a", 1: "b"}}],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_layouts_give_same_texts(tmp_path, value, indent):
    (tmp_path / "a.json").write_text(json.dumps(value, indent=indent))
    assert read_texts(tmp_path) == ["a", "b"]


def test_json_values_may_span_lines(tmp_path):
    (tmp_path / "a.json").write_text('{"text": "a"}\n{\n"text": "b"\n}\n')
    assert read_texts(tmp_path) == ["a", "b"]


def test_equal_numbers_are_one_group(tmp_path):
    rows = [{"text": "a", "article": 1}, {"text": "b", "article": 1.0}]
    assert len(Corpus(write_jsonl(tmp_path / "a.jsonl", rows)).ids) == 1


def test_directory_reads_compressed_and_linked_files(tmp_path):
    root, outside = tmp_path / "corpus", tmp_path / "outside"
    root.mkdir()
    outside.mkdir()
    frames = [pa.compress(format_jsonl([{"text": t}]).encode(), "zstd", True) for t in "ab"]
    (root / "0.jsonl.zst").write_bytes(b"".join(frames))
    write_jsonl(root / "1.ndjson", [{"text": "c"}])
    (root / "2.txt.gz").write_bytes(gzip.compress(b"d"))
    (outside / "3.md").write_text("e")
    (root / "3").symlink_to(outside)
    (outside / "cycle").symlink_to(root)
    feather.write_feather(pa.table({"text": ["f"]}), root / "4.arrow")
    assert read_texts(root) == list("abcdef")


def test_truncated_compressed_file_raises(tmp_path):
    content = format_jsonl({"text": str(index)} for index in range(100)).encode()
    (tmp_path / "a.jsonl.zst").write_bytes(pa.compress(content, "zstd", True)[:-8])
    with pytest.raises(InputError, match=r"cannot read .*a\.jsonl\.zst"):
        read_texts(tmp_path)


def test_directory_warns_once_about_skipped_files(tmp_path, warnings):
    for name in ("a.txt", "b.docx", "LICENSE.txt", "README.md", ".hidden.txt"):
        (tmp_path / name).write_text(name)
    assert read_texts(tmp_path) == ["a.txt"]
    [message] = warnings
    assert message.endswith(": LICENSE.txt, b.docx")


def test_directory_saved_by_datasets(tmp_path, warnings):
    import datasets

    dataset = datasets.Dataset.from_dict({"text": list("abcd"), "score": range(4)})
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path, num_shards={"train": 2})
    assert read_texts(tmp_path) == list("abcd")
    assert not warnings


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t")]
)
def test_quoted_table_preserves_texts(tmp_path, name, delimiter):
    texts = ["NA", "007", 'a, b; "c"\nd', '"e"']
    with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["id", "Text"], [], *enumerate(texts)])
    assert read_texts(tmp_path) == texts


def test_unquoted_tsv_preserves_quotation_marks(tmp_path):
    texts = ['"Hello," he said.', '"We will win, she began', "third", 'it ends." He left']
    lines = [f"{index}\t{text}\n" for index, text in enumerate(texts)]
    (tmp_path / "a.tsv").write_text("".join(["id\ttext\n", *lines]))
    assert read_texts(tmp_path) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\none, two\n", "Expected 1 fields in line 2"),
        ("a.csv", "My texts\ntext\na\n", "'My texts'"),
        ("a.csv", 'text\n"Hello" he said\n', "line 2: invalid quoting"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', "lines 2 to 3 are either one quoted row or"),
        ("a.jsonl", "", "is empty"),
        ("a.jsonl", '{"body": "a"}\n', r"no 'text' column; it has \['body'\]"),
        ("a.jsonl", '{"text": 5}\n', "row 1: 'text' is not a string"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', r"cannot read .*a\.jsonl: line 2"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}\n', "row 2: .*surrogates"),
        ("a.docx", "a", "not a file in a supported format"),
    ],
)
def test_corpus_error_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_texts(tmp_path / name)


def test_splits_keep_each_article_whole(tmp_path):
    rows = [{"text": f"{index % 20} piece {index}", "article": index % 20} for index in range(100)]
    sample = Corpus(write_jsonl(tmp_path / "pieces.jsonl", rows))
    ids_by_split = split_ids(sample.ids, {"heldout": 0.001, "a": 0.5, "b": 0.5})
    splits = [list(sample.read_shuffled(ids)) for ids in ids_by_split.values()]
    articles = [{document.text.split()[0] for document in split} for split in splits]
    assert len(articles[0]) == 1
    assert sum(map(len, articles)) == 20
    assert sum(map(len, splits)) == 100


@pytest.mark.parametrize("changed_texts", ["bc", "ab", "axc"])
def test_corpus_detects_change_between_passes(tmp_path, changed_texts):
    path = tmp_path / "a.jsonl"
    sample = Corpus(write_jsonl(path, [{"text": text, "article": 1} for text in "abc"]))
    write_jsonl(path, [{"text": text, "article": 1} for text in changed_texts])
    with pytest.raises(InputError, match="changed while"):
        list(sample.read_shuffled())


@pytest.fixture
def sharded_dataset(tmp_path, monkeypatch):
    """Eight shards of one topic each, streamed by `datasets` as it streams a hub dataset."""
    for shard in range(8):
        rows = [{"text": f"{shard} {index}"} for index in range(40 if shard else 2)]
        write_jsonl(tmp_path / f"train-{shard}.jsonl", rows)
    monkeypatch.setattr(corpus, "is_hub_dataset", lambda _: True)
    return str(tmp_path)


def test_hub_sample_spans_shards_and_follows_seed(sharded_dataset, monkeypatch):
    monkeypatch.setattr(readers, "MIN_HUB_ROWS", 1)
    monkeypatch.setattr(readers, "HUB_OVERSAMPLING", 2)
    first, repeated, other = (
        read_texts(sharded_dataset, max_documents=32, seed=seed) for seed in (0, 0, 1)
    )
    topic_counts = Counter(text.split()[0] for text in first)
    assert len(first) == 32
    assert len(topic_counts) >= 7 and max(topic_counts.values()) <= 10
    assert first == repeated and set(first) != set(other)


def test_hub_dataset_smaller_than_pool_is_read_whole(sharded_dataset, monkeypatch):
    monkeypatch.setattr(readers, "MIN_HUB_ROWS", 1)
    monkeypatch.setattr(readers, "HUB_OVERSAMPLING", 1)
    assert len(read_texts(sharded_dataset, max_documents=282)) == 282
