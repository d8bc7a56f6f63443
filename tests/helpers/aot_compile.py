"""Compile the real training steps at real sizes, with no weights, for simulated CPU devices.

`python -m tests.helpers.aot_compile "CONFIG TOPOLOGY STAGE" ...` prints each program's memory and
all-gathers. The argument `bad-sharding` injects a fault into the programs after it.
"""

import json
import re
import sys
from dataclasses import replace

import jax
import numpy as np
from benchmark.programs import ProgramBuilder, plan_stage

from nla_jax import make_mesh
from nla_jax.autoencoder.verbalizer import Verbalizer
from nla_jax.models.params import all_gather_params
from nla_jax.runtime.platform import PLATFORM_PROFILES


def build_step(config, costs, mesh):
    builder = ProgramBuilder.for_stage(config, costs, mesh)
    lengths = np.array([config.av.max_new_tokens])
    if costs.workload.is_rl:
        return builder.build_grpo(costs, lengths)
    return builder.build_sft(costs, lengths)[0]


def inspect_step(config, costs):
    compiled = build_step(config, costs, make_mesh(**costs.mesh.shape)).trace().lower().compile()
    memory, gathers = compiled.memory_analysis(), set()
    for line in compiled.as_text().splitlines():
        if match := re.search(r" = \(?\w+\[([\d,]+)\].* all-gather(?:-start)?\(", line):
            gathers.add((tuple(map(int, match[1].split(","))), "decode_step" in line))
    return {
        "state": memory.argument_size_in_bytes,
        "temporary": memory.temp_size_in_bytes,
        "gathers": sorted(gathers, key=lambda gather: -np.prod(gather[0])),
    }


def inject_bad_sharding():
    """Gather every layer before the layer loop, as a wrong constraint would."""
    compute_states = Verbalizer.compute_packed_states

    def compute_gathered_states(av, *arguments):
        params = all_gather_params(av.model.frozen_params, av.model.runtime.mesh, None)
        return compute_states(
            replace(av, model=replace(av.model, frozen_params=params)), *arguments
        )

    Verbalizer.compute_packed_states = compute_gathered_states
    jax.clear_caches()  # or a step that was traced earlier would be reused


if __name__ == "__main__":
    # Each further read size is the same attention again, and slow to compile.
    PLATFORM_PROFILES["cpu"] = replace(PLATFORM_PROFILES["cpu"], cache_read_sizes=1)
    for words in map(str.split, sys.argv[1:]):
        if words == ["bad-sharding"]:
            inject_bad_sharding()
        else:
            print(json.dumps(inspect_step(*plan_stage(*words))), flush=True)
