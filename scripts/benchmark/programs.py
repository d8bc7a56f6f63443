"""The programs that the commands run, with abstract arguments of a recipe's real sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nla_jax.autoencoder.reconstructor import ARPrompts, Reconstructor
from nla_jax.autoencoder.verbalizer import Verbalizer, explain_step
from nla_jax.checkpoints.metadata import Injection, ReconstructorMetadata, VerbalizerMetadata
from nla_jax.gcg.config import SearchConfig
from nla_jax.gcg.losses import NLLLoss, ReconstructionLoss, TokenBatch
from nla_jax.gcg.search import Searcher, run_search
from nla_jax.gcg.token_filter import TokenFilter
from nla_jax.inference.activations import extraction_step
from nla_jax.inference.batching import round_to_bucket
from nla_jax.inference.packing import PackedBatch
from nla_jax.inference.sampling import SamplingParams, make_row_seeds
from nla_jax.models.config import ModelConfig
from nla_jax.models.lora import merge_lora
from nla_jax.models.params import (
    VALUE_HEAD,
    LayerSelection,
    Model,
    get_param_shapes,
    get_param_sharding,
    is_matmul_weight,
)
from nla_jax.models.sequence_packing import PackingShape
from nla_jax.models.transformer import should_share_prefix
from nla_jax.planning.cost_model import ComponentSpec, CostModel
from nla_jax.planning.hardware import Hardware
from nla_jax.planning.model_presets import get_model_config
from nla_jax.runtime.config import Runtime
from nla_jax.runtime.platform import JitFunction
from nla_jax.runtime.sharding import count_shards, get_platform, make_sharding
from nla_jax.training.config import TrainingConfig, load_config
from nla_jax.training.grpo.ar_prompts import ARPromptBuilder
from nla_jax.training.grpo.step import GRPOBatch, GRPOFrozenInputs, GRPOState, grpo_step
from nla_jax.training.optimizer import OPTIMIZER, TrainState
from nla_jax.training.planner import PromptLengths, plan_parallelism
from nla_jax.training.sft import ARBatch, AVBatch, sft_step

PROMPTS = PromptLengths()
NUM_TAG_STATES = 28
LEARNING_RATE = 1e-4


class Program(NamedTuple):
    function: JitFunction
    arguments: tuple[Any, ...]
    platform: str
    values: Mapping[int, np.ndarray]  # by `id`, of the arguments that decide the work done

    def trace(self) -> Any:
        return self.function.get_jitted(self.platform).trace(*self.arguments)

    def make_arguments(self) -> tuple[Any, ...]:
        """Create real arguments on the devices, with random weights and vectors."""

        def make_array(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, jax.ShapeDtypeStruct):
                return leaf
            if id(leaf) in self.values:
                return jax.device_put(self.values[id(leaf)], leaf.sharding)
            name, is_float = jax.tree_util.keystr(path), jnp.issubdtype(leaf.dtype, jnp.floating)
            if not is_float or "moments" in name or "norm" in name:
                value = is_float and "moments" not in name
                return jnp.full(leaf.shape, value, leaf.dtype, device=leaf.sharding)
            fill = jax.jit(_make_random_array, static_argnums=(0, 1), out_shardings=leaf.sharding)
            return fill(leaf.shape, leaf.dtype)

        return jax.tree.map_with_path(make_array, self.arguments)


def _make_random_array(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """All layers of a stack are equal, which does not change their cost."""
    values = 0.02 * jax.random.normal(jax.random.key(0, impl="rbg"), shape[-2:])
    return jnp.broadcast_to(values.astype(dtype), shape)


def plan_stage(
    recipe: str, topology: str, stage: str, *overrides: str
) -> tuple[TrainingConfig, CostModel]:
    config = load_config(Path(recipe), overrides)
    plan = plan_parallelism(
        config, get_model_config(config.model), Hardware.from_topology(topology)
    )
    return config, plan.stages[stage]


@dataclass(frozen=True)
class ProgramBuilder:
    """Builds the programs of one recipe on one runtime, whose mesh needs no real devices."""

    config: TrainingConfig
    runtime: Runtime
    _values: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def for_stage(cls, config: TrainingConfig, costs: CostModel, mesh: Any) -> "ProgramBuilder":
        rematerialize = bool(costs.microbatches.rematerialize)
        dtype, gather = costs.workload.dtype, costs.gather_to_sample
        return cls(config, Runtime(mesh, dtype, rematerialize, config.attention, gather))

    @cached_property
    def model_config(self) -> ModelConfig:
        return get_model_config(self.config.model)

    def build_explain(self, num_rows: int, max_new_tokens: int) -> Program:
        av = self._make_av(self._make_merged_model(fuse=True))
        sampling = jax.tree.map(
            lambda x: self._make_value(x, x.dtype.name), SamplingParams.create(1.0)
        )
        lengths = self._make_lengths(np.full(num_rows, max_new_tokens))
        rows = (self._make_vectors(num_rows), self._make_seeds(num_rows), lengths)
        arguments = (av, round_to_bucket(max_new_tokens), num_rows, sampling, *rows)
        return self._make_program(explain_step, *arguments)

    def build_extraction(self, num_rows: int, length: int, num_positions: int) -> Program:
        tokens, model = self._make_tokens(num_rows, length), self._make_merged_model()
        positions = self._make_value(np.indices(tokens.shape)[1], axes=("batch",))
        batch = PackedBatch(tokens, positions, self._make_rows(num_rows, num_positions))
        return self._make_program(extraction_step, model, self.config.layer, batch)

    def build_search(self, num_searches: int, length: int) -> Program:
        """Search with a fully fine-tuned AV and AR, as kitft released them."""
        size, hidden_size = self.model_config.vocab_size, self.model_config.hidden_size
        selection = LayerSelection(self.config.get_layer(self.model_config) + 1, False, False)
        ar_model = self._make_merged_model(selection)
        head = self._make_params({VALUE_HEAD: (hidden_size, hidden_size)})
        ar = self._make_ar(ar_model.with_trainable_params(head))
        edges, merges = self._make_array(size, 8, 2), self._make_array(2 * size, dtype="uint32")
        flags = self._make_value(np.ones(size), "bool")
        template = map(self._make_array, (PROMPTS.ar_prefix, PROMPTS.ar_suffix))
        searcher = Searcher(
            ReconstructionLoss(
                ar, next(template), next(template), self._make_value(0.5, "float32")
            ),
            NLLLoss(self._make_av(self._make_merged_model(fuse=True))),
            TokenFilter(flags, edges, edges, merges, self._make_array(2 * size)),
            SearchConfig(),
        )
        lengths, vectors = (
            self._make_lengths(np.full(num_searches, length)),
            self._make_vectors(num_searches),
        )
        texts = TokenBatch(self._make_tokens(num_searches, length), lengths, vectors)
        betas = self._make_value(np.full(num_searches, 0.01), "float32", ("batch",))
        return self._make_program(
            run_search, searcher, texts, betas, self._make_seeds(num_searches)
        )

    def build_sft(self, costs: CostModel, lengths: np.ndarray) -> tuple[Program, PackingShape]:
        """Build the SFT step for batches with these response or explanation `lengths`."""
        [component], plan, mesh = costs.workload.components, costs.microbatches, self.runtime.mesh
        model, size = self.make_adapted_model(component), plan.padded_batch_size
        is_av = costs.workload.stage == "av_sft"
        lengths = lengths + (0 if is_av else PROMPTS.ar_suffix)
        num_extra = PROMPTS.av_suffix - 1
        if not is_av:
            num_extra = (
                0 if should_share_prefix(model, PROMPTS.ar_prefix, size) else PROMPTS.ar_prefix
            )
        by_shard = np.resize(lengths + num_extra, size).reshape(1, count_shards(mesh, "batch"), -1)
        packing = plan.fit_packing_shape(mesh, by_shard, int(by_shard.max()))
        vectors = self._make_vectors(size)
        rows = (
            self._make_tokens(size, lengths.max()),
            self._make_lengths(np.resize(lengths, size)),
        )
        inputs: tuple[Any, ...] = (self._make_av(model), AVBatch(vectors, *rows, packing))
        if not is_av:
            prompts = ARPrompts(self._make_array(PROMPTS.ar_prefix), *rows)
            inputs = (self._make_ar(model), ARBatch(vectors, prompts, packing))
        state = self._make_state(component)
        return self._make_step(
            sft_step, state, *inputs, self._make_value(LEARNING_RATE, "float32")
        ), packing

    def build_grpo(self, costs: CostModel, lengths: np.ndarray) -> Program:
        """Build the GRPO step whose rollouts end at `lengths`."""
        (av, ar), plan, dtype = costs.workload.components, costs.microbatches, self.runtime.dtype
        size, num_prompts = self.model_config.vocab_size, plan.padded_batch_size
        flags, ids = self._make_array(size, dtype="bool"), self._make_value(np.arange(size))
        prompt_builder = ARPromptBuilder(
            self._make_array(NUM_TAG_STATES, size, dtype="int8"),
            *(flags, flags, flags),
            *(ids, ids, ids, ids, ids),
            # The builder moves the prefix's last token into each row.
            *map(self._make_array, (PROMPTS.ar_prefix + 1, PROMPTS.ar_suffix - 1)),
        )
        reference = self.make_adapted_model(av).with_trainable_params(
            self._make_params(
                av.trainable_shapes, lambda x: dtype if is_matmul_weight(x) else "float32"
            )
        )
        reconstructor = self._make_ar(self.make_adapted_model(ar))
        frozen = GRPOFrozenInputs.create(
            self._make_av(reference), reconstructor, prompt_builder, self.config.rl, plan
        )
        num_rollouts = num_prompts * self.config.rl.group_size
        rows = (
            self._make_seeds(num_rollouts),
            self._make_lengths(np.resize(lengths, num_rollouts)),
        )
        batch = GRPOBatch(self._make_vectors(num_prompts), *rows)
        state = GRPOState(self._make_state(av), self._make_state(ar))
        return self._make_step(
            grpo_step, state, frozen, batch, self._make_value([LEARNING_RATE] * 2, "float32")
        )

    def _make_program(self, function: JitFunction, *arguments: Any) -> Program:
        return Program(function, arguments, get_platform(self.runtime.mesh), self._values)

    def _make_step(self, step: Callable[..., Any], state: Any, *inputs: Any) -> Program:
        shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
        function = JitFunction(
            step, donate_argnums=0, out_shardings=(shardings, None), keep_unused=True
        )
        return self._make_program(function, state, *inputs)

    def _make_array(self, *shape: int, dtype: str = "int32", axes: tuple[str, ...] = ()) -> Any:
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=make_sharding(self.runtime.mesh, shape, axes)
        )

    def _make_value(self, value: Any, dtype: str = "int32", axes: tuple[str, ...] = ()) -> Any:
        array = self._make_array(*np.shape(value), dtype=dtype, axes=axes)
        self._values[id(array)] = np.asarray(value, dtype)
        return array

    def _make_lengths(self, lengths: np.ndarray) -> Any:
        return self._make_value(lengths, axes=("batch",))

    def _make_tokens(self, num_rows: int, length: int) -> Any:
        tokens = np.random.default_rng(0).integers(2, 1000, (num_rows, length))
        return self._make_value(tokens, axes=("batch",))

    def _make_rows(self, *shape: int, dtype: str = "int32") -> Any:
        return self._make_array(*shape, dtype=dtype, axes=("batch",))

    def _make_vectors(self, num_rows: int) -> Any:
        return self._make_rows(num_rows, self.model_config.hidden_size, dtype="float32")

    def _make_seeds(self, num_rows: int) -> Any:
        return self._make_value(make_row_seeds(0, num_rows), "uint32", ("batch",))

    def _make_params(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        get_dtype: Callable[[str], str] = lambda _: "float32",
    ) -> dict[str, Any]:
        mesh = self.runtime.mesh
        return {
            name: jax.ShapeDtypeStruct(
                x, get_dtype(name), sharding=get_param_sharding(mesh, name, x)
            )
            for name, x in shapes.items()
        }

    @cached_property
    def _base_params(self) -> dict[str, Any]:
        return self._make_params(get_param_shapes(self.model_config), lambda _: self.runtime.dtype)

    def make_adapted_model(self, component: ComponentSpec) -> Model:
        frozen_params = {} if component.is_fully_trained else self._base_params
        return Model(self.model_config, self.runtime, frozen_params)

    def _make_merged_model(
        self, selection: LayerSelection | None = None, fuse: bool = False
    ) -> Model:
        dtype, shapes = self.runtime.dtype, get_param_shapes(self.model_config, selection)
        model = Model(self.model_config, self.runtime, self._make_params(shapes, lambda _: dtype))
        merged = jax.eval_shape(lambda x: merge_lora(x, dtype, fuse), model).frozen_params
        shapes = {name: value.shape for name, value in merged.items()}
        return replace(model, frozen_params=self._make_params(shapes, lambda _: dtype))

    def _make_state(self, component: ComponentSpec) -> TrainState:
        params = self._make_params(component.trainable_shapes)
        clip, adam = jax.eval_shape(OPTIMIZER.init, params)
        return TrainState(
            params, (clip, adam._replace(count=self._make_array(), mu=params, nu=params))
        )

    def _make_av(self, model: Model) -> Verbalizer:
        is_replace = self.config.av.injection.mode == "replace"
        metadata = VerbalizerMetadata(
            template="",
            marker="",
            thinking=None,
            prompt_ids=tuple(range(PROMPTS.av_prefix + PROMPTS.av_suffix)),
            marker_position=PROMPTS.av_prefix,
            injection=Injection(mode="replace", scale=100.0) if is_replace else Injection(),
            stop_ids=(1,),
            max_new_tokens=self.config.av.max_new_tokens,
        )
        return Verbalizer(model, metadata)

    def _make_ar(self, model: Model) -> Reconstructor:
        layer = self.config.get_layer(self.model_config)
        return Reconstructor(model, layer, ReconstructorMetadata(template="", bos=True))
