"""Runs with and without SFT: their RL curves, and what a judge infers from their explanations."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, TypedDict

import numpy as np
from pydantic import NonNegativeFloat

from nla_jax.autoencoder.explanation import Explanation
from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.native import FINAL_NLA_DIRECTORY
from nla_jax.checkpoints.prompts import check_template
from nla_jax.inference.activations import extract_activations
from nla_jax.reporting.plots import Chart, Panel, Series
from nla_jax.reporting.tables import build_chart_table, format_percent
from nla_jax.storage.files import read_json
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.tensorboard import read_scalars
from nla_jax.studies.aggregation import (
    OVERALL,
    Stats,
    add_overall_group,
    aggregate_by,
    compute_rate,
    get_unique_values,
    make_panel,
)
from nla_jax.studies.base import (
    UNBOUNDED,
    ExplanationConfig,
    ExplanationFields,
    Job,
    Plan,
    Record,
    Study,
    StudyOutputs,
    StudyResults,
    build_examples,
    derive_seed,
    format_judge_note,
    get_explanation_fields,
    get_nla_version,
    make_llm_client,
)
from nla_jax.studies.model_pool import iterate_and_release
from nla_jax.studies.stability.self_describe import (
    DATASET,
    JUDGE_PROMPT,
    OPTION_LETTERS,
    Statement,
    format_question,
    read_statements,
)

CONDITIONS = ("own text", "control")


class WarmStartConfig(ExplanationConfig):
    statements: str = DATASET
    temperature: NonNegativeFloat = 1.0
    judge: str | None = None  # None: the base model
    judge_prompt: str = JUDGE_PROMPT


class WarmStartResult(ExplanationFields):
    picks: list[list[str | None]]  # the judge's options, by NLA and condition. None: did not parse


class WarmStartRow(Statement, WarmStartResult):
    pass


class TrainingCurve(TypedDict):
    steps: list[int]
    fve: list[float]
    start: float | None
    peak: float | None
    held_out: float | None


class WarmStartStudy(Study[WarmStartConfig, WarmStartRow]):
    config_class: ClassVar = WarmStartConfig
    max_nlas: ClassVar = UNBOUNDED
    required_components: ClassVar = ("av",)
    published_preset: ClassVar = {"explanation_tokens": 256}

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[WarmStartRow]:
        config = self.config
        check_template(config.judge_prompt, "judge_prompt", "explanation", "attribute", "options")
        statements = read_statements(config.statements, config.seed)
        judge = make_llm_client(config.judge, "judge", nlas[0])
        contexts = [statement["context"] for statement in statements]
        for nla in nlas:
            max_length = max(map(len, nla.base_model.tokenizer.encode_all(contexts)))
            nla.base_model.config.check_length(max_length, f"a sentence of {config.statements}")

        def run_trials(indices: Sequence[int]) -> list[WarmStartResult]:
            control_indices = [statements[index]["control"] for index in indices]
            required = {index: contexts[index] for index in [*indices, *control_indices]}
            explanations_by_nla = [
                self._explain_contexts(nla, required) for nla in iterate_and_release(nlas)
            ]
            questions = [
                (statements[index], explanations[source_index].text)
                for index, control_index in zip(indices, control_indices, strict=True)
                for explanations in explanations_by_nla
                for source_index in (index, control_index)
            ]
            letters = judge.choose_options(
                [format_question(config.judge_prompt, *question) for question in questions],
                [OPTION_LETTERS[: len(statement["options"])] for statement, _ in questions],
            )
            picks = (
                statement["options"][OPTION_LETTERS.index(letter)] if letter else None
                for (statement, _), letter in zip(questions, letters, strict=True)
            )
            return [
                {
                    **get_explanation_fields([by_index[index] for by_index in explanations_by_nla]),
                    "picks": [[next(picks) for _ in CONDITIONS] for _ in nlas],
                }
                for index in indices
            ]

        fitted = {"judge": judge.config.model, "runs": list(map(_read_training_curve, nlas))}
        job = Job(compute_digest(*map(get_nla_version, nlas)), statements, run_trials)
        return Plan([job], lambda _: fitted)

    def _explain_contexts(self, nla: NLA, contexts: dict[int, str]) -> dict[int, Explanation]:
        """Sample an explanation of each context's last token, keyed and seeded by its index."""
        config = self.config
        token_rows = nla.base_model.tokenizer.encode_all(list(contexts.values()))
        positions = [[len(ids) - 1] for ids in token_rows]
        vectors = np.concatenate(extract_activations(nla.base, nla.layer, token_rows, positions))
        seeds = [derive_seed(config.seed, index) for index in contexts]
        sampled = nla.explain(vectors, config.temperature, config.explanation_tokens, seed=seeds)
        return dict(zip(contexts, sampled, strict=True))

    def summarize(self, outputs: StudyOutputs[WarmStartRow]) -> StudyResults:
        rows = outputs.rows
        fitted = outputs.require_fitted()
        curves = {f"NLA {index}": curve for index, curve in enumerate(fitted["runs"], 1)}
        parsed = [
            {**row, "nla": name, "arm": condition, "correct": pick == row["value"]}
            for row in rows
            for name, picks in zip(curves, row["picks"], strict=True)
            for condition, pick in zip(CONDITIONS, picks, strict=True)
            if pick
        ]
        labels = ("nla", "arm", "attribute")
        stats = aggregate_by(add_overall_group(parsed, "attribute"), labels, _compute_stats)
        panels = []
        for attribute in [OVERALL, *sorted(get_unique_values(rows, "attribute"))]:
            panel = make_panel(
                stats, attribute, "nla", list(curves), CONDITIONS, attribute=attribute
            )
            subset = [row for row in rows if attribute in (OVERALL, row["attribute"])]
            chance = ("chance", _compute_chance_rate(subset))
            panels.append(Panel(panel.title, panel.x_values, panel.series, chance))
        accuracy_chart = Chart("accuracy", panels, num_columns=3, is_rate=True)
        training_table = [["%; FVE", *curves]] + [
            [key.replace("_", " "), *(format_percent(curve[key]) for curve in curves.values())]
            for key in ("start", "peak", "held_out")
        ]
        num_replies = len(rows) * len(curves) * len(CONDITIONS)
        return StudyResults(
            {"self_describe": stats, "training": curves},
            {"self_describe": build_chart_table(accuracy_chart), "training": training_table},
            {"self_describe": accuracy_chart, **_build_training_charts(curves)},
            [format_judge_note(fitted["judge"], num_replies - len(parsed), num_replies)],
            build_examples(rows, list(curves), Explanation="explanations"),
        )


def _read_training_curve(nla: NLA) -> TrainingCurve:
    """Read the logged FVE of the RL batches. It is empty unless `nla` is a run's final NLA."""
    run = nla.run_directory
    fve_by_step = {}
    heldout_fve = None
    if run and nla.checkpoint.directories[0].name == FINAL_NLA_DIRECTORY:
        fve_by_step = read_scalars(run / "tensorboard", "rl", "text_fve")
        if (run / "eval.json").exists():
            heldout_fve = read_json(run / "eval.json")["fve"]
    return {
        "steps": list(fve_by_step),
        "fve": list(fve_by_step.values()),
        "start": next(iter(fve_by_step.values()), None),
        "peak": max(fve_by_step.values(), default=None),
        "held_out": heldout_fve,
    }


def _build_training_charts(curves: dict[str, TrainingCurve]) -> dict[str, Chart]:
    steps = sorted({step for curve in curves.values() for step in curve["steps"]})
    if not steps:
        return {}
    series = []
    points = []
    for name, curve in curves.items():
        if fve_by_step := dict(zip(curve["steps"], curve["fve"], strict=True)):
            series.append(Series(name, [fve_by_step.get(step, np.nan) for step in steps]))
            first_step = min(fve_by_step)
            peak_step = max(fve_by_step, key=fve_by_step.__getitem__)
            points.append(("start", first_step, fve_by_step[first_step]))
            points.append(("peak", peak_step, fve_by_step[peak_step]))
    panel = Panel("", steps, series, points=points)
    return {"training": Chart("FVE of the batch", [panel], "RL step", is_line_plot=True)}


def _compute_chance_rate(records: Sequence[Record]) -> float:
    return float(np.mean([1 / len(record["options"]) for record in records]))


def _compute_stats(records: Sequence[Record]) -> Stats:
    return compute_rate(records) | {"chance": _compute_chance_rate(records)}


STUDY = WarmStartStudy
