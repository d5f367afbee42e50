"""The record of the decisions that were made: counts by period, task and group, and never rows."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_fairmeta.auditing.periods import in_order

ENTRY = ["period", "task"]
"""The columns that identify an entry. ``task`` is the task's key."""
COPIES = "copies"
"""The digest of rows that all stand several times."""
_ENTRIES = dict.fromkeys([*ENTRY, "name", "version", "digest"], object) | {"capacity": float, "robust_share": float}
_CELLS = {"period": object, "task": object, "group": object, "decision": float, "rows": int}
_OF_NUMBERS = {"variance": float, "lowest": float, "highest": float}


def _empty(columns: Mapping[str, type]) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in columns.items()})


def _keys(table: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(table[ENTRY])


def _mapped(column: pd.Series, convert: Callable[[Any], Any]) -> pd.Series:
    """Convert each distinct value once. The results keep their own types."""
    codes, values = pd.factorize(column)
    return pd.Series(np.array(list(map(convert, values)), dtype=object)[codes], column.index, dtype=object)


@dataclass(frozen=True, eq=False)
class Record:
    """The counts of the recorded decisions, in two tables. By default both are empty.

    Attributes:
        entries: A row for each period and task, in the order of recording. It has the task's ``name``, the ``version``
            of the rules and the ``capacity`` that held in that period, and a ``digest`` of all the period's rows.
            For numbers, ``robust_share`` is their `robust_spread` over their standard deviation, and otherwise 1.
        cells: The ``rows`` of each entry, by ``group`` and ``decision``. A group is a JSON list of the protected
            columns' values. A decision is a target of the label's type, or NaN for none.
            Numbers have one cell for each group, whose decision is their mean in the user's unit, with their
            ``variance`` and the entry's ``lowest`` and ``highest``. Those three are 0 for other labels.
    """

    entries: pd.DataFrame = field(default_factory=partial(_empty, _ENTRIES))
    cells: pd.DataFrame = field(default_factory=partial(_empty, _CELLS | _OF_NUMBERS))

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def periods(self) -> list[str]:
        """The recorded periods, in order of time."""
        return in_order(self.entries["period"].unique().tolist())

    @property
    def last_period(self) -> str | None:
        """The latest period."""
        return self.periods[-1] if len(self) else None

    def _select(self, keys: pd.MultiIndex, wanted: bool) -> "Record":
        return Record(*(table[_keys(table).isin(keys) == wanted] for table in (self.entries, self.cells)))

    def shared_with(self, other: "Record") -> "Record":
        """Return the entries that another record has too."""
        return self._select(_keys(other.entries), wanted=True)

    def without(self, other: "Record") -> "Record":
        """Return the entries that another record lacks."""
        return self._select(_keys(other.entries), wanted=False)

    def without_period(self, period: str) -> "Record":
        return Record(*(table[table["period"] != period] for table in (self.entries, self.cells)))

    def conflicts_with(self, other: "Record") -> pd.DataFrame:
        """Return the entries that another record has with other counts."""
        both = pd.concat([self.shared_with(other).cells, other.shared_with(self).cells])
        differing = both[~both.duplicated(keep=False)]
        return self._select(_keys(differing), wanted=True).entries

    def followed_by(self, newer: "Record") -> "Record":
        """Return the entries of both. Where both have one, that of ``newer`` takes its place."""
        both = pd.concat([self.entries, newer.entries], ignore_index=True)
        places = both.groupby(ENTRY, sort=False).ngroup().to_numpy()
        is_newest = ~pd.Series(places).duplicated(keep="last").to_numpy()
        entries = both[is_newest].iloc[np.argsort(places[is_newest])].reset_index(drop=True)
        return Record(entries, pd.concat([self.without(newer).cells, newer.cells], ignore_index=True))

    def repeated(self) -> pd.DataFrame:
        """Return the entries whose rows are copies of each other, or of another period's at their task."""
        entries = self.entries[self.entries["digest"] != ""]
        return entries[entries.duplicated(["task", "digest"], keep=False) | (entries["digest"] == COPIES)]

    def to_bytes(self) -> bytes:
        """Return a Parquet file with a row for each cell, which has its entry's columns too."""
        # A name may be a number or a text.
        entries = self.entries.assign(name=_mapped(self.entries["name"], json.dumps))
        table = entries.merge(self.cells, on=ENTRY)
        return table.to_parquet(compression="zstd", index=False)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Record":
        """Undo `to_bytes`."""
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).to_pandas(use_threads=False)
        entries = table[list(_ENTRIES)].drop_duplicates(ENTRY, ignore_index=True).astype(_ENTRIES)
        entries["name"] = _mapped(entries["name"], json.loads)
        return cls(entries, table[list(_CELLS | _OF_NUMBERS)].astype(_CELLS | _OF_NUMBERS))
