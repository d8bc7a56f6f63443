"""Classifying explanations by run, from the base model's hidden states over their text."""

from collections.abc import Sequence
from itertools import combinations, product
from pathlib import Path
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from nla_jax.analysis.linear_probe import MIN_GROUPS, predict_with_nested_cv
from nla_jax.autoencoder.nla import NLA
from nla_jax.errors import InputError
from nla_jax.inference.activations import extract_activations
from nla_jax.progress import make_progress_bar
from nla_jax.reporting.plots import Chart, HeatMap, Panel
from nla_jax.reporting.tables import build_chart_table
from nla_jax.studies.activation_study import (
    ActivationConfig,
    ActivationStudy,
    ActivationTrial,
    load_eval_set,
)
from nla_jax.studies.aggregation import (
    GroupStats,
    compute_clustered_mean,
    get_unique_values,
    make_series,
)
from nla_jax.studies.base import (
    UNBOUNDED,
    ExplanationFields,
    Plan,
    StudyOutputs,
    StudyResults,
    build_examples,
    get_explanation_fields,
)
from nla_jax.studies.model_pool import iterate_and_release

MAX_TEXT_TOKENS = 1024
TEXTS_PER_CHUNK = 256
RELATIVE_DEPTHS = (0.25, 0.65, 1.0)  # of the NLA's layer: 5, 13 and 20 for layer 20


class ProbeConfig(ActivationConfig):
    layers: tuple[int, ...] = ()  # empty: at `RELATIVE_DEPTHS`
    drop_unclosed: bool = False


class ProbeRow(ActivationTrial, ExplanationFields):
    """`explanations` has one entry per NLA."""


class ProbeStudy(ActivationStudy[ProbeConfig, ProbeRow]):
    config_class: ClassVar = ProbeConfig
    min_nlas: ClassVar = 2
    max_nlas: ClassVar = UNBOUNDED
    required_components: ClassVar = ("av",)
    published_preset: ClassVar = {
        "documents": 128,
        "positions_per_document": 1,
        "drop_unclosed": True,
    }

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[ProbeRow]:
        default_layers = (round(depth * nlas[0].layer) for depth in RELATIVE_DEPTHS)
        layers = sorted(set(self.config.layers or default_layers))
        for layer in layers:
            nlas[0].base_model.config.check_layer(layer)
        eval_set = load_eval_set(self.config, nlas, cache_directory)
        _check_document_count(eval_set.documents[:limit])

        def run_trials(indices: Sequence[int]) -> list[ExplanationFields]:
            vectors = eval_set.vectors[list(indices)]
            explanations_by_nla = [self.explain(nla, vectors) for nla in iterate_and_release(nlas)]
            return list(map(get_explanation_fields, zip(*explanations_by_nla, strict=True)))

        def fit_probes(rows: Sequence[ProbeRow]) -> GroupStats:
            if self.config.drop_unclosed:
                rows = [row for row in rows if not row["unclosed"]]
            _check_document_count([row["doc_id"] for row in rows])
            return self._compute_accuracies(nlas[0], rows, layers)

        return Plan([eval_set.make_job(nlas, run_trials)], fit_probes)

    def _compute_accuracies(
        self, nla: NLA, rows: Sequence[ProbeRow], layers: Sequence[int]
    ) -> GroupStats:
        """Fit a probe per layer and pair of runs. All texts of one document share a fold."""
        texts_by_run = list(zip(*(row["explanations"] for row in rows), strict=True))
        texts = list(dict.fromkeys(text for run_texts in texts_by_run for text in run_texts))
        features = {
            layer: dict(zip(texts, _compute_mean_hidden_states(nla, texts, layer), strict=True))
            for layer in layers
        }
        document_ids = get_unique_values(rows, "doc_id")
        document_indices = {doc_id: index for index, doc_id in enumerate(document_ids)}
        groups = np.tile([document_indices[row["doc_id"]] for row in rows], 2)
        labels = np.repeat([False, True], len(rows))
        probes = list(product(layers, combinations(range(len(texts_by_run)), 2)))
        stats = []
        with make_progress_bar("regressions", len(probes)) as progress:
            for layer, (first, second) in probes:
                pair_texts = texts_by_run[first] + texts_by_run[second]
                inputs = np.array([features[layer][text] for text in pair_texts])
                is_correct = predict_with_nested_cv(inputs, labels, groups) == labels
                records = [
                    {"correct": correct, "document": group}
                    for correct, group in zip(is_correct, groups, strict=True)
                ]
                is_identical = [
                    row["explanations"][first] == row["explanations"][second] for row in rows
                ]
                stats.append(
                    {
                        "layer": layer,
                        "pair": f"{first + 1} and {second + 1}",
                        "identical": np.mean(is_identical),
                        **compute_clustered_mean(records, "document", self.config.seed),
                    }
                )
                progress.update()
        return stats

    def summarize(self, outputs: StudyOutputs[ProbeRow]) -> StudyResults:
        stats = outputs.require_fitted()
        names = [f"NLA {index + 1}" for index in range(len(outputs.rows[0]["explanations"]))]
        pairs = get_unique_values(stats, "pair")
        layers = get_unique_values(stats, "layer")
        series = [
            make_series(stats, f"layer {layer}", "pair", pairs, layer=layer) for layer in layers
        ]
        table = build_chart_table(Chart("accuracy", [Panel("accuracy", pairs, series)]))
        identical_rates = (group["identical"] for group in stats if group["layer"] == layers[-1])
        table.append(["identical texts", *(f"{100 * rate:.1f}" for rate in identical_rates)])
        matrix = np.full((len(names), len(names)), np.nan)
        matrix[np.triu_indices(len(names), 1)] = series[-1].values
        heat_map = HeatMap(
            f"accuracy at layer {layers[-1]}",
            names[:-1],
            names[1:],
            matrix[:-1, 1:].tolist(),
            color_limits=(50, 100),
        )
        return StudyResults(
            stats,
            {"accuracy": table},
            {"accuracy": heat_map},
            ["Chance is 50%."],
            build_examples(outputs.rows, names, Explanation="explanations"),
        )


def _compute_mean_hidden_states(
    nla: NLA, texts: Sequence[str], layer: int
) -> list[Float[np.ndarray, " D"]]:
    base = nla.base_model
    max_tokens = min(MAX_TEXT_TOKENS, base.config.max_position_embeddings)
    means = []
    for start in range(0, len(texts), TEXTS_PER_CHUNK):
        # An empty text has no token to average over.
        chunk = [text or " " for text in texts[start : start + TEXTS_PER_CHUNK]]
        token_rows = [ids[:max_tokens] for ids in base.tokenizer.encode_all(chunk)]
        positions = [range(len(ids)) for ids in token_rows]
        hidden_states = extract_activations(nla.base, layer, token_rows, positions)
        means += [states.mean(0) for states in hidden_states]
    return means


def _check_document_count(document_ids: Sequence[str]) -> None:
    num_documents = len(set(document_ids))
    if num_documents < MIN_GROUPS:
        raise InputError(
            f"the probe needs usable rows from at least {MIN_GROUPS} documents, got {num_documents}"
        )


STUDY = ProbeStudy
