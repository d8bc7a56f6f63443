"""Reading, recomputing, training on and writing the dataset files of kitft and EasyNLA."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from nla_jax import NLA, InputError
from nla_jax.data.activations import (
    CONTEXT_COLUMN,
    DOCUMENT_COLUMN,
    EXPLANATION_COLUMN,
    VECTOR_COLUMN,
    conform_schemas,
    get_vectors,
)
from nla_jax.data.dataset_files import DatasetFile
from nla_jax.storage.parquet import ParquetRows
from tests.helpers import tiny_models
from tests.helpers.cli import run_cli, run_cli_json


@pytest.fixture
def easynla_data(reference):
    return reference / "easynla/qwen3/data"


def read_sidecar(path):
    return yaml.safe_load(path.with_name(f"{path.name}.nla_meta.yaml").read_text())


def copy_dataset(source, target, transform):
    pq.write_table(transform(pq.read_table(source)), target)
    shutil.copyfile(f"{source}.nla_meta.yaml", f"{target}.nla_meta.yaml")
    return target


def replace_cell(table, column, row, value):
    values = table[column].to_pylist()
    values[row] = value
    return table.drop_columns(column).append_column(column, pa.array(values))


def run_training(reference, output, *overrides, stage="label"):
    data = reference / "easynla/qwen3/data"
    files = {split: str(data / f"{split}_shuf.parquet") for split in ("av_sft", "ar_sft", "rl")}
    config = {"model": str(reference / "base/qwen3"), "layer": 3, "data": {"files": files}}
    config_path = output.parent / "config.yml"
    config_path.write_text(json.dumps(config))
    return run_cli_json("train", config_path, *overrides, "--stage", stage, "--out", output)


@pytest.mark.parametrize("stage", ["av_sft", "ar_sft", "rl"])
def test_dataset_command_reproduces_easynla_stage(easynla_data, tmp_path, stage):
    original, output = easynla_data / f"{stage}.parquet", tmp_path / "out.parquet"
    run_cli("dataset", original, "--out", output)
    assert pq.read_table(output).equals(pq.read_table(original))
    actual, expected = read_sidecar(output), read_sidecar(original)
    for key in ("stage", "row_count", "tokens", "prompt_templates"):
        assert actual[key] == expected[key]
    assert actual["extraction"].keys() == expected["extraction"].keys()


@pytest.mark.parametrize("split", ["av_sft", "ar_sft"])
def test_explanations_are_unwrapped_from_each_stage(easynla_data, split):
    file = DatasetFile(easynla_data / f"{split}.parquet")
    expected = pq.read_table(easynla_data / f"splits/{split}_explained.parquet")
    assert file.get_explanations(file.rows[:], 0) == expected[EXPLANATION_COLUMN].to_pylist()


@pytest.mark.parametrize("column", ["response", "explanation"])
def test_explanations_may_be_untagged(tmp_path, column):
    labels = ["first\nsecond", "<explanation>\nthird\n</explanation>"]
    pq.write_table(pa.table({CONTEXT_COLUMN: ["a", "b"], column: labels}), tmp_path / "a.parquet")
    file = DatasetFile(tmp_path / "a.parquet")
    assert file.get_explanations(file.rows[:], 0) == ["first\nsecond", "third"]


def test_dataset_command_recomputes_missing_vectors(reference, easynla_data, tmp_path):
    original, output = easynla_data / "av_sft.parquet", tmp_path / "out.parquet"
    source = copy_dataset(original, tmp_path / "a.parquet", lambda t: t.drop_columns(VECTOR_COLUMN))
    run_cli("dataset", source, "--model", reference / "base/qwen3", "--layer", 3, "--out", output)
    # EasyNLA's vectors were computed in bfloat16.
    actual, expected = (get_vectors(pq.read_table(path)) for path in (output, original))
    tiny_models.assert_close(actual, expected, 0.05)


def test_dataset_command_recomputes_vectors_for_another_model(reference, easynla_data, tmp_path):
    source, output = easynla_data / "av_sft.parquet", tmp_path / "out.parquet"
    gemma = reference / "base/gemma3_wrapper"
    with pytest.raises(InputError, match="give --layer"):
        run_cli("dataset", source, "--model", gemma, "--out", output)
    run_cli("dataset", source, "--model", gemma, "--layer", 6, "--out", output)
    table = pq.read_table(output)
    activations = NLA.load(base=gemma, layer=6).activations(table[CONTEXT_COLUMN][5].as_py())
    tiny_models.assert_close(get_vectors(table)[5], activations[-1])
    assert table["response"] == pq.read_table(source)["response"]
    gemma_sidecar = read_sidecar(reference / "easynla/gemma3_wrapper/data/rl.parquet")
    assert read_sidecar(output)["tokens"] == gemma_sidecar["tokens"]


def test_run_imports_and_exports_easynla_files(reference, easynla_data, tmp_path):
    overrides = [
        *("av.lora.rank=2", "ar.lora.rank=2", "av_sft.steps=1", "av_sft.batch_size=2"),
        *("mesh.fsdp=1", "mesh.data=1"),
        "teacher.ask={kind: openai, model: none, api_key_env: UNSET_KEY}",  # must stay unused
    ]
    run = tmp_path / "run"
    run_training(reference, run, *overrides, stage="av_sft")
    assert NLA.load(run / "av_sft").has("av")
    ids_by_split = {
        path.stem: set(pq.read_table(path)[DOCUMENT_COLUMN].to_pylist())
        for path in (run / "data").glob("*.parquet")
    }
    assert set(ids_by_split) == {"heldout", "av_sft", "ar_sft", "rl"}
    assert ids_by_split["heldout"]
    assert sum(map(len, ids_by_split.values())) == 36

    run_cli("dataset", run, "--out", tmp_path / "out")
    actual = pq.read_table(tmp_path / "out/av_sft.parquet")
    expected = pq.read_table(easynla_data / "av_sft_shuf.parquet")
    assert actual.schema == expected.schema
    assert actual.drop_columns("prompt").equals(expected.drop_columns("prompt"))


def test_run_uses_labels_of_explanation_column(reference, easynla_data, tmp_path):
    def add_labels(table):
        return table.append_column("explanation", pa.array(["my label"] * len(table)))

    source = copy_dataset(
        easynla_data / "splits/av_sft_raw.parquet", tmp_path / "a.parquet", add_labels
    )
    run_training(reference, tmp_path / "run", f"data.files.av_sft={source}")
    labels = pq.read_table(tmp_path / "run/data/av_sft.parquet")[EXPLANATION_COLUMN]
    assert set(labels.to_pylist()) == {"my label"}
    assert not (tmp_path / "run/data/av_sft_explained.parquet").exists()


def test_run_rejects_dataset_file_changed_before_resume(reference, easynla_data, tmp_path):
    original, source = easynla_data / "av_sft.parquet", tmp_path / "a.parquet"
    copy_dataset(original, source, lambda table: table)
    run_training(reference, tmp_path / "run", f"data.files.av_sft={source}")
    copy_dataset(original, source, lambda table: replace_cell(table, "response", 0, "new label"))
    with pytest.raises(InputError, match=r"a\.parquet has changed since"):
        run_training(reference, tmp_path / "run", f"data.files.av_sft={source}")


@pytest.mark.parametrize(
    ("cell", "overrides", "message"),
    [
        ((VECTOR_COLUMN, 7, [np.nan] * 64), [], "row 7 holds NaN"),
        ((VECTOR_COLUMN, 7, [1.0]), [], "row 7 has width 1"),
        (("response", 7, "<explanation>\ntruncated"), [], "row 7: its response"),
        (("response", 7, " "), [], "row 7: its response"),
        ((CONTEXT_COLUMN, 7, ""), ["data.recompute=true"], "row 7 has no detok"),
        (None, ["layer=2"], "holds layer 3 of"),
        (None, ["data.files.heldout={path}"], "all of its documents are held out"),
        (None, ["data.files.rl=null"], "has no rl"),
    ],
)
def test_invalid_dataset_writes_nothing(
    reference, easynla_data, tmp_path, cell, overrides, message
):
    path = copy_dataset(
        easynla_data / "av_sft.parquet",
        tmp_path / "invalid.parquet",
        lambda table: replace_cell(table, *cell) if cell else table,
    )
    overrides = [f"data.files.av_sft={path}", *(item.format(path=path) for item in overrides)]
    with pytest.raises(InputError, match=message):
        run_training(reference, tmp_path / "run", *overrides)
    assert not (tmp_path / "run").exists()


def test_conform_schemas_follows_first_table():
    narrow, wide = pa.table({"a": [1]}), pa.table({"a": [2], "b": [3]})
    assert pa.concat_tables(conform_schemas([narrow, wide])).to_pydict() == {"a": [1, 2]}
    assert pa.concat_tables(conform_schemas([wide, narrow]))["b"].to_pylist() == [3, None]


def test_parquet_rows_reads_slices_in_any_order(tmp_path):
    pq.write_table(pa.table({"n": range(3000)}), tmp_path / "a.parquet", row_group_size=1300)
    rows = ParquetRows(tmp_path / "a.parquet")
    for chunk in (slice(5, 9), slice(1000, 2700), slice(2990, 4000), slice(0, 2), slice(9, 9)):
        assert rows[chunk]["n"].to_pylist() == list(range(3000))[chunk]
