"""An LLM judge of explanations: five ratings of the text alone, and a source-matching test."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nla_jax.llm.client import LLMClient

QUESTIONS = {
    "unique_info": "How many different, concrete things does it say? 1: none. 10: very many.",
    "coherence": "Do its parts agree with one another? 1: they clash. 10: they fit entirely.",
    "writing_quality": "Is it grammatical and fluent? 1: unreadable. 10: faultless.",
    "specificity": "How few passages could it be about? 1: almost any. 10: just one.",
    "repetitiveness": "How much does it repeat itself? 1: not at all. 10: it does nothing else.",
}
RATING_PROMPT = """\
Below is a description of a passage that you will not see. Do not try to judge whether it is true.

<description>
{text}
</description>

{question} Reply with one whole number from 1 to 10, and nothing else."""
MATCHING_PROMPT = """\
A description was written about the end of one of four passages.

<description>
{text}
</description>

{passages}

Which passage was it? Reply with one letter, A, B, C or D, and nothing else."""
LETTERS = "ABCD"
PASSAGE_CHARACTERS = 700
RATING_OPTIONS = [f"{rating}{suffix}" for rating in range(1, 11) for suffix in ("", "/10")]


class _Request(NamedTuple):
    metric: str
    prompt: str
    correct_letter: str | None = None  # None for a rating


def judge_explanations(
    client: LLMClient,
    texts: Sequence[str],
    contexts: Sequence[str] | None = None,
    documents: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Have an LLM rate explanations and match them to their contexts.

    Args:
        client: The judge's client.
        texts: The explanations.
        contexts: Each one's context. Without them, `source_match` is None.
        documents: Each one's document id. Default: one document for each row.

    Returns:
        For each of `QUESTIONS`, the mean of the replies that parse, or None if none does;
        `source_match`, the accuracy of a four-way choice; and the counts `calls` and `unparsed`.
    """
    requests = [
        _Request(metric, RATING_PROMPT.format(text=text, question=question))
        for metric, question in QUESTIONS.items()
        for text in texts
    ]
    if contexts is not None:
        document_ids = documents or list(map(str, range(len(texts))))
        requests += _build_matching_requests(texts, contexts, document_ids)
    scores: dict[str, list[float]] = {metric: [] for metric in (*QUESTIONS, "source_match")}
    replies = client.generate_replies([request.prompt for request in requests])
    for request, reply in zip(requests, replies, strict=True):
        answer = reply.match_option(LETTERS if request.correct_letter else RATING_OPTIONS)
        if answer and request.correct_letter:
            scores[request.metric].append(answer == request.correct_letter)
        elif answer:
            scores[request.metric].append(int(answer.partition("/")[0]))
    means = {name: float(np.mean(values)) if values else None for name, values in scores.items()}
    num_parsed = sum(map(len, scores.values()))
    return means | {"calls": len(requests), "unparsed": len(requests) - num_parsed}


def _build_matching_requests(
    texts: Sequence[str], contexts: Sequence[str], document_ids: Sequence[str]
) -> list[_Request]:
    """Draw each distractor from another document. Fewer than four documents give no requests."""
    rows_by_document = defaultdict(list)
    for row, document_id in enumerate(document_ids):
        rows_by_document[document_id].append(row)
    distinct_ids = list(rows_by_document)
    if len(distinct_ids) < len(LETTERS):
        return []
    requests = []
    for row, text in enumerate(texts):
        rng = np.random.default_rng(row)
        indices = rng.choice(len(distinct_ids), len(LETTERS), replace=False)
        option_rows = [
            rng.choice(rows_by_document[distinct_ids[index]])
            for index in indices
            if distinct_ids[index] != document_ids[row]
        ][: len(LETTERS) - 1]
        correct_index = int(rng.integers(len(LETTERS)))
        option_rows.insert(correct_index, row)
        passages = "\n\n".join(
            f"<passage letter={letter}>\n{contexts[option][-PASSAGE_CHARACTERS:]}\n</passage>"
            for letter, option in zip(LETTERS, option_rows, strict=True)
        )
        prompt = MATCHING_PROMPT.format(text=text, passages=passages)
        requests.append(_Request("source_match", prompt, LETTERS[correct_index]))
    return requests
