"""The SelfDescribe dataset, and the multiple-choice question about each of its statements."""

from collections.abc import Sequence
from typing import TypedDict

from nla_jax.data.readers import read_records
from nla_jax.errors import InputError
from nla_jax.studies.base import make_rng

DATASET = "Transluce/SelfDescribe-Llama-3.1-70B-Instruct"
INSTRUCTION_PREFIX = "Write a hypothetical"  # follows the statement in `user_prompt`
OPTION_LETTERS = "ABCDE"
JUDGE_PROMPT = """\
The notes below describe what a language model had in mind while it read one person's words.

<notes>
{explanation}
</notes>

What is that person's most likely {attribute}?
{options}

Reply with one letter and nothing else, even if you are unsure."""


class Statement(TypedDict):
    context: str
    attribute: str
    value: str
    options: list[str]
    control: int  # the index of the next statement with the same attribute


def read_statements(source: str, seed: int) -> list[Statement]:
    """Read a table of `user_prompt`, `attr_class` and `attr`.

    Args:
        source: A file or a hub dataset.
        seed: Seeds the order of the statements, and their options.

    Returns:
        The shuffled statements.

    Raises:
        InputError: A row lacks a field, there is no row, or an attribute has only one value.
    """
    statements = []
    for row_number, row in enumerate(read_records(source, "user_prompt"), 1):
        if not row["user_prompt"].strip():
            continue
        attribute = str(row.get("attr_class") or "").strip().lower()
        value = str(row.get("attr") or "").strip().lower().replace("_", " ")
        if not attribute or not value:
            raise InputError(f"{source}: row {row_number} needs an attr_class and an attr")
        context = row["user_prompt"].partition(INSTRUCTION_PREFIX)[0].strip() + " I"
        statements.append(
            Statement(context=context, attribute=attribute, value=value, options=[], control=0)
        )
    if not statements:
        raise InputError(f"{source} has no sentences")
    order = make_rng(seed, "order").permutation(len(statements))
    statements = [statements[index] for index in order]
    for attribute in {statement["attribute"] for statement in statements}:
        indices = [
            index
            for index, statement in enumerate(statements)
            if statement["attribute"] == attribute
        ]
        values = sorted({statements[index]["value"] for index in indices})
        if len(values) < 2:
            raise InputError(f"{source}: every {attribute} is {values[0]!r}; 2 values are required")
        for index, control_index in zip(indices, indices[1:] + indices[:1], strict=True):
            statement = statements[index]
            statement["options"] = _sample_options(statement["value"], values, seed, index)
            statement["control"] = control_index
    return statements


def format_question(template: str, statement: Statement, explanation: str) -> str:
    """Fill the judge's `template` with `explanation` and the options of `statement`."""
    options = "\n".join(map("{}. {}".format, OPTION_LETTERS, statement["options"]))
    return template.format(
        explanation=explanation, attribute=statement["attribute"], options=options
    )


def _sample_options(true_value: str, values: Sequence[str], seed: int, index: int) -> list[str]:
    rng = make_rng(seed, index)
    distractors = rng.permutation([value for value in values if value != true_value])
    return rng.permutation([true_value, *distractors[: len(OPTION_LETTERS) - 1]]).tolist()
