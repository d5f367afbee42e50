"""The periods of an audit over time, and reading them from a log."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.periods import by_time, period_names
from lightning_fairmeta.core.codebook import MISSING, normalise
from lightning_fairmeta.core.looks import Looks, moving_window
from lightning_fairmeta.core.sums import PARITY
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.tables.dialect import Notation

WINDOW = 3
NO_PERIOD = "(no period)"
"""Stands before all periods, for the rows that name none."""
TOO_MANY_PERIODS = "Name a column of months, weeks or quarters. From timestamps, make one with .dt.to_period('M')."
# From so many periods on, fewer than two people in each show a column of moments.
_MANY_PERIODS = 25


@dataclass(frozen=True)
class Timeline:
    """The periods by code, which is in the order of time.

    Attributes:
        window: How many of them are recent.
        versions: (tasks, periods), the version of the rules that decided. Only a record has them.
    """

    periods: list[str]
    window: int
    versions: np.ndarray | None = None

    @property
    def has_moved(self) -> bool:
        """Whether any period is older than the window."""
        return len(self.periods) > self.window

    @property
    def recent(self) -> str:
        """The window, in words."""
        return "the last period" if self.window == 1 else f"the last {self.window:,} periods"

    @property
    def looks_at_window(self) -> Looks:
        return moving_window(len(self.periods) - self.window)

    def recent_starts(self, cells: pd.DataFrame, num_tasks: int, criterion: str = PARITY) -> np.ndarray:
        """Return the first recent period of each task. Only periods with rows that the criterion compares count."""
        has_rows = self._has_rows(cells, num_tasks, criterion)
        from_here_on = has_rows[:, ::-1].cumsum(1)[:, ::-1]
        is_older = has_rows & (from_here_on > self.window)
        return np.where(is_older.any(1), (has_rows & ~is_older).argmax(1), 0)

    def are_stale(self, cells: pd.DataFrame, num_tasks: int, criterion: str) -> np.ndarray:
        """Say which tasks have no rows that the criterion compares in the last periods of the whole audit."""
        return self._has_rows(cells, num_tasks, criterion)[:, -self.window :].sum(1) == 0

    def _has_rows(self, cells: pd.DataFrame, num_tasks: int, criterion: str) -> np.ndarray:
        compared = cells.dropna(subset=["decision"] if criterion == PARITY else ["decision", "label"])
        has_rows = np.zeros((num_tasks, len(self.periods)), dtype=bool)
        has_rows[compared["task"], compared["period"]] = True
        return has_rows


def code_periods(
    values: pd.DataFrame, tasks: np.ndarray, header: Any, notation: Notation
) -> tuple[list[str], list[str]]:
    """Replace the cells in the ``period`` of some counted rows by codes. Return the periods' names, and notes."""
    codes, cells = pd.factorize(values["period"])
    is_empty = np.array([normalise(cell) in MISSING for cell in cells], dtype=bool)
    if is_empty.all():
        raise InputError(f"Column {header!r} is empty, so no row has a period. Fill it in, or leave out period=.")
    of_cells = np.full(len(cells), NO_PERIOD, dtype=object)
    of_cells[~is_empty] = period_names(list(cells[~is_empty]), header, notation)
    names = list(dict.fromkeys(of_cells[~is_empty]))
    if len(names) >= max(_MANY_PERIODS, values["rows"].sum() / 2):
        raise InputError(f"Nearly every row has its own value in {header!r}, such as {names[0]!r}. {TOO_MANY_PERIODS}")

    ordered = by_time(names)
    periods = ordered or names
    if is_empty.any():
        periods = [NO_PERIOD, *periods]
    values["period"] = pd.Index(periods).get_indexer(pd.Index(of_cells))[codes]
    undated = is_empty[codes]
    notes = []
    if ordered is None:
        steps = values["period"][~undated].groupby(tasks[~undated]).diff()
        if (steps < 0).any() or _are_months_out_of_order(names):
            raise InputError(
                f"Neither the names in {header!r}, such as {quoted(names, 3)}, nor the order of the rows show which "
                "period came first. Write the periods like '2027-01', or sort the rows by time."
            )
        notes.append(f"The periods are taken in the order of the rows, from {names[0]!r} to {names[-1]!r}.")
    if rows := values["rows"][undated].sum():
        notes.append(
            f"{header!r} is empty in {counted(rows, 'row')}. They count in the totals, as a first period {NO_PERIOD!r}."
        )
    return periods, notes


def _are_months_out_of_order(names: list[str]) -> bool:
    """Say whether names begin with a month, and skip about in the year, as they do when sorted by the alphabet."""
    months = pd.to_datetime(pd.Series(names).str[:3], format="%b", errors="coerce").dt.month
    return bool(months.notna().all() and (months.diff() % 12 > 6).any())
