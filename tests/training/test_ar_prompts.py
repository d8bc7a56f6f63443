"""Parsing tags on the device agrees with parsing them in the text."""

import random
from itertools import pairwise
from types import SimpleNamespace

import jax
import numpy as np

from nla_jax.autoencoder.explanation import CLOSE_TAG, OPEN_TAG, Explanation, wrap_in_tags
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import ReconstructorMetadata
from nla_jax.inference.batching import pad_rows
from nla_jax.inference.generation import Completions
from nla_jax.training.grpo.ar_prompts import ARPromptBuilder

AR = ReconstructorMetadata(template="<text>{explanation}</text> <summary>", bos=False)


def build_prompts(tokenizer, rows):
    tokens, lengths = pad_rows(rows, max(map(len, rows)))
    tokens[np.arange(tokens.shape[1]) >= lengths[:, None]] = tokenizer.encode(">")[0]  # never read
    completions = Completions(tokens, lengths, lengths > 0)
    prompts, closed = jax.jit(ARPromptBuilder.build_prompts)(
        ARPromptBuilder.from_tokenizer(tokenizer, AR), completions
    )
    pairs = zip(prompts.tokens.tolist(), prompts.lengths.tolist(), strict=True)
    return [prompts.prefix.tolist() + row[:length] for row, length in pairs], closed.tolist()


def test_build_prompts_matches_host_for_any_tokenization():
    rng = random.Random(0)
    parts = [OPEN_TAG, CLOSE_TAG, OPEN_TAG, CLOSE_TAG, "<", ">", "</expl", "\n", " ", "ab", '".']
    texts = ["".join(rng.choices(parts, k=rng.randint(1, 9))) for _ in range(600)]

    def split_randomly(text):
        cuts = sorted({0, len(text), *(rng.randrange(len(text)) for _ in range(len(text) // 2))})
        return [text[a:b] for a, b in pairwise(cuts)]

    split_texts = [split_randomly(text) for text in texts] + [[OPEN_TAG, "ab", "", CLOSE_TAG]]
    fragments = {fragment for row in split_texts for fragment in row} | set(AR.template)
    vocabulary = sorted(
        {p[a:b] for p in fragments for a in range(len(p)) for b in range(a, len(p) + 1)}
    )
    id_of = {text: id_ for id_, text in enumerate(vocabulary)}
    tokenizer = SimpleNamespace(
        token_texts=vocabulary, encode=lambda text, bos=False: [id_of[c] for c in text]
    )

    prompts, closed = build_prompts(
        tokenizer, [[id_of[fragment] for fragment in row] for row in split_texts]
    )

    expected = [Explanation.parse("".join(row), []) for row in split_texts]
    assert closed == [explanation.closed for explanation in expected]
    assert 100 < sum(closed) < 500
    for ids, explanation in zip(prompts, expected, strict=True):
        assert "".join(vocabulary[id_] for id_ in ids) == AR.template.format(
            explanation=explanation.text
        )


def test_build_prompts_spells_same_text_with_real_vocabularies(reference):
    texts = ['Expects "a".\n\nFinal token "café": the café"', "x", "Ends with a full stop."]
    for name in ("qwen3", "gemma3_text", "llama"):
        checkpoint = PretrainedModel(reference / "base" / name)
        tokenizer = checkpoint.tokenizer
        rows = [[*tokenizer.encode(wrap_in_tags(text)), checkpoint.stop_ids[0]] for text in texts]
        prompts, closed = build_prompts(tokenizer, rows)
        assert all(closed)
        assert tokenizer.decode_all(prompts) == [AR.template.format(explanation=t) for t in texts]
