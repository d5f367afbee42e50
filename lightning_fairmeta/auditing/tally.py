"""Counts of decisions, gathered from a table a part at a time. Memory grows with the rows only where those differ."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import (
    MAYBE_MISSING,
    CodedColumn,
    Register,
    as_list,
    code_column,
    find_columns,
    normalise,
)
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.features import checks
from lightning_fairmeta.tables import limits

_TASK, _LABEL, _DECISION = "task", "label", "decision"


def protected_columns(sensitive: Any) -> list[Any]:
    """Read the argument that names them."""
    if not (names := as_list(sensitive)):
        raise InputError("Give sensitive=, the protected column or a list of them.")
    if len(set(map(normalise, names))) < len(names):
        raise InputError(f"sensitive= names a column twice: {quoted(names)}.")
    advice = "Every combination of them is judged, so audit a few at a time."
    limits.check_limit(len(names), limits.AUDITED_COLUMNS, "protected columns", advice)
    return names


def name_of(table: Any) -> str:
    """Give a file's name without its folder, for the page."""
    return PurePath(table).name if isinstance(table, str | PathLike) else ""


def _counted(cells: pd.DataFrame) -> pd.DataFrame:
    return cells.groupby(list(cells.columns.drop("rows")), sort=False, dropna=False, as_index=False).sum()


class Tally:
    """Counts rows by task, by the value of each protected column, by label and by decision.

    Attributes:
        sensitive: The protected columns, as the table spells them.
    """

    def __init__(self, sensitive: Sequence[Any]) -> None:
        self.sensitive = list(sensitive)
        self.tasks, self.groups = Register(), [Register() for _ in sensitive]
        self._places = [f"group {place}" for place in range(len(sensitive))]
        self._parts: list[pd.DataFrame] = []
        self._combinations: pd.DataFrame | None = None

    def add(self, part: pd.DataFrame, tasks: CodedColumn, labels: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        """Count some rows, whose labels and decisions are NaN where missing. Give the codes of their tasks."""
        self.sensitive = find_columns(part, self.sensitive, "sensitive=")
        advice = "Join rare groups, or cut a number such as age into bands."
        limits.check_distinct(part, self.sensitive, limits.GROUPS, "groups", advice)
        columns: dict[str, np.ndarray] = {_TASK: self.tasks.add(tasks), _LABEL: labels, _DECISION: decisions}
        limits.check_limit(len(self.tasks.names), limits.TASKS, "tasks", limits.TOO_MANY_TASKS)
        for place, name, groups in zip(self._places, self.sensitive, self.groups, strict=True):
            columns[place] = groups.add(code_column(part[name]))
            limits.check_limit(len(groups.names), limits.GROUPS, f"groups in {name!r}", advice)
        self._parts.append(_counted(pd.DataFrame(columns).assign(rows=1)))
        self._combinations = pd.concat([self._combinations, self._parts[-1][self._places]]).drop_duplicates()
        what = f"combinations of {quoted(self.sensitive)}"
        limits.check_limit(len(self._combinations), limits.INTERSECTIONS, what, advice)
        # Only once they have doubled, so that numbers, which hardly ever repeat, are not counted over and over.
        if sum(map(len, self._parts)) > 2 * len(self._parts[0]):
            self._parts = [_counted(self.cells)]
        return columns[_TASK]

    @property
    def cells(self) -> pd.DataFrame:
        """Each combination with a number of its ``rows``. One may stand more than once."""
        return pd.concat(self._parts, ignore_index=True)

    def recode(self, recoded: Callable[[np.ndarray], np.ndarray]) -> None:
        """Put other values in the place of all labels and decisions."""
        for part in self._parts:
            part[[_LABEL, _DECISION]] = recoded(part[[_LABEL, _DECISION]].to_numpy())

    def undecided(self) -> np.ndarray:
        """Count each task's rows that lack a decision."""
        cells = self.cells.query(f"{_TASK} >= 0 and {_DECISION}.isna()")
        return np.bincount(cells[_TASK], cells["rows"], len(self.tasks.names)).astype(int)

    def attributes(self) -> Iterator[tuple[str, list[Any], pd.DataFrame]]:
        """Give each protected column and each intersection of them: its name, its groups, and its cells.

        Those have the columns ``task``, ``group``, which is -1 if unknown, ``label``, ``decision`` and ``rows``.
        """
        cells = self.cells.query(f"{_TASK} >= 0")
        if cells[_DECISION].isna().all():
            raise InputError("No row has both a task and a decision, so there is nothing to audit.")
        for size in range(1, len(self._places) + 1):
            for places in itertools.combinations(range(len(self._places)), size):
                codes, names = self._joint(cells, places)
                name = " x ".join(str(self.sensitive[place]) for place in places)
                yield name, names, cells.drop(columns=self._places).assign(group=codes)

    def _joint(self, cells: pd.DataFrame, places: Sequence[int]) -> tuple[np.ndarray, list[Any]]:
        codes, groups = cells[self._places].to_numpy()[:, places], [self.groups[place] for place in places]
        joint, known = np.full(len(cells), -1), (codes >= 0).all(1)
        ranks = np.stack([own.ranks()[column] for own, column in zip(groups, codes[known].T, strict=True)])
        _, firsts, joint[known] = np.unique(np.ravel_multi_index(ranks, [limits.GROUPS] * len(places)), True, True)
        parts = ([own.names[code] for own, code in zip(groups, row, strict=True)] for row in codes[known][firsts])
        return joint, [" / ".join(map(str, names)) if len(names) > 1 else names[0] for names in parts]

    def remarks(self, task_columns: Sequence[Any]) -> Iterator[str]:
        """Say which rows are in no task's figures, and which values may not mean what they seem to."""
        cells = self.cells
        for role, without in ((_TASK, cells[_TASK] < 0), (_DECISION, cells[_DECISION].isna())):
            if lacking := cells["rows"][without].sum():
                yield f"Left out of every figure: {counted(lacking, 'row')} without a {role}."
        yield from checks.lookalikes(self.tasks.as_column(), task_columns)
        for name, groups in zip(self.sensitive, self.groups, strict=True):
            yield from checks.lookalikes(groups.as_column(), [name])
            yield from checks.measurement_as_groups(list(groups.codes), name)
            if vague := [groups.names[code] for key, code in groups.codes.items() if key in MAYBE_MISSING]:
                yield f"{quoted(vague)} counts as a group of {name!r}. Empty it if it means missing."
