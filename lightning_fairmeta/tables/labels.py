"""Which values of the label column are the favourable outcome."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.functional.label_types import BINARY, LabelType
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.values import as_list, code_column, matching, missing_beside, normalise


def _typed(names: list[Any]) -> list[Any]:
    """Give labels from a text file the type that a reader of that file would give them."""
    keys = [normalise(name) for name in names]
    if set(keys) == {"true", "false"}:
        return [key == "true" for key in keys]
    return [int(key) for key in keys] if all(re.fullmatch(r"0|-?[1-9]\d*", key) for key in keys) else names


@dataclass(frozen=True)
class Labels:
    """The two classes of a label column.

    Attributes:
        negative: The normalised values of the other class.
        positive: Those of the favourable class.
        values: What a negative and a positive prediction are called.
    """

    column: str
    negative: list[str]
    positive: list[str]
    values: list[Any]
    label_type: ClassVar[LabelType] = BINARY

    @classmethod
    def fit(cls, column: pd.Series, positive: Any, notation: Notation = UNKNOWN) -> "Labels":
        """Divide a column's values. More than two are allowed only where ``positive`` is given."""
        coded, name = code_column(column), column.name
        found = f"Column {name!r} holds {quoted(coded.names) or 'no value'}"
        wanted = as_list(positive)
        if len(coded.keys) > 2 and positive is None:
            raise InputError(
                f"{found}, so the label is not binary. Mend the column, or give positive= the value, or a list of "
                "the values, that count as favourable."
            )
        if not wanted and not matching(True, coded.keys):
            raise InputError(f"{found}. Say which value is the favourable outcome with positive=.")
        if absent := [value for value in wanted if not matching(value, coded.keys)]:
            raise InputError(f"{found}, but never positive={quoted(absent)}. Choose among the values that occur.")
        favourable = sorted({key for value in wanted or [True] for key in matching(value, coded.keys)})
        others = [key for key in coded.keys if key not in favourable]
        if not others:
            raise InputError(f"{found}, so every row is positive. A classifier needs rows of both classes.")
        names = [coded.names[coded.keys.index(key)] for key in others + favourable]
        if len(others) > 1 and pd.api.types.is_scalar(positive):
            warn(
                f"{positive!r} is the favourable label, against all of {quoted(names[: len(others)])}. Check that none "
                f"is a misspelling of it or means missing. Give positive=[{positive!r}] to confirm that."
            )
        names = _typed(names) if notation.header_row else names
        return cls(str(name), others, favourable, names if len(names) == 2 else [0, 1])

    @property
    def shown(self) -> str:
        """The positive label, in words."""
        return str(self.values[1]) if len(self.negative + self.positive) == 2 else " or ".join(self.positive)

    def transform(self, column: pd.Series) -> np.ndarray:
        """Give 1, 0, or -1 where the label is missing. Refuses a value that is in neither class."""
        known = self.negative + self.positive
        coded = code_column(column, missing_beside(known))
        matches = [matching(key, known) for key in coded.keys]
        if unknown := [name for name, match in zip(coded.names, matches, strict=True) if not match]:
            raise InputError(
                f"Column {column.name!r} holds {quoted(unknown)}, but the model's labels are {quoted(known)}. "
                "Mend those rows, or empty their label."
            )
        return np.array([*(match[0] in self.positive for match in matches), -1])[coded.codes]
