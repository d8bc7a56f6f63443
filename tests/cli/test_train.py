"""`nla train` and `nla demo`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nla_jax import NLA, InputError, fve, make_mesh, mse
from nla_jax.autoencoder.metrics import compute_variance
from nla_jax.cli.formatting import print_metrics
from nla_jax.data.activations import get_vectors
from nla_jax.data.corpus import Document, DocumentFile
from nla_jax.data.decontamination import TrainingDocumentIndex
from nla_jax.training.config import get_recipe_path, load_config
from nla_jax.training.context import TrainingContext
from nla_jax.training.grpo.validation import compute_repetition_rate
from nla_jax.training.heldout import load_heldout_rows
from tests.helpers import tiny_models
from tests.helpers.cli import load_params, read_jsonl, read_page_state, run_cli, run_cli_json


def read_events(run, stage):
    return EventAccumulator(str(run / "tensorboard" / stage)).Reload()


def test_train_metrics_match_saved_explanations(config, run):
    summary = run_cli_json("train", config, "--out", run)
    rows = read_jsonl(run / "eval_rows.jsonl")
    texts = [row["explanation"] for row in rows]
    nla = NLA.load(run)
    vectors = get_vectors(pq.read_table(run / "data/heldout.parquet"))
    variance = compute_variance(vectors)
    vectors = vectors[:-4]  # The last document is the validation set.
    assert summary["rows"] == len(vectors) == len(rows)

    final_fve = fve(nla.reconstruct(texts), vectors, variance)
    frozen_fve = fve(nla.reconstruct(texts, frozen=True), vectors, variance)
    assert summary["fve"] == pytest.approx(final_fve, abs=1e-4) == summary["breakdown"]["fve"]
    assert summary["fve_frozen_ar"] == pytest.approx(frozen_fve, abs=1e-4)
    assert summary["fve_frozen_ar"] != summary["fve"] != summary["fve_shuffled"]
    assert summary["fve_interval"][0] < summary["fve"] < summary["fve_interval"][1]
    assert (summary["closed_rate"], summary["fve_closed_only"]) == (0, None)

    sft_texts = [explanation.text for explanation in NLA.load(run / "av_sft").explain(vectors)]
    sft_fve = fve(NLA.load(run / "ar_sft").reconstruct(sft_texts), vectors, variance)
    assert summary["rl_gain"]["own_ar"]["mean"] == pytest.approx(final_fve - sft_fve, abs=1e-4)
    assert summary["rl_gain"]["frozen_ar"]["mean"] == pytest.approx(frozen_fve - sft_fve, abs=1e-4)

    suffixes = [nla.tokenizer.decode(nla.token_ids(row["context"])[-3:]) for row in rows]
    suffix_fve = fve(nla.reconstruct(suffixes), vectors, variance)
    assert summary["breakdown"]["fve_true_last_tokens"]["3"] == pytest.approx(suffix_fve, abs=1e-4)


def test_print_metrics_warns_of_frozen_ar_gap(run, capsys):
    summary = json.loads((run / "eval.json").read_text())
    assert summary["parted"] == (summary["fve"] > summary["fve_frozen_ar"] + 0.05)
    for has_gap in (False, True):
        print_metrics(summary | {"parted": has_gap})
        assert ("only its own AR can read" in capsys.readouterr().out) == has_gap


def test_repetition_rate_counts_repeated_bigrams():
    assert compute_repetition_rate("a b c") == 0
    assert compute_repetition_rate("a b A b a") == 0.5


def test_splits_share_no_document(run):
    document_ids = [
        set(pq.read_table(run / f"data/{split}.parquet")["doc_id"].to_pylist())
        for split in ("heldout", "av_sft", "ar_sft", "rl")
    ]
    assert len(set.union(*document_ids)) == sum(map(len, document_ids)) == 40


def test_moved_nla_recognizes_training_text_under_another_id(run, tmp_path):
    index = TrainingDocumentIndex.from_nlas(
        [NLA.load(shutil.copytree(run / "nla", tmp_path / "nla"))]
    )
    for split, is_trained in (("rl", True), ("heldout", False)):
        documents = DocumentFile(run / f"data/{split}_corpus.parquet")
        document = max(documents, key=lambda document: len(document.text))
        assert (Document("other:0", f"{document.text} more") in index) == is_trained


def test_saved_nla_has_truncated_ar_and_frozen_sft_ar(run):
    params = load_params(run)
    assert len(params["ar"]["down_proj.lora_a"]) == tiny_models.LAYER + 1
    tiny_models.assert_identical(params["frozen_ar"], load_params(run / "ar_sft")["ar"])


def test_tensorboard_reads_event_logs(run):
    for tag in ("av_sft/loss", "ar_sft/grad_norm", "rl/reward"):
        events = read_events(run, tag.partition("/")[0])
        assert [event.step for event in events.Scalars(tag)] == [1, 2, 3]
    assert events.Scalars("rl/splice_mse_gap") and events.Tensors("rl/validation/samples")
    for name in ("fve", "fve_frozen_ar", "base_nll", "length", "repetition"):
        assert [event.step for event in events.Scalars(f"rl/validation/{name}")] == [0, 1, 2, 3]


def test_train_keeps_best_and_latest_checkpoints(run):
    scores = read_events(run, "rl").Scalars("rl/validation/fve_frozen_ar")
    best_step = max(scores, key=lambda event: event.value).step
    saved_steps = {int(path.name) for path in (run / "checkpoints/rl").iterdir()}
    assert saved_steps == {best_step, 2, 3} - {0}
    assert (run / "best").exists() == (best_step != 3)


def test_validation_takes_whole_documents_from_shuffled_rows(config, run, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    table = pq.read_table(run / "data/heldout.parquet")
    order = np.random.default_rng(0).permutation(len(table))
    pq.write_table(table.take(order), directory / "data/heldout.parquet")
    context = TrainingContext(load_config(config), directory)
    validation_set, _ = load_heldout_rows(context, validation=True)
    test_set, _ = load_heldout_rows(context, validation=False)
    assert (len(validation_set.vectors), len(test_set.vectors)) == (4, len(table) - 4)
    assert set(validation_set.documents).isdisjoint(test_set.documents)


def test_stage_option_runs_only_dependencies(config, run, tmp_path):
    run_cli("train", config, "--out", tmp_path, "--stage", "ar_sft")
    tiny_models.assert_identical(load_params(tmp_path / "ar_sft"), load_params(run / "ar_sft"))
    assert not (tmp_path / "av_sft").exists()
    with pytest.raises(InputError, match="unfinished run"):
        NLA.load(tmp_path)


def test_train_continues_from_export_with_separate_seeds(config, run, tmp_path):
    run_cli("convert", run / "av_sft", "--out", tmp_path / "export")
    start = (f"start.av={tmp_path / 'export/av'}", f"start.ar={run / 'ar_sft'}")
    command = ("train", config, *start, "av_sft.steps=0", "ar_sft.steps=0", "--stage", "rl")
    run_cli(*command, "--out", tmp_path / "same")
    tiny_models.assert_identical(load_params(tmp_path / "same"), load_params(run))
    assert not (tmp_path / "same/data/av_sft.parquet").exists()

    judge = f"rl.judge={{kind: local, model: {run.parent / 'llama'}, max_tokens: 1}}"
    run_cli(*command, "--out", tmp_path / "other", "seeds.rollouts=1", judge)
    assert read_events(tmp_path / "other", "rl").Scalars("rl/judge/calls")
    with pytest.raises(AssertionError):
        tiny_models.assert_close(load_params(tmp_path / "other")["av"], load_params(run)["av"])


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_train_continues_from_full_kitft_models(reference, tmp_path, lora):
    components = {name: reference / "kitft/llama" / name for name in ("av", "ar")}
    settings = {
        "model": str(reference / "base/llama"),
        "layer": 3,
        "start": {name: str(path) for name, path in components.items()},
        "data": {"corpus": str(reference / "easynla/corpus.parquet")},
        "mesh": {"data": 1, "fsdp": 1},
        "av_sft": {"steps": 0},
        "ar_sft": {"steps": 1, "batch_size": 2, "warmup_steps": 0, "learning_rate": 1e-3},
        "rl": {"steps": 0},
    }
    config = tmp_path / "config.yml"
    config.write_text(json.dumps(settings))
    overrides = (f"av.lora={lora}", f"ar.lora={lora}")
    run_cli("train", config, *overrides, "--stage", "rl", "--out", tmp_path / "run")
    before = NLA.load(**components, mesh=make_mesh(1, 1))
    after = NLA.load(tmp_path / "run", mesh=make_mesh(1, 1))
    assert after.description.av.injection == before.description.av.injection
    assert after.explain(np.eye(1, 64), 0.0, 6) == before.explain(np.eye(1, 64), 0.0, 6)
    assert 1e-6 < mse(after.reconstruct(["a cat"]), before.reconstruct(["a cat"])) < 0.1
    run_cli("convert", tmp_path / "run", "--out", tmp_path / "export")
    exported = NLA.load(ar=tmp_path / "export/ar", mesh=make_mesh(1, 1))
    assert mse(exported.reconstruct(["a cat"]), after.reconstruct(["a cat"])) < 1e-9


def test_demo_learns_explanation_format_without_corpus(tiny_model, tmp_path):
    """This also covers `replace` injection and full fine-tuning."""
    overrides = (
        f"model={tiny_model('llama')} layer=2 mesh.fsdp=1 mesh.data=1 data.max_documents=24 "
        "av.lora=null av.injection.mode=replace av.max_new_tokens=48 teacher.related_words=0 "
        "av_sft.steps=120 av_sft.drills_per_step=1 av_sft.drill_batch_size=4 "
        "av_sft.learning_rate=1e-2 data.splits.av_sft.share=200 "
        "ar.lora=null ar_sft.steps=2 rl.steps=0 eval.limit=8"
    ).split()
    summary = run_cli_json("demo", *overrides, "--out", tmp_path)
    assert summary["closed_rate"] > 0.5 and summary["fve_frozen_ar"] is None
    assert any('\n\nFinal token "' in row["explanation"] for row in summary["samples"])
    table = pq.read_table(tmp_path / "data/ar_sft_explained.parquet")
    av_texts = [explanation.text for explanation in NLA.load(tmp_path).explain(get_vectors(table))]
    assert table["api_explanation"].to_pylist() == av_texts
    assert "ferry" in "".join(read_page_state(tmp_path / "demo.html")["tokens"])
    assert "FVE, all rows" in run_cli("demo", *overrides, "--out", tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("layer=4", "layer 4 is out of range"),
        ("layer=-1", "layer -1 is out of range"),
        ("rl.step=3", "rl: unknown key 'step'; did you mean 'steps'"),
        ("rl.group_size=1", "rl.group_size: Input should be greater"),
        ("rl.steps", "write key=value"),
        ("av.lora=", "has no value; write av.lora=null"),
        ("data.corpus=''", "has no value"),
        ("av.injection.scale=3", "av.injection: .*scale"),
        ("ar.template=Summary", "exactly once"),
        ("mesh.tensor=8", "cannot be made of 4 devices"),
        ("data.corpus={empty}", "is empty"),
        ("data.corpus={directory}", "is an input of this command"),
        ("data.extraction.min_position=900", "none of its"),
        ("model={gpt2}", "'gpt2' is not supported"),
    ],
)
def test_train_rejects_invalid_setting_before_writing(
    config, tmp_path, forbid_weight_loading, override, message
):
    (tmp_path / "empty.jsonl").write_text("")
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2/config.json").write_text('{"model_type": "gpt2"}')
    override = override.format(
        empty=tmp_path / "empty.jsonl", gpt2=tmp_path / "gpt2", directory=tmp_path
    )
    with pytest.raises(InputError, match=message):
        run_cli("train", config, override, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_load_config_finds_recipe_beside_directory_of_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("demo").mkdir()
    Path("child.yaml").write_text("extends: demo")
    expected = load_config(get_recipe_path("demo"))
    assert load_config(Path("demo")) == load_config(Path("child.yaml")) == expected
