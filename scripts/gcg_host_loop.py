"""Compare `nla gcg` at beta 0 with a host loop that retokenizes every candidate.

The loop is the published protocol: any token but a special one may be swapped in, and each
candidate is decoded and read by the ordinary `reconstruct`. It gets the same rows and budget.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from nla_jax import NLA, mse
from nla_jax.arithmetic import round_up
from nla_jax.data.eval_vectors import read_vectors
from nla_jax.gcg.candidates import TopKCandidates, select_top_k_candidates
from nla_jax.gcg.config import WIDTH_STEP, SearchConfig
from nla_jax.gcg.losses import TokenBatch
from nla_jax.gcg.runner import make_searcher
from nla_jax.gcg.search import Searcher
from nla_jax.inference.batching import pad_rows
from nla_jax.progress import make_progress_bar
from nla_jax.reporting.statistics import compute_paired_difference
from nla_jax.runtime.platform import JitFunction
from nla_jax.storage.files import read_json


@JitFunction
def propose_candidates(searcher: Searcher, texts: TokenBatch) -> TopKCandidates:
    loss = searcher.reconstruction_loss.with_encoded_prefix()
    gradients = (loss.ar.model, loss.differentiate(texts))
    return select_top_k_candidates(texts, searcher.token_filter, searcher.config.top_k, gradients)


def search_on_host(
    nla: NLA, searcher: Searcher, text: str, vector: Float[np.ndarray, " D"], seed: int
) -> float:
    """Return the final MSE."""
    ids, config, rng = nla.tokenizer.encode(text), searcher.config, np.random.default_rng(seed)
    current = mse(nla.reconstruct([text]), vector)[0]
    for _ in range(config.steps):
        texts = TokenBatch(*pad_rows([ids], round_up(len(ids), WIDTH_STEP)), vector[None])  # type: ignore[arg-type]
        options = np.asarray(propose_candidates(searcher, texts).tokens)[0, : len(ids)]
        indices = rng.permutation(options.size)[: config.candidates]
        candidates = np.tile(ids, (len(indices), 1))
        candidates[range(len(indices)), indices // config.top_k] = options.ravel()[indices]
        predicted = nla.reconstruct(nla.tokenizer.decode_all(candidates.tolist()))
        errors = mse(predicted, np.broadcast_to(vector, predicted.shape))
        if errors.min() < current:
            ids, current = candidates[errors.argmin()].tolist(), errors.min()
    return float(current)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nla")
    parser.add_argument("vectors", type=Path)
    parser.add_argument("rows", type=Path, help="what nla gcg wrote for them")
    arguments = parser.parse_args()
    nla, summary = NLA.load(arguments.nla), read_json(arguments.rows.with_suffix(".summary.json"))
    vectors, variance = read_vectors(nla, arguments.vectors).vectors, summary["variance"]
    searcher = make_searcher(
        nla, variance, SearchConfig(**{k: summary[k] for k in SearchConfig.model_fields})
    )
    tokens = np.arange(len(searcher.token_filter.round_trips))
    is_ordinary = (tokens < nla.tokenizer.size) & ~np.isin(tokens, list(nla.tokenizer.special_ids))
    is_allowed = jnp.asarray(is_ordinary)
    searcher = replace(
        searcher, token_filter=replace(searcher.token_filter, round_trips=is_allowed)
    )

    rows = list(map(json.loads, arguments.rows.read_bytes().splitlines()))
    rows = [row for row in rows if row["beta"] == 0 and not row["error"]]
    gains_on_device, gains_on_host = [], []
    for row in make_progress_bar("host loop", len(rows), iterable=rows):
        final_mse = search_on_host(nla, searcher, row["original"], vectors[row["row"]], row["row"])
        gains_on_device.append((row["mse_before"] - row["mse_after"]) / variance)
        gains_on_host.append((row["mse_before"] - final_mse) / variance)
    differences = np.subtract(gains_on_device, gains_on_host).tolist()
    result = {
        "gain": np.mean(gains_on_device),
        "host_loop_gain": np.mean(gains_on_host),
        "rows": len(rows),
        "share": sum(gains_on_device) / sum(gains_on_host),
        "difference": compute_paired_difference(differences, seed=0),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
