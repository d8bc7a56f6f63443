"""Indirect object identification: patching controls, and names written into the explanation."""

import random
from collections.abc import Sequence
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt

from nla_jax.autoencoder.explanation import count_mentions
from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.errors import InputError
from nla_jax.inference.activations import extract_activations
from nla_jax.inference.patching import PatchResult
from nla_jax.reporting.plots import Chart
from nla_jax.studies.aggregation import (
    GroupStats,
    Stats,
    aggregate_by,
    compute_clustered_mean,
    compute_rate,
    make_panel,
)
from nla_jax.studies.base import (
    UNBOUNDED,
    ExplanationConfig,
    ExplanationFields,
    Record,
    get_explanation_fields,
)
from nla_jax.studies.interventions import ioi_data
from nla_jax.studies.interventions.base import InterventionStudy
from nla_jax.studies.interventions.conditions import (
    RANDOM,
    ROUND_TRIP,
    UNPATCHED,
    Condition,
    InterventionResult,
    Scorer,
    flatten_results,
    make_random_condition,
    run_conditions,
)
from nla_jax.studies.interventions.few_shot import format_instructed_prompt, interleave
from nla_jax.studies.interventions.ioi_data import ExplanationEdit, IOISentence, IOITrial

CONTROLS = (UNPATCHED, "identity", ROUND_TRIP, "raw", "mismatch", RANDOM, "zero")
NUM_OUTSIDE_NAMES = 12  # enough that three remain after excluding those in the explanation
ALL_SHOTS = "all"
NUM_BOOTSTRAP_SAMPLES = 5000


class IOIConfig(ExplanationConfig):
    sentences: str | None = None  # a table of `input` and `output`. None: generated
    count: Annotated[int, Field(ge=2, le=ioi_data.MAX_SENTENCES)] = 200  # of generated sentences
    shots: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = (0, 2, 4, 6, 8)
    drop_unclosed: bool = False


class IOIResult(ExplanationFields, InterventionResult):
    # A: the round trip is correct and the explanation names the answer. B: it is incorrect.
    group: str


class IOIStudy(InterventionStudy[IOIConfig, IOITrial]):
    config_class: ClassVar = IOIConfig
    max_nlas: ClassVar = UNBOUNDED
    published_preset: ClassVar = {"seed": 1234, "drop_unclosed": True, "explanation_tokens": 512}
    trials_per_chunk: ClassVar = 250

    def make_trials(self) -> list[IOITrial]:
        config = self.config
        if config.sentences:
            sentences = ioi_data.read_sentences(config.sentences)
        else:
            sentences = ioi_data.generate_sentences(config.count, config.seed)
        order = random.Random(config.seed).sample(range(len(sentences)), len(sentences))
        return interleave(
            [
                self._make_shot_trials(shots, sentences, order)
                for shots in dict.fromkeys(config.shots)
            ]
        )

    def _make_shot_trials(
        self, num_shots: int, sentences: list[IOISentence], order: list[int]
    ) -> list[IOITrial]:
        rng = random.Random(self.config.seed)
        all_names = sorted(set().union(*(sentence.names for sentence in sentences)))
        trials = []
        for index in order:
            query = sentences[index]
            pool = [sentence for sentence in sentences if query.names.isdisjoint(sentence.names)]
            if len(pool) < max(num_shots, 1):
                raise InputError(
                    f"only {len(pool)} sentences share no name with {query.text!r}; "
                    f"shots={num_shots} needs {max(num_shots, 1)}"
                )
            shots = rng.sample(pool, num_shots)
            shot_names = set[str]().union(*(shot.names for shot in shots))
            outside_names = [name for name in all_names if name not in shot_names | query.names]
            random.Random(f"{self.config.seed}|{index}|{num_shots}").shuffle(outside_names)
            demonstrations = [(shot.text, shot.answer) for shot in shots]
            trials.append(
                IOITrial(
                    sentence=index,
                    shots=num_shots,
                    answer=query.answer,
                    subject=query.subject,
                    prompt=format_instructed_prompt(demonstrations, query.text),
                    names_in_prompt=sorted(shot_names),
                    names_outside=outside_names[:NUM_OUTSIDE_NAMES],
                    mismatch="",
                )
            )
        for index, trial in enumerate(trials):
            names = sentences[trial["sentence"]].names
            trial["mismatch"] = next(
                other["prompt"]
                for other in trials[index:] + trials[:index]
                if names.isdisjoint(sentences[other["sentence"]].names)
            )
        return trials

    def run_trials(self, nla: NLA, trials: Sequence[IOITrial]) -> list[IOIResult]:
        tokenizer = nla.base_model.tokenizer
        all_texts = [trial["prompt"] for trial in trials] + [trial["mismatch"] for trial in trials]
        texts = list(dict.fromkeys(all_texts))
        token_rows = tokenizer.encode_all(texts, bos=True)
        positions = [[len(ids) - 1] for ids in token_rows]
        vectors = np.concatenate(extract_activations(nla.base, nla.layer, token_rows, positions))
        explanations = nla.explain(vectors, 0, self.config.explanation_tokens)
        text_indices = {text: index for index, text in enumerate(texts)}

        def make_controls(trial: IOITrial) -> list[Condition]:
            index = text_indices[trial["prompt"]]
            text = explanations[index].text
            vector = vectors[index, None]
            donor = explanations[text_indices[trial["mismatch"]]]
            return [
                Condition(UNPATCHED),
                Condition("identity", [-1], vector, norm_matched=False),
                Condition(ROUND_TRIP, [-1], texts=[text]),
                Condition("raw", [-1], texts=[text], norm_matched=False),
                Condition(
                    "mismatch", [-1], texts=[donor.text], labels={"donor_closed": donor.closed}
                ),
                make_random_condition(nla, [-1], self.config.seed, trial["prompt"]),
                Condition("zero", [-1], np.zeros_like(vector), norm_matched=False),
            ]

        prompts = [token_rows[text_indices[trial["prompt"]]] for trial in trials]
        score_reply = _make_scorer(tokenizer, trials)
        controls = run_conditions(nla, prompts, list(map(make_controls, trials)), 1, score_reply)
        results: list[IOIResult] = []
        edit_conditions = []
        for trial, trial_controls in zip(trials, controls, strict=True):
            explanation = explanations[text_indices[trial["prompt"]]]
            is_correct = bool(trial_controls[CONTROLS.index(ROUND_TRIP)]["correct"])
            group, edits = self._select_edits(trial, explanation.text, is_correct)
            edit_conditions.append(
                [
                    Condition(condition, [-1], texts=[text], labels={"name": expected_name})
                    for condition, text, expected_name in edits
                ]
            )
            fields = get_explanation_fields([explanation])
            results.append({**fields, "group": group, "arms": trial_controls})
        edit_results = run_conditions(nla, prompts, edit_conditions, 1, score_reply)
        for result, trial_edits in zip(results, edit_results, strict=True):
            result["arms"] += trial_edits
        return results

    def _select_edits(
        self, trial: IOITrial, text: str, is_round_trip_correct: bool
    ) -> tuple[str, list[ExplanationEdit]]:
        """Return the trial's group, and the edits of its explanation `text`."""
        if not is_round_trip_correct:
            return "B", list(ioi_data.make_repair_edits(trial, text))
        if count_mentions(text, trial["answer"], any_case=False):
            return "A", list(ioi_data.make_renaming_edits(trial, text, self.config.seed))
        return "neither", []

    def aggregate_rows(self, rows: Sequence[Record]) -> GroupStats:
        def compute_pooled_stats(records: Sequence[Record]) -> Stats:
            stats = compute_clustered_mean(
                records, "sentence", self.config.seed, num_samples=NUM_BOOTSTRAP_SAMPLES
            )
            return stats | _compute_mean_logit_gap(records)

        def compute_shot_stats(records: Sequence[Record]) -> Stats:
            return compute_rate(records) | _compute_mean_logit_gap(records)

        records = flatten_results(rows)
        if self.config.drop_unclosed:
            records = [
                record
                for record in records
                if not record["unclosed"] and record.get("donor_closed", True)
            ]
        labels = ("job", "layer", "shots", "arm")
        pooled = [{**record, "shots": ALL_SHOTS} for record in records]
        pooled_stats = aggregate_by(pooled, labels, compute_pooled_stats)
        return pooled_stats + aggregate_by(records, labels, compute_shot_stats)

    def build_charts(self, stats: GroupStats, rows: Sequence[Record]) -> dict[str, Chart]:
        layer_by_job = {row["job"]: row["layer"] for row in rows}
        are_layers_unique = len(set(layer_by_job.values())) == len(layer_by_job)
        name_by_job = {
            job: f"layer {layer}" if are_layers_unique else f"NLA {job + 1}, layer {layer}"
            for job, layer in layer_by_job.items()
        }
        stats = [group | {"name": name_by_job[group["job"]]} for group in stats]
        names = [name_by_job[job] for job in sorted(layer_by_job, key=layer_by_job.__getitem__)]
        shots = sorted(set(self.config.shots))
        main_shots = 2 if 2 in shots else self.config.shots[0]
        # For each group, its main conditions and all of its conditions.
        groups = {
            "A: the round trip is right": (ioi_data.NAME_SOURCES, ioi_data.RENAMINGS),
            "B: it is wrong": (ioi_data.MAIN_REPAIRS, ioi_data.REPAIRS),
        }
        control_panel = make_panel(
            stats, f"{main_shots} shots", "name", names, CONTROLS, shots=main_shots
        )
        edit_panels = [
            make_panel(stats, title, "name", names, conditions, shots=ALL_SHOTS)
            for title, (conditions, _) in groups.items()
        ]
        control_grid = [
            make_panel(stats, name, "shots", shots, CONTROLS, name=name) for name in names
        ]
        edit_grid = [
            make_panel(stats, f"{name}; {title}", "shots", shots, conditions, name=name)
            for name in names
            for title, (_, conditions) in groups.items()
        ]
        return {
            "patching": Chart("accuracy", [control_panel], is_rate=True),
            "edits": Chart("target name", edit_panels, num_columns=2, is_rate=True),
            "patching_grid": Chart("accuracy", control_grid, "shots", is_rate=True),
            "edits_grid": Chart("target name", edit_grid, "shots", num_columns=2, is_rate=True),
        }


def _make_scorer(tokenizer: Tokenizer, trials: Sequence[IOITrial]) -> Scorer:
    def score_reply(index: int, condition: Condition, output: PatchResult, _reply: str) -> Record:
        trial = trials[index]
        answer_ids = _get_first_token_ids(tokenizer, trial["answer"])
        subject_ids = _get_first_token_ids(tokenizer, trial["subject"])
        expected_name = condition.labels.get("name", trial["answer"])
        return {
            "correct": output.token_ids[0] in _get_first_token_ids(tokenizer, expected_name),
            "gives_answer": output.token_ids[0] in answer_ids,
            "logit_gap": float(output.logits[answer_ids[0]] - output.logits[subject_ids[0]]),
        }

    return score_reply


def _get_first_token_ids(tokenizer: Tokenizer, name: str) -> list[int]:
    """Return the first token of `name` with and without a leading space, unless it is blank."""
    first_ids = (ids[0] for ids in tokenizer.encode_all([f" {name}", name]))
    return [token_id for token_id in first_ids if tokenizer.decode([token_id]).strip()]


def _compute_mean_logit_gap(records: Sequence[Record]) -> Stats:
    return {"logit_gap": np.mean([record["logit_gap"] for record in records])}


STUDY = IOIStudy
