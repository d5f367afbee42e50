"""How one column of numbers, dates or categories becomes inputs of a network.

A column first *reads* its cells into values, and then *writes* those. `features.profile` counts the same values.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import MISSING, code_column, factorize, matching, missing_beside, normalise
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.tails import Tails
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.kinds import Kind, as_numbers, typed
from lightning_fairmeta.tables.missing import without_codes

UNSEEN = -1
"""The value of a category that the model does not know."""
EMPTY = -2
"""The value of an empty cell among categories."""
EMPTY_KEY = ""
SECONDS_A_DAY = 86_400.0
_HOW_TO_MEND = {
    "number": "Mend or empty those cells, or check decimal=",
    "date": "Write them as YYYY-MM-DD or empty them, or check day_first=",
}
# A rarer category teaches next to nothing, and could be the name of a person.
_LEAST_ROWS = 10
# One person has one group, however many rows. A category of one group must be this common, and in several tasks.
_LEAST_SHARE_IN_ONE_GROUP = 0.02


def is_empty(cell: Any) -> bool:
    """Say whether a cell from Python holds nothing."""
    return cell is None or cell is pd.NA or (isinstance(cell, float) and math.isnan(cell))


def plain_number(cell: Any) -> float | None:
    """Return a cell that is a number of Python or NumPy as a float."""
    return float(cell) if isinstance(cell, int | float | np.integer | np.floating) else None


def _plain_days(cell: Any) -> float | None:
    """Return a datetime, or a date written as YYYY-MM-DD, in days since 1970."""
    if isinstance(cell, str) and cell[4:5] == "-":
        with suppress(ValueError):
            cell = datetime.fromisoformat(cell)
    if not isinstance(cell, datetime) or cell is pd.NaT:
        return None
    return cell.replace(tzinfo=cell.tzinfo or UTC).timestamp() / SECONDS_A_DAY


@dataclass(frozen=True)
class NumberColumn:
    """``(value - mean) * scale``, 0 where missing, then a flag for missing if training had such rows.

    Attributes:
        tails: Caps and compresses the value first. A column that never varied has none, and an old file may have none.
        missing: The user's own spellings of a missing value, normalised.
    """

    name: str
    kind: Kind
    mean: float
    scale: float
    flags_missing: bool
    tails: Tails | None = None
    missing: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, column: pd.Series, kind: Kind, rows: np.ndarray, missing: list[str]) -> "NumberColumn":
        name = str(column.name)
        numbers = cls(name, kind, 0.0, 0.0, False, None, missing).read(column, UNKNOWN).take(rows)
        present = numbers[~np.isnan(numbers)]
        flags_missing = len(present) < len(numbers)
        if not len(present) or present.min() == present.max():
            # Its weights stay untrained, so a new value would only add noise.
            return cls(name, kind, 0.0, 0.0, flags_missing, None, missing)
        tails, ordinary = Tails.fit(present)
        tamed = tails.tame(ordinary)
        return cls(name, kind, float(tamed.mean()), float(1 / tamed.std()), flags_missing, tails, missing)

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The codes in ``missing`` that are numbers or dates, such as -999."""
        numbers = []
        for spelling in self.missing:
            with suppress(InputError):
                numbers.append(float(as_numbers(pd.Series([spelling], dtype="string"), self.kind)[0]))
        return [number for number in numbers if not math.isnan(number)]

    def read(self, column: pd.Series, notation: Notation) -> np.ndarray:
        """Return each cell's number, or NaN. A date counts the days since 1970."""
        if self.missing:
            column = without_codes(column.to_frame(), {column.name: self.missing})[column.name]
        numbers = as_numbers(typed(column, self.kind, notation, _HOW_TO_MEND[self.kind]), self.kind)
        return np.where(np.isin(numbers, self.missing_numbers), np.nan, numbers) if self.missing else numbers

    def read_ordinary(self, cell: Any) -> float | None:
        """Return what `read` would, or None for a cell that needs parsing, or is empty as none was in training."""
        to_number = _plain_days if self.kind == "date" else plain_number
        number = math.nan if is_empty(cell) else to_number(cell)
        if number is None or math.isinf(number):
            return None
        if math.isnan(number) or number in self.missing_numbers:
            return math.nan if self.flags_missing else None
        return number

    def standardise(self, numbers: np.ndarray) -> np.ndarray:
        return ((self.tails.tame(numbers) if self.tails else numbers) - self.mean) * self.scale

    def write(self, numbers: np.ndarray, out: np.ndarray) -> None:
        is_missing = np.isnan(numbers)
        out[:, 0] = np.where(is_missing, 0, self.standardise(numbers))
        if self.flags_missing:
            out[:, 1] = is_missing

    def describe(self, mark: float) -> str:
        """Say which rows have a standardised value above a mark."""
        value = self.mean + float(mark) / (self.scale or 1)
        value = self.tails.restore(value) if self.tails else value
        if self.kind == "date":
            return f"are after {np.datetime64(int(np.clip(value, -1e6, 1e6)), 'D')}"
        return f"are above {np.format_float_positional(value, 4, fractional=False, trim='-')}"


@dataclass(frozen=True)
class CategoryColumn:
    """One indicator for each of ``keys``. Missing is a category like the others.

    Attributes:
        names: Each key as training first spelled it. Without them, the keys serve.
        missing: The user's own spellings of a missing value, normalised.
        spellings: Every way in which the table wrote the keys, for ONNX, which cannot normalise text.
    """

    name: str
    kind: Kind
    keys: list[str]
    names: list[str] = field(default_factory=list, compare=False)
    missing: list[str] = field(default_factory=list)
    spellings: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def fit(
        cls, column: pd.Series, rows: np.ndarray, missing: list[str], groups: np.ndarray, tasks: np.ndarray
    ) -> "CategoryColumn":
        """Keep the categories that are too common to be one person's. ``groups`` and ``tasks`` are of the ``rows``."""
        absent = MISSING | set(missing)
        coded = code_column(column, absent)
        codes = coded.codes[rows] + 1
        keys = [EMPTY_KEY, *coded.keys]
        names = [EMPTY_KEY, *map(str, coded.names)]
        counts = np.bincount(codes, minlength=len(keys))
        is_widespread = differ_within(codes, tasks, len(keys)) & (counts >= _LEAST_SHARE_IN_ONE_GROUP * len(rows))
        kept = np.flatnonzero((counts >= _LEAST_ROWS) & (differ_within(codes, groups, len(keys)) | is_widespread))
        kept_keys = [keys[place] for place in kept]
        spellings = spellings_of(column, [*kept_keys, *absent])
        return cls(str(column.name), "category", kept_keys, [names[place] for place in kept], missing, spellings)

    @property
    def width(self) -> int:
        return len(self.keys)

    @cached_property
    def places(self) -> dict[str, int]:
        """The value of each normalised cell that the model knows. Of two categories, True may stand for yes or 1."""
        places = dict.fromkeys([*missing_beside(self.keys), *self.missing], EMPTY)
        known = {key: place for place, key in enumerate(self.keys) if key != EMPTY_KEY}
        if len(known) <= 2:
            for flag in ("true", "yes", "on", "1", "false", "no", "off", "0"):
                if meant := matching(flag, list(known)):
                    places[flag] = known[meant[0]]
        return places | known

    @property
    def place_of_empty(self) -> int:
        """The place of the indicator of an empty cell, or -1 if training had too few such cells."""
        return self.keys.index(EMPTY_KEY) if EMPTY_KEY in self.keys else -1

    def read(self, column: pd.Series, notation: Notation) -> np.ndarray:
        """Return the place of each cell's key, `EMPTY` or `UNSEEN`."""
        codes, cells = factorize(column)
        values = [self.places.get(normalise(cell), UNSEEN) for cell in cells.tolist()]
        return np.array([*values, EMPTY], dtype=np.int32)[codes]

    def read_ordinary(self, cell: Any) -> int | None:
        """Return what `read` would, or None for a cell unlike those of training."""
        value = EMPTY if is_empty(cell) else self.places.get(normalise(cell))
        return None if value == EMPTY and self.place_of_empty < 0 else value

    def write(self, values: np.ndarray, out: np.ndarray) -> None:
        """Write the place of each row's indicator among this column's, or -1."""
        out[:] = np.where(values == EMPTY, self.place_of_empty, values)


def differ_within(codes: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    """Say, for each of ``count`` codes, whether its rows hold more than one of the ``others``."""
    any_one = np.zeros(count, dtype=others.dtype)
    any_one[codes] = others
    return np.bincount(codes[others != any_one[codes]], minlength=count) > 0


def spellings_of(column: pd.Series, keys: Sequence[str]) -> list[str]:
    """Return every way in which a column writes some normalised values."""
    wanted = set(keys)
    return sorted({str(cell) for cell in factorize(column)[1].tolist() if normalise(cell) in wanted})
