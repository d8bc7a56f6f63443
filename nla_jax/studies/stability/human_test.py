"""Blind trials in which a person groups four explanations by the run that wrote them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import ClassVar, NamedTuple, TypedDict

from pydantic import PositiveFloat, PositiveInt

from nla_jax.autoencoder.explanation import Explanation
from nla_jax.autoencoder.nla import NLA
from nla_jax.errors import InputError
from nla_jax.reporting.html import write_page
from nla_jax.reporting.plots import Chart, Panel
from nla_jax.reporting.statistics import compute_binomial_tail
from nla_jax.reporting.tables import format_percent
from nla_jax.storage.files import read_json
from nla_jax.storage.hashing import compute_digest
from nla_jax.studies.activation_study import (
    ActivationConfig,
    ActivationStudy,
    ActivationTrial,
    load_eval_set,
)
from nla_jax.studies.aggregation import Stats, compute_rate, get_unique_values, make_series
from nla_jax.studies.base import (
    UNBOUNDED,
    ExplanationFields,
    Plan,
    StudyOutputs,
    StudyResults,
    derive_seed,
    get_explanation_fields,
    make_rng,
)
from nla_jax.studies.model_pool import iterate_and_release

SPLITS = ("AB/CD", "AC/BD", "AD/BC")
NUM_SLOTS = 4
CHANCE_RATE = 1 / len(SPLITS)
TRIALS_PAGE = "trials.html"


class HumanTestConfig(ActivationConfig):
    trials: PositiveInt = 42
    temperature: PositiveFloat = 1.0


class AnswerKey(TypedDict):
    slots: list[int]  # the 1-based run of each of A, B, C and D
    split: str  # the correct one of `SPLITS`


class HumanTestRow(ActivationTrial, AnswerKey, ExplanationFields):
    pass


class Questionnaire(NamedTuple):
    """The trials in the order of the page."""

    digest: str
    texts: list[list[str]]
    correct_splits: list[str]


class HumanTestStudy(ActivationStudy[HumanTestConfig, HumanTestRow]):
    """The rows hold the answer key, so neither the page nor the report shows them."""

    config_class: ClassVar = HumanTestConfig
    min_nlas: ClassVar = 2
    max_nlas: ClassVar = UNBOUNDED
    required_components: ClassVar = ("av",)

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[HumanTestRow]:
        config = self.config
        eval_set = load_eval_set(config, nlas, cache_directory)
        num_rows = len(eval_set.vectors)
        num_requested = min(config.trials, limit or config.trials)
        if num_rows < num_requested:
            raise InputError(f"{num_requested} trials need as many rows; there are {num_rows}")
        keys = make_answer_keys(len(nlas), min(config.trials, num_rows), config.seed)

        def run_trials(indices: Sequence[int]) -> list[ExplanationFields]:
            explanations: dict[tuple[int, int], Explanation] = {}
            for run_number, nla in enumerate(iterate_and_release(nlas), 1):
                slots = [
                    (index, slot)
                    for index in indices
                    for slot in range(NUM_SLOTS)
                    if keys[index]["slots"][slot] == run_number
                ]
                if slots:
                    sampled = nla.explain(
                        eval_set.vectors[[index for index, _ in slots]],
                        config.temperature,
                        config.explanation_tokens,
                        seed=[derive_seed(config.seed, index, slot) for index, slot in slots],
                    )
                    explanations |= zip(slots, sampled, strict=True)
            return [
                get_explanation_fields([explanations[index, slot] for slot in range(NUM_SLOTS)])
                for index in indices
            ]

        job = eval_set.make_job(nlas, run_trials)
        trials = [{**trial, **key} for trial, key in zip(job.trials, keys, strict=False)]
        return Plan([replace(job, trials=trials)])

    def summarize(self, outputs: StudyOutputs[HumanTestRow]) -> StudyResults:
        questionnaire = _make_questionnaire(outputs.rows, self.config.seed)
        write_page(
            outputs.directory / TRIALS_PAGE,
            "human_test.html",
            trials=questionnaire.texts,
            digest=questionnaire.digest,
            splits=SPLITS,
        )
        scores: list[Stats] = [
            {"reader": path.stem} | _score_answer_file(path, outputs.rows, self.config.seed)
            for path in sorted(outputs.directory.glob("answers*.json"))
        ]
        lines = [
            [
                score["reader"],
                f"{score['right']} of {score['n']}",
                format_percent(score["rate"], score["interval"]),
                f"{score['p']:.2g}",
            ]
            for score in scores
        ]
        table = [["reader", "right", "%", "p"], *(lines or [["none yet", *["missing"] * 3]])]
        readers = get_unique_values(scores, "reader")
        series = make_series(scores, "correct", "reader", readers)
        panel = Panel("", readers, [series], ("chance", CHANCE_RATE))
        charts = {"score": Chart("accuracy", [panel], is_rate=True)} if scores else {}
        note = (
            f"Give a reader only {TRIALS_PAGE}. Put the file that it saves in this directory, "
            "named answers*.json, and run `nla study --redraw --out` on the directory."
        )
        return StudyResults(scores, {"score": table}, charts, [note])


def make_answer_keys(num_runs: int, num_trials: int, seed: int) -> list[AnswerKey]:
    """Assign runs to slots, balancing pairs of runs, and correct answers within each pair.

    Args:
        num_runs: The number of NLAs.
        num_trials: The number of keys.
        seed: Decides which run of a pair takes slot A.

    Returns:
        One key per trial.
    """
    pairs = list(combinations(range(1, num_runs + 1), 2))
    keys = []
    for trial_index in range(num_trials):
        cycle, pair_index = divmod(trial_index, len(pairs))
        # Otherwise a pair would get the same split in every cycle.
        shift = cycle if len(pairs) % len(SPLITS) == 0 else 0
        split_index = (trial_index + shift) % len(SPLITS)
        first, second = make_rng(seed, trial_index).permutation(pairs[pair_index]).tolist()
        slots = [first if slot in (0, split_index + 1) else second for slot in range(NUM_SLOTS)]
        keys.append(AnswerKey(slots=slots, split=SPLITS[split_index]))
    return keys


def score_answers(answers: Sequence[str], correct_splits: Sequence[str]) -> Stats:
    """Return the accuracy of `answers`, with its one-sided p-value against chance."""
    records = [
        {"correct": answer == split} for answer, split in zip(answers, correct_splits, strict=True)
    ]
    num_correct = sum(record["correct"] for record in records)
    return {
        "right": num_correct,
        **compute_rate(records),
        "p": compute_binomial_tail(num_correct, len(records), CHANCE_RATE),
    }


def _make_questionnaire(rows: Sequence[HumanTestRow], seed: int) -> Questionnaire:
    shuffled = [rows[index] for index in make_rng(seed, "order").permutation(len(rows))]
    texts = [row["explanations"] for row in shuffled]
    return Questionnaire(compute_digest(texts), texts, [row["split"] for row in shuffled])


def _score_answer_file(path: Path, rows: Sequence[HumanTestRow], seed: int) -> Stats:
    """Score a file that the page saved, which may be from an earlier run with a lower limit."""
    stored = read_json(path)
    answers = stored.get("picks") if isinstance(stored, dict) else None
    if not isinstance(answers, list) or not 0 < len(answers) <= len(rows):
        raise InputError(f"{path} must hold from 1 to {len(rows)} picks; move it elsewhere")
    questionnaire = _make_questionnaire(rows[: len(answers)], seed)
    if stored.get("test") != questionnaire.digest:
        raise InputError(
            f"{path} does not answer this directory's {TRIALS_PAGE}; move it elsewhere"
        )
    for answer_number, answer in enumerate(answers, 1):
        if answer not in SPLITS:
            raise InputError(f"{path}: pick {answer_number} is not one of {', '.join(SPLITS)}")
    return score_answers(answers, questionnaire.correct_splits)


STUDY = HumanTestStudy
