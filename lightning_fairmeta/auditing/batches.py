"""An attribute's counted rows as group sums, in batches of tasks that have equally many groups.

``cells`` is a DataFrame with a row for each combination of ``task``, ``period``, ``group``, ``person``, ``decision``
and ``label``, and its number of ``rows``. The first four are codes, of which the person's is -1 where none is known.
Numbers over time also have the ``lowest`` and ``highest`` of their task and period, in the user's unit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core import gaps
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.codebook import places_by_code
from lightning_fairmeta.core.intervals import allow_for_people
from lightning_fairmeta.core.judge import Comparison
from lightning_fairmeta.core.looks import Looks, one_look
from lightning_fairmeta.core.sums import PARITY, GroupMeans, GroupSums
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.labels.numbers import robust_spread

_VALUES_AT_ONCE = 2**21
# Another task's values can inflate a number's unit. To be met, a bound must also hold in 4 of a task's own deviations.
_OWN_DEVIATIONS = 4


@dataclass(frozen=True)
class Scale:
    """The type of the decisions, and the origin of their ratio scale.

    Attributes:
        zero: The decision that means nothing was given, from which a ratio is taken. None where no ratio has a meaning.
        only_moments: The numbers stand in for others of the same mean and variance, whose distribution is not known.
    """

    label_type: LabelType
    zero: float | None
    only_moments: bool = False


@dataclass(frozen=True)
class TaskBatch:
    """Some tasks with their groups. In ``cells``, the task and the group are places in this batch.

    Attributes:
        tasks: (tasks,), their codes.
        groups: (tasks, groups), the codes of each one's groups. A task without any has one, of code -1.
        cells: The rows with a decision.
        blank: (tasks, groups), the rows without one.
    """

    scale: Scale
    tasks: np.ndarray
    groups: np.ndarray
    cells: pd.DataFrame
    blank: np.ndarray

    @property
    def label_type(self) -> LabelType:
        return self.scale.label_type

    def __getitem__(self, column: str) -> np.ndarray:
        return self.cells[column].to_numpy()

    @cached_property
    def sums(self) -> GroupSums:
        """(tasks, groups): the decisions."""
        index = self["task"], self["group"]
        return self.label_type.sum_decisions(self["decision"], self["label"], index, self.groups.shape, self["rows"])

    @cached_property
    def label_variety(self) -> np.ndarray:
        """(tasks,): how much the labels vary, as `LabelType.variety_in` measures it."""
        known = self.cells.dropna(subset="label")
        index = known["task"].to_numpy(), np.zeros(len(known), dtype=int)
        shape = len(self.tasks), 1
        sums = self.label_type.sum_decisions(known["label"].to_numpy(), None, index, shape, known["rows"].to_numpy())
        return self.label_type.variety_in(sums)

    def performance(self, by_group: bool) -> dict[str, np.ndarray]:
        """Return the label type's measures for each task, or for each of its groups."""
        axes = 2 if by_group else 1
        index = (self["task"], self["group"])[:axes]
        shape = self.groups.shape[:axes]
        return self.label_type.performance(self["decision"], self["label"], index, shape, self["rows"])

    @cached_property
    def parity(self) -> GroupMeans:
        return self._compared(PARITY)

    def compared(self, criterion: str) -> GroupMeans:
        """Return the means that a criterion compares, with their effective sample sizes as rows."""
        return self.parity if criterion == PARITY else self._compared(criterion)

    def _compared(self, criterion: str) -> GroupMeans:
        compared = self.sums.compared(criterion)
        if self.label_type.is_amount:
            compared = compared.between(*self._extremes.T[..., None, None])
        named = self["person"] >= 0
        if not named.any():
            return compared
        # A row that names nobody is a person of its own.
        cells = self["task"] * self.groups.shape[1] + self["group"]
        keys = np.where(named, self["person"] * self.groups.size + cells, -1 - np.arange(len(cells)))
        _, firsts, people = np.unique(keys, return_index=True, return_inverse=True)
        labels = None if criterion == PARITY else self["label"]
        rows = np.where(named, self["rows"], 1)
        sums = self.label_type.sum_decisions(self["decision"], labels, [people], [len(firsts)], rows)
        return allow_for_people(compared, sums.compared(criterion), cells[firsts], (self["rows"] / rows)[firsts])

    # For numbers

    @cached_property
    def _extremes(self) -> np.ndarray:
        """(tasks, 2): the lowest and the highest decision."""
        by_task = self.cells.groupby("task")
        if "lowest" in self.cells:
            ends = self.label_type.from_users(by_task.agg({"lowest": "min", "highest": "max"}))
        else:
            ends = by_task["decision"].agg(["min", "max"])
        return ends.reindex(range(len(self.tasks))).to_numpy()

    @cached_property
    def _cells_of_tasks(self) -> list[np.ndarray]:
        return places_by_code(self["task"], len(self.tasks))[1:]

    @cached_property
    def spreads(self) -> np.ndarray:
        """(tasks,): the standard deviation of the decisions, where a few far values cannot inflate it."""
        decisions = self["decision"]
        rows = self["rows"]
        return np.array([robust_spread(decisions[cells], rows[cells]) for cells in self._cells_of_tasks])

    @cached_property
    def inflation(self) -> np.ndarray:
        """(tasks,): how many times too large the unit of the gap is."""
        if not self.label_type.is_amount:
            return np.ones(len(self.tasks))
        return np.where(self.spreads > 0, 1 / (_OWN_DEVIATIONS * self.spreads.clip(1e-300)), 1).clip(1)

    @cached_property
    def threshold_gaps(self) -> np.ndarray:
        """(tasks,): the widest gap in selection rates that a cut-off would leave."""
        if self.scale.only_moments:
            return np.full(len(self.tasks), np.nan)
        columns = self["decision"], self["group"], self["rows"]
        return np.array([gaps.threshold_gap(*(column[cells] for column in columns)) for cells in self._cells_of_tasks])

    # For the judge

    def in_one_part(self, criterion: str) -> GroupMeans:
        """Return a criterion's means in the shape that a `Comparison` takes."""
        return self.compared(criterion)[:, None]

    def comparison(self, bounds: Bounds, tests: float = 1.0, looks: Looks = one_look) -> Comparison:
        compared = self.in_one_part(bounds.criterion)
        return compare(self.scale, compared, self.in_one_part(PARITY), bounds, tests, self.inflation, looks)


def compare(
    scale: Scale,
    compared: GroupMeans,
    parity: GroupMeans,
    bounds: Bounds,
    tests: float = 1.0,
    inflation: Any = 1.0,
    looks: Looks = one_look,
) -> Comparison:
    """Return a `Comparison`, from the means that the criterion compares and those of all rows."""
    if scale.zero is None:
        amounts = None
    elif scale.zero:
        amounts = replace(parity, means=parity.means - scale.zero)
        amounts = amounts.between(parity.lowest - scale.zero, parity.highest - scale.zero)
    else:
        amounts = compared if bounds.criterion == PARITY else parity
    return Comparison(compared, amounts, bounds, tests, inflation, looks)


def in_batches(cells: pd.DataFrame, num_tasks: int, scale: Scale, periods: int = 1) -> Iterator[TaskBatch]:
    """Divide the tasks into batches. A cell of 0 rows gives a task a group that it should have and lacks."""
    pairs, pair_of_cell = np.unique(cells["task"].to_numpy() * 2**32 + cells["group"].to_numpy(), return_inverse=True)
    tasks_of_pairs, groups_of_pairs = np.divmod(pairs, 2**32)
    sizes = np.bincount(tasks_of_pairs, minlength=num_tasks)
    starts = sizes.cumsum() - sizes
    undecided = cells["decision"].isna().to_numpy()
    # The last place of each is that of a task without groups.
    blank = np.bincount(pair_of_cell, cells["rows"] * undecided, len(pairs) + 1)
    groups_of_pairs = np.append(groups_of_pairs, -1)
    decided = cells.assign(group=pair_of_cell - starts[cells["task"]])[~undecided]

    classes = scale.label_type.num_classes
    for size in np.unique(sizes):
        tasks = np.flatnonzero(sizes == size)
        values = len(tasks) * periods * size * classes * max(size, classes)
        for batch in np.array_split(tasks, min(len(tasks), 1 + values // _VALUES_AT_ONCE)):
            places = starts[batch, None] + np.arange(size) if size else np.full((len(batch), 1), -1)
            inside = decided[decided["task"].isin(batch)]
            inside = inside.assign(task=batch.searchsorted(inside["task"]))
            yield TaskBatch(scale, batch, groups_of_pairs[places], inside, blank[places])
