"""The profile of a task's rows: counts of each column's values, which hold no row.

Profiles add up across the parts of a table. `features.checking` finds in them what is plainly broken, and
`serving.drift` what has moved. A column's counts begin with its empty cells. Categories go on with the unseen ones and
each known one. Numbers go on with a histogram, and then with each of `SYMPTOMS`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_fairmeta.features.columns import EMPTY, UNSEEN, CategoryColumn
from lightning_fairmeta.features.encoding import Column
from lightning_fairmeta.features.scores import ScoreColumn

LEAST_ROWS = 10
"""The profile of fewer rows would tell too much of each, and could show no change."""
MARKS = np.array([-3, -2, -1.5, -1, -0.6, -0.3, -0.05, 0.3, 0.6, 1, 1.5, 2, 3], dtype=np.float32)
"""The edges of a histogram, in standard deviations of training or in logits. They are closest where most rows lie."""
HISTOGRAM = slice(1, len(MARKS) + 2)
SYMPTOMS = ("wild", "zero", "small", "large", "probability", "decision", "low", "high", "repeated")
NOT_COUNTED = -1
"""Stands for the symptoms in the profile of an old file."""


@dataclass(frozen=True)
class Usual:
    """What the training tasks showed of one column. `features.usual` learns it.

    Attributes:
        shares: For each symptom, its highest share of any task's cells.
        small: A score, or the size of a number other than 0, is small below this, and large above ``large``.
        limits: A number is wild outside these two.
        quartiles: A score is low below the first, and high above the second.
    """

    shares: dict[str, float]
    small: float | None = None
    large: float | None = None
    limits: list[float] | None = None
    quartiles: list[float] | None = None

    def are_wild(self, values: Any) -> Any:
        lowest, highest = self.limits or (-math.inf, math.inf)
        return (values < lowest) | (values > highest)


class Share(NamedTuple):
    """For each task, how many of some cells have a symptom."""

    hits: np.ndarray
    cells: np.ndarray


def size_of(column: Column) -> int:
    """Return the number of a column's counts."""
    return 2 + column.width if isinstance(column, CategoryColumn) else HISTOGRAM.stop + len(SYMPTOMS)


def by_column(columns: Sequence[Column], profiles: np.ndarray) -> list[np.ndarray]:
    """Cut profiles of (tasks, counts) into each column's counts."""
    return np.split(profiles, np.cumsum(list(map(size_of, columns)))[:-1], axis=1)


def marked(column: Column, usual: Usual, values: np.ndarray) -> dict[str, np.ndarray]:
    """Mark the cells that have each of those symptoms which one cell alone can show."""
    if isinstance(column, CategoryColumn):
        return {"empty": values == EMPTY, "unseen": values == UNSEEN}
    lower, upper = usual.quartiles or (-math.inf, math.inf)
    sizes = values if isinstance(column, ScoreColumn) else np.where(values == 0, np.nan, np.abs(values))
    return {
        "empty": np.isnan(values),
        "wild": usual.are_wild(values),
        "zero": values == 0,
        "small": sizes < (-math.inf if usual.small is None else usual.small),
        "large": sizes > (math.inf if usual.large is None else usual.large),
        "probability": (values >= 0) & (values <= 1),
        "decision": (values == 0) | (values == 1),
        "low": values < lower,
        "high": values > upper,
    }


def count(
    column: Column, values: np.ndarray, marks: dict[str, np.ndarray], tasks: np.ndarray, num_tasks: int
) -> np.ndarray:
    """Return a column's counts by task, from its values, what `marked` made of them, and their tasks' codes."""

    def histogram(bins: np.ndarray, size: int) -> np.ndarray:
        return np.bincount(tasks * size + bins, minlength=num_tasks * size).reshape(num_tasks, size)

    if isinstance(column, CategoryColumn):
        return histogram(values - EMPTY, size_of(column))
    marks = marks | {"repeated": repeated(values, tasks)}
    standardised = column.standardise(values).astype(np.float32)
    # Bin 0 is for empty cells, since NaN is above no mark.
    bins = (standardised > MARKS[:, None]).sum(0, dtype=np.uint8) + ~marks["empty"]
    symptoms = [np.bincount(tasks[marks[name]], minlength=num_tasks) for name in SYMPTOMS]
    return np.column_stack([histogram(bins, HISTOGRAM.stop), *symptoms])


def repeated(values: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """Mark the cells that equal the one before them in their task."""
    # NumPy sorts short integers in linear time.
    order = tasks.astype(np.min_scalar_type(tasks.max(initial=0))).argsort(kind="stable")
    is_repeat = np.zeros(len(values), dtype=bool)
    is_repeat[order[1:]] = (np.diff(values[order]) == 0) & (np.diff(tasks[order]) == 0)
    return is_repeat


def shares(column: Column, counts: np.ndarray) -> dict[str, Share]:
    """Return the symptoms that matter in a column, from its counts of (tasks, counts)."""
    empty = counts[:, 0]
    if isinstance(column, CategoryColumn):
        cells = counts.sum(1)
        return {"empty": Share(empty, cells), "unseen": Share(counts[:, 1], cells - empty)}
    filled = counts[:, HISTOGRAM].sum(1)
    symptoms = counts[:, HISTOGRAM.stop :].T
    hits = dict(zip(SYMPTOMS, np.maximum(symptoms, 0), strict=True))
    counted = filled * (symptoms[0] != NOT_COUNTED)
    sized = counted if isinstance(column, ScoreColumn) else counted - hits["zero"]
    among = {"small": sized, "large": sized, "repeated": np.maximum(counted - 1, 0)}
    found = {name: Share(hits[name], among.get(name, counted)) for name in SYMPTOMS}
    if isinstance(column, ScoreColumn):
        names = ("wild", "decision", "probability", "small", "large", "repeated", "low", "high")
        return {name: found[name] for name in names}
    if not column.scale:
        # No value of it reaches the model.
        return {}
    of_values = {name: found[name] for name in ("small", "large", "wild", "zero")}
    return {"empty": Share(empty, empty + filled)} | of_values | {"constant": found["repeated"]}
