"""Activation patching, compared with unpatched forward passes and with PyTorch forward hooks."""

import numpy as np
import pytest
import torch

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.inference.activations import extract_activations
from nla_jax.inference.patching import Patch, extract_last_hidden_states, run_patched
from tests.helpers import tiny_models
from tests.models.test_against_transformers import load_models

NEW_TOKENS = 4


def collect_patch_results(model, prompts, patches):
    results = run_patched(model, prompts, patches, NEW_TOKENS)
    return {(result.prompt, result.patch): result for result in results}


def decode_with_torch_hook(model, ids, patch):
    def apply_patch(_module, _inputs, hidden_states):
        if hidden_states.shape[1] > 1 and patch.positions:
            positions = list(patch.positions)
            vectors = torch.tensor(patch.vectors)
            scale = hidden_states[0, positions].norm(dim=-1, keepdim=True) / vectors.norm(
                dim=-1, keepdim=True
            )
            hidden_states[0, positions] = vectors * scale if patch.norm_matched else vectors

    decoder = model.get_decoder()
    tokens = torch.tensor([ids])
    cache = None
    step_logits = []
    with torch.no_grad(), decoder.layers[patch.layer].register_forward_hook(apply_patch):
        for _ in range(NEW_TOKENS):
            output = model(input_ids=tokens, past_key_values=cache, use_cache=True)
            step_logits.append(output.logits[0, -1].numpy())
            tokens = output.logits[:, -1:].argmax(-1)
            cache = output.past_key_values
    return step_logits


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_patched_logits_and_tokens_match_torch_hook(tiny_model, family):
    """Prompts differ in length and in their patches, and two exceed the sliding window."""
    jax_model, torch_model, rows = load_models(tiny_model(family))
    prompts = [rows[0, :16].tolist(), rows[1, :11].tolist(), rows[1, :3].tolist()]
    patches = [
        [
            Patch(1, [-1], tiny_models.make_vectors(1)),
            Patch(1),
            Patch(2, [13, -1], tiny_models.make_vectors(2), False),
        ],
        [
            Patch(0, [-4, -2], tiny_models.make_vectors(2, 1)),
            Patch(3, [-1], tiny_models.make_vectors(1, 2), False),
        ],
        [Patch(1, [0, 1, 2], tiny_models.make_vectors(3, 3))],
    ]
    results = collect_patch_results(jax_model, prompts, patches)
    assert len(results) == 6
    for (prompt, patch), result in results.items():
        step_logits = decode_with_torch_hook(torch_model, prompts[prompt], patches[prompt][patch])
        tiny_models.assert_close(result.logits, step_logits[0])
        assert result.token_ids == np.argmax(step_logits, axis=-1).tolist()


@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 2, 2)])
def test_identity_donor_and_last_block_patches_match_equivalent_runs(tiny_model, mesh):
    model = PretrainedModel(tiny_model("qwen3")).load(tiny_models.make_runtime(*mesh))
    prompts = np.random.default_rng(0).integers(3, 200, (2, 8)).tolist()
    original, donor = (
        states[0] for states in extract_last_hidden_states(model, prompts, [1, 3], 8)
    )
    tiny_models.assert_close(original, extract_activations(model, 1, prompts[:1], [range(8)])[0])
    large_vector = 50 * tiny_models.make_vectors(1)
    patches = [
        Patch(1),
        Patch(1, range(8), original, norm_matched=False),
        Patch(1, range(8), 3 * original),
        Patch(1, range(8), donor, norm_matched=False),
        Patch(3, [-1], large_vector),
        Patch(3, [-1], large_vector, norm_matched=False),
    ]
    results = collect_patch_results(model, prompts, [patches, [Patch(1)]])
    for identity_index in (1, 2):
        tiny_models.assert_close(results[0, identity_index].logits, results[0, 0].logits)
        assert results[0, identity_index].token_ids == results[0, 0].token_ids
    tiny_models.assert_close(results[0, 3].logits, results[1, 0].logits)
    tiny_models.assert_close(results[0, 4].logits, results[0, 5].logits)
    assert not np.allclose(results[0, 0].logits, results[1, 0].logits, atol=0.01)
