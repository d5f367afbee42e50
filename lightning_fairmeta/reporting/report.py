"""The report of a comparison: one HTML file that needs no network and runs no script."""

from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.reporting import plots


def _figure(value: float) -> str:
    return "n/a" if pd.isna(value) else f"{value:.3f}"


def render_report(
    results: pd.DataFrame, tasks: pd.DataFrame, sweep: pd.DataFrame, data: EpisodicDataModule, settings: dict[str, Any]
) -> bytes:
    """Give the page, from the results, each run's test tasks, and the validation tasks of the search for weights."""
    table = data.task_table
    methods, main = list(results["method"].unique()), results[results["shots"] == settings["shots"]]
    figures = {}
    if len(tasks):
        gaps = tasks[tasks["shots"] == settings["shots"]].pivot_table("disc", "task", "method", dropna=False)
        figures = {
            "accuracy": plots.accuracy_against_gap(main, methods),
            "tasks": plots.task_gaps(gaps[[method for method in methods if method in gaps]], methods),
        }
        if results["shots"].nunique() > 1:
            figures["shots"] = plots.against_shots(results, methods)
    if len(sweep):
        figures["sweep"] = plots.weight_sweep(sweep, methods)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["figure"] = _figure
    template = environment.from_string((files(__package__) / "report.html.jinja").read_text(encoding="utf-8"))
    return template.render(
        finding=results.attrs["finding"],
        results=results.sort_values("shots", kind="stable").to_dict("records"),
        images={name: plots.as_address(figure) for name, figure in figures.items()},
        table=table,
        written=table.notation.shown(),
        labels=table.labels,
        kinds={} if table.dataset is not None else table.kinds,
        tasks=data.describe().drop(columns=["split", "support", "note"]),
        tested=set(tasks["task"]),
        settings=settings,
    ).encode()
