"""Stored parameters whose shapes and dtypes are known before they are loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from nla_jax.models.params import Params, get_param_sharding, is_adapter_or_head

ParamSpecs = Mapping[str, jax.ShapeDtypeStruct]


@dataclass(frozen=True)
class LazyWeights:
    """Parameters that have not been loaded. `first | second` is the union of two sets.

    Attributes:
        specs: Each parameter's shape and stored dtype.
        read: Loads the parameters, given `specs` with the requested dtypes and shardings.
    """

    specs: ParamSpecs
    read: Callable[[ParamSpecs], Params]

    def __or__(self, other: "LazyWeights") -> "LazyWeights":
        def read_both(target_specs: ParamSpecs) -> Params:
            params = self.read({name: target_specs[name] for name in self.specs})
            return params | other.read({name: target_specs[name] for name in other.specs})

        return LazyWeights({**self.specs, **other.specs}, read_both)

    @property
    def is_full_model(self) -> bool:
        """Whether these parameters are usable without the base model's."""
        return "embed_tokens" in self.specs

    @property
    def has_adapters(self) -> bool:
        return any(name.endswith(".lora_a") for name in self.specs)

    def load(self, mesh: Mesh, dtype: str | None = None) -> Params:
        """Load the parameters.

        Args:
            mesh: The mesh to shard them over.
            dtype: The dtype to cast to, except that adapters and the value head become float32.
                None keeps every stored dtype.

        Returns:
            The sharded parameters.
        """
        target_specs = {}
        for name, spec in self.specs.items():
            if dtype is None:
                param_dtype = spec.dtype
            else:
                param_dtype = "float32" if is_adapter_or_head(name) else dtype
            sharding = get_param_sharding(mesh, name, spec.shape)
            target_specs[name] = jax.ShapeDtypeStruct(spec.shape, param_dtype, sharding=sharding)
        return self.read(target_specs)
