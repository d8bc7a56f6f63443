"""Validation during RL, which detects explanations that only the co-trained AR can read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from nla_jax.arithmetic import ceil_divide
from nla_jax.autoencoder.metrics import fve
from nla_jax.autoencoder.reconstructor import Reconstructor, reconstruct_vectors
from nla_jax.autoencoder.verbalizer import Verbalizer, explain_vectors
from nla_jax.data.activations import ActivationDataset
from nla_jax.errors import InputError, PreemptionError
from nla_jax.evaluation.likelihood import compute_base_nll
from nla_jax.evaluation.llm_judge import judge_explanations
from nla_jax.inference.sampling import SamplingParams, make_row_seeds
from nla_jax.llm.client import LLMClient
from nla_jax.progress import logger
from nla_jax.runtime import distributed
from nla_jax.training.context import TrainingContext
from nla_jax.training.heldout import load_heldout_rows
from nla_jax.training.trainer import MetricValues

SELECTION_METRIC = "validation/fve_frozen_ar"
NUM_SAMPLES = 8
JUDGE_TIMEOUT_SECONDS = 600  # For all API calls of one validation.


@dataclass(frozen=True)
class RLValidator:
    """Explains a fixed validation set greedily, and scores the explanations.

    Attributes:
        context: The run.
        dataset: The validation rows.
        variance: The denominator of FVE.
        judge: The client of `rl.judge`, if that is set.
        keep_base_loaded: If false, the base model is released after each validation.
    """

    context: TrainingContext
    dataset: ActivationDataset
    variance: float
    judge: LLMClient | None
    keep_base_loaded: bool

    @classmethod
    def create(cls, context: TrainingContext, keep_base_loaded: bool) -> Self | None:
        """Return the validator of a run, or None if the run has no validation set."""
        dataset, variance = load_heldout_rows(context, validation=True)
        if not dataset or not variance:
            return None
        judge = None
        if judge_config := context.config.rl.judge:
            judge = LLMClient(judge_config, context.runtime, timeout_seconds=JUDGE_TIMEOUT_SECONDS)
        return cls(context, dataset, variance, judge, keep_base_loaded)

    def __call__(self, av: Verbalizer, ar: Reconstructor, frozen_ar: Reconstructor) -> MetricValues:
        """Run one validation. This is collective.

        Args:
            av: The current policy.
            ar: The AR that trains with it.
            frozen_ar: The AR as SFT left it.

        Returns:
            The metrics under `validation/`, and the judge's under `judge/`.
        """
        context = self.context
        vectors = self.dataset.vectors
        seeds = make_row_seeds(0, len(vectors))
        max_lengths = np.full(len(vectors), av.metadata.max_new_tokens, np.int32)
        explanations = explain_vectors(
            av, context.tokenizer, vectors, seeds, max_lengths, SamplingParams.create(0.0)
        )
        texts = [explanation.text for explanation in explanations]
        is_closed = [explanation.closed for explanation in explanations]
        lengths = [len(explanation.token_ids) for explanation in explanations]
        prompts = ar.encode(context.tokenizer, texts)
        nlls = compute_base_nll(
            context.base_model, context.runtime, [text or " " for text in texts], skip=1
        )
        if not self.keep_base_loaded:
            context.release_base_model()
        metrics: dict[str, float | str] = {
            "fve": fve(reconstruct_vectors(ar, *prompts), vectors, self.variance),
            "fve_frozen_ar": fve(reconstruct_vectors(frozen_ar, *prompts), vectors, self.variance),
            "base_nll": float(np.ma.masked_invalid(nlls).mean()),
            "length": float(np.mean(lengths)),
            "repetition": float(np.mean([compute_repetition_rate(text) for text in texts])),
            "closed_rate": float(np.mean(is_closed)),
            "samples": "\n\n----\n\n".join(texts[:: ceil_divide(len(texts), NUM_SAMPLES)]),
        }
        metrics = {f"validation/{name}": value for name, value in metrics.items()}
        return metrics | self._run_judge(texts, is_closed)

    def _run_judge(self, texts: Sequence[str], is_closed: Sequence[bool]) -> dict[str, float]:
        """Rate the closed explanations. A failure skips this validation's ratings, not the run."""
        judge = self.judge
        if judge is None:
            return {}
        indices = np.flatnonzero(is_closed).tolist()
        rows = self.dataset.take(indices)

        def request_ratings() -> dict[str, float | None]:
            closed_texts = [texts[index] for index in indices]
            return judge_explanations(judge, closed_texts, rows.contexts, rows.documents)

        try:
            if judge.config.kind == "local":
                ratings = request_ratings()
            else:
                ratings = distributed.run_on_main_process(request_ratings)
        except InputError as error:
            logger.warning(f"the judge failed, so this validation has no ratings: {error}")
            return {}
        except PreemptionError:  # The training loop saves a checkpoint and then stops.
            return {}
        finally:
            judge.release()
        return {f"judge/{name}": value for name, value in ratings.items() if value is not None}


def compute_repetition_rate(text: str) -> float:
    """Return the fraction of the word bigrams in `text` that repeat an earlier one."""
    bigrams = list(pairwise(text.lower().split()))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0
