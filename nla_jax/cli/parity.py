"""`nla parity`."""

from functools import partial
from typing import Annotated

from typer import Exit, Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json


@options.with_source
def parity(
    source: options.Source,
    corpus: Annotated[
        str | None, Option(help=f"{options.CORPUS_HELP} Default: eight short texts.")
    ] = None,
    limit: Annotated[int, Option(min=1, help="The number of texts.")] = 8,
    max_new_tokens: Annotated[
        int, Option(min=1, help="The number of tokens compared per text.")
    ] = 48,
    text_column: options.TextColumn = "text",
    dtype: options.Dtype = "auto",
    json: options.Json = False,
) -> None:
    """Compare an NLA under nla_jax and PyTorch. The exit status is 1 if they differ."""
    from nla_jax.data.corpus import Corpus
    from nla_jax.parity.comparison import TEXTS, run_checks, select_texts
    from nla_jax.parity.reference import require_pytorch, run_reference

    options.check_not_empty({"corpus": corpus})
    require_pytorch()
    nla = source.load(dtype)
    documents = Corpus(corpus, limit, text_column=text_column).read_shuffled() if corpus else ()
    texts = select_texts(nla, [document.text for document in documents] or TEXTS[:limit])
    dtype = nla.runtime.dtype
    reference = run_reference(
        nla.checkpoint, source.get_pytorch_sources(), texts, dtype, max_new_tokens
    )
    checks = run_checks(partial(source.load, dtype), texts, reference, max_new_tokens)
    num_failed = sum(not check.passed for check in checks)
    if json:
        rows = [
            vars(check) | {"value": float(check.value), "passed": check.passed} for check in checks
        ]
        print_json({"passed": not num_failed, "dtype": dtype, "texts": len(texts), "checks": rows})
    else:
        print(f"{f'{len(texts)} texts in {dtype}':<40}{'value':>10}{'limit':>10}")
        for check in checks:
            verdict = "ok" if check.passed else "FAILED"
            limit_text = "" if check.limit is None else f"{check.limit:10.2g}  {verdict}"
            print(f"{check.name:<40}{check.value:10.3g}{limit_text}")
        print(f"FAILED: {num_failed} checks" if num_failed else "Passed")
    raise Exit(1 if num_failed else 0)
