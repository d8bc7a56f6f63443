"""Every run's AV against every run's AR."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.prompts import check_template
from nla_jax.reporting.plots import HeatMap
from nla_jax.reporting.tables import format_percent
from nla_jax.studies import paraphrasing
from nla_jax.studies.activation_study import (
    ActivationConfig,
    ActivationStudy,
    ActivationTrial,
    load_eval_set,
)
from nla_jax.studies.aggregation import aggregate_by, compute_mean_fve, make_series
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


class SwapConfig(ActivationConfig, paraphrasing.ParaphraseConfig):
    paraphrase_prompt: str = paraphrasing.FAITHFUL_PROMPT
    drop_unclosed: bool = False


class SwapResult(ExplanationFields):
    paraphrases: list[str | None]  # None: the paraphraser refused
    fve: list[list[float]]  # by AV, then by AR; last, the paraphrase under the AV's own AR
    incomplete: int  # the number of truncated or empty paraphrases


class SwapRow(ActivationTrial, SwapResult):
    pass


class SwapStudy(ActivationStudy[SwapConfig, SwapRow]):
    config_class: ClassVar = SwapConfig
    max_nlas: ClassVar = UNBOUNDED
    published_preset: ClassVar = {
        "documents": 128,
        "positions_per_document": 1,
        "drop_unclosed": True,
        "paraphraser_chat": False,
        "paraphrase_tokens": 512,
    }

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[SwapRow]:
        template = self.config.paraphrase_prompt
        check_template(template, "paraphrase_prompt", "text")
        client = paraphrasing.make_paraphrase_client(self.config, nlas[0])
        eval_set = load_eval_set(self.config, nlas, cache_directory)

        def run_trials(indices: Sequence[int]) -> list[SwapResult]:
            num_rows = len(indices)
            vectors = eval_set.vectors[list(indices)]
            explanations_by_nla = [self.explain(nla, vectors) for nla in iterate_and_release(nlas)]
            texts = [explanation.text for batch in explanations_by_nla for explanation in batch]
            replies = client.generate_all_replies([template.format(text=text) for text in texts])
            paraphrases = list(map(paraphrasing.parse_paraphrase, replies))
            fves = np.empty((len(nlas), len(nlas) + 1, num_rows))
            for nla_index, nla in enumerate(iterate_and_release(nlas)):
                start = nla_index * num_rows
                # `summarize` excludes rows with a refusal, so its placeholder is not reported.
                paraphrased = [text or "" for text in paraphrases[start : start + num_rows]]
                predictions = nla.reconstruct(texts + paraphrased)
                scores = eval_set.compute_fves(predictions, [*indices] * (len(nlas) + 1))
                fves[:, nla_index] = np.reshape(scores[:-num_rows], (-1, num_rows))
                fves[nla_index, -1] = scores[-num_rows:]
            return [
                {
                    **get_explanation_fields(explanations),
                    "paraphrases": paraphrases[offset::num_rows],
                    "fve": fves[..., offset].tolist(),
                    "incomplete": sum(map(paraphrasing.is_incomplete, replies[offset::num_rows])),
                }
                for offset, explanations in enumerate(zip(*explanations_by_nla, strict=True))
            ]

        return Plan([eval_set.make_job(nlas, run_trials)])

    def summarize(self, outputs: StudyOutputs[SwapRow]) -> StudyResults:
        """Compute every cell of the matrix over the same rows."""
        rows = outputs.rows
        num_nlas = len(rows[0]["fve"])
        av_names = [f"AV {index + 1}" for index in range(num_nlas)]
        ar_names = [*(f"AR {index + 1}" for index in range(num_nlas)), "paraphrased"]
        complete_rows = [row for row in rows if None not in row["paraphrases"]]
        records = (
            {"av": av_name, "ar": ar_name, "fve": fve, "doc_id": row["doc_id"]}
            for row in complete_rows
            if not (self.config.drop_unclosed and row["unclosed"])
            for av_name, fves in zip(av_names, row["fve"], strict=True)
            for ar_name, fve in zip(ar_names, fves, strict=True)
        )
        compute_stats = partial(compute_mean_fve, seed=self.config.seed)
        stats = aggregate_by(records, ("av", "ar"), compute_stats)
        lines = [make_series(stats, name, "ar", ar_names, av=name) for name in av_names]
        table = [
            ["%", *ar_names],
            *([line.title, *map(format_percent, line.values, line.intervals)] for line in lines),
        ]
        values = [line.values for line in lines]
        heat_map = HeatMap("FVE", av_names, ar_names, values, outline_diagonal=True)
        notes = [f"Each cell has {lines[0].counts[0]} rows."]
        if num_refused := len(rows) - len(complete_rows):
            notes.append(f"{num_refused} rows were excluded, because the paraphraser refused.")
        notes += paraphrasing.format_paraphrase_notes(0, sum(row["incomplete"] for row in rows))
        overlaps = [
            paraphrasing.compute_word_overlap(original, paraphrase or "")
            for row in complete_rows
            for original, paraphrase in zip(row["explanations"], row["paraphrases"], strict=True)
        ]
        num_copies = sum(overlap >= paraphrasing.CLOSE_COPY_OVERLAP for overlap in overlaps)
        notes.append(f"{num_copies} of {len(overlaps)} paraphrases keep 70% or more of the words.")
        examples = build_examples(
            rows, av_names, Explanation="explanations", Paraphrase="paraphrases"
        )
        return StudyResults(stats, {"matrix": table}, {"matrix": heat_map}, notes, examples)


STUDY = SwapStudy
