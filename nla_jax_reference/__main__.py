"""`python -m nla_jax_reference JOB.json` writes `results.json` and `arrays.npz` beside the job."""

import gc
import json
import sys
from pathlib import Path

import numpy as np
import torch

from nla_jax_reference.passes import run_base_model, run_reconstructor, run_verbalizer


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main(path: Path) -> None:
    job = json.loads(path.read_text())
    torch.set_grad_enabled(False)
    results, residuals = run_base_model(job)
    arrays = {"residuals": residuals}
    if "av" in job:
        release_memory()
        results |= run_verbalizer(job, residuals[job["layer"], :, -1])
    if "ar" in job:
        release_memory()
        results["explanations"] = results.get("explanations") or job["texts"]
        results["ar_ids"], arrays["reconstructions"] = run_reconstructor(
            job, results["explanations"]
        )
    path.with_name("results.json").write_text(json.dumps(results))
    np.savez(path.with_name("arrays.npz"), allow_pickle=False, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
