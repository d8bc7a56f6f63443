"""The fused attention kernels against XLA's attention. A CPU simulates them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nla_jax.models.attention import NO_WINDOW, Branches, KeyValues, compute_attention
from nla_jax.models.fused_attention import choose_kernel, compute_fused_attention
from nla_jax.models.transformer import make_position_ids
from nla_jax.planning.hardware import Hardware
from nla_jax.planning.model_presets import MODEL_PRESETS
from nla_jax.runtime import platform
from nla_jax.runtime.config import Runtime
from tests.helpers import tiny_models

QWEN, GEMMA = MODEL_PRESETS["Qwen/Qwen3-8B"], MODEL_PRESETS["google/gemma-3-12b-it"]
IS_CPU = jax.default_backend() == "cpu"


@pytest.fixture(scope="module")
def compute_gradients(tiny_model):
    """The rows pass the sliding window, and have padding and a shared prefix."""
    responses = np.random.default_rng(0).integers(3, 200, (4, 11))
    lengths, vectors = np.array([11, 2, 7, 0]), tiny_models.make_vectors(4)

    def compute_loss(params, av):
        logprobs = av.with_trainable_params(params).compute_logprobs(vectors, responses, lengths)
        return jnp.where(np.arange(11) < lengths[:, None], logprobs, 0).sum()

    def compute(runtime):
        _, av, _ = tiny_models.make_components(tiny_model("gemma3_text"), runtime)
        return step(av.model.trainable_params, av)

    step = jax.jit(jax.value_and_grad(compute_loss))
    return compute


@pytest.mark.skipif(not IS_CPU, reason="only a CPU simulates both kernels in float32")
@pytest.mark.parametrize(("kernel", "mesh"), [("splash", (2, 1, 2)), ("cudnn", (1, 1, 4))])
def test_simulated_kernel_matches_xla(compute_gradients, kernel, mesh):
    actual = compute_gradients(tiny_models.make_runtime(*mesh, attention=kernel))
    tiny_models.assert_close(actual, compute_gradients(tiny_models.make_runtime()))


@pytest.mark.parametrize(
    ("prefix_length", "window", "is_packed"),
    [(0, NO_WINDOW, False), (37, 100, False), (37, NO_WINDOW, True)],
)
def test_kernel_matches_xla_in_bfloat16(prefix_length, window, is_packed):
    """This runs the real kernel on an accelerator, and cuDNN's call through XLA on a CPU."""
    kernel = "splash" if jax.default_backend() == "tpu" else "cudnn"
    if kernel == "splash" and is_packed:
        pytest.skip("splash attention does not run packed rows")
    rng, runtime = np.random.default_rng(0), tiny_models.make_runtime(dtype="bfloat16")
    config = replace(QWEN, windows=(window,) * QWEN.num_hidden_layers)
    positions, branches = make_position_ids(jnp.array([301, 150, 0]), 301, prefix_length), None
    if is_packed:
        positions = jnp.where(
            positions < 0, positions, prefix_length + (positions - prefix_length) % 110
        )
        branches = Branches(
            jnp.full_like(positions, prefix_length), jnp.indices(positions.shape)[1]
        )
    source_positions = [x for x in (jnp.arange(prefix_length)[None], positions) if x.size]
    queries, cotangent = rng.normal(0, 0.1, (2, 3, 301, 4, 128)).astype(np.float32)
    arrays = [
        jnp.bfloat16(rng.normal(size=(2, len(x), 2, x.shape[1], 128))) for x in source_positions
    ]

    def differentiate(attend):
        def compute_output(queries, arrays):
            pairs = zip(arrays, source_positions, strict=True)
            output = attend(queries, [KeyValues(keys.mT, values, x) for (keys, values), x in pairs])
            return jnp.where((positions >= 0)[..., None, None], output.astype(jnp.float32), 0)

        output, pullback = jax.vjp(jax.jit(compute_output), queries, arrays)
        return output, pullback(cotangent)

    actual = differentiate(
        lambda q, kv: compute_fused_attention(kernel, q, kv, window, config, runtime, branches)
    )
    expected = differentiate(
        lambda q, kv: compute_attention(q, positions, kv, window, "bfloat16", branches)
    )
    tiny_models.assert_close(actual, expected, 0.02)  # a few roundings of 2**-8 each


def test_choose_kernel_depends_on_platform_length_and_packing():
    tpu, gpu = (
        Runtime(Hardware.from_topology(name).make_mesh(8, 1, 1), "bfloat16")
        for name in ("v5e-8", "h100-8")
    )
    assert [choose_kernel(QWEN, runtime, 4096) for runtime in (tpu, gpu)] == ["splash", "cudnn"]
    assert [choose_kernel(QWEN, runtime, 540, True) for runtime in (tpu, gpu)] == ["xla", "cudnn"]
    assert choose_kernel(QWEN, tiny_models.make_runtime(), 4096) == "xla"
    assert choose_kernel(QWEN, tpu, 200) == choose_kernel(GEMMA, gpu, 4096) == "xla"
    assert choose_kernel(GEMMA, replace(gpu, attention="cudnn"), 200) == "cudnn"


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.5", False), ("8.0", True), ("10.0", True), ("gfx942", False)]
)
def test_cudnn_attention_requires_ampere(capability, expected):
    assert platform.is_ampere_or_later(capability) == expected
