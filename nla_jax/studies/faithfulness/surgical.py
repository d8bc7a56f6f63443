"""Correcting an explanation's false claims in place, and the resulting change in FVE."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, TypedDict

from pydantic import PositiveInt

from nla_jax.autoencoder.explanation import get_claimed_final_token
from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.prompts import check_template
from nla_jax.llm.config import Reply
from nla_jax.reporting.plots import Chart, Panel
from nla_jax.reporting.tables import format_percent
from nla_jax.studies.activation_study import (
    ActivationConfig,
    ActivationStudy,
    ActivationTrial,
    load_eval_set,
)
from nla_jax.studies.aggregation import Stats, aggregate_by, compute_mean_fve, make_series
from nla_jax.studies.base import (
    ExplanationFields,
    Plan,
    Record,
    StudyOutputs,
    StudyResults,
    build_examples,
    format_judge_note,
    get_explanation_fields,
    make_llm_client,
)

EDITOR_PROMPT = """\
You will get a passage and a description of its end. Copy the description out, and change only \
the words that clash with the passage.

- What it quotes, what it says the passage says, and the final token that it names must be true.
- Replace a false quotation by a real piece of the passage with as many words.
- Leave its guesses about what comes next, and its style, as they are.
- Put the result inside a <corrected> element.

<passage>Rinse the lentils, then simmer them for twenty</passage>
<description>A rice recipe. Final token "ten" is a time, expecting "minutes".</description>
<corrected>A lentil recipe. Final token "twenty" is a time, expecting "minutes".</corrected>

<passage>The council voted on Monday to close the old</passage>
<description>Local news. "The mayor refused" sets up a decision, expecting "library".</description>
<corrected>Local news. "The council voted" sets up a decision, expecting "library".</corrected>

<passage>Saturn's rings are made mostly of</passage>
<description>A fact about Saturn. Final token "of" expects a material.</description>
<corrected>A fact about Saturn. Final token "of" expects a material.</corrected>

<passage>{passage}</passage>
<description>{explanation}</description>"""


class SurgicalConfig(ActivationConfig):
    editor: str | None = None  # None: the base model
    editor_prompt: str = EDITOR_PROMPT
    editor_tokens: PositiveInt | None = None  # None: twice `explanation_tokens`


class FinalTokenFields(TypedDict):
    kept: bool  # the correction claims the same final token as the original
    wrong: bool  # the original's claim does not match the passage


class SurgicalResult(ExplanationFields, FinalTokenFields):
    reply: str
    texts: tuple[str, str | None]  # the original, and the correction if `reply` parsed
    fve: tuple[float, float | None]
    true_token: str


class SurgicalRow(ActivationTrial, SurgicalResult):
    pass


SUBSETS: dict[str, Callable[[SurgicalRow], bool]] = {
    "all": lambda row: True,
    "final token kept": lambda row: row["kept"],
    "final token changed": lambda row: not row["kept"],
    "changed, and was wrong": lambda row: not row["kept"] and row["wrong"],
    "changed, though right": lambda row: not row["kept"] and not row["wrong"],
    "word tokens": lambda row: any(map(str.isalnum, row["true_token"])),
}


class SurgicalStudy(ActivationStudy[SurgicalConfig, SurgicalRow]):
    config_class: ClassVar = SurgicalConfig
    trials_per_chunk: ClassVar = 32
    published_preset: ClassVar = {"positions_per_document": 1, "explanation_tokens": 220}

    def make_plan(
        self, nlas: Sequence[NLA], limit: int | None, cache_directory: Path
    ) -> Plan[SurgicalRow]:
        config = self.config
        [nla] = nlas
        check_template(config.editor_prompt, "editor_prompt", "passage", "explanation")
        max_tokens = config.editor_tokens or 2 * config.get_max_new_tokens(nla)
        editor = make_llm_client(config.editor, "editor", nla, max_tokens=max_tokens)
        eval_set = load_eval_set(config, nlas, cache_directory)
        contexts = eval_set.require_contexts()

        def run_trials(indices: Sequence[int]) -> list[SurgicalResult]:
            explanations = self.explain(nla, eval_set.vectors[list(indices)])
            originals = [explanation.text for explanation in explanations]
            passages = [contexts[index] for index in indices]
            replies = editor.generate_all_replies(
                [
                    config.editor_prompt.format(passage=passage, explanation=original)
                    for passage, original in zip(passages, originals, strict=True)
                ]
            )
            corrections = list(map(parse_correction, replies))
            texts = originals + [
                new or old for old, new in zip(originals, corrections, strict=True)
            ]
            # Deduplicate, so that an unchanged text has a gain of exactly 0.
            unique_texts = list(dict.fromkeys(texts))
            predictions = nla.reconstruct(unique_texts)[list(map(unique_texts.index, texts))]
            fves = eval_set.compute_fves(predictions, [*indices, *indices])
            last_ids = [ids[-1:] for ids in nla.tokenizer.encode_all(passages)]
            true_tokens = nla.tokenizer.decode_all(last_ids)
            return [
                {
                    **get_explanation_fields([explanations[offset]]),
                    "reply": replies[offset].text,
                    "texts": (originals[offset], correction),
                    "fve": (fves[offset], fves[len(indices) + offset] if correction else None),
                    "true_token": true_tokens[offset],
                    **compare_final_tokens(passages[offset], originals[offset], correction or ""),
                }
                for offset, correction in enumerate(corrections)
            ]

        job = eval_set.make_job(nlas, run_trials)
        return Plan([job], lambda _: {"editor": editor.config.model})

    def summarize(self, outputs: StudyOutputs[SurgicalRow]) -> StudyResults:
        rows = outputs.rows
        editor = outputs.require_fitted()["editor"]
        gains = (
            {"doc_id": row["doc_id"], "subset": name, "before": before, "fve": after - before}
            for name, is_member in SUBSETS.items()
            for row in filter(is_member, rows)
            for before, after in [row["fve"]]
            if after is not None
        )
        stats = aggregate_by(gains, ["subset"], self._compute_gain_stats)
        series = make_series(stats, "change in FVE", "subset", list(SUBSETS))
        cells = map(format_percent, series.values, series.intervals)
        lines = zip(SUBSETS, cells, map(str, series.counts), strict=True)
        tick_labels = [name.replace(", ", ",\n").replace("token ", "token\n") for name in SUBSETS]
        num_unparsed = sum(not row["texts"][1] for row in rows)
        num_unchanged = sum(row["texts"][0] == row["texts"][1] for row in rows)
        return StudyResults(
            stats,
            {"gain": [["%", series.title, "n"], *map(list, lines)]},
            {"gain": Chart(series.title, [Panel("", tick_labels, [series])])},
            [
                format_judge_note(editor, num_unparsed, len(rows)),
                f"{num_unchanged} changed nothing.",
            ],
            build_examples(rows, ["original", "corrected"], Text="texts", FVE="fve"),
        )

    def _compute_gain_stats(self, gains: Sequence[Record]) -> Stats:
        return compute_mean_fve(gains, self.config.seed) | {
            "fve_before": sum(gain["before"] for gain in gains) / len(gains),
            "improved": sum(gain["fve"] > 0 for gain in gains) / len(gains),
        }


def parse_correction(reply: Reply) -> str | None:
    match = re.search(r"<corrected>(.*?)</corrected>", reply.text, re.DOTALL)
    if not match or reply.status == "refused":
        return None
    return match[1].strip() or None


def compare_final_tokens(passage: str, original: str, corrected: str) -> FinalTokenFields:
    """Compare the final token that an explanation claims with its passage and its correction.

    Args:
        passage: The text up to the activation's token.
        original: The AV's explanation.
        corrected: The editor's version.

    Returns:
        The comparison. Case, spaces and quotes are ignored, unless the claim has nothing else.
    """

    def normalize_text(text: str) -> str:
        return re.sub(r"[\s`'\"\u2018\u2019\u201c\u201d]", "", text.lower())

    claimed = get_claimed_final_token(original)
    if suffix := normalize_text(claimed or ""):
        is_correct = normalize_text(passage).endswith(suffix)
    else:
        is_correct = bool(claimed and passage.endswith(claimed))
    return {"kept": claimed == get_claimed_final_token(corrected), "wrong": not is_correct}


STUDY = SurgicalStudy
