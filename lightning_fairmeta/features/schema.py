"""What a model must remember about its data to read more of it."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
from torch import nn

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.columns import CategoryColumn
from lightning_fairmeta.features.embedder import Collate, Embedder
from lightning_fairmeta.features.encoding import Column, Encoder
from lightning_fairmeta.features.estimator import Estimator
from lightning_fairmeta.features.profile import Usual
from lightning_fairmeta.features.usual import assume_usual
from lightning_fairmeta.functional.episodes import count_constraints
from lightning_fairmeta.labels import BINARY, LabelType, label_from_plain
from lightning_fairmeta.tables.dialect import ExpectedColumns


@dataclass(frozen=True)
class Schema:
    """The shape of a row, the groups, the labels and the encoder. It holds no row and no task's name.

    Attributes:
        feature_shape: The shape of one encoded row; None where a user's own loader was never looked at.
        group_keys: The normalised groups, in the order of their codes.
        encoder: None for data that is no table.
        usual: What the training tasks showed of each of the encoder's columns. An old file has none.
        group_spellings: Every way in which the table wrote the groups, for ONNX.
        missing: The user's codes for a missing label, group or score, by normalised column. A feature holds its own.
        embedder: The user's pretrained encoder, for data that is no table.
    """

    feature_shape: list[int] | None
    group_keys: list[str]
    group_names: list[Any]
    sensitive: list[str] = field(default_factory=list)
    label_type: LabelType = BINARY
    encoder: Encoder | None = None
    usual: list[Usual] = field(default_factory=list)
    group_spellings: list[str] = field(default_factory=list, compare=False)
    missing: dict[str, list[str]] = field(default_factory=dict)
    embedder: Embedder | None = None

    @classmethod
    def of_codes(cls, feature_shape: list[int] | None, num_groups: int, label_type: LabelType = BINARY) -> "Schema":
        """Describe ready tensors, whose groups are their own codes."""
        codes = list(range(num_groups))
        return cls(feature_shape, list(map(str, codes)), codes, label_type=label_type)

    @property
    def protected_columns(self) -> list[str]:
        """The names of the protected columns, and one for the groups of ready tensors."""
        return self.sensitive if self.encoder else ["group"]

    @property
    def num_groups(self) -> int:
        return len(self.group_keys)

    @property
    def num_constraints(self) -> int:
        return count_constraints(self.num_groups)

    @property
    def estimator(self) -> Estimator | None:
        return self.encoder.estimator if self.encoder else None

    def scored_by(self, estimator: Estimator | None) -> "Schema":
        """Return the schema of rows that get their scores from an estimator, or with None from their table."""
        return replace(self, encoder=self.encoder and replace(self.encoder, estimator=estimator))

    def with_estimator(self, fitted: Any) -> "Schema":
        """Take back the user's fitted estimator, or None, and refuse what the model was not made for."""
        if self.estimator:
            return self.scored_by(self.estimator.given(fitted))
        if fitted is not None:
            raise InputError("This model was not fitted with an estimator. Leave out estimator=.")
        return self

    def with_embedder(self, encoder: nn.Module | None, collate_fn: Collate | None) -> "Schema":
        """Take back the user's pretrained encoder, or None, and refuse what the model was not made for."""
        if self.embedder:
            return replace(self, embedder=self.embedder.given(encoder, collate_fn))
        if encoder is not None:
            raise InputError("This model was not fitted on an encoder's output. Leave out encoder=.")
        return self

    @cached_property
    def profiled(self) -> tuple[list[Column], list[Usual]]:
        """The columns of a profile, which are the encoder's and then the group, and what is usual for each."""
        columns = self.encoder.columns if self.encoder else []
        names = list(map(str, self.group_names))
        group = CategoryColumn(" / ".join(self.protected_columns), "category", self.group_keys, names)
        usual = self.usual or [assume_usual(column) for column in columns]
        return [*columns, group], [*usual, Usual({"empty": 0.0, "unseen": 0.0})]

    @property
    def sizes(self) -> tuple[Any, ...]:
        """All that the size of a network depends on."""
        return self.feature_shape, self.num_groups, self.label_type.num_outputs

    @property
    def expected_columns(self) -> ExpectedColumns:
        """What to tell the reader of a new task's rows."""
        kinds = {normalise(name): kind for name, kind in self.encoder.kinds.items()} if self.encoder else {}
        roles = map(normalise, [self.label_type.column, *self.sensitive])
        if self.label_type.is_amount:
            kinds[normalise(self.label_type.column)] = "number"
        dates = [name for name, kind in kinds.items() if kind == "date"]
        return ExpectedColumns({*kinds, *roles}, lambda name: kinds.get(name) == "number", dates, missing=self.missing)

    def other_columns(self, table: pd.DataFrame) -> list[Any]:
        """Return the headers that are no feature, label or group, and so may name a row's task."""
        names = self.expected_columns.names
        return [header for header in table.columns if normalise(header) not in names]

    def to_plain(self) -> dict[str, Any]:
        """Return the schema in JSON's types."""
        plain: dict[str, Any] = {
            "feature_shape": self.feature_shape,
            "group_keys": self.group_keys,
            "group_names": self.group_names,
            "sensitive": self.sensitive,
            "labels": self.label_type.to_plain(),
            "encoder": self.encoder and self.encoder.to_plain(),
            "usual": list(map(asdict, self.usual)),
            "group_spellings": self.group_spellings,
            "missing": self.missing,
        }
        if self.estimator:
            plain["estimator"] = self.estimator.to_plain()
        if self.embedder:
            plain["embedder"] = self.embedder.to_plain()
        return plain

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Schema":
        return cls(
            feature_shape=plain["feature_shape"],
            group_keys=plain["group_keys"],
            group_names=plain["group_names"],
            sensitive=plain["sensitive"],
            label_type=label_from_plain(plain["labels"]),
            encoder=Encoder.from_plain(plain["encoder"], plain.get("estimator")) if plain["encoder"] else None,
            usual=[Usual(**fields) for fields in plain["usual"]],
            group_spellings=plain["group_spellings"],
            missing=plain["missing"],
            embedder=Embedder(**plain["embedder"]) if "embedder" in plain else None,
        )
