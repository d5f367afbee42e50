"""From the lines of a text file or a sheet to the table under its header."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.tables.dialect import Dialect, Notation, Table
from lightning_fairmeta.tables.numerals import NUMERAL

HEAD = 100
"""The header is looked for in so many lines."""


class Line(NamedTuple):
    """A line's number, from 1, and its cells."""

    number: int
    cells: list[Any]


class Header(NamedTuple):
    """A line that may name the columns, the number of wanted names in it, and the lines above it."""

    line: int
    cells: list[Any]
    matches: int
    above: Sequence[Line]


def filled(cells: Iterable[Any]) -> list[Any]:
    """Return the cells that hold more than spaces."""
    return [cell for cell in cells if str(cell).strip()]


def find_header(head: Sequence[Line], wanted: Collection[str], header_row: int | None) -> Header | None:
    """Return the first line with the most of the wanted names, preferring one that is over half filled."""
    widest = 0
    for _, cells in head:
        if len(cells) > widest:
            widest = max(widest, len(filled(cells)))
    best = None
    best_merit = (-1, False)
    for place, (number, cells) in enumerate(head):
        names = filled(cells)
        if names and header_row in (None, number):
            matches = sum(normalise(name) in wanted for name in names)
            merit = (matches, len(names) > widest / 2)
            if merit > best_merit:
                best = Header(number, cells, matches, head[:place])
                best_merit = merit
            if merit >= (len(wanted), True):
                break
    return best


def empty_file(name: str, dialect: Dialect) -> InputError:
    """Return the error for a file without a header."""
    where = "" if dialect.header_row is None else f" at header_row={dialect.header_row}"
    return InputError(f"{name} is empty{where}.")


class Grid:
    """The table under a header. Titles, repeated headers and columns without a name are no part of it.

    Attributes:
        name: The file's name.
        names: The columns' names, of which some may be empty.
        named_width: The number of columns up to the last that has a name.
    """

    def __init__(
        self,
        name: str,
        header: Header,
        notation: Notation,
        dialect: Dialect,
        keeps_empty_rows: bool,
        double_spaced: bool = False,
    ) -> None:
        self.name = name
        self.header = header
        self.names = [str(cell).strip() for cell in header.cells]
        self.named_width = max(place for place, name in enumerate(self.names, 1) if name)
        self._notation = replace(notation, header_row=header.line)
        self._keeps_empty_rows = keeps_empty_rows
        self._double_spaced = double_spaced
        self._last_spacing = -1
        self._rows = 0
        if dialect.header_row is None:
            self._check_no_rows_above()

    def _check_no_rows_above(self) -> None:
        """Refuse a header that was sorted in among its rows. Unlike a title, a row is wide and holds a number."""
        enough = max(3, len(filled(self.names)) * 3 / 4)
        for number, cells in self.header.above:
            values = filled(cells)
            if len(values) >= enough and any(NUMERAL.fullmatch(normalise(value)) for value in values):
                raise InputError(
                    f"Line {number} of {self.name} looks like a row, but stands above the header in line "
                    f"{self.header.line}. Move the header up, or leave out all above it with "
                    f"header_row={self.header.line}."
                )

    def is_row(self, line: int, cells: Sequence[Any]) -> bool:
        """Say whether a line is a row, rather than empty or the header again."""
        # In a table of one column, an empty cell is a row with a missing value.
        if not cells or (len(self.names) > 1 and not any(str(cell).strip() for cell in cells)):
            if self._double_spaced and line != self._last_spacing + 1:
                self._last_spacing = line
                return False
            return self._keeps_empty_rows
        return any(str(cell).strip() != name for cell, name in zip(cells, self.names, strict=False))

    def too_wide(self, line: int, surplus: Iterable[Any]) -> InputError:
        """Return the error for a line with cells beyond the header's."""
        separator = self._notation.separator
        remedy = f"Put quotes round a cell that holds {separator!r}" if separator else "Name or empty that column"
        return InputError(
            f"Line {line:,} of {self.name} has more cells than the {len(self.names)} of the header in line "
            f"{self.header.line}: it goes on with {quoted(filled(surplus), 3)}. {remedy}, or check separator= and "
            "header_row=."
        )

    def tables(self, parts: Iterable[pd.DataFrame]) -> Iterator[Table]:
        """Return parts of the rows under the header's names, with an index that counts the rows."""
        # Unlike a loop, map does not keep one part in memory while the next is read.
        return map(self._named, parts)

    def _named(self, cells: pd.DataFrame) -> Table:
        unnamed = [place for place, name in enumerate(self.names) if not name]
        with_values = [place + 1 for place in unnamed if filled(cells.iloc[:, place].unique())]
        cells.columns = self.names
        cells.index = pd.RangeIndex(self._rows, self._rows + len(cells))
        self._rows += len(cells)
        notation = replace(self._notation, unnamed_columns=with_values or None)
        return Table(cells.drop(columns="") if unnamed else cells, notation)
