"""An unchanged NLA on the activations of another fine-tune of its base model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from nla_jax.autoencoder.metrics import compute_cosines
from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.data.corpus import Document
from nla_jax.errors import InputError
from nla_jax.reporting.plots import Chart, Panel
from nla_jax.reporting.tables import format_percent
from nla_jax.studies import eval_data
from nla_jax.studies.activation_study import (
    ActivationConfig,
    ActivationStudy,
    ActivationTrial,
    EvalSet,
    load_eval_set,
)
from nla_jax.studies.aggregation import aggregate_by, compute_mean_fve, make_series
from nla_jax.studies.base import (
    ExplanationFields,
    Plan,
    StudyOutputs,
    StudyResults,
    build_examples,
    get_explanation_fields,
)

CONDITIONS = (
    "the original model",
    "the tuned model",
    "the tuned model, against the original",
    "were drift plain added error",
)


class DriftConfig(ActivationConfig):
    tuned: str | None = None  # required: the directory or hub id of the fine-tuned model


class DriftResult(ExplanationFields):
    fve: list[float]  # one for each of `CONDITIONS`
    cosine: float  # between the activations of the two models
    tuned_variance: float


class DriftRow(ActivationTrial, DriftResult):
    pass


class DriftStudy(ActivationStudy[DriftConfig, DriftRow]):
    config_class: ClassVar = DriftConfig

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[DriftRow]:
        [nla] = nlas
        tuned, original = self._extract_from_both_models(nla, cache_directory)

        def run_trials(indices: Sequence[int]) -> list[DriftResult]:
            original_vectors = original.vectors[list(indices)]
            tuned_vectors = tuned.vectors[list(indices)]
            explanations = self.explain(nla, np.concatenate([original_vectors, tuned_vectors]))
            predictions = nla.reconstruct([explanation.text for explanation in explanations])
            original_predictions, tuned_predictions = np.split(predictions, 2)
            original_fves = original.compute_fves(original_predictions, indices)
            drift_fves = original.compute_fves(tuned_vectors, indices)
            fves_by_condition = (
                original_fves,
                tuned.compute_fves(tuned_predictions, indices),
                original.compute_fves(tuned_predictions, indices),
                (np.add(original_fves, drift_fves) - 1).tolist(),
            )
            cosines = compute_cosines(original_vectors, tuned_vectors).tolist()
            return [
                {
                    **get_explanation_fields(explanations[offset :: len(indices)]),
                    "fve": [fves[offset] for fves in fves_by_condition],
                    "cosine": cosine,
                    "tuned_variance": tuned.variance,
                }
                for offset, cosine in enumerate(cosines)
            ]

        return Plan([original.make_job(nlas, run_trials, tuned.vectors.tobytes())])

    def _extract_from_both_models(self, nla: NLA, cache_directory: Path) -> list[EvalSet]:
        """Return the activations of the fine-tuned and the base model at the same tokens."""
        if not self.config.tuned:
            raise InputError("drift requires the fine-tuned model; give --set tuned=MODEL")
        base = nla.base_model
        tuned = PretrainedModel(self.config.tuned)
        if not tuned.config.has_same_blocks(base.config, nla.layer + 1):
            raise InputError(f"{tuned.name} has a different architecture from {base.name}")
        eval_set = load_eval_set(self.config, [nla], cache_directory)
        contexts = eval_set.require_contexts()
        if tuned.tokenizer.encode_all(contexts) != base.tokenizer.encode_all(contexts):
            raise InputError(f"{tuned.name} has a different tokenizer from {base.name}")
        # Adjacent rows of one document share a forward pass.
        order = np.argsort(eval_set.documents, kind="stable")
        documents = [Document(eval_set.documents[index], contexts[index]) for index in order]
        positions = eval_data.select_last_positions(nla, documents)
        eval_sets = []
        for model in (tuned, base):
            dataset = eval_data.extract_cached(nla, positions, cache_directory, model)
            dataset = dataset.take(np.argsort(order))
            eval_sets.append(EvalSet.from_dataset(nla, dataset, self.config.variance))
            tuned.release()
        return eval_sets

    def summarize(self, outputs: StudyOutputs[DriftRow]) -> StudyResults:
        records = (
            {"doc_id": row["doc_id"], "arm": condition, "fve": fve}
            for row in outputs.rows
            for condition, fve in zip(CONDITIONS, row["fve"], strict=True)
        )
        stats = aggregate_by(records, ["arm"], partial(compute_mean_fve, seed=self.config.seed))
        lines = ([group["arm"], format_percent(group["fve"], group["interval"])] for group in stats)
        tick_labels = [
            name.replace(", ", ",\n").replace(" plain", "\nplain") for name in CONDITIONS
        ]
        panel = Panel("", tick_labels, [make_series(stats, "FVE", "arm", CONDITIONS)])
        cosine = float(np.mean([row["cosine"] for row in outputs.rows]))
        return StudyResults(
            {"fve": stats, "cosine": cosine},
            {"drift": [["%", "FVE"], *lines]},
            {"drift": Chart("FVE", [panel])},
            [f"The mean cosine between the two models' activations is {cosine:.3f}."],
            build_examples(outputs.rows, CONDITIONS[:2], Explanation="explanations"),
        )


STUDY = DriftStudy
