"""Self-contained HTML pages. Every value is escaped, including model output."""

import hashlib
from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from nla_jax.storage.files import write_text


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template` with the variables `values`, and write it atomically to `path`."""
    write_text(path, render_page(template, **values))


def render_page(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values)


def render_notebook_tables(*tables: Sequence[Sequence[Any]]) -> str:
    """Render tables for a notebook cell. The first line of each is its header."""
    return render_page("notebook_tables.html", tables=tables)


def render_notebook_frame(page: str) -> str:
    """Embed `page` in a sandboxed iframe, so that its script cannot access the notebook."""
    return render_page("notebook_frame.html", page=page)


@cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: b64encode(data).decode()
    environment.filters["sha256"] = lambda text: hashlib.sha256(text.encode()).digest()
    environment.globals["read_assets"] = _read_assets
    return environment


def _read_assets(*names: str) -> str:
    """Concatenate bundled scripts or stylesheets, for inlining in a page."""
    directory = files(__package__) / "templates"
    return "\n".join((directory / name).read_text("utf-8") for name in names)
