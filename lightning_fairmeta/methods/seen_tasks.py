"""The tasks that shaped a model, remembered without their names."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from lightning_fairmeta.data.table import NO_TASK, digest
from lightning_fairmeta.data.values import code_columns, joint_key

_COLUMNS = "task columns"
_MOST_GUESSES = 20_000


class SeenTasks:
    """Hashes of tasks, by the split in which the model met them."""

    def __init__(self, plain: Mapping[str, Iterable[str]] | None = None) -> None:
        self._hashes = {split: set(hashes) for split, hashes in (plain or {}).items()}

    def add(self, split: str, hashes: Iterable[str]) -> None:
        self._hashes.setdefault(split, set()).update(hashes)

    def add_columns(self, columns: str) -> None:
        """Remember which columns made up the tasks."""
        self.add(_COLUMNS, [columns])

    def knows_columns(self, columns: str) -> bool:
        """Say whether `among` can recognise tasks that are made up of these columns."""
        return self._hashes.get(_COLUMNS, {columns}) == {columns}

    def among(self, names: Mapping[str, Any], splits: Iterable[str]) -> list[Any]:
        """Give the names, from a mapping of hashes to names, of the tasks that were met in some splits."""
        seen = set().union(*(self._hashes.get(split, set()) for split in splits))
        return [name for hashed, name in names.items() if hashed in seen]

    def tasks_in(self, table: pd.DataFrame) -> dict[str, Any]:
        """Map the hashes of the tasks that some rows name to those names. The task columns are found by their hash."""
        known = self._hashes.get(_COLUMNS, set())
        guesses = (names for count in (1, 2, 3) for names in itertools.permutations(table.columns, count))
        for names in itertools.islice(guesses, _MOST_GUESSES):
            if digest(joint_key(names)) in known:
                tasks = code_columns(table, names, NO_TASK)
                return dict(zip(map(digest, tasks.keys), tasks.names, strict=True))
        return {}

    def to_plain(self) -> dict[str, list[str]]:
        return {split: sorted(hashes) for split, hashes in self._hashes.items()}
