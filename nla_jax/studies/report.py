"""Writing a study's summary, charts and HTML report."""

from pathlib import Path
from typing import Any

from nla_jax.reporting.html import write_page
from nla_jax.reporting.plots import save_chart
from nla_jax.storage.files import read_yaml, write_json
from nla_jax.studies import QUESTIONS
from nla_jax.studies.base import Record, Study, StudyOutputs

PUBLISHED_RESULTS_FILE = Path(__file__).with_name("published.yaml")


def write_report(
    study: Study[Any, Any], metadata: Record, outputs: StudyOutputs[Any]
) -> dict[str, Any]:
    """Write `summary.json`, the charts and `report.html` to `outputs.directory`.

    Args:
        study: Aggregates the rows.
        metadata: The content of `study.json`.
        outputs: The rows and what was fitted to them.

    Returns:
        The content of `summary.json`.
    """
    directory = outputs.directory
    results = study.summarize(outputs)
    [published] = [
        {"source": article["source"], "tables": article[metadata["study"]]}
        for article in read_yaml(PUBLISHED_RESULTS_FILE).values()
        if metadata["study"] in article
    ]
    num_explanations = sum(len(row.get("explanations", ())) for row in outputs.rows)
    num_unclosed = sum(row.get("unclosed", 0) for row in outputs.rows)
    notes = list(results.notes)
    if num_unclosed:
        handling = "excluded" if metadata["settings"].get("drop_unclosed") else "used in full"
        notes.append(
            f"{num_unclosed} of {num_explanations} explanations had no closing tag, "
            f"and were {handling}."
        )
    summary = {
        **metadata,
        "trials": len(outputs.rows),
        "explanations": num_explanations,
        "unclosed": num_unclosed,
        "notes": notes,
        "results": results.results,
        "tables": results.tables,
        "published": published,
    }
    write_json(directory / "summary.json", summary)
    charts = {
        name: save_chart(chart, directory / f"{name}.png", directory / f"{name}.svg")
        for name, chart in results.charts.items()
    }
    write_page(
        directory / "report.html",
        "study.html",
        summary=summary,
        names=list({**results.tables, **charts}),
        question=QUESTIONS[metadata["study"]],
        examples=results.examples,
        charts=charts,
    )
    return summary
