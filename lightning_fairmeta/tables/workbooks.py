"""Excel's xlsx files."""

import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pandas as pd

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.processes import GLOBAL_SETTINGS
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, Notation, Table
from lightning_fairmeta.tables.grid import HEAD, Grid, Record, empty_file, find_header

_MERGED = re.compile(rb'mergeCell ref="([A-Z0-9:]+)"')
_BARE_FORMULA = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>')


def _records(sheet: Any, before: int = 0) -> Iterator[Record]:
    # Some programs declare a size that is smaller than the sheet.
    sheet.reset_dimensions()
    for line, cells in enumerate(sheet.iter_rows(min_row=before + 1, values_only=True), before + 1):
        yield line, ["" if cell is None else cell for cell in cells]


def _merged_ranges(sheet: Any, name: str) -> list[tuple[int, int, int, int]]:
    """Give each range's left, top, right and bottom, and refuse a formula that was never worked out.

    openpyxl shows neither when it reads row by row, and both would pass for missing values.
    """
    from openpyxl.utils import range_boundaries

    ranges, rest = [], b""
    with sheet._get_source() as source:  # noqa: SLF001 (openpyxl)
        for block in itertools.chain(iter(lambda: source.read(2**20), b""), [b"row>"]):
            whole, _, rest = (rest + block).rpartition(b"row>")
            if b"f>" in whole and (formula := _BARE_FORMULA.search(whole)):
                raise InputError(
                    f"Cell {formula[1].decode()} of {name} holds a formula without its result. "
                    "Open the file in a spreadsheet and save it again."
                )
            ranges += [range_boundaries(found.decode()) for found in _MERGED.findall(whole)]
    return ranges


def _unmerged(records: Iterator[Record], ranges: list[tuple[int, int, int, int]]) -> Iterator[Record]:
    """Give every row of a merged cell its value."""
    starts: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for left, top, _, bottom in ranges:
        starts[top].append((left - 1, bottom))
    running: dict[int, tuple[Any, int]] = {}
    for line, cells in records:
        running = {place: merged for place, merged in running.items() if line <= merged[1]}
        for place, (value, _) in running.items():
            cells += [""] * (place + 1 - len(cells))
            cells[place] = value
        running |= {place: (cells[place], bottom) for place, bottom in starts.get(line, ()) if place < len(cells)}
        yield line, cells


def read_workbook(path: Path, dialect: Dialect, wanted: Collection[str], rows: int | None) -> Iterator[Table]:
    """Give the table of the one sheet that has the wanted columns."""
    from openpyxl import load_workbook

    with ZipFile(path) as archive:
        limits.check_expansion(path.name, path.stat().st_size, sum(part.file_size for part in archive.infolist()))
    with GLOBAL_SETTINGS, warnings.catch_warnings():
        # They are about styles and extensions, which hold no data.
        warnings.filterwarnings("ignore", module="openpyxl")
        book = load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        if dialect.sheet is None:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        elif not (sheets := [sheet for sheet in book.worksheets if normalise(sheet.title) == normalise(dialect.sheet)]):
            raise InputError(f"{path.name} has no sheet={dialect.sheet!r}. Its sheets are {quoted(book.sheetnames)}.")
        heads = {sheet: list(itertools.islice(_records(sheet), HEAD + (dialect.header_row or 0))) for sheet in sheets}
        headers = {
            sheet: header for sheet in sheets if (header := find_header(heads[sheet], wanted, dialect.header_row))
        }
        if not headers:
            raise empty_file(path.name, dialect)
        most = max(header.matches for header in headers.values())
        # A sheet that lacks some columns may still be the one meant: rows to score have no label.
        enough = min(most, max(2, most / 2))
        sheet, *rivals = [sheet for sheet, header in headers.items() if header.matches >= enough]
        if rivals:
            raise InputError(
                f"The table in {path.name} may be on the sheets {quoted(found.title for found in [sheet, *rivals])}. "
                "Name one with sheet=, or join them."
            )
        records = _unmerged(_records(sheet, headers[sheet].line), _merged_ranges(sheet, path.name))
        grid = Grid(path.name, headers[sheet], Notation(sheet=sheet.title), dialect)
        lines = grid.rows(records)
        batches = itertools.chain(
            [list(itertools.islice(lines, rows))], iter(lambda: list(itertools.islice(lines, rows)), [])
        )
        yield from grid.tables(pd.DataFrame(batch, columns=range(len(grid.names)), dtype=object) for batch in batches)
