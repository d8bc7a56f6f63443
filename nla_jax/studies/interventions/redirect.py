"""Editing explanations so that the model answers another query of the same task."""

from typing import ClassVar

from nla_jax.autoencoder.explanation import count_mentions, rewrite_last_paragraph, substitute
from nla_jax.errors import InputError
from nla_jax.studies.interventions.few_shot import (
    WordTask,
    differ_only_in_case,
    format_bare_prompt,
    interleave,
    load_tasks,
    sample_demonstrations,
)
from nla_jax.studies.interventions.span_editing import (
    COMBINED,
    NO_OP,
    EditingConfig,
    EditingStudy,
    SpanConfig,
    SpanTrial,
)

TARGET_OFFSET = 3  # the target is the first item from this many later that has another answer


class RedirectTrial(SpanTrial):
    target_query: str


class RedirectStudy(EditingStudy[EditingConfig, RedirectTrial]):
    config_class: ClassVar = EditingConfig
    edit_names: ClassVar = ("substitution", "rewrite", COMBINED)

    def make_trials(self) -> list[RedirectTrial]:
        return make_redirect_trials(self.config)

    def apply_edits(self, trial: RedirectTrial, text: str) -> dict[str, str]:
        redirected = _substitute_item(trial, text, trial["target_query"], trial["target"])
        unchanged = _substitute_item(trial, text, trial["query"], trial["answer"])
        return {
            NO_OP: rewrite_last_paragraph(unchanged, trial["answer"]),
            "substitution": redirected,
            "rewrite": rewrite_last_paragraph(text, trial["target"]),
            COMBINED: rewrite_last_paragraph(redirected, trial["target"]),
        }

    def score_editability(self, trial: RedirectTrial, text: str) -> float:
        edited = self.apply_edits(trial, text)[COMBINED]
        return (
            count_mentions(edited, trial["target"])
            - 2 * count_mentions(edited, trial["answer"])
            + 0.5 * count_mentions(text, trial["answer"])
        )


def make_redirect_trials(config: SpanConfig) -> list[RedirectTrial]:
    """Build `config.seeds` trials per item, interleaved by task."""
    return interleave(
        [
            [
                _make_trial(config, name, task, item_index, config.seed + seed_offset)
                for seed_offset in range(config.seeds)
                for item_index in range(len(task.items))
            ]
            for name, task in load_tasks(config.tasks, "tasks", config.only).items()
        ]
    )


def _make_trial(
    config: SpanConfig, name: str, task: WordTask, item_index: int, seed: int
) -> RedirectTrial:
    query, answer = task.items[item_index]
    candidates = task.items[(item_index + TARGET_OFFSET) % len(task.items) :] + task.items
    target_item = next((item for item in candidates if item[1] != answer), None)
    if target_item is None:
        raise InputError(f"all items of the task {name} have the answer {answer!r}")
    target_query, target = target_item
    shots = sample_demonstrations(
        name,
        task.demonstrations,
        config.shots,
        [query, target_query],
        f"{seed}|{name}|{item_index}",
    )
    return {
        "task": name,
        "item": f"{name} {item_index}",
        "query": query,
        "answer": answer,
        "target_query": target_query,
        "target": target,
        "exact": differ_only_in_case(query, answer),
        "prompt": format_bare_prompt(shots, query, config.chat),
        "donor": format_bare_prompt(shots, target_query, config.chat),
    }


def _substitute_item(trial: RedirectTrial, text: str, new_query: str, new_answer: str) -> str:
    text = substitute(text, trial["answer"], new_answer)
    if trial["query"].casefold() == trial["answer"].casefold():
        return text
    return substitute(text, trial["query"], new_query)


STUDY = RedirectStudy
