"""Which tasks some rows are of. A model knows the task columns, and tasks, only by their hashes."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from lightning_fairmeta.data.table import NO_TASK, digest
from lightning_fairmeta.data.values import code_columns, joint_key
from lightning_fairmeta.errors import listing, notify

_MOST_GUESSES = 20_000


def tasks_in(tables: Iterable[pd.DataFrame], columns: Collection[str]) -> dict[str, Any]:
    """Map the hashes of the tasks that some tables name to those names, given the task columns' hash."""
    named: dict[str, Any] = {}
    for table in tables:
        guesses = (names for count in (1, 2, 3) for names in itertools.permutations(table.columns, count))
        for names in itertools.islice(guesses, _MOST_GUESSES):
            if digest(joint_key(names)) in columns:
                tasks = code_columns(table, names, NO_TASK)
                named |= zip(map(digest, tasks.keys), tasks.names, strict=True)
                break
    return named


@dataclass(frozen=True)
class OwnTask:
    """The hashes of a model's task columns, and of the tasks that its rows named when it adapted."""

    columns: list[str] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)

    def check(self, table: pd.DataFrame) -> None:
        """Warn where rows for evidence are not of this task alone."""
        named = tasks_in([table], self.columns)
        if len(named) > 1:
            notify(
                f"The rows are of {len(named):,} tasks: {listing(named.values(), 3)}. Their gaps can cancel, so the "
                "verdict holds for none of them alone. Evaluate on one task's rows."
            )
        elif named and self.tasks and named.keys().isdisjoint(self.tasks):
            notify(
                f"The rows are of {listing(named.values())}, but the model adapted to another task, of which the "
                "verdict says nothing. Evaluate on that task's rows."
                + (" A leading zero counts: 041 is not 41." if str(*named.values()).isdigit() else "")
            )
