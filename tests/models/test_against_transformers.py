"""Residuals, logits, gradients and greedy tokens against transformers, in float32."""

import re
from copy import deepcopy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.inference.generation import GenerationRequest, generate
from nla_jax.inference.sampling import SamplingParams, make_row_keys, make_row_seeds
from nla_jax.models.hooks import ActivationCapture
from nla_jax.models.logprobs import compute_token_logprobs
from nla_jax.models.lora import compute_lora_scale, unfreeze_params
from nla_jax.models.params import PROJECTIONS, LayerSelection
from nla_jax.models.transformer import compute_logits, forward
from tests.helpers import tiny_models

LENGTH = 40  # Longer than the sliding windows, which are 6 and 16.
NEW_TOKENS = 10
SOURCES = [
    *(("tiny", family) for family in tiny_models.FAMILIES),
    *(("shared", name) for name in ["llama", "qwen2", "qwen3", "gemma3_text", "gemma3_wrapper"]),
    ("hub", "HuggingFaceTB/SmolLM2-135M-Instruct"),
]
POSITIONS = np.tile(np.arange(LENGTH), (2, 1))


def load_models(source):
    checkpoint = PretrainedModel(source)
    jax_model = checkpoint.load(tiny_models.make_runtime())
    # transformers gives probability to ids that the tokenizer lacks.
    jax_model = replace(jax_model, config=replace(jax_model.config, num_tokens=None))
    torch_model = AutoModelForCausalLM.from_pretrained(
        checkpoint.directory, dtype=torch.float32, attn_implementation="eager"
    )
    rows = checkpoint.tokenizer.encode_all(
        [" ".join(tiny_models.make_texts(2, seed)) for seed in (1, 2)], True
    )
    return jax_model, torch_model.eval(), np.array([row[:LENGTH] for row in rows])


def stack_torch_tensors(named_tensors):
    """Convert PyTorch's language-model tensors to nla_jax parameter names, stacked by layer."""
    params = {}
    for key, tensor in named_tensors:
        if tensor is None or "vision" in key:
            continue
        if match := re.search(r"layers\.\d+\.(?:self_attn\.|mlp\.)?(\w+\.\w+)", key):
            params.setdefault(match[1].lower(), []).append(tensor.detach().numpy())
        else:
            params[key.split(".")[-2]] = tensor.detach().numpy()
    return {name: np.array(value) for name, value in params.items()}


def compute_torch_gradients(model, tokens):
    ids = torch.tensor(tokens)
    logits = model(ids).logits[:, :-1]
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
    return stack_torch_tensors((key, parameter.grad) for key, parameter in model.named_parameters())


@jax.jit
def compute_jax_gradients(model, tokens):
    def compute_loss(trainable_params):
        tuned_model = model.with_trainable_params(trainable_params)
        hidden = forward(tuned_model, tokens, jnp.asarray(POSITIONS)).hidden
        return -compute_token_logprobs(tuned_model, hidden[:, :-1], tokens[:, 1:]).mean()

    return jax.grad(compute_loss)(model.trainable_params)


@pytest.fixture(scope="module", params=SOURCES, ids="-".join)
def models_and_tokens(request):
    kind, name = request.param
    if kind == "tiny":
        return load_models(request.getfixturevalue("tiny_model")(name))
    return load_models(
        request.getfixturevalue("reference") / "base" / name if kind == "shared" else name
    )


def test_residuals_and_logits_match_transformers(models_and_tokens):
    jax_model, torch_model, tokens = models_and_tokens
    num_layers = jax_model.config.num_hidden_layers
    blocks = getattr(torch_model.model, "language_model", torch_model.model).layers
    residuals = []
    hooks = [
        block.register_forward_hook(lambda _, __, out: residuals.append(out)) for block in blocks
    ]
    with torch.no_grad():
        output = torch_model(torch.tensor(tokens), output_hidden_states=True)
    for hook in hooks:
        hook.remove()

    @jax.jit
    def run_forward(model, tokens, capture):
        result = forward(model, tokens, capture.positions, capture=capture)
        return result.captured, compute_logits(model, result.hidden)

    captured, logits = run_forward(
        jax_model, tokens, ActivationCapture(np.arange(-1, num_layers), POSITIONS)
    )
    # Compare per token, because the first token's large norm would hide errors in the others.
    for actual, expected in zip(
        [*captured, logits], [output.hidden_states[0], *residuals, output.logits], strict=True
    ):
        error = np.linalg.norm(actual - expected.numpy(), axis=-1)
        assert (error <= 1e-4 * np.linalg.norm(expected.numpy(), axis=-1)).all()


def test_greedy_tokens_match_transformers(models_and_tokens):
    jax_model, torch_model, tokens = models_and_tokens
    expected = torch.tensor(tokens)
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            expected = torch.cat([expected, torch_model(expected).logits[:, -1:].argmax(-1)], dim=1)

    @jax.jit
    def generate_greedily(model, tokens):
        keys = make_row_keys(make_row_seeds(0, 2))
        max_lengths = jnp.full(2, NEW_TOKENS)
        request = GenerationRequest(keys, max_lengths, SamplingParams.create(0.0), NEW_TOKENS, ())
        return generate(model, tokens, jnp.asarray(POSITIONS), request)

    assert generate_greedily(jax_model, tokens).to_lists() == expected[:, LENGTH:].tolist()


def test_weight_gradients_match_transformers(models_and_tokens):
    jax_model, torch_model, tokens = models_and_tokens
    trainable = unfreeze_params(jax_model, LayerSelection(jax_model.config.num_hidden_layers))
    # On some CPUs, the float32 rounding error of PyTorch alone reaches the tolerance.
    float64_model = deepcopy(torch_model).double()
    tiny_models.assert_close(
        compute_jax_gradients(trainable, tokens), compute_torch_gradients(float64_model, tokens)
    )


@pytest.mark.parametrize("rank_stabilized", [False, True])
def test_lora_gradients_match_peft(tiny_model, rank_stabilized):
    jax_model, torch_model, tokens = load_models(tiny_model("qwen2"))
    lora_config = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        use_rslora=rank_stabilized,
        target_modules=list(PROJECTIONS),
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    torch_model = peft.get_peft_model(torch_model, lora_config)
    trainable_params = stack_torch_tensors(
        (key, p) for key, p in torch_model.named_parameters() if p.requires_grad
    )
    jax_model = replace(
        jax_model,
        trainable_params=trainable_params,
        lora_scale=compute_lora_scale(4, 6, rank_stabilized),
    )
    tiny_models.assert_close(
        compute_jax_gradients(jax_model, tokens), compute_torch_gradients(torch_model, tokens)
    )
