"""The tasks that shaped a model, remembered without their names."""

from collections.abc import Iterable, Mapping
from typing import Any


class SeenTasks:
    """Hashes of tasks, by the split in which the model met them."""

    def __init__(self, plain: Mapping[str, Iterable[str]] | None = None) -> None:
        self._hashes = {split: set(hashes) for split, hashes in (plain or {}).items()}

    def add(self, split: str, hashes: Iterable[str]) -> None:
        self._hashes.setdefault(split, set()).update(hashes)

    def among(self, names: Mapping[str, Any], splits: Iterable[str]) -> list[Any]:
        """Give the names, from a mapping of hashes to names, of the tasks that were met in some splits."""
        seen = set().union(*(self._hashes.get(split, set()) for split in splits))
        return [name for digest, name in names.items() if digest in seen]

    def to_plain(self) -> dict[str, list[str]]:
        return {split: sorted(hashes) for split, hashes in self._hashes.items()}
