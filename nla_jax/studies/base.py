"""The study interface: a config gives trials, trials give rows, and rows give results."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, TypedDict, TypeVar

import numpy as np
from pydantic import Field, PositiveInt

from nla_jax.autoencoder.explanation import Explanation
from nla_jax.autoencoder.nla import NLA
from nla_jax.base_config import BaseConfig
from nla_jax.errors import InputError
from nla_jax.llm.client import LLMClient
from nla_jax.llm.config import LLMConfig
from nla_jax.reporting.plots import Chart, HeatMap
from nla_jax.reporting.tables import Table
from nla_jax.storage.hashing import compute_digest

UNBOUNDED = math.inf
NUM_EXAMPLES = 6  # trials shown in a report

Record = Mapping[str, Any]  # any JSON object, including a typed row


class StudyConfig(BaseConfig):
    """A study's settings. Field names are `--set` keys, and are stored in `study.json`."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


class ExplanationConfig(StudyConfig):
    """Settings of a study that runs the AV."""

    explanation_tokens: PositiveInt | None = None  # None: the NLA's `max_new_tokens`

    def get_max_new_tokens(self, nla: NLA) -> int:
        assert nla.description.av is not None
        return self.explanation_tokens or nla.description.av.max_new_tokens


class ExplanationFields(TypedDict):
    explanations: list[str]
    unclosed: int  # the number of `explanations` without a closing tag


ConfigT = TypeVar("ConfigT", bound=StudyConfig)
RowT = TypeVar("RowT", bound=Record)


@dataclass(frozen=True)
class Job:
    """A list of trials and the function that runs them.

    A row's resume key is the digest of `version` and its trial, so the keys of a trial, and their
    order, are stored data.

    Attributes:
        version: A digest of the other inputs of the rows, such as weights and vectors.
        trials: Ordered so that every prefix is a representative sample.
        run: Maps trial indices to result fields. A result does not depend on the other indices.
        cleanup: Called after the last trial.
    """

    version: str
    trials: Sequence[Record]
    run: Callable[[Sequence[int]], Sequence[Record]]
    cleanup: Callable[[], object] | None = None


@dataclass(frozen=True)
class Plan(Generic[RowT]):
    """The work of one study.

    Attributes:
        jobs: Run in order.
        fit: Computes what needs both all rows and the models or vectors. Its result is stored as
            JSON.
    """

    jobs: Sequence[Job]
    fit: Callable[[Sequence[RowT]], Any] | None = None


@dataclass(frozen=True)
class StudyOutputs(Generic[RowT]):
    """The rows in an output directory, and the result of `Plan.fit` for those rows, if any."""

    directory: Path
    rows: Sequence[RowT]
    fitted: Any = None

    def require_fitted(self) -> Any:
        if self.fitted is None:
            raise InputError(f"{self.directory} is unfinished; repeat its command to finish it")
        return self.fitted


@dataclass(frozen=True)
class Example:
    """One trial, as the report shows it."""

    title: str
    passage: str
    table: Table


@dataclass(frozen=True)
class StudyResults:
    """The content of a report. A table follows the chart of the same name; the first is primary."""

    results: Any
    tables: dict[str, Table]
    charts: Mapping[str, Chart | HeatMap] = field(default_factory=dict)
    notes: Sequence[str] = ()
    examples: Sequence[Example] = ()


class Study(ABC, Generic[ConfigT, RowT]):
    """An experiment, parameterized by the types of its config and of a line of `rows.jsonl`."""

    config_class: ClassVar[type[StudyConfig]]
    required_components: ClassVar[tuple[str, ...]] = (
        "av",
        "ar",
    )  # the components that every NLA must have
    min_nlas: ClassVar[int] = 1
    max_nlas: ClassVar[float] = 1
    published_preset: ClassVar[dict[str, Any]] = {}
    trials_per_chunk: ClassVar[int] = 64  # per shard, before the platform's factor

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    @abstractmethod
    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[RowT]:
        """Validate the inputs and build the jobs.

        Args:
            nlas: The NLAs under study.
            limit: The number of trials of each job that will run; None for all.
            cache_directory: Where to store expensive intermediate results.

        Returns:
            All trials, regardless of `limit`.

        Raises:
            InputError: The config or an input file is invalid.
        """

    @abstractmethod
    def summarize(self, outputs: StudyOutputs[RowT]) -> StudyResults:
        """Aggregate the rows. No model is available, so that `--redraw` needs none."""


def make_llm_client(option: str | None, key: str, nla: NLA, **defaults: Any) -> LLMClient:
    """Create the client for a judge, an editor or a paraphraser.

    Args:
        option: `KIND:MODEL[,KEY=VALUE...]`, or None for the base model of `nla`.
        key: The config key of `option`, for error messages.
        nla: Provides the runtime and the default model.
        **defaults: Fields of `LLMConfig` that `option` may override.

    Returns:
        The client. A local model is loaded on first use.

    Raises:
        InputError: `option` is malformed.
    """
    config = LLMConfig.from_option(option or "local:base", key, **defaults)
    if option:
        return LLMClient(config, nla.runtime, None)
    return LLMClient(config.replace(model=nla.base_model.name), nla.runtime, nla.base_model)


def get_explanation_fields(explanations: Sequence[Explanation]) -> ExplanationFields:
    return {
        "explanations": [explanation.text for explanation in explanations],
        "unclosed": sum(not explanation.closed for explanation in explanations),
    }


def get_nla_version(nla: NLA) -> str:
    return compute_digest(nla.version, nla.runtime.dtype)


def get_layer_if_given(nla: NLA) -> int | None:
    """Return the layer of the AV and the AR, or None for a base model without either."""
    return nla.layer if nla.has("av") or nla.has("ar") else None


def make_rng(seed: int, *keys: object) -> np.random.Generator:
    """Create a generator that depends only on the study's `seed` and on `keys`."""
    return np.random.default_rng(int(compute_digest(seed, *keys), 16))


def derive_seed(seed: int, *keys: object) -> int:
    """Derive a 32-bit sampling seed from the study's `seed` and `keys`."""
    return int(make_rng(seed, *keys).integers(2**32))


def build_examples(rows: Sequence[Record], labels: Sequence[str], **columns: str) -> list[Example]:
    """Tabulate the first rows.

    Args:
        rows: Each has a `context`.
        labels: The label of each table line.
        **columns: Maps a column title to a row key whose value has one entry per label.

    Returns:
        One example per row, at most `NUM_EXAMPLES`.
    """

    def format_cell(value: Any) -> str:
        return f"{value:.2f}" if isinstance(value, float) else str(value or "")

    def build_table(row: Record) -> Table:
        lines = zip(labels, *(row[key] for key in columns.values()), strict=True)
        return [["", *columns], *(list(map(format_cell, line)) for line in lines)]

    return [Example("", row["context"], build_table(row)) for row in rows[:NUM_EXAMPLES]]


def format_judge_note(model: str, num_unparsed: int, num_replies: int) -> str:
    return (
        f"Model-labelled by {model}; {num_unparsed} of {num_replies} replies did not parse, "
        "and are excluded."
    )
