"""What a model must remember about its data to read more of it."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from lightning_fairmeta.functional.episodes import count_constraints
from lightning_fairmeta.functional.label_types import LabelType
from lightning_fairmeta.tables.dialect import ExpectedColumns
from lightning_fairmeta.tables.encoding import Encoder
from lightning_fairmeta.tables.labels import Labels, labels_from_plain
from lightning_fairmeta.tables.labels.binary import ZERO_AND_ONE
from lightning_fairmeta.tables.values import normalise


@dataclass(frozen=True)
class Schema:
    """The shape of a row, the groups, the labels and the encoder. It holds no row and no task's name.

    Attributes:
        feature_shape: Of one encoded row; None where a user's own loader was never looked at.
        group_keys: The normalised groups, in the order of their codes.
        labels: None for binary labels in a user's own loader.
        encoder: None for data that is no table.
    """

    feature_shape: list[int] | None
    group_keys: list[str]
    group_names: list[Any]
    sensitive: list[str] = field(default_factory=list)
    labels: Labels | None = None
    encoder: Encoder | None = None

    @classmethod
    def of_codes(cls, feature_shape: list[int] | None, num_groups: int, labels: Labels | None = None) -> "Schema":
        """Describe ready tensors, whose groups are their own codes."""
        return cls(feature_shape, [str(code) for code in range(num_groups)], list(range(num_groups)), labels=labels)

    @property
    def target(self) -> Labels:
        """The labels, whether or not any are stored."""
        return self.labels or ZERO_AND_ONE

    @cached_property
    def label_type(self) -> LabelType:
        return self.target.label_type

    @property
    def num_groups(self) -> int:
        return len(self.group_keys)

    @property
    def num_constraints(self) -> int:
        return count_constraints(self.num_groups)

    @property
    def sizes(self) -> tuple[Any, ...]:
        """All that the size of a network depends on."""
        return self.feature_shape, self.num_groups, self.label_type.num_outputs

    @property
    def expected_columns(self) -> ExpectedColumns:
        """What to tell the reader of a new task's rows."""
        kinds = {normalise(column.name): column.kind for column in self.encoder.columns} if self.encoder else {}
        roles = map(normalise, [*([self.labels.column] if self.labels else []), *self.sensitive])
        kinds |= {normalise(self.target.column): "number"} if self.target.is_amount else {}
        dates = [name for name, kind in kinds.items() if kind == "date"]
        return ExpectedColumns({*kinds, *roles}, lambda name: kinds.get(name) == "number", dates)

    def other_columns(self, table: pd.DataFrame) -> list[Any]:
        """Give the headers that are no feature, label or group, and so may name a row's task."""
        names = self.expected_columns.names
        return [header for header in table.columns if normalise(header) not in names]

    def to_plain(self) -> dict[str, Any]:
        """Give the schema in JSON's types."""
        parts: dict[str, Any] = {"labels": self.labels, "encoder": self.encoder}
        return asdict(self) | {name: part and part.to_plain() for name, part in parts.items()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Schema":
        labels = labels_from_plain(plain["labels"]) if plain["labels"] else None
        encoder = Encoder.from_plain(plain["encoder"]) if plain["encoder"] else None
        return replace(cls(**plain), labels=labels, encoder=encoder)
