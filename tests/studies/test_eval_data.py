"""The split by document, and positions across tokenizers."""

import json

import pytest

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.data.corpus import Document
from nla_jax.data.decontamination import TrainingDocumentIndex
from nla_jax.data.extraction import find_aligned_positions
from nla_jax.storage.hub import locate_directory
from nla_jax.studies.eval_data import split_documents
from tests.helpers import tiny_models
from tests.helpers.cli import read_jsonl

ORIGINALS = [text * 3 for text in tiny_models.make_texts(12)]
TEXTS = ORIGINALS + [f" {text.upper()}\nwith another ending" for text in ORIGINALS]


@pytest.fixture
def corpus_with_copies(tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return str(path)


def test_split_documents_keeps_copies_out_of_other_split(corpus_with_copies):
    trained = TrainingDocumentIndex.from_documents(
        [Document("another id", text) for text in ORIGINALS[:3]]
    )
    eval_indices, fit_indices = (
        {TEXTS.index(document.text) % len(ORIGINALS) for document in split}
        for split in split_documents(corpus_with_copies, trained, 8, 100, seed=0)
    )
    assert min(eval_indices) >= 3
    assert fit_indices == set(range(len(ORIGINALS))) - eval_indices


def test_split_documents_rejects_empty_fitting_split(corpus_with_copies):
    with pytest.raises(InputError, match="no documents left to fit to"):
        split_documents(corpus_with_copies, TrainingDocumentIndex(), len(TEXTS), 100, seed=0)


def test_aligned_positions_match_between_qwen_and_smollm(data, qwen):
    smollm = locate_directory("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    tokenizers = (Tokenizer(qwen), Tokenizer(smollm))
    texts = [row["text"][:600] for row in read_jsonl(data / "corpus/web_c4.jsonl")[:8]]
    for text in [*texts, "In 2024,   naïve 東京タワー 🦜🦜 fans\n\n\tcheered. "]:
        positions = find_aligned_positions(tokenizers, text)
        token_rows = [tokenizer.encode(text, bos=True) for tokenizer in tokenizers]
        qwen_prefixes, smollm_prefixes = (
            [tokenizer.decode(ids[: position + 1]) for position in range(len(ids))]
            for tokenizer, ids in zip(tokenizers, token_rows, strict=True)
        )
        expected = set(filter(text.startswith, set(qwen_prefixes) & set(smollm_prefixes)))
        assert all(qwen_prefixes[first] == smollm_prefixes[second] for first, second in positions)
        assert {qwen_prefixes[first] for first, _ in positions} == expected
    assert len(positions) < min(map(len, token_rows))
    assert any(first != second for first, second in positions)
