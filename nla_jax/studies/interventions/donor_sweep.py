"""Patching another query's activations into a prompt, at each of many layers."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import PositiveInt

from nla_jax.autoencoder.nla import NLA
from nla_jax.inference.patching import extract_last_hidden_states
from nla_jax.reporting.plots import Chart, Panel
from nla_jax.studies.aggregation import OVERALL, GroupStats, get_unique_values, make_series
from nla_jax.studies.base import Record
from nla_jax.studies.interventions.conditions import Condition, InterventionResult
from nla_jax.studies.interventions.redirect import RedirectTrial, make_redirect_trials
from nla_jax.studies.interventions.span_editing import DONOR, SpanConfig, SpanStudy


class DonorSweepConfig(SpanConfig):
    seeds: PositiveInt = 3
    layers: tuple[int, ...] = ()  # empty: every fourth layer, and the last


class DonorSweepStudy(SpanStudy[DonorSweepConfig, RedirectTrial]):
    config_class: ClassVar = DonorSweepConfig
    required_components: ClassVar = ()

    def make_trials(self) -> list[RedirectTrial]:
        return make_redirect_trials(self.config)

    def prepare(self, nla: NLA, trials: Sequence[RedirectTrial]) -> None:
        for layer in self.config.layers:
            nla.base_model.config.check_layer(layer)

    def run_trials(self, nla: NLA, trials: Sequence[RedirectTrial]) -> list[InterventionResult]:
        num_layers = nla.base_model.config.num_hidden_layers
        layers = sorted(set(self.config.layers or [*range(0, num_layers, 4), num_layers - 1]))
        prompts, donors, spans_by_trial = self.encode_trials(nla, trials)
        num_last = -min(min(positions) for spans in spans_by_trial for positions in spans.values())
        donor_states = extract_last_hidden_states(nla.base, donors, layers, num_last)
        conditions = [
            [
                Condition(
                    DONOR,
                    positions,
                    hidden_states[positions],
                    norm_matched=False,
                    layer=layer,
                    labels={"span": span, "patched_layer": layer},
                )
                for layer, hidden_states in zip(layers, states_by_layer, strict=True)
                for span, positions in spans.items()
            ]
            for spans, states_by_layer in zip(spans_by_trial, donor_states, strict=True)
        ]
        results = self.run_and_score(nla, trials, prompts, conditions)
        return [{"arms": trial_results} for trial_results in results]

    def aggregate_rows(self, rows: Sequence[Record]) -> GroupStats:
        return self.compute_target_rates(rows, ("task", "span", "patched_layer"))

    def build_charts(self, stats: GroupStats, rows: Sequence[Record]) -> dict[str, Chart]:
        layers = sorted(get_unique_values(stats, "patched_layer"))
        series = [
            make_series(stats, span, "patched_layer", layers, task=OVERALL, span=span)
            for span in dict.fromkeys(self.config.spans)
        ]
        nla_layer = rows[0]["layer"]
        marker = None if nla_layer is None else ("the NLA's layer", nla_layer)
        panel = Panel("", layers, series, vertical_line=marker)
        chart = Chart("target answers", [panel], "layer", is_line_plot=True, is_rate=True)
        return {"layers": chart}


STUDY = DonorSweepStudy
