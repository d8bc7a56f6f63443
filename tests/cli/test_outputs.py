"""The outputs of `nla eval`, `nla extract` and `nla dataset`."""

import os
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nla_jax import NLA, InputError
from nla_jax.cli.formatting import redirect_summary
from nla_jax.cli.options import Source
from nla_jax.storage.locks import lock_output
from tests.helpers import tiny_models
from tests.helpers.cli import run_cli, run_cli_json

SAMPLING_OPTIONS = ("--min-position", 4, "--max-tokens", 16, "--positions-per-document", 2)


def test_eval_corpus_reports_splice_kl_for_base_opened_on_demand(run, corpus, monkeypatch):
    loaded = NLA.load(run)
    # A fully fine-tuned NLA is loaded without its base model.
    nla = NLA(replace(loaded.checkpoint, opened_base=None), loaded.runtime)
    monkeypatch.setattr(Source, "load", lambda *_: nla)
    options = ("--include-trained", "--max-documents", 2, *SAMPLING_OPTIONS)
    summary = run_cli_json("eval", run, "--corpus", corpus, *options)
    assert set(summary["breakdown"]["splice_kl"]) == {"reconstruction", "mean_vector"}


def test_extract_writes_fifo_without_sidecar(tiny_model, corpus, tmp_path):
    fifo = tmp_path / "vectors.parquet"
    os.mkfifo(fifo)
    model = ("--model", tiny_model("llama"), "--layer", tiny_models.LAYER)
    options = ("--corpus", corpus, "--max-documents", 2, *SAMPLING_OPTIONS)
    # The file is smaller than the pipe's buffer, so it can be read after the command returns.
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        summary = run_cli_json("extract", *model, *options, "--out", fifo)
        table = pq.read_table(pa.BufferReader(pipe.read()))
    assert table.num_rows == summary["rows"] == 4
    assert (summary["documents"], summary["too_short"]) == (2, 0)
    assert list(tmp_path.iterdir()) == [fifo]


def test_redirect_summary_keeps_text_out_of_stdout_output(capsys, tmp_path):
    for output, text in ((Path("/dev/stdout"), "stream"), (tmp_path / "rows.parquet", "file")):
        with redirect_summary(output):
            print(text)
    assert tuple(capsys.readouterr()) == ("file\n", "stream\n")


@pytest.mark.parametrize("source", [".", "data/rl.parquet"])
def test_dataset_rejects_locked_output(run, tmp_path, source):
    output = tmp_path / "exported"
    with lock_output(output), pytest.raises(InputError, match="in use by another command"):
        run_cli("dataset", run / source, "--out", output)
    assert not output.exists()
