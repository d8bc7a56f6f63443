"""Options that several commands share, and the decorators that add them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_origin

from typer import Argument, Option

from nla_jax.errors import InputError

if TYPE_CHECKING:
    from nla_jax.autoencoder.nla import NLA
    from nla_jax.checkpoints.native import NLACheckpoint
    from nla_jax.checkpoints.pytorch.loader import PyTorchSources

Command = Callable[..., None]

Dtype = Annotated[str, Option(help="float32, bfloat16, or auto: the faster on this device.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE", help="Config overrides, such as rl.steps=10.")
]
RunOutput = Annotated[str, Option(help="The run directory: a local or gs:// path.")]

Vectors = Annotated[Path | None, Option(help="A .parquet, .npy, .npz or .safetensors file.")]
Limit = Annotated[int | None, Option(min=1, help="Use only this many rows, from the first.")]
Variance = Annotated[float | None, Option(help="The variance that FVE divides by.")]
Temperature = Annotated[float, Option(help="The AV's sampling temperature; 0 is greedy.")]
MaxNewTokens = Annotated[
    int | None, Option(min=1, help="The token limit of an explanation. Default: the NLA's.")
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The random seed.")]

BACKEND_HELP = "KIND:MODEL[,KEY=VALUE...], where KIND is local, anthropic or openai."
CORPUS_HELP = "A text data file (.jsonl, .parquet, .csv, .txt, ...), a directory, or a hub dataset."
MaxDocuments = Annotated[int | None, Option(min=1, help="Sample at most this many documents.")]
Positions = Annotated[int, Option(min=1, help="The number of positions to sample per document.")]
MinPosition = Annotated[int, Option(min=0, help="The lowest position to sample, from 0.")]
MaxTokens = Annotated[int, Option(min=1, help="Truncate each document to this many tokens.")]
TextColumn = Annotated[str, Option(help="The corpus column that holds the text.")]
GroupColumn = Annotated[str, Option(help="Rows with one value in this column are one document.")]

_OUTPUT_OPTIONS = ("out", "html")


@dataclass(frozen=True)
class Source:
    """The options that name an NLA, and the output paths that must not overwrite it."""

    path: Annotated[
        str | None, Argument(metavar="NLA", help="A run or a saved NLA; or use --av and --ar.")
    ] = None
    av: Annotated[str | None, Option(help="A kitft or EasyNLA AV: directory or hub id.")] = None
    ar: Annotated[str | None, Option(help="A kitft or EasyNLA AR: directory or hub id.")] = None
    base: Annotated[str | None, Option(help="The base model. Default: the recorded one.")] = None
    av_base: Annotated[str | None, Option(help="The merged SFT model that --av adapts.")] = None
    sidecar: Annotated[str | None, Option(help="The nla_meta.yaml, if --av has none.")] = None
    layer: Annotated[int | None, Option(help="The layer, if the checkpoint has none.")] = None
    injection: Annotated[
        str | None, Option(help="add or replace:SCALE, if the checkpoint does not record it.")
    ] = None
    ar_bos: Annotated[
        bool | None, Option(help="Whether the AR reads BOS, if the checkpoint does not record it.")
    ] = None
    thinking: Annotated[bool | None, Option(help="The chat template's flag, for --av.")] = None
    approximate: Annotated[
        bool, Option("--approximate", help="Accept adapters trained on a 4-bit base model.")
    ] = False
    outputs: tuple[Path, ...] = ()

    def load(self, dtype: str) -> "NLA":
        """Open the NLA on this host's devices."""
        from nla_jax.autoencoder.nla import NLA
        from nla_jax.runtime.devices import initialize_devices

        initialize_devices()
        nla = NLA.load(self.path, **self._get_pytorch_options(), dtype=dtype)
        self._check_outputs(nla.checkpoint)
        return nla

    def open(self) -> "NLACheckpoint":
        """Open the NLA's files, without choosing devices."""
        from nla_jax.checkpoints.loading import load_checkpoint

        checkpoint = load_checkpoint(self.path, self.get_pytorch_sources())
        self._check_outputs(checkpoint)
        return checkpoint

    def get_pytorch_sources(self) -> "PyTorchSources":
        from nla_jax.checkpoints.pytorch.loader import PyTorchSources

        return PyTorchSources(**self._get_pytorch_options())

    def _get_pytorch_options(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("path", "outputs")}

    def _check_outputs(self, checkpoint: "NLACheckpoint") -> None:
        from nla_jax.storage.files import check_not_input
        from nla_jax.storage.paths import resolve_links

        inputs: list[str | Path | None] = [self.av, self.ar, self.base, self.av_base, self.sidecar]
        inputs += [checkpoint.metadata.base_model, *checkpoint.directories]
        run_directory = checkpoint.run_directory
        for output in self.outputs:
            check_not_input(output, inputs)
            # A run directory may receive new files, but its own entries are inputs.
            if (
                run_directory
                and resolve_links(Path(run_directory)) in resolve_links(output).parents
            ):
                from nla_jax.training.run_directory import RUN_ENTRIES

                check_not_input(output, [run_directory / name for name in RUN_ENTRIES])


@dataclass(frozen=True)
class Hosts:
    """The options with which the processes of one command connect to each other."""

    distributed: Annotated[
        bool, Option("--distributed", help="Detect the other hosts of a TPU pod or a Slurm job.")
    ] = False
    coordinator: Annotated[
        str | None, Option(help="The HOST:PORT of process 0, instead of --distributed.")
    ] = None
    num_processes: Annotated[
        int | None, Option(min=1, help="The number of processes, with --coordinator.")
    ] = None
    process_id: Annotated[
        int | None, Option(min=0, help="This process's index, with --coordinator.")
    ] = None

    def run(self, command: Command, arguments: dict[str, Any]) -> None:
        """Run `command` in this process, after joining the others if there are any."""
        from nla_jax.runtime import distributed

        connection = (self.coordinator, self.num_processes, self.process_id)
        if connection.count(None) in (1, 2):
            raise InputError("--coordinator, --num-processes and --process-id require each other")
        if not (self.distributed or self.coordinator):
            with_devices(command)(**arguments)
            return
        with distributed.join_processes(*connection):
            with_devices(command)(**arguments)


def check_not_empty(arguments: Mapping[str, object]) -> None:
    """Reject an empty option, such as an unset shell variable, which would select a default."""
    for name, value in arguments.items():
        if value == "":
            option = "NLA" if name == "path" else f"--{name.replace('_', '-')}"
            raise InputError(f"{option} must not be empty")


def with_source(command: Command) -> Command:
    """Replace a command's `source` parameter with the options of `Source`."""

    def call(source: Source, arguments: dict[str, Any]) -> None:
        outputs = tuple(arguments[name] for name in _OUTPUT_OPTIONS if arguments.get(name))
        command(source=replace(source, outputs=outputs), **arguments)

    return _add_option_group(command, Source, call)


def with_hosts(command: Command) -> Command:
    """Add the options of `Hosts` to a command, and run it in every process."""
    return _add_option_group(command, Hosts, lambda hosts, arguments: hosts.run(command, arguments))


def with_devices(command: Command) -> Command:
    """Check and report the devices before a command runs."""

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        from nla_jax.runtime.devices import initialize_devices

        initialize_devices()
        command(**arguments)

    return wrapper


def _add_option_group(
    command: Command, group_class: type, call: Callable[[Any, dict[str, Any]], None]
) -> Command:
    """Append a dataclass's annotated fields to the signature that typer reads from `command`."""
    group_parameters = [
        parameter
        for parameter in inspect.signature(group_class).parameters.values()
        if get_origin(parameter.annotation) is Annotated
    ]
    command_parameters = [
        parameter
        for parameter in inspect.signature(command).parameters.values()
        if parameter.annotation is not group_class
    ]

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        fields = {parameter.name: arguments.pop(parameter.name) for parameter in group_parameters}
        check_not_empty(fields)
        call(group_class(**fields), arguments)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in command_parameters + group_parameters
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
