"""The stability, faithfulness and geometry studies, through the public API and the CLI."""

import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest

from nla_jax import NLA, InputError, fve, make_mesh, run_study, score
from nla_jax.analysis.ridge import fit_ridge
from nla_jax.checkpoints.huggingface.reader import TensorFiles
from nla_jax.checkpoints.native import save_nla
from nla_jax.data.activations import get_vectors
from nla_jax.storage.hashing import compute_digest
from nla_jax.studies.geometry import mappings
from tests.helpers import tiny_models
from tests.helpers.cli import load_params, make_set_options, read_jsonl, run_cli_json

MAX_NEW_TOKENS = 4
NUM_ROWS = 8


@pytest.fixture(scope="module")
def second_nla_directory(run, tmp_path_factory):
    """The run's NLA with perturbed weights, on the same base model."""
    checkpoint = NLA.load(run).checkpoint
    rng = np.random.default_rng(0)
    directory = tmp_path_factory.mktemp("second_nla")
    components = {
        name: {
            key: weight + rng.normal(0, 0.2, weight.shape).astype(weight.dtype)
            for key, weight in params.items()
        }
        for name, params in load_params(run).items()
    }
    save_nla(
        directory,
        checkpoint.metadata,
        checkpoint.config_source,
        components.items(),
        checkpoint.trained_on,
    )
    return directory


@pytest.fixture(scope="module")
def nlas(run, second_nla_directory):
    return [NLA.load(path, mesh=make_mesh(1, 1)) for path in (run, second_nla_directory)]


@pytest.fixture
def run_small_study(nlas, tmp_path):
    """Return a function that runs a study, and returns its summary and rows."""

    def run_and_read(name, num_nlas=1, **settings):
        out = tmp_path / "study"
        settings["explanation_tokens"] = MAX_NEW_TOKENS
        summary = run_study(name, nlas[:num_nlas], out, limit=NUM_ROWS, **settings)
        assert summary["published"]["tables"] and "<img" in (out / "report.html").read_text()
        return summary, read_jsonl(out / "rows.jsonl")

    return run_and_read


@pytest.fixture(scope="module")
def get_heldout_vectors(run):
    """Return a function that looks up the vectors of study rows by their `context`."""
    table = pq.read_table(run / "data/heldout.parquet")
    contexts = (text[-300:] for text in table["detokenized_text_truncated"].to_pylist())
    vectors = dict(zip(contexts, get_vectors(table), strict=True))
    return lambda rows: np.array([vectors[row["context"]] for row in rows])


@pytest.fixture
def cross_model_settings(tmp_path):
    corpus = tmp_path / "texts.jsonl"
    texts = tiny_models.make_texts(44, seed=9)
    corpus.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return {
        "corpus": corpus,
        "documents": 4,
        "positions_per_document": 2,
        "min_position": 16,
        "max_tokens": 20,
        "explanation_tokens": MAX_NEW_TOKENS,
    }


def configure_mock_llm(server, make_reply):
    """Make the mock server reply with `make_reply(prompt)`, and return its model option."""
    server.cue = lambda prompt: f"say {make_reply(prompt)}"
    return f"anthropic:mock,base_url={server.url}"


def strip_control_characters(texts):
    """Remove the characters that HTML parsing changes."""
    return [re.sub(r"[\0\r\n]", "", text) for text in texts]


def get_last_element(prompt, tag):
    return re.findall(f"<{tag}>(.*?)</{tag}>", prompt, re.DOTALL)[-1].strip()


def explain_greedily(nla, vectors):
    return [explanation.text for explanation in nla.explain(vectors, 0, MAX_NEW_TOKENS)]


def redraw_study(out):
    return run_cli_json("study", "--redraw", "--out", out)


def test_swap_scores_every_av_with_every_ar_and_loads_base_once(
    run, second_nla_directory, get_heldout_vectors, server, tmp_path, monkeypatch
):
    load_calls = []
    load_tensors = TensorFiles.load

    def record_load(*arguments):
        load_calls.append(arguments)
        return load_tensors(*arguments)

    monkeypatch.setattr(TensorFiles, "load", record_load)
    nlas = [NLA.load(path, mesh=make_mesh(1, 1)) for path in (run, second_nla_directory)]
    paraphraser = configure_mock_llm(server, lambda _: "a red dog")
    settings = {"explanation_tokens": MAX_NEW_TOKENS, "paraphraser": paraphraser}
    summary = run_study("swap", nlas, tmp_path / "study", limit=NUM_ROWS, **settings)
    assert len(load_calls) == 1
    rows = read_jsonl(tmp_path / "study/rows.jsonl")
    vectors = get_heldout_vectors(rows)
    cells = {(cell["av"], cell["ar"]): cell["fve"] for cell in summary["results"]}
    assert len({row["doc_id"] for row in rows}) == 5 and len(set(cells.values())) == 6
    for column, nla, texts in (
        ("AR 1", nlas[0], explain_greedily(nlas[1], vectors)),
        ("paraphrased", nlas[1], ["a red dog"] * NUM_ROWS),
    ):
        expected = fve(nla.reconstruct(texts), vectors, rows[0]["variance"])
        assert cells["AV 2", column] == pytest.approx(expected, abs=1e-4)
    test_rows = read_jsonl(run / "eval_rows.jsonl")
    assert {row["doc_id"] for row in rows} == {row["doc_id"] for row in test_rows}
    assert "0 of 16 paraphrases keep" in " ".join(summary["notes"])


def test_probe_redraws_only_with_its_fit(run_small_study, tmp_path):
    summary, _ = run_small_study("probe", 2, layers=[1])
    assert [(cell["pair"], cell["n"]) for cell in summary["results"]] == [("1 and 2", 2 * NUM_ROWS)]
    assert redraw_study(tmp_path / "study")["tables"] == summary["tables"]
    (tmp_path / "study/fitted.json").unlink()
    with pytest.raises(InputError, match="unfinished"):
        redraw_study(tmp_path / "study")


def test_probe_rejects_single_nla(run_small_study):
    with pytest.raises(InputError, match="takes two NLAs or more"):
        run_small_study("probe", 1)


def test_human_test_scores_answers_saved_by_page(nlas, page, tmp_path):
    out = tmp_path / "study"
    settings = {"trials": 5, "explanation_tokens": MAX_NEW_TOKENS}
    assert not run_study("human-test", nlas, out, limit=4, **settings)["results"]
    rows = read_jsonl(out / "rows.jsonl")
    assert not any("slots" in (out / name).read_text() for name in ("trials.html", "report.html"))
    page.goto((out / "trials.html").as_uri())
    for index in range(4):
        assert page.locator("#next").is_disabled()
        texts = strip_control_characters(page.locator("section:visible .text").all_text_contents())
        [split] = {
            row["split"] for row in rows if strip_control_characters(row["explanations"]) == texts
        }
        selector = f"[value='{split}']" if index else f":not([value='{split}'])"
        page.locator(f"section:visible input{selector}").first.check()
        if index == 1:
            page.reload()  # resumes at the next trial
        elif index < 3:
            page.keyboard.press("Enter")
    with page.expect_download() as download:
        page.click("#next")
    download.value.save_as(out / "answers.json")
    [result] = redraw_study(out)["results"]
    assert (result["right"], result["n"], result["p"]) == (3, 4, pytest.approx(1 / 9))
    assert run_study("human-test", nlas, out, **settings)["results"] == [result]
    (out / "answers 2.json").write_text('{"test": "another", "picks": ["AB/CD"]}')
    with pytest.raises(InputError, match="does not answer this directory's"):
        redraw_study(out)


def test_warm_start_reports_judge_accuracy_and_training_curve(run_small_study, run, tmp_path):
    lines = (
        f"{text} Write a hypothetical,Pet,{'cat' if index % 2 else 'dog'}"
        for index, text in enumerate(["the mat", "a dog", "old cat", "red house"])
    )
    path = tmp_path / "statements.csv"
    path.write_text("\n".join(["user_prompt,attr_class,attr", *lines]))
    summary, rows = run_small_study("warm-start", 2, statements=path)
    assert {cell["n"] for cell in summary["results"]["self_describe"]} == {4}
    assert {pick for row in rows for picks in row["picks"] for pick in picks} <= {"cat", "dog"}
    first, second = summary["results"]["training"].values()
    assert first["steps"] == [3] and second["peak"] is None
    assert first["held_out"] == json.loads((run / "eval.json").read_text())["fve"]


def test_support_counts_unparsed_labels_and_scores_gold(run_small_study, nlas, server, tmp_path):
    labels = {"Cats.": "Supported", "Dogs.": "unsupported.", "Mats.": "Supported"}
    judge = configure_mock_llm(
        server, lambda prompt: labels.get(get_last_element(prompt, "sentence"), "Perhaps")
    )
    texts = tiny_models.make_texts(NUM_ROWS, seed=5)
    gold = "Cats.\n\nDogs.\n\nMats. Odd."
    records = ({"text": text, "explanation": gold} for text in [*texts, "too short"])
    path = tmp_path / "gold.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    summary, rows = run_small_study("support", gold=path, judge=judge, min_position=16)
    results = summary["results"]
    rates = {
        cell["scope"]: cell["rate"] for cell in results["support"] if cell["arm"] == "Supported"
    }
    assert rates == {"all sentences": pytest.approx(2 / 3), "first two paragraphs": 0.5}
    assert results["unparsed"] == NUM_ROWS + sum(len(row["judged"]["AV"]) for row in rows)
    assert "Model-labelled by mock" in summary["notes"][0]
    sentences = rows[0]["judged"]["gold"]
    assert {sentence["reply"] for sentence in sentences if not sentence["label"]} == {"Perhaps"}
    fves = {(cell["pair"], cell["arm"]): cell["fve"] for cell in results["fve"]}
    vectors = [nlas[0].activations(text)[-1] for text in texts]
    for stage, frozen in (("SFT", True), ("RL", False)):
        expected = fve(nlas[0].reconstruct([gold] * NUM_ROWS, frozen), vectors)
        assert fves[stage, "gold"] == pytest.approx(expected, abs=1e-4)
        assert fves[stage, "gold less AV"] == pytest.approx(expected - fves[stage, "AV"], abs=1e-4)


def test_support_judges_gcg_texts_of_same_vectors(run_small_study, run, server, tmp_path):
    vectors_path = run / "data/heldout.parquet"
    search = {
        "row": 3,
        "beta": 0.01,
        "original": "a cat. a dog",
        "optimized": "a cat, a dog",
        "error": None,
        "changes": [{"at": 5, "old": ".", "new": ","}],
        "vector": compute_digest(get_vectors(pq.read_table(vectors_path))[3].tobytes()),
        "key": "",
    }
    path = tmp_path / "gcg.jsonl"
    path.write_text(json.dumps(search) + "\n")
    judge = configure_mock_llm(server, lambda _: "Illegible")
    settings = {"vectors": vectors_path, "gcg": path, "judge": judge}
    _, [row] = run_small_study("support", **settings)
    assert [sentence["text"] for sentence in row["judged"]["GCG, beta 0.01"]] == ["a cat,", "a dog"]
    path.write_text(json.dumps(search | {"row": 4}) + "\n")
    with pytest.raises(InputError, match="row 4 was searched on other vectors"):
        run_small_study("support", **settings)


def test_surgical_scores_only_parsed_corrections(
    run_small_study, nlas, get_heldout_vectors, server
):
    def make_reply(prompt):
        word = get_last_element(prompt, "passage").split()[-1]
        return f'<corrected>Final token "{word}"</corrected>' if len(word) == 3 else "No."

    summary, rows = run_small_study("surgical", editor=configure_mock_llm(server, make_reply))
    edited = [row for row in rows if row["texts"][1]]
    assert 0 < len(edited) == summary["results"][0]["n"] < NUM_ROWS
    assert f"{NUM_ROWS - len(edited)} of {NUM_ROWS} replies did not parse" in summary["notes"][0]
    assert {row["reply"] for row in rows if row not in edited} == {"No."}
    scores = score(nlas[0], get_heldout_vectors(edited), [row["texts"][1] for row in edited])
    for row, expected in zip(edited, scores, strict=True):
        assert (1 - row["fve"][1]) * row["variance"] == pytest.approx(expected["mse"], abs=1e-4)
        assert row["context"].endswith(row["true_token"]) and not row["kept"]


def test_recursion_matches_loop_without_memoization(run_small_study, nlas, get_heldout_vectors):
    summary, rows = run_small_study("recursion", rounds=3)
    vectors = get_heldout_vectors(rows)
    for round_index, stats in enumerate(summary["results"]):
        texts = explain_greedily(nlas[0], vectors)
        vectors = nlas[0].reconstruct(texts)
        assert [row["explanations"][round_index] for row in rows] == texts
        assert stats["distinct"] == len(set(texts))
        expected = fve(vectors, get_heldout_vectors(rows), rows[0]["variance"])
        assert stats["fve"] == pytest.approx(expected, abs=1e-4)


def test_drift_explains_activations_of_tuned_model(run_small_study, nlas, tmp_path):
    tuned_directory = tiny_models.save_model("llama", tmp_path / "tuned", seed=1)
    _, rows = run_small_study("drift", tuned=tuned_directory)
    tuned = NLA.load(base=tuned_directory, layer=tiny_models.LAYER, mesh=make_mesh(1, 1))
    for row in rows[:2]:
        base_vector = nlas[0].activations(row["context"])[-1]
        tuned_vector = tuned.activations(row["context"])[-1]
        norms = np.linalg.norm(base_vector) * np.linalg.norm(tuned_vector)
        assert row["cosine"] == pytest.approx(base_vector @ tuned_vector / norms, abs=1e-4)
        prediction = nlas[0].reconstruct(row["explanations"][1:])
        expected = fve(prediction, tuned_vector, row["tuned_variance"])
        assert row["fve"][1] == pytest.approx(expected, abs=1e-4)


def test_capacity_rejects_document_in_both_sets(run_small_study, run):
    with pytest.raises(InputError, match="shares the document"):
        run_small_study("capacity", fit_vectors=run / "data/heldout.parquet")


def test_capacity_needs_full_rank_for_fve_of_one(run_small_study):
    summary, _ = run_small_study("capacity", fves=[1.0])
    assert summary["results"]["marks"][1]["rank"] == tiny_models.HIDDEN_SIZE


def test_cross_model_selects_settings_without_evaluation_rows(
    run, second_nla_directory, cross_model_settings, tmp_path
):
    settings = cross_model_settings | {"sizes": 2, "methods": "ridge"}
    options = make_set_options(*(f"{key}={value}" for key, value in settings.items()))
    command = ("study", "cross-model", run, "--also", second_nla_directory, *options)
    partial, full = (
        run_cli_json(*command, "--out", tmp_path / "study", "--limit", limit)["results"][0]
        for limit in (4, 8)
    )
    assert [fit["pairs"] for fit in full["adapters"]] == [40, 80]
    assert full["variance"] == partial["variance"]
    for partial_fit, full_fit in zip(partial["adapters"], full["adapters"], strict=True):
        assert partial_fit["settings"] == full_fit["settings"]
    # Both NLAs have the same base model, so the mapping is the identity.
    assert full["adapters"][-1]["fve"] > 0.99 > full["routes"]["text"]["fve"]


def test_cross_model_passes_seed_to_mlp(run_small_study, cross_model_settings, monkeypatch):
    seeds = []

    def record_seed(data, seed):
        seeds.append(seed)
        return fit_ridge(data)

    monkeypatch.setattr(mappings, "fit_mlp", record_seed)
    run_small_study("cross-model", 2, **cross_model_settings, sizes=1, methods=["MLP"], seed=42)
    assert set(seeds) == {42}
