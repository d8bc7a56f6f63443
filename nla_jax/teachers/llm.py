"""An LLM teacher. It is given each activation's context, never the vector."""

import re
from collections.abc import Sequence

from nla_jax.checkpoints.prompts import split_template
from nla_jax.llm.client import LLMClient

PROMPT = """\
A language model has read the passage below, and must now guess what comes next. Name the two or \
three things about the passage that would help it most, the most useful first: for instance an \
unfinished construction, the subject, the genre or tone, where the argument or story is heading, \
or a pattern that repeats. Quote the passage where that helps. Do not remark that it breaks off.

The last item must start with: Final token "...", quoting the very end of the passage. It then \
says what role that ending plays, and what has to follow it.

Write one item on each line, of 10 to 25 words, all between <analysis> and </analysis>.

<begin_text>{text}<end_text>"""

MIN_ITEMS = 2

_LIST_MARKER = re.compile(r"^(?:[-*•]|\(?(?:\d{1,2}|[a-zA-Z]|[ivxIVX]{1,4})[.)])\s+")
_LEADING_BOLD = re.compile(r"^\*\*(.+?)\*\*")


def request_explanations(
    client: LLMClient, prompt: str, contexts: Sequence[str]
) -> tuple[list[str | None], list[str]]:
    """Request a label for each context.

    Args:
        client: The teacher's client.
        prompt: A template with one `{text}` field.
        contexts: The texts to fill it with.

    Returns:
        Each label, or None if its request failed; and each reply's status, which is `malformed`
        if a complete reply did not parse.
    """
    prefix, suffix = split_template(prompt, "text")
    replies = client.generate_replies([prefix + context + suffix for context in contexts])
    labels = [parse_analysis(reply.text) if reply.status == "ok" else None for reply in replies]
    outcomes = [
        "malformed" if reply.status == "ok" and not label else reply.status
        for reply, label in zip(replies, labels, strict=True)
    ]
    return labels, outcomes


def parse_analysis(reply: str) -> str | None:
    """Convert the list between `<analysis>` tags to paragraphs. Return None if it is malformed."""
    body, closing_tag, _ = reply.partition("<analysis>")[2].partition("</analysis>")
    lines = (_LIST_MARKER.sub("", line.strip()) for line in body.splitlines())
    items = [item for line in lines if (item := _LEADING_BOLD.sub(r"\1", line).strip().strip("*_"))]
    if not closing_tag or len(items) < MIN_ITEMS or "explanation>" in body:
        return None
    return "\n\n".join(items)
