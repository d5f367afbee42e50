"""The one way in for tables."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TypeAlias
from zipfile import BadZipFile

import pandas as pd

from lightning_fairmeta.data.values import normalise
from lightning_fairmeta.errors import InputError, listing

TableLike: TypeAlias = str | PathLike[str] | pd.DataFrame
FROM_TEXT = "from_text"
"""In the ``attrs`` of a table whose cells were read as text, whatever they stand for."""


def read_table(table: TableLike) -> pd.DataFrame:
    """Give a DataFrame as it is, or read a file. A text file's cells stay text, so that ``007`` is not 7."""
    if isinstance(table, pd.DataFrame):
        return _checked(table)
    if not isinstance(table, str | PathLike):
        raise InputError(f"A table is a path or a DataFrame, but this is a {type(table).__name__}.")
    (whole,) = read_in_parts(table, None)
    return whole


def read_in_parts(path: str | PathLike[str], rows: int | None) -> Iterator[pd.DataFrame]:
    """Read a file some rows at a time, or, with None, as one part. An xlsx file is always one part."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            yield from map(_checked, _parquet_parts(path, rows))
        else:
            yield from map(_checked, _under_header(_cells(path, rows)))
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"Reading {path.name} needs the extra 'tables' (pyarrow and openpyxl).") from error
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"Could not read {path.name} as a table: {str(error).strip()}") from error


def _checked(frame: pd.DataFrame) -> pd.DataFrame:
    counts = Counter(normalise(header) for header in frame.columns)
    if repeated := [header for header in frame.columns if counts[normalise(header)] > 1]:
        raise InputError(f"The table has more than one column of the same name: {listing(repeated)}. Rename them.")
    return frame


def _parquet_parts(path: Path, rows: int | None) -> Iterator[pd.DataFrame]:
    from pyarrow.parquet import ParquetFile

    if rows is None:
        yield pd.read_parquet(path)
    else:
        with ParquetFile(path) as file:
            yield from (batch.to_pandas() for batch in file.iter_batches(rows))


def _cells(path: Path, rows: int | None) -> Iterator[pd.DataFrame]:
    if path.suffix.lower() == ".xlsx":
        yield pd.read_excel(path, header=None, dtype=object, keep_default_na=False)
        return
    with pd.read_csv(
        path, sep=_separator(path), header=None, dtype=str, na_filter=False, iterator=True, chunksize=rows
    ) as parts:
        yield from parts if rows else [parts.read()]


def _under_header(parts: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    first = next(parts)
    if first.empty:
        raise ValueError("it is empty")
    header = [str(cell).strip() for cell in first.iloc[0]]
    for part in itertools.chain([first.iloc[1:]], parts):
        table = part.set_axis(header, axis=1).set_axis(part.index - 1)
        table.attrs[FROM_TEXT] = True
        yield table


def _separator(path: Path) -> str:
    header = pd.read_csv(path, sep="\0", header=None, dtype=str, nrows=1, quoting=csv.QUOTE_NONE).iloc[0, 0]
    return max(",;\t|", key=lambda separator: len(next(csv.reader(io.StringIO(str(header)), delimiter=separator))))
