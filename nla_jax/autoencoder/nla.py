"""The `NLA` class, the main entry point of the Python API."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float
from numpy.typing import ArrayLike

from nla_jax.autoencoder.continuation import (
    Chat,
    Continuation,
    check_positions,
    generate_continuations,
)
from nla_jax.autoencoder.explanation import Explanation
from nla_jax.autoencoder.metrics import check_variance, check_vectors, compute_variance
from nla_jax.autoencoder.reconstructor import Reconstructor, reconstruct_vectors
from nla_jax.autoencoder.verbalizer import Verbalizer, explain_vectors
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.loading import load_checkpoint
from nla_jax.checkpoints.native import NLACheckpoint
from nla_jax.checkpoints.pytorch.loader import PyTorchSources
from nla_jax.errors import InputError
from nla_jax.inference.activations import extract_activations
from nla_jax.inference.lora_merging import merge_lora_if_safe
from nla_jax.inference.patching import Patch
from nla_jax.inference.sampling import SamplingParams, make_row_seeds
from nla_jax.models.params import Model, is_adapter_or_head
from nla_jax.runtime.config import Runtime, check_runtime_options

ComponentT = TypeVar("ComponentT", Verbalizer, Reconstructor)


class NLA:
    """A verbalizer and a reconstructor for one layer of one base model.

    Weights are loaded on first use, after the arguments have been validated.
    """

    def __init__(self, checkpoint: NLACheckpoint, runtime: Runtime) -> None:
        self.checkpoint = checkpoint
        self.runtime = runtime
        self.description = checkpoint.metadata
        self.tokenizer = checkpoint.config_source.tokenizer
        self.layer = checkpoint.metadata.layer
        self.model_config = checkpoint.config_source.config
        self.width = self.model_config.hidden_size
        self.variance = checkpoint.metadata.variance

    @classmethod
    def load(
        cls,
        path: str | Path | None = None,
        *,
        dtype: str = "auto",
        mesh: Mesh | None = None,
        attention: str = "auto",
        **sources: Any,
    ) -> "NLA":
        """Open a run, a saved NLA, or kitft or EasyNLA checkpoints.

        Args:
            path: A run directory or a saved NLA.
            dtype: The compute dtype.
            mesh: The device mesh. Default: chosen from the devices and the model's size.
            attention: The attention implementation.
            **sources: The fields of `PyTorchSources`, such as the checkpoints `av` and `ar` and
                the location of the `base` model. `base` and `layer` alone give an NLA with no
                components, which can still extract and patch activations.

        Returns:
            The NLA, with no weights loaded yet.

        Raises:
            InputError: If the arguments conflict, or the files are invalid or unsupported.
        """
        check_runtime_options(dtype, attention)
        checkpoint = load_checkpoint(path, PyTorchSources(**sources))
        return cls(checkpoint, Runtime.choose(dtype, mesh, None, attention, checkpoint.num_params))

    def token_ids(self, text: str | Sequence[int]) -> list[int]:
        """Tokenize raw text, with BOS if the model uses one, or validate given token ids."""
        if not len(text):
            raise InputError("the text is empty")
        tokenizer = self.base_model.tokenizer
        ids = tokenizer.encode(text, bos=True) if isinstance(text, str) else list(text)
        if not all(isinstance(id_, int | np.integer) and 0 <= id_ < tokenizer.size for id_ in ids):
            raise InputError(
                f"text must be one string, or token ids from 0 to {tokenizer.size - 1}"
            )
        self.base_model.config.check_length(len(ids), "the text")
        return list(map(int, ids))

    def tokens(self, text: str | Sequence[int]) -> list[str]:
        """Return the decoded token for each row of `activations`."""
        return self.tokenizer.decode_all([[id_] for id_ in self.token_ids(text)], keep_special=True)

    def activations(self, text: str | Sequence[int]) -> Float[np.ndarray, "T D"]:
        """Return the output of the base model's block `layer` at every token."""
        ids = self.token_ids(text)
        return extract_activations(self.base, self.layer, [ids], [range(len(ids))])[0]

    def explain(
        self,
        vectors: ArrayLike,
        temperature: float = 0.0,
        max_new_tokens: int | Sequence[int] | None = None,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | Sequence[int] = 0,
        first_row: int = 0,
        batch_size: int | None = None,
    ) -> list[Explanation]:
        """Generate an explanation for each vector.

        Args:
            vectors: One activation `[D]`, or several `[B, D]`.
            temperature: The sampling temperature; 0 decodes greedily.
            max_new_tokens: One limit, or one per row. Default: the checkpoint's.
            top_k: Sample from this many most probable tokens; 0 disables the filter.
            top_p: The probability mass for nucleus sampling.
            seed: One seed per row, or one seed that is combined with each row's index.
            first_row: The index of the first row, when explaining a dataset in chunks.
            batch_size: The number of rows decoded at once. Default: chosen for the platform.

        Returns:
            The explanations, in row order.

        Raises:
            InputError: If the NLA has no AV, or a vector or an option is invalid.
        """
        self.require("av")
        assert self.description.av is not None
        rows = check_vectors(vectors, self.width)
        sampling = SamplingParams.create(temperature, top_k, top_p)
        seeds = make_row_seeds(seed, len(rows), first_row)
        limits = np.asarray(
            self.description.av.max_new_tokens if max_new_tokens is None else max_new_tokens
        )
        if limits.shape not in ((), (len(rows),)) or (limits < 1).any():
            raise InputError("max_new_tokens must be at least 1: one number, or one for each row")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        total_length = len(self.description.av.prompt_ids) + limits.max(initial=0)
        self.model_config.check_length(total_length, "the prompt with max_new_tokens")
        max_lengths = np.broadcast_to(limits, len(rows)).astype(np.int32)
        return explain_vectors(
            self.verbalizer, self.tokenizer, rows, seeds, max_lengths, sampling, batch_size
        )

    def reconstruct(self, texts: Sequence[str], frozen: bool = False) -> Float[np.ndarray, "B D"]:
        """Predict an activation from each text.

        Args:
            texts: The explanations, which may be empty.
            frozen: Use the AR from before RL.

        Returns:
            One vector per text. Only its direction is meaningful.

        Raises:
            InputError: If the NLA lacks that AR, or `texts` is a single string.
        """
        if isinstance(texts, str):
            raise InputError("texts must be a list of texts, got a single string")
        ar = self.frozen_reconstructor if frozen else self.reconstructor
        return reconstruct_vectors(ar, *ar.encode(self.tokenizer, texts))

    def patch(
        self,
        text: str | Sequence[int],
        vectors: ArrayLike,
        positions: Sequence[int] = (-1,),
        *,
        layer: int | None = None,
        norm_matched: bool = True,
        max_new_tokens: int = 20,
    ) -> Continuation:
        """Continue a text greedily, after replacing some of its activations.

        Args:
            text: Raw text or token ids.
            vectors: One replacement per position.
            positions: Token positions; negative ones count from the end.
            layer: The block whose output is replaced. Default: the NLA's.
            norm_matched: Scale each vector to the norm of the activation that it replaces.
            max_new_tokens: The maximum length of the continuation.

        Returns:
            The continuation, and the logits of its first token.

        Raises:
            InputError: If a vector, a position, `layer` or `max_new_tokens` is invalid.
        """
        base = self.base_model
        ids = self.token_ids(text)
        positions = check_positions(base, ids, positions, max_new_tokens)
        rows = check_vectors(vectors, self.width, zero_allowed=not norm_matched)
        if len(rows) != len(positions):
            raise InputError(f"there are {len(rows)} vectors for {len(positions)} positions")
        layer = self.layer if layer is None else layer
        base.config.check_layer(layer)
        patch = Patch(layer, positions, rows, norm_matched)
        return generate_continuations(base, self.runtime, ids, [patch], max_new_tokens)[0]

    def chat_ids(self, turns: str | Sequence[str]) -> list[int]:
        """Tokenize a message, or alternating user and assistant turns, as a chat prompt."""
        if not isinstance(turns, str) and len(turns) % 2 == 0:
            raise InputError(f"turns must start and end with the user's, got {len(turns)} turns")
        return self.token_ids(self.base_model.tokenizer.encode_chat_prompt(turns, thinking=False))

    def chat(self, turns: str | Sequence[str], max_new_tokens: int = 64) -> Chat:
        """Generate the base model's greedy reply to `turns`, as `chat_ids` encodes them."""
        base = self.base_model
        ids = self.chat_ids(turns)
        check_positions(base, ids, [-1], max_new_tokens)
        [reply] = generate_continuations(
            base, self.runtime, ids, [Patch(self.layer)], max_new_tokens
        )
        return Chat(reply.text, ids + reply.token_ids, len(ids))

    def open_base(self) -> None:
        """Open the base model and set `has_base`, which enables the metrics that require it."""
        self.checkpoint = replace(self.checkpoint, opened_base=self.checkpoint.base)

    def release(self, base: bool = True) -> None:
        """Free the components' weights and, if `base`, the base model's. They reload on use."""
        for name in ("verbalizer", "reconstructor", "frozen_reconstructor"):
            vars(self).pop(name, None)
        if base:
            self.checkpoint.release_base()

    def resolve_variance(
        self, vectors: Float[np.ndarray, "B D"], variance: float | None, source: str = "given"
    ) -> tuple[float, str]:
        """Select the denominator of FVE.

        Args:
            vectors: The evaluated rows. If they have no variance, the NLA's stored one is used.
            variance: An explicit value, which takes precedence.
            source: A description of where `variance` comes from.

        Returns:
            The variance and a description of its source.

        Raises:
            InputError: If `variance` is out of range, or no variance is available.
        """
        check_variance(variance)
        if variance:
            return variance, source
        if sample_variance := compute_variance(vectors):
            return sample_variance, f"the {len(vectors)} rows of this set"
        if not self.variance:
            raise InputError("FVE needs two different vectors, or --variance")
        return self.variance, self.description.variance_source or "stored with the NLA"

    def has(self, component: str) -> bool:
        """Return whether the NLA has `component`: "av", "ar" or "frozen_ar"."""
        return component in self.checkpoint.components

    def require(self, *components: str) -> None:
        """Raise `InputError` unless the NLA has all of `components`."""
        for component in components:
            if not self.has(component):
                raise InputError(
                    f"this operation requires the NLA's {component!r} component, "
                    "which was not given"
                )

    @property
    def base_model(self) -> PretrainedModel:
        """The base model's config, tokenizer and files. The first access opens and checks it."""
        return self.checkpoint.base

    @property
    def has_base(self) -> bool:
        """Whether the base model is available without a download."""
        return self.checkpoint.has_base

    @property
    def version(self) -> str:
        """A digest of the weights and metadata that does not depend on their location."""
        return self.checkpoint.version

    @property
    def trained_on(self) -> frozenset[str]:
        """The digests of the training documents."""
        return self.checkpoint.trained_on

    @property
    def run_directory(self) -> Path | None:
        return self.checkpoint.run_directory

    @property
    def base(self) -> Model:
        return self.base_model.load(self.runtime)

    @cached_property
    def verbalizer(self) -> Verbalizer:
        av = self.load_verbalizer()
        return replace(av, model=merge_lora_if_safe(av.model, fuse=True))

    @cached_property
    def reconstructor(self) -> Reconstructor:
        return _merge_adapters(self.load_reconstructor())

    @cached_property
    def frozen_reconstructor(self) -> Reconstructor:
        return _merge_adapters(self.load_reconstructor("frozen_ar"))

    def load_verbalizer(self, trainable: bool = False) -> Verbalizer:
        """Load the AV without caching it or merging its adapters."""
        self.require("av")
        assert self.description.av is not None
        model = self._load_model("av", self.description.av.lora_scale, trainable)
        return Verbalizer(model, self.description.av)

    def load_reconstructor(self, component: str = "ar", trainable: bool = False) -> Reconstructor:
        """Load "ar" or "frozen_ar" without caching it or merging its adapters."""
        self.require(component)
        assert self.description.ar is not None
        model = self._load_model(component, self.description.ar.lora_scale, trainable)
        return Reconstructor(model, self.layer, self.description.ar)

    def _load_model(self, component: str, lora_scale: float, trainable: bool) -> Model:
        """Load a component. If `trainable` and it has no adapters, every weight is trainable."""
        weights = self.checkpoint.components[component]
        is_full_fine_tuning = trainable and not weights.has_adapters
        dtype = "float32" if is_full_fine_tuning else self.runtime.dtype
        params = weights.load(self.runtime.mesh, dtype)
        trainable_names = [
            name for name in params if is_full_fine_tuning or is_adapter_or_head(name)
        ]
        trainable_params = {name: params.pop(name) for name in trainable_names}
        frozen_params = params if weights.is_full_model else self.base.frozen_params
        return Model(self.model_config, self.runtime, frozen_params, trainable_params, lora_scale)


def _merge_adapters(component: ComponentT) -> ComponentT:
    return replace(component, model=merge_lora_if_safe(component.model))
