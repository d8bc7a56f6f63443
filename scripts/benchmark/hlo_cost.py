"""Estimate the run time of a program compiled for an H100, kernel by kernel, from its HLO text.

Each kernel takes the longer of its FLOPs at the matmul rate and its bytes at the memory bandwidth,
plus a launch. No kernel reaches those rates, so the estimated speed is an upper bound. Collectives
run at NVLink's rate, and overlap nothing.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

FLOPS_PER_SECOND = {"bf16": 700e12, "f32": 50e12}
BYTES_PER_SECOND = 3.0e12
LINK_BYTES_PER_SECOND = 4.5e11
LAUNCH_SECONDS = 2e-6

_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("partition-id", "replica-id", "opt-barrier", "after-all"),
}
_COLLECTIVE = re.compile(r"all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][a-z\-]*)\(([^)]*)\)(.*)")


class Shape(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]

    @property
    def num_bytes(self) -> float:
        return math.prod(self.sizes) * int(re.sub(r"\D+(\d*).*", r"\1", self.dtype) or 8) / 8


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    shapes: list[Shape]
    operands: list["Instruction"]
    attributes: str
    users: list["Instruction"] = field(default_factory=list)

    @property
    def num_bytes(self) -> float:
        return sum(shape.num_bytes for shape in self.shapes)

    def find_attribute(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match and match[1]


class Kernel(NamedTuple):
    kind: str  # matmul, attention, collective, memory or launch
    label: str


@dataclass(frozen=True)
class ControlFlow:
    """What a workload makes the program do, by the innermost matching `jax.named_scope`.

    Attributes:
        trip_counts: Of the loops without a static count, in program order.
        branches: The index that a conditional takes. Any other takes its slowest branch.
    """

    trip_counts: Mapping[str, Iterable[float]] = field(default_factory=dict)
    branches: Mapping[str, int] = field(default_factory=dict)


def estimate_kernel_seconds(hlo_text: str, control_flow: ControlFlow) -> dict[Kernel, float]:
    """Return the total seconds of each kernel.

    Raises:
        ValueError: If `control_flow` gives too few or too many trip counts.
    """
    computations, entry = _parse_module(hlo_text)
    trip_counts = {scope: iter(counts) for scope, counts in control_flow.trip_counts.items()}

    def get_trip_count(loop: Instruction) -> float:
        if static_count := loop.find_attribute(r'known_trip_count":\{"n":"(\d+)'):
            return int(static_count)
        count = next(trip_counts.get(_find_scope(loop, trip_counts), iter(())), None)
        if count is None:
            raise ValueError(f"no trip count for the loop {_get_op_name(loop)}")
        return count

    def add_seconds(
        total: dict[Kernel, float], part: dict[Kernel, float], count: float = 1
    ) -> None:
        for kernel, duration in part.items():
            total[kernel] += count * duration

    def estimate(name: str) -> dict[Kernel, float]:
        seconds: dict[Kernel, float] = defaultdict(float)
        for instruction in computations[name]:
            callees = re.findall(r"%([\w.\-]+)", instruction.attributes.partition("metadata=")[0])
            callees = [callee for callee in callees if callee in computations]
            if instruction.opcode == "while":
                count = get_trip_count(instruction)
                for callee in callees:  # the condition and the body
                    add_seconds(seconds, estimate(callee), count)
            elif instruction.opcode in ("conditional", "call"):
                if scope := _find_scope(instruction, control_flow.branches):
                    callees = [callees[control_flow.branches[scope]]]
                add_seconds(seconds, max(map(estimate, callees), key=lambda x: sum(x.values())))
            elif instruction.opcode not in _NO_KERNEL and not instruction.opcode.endswith("-done"):
                has_body = instruction.opcode in ("fusion", "fusion-start", "async-start")
                body = computations[callees[0]] if has_body else []
                kind, duration = _estimate_kernel(instruction, body)
                shape = "{}{}".format(*instruction.shapes[0]) if instruction.shapes else ""
                seconds[Kernel(kind, f"{instruction.name.rstrip('.0123456789')} {shape}")] += (
                    duration
                )
                seconds[Kernel("launch", "")] += LAUNCH_SECONDS
        return seconds

    seconds = estimate(entry)
    if unused := [scope for scope, counts in trip_counts.items() if next(counts, None) is not None]:
        raise ValueError(f"the program has fewer loops than trip counts for {unused}")
    return seconds


def _parse_module(hlo_text: str) -> tuple[dict[str, list[Instruction]], str]:
    """Return each computation's instructions with the root last, and the entry's name."""
    computations: dict[str, list[Instruction]] = {}
    by_name: dict[str, Instruction] = {}
    current: list[Instruction] = []
    entry = ""
    root = None
    for line in hlo_text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            is_root, name, result, opcode, arguments, attributes = match.groups()
            shapes = [
                Shape(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
                for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", result)
            ]
            operands = [by_name[operand] for operand in re.findall(r"%([\w.\-]+)", arguments)]
            instruction = by_name[name] = Instruction(name, opcode, shapes, operands, attributes)
            for operand in operands:
                operand.users.append(instruction)
            if is_root:
                root = instruction
            else:
                current.append(instruction)
        elif line == "}" and root:
            current.append(root)
            root = None
    return computations, entry


def _get_op_name(instruction: Instruction) -> str:
    return instruction.find_attribute(r'op_name="([^"]*)"') or instruction.name


def _find_scope(instruction: Instruction, scopes: Iterable[str]) -> str:
    op_name = _get_op_name(instruction)
    return max((scope for scope in scopes if scope in op_name), key=op_name.rfind, default="")


def _estimate_kernel(instruction: Instruction, body: list[Instruction]) -> tuple[str, float]:
    for inner in (instruction, *body):
        target = inner.find_attribute(r'custom_call_target="([^"]+)"') or ""
        memory_seconds = sum(x.num_bytes for x in inner.operands) / BYTES_PER_SECOND
        if target.startswith("__cublas"):
            output, left = inner.shapes[0], inner.operands[0].shapes[0]
            axis = int(inner.find_attribute(r'lhs_contracting_dimensions":\["(\d+)') or 0)
            rate = FLOPS_PER_SECOND.get(left.dtype, FLOPS_PER_SECOND["bf16"])
            compute_seconds = 2 * math.prod(output.sizes) * left.sizes[axis] / rate
            return "matmul", max(
                compute_seconds, memory_seconds + output.num_bytes / BYTES_PER_SECOND
            )
        if target.startswith("__cudnn$fmha"):
            queries, keys = (operand.shapes[0] for operand in inner.operands[:2])
            num_matmuls = 5 if target.endswith("Backward") else 2
            fraction = 0.5 if '"CAUSAL"' in inner.attributes else 1
            flops = 2 * num_matmuls * fraction * math.prod(queries.sizes) * keys.sizes[1]
            memory_seconds += inner.num_bytes / BYTES_PER_SECOND
            return "attention", max(flops / FLOPS_PER_SECOND["bf16"], memory_seconds)
        if _COLLECTIVE.match(inner.opcode):
            input_bytes = sum(operand.num_bytes for operand in inner.operands)
            num_bytes = 2 * input_bytes if "all-reduce" in inner.opcode else input_bytes
            if "all-gather" in inner.opcode:  # an asynchronous one lists its inputs as results too
                num_bytes = inner.num_bytes - input_bytes * (1 + inner.opcode.endswith("-start"))
            return "collective", num_bytes / LINK_BYTES_PER_SECOND
    if not body:
        num_bytes = instruction.num_bytes + sum(x.num_bytes for x in instruction.operands)
        return "memory", num_bytes / BYTES_PER_SECOND
    read_bytes = sum(_count_read_bytes(x) for x in body if x.opcode == "parameter")
    return "memory", (read_bytes + sum(_iterate_written_bytes(body[-1]))) / BYTES_PER_SECOND


def _count_read_bytes(value: Instruction) -> float:
    """A fusion reads only the slices of a sliced operand, and nothing of one updated in place."""
    total = 0.0
    for user in value.users:
        is_first_operand = user.operands[0] is value
        if user.opcode == "bitcast":
            total += _count_read_bytes(user)
        elif is_first_operand and user.opcode in ("slice", "dynamic-slice", "gather"):
            total += user.num_bytes
        elif not (is_first_operand and user.opcode in ("dynamic-update-slice", "scatter")):
            return value.num_bytes
    return min(total, value.num_bytes)


def _iterate_written_bytes(root: Instruction) -> Iterator[float]:
    if root.opcode in ("tuple", "bitcast"):
        for operand in root.operands:
            yield from _iterate_written_bytes(operand)
    elif root.opcode == "dynamic-update-slice":
        yield root.operands[1].num_bytes
    elif root.opcode == "scatter":
        yield root.operands[-1].num_bytes
    else:
        yield root.num_bytes
