"""`nla train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json, print_metrics


@options.with_hosts
def train(
    config: Annotated[Path, Argument(help="A YAML config, or a recipe such as smollm2-135m.")],
    overrides: options.Overrides = None,
    *,
    out: options.RunOutput,
    stage: Annotated[
        str, Option(help="Stop after this stage: extract, label, av_sft, ar_sft, rl or eval.")
    ] = "eval",
    json: options.Json = False,
) -> None:
    """Extract, label, run SFT and RL, and evaluate. Repeat the command to resume."""
    options.check_not_empty({"out": out})
    from nla_jax.runtime import distributed
    from nla_jax.storage.paths import make_path
    from nla_jax.training import pipeline
    from nla_jax.training.config import load_config

    summary = pipeline.train(load_config(config, overrides or ()), make_path(out), stage)
    if not distributed.is_main_process():
        return
    if json:
        print_json({"run": out, "stage": stage, **(summary or {})})
    elif summary:
        print_metrics(summary)
