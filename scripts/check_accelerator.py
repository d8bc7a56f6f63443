"""Check nla_jax on this machine's GPU or TPU, offline and within 9 minutes.

It runs the numerical tests, a short `nla train` and `nla gcg`, and the accelerator benchmark. The
JSON report is rewritten after each result, so an interrupted check keeps what it measured.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmark.cases import GPU_CASES, shrink_case
from benchmark.runner import get_device_info, limit_time, run_cases
from benchmark.workload import call_in_subprocess, get_paragraphs

from nla_jax.runtime.environment import configure_environment
from nla_jax.storage.files import write_json

REPOSITORY = Path(__file__).resolve().parents[1]
TIMEOUT_SECONDS = 520
COMMAND_TIMEOUT_SECONDS = {"tests": 120, "train": 150, "gcg": 60}
NUM_OUTPUT_CHARACTERS = 2000
DEVICE_TESTS = (
    "tests/models/test_fused_attention.py",
    "tests/inference/test_sampling.py",
    "tests/models/test_against_transformers.py",
    "tests/autoencoder/test_shared_prefix.py",
)
SFT_CONFIG = {"steps": 3, "batch_size": 4, "warmup_steps": 0}
TRAINING_CONFIG = {
    "layer": 1,
    "teacher": {"related_words": 0, "continuations": 1},
    "av": {"template": "<v>{injection_char}</v>", "max_new_tokens": 128, "lora": {"rank": 4}},
    "ar": {"lora": {"rank": 4}},
    "av_sft": SFT_CONFIG,
    "ar_sft": SFT_CONFIG,
    "rl": {
        "steps": 2,
        "prompts_per_step": 4,
        "group_size": 2,
        "require_tags": False,
        "eval_every": 0,
    },
    "eval": {"limit": 4},
}


def write_training_inputs(directory: Path) -> None:
    from benchmark.random_models import write_random_model

    write_random_model("qwen3-8b-tiny", directory / "model")
    lines = [json.dumps({"text": text}) for text in get_paragraphs()[:64]]
    (directory / "texts.jsonl").write_text("\n".join(lines))
    extraction = {"positions_per_document": 2, "min_position": 16, "max_tokens": 32}
    data = {
        "corpus": str(directory / "texts.jsonl"),
        "extraction": extraction,
        "splits": {"heldout": {"share": 0.15}},
    }
    config = TRAINING_CONFIG | {"model": str(directory / "model"), "data": data}
    write_json(directory / "config.yaml", config)


def list_commands(directory: Path) -> dict[str, list[object]]:
    run, nla = directory / "run", ["-m", "nla_jax.cli"]
    search = ["--vectors", run / "data" / "heldout.parquet", "--limit", 1, "--steps", 2]
    return {
        "tests": [
            "-m",
            "pytest",
            "-q",
            "-n",
            "auto",
            "--maxprocesses",
            8,
            "-k",
            "not hub",
            *DEVICE_TESTS,
        ],
        "train": [*nla, "train", directory / "config.yaml", "--out", run],
        "gcg": [*nla, "gcg", run, *search, "--beta", 0.01, "--out", directory / "gcg.jsonl"],
    }


def run_command(arguments: list[object], platform: str, timeout: float) -> dict[str, Any]:
    platforms = {"gpu": "cuda,cpu", "tpu": "tpu,cpu", "cpu": "cpu"}[platform]
    # Only one process can open a TPU.
    variables = {"PYTEST_XDIST_AUTO_NUM_WORKERS": "0"} if platform == "tpu" else {}
    start = time.perf_counter()
    try:
        process = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=REPOSITORY,
            env=os.environ | variables | {"NLA_TEST_PLATFORMS": platforms},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
        )
        status, output = "failed" if process.returncode else "passed", process.stdout
    except subprocess.TimeoutExpired as error:
        status, output = "timed out", error.stdout or b""
    return {
        "status": status,
        "seconds": time.perf_counter() - start,
        "output": output.decode(errors="replace")[-NUM_OUTPUT_CHARACTERS:],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("accelerator-check.json"))
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size, on any device")
    arguments = parser.parse_args()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    os.environ["HF_HUB_OFFLINE"] = "1"
    configure_environment(use_compilation_cache=False)
    info = call_in_subprocess(get_device_info)
    if info["platform"] == "cpu" and not arguments.rehearse:
        sys.exit("error: JAX finds no GPU or TPU; --rehearse needs none")
    cases = list(map(shrink_case, GPU_CASES) if arguments.rehearse else GPU_CASES)
    report = info | {"commands": {}, "rows": [], "not_run": [case.name for case in cases]}
    write_json(arguments.out, report)

    with tempfile.TemporaryDirectory() as directory:
        call_in_subprocess(write_training_inputs, Path(directory))
        for name, command in list_commands(Path(directory)).items():
            result = run_command(command, info["platform"], COMMAND_TIMEOUT_SECONDS[name])
            report["commands"][name] = result
            write_json(arguments.out, report)
            print(f"{name}: {result['status']} in {result['seconds']:.0f} s", flush=True)
    try:
        with limit_time(max(1, int(deadline - time.monotonic()))):
            use_torch = info["has_torch_gpu"] or arguments.rehearse
            for row in run_cases(cases, "", repeats=3, use_torch=use_torch):
                report["rows"].append(row)
                report["not_run"].remove(row["name"])
                write_json(arguments.out, report)
                print(f"{row['name']}: {row['value']:,.2f} {row['measure']}", flush=True)
    except TimeoutError:
        print("timed out; run the rows of not_run with scripts/bench.py --gpu --only")
    print(f"wrote {arguments.out}")
    has_failed = any(result["status"] != "passed" for result in report["commands"].values())
    has_mismatch = any(row["agree"] is False for row in report["rows"])
    sys.exit(1 if has_failed or has_mismatch or report["not_run"] else 0)


if __name__ == "__main__":
    main()
