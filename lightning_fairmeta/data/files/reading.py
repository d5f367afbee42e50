"""The one way in for tables."""

import lzma
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pandas as pd

from lightning_fairmeta.data import limits
from lightning_fairmeta.data.dialect import Dialect, facts_of, with_facts
from lightning_fairmeta.data.files.text import open_text
from lightning_fairmeta.data.files.workbooks import open_workbook
from lightning_fairmeta.data.numerals import usual_decimal
from lightning_fairmeta.data.values import normalise
from lightning_fairmeta.errors import InputError, listing, notify

TableLike: TypeAlias = str | PathLike[str] | pd.DataFrame
_DAMAGE = (OSError, ValueError, EOFError, KeyError, BadZipFile, ParseError, zlib.error, lzma.LZMAError)


def read_table(table: TableLike, dialect: Dialect, wanted: Iterable[Any]) -> pd.DataFrame:
    """Give a DataFrame's or a file's cells. A text file's stay text, so that ``007`` is not 7.

    ``wanted`` are names of columns, by which the header and the sheet are found.
    """
    if isinstance(table, pd.DataFrame):
        return next(_checked(iter([table]), dialect))
    if not isinstance(table, str | PathLike):
        raise InputError(f"A table is a path or a DataFrame, but this is a {type(table).__name__}.")
    parts = list(read_in_parts(table, dialect, wanted, rows=None))
    return parts[0] if len(parts) == 1 else with_facts(pd.concat(parts, ignore_index=True), **facts_of(parts[-1]))


def read_in_parts(
    path: str | PathLike[str], dialect: Dialect, wanted: Iterable[Any], rows: int | None
) -> Iterator[pd.DataFrame]:
    """Read a file some rows at a time, or, with None, in parts of whatever size suits its format."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}.")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InputError(f"{path.name} is in a format that cannot be read. Save it as xlsx or CSV.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            yield from _checked(_parquet_parts(path, rows), dialect)
        else:
            yield from _checked(_grid_parts(path, dialect, set(map(normalise, wanted)), rows), dialect)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"Reading {path.name} needs pyarrow and openpyxl: install the extra 'tables'.") from error
    except _DAMAGE as error:
        raise InputError(f"Could not read {path.name} as a table: {str(error).strip()}") from error


def _checked(parts: Iterator[pd.DataFrame], dialect: Dialect) -> Iterator[pd.DataFrame]:
    """Check the columns, and tell every part how the table writes its numbers and dates."""
    facts: dict[str, Any] = {}
    for part in parts:
        if not facts:
            limits.check_limit(part.shape[1], limits.COLUMNS, "columns", "Keep those that describe a row best.")
            counts = Counter(map(normalise, part.columns))
            if repeated := [header for header in part.columns if counts[normalise(header)] > 1]:
                raise InputError(f"The table has more than one column named {listing(repeated)}. Rename them.")
            usual = facts_of(part).get("usual_decimal") or usual_decimal(part)
            facts = {"decimal": dialect.decimal, "day_first": dialect.day_first, "usual_decimal": usual}
        yield with_facts(part, **facts)


def _parquet_parts(path: Path, rows: int | None) -> Iterator[pd.DataFrame]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        if rows is None or not file.metadata.num_rows:
            yield file.read().to_pandas()
            return
        start = 0
        for batch in file.iter_batches(rows):
            yield batch.to_pandas().set_axis(pd.RangeIndex(start, start := start + len(batch)))


def _grid_parts(path: Path, dialect: Dialect, wanted: set[str], rows: int | None) -> Iterator[pd.DataFrame]:
    opener = open_workbook if path.suffix.lower() in (".xlsx", ".xlsm") else open_text
    with opener(path, dialect, wanted) as grid:
        if grid is None:
            where = "" if dialect.header_row is None else f" at header_row={dialect.header_row}"
            raise InputError(f"{path.name} is empty{where}.")
        if grid.header.title and dialect.header_row is None:
            notify(
                f"The header of {path.name} is in line {grid.header.line}, and the text above it is left out: "
                f"{listing(grid.header.title, 2)}. Give header_row={grid.header.line} to confirm that."
            )
        yield from grid.parts(rows)
