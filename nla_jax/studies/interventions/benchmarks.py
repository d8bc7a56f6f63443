"""Benchmark accuracy when every prompt position is replaced by its reconstruction."""

import random
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt

from nla_jax.autoencoder.explanation import Explanation
from nla_jax.autoencoder.nla import NLA
from nla_jax.inference.activations import extract_activations
from nla_jax.inference.patching import PatchResult
from nla_jax.reporting.plots import Chart
from nla_jax.reporting.statistics import compute_mcnemar_p_value, compute_ratio_interval
from nla_jax.studies.aggregation import (
    NUM_BOOTSTRAP_SAMPLES,
    GroupStats,
    Stats,
    aggregate_by,
    compute_rate,
    make_panel,
)
from nla_jax.studies.base import ExplanationFields, Record, get_explanation_fields
from nla_jax.studies.interventions.base import InterventionStudy
from nla_jax.studies.interventions.benchmark_data import (
    BenchmarkItem,
    check_ifeval_items,
    grade_reply,
    read_items,
)
from nla_jax.studies.interventions.conditions import (
    RANDOM,
    ROUND_TRIP,
    UNPATCHED,
    Condition,
    ConditionResult,
    InterventionResult,
    Scorer,
    flatten_results,
    make_random_condition,
    run_conditions,
)
from nla_jax.studies.interventions.few_shot import interleave
from nla_jax.studies.interventions.paraphrase_conditions import (
    STRENGTHS,
    ParaphrasePromptConfig,
    Paraphraser,
    compute_overlap_stats,
    make_paraphrase_conditions,
)

BenchmarkName = Literal["arc_easy", "gsm8k", "ifeval"]
TITLES: dict[BenchmarkName, str] = {"arc_easy": "ARC-Easy", "gsm8k": "GSM8K", "ifeval": "IFEval"}
ARC_MAX_NEW_TOKENS = 32


class BenchmarksConfig(ParaphrasePromptConfig):
    only: Annotated[tuple[BenchmarkName, ...], Field(min_length=1)] = tuple(TITLES)
    arc_easy: str = "allenai/ai2_arc:ARC-Easy:test"
    gsm8k: str = "openai/gsm8k:main:test"
    ifeval: str = "google/IFEval"
    reply_tokens: PositiveInt = 4096  # for GSM8K and IFEval


class BenchmarkTrial(BenchmarkItem):
    task: str
    item: int  # the index in its benchmark


class BenchmarkResult(ExplanationFields, InterventionResult):
    """`explanations` has one entry per prompt position."""


class BenchmarksStudy(InterventionStudy[BenchmarksConfig, BenchmarkTrial]):
    config_class: ClassVar = BenchmarksConfig
    published_preset: ClassVar = {
        "paraphraser_chat": False,
        "explanation_tokens": 192,
        "paraphrase_tokens": 512,
    }
    trials_per_chunk: ClassVar = 12

    def make_trials(self) -> list[BenchmarkTrial]:
        trials_by_task: list[list[BenchmarkTrial]] = []
        for name in dict.fromkeys(self.config.only):
            items = read_items(name, getattr(self.config, name))
            order = random.Random(self.config.seed).sample(range(len(items)), len(items))
            trials_by_task.append(
                [{"task": name, "item": index, **items[index]} for index in order]
            )
        return interleave(trials_by_task)

    def prepare(self, nla: NLA, trials: Sequence[BenchmarkTrial]) -> None:
        self._paraphraser = Paraphraser(self.config, nla)
        check_ifeval_items([trial for trial in trials if trial["task"] == "ifeval"])
        for trial in trials:
            length = len(_encode_prompt(nla, trial)) + self._get_max_new_tokens(trial)
            subject = f"item {trial['item']} of {trial['task']} with reply_tokens"
            nla.base_model.config.check_length(length, subject)

    def run_trials(self, nla: NLA, trials: Sequence[BenchmarkTrial]) -> list[BenchmarkResult]:
        prompts = [_encode_prompt(nla, trial) for trial in trials]
        fields = list(map(get_explanation_fields, self._explain_all_positions(nla, prompts)))
        paraphrases = self._paraphraser.paraphrase_texts(
            [text for entry in fields for text in entry["explanations"]]
        )

        def make_conditions(index: int) -> list[Condition]:
            positions = range(len(prompts[index]))
            texts = fields[index]["explanations"]
            return [
                Condition(UNPATCHED),
                Condition(ROUND_TRIP, positions, texts=texts),
                *make_paraphrase_conditions(paraphrases, positions, texts),
                make_random_condition(nla, positions, self.config.seed, trials[index]["prompt"]),
            ]

        reply_limits = list(map(self._get_max_new_tokens, trials))
        results: dict[int, list[ConditionResult]] = {}
        for max_new_tokens in set(reply_limits):
            indices = [index for index, limit in enumerate(reply_limits) if limit == max_new_tokens]
            batch_results = run_conditions(
                nla,
                [prompts[index] for index in indices],
                list(map(make_conditions, indices)),
                max_new_tokens,
                _make_scorer([trials[index] for index in indices]),
            )
            results.update(zip(indices, batch_results, strict=True))
        return [{**entry, "arms": results[index]} for index, entry in enumerate(fields)]

    def _explain_all_positions(
        self, nla: NLA, prompts: Sequence[list[int]]
    ) -> list[list[Explanation]]:
        """Explain each distinct token prefix once, since prompts share the chat template."""
        positions = [range(len(ids)) for ids in prompts]
        activations = extract_activations(nla.base, nla.layer, prompts, positions)
        trie: dict[tuple[int, int], int] = {}  # from a parent node and a token to the child node
        node_vectors: list[np.ndarray] = []
        paths: list[list[int]] = []
        for ids, vectors in zip(prompts, activations, strict=True):
            node = -1
            paths.append([])
            for token_id, vector in zip(ids, vectors, strict=True):
                node = trie.setdefault((node, token_id), len(trie))
                if node == len(node_vectors):
                    node_vectors.append(vector)
                paths[-1].append(node)
        explanations = nla.explain(node_vectors, 0, self.config.explanation_tokens)
        return [[explanations[node] for node in path] for path in paths]

    def _get_max_new_tokens(self, trial: BenchmarkTrial) -> int:
        return ARC_MAX_NEW_TOKENS if trial["task"] == "arc_easy" else self.config.reply_tokens

    def aggregate_rows(self, rows: Sequence[Record]) -> GroupStats:
        def compute_stats(records: Sequence[Record]) -> Stats:
            if records[0]["task"] == "ifeval":
                stats = _compute_ifeval_rate(records, self.config.seed)
            else:
                stats = compute_rate(records)
            unpatched = [record["arms"][0]["correct"] for record in records]
            p_value = compute_mcnemar_p_value(unpatched, [record["correct"] for record in records])
            return stats | {"p_against_unpatched": p_value} | compute_overlap_stats(records)

        return aggregate_by(flatten_results(rows), ("task", "arm"), compute_stats)

    def build_charts(self, stats: GroupStats, rows: Sequence[Record]) -> dict[str, Chart]:
        conditions = (UNPATCHED, ROUND_TRIP, *STRENGTHS, RANDOM)
        titled = [group | {"task": TITLES[group["task"]]} for group in stats]
        panels = [
            make_panel(titled, "", "task", [TITLES[name]], conditions) for name in self.config.only
        ]
        return {"accuracy": Chart("accuracy", panels, num_columns=3, is_rate=True)}


def _encode_prompt(nla: NLA, trial: BenchmarkTrial) -> list[int]:
    return nla.base_model.tokenizer.encode_chat_prompt(trial["prompt"], thinking=False)


def _make_scorer(trials: Sequence[BenchmarkTrial]) -> Scorer:
    def score_reply(index: int, _condition: Condition, _output: PatchResult, reply: str) -> Record:
        return grade_reply(trials[index]["task"], trials[index], reply)

    return score_reply


def _compute_ifeval_rate(records: Sequence[Record], seed: int) -> Stats:
    """Average the prompt-level and the instruction-level accuracy."""
    totals = np.array([(record["correct"], sum(record["followed"])) for record in records], float)
    sizes = np.array([(1, len(record["followed"])) for record in records], float)
    rng = np.random.default_rng(seed)
    return {
        "rate": np.mean(totals.sum(0) / sizes.sum(0)),
        "interval": compute_ratio_interval(totals, sizes, rng, NUM_BOOTSTRAP_SAMPLES),
        "n": len(records),
    }


STUDY = BenchmarksStudy
