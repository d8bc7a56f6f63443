"""The registry of published experiments. Importing it does not import JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nla_jax.errors import InputError

if TYPE_CHECKING:
    from nla_jax.studies.base import Study, StudyConfig

_QUESTIONS_BY_PACKAGE = {
    "interventions": {
        "benchmarks": "How much accuracy remains when every prompt position goes through text?",
        "icl": "Does an in-context task survive a round trip of its last position?",
        "ioi": "Does an indirect object survive a round trip, and follow a name in the text?",
        "redirect": "Which edits of an explanation make the model give a target answer?",
        "task-switch": "Can edits elicit another task's answer to the same query?",
        "donor-sweep": "Which position encodes the answer at which layer? It needs no NLA.",
    },
    "stability": {
        "swap": "Can one run's AR reconstruct from another run's explanations?",
        "probe": "Can a classifier identify the run that wrote an explanation?",
        "human-test": "Can a person identify the run that wrote an explanation?",
        "warm-start": "Is the SFT stage needed?",
    },
    "faithfulness": {
        "support": "Are explanations true of their passages, and do true ones reconstruct better?",
        "surgical": "Does correcting an explanation's false claims raise its FVE?",
    },
    "geometry": {
        "cross-model": "Does text transfer an activation to another model better than regression?",
        "capacity": "Which PCA rank gives the same FVE as a round trip?",
        "recursion": "What do repeated round trips lose?",
        "drift": "Can an NLA explain a fine-tuned copy of its base model?",
    },
}
QUESTIONS = {
    name: question
    for questions in _QUESTIONS_BY_PACKAGE.values()
    for name, question in questions.items()
}


def import_study(name: str) -> "type[Study[Any, Any]]":
    """Import the module of the study `name`, and return its `STUDY` class."""
    for package, questions in _QUESTIONS_BY_PACKAGE.items():
        if name in questions:
            return import_module(f"{__name__}.{package}.{name.replace('-', '_')}").STUDY
    raise InputError(f"there is no study {name!r}; the studies are {', '.join(QUESTIONS)}")


def get_config_class(name: str) -> "type[StudyConfig]":
    """Return the config class of the study `name`. Its fields are the `--set` keys."""
    return import_study(name).config_class
