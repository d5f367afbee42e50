"""Excel's xlsx files."""

import itertools
import warnings
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lightning_fairmeta.data.dialect import Dialect
from lightning_fairmeta.data.files.grid import HEAD, Grid, Record, find_header
from lightning_fairmeta.data.values import normalise
from lightning_fairmeta.errors import InputError, listing


def _records(sheet: Any, before: int = 0) -> Iterator[Record]:
    # Some programs declare a size that is smaller than the sheet.
    sheet.reset_dimensions()
    for line, cells in enumerate(sheet.iter_rows(min_row=before + 1, values_only=True), before + 1):
        yield line, ["" if cell is None else cell for cell in cells]


def _check_formulas(path: Path, sheet: Any, head: list[Record]) -> None:
    """Refuse formulas that were never worked out, which would all read as missing."""
    from openpyxl import load_workbook

    with closing(load_workbook(path, read_only=True)) as book:
        for (line, written), stored in zip(
            _records(book[sheet.title]), sheet.iter_rows(max_row=len(head)), strict=False
        ):
            for formula, cell in zip(written, stored, strict=False):
                if formula != "" and cell.value is None and cell.data_type == "n":
                    raise InputError(
                        f"Line {line} of {path.name} holds the formula {formula!r} without its result. "
                        "Open the file in a spreadsheet and save it again."
                    )


@contextmanager
def open_workbook(path: Path, dialect: Dialect, wanted: Collection[str]) -> Iterator[Grid | None]:
    """Open the one sheet that has the wanted columns, at its header; None where all sheets are empty."""
    from openpyxl import load_workbook

    with warnings.catch_warnings():
        # They are about styles and extensions, which hold no data.
        warnings.filterwarnings("ignore", module="openpyxl")
        book = load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        if dialect.sheet is None:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        elif not (sheets := [sheet for sheet in book.worksheets if normalise(sheet.title) == normalise(dialect.sheet)]):
            raise InputError(f"{path.name} has no sheet={dialect.sheet!r}. Its sheets are {listing(book.sheetnames)}.")
        heads = {sheet: list(itertools.islice(_records(sheet), HEAD + (dialect.header_row or 0))) for sheet in sheets}
        headers = {sheet: own for sheet in sheets if (own := find_header(heads[sheet], wanted, dialect.header_row))}
        if not headers:
            yield None
            return
        most = max(header.matches for header in headers.values())
        sheet, *rivals = [sheet for sheet, header in headers.items() if header.matches == most]
        if rivals:
            raise InputError(
                f"The table in {path.name} may be on the sheets {listing(own.title for own in [sheet, *rivals])}. "
                "Name one with sheet=, or join them."
            )
        _check_formulas(path, sheet, heads[sheet])
        yield Grid(path.name, headers[sheet], _records(sheet, headers[sheet].line), {"sheet": sheet.title})
