"""The label stage and the judges, with a mock server on loopback."""

import json
import re

import pyarrow.parquet as pq
import pytest

from nla_jax import InputError
from nla_jax.evaluation.llm_judge import QUESTIONS, judge_explanations
from nla_jax.llm.client import LLMClient
from nla_jax.llm.config import LLMConfig
from nla_jax.teachers.llm import parse_analysis
from tests.helpers.cli import run_cli
from tests.helpers.tiny_models import make_runtime


@pytest.fixture
def label_command(server, tiny_model, corpus, tmp_path):
    config = {
        "model": str(tiny_model("llama")),
        "data": {
            "corpus": str(corpus),
            "extraction": {"positions_per_document": 2, "min_position": 8, "max_tokens": 24},
        },
        "teacher": {"ask": {"kind": "anthropic", "model": "mock", "base_url": server.url}},
    }
    (tmp_path / "config.yml").write_text(json.dumps(config))
    return "train", tmp_path / "config.yml", "--stage", "label", "--out", tmp_path / "run"


def test_label_stage_drops_unusable_replies(server, label_command, tmp_path):
    cues = iter(["refuse", "cut", "malformed"])
    server.cue = lambda _: next(cues, "ok")
    run_cli(*label_command)
    unlabeled = pq.read_table(tmp_path / "run/data/av_sft.parquet")
    labeled = pq.read_table(tmp_path / "run/data/av_sft_explained.parquet")
    expected = ["Pets: a story\n\nFinal token *cat"] * (len(unlabeled) - 3)
    assert labeled["api_explanation"].to_pylist() == expected
    for text in unlabeled["detokenized_text_truncated"].to_pylist():
        assert any(text in prompt for prompt in server.calls)


def test_label_stage_fails_if_most_replies_are_unusable(server, label_command, tmp_path):
    server.cue = lambda _: "refuse"
    with pytest.raises(InputError, match="refused; that is over 20%"):
        run_cli(*label_command)
    assert not list((tmp_path / "run").rglob("*_explained.parquet"))


@pytest.mark.parametrize(
    "reply",
    ["<analysis>one</analysis>", "<analysis>a\nb", "<analysis>a\n</explanation></analysis>"],
)
def test_parse_analysis_rejects_malformed_reply(reply):
    assert parse_analysis(reply) is None


def test_judge_averages_parsed_replies_and_counts_the_others(server):
    def select_cue(prompt):
        text = re.search(r"<description>\n(\w+)", prompt)[1]
        if match := re.search(rf"letter=(.)>\n{text} ", prompt):
            assert len(set(re.findall(r">\n\w+ (in \d)", prompt))) == 4
            return f"say {match[1]}."
        return {"w0": "say 3 or 4", "w1": "refuse", "w2": "say **10**"}.get(text, "say 2/10")

    server.cue = select_cue
    texts = [f"w{index}" for index in range(6)]
    documents = [str(index % 4) for index in range(6)]
    contexts = [f"{text} in {document}" for text, document in zip(texts, documents, strict=True)]
    config = LLMConfig.from_option(f"openai:mock,base_url={server.url}", "--judge")
    metrics = judge_explanations(LLMClient(config, make_runtime()), texts, contexts, documents)
    assert metrics == dict.fromkeys(QUESTIONS, 4) | {"source_match": 1, "calls": 36, "unparsed": 10}
