"""Open kitft and EasyNLA checkpoints in place, without conversion."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nla_jax.checkpoints.base_model import open_recorded_model
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.checkpoints.lazy_weights import LazyWeights
from nla_jax.checkpoints.metadata import NLAMetadata, ReconstructorMetadata, VerbalizerMetadata
from nla_jax.checkpoints.native import NLACheckpoint, check_same_blocks
from nla_jax.checkpoints.pytorch.base_resolution import (
    find_release,
    get_recorded_base,
    resolve_adapter_base,
    resolve_merged_model,
)
from nla_jax.checkpoints.pytorch.directory import STEP_FILE, PyTorchDirectory
from nla_jax.checkpoints.pytorch.metadata_inference import (
    describe_approximation,
    infer_layer,
    infer_reconstructor_metadata,
    infer_verbalizer_metadata,
)
from nla_jax.checkpoints.sidecar import MODEL_SIDECAR, Sidecar, SidecarExtras, read_sidecar
from nla_jax.errors import InputError
from nla_jax.progress import logger
from nla_jax.storage.hub import resolve_source


@dataclass(frozen=True)
class PyTorchSources:
    """The locations of PyTorch checkpoints, and the settings that their files may not record.

    Attributes:
        av: The AV's directory or hub id.
        ar: The AR's directory or hub id.
        base: The base model.
        av_base: The merged SFT model that the AV adapts.
        sidecar: An `nla_meta.yaml` to use instead of the checkpoints'.
        layer: The block whose output the NLA explains.
        injection: `add`, `add:BLOCK` or `replace:SCALE`.
        ar_bos: Whether the AR's prompt starts with BOS.
        thinking: The chat template's `enable_thinking` flag.
        approximate: Whether to accept adapters that were trained on a 4-bit base.
    """

    av: str | Path | None = None
    ar: str | Path | None = None
    base: str | Path | None = None
    av_base: str | Path | None = None
    sidecar: str | Path | None = None
    layer: int | None = None
    injection: str | None = None
    ar_bos: bool | None = None
    thinking: bool | None = None
    approximate: bool = False

    def open_directories(self) -> dict[str, PyTorchDirectory]:
        """Open whichever of `av` and `ar` are set, by role."""
        sources = {"av": self.av, "ar": self.ar}
        return {role: PyTorchDirectory(role, source) for role, source in sources.items() if source}

    def resolve_sidecars(self, components: Mapping[str, PyTorchDirectory]) -> dict[str, Sidecar]:
        """Select and validate the sidecar of each of `components`, by role."""
        override = read_sidecar(Path(self.sidecar)) if self.sidecar else None
        sidecars = {}
        for role, component in components.items():
            sidecars[role] = override or component.sidecar or _share_sidecar(component, components)
            sidecars[role].check_model_keys()
        return sidecars


def load_pytorch_checkpoint(sources: PyTorchSources) -> NLACheckpoint:
    """Open and validate `sources.av`, `sources.ar` or both, without loading their weights."""
    components = sources.open_directories()
    av = components.get("av")
    ar = components.get("ar")
    sidecars = sources.resolve_sidecars(components)
    _check_same_hidden_size(sidecars)
    primary_sidecar = next(iter(sidecars.values()))
    extras = primary_sidecar.extras or SidecarExtras()
    layer = infer_layer(components, sidecars, sources.layer)
    approximate = describe_approximation(components, sources.approximate) or extras.approximate
    release = find_release(primary_sidecar, layer)
    recorded_base = get_recorded_base([(components[role], sidecars[role]) for role in components])
    if release and not recorded_base:
        recorded_base = release.base_model

    full_av = _open_full_av(av, sources.av_base) if av else None
    base_adapters = [
        (component, sidecars[role])
        for role, component in components.items()
        if component.is_adapter and not (role == "av" and full_av)
    ]
    base: PretrainedModel | None
    if base_adapters:
        base = resolve_adapter_base(base_adapters, recorded_base, sources.base)
    else:
        base = PretrainedModel(sources.base) if sources.base else None
    config_source = full_av or base or _open_ar_config_source(components["ar"], recorded_base)
    config_source.config.check_layer(layer)
    if primary_sidecar.hidden_size != config_source.config.hidden_size:
        raise InputError(
            f"{primary_sidecar.path} has d_model {primary_sidecar.hidden_size}, but "
            f"{config_source.name} has hidden_size {config_source.config.hidden_size}"
        )

    # Validate the metadata of both components before downloading the weights of either.
    av_metadata = None
    ar_metadata = None
    if av:
        av_metadata = infer_verbalizer_metadata(
            av, sidecars["av"], config_source, sources.injection, sources.thinking
        )
    if ar:
        ar_metadata = infer_reconstructor_metadata(
            ar, sidecars["ar"], config_source, sources.ar_bos
        )
    weights = {}
    if ar and ar_metadata:
        weights["ar"], ar_metadata = _open_ar(ar, ar_metadata, sidecars["ar"], config_source, layer)
    if av and av_metadata:
        weights["av"], av_metadata = _open_av(av, av_metadata, full_av, config_source)
    if av and ar:
        _warn_if_steps_differ(av, ar)

    metadata = NLAMetadata(
        base_model=resolve_source(sources.base) if sources.base else recorded_base,
        base_fingerprint=base.fingerprint if base and base_adapters else None,
        layer=layer,
        av=av_metadata,
        ar=ar_metadata,
        variance=release.variance if release else extras.variance,
        variance_source="the release's training rows" if release else extras.variance_source,
        approximate=approximate,
    )
    directories = tuple(component.directory for component in components.values())
    return NLACheckpoint(
        metadata, config_source, weights, base, directories, recorded_base=recorded_base
    )


def _share_sidecar(
    component: PyTorchDirectory, components: Mapping[str, PyTorchDirectory]
) -> Sidecar:
    """EasyNLA's sidecars describe the dataset, so either component's applies to both."""
    if component.has_easynla_files:
        for other in components.values():
            if other.sidecar and other.sidecar.kind == "nla_dataset":
                return other.sidecar
    raise InputError(
        f"{component.name} has no {MODEL_SIDECAR} in its directory or the two above; pass --sidecar"
    )


def _check_same_hidden_size(sidecars: Mapping[str, Sidecar]) -> None:
    sizes = [sidecar.hidden_size for sidecar in sidecars.values()]
    if len(set(sizes)) > 1:
        raise InputError(f"the AV has d_model {sizes[0]}, but the AR has d_model {sizes[1]}")


def _open_full_av(av: PyTorchDirectory, av_base: str | Path | None) -> PretrainedModel | None:
    """Open the AV itself or the merged model under its adapter; None if it adapts the base."""
    return resolve_merged_model(av, av_base) if av.is_adapter else PretrainedModel(av.name)


def _open_ar_config_source(ar: PyTorchDirectory, recorded_base: str | None) -> PretrainedModel:
    if ar.has_file("tokenizer_config.json"):
        return PretrainedModel(ar.name)
    requirement = f"{ar.name} requires its base model's tokenizer"
    return open_recorded_model(recorded_base, requirement, "--base")


def _open_av(
    av: PyTorchDirectory,
    metadata: VerbalizerMetadata,
    full_av: PretrainedModel | None,
    config_source: PretrainedModel,
) -> tuple[LazyWeights, VerbalizerMetadata]:
    if full_av and not av.is_adapter:
        return full_av.lazy_weights, metadata
    config = config_source.config
    adapter, lora_scale = av.open_adapter(config, config.num_hidden_layers)
    weights = full_av.lazy_weights | adapter if full_av else adapter
    return weights, metadata.replace(lora_scale=lora_scale)


def _open_ar(
    ar: PyTorchDirectory,
    metadata: ReconstructorMetadata,
    sidecar: Sidecar,
    config_source: PretrainedModel,
    layer: int,
) -> tuple[LazyWeights, ReconstructorMetadata]:
    if ar.is_adapter:
        weights, lora_scale = ar.open_adapter(config_source.config, layer + 1)
        return weights, metadata.replace(lora_scale=lora_scale, final_norm=ar.has_final_norm)
    check_same_blocks(ar.name, ar.model_config, config_source, layer + 1)
    weights = ar.open_full_reconstructor(allow_final_norm=sidecar.kind == "nla_dataset")
    return weights, metadata.replace(final_norm="norm" in weights.specs)


def _warn_if_steps_differ(av: PyTorchDirectory, ar: PyTorchDirectory) -> None:
    if ar.has_file(STEP_FILE) and av.directory.name.startswith("iter_"):
        ar_step = (ar.directory / STEP_FILE).read_text().strip()
        if av.directory.name.removeprefix("iter_").lstrip("0") != ar_step:
            logger.warning(f"the AR is from step {ar_step}, but the AV is {av.directory.name}")
