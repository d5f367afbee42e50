"""What a model remembers of its training table, so that it is never judged on it. It holds no row or task name."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_fairmeta.core.codebook import digest, joint_key, normalise
from lightning_fairmeta.serving.sketch import RowSketch

if TYPE_CHECKING:
    from lightning_fairmeta.data.store import RowStore
    from lightning_fairmeta.data.table import TaskTable

# Small enough that an audit of thousands of tasks seldom has a false alarm.
_SIGNIFICANT = 1e-6


@dataclass
class SeenTasks:
    """The tasks and rows that shaped a model, by the split in which it met them.

    Attributes:
        columns: The names of the columns that make up a task. A file that did not store them has one hash of all.
        hashes: The hashes of the tasks' names.
        sketches: The sketches of their rows, one for each fit on a table.
    """

    columns: list[str] = field(default_factory=list)
    hashes: dict[str, set[str]] = field(default_factory=dict)
    sketches: dict[str, list[RowSketch]] = field(default_factory=dict)

    def add(self, split: str, table: "TaskTable", tasks: np.ndarray, store: "RowStore") -> None:
        """Remember some tasks of a table, whose encoded rows are in ``store``."""
        self.columns = list(map(str, table.roles.task))
        self.hashes.setdefault(split, set()).update(table.hashes(tasks))
        if store.schema.encoder and len(tasks):
            sketch = RowSketch.of(store.hashes[np.isin(table.tasks, tasks)])
            if sketch not in self.sketches.setdefault(split, []):
                self.sketches[split].append(sketch)

    def with_columns(self, columns: Sequence[Any]) -> "SeenTasks":
        """Return a copy that a later fit does not change."""
        return SeenTasks(list(map(str, columns)), copy.deepcopy(self.hashes), copy.deepcopy(self.sketches))

    def has_columns(self, columns: Sequence[Any]) -> bool:
        """Say whether tasks are made up of these columns."""
        return joint_key(self.columns) in (joint_key(columns), digest(joint_key(columns)))

    def columns_among(self, headers: Iterable[Any]) -> list[Any]:
        """Return the headers that make up a task, if a table has them all."""
        by_key = {normalise(header): header for header in headers}
        by_key |= {digest(key): header for key, header in by_key.items()}
        keys = list(map(normalise, self.columns))
        return [by_key[key] for key in keys] if by_key.keys() >= set(keys) else []

    def among(self, names: Mapping[str, Any], splits: Iterable[str] | None = None) -> list[Any]:
        """Return those of some tasks, given as names by hash, that were met in some splits or in any."""
        met = [self.hashes.get(split, set()) for split in splits or self.hashes]
        return [name for hashed, name in names.items() if any(hashed in hashes for hashes in met)]

    @property
    def can_tell_rows(self) -> bool:
        """Whether `has_rows` would find the rows of every task that it met."""
        splits = [split for split, hashes in self.hashes.items() if hashes]
        each = [self.sketches.get(split, []) for split in splits]
        return all(sketches and all(sketch.is_telling for sketch in sketches) for sketches in each)

    def has_rows(
        self, hashes: np.ndarray, tasks: np.ndarray, num_tasks: int, splits: Iterable[str] | None = None
    ) -> np.ndarray:
        """Say which of some tasks have rows that were met in some splits or in any, from the rows' hashes."""
        found = np.zeros(num_tasks, dtype=bool)
        for split in splits or self.sketches:
            for sketch in self.sketches.get(split, []):
                alone = sketch.p_values(hashes, tasks, num_tasks) < _SIGNIFICANT
                # Tasks that are each too small to show it may do so together.
                others = ~alone[tasks]
                found |= alone | (sketch.p_values(hashes[others], np.zeros(others.sum(), dtype=int), 1) < _SIGNIFICANT)
        return found

    def to_plain(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "hashes": {split: sorted(hashes) for split, hashes in self.hashes.items()},
            "sketches": {split: list(map(list, sketches)) for split, sketches in self.sketches.items()},
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "SeenTasks":
        hashes = {split: set(stored) for split, stored in plain["hashes"].items()}
        sketches = {split: [RowSketch(*fields) for fields in stored] for split, stored in plain["sketches"].items()}
        return cls(list(plain["columns"]), hashes, sketches)
