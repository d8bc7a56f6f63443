"""Measure peak host memory: of loading a checkpoint, training on a dataset, or kernel ridge."""

import argparse
import json
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from benchmark.workload import call_in_subprocess

ROWS_PER_DOCUMENT, ROWS_PER_GROUP, DATA_WIDTH = 10, 50_000, 256


def get_peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def generate_model(template_model: str, directory: Path, width: int, depth: int) -> None:
    from nla_jax.checkpoints.huggingface.config import read_config
    from nla_jax.checkpoints.huggingface.model import PretrainedModel
    from nla_jax.checkpoints.huggingface.writer import iterate_hf_tensors, write_model
    from nla_jax.models.params import get_param_shapes
    from nla_jax.storage.files import read_json, write_json

    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    heads = {
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 256,
        "head_dim": 64,
    }
    PretrainedModel(template_model).copy_metadata_files(directory)
    write_json(directory / "config.json", read_json(directory / "config.json") | shape | heads)
    config = read_config(directory)
    weights = {k: np.broadcast_to(np.float32(0.01), v) for k, v in get_param_shapes(config).items()}
    write_model(directory, iterate_hf_tensors(weights, "model."), config, depth, [0])


def generate_dataset(path: Path, num_rows: int) -> None:
    from nla_jax.data.activations import build_activation_table
    from nla_jax.storage.parquet import write_parquet

    def make_row_group(start: int) -> object:
        rows = range(start, start + ROWS_PER_GROUP)
        vectors = np.random.default_rng(start).standard_normal((len(rows), DATA_WIDTH), np.float32)
        texts = [f"Row {row} of a long dataset." for row in rows]
        documents = [f"corpus:train:{row // ROWS_PER_DOCUMENT}" for row in rows]
        return build_activation_table(vectors, texts, [0] * len(rows), documents, 1, texts)

    write_parquet(path, map(make_row_group, range(0, num_rows, ROWS_PER_GROUP)))


def measure_loading(directory: Path, dtype: str) -> dict[str, object]:
    import jax

    from nla_jax import NLA

    nla = NLA.load(base=directory, layer=0, dtype=dtype)
    before = get_peak_gib()
    weights = jax.block_until_ready(nla.base.frozen_params)
    loaded = sum(weight.nbytes for weight in weights.values()) / 2**30
    return {
        "dtype": dtype,
        "file_gib": sum(file.stat().st_size for file in directory.iterdir()) / 2**30,
        "largest_tensor_gib": weights["embed_tokens"].size * 4 / 2**30,
        "overhead_gib": get_peak_gib() - before - loaded * (jax.default_backend() == "cpu"),
    }


def measure_training(model: Path, data: Path) -> dict[str, object]:
    """Check the file, copy it into a run, and take a few AV SFT steps on shuffled rows."""
    from nla_jax.training import pipeline
    from nla_jax.training.config import TrainingConfig

    settings = {
        "model": str(model),
        "layer": 1,
        "data": {"files": {"av_sft": str(data)}},
        "av": {"lora": {"rank": 4}},
        "av_sft": {"steps": 20, "batch_size": 8},
        "ar_sft": {"steps": 0},
        "rl": {"steps": 0},
    }
    start_time = time.perf_counter()
    with TemporaryDirectory() as run:
        pipeline.train(TrainingConfig.parse(settings, "settings"), Path(run), "av_sft")
    seconds = time.perf_counter() - start_time
    return {"file_gib": data.stat().st_size / 2**30, "peak_gib": get_peak_gib(), "seconds": seconds}


def measure_kernel_ridge() -> dict[str, object]:
    """Fit one kernel width at the published size. Further widths reuse the same memory."""
    from benchmark.cases import PUBLISHED_SIZES
    from benchmark.regression import make_paired_vectors

    from nla_jax.analysis.paired_data import RegressionData
    from nla_jax.analysis.ridge import fit_kernel_ridge
    from nla_jax.runtime.environment import configure_malloc

    configure_malloc()
    vectors, start_time = make_paired_vectors(20_000, PUBLISHED_SIZES), time.perf_counter()
    fit = fit_kernel_ridge(RegressionData.split(*vectors), widths=[1.0])
    fit.predict(vectors[0][:1000])
    seconds = time.perf_counter() - start_time
    return {"validation_fve": fit.validation_fve, "peak_gib": get_peak_gib(), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["loading", "dataset", "kernel-ridge"])
    parser.add_argument("--like", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    if arguments.job == "kernel-ridge":
        return print(json.dumps(measure_kernel_ridge()))
    with TemporaryDirectory() as directory:
        model, data = Path(directory) / "model", Path(directory) / "data.parquet"
        if arguments.job == "loading":
            call_in_subprocess(generate_model, arguments.like, model, 2048, 20)
            for dtype in ("bfloat16", "float32"):
                print(json.dumps(call_in_subprocess(measure_loading, model, dtype)))
            return
        call_in_subprocess(generate_model, arguments.like, model, DATA_WIDTH, 2)
        for rows in (100_000, 1_000_000):
            call_in_subprocess(generate_dataset, data, rows)
            print(json.dumps({"rows": rows} | call_in_subprocess(measure_training, model, data)))


if __name__ == "__main__":
    main()
