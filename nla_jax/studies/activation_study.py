"""The config and the data of studies whose trials are held-out activations."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Self, TypedDict, TypeVar

import numpy as np
from jaxtyping import Float, Int
from pydantic import Field, NonNegativeInt, PositiveInt

from nla_jax.autoencoder.explanation import Explanation
from nla_jax.autoencoder.metrics import convert_mse_to_fve, mse
from nla_jax.autoencoder.nla import NLA
from nla_jax.data.activations import ActivationDataset
from nla_jax.data.decontamination import TrainingDocumentIndex
from nla_jax.data.eval_vectors import read_vectors
from nla_jax.data.extraction import ExtractionConfig
from nla_jax.errors import InputError
from nla_jax.reporting.statistics import sample_negative_indices
from nla_jax.storage.hashing import compute_digest
from nla_jax.studies import eval_data
from nla_jax.studies.base import (
    ExplanationConfig,
    Job,
    Record,
    RowT,
    Study,
    get_nla_version,
    make_rng,
)
from nla_jax.studies.model_pool import check_same_activation_space

NUM_CONTEXT_CHARACTERS = 300


class CorpusConfig(ExplanationConfig):
    """Which activations to extract from a corpus."""

    corpus: str | None = None
    documents: PositiveInt = 200
    positions_per_document: PositiveInt = 5
    min_position: NonNegativeInt = 50
    max_tokens: PositiveInt = 256

    @property
    def extraction(self) -> ExtractionConfig:
        return ExtractionConfig(**self.model_dump(include=set(ExtractionConfig.model_fields)))


class ActivationConfig(CorpusConfig):
    """Without `corpus` and `vectors`, the held-out rows of the first NLA's run are used."""

    vectors: str | None = None
    variance: Annotated[float, Field(gt=0, le=1)] | None = None  # None: that of the whole set


class ActivationTrial(TypedDict):
    doc_id: str
    context: str  # the end of the text, up to the activation's token
    variance: float


@dataclass(frozen=True)
class EvalSet:
    """Evaluation activations. `variance` is that of all rows, regardless of any limit."""

    vectors: Float[np.ndarray, "B D"]
    documents: list[str]
    contexts: list[str] | None
    variance: float

    @classmethod
    def from_dataset(cls, nla: NLA, dataset: ActivationDataset, variance: float | None) -> Self:
        document_ids = dataset.documents or list(map(str, range(len(dataset.vectors))))
        variance, _ = nla.resolve_variance(dataset.vectors, variance)
        return cls(dataset.vectors, document_ids, dataset.contexts, variance)

    def require_contexts(self) -> list[str]:
        if self.contexts is None:
            raise InputError(
                "this study needs the source texts of the vectors; set corpus, or set vectors "
                "to a parquet file"
            )
        return self.contexts

    def sample_control_indices(self, seed: int) -> Int[np.ndarray, " B"]:
        """Pair each row with another, from a different document where possible."""
        if len(self.vectors) < 2:
            raise InputError(f"this study's control needs at least 2 rows, got {len(self.vectors)}")
        document_indices = np.unique(self.documents, return_inverse=True)[1]
        return sample_negative_indices(document_indices, make_rng(seed))

    def compute_fves(
        self, predictions: Float[np.ndarray, "R D"], indices: Sequence[int]
    ) -> list[float]:
        """Return the FVE of each prediction against the vector at the corresponding index."""
        errors = mse(predictions, self.vectors[list(indices)])
        return convert_mse_to_fve(errors, self.variance).tolist()

    def make_job(
        self,
        nlas: Sequence[NLA],
        run: Callable[[Sequence[int]], Sequence[Record]],
        *other_inputs: object,
    ) -> Job:
        """Create a job with one trial per vector.

        Args:
            nlas: The NLAs that the rows depend on.
            run: See `Job.run`.
            *other_inputs: Further values for the job's version digest.

        Returns:
            A job whose trials are `ActivationTrial`s.
        """
        contexts = self.contexts or [""] * len(self.vectors)
        trials = [
            ActivationTrial(
                doc_id=doc_id, context=context[-NUM_CONTEXT_CHARACTERS:], variance=self.variance
            )
            for doc_id, context in zip(self.documents, contexts, strict=True)
        ]
        versions = map(get_nla_version, nlas)
        return Job(compute_digest(*versions, self.vectors.tobytes(), *other_inputs), trials, run)


CorpusConfigT = TypeVar("CorpusConfigT", bound=CorpusConfig)


class ActivationStudy(Study[CorpusConfigT, RowT]):
    """A study with one trial per activation, which it explains greedily."""

    trials_per_chunk: ClassVar = 128

    def explain(self, nla: NLA, vectors: Float[np.ndarray, "B D"]) -> list[Explanation]:
        return nla.explain(vectors, 0.0, self.config.explanation_tokens)


def load_eval_set(config: ActivationConfig, nlas: Sequence[NLA], cache_directory: Path) -> EvalSet:
    """Extract or read the activations that `config` selects.

    Args:
        config: Names a corpus, a vector file, or neither.
        nlas: Their training documents are excluded. The first provides the base model.
        cache_directory: Stores extracted activations.

    Returns:
        The activations, interleaved by document.

    Raises:
        InputError: The settings conflict, the NLAs read different spaces, or no row remains.
    """
    check_same_activation_space(nlas)
    if config.corpus and config.vectors:
        raise InputError("set corpus or vectors, not both")
    nla = nlas[0]
    trained = TrainingDocumentIndex.from_nlas(nlas)
    if config.corpus:
        documents, _ = eval_data.split_documents(
            config.corpus, trained, config.documents, 0, config.seed
        )
        [positions] = eval_data.select_positions(
            [nla], documents, config.extraction, config.seed, config.corpus
        )
        dataset = eval_data.extract_cached(nla, positions, cache_directory)
        return EvalSet.from_dataset(nla, eval_data.interleave_documents(dataset), config.variance)

    explicit = config.model_dump(exclude_unset=True)
    if corpus_keys := explicit.keys() & {"min_position", "max_tokens"}:
        raise InputError(
            f"{min(corpus_keys)} applies only to a corpus; stored vectors have fixed positions"
        )
    if config.vectors:
        path = Path(config.vectors)
        dataset = read_vectors(nla, path, with_contexts=True)
    else:
        path = require_run_directory(nla) / "data/heldout.parquet"
        dataset = _select_test_rows(nla, read_vectors(nla, path, with_contexts=True))
    dataset = eval_data.interleave_documents(
        trained.drop_trained_rows(dataset, path),
        explicit.get("documents", math.inf),
        explicit.get("positions_per_document", math.inf),
    )
    return EvalSet.from_dataset(nla, dataset, config.variance)


def require_run_directory(nla: NLA) -> Path:
    if not nla.run_directory:
        raise InputError("this NLA has no run with held-out rows; give --set corpus=PATH")
    return nla.run_directory


def _select_test_rows(nla: NLA, heldout: ActivationDataset) -> ActivationDataset:
    """Keep the documents of the run's final evaluation. The others selected its checkpoint."""
    path = require_run_directory(nla) / "eval_rows.jsonl"
    if not path.exists():
        raise InputError(f"{path.parent} has not been evaluated; give --set corpus=PATH")
    test_ids = {json.loads(line)["doc_id"] for line in path.read_bytes().splitlines()}
    return heldout.take(
        [index for index, doc_id in enumerate(heldout.documents or ()) if doc_id in test_ids]
    )
