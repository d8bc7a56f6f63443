"""Conditions that patch the reconstructions of paraphrased explanations."""

from collections.abc import Mapping, Sequence

import numpy as np

from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.prompts import check_template
from nla_jax.llm.config import Reply
from nla_jax.studies import paraphrasing
from nla_jax.studies.aggregation import Stats
from nla_jax.studies.base import Record
from nla_jax.studies.interventions.conditions import Condition

STRENGTHS = ("medium", "heavy")
Paraphrases = Mapping[tuple[str, str], Reply]  # by strength and original text


class ParaphrasePromptConfig(paraphrasing.ParaphraseConfig):
    medium_prompt: str = paraphrasing.MEDIUM_PROMPT
    heavy_prompt: str = paraphrasing.HEAVY_PROMPT


class Paraphraser:
    """Paraphrases texts at each of `STRENGTHS`."""

    def __init__(self, config: ParaphrasePromptConfig, nla: NLA) -> None:
        self._templates = {"medium": config.medium_prompt, "heavy": config.heavy_prompt}
        for strength, template in self._templates.items():
            check_template(template, f"{strength}_prompt", "text")
        self._client = paraphrasing.make_paraphrase_client(config, nla)

    def paraphrase_texts(self, texts: Sequence[str]) -> Paraphrases:
        keys = [(strength, text) for strength in STRENGTHS for text in dict.fromkeys(texts)]
        prompts = [self._templates[strength].format(text=text) for strength, text in keys]
        return dict(zip(keys, self._client.generate_all_replies(prompts), strict=True))


def make_paraphrase_conditions(
    paraphrases: Paraphrases,
    positions: Sequence[int],
    texts: Sequence[str],
    norm_matched: bool = True,
) -> list[Condition]:
    """Create one trial's paraphrase conditions.

    Args:
        paraphrases: Must cover `texts`.
        positions: The patched positions.
        texts: The original explanation at each position.
        norm_matched: See `Condition`.

    Returns:
        One condition per strength, labelled with its word overlap with `texts`.
    """
    conditions = []
    for strength in STRENGTHS:
        replies = [paraphrases[strength, text] for text in texts]
        paraphrased = list(map(paraphrasing.parse_paraphrase, replies))
        overlaps = [
            paraphrasing.compute_word_overlap(original, paraphrase or "")
            for original, paraphrase in zip(texts, paraphrased, strict=True)
        ]
        labels = {
            "overlap": float(np.mean(overlaps)),
            "close_copies": sum(overlap >= paraphrasing.CLOSE_COPY_OVERLAP for overlap in overlaps),
            "incomplete": sum(map(paraphrasing.is_incomplete, replies)),
        }
        conditions.append(
            Condition(
                strength, positions, texts=paraphrased, norm_matched=norm_matched, labels=labels
            )
        )
    return conditions


def compute_overlap_stats(records: Sequence[Record]) -> Stats:
    """Aggregate the word overlap of one condition's records, if it is a paraphrase condition."""
    if records[0]["arm"] not in STRENGTHS:
        return {}
    return {
        "overlap": float(np.mean([record["overlap"] for record in records])),
        "close_copies": sum(record["close_copies"] for record in records),
    }
