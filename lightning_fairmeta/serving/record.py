"""The record of the decisions that were made: counts by period, task and group, and never rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

ENTRY = ["period", "task"]
"""The columns that identify an entry. ``task`` is the task's key."""
_ENTRIES = {"period": object, "task": object, "name": object, "version": object, "capacity": float, "digest": object}
_CELLS = {"period": object, "task": object, "group": object, "decision": float, "rows": int}
_OF_NUMBERS = {"variance": float, "lowest": float, "highest": float}


def _empty(columns: Mapping[str, type]) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in columns.items()})


def _keys(table: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(table[ENTRY])


@dataclass(frozen=True, eq=False)
class Record:
    """By default, a record of nothing.

    Attributes:
        entries: A row for each period and task, in the order of recording. It has the task's ``name``, the ``version``
            of the rules and the ``capacity`` that held in that period, and a ``digest`` of all the period's rows.
        cells: The ``rows`` of each entry, by ``group`` and ``decision``. A group is a JSON list of the protected
            columns' values. A decision is a target of the label's type, or NaN for none.
            Numbers have one cell for each group, whose decision is their mean in the user's unit, with their
            ``variance`` and the entry's ``lowest`` and ``highest``. Those three are 0 for other labels.
    """

    entries: pd.DataFrame = field(default_factory=partial(_empty, _ENTRIES))
    cells: pd.DataFrame = field(default_factory=partial(_empty, _CELLS | _OF_NUMBERS))

    def __len__(self) -> int:
        return len(self.entries)

    def _select(self, keys: pd.MultiIndex, wanted: bool) -> "Record":
        return Record(*(table[_keys(table).isin(keys) == wanted] for table in (self.entries, self.cells)))

    def shared_with(self, other: "Record") -> "Record":
        """Return the entries that another record has too."""
        return self._select(_keys(other.entries), wanted=True)

    def conflicts_with(self, other: "Record") -> pd.DataFrame:
        """Return the entries that another record has with other counts."""
        both = pd.concat([self.shared_with(other).cells, other.shared_with(self).cells])
        differing = both[~both.duplicated(keep=False)]
        return self._select(_keys(differing), wanted=True).entries

    def followed_by(self, newer: "Record") -> "Record":
        """Return the entries of both. Where both have one, that of ``newer`` stands."""
        kept = self._select(_keys(newer.entries), wanted=False)
        entries = pd.concat([kept.entries, newer.entries], ignore_index=True)
        return Record(entries, pd.concat([kept.cells, newer.cells], ignore_index=True))

    def to_files(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the distinct values of each column of text, and every column as a tensor of numbers or codes."""
        values = {}
        tensors = {}
        for part, table in (("entries", self.entries), ("cells", self.cells)):
            for column, cells in table.items():
                name = f"{part}.{column}"
                if pd.api.types.is_numeric_dtype(cells):
                    if cells.ne(0).any():
                        tensors[name] = torch.tensor(cells.to_numpy())
                else:
                    codes, distinct = pd.factorize(cells)
                    values[name] = distinct.tolist()
                    tensors[name] = torch.tensor(codes, dtype=torch.int32)
        return values, tensors

    @classmethod
    def from_files(cls, values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Record":
        """Undo `to_files`. A column of zeros is not stored."""

        def column(part: str, name: str, dtype: type) -> pd.Series:
            stored = tensors.get(f"{part}.{name}", torch.zeros_like(tensors[f"{part}.task"])).numpy()
            if dtype is object:
                stored = pd.Series(values[f"{part}.{name}"], dtype=object).to_numpy()[stored]
            return pd.Series(stored, dtype=dtype)

        entries = {name: column("entries", name, dtype) for name, dtype in _ENTRIES.items()}
        cells = {name: column("cells", name, dtype) for name, dtype in (_CELLS | _OF_NUMBERS).items()}
        return cls(pd.DataFrame(entries), pd.DataFrame(cells))
