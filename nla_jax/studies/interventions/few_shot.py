"""Few-shot word tasks: their files, their prompts, the patched spans, and answer matching."""

import random
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, StringConstraints

from nla_jax.base_config import BaseConfig
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.data.readers import open_tables, require_text_column
from nla_jax.errors import InputError
from nla_jax.storage.files import read_json

T = TypeVar("T")
Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Span = Literal["last1", "last4", "query"]
SPANS: tuple[Span, ...] = ("last1", "last4", "query")
MAX_ANSWER_TOKENS = 8
ITEMS_PER_TABLE = 10
BUILTIN_TASK_DIRECTORY = Path(__file__).with_name("lists")
_INSTRUCTION = "Answer with a single word only. No punctuation, no explanation."
_CHAT_INSTRUCTION = "Answer immediately and only in one word."
_QUERY_SUFFIX = "\nA:"


class WordTask(BaseConfig):
    """Each row is a query and its answer; for `task-switch`, also the other task's answer."""

    demonstrations: list[tuple[Word, ...]]
    items: Annotated[list[tuple[Word, ...]], Field(min_length=2)]
    lexicon: tuple[tuple[Word, Word], ...] = ()

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return [*self.items, *self.demonstrations]


def load_tasks(
    source: str | None, builtin_name: str, names: Sequence[str], num_columns: int = 2
) -> dict[str, WordTask]:
    """Read word tasks.

    Args:
        source: A JSON object of tasks, a table of `input` and `output`, or a directory of tables.
        builtin_name: The stem of the bundled file that is read if `source` is None.
        names: The tasks to return; empty for all.
        num_columns: The required length of every row.

    Returns:
        The tasks by name.

    Raises:
        InputError: A task is missing or malformed.
    """
    path = Path(source) if source else BUILTIN_TASK_DIRECTORY / f"{builtin_name}.json"
    stored = read_json(path) if path.suffix.lower() == ".json" else None
    specs = stored if isinstance(stored, dict) else dict(_read_table_tasks(str(path)))
    if unknown := [name for name in names if name not in specs]:
        raise InputError(f"{path} has no task {unknown[0]!r}; it has {', '.join(specs)}")
    tasks = {name: WordTask.parse(specs[name], f"{path}: {name}") for name in names or specs}
    if not tasks:
        raise InputError(f"{path} has no tasks")
    for name, task in tasks.items():
        for row in task.rows:
            if len(row) != num_columns:
                raise InputError(
                    f"{path}: {name}: the row {list(row)} must have {num_columns} entries"
                )
    return tasks


def read_input_output_tables(source: str) -> Iterator[tuple[str, list[tuple[int, str, str]]]]:
    """Yield each table's name, and the row number, `input` and `output` of its non-empty rows."""
    for name, rows in open_tables(source, "input"):
        examples = []
        for row_number, row in enumerate(require_text_column(name, rows, "input"), 1):
            if "output" not in row:
                raise InputError(f"{name} has no 'output' column; it has {list(row)}")
            input_text = row["input"].strip()
            output_text = "" if row["output"] is None else str(row["output"]).strip()
            if input_text and output_text:
                examples.append((row_number, input_text, output_text))
            elif input_text or output_text:
                raise InputError(f"{name}: row {row_number} lacks its input or its output")
        yield name, examples


def _read_table_tasks(source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, examples in read_input_output_tables(source):
        pairs = list(dict.fromkeys(example[1:] for example in examples))
        # The split defines the task, so it is fixed: every seed is evaluated on the same items.
        random.Random(0).shuffle(pairs)
        spec = {"items": pairs[:ITEMS_PER_TABLE], "demonstrations": pairs[ITEMS_PER_TABLE:]}
        yield Path(name).stem, spec


def sample_demonstrations(
    task_name: str,
    pool: Sequence[tuple[str, ...]],
    num_shots: int,
    excluded_queries: Sequence[str],
    seed: str,
) -> list[tuple[str, ...]]:
    """Sample rows without replacement.

    Args:
        task_name: For the error message.
        pool: The rows to sample from.
        num_shots: The number of rows.
        excluded_queries: Rows with these queries are not sampled.
        seed: Seeds the sampling.

    Returns:
        The demonstrations.

    Raises:
        InputError: Fewer than `num_shots` rows are available.
    """
    available = [row for row in pool if row[0] not in excluded_queries]
    if len(available) < num_shots:
        raise InputError(
            f"the task {task_name} has {len(available)} demonstrations; shots is {num_shots}"
        )
    return random.Random(seed).sample(available, num_shots)


def format_instructed_prompt(demonstrations: Iterable[Sequence[str]], query: str) -> str:
    shots = (f"Q: {question}\nA: {answer}" for question, answer in demonstrations)
    return "\n\n".join([_INSTRUCTION, *shots, f"Q: {query}{_QUERY_SUFFIX}"])


def format_bare_prompt(demonstrations: Iterable[Sequence[str]], query: str, chat: bool) -> str:
    """Format a prompt without a leading instruction. For `chat`, one follows the query."""
    parts = [f"Q:{question}\nA:{answer}" for question, answer in demonstrations]
    parts.append(f"Q:{query}{_QUERY_SUFFIX}")
    if chat:
        parts.append(_CHAT_INSTRUCTION)
    return "\n\n".join(parts)


def encode_prompt(tokenizer: Tokenizer, text: str, chat: bool) -> list[int]:
    """Encode `text` as a user turn if `chat`, and otherwise as raw text."""
    if chat:
        return tokenizer.encode_chat_prompt(text, thinking=False)
    return tokenizer.encode(text, bos=True)


def get_span_positions(tokenizer: Tokenizer, ids: Sequence[int], span: Span) -> list[int]:
    """Return the positions of `span` as negative indices, which also apply to the donor prompt."""
    if span != "query":
        return list(range(-min(int(span.removeprefix("last")), len(ids)), 0))
    text = tokenizer.decode(ids, keep_special=True)
    num_suffix_characters = len(text) - text.rindex(_QUERY_SUFFIX)
    positions = (
        position
        for position in range(-1, -len(ids) - 1, -1)
        if len(tokenizer.decode(ids[position:], keep_special=True)) > num_suffix_characters
    )
    return [next(positions)]


def matches_answer(reply: str, answer: str, exact: bool, match_accents: bool = False) -> bool:
    """Compare the first non-blank line of a reply with an answer.

    Args:
        reply: The model's text. A leading `A:` and surrounding punctuation are ignored.
        answer: The expected word.
        exact: Whether case and accents must match.
        match_accents: Whether accents must match even if not `exact`.

    Returns:
        Whether they are equal.
    """

    def normalize_text(text: str) -> str:
        text = unicodedata.normalize("NFC", re.sub(r"^[\s*]*A:", "", text))
        text = re.sub(r"^[\W_]+|[\W_]+$", "", text) or text.strip()
        if exact:
            return text
        decomposed = unicodedata.normalize("NFD", text.casefold())
        if match_accents:
            return decomposed
        return "".join(char for char in decomposed if not unicodedata.combining(char))

    first_line = next((line for line in reply.splitlines() if line.strip()), "")
    return normalize_text(first_line) == normalize_text(answer)


def differ_only_in_case(query: str, answer: str) -> bool:
    return query != answer and query.casefold() == answer.casefold()


def interleave(sequences: Sequence[Sequence[T]]) -> list[T]:
    """Merge `sequences` round-robin."""
    return [item for item in chain(*zip_longest(*sequences)) if item is not None]
