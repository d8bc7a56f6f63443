"""`nla dataset`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json, redirect_summary
from nla_jax.errors import InputError


def dataset(
    source: Annotated[
        str, Argument(help="A run, a parquet file, or owner/name/file.parquet on the hub.")
    ],
    out: Annotated[Path, Option(help="The parquet file to write; for a run, a new directory.")],
    stage: Annotated[
        str | None, Option(help="base, av_sft, ar_sft or rl. Default: the file's own.")
    ] = None,
    model: Annotated[str | None, Option(help="Recompute the vectors with this model.")] = None,
    layer: Annotated[int | None, Option(help="Recompute the vectors at this layer.")] = None,
    dtype: options.Dtype = "auto",
    json: options.Json = False,
) -> None:
    """Write training data for kitft or EasyNLA, optionally with recomputed activations."""
    from nla_jax.checkpoints.sidecar import get_dataset_sidecar_path
    from nla_jax.data.conversion import convert_dataset
    from nla_jax.data.dataset_files import DatasetFile, check_dataset_output
    from nla_jax.storage.files import check_new_directory, check_not_input
    from nla_jax.storage.locks import lock_output
    from nla_jax.storage.paths import make_path
    from nla_jax.training.run_directory import RUN_ENTRIES
    from nla_jax.training.stages.datasets import export_run_datasets

    if make_path(source).is_dir():
        if stage or model or layer is not None:
            raise InputError("--stage, --model and --layer apply to one file, not to a run")
        check_not_input(out, inputs=[Path(source, name) for name in RUN_ENTRIES])
        check_new_directory(out)
        with lock_output(out):
            exported = export_run_datasets(make_path(source), out)
        row_counts = {str(out / name): num_rows for name, num_rows in exported.items()}
    else:
        check_dataset_output(out, inputs=[source, get_dataset_sidecar_path(Path(source)), model])
        num_rows = convert_dataset(DatasetFile(source), out, dtype, stage, model, layer)
        row_counts = {str(out): num_rows}
    with redirect_summary(out):
        if json:
            print_json({"rows": row_counts})
        else:
            print("\n".join(f"{path}: {count} rows" for path, count in row_counts.items()))
