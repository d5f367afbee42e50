"""Whether a task's rows have moved since its model adapted, from counts that hold no row.

A *profile* is a vector of counts: all rows, those of each group, and those above each of some marks on each encoded
feature. Two profiles are compared share by share, so the test holds whatever a column's distribution is.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_fairmeta.auditing.result import DRIFT_COLUMNS
from lightning_fairmeta.core.intervals import p_value_of_change
from lightning_fairmeta.features.encoding import CategoryColumn
from lightning_fairmeta.features.schema import Schema

LEAST_ROWS = 10
"""The profile of fewer rows would tell too much of each, and could show no change."""
# In standard deviations of training, or in logits for a score. They are closest where most rows lie.
_MARKS = np.array([-3, -2, -1.5, -1, -0.6, -0.3, -0.05, 0.3, 0.6, 1, 1.5, 2, 3], dtype=np.float32)
_INDICATED = np.array([0.5], dtype=np.float32)
# Endless rows would show any change, however little it matters.
_LEAST_CHANGE = 0.05


def _marks(schema: Schema) -> Iterator[tuple[Any, int, np.ndarray]]:
    """Give each encoded feature's column, its place within that column, and its marks."""
    for column in schema.encoder.columns if schema.encoder else ():
        for place in range(column.width):
            yield column, place, _INDICATED if place or isinstance(column, CategoryColumn) else _MARKS


def count_profiles(schema: Schema, features: Tensor, groups: np.ndarray, tasks: np.ndarray, count: int) -> np.ndarray:
    """Give the profile of each of ``count`` tasks, from encoded rows and their tasks' codes, or -1 for none."""

    def by_task(codes: np.ndarray, values: int) -> np.ndarray:
        return np.bincount((tasks + 1) * values + codes, minlength=(count + 1) * values).reshape(-1, values)[1:]

    of_groups = by_task(np.where((groups < 0) | (groups >= schema.num_groups), 0, groups + 1), schema.num_groups + 1)
    parts = [of_groups.sum(1, keepdims=True), of_groups[:, 1:]]
    for feature, (_, _, marks) in enumerate(_marks(schema)):
        values = features[:, feature].float().numpy()
        passed = values > marks[0] if len(marks) == 1 else marks.searchsorted(values)
        parts.append(by_task(passed, len(marks) + 1)[:, :0:-1].cumsum(1)[:, ::-1])
    return np.concatenate(parts, axis=1)


def find_drift(
    schema: Schema, tasks: list[Any], before: np.ndarray, now: np.ndarray, confidence: float
) -> pd.DataFrame:
    """Compare some tasks' profiles. Give a row for each task and column that has moved, with its largest change."""
    shares = [(" / ".join(schema.sensitive), f"are {name!r}") for name in schema.group_names]
    shares += [(column.name, column.describe(place, mark)) for column, place, own in _marks(schema) for mark in own]
    counts = []
    for profiles in (before.astype(float), now.astype(float)):
        rows = np.repeat(profiles[:, :1], len(shares), axis=1)
        # A group's share is of the rows that have one, which is none where an audit's table lacks the column.
        rows[:, : schema.num_groups] = profiles[:, 1 : schema.num_groups + 1].sum(1, keepdims=True)
        counts += [profiles[:, 1:], rows]
    earlier, later = (count / rows.clip(1) for count, rows in (counts[:2], counts[2:]))
    beyond_chance = p_value_of_change(*counts) * earlier.size < 1 - confidence
    moved = [
        (tasks[task], *shares[share], *(part[task, share] for part in (earlier, later, *counts[1::2])))
        for task, share in np.argwhere(beyond_chance & (abs(later - earlier) >= _LEAST_CHANGE))
    ]
    moved.sort(key=lambda row: -abs(row[4] - row[3]))
    table = pd.DataFrame(moved, columns=DRIFT_COLUMNS).astype({"rows_before": int, "rows_now": int})
    return table.drop_duplicates(["task", "column"], ignore_index=True)
