"""Validate prompt templates, and build the AV's prompt around its marker token."""

from string import Formatter

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import Injection, VerbalizerMetadata
from nla_jax.errors import InputError, wrap_errors

AV_TEMPLATE = (
    "The concept tags below hold one activation vector from a language model that was reading "
    "a text. Describe what it represents, in two or three short paragraphs between "
    "<explanation> tags.\n\n<concept>{injection_char}</concept>"
)
AR_TEMPLATE = "Summary:\n{explanation}"
# The range that kitft and EasyNLA search, then rare symbols for vocabularies that lack it.
_MARKER_CANDIDATES = (*range(0x3200, 0x3400), *range(0x2500, 0x2800), *range(0xA4, 0xC0), *b"|~^`")


def split_template(template: str, field: str) -> tuple[str, str]:
    """Return the text before and after `field`, which must be the template's only field."""
    with wrap_errors(
        f"the template {template!r} may use only {{{field}}}", LookupError, ValueError
    ):
        segments = template.format(**{field: "\0"}).split("\0")
    if len(segments) != 2:
        raise InputError(f"the template {template!r} must contain {{{field}}} exactly once")
    return segments[0], segments[1]


def check_template(template: str, name: str, *fields: str) -> None:
    """Validate a format string.

    Args:
        template: The format string.
        name: The setting that the error names.
        fields: The fields that it must use.

    Raises:
        InputError: The template is malformed, omits one of `fields`, or uses any other.
    """
    with wrap_errors(name, ValueError):
        used_fields = {field for _, field, _, _ in Formatter().parse(template) if field is not None}
        if used_fields != set(fields):
            expected = ", ".join(f"{{{field}}}" for field in fields)
            raise InputError(
                f"{name} must contain {expected} and no other field; double a brace to escape it"
            )
        template.format(**dict.fromkeys(fields, ""))


def build_verbalizer_metadata(
    base: PretrainedModel,
    template: str,
    injection: Injection,
    max_new_tokens: int,
    marker: str | None = None,
    thinking: bool | None = None,
) -> VerbalizerMetadata:
    """Tokenize the AV's prompt and locate its marker.

    Args:
        base: The model that provides the tokenizer and chat template.
        template: The user message, with one `{injection_char}` field.
        injection: How the activation vector is injected.
        max_new_tokens: The default length limit of an explanation.
        marker: The text that fills the field. None selects the first usable candidate.
        thinking: The chat template's `enable_thinking` flag.

    Returns:
        The AV's metadata.

    Raises:
        InputError: The template or injection block is invalid, or the marker is not a single
            token that occurs once in the prompt.
    """
    if injection.mode == "add":
        base.config.check_layer(injection.block, "the injection block")
    prefix, suffix = split_template(template, "injection_char")
    for candidate in [marker] if marker else map(chr, _MARKER_CANDIDATES):
        marker_ids = base.tokenizer.encode(candidate)
        if len(marker_ids) != 1 or base.tokenizer.decode(marker_ids) != candidate:
            continue
        prompt_ids = base.tokenizer.encode_chat_prompt(prefix + candidate + suffix, thinking)
        if prompt_ids.count(marker_ids[0]) == 1:
            return VerbalizerMetadata(
                template=template,
                marker=candidate,
                thinking=thinking,
                prompt_ids=tuple(prompt_ids),
                marker_position=prompt_ids.index(marker_ids[0]),
                injection=injection,
                stop_ids=tuple(base.stop_ids),
                max_new_tokens=max_new_tokens,
            )
    subject = f"the marker {marker!r} is not" if marker else "no candidate marker is"
    raise InputError(f"{subject} a single token that occurs once in the AV's prompt on {base.name}")
