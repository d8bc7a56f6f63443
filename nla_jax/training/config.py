"""A run's settings: a YAML file and `key=value` overrides. Defaults follow EasyNLA's recipe."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from nla_jax.base_config import BaseConfig
from nla_jax.checkpoints.prompts import AR_TEMPLATE, AV_TEMPLATE
from nla_jax.data.corpus import GROUP_COLUMN, TEXT_COLUMN
from nla_jax.data.extraction import ExtractionConfig
from nla_jax.errors import InputError, wrap_errors
from nla_jax.llm.config import LLMConfig
from nla_jax.models.config import ModelConfig
from nla_jax.models.lora import compute_lora_scale
from nla_jax.models.params import PROJECTIONS
from nla_jax.runtime.config import AttentionName, DtypeName
from nla_jax.storage.hub import resolve_source
from nla_jax.teachers.heuristic import HeuristicTeacher
from nla_jax.teachers.llm import PROMPT
from nla_jax.training.grpo.rewards import ObjectiveConfig
from nla_jax.training.optimizer import ScheduleConfig

ConfigT = TypeVar("ConfigT", bound=BaseConfig)
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

_START_PATH_KEYS = ("av", "ar", "av_base", "sidecar")


class SplitConfig(BaseConfig):
    """A split's relative share of the documents, and its overrides of `data.extraction`."""

    share: PositiveFloat
    positions_per_document: PositiveInt | None = None
    min_position: NonNegativeInt | None = None
    max_tokens: PositiveInt | None = None


class SplitsConfig(BaseConfig):
    heldout: SplitConfig = SplitConfig(share=0.02)
    av_sft: SplitConfig = SplitConfig(share=0.25)
    ar_sft: SplitConfig = SplitConfig(share=0.25)
    rl: SplitConfig = SplitConfig(share=0.48)


class DataFilesConfig(BaseConfig):
    """A parquet file for each split, in any kitft or EasyNLA dataset stage."""

    heldout: str | None = None  # None: taken from the documents of another file
    av_sft: str | None = None
    ar_sft: str | None = None
    rl: str | None = None


class DataConfig(BaseConfig):
    corpus: str | None = None  # Without a corpus or files, the model generates the texts.
    files: DataFilesConfig | None = None
    recompute: bool = False  # Take only texts and explanations from `files`.
    max_documents: PositiveInt = 100_000
    text_column: str = TEXT_COLUMN
    group_column: str = GROUP_COLUMN
    extraction: ExtractionConfig = ExtractionConfig()
    splits: SplitsConfig = SplitsConfig()

    def get_extraction(self, split: str) -> ExtractionConfig:
        """Return the extraction settings of `split`, with its overrides applied."""
        overrides = getattr(self.splits, split).model_dump(exclude={"share"}, exclude_none=True)
        return self.extraction.replace(**overrides)


class LoRAConfig(BaseConfig):
    rank: PositiveInt = 128
    alpha: PositiveFloat = 16.0
    rank_stabilized: bool = True
    targets: Annotated[tuple[Projection, ...], Field(min_length=1)] = PROJECTIONS  # type: ignore[assignment]

    @property
    def scale(self) -> float:
        return compute_lora_scale(self.rank, self.alpha, self.rank_stabilized)


class InjectionConfig(BaseConfig):
    mode: Literal["add", "replace"] = "add"
    block: NonNegativeInt = 1
    scale: PositiveFloat | None = None  # None with `replace`: from the vectors' norms


class TeacherConfig(HeuristicTeacher):
    ask: LLMConfig | None = None  # None: the heuristic teacher
    prompt: str = PROMPT


class InitConfig(BaseConfig):
    """Checkpoints to initialize from, and the `NLA.load` options that they need."""

    av: str | None = None
    ar: str | None = None
    av_base: str | None = None
    sidecar: str | None = None
    injection: str | None = None
    ar_bos: bool | None = None
    thinking: bool | None = None
    approximate: bool = False


class SeedsConfig(BaseConfig):
    """Overrides of `seed` for single purposes. The data splits always use `seed`."""

    init: Seed | None = None
    sft_order: Seed | None = None
    rl_order: Seed | None = None
    rollouts: Seed | None = None


class AVConfig(BaseConfig):
    template: str = AV_TEMPLATE
    marker: str | None = None
    thinking: bool | None = False
    injection: InjectionConfig = InjectionConfig()
    max_new_tokens: PositiveInt = 256
    lora: LoRAConfig | None = LoRAConfig()  # None: train all weights


class ARConfig(BaseConfig):
    template: str = AR_TEMPLATE
    bos: bool = True
    lora: LoRAConfig | None = LoRAConfig()


class SFTConfig(ScheduleConfig):
    batch_size: PositiveInt = 64
    micro_batch: PositiveInt | None = None
    steps: NonNegativeInt | None = None  # None: one epoch
    warmup_steps: NonNegativeInt = 50
    final_fraction: NonNegativeFloat = 0.1


class AVSFTConfig(SFTConfig):
    learning_rate: PositiveFloat = 1e-4
    mean_over: Literal["tokens", "rows"] = "tokens"
    drills_per_step: NonNegativeInt = 0
    drill_batch_size: PositiveInt = 64
    repeat_margin: NonNegativeFloat = 0.0


class ARSFTConfig(SFTConfig):
    learning_rate: PositiveFloat = 2e-5
    head_fit_rows: NonNegativeInt = 0  # 0: train the head, starting from the identity
    own_texts: bool = False  # Train on the SFT AV's explanations instead of the teacher's.


class GRPOConfig(ObjectiveConfig):
    steps: NonNegativeInt = 400
    prompts_per_step: PositiveInt = 64
    temperature: PositiveFloat = 1.0  # Applies to the reference too, so rollouts stay on-policy.
    av_learning_rate: PositiveFloat = 1e-4
    ar_learning_rate: NonNegativeFloat = 8e-5
    micro_batch: PositiveInt | None = None
    sampling_batch: PositiveInt | None = None
    retokenize: bool = False
    check_every: PositiveInt = 10
    eval_every: NonNegativeInt = 50
    eval_rows: PositiveInt = 128
    judge: LLMConfig | None = None


class EvalConfig(BaseConfig):
    limit: PositiveInt | None = 2048
    temperature: NonNegativeFloat = 0.0


class MeshConfig(BaseConfig):
    data: PositiveInt | None = None
    fsdp: PositiveInt | None = None
    tensor: PositiveInt | None = None


class TrainingConfig(BaseConfig):
    """All settings of a run. docs/training.md describes each key."""

    model: str
    layer: int | None = None  # None: at two thirds of the depth
    seed: Seed = 42
    seeds: SeedsConfig = SeedsConfig()
    start: InitConfig = InitConfig()
    dtype: DtypeName = "auto"
    data: DataConfig = DataConfig()
    teacher: TeacherConfig = TeacherConfig()
    av: AVConfig = AVConfig()
    ar: ARConfig = ARConfig()
    av_sft: AVSFTConfig = AVSFTConfig()
    ar_sft: ARSFTConfig = ARSFTConfig()
    rl: GRPOConfig = GRPOConfig()
    eval: EvalConfig = EvalConfig()
    mesh: MeshConfig = MeshConfig()
    rematerialize: bool | None = None
    attention: AttentionName = "auto"
    save_seconds: NonNegativeFloat = 300.0
    keep_checkpoints: PositiveInt = 2

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.data.corpus and self.data.files:
            raise ValueError("data.corpus and data.files cannot both be set")
        if self.rl.judge and not self.rl.eval_every:
            raise ValueError("rl.judge requires rl.eval_every > 0")
        return self

    def get_layer(self, model: ModelConfig) -> int:
        layer = 2 * model.num_hidden_layers // 3 if self.layer is None else self.layer
        model.check_layer(layer)
        return layer

    def get_seed(self, purpose: str) -> int:
        override = getattr(self.seeds, purpose)
        return self.seed if override is None else override

    def uses_teacher_labels(self, split: str) -> bool:
        """Return whether `split` is labelled by its file or the teacher, and not by the AV."""
        return split == "av_sft" or (split == "ar_sft" and not self.ar_sft.own_texts)

    def get_split_fractions(self) -> dict[str, float]:
        """Return the share of every split, so that skipping a stage moves no document."""
        return {name: split.share for name, split in self.data.splits}

    def get_used_splits(self) -> list[str]:
        """Return `heldout` and the split of each stage that trains."""
        stages: dict[str, SFTConfig | GRPOConfig] = {
            "av_sft": self.av_sft,
            "ar_sft": self.ar_sft,
            "rl": self.rl,
        }
        return [
            name
            for name in self.get_split_fractions()
            if name not in stages or stages[name].steps != 0
        ]

    def get_input_sources(self) -> list[str]:
        """Return the path or hub id of every model, checkpoint and dataset that the run reads."""
        sources = [self.model, self.data.corpus]
        sources += [getattr(self.start, key) for key in _START_PATH_KEYS]
        if self.data.files:
            sources += [source for _, source in self.data.files]
        return [source for source in sources if source]


def load_config(path: Path, overrides: Sequence[str] = ()) -> TrainingConfig:
    """Load and validate a run's settings.

    Args:
        path: A YAML file, or the name of a shipped recipe.
        overrides: Dotted `key=value` assignments, applied in order.

    Returns:
        The config, with its local paths made absolute.

    Raises:
        InputError: If a file cannot be read, or a key or value is invalid.
    """
    for override in overrides:
        _check_override(override)
    # With these defaults, a split may omit its share.
    defaults = {"data": {"splits": SplitsConfig().model_dump()}}
    with _wrap_config_errors(path):
        merged = OmegaConf.merge(
            defaults, *_load_with_parents(path), OmegaConf.from_dotlist(list(overrides))
        )
    config = TrainingConfig.parse(OmegaConf.to_container(merged, resolve=False), path)
    data = _resolve_paths(config.data, "corpus")
    if data.files:
        data = data.replace(files=_resolve_paths(data.files, *DataFilesConfig.model_fields))
    start = _resolve_paths(config.start, *_START_PATH_KEYS)
    return _resolve_paths(config, "model").replace(data=data, start=start)


def get_recipe_path(name: str) -> Path:
    """Return the file of a shipped recipe, which need not exist."""
    package_directory = Path(__file__).parents[1]
    # A wheel has `configs/` inside the package, and a checkout has it beside the package.
    is_wheel = (package_directory / "configs").is_dir()
    root = package_directory if is_wheel else package_directory.parent
    return root / "configs" / f"{name}.yaml"


def _check_override(override: str) -> None:
    key, separator, value = override.partition("=")
    if not separator:
        raise InputError(f"{override!r} is not an override; write key=value, as in rl.steps=10")
    # An unset shell variable gives an empty value, which YAML reads as null.
    if re.fullmatch(r"""|""|''|#.*""", value.strip()):
        raise InputError(f"the override {override!r} has no value; write {key}=null to unset it")


def _load_with_parents(path: Path, descendants: tuple[Path, ...] = ()) -> list[Any]:
    """Load `path` and the files that it `extends`, base file first."""
    if path in descendants:
        raise InputError(f"{path} extends itself")
    recipe_path = get_recipe_path(str(path).removesuffix(".yaml"))
    if not _is_config_file(path) and recipe_path.exists():
        path = recipe_path
    with _wrap_config_errors(path):
        settings: Any = OmegaConf.create(path.read_bytes().decode("utf-8-sig"))
        parent_name = settings.pop("extends", None) if OmegaConf.is_dict(settings) else None
    if not parent_name:
        return [settings]
    parent_path = (path.parent / str(parent_name)).resolve()
    if not _is_config_file(parent_path):
        parent_path = Path(str(parent_name))
    return [*_load_with_parents(parent_path, (*descendants, path)), settings]


def _is_config_file(path: Path) -> bool:
    return path.exists() and not path.is_dir()  # A pipe counts as a file.


def _wrap_config_errors(path: Path) -> AbstractContextManager[None]:
    return wrap_errors(
        path, OSError, ValueError, TypeError, AssertionError, yaml.YAMLError, OmegaConfBaseException
    )


def _resolve_paths(config: ConfigT, *keys: str) -> ConfigT:
    sources = {key: getattr(config, key) for key in keys}
    return config.replace(**{key: resolve_source(path) for key, path in sources.items() if path})
