"""Round trips and paraphrases at the last position of in-context learning tasks."""

import random
from collections.abc import Sequence
from typing import ClassVar, TypedDict

from pydantic import NonNegativeInt, PositiveInt

from nla_jax.autoencoder.nla import NLA
from nla_jax.inference.activations import extract_activations
from nla_jax.inference.patching import PatchResult
from nla_jax.reporting.plots import Chart
from nla_jax.studies.aggregation import (
    GroupStats,
    Stats,
    add_overall_group,
    aggregate_by,
    compute_rate,
    get_unique_values,
    make_panel,
)
from nla_jax.studies.base import ExplanationFields, Record, get_explanation_fields
from nla_jax.studies.interventions.base import InterventionStudy
from nla_jax.studies.interventions.conditions import (
    RANDOM,
    ROUND_TRIP,
    UNPATCHED,
    Condition,
    InterventionResult,
    flatten_results,
    make_random_condition,
    run_conditions,
)
from nla_jax.studies.interventions.few_shot import (
    MAX_ANSWER_TOKENS,
    WordTask,
    differ_only_in_case,
    encode_prompt,
    format_instructed_prompt,
    interleave,
    load_tasks,
    matches_answer,
    sample_demonstrations,
)
from nla_jax.studies.interventions.paraphrase_conditions import (
    STRENGTHS,
    ParaphrasePromptConfig,
    Paraphraser,
    compute_overlap_stats,
    make_paraphrase_conditions,
)

SAME_TASK = "same task"
OTHER_TASK = "other task"


class ICLConfig(ParaphrasePromptConfig):
    tasks: str | None = None  # None: the bundled word lists
    only: tuple[str, ...] = ()  # the tasks to run; the others still provide donors
    queries: PositiveInt = 50
    shots: NonNegativeInt = 2
    chat: bool = False
    norm_matched: bool = True


class ICLTrial(TypedDict):
    task: str
    query: str
    answer: str
    prompt: str
    donors: dict[str, str]  # prompts by condition


class ICLResult(ExplanationFields, InterventionResult):
    pass


class ICLStudy(InterventionStudy[ICLConfig, ICLTrial]):
    config_class: ClassVar = ICLConfig
    published_preset: ClassVar = {
        "norm_matched": False,
        "paraphraser_chat": False,
        "explanation_tokens": 384,
        "paraphrase_tokens": 512,
    }

    def make_trials(self) -> list[ICLTrial]:
        selected = load_tasks(self.config.tasks, "tasks", self.config.only)
        all_tasks = load_tasks(self.config.tasks, "tasks", ()) if self.config.only else selected
        return interleave([self._make_task_trials(name, all_tasks) for name in selected])

    def _make_task_trials(self, name: str, tasks: dict[str, WordTask]) -> list[ICLTrial]:
        config = self.config

        def make_prompt(task_name: str, query: str) -> str:
            seed = f"{config.seed}|{task_name}|{query}"
            pool = tasks[task_name].rows
            shots = sample_demonstrations(task_name, pool, config.shots, [query], seed)
            return format_instructed_prompt(shots, query)

        rng = random.Random(f"{config.seed}|{name}")
        rows = tasks[name].rows
        trials = []
        for query, answer in rng.sample(rows, len(rows))[: config.queries]:
            donors = {}
            # A donor with the same answer would not be a control.
            if other_queries := [row[0] for row in rows if row[0] != query and row[1] != answer]:
                donors[SAME_TASK] = make_prompt(name, rng.choice(other_queries))
            if len(tasks) > 1:
                other_name = rng.choice([task_name for task_name in tasks if task_name != name])
                donors[OTHER_TASK] = make_prompt(other_name, rng.choice(tasks[other_name].rows)[0])
            prompt = make_prompt(name, query)
            trials.append(
                ICLTrial(task=name, query=query, answer=answer, prompt=prompt, donors=donors)
            )
        return trials

    def prepare(self, nla: NLA, trials: Sequence[ICLTrial]) -> None:
        self._paraphraser = Paraphraser(self.config, nla)

    def run_trials(self, nla: NLA, trials: Sequence[ICLTrial]) -> list[ICLResult]:
        config = self.config
        token_ids = {
            prompt: encode_prompt(nla.base_model.tokenizer, prompt, config.chat)
            for trial in trials
            for prompt in (trial["prompt"], *trial["donors"].values())
        }
        positions = [[len(ids) - 1] for ids in token_ids.values()]
        activations = extract_activations(nla.base, nla.layer, list(token_ids.values()), positions)
        vectors = dict(zip(token_ids, activations, strict=True))
        explanations = nla.explain(
            [vectors[trial["prompt"]][0] for trial in trials], 0, config.explanation_tokens
        )
        texts = [explanation.text for explanation in explanations]
        paraphrases = self._paraphraser.paraphrase_texts(texts)
        conditions = [
            [
                Condition(UNPATCHED),
                Condition(ROUND_TRIP, [-1], texts=[text], norm_matched=config.norm_matched),
                *make_paraphrase_conditions(paraphrases, [-1], [text], config.norm_matched),
                *(
                    Condition(name, [-1], vectors[donor_prompt], norm_matched=False)
                    for name, donor_prompt in trial["donors"].items()
                ),
                make_random_condition(nla, [-1], config.seed, trial["prompt"]),
            ]
            for trial, text in zip(trials, texts, strict=True)
        ]

        def score_reply(index: int, _: Condition, _output: PatchResult, reply: str) -> Record:
            answer = trials[index]["answer"]
            exact = differ_only_in_case(trials[index]["query"], answer)
            return {"correct": matches_answer(reply, answer, exact, match_accents=True)}

        prompts = [token_ids[trial["prompt"]] for trial in trials]
        results = run_conditions(nla, prompts, conditions, MAX_ANSWER_TOKENS, score_reply)
        return [
            {**get_explanation_fields([explanation]), "arms": trial_results}
            for explanation, trial_results in zip(explanations, results, strict=True)
        ]

    def aggregate_rows(self, rows: Sequence[Record]) -> GroupStats:
        def compute_stats(records: Sequence[Record]) -> Stats:
            stats = compute_rate(records)
            standard_error = (stats["rate"] * (1 - stats["rate"]) / len(records)) ** 0.5
            return stats | {"se": standard_error} | compute_overlap_stats(records)

        records = add_overall_group(flatten_results(rows), "task")
        return aggregate_by(records, ("task", "arm"), compute_stats)

    def build_charts(self, stats: GroupStats, rows: Sequence[Record]) -> dict[str, Chart]:
        conditions = (UNPATCHED, ROUND_TRIP, *STRENGTHS, SAME_TASK, OTHER_TASK, RANDOM)
        panel = make_panel(stats, "", "task", get_unique_values(stats, "task"), conditions)
        return {"accuracy": Chart("accuracy", [panel], is_rate=True)}


STUDY = ICLStudy
