"""`nla plan`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json


def plan(
    config: Annotated[
        Path, Argument(help="A YAML config, or a recipe such as kitft/qwen3-8b-L24.")
    ],
    overrides: options.Overrides = None,
    *,
    topology: Annotated[str, Option(help="v4-N, v5e-N, v5p-N, v6e-N, h100-N or h200-N.")],
    json: options.Json = False,
) -> None:
    """Estimate a run's memory and step time on a topology, without loading weights."""
    from nla_jax.training import planner
    from nla_jax.training.config import load_config

    report = planner.build_plan_report(load_config(config, overrides or ()), topology)
    if json:
        print_json(report)
        return
    mesh = " ".join(f"{axis}={size}" for axis, size in report["mesh"].items())
    for stage, estimates in report["stages"].items():
        _print_stage(stage, estimates)
    gcg = report["gcg"]
    print(
        f"gcg, afterwards: {_format_gib(gcg['bytes_per_device'])} per device"
        f"{'' if gcg['fits'] else ' (DOES NOT FIT)'}, {gcg['searches_at_once']} concurrent "
        f"searches, {gcg['flops_per_step']:.2g} FLOPs per step, "
        f"about {gcg['estimated_step_seconds']:.2g} s at the peak rate"
    )
    print(
        f"{topology}, {report['chips']} chips, mesh {mesh}: "
        f"{'fits' if report['fits'] else 'DOES NOT FIT'}, "
        f"with {_format_gib(report['bytes_per_device'])} "
        f"of {_format_gib(report['bytes_available'])} on each"
    )
    for advice in report["advice"]:
        print(f"  it would fit if you {advice}")


def _print_stage(stage: str, estimates: dict[str, Any]) -> None:
    print(
        f"{stage}: {_format_gib(estimates['bytes_per_device'])} per device, "
        f"{estimates['flops_per_step']:.2g} FLOPs per step, "
        f"at least {estimates['estimated_step_seconds']:.2g} s (a roofline estimate)"
    )
    print(
        f"  {'batch':<20}micro_batch {estimates['micro_batch']} x "
        f"{estimates['accumulation_steps']}, {estimates['padding_rows']} rows of padding"
    )
    for prefix, key in (("memory", "bytes_by_kind"), ("traffic", "collective_bytes_per_device")):
        for phase, kinds in estimates[key].items():
            sizes = ", ".join(f"{kind} {_format_gib(size)}" for kind, size in kinds.items() if size)
            print(f"  {f'{prefix} ({phase})':<20}{sizes.replace('_', ' ') or 'none'}")


def _format_gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
