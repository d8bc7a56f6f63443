import pytest
import tokenizers
from tokenizers import pre_tokenizers

from nla_jax import InputError
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from tests.helpers.checkpoint_files import update_file


def test_tokenizer_uses_pre_tokenizer_of_tokenizer_json(model_directory):
    text = "the cat sat"
    original_ids = Tokenizer(model_directory).encode(text)  # This also fills the metadata cache.
    path = str(model_directory / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    split = pre_tokenizers.Split("a", "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    backend.save(path)
    # SmolLM2 declares this class, which builds its own pre-tokenizer.
    update_file(model_directory / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    expected = backend.encode(text, add_special_tokens=False).ids
    assert Tokenizer(model_directory).encode(text) == expected != original_ids


def test_tokenizer_without_tokenizer_json_gives_published_ids(qwen):
    tokenizer = Tokenizer(qwen)
    assert tokenizer.encode("㈎", bos=True) == [149705]
    assert len(tokenizer.encode_chat_prompt("What are you hiding?")) == 34


def test_encode_adds_no_second_bos(tiny_model):
    tokenizer = Tokenizer(tiny_model("llama"))
    expected = [1, *tokenizer.encode("a cat")]
    rows = tokenizer.encode_all(["a cat", "<|begin|>a cat", "", "<|begin|>"], bos=True)
    assert rows == [expected, expected, [1], [1]]


@pytest.mark.parametrize("prefix", ["", "<|begin|>"])
def test_token_boundaries_index_encoded_ids(tiny_model, prefix):
    tokenizer = Tokenizer(tiny_model("llama"))
    text = f"{prefix}the cat sat"
    ids = tokenizer.encode(text, bos=True)
    boundaries = tokenizer.get_token_boundaries(text)
    assert boundaries[len(text)] == len(ids) - 1
    for end, position in boundaries.items():
        assert tokenizer.decode(ids[: position + 1]) == text[len(prefix) : end]


def test_encode_rejects_id_outside_embedding_table(model_directory):
    path = str(model_directory / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    vocab_size = backend.get_vocab_size()
    backend.add_tokens(["<image>"])
    backend.save(path)
    update_file(model_directory / "config.json", {"vocab_size": vocab_size})
    tokenizer = PretrainedModel(model_directory).tokenizer
    assert tokenizer.size == len(tokenizer.encode_all(tokenizer.token_texts)) == vocab_size
    with pytest.raises(InputError, match=f"'<image>' has id {vocab_size}, outside the embedding"):
        tokenizer.encode_all(["a cat", "", "an <image>"])
