"""Base classes of the studies that patch spans at the end of a few-shot prompt."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple, TypedDict, TypeVar

import numpy as np
from jaxtyping import Float
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from nla_jax.autoencoder.explanation import Explanation
from nla_jax.autoencoder.nla import NLA
from nla_jax.inference.activations import extract_activations
from nla_jax.inference.patching import PatchResult
from nla_jax.reporting.plots import GRAY_STYLE, Chart, Panel
from nla_jax.studies.aggregation import (
    GroupStats,
    Stats,
    add_overall_group,
    aggregate_by,
    compute_clustered_mean,
    get_unique_values,
    make_series,
)
from nla_jax.studies.base import (
    ExplanationConfig,
    ExplanationFields,
    Record,
    StudyConfig,
    derive_seed,
    get_explanation_fields,
)
from nla_jax.studies.interventions.base import InterventionStudy
from nla_jax.studies.interventions.conditions import (
    ROUND_TRIP,
    UNPATCHED,
    Condition,
    ConditionResult,
    InterventionResult,
    flatten_results,
    run_conditions,
)
from nla_jax.studies.interventions.few_shot import (
    MAX_ANSWER_TOKENS,
    SPANS,
    Span,
    encode_prompt,
    get_span_positions,
    matches_answer,
)

NO_OP = "no-op"
COMBINED = "combined"
DONOR = "donor"


class SpanConfig(StudyConfig):
    tasks: str | None = None  # None: the bundled word lists
    only: tuple[str, ...] = ()
    seeds: PositiveInt = 10  # the number of demonstration samples per item
    shots: NonNegativeInt = 10
    spans: Annotated[tuple[Span, ...], Field(min_length=1)] = SPANS
    chat: bool = False


class EditingConfig(SpanConfig, ExplanationConfig):
    temperature: NonNegativeFloat = 1.0
    samples: PositiveInt = 1  # explanations per position, of which the best for the edit is kept


class SpanTrial(TypedDict):
    task: str
    item: str
    query: str
    answer: str  # to `prompt`
    target: str  # the answer to `donor`
    exact: bool  # whether answers are compared case-sensitively
    prompt: str
    donor: str


class EditingResult(ExplanationFields, InterventionResult):
    positions: list[int]  # of `explanations`, as negative indices


class EncodedTrials(NamedTuple):
    prompts: list[list[int]]
    donors: list[list[int]]
    spans: list[dict[str, list[int]]]  # each trial's negative positions, by span


SpanConfigT = TypeVar("SpanConfigT", bound=SpanConfig)
EditingConfigT = TypeVar("EditingConfigT", bound=EditingConfig)
SpanTrialT = TypeVar("SpanTrialT", bound=SpanTrial)


class SpanStudy(InterventionStudy[SpanConfigT, SpanTrialT]):
    """Measures how often a patch makes the model give the donor prompt's answer."""

    def encode_trials(self, nla: NLA, trials: Sequence[SpanTrialT]) -> EncodedTrials:
        tokenizer = nla.base_model.tokenizer
        config = self.config
        prompts = [encode_prompt(tokenizer, trial["prompt"], config.chat) for trial in trials]
        donors = [encode_prompt(tokenizer, trial["donor"], config.chat) for trial in trials]
        spans: list[dict[str, list[int]]] = [
            {span: get_span_positions(tokenizer, min(pair, key=len), span) for span in config.spans}
            for pair in zip(prompts, donors, strict=True)
        ]
        return EncodedTrials(prompts, donors, spans)

    def run_and_score(
        self,
        nla: NLA,
        trials: Sequence[SpanTrialT],
        prompts: Sequence[Sequence[int]],
        conditions: Sequence[Sequence[Condition]],
    ) -> list[list[ConditionResult]]:
        """Call `run_conditions`, comparing each reply with its trial's `target` and `answer`."""

        def score_reply(index: int, _: Condition, _output: PatchResult, reply: str) -> Record:
            trial = trials[index]
            return {
                "correct": matches_answer(reply, trial["target"], trial["exact"]),
                "own_answer": matches_answer(reply, trial["answer"], trial["exact"]),
            }

        return run_conditions(nla, prompts, conditions, MAX_ANSWER_TOKENS, score_reply)

    def compute_target_rates(self, rows: Sequence[Record], labels: Sequence[str]) -> GroupStats:
        """Group the results by `labels`, with bootstrap intervals over items."""

        def compute_stats(records: Sequence[Record]) -> Stats:
            answer_rate = np.mean([record["own_answer"] for record in records])
            stats = compute_clustered_mean(records, "item", self.config.seed)
            return stats | {"own_answer_rate": answer_rate}

        return aggregate_by(add_overall_group(flatten_results(rows), "task"), labels, compute_stats)


class EditingStudy(SpanStudy[EditingConfigT, SpanTrialT]):
    """Patches the reconstructions of edited explanations, and the donor's activations."""

    published_preset: ClassVar = {"samples": 3, "explanation_tokens": 256}
    edit_names: ClassVar[tuple[str, ...]]

    @abstractmethod
    def apply_edits(self, trial: SpanTrialT, text: str) -> dict[str, str]:
        """Return `text` after `NO_OP` and after each of `edit_names`."""

    @abstractmethod
    def score_editability(self, trial: SpanTrialT, text: str) -> float:
        """Score a sampled explanation. The highest of `samples` is kept."""

    def run_trials(self, nla: NLA, trials: Sequence[SpanTrialT]) -> list[EditingResult]:
        prompts, donors, spans = self.encode_trials(nla, trials)
        positions = [sorted(set().union(*trial_spans.values())) for trial_spans in spans]
        absolute_positions = [
            [len(ids) + position for position in trial_positions]
            for ids, trial_positions in zip(prompts + donors, positions * 2, strict=True)
        ]
        vectors = extract_activations(nla.base, nla.layer, prompts + donors, absolute_positions)
        explanations = self._sample_explanations(nla, trials, positions, vectors[: len(trials)])
        donor_vectors = vectors[len(trials) :]
        conditions = list(
            map(self._make_conditions, trials, spans, positions, explanations, donor_vectors)
        )
        results = self.run_and_score(nla, trials, prompts, conditions)
        return [
            {
                "positions": positions[index],
                **get_explanation_fields(explanations[index]),
                "arms": results[index],
            }
            for index in range(len(trials))
        ]

    def _make_conditions(
        self,
        trial: SpanTrialT,
        spans: dict[str, list[int]],
        positions: list[int],
        explanations: Sequence[Explanation],
        donor_vectors: Float[np.ndarray, "P D"],
    ) -> list[Condition]:
        edits_by_position = [
            {ROUND_TRIP: explanation.text} | self.apply_edits(trial, explanation.text)
            for explanation in explanations
        ]
        conditions = [Condition(UNPATCHED)]
        for span, span_positions in spans.items():
            indices = [positions.index(position) for position in span_positions]
            labels = {"span": span}
            for name in edits_by_position[0]:
                texts = [edits_by_position[index][name] for index in indices]
                conditions.append(Condition(name, span_positions, texts=texts, labels=labels))
            vectors = donor_vectors[indices]
            conditions.append(
                Condition(DONOR, span_positions, vectors, norm_matched=False, labels=labels)
            )
        return conditions

    def _sample_explanations(
        self,
        nla: NLA,
        trials: Sequence[SpanTrialT],
        positions: Sequence[Sequence[int]],
        vectors: Sequence[Float[np.ndarray, "P D"]],
    ) -> list[list[Explanation]]:
        config = self.config
        seeds = [
            derive_seed(config.seed, trial["prompt"], position, sample_index)
            for trial, trial_positions in zip(trials, positions, strict=True)
            for position in trial_positions
            for sample_index in range(config.samples)
        ]
        inputs = np.repeat(np.concatenate(vectors), config.samples, axis=0)
        sampled = iter(
            nla.explain(inputs, config.temperature, config.explanation_tokens, seed=seeds)
        )

        def select_best_sample(trial: SpanTrialT) -> Explanation:
            samples = [next(sampled) for _ in range(config.samples)]
            return max(samples, key=lambda sample: self.score_editability(trial, sample.text))

        return [
            [select_best_sample(trial) for _ in trial_positions]
            for trial, trial_positions in zip(trials, positions, strict=True)
        ]

    def aggregate_rows(self, rows: Sequence[Record]) -> GroupStats:
        return self.compute_target_rates(rows, ("task", "arm", "span"))

    def build_charts(self, stats: GroupStats, rows: Sequence[Record]) -> dict[str, Chart]:
        tasks = get_unique_values(stats, "task")

        def make_span_panel(title: str, groups: GroupStats, conditions: Sequence[str]) -> Panel:
            series = [
                make_series(
                    groups, f"{name}, {span}", "task", tasks, (color, hatch), arm=name, span=span
                )
                for color, name in enumerate(conditions)
                for hatch, span in enumerate(dict.fromkeys(self.config.spans))
            ]
            if NO_OP in conditions:
                series.append(
                    make_series(groups, UNPATCHED, "task", tasks, GRAY_STYLE, arm=UNPATCHED)
                )
            return Panel(title, tasks, series)

        answer_stats = [
            group | {"rate": group["own_answer_rate"], "interval": None} for group in stats
        ]
        control_panels = [
            make_span_panel("the target", stats, [ROUND_TRIP, NO_OP]),
            make_span_panel("the query's own answer", answer_stats, [ROUND_TRIP, NO_OP]),
        ]
        edit_panel = make_span_panel("", stats, [*self.edit_names, DONOR])
        return {
            "edits": Chart("target answers", [edit_panel], is_rate=True),
            "controls": Chart("replies", control_panels, is_rate=True),
        }
