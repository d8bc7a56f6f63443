"""The timed cases and their targets."""

from dataclasses import dataclass, replace

LOWER_IS_BETTER = ("seconds", "slowdown")


@dataclass(frozen=True)
class Case:
    """One row of the benchmark.

    Attributes:
        job: Selects `make_<job>_trial` in each implementation.
        num_vectors: The batch size in vectors, texts, trials or tokens, depending on the job.
        target: For the result field that `measure` names.
        model: A key of `MODEL_SHAPES`, or None for the model of the command line.
        length_range: The minimum and maximum response length.
        max_new_tokens: The AV's limit in training.
        baseline_max_new_tokens: If set, the baseline is nla_jax with this limit, not PyTorch.
        regression_sizes: The dimensions of a regression's inputs and outputs.
    """

    job: str
    num_vectors: int
    target: float
    group_size: int = 1
    steps: int = 1
    measure: str = "ratio"
    model: str | None = None
    dtype: str = "auto"
    lora_rank: int = 16
    length_range: tuple[int, int] = (120, 150)
    max_new_tokens: int = 150
    baseline_max_new_tokens: int | None = None
    regression_sizes: tuple[int, int] = (960, 576)

    @property
    def num_rows(self) -> int:
        return self.num_vectors * self.group_size

    @property
    def name(self) -> str:
        return f"{self.job}-{self.num_rows}"

    def meets_target(self, value: float) -> bool:
        return bool(
            value <= self.target if self.measure in LOWER_IS_BETTER else value >= self.target
        )


PUBLISHED_SIZES = (5376, 3584)
CPU_CASES = (
    Case("explain", 1, target=2),
    Case("explain", 64, target=3),
    *(
        Case(job, num_vectors, target=2.5, group_size=group_size)
        for job in ("grpo", "grpo_full")
        for num_vectors, group_size in ((1, 4), (2, 8))
    ),
    Case(
        "grpo_cap",
        2,
        target=1.3,
        group_size=8,
        measure="slowdown",
        length_range=(38, 38),
        max_new_tokens=192,
        baseline_max_new_tokens=48,
    ),
    *(Case("av_sft", size, target=2) for size in (2, 16)),
    *(Case("gcg", size, target=3, steps=size) for size in (1, 2)),
    *(Case("gcg_beta0", size, target=2, steps=size) for size in (1, 2)),
    *(Case(job, size, target=1.3) for job in ("extract", "reconstruct") for size in (8, 80)),
    *(Case("ar_sft", size, target=1.3) for size in (4, 16)),
    *(Case(job, size, target=3) for job in ("donor_sweep", "redirect") for size in (2, 8)),
    Case("ridge", 2000, target=2),
    Case("ridge", 20_000, target=2, regression_sizes=PUBLISHED_SIZES),
    Case("capacity", 20_000, target=300, measure="seconds", regression_sizes=PUBLISHED_SIZES),
    *(Case("command", size, target=2) for size in (8, 24)),
    Case("help", 1, target=0.5, measure="seconds"),
)

_QWEN = Case("", 0, 0, model="qwen2.5-7b", dtype="bfloat16", lora_rank=128, length_range=(150, 150))
GPU_CASES = (
    replace(_QWEN, job="explain", num_vectors=512, target=32_000, measure="tokens_per_second"),
    replace(_QWEN, job="explain", num_vectors=1, target=170, measure="tokens_per_second"),
    replace(_QWEN, job="av_sft", num_vectors=64, target=105, measure="rows_per_second"),
    replace(_QWEN, job="ar_sft", num_vectors=64, target=0.7, measure="matmul_fraction"),
    replace(_QWEN, job="extract", num_vectors=256, target=0.7, measure="matmul_fraction"),
    # An eighth of the recipe's batch, since PyTorch takes minutes for all of it.
    replace(
        _QWEN,
        job="grpo",
        model="qwen3-8b",
        num_vectors=32,
        group_size=8,
        target=38,
        measure="rows_per_second",
        length_range=(100, 200),
        max_new_tokens=256,
    ),
    replace(
        _QWEN, job="gcg", model="gemma3-12b", num_vectors=4, target=0.7, measure="matmul_fraction"
    ),
)


def shrink_case(case: Case) -> Case:
    """Return a GPU case at a size for a CPU."""
    return replace(
        case,
        model=f"{case.model}-tiny",
        num_vectors=min(case.num_vectors, 2),
        lora_rank=4,
        length_range=(6, 8),
        max_new_tokens=12,
    )
