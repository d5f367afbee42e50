"""Counting a table's rows by the columns that an audit reads, a part at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import Spellings, as_list, find_columns, normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.tables import limits

TOO_MANY_GROUPS = "Join rare groups, or cut a number such as age into bands."


def protected_columns(sensitive: Any) -> list[Any]:
    """Read the argument that names the protected columns."""
    names = as_list(sensitive)
    if not names:
        raise InputError("Give sensitive=, the protected column or a list of them.")
    if len(set(map(normalise, names))) < len(names):
        raise InputError(f"sensitive= names a column twice: {quoted(names)}.")
    advice = "Every combination of them is judged, so audit a few at a time."
    limits.check_limit(len(names), limits.AUDITED_COLUMNS, "protected columns", advice)
    return names


class Tally:
    """Keeps each combination of cells once, with its number of rows, as a GROUP BY does.

    Attributes:
        tasks: The columns that name a row's task. They, ``sensitive`` and ``person`` take the table's own spelling.
        merge: False keeps every row, in order. That suits numbers, which hardly ever repeat.
    """

    def __init__(self, tasks: Sequence[Any], sensitive: Sequence[Any], person: Sequence[Any], merge: bool) -> None:
        self.tasks = list(tasks)
        self.sensitive = list(sensitive)
        self.person = list(person)
        self.merge = merge
        self._spellings: dict[Any, Spellings] = {}
        self._parts: list[pd.DataFrame] = []

    def add(self, part: pd.DataFrame, values: Mapping[str, pd.Series | np.ndarray], rows: Any = 1) -> None:
        """Count a part of the table, beside further ``values`` of its rows: cells as a Series, or ready numbers."""
        self.tasks = find_columns(part, self.tasks, "task=")
        self.sensitive = find_columns(part, self.sensitive, "sensitive=")
        self.person = find_columns(part, self.person, "person=")
        # A tuple can be no name of the further values.
        columns = {(name,): part[name] for name in (*self.tasks, *self.sensitive, *self.person)} | dict(values)
        coded = [
            self._spellings.setdefault(name, Spellings()).add(column) if isinstance(column, pd.Series) else column
            for name, column in columns.items()
        ]
        self._names = list(columns)
        for name in self.tasks:
            self.check_limit((name,), name, limits.TASKS, "tasks", limits.TOO_MANY_TASKS)
        for name in self.sensitive:
            self.check_limit((name,), name, limits.GROUPS, "groups", TOO_MANY_GROUPS)
        self._parts.append(self._merged(pd.DataFrame(dict(enumerate(coded))).assign(rows=rows)))
        # Only once they have grown, so that cells which seldom repeat are not merged over and over.
        if self.merge and sum(map(len, self._parts)) > 8 * len(self._parts[0]):
            self._parts = [self._merged(pd.concat(self._parts))]

    def check_limit(self, column: Any, header: Any, limit: int, what: str, advice: str) -> None:
        """Refuse a column whose values so far are more than a limit."""
        cells = self._spellings[column].cells
        if len(cells) > limit:
            limits.check_distinct(pd.DataFrame({header: cells}), [header], limit, what, advice)

    def _merged(self, counted: pd.DataFrame) -> pd.DataFrame:
        if not self.merge:
            return counted
        return counted.groupby(list(counted.columns[:-1]), sort=False, dropna=False, as_index=False).sum()

    def counted(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the combinations as two aligned tables: the table's own columns, and the values with ``rows``."""
        counted = self._merged(pd.concat(self._parts, ignore_index=True))
        counted = counted[counted["rows"] > 0].reset_index(drop=True)
        cells = pd.DataFrame(index=counted.index)
        values = counted[["rows"]].copy()
        for place, name in enumerate(self._names):
            column = self._spellings[name].decode(counted[place]) if name in self._spellings else counted[place]
            if isinstance(name, tuple):
                cells[name[0]] = column
            else:
                values[name] = column
        return cells, values
