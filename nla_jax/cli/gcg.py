"""`nla gcg`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json, print_table
from nla_jax.errors import InputError, wrap_errors


@options.with_source
@options.with_hosts
def gcg(
    source: options.Source,
    out: Annotated[Path, Option(help="The JSONL file to write. The report is written beside it.")],
    vectors: options.Vectors = None,
    texts: Annotated[
        str | None,
        Option(
            help="A table of initial texts, in its `explanation` column, matched to vectors by any "
            "`row` column. Default: the AV's greedy explanations."
        ),
    ] = None,
    prompts: Annotated[
        str | None, Option(help="Extract vectors from replies to a table's `instruction` column.")
    ] = None,
    max_prompts: Annotated[int, Option(min=1, help="The number of --prompts to use.")] = 2000,
    beta: Annotated[
        list[str],
        Option(metavar="B[,B...]", help="The weight of the AV's NLL; each gets its own search."),
    ] = ["0,0.01,0.1"],  # noqa: B006
    steps: Annotated[int, Option(min=1, help="Each step substitutes at most one token.")] = 20,
    candidates: Annotated[
        int, Option(min=1, help="Substitutions scored exactly in each step.")
    ] = 64,
    top_k: Annotated[int, Option(min=1, help="Candidate tokens at each position.")] = 64,
    limit: options.Limit = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Parallel searches per shard. Default: 4; on a CPU, 1.")
    ] = None,
    seed: options.Seed = 0,
    variance: options.Variance = None,
    dtype: options.Dtype = "auto",
    json: options.Json = False,
) -> None:
    """Search for token substitutions that raise FVE. Repeating the command resumes it."""
    if (vectors is None) == (prompts is None):
        raise InputError("give one of --vectors and --prompts")
    if texts and prompts:
        raise InputError("--texts requires --vectors")
    from nla_jax.autoencoder.metrics import check_variance
    from nla_jax.data.eval_vectors import align_explanations, read_vectors
    from nla_jax.data.readers import read_records
    from nla_jax.data.synthetic import read_prompts, write_reply_vectors
    from nla_jax.gcg import report
    from nla_jax.gcg.config import GCGConfig
    from nla_jax.gcg.runner import ROW_ID_FIELDS, optimize
    from nla_jax.progress import logger
    from nla_jax.runtime import distributed
    from nla_jax.storage.files import check_output
    from nla_jax.storage.result_log import open_result_log

    with wrap_errors("--beta", ValueError):
        betas = [float(value) for option in beta for value in option.split(",")]
    budget = {"steps": steps, "candidates": candidates, "top_k": top_k}
    GCGConfig.parse({"betas": betas, "budget": budget}, "gcg")
    check_variance(variance)
    inputs = [vectors, texts, prompts]
    check_output(out, inputs)
    for path in map(out.with_suffix, report.REPORT_SUFFIXES):
        check_output(path, inputs)
        if path == out:
            raise InputError(f"{out} is where the report goes; name a .jsonl file")
    records = list(read_records(texts, "explanation")) if texts else []
    prompt_texts = read_prompts(prompts, max_prompts) if prompts else []

    # Opening the log rejects an unrelated file before any reply is generated.
    with open_result_log(out, ROW_ID_FIELDS):
        nla = source.load(dtype)
    nla.require("ar")
    if not texts or any(betas):
        nla.require("av")
    if prompts:
        nla.open_base()
    with distributed.handle_sigterm():
        vectors_path = vectors or write_reply_vectors(nla, prompt_texts, seed, out)
        dataset = read_vectors(nla, vectors_path)
    initial_texts = align_explanations(records, texts, dataset, vectors_path) if texts else None
    if not nla.has_base:
        logger.warning("NLL under the base model is omitted; pass --base to compute it")
    with distributed.handle_sigterm():
        result = optimize(
            nla,
            dataset.vectors,
            initial_texts,
            beta=betas,
            steps=steps,
            candidates=candidates,
            top_k=top_k,
            seed=seed,
            variance=variance,
            limit=limit,
            batch_size=batch_size,
            output=out,
        )
    distributed.run_on_main_process(lambda: report.write_report(result, out))
    if num_skipped := result.summary["rows_not_searched"]:
        logger.warning(f"{num_skipped} rows could not be searched; `error` in {out} says why")
    if distributed.is_main_process() and json:
        print_json({"out": str(out), **result.summary})
    elif distributed.is_main_process():
        print_table(report.build_summary_table(result.summary))
        print(f"{out}: {len(result.rows)} searches; see {out.with_suffix('.html')}")
