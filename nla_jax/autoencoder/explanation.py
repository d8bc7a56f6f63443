"""Parsing and editing the AV's explanations."""

import re
from dataclasses import dataclass

from nla_jax.errors import InputError

OPEN_TAG = "<explanation>"
CLOSE_TAG = "</explanation>"

_LAST_PARAGRAPH_TEMPLATE = (
    "{head} begins the answer field of this paired-response format, requiring the completion "
    '"{answer}" to give the expected next token. or "{answer}" or "{answer}" or "{answer}".'
)
_FINAL_TOKEN_PATTERN = re.compile(r'Final token "("|[^"]*)"\.?', re.IGNORECASE)


@dataclass(frozen=True)
class Explanation:
    """A parsed completion of the AV.

    Attributes:
        text: The text between the tags, or the full completion if `closed` is False.
        token_ids: The full completion, including the tags and any stop token.
        closed: Whether the completion has an opening tag followed by a closing tag.
    """

    text: str
    token_ids: list[int]
    closed: bool

    @classmethod
    def parse(cls, completion: str, token_ids: list[int]) -> "Explanation":
        content, close_tag, _ = completion.partition(OPEN_TAG)[2].partition(CLOSE_TAG)
        return cls((content if close_tag else completion).strip(), token_ids, bool(close_tag))


def wrap_in_tags(text: str) -> str:
    return f"{OPEN_TAG}\n{text}\n{CLOSE_TAG}"


def split_paragraphs(text: str) -> list[str]:
    return [paragraph for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip()]


def remove_paragraph(text: str, index: int) -> str:
    """Return `text` without paragraph `index`. The result may be empty."""
    paragraphs = split_paragraphs(text)
    return "\n\n".join(paragraphs[:index] + paragraphs[index + 1 :])


def count_mentions(text: str, phrase: str, any_case: bool = True) -> int:
    """Count the whole-word matches of `phrase` in `text`, ignoring case if `any_case`."""
    return len(_compile_whole_word_pattern(phrase, any_case).findall(text))


def substitute(text: str, old: str, new: str, any_case: bool = True) -> str:
    """Replace every whole-word match of a phrase.

    Args:
        text: The text to edit.
        old: The phrase to replace.
        new: Its replacement.
        any_case: Ignore case when matching, and give `new` the capitalization of each match.

    Returns:
        The edited text.

    Raises:
        InputError: If `old` is empty.
    """

    def get_replacement(match: re.Match[str]) -> str:
        matched_text = match[0]
        if not any_case or not matched_text[0].isupper():
            return new
        if matched_text.isupper() and len(matched_text) > 1:
            return new.upper()
        return new[:1].upper() + new[1:]

    return _compile_whole_word_pattern(old, any_case).sub(get_replacement, text)


def rewrite_last_paragraph(text: str, answer: str) -> str:
    """Replace an explanation's last paragraph with one that predicts a given next token.

    Args:
        text: The explanation. Any final token that its last paragraph quotes is preserved.
        answer: The next token to predict.

    Returns:
        The edited explanation.
    """
    *leading_parts, last_paragraph = re.split(r"(\n\s*\n)", text.rstrip())
    match = _FINAL_TOKEN_PATTERN.search(last_paragraph)
    head = match[0] if match else "Final token"
    return "".join(leading_parts) + _LAST_PARAGRAPH_TEMPLATE.format(head=head, answer=answer)


def get_claimed_final_token(text: str) -> str | None:
    """Return the first token that `text` quotes after "Final token", if any."""
    match = _FINAL_TOKEN_PATTERN.search(text)
    return match[1] if match else None


def _compile_whole_word_pattern(phrase: str, any_case: bool) -> re.Pattern[str]:
    if not phrase:
        raise InputError("the text to replace is empty")
    # Punctuation at either end of `phrase` may be adjacent to a word character.
    lookbehind = r"(?<!\w)" if re.match(r"\w", phrase[0]) else ""
    lookahead = r"(?!\w)" if re.match(r"\w", phrase[-1]) else ""
    return re.compile(lookbehind + re.escape(phrase) + lookahead, re.IGNORECASE if any_case else 0)
