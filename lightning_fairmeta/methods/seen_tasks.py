"""The tasks that shaped a model, remembered without their names."""

from collections.abc import Iterable, Mapping
from typing import Any

_COLUMNS = "task columns"


class SeenTasks:
    """Hashes of tasks, by the split in which the model met them."""

    def __init__(self, plain: Mapping[str, Iterable[str]] | None = None) -> None:
        self._hashes = {split: set(hashes) for split, hashes in (plain or {}).items()}

    def add(self, split: str, hashes: Iterable[str]) -> None:
        self._hashes.setdefault(split, set()).update(hashes)

    def add_columns(self, columns: str) -> None:
        """Remember which columns made up the tasks."""
        self.add(_COLUMNS, [columns])

    @property
    def columns(self) -> list[str]:
        return sorted(self._hashes.get(_COLUMNS, ()))

    def knows_columns(self, columns: str) -> bool:
        """Say whether `among` can recognise tasks that are made up of these columns."""
        return self._hashes.get(_COLUMNS, {columns}) == {columns}

    def among(self, names: Mapping[str, Any], splits: Iterable[str]) -> list[Any]:
        """Give the names, from a mapping of hashes to names, of the tasks that were met in some splits."""
        seen = set().union(*(self._hashes.get(split, set()) for split in splits))
        return [name for hashed, name in names.items() if hashed in seen]

    def to_plain(self) -> dict[str, list[str]]:
        return {split: sorted(hashes) for split, hashes in self._hashes.items()}
