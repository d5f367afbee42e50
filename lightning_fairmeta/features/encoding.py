"""From a table's feature columns to the network's input."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta.core.codebook import code_column, find_columns, missing_beside
from lightning_fairmeta.errors import quoted, warn
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.features.tails import Tails
from lightning_fairmeta.processes import in_threads
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.kinds import Kind, as_numbers

# Rarer values teach nothing, and storing them would put single rows' names and codes into every checkpoint.
_LEAST_ROWS = 3
_MISSING_KEY = ""
_FAR = 20
_MOST_REMARKS = 10
_VALUES_AT_ONCE = 2**20


def _present(numbers: np.ndarray) -> np.ndarray:
    return numbers[~missing] if (missing := np.isnan(numbers)).any() else numbers


def _far_code(numbers: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Mark the rows of one value far outside those of training, if a hundredth of all rows hold it."""
    # A rare flag's 1 lies far out too.
    if not (far := (distances > _FAR) & (numbers != 1)).any():
        return far
    values, counts = np.unique(numbers[far], return_counts=True)
    return numbers == (values[counts.argmax()] if counts.max() >= max(1, len(numbers) / 100) else np.nan)


@dataclass(frozen=True)
class NumberColumn:
    """``(value - mean) * scale``, 0 where missing, then a flag for missing if training had such rows.

    ``tails`` tames the value first. A column that never varied has none, and an old file may have none.
    """

    name: str
    kind: Kind
    mean: float
    scale: float
    flags_missing: bool
    tails: Tails | None = None

    @classmethod
    def fit(cls, column: pd.Series, kind: Kind, rows: np.ndarray) -> "NumberColumn":
        numbers = as_numbers(column, kind).take(rows)
        present = _present(numbers)
        flags_missing = len(present) < len(numbers)
        if not len(present) or present.min() == present.max():
            # Its weights stay untrained, so a new value would only add noise.
            return cls(str(column.name), kind, 0.0, 0.0, flags_missing)
        tails, ordinary = Tails.fit(present)
        tamed = tails.tame(ordinary)
        return cls(str(column.name), kind, float(tamed.mean()), float(1 / tamed.std()), flags_missing, tails)

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def _is_far(self, numbers: np.ndarray, low: float, high: float) -> bool:
        """Say whether most numbers lie far outside those of training, or several are all far smaller."""
        if not self.scale:
            return False
        bounds = ((np.hypot(self.mean, 1 / self.scale) / _FAR, 4), (abs(self.mean) / 4, 10))
        if any(max(-low, high) < bound and len(np.unique(numbers)) >= several for bound, several in bounds):
            return True
        any_far = self._distances(np.array([low, high])).max() > _FAR / 2
        return bool(any_far and (self._distances(numbers) > _FAR / 2).mean() > 0.5)

    def far_tasks(self, column: pd.Series, tasks: np.ndarray, notation: Notation) -> list[int]:
        """Give the tasks whose own rows `write` would call far from training's. A whole table's would hide them."""
        numbers = pd.Series(as_numbers(column, self.kind, notation)).dropna()
        each = numbers.groupby(tasks[numbers.index])
        ends = each.agg(["min", "max"])
        small = ends.abs().max(axis=1) < np.hypot(self.mean, 1 / (self.scale or 1)) / 4
        suspects = ends[small | (self._distances(ends.to_numpy()) > _FAR / 2).any(axis=1)]
        return [
            task for task, *own in suspects.itertuples() if self._is_far(numbers.to_numpy()[each.indices[task]], *own)
        ]

    def describe(self, place: int, mark: float) -> str:
        """Say which rows have an encoded value above a mark, at a place within this column."""
        if place:
            return "are empty"
        value = self.mean + float(mark) / (self.scale or 1)
        value = self.tails.restore(value) if self.tails else value
        if self.kind == "date":
            return f"are after {np.datetime64(int(np.clip(value, -1e6, 1e6)), 'D')}"
        return f"are above {np.format_float_positional(value, 4, fractional=False, trim='-')}"

    def _distances(self, numbers: np.ndarray) -> np.ndarray:
        return np.abs(numbers - self.mean) * self.scale

    def write(self, column: pd.Series, out: np.ndarray, notation: Notation) -> str | None:
        numbers = as_numbers(column, self.kind, notation)
        out[:, 0] = ((self.tails.tame(numbers) if self.tails else numbers) - self.mean) * self.scale
        present, remarks = _present(numbers), []
        if missing := len(numbers) - len(present):
            out[np.isnan(numbers)] = [0, 1][: self.width]
        ends = np.array([present.min(), present.max()]) if len(present) else present
        if len(present) and self._is_far(present, *ends):
            remarks.append(
                f"is around {np.median(present):.4g}, far from its mean in training, {self.mean:.6g}; "
                "check its unit and decimal="
            )
        # No cell is wild unless one of the two extremes is far out.
        elif ((self._distances(ends) > _FAR) | self._wild(ends)).any() and (wild := self._wild(numbers)).any():
            remarks.append(
                f"is {column[wild].iloc[0]} in {(numbers == numbers[wild][0]).sum():,} rows, far outside its values in "
                f"training. Such cells, {wild.sum():,} in all, at index {quoted(column.index[wild], 5)}, "
                f"{'are capped' if self.tails else 'count as they stand'}; mend them, or empty any that mean missing"
            )
        if missing and not self.flags_missing:
            remarks.append(f"is empty in {missing:,} rows but never was in training; they get its mean")
        return f"{self.name!r} {'. It '.join(remarks)}" if remarks else None

    def _wild(self, numbers: np.ndarray) -> np.ndarray:
        distances = self._distances(numbers)
        if self.tails is None:
            # A rare flag's 1 lies far out too.
            return _far_code(numbers, distances) | ((distances > 5 * _FAR) & (numbers != 1))
        # In a heavy tail, a far value is no sign of a code.
        return self.tails.are_wild(numbers) | (_far_code(numbers, distances) & (self.tails.unit is None))


@dataclass(frozen=True)
class CategoryColumn:
    """One indicator for each of ``keys``. Missing is a category like the others.

    Attributes:
        names: Each key as training first spelled it. Without them, the keys serve.
    """

    name: str
    kind: Kind
    keys: list[str]
    names: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def fit(cls, column: pd.Series, kind: Kind, rows: np.ndarray) -> "CategoryColumn":
        coded = code_column(column)
        counts = np.bincount(coded.codes[rows] + 1, minlength=len(coded.keys) + 1)
        keys, names = ([_MISSING_KEY, *values] for values in (coded.keys, map(str, coded.names)))
        kept = np.flatnonzero(counts >= _LEAST_ROWS)
        return cls(str(column.name), kind, [keys[place] for place in kept], [names[place] for place in kept])

    @property
    def width(self) -> int:
        return len(self.keys)

    def describe(self, place: int, mark: float) -> str:
        name = (self.names or self.keys)[place]
        return "are empty" if name == _MISSING_KEY else f"are {name!r}"

    def write(self, column: pd.Series, out: np.ndarray, notation: Notation) -> str | None:
        """Write the place of each row's indicator among this column's, or -1."""
        coded = code_column(column, missing_beside(self.keys)).spelled_as(self.keys)
        places = coded.recode(self.keys)
        if _MISSING_KEY in self.keys:
            places[coded.codes < 0] = self.keys.index(_MISSING_KEY)
        out[:] = places
        if places.min(initial=0) >= 0:
            return None
        unseen = coded.outside(self.keys) + [_MISSING_KEY] * bool((places[coded.codes < 0] < 0).any())
        return (
            f"{self.name!r} holds {quoted(unseen, 5)} in {(places < 0).sum():,} rows, unseen or rare "
            "in training; they count as none of its categories"
        )


def _column_class(kind: Kind) -> type[NumberColumn] | type[CategoryColumn]:
    return CategoryColumn if kind == "category" else NumberColumn


@dataclass(frozen=True)
class CompactRows:
    """Encoded rows with one number for each category column, so that memory does not grow with the categories.

    Attributes:
        numbers: (rows, places), the values at ``number_places``.
        categories: (rows, columns), which of a column's indicators is 1, counted from its place in ``starts``, or -1.
    """

    numbers: np.ndarray
    number_places: np.ndarray
    categories: np.ndarray
    starts: np.ndarray
    width: int

    def _write(self, chosen: slice | np.ndarray, features: torch.Tensor) -> None:
        numbers, codes = (torch.from_numpy(part[chosen]) for part in (self.numbers, self.categories))
        features.scatter_(1, torch.from_numpy(self.number_places).expand_as(numbers), numbers)
        # A row of no category adds 0, wherever that lands.
        features.scatter_add_(1, (codes + torch.from_numpy(self.starts)).clamp_(min=0), (codes >= 0).float())

    def spread(self, positions: np.ndarray) -> np.ndarray:
        """Give some rows as the network takes them, and zeros for a negative position."""
        self._write(positions, features := torch.zeros((len(positions), self.width), dtype=torch.float32))
        features[np.flatnonzero(positions < 0)] = 0
        return features.numpy()

    def spread_all(self, padding: int = 0) -> np.ndarray:
        """Give every row in that way, and after them some rows of zeros."""
        rows, step = len(self.numbers), max(1, _VALUES_AT_ONCE // self.width)
        features = np.zeros((rows + padding, self.width), dtype=np.float32)
        for start in range(0, rows, step):
            self._write(slice(start, start + step), torch.from_numpy(features[:rows][start : start + step]))
        return features


@dataclass(frozen=True)
class Encoder:
    """Standardises numbers and gives categories indicators, by what it saw in the training tasks."""

    columns: list[NumberColumn | CategoryColumn | ScoreColumn]

    @classmethod
    def fit(cls, table: pd.DataFrame, kinds: Mapping[Any, Kind], rows: np.ndarray) -> "Encoder":
        """Learn the columns of ``kinds`` from the given rows alone."""
        columns = [(table[name], kind) for name, kind in kinds.items()]
        return cls(in_threads(lambda one: _column_class(one[1]).fit(*one, rows), columns, len(rows) * len(columns)))

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def headers(self, table: pd.DataFrame) -> dict[Any, Kind]:
        """Find each column in a table by its name, and give its kind."""
        found = find_columns(table, [column.name for column in self.columns], "the model's features")
        return {header: column.kind for header, column in zip(found, self.columns, strict=True)}

    def compact(self, table: pd.DataFrame, notation: Notation = UNKNOWN, quiet: bool = False) -> CompactRows:
        """Encode rows. Warns of values that it has not learned."""
        widths = np.array([column.width for column in self.columns])
        numeric = np.array([column.kind != "category" for column in self.columns])
        numbers = np.zeros((len(table), widths[numeric].sum()), dtype=np.float32, order="F")
        categories = np.zeros((len(table), (~numeric).sum()), dtype=np.int32, order="F")
        of_numbers, of_categories = iter(np.split(numbers, widths[numeric].cumsum(), axis=1)), iter(categories.T)
        columns = [
            (column, table[header], next(of_categories if column.kind == "category" else of_numbers))
            for column, header in zip(self.columns, self.headers(table), strict=True)
        ]
        remarks = in_threads(lambda one: one[0].write(*one[1:], notation), columns, len(table) * len(columns))
        if (said := list(filter(None, remarks))) and not quiet:
            more = f" So it is with {len(said) - _MOST_REMARKS:,} more columns." if len(said) > _MOST_REMARKS else ""
            warn(f"Column {'. Column '.join(said[:_MOST_REMARKS])}.{more}")
        places, starts = np.flatnonzero(numeric.repeat(widths)), widths.cumsum() - widths
        return CompactRows(numbers, places, categories, starts[~numeric], self.width)

    def are_capped(self, features: np.ndarray) -> np.ndarray:
        """Say which encoded rows hold a number that was capped."""
        capped = np.zeros(len(features), dtype=bool)
        place = 0
        for column in self.columns:
            if isinstance(column, NumberColumn) and column.tails and column.scale:
                caps = (column.tails.tame(np.array([-np.inf, np.inf])) - column.mean) * column.scale
                capped |= np.isin(features[:, place], caps.astype(features.dtype))
            place += column.width
        return capped

    def far_tasks(self, table: pd.DataFrame, tasks: np.ndarray, notation: Notation) -> dict[int, list[str]]:
        """Map the codes of tasks to those of their columns that seem to have another unit than in training."""
        found: dict[int, list[str]] = {}
        for column, header in zip(self.columns, self.headers(table), strict=True):
            for task in () if isinstance(column, CategoryColumn) else column.far_tasks(table[header], tasks, notation):
                found.setdefault(task, []).append(column.name)
        return found

    def transform(self, table: pd.DataFrame, notation: Notation = UNKNOWN) -> np.ndarray:
        """Encode rows as the network takes them."""
        advice = f"Give {limits.VALUES_IN_A_CALL // self.width:,} rows at a time, or use fairmeta predict, which does."
        limits.check_limit(len(table) * self.width, limits.VALUES_IN_A_CALL, "values in the encoded rows", advice)
        return self.compact(table, notation).spread_all()

    def to_plain(self) -> list[dict[str, Any]]:
        return [asdict(column) for column in self.columns]

    @classmethod
    def from_plain(cls, columns: list[dict[str, Any]]) -> "Encoder":
        nested: Any = (
            column | {"tails": Tails(**column["tails"])} if column.get("tails") else column for column in columns
        )
        return cls([(ScoreColumn if "scores" in one else _column_class(one["kind"]))(**one) for one in nested])
