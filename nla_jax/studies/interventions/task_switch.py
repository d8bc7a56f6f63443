"""Editing explanations so that the model gives another task's answer to the same query."""

from typing import Annotated, ClassVar

from pydantic import Field

from nla_jax.autoencoder.explanation import count_mentions, rewrite_last_paragraph, substitute
from nla_jax.studies.interventions.few_shot import (
    Span,
    WordTask,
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
    SpanTrial,
)


class TaskSwitchConfig(EditingConfig):
    spans: Annotated[tuple[Span, ...], Field(min_length=1)] = ("last1", "last4")


class TaskSwitchTrial(SpanTrial):
    lexicon: list[list[str]]  # `[phrase, replacement]` pairs that rename the task


class TaskSwitchStudy(EditingStudy[TaskSwitchConfig, TaskSwitchTrial]):
    config_class: ClassVar = TaskSwitchConfig
    edit_names: ClassVar = ("answer", "task", "both", COMBINED)

    def make_trials(self) -> list[TaskSwitchTrial]:
        config = self.config
        tasks = load_tasks(config.tasks, "switches", config.only, num_columns=3)
        return interleave(
            [
                [
                    self._make_trial(name, task, item_index, config.seed + seed_offset)
                    for seed_offset in range(config.seeds)
                    for item_index in range(len(task.items))
                ]
                for name, task in tasks.items()
            ]
        )

    def _make_trial(self, name: str, task: WordTask, item_index: int, seed: int) -> TaskSwitchTrial:
        query, answer, target = task.items[item_index]
        shots = sample_demonstrations(
            name, task.demonstrations, self.config.shots, [query], f"{seed}|{name}|{item_index}"
        )
        return {
            "task": name,
            "item": f"{name} {item_index}",
            "query": query,
            "answer": answer,
            "target": target,
            "exact": False,
            "lexicon": list(map(list, task.lexicon)),
            "prompt": format_bare_prompt([shot[:2] for shot in shots], query, self.config.chat),
            "donor": format_bare_prompt([shot[::2] for shot in shots], query, self.config.chat),
        }

    def apply_edits(self, trial: TaskSwitchTrial, text: str) -> dict[str, str]:
        with_target = substitute(text, trial["answer"], trial["target"])
        with_both = _rename_task(trial, with_target)
        return {
            NO_OP: rewrite_last_paragraph(text, trial["answer"]),
            "answer": with_target,
            "task": _rename_task(trial, text),
            "both": with_both,
            COMBINED: rewrite_last_paragraph(with_both, trial["target"]),
        }

    def score_editability(self, trial: TaskSwitchTrial, text: str) -> float:
        phrases = [trial["answer"], *(phrase for phrase, _ in trial["lexicon"])]
        return sum(count_mentions(text, phrase) for phrase in phrases)


def _rename_task(trial: TaskSwitchTrial, text: str) -> str:
    for phrase, replacement in trial["lexicon"]:
        text = substitute(text, phrase, replacement)
    return text


STUDY = TaskSwitchStudy
