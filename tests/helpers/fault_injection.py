"""`python -m tests.helpers.fault_injection SEED OUT ARGUMENT ...` retries `nla` until it succeeds.

Each attempt receives SIGKILL at a random one of its file operations under OUT, including Orbax's,
and prints that operation.
"""

import os
import random
import re
import signal
import sys
from pathlib import Path

import nla_jax.training.pipeline  # noqa: F401  (imported once, before the attempts fork)
from nla_jax.cli.main import main

AUDIT_EVENTS = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "open")


def run_attempt(output_directory, arguments, num_operations):
    """Run `nla` for `num_operations` new operations, so that each attempt makes progress."""
    log_path = Path(f"{output_directory}.operations")
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    seen_operations = set(log_path.read_text().splitlines())

    def count_operation(event, event_arguments):
        nonlocal num_operations
        if event not in AUDIT_EVENTS or not str(event_arguments[0]).startswith(output_directory):
            return
        # Each attempt draws new random names for its temporary files.
        operation = re.sub(r"\.[0-9a-f]{12}\.partial", ".partial", f"{event} {event_arguments[0]}")
        is_read = event == "open" and "w" not in str(event_arguments[1])
        if is_read or "tfevents" in operation or operation in seen_operations:
            return
        seen_operations.add(operation)
        os.write(log_descriptor, f"{operation}\n".encode())
        num_operations -= 1
        if not num_operations:
            print("killed at", operation, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_operation)
    main([*arguments, "--out", output_directory])


if __name__ == "__main__":
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    seed, output_directory, *arguments = sys.argv[1:]
    rng = random.Random(seed)
    exit_status = -signal.SIGKILL
    while exit_status == -signal.SIGKILL:
        num_operations = rng.randint(20, 44)
        if not (child_pid := os.fork()):
            run_attempt(output_directory, arguments, num_operations)
        exit_status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    sys.exit(exit_status)
