"""The examples and links of README.md and docs/."""

import re
import shlex

import pytest
import typer

from nla_jax.cli.main import app
from tests.helpers.cli import ROOT, run_cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Appended to keep the examples short. A repeated option takes its last value.
SIZE_LIMITS = {
    "gcg": ("--limit", 1, "--steps", 1, "--beta", 0),
    "study": ("--limit", 1, "--set", "explanation_tokens=4"),
}


def find_code_blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
        )
    ]


@pytest.fixture
def demo_run(run, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/demo").symlink_to(run)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", find_code_blocks("python"))
def test_python_examples_run(code, demo_run, capsys):
    namespace = {}
    exec(code, namespace)
    assert "result" in namespace or capsys.readouterr().out


@pytest.mark.parametrize("code", find_code_blocks("sh"))
def test_shell_examples_parse_and_run(code, demo_run):
    for line in re.findall(r'\bnla (?:[^"\n]|"[^"\n]*")*', code.replace("\\\n", " ")):
        _, name, *arguments = shlex.split(line, comments=True)
        typer.main.get_command(app).commands[name].make_context(name, list(arguments))
        if name == "plan" or ("runs/demo" in arguments and name not in ("demo", "view")):
            assert run_cli(name, *arguments, *SIZE_LIMITS.get(name, ()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in slugs
