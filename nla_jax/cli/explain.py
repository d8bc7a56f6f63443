"""`nla explain`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json, print_row
from nla_jax.errors import InputError


@options.with_source
def explain(
    source: options.Source,
    text: Annotated[str | None, Option(help="Explain every token of this text.")] = None,
    vectors: options.Vectors = None,
    out: Annotated[Path | None, Option(help="Write the rows to this JSONL file.")] = None,
    html: Annotated[Path | None, Option(help="Write the token page to this HTML file.")] = None,
    limit: options.Limit = None,
    temperature: options.Temperature = 0.0,
    top_k: Annotated[int, Option(help="Top-k sampling; 0 disables it.")] = 0,
    top_p: Annotated[float, Option(help="Nucleus sampling; 1 disables it.")] = 1.0,
    max_new_tokens: options.MaxNewTokens = None,
    seed: options.Seed = 0,
    variance: options.Variance = None,
    dtype: options.Dtype = "auto",
    json: options.Json = False,
) -> None:
    """Explain the tokens of a text, or stored vectors, and score each explanation."""
    if (text is None) == (vectors is None):
        raise InputError("exactly one of --text and --vectors is required")
    from nla_jax.autoencoder.metrics import check_variance
    from nla_jax.data.eval_vectors import read_vectors
    from nla_jax.evaluation.round_trip import DecodingConfig, run_round_trips
    from nla_jax.evaluation.transcript import Transcript
    from nla_jax.storage.files import check_output, write_jsonl

    check_variance(variance)
    if out:
        check_output(out, inputs=[vectors])
    if html:
        check_output(html, inputs=[vectors, out])
    nla = source.load(dtype)
    nla.require("av")
    labels: list[dict[str, Any]]
    if text is None:
        assert vectors is not None
        dataset = read_vectors(nla, vectors)
        activations = dataset.vectors
        labels = [{"row": index} for index in range(len(activations))]
        for label, document_id in zip(labels, dataset.documents or (), strict=False):
            label["doc_id"] = document_id
        page_tokens = [f" row {index}" for index in range(len(activations))][:limit]
    else:
        activations = nla.activations(text)
        page_tokens = nla.tokens(text)
        labels = [{"position": index, "token": token} for index, token in enumerate(page_tokens)]

    variance = variance or nla.variance
    nla.variance = variance
    decoding = DecodingConfig(temperature, max_new_tokens, top_k, top_p, seed)
    with run_round_trips(nla, activations[:limit], decoding, variance, out or html) as results:
        rows = [label | result for label, result in zip(labels, results, strict=False)]
        if out:
            write_jsonl(out, rows)
        if html:
            Transcript.from_nla(nla, page_tokens, activations, rows).save(html)
    if json:
        print_json({"variance": variance, "approximate": nla.description.approximate, "rows": rows})
    elif out or html:
        print(f"{' and '.join(str(path) for path in (out, html) if path)}: {len(rows)} rows")
    else:
        for index, row in enumerate(rows):
            print_row(f"{index} {row['token']!r}" if text else f"row {index}", row)
