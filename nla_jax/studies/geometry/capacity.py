"""The PCA rank that gives the same FVE as an NLA's round trip."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from jaxtyping import Float
from pydantic import PositiveInt

from nla_jax.analysis.paired_data import check_no_shared_rows
from nla_jax.analysis.pca import capacity
from nla_jax.autoencoder.nla import NLA
from nla_jax.data.decontamination import TrainingDocumentIndex
from nla_jax.data.eval_vectors import read_vectors
from nla_jax.errors import InputError
from nla_jax.reporting.plots import Chart, Panel, Series
from nla_jax.reporting.tables import format_percent
from nla_jax.studies import eval_data
from nla_jax.studies.activation_study import (
    ActivationConfig,
    ActivationStudy,
    ActivationTrial,
    EvalSet,
    load_eval_set,
    require_run_directory,
)
from nla_jax.studies.base import (
    ExplanationFields,
    Plan,
    Record,
    StudyOutputs,
    StudyResults,
    get_explanation_fields,
)
from nla_jax.studies.geometry.ranks import build_rank_chart, build_rank_table, summarize_curve


class CapacityConfig(ActivationConfig):
    """PCA is fitted to `fit_vectors`, other documents of the corpus, or the run's AV SFT rows."""

    fit_vectors: str | None = None
    fit_documents: PositiveInt = 4000
    fves: tuple[float, ...] = ()  # further FVEs whose equivalent rank is reported


class CapacityResult(ExplanationFields):
    fve: float


class CapacityRow(ActivationTrial, CapacityResult):
    pass


class CapacityStudy(ActivationStudy[CapacityConfig, CapacityRow]):
    config_class: ClassVar = CapacityConfig

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[CapacityRow]:
        [nla] = nlas
        if self.config.vectors and not self.config.fit_vectors:
            raise InputError("vectors requires fit_vectors, from other documents")
        eval_set = load_eval_set(self.config, nlas, cache_directory)
        train_vectors = self._load_train_vectors(nla, eval_set, cache_directory)
        check_no_shared_rows(train_vectors, eval_set.vectors)

        def run_trials(indices: Sequence[int]) -> list[CapacityResult]:
            explanations = self.explain(nla, eval_set.vectors[list(indices)])
            predictions = nla.reconstruct([explanation.text for explanation in explanations])
            fves = eval_set.compute_fves(predictions, indices)
            return [
                {**get_explanation_fields([explanation]), "fve": fve}
                for explanation, fve in zip(explanations, fves, strict=True)
            ]

        def fit_pca(rows: Sequence[CapacityRow]) -> Record:
            curve = capacity(train_vectors, eval_set.vectors[: len(rows)], eval_set.variance)
            marked_fves = {"round trip": float(np.mean([row["fve"] for row in rows]))}
            marked_fves |= {f"FVE {fve:g}": fve for fve in self.config.fves}
            return {**summarize_curve(curve, marked_fves), "training_rows": len(train_vectors)}

        return Plan([eval_set.make_job(nlas, run_trials)], fit_pca)

    def _load_train_vectors(
        self, nla: NLA, eval_set: EvalSet, cache_directory: Path
    ) -> Float[np.ndarray, "N D"]:
        config = self.config
        if config.corpus and not config.fit_vectors:
            trained = TrainingDocumentIndex.from_nlas([nla])
            _, documents = eval_data.split_documents(
                config.corpus, trained, config.documents, config.fit_documents, config.seed
            )
            [positions] = eval_data.select_positions(
                [nla], documents, config.extraction, config.seed, config.corpus
            )
            return eval_data.extract_cached(nla, positions, cache_directory).vectors
        path = Path(config.fit_vectors or require_run_directory(nla) / "data/av_sft.parquet")
        dataset = read_vectors(nla, path)
        eval_data.check_disjoint_documents(dataset.documents or (), eval_set.documents, path)
        return dataset.vectors

    def summarize(self, outputs: StudyOutputs[CapacityRow]) -> StudyResults:
        fitted = outputs.require_fitted()
        cumulative = np.cumsum(fitted["spectrum"]).tolist()
        panel = Panel("", range(1, len(cumulative) + 1), [Series("the top components", cumulative)])
        spectrum_chart = Chart(
            "explained variance", [panel], "rank", is_line_plot=True, is_rate=True, log_x=True
        )
        spectrum_table = [
            ["of the training variance", f"{fitted['training_rows']} rows"],
            ["top component's share, %", format_percent(cumulative[0])],
            ["rank for 50%", str(fitted["rank_for_half"])],
            ["rank for 90%", str(fitted["rank_for_nine_tenths"])],
        ]
        spaces = {"the NLA's layer": fitted}
        return StudyResults(
            fitted,
            {"ranks": build_rank_table(spaces), "spectrum": spectrum_table},
            {"ranks": build_rank_chart(spaces), "spectrum": spectrum_chart},
        )


STUDY = CapacityStudy
