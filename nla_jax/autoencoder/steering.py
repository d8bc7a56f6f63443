"""Steering a model: explain its activations, edit the text, and patch the reconstructions in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nla_jax.autoencoder.continuation import Continuation, check_positions, generate_continuations
from nla_jax.autoencoder.metrics import convert_mse_to_fve, mse
from nla_jax.autoencoder.nla import NLA
from nla_jax.errors import InputError
from nla_jax.inference.activations import extract_activations
from nla_jax.inference.patching import Patch
from nla_jax.reporting.html import render_notebook_tables


@dataclass(frozen=True)
class SteeringSite:
    """One patched position.

    Both FVEs are relative to the original activation, and are None if the NLA has no variance.
    """

    position: int
    token: str
    explanation: str
    edited: str
    fve: float | None
    fve_edited: float | None


@dataclass(frozen=True)
class Steering:
    """The result of `steer`.

    Attributes:
        sites: The explanations and their scores at each position.
        before: The continuation without a patch.
        round_trip: The control, patched with reconstructions of the unedited explanations.
        after: The continuation patched with reconstructions of the edited explanations.
    """

    sites: list[SteeringSite]
    before: Continuation
    round_trip: Continuation
    after: Continuation

    def as_json(self) -> dict[str, Any]:
        """Return a JSON-serializable summary, without token ids or logits."""
        conditions = {"before": self.before, "round_trip": self.round_trip, "after": self.after}
        continuations = {
            name: {"text": continuation.text, "likeliest": continuation.likeliest}
            for name, continuation in conditions.items()
        }
        changed = any(site.edited != site.explanation for site in self.sites)
        return {"sites": list(map(vars, self.sites)), "changed": changed, **continuations}

    def _repr_html_(self) -> str:
        site_rows = [
            [site.token, site.explanation, site.fve, site.edited, site.fve_edited]
            for site in self.sites
        ]
        conditions = {
            "Before": self.before,
            "Unedited round trip": self.round_trip,
            "After": self.after,
        }
        continuation_rows = [
            [title, continuation.text, continuation.likeliest_text]
            for title, continuation in conditions.items()
        ]
        return render_notebook_tables(
            [["Token", "Explanation", "FVE", "Edited", "FVE"], *site_rows],
            [["", "Continuation", "Next token"], *continuation_rows],
        )


def steer(
    nla: NLA,
    text: str | Sequence[int],
    edit: Callable[[str], str] | Sequence[str],
    positions: Sequence[int] = (-1,),
    max_new_tokens: int = 20,
    explanations: Sequence[str] | None = None,
) -> Steering:
    """Patch in the reconstructions of edited explanations, and continue the text.

    Args:
        nla: Provides the AR, the base model and, without `explanations`, the AV.
        text: Raw text or token ids.
        edit: A function of each explanation, or the edited text for each position.
        positions: Token positions; negative ones count from the end.
        max_new_tokens: The maximum length of each continuation.
        explanations: The unedited text for each position. Default: the AV's greedy explanations.

    Returns:
        The continuations without a patch, with the unedited and with the edited explanations.

    Raises:
        InputError: If a component is missing, a position is invalid, or `edit` or `explanations`
            does not have one text per position.
    """
    nla.require("ar")
    if explanations is None:
        nla.require("av")
    token_ids = nla.token_ids(text)
    positions = check_positions(nla.base_model, token_ids, positions, max_new_tokens)
    if not callable(edit):
        _check_text_count("edit", edit, len(positions))
    if explanations is not None:
        _check_text_count("explanations", explanations, len(positions))

    [vectors] = extract_activations(nla.base, nla.layer, [token_ids], [positions])
    if explanations is None:
        explanations = [explanation.text for explanation in nla.explain(vectors)]
    edited = list(map(edit, explanations) if callable(edit) else edit)
    reconstructions = nla.reconstruct([*explanations, *edited]).reshape(2, len(positions), -1)
    fves = [
        convert_mse_to_fve(mse(predicted, vectors), nla.variance).tolist()
        if nla.variance
        else [None] * len(positions)
        for predicted in reconstructions
    ]
    tokens = nla.tokenizer.decode_all(
        [[token_ids[index]] for index in positions], keep_special=True
    )
    patches = [Patch(nla.layer), *(Patch(nla.layer, positions, rows) for rows in reconstructions)]
    return Steering(
        list(map(SteeringSite, positions, tokens, explanations, edited, *fves)),
        *generate_continuations(nla.base_model, nla.runtime, token_ids, patches, max_new_tokens),
    )


def _check_text_count(name: str, texts: Sequence[str], num_positions: int) -> None:
    if isinstance(texts, str) or len(texts) != num_positions:
        raise InputError(
            f"{name} must be a list with a text for each of the {num_positions} positions"
        )
