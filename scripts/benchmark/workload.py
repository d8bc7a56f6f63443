"""The inputs that both implementations receive. This module imports neither framework."""

import json
import multiprocessing
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmark.cases import Case

PROMPT_LENGTH = 125
PROMPT_SUFFIX_LENGTH = 14  # from the marker on
MAX_NEW_TOKENS = 150
LORA_SCALE = 2.0
LEARNING_RATE = 1e-4
NUM_CANDIDATES = 64
TOP_K = 64
VARIANCE = 0.5


class Workload:
    """One case's inputs, for the NLA that `write_random_nla` saved in `directory`."""

    def __init__(self, directory: Path, case: Case) -> None:
        self.directory = directory
        self.case = case
        self.metadata = json.loads((directory / "nla" / "nla.json").read_text())
        hidden_size = np.load(directory / "ar.npz")["value_head"].shape[0]
        rng = np.random.default_rng(0)
        self.vectors = rng.normal(size=(case.num_vectors, hidden_size)).astype(np.float32)
        self.lengths = rng.integers(*case.length_range, case.num_rows, endpoint=True).tolist()
        self.responses = [rng.integers(100, 300, length).tolist() for length in self.lengths]
        self.texts = get_paragraphs()[: case.num_rows]
        self.beta = 0.01 if case.job == "gcg" else 0.0

    def save_outputs(self, **arrays: Any) -> None:
        """Save nla_jax's outputs, which the baseline checks or takes as inputs."""
        np.savez(self.directory / f"{self.case.name}.npz", allow_pickle=False, **arrays)

    def load_outputs(self) -> dict[str, np.ndarray]:
        return dict(np.load(self.directory / f"{self.case.name}.npz"))


@dataclass
class Trial:
    """One implementation of a case, ready to be timed.

    Attributes:
        warm_up: Runs first, and returns the values that both implementations must agree on.
        run: The timed call.
        count_flops: Returns the FLOPs of the weight matmuls that the job requires.
        bytes_read: Of weights, in decoding.
        uses_subprocess: Whether peak memory is that of a child process.
    """

    warm_up: Callable[[], dict[str, float]]
    run: Callable[[], object]
    dtype: str
    count_flops: Callable[[], float] = float
    bytes_read: float = 0.0
    uses_subprocess: bool = False


def get_paragraphs() -> list[str]:
    """Return English text of mixed lengths that needs no download: Python's manual."""
    paragraphs = (text for topic in topics.values() for text in topic.split("\n\n"))
    normalized = {" ".join(text.split()) for text in paragraphs if text[:1].isupper()}
    selected = sorted(text for text in normalized if len(text) > 200 and text.isascii())
    return [selected[index] for index in np.random.default_rng(0).permutation(len(selected))]


def make_process_executor() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with make_process_executor() as executor:
        return executor.submit(function, *arguments).result()


def run_python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stdout
