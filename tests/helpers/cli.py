"""Helpers that run the `nla` command and read its outputs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from nla_jax import NLA, make_mesh
from nla_jax.cli.main import app

ROOT = Path(__file__).parents[2]
PYTORCH_CHECKPOINTS = [
    *(f"kitft/{family}/expected" for family in ("qwen2", "gemma3_text", "llama")),
    *(f"easynla/qwen3/expected_{kind}" for kind in ("lora", "merged", "rl", "full", "norm_kept")),
    *(f"easynla/gemma3_wrapper/expected_{kind}" for kind in ("lora", "merged", "rl")),
]


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_cli(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_cli_json(*arguments):
    return json.loads(run_cli(*arguments, "--json"))


def get_checkpoint_options(reference, name):
    paths = json.loads((reference / f"{name}.json").read_text())
    return [item for key in ("av", "ar", "base") for item in (f"--{key}", reference / paths[key])]


def load_params(run):
    components = NLA.load(run).checkpoint.components
    return {name: weights.load(make_mesh(1, 1)) for name, weights in components.items()}


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_page_state(path):
    return json.loads(path.read_text().partition('id="state">')[2].partition("</script>")[0])


def make_set_options(*settings):
    return [argument for setting in settings for argument in ("--set", setting)]


def launch_processes(name, out, *arguments, setup_code=""):
    """Start a command as two processes of two CPU devices each, on the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # With chunks this small, both processes get some, of different lengths.
    code = f"{setup_code}\nimport nla_jax.data.extraction as e; e.DOCUMENTS_PER_CHUNK = 4\n"
    code += "import nla_jax.cli.__main__"
    command = [sys.executable, "-c", code, name, *arguments, "--out", out, "--json"]
    return [
        subprocess.Popen(
            [
                *command,
                "--coordinator",
                address,
                "--num-processes",
                "2",
                "--process-id",
                process_id,
            ],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
            stdout=subprocess.PIPE,
            stderr=out.with_name(f"stderr{process_id}").open("w"),
            text=True,
        )
        for process_id in "01"
    ]


def wait_for_processes(processes, out):
    """Return the exit statuses, each stdout, and the combined end of each stderr."""
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    errors = "".join(path.read_text()[-2000:] for path in out.parent.glob("stderr?"))
    return [process.returncode for process in processes], outputs, errors
