"""What the labels of every type provide."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor, nn

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.functional.label_types import LabelType, TargetType
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.numerals import NUMERAL
from lightning_fairmeta.tables.values import CodedColumn, code_column, matching, missing_beside, normalise

Columns = dict[str, Any]
_MOST_GRADES = 20
_FOR_NUMBERS = "To predict a number, give target_type='continuous'."


class Terms(NamedTuple):
    """What a corrected model's ``logits`` are the sum of, for each row."""

    before: Tensor
    shift: Tensor
    correction: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Labels(ABC):
    """A label column. Its *targets* are the floats that a model takes, with NaN for a missing label.

    Attributes:
        is_amount: Whether the cells are read as numbers, and so may have a decimal comma.
    """

    column: str
    target_type: ClassVar[TargetType]
    is_amount: ClassVar[bool] = False

    @classmethod
    def check_settings(cls, positive: Any, balance_classes: bool = False) -> None:
        """Refuse the arguments that this type has no use for."""
        if positive is not None:
            raise InputError(f"positive= has no meaning for target_type={cls.target_type!r}. Leave out one of the two.")

    @classmethod
    @abstractmethod
    def fit(cls, column: pd.Series, positive: Any, notation: Notation = UNKNOWN) -> "Labels":
        """Find what a whole column holds."""

    @classmethod
    @abstractmethod
    def of_tensors(cls) -> "Labels | None":
        """Give those of ready tensors, of which nothing else is known."""

    def learned_on(self, targets: np.ndarray) -> "Labels":
        """Give those of a model that trains on these targets."""
        return self

    @property
    @abstractmethod
    def label_type(self) -> LabelType: ...

    @property
    @abstractmethod
    def class_names(self) -> list[str]:
        """Name the classes by which rows are counted."""

    @abstractmethod
    def transform(self, column: pd.Series, notation: Notation = UNKNOWN) -> np.ndarray:
        """Give a column's targets, and refuse a value that is no label."""

    def recode(self, targets: np.ndarray, source: Any) -> np.ndarray:
        """Give the targets of another table's labels as these have them, or refuse that table."""
        if source.target_type != self.target_type:
            raise InputError(
                f"The model was fitted with target_type={self.target_type!r}, but this data has "
                f"{source.target_type!r}. Give the same as in training."
            )
        return targets

    def from_users(self, targets: Any) -> Any:
        """Give the targets of what a user puts into `Rows`."""
        return targets

    def wild(self, targets: np.ndarray) -> dict[int, str]:
        """Give the places of the targets that no model should adapt on, with what each is."""
        return {}

    # Predictions

    @abstractmethod
    def predictions(self, logits: Tensor) -> Any:
        """Give each row's decision, as the table would spell it."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Columns:
        """Give the columns that stand beside the predictions."""

    @abstractmethod
    def probabilities(self, logits: Tensor, index: pd.Index) -> Any:
        """Give what ``predict_proba`` does."""

    def table(self, logits: Tensor) -> Columns:
        return {"prediction": self.predictions(logits)} | self.scores(logits)

    def of_held_out(self, logits: Tensor) -> Columns:
        """Give what ``Trainer.predict`` does."""
        return self.table(logits)

    @abstractmethod
    def explain(self, terms: Terms) -> Columns: ...

    def exported(self, network: nn.Module) -> nn.Module:
        """Give a network as its user runs it."""
        return network

    # Describing

    @property
    @abstractmethod
    def predicted(self) -> str:
        """What a model predicts, in words."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Say how the column was read, in plain values and as the sentence ``reading``."""

    @abstractmethod
    def name_means(self, means: Sequence[float]) -> dict[str, float]:
        """Name a group's means of `LabelType.outcomes`."""

    def doubts(self) -> list[str]:
        """Name the values that may stand for a missing label."""
        return []

    def to_plain(self) -> dict[str, Any]:
        return {"target_type": self.target_type} | asdict(self)


def as_in_file(names: list[Any], notation: Notation) -> list[Any]:
    """Give labels from a text file the type that a reader of that file would give them."""
    keys = [normalise(name) for name in names]
    if notation.header_row and set(keys) == {"true", "false"}:
        return [key == "true" for key in keys]
    whole = notation.header_row and all(re.fullmatch(r"0|-?[1-9]\d*", key) for key in keys)
    return [int(key) for key in keys] if whole else names


def places_among(column: pd.Series, known: list[str]) -> np.ndarray:
    """Give each cell's place among some normalised labels, or -1 where it is missing, and refuse any other value."""
    coded = code_column(column, missing_beside(known))
    matches = [[key] if key in known else matching(key, known) for key in coded.keys]
    if unknown := [name for name, match in zip(coded.names, matches, strict=True) if not match]:
        raise InputError(
            f"Column {column.name!r} holds {quoted(unknown)}, but the model's labels are {quoted(known)}. "
            "Mend those rows, or empty their label."
        )
    return np.array([*(known.index(match[0]) for match in matches), -1])[coded.codes]


def code_labels(column: pd.Series, limit: int, what: str) -> CodedColumn:
    """Code a column of classes, and refuse more of them than a limit."""
    advice = f"Check target=, or join rare values. {_FOR_NUMBERS}"
    limits.check_distinct(column.to_frame(column.name), [column.name], limit, what, advice)
    return code_column(column)


def suggest_type(column: pd.Series) -> str:
    """Say which ``target_type`` suits a column of many values, by its first rows."""
    keys = code_column(column.iloc[:5000]).keys
    if not keys or np.mean([NUMERAL.fullmatch(key) is not None for key in keys]) < 0.9:
        return "To predict each value as a class, give target_type='multiclass'."
    if len(keys) > _MOST_GRADES:
        return _FOR_NUMBERS
    return "To predict each value as a class, give target_type='multiclass', or 'continuous' if it is an amount."


def upper_half(targets: np.ndarray) -> np.ndarray:
    """Mark the targets above their median or, if there are none, at it. Of 0 and 1, that marks the 1."""
    above = targets > np.median(targets)
    return above if above.any() else targets == targets.max()
