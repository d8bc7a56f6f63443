"""Infer the NLA metadata that kitft's and EasyNLA's files record only implicitly."""

from collections.abc import Mapping

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.metadata import Injection, ReconstructorMetadata, VerbalizerMetadata
from nla_jax.checkpoints.prompts import build_verbalizer_metadata, split_template
from nla_jax.checkpoints.pytorch.directory import RUN_CONFIG_FILE, PyTorchDirectory
from nla_jax.checkpoints.sidecar import Sidecar, SidecarExtras
from nla_jax.errors import InputError
from nla_jax.progress import logger

MAX_NEW_TOKENS = {"replace": 200, "add": 256}  # From kitft's client and EasyNLA's configs.


def infer_layer(
    components: Mapping[str, PyTorchDirectory], sidecars: Mapping[str, Sidecar], layer: int | None
) -> int:
    """Determine the layer that the NLA reads.

    Args:
        components: The directories, by role.
        sidecars: Their sidecars, by role.
        layer: The `--layer` option.

    Returns:
        The block index.

    Raises:
        InputError: No source specifies the layer, or two conflict.
    """
    candidates = {f"the {role.upper()}'s sidecar": sidecars[role].layer for role in sidecars}
    candidates["the AR's last block"] = components["ar"].layer if "ar" in components else None
    candidates["--layer"] = layer
    layers = {source: value for source, value in candidates.items() if value is not None}
    if not layers:
        raise InputError(f"{components['av'].name} does not record its layer; pass --layer")
    if len(set(layers.values())) > 1:
        details = ", ".join(f"{value} from {source}" for source, value in layers.items())
        raise InputError(f"the layers differ: {details}")
    return next(iter(layers.values()))


def describe_approximation(components: Mapping[str, PyTorchDirectory], allowed: bool) -> str | None:
    """Describe any adapters trained on a 4-bit base, which are an `InputError` unless `allowed`."""
    av = components.get("av")
    if av and av.is_adapter and not av.run_config:
        logger.warning(
            f"{av.name} has no {RUN_CONFIG_FILE}; if it was trained on a 4-bit base, "
            "results are approximate"
        )
    quantized = [component for component in components.values() if component.has_quantized_base]
    if not quantized:
        return None
    if not allowed:
        raise InputError(
            f"{quantized[0].name} was trained on a 4-bit base, so its results on unquantized "
            "weights are approximate; pass --approximate to accept that"
        )
    roles = " and the ".join(component.role.upper() for component in quantized)
    return f"trained on a 4-bit base: the {roles}"


def infer_verbalizer_metadata(
    av: PyTorchDirectory,
    sidecar: Sidecar,
    model: PretrainedModel,
    injection_option: str | None,
    thinking: bool | None,
) -> VerbalizerMetadata:
    """Build the AV's metadata, except for its LoRA scale.

    Args:
        av: The AV's directory.
        sidecar: The sidecar that describes it.
        model: The model that provides the tokenizer and chat template.
        injection_option: The `--injection` option.
        thinking: The `--thinking` option.

    Returns:
        The metadata.

    Raises:
        InputError: The sidecar is incomplete or does not match the tokenizer, or the injection
            mode is unknown or conflicts with the files.
    """
    if not (sidecar.av_template and sidecar.marker):
        raise InputError(f"{sidecar.path} lacks prompt_templates.av or tokens.injection_char")
    injection = _infer_injection(av, sidecar, injection_option)
    extras = sidecar.extras or SidecarExtras()
    sidecar.check_tokenizer(model.tokenizer, model.name)
    metadata = build_verbalizer_metadata(
        model,
        sidecar.av_template,
        injection,
        extras.max_new_tokens or MAX_NEW_TOKENS[injection.mode],
        sidecar.marker,
        extras.thinking if thinking is None else thinking,
    )
    sidecar.check_prompt(metadata, model.name)
    return metadata


def infer_reconstructor_metadata(
    ar: PyTorchDirectory, sidecar: Sidecar, model: PretrainedModel, bos: bool | None
) -> ReconstructorMetadata:
    """Build the AR's metadata, except for its LoRA scale and final norm.

    Args:
        ar: The AR's directory.
        sidecar: The sidecar that describes it.
        model: The model that provides the tokenizer.
        bos: The `--ar-bos` option.

    Returns:
        The metadata.

    Raises:
        InputError: The sidecar is incomplete or does not match the tokenizer, or the BOS setting
            is unknown or conflicts with the files.
    """
    if not sidecar.ar_template:
        raise InputError(f"{sidecar.path} lacks prompt_templates.ar")
    split_template(sidecar.ar_template, "explanation")
    sidecar.check_tokenizer(model.tokenizer, model.name)
    if sidecar.kind == "nla_model" and not ar.has_easynla_files:
        if bos is False:
            raise InputError(f"--no-ar-bos conflicts with {ar.name}, which was trained with BOS")
        return ReconstructorMetadata(template=sidecar.ar_template, bos=True, normalize=False)
    if ar.has_easynla_files or ar.sidecar:
        # EasyNLA adds no BOS, but a fork can, and does not record it in any file.
        return ReconstructorMetadata(template=sidecar.ar_template, bos=bool(bos), normalize=True)
    if bos is None and model.tokenizer.bos_text:
        raise InputError(
            f"{ar.name} does not record whether its prompt starts with BOS; pass --ar-bos "
            "(kitft) or --no-ar-bos (EasyNLA)"
        )
    return ReconstructorMetadata(template=sidecar.ar_template, bos=bool(bos), normalize=not bos)


def _infer_injection(av: PyTorchDirectory, sidecar: Sidecar, option: str | None) -> Injection:
    """Neither project records the mode, but each writes files that the other does not."""
    candidates = []
    if sidecar.injection_scale:
        candidates.append(Injection(mode="replace", scale=sidecar.injection_scale))
    if av.has_easynla_files or (av.sidecar and av.sidecar.kind == "nla_dataset"):
        candidates.append(Injection(mode="add"))
    if not option:
        if len(candidates) != 1:
            raise InputError(
                f"{av.name} does not record its injection mode; pass --injection add (EasyNLA) "
                "or --injection replace:SCALE (kitft)"
            )
        return candidates[0]
    injection = Injection.from_option(option)
    if candidates and all(candidate.scale != injection.scale for candidate in candidates):
        raise InputError(f"{av.name} was trained with --injection {candidates[0]}, not {option}")
    return injection
