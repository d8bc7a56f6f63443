"""Selection of words that describe an activation beyond its last token, by ridge regression.

A word's score has two terms: how strongly the vector predicts that the word is in the context,
which keeps the list plausible, and how much of the vector the word's presence would explain.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from nla_jax.arithmetic import ceil_divide
from nla_jax.autoencoder.metrics import normalize_rows
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer

CONTEXT_CHARACTERS = 400
DISTANCE_DECAY = 0.95  # of a word's weight, for each token that follows it
MAX_VOCABULARY_SIZE = 8192
MAX_WORD_FREQUENCY = 1e-3  # more frequent words carry little topic information
RIDGE_PENALTY = 10.0  # relative to the mean squared norm of an input row
PURSUIT_STEP_SIZE = 0.7  # the fraction of a selected word's projection removed from the residual
MAX_CALIBRATION_ROWS = 2048

EmbedFunction = Callable[[Sequence[int]], Float[np.ndarray, "B D"]]


@dataclass(frozen=True)
class CenteredLinearMap:
    """The map `(x - mean) @ matrix`."""

    mean: Float[np.ndarray, " D"]
    matrix: Float[np.ndarray, "D D"]

    @classmethod
    def fit_ridge(cls, inputs: Float[np.ndarray, "B D"], targets: Float[np.ndarray, "B D"]) -> Self:
        centered = inputs - inputs.mean(0)
        gram = (centered.T @ centered).astype(np.float64)
        gram += (RIDGE_PENALTY * gram.trace() / len(inputs) + 1e-12) * np.eye(len(gram))
        return cls(inputs.mean(0), np.linalg.solve(gram, centered.T @ targets).astype(np.float32))

    @classmethod
    def fit_whitening(cls, inputs: Float[np.ndarray, "B D"]) -> Self:
        eigenvalues, eigenvectors = np.linalg.eigh(np.cov(inputs.T))
        scales = np.sqrt(np.abs(eigenvalues) + 0.01 * eigenvalues.mean())
        return cls(inputs.mean(0), (eigenvectors / scales).astype(np.float32))

    def __call__(self, inputs: Float[np.ndarray, "B D"]) -> Float[np.ndarray, "B D"]:
        return (inputs - self.mean) @ self.matrix


@dataclass(frozen=True)
class TopicModel:
    """Linear maps between activations and the words of their contexts.

    Attributes:
        word_ids: The token ids of the W candidate words.
        embed: Gives whitened, unit-norm token embeddings.
        mean: The mean normalized activation.
        last_token_map: Predicts a centered activation from its last token's embedding.
        presence_weights: Predict from the residual whether each word is in the context.
        effect_directions: The change of the residual when each word is in the context.
    """

    word_ids: Int[np.ndarray, " W"]
    embed: EmbedFunction
    mean: Float[np.ndarray, " D"]
    last_token_map: CenteredLinearMap
    presence_weights: Float[np.ndarray, "W D"]
    effect_directions: Float[np.ndarray, "W D"]

    @classmethod
    def fit(
        cls,
        tokenizer: Tokenizer,
        embed: EmbedFunction,
        vectors: Float[np.ndarray, "B D"],
        texts: Sequence[str],
        document_ids: Sequence[str],
    ) -> Self | None:
        """Fit the three regressions.

        Args:
            tokenizer: The base model's tokenizer.
            embed: Looks up the base model's token embeddings.
            vectors: Activations.
            texts: Their contexts, of which the last `CONTEXT_CHARACTERS` are used.
            document_ids: Each row's document.

        Returns:
            The model, or None if the texts have fewer than two candidate words.
        """
        texts = [text[-CONTEXT_CHARACTERS:] or " " for text in texts]
        word_ids = _build_vocabulary(tokenizer, texts, document_ids)
        if len(word_ids) < 2:
            return None
        contexts = tokenizer.encode_all(texts)
        last_tokens = [context[-1] for context in contexts]
        whiten = CenteredLinearMap.fit_whitening(embed(sorted({*word_ids, *last_tokens})))

        def embed_whitened(token_ids: Sequence[int]) -> Float[np.ndarray, "B D"]:
            return _scale_to_unit_norm(whiten(embed(token_ids)))

        word_embeddings = embed_whitened(word_ids)
        last_embeddings = embed_whitened(last_tokens)
        targets = normalize_rows(vectors).astype(np.float32)
        mean = targets.mean(0)
        last_token_map = CenteredLinearMap.fit_ridge(last_embeddings, targets - mean)
        residuals = targets - mean - last_token_map(last_embeddings)
        bags = _scale_to_unit_norm(_build_bags_of_words(contexts, word_ids) @ word_embeddings)
        presence = word_embeddings @ CenteredLinearMap.fit_ridge(residuals, bags).matrix.T
        effects = word_embeddings @ CenteredLinearMap.fit_ridge(bags, residuals).matrix
        effects = _scale_to_unit_norm(effects)
        # Give both terms of the score the same standard deviation.
        sample = residuals[:: ceil_divide(len(residuals), MAX_CALIBRATION_ROWS)]
        presence *= (sample @ effects.T).std() / max((sample @ presence.T).std(), 1e-12)
        return cls(np.array(word_ids), embed_whitened, mean, last_token_map, presence, effects)

    def select_words(
        self, vectors: Float[np.ndarray, "B D"], last_tokens: Sequence[int], num_words: int
    ) -> list[list[int]]:
        """Select `num_words` token ids for each vector by matching pursuit, the best first."""
        residuals = normalize_rows(vectors).astype(np.float32) - self.mean
        residuals -= self.last_token_map(self.embed(last_tokens))
        presence_scores = residuals @ self.presence_weights.T
        rows = np.arange(len(residuals))
        selected = []
        for _ in range(min(num_words, len(self.word_ids))):
            projections = residuals @ self.effect_directions.T
            best = (presence_scores + projections).argmax(1)
            step = PURSUIT_STEP_SIZE * projections[rows, best][:, None]
            residuals -= step * self.effect_directions[best]
            presence_scores[rows, best] = -np.inf
            selected.append(self.word_ids[best])
        return np.transpose(selected).tolist()


def _build_vocabulary(
    tokenizer: Tokenizer, texts: Sequence[str], document_ids: Sequence[str]
) -> list[int]:
    """Return the ids of infrequent one-token words that occur in more than one document."""
    context_counts: Counter[str] = Counter()
    documents_by_word: dict[str, set[str]] = defaultdict(set)
    for text, document_id in zip(texts, document_ids, strict=True):
        for word in set(re.findall(r" [^\W\d_]{3,}(?=[ ,.;:!?\n])", text)):
            context_counts[word] += 1
            documents_by_word[word].add(document_id)
    median_count = np.median([0, *context_counts.values()])
    max_count = max(MAX_WORD_FREQUENCY * context_counts.total(), median_count)
    words = [
        word
        for word, count in context_counts.items()
        if count <= max_count and len(documents_by_word[word]) > 1
    ]
    words.sort(key=lambda word: (-len(documents_by_word[word]), word))
    return [ids[0] for ids in tokenizer.encode_all(words) if len(ids) == 1][:MAX_VOCABULARY_SIZE]


def _build_bags_of_words(
    contexts: Sequence[list[int]], word_ids: Sequence[int]
) -> sparse.csr_array:
    """Return each word's distance-decayed count in each context, excluding the last token."""
    columns = {token: column for column, token in enumerate(word_ids)}
    entries = [
        (DISTANCE_DECAY**distance, row, columns[token])
        for row, context in enumerate(contexts)
        for distance, token in enumerate(reversed(context[:-1]))
        if token in columns
    ]
    weights, *indices = np.reshape(entries, (-1, 3)).T
    shape = (len(contexts), len(word_ids))
    return sparse.csr_array((weights, np.array(indices, int)), shape, np.float32)


def _scale_to_unit_norm(rows: Float[np.ndarray, "B D"]) -> Float[np.ndarray, "B D"]:
    return rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + 1e-12)
