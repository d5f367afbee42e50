"""Which tasks some rows are of. A model knows the task columns, and tasks, only by their hashes."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import NO_TASK, CodedColumn, code_columns, digest, find_columns, joint_key
from lightning_fairmeta.errors import quoted
from lightning_fairmeta.tables import limits

_MOST_GUESSES = 20_000
_COLUMNS, _ALL = "task columns", "all"


def tasks_in(tables: Iterable[pd.DataFrame], columns: Collection[str]) -> dict[str, Any]:
    """Map the hashes of the tasks that some tables name to those names, given the task columns' hash."""
    named: dict[str, Any] = {}
    for table in tables:
        if names := task_columns(table.columns, columns):
            tasks = code_tasks(table, names)
            named |= zip(map(digest, tasks.keys), tasks.names, strict=True)
    return named


def code_tasks(table: pd.DataFrame, names: Sequence[Any]) -> CodedColumn:
    """Code the tasks that some columns name. Without any, all rows are of one."""
    if not names:
        return CodedColumn(np.zeros(len(table), dtype=int), [_ALL], [_ALL])
    headers = find_columns(table, names, "task=")
    limits.check_distinct(table, headers, limits.TASKS, "tasks", limits.TOO_MANY_TASKS)
    return code_columns(table, headers, NO_TASK)


def task_columns(headers: Iterable[Any], hashes: Collection[str]) -> list[Any]:
    """Find the headers that make up tasks, given their hash. There may be none."""
    return list(_task_columns(tuple(headers), frozenset(hashes)))


@lru_cache(maxsize=64)
def _task_columns(headers: tuple[Any, ...], hashes: frozenset[str]) -> tuple[Any, ...]:
    guesses = (names for count in (1, 2, 3) for names in itertools.permutations(headers, count))
    return next((names for names in itertools.islice(guesses, _MOST_GUESSES) if digest(joint_key(names)) in hashes), ())


def several_tasks(named: Mapping[str, Any]) -> list[str]:
    """Say so where the rows to adapt on name several tasks."""
    if len(named) < 2:
        return []
    return [
        f"The rows are of {len(named):,} tasks: {quoted(named.values(), 3)}. They get one model, and a small gap over "
        "them all can hide each task's own. Give one task's rows."
    ]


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
        seen = self._met_in(splits, names)
        return [name for hashed, name in names.items() if hashed in seen]

    def _met_in(self, splits: Iterable[str], wanted: Collection[str] | None) -> set[str]:
        each = (self._hashes.get(split, set()) for split in splits)
        return set().union(*(met if wanted is None else met.intersection(wanted) for met in each))

    def adapted_to(self, named: Mapping[str, Any], splits: Iterable[str]) -> "AdaptedTask":
        """Give what a model keeps of its task. One whose rows name no task may turn out to be of any."""
        return AdaptedTask(self.columns, sorted(named), sorted(self._met_in(splits, named or None)))

    def already_learned(self, named: Mapping[str, Any], splits: Iterable[str]) -> list[str]:
        """Say so where the rows to adapt on name a task that was met in some splits."""
        if seen := self.among(named, splits):
            return [
                f"The model learned from {quoted(seen, 3)}, so evaluating it on those rows of the training table "
                "flatters it. Evaluate on rows collected since, or try it on one of the test tasks."
            ]
        return []

    def to_plain(self) -> dict[str, list[str]]:
        return {split: sorted(hashes) for split, hashes in self._hashes.items()}


@dataclass(frozen=True)
class AdaptedTask:
    """The hashes of a model's task columns, and of the tasks that its rows named when it adapted.

    Attributes:
        learned_from: The tasks of training that the model may be evaluated on without a `mismatch`.
    """

    columns: list[str] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    learned_from: list[str] = field(default_factory=list)

    def seen_in_training(self, named: Mapping[str, Any]) -> list[str]:
        """Say so where rows that name these tasks may have been in the training table."""
        if seen := [named[hashed] for hashed in self.learned_from if hashed in named]:
            return [f"The model learned from {quoted(seen, 3)}. Any rows of the training table here flatter it."]
        return []

    def mismatch(self, named: Mapping[str, Any]) -> list[str]:
        """Say so where rows that name these tasks are not of this task alone."""
        if len(named) > 1:
            return [
                f"The rows are of {len(named):,} tasks: {quoted(named.values(), 3)}. Their gaps can cancel, and a "
                "model that is fair at one need not be at another. Adapt and evaluate a model for each task."
            ]
        if named and self.tasks and named.keys().isdisjoint(self.tasks):
            return [
                f"The rows are of {quoted(named.values())}, but the model adapted to another task. Being fair at one "
                "says nothing of the other, so give each task its own model and rows."
                + (" A leading zero counts: 041 is not 41." if str(*named.values()).isdigit() else "")
            ]
        return []
