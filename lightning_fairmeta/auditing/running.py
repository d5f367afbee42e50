"""The table of periods: each period's own figures, beside the running total up to it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.batches import TaskBatch, compare, in_batches
from lightning_fairmeta.auditing.figures import judged_figures
from lightning_fairmeta.auditing.rows import Attribute
from lightning_fairmeta.auditing.timeline import Timeline
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.judge import Comparison
from lightning_fairmeta.core.looks import running_total
from lightning_fairmeta.core.sums import PARITY, GroupMeans, GroupSums, divide

OF_KNOWN_GROUPS = "_of_known_groups"
"""Ends the name of a selected share that leaves out the people of unknown group."""
BREAKS_A_BOUND = "breaks_a_bound"
"""The column that says whether one period breaks a bound, corrected for the number of tasks and periods."""


class _Pair(NamedTuple):
    """For each task, a set of compared means and the places of two groups, in their own order."""

    sets: np.ndarray
    first: np.ndarray
    second: np.ndarray


def period_table(
    attribute: Attribute,
    num_tasks: int,
    timeline: Timeline,
    capacities: np.ndarray | None,
    bounds: Bounds,
    tests: float,
) -> pd.DataFrame:
    """Return a row for each task and period, also where the task has no rows."""
    periods = len(timeline.periods)
    batches = in_batches(attribute.cells, num_tasks, attribute.scale, periods)
    figures = [_BatchOverTime(batch, periods).table(attribute.names, bounds, tests) for batch in batches]
    table = pd.concat(figures).sort_values("task", kind="stable", ignore_index=True)

    columns: dict[str, Any] = {"attribute": attribute.name, "period": timeline.periods * num_tasks}
    if timeline.versions is not None:
        columns["version"] = timeline.versions.ravel()
    columns["rows"] = table.pop("rows")
    if attribute.scale.label_type.has_favourable:
        everybody = pd.concat([attribute.cells, attribute.unknown])
        for ending, cells in (("", everybody), (OF_KNOWN_GROUPS, attribute.cells)):
            selected, rows = _count_selected(cells, (num_tasks, periods))
            columns[f"selected_share{ending}"] = divide(selected, rows).ravel()
            table[f"total_selected_share{ending}"] = divide(selected.cumsum(1), rows.cumsum(1)).ravel()
        if capacities is not None:
            columns["capacity"] = np.where(np.isnan(columns["selected_share"]), np.nan, capacities.ravel())
    return pd.concat([table.pop("task"), pd.DataFrame(columns), table], axis=1)


def _count_selected(cells: pd.DataFrame, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    decided = cells.dropna(subset="decision")
    index = decided["task"].to_numpy(), decided["period"].to_numpy()
    sums = GroupSums.of_decisions(decided["decision"].to_numpy(), index, shape, decided["rows"].to_numpy())
    return sums.sums[..., 0], sums.counts


class _BatchOverTime:
    """A batch whose figures have one row for each task and period."""

    def __init__(self, batch: TaskBatch, periods: int) -> None:
        self.batch = batch
        self.periods = periods
        self.places = np.arange(len(batch.tasks)).repeat(periods)
        cells = batch.cells.assign(task=batch["task"] * periods + batch["period"])
        groups = batch.groups[self.places]
        self.by_period = TaskBatch(batch.scale, batch.tasks[self.places], groups, cells, np.zeros(groups.shape))

    def table(self, names: np.ndarray, bounds: Bounds, tests: float) -> pd.DataFrame:
        pair = _widest_pair(self.batch.compared(bounds.criterion).means)
        single = self._comparison(self.by_period.compared, bounds)
        total = replace(self._comparison(self._running, bounds), tests=tests, looks=running_total)
        of_total = self._figures(total, self._accumulated(self.by_period.sums), pair)
        return pd.DataFrame(
            {"task": self.by_period.tasks, BREAKS_A_BOUND: replace(single, tests=tests * self.periods).is_beyond()}
            | self._figures(single, self.by_period.sums, pair)
            | {f"total_{name}": figure for name, figure in of_total.items()}
            | {"direction": self._directions(names, bounds.criterion, pair)[self.places]}
        )

    def _comparison(self, means_of: Callable[[str], GroupMeans], bounds: Bounds) -> Comparison:
        means = {criterion: self._in_range(means_of(criterion))[:, None] for criterion in {bounds.criterion, PARITY}}
        return compare(self.batch.scale, means[bounds.criterion], means[PARITY], bounds)

    def _figures(self, comparison: Comparison, sums: GroupSums, pair: _Pair) -> dict[str, np.ndarray]:
        figures = {"rows": sums.sizes.sum(1).astype(int)}
        if comparison.bounds.criterion != PARITY:
            figures["labelled_rows"] = sums.counts[..., :-1].sum((1, 2)).astype(int)
        figures |= judged_figures(comparison, self.batch.label_type)
        sets, first, second = (of_tasks[self.places] for of_tasks in pair)
        rows = np.arange(len(self.places))
        means = comparison.compared.means[rows, 0, sets]
        figures["signed_gap"] = np.where(first != second, means[rows, first] - means[rows, second], np.nan)
        return figures

    def _accumulated(self, sums: GroupSums) -> GroupSums:
        def so_far(values: np.ndarray) -> np.ndarray:
            return values.reshape(-1, self.periods, *values.shape[1:]).cumsum(1).reshape(values.shape)

        return replace(sums, counts=so_far(sums.counts), sums=so_far(sums.sums), squares=so_far(sums.squares))

    def _running(self, criterion: str) -> GroupMeans:
        batch = self.batch
        compared = self._accumulated(self.by_period.sums).compared(criterion)
        if not (batch["person"] >= 0).any():
            return compared
        # People return, so the effective sample size does not add up over the periods.
        so_far = (replace(batch, cells=batch.cells[batch["period"] <= period]) for period in range(self.periods))
        worth = np.stack([part.compared(criterion).rows for part in so_far], axis=1)
        return replace(compared, rows=worth.reshape(compared.rows.shape))

    def _in_range(self, means: GroupMeans) -> GroupMeans:
        """Give every period the extremes of its whole task."""
        of_task = self.batch.parity[self.places, :1]
        return means.between(of_task.lowest, of_task.highest)

    def _directions(self, names: np.ndarray, criterion: str, pair: _Pair) -> np.ndarray:
        """Say for each task what its signed gaps are the difference of."""
        label_type = self.batch.label_type
        endings = [""]
        if criterion == "equalized_odds":
            endings = [f", with a {name} label" for name in label_type.class_names]
        elif label_type.shape:
            endings = [f", in class {name}" for name in label_type.class_names]
        directions = [
            f"{names[groups[one]]} minus {names[groups[other]]}{endings[place]}" if one != other else ""
            for groups, place, one, other in zip(self.batch.groups, *pair, strict=True)
        ]
        return np.array(directions, dtype=object)


def _widest_pair(means: np.ndarray) -> _Pair:
    """Return each task's pair whose means of (tasks, sets, groups) differ most."""
    groups = means.shape[-1]
    first, second = np.triu_indices(groups, min(1, groups - 1))
    # Of two classes, both are equally far apart but for rounding.
    distances = np.nan_to_num(abs(means[..., first] - means[..., second]), nan=-1).round(12)
    sets, pairs = np.divmod(distances.reshape(len(means), -1).argmax(1), len(first))
    return _Pair(sets, first[pairs], second[pairs])
