"""Cell suppression: which groups an audit must hide, so that no figure of a few people can be worked out.

A group with under ``min_cell`` people at a task is hidden there. With several protected columns, others may have to be:
the women of every race but one, taken from all women, leave the women of that one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import places_by_code

_ROUNDING = 1e-9


class Hidden(NamedTuple):
    """Some groups of one attribute at some tasks, each as its `cell_keys`.

    Attributes:
        overall: Those that the figures of all tasks together must leave out too, since few others are hidden with them.
    """

    at_tasks: np.ndarray
    overall: np.ndarray

    def joined(self, other: "Hidden") -> "Hidden":
        return Hidden(np.union1d(self.at_tasks, other.at_tasks), np.union1d(self.overall, other.overall))


NOTHING_HIDDEN = Hidden(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64))


def cell_keys(tasks: Any, groups: Any) -> np.ndarray:
    """Return one number for each pair of a task and a group. The codes of unknown groups are negative."""
    return np.asarray(tasks, dtype=np.int64) * 2**32 + np.asarray(groups) + 2**31


def count_people_by(cells: pd.DataFrame, sets: np.ndarray, within: Sequence[str] = ()) -> np.ndarray:
    """Count the people in each set of cells. Somebody who is in several ``within`` some columns is shared by them."""
    named = cells["person"].to_numpy() >= 0
    members = cells[["task", "person"]].assign(set=sets)[named].drop_duplicates()
    shares = 1 / members.groupby([*within, "person"])["set"].transform("size")
    size = sets.max(initial=-1) + 1
    return np.bincount(sets, cells["rows"] * ~named, size) + np.bincount(members["set"], shares, size)


def suppress(cells: pd.DataFrame, groupings: Sequence[np.ndarray], min_cell: int) -> list[Hidden]:
    """Return what each attribute hides, given each one's groups of the cells. Earlier attributes keep more."""
    columns = pd.DataFrame(dict(enumerate([cells["task"].to_numpy(), *groupings])))
    # An atom is the people of one task who share their group under every attribute.
    atom_of_cell = columns.groupby(list(columns)).ngroup().to_numpy()
    people = count_people_by(cells, atom_of_cell, ["task"]) + _ROUNDING
    if (people >= min_cell).all():
        return [NOTHING_HIDDEN] * len(groupings)
    atoms = columns.to_numpy()[np.unique(atom_of_cell, return_index=True)[1]]
    tasks = atoms[:, 0]
    groups = atoms[:, 1:].T
    keys = cell_keys(tasks, groups)
    is_small = np.stack([_totals(people, of_attribute) < min_cell for of_attribute in keys])

    is_hidden = is_small.copy()
    if len(groupings) > 1:
        of_tasks = places_by_code(tasks, tasks.max() + 1)[1:]
        for task in np.unique(tasks[people < min_cell]):
            largest_first = of_tasks[task][np.argsort(-people[of_tasks[task]], kind="stable")]
            is_hidden[:, largest_first] = ~_can_be_shown(groups[:, largest_first], people[largest_first], min_cell)

    distinct_people = count_people_by(cells, atom_of_cell)
    hidden = []
    for attribute_keys, codes, small, at_tasks in zip(keys, groups, is_small, is_hidden, strict=True):
        # A large group that is hidden may protect no more than one person.
        protected = np.where(small, distinct_people, 1 / _totals(np.ones(len(tasks)), attribute_keys)) * at_tasks
        is_compared = pd.Series(codes).where(codes >= 0).groupby(tasks).transform("nunique").to_numpy() > 1
        overall = at_tasks & (_totals(protected * is_compared, codes) + _ROUNDING < min_cell)
        hidden.append(Hidden(np.unique(attribute_keys[at_tasks]), np.unique(attribute_keys[overall])))
    return hidden


def _totals(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Replace each value by the sum of those that share its key."""
    codes = np.unique(keys, return_inverse=True)[1]
    return np.bincount(codes, values)[codes]


def _can_be_shown(groups: np.ndarray, people: np.ndarray, min_cell: int) -> np.ndarray:
    """Choose the groups to show at one task, given as (attributes, atoms) with the largest atom first.

    A group's figures are sums over its atoms, and a reader can combine those sums linearly. So the groups are added one
    at a time to a matrix in reduced row echelon form, whose rows span all that can be worked out.
    """
    candidates = [
        (group < 0, attribute, -people[codes == group].sum(), group)
        for attribute, codes in enumerate(groups)
        for group in np.unique(codes)
    ]
    shown = np.zeros(groups.shape, dtype=bool)
    echelon = np.zeros((0, len(people)))
    pivots: list[int] = []
    for _, attribute, negated_size, group in sorted(candidates):
        if -negated_size < min_cell:
            continue
        members = groups[attribute] == group
        row = members - members[pivots] @ echelon
        if len(left := np.flatnonzero(abs(row) > _ROUNDING)):
            row /= row[left[0]]
            extended = np.vstack([echelon - np.outer(echelon[:, left[0]], row), row])
            if _fewest_people(abs(extended) > _ROUNDING, people) < min_cell:
                continue
            echelon = extended
            pivots.append(left[0])
        shown[attribute] |= members
    return shown


def _fewest_people(supports: np.ndarray, people: np.ndarray) -> float:
    """Bound from below the people behind any combination of some rows, given where each row is not 0.

    Rows can cancel only in the atoms that they share, so two or more keep at least those that each has alone.
    """
    of_one_row = (supports @ people).min()
    if len(supports) == 1:
        return of_one_row
    unshared = supports @ (people * (supports.sum(0) == 1))
    return min(of_one_row, np.sort(unshared)[:2].sum())
