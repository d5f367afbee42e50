"""From a table's feature columns to the network's input."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.data.kinds import Kind, as_numbers
from lightning_fairmeta.data.values import code_column, find_columns
from lightning_fairmeta.errors import listing, notify

# Rarer values teach nothing, and storing them would put single rows' names and codes into every checkpoint.
_LEAST_ROWS = 3
_MISSING_KEY = ""


@dataclass(frozen=True)
class NumberColumn:
    """``(value - mean) * scale``, 0 where missing, then a flag for missing if training had such rows."""

    name: str
    kind: Kind
    mean: float
    scale: float
    flags_missing: bool

    @classmethod
    def fit(cls, column: pd.Series, kind: Kind) -> "NumberColumn":
        numbers = as_numbers(column, kind)
        present = numbers[~np.isnan(numbers)]
        varies = len(present) > 0 and present.min() < present.max()
        # A column that never varied gets scale 0: its weights are untrained, so a new value would add noise.
        mean, scale = (float(present.mean()), float(1 / present.std())) if varies else (0.0, 0.0)
        return cls(str(column.name), kind, mean, scale, flags_missing=len(present) < len(numbers))

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def write(self, column: pd.Series, out: np.ndarray) -> str | None:
        numbers = as_numbers(column, self.kind)
        missing = np.isnan(numbers)
        out[:, 0] = np.where(missing, 0, (numbers - self.mean) * self.scale)
        if self.flags_missing:
            out[:, 1] = missing
        elif missing.any():
            return f"{self.name!r} is empty in {missing.sum():,} rows but never was in training; they get its mean"
        return None


@dataclass(frozen=True)
class CategoryColumn:
    """One indicator for each of ``keys``. Missing is a category like the others."""

    name: str
    kind: Kind
    keys: list[str]

    @classmethod
    def fit(cls, column: pd.Series, kind: Kind) -> "CategoryColumn":
        coded = code_column(column)
        counts = np.bincount(coded.codes + 1, minlength=len(coded.keys) + 1)
        keys = [key for key, count in zip([_MISSING_KEY, *coded.keys], counts, strict=True) if count >= _LEAST_ROWS]
        return cls(str(column.name), kind, keys)

    @property
    def width(self) -> int:
        return len(self.keys)

    def write(self, column: pd.Series, out: np.ndarray) -> str | None:
        coded = code_column(column)
        places = coded.recode(self.keys)
        if _MISSING_KEY in self.keys:
            places[coded.codes < 0] = self.keys.index(_MISSING_KEY)
        known = np.flatnonzero(places >= 0)
        out[known, places[known]] = 1
        if len(known) == len(column):
            return None
        unseen = coded.outside(self.keys) + [_MISSING_KEY] * bool((places[coded.codes < 0] < 0).any())
        return (
            f"{self.name!r} holds {listing(unseen, 5)} in {len(column) - len(known):,} rows, unseen or rare "
            "in training; they count as none of its categories"
        )


def _column_class(kind: Kind) -> type[NumberColumn] | type[CategoryColumn]:
    return CategoryColumn if kind == "category" else NumberColumn


@dataclass(frozen=True)
class Encoder:
    """Standardises numbers and gives categories indicators, by what it saw in the training tasks."""

    columns: list[NumberColumn | CategoryColumn]

    @classmethod
    def fit(cls, table: pd.DataFrame, kinds: Mapping[Any, Kind], rows: np.ndarray) -> "Encoder":
        """Learn the columns of ``kinds`` from the given rows alone."""
        return cls([_column_class(kind).fit(table[name].iloc[rows], kind) for name, kind in kinds.items()])

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def transform(self, table: pd.DataFrame, quiet: bool = False) -> np.ndarray:
        """Encode rows as float32, finding each column by name. Warns of values that it has not learned."""
        headers = find_columns(table, [column.name for column in self.columns], "the model's features")
        features = np.zeros((len(table), self.width), dtype=np.float32)
        start, remarks = 0, []
        for column, header in zip(self.columns, headers, strict=True):
            remarks.append(column.write(table[header], features[:, start : start + column.width]))
            start += column.width
        if any(remarks) and not quiet:
            notify(f"Column {'. Column '.join(filter(None, remarks))}.")
        return features

    def to_plain(self) -> list[dict[str, Any]]:
        return [asdict(column) for column in self.columns]

    @classmethod
    def from_plain(cls, columns: list[dict[str, Any]]) -> "Encoder":
        return cls([_column_class(column["kind"])(**column) for column in columns])
