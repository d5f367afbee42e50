"""Whether a task's rows have moved since its model adapted, from their profiles.

Profiles are compared share by share, so the test holds whatever a column's distribution is.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from lightning_fairmeta.auditing.result import DRIFT_COLUMNS
from lightning_fairmeta.core.intervals import p_value_of_change
from lightning_fairmeta.errors import quoted
from lightning_fairmeta.features.columns import CategoryColumn
from lightning_fairmeta.features.encoding import Column
from lightning_fairmeta.features.profile import HISTOGRAM, MARKS, by_column

# Endless rows would show any change, however little it matters.
_LEAST_CHANGE = 0.05
# The concentrations of a beta prior on how a category's rows divide: from a change of all to a slight one.
_CONCENTRATIONS = np.array([1.0, 10.0, 100.0])


class Change(NamedTuple):
    """A row of the table of drift, with its task's place."""

    task: int
    column: str
    rows_that: str
    share_before: float
    share_now: float
    rows_before: int
    rows_now: int


def find_drift(
    columns: Sequence[Column], tasks: list[Any], before: np.ndarray, now: np.ndarray, confidence: float
) -> pd.DataFrame:
    """Compare some tasks' profiles. Give a row for each task and column that has moved, with its largest change."""
    significance = (1 - confidence) / (len(tasks) * len(columns))
    changes: list[Change] = []
    for column, earlier, later in zip(columns, by_column(columns, before), by_column(columns, now), strict=True):
        if column is columns[-1] and not later[:, 1:].any():
            # The rows lack the protected column.
            continue
        of_shares = list(_changed_shares(column, earlier, later, significance / 2))
        changes += of_shares
        if isinstance(column, CategoryColumn):
            moved = {change.task for change in of_shares}
            of_mixes = _changed_mixes(column, earlier[:, 2:], later[:, 2:], significance / 2)
            changes += [change for change in of_mixes if change.task not in moved]
    changes.sort(key=lambda change: -abs(change.share_now - change.share_before))
    table = pd.DataFrame([change._replace(task=tasks[change.task]) for change in changes], columns=DRIFT_COLUMNS)
    return table.astype({"rows_before": int, "rows_now": int}).drop_duplicates(["task", "column"], ignore_index=True)


def _shares(column: Column, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that are empty, and those of each category or above each mark, with the rows they are among."""
    if isinstance(column, CategoryColumn):
        filled = counts[:, 1:].sum(1, keepdims=True)
        hits = counts[:, 1:]
    else:
        filled = counts[:, HISTOGRAM].sum(1, keepdims=True)
        # Dates move on as time does.
        marks = 0 if column.kind == "date" else len(MARKS)
        hits = filled - counts[:, HISTOGRAM].cumsum(1)[:, :marks]
    rows = np.c_[counts[:, :1] + filled, np.broadcast_to(filled, hits.shape)]
    return np.c_[counts[:, :1], hits].astype(float), rows.astype(float)


def _describe(column: Column, place: int) -> str:
    if place == 0:
        return "are empty"
    if not isinstance(column, CategoryColumn):
        return column.describe(MARKS[place - 1])
    return "are new to the model" if place == 1 else f"are {(column.names or column.keys)[place - 2]!r}"


def _changed_shares(column: Column, earlier: np.ndarray, later: np.ndarray, significance: float) -> Iterator[Change]:
    before, rows_before = _shares(column, earlier)
    now, rows_now = _shares(column, later)
    share_before = before / rows_before.clip(1)
    share_now = now / rows_now.clip(1)
    is_beyond_chance = p_value_of_change(before, rows_before, now, rows_now) * before.shape[1] < significance
    for task, place in np.argwhere(is_beyond_chance & (abs(share_now - share_before) >= _LEAST_CHANGE)):
        figures = (part[task, place] for part in (share_before, share_now, rows_before, rows_now))
        yield Change(task, column.name, _describe(column, place), *figures)


def _changed_mixes(
    column: CategoryColumn, before: np.ndarray, now: np.ndarray, significance: float
) -> Iterator[Change]:
    """Find many small changes that add up. Their Bayes factor against no change bounds the p-value."""
    for task in np.flatnonzero(before.any(1) & now.any(1)):
        places = np.flatnonzero(before[task] + now[task])
        earlier = before[task, places]
        later = now[task, places]
        if _log_bayes_factor(earlier, later) < -np.log(significance):
            continue
        rises = later / later.sum() - earlier / earlier.sum()
        variances = (earlier + later) / (earlier.sum() * later.sum())
        if np.sqrt((rises**2 - variances).clip(0)).sum() / 2 < _LEAST_CHANGE:
            continue
        risen = np.argsort(-rises)[: (rises > 0).sum()]
        names = [(column.names or column.keys)[place] for place in places[risen]]
        share_before = earlier[risen].sum() / earlier.sum()
        share_now = later[risen].sum() / later.sum()
        rows_that = f"are {quoted(names, 3)}"
        yield Change(int(task), column.name, rows_that, share_before, share_now, earlier.sum(), later.sum())


def _log_bayes_factor(earlier: np.ndarray, later: np.ndarray) -> float:
    """Set a division of each category's rows in a ratio of its own against a random division of all rows."""
    share = later.sum() / (earlier.sum() + later.sum())
    first = _CONCENTRATIONS[:, None] * (1 - share)
    second = _CONCENTRATIONS[:, None] * share
    changed = (scipy.special.betaln(earlier + first, later + second) - scipy.special.betaln(first, second)).sum(1)
    total = earlier.sum() + later.sum()
    unchanged = np.log(total + 1) + scipy.special.betaln(earlier.sum() + 1, later.sum() + 1)
    return float(scipy.special.logsumexp(changed) - np.log(len(_CONCENTRATIONS)) - unchanged)
