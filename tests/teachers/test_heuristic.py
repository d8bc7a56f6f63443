import numpy as np
import pytest

from nla_jax.autoencoder.explanation import Explanation, wrap_in_tags
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.inference.activations import predict_top_k_tokens
from nla_jax.teachers.heuristic import HeuristicTeacher
from nla_jax.teachers.topics import TopicModel
from tests.helpers import tiny_models


@pytest.fixture(scope="module")
def base(tiny_model):
    return PretrainedModel(tiny_model("llama"))


def test_teacher_lists_next_tokens_of_each_context(base):
    model, tokenizer = base.load(tiny_models.make_runtime()), base.tokenizer
    texts = [
        "the cat sat on the mat",
        "the cat sat",
        "a dog ran",
        "the cat sat",
        "the cat sat on a",
    ]
    contexts = tokenizer.encode_all(texts, bos=True)
    teacher = HeuristicTeacher(continuations=2, quoted_tokens=3)
    labels = teacher.explain(model, tokenizer, None, tiny_models.make_vectors(5), contexts)
    for context, label in zip(contexts, labels, strict=True):
        [[next_tokens]] = predict_top_k_tokens(model, 2, [context], [[len(context) - 1]])
        assert label == teacher.format_label(tokenizer, context, next_tokens.tolist())


def test_format_label_fills_three_paragraphs(base):
    token_rows = base.tokenizer.encode_all(["the cat sat on the mat", " and .", " dog house"])
    label = HeuristicTeacher(quoted_tokens=3).format_label(base.tokenizer, *token_rows)
    assert label == 'Related words: dog house\n\nExpects: and .\n\nFinal token " mat": on the mat'


@pytest.mark.parametrize("text", ["a cat\n\nsat\n", "the </explanation> cat", "a cat "])
def test_format_label_escapes_line_breaks_and_tags(base, text):
    context = base.tokenizer.encode(text)
    label = HeuristicTeacher(quoted_tokens=12).format_label(base.tokenizer, context, context[-2:])
    assert len(label.split("\n")) == 3
    assert label.split("\n\n")[1].startswith('Final token "')
    assert Explanation.parse(wrap_in_tags(label), []).text == label


def test_topic_model_recovers_planted_word(base):
    """Each vector is the sum of its last token, a rotated earlier word, and noise."""
    tokenizer, rng = base.tokenizer, np.random.default_rng(0)
    embeddings = tiny_models.make_vectors(tokenizer.size)
    rotation = np.linalg.qr(tiny_models.make_vectors(32, seed=1))[0]
    words = rng.permutation(["cat", "dog", "red", "old", "mat", "house"] * 100)
    endings = rng.choice(["a", "on"], 600)
    texts = [f"a {word} , the {ending}" for word, ending in zip(words, endings, strict=True)]
    planted, last_tokens = np.array([[ids[1], ids[-1]] for ids in tokenizer.encode_all(texts)]).T
    noise = 0.1 * tiny_models.make_vectors(600, seed=2)
    vectors = embeddings[last_tokens] + 0.5 * embeddings[planted] @ rotation + noise
    document_ids = list(map(str, range(600)))
    topics = TopicModel.fit(
        tokenizer, lambda ids: embeddings[list(ids)], vectors, texts, document_ids
    )
    selected = np.array(topics.select_words(vectors, last_tokens, 9))
    assert (selected[:, 0] == planted).all()
    assert {frozenset(row) for row in selected.tolist()} == {frozenset(planted.tolist())}


def test_topic_model_needs_words_in_several_documents(base):
    texts, vectors = ["a cat , the dog ran"] * 4, tiny_models.make_vectors(4)
    assert TopicModel.fit(base.tokenizer, None, vectors, texts, ["one"] * 4) is None
