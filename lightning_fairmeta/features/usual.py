"""Learning from the training tasks how far the columns of an ordinary task may stray."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_fairmeta.features import profile
from lightning_fairmeta.features.columns import EMPTY, UNSEEN, CategoryColumn, NumberColumn, differ_within
from lightning_fairmeta.features.encoding import Column
from lightning_fairmeta.features.profile import Usual
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.features.tails import rounded

# A number is small or large beyond this share of training's, and beyond this factor of every task's median.
_TAIL = 0.02
_FACTOR = 2
# Around 0 a factor says little, so a large number also lies this many standard deviations above those medians.
_DEVIATIONS = 4
# The same for a score, over all tasks and at each. Its scale has no natural factor.
_TAIL_OF_SCORES = 0.005
_TAIL_OF_A_TASK = 0.1
# Where a row equals its task's row before it this often, the column describes the task and not the person.
_OF_THE_TASK = 0.9
# A few tasks say little of how large the next may be, so such a column may go this many of its ranges further.
_LARGER_TASK = 5
_DAYS_OF_A_YEAR = 366
_LEAST_CELLS_OF_A_TASK = 5
# A linear model's probabilities stray a little beyond 0 and 1.
_PROBABILITIES = [-0.25, 1.25]
# In widths of the scores' range in training. Even a long tail seldom sets such a record.
_REACH_OF_SCORES = 3
# So many rows are enough for these shares, and keep the work small on a large table.
_MOST_ROWS = 100_000


def sample_of(rows: np.ndarray) -> np.ndarray:
    """Return the rows to learn from: all, or a fixed sample of a large table's."""
    if len(rows) <= _MOST_ROWS:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False))


def learn_usual(column: Column, values: np.ndarray, tasks: np.ndarray) -> Usual:
    """Learn what is usual from a column's values, and the codes of their tasks."""
    names, tasks = np.unique(tasks, return_inverse=True)
    if isinstance(column, CategoryColumn):
        usual = Usual({})
        # A category that only one task has would be unseen if that task were new.
        is_shared = differ_within(values - EMPTY, tasks, profile.size_of(column))[values - EMPTY]
        is_shared &= not _describes_task(values, tasks)
        values = np.where(is_shared | (values == EMPTY), values, UNSEEN)
    elif isinstance(column, ScoreColumn):
        lower, upper = np.quantile(values, [0.25, 0.75])
        quartiles = [rounded(lower, math.floor, digits=3), rounded(upper, math.ceil, digits=3)]
        small, large = _ends_of_scores(values, tasks)
        usual = Usual({}, small, large, _limits_of_scores(values), quartiles)
    else:
        usual = _usual_numbers(column, values, tasks)
    counts = profile.count(column, values, profile.marked(column, usual, values), tasks, len(names))
    highest = {}
    for name, (hits, cells) in profile.shares(column, counts).items():
        is_telling = cells >= _LEAST_CELLS_OF_A_TASK
        share = (hits[is_telling] / cells[is_telling]).max(initial=hits.sum() / max(1, cells.sum()))
        highest[name] = math.ceil(100 * share) / 100
    if isinstance(column, NumberColumn) and _may_count_time(column, values):
        highest["constant"] = 1.0
    return replace(usual, shares=highest)


def _may_count_time(column: NumberColumn, values: np.ndarray) -> bool:
    """Say whether a column may be a date, a month or the like, which all rows of a batch can share."""
    present = values[~np.isnan(values)]
    is_whole = (present == present.round()).all()
    return column.kind == "date" or bool(is_whole and len(np.unique(present)) <= _DAYS_OF_A_YEAR)


def _usual_numbers(column: NumberColumn, values: np.ndarray, tasks: np.ndarray) -> Usual:
    limits = _limits_of_numbers(column)
    has_size = np.abs(values) > 0
    if has_size.sum() < profile.LEAST_ROWS or column.kind == "date":
        return Usual({}, limits=limits)
    if _describes_task(values[has_size], tasks[has_size]) and len(np.unique(values[has_size])) > 1:
        if limits:
            lowest, highest = limits
            limits = [lowest, highest + _LARGER_TASK * (highest - lowest)]
        return Usual({}, limits=limits)
    small, large = _sizes(values[has_size], tasks[has_size])
    return Usual({}, small, large, limits)


def _describes_task(values: np.ndarray, tasks: np.ndarray) -> bool:
    """Say whether a column is nearly constant within each task."""
    return bool(profile.repeated(values, tasks).sum() > _OF_THE_TASK * (len(tasks) - len(np.unique(tasks))))


def assume_usual(column: Column) -> Usual:
    """Say what is surely usual, where a file has only the encoding of a column."""
    if isinstance(column, CategoryColumn):
        return Usual({"empty": float(column.place_of_empty >= 0), "unseen": 1.0})
    if isinstance(column, ScoreColumn):
        # Its points are quantiles of the scores, and the tails have more than their share.
        scores = np.array(column.scores)
        probabilities = float(((scores >= 0) & (scores <= 1)).mean())
        shares = {"wild": 0.0, "probability": probabilities, "decision": 2 / len(scores), "repeated": 1 / len(scores)}
        return Usual(shares, limits=_limits_of_scores(scores))
    lowest = abs(column.mean) - _DEVIATIONS / 2 / column.scale if column.scale else 0.0
    shares = {"empty": float(column.flags_missing), "small": 0.0, "wild": 0.0, "zero": float(lowest <= 0)}
    return Usual(shares, max(0.0, lowest / _DEVIATIONS), limits=_limits_of_numbers(column))


def _limits_of_numbers(column: NumberColumn) -> list[float] | None:
    """Return where a number is capped, or further out for a year or a date, which only goes on."""
    if column.tails is None:
        return None
    centre = column.tails.centre
    reach = max(column.tails.reach, abs(centre) / _FACTOR)
    return [centre - reach, centre + reach]


def _limits_of_scores(scores: np.ndarray) -> list[float]:
    lowest = rounded(scores.min(), math.floor)
    highest = rounded(scores.max(), math.ceil)
    if lowest >= 0 and highest <= 1:
        return _PROBABILITIES
    reach = _REACH_OF_SCORES * (highest - lowest)
    # Points that keep far from 0, such as a credit score's, are never a probability.
    keeps_from_zero = lowest > max(10, highest / 10)
    return [1.0 if keeps_from_zero else lowest - reach, highest + reach]


def _ends_of_scores(scores: np.ndarray, tasks: np.ndarray) -> tuple[float, float]:
    """Return a low and a high score that enclose nearly all rows, and the bulk of every task with a margin."""
    of_tasks = pd.Series(scores).groupby(tasks)
    margin = 2 * of_tasks.median().std(ddof=0)
    low = min(np.quantile(scores, _TAIL_OF_SCORES), of_tasks.quantile(_TAIL_OF_A_TASK).min() - margin)
    high = max(np.quantile(scores, 1 - _TAIL_OF_SCORES), of_tasks.quantile(1 - _TAIL_OF_A_TASK).max() + margin)
    return rounded(low, math.floor, digits=2), rounded(high, math.ceil, digits=2)


def _sizes(values: np.ndarray, tasks: np.ndarray) -> tuple[float, float]:
    """Return the sizes below which a number other than 0 is small, and above which it is large."""
    sizes = np.abs(values)
    medians = pd.Series(sizes).groupby(tasks).median()
    low, high = np.quantile(sizes, [_TAIL, 1 - _TAIL])
    small = min(low, medians.min() / _FACTOR)
    large = max(high, _FACTOR * medians.max(), medians.max() + _DEVIATIONS * values[sizes <= high].std())
    levels, counts = np.unique(sizes, return_counts=True)
    if counts[0] > max(2, counts.mean() / 2):
        # The first week of a year is as common as the others, and no tail.
        small = min(small, levels[0])
    return rounded(small, math.floor, digits=2), rounded(large, math.ceil, digits=2)
