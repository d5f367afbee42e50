"""From the lines of a text file or a sheet to the table under its header."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.tables.dialect import with_facts
from lightning_fairmeta.tables.values import normalise

HEAD = 100
"""The header is looked for in so many lines."""
Record = tuple[int, list[Any]]
"""A line's number, from 1, and its cells."""

_CELLS_AT_ONCE, _LEAST_ROWS_AT_ONCE = 1_000_000, 500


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


@dataclass
class Grid:
    """The lines below a header. Empty ones are passed over, and all else that is left out or filled in is said.

    Attributes:
        facts: How the file is written. Only a text file has a ``separator``.
    """

    name: str
    header: Header
    records: Iterator[Record]
    facts: dict[str, Any]
    _empty: int = 0
    _short: list[int] = field(default_factory=list)
    _repeated: list[int] = field(default_factory=list)

    def parts(self, rows: int | None) -> Iterator[pd.DataFrame]:
        """Give the table some rows at a time, and at least one part."""
        names = [str(cell).strip() for cell in self.header.cells]
        named, unnamed = [place for place, name in enumerate(names) if name], set()
        lines, start, size = self._rows(), 0, rows or max(_LEAST_ROWS_AT_ONCE, _CELLS_AT_ONCE // len(names))
        while (batch := list(itertools.islice(lines, size))) or not start:
            cells = pd.DataFrame(batch, columns=range(len(names)), dtype=str if "separator" in self.facts else object)
            unnamed |= {place + 1 for place, name in enumerate(names) if not name and _filled(cells[place].unique())}
            part = cells[named].set_axis([names[place] for place in named], axis=1)
            part.index += start
            yield with_facts(part, **self.facts, header_row=self.header.line, empty_rows=self._empty)
            start += max(1, len(batch))
        self._warn(sorted(unnamed))

    def _rows(self) -> Iterator[list[Any]]:
        header, width, empty = self.header.cells, len(self.header.cells), 0
        last_named = max(place for place, cell in enumerate(header) if _filled([cell]))
        for line, cells in self.records:
            # In a table of one column, an empty cell is a row with a missing value.
            if not cells or (not str(cells[0]).strip() and width > 1 and not _filled(cells)):
                empty += 1
                continue
            if empty:
                self._empty, empty = self._empty + empty, 0
            if cells == header:
                self._repeated.append(line)
                continue
            if len(cells) != width:
                if _filled(cells[width:]):
                    raise self._too_wide(line, cells)
                if len(cells) <= last_named and "separator" in self.facts:
                    self._short.append(line)
                cells = [*cells, *[""] * width][:width]
            yield cells

    def _too_wide(self, line: int, cells: list[Any]) -> InputError:
        width = len(self.header.cells)
        quoting = f"Put quotes round a cell that holds {self.facts['separator']!r}" if "separator" in self.facts else ""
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
