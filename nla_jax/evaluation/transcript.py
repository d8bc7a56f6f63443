"""Per-token explanations of a text, and scores for given explanations."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from nla_jax.autoencoder.explanation import remove_paragraph, split_paragraphs
from nla_jax.autoencoder.metrics import check_vectors, mse
from nla_jax.autoencoder.nla import NLA
from nla_jax.errors import InputError
from nla_jax.evaluation.ablations import MAX_PARAGRAPHS
from nla_jax.evaluation.round_trip import (
    ROWS_PER_CHUNK,
    DecodingConfig,
    Row,
    compute_row_fve,
    run_round_trips,
)
from nla_jax.progress import make_progress_bar
from nla_jax.reporting.html import render_notebook_frame, render_page
from nla_jax.storage.files import check_output, write_text


@dataclass(frozen=True)
class Transcript:
    """The state of the token page. The field names are its JSON keys.

    Attributes:
        about: Metadata of the NLA.
        tokens: The text of each token.
        rows: `rows[i]` explains `tokens[i]`. The last tokens may have no row.
    """

    about: Row
    tokens: list[str]
    rows: list[Row]

    @classmethod
    def from_nla(
        cls,
        nla: NLA,
        tokens: Sequence[str] = (),
        vectors: ArrayLike = (),
        rows: Sequence[Row] = (),
    ) -> Self:
        """Build a transcript. If the NLA has an AR, each row gets its paragraph ablations.

        Args:
            nla: The NLA that produced `rows`.
            tokens: The text of each token.
            vectors: The activation of each row.
            rows: The output of `run_round_trips`.

        Returns:
            The transcript.
        """
        rows = list(rows)
        if nla.has("ar") and rows:
            targets = np.asarray(vectors)
            with make_progress_bar("paragraphs", len(rows)) as progress:
                for start in range(0, len(rows), ROWS_PER_CHUNK):
                    chunk = slice(start, start + ROWS_PER_CHUNK)
                    rows[chunk] = _add_paragraph_scores(nla, targets[chunk], rows[chunk])
                    progress.update(len(rows[chunk]))
        about = {
            "model": Path(nla.description.base_model or "").name,
            "layer": nla.layer,
            "variance": nla.variance,
            "scores": nla.has("ar"),
            "approximate": nla.description.approximate,
        }
        return cls(about, list(tokens), rows)

    def html(self, limits: Row | None = None) -> str:
        """Render the page. With a server's `limits`, it includes the controls that call it."""
        return render_page("viewer.html", state=vars(self) | {"limits": limits})

    def save(self, path: str | Path) -> None:
        """Write the offline page to `path`."""
        check_output(Path(path))
        write_text(Path(path), self.html())

    def _repr_html_(self) -> str:
        return render_notebook_frame(self.html())


def read(nla: NLA, text: str | Sequence[int]) -> Transcript:
    """Explain every token of a text greedily, and score the explanations.

    Args:
        nla: An NLA with an AV and its base model.
        text: A string, or token ids.

    Returns:
        A transcript with a row for each token.
    """
    nla.require("av")
    vectors = nla.activations(text)
    with run_round_trips(nla, vectors, DecodingConfig(), nla.variance) as rows:
        return Transcript.from_nla(nla, nla.tokens(text), vectors, rows)


def score(
    nla: NLA, vectors: ArrayLike, texts: Sequence[str], by_paragraph: bool = False
) -> list[Row]:
    """Score each text as the explanation of its vector.

    Args:
        nla: An NLA with an AR.
        vectors: The activations, `[B, D]`.
        texts: One explanation for each vector. It may be empty.
        by_paragraph: Whether to add `paragraphs`, with the scores of the text without each.

    Returns:
        Rows with `explanation`, `mse` and `fve`, which is None if the NLA stores no variance.

    Raises:
        InputError: If a vector is invalid, or the lengths differ.
    """
    targets = check_vectors(vectors, nla.width)
    if isinstance(texts, str) or len(texts) != len(targets):
        raise InputError(f"give a list with a text for each of the {len(targets)} vectors")
    scores = _score_texts(nla, targets, texts)
    rows = [{"explanation": text, **row} for text, row in zip(texts, scores, strict=True)]
    return _add_paragraph_scores(nla, targets, rows) if by_paragraph else rows


def _score_texts(nla: NLA, vectors: Float[np.ndarray, "B D"], texts: Sequence[str]) -> list[Row]:
    errors = mse(nla.reconstruct(texts), vectors).tolist()
    return [{"mse": error, "fve": compute_row_fve(error, nla.variance)} for error in errors]


def _add_paragraph_scores(
    nla: NLA, vectors: Float[np.ndarray, "B D"], rows: Sequence[Row]
) -> list[Row]:
    """Add each of a row's first paragraphs, with the scores of the explanation without it."""
    paragraphs = [split_paragraphs(row["explanation"])[:MAX_PARAGRAPHS] for row in rows]
    ablations = [
        (row, index) for row, texts in enumerate(paragraphs) for index in range(len(texts))
    ]
    ablated_texts = [remove_paragraph(rows[row]["explanation"], index) for row, index in ablations]
    scores = iter(_score_texts(nla, vectors[[row for row, _ in ablations]], ablated_texts))
    return [
        row | {"paragraphs": [{"text": text, "without": next(scores)} for text in texts]}
        for row, texts in zip(rows, paragraphs, strict=True)
    ]
