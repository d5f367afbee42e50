"""From a table's feature columns to the network's input."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta.core.codebook import find_columns, normalise
from lightning_fairmeta.features.columns import CategoryColumn, NumberColumn
from lightning_fairmeta.features.estimator import Estimator
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.features.tails import Tails
from lightning_fairmeta.processes import in_threads
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.kinds import Kind

Column = NumberColumn | CategoryColumn | ScoreColumn
_VALUES_AT_ONCE = 2**20


class ReadColumn(NamedTuple):
    """A column's cells, and the values that the model reads in them."""

    cells: pd.Series
    values: np.ndarray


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

    def __len__(self) -> int:
        return len(self.numbers)

    def followed_by(self, other: "CompactRows") -> "CompactRows":
        numbers = np.concatenate([self.numbers, other.numbers])
        return replace(self, numbers=numbers, categories=np.concatenate([self.categories, other.categories]))

    def _write(self, chosen: slice | np.ndarray, features: torch.Tensor) -> None:
        numbers = torch.from_numpy(self.numbers[chosen])
        codes = torch.from_numpy(self.categories[chosen])
        features.scatter_(1, torch.from_numpy(self.number_places).expand_as(numbers), numbers)
        # A row of no category adds 0, wherever that lands.
        features.scatter_add_(1, (codes + torch.from_numpy(self.starts)).clamp_(min=0), (codes >= 0).float())

    def spread(self, positions: np.ndarray) -> np.ndarray:
        """Return some rows with dense indicators, as the network takes them, and zeros for a negative position."""
        features = torch.zeros((len(positions), self.width), dtype=torch.float32)
        self._write(positions, features)
        features[np.flatnonzero(positions < 0)] = 0
        return features.numpy()

    def spread_all(self, padding: int = 0) -> np.ndarray:
        """Return all rows with dense indicators, followed by ``padding`` rows of zeros."""
        rows = len(self)
        step = max(1, _VALUES_AT_ONCE // self.width)
        features = np.zeros((rows + padding, self.width), dtype=np.float32)
        for start in range(0, rows, step):
            self._write(slice(start, start + step), torch.from_numpy(features[:rows][start : start + step]))
        return features


@dataclass(frozen=True)
class Encoder:
    """Standardises numbers and gives categories indicators, by what it saw in the training tasks.

    Attributes:
        estimator: Where there is one, it fills the columns of scores, which are the last, and no table has those.
    """

    columns: list[Column]
    estimator: Estimator | None = None

    @classmethod
    def fit(
        cls,
        table: pd.DataFrame,
        kinds: Mapping[Any, Kind],
        rows: np.ndarray,
        missing: Mapping[Any, Collection[Any]] | None = None,
        groups: np.ndarray | None = None,
        tasks: np.ndarray | None = None,
    ) -> "Encoder":
        """Learn the columns of ``kinds`` from the given rows alone.

        Args:
            missing: For some columns, the user's own spellings of a missing value.
            groups: The code of every row's group, and ``tasks`` of its task. By default each row has its own.
        """
        of_groups = rows if groups is None else groups[rows]
        of_tasks = rows if tasks is None else tasks[rows]

        def fit_column(column: pd.Series) -> Column:
            spellings = sorted(set(map(normalise, (missing or {}).get(column.name, ()))))
            if kinds[column.name] == "category":
                return CategoryColumn.fit(column, rows, spellings, of_groups, of_tasks)
            return NumberColumn.fit(column, kinds[column.name], rows, spellings)

        return cls(in_threads(fit_column, [table[name] for name in kinds], len(rows) * len(kinds)))

    @cached_property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """The columns that a table must have, by name."""
        if self.estimator is None:
            return {column.name: column.kind for column in self.columns}
        features = [column for column in self.columns if not isinstance(column, ScoreColumn)]
        return {str(column.name): column.kind for column in (*features, *self.estimator.inputs)}

    def headers(self, table: pd.DataFrame) -> dict[Any, Kind]:
        """Return a table's header for each column in `kinds`, with its kind."""
        headers = find_columns(table, list(self.kinds), "the model's features")
        return dict(zip(headers, self.kinds.values(), strict=True))

    def read(self, table: pd.DataFrame, notation: Notation = UNKNOWN) -> list[ReadColumn]:
        """Read the cells of each column. This is where rows get their scores from an estimator."""

        def read_column(pair: tuple[Column, pd.Series]) -> ReadColumn:
            column, cells = pair
            return ReadColumn(cells, column.read(cells, notation))

        cells = {name: table[header] for name, header in zip(self.kinds, self.headers(table), strict=True)}
        if self.estimator:
            scores = self.estimator.scores(table, notation)
            for column, output in zip(self.columns[-scores.shape[1] :], scores.T, strict=True):
                cells[column.name] = pd.Series(output, table.index, name=column.name)
        pairs = [(column, cells[column.name]) for column in self.columns]
        return in_threads(read_column, pairs, len(table) * len(pairs))

    def compact(self, read: Sequence[ReadColumn]) -> CompactRows:
        """Encode the columns that `read` gave."""
        rows = len(read[0].values)
        widths = np.array([column.width for column in self.columns])
        numeric = np.array([column.kind != "category" for column in self.columns])
        numbers = np.zeros((rows, widths[numeric].sum()), dtype=np.float32, order="F")
        categories = np.zeros((rows, (~numeric).sum()), dtype=np.int32, order="F")
        of_numbers = iter(np.split(numbers, widths[numeric].cumsum(), axis=1))
        of_categories = iter(categories.T)
        outputs = [next(of_numbers if is_numeric else of_categories) for is_numeric in numeric]

        def write_column(place: int) -> None:
            self.columns[place].write(read[place].values, outputs[place])

        in_threads(write_column, range(len(outputs)), rows * len(outputs))
        starts = widths.cumsum() - widths
        return CompactRows(numbers, np.flatnonzero(numeric.repeat(widths)), categories, starts[~numeric], self.width)

    def transform(self, table: pd.DataFrame, notation: Notation = UNKNOWN) -> np.ndarray:
        """Encode rows as the network takes them."""
        self.check_size(len(table))
        return self.compact(self.read(table, notation)).spread_all()

    def check_size(self, rows: int) -> None:
        """Refuse to spread out more rows than memory is likely to hold."""
        advice = f"Give {limits.VALUES_IN_A_CALL // self.width:,} rows at a time."
        limits.check_limit(rows * self.width, limits.VALUES_IN_A_CALL, "values in the encoded rows", advice)

    @cached_property
    def keys(self) -> list[str]:
        """The columns' normalised names."""
        return [normalise(column.name) for column in self.columns]

    def transform_one(self, values: Sequence[float]) -> np.ndarray:
        """Encode the values that `read_ordinary` gave for one row."""
        features = np.zeros((1, self.width), dtype=np.float32)
        start = 0
        for column, value in zip(self.columns, values, strict=True):
            if isinstance(column, CategoryColumn):
                features[0, start + (int(value) if value >= 0 else column.place_of_empty)] = 1
            else:
                column.write(np.array([value]), features[:, start:])
            start += column.width
        return features

    def to_plain(self) -> list[dict[str, Any]]:
        return [asdict(column) for column in self.columns]

    @classmethod
    def from_plain(cls, columns: list[dict[str, Any]], estimator: dict[str, Any] | None = None) -> "Encoder":
        return cls(list(map(_column_from_plain, columns)), Estimator.from_plain(estimator) if estimator else None)


def _column_from_plain(plain: dict[str, Any]) -> Column:
    if "scores" in plain:
        return ScoreColumn(**plain)
    if plain["kind"] == "category":
        return CategoryColumn(**plain)
    tails = Tails(**plain["tails"]) if plain.get("tails") else None
    fields: dict[str, Any] = plain | {"tails": tails}
    return NumberColumn(**fields)
