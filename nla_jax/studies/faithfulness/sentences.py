"""Splitting an explanation into sentences, and labelling each with a judge model."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from nla_jax.llm.client import LLMClient
from nla_jax.studies.base import Record

LABELS = ("Supported", "Unsupported", "Illegible")
JUDGE_PROMPT = """\
Here is a passage. It may break off anywhere, even inside a word.

<passage>
{passage}
</passage>

Someone described its end as follows.

<description>
{explanation}
</description>

Judge only this sentence of the description:

<sentence>
{sentence}
</sentence>

Supported: everything that it claims about the passage is so.
Unsupported: the passage contradicts at least one of its claims, or has nothing to back it.
Illegible: it is too garbled to judge.

Reply with one of those three words, and nothing else."""
_SEPARATOR = re.compile(r"\s*\n\s*|(?<=[.!?])\s+")


@dataclass(frozen=True)
class SentenceSpan:
    """Character offsets, and the index of the paragraph."""

    start: int
    end: int
    paragraph: int


class JudgeRequest(NamedTuple):
    passage: str
    explanation: str
    spans: Sequence[SentenceSpan]


class LabelledSentence(TypedDict):
    text: str
    paragraph: int
    label: str | None  # None: `reply` is not one of `LABELS`
    reply: str


def split_sentences(text: str) -> list[SentenceSpan]:
    """Split at every newline, and at whitespace after `.`, `!` or `?`."""
    spans = []
    start = 0
    paragraph = 0
    for separator in _SEPARATOR.finditer(text + "\n"):
        if text[start : separator.start()].strip():
            spans.append(SentenceSpan(start, separator.start(), paragraph))
            if separator[0].count("\n") > 1:
                paragraph += 1
        start = separator.end()
    return spans


def remap_spans(spans: Sequence[SentenceSpan], changes: Sequence[Record]) -> list[SentenceSpan]:
    """Map the spans of an explanation to the same tokens of its GCG-optimized text.

    Args:
        spans: The sentences of the original text.
        changes: The `changes` of a GCG row.

    Returns:
        Spans that cover the optimized text without gaps.
    """

    def remap_offset(offset: int) -> int:
        for change in changes:
            if change["at"] >= offset:
                break
            if offset < change["at"] + len(change["old"]):
                offset = change["at"]
            else:
                offset += len(change["new"]) - len(change["old"])
        return offset

    starts = [0, *(remap_offset(span.start) for span in spans[1:])]
    ends = [*starts[1:], sys.maxsize]
    return list(map(SentenceSpan, starts, ends, (span.paragraph for span in spans)))


def label_sentences(
    client: LLMClient, template: str, requests: Sequence[JudgeRequest]
) -> list[list[LabelledSentence]]:
    """Send every non-blank sentence to the judge.

    Args:
        client: The judge.
        template: A prompt with `{passage}`, `{explanation}` and `{sentence}`.
        requests: The explanations to label.

    Returns:
        The labelled sentences of each request.
    """
    sentences = []
    prompts = []
    for index, (passage, explanation, spans) in enumerate(requests):
        for span in spans:
            if text := explanation[span.start : span.end].strip():
                sentences.append((index, text, span.paragraph))
                prompts.append(
                    template.format(passage=passage, explanation=explanation, sentence=text)
                )
    labelled: list[list[LabelledSentence]] = [[] for _ in requests]
    replies = client.generate_all_replies(prompts)
    for (index, text, paragraph), reply in zip(sentences, replies, strict=True):
        label = reply.match_option(LABELS)
        labelled[index].append(
            {"text": text, "paragraph": paragraph, "label": label, "reply": reply.text}
        )
    return labelled
