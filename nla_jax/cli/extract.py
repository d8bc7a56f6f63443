"""`nla extract`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json, redirect_summary


def extract(
    model: Annotated[str, Option(help="A Hugging Face model directory or hub id.")],
    layer: Annotated[int, Option(help="The block whose output is read, counted from 0.")],
    corpus: Annotated[str, Option(help=options.CORPUS_HELP)],
    out: Annotated[Path, Option(help="The parquet file to write.")],
    max_documents: options.MaxDocuments = None,
    positions_per_document: options.Positions = 10,
    min_position: options.MinPosition = 50,
    max_tokens: options.MaxTokens = 4096,
    text_column: options.TextColumn = "text",
    group_column: options.GroupColumn = "article",
    seed: options.Seed = 42,
    dtype: options.Dtype = "auto",
    json: options.Json = False,
) -> None:
    """Write a model's activations on a corpus to a parquet file."""
    from nla_jax.checkpoints.huggingface.model import PretrainedModel
    from nla_jax.data.corpus import Corpus, DocumentFile, write_documents
    from nla_jax.data.dataset_files import check_dataset_output
    from nla_jax.data.extraction import ExtractionConfig, Extractor
    from nla_jax.runtime.config import Runtime
    from nla_jax.storage.hashing import compute_file_digest

    check_dataset_output(out, inputs=[corpus, model])
    base = PretrainedModel(model)
    base.config.check_layer(layer)
    config = ExtractionConfig(
        positions_per_document=positions_per_document,
        min_position=min_position,
        max_tokens=max_tokens,
    )
    runtime = Runtime.choose(dtype, num_params=base.num_params)
    extractor = Extractor(base, runtime, layer, config, seed)
    sample = Corpus(corpus, max_documents, seed, text_column=text_column, group_column=group_column)
    extractor.validate(sample.read_in_order(), corpus)
    with TemporaryDirectory() as temporary_directory:
        documents_path = Path(temporary_directory) / "documents.parquet"
        write_documents(documents_path, sample.read_shuffled())
        counts = extractor.write(
            DocumentFile(documents_path), compute_file_digest(documents_path), corpus, out
        )
    num_skipped = len(sample.ids) - counts.num_documents
    with redirect_summary(out):
        if json:
            print_json(
                {
                    "out": str(out),
                    "rows": counts.num_rows,
                    "documents": counts.num_documents,
                    "too_short": num_skipped,
                }
            )
        else:
            print(
                f"{out}: {counts.num_rows} rows from {counts.num_documents} documents; "
                f"{num_skipped} more were too short"
            )
