"""The report of a comparison: one HTML file that needs no network and runs no script."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta import pages
from lightning_fairmeta.core.sums import GAP_NAMES, PARITY
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.reporting import plots
from lightning_fairmeta.reporting.small_groups import tasks_with_few


def render_report(
    results: pd.DataFrame,
    tasks: pd.DataFrame,
    sweep: pd.DataFrame,
    data: EpisodicDataModule,
    settings: dict[str, Any],
    summaries: Mapping[str, str],
) -> bytes:
    """Return the page, from the results, each run's test tasks, and the validation tasks of the search for weights.

    ``summaries`` say what each method does.
    """
    table = data.task_table
    methods = list(results["method"].unique())
    main = results[results["shots"] == settings["shots"]]
    gap = GAP_NAMES[settings["criterion"]]
    hidden = tasks_with_few(data, by_label=settings["criterion"] != PARITY)
    described = data.describe().drop(columns=["split", "support", "note"]).astype(object)
    described.iloc[described["task"].isin(tasks_with_few(data, by_label=True)), 2:] = "hidden"
    figures = {}
    if len(tasks):
        gaps = tasks[tasks["shots"] == settings["shots"]].pivot_table(gap, "task", "method", dropna=False)
        gaps.loc[gaps.index.isin(hidden)] = np.nan
        figures = {
            "accuracy": plots.accuracy_against_gap(main, methods, table.labels.measures),
            "tasks": plots.task_gaps(gaps[[method for method in methods if method in gaps]], methods, gap),
        }
        if results["shots"].nunique() > 1:
            figures["shots"] = plots.against_shots(results, methods, gap)
    if len(sweep):
        figures["sweep"] = plots.weight_sweep(sweep, methods, gap)
    return pages.render(
        "report",
        methods={name: summaries[name] for name in methods},
        finding=results.attrs["finding"],
        results=results.sort_values("shots", kind="stable").to_dict("records"),
        images={name: plots.as_address(figure) for name, figure in figures.items()},
        table=table,
        written=table.notation.shown(),
        label_type=table.labels.learned_on(table.targets),
        kinds={} if table.dataset is not None else table.kinds,
        tasks=described,
        hidden=hidden,
        tested=set(tasks["task"]),
        settings=settings,
        gap=gap,
    )
