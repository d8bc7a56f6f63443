import pytest

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.evaluation.contexts import TokenizedContext, decode_contexts, encode_contexts


@pytest.fixture(scope="module")
def base(tiny_model):
    return PretrainedModel(tiny_model("llama"))


def test_encode_contexts_adds_one_bos(base):
    expected = base.tokenizer.encode("the cat", bos=True)
    assert encode_contexts(base, ["the cat", f"{base.tokenizer.bos_text}the cat"]) == [expected] * 2


def test_encode_contexts_returns_stored_noncanonical_ids(base):
    token_ids = base.tokenizer.encode("the c", bos=True) + base.tokenizer.encode("at")
    [text] = decode_contexts(base.tokenizer, [token_ids])
    assert base.tokenizer.encode(text, bos=True) != token_ids
    assert encode_contexts(base, [TokenizedContext.create(text, token_ids)]) == [token_ids]


@pytest.mark.parametrize("token_ids", [[20, 21], [10**6], [-1], []])
def test_encode_contexts_ignores_ids_of_another_text(base, token_ids):
    expected = base.tokenizer.encode("the cat", bos=True)
    assert encode_contexts(base, [TokenizedContext.create("the cat", token_ids)]) == [expected]


def test_encode_contexts_rejects_id_outside_embedding_table(base):
    token_ids = [*base.tokenizer.encode("the cat", bos=True), 10**6]
    with pytest.raises(InputError, match="file: row 4 has token id 1000000"):
        encode_contexts(base, ["a", TokenizedContext.create("the cat", token_ids)], "file", 3)
