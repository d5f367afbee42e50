"""From the lines of a text file or a sheet to the table under its header."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.tables.dialect import Dialect, Notation, Table

HEAD = 100
"""The header is looked for in so many lines."""
Record = tuple[int, list[Any]]
"""A line's number, from 1, and its cells."""


def _filled(cells: Sequence[Any]) -> list[Any]:
    return [cell for cell in cells if str(cell).strip()]


class Header(NamedTuple):
    """A line that may name the columns, the number of wanted names in it, and the text above it."""

    line: int
    cells: list[Any]
    matches: int
    title: list[Any]


def find_header(head: Sequence[Record], wanted: Collection[str], line: int | None) -> Header | None:
    """Give the first line with the most of the wanted names, or failing those the first that is wide enough."""
    widest, best, rank = max((len(_filled(cells)) for _, cells in head), default=0), None, (-1, False)
    title: list[Any] = []
    for number, cells in head:
        if (filled := _filled(cells)) and line in (None, number):
            matches = sum(normalise(cell) in wanted for cell in filled)
            if (merit := (matches, 2 * len(filled) > widest)) > rank:
                best, rank = Header(number, cells, matches, title.copy()), merit
            if rank >= (len(wanted), True):
                break
        title += filled[:1]
    return best


def empty_file(name: str, dialect: Dialect) -> InputError:
    where = "" if dialect.header_row is None else f" at header_row={dialect.header_row}"
    return InputError(f"{name} is empty{where}.")


class Grid:
    """The lines below a header. Empty ones are passed over, and all else that is left out or filled in is said."""

    def __init__(self, name: str, header: Header, notation: Notation, dialect: Dialect) -> None:
        self.name, self.header, self.names = name, header, [str(cell).strip() for cell in header.cells]
        self._notation, self._empty, self._empty_at_end = replace(notation, header_row=header.line), 0, 0
        self._short: list[int] = []
        self._repeated: list[int] = []
        if header.title and dialect.header_row is None:
            warn(
                f"The header of {name} is in line {header.line}, and the text above it is left out: "
                f"{quoted(header.title, 2)}. Give header_row={header.line} to confirm that."
            )

    def tables(self, parts: Iterable[pd.DataFrame]) -> Iterator[Table]:
        """Give parts of the rows the header's names, and number their rows."""
        unnamed, start = set[int](), 0

        def named(cells: pd.DataFrame) -> Table:
            nonlocal start
            nameless = [place for place, name in enumerate(self.names) if not name]
            unnamed.update(place + 1 for place in nameless if _filled(cells.iloc[:, place].unique()))
            cells.columns, cells.index = self.names, pd.RangeIndex(start, start := start + len(cells))
            return Table(cells.drop(columns="") if nameless else cells, replace(self._notation, empty_rows=self._empty))

        # Unlike a loop, map does not keep one part in memory while the next is read.
        yield from map(named, parts)
        self._warn(sorted(unnamed))

    def keep_row(self) -> None:
        """Note that the empty rows so far were not the file's last."""
        self._empty, self._empty_at_end = self._empty + self._empty_at_end, 0

    def rows(self, records: Iterable[Record]) -> Iterator[list[Any]]:
        """Give the records that are rows, each as wide as the header."""
        header, width = self.header.cells, len(self.names)
        last_named = max(place for place, name in enumerate(self.names) if name)
        for line, cells in records:
            # In a table of one column, an empty cell is a row with a missing value.
            if not cells or (not str(cells[0]).strip() and width > 1 and not _filled(cells)):
                self._empty_at_end += 1
                continue
            self.keep_row()
            if cells == header:
                self._repeated.append(line)
                continue
            if len(cells) != width:
                if _filled(cells[width:]):
                    raise self._too_wide(line, cells)
                if len(cells) <= last_named and self._notation.separator:
                    self._short.append(line)
                cells = [*cells, *[""] * width][:width]
            yield cells

    def _too_wide(self, line: int, cells: list[Any]) -> InputError:
        width, separator = len(self.names), self._notation.separator
        quoting = f"Put quotes round a cell that holds {separator!r}" if separator else ""
        return InputError(
            f"Line {line:,} of {self.name} has more cells than the {width} of the header in line {self.header.line}: "
            f"it goes on with {quoted(_filled(cells[width:]), 3)}. {quoting or 'Name or empty that column'}, "
            "or check separator= and header_row=."
        )

    def _warn(self, unnamed: list[int]) -> None:
        if self._short:
            warn(
                f"Line {quoted(self._short, 5)} of {self.name} has fewer cells than the header, and the last ones "
                "count as missing. Check that the file is not cut off, and that no separator is lost."
            )
        if self._repeated:
            warn(f"Line {quoted(self._repeated, 5)} of {self.name} repeats the header, and is left out.")
        if unnamed:
            warn(f"Column {quoted(unnamed)} of {self.name} has no name, and is left out. Name it to use it.")
