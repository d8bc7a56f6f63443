"""Transferring activations between two models, through text or through a fitted mapping."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, PositiveInt

from nla_jax.analysis.paired_data import check_no_shared_rows
from nla_jax.analysis.pca import capacity
from nla_jax.analysis.ridge import MAX_KERNEL_ROWS
from nla_jax.autoencoder.nla import NLA
from nla_jax.data.activations import ActivationDataset
from nla_jax.data.decontamination import TrainingDocumentIndex
from nla_jax.errors import InputError
from nla_jax.reporting.plots import Chart, Panel
from nla_jax.reporting.tables import Table, build_chart_table, format_percent
from nla_jax.studies import eval_data
from nla_jax.studies.activation_study import ActivationStudy, ActivationTrial, CorpusConfig, EvalSet
from nla_jax.studies.aggregation import Stats, compute_mean_fve, get_unique_values, make_series
from nla_jax.studies.base import (
    ExplanationFields,
    Plan,
    Record,
    StudyOutputs,
    StudyResults,
    build_examples,
    get_explanation_fields,
)
from nla_jax.studies.geometry.mappings import (
    Method,
    extrapolate_size,
    fit_mappings,
    get_nested_sizes,
)
from nla_jax.studies.geometry.ranks import build_rank_chart, build_rank_table, summarize_curve
from nla_jax.studies.model_pool import iterate_and_release

DIRECTIONS = ("2 to 1", "1 to 2")  # indexed by the target
TEXT = "text"
SHUFFLED = "text, shuffled"
ROUND_TRIP = "the target's own round trip"
ROUTES = (TEXT, SHUFFLED, ROUND_TRIP)


class CrossModelConfig(CorpusConfig):
    fit_documents: PositiveInt = 4000
    sizes: Annotated[int, Field(ge=1, le=20)] = 5  # the number of training set sizes, which double
    methods: Annotated[tuple[Method, ...], Field(min_length=1)] = ("ridge", "RBF", "MLP")

    @property
    def unique_methods(self) -> list[Method]:
        return list(dict.fromkeys(self.methods))


class CrossModelResult(ExplanationFields):
    fve: list[dict[str, float]]  # by target, then by route


class CrossModelRow(ActivationTrial, CrossModelResult):
    pass


class CrossModelStudy(ActivationStudy[CrossModelConfig, CrossModelRow]):
    config_class: ClassVar = CrossModelConfig
    min_nlas: ClassVar = 2
    max_nlas: ClassVar = 2
    published_preset: ClassVar = {"seed": 42}

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[CrossModelRow]:
        train_sets, eval_sets = self._extract_datasets(nlas, cache_directory)
        control_indices = eval_sets[0].sample_control_indices(self.config.seed)

        def run_trials(indices: Sequence[int]) -> list[CrossModelResult]:
            explanations_by_nla = [
                self.explain(nla, eval_set.vectors[list(indices)])
                for nla, eval_set in zip(iterate_and_release(nlas), eval_sets, strict=True)
            ]
            texts = [explanation.text for batch in explanations_by_nla for explanation in batch]
            shuffled_indices = control_indices[list(indices)].tolist()
            fves_by_target = []
            for target, nla in enumerate(iterate_and_release(nlas)):
                predictions = np.split(nla.reconstruct(texts), 2)
                compute_fves = eval_sets[target].compute_fves
                fves_by_target.append(
                    {
                        TEXT: compute_fves(predictions[1 - target], indices),
                        SHUFFLED: compute_fves(predictions[1 - target], shuffled_indices),
                        ROUND_TRIP: compute_fves(predictions[target], indices),
                    }
                )
            return [
                {
                    **get_explanation_fields(explanations),
                    "fve": [
                        {route: fves[route][offset] for route in ROUTES} for fves in fves_by_target
                    ],
                }
                for offset, explanations in enumerate(zip(*explanations_by_nla, strict=True))
            ]

        def fit_directions(rows: Sequence[CrossModelRow]) -> list[Record]:
            return [
                self._fit_direction(target, rows, train_sets, eval_sets, cache_directory)
                for target in (0, 1)
            ]

        job = eval_sets[0].make_job(nlas, run_trials, eval_sets[1].vectors.tobytes())
        return Plan([job], fit_directions)

    def _extract_datasets(
        self, nlas: Sequence[NLA], cache_directory: Path
    ) -> tuple[list[ActivationDataset], list[EvalSet]]:
        """Return each model's training and evaluation activations, at aligned positions."""
        config = self.config
        if not config.corpus:
            raise InputError("both models must read the same texts; give --set corpus=PATH")
        trained = TrainingDocumentIndex.from_nlas(nlas)
        splits = eval_data.split_documents(
            config.corpus, trained, config.documents, config.fit_documents, config.seed
        )
        eval_positions, train_positions = (
            eval_data.select_positions(nlas, split, config.extraction, config.seed, config.corpus)
            for split in splits
        )
        if len({entry.document for entry in train_positions[0]}) < 2:
            raise InputError(
                f"{config.corpus} has fewer than 2 documents to fit to that reach "
                f"min_position={config.min_position}"
            )
        num_pairs = sum(len(entry.positions) for entry in train_positions[0])
        if "RBF" in config.methods and num_pairs > MAX_KERNEL_ROWS:
            raise InputError(
                f"RBF takes at most {MAX_KERNEL_ROWS} pairs, not {num_pairs}; lower fit_documents, "
                "or set methods=ridge,MLP"
            )
        train_sets = []
        eval_sets = []
        for index, nla in enumerate(iterate_and_release(nlas)):
            dataset = eval_data.extract_cached(nla, eval_positions[index], cache_directory)
            eval_set = EvalSet.from_dataset(nla, eval_data.interleave_documents(dataset), None)
            train_set = eval_data.extract_cached(nla, train_positions[index], cache_directory)
            check_no_shared_rows(train_set.vectors, eval_set.vectors)
            eval_sets.append(eval_set)
            train_sets.append(train_set)
        return train_sets, eval_sets

    def _fit_direction(
        self,
        target: int,
        rows: Sequence[CrossModelRow],
        train_sets: list[ActivationDataset],
        eval_sets: list[EvalSet],
        cache_directory: Path,
    ) -> Record:
        config = self.config

        def average_fves(fves: Sequence[float]) -> Stats:
            # A mapping is scored on the whole set, of which `rows` are a prefix.
            records = [
                {"doc_id": row["doc_id"], "fve": fve} for row, fve in zip(rows, fves, strict=False)
            ]
            return compute_mean_fve(records, config.seed)

        source = 1 - target
        fits = fit_mappings(
            [train_sets[source], train_sets[target]],
            [eval_sets[source], eval_sets[target]],
            config.unique_methods,
            get_nested_sizes(train_sets[0].documents or (), config.sizes),
            config.seed,
            cache_directory,
        )
        for fit in fits:
            fit.update(average_fves(fit.pop("fves")))
        routes = {name: average_fves([row["fve"][target][name] for row in rows]) for name in ROUTES}
        marked_fves = {name: routes[name]["fve"] for name in (ROUND_TRIP, TEXT)}
        required_sizes = {}
        for method in get_unique_values(fits, "arm"):
            sizes = [fit["pairs"] for fit in fits if fit["arm"] == method]
            fves = [fit["fve"] for fit in fits if fit["arm"] == method]
            marked_fves[method] = fves[-1]
            required_sizes[method] = extrapolate_size(routes[TEXT]["fve"], sizes, fves)
        eval_set = eval_sets[target]
        curve = capacity(
            train_sets[target].vectors, eval_set.vectors[: len(rows)], eval_set.variance
        )
        return {
            "direction": DIRECTIONS[target],
            "variance": eval_set.variance,
            "routes": routes,
            "adapters": fits,
            "pairs_to_match_text": required_sizes,
            "capacity": summarize_curve(curve, marked_fves),
        }

    def summarize(self, outputs: StudyOutputs[CrossModelRow]) -> StudyResults:
        fitted = outputs.require_fitted()
        directions = fitted[::-1]
        sizes = get_unique_values(directions[0]["adapters"], "pairs")
        panels = [
            Panel(
                f"NLA {direction['direction']}",
                sizes,
                [
                    make_series(direction["adapters"], method, "pairs", sizes, arm=method)
                    for method in self.config.unique_methods
                ],
                (TEXT, direction["routes"][TEXT]["fve"]),
            )
            for direction in directions
        ]
        chart = Chart("FVE", panels, "pairs", is_line_plot=True, num_columns=2, log_x=True)
        spaces = {f"NLA {index}": entry["capacity"] for index, entry in enumerate(fitted, 1)}
        return StudyResults(
            directions,
            {
                "routes": self._build_route_table(directions, panels),
                "scaling": build_chart_table(chart),
                "ranks": build_rank_table(spaces),
            },
            {"routes": chart, "ranks": build_rank_chart(spaces)},
            examples=build_examples(outputs.rows, ["AV 1", "AV 2"], Explanation="explanations"),
        )

    def _build_route_table(self, directions: Sequence[Record], panels: Sequence[Panel]) -> Table:
        table = [[f"%; {panels[0].x_values[-1]} pairs", *(panel.title for panel in panels)]]
        for route in ROUTES:
            stats = (direction["routes"][route] for direction in directions)
            cells = (format_percent(group["fve"], group["interval"]) for group in stats)
            table.append([route, *cells])
        for index, method in enumerate(self.config.unique_methods):
            curves = (panel.series[index] for panel in panels)
            cells = (format_percent(curve.values[-1], curve.intervals[-1]) for curve in curves)
            table.append([method, *cells])
        for method in self.config.unique_methods:
            sizes = (direction["pairs_to_match_text"][method] for direction in directions)
            cells = ("missing" if size is None else f"{size:,.0f}" for size in sizes)
            table.append([f"pairs for {method} to match text (a count)", *cells])
        return table


STUDY = CrossModelStudy
