"""Repeated round trips: each reconstruction is the AV's next input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from jaxtyping import Float
from pydantic import Field

from nla_jax.autoencoder.explanation import Explanation
from nla_jax.autoencoder.metrics import compute_cosines
from nla_jax.autoencoder.nla import NLA
from nla_jax.reporting.plots import Chart, Panel
from nla_jax.reporting.tables import build_chart_table
from nla_jax.studies.activation_study import (
    ActivationConfig,
    ActivationStudy,
    ActivationTrial,
    load_eval_set,
)
from nla_jax.studies.aggregation import Stats, compute_mean_fve, make_series
from nla_jax.studies.base import (
    ExplanationFields,
    Plan,
    StudyOutputs,
    StudyResults,
    build_examples,
    get_explanation_fields,
)

METRIC_TITLES = {
    "cosine": "cosine with the start",
    "cosine_to_previous": "cosine with the round before",
    "fixed_points": "fixed points",
    "two_cycles": "two-cycles",
    "distinct": "distinct texts",
}


class RecursionConfig(ActivationConfig):
    rounds: Annotated[int, Field(ge=1, le=100)] = 8


class RecursionResult(ExplanationFields):
    """Every list has one entry per round."""

    fve: list[float]
    cosine: list[float]
    cosine_to_previous: list[float]


class RecursionRow(ActivationTrial, RecursionResult):
    pass


class RecursionStudy(ActivationStudy[RecursionConfig, RecursionRow]):
    config_class: ClassVar = RecursionConfig

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[RecursionRow]:
        [nla] = nlas
        eval_set = load_eval_set(self.config, nlas, cache_directory)
        num_rounds = self.config.rounds

        def run_trials(indices: Sequence[int]) -> list[RecursionResult]:
            chains, predictions = self._run_rounds(nla, eval_set.vectors[list(indices)])
            results: list[RecursionResult] = []
            for index, chain in zip(indices, chains, strict=True):
                reconstructions = (predictions[explanation.text] for explanation in chain)
                vectors = np.array([eval_set.vectors[index], *reconstructions])
                results.append(
                    {
                        **get_explanation_fields(chain),
                        "fve": eval_set.compute_fves(vectors[1:], [index] * num_rounds),
                        "cosine": compute_cosines(vectors[1:], vectors[[0] * num_rounds]).tolist(),
                        "cosine_to_previous": compute_cosines(vectors[1:], vectors[:-1]).tolist(),
                    }
                )
            return results

        return Plan([eval_set.make_job(nlas, run_trials)])

    def _run_rounds(
        self, nla: NLA, vectors: Float[np.ndarray, "B D"]
    ) -> tuple[list[list[Explanation]], dict[str, Float[np.ndarray, " D"]]]:
        """Return each row's explanations by round, and the reconstruction of every text."""
        chains = [[explanation] for explanation in self.explain(nla, vectors)]
        # Memoized by text, so that fixed points and cycles cost no further passes.
        predictions: dict[str, np.ndarray] = {}
        successors: dict[str, Explanation] = {}
        for round_index in range(self.config.rounds):
            is_last_round = round_index == self.config.rounds - 1
            texts = dict.fromkeys(chain[-1].text for chain in chains)
            if new_texts := [text for text in texts if text not in predictions]:
                new_vectors = nla.reconstruct(new_texts)
                predictions |= zip(new_texts, new_vectors, strict=True)
                if not is_last_round:
                    successors |= zip(new_texts, self.explain(nla, new_vectors), strict=True)
            if not is_last_round:
                for chain in chains:
                    chain.append(successors[chain[-1].text])
        return chains, predictions

    def summarize(self, outputs: StudyOutputs[RecursionRow]) -> StudyResults:
        rounds = list(range(1, self.config.rounds + 1))
        labels = list(map(str, rounds))
        stats = [self._compute_round_stats(outputs.rows, index) for index in range(len(rounds))]
        panel = Panel("", rounds, [make_series(stats, "FVE", "round", rounds)])
        chart = Chart("FVE against the start", [panel], "round", is_line_plot=True)
        lines = [
            [title, *(f"{group[key]:.4g}" for group in stats)]
            for key, title in METRIC_TITLES.items()
        ]
        return StudyResults(
            stats,
            {"rounds": build_chart_table(chart), "texts": [["round", *labels], *lines]},
            {"rounds": chart},
            examples=build_examples(outputs.rows, labels, Explanation="explanations", FVE="fve"),
        )

    def _compute_round_stats(self, rows: Sequence[RecursionRow], index: int) -> Stats:
        chains = [row["explanations"] for row in rows]
        records = [{"doc_id": row["doc_id"], "fve": row["fve"][index]} for row in rows]
        return {
            "round": index + 1,
            **compute_mean_fve(records, self.config.seed),
            "cosine": np.mean([row["cosine"][index] for row in rows]),
            "cosine_to_previous": np.mean([row["cosine_to_previous"][index] for row in rows]),
            "fixed_points": sum(
                index >= 1 and chain[index] == chain[index - 1] for chain in chains
            ),
            "two_cycles": sum(
                index >= 2 and chain[index] == chain[index - 2] != chain[index - 1]
                for chain in chains
            ),
            "distinct": len({chain[index] for chain in chains}),
        }


STUDY = RecursionStudy
