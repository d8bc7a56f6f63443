"""The base class of studies whose trials are prompts, each run under several conditions."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, TypeVar

from nla_jax.autoencoder.nla import NLA
from nla_jax.reporting.plots import Chart
from nla_jax.reporting.tables import build_chart_table
from nla_jax.storage.hashing import compute_digest
from nla_jax.studies.aggregation import GroupStats
from nla_jax.studies.base import (
    NUM_EXAMPLES,
    ConfigT,
    Example,
    Job,
    Plan,
    Record,
    Study,
    StudyOutputs,
    StudyResults,
    get_layer_if_given,
    get_nla_version,
)
from nla_jax.studies.interventions.conditions import InterventionResult
from nla_jax.studies.paraphrasing import format_paraphrase_notes

TrialT = TypeVar("TrialT", bound=Record)


class InterventionStudy(Study[ConfigT, Record], Generic[ConfigT, TrialT]):
    """A study with one job per NLA. A row is a `TrialT`, its `layer`, and its result."""

    @abstractmethod
    def make_trials(self) -> list[TrialT]:
        """Build all trials, or raise `InputError` for invalid input files."""

    def prepare(self, nla: NLA, trials: Sequence[TrialT]) -> None:
        """Validate the trials against `nla` and create clients, before any weights are loaded."""

    @abstractmethod
    def run_trials(self, nla: NLA, trials: Sequence[TrialT]) -> Sequence[InterventionResult]:
        """Run every condition of each trial."""

    @abstractmethod
    def aggregate_rows(self, rows: Sequence[Record]) -> GroupStats:
        """Compute the `results` of the summary."""

    @abstractmethod
    def build_charts(self, stats: GroupStats, rows: Sequence[Record]) -> dict[str, Chart]:
        """Return the charts by file stem."""

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[Record]:
        trials = self.make_trials()

        def make_job(nla: NLA) -> Job:
            self.prepare(nla, trials[:limit])
            # The command gives a bare base model layer 0 unless --layer is set.
            layer = nla.layer or get_layer_if_given(nla)
            return Job(
                compute_digest(get_nla_version(nla), nla.base_model.fingerprint),
                [{**trial, "layer": layer} for trial in trials],
                lambda indices: self.run_trials(nla, [trials[index] for index in indices]),
                nla.release if len(nlas) > 1 else None,
            )

        return Plan(list(map(make_job, nlas)))

    def summarize(self, outputs: StudyOutputs[Record]) -> StudyResults:
        stats = self.aggregate_rows(outputs.rows)
        charts = self.build_charts(stats, outputs.rows)
        results = [result for row in outputs.rows for result in row["arms"]]
        num_refused = sum(result["correct"] is None for result in results)
        num_incomplete = sum(result.get("incomplete", 0) for result in results)
        return StudyResults(
            stats,
            {name: build_chart_table(chart) for name, chart in charts.items()},
            charts,
            format_paraphrase_notes(num_refused, num_incomplete),
            list(map(_build_example, outputs.rows[:NUM_EXAMPLES])),
        )


def _build_example(row: Record) -> Example:
    table = [["Condition", "Text at the last patched position", "Reply", "Success"]]
    for result in row["arms"]:
        labels = (str(result[key]) for key in ("arm", "span", "patched_layer") if key in result)
        last_text = result["texts"][-1] if result["texts"] else None
        success = {None: "not run", True: "yes", False: "no"}[result["correct"]]
        table.append([" ".join(labels), last_text or "", result.get("reply", ""), success])
    return Example(row.get("task", ""), row["prompt"], table)
