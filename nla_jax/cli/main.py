"""The entry point of the `nla` command."""

import io
import signal
import sys
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated

import typer

from nla_jax.cli.convert import convert
from nla_jax.cli.dataset import dataset
from nla_jax.cli.demo import demo
from nla_jax.cli.eval import eval_
from nla_jax.cli.explain import explain
from nla_jax.cli.extract import extract
from nla_jax.cli.gcg import gcg
from nla_jax.cli.options import with_devices
from nla_jax.cli.parity import parity
from nla_jax.cli.plan import plan
from nla_jax.cli.steer import steer
from nla_jax.cli.study import study
from nla_jax.cli.train import train
from nla_jax.cli.view import view
from nla_jax.errors import USER_ERRORS, PreemptionError, format_error
from nla_jax.runtime.environment import configure_environment

# `Source.load` and `with_hosts` initialize the devices of the other commands that compute.
COMMANDS = {
    "demo": with_devices(demo),
    "train": train,
    "plan": plan,
    "extract": with_devices(extract),
    "explain": explain,
    "view": view,
    "eval": eval_,
    "steer": steer,
    "gcg": gcg,
    "study": study,
    "convert": convert,
    "dataset": with_devices(dataset),
    "parity": parity,
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in COMMANDS.items():
    app.command(name)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"nla-jax {version('nla-jax')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    show_version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Train and use Natural Language Autoencoders."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit. Invalid input or an I/O failure gives one line and status 1."""
    configure_environment()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The encoding may lack a character.
    try:
        try:
            app(arguments, prog_name="nla")
        finally:
            _flush_stdout()
    except USER_ERRORS as error:
        sys.exit(f"error: {format_error(error)}")
    except PreemptionError:
        print("stopped, with all finished work saved; the same command resumes", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)


def _flush_stdout() -> None:
    """Raise a write error now, so that the interpreter does not report it at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()
        raise
