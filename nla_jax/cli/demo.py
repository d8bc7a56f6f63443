"""`nla demo`."""

import shlex
from json import loads
from typing import Annotated

from typer import Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json, print_metrics, print_row

NUM_SAMPLES = 6
SAMPLE_CONTEXT_CHARACTERS = 60
PAGE_TEXT = (
    "The ferry left Dover before dawn. By the time it reached France, the rain had stopped, and "
    "the children were asleep on the deck."
)


def demo(
    overrides: options.Overrides = None,
    out: options.RunOutput = "runs/demo",
    corpus: Annotated[
        str | None, Option(help=f"{options.CORPUS_HELP} Default: the model generates one.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Train a small real NLA on a CPU. It takes about a quarter of an hour on 2 cores."""
    options.check_not_empty({"out": out, "corpus": corpus})
    from nla_jax import NLA, read
    from nla_jax.storage.files import write_text
    from nla_jax.storage.hub import resolve_source
    from nla_jax.storage.paths import make_path
    from nla_jax.training.config import get_recipe_path, load_config
    from nla_jax.training.pipeline import train
    from nla_jax.training.run_directory import ROWS_FILE

    config = load_config(get_recipe_path("demo"), overrides or ())
    if corpus is not None:
        config = config.replace(data=config.data.replace(corpus=resolve_source(corpus)))
    directory = make_path(out)
    summary = train(config, directory)
    assert summary is not None
    rows = [loads(line) for line in (directory / ROWS_FILE).read_bytes().splitlines()]
    samples = rows[:: max(1, len(rows) // NUM_SAMPLES)][:NUM_SAMPLES]
    page_path = directory / "demo.html"
    write_text(page_path, read(NLA.load(out, dtype=config.dtype), PAGE_TEXT).html())
    if json:
        print_json({"run": str(directory), "page": str(page_path), **summary, "samples": samples})
        return
    print("\nHeld-out text: ", end="")
    print_metrics(summary)
    for row in samples:
        print_row(f"...{row['context'][-SAMPLE_CONTEXT_CHARACTERS:]!r}", row)
    print(f"\nOpen {page_path} in a browser. Then: nla view {shlex.quote(str(directory))}")
