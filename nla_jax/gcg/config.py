"""The options of a GCG search."""

from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveInt

from nla_jax.base_config import BaseConfig
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import AnyMesh

MAX_TOKENS = 512  # of an explanation
WIDTH_STEP = 32  # lengths within one step share a compiled program


class SearchConfig(BaseConfig):
    DIGEST_NAME: ClassVar[str] = "Budget"

    steps: Annotated[int, Field(ge=1, le=10_000)] = 20
    candidates: Annotated[int, Field(ge=1, le=4096)] = 64
    top_k: Annotated[int, Field(ge=1, le=4096)] = 64


class GCGConfig(BaseConfig):
    DIGEST_NAME: ClassVar[str] = "Settings"

    betas: Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)] = (0.0, 0.01, 0.1)
    budget: SearchConfig = SearchConfig()
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    controls: bool = True
    batch_size: PositiveInt | None = None


def get_rows_per_pass(mesh: AnyMesh, num_candidates: int, row_length: int) -> int:
    """Return how many rows of packed suffixes a search scores at once."""
    num_tokens = get_platform_profile(mesh).gcg_tokens_per_pass
    return max(
        1, min(num_candidates // 8, num_tokens // row_length)
    )  # the last pass is partly empty
