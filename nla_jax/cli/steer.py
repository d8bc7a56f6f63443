"""`nla steer`."""

from typing import Annotated

from typer import Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json, print_text
from nla_jax.errors import InputError


@options.with_source
def steer(
    source: options.Source,
    text: Annotated[str, Option(help="The text that the model continues.")],
    replace: Annotated[
        tuple[str, str], Option(metavar="OLD NEW", help="Replace whole words, ignoring case.")
    ],
    position: Annotated[
        list[int], Option(help="A token to patch, from 0, or from the end if negative. Repeatable.")
    ] = [-1],  # noqa: B006
    chat: Annotated[bool, Option("--chat", help="Send the text as a user message.")] = False,
    max_new_tokens: Annotated[
        int, Option(min=1, help="The token limit of each continuation.")
    ] = 20,
    dtype: options.Dtype = "auto",
    json: options.Json = False,
) -> None:
    """Continue a text with an edited explanation patched in."""
    if not replace[0]:
        raise InputError("--replace: the text to replace is empty")
    from nla_jax.autoencoder import steering
    from nla_jax.autoencoder.explanation import substitute
    from nla_jax.progress import logger

    nla = source.load(dtype)
    prompt = nla.chat_ids(text) if chat else text
    result = steering.steer(
        nla, prompt, lambda explanation: substitute(explanation, *replace), position, max_new_tokens
    )
    summary = result.as_json()
    if not summary["changed"]:
        logger.warning(f"nothing was edited: no explanation has {replace[0]!r} as a whole word")
    if json:
        print_json(summary)
        return
    for site in result.sites:
        for title, explanation, fve in (
            (f"Explanation of token {site.position}, {site.token!r}", site.explanation, site.fve),
            ("Edited", site.edited, site.fve_edited),
        ):
            print_text(title + ("" if fve is None else f"  FVE {fve:.2f}"), explanation)
    for title, continuation in (
        ("Before", result.before),
        ("Unedited round trip", result.round_trip),
        ("After", result.after),
    ):
        print_text(f"{title}  (next: {continuation.likeliest_text})", continuation.text)
