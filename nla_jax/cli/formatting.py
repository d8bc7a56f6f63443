"""Printing results to stdout."""

import json
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Any

LABEL_WIDTH = 28
# Generated text must not be able to send escape sequences to the terminal.
_CONTROL_ESCAPES = {
    code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if chr(code) != "\n"
}


def redirect_summary(output: Path) -> AbstractContextManager[object]:
    """Print to stderr if the binary file `output` is stdout, where text would corrupt it."""
    from nla_jax.storage.paths import is_stdout

    return redirect_stdout(sys.stderr if is_stdout(output) else sys.stdout)


def print_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of equal length in left-aligned columns."""
    rows = [[cell.translate(_CONTROL_ESCAPES) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_metrics(summary: Mapping[str, Any]) -> None:
    """Print the summary of `nla eval` or of a run."""
    print(f"{summary['rows']} rows from {summary['documents']} documents")
    _print_metric("FVE, all rows", summary["fve"], summary["fve_interval"])
    for key, label in (
        ("fve_closed_only", "FVE, closed rows only"),
        ("fve_frozen_ar", "FVE under the frozen SFT AR"),
        ("fve_shuffled", "FVE, shuffled control"),
        ("closed_rate", "closed-tag rate"),
    ):
        if summary[key] is not None:
            _print_metric(label, summary[key])
    print(
        f"  {'variance':<{LABEL_WIDTH}}{summary['variance']:7.3f}  ({summary['variance_source']})"
    )
    if summary["approximate"]:
        print(f"  approximate; {summary['approximate']}")
    _print_breakdown(summary["breakdown"])
    if gain := summary.get("rl_gain"):
        print(f"Gain from RL over the SFT checkpoint's FVE of {gain['sft_fve']:.3f}")
        _print_metric("under the trained AR", *gain["own_ar"].values())
        _print_metric("under the frozen SFT AR", *gain["frozen_ar"].values())
    if ratings := summary.get("judge"):
        _print_ratings(ratings)
    if summary["parted"]:
        print(
            f"The FVE is {summary['fve']:.3f} under the trained AR, but "
            f"{summary['fve_frozen_ar']:.3f} under the frozen one. The AV may be using an encoding "
            "that only its own AR can read; inspect the samples."
        )


def print_row(title: str, row: Mapping[str, Any]) -> None:
    """Print an explanation with its scores."""
    notes = [f"{key.upper()} {row[key]:.2f}" for key in ("fve", "mse") if row[key] is not None]
    if not row["closed"]:
        notes.append("tags not closed")
    print_text(f"{title}  {', '.join(notes)}", row["explanation"])


def print_text(title: str, text: str) -> None:
    """Print indented text under a title, with control characters escaped."""
    print(f"\n{title}".translate(_CONTROL_ESCAPES))
    print(textwrap.indent(text.translate(_CONTROL_ESCAPES), "    "))


def _print_breakdown(breakdown: Mapping[str, Any]) -> None:
    print(f"Ablations, on {breakdown['rows']} rows")
    _print_metric("FVE", breakdown["fve"])
    for paragraph_number, value in enumerate(breakdown["fve_without_paragraph"], 1):
        _print_metric(f"without paragraph {paragraph_number}", value)
    for num_tokens, value in (breakdown["fve_true_last_tokens"] or {}).items():
        unit = "token" if num_tokens == "1" else "tokens"
        _print_metric(f"the source's last {num_tokens} {unit}", value)
    for name, value in (breakdown["splice_kl"] or {}).items():
        _print_metric(f"splice KL, {name.replace('_', ' ')}", value)
    if not breakdown["fve_true_last_tokens"]:
        print("  the last tokens' FVE and the splice KL are missing: they need the source texts")
    elif not breakdown["splice_kl"]:
        print("  the splice KL is missing: it needs --base")


def _print_ratings(ratings: Mapping[str, Any]) -> None:
    print(
        f"Model-labelled by {ratings['model']}; "
        f"{ratings['unparsed']} of {ratings['calls']} replies did not parse"
    )
    for name, value in ratings.items():
        if name not in ("model", "calls", "unparsed"):
            _print_metric(name.replace("_", " "), value)


def _print_metric(label: str, value: float | None, interval: Sequence[float] | None = None) -> None:
    value_text = "missing" if value is None else f"{value:7.3f}"
    interval_text = f"  (95% interval {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
    print(f"  {label:<{LABEL_WIDTH}}{value_text}{interval_text}")
