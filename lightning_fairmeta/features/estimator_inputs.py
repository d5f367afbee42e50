"""The columns that a user's estimator takes, in the same types however a table writes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from lightning_fairmeta.core.codebook import factorize, normalise
from lightning_fairmeta.features.columns import SECONDS_A_DAY, UNSEEN, CategoryColumn, NumberColumn
from lightning_fairmeta.tables.dialect import Notation
from lightning_fairmeta.tables.kinds import Kind

# The levels of a number are stored, so each stands for at least so many people.
_ROWS_OF_A_LEVEL = 10
_MOST_LEVELS = 16


@dataclass(frozen=True)
class Input:
    """One column of the estimator's DataFrame.

    Attributes:
        dtype: The pandas dtype. Whole numbers and flags that have an empty cell, or a fraction, become float64.
        missing: The codes for a missing value, normalised.
        levels: Values that many training rows had or lay around, with None for empty. Of categories, the common ones.
    """

    name: str | int
    kind: Kind
    dtype: str
    missing: list[str]
    levels: list[Any]
    ordered: bool = False

    @classmethod
    def fit(
        cls, encoded: NumberColumn | CategoryColumn, cells: pd.Series, notation: Notation, as_category: bool
    ) -> "Input":
        """Describe the training cells of a column. ``as_category`` asks for that dtype, as LightGBM needs it."""
        name = cells.name if isinstance(cells.name, int) else str(cells.name)
        if isinstance(encoded, NumberColumn):
            levels = _levels_of_numbers(encoded.read(cells, notation))
            return cls(name, encoded.kind, _dtype_of_numbers(cells, encoded.kind), encoded.missing, levels)
        is_declared = isinstance(cells.dtype, pd.CategoricalDtype)
        ordered = is_declared and bool(cells.cat.ordered)
        distinct = (cells.cat.categories if is_declared else factorize(cells)[1]).tolist()
        spelled: dict[str, Any] = {}
        for cell in distinct:
            spelled.setdefault(normalise(cell), cell if isinstance(cell, str | int | float) else str(cell))
        # A rare category could name a person, as no step of a scale does.
        keeps_all = ordered or all(isinstance(cell, bool) for cell in distinct)
        levels = [cell for key, cell in spelled.items() if keeps_all or (key and key in encoded.keys)]
        dtype = "category" if as_category else _dtype_of_categories(cells, notation)
        return cls(name, "category", dtype, encoded.missing, levels, ordered)

    @cached_property
    def _reader(self) -> NumberColumn | CategoryColumn:
        if self.kind == "category":
            return CategoryColumn(str(self.name), self.kind, list(map(normalise, self.levels)), missing=self.missing)
        return NumberColumn(str(self.name), self.kind, 0.0, 1.0, False, missing=self.missing)

    def read(self, cells: pd.Series, notation: Notation) -> np.ndarray:
        """Return each cell's value, or NaN. A common category is spelled as in training."""
        values = self._reader.read(cells, notation)
        if self.kind != "category":
            return values
        # `EMPTY` and `UNSEEN` are negative, and index the last two.
        categories = np.array([*self.levels, np.nan, np.nan], dtype=object)[values]
        if self.dtype in ("object", "str", "string"):
            is_rare = values == UNSEEN
            categories[is_rare] = cells[is_rare].astype(str)
        return categories

    def made_up(self, draws: np.ndarray) -> np.ndarray:
        """Return a level for each uniform draw from 0 to 1, in the form that `read` returns."""
        levels = [np.nan if level is None else level for level in self.levels or [None]]
        chosen = (draws * len(levels)).astype(int)
        return np.array(levels, dtype=object if self.kind == "category" else float)[chosen]

    def typed(self, values: np.ndarray) -> pd.Series:
        """Convert values from `read` to the column's dtype."""
        if self.dtype == "category":
            return pd.Series(pd.Categorical(values, self.levels, self.ordered))
        dtype = types.pandas_dtype(self.dtype)
        if self.kind == "date":
            # Days in a float64 are exact to a millisecond.
            dates = pd.Series(pd.to_datetime(np.round(values * SECONDS_A_DAY * 1000), unit="ms", utc=True))
            return dates.dt.tz_convert(getattr(dtype, "tz", None)).astype(dtype)
        if dtype.kind == "m":
            return pd.Series(pd.to_timedelta(values, unit="s")).astype(dtype)
        if dtype.kind in "iub":
            return _whole(pd.Series(values, dtype=float), dtype)
        return pd.Series(values, dtype=dtype)


def frame_of(inputs: Sequence[Input], values: Sequence[np.ndarray]) -> pd.DataFrame:
    """Build the estimator's DataFrame from each column's values."""
    return pd.DataFrame({column.name: column.typed(cells) for column, cells in zip(inputs, values, strict=True)})


def _whole(numbers: pd.Series, dtype: Any) -> pd.Series:
    """Convert numbers to integers or flags, unless that would change any."""
    try:
        converted = numbers.astype(dtype)
    except (TypeError, ValueError):
        return numbers
    return converted if converted.astype(float).equals(numbers) else numbers


def _dtype_of_numbers(cells: pd.Series, kind: Kind) -> str:
    if kind == "date":
        is_typed = types.is_datetime64_any_dtype(cells) and not isinstance(cells.dtype, pd.ArrowDtype)
        return str(cells.dtype) if is_typed else "datetime64[us]"
    is_typed = cells.dtype.kind in "iufbm" and not isinstance(cells.dtype, pd.SparseDtype)
    return str(cells.dtype) if is_typed else "float64"


def _dtype_of_categories(cells: pd.Series, notation: Notation) -> str:
    """Return a DataFrame's own dtype, and for the text of a file the one that pandas would read it in."""
    if notation.header_row is None and str(cells.dtype) in ("object", "string", "bool", "boolean", "category"):
        return str(cells.dtype)
    return "category" if isinstance(cells.dtype, pd.CategoricalDtype) else str(pd.Series([""]).dtype)


def _levels_of_numbers(numbers: np.ndarray) -> list[float | None]:
    """Cut the sorted numbers into equal bins. Each gives its median if that is common, as a code is, or its mean."""
    present = np.sort(numbers[~np.isnan(numbers)])
    levels: list[float | None] = [None] if len(present) < len(numbers) else []
    are_whole = (present % 1 == 0).all()
    count = min(_MOST_LEVELS, len(present) // _ROWS_OF_A_LEVEL)
    if not count:
        return levels
    for part in np.array_split(present, count):
        median = part[len(part) // 2]
        level = median if (present == median).sum() >= _ROWS_OF_A_LEVEL else part.mean()
        levels.append(float(round(level) if are_whole else level))
    return levels
