"""What a model remembers of its training table, so that it is never judged on it. It holds no row or task name."""

import base64
import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from lightning_fairmeta.core.codebook import digest, joint_key, normalise

if TYPE_CHECKING:
    from lightning_fairmeta.data.store import RowStore
    from lightning_fairmeta.data.table import TaskTable

_BITS_FOR_A_ROW = 2
# Small enough that an audit of thousands of tasks seldom has a false alarm.
_SIGNIFICANT = 1e-6


class RowSketch(NamedTuple):
    """A Bloom filter of the rows that stand only once in a table.

    It is so small that two in five of all other rows pass it too. So it cannot show that one person was in the table,
    and only the share of many rows that pass shows an overlap.

    Attributes:
        bits: In base 64.
        by_chance: At most this share of other people equal one of those rows.
        is_telling: Whether most rows are among them. Of people who all look alike, it can tell nothing.
    """

    bits: str
    by_chance: float
    is_telling: bool

    @classmethod
    def of(cls, hashes: np.ndarray) -> "RowSketch":
        kinds, copies = np.unique(hashes, return_counts=True)
        single = kinds[copies == 1]
        bits = np.zeros(8 * (1 + _BITS_FOR_A_ROW * len(single) // 8), dtype=bool)
        bits[single % np.uint64(len(bits))] = True
        # Three times Good and Turing's estimate, since another task may have more of the common rows. A row that is
        # drawn with any fixed chance stands exactly once in at most 1 / e of all tables.
        in_pairs = 2 * (copies == 2).sum()
        by_chance = min(3 * in_pairs / max(1, len(single) + in_pairs), 1 / np.e)
        packed = base64.b64encode(np.packbits(bits).tobytes()).decode()
        return cls(packed, float(by_chance), bool(2 * len(single) > len(hashes)))

    def overlaps(self, hashes: np.ndarray, sets: np.ndarray, num_sets: int) -> np.ndarray:
        """Say which of some sets of rows share more with the table than chance explains."""
        bits = np.unpackbits(np.frombuffer(base64.b64decode(self.bits), dtype=np.uint8))
        # Each distinct row of a set is one trial.
        _, firsts = np.unique(hashes + sets.astype(np.uint64), return_index=True)
        passed = np.bincount(sets[firsts], bits[hashes[firsts] % np.uint64(len(bits))], num_sets)
        trials = np.bincount(sets[firsts], minlength=num_sets)
        chance = 1 - (1 - bits.mean()) * (1 - self.by_chance)
        return (passed > 0) & (scipy.special.bdtrc(passed - 1, trials, chance) < _SIGNIFICANT)


@dataclass
class SeenTasks:
    """The tasks and rows that shaped a model, by the split in which it met them.

    Attributes:
        columns: The names of the columns that make up a task. A file that did not store them has one hash of all.
        hashes: Of the tasks' names.
        sketches: Of their rows, one for each fit on a table.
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
                alone = sketch.overlaps(hashes, tasks, num_tasks)
                # Tasks that are each too small to show it may do so together.
                others = ~alone[tasks]
                found |= alone | sketch.overlaps(hashes[others], np.zeros(others.sum(), dtype=int), 1)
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
