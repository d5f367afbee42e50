"""Which columns are the task, the label and the protected group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from lightning_fairmeta.core.codebook import as_list, find_columns, normalise
from lightning_fairmeta.datasets.catalogue import BuiltIn
from lightning_fairmeta.errors import InputError, check_choice, quoted
from lightning_fairmeta.labels import BinaryLabel, LabelType
from lightning_fairmeta.tables.dialect import ExpectedColumns
from lightning_fairmeta.tables.kinds import KINDS, Kind


@dataclass(frozen=True)
class Roles:
    """What the user said about the columns.

    Attributes:
        missing: Codes for a missing value, for all features or by column. `found_in` gives them by column.
    """

    task: Sequence[Any]
    target: Any
    positive: Any
    sensitive: Sequence[Any]
    drop: Sequence[Any] = ()
    kinds: Mapping[Any, Kind] = field(default_factory=dict)
    labels: type[LabelType] = BinaryLabel
    missing: Any = None

    @property
    def expected_columns(self) -> ExpectedColumns:
        """What to tell the reader of the table."""
        names = set(map(normalise, [*self.task, *as_list(self.target), *self.sensitive, *self.drop]))
        others = names | {normalise(name) for name, kind in self.kinds.items() if kind != "number"}
        if self.labels.is_amount:
            others.discard(normalise(self.target))
        return ExpectedColumns(names, lambda name: name not in others, dropped=set(map(normalise, self.drop)))

    def completed_by(self, built_in: BuiltIn) -> "Roles":
        """Fill in what was left unsaid from a built-in data set."""
        sensitive = self.sensitive or [built_in.sensitive]
        revealed = any(normalise(name) in built_in.protected for name in sensitive)
        return replace(
            self,
            task=self.task or built_in.task,
            target=built_in.target if self.target is None else self.target,
            positive=built_in.positive if self.positive is None and self.target is None else self.positive,
            sensitive=sensitive,
            drop=[*self.drop, *(built_in.protected if revealed else ())],
        )

    def found_in(self, frame: pd.DataFrame) -> "Roles":
        """Put the table's own headers in place of the user's spelling of them."""
        given = {"task": self.task, "target": [] if self.target is None else [self.target], "sensitive": self.sensitive}
        if unsaid := [f"{role}=" for role, names in given.items() if not names]:
            raise InputError(f"Give {' and '.join(unsaid)}. The table's columns are {quoted(frame.columns, 30)}.")
        found = {role: find_columns(frame, names, f"{role}=") for role, names in given.items()}
        named = [name for names in found.values() for name in names]
        if twice := [name for name in dict.fromkeys(named) if named.count(name) > 1]:
            raise InputError(f"Column {quoted(twice)} has more than one role. task, target and sensitive must differ.")
        for name, kind in self.kinds.items():
            check_choice(f"kinds[{name!r}]", kind, KINDS)
        kinds = dict(zip(find_columns(frame, list(self.kinds), "kinds="), self.kinds.values(), strict=True))
        drop = find_columns(frame, self.drop, "drop=")
        if isinstance(self.missing, Mapping):
            headers = find_columns(frame, list(self.missing), "missing=")
            missing = dict(zip(headers, map(as_list, self.missing.values()), strict=True))
        else:
            features = [name for name in frame.columns if name not in named and name not in drop]
            missing = dict.fromkeys(features, as_list(self.missing))
        return replace(
            self,
            task=found["task"],
            target=found["target"][0],
            sensitive=found["sensitive"],
            drop=drop,
            kinds=kinds,
            missing={name: codes for name, codes in missing.items() if codes},
        )
