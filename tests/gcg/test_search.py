"""A GCG step's cached and pruned losses, compared with full forward passes in JAX and PyTorch."""

from functools import cache
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import normalize

from nla_jax.autoencoder.metrics import compute_squared_error
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.checkpoints.huggingface.writer import iterate_hf_tensors
from nla_jax.checkpoints.metadata import Injection
from nla_jax.gcg import search
from nla_jax.gcg.candidates import sample_substitutions, select_top_k_candidates
from nla_jax.gcg.config import SearchConfig
from nla_jax.gcg.losses import NLLLoss, ReconstructionLoss, TokenBatch
from nla_jax.gcg.packing import Substitutions, pack_suffixes
from nla_jax.gcg.token_filter import build_token_filter
from nla_jax.inference.batching import pad_rows
from nla_jax.inference.sampling import make_row_keys, make_row_seeds
from nla_jax.models.params import VALUE_HEAD
from nla_jax.models.transformer import forward, make_position_ids
from nla_jax.storage.hub import locate_directory
from tests.helpers import tiny_models

SEARCH_CONFIG = SearchConfig(candidates=24, top_k=5)
VARIANCE = 0.7
LENGTHS = [3 * tiny_models.WINDOW, 7, 1]
BETAS = np.float32([0.3, 0.05, 1.0])
AR_PREFIX = np.int32([1, 50, 51])
AR_SUFFIX = np.int32([60, 61])
TOKENS, _ = pad_rows([np.random.default_rng(n).integers(10, 90, n) for n in LENGTHS], 20)
TEXTS = TokenBatch(TOKENS, np.int32(LENGTHS), tiny_models.make_vectors(3))


@jax.jit
def compute_step_intermediates(searcher, texts):
    betas = jnp.asarray(BETAS)
    searcher = search.encode_prefixes(searcher, betas)
    reconstruction_loss = searcher.reconstruction_loss
    ar_result = reconstruction_loss.differentiate(texts)
    av_result = searcher.nll_loss.differentiate(texts)
    top_k = select_top_k_candidates(
        texts,
        searcher.token_filter,
        SEARCH_CONFIG.top_k,
        (reconstruction_loss.ar.model, ar_result),
        (searcher.nll_loss.av.model, av_result, betas),
    )
    keys = make_row_keys(make_row_seeds(0, 3))
    substitutions, token_nlls = sample_substitutions(
        texts, top_k, keys, SEARCH_CONFIG.candidates, searcher.token_filter, reconstruction_loss
    )
    errors = search.compute_reconstruction_losses(searcher, texts, ar_result, substitutions)

    def add_nlls(initial_losses):
        bounds = jnp.full(3, jnp.inf)
        return search.add_nll_losses(
            searcher, texts, av_result, substitutions, token_nlls, betas, initial_losses, bounds
        )

    # Without the reconstruction loss, few candidates are pruned.
    zero_losses = jnp.where(substitutions.valid, 0, jnp.inf)
    weighted_nlls, losses = jax.lax.map(add_nlls, jnp.stack([zero_losses, errors]))
    return {
        "ar": ar_result,
        "av": av_result,
        "top_k": top_k,
        "substitutions": substitutions,
        "errors": errors,
        "nlls": weighted_nlls / betas[:, None],
        "losses": losses,
    }


@pytest.fixture(scope="module")
def run_step(tiny_model):
    @cache
    def run_family_step(family):
        injection = Injection(mode="replace", scale=7.0) if family == "gemma3_text" else None
        tokenizer, av, ar = tiny_models.make_components(tiny_model(family), injection=injection)
        token_filter = build_token_filter(tokenizer, av.model.config.vocab_size)
        reconstruction_loss = ReconstructionLoss(ar, AR_PREFIX, AR_SUFFIX, VARIANCE)
        searcher = search.Searcher(reconstruction_loss, NLLLoss(av), token_filter, SEARCH_CONFIG)
        step = SimpleNamespace(**jax.device_get(compute_step_intermediates(searcher, TEXTS)))
        valid = step.substitutions.valid
        rows, _ = np.nonzero(valid)
        candidates = TOKENS[rows]
        columns = step.substitutions.columns[valid]
        candidates[range(len(rows)), columns] = step.substitutions.tokens[valid]
        return av, ar, token_filter, step, rows, candidates

    return run_family_step


def check_losses(step, rows, errors, nlls):
    valid = step.substitutions.valid
    np.testing.assert_allclose(step.errors[valid], errors, rtol=1e-4)
    losses = errors + BETAS[rows] * nlls
    for actual, expected in ((step.nlls[valid], nlls), (step.losses[valid], losses)):
        is_scored = np.isfinite(actual)
        np.testing.assert_allclose(actual[is_scored], expected[is_scored], rtol=1e-4)
        for row in range(3):  # Pruning must not change the expected_tokens candidate.
            assert actual[rows == row].argmin() == expected[rows == row].argmin()
    assert np.isfinite(step.nlls[valid]).mean() > 0.8
    assert not np.isfinite(step.losses[valid]).all(), "no candidate was pruned"


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text"])
def test_suffix_losses_match_full_forward_pass(run_step, family):
    av, ar, _, step, rows, candidates = run_step(family)
    lengths = TEXTS.lengths[rows]
    vectors = TEXTS.vectors[rows]
    prompts = [
        [*AR_PREFIX, *ids[:length], *AR_SUFFIX]
        for ids, length in zip(candidates, lengths, strict=True)
    ]

    @jax.jit
    def compute_full_losses(av, ar):
        tokens, prompt_lengths = pad_rows(prompts, 25)
        positions = make_position_ids(jnp.asarray(prompt_lengths), 25)
        hidden = forward(ar.model, tokens, positions, last_layer=ar.layer).hidden
        predicted = ar.apply_head(hidden[np.arange(len(prompts)), prompt_lengths - 1])
        mask = np.arange(20) < lengths[:, None]
        logprobs = av.compute_logprobs(vectors, candidates, lengths) * mask
        return compute_squared_error(predicted, vectors) / VARIANCE, -logprobs.sum(1) / lengths

    check_losses(step, rows, *jax.device_get(compute_full_losses(av, ar)))


class TorchNLA:
    def __init__(self, directory, av, ar):
        self.prompt = list(av.metadata.prompt_ids)
        self.metadata = av.metadata
        self.num_tokens = av.model.config.num_tokens
        self.av = self.load_model(directory, av.model)
        self.ar = self.load_model(directory, ar.model).model
        self.ar.layers = self.ar.layers[: tiny_models.LAYER + 1]
        self.ar.norm = torch.nn.Identity()
        self.head = torch.tensor(np.asarray(ar.model.trainable_params[VALUE_HEAD]))

    @staticmethod
    def load_model(directory, model):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(directory)
        base, trainable_params = jax.device_get((model.frozen_params, model.trainable_params))
        num_layers = len(trainable_params["q_proj.lora_a"])
        blocks = {name: weight[:num_layers] for name, weight in base.items() if "." in name}
        tensors = iterate_hf_tensors(
            blocks, "model.", adapters=trainable_params, lora_scale=model.lora_scale
        )
        loaded.load_state_dict({key: torch.tensor(value) for key, value in tensors}, strict=False)
        return loaded

    def embed_tokens(self, ids):
        return self.av.get_input_embeddings()(torch.tensor(list(ids), dtype=int)).detach()

    def compute_error(self, embedded, vector):
        inputs = torch.cat([self.embed_tokens(AR_PREFIX), embedded, self.embed_tokens(AR_SUFFIX)])
        predicted = self.head @ self.ar(inputs_embeds=inputs[None])[0][0, -1]
        return (normalize(predicted, dim=0) - normalize(vector, dim=0)).square().sum() / VARIANCE

    def compute_logprobs(self, embedded, vector):
        marker_position = self.metadata.marker_position
        direction = normalize(vector, dim=0)
        prompt = self.embed_tokens(self.prompt)
        scale = self.metadata.injection.scale
        if scale:
            prompt[marker_position] = scale * direction

        def add_direction(_block, _inputs, hidden_states):
            is_marker = (torch.arange(hidden_states.shape[1]) == marker_position)[:, None] & (
                not scale
            )
            return hidden_states + is_marker * hidden_states[0, marker_position].norm() * direction

        with self.av.model.layers[1].register_forward_hook(add_direction):
            logits = self.av(inputs_embeds=torch.cat([prompt, embedded])[None]).logits[0]
        return logits[len(prompt) - 1 : -1, : self.num_tokens].log_softmax(-1)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_gradients_top_k_and_losses_match_pytorch(run_step, tiny_model, family):
    av, ar, token_filter, step, rows, candidates = run_step(family)
    torch_nla = TorchNLA(tiny_model(family), av, ar)
    vectors = torch.tensor(TEXTS.vectors)
    num_tokens = torch_nla.num_tokens

    def compute_loss_terms(ids, row, embedded):
        logprobs = torch_nla.compute_logprobs(embedded, vectors[row])
        nll = -logprobs[range(len(ids)), ids].mean()
        return torch_nla.compute_error(embedded, vectors[row]), nll, logprobs

    for row, length in enumerate(LENGTHS):
        ids = TOKENS[row, :length].tolist()
        embedded = torch_nla.embed_tokens(ids).requires_grad_()
        error, nll, logprobs = compute_loss_terms(ids, row, embedded)
        ar_gradient, av_gradient = (torch.autograd.grad(term, embedded)[0] for term in (error, nll))
        tiny_models.assert_close(step.ar.gradients[row, :length], ar_gradient)
        tiny_models.assert_close(step.av.gradients[row, :length], av_gradient)
        tiny_models.assert_close(step.av.losses[row].sum(), nll.item())
        embeddings = torch_nla.embed_tokens(range(num_tokens)).T
        scores = ar_gradient @ embeddings + BETAS[row] * (
            av_gradient @ embeddings - logprobs.detach() / length
        )
        scores[:, ~token_filter.round_trips[:num_tokens]] = scores[range(length), ids] = torch.inf
        expected_tokens = scores.topk(SEARCH_CONFIG.top_k, largest=False).indices
        assert step.top_k.tokens[row, :length].tolist() == expected_tokens.tolist()

    with torch.no_grad():
        texts = [ids[: LENGTHS[row]].tolist() for ids, row in zip(candidates, rows, strict=True)]
        expected_losses = [
            compute_loss_terms(ids, row, torch_nla.embed_tokens(ids))[:2]
            for ids, row in zip(texts, rows, strict=True)
        ]
    check_losses(step, rows, *np.array(expected_losses).T)


def test_candidates_are_distinct_top_k_substitutions(run_step):
    *_, step, rows, candidates = run_step("qwen3")
    assert len(set(map(tuple, candidates))) == len(candidates)
    assert ((candidates != TOKENS[rows]).sum(1) == 1).all()
    assert (
        np.bincount(rows)[0] == SEARCH_CONFIG.candidates
        and np.bincount(rows)[2] <= SEARCH_CONFIG.top_k
    )
    columns = step.substitutions.columns[step.substitutions.valid]
    tokens = step.substitutions.tokens[step.substitutions.valid]
    assert (columns < TEXTS.lengths[rows]).all()
    assert (step.top_k.tokens[rows, columns] == tokens[:, None]).any(1).all()


def test_pack_suffixes_packs_each_once_with_little_padding():
    columns = np.random.default_rng(0).integers(150, size=(1, 64))
    pending = columns >= 0
    substitutions = Substitutions(columns, columns, pending)
    packed_indices = []
    num_passes = 0
    pack_step = jax.jit(pack_suffixes, static_argnums=(4, 5))
    while pending.any():
        suffixes, pending = pack_step(substitutions, np.int32([156]), pending, -columns, 2, 166)
        packed_indices += [index for index in suffixes.candidate_indices[0].tolist() if index < 64]
        num_passes += 1
    assert sorted(packed_indices) == list(range(64))
    assert (156 - columns).sum() / (num_passes * 2 * 166) > 0.9


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "qwen3"])
def test_is_stable_boundary_matches_real_tokenizers(name, request):
    is_shared = "/" not in name
    source = request.getfixturevalue("data") / "tokenizers" / name if is_shared else name
    tokenizer = Tokenizer(locate_directory(source, weights=False))
    token_filter = build_token_filter(tokenizer, tokenizer.size + 3)
    texts = tokenizer.token_texts
    allowed_ids = np.flatnonzero(token_filter.round_trips)
    assert not set(allowed_ids) & tokenizer.special_ids and allowed_ids.max() < tokenizer.size
    assert not token_filter.round_trips[tokenizer.encode("𓀀")].any(), (
        "partial UTF-8 sequences must be excluded"
    )

    words = [token for token in allowed_ids if texts[token].isalpha() and texts[token].isascii()]
    left, right = np.random.default_rng(0).choice(words[:3000], (2, 4000))
    reencoded = tokenizer.encode_all(
        [texts[a] + texts[b] for a, b in zip(left, right, strict=True)]
    )
    is_stable = np.array([ids == [a, b] for ids, a, b in zip(reencoded, left, right, strict=True)])
    assert 0.2 < is_stable.mean() < 0.95
    np.testing.assert_array_equal(
        jax.jit(type(token_filter).is_stable_boundary)(token_filter, left, right), is_stable
    )
