"""Holding each task's selected share against its capacity.

``capacities`` is (tasks, periods), with NaN where there is none.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.batches import in_batches
from lightning_fairmeta.auditing.rows import Attribute, CountedRows
from lightning_fairmeta.auditing.timeline import Timeline
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.intervals import mean_limits
from lightning_fairmeta.core.looks import Looks, one_look, running_total
from lightning_fairmeta.core.sums import divide


def check_capacities(
    rows: CountedRows, capacities: np.ndarray, confidence: float, timeline: Timeline | None
) -> Iterator[tuple[int, Caution]]:
    """Find the tasks that select more or fewer than chance explains, in all periods or in the recent ones."""
    cells = _with_capacity(rows.cells, capacities).dropna(subset="capacity").assign(group=0)
    spans: dict[str, tuple[pd.DataFrame, Looks]] = {"off_capacity": (cells, running_total if timeline else one_look)}
    if timeline and timeline.has_moved:
        starts = timeline.recent_starts(rows.cells, len(capacities))
        spans["recently_off_capacity"] = cells[cells["period"] >= starts[cells["task"]]], timeline.looks_at_window
    # The error is shared by both ends of an interval, by the tasks, and by the total and the window.
    tail = (1 - confidence) / (2 * max(1, cells["task"].nunique()) * (2 if timeline else 1))
    for code, (span, looks) in spans.items():
        wanted = _mean_by_task(span, "capacity", len(capacities))
        for batch in in_batches(span, len(capacities), rows.scale):
            _, low, high = mean_limits(batch.parity, looks(tail, batch.parity.rows))
            for side, is_off in (
                ("more", low[:, 0, 0] > wanted[batch.tasks]),
                ("fewer", high[:, 0, 0] < wanted[batch.tasks]),
            ):
                for task in batch.tasks[is_off].tolist():
                    yield task, Caution.of(code, side=side)


def capacity_columns(attribute: Attribute, capacities: np.ndarray, is_off: np.ndarray, pooled: bool) -> dict[str, Any]:
    """Return the columns of each task, or of all together. People of unknown group count toward a capacity."""
    cells = _with_capacity(pd.concat([attribute.cells, attribute.unknown]), capacities)
    if pooled:
        cells = cells.assign(task=0)
    num_tasks = 1 if pooled else len(capacities)
    return {
        "selected_share": _mean_by_task(cells, "decision", num_tasks),
        "capacity": _mean_by_task(cells, "capacity", num_tasks),
        "off_capacity": is_off.any() if pooled else is_off,
    }


def _with_capacity(cells: pd.DataFrame, capacities: np.ndarray) -> pd.DataFrame:
    decided = cells.dropna(subset="decision")
    return decided.assign(capacity=capacities[decided["task"], decided["period"]])


def _mean_by_task(cells: pd.DataFrame, column: str, num_tasks: int) -> np.ndarray:
    totals = np.bincount(cells["task"], cells["rows"] * cells[column].fillna(0), num_tasks)
    return divide(totals, np.bincount(cells["task"], cells["rows"] * cells[column].notna(), num_tasks))
