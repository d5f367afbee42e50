"""The one way in for tables."""

import itertools
import lzma
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from os import PathLike
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pandas as pd

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dates import shown_order
from lightning_fairmeta.tables.dialect import Dialect, ExpectedColumns, facts_of, with_facts
from lightning_fairmeta.tables.numerals import usual_decimal
from lightning_fairmeta.tables.text import open_text
from lightning_fairmeta.tables.values import normalise
from lightning_fairmeta.tables.workbooks import open_workbook

TableLike: TypeAlias = str | PathLike[str] | pd.DataFrame
_DAMAGE = (OSError, ValueError, EOFError, KeyError, BadZipFile, ParseError, zlib.error, lzma.LZMAError)


def read_table(table: TableLike, dialect: Dialect, wanted: ExpectedColumns) -> pd.DataFrame:
    """Give a DataFrame's or a file's cells. A text file's stay text, so that ``007`` is not 7."""
    if isinstance(table, pd.DataFrame):
        return next(_checked(iter([table]), dialect, wanted))
    if not isinstance(table, str | PathLike):
        raise InputError(f"A table is a path or a DataFrame, but this is a {type(table).__name__}.")
    parts = list(read_in_parts(table, dialect, wanted, rows=None))
    return parts[0] if len(parts) == 1 else with_facts(pd.concat(parts, ignore_index=True), **facts_of(parts[-1]))


def read_in_parts(
    path: str | PathLike[str], dialect: Dialect, wanted: ExpectedColumns, rows: int | None
) -> Iterator[pd.DataFrame]:
    """Read a file some rows at a time, or, with None, in parts of whatever size suits its format."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}.")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InputError(f"{path.name} is in a format that cannot be read. Save it as xlsx or CSV.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            yield from _checked(_parquet_parts(path, rows), dialect, wanted)
        else:
            yield from _checked(_grid_parts(path, dialect, wanted.names, rows), dialect, wanted)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"Reading {path.name} needs pyarrow and openpyxl: install the extra 'tables'.") from error
    except _DAMAGE as error:
        raise InputError(f"Could not read {path.name} as a table: {str(error).strip()}") from error


def _checked(parts: Iterator[pd.DataFrame], dialect: Dialect, wanted: ExpectedColumns) -> Iterator[pd.DataFrame]:
    """Check the columns, and tell every part what the earlier ones showed of the table's numbers and dates."""
    first = next(parts)
    limits.check_limit(first.shape[1], limits.COLUMNS, "columns", "Keep those that describe a row best.")
    keys = list(map(normalise, first.columns))
    counts = Counter(keys)
    if repeated := [header for header, key in zip(first.columns, keys, strict=True) if counts[key] > 1]:
        raise InputError(f"The table has more than one column named {quoted(repeated)}. Rename them.")
    usual = facts_of(first).get("usual_decimal")
    if usual is None and dialect.decimal is None:
        usual = usual_decimal(first.loc[:, list(map(wanted.is_number, keys))])
    orders = {key: facts_of(first).get("orders", {}).get(key) for key in keys if key in wanted.dates}
    for part in itertools.chain([first], parts):
        orders |= {key: shown_order(part.iloc[:, keys.index(key)]) for key, order in orders.items() if order is None}
        yield with_facts(
            part, decimal=dialect.decimal, day_first=dialect.day_first, usual_decimal=usual, orders=orders or None
        )


def with_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Make an index with a name a column like any other, as it would be in a text file."""
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    return table.reset_index(named) if named else table


def _parquet_parts(path: Path, rows: int | None) -> Iterator[pd.DataFrame]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        start = 0
        for batch in file.iter_batches(rows) if rows and file.metadata.num_rows else [file.read()]:
            part = with_index_as_columns(batch.to_pandas())
            yield part.set_axis(pd.RangeIndex(start, start := start + len(part))) if rows else part


def _grid_parts(path: Path, dialect: Dialect, wanted: Collection[str], rows: int | None) -> Iterator[pd.DataFrame]:
    opener = open_workbook if path.suffix.lower() in (".xlsx", ".xlsm") else open_text
    with opener(path, dialect, wanted) as grid:
        if grid is None:
            where = "" if dialect.header_row is None else f" at header_row={dialect.header_row}"
            raise InputError(f"{path.name} is empty{where}.")
        if grid.header.title and dialect.header_row is None:
            warn(
                f"The header of {path.name} is in line {grid.header.line}, and the text above it is left out: "
                f"{quoted(grid.header.title, 2)}. Give header_row={grid.header.line} to confirm that."
            )
        yield from grid.parts(rows)
