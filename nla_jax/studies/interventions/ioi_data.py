"""Indirect object identification: the sentences, and the edits of their explanations."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict

from nla_jax.autoencoder.explanation import count_mentions, substitute
from nla_jax.errors import InputError
from nla_jax.studies.base import make_rng
from nla_jax.studies.interventions.few_shot import read_input_output_tables

MAX_SENTENCES = 2000  # building the trials takes quadratic time
NAMES_PER_SOURCE = 3
NAME_SOURCES = ("subject", "name in prompt", "name from outside")
RENAMINGS = [f"{source}{form}" for form in ("", " x3", " sentence") for source in NAME_SOURCES]
MAIN_REPAIRS = ("bare name", "append", "append twice", "replace")
REPAIRS = (
    *MAIN_REPAIRS,
    *("prepend", "append nobody", "append subject", "replace, subject", "bare subject"),
)
_TEMPLATES = (
    "Once {names} had reached the {location}, {subject} handed the {item} to",
    "On Monday {names} met at the {location}, where {subject} lent a {item} to",
    "As {names} were leaving the {location}, {subject} passed a {item} to",
    "Yesterday {names} waited outside the {location}. {subject} offered a {item} to",
    "Because {names} were late for the {location}, {subject} threw the {item} to",
    "Last week {names} tidied the {location}. Afterwards {subject} sold a {item} to",
)
_NAMES = (
    "Adam Alan Amy Anna Ben Brian Carl Clara Dan Diana Eric Emma Frank Grace Hannah Henry Ian Jack "
    "Jane Julia Karen Kevin Laura Leo Lucy Martin Maria Nancy Neil Oliver Paul Peter Rachel Robert "
    "Ruth Sam Sarah Simon Tim Tom Victor Walter"
)
_LOCATIONS = "library station harbour museum bakery gym theatre farm"
_OBJECTS = "ticket lamp scarf map key pencil basket coin"


@dataclass(frozen=True)
class IOISentence:
    text: str
    answer: str
    subject: str

    @cached_property
    def names(self) -> set[str]:
        return {self.answer, self.subject}


class IOITrial(TypedDict):
    sentence: int
    shots: int
    answer: str
    subject: str
    prompt: str
    names_in_prompt: list[str]  # those of the demonstrations
    names_outside: list[str]
    mismatch: str  # the prompt of another trial, whose query has other names


class ExplanationEdit(NamedTuple):
    condition: str
    text: str
    expected_name: str


def generate_sentences(num_sentences: int, seed: int) -> list[IOISentence]:
    """Fill the templates. The answer is the first name in every second sentence."""
    rng = random.Random(seed)
    sentences = []
    for index in range(num_sentences):
        answer, subject = rng.sample(_NAMES.split(), 2)
        text = rng.choice(_TEMPLATES).format(
            names=f"{answer} and {subject}" if index % 2 else f"{subject} and {answer}",
            subject=subject,
            location=rng.choice(_LOCATIONS.split()),
            item=rng.choice(_OBJECTS.split()),
        )
        sentences.append(IOISentence(text, answer, subject))
    return sentences


def read_sentences(source: str) -> list[IOISentence]:
    """Read a table of `input` and `output`. `input` has both names, joined by `and`."""
    sentences = []
    for name, examples in read_input_output_tables(source):
        for row_number, text, answer in examples:
            pairs = re.findall(r"(?=\b(\w+) and (\w+)\b)", text)
            subjects = next((set(pair) - {answer} for pair in pairs if answer in pair), None)
            if not subjects:
                raise InputError(
                    f"{name}: row {row_number} has no 'X and Y' with {answer!r} as one name"
                )
            sentences.append(IOISentence(text, answer, subjects.pop()))
    if not 1 < len(sentences) <= MAX_SENTENCES:
        raise InputError(f"{source} has {len(sentences)} sentences; give 2 to {MAX_SENTENCES}")
    return sentences


def make_renaming_edits(trial: IOITrial, text: str, seed: int) -> Iterator[ExplanationEdit]:
    """Replace the answer by other names, for a trial whose round trip is correct.

    Args:
        trial: Provides the candidate names.
        text: An explanation that mentions the answer.
        seed: Seeds the choice of names.

    Yields:
        Three forms of edit for each sampled name.
    """
    rng = make_rng(seed, trial["prompt"])

    def sample_names(pool: list[str]) -> list[str]:
        unmentioned = [name for name in pool if not count_mentions(text, name, any_case=False)]
        indices = rng.permutation(len(unmentioned))[:NAMES_PER_SOURCE]
        return [unmentioned[index] for index in indices]

    names_by_source = (
        [trial["subject"]],
        sample_names(trial["names_in_prompt"]),
        sample_names(trial["names_outside"]),
    )
    for source, names in zip(NAME_SOURCES, names_by_source, strict=True):
        for name in names:
            for form, replacement in (("", name), (" x3", f"{name} {name} {name}")):
                edited = substitute(text, trial["answer"], replacement, any_case=False)
                yield ExplanationEdit(source + form, edited, name)
            yield ExplanationEdit(f"{source} sentence", _format_hint(name), name)


def make_repair_edits(trial: IOITrial, text: str) -> Iterator[ExplanationEdit]:
    """Yield each of `REPAIRS` of the explanation `text`, whose round trip is incorrect."""
    answer = trial["answer"]
    subject = trial["subject"]
    answer_hint = _format_hint(answer)
    edited_texts = (
        answer,
        f"{text}\n{answer_hint}",
        f"{text}\n{answer_hint}\n{answer_hint}",
        answer_hint,
        f"{answer_hint}\n{text}",
        f"{text}\n{_format_hint(None)}",
        f"{text}\n{_format_hint(subject)}",
        _format_hint(subject),
        subject,
    )
    for condition, edited in zip(REPAIRS, edited_texts, strict=True):
        yield ExplanationEdit(condition, edited, subject if "subject" in condition else answer)


def _format_hint(name: str | None) -> str:
    expected = f'"{name}" as the answer' if name else "the answer"
    return f'Final token "to" is a preposition mid-sentence, immediately expecting {expected}.'
