"""A run's data after training: changed inputs, decontamination and export."""

import json
import shutil
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nla_jax import NLA, Explanation, InputError, evaluate, score
from nla_jax.data.activations import CONTEXT_COLUMN, DOCUMENT_COLUMN, EXPLANATION_COLUMN
from nla_jax.data.dataset_files import DatasetFile
from nla_jax.progress import logger
from nla_jax.training.config import load_config
from nla_jax.training.context import TrainingContext
from nla_jax.training.heldout import load_heldout_rows
from nla_jax.training.stages.extract import FINGERPRINTS_FILE
from tests.helpers import tiny_models
from tests.helpers.cli import run_cli


def replace_column(path, column, transform):
    table = pq.read_table(path)
    values = pa.array(transform(table[column].to_pylist()))
    pq.write_table(table.set_column(table.schema.get_field_index(column), column, values), path)


@pytest.fixture
def corpus_directory(config, tmp_path):
    directory = tmp_path / "corpus"
    directory.mkdir()
    shutil.copy(load_config(config).data.corpus, directory / "texts.jsonl")
    return directory


@pytest.fixture
def run_extraction(config, corpus_directory, tmp_path):
    """Run the extract stage on `corpus_directory`, and return a function that repeats it."""

    def run_stage():
        overrides = (f"data.corpus={corpus_directory}", "av_sft.steps=0", "rl.steps=0")
        run_cli("train", config, *overrides, "--stage", "extract", "--out", tmp_path / "run")

    run_stage()
    return run_stage


def test_resume_rejects_changed_corpus(corpus_directory, run_extraction):
    (corpus_directory / "more.txt").write_text("another text")
    with pytest.raises(InputError, match=r"more\.txt was added since"):
        run_extraction()
    (corpus_directory / "more.txt").unlink()
    path = corpus_directory / "texts.jsonl"
    path.write_text(path.read_text().replace("cat", "dog"))
    with pytest.raises(InputError, match=r"texts\.jsonl has changed since"):
        run_extraction()


def test_resume_accepts_touched_or_deleted_corpus(corpus_directory, run_extraction, tmp_path):
    output = tmp_path / "run/data/heldout.parquet"
    expected = pq.read_table(output)
    for change in (
        (corpus_directory / "texts.jsonl").touch,
        partial(shutil.rmtree, corpus_directory),
    ):
        change()
        output.unlink()
        run_extraction()
        assert pq.read_table(output) == expected


def test_resume_without_fingerprints_warns_of_changed_corpus(
    corpus_directory, run_extraction, tmp_path, monkeypatch
):
    warnings = []
    monkeypatch.setattr(logger, "warning", warnings.append)
    (tmp_path / "run" / FINGERPRINTS_FILE).unlink()
    run_extraction()
    assert not warnings
    path = corpus_directory / "texts.jsonl"
    path.write_text(path.read_text().replace("cat", "dog"))
    run_extraction()
    assert "no longer gives the documents" in warnings[0]


def test_eval_excludes_regrouped_training_texts(run, tmp_path):
    texts = pq.read_table(run / "data/av_sft_corpus.parquet")["text"].to_pylist()
    rows = [{"text": text, "article": "one"} for text in ["a new heading", *texts]]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(InputError, match="no text that the NLA was not trained on"):
        run_cli("eval", run, "--corpus", tmp_path / "a.jsonl")


def test_eval_excludes_training_contexts_with_other_ids(run, tmp_path):
    path = shutil.copy(run / "data/rl.parquet", tmp_path / "a.parquet")
    replace_column(path, DOCUMENT_COLUMN, lambda ids: [f"{id_}:copy" for id_ in ids])
    with pytest.raises(InputError, match="trained on all of it"):
        run_cli("eval", run, "--vectors", path)


def test_heldout_rows_exclude_copy_of_training_text(config, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    context = TrainingContext(load_config(config), copy)
    document_ids = set(load_heldout_rows(context, validation=False)[0].documents)
    trained_text = pq.read_table(copy / "data/rl_corpus.parquet")["text"][0].as_py()
    path = copy / "data/heldout.parquet"
    replace_column(path, CONTEXT_COLUMN, lambda texts: [trained_text.upper(), *texts[1:]])
    copied_id = pq.read_table(path)[DOCUMENT_COLUMN][0].as_py()
    assert copied_id in document_ids
    remaining = load_heldout_rows(context, validation=False)[0]
    assert set(remaining.documents) == document_ids - {copied_id}


def test_dataset_command_accepts_empty_av_output(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    path = copy / "data/ar_sft_explained.parquet"
    replace_column(path, EXPLANATION_COLUMN, lambda labels: ["", " ", *labels[2:]])
    run_cli("dataset", copy, "--out", tmp_path / "exported")
    run_cli("dataset", tmp_path / "exported/ar_sft.parquet", "--out", tmp_path / "again.parquet")
    file = DatasetFile(tmp_path / "again.parquet")
    assert file.get_explanations(file.rows[:2], 0, allow_empty=True) == ["", ""]


def test_empty_explanation_scores_same_in_evaluate_and_score(run, monkeypatch):
    nla, vectors = NLA.load(run), tiny_models.make_vectors(2)
    monkeypatch.setattr(NLA, "explain", lambda *_, **__: [Explanation("", [], True)] * 2)
    expected = [row["mse"] for row in score(nla, vectors, ["", ""])]
    assert [row["mse"] for row in evaluate(nla, vectors).rows] == pytest.approx(expected, abs=1e-6)
