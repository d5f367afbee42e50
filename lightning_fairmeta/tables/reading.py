"""The one way in for tables."""

import itertools
import lzma
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pandas as pd
import pyarrow as pa

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import InputError, OutOfMemoryError
from lightning_fairmeta.tables import formats, limits
from lightning_fairmeta.tables.dates import shown_order
from lightning_fairmeta.tables.dialect import Dialect, ExpectedColumns, Table
from lightning_fairmeta.tables.missing import without_codes
from lightning_fairmeta.tables.numerals import usual_decimal
from lightning_fairmeta.tables.streams import OPENERS
from lightning_fairmeta.tables.text import read_text
from lightning_fairmeta.tables.workbooks import read_workbook


@runtime_checkable
class ArrowTable(Protocol):
    """A table of pyarrow or polars, or of any library that exchanges tables with those."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


TableLike: TypeAlias = (
    str | PathLike[str] | pd.DataFrame | ArrowTable | pd.Series | Mapping[Any, Any] | list[dict[Any, Any]]
)
_DAMAGE = (OSError, ValueError, EOFError, KeyError, BadZipFile, ParseError, zlib.error, lzma.LZMAError, struct.error)
_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".sav", ".sas7bdat", ".rds", ".rdata", ".pkl")


def read_table(table: TableLike, dialect: Dialect, wanted: ExpectedColumns) -> Table:
    """Return a table's cells, and how they are written."""
    if isinstance(table, str | PathLike):
        (whole,) = _read_file(table, dialect, wanted, rows=None)
        return whole
    return next(_checked(iter([Table(_as_frame(table, wanted))]), dialect, wanted))


def _as_frame(table: Any, wanted: ExpectedColumns) -> pd.DataFrame:
    """Convert a table in memory. A Series, or a mapping of single values, is one row."""
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, pd.Series):
        is_column = isinstance(table.name, str) and normalise(table.name) in wanted.names
        return table.to_frame() if is_column else pd.DataFrame([table])
    try:
        if isinstance(table, ArrowTable):
            return formats.from_arrow(table)
        if isinstance(table, Mapping):
            is_row = not any(map(pd.api.types.is_list_like, table.values()))
            return formats.from_records([table]) if is_row else pd.DataFrame(dict(table))
    except (ValueError, pa.ArrowException) as error:
        raise InputError(f"This {type(table).__name__} is no table of named columns: {error}.") from error
    if isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
        return formats.from_records(table)
    way_out = " Call its collect() first." if hasattr(table, "collect") else ""
    raise InputError(
        "Give a path, a table of pandas, polars or pyarrow, or dicts from column to value. "
        f"This is a {type(table).__name__}.{way_out}"
    )


def stream_table(table: TableLike, dialect: Dialect, wanted: ExpectedColumns, rows: int) -> Iterator[Table]:
    """Yield a file, or a table in memory, so many rows at a time."""
    if isinstance(table, str | PathLike):
        return _read_file(table, dialect, wanted, rows)
    return _cut(read_table(table, dialect, wanted), rows)


def _read_file(
    path: str | PathLike[str], dialect: Dialect, wanted: ExpectedColumns, rows: int | None
) -> Iterator[Table]:
    """Read a file so many rows at a time, or with None all at once."""
    path = Path(path).expanduser()
    if not path.is_file() and not path.is_dir():
        raise InputError(f"There is no file {str(path)!r}.")
    try:
        yield from _checked(_parts(path, dialect, wanted, rows), dialect, wanted)
    except InputError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"reading {path.name}") from error
    except ImportError as error:
        raise InputError(f"Reading {path.name} needs {error.name}: install the extra 'tables'.") from error
    except (*_DAMAGE, pa.ArrowException) as error:
        kind = "a folder of Parquet parts" if path.is_dir() else "a table"
        raise InputError(f"Could not read {path.name} as {kind}: {str(error).strip()}") from error


def _parts(path: Path, dialect: Dialect, wanted: ExpectedColumns, rows: int | None) -> Iterator[Table]:
    """Choose the reader by the file's ending."""
    ending = path.suffix.lower()
    if path.is_dir() or ending in (".parquet", ".pq"):
        return _numbered(formats.read_parquet(path, rows), rows)
    if ending in (".feather", ".arrow", ".ipc"):
        return _numbered([formats.read_feather(path)], rows)
    if ending == ".dta":
        return _numbered([formats.read_stata(path)], rows)
    unpacked_ending = Path(path.stem).suffix.lower() if ending in OPENERS else ending
    if unpacked_ending in (".jsonl", ".ndjson", ".json"):
        return _numbered([formats.read_json(path, dialect.encoding)], rows)
    if ending in _UNREADABLE:
        raise InputError(f"{path.name} is in a format that cannot be read. Save it as xlsx or CSV.")
    if ending in (".xlsx", ".xlsm"):
        return read_workbook(path, dialect, wanted, rows)
    return read_text(path, dialect, wanted, rows)


def _numbered(frames: Iterable[pd.DataFrame], rows: int | None) -> Iterator[Table]:
    """Cut frames into parts whose index counts the rows. A whole table keeps its own."""
    if rows is None:
        yield from map(Table, frames)
        return
    start = 0
    for frame in frames:
        frame.index = pd.RangeIndex(start, start + len(frame))
        start += len(frame)
        yield from _cut(Table(frame), rows)


def _cut(table: Table, rows: int) -> Iterator[Table]:
    """Cut a table into one part or more."""
    for first in range(0, max(1, len(table.cells)), rows):
        yield Table(table.cells.iloc[first : first + rows], table.notation)


def _tidied(part: Table, dialect: Dialect, wanted: ExpectedColumns) -> Table:
    """Return a part with one column of each name, text in place of bytes, and no codes for a missing value."""
    limits.check_columns(part.cells.shape[1])
    cells = _without_repeats(part.cells, wanted)
    cells = formats.with_text_for_bytes(cells, dialect.encoding, wanted)
    missing = {header: codes for header in cells.columns if (codes := wanted.missing.get(normalise(header)))}
    return Table(without_codes(cells, missing), part.notation)


def _without_repeats(cells: pd.DataFrame, wanted: ExpectedColumns) -> pd.DataFrame:
    """Keep the first column of each name. Refuses a choice between different cells that matter."""
    firsts: dict[str, int] = {}
    for place, header in enumerate(cells.columns):
        key = normalise(header)
        first = firsts.setdefault(key, place)
        if first != place and wanted.is_used(key) and not cells.iloc[:, first].equals(cells.iloc[:, place]):
            way_out = "Rename one" if wanted.dropped is None else "Rename one, or leave both out with drop="
            raise InputError(f"The table has more than one column named {header!r}, and they differ. {way_out}.")
    return cells if len(firsts) == cells.shape[1] else cells.iloc[:, list(firsts.values())]


def _checked(parts: Iterator[Table], dialect: Dialect, wanted: ExpectedColumns) -> Iterator[Table]:
    """Check the columns, and tell every part what the earlier ones showed of the table's numbers and dates."""
    parts = map(partial(_tidied, dialect=dialect, wanted=wanted), parts)
    first = next(parts)
    keys = list(map(normalise, first.cells.columns))
    is_number = list(map(wanted.is_number, keys))
    usual = None if dialect.decimal else usual_decimal(first.cells.loc[:, is_number])
    orders: dict[str, bool | None] = dict.fromkeys(key for key in keys if key in wanted.dates)

    def noted(part: Table) -> Table:
        for key, order in orders.items():
            if order is None:
                orders[key] = shown_order(part.cells.iloc[:, keys.index(key)])
        notation = replace(
            part.notation,
            decimal=dialect.decimal,
            day_first=dialect.day_first,
            usual_decimal=usual,
            orders=dict(orders),
        )
        return Table(part.cells, notation)

    return map(noted, itertools.chain(iter([first]), parts))
