"""`nla study`."""

from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nla_jax.cli import options
from nla_jax.cli.formatting import print_json, print_table
from nla_jax.errors import InputError, wrap_errors
from nla_jax.studies import QUESTIONS, get_config_class


@options.with_source
def study(
    source: options.Source,
    name: Annotated[str | None, Argument(metavar="NAME", help="The study.")] = None,
    out: Annotated[Path | None, Option(help="The output directory.")] = None,
    limit: Annotated[
        int | None, Option(min=1, help="Run only this many trials, from the first.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting, such as corpus=PATH. Repeatable."),
    ] = None,
    preset: Annotated[
        str | None, Option(help="published: the article's settings, including its flaws.")
    ] = None,
    also: Annotated[
        list[str] | None, Option(metavar="NLA", help="Another run or saved NLA. Repeatable.")
    ] = None,
    redraw: Annotated[
        bool, Option("--redraw", help="Only rewrite the report from the rows in --out.")
    ] = False,
    list_: Annotated[
        bool, Option("--list", help="List the studies, or the settings of NAME.")
    ] = False,
    dtype: options.Dtype = "auto",
    json: options.Json = False,
) -> None:
    """Run a published experiment. Repeat the command to resume."""
    if list_:
        _print_listing(name, json)
        return
    if not out or not (name or redraw):
        raise InputError("NAME and --out are required; --list prints the names")
    if redraw and (settings or preset or limit or also):
        raise InputError("--redraw cannot be combined with --set, --preset, --limit or --also")
    from nla_jax.runtime import distributed
    from nla_jax.studies import runner

    if redraw:
        summary = runner.redraw_report(out, name)
    else:
        assert name is not None
        overrides = dict(_parse_setting(name, setting) for setting in settings or ())
        if not runner.make_study(name, preset, overrides).required_components and not (
            source.av or source.ar
        ):
            source = source if source.path else replace(source, layer=source.layer or 0)
        base = None if name == "cross-model" else source.base
        sources = [
            source,
            *(options.Source(path, base=base, outputs=source.outputs) for path in also or ()),
        ]
        nlas = [nla_source.load(dtype) for nla_source in sources]
        with distributed.handle_sigterm():
            summary = runner.run_study(name, nlas, out, limit=limit, preset=preset, **overrides)
    if json:
        print_json({"out": str(out), **summary})
        return
    print_table(next(iter(summary["tables"].values())))
    print(*summary["notes"], f"{summary['trials']} trials; see {out / 'report.html'}", sep="\n")


def _print_listing(name: str | None, json: bool) -> None:
    entries = get_config_class(name)().model_dump(mode="json") if name else QUESTIONS
    if json:
        print_json({"settings" if name else "studies": entries})
    else:
        print_table([(key, dumps(value) if name else value) for key, value in entries.items()])


def _parse_setting(name: str, setting: str) -> tuple[str, Any]:
    """Parse one `--set` value: a comma-separated list, `@FILE` for a prompt, or a scalar."""
    key, separator, value = setting.partition("=")
    if not separator:
        raise InputError(f"--set takes KEY=VALUE, not {setting!r}")
    if not value:
        raise InputError(
            f"--set {setting} has no value; write null to unset it, or [] for no items"
        )
    field = get_config_class(name).model_fields.get(key)
    if field and isinstance(field.default, tuple):
        return key, [item.strip() for item in value.strip("[]").split(",") if item.strip()]
    if key.endswith("_prompt") and value.startswith("@"):
        with wrap_errors(value[1:], OSError, UnicodeError):
            return key, Path(value[1:]).read_text("utf-8-sig")
    return key, None if value == "null" else value
