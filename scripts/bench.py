"""Time nla_jax beside PyTorch on the same weights and inputs, or estimate its speed on H100s."""

import argparse
import json
import os
import sys
from dataclasses import replace
from importlib.util import find_spec

from benchmark.cases import CPU_CASES, GPU_CASES, shrink_case
from benchmark.runner import Row, get_device_info, limit_time, run_cases
from benchmark.workload import call_in_subprocess

from nla_jax.cli.formatting import print_table
from nla_jax.runtime.environment import configure_environment

GPU_TIMEOUT_SECONDS = 470
TIMING_HEADER = (
    *("job", "result", "target", "seconds, JAX / baseline", "compile", "peak GiB"),
    *("matmul", "bandwidth", "outputs"),
)
ESTIMATE_HEADER = ("job", "upper bound", "target", "matmul", "peak GiB", "planned GiB", "compile")


def format_timing(row: Row) -> list[str]:
    def format_both(key: str, spec: str) -> str:
        return " / ".join(format(x[key], spec) for x in (row["ours"], row["baseline"]) if x)

    fractions = (row["ours"][f"{kind}_fraction"] for kind in ("matmul", "bandwidth"))
    return [
        row["name"],
        f"{row['value']:,.2f} {row['measure'].replace('_', ' ')}",
        f"{row['target']:g}{'' if row['met'] else ' MISSED'}",
        format_both("seconds", ".2f"),
        f"{row['compile_seconds']:.0f}",
        format_both(
            "peak_device_gib" if row["ours"]["peak_device_gib"] else "peak_host_gib", ".1f"
        ),
        *(f"{fraction:.0%}" if fraction else "-" for fraction in fractions),
        {True: "agree", False: "DIFFER", None: "-"}[row["agree"]],
    ]


def format_estimate(row: Row) -> list[str]:
    return [
        row["name"],
        f"{row['value']:,.1f} {row['unit']}",
        f"{row['target'] or 'matmul'}{'' if row['met'] else ' MISSED'}",
        f"{row['matmul_fraction']:.0%}",
        f"{row['peak_gib']:.1f}",
        f"{row['planned_gib']:.1f}" if row["planned_gib"] else "-",
        f"{row['compile_seconds']:.0f}",
    ]


def select_names(available: list[str], requested: list[str] | None) -> list[str]:
    """Select rows by their name, such as `explain-1`, or by their job, such as `explain`."""
    keys = {name: {name, name.partition("-")[0]} for name in available}
    if unknown := set(requested or ()).difference(*keys.values()):
        sys.exit(f"error: --only got {', '.join(unknown)}; the rows are {', '.join(available)}")
    return [name for name in available if not requested or keys[name] & set(requested)]


def run_estimates(arguments: argparse.Namespace) -> None:
    if not find_spec("jax_cuda13_plugin"):
        sys.exit("error: --compile-only needs Python 3.12 and `pip install 'jax[cuda13]>=0.11'`")
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    from benchmark.compile_only import ROWS, estimate_row

    rows = []
    for name in select_names(list(ROWS), arguments.only):
        rows.append(estimate_row(name))
        print("  ".join(format_estimate(rows[-1])), file=sys.stderr, flush=True)
    if arguments.json:
        print(json.dumps({"target": arguments.compile_only, "rows": rows}))
    else:
        print_table([list(ESTIMATE_HEADER), *map(format_estimate, rows)])


def run_timings(arguments: argparse.Namespace) -> None:
    is_gpu_table = arguments.gpu or arguments.rehearse
    table = GPU_CASES if is_gpu_table else CPU_CASES
    names = select_names([case.name for case in table], arguments.only)
    cases = [replace(x, dtype=arguments.dtype or x.dtype) for x in table if x.name in names]
    if arguments.rehearse:
        cases = list(map(shrink_case, cases))
    elif arguments.gpu:
        info = call_in_subprocess(get_device_info)
        if info["platform"] != "gpu" or not info["has_torch_gpu"]:
            framework = "PyTorch" if info["platform"] == "gpu" else "JAX"
            sys.exit(f"error: no GPU is visible to {framework}; --rehearse needs none")

    rows: list[Row] = []
    try:
        with limit_time(GPU_TIMEOUT_SECONDS if is_gpu_table else 0):
            for row in run_cases(cases, arguments.model, arguments.repeats):
                rows.append(row)
                print("  ".join(format_timing(row)), file=sys.stderr, flush=True)
    except TimeoutError:
        print("timed out; run the remaining rows with --only", file=sys.stderr)
    finally:  # an interrupt must not discard finished rows
        not_run = [case.name for case in cases if all(row["name"] != case.name for row in rows)]
        if arguments.json:
            print(json.dumps({"repeats": arguments.repeats, "rows": rows, "not_run": not_run}))
        else:
            missing = [[name, "not run", *[""] * (len(TIMING_HEADER) - 2)] for name in not_run]
            print_table([list(TIMING_HEADER), *map(format_timing, rows), *missing])
    sys.exit(1 if not_run or any(row["agree"] is False for row in rows) else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a directory, a hub id, or gemma3-270m for random weights of that shape",
    )
    parser.add_argument("--only", nargs="+", metavar="JOB", help="such as explain or explain-1")
    parser.add_argument("--repeats", type=int, choices=range(1, 21), default=7, metavar="N")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the faster")
    parser.add_argument("--gpu", action="store_true", help="the table for one H100, in 8 minutes")
    parser.add_argument("--rehearse", action="store_true", help="that table at a tiny size")
    parser.add_argument("--compile-only", choices=["h100"], help="estimate, with no GPU")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    configure_environment(use_compilation_cache=False)
    (run_estimates if arguments.compile_only else run_timings)(arguments)


if __name__ == "__main__":
    main()
