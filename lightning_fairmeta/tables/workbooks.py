"""Excel's xlsx files."""

import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pandas as pd

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, ExpectedColumns, Notation, Table
from lightning_fairmeta.tables.grid import HEAD, Grid, Header, Line, empty_file, filled, find_header

_MERGED = re.compile(rb'mergeCell ref="([A-Z0-9:]+)"')
_BARE_FORMULA = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>')


def read_workbook(path: Path, dialect: Dialect, wanted: ExpectedColumns, rows: int | None) -> Iterator[Table]:
    """Yield the table of the one sheet that has the wanted columns."""
    from openpyxl import load_workbook

    with ZipFile(path) as archive:
        limits.check_expansion(path.name, path.stat().st_size, sum(part.file_size for part in archive.infolist()))
    # These are about styles and extensions, which hold no data. catch_warnings would not be safe among threads.
    warnings.filterwarnings("ignore", ".*(default style|no stylesheet|extension is not supported)", module="openpyxl")
    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        sheet, header = _find_sheet(book, path.name, dialect, wanted.names)
        grid = Grid(path.name, header, Notation(sheet=sheet.title), dialect, wanted.keeps_empty_rows)
        lines = _unmerged(_lines(sheet, header.line + 1), _merged_ranges(sheet, path.name))
        yield from grid.tables(_frames(_rows(lines, grid), len(grid.names), rows))


def _find_sheet(book: Any, name: str, dialect: Dialect, wanted: Collection[str]) -> tuple[Any, Header]:
    """Return the sheet that holds the table, and its header. Refuses a choice between several."""
    if dialect.sheet is None:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    else:
        sheets = [sheet for sheet in book.worksheets if normalise(sheet.title) == normalise(dialect.sheet)]
        if not sheets:
            raise InputError(f"{name} has no sheet={dialect.sheet!r}. Its sheets are {quoted(book.sheetnames)}.")
    headers = {}
    for sheet in sheets:
        head = list(itertools.islice(_lines(sheet), HEAD + (dialect.header_row or 0)))
        header = find_header(head, wanted, dialect.header_row)
        if header:
            headers[sheet] = header
    if not headers:
        raise empty_file(name, dialect)
    most = max(header.matches for header in headers.values())
    # A sheet that lacks some columns may still be the one meant: rows to score have no label.
    enough = min(most, max(2, most / 2))
    candidates = [sheet for sheet, header in headers.items() if header.matches >= enough]
    if len(candidates) > 1:
        raise InputError(
            f"The table in {name} may be on the sheets {quoted(sheet.title for sheet in candidates)}. "
            "Name one with sheet=, or join them."
        )
    return candidates[0], headers[candidates[0]]


def _lines(sheet: Any, first: int = 1) -> Iterator[Line]:
    # Some programs declare a size that is smaller than the sheet.
    sheet.reset_dimensions()
    for number, cells in enumerate(sheet.iter_rows(min_row=first, values_only=True), first):
        yield Line(number, ["" if cell is None else cell for cell in cells])


def _merged_ranges(sheet: Any, name: str) -> list[tuple[int, int, int, int]]:
    """Return each merged range's left, top, right and bottom, and refuse a formula that was never worked out.

    openpyxl shows neither when it reads row by row, and both would pass for missing values.
    """
    from openpyxl.utils import range_boundaries

    ranges = []
    rest = b""
    with sheet._get_source() as source:  # noqa: SLF001 (openpyxl)
        for block in itertools.chain(iter(lambda: source.read(2**20), b""), [b"row>"]):
            whole_rows, _, rest = (rest + block).rpartition(b"row>")
            formula = _BARE_FORMULA.search(whole_rows) if b"f>" in whole_rows else None
            if formula:
                raise InputError(
                    f"Cell {formula[1].decode()} of {name} holds a formula without its result. "
                    "Open the file in a spreadsheet and save it again."
                )
            ranges += [range_boundaries(found.decode()) for found in _MERGED.findall(whole_rows)]
    return ranges


def _unmerged(lines: Iterable[Line], ranges: list[tuple[int, int, int, int]]) -> Iterator[Line]:
    """Give every row of a merged cell its value."""
    starts: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for left, top, _, bottom in ranges:
        starts[top].append((left - 1, bottom))
    running: dict[int, tuple[Any, int]] = {}
    for number, cells in lines:
        running = {place: (value, bottom) for place, (value, bottom) in running.items() if number <= bottom}
        for place, (value, _) in running.items():
            cells += [""] * (place + 1 - len(cells))
            cells[place] = value
        running |= {place: (cells[place], bottom) for place, bottom in starts.get(number, ()) if place < len(cells)}
        yield Line(number, cells)


def _rows(lines: Iterable[Line], grid: Grid) -> Iterator[list[Any]]:
    """Yield the lines that are rows, each as wide as the header. A sheet ends at its last filled cell."""
    width = len(grid.names)
    empty_rows = 0
    for number, cells in lines:
        if filled(cells[width:]):
            raise grid.too_wide(number, cells[width:])
        row = cells[:width] + [""] * (width - len(cells))
        if not grid.is_row(number, row if cells else []):
            continue
        if filled(row):
            yield from itertools.repeat([""] * width, empty_rows)
            yield row
            empty_rows = 0
        else:
            empty_rows += 1


def _frames(rows: Iterator[list[Any]], width: int, size: int | None) -> Iterator[pd.DataFrame]:
    """Yield one frame or more, of so many rows each."""
    batch = list(itertools.islice(rows, size))
    while True:
        yield pd.DataFrame(batch, columns=range(width), dtype=object)
        batch = list(itertools.islice(rows, size))
        if not batch:
            return
