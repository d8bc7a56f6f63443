"""`nla convert`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json
from nla_jax.errors import InputError


class OutputFormat(StrEnum):
    native = "native"
    pytorch = "pytorch"


class OutputDtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


@options.with_source
def convert(
    source: options.Source,
    out: Annotated[Path, Option(help="The output directory, which must be new or empty.")],
    to: Annotated[
        OutputFormat | None, Option(help="Default: native for --av and --ar, pytorch for a run.")
    ] = None,
    merge: Annotated[
        bool, Option("--merge", help="Export full models instead of LoRA adapters.")
    ] = False,
    dtype: Annotated[
        OutputDtype | None, Option(help="Default: as stored, or float32 with --merge.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Import kitft or EasyNLA checkpoints, or export an NLA in their formats."""
    from nla_jax.checkpoints.native import save_checkpoint
    from nla_jax.checkpoints.pytorch.export import PyTorchExporter
    from nla_jax.storage.files import check_new_directory
    from nla_jax.storage.locks import lock_output

    output_format = to or (OutputFormat.pytorch if source.path else OutputFormat.native)
    dtype_name = dtype.value if dtype else None
    if merge and output_format == OutputFormat.native:
        raise InputError("--merge requires --to pytorch; a native checkpoint keeps its adapters")
    check_new_directory(out)
    checkpoint = source.open()
    if not checkpoint.components:
        raise InputError("there is nothing to convert: name a run, or --av or --ar")
    with lock_output(out):
        if output_format == OutputFormat.native:
            layout = "native"
            save_checkpoint(out, checkpoint, dtype_name)
        else:
            exporter = PyTorchExporter(checkpoint, merge, dtype_name)
            layout = "kitft" if exporter.for_kitft else "EasyNLA"
            exporter.write(out)
    if json:
        print_json({"out": str(out), "layout": layout})
    else:
        names = [name.upper() for name in ("av", "ar") if name in checkpoint.components]
        print(f"{out}: {' and '.join(names)}, {layout}")
