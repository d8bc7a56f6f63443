"""The metadata of an NLA, which `nla.json` stores. Its fields are part of `NLA.version`."""

from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nla_jax.base_config import BaseConfig

FORMAT_VERSION = 1


class Injection(BaseConfig):
    """How the activation vector is injected at the AV's marker token.

    Mode `add` adds it to the output of `block`, scaled to that hidden state's norm. Mode `replace`
    substitutes it for the marker's embedding, scaled to norm `scale`.
    """

    mode: Literal["add", "replace"] = "add"
    block: NonNegativeInt = 1
    scale: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if (self.mode == "replace") != (self.scale is not None):
            raise ValueError(
                f"scale must be set if and only if mode is 'replace', got mode={self.mode!r} "
                f"and scale={self.scale}"
            )
        return self

    @classmethod
    def from_option(cls, option: str) -> Self:
        """Parse `add`, `add:BLOCK` or `replace:SCALE`."""
        mode, _, argument = option.partition(":")
        values = {"mode": mode}
        if argument:
            values["scale" if mode == "replace" else "block"] = argument
        return cls.parse(values, "--injection")

    def __str__(self) -> str:
        return f"{self.mode}:{self.block if self.scale is None else self.scale:g}"


class VerbalizerMetadata(BaseConfig):
    """The AV's prompt, injection and stopping criteria."""

    DIGEST_NAME: ClassVar[str] = "VerbalizerDescription"

    template: str
    marker: str
    thinking: bool | None  # None uses the chat template's default.
    # Stored because some chat templates insert the current date.
    prompt_ids: tuple[int, ...]
    marker_position: NonNegativeInt
    injection: Injection
    stop_ids: tuple[int, ...]
    max_new_tokens: PositiveInt
    lora_scale: float = 1.0


class ReconstructorMetadata(BaseConfig):
    """The AR's prompt, and the normalization before its value head."""

    DIGEST_NAME: ClassVar[str] = "ReconstructorDescription"

    template: str
    bos: bool
    final_norm: bool = False  # Whether the base model's final norm precedes the head.
    normalize: bool = True  # Whether the head's input is scaled to norm sqrt(hidden_size).
    lora_scale: float = 1.0


class NLAMetadata(BaseConfig):
    """Everything except weights that defines an NLA."""

    DIGEST_NAME: ClassVar[str] = "Description"

    format_version: int = FORMAT_VERSION
    base_model: str | None
    base_fingerprint: str | None = None
    layer: NonNegativeInt
    av: VerbalizerMetadata | None = None
    ar: ReconstructorMetadata | None = None
    variance: PositiveFloat | None = None
    variance_source: str | None = None
    approximate: str | None = None  # Why results differ from those of the NLA as trained.
