"""Reading ARC-Easy, GSM8K and IFEval, and grading replies to their items."""

import random
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from decimal import Decimal
from functools import cache
from typing import Any, TypedDict

from nla_jax.data.readers import open_tables, require_text_column
from nla_jax.errors import InputError, wrap_errors
from nla_jax.studies.base import Record

_ARC_INSTRUCTION = "Respond with only the letter of the correct answer."
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d[\d,]*(?:\.\d+)?|\.\d+)")
_PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class BenchmarkItem(TypedDict):
    prompt: str
    answer: Any  # a letter, a decimal string, or IFEval's `[instruction id, kwargs]` pairs


def read_items(benchmark: str, source: str) -> list[BenchmarkItem]:
    """Read a benchmark's items.

    Args:
        benchmark: "arc_easy", "gsm8k" or "ifeval".
        source: A hub dataset, or a file with the same columns.

    Returns:
        The items whose question is not blank.

    Raises:
        InputError: A row is malformed, or there is no item.
    """
    column, parse_row = _PARSERS[benchmark]
    items = []
    for name, rows in open_tables(source, column):
        for row_number, row in enumerate(require_text_column(name, rows, column), 1):
            message = f"{name}: row {row_number} is not an item of {benchmark}"
            with wrap_errors(message, *_PARSE_ERRORS):
                if row[column].strip():
                    items.append(parse_row(row))
    if not items:
        raise InputError(f"{source} has no items")
    return items


def grade_reply(benchmark: str, item: BenchmarkItem, reply: str) -> Record:
    """Grade a reply by the protocol of its benchmark.

    Args:
        benchmark: "arc_easy", "gsm8k" or "ifeval".
        item: The question and its answer.
        reply: The model's text.

    Returns:
        `correct` and, for IFEval, whether each instruction was `followed`.
    """
    if benchmark == "arc_easy":
        return {"correct": parse_option_letter(reply) == item["answer"]}
    if benchmark == "gsm8k":
        return {"correct": parse_last_number(reply) == Decimal(item["answer"])}
    followed = _grade_instructions(item, reply)
    return {"correct": all(followed), "followed": followed}


def parse_option_letter(reply: str) -> str | None:
    preamble = r"(?i:the (?:correct )?answer is:?)?"
    match = re.match(rf"[\s*]*{preamble}[\s*(\[]*([A-Z])(?![\w'])", reply)
    return match[1] if match else None


def parse_last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def check_ifeval_items(items: Sequence[BenchmarkItem]) -> None:
    """Grade a dummy reply to each item, so that a grading error is raised before generation."""
    for item in items:
        try:
            _grade_instructions(item, "A reply in English.")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"cannot grade the IFEval item {item['prompt'][:60]!r}: {error!r}"
            ) from error
        except LookupError as error:
            raise InputError(
                "IFEval needs NLTK's data: python -m nltk.downloader punkt_tab"
            ) from error


def _grade_instructions(item: BenchmarkItem, reply: str) -> list[bool]:
    """Apply the strict checker of EleutherAI's evaluation harness."""
    checker = _import_ifeval_checker()
    rng_state = random.getstate()
    # The checker draws a letter where an item specifies a symbol. A grade must be deterministic.
    random.seed(0)
    try:
        instruction_ids, kwargs = map(list, zip(*item["answer"], strict=True))
        example = checker.InputExample(0, instruction_ids, item["prompt"], kwargs)
        return checker.test_instruction_following_strict(example, reply).follow_instruction_list
    finally:
        random.setstate(rng_state)


@cache
def _import_ifeval_checker() -> Any:
    with (
        wrap_errors("pip install '.[ifeval]' in the checkout to grade IFEval", ImportError),
        redirect_stdout(sys.stderr),
    ):
        import langdetect
        from lm_eval.tasks.ifeval import utils
    langdetect.DetectorFactory.seed = 0
    return utils


def _parse_arc_row(row: Record) -> BenchmarkItem:
    labels = list(map(str, row["choices"]["label"]))
    texts = row["choices"]["text"]
    options = "\n".join(f"{chr(ord('A') + index)}. {text}" for index, text in enumerate(texts))
    answer = chr(ord("A") + labels.index(str(row["answerkey"])))
    return {"prompt": f"{row['question']}\n\n{options}\n\n{_ARC_INSTRUCTION}", "answer": answer}


def _parse_gsm8k_row(row: Record) -> BenchmarkItem:
    _, separator, result = row["answer"].rpartition("####")
    answer = parse_last_number(result)
    if not separator or answer is None:
        raise ValueError("its answer has no number after ####")
    return {"prompt": row["question"], "answer": str(answer)}


def _parse_ifeval_row(row: Record) -> BenchmarkItem:
    instructions = [
        [name, {key: value for key, value in (kwargs or {}).items() if value is not None}]
        for name, kwargs in zip(row["instruction_id_list"], row["kwargs"], strict=True)
    ]
    return {"prompt": row["prompt"], "answer": instructions}


# For each benchmark, the column of the question and the row parser.
_PARSERS: dict[str, tuple[str, Callable[[Record], BenchmarkItem]]] = {
    "arc_easy": ("question", _parse_arc_row),
    "gsm8k": ("question", _parse_gsm8k_row),
    "ifeval": ("prompt", _parse_ifeval_row),
}
