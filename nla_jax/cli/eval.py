"""`nla eval`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nla_jax.arithmetic import ceil_divide
from nla_jax.cli import options
from nla_jax.cli.formatting import print_json, print_metrics
from nla_jax.errors import InputError


@options.with_source
def eval_(
    source: options.Source,
    corpus: Annotated[str | None, Option(help=options.CORPUS_HELP)] = None,
    vectors: options.Vectors = None,
    limit: options.Limit = None,
    out: Annotated[Path | None, Option(help="Also write the rows to this JSONL file.")] = None,
    include_trained: Annotated[
        bool, Option("--include-trained", help="Keep documents that the NLA was trained on.")
    ] = False,
    max_documents: options.MaxDocuments = 100,
    positions_per_document: options.Positions = 10,
    min_position: options.MinPosition = 50,
    max_tokens: options.MaxTokens = 256,
    text_column: options.TextColumn = "text",
    group_column: options.GroupColumn = "article",
    judge: Annotated[
        str | None, Option(help=f"Have an LLM rate the explanations. {options.BACKEND_HELP}")
    ] = None,
    judge_rows: Annotated[
        int, Option(min=1, help="The maximum number of rows to judge, at six calls each.")
    ] = 128,
    temperature: options.Temperature = 0.0,
    max_new_tokens: options.MaxNewTokens = None,
    seed: options.Seed = 0,
    variance: options.Variance = None,
    dtype: options.Dtype = "auto",
    json: options.Json = False,
) -> None:
    """Measure round-trip FVE. Documents that the NLA was trained on are excluded."""
    if (corpus is None) == (vectors is None):
        raise InputError("give one of --corpus and --vectors")
    from nla_jax.autoencoder.metrics import check_variance
    from nla_jax.data.corpus import Corpus
    from nla_jax.data.decontamination import TrainingDocumentIndex
    from nla_jax.data.eval_vectors import extract_corpus_vectors, read_vectors
    from nla_jax.data.extraction import ExtractionConfig
    from nla_jax.evaluation.llm_judge import judge_explanations
    from nla_jax.evaluation.round_trip import DecodingConfig, evaluate
    from nla_jax.llm.client import LLMClient
    from nla_jax.llm.config import LLMConfig
    from nla_jax.progress import logger
    from nla_jax.storage.files import check_output, write_jsonl

    check_variance(variance)
    if out:
        check_output(out, inputs=[vectors, corpus])
    nla = source.load(dtype)
    nla.require("av", "ar")
    judge_config = LLMConfig.from_option(judge, "--judge") if judge else None
    client = LLMClient(judge_config, nla.runtime) if judge_config else None
    trained = TrainingDocumentIndex.from_nlas([] if include_trained else [nla])
    if vectors:
        dataset = trained.drop_trained_rows(read_vectors(nla, vectors, with_contexts=True), vectors)
    else:
        assert corpus is not None
        sample = Corpus(
            corpus,
            max_documents,
            seed,
            text_column=text_column,
            group_column=group_column,
            exclude_documents=trained,
        )
        if sample.num_excluded:
            logger.warning(
                f"{corpus}: left out {sample.num_excluded} documents that the NLA was trained on; "
                "--include-trained keeps them"
            )
        config = ExtractionConfig(
            positions_per_document=positions_per_document,
            min_position=min_position,
            max_tokens=max_tokens,
        )
        nla.open_base()
        dataset = extract_corpus_vectors(nla, list(sample.read_shuffled()), config, seed, corpus)

    result = evaluate(
        nla,
        dataset.vectors,
        dataset.documents,
        dataset.contexts,
        limit=limit,
        variance=variance,
        decoding=DecodingConfig(temperature, max_new_tokens, seed=seed),
        output=out,
    )
    if out:
        write_jsonl(out, result.rows)
    summary = result.summary | {"judge": None}
    try:
        if client and judge_config:
            closed_indices = [index for index, row in enumerate(result.rows) if row["closed"]]
            indices = closed_indices[:: max(1, ceil_divide(len(closed_indices), judge_rows))]
            texts = [result.rows[index]["explanation"] for index in indices]
            judged = dataset.take(indices)
            metrics = judge_explanations(client, texts, judged.contexts, judged.documents)
            summary["judge"] = {"model": judge_config.model, **metrics}
    finally:  # the scores are printed even if the judge fails
        (print_json if json else print_metrics)(summary)
