"""The one way in for tables."""

import csv
import io
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from lightning_fairmeta.data.values import normalise
from lightning_fairmeta.errors import InputError, listing

TableLike: TypeAlias = str | PathLike[str] | pd.DataFrame


def read_table(table: TableLike) -> pd.DataFrame:
    """Give a DataFrame as it is, or read a file. A text file's cells stay text, so that ``007`` is not 7."""
    if not isinstance(table, str | PathLike | pd.DataFrame):
        raise InputError(f"A table is a path or a DataFrame, but this is a {type(table).__name__}.")
    frame = table if isinstance(table, pd.DataFrame) else _read_file(Path(table).expanduser())
    counts = Counter(normalise(header) for header in frame.columns)
    if repeated := [header for header in frame.columns if counts[normalise(header)] > 1]:
        raise InputError(f"The table has more than one column of the same name: {listing(repeated)}. Rename them.")
    return frame


def _read_file(path: Path) -> pd.DataFrame:
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return pd.read_parquet(path)
        if path.suffix.lower() == ".xlsx":
            cells = pd.read_excel(path, header=None, dtype=object, keep_default_na=False)
        else:
            cells = pd.read_csv(path, sep=_separator(path), header=None, dtype=str, na_filter=False)
    except ImportError as error:
        raise InputError(f"Reading {path.name} needs the extra 'tables' (pyarrow and openpyxl).") from error
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Could not read {path.name} as a table: {str(error).strip()}") from error
    return cells.iloc[1:].set_axis([str(cell).strip() for cell in cells.iloc[0]], axis=1).reset_index(drop=True)


def _separator(path: Path) -> str:
    header = pd.read_csv(path, sep="\0", header=None, dtype=str, nrows=1, quoting=csv.QUOTE_NONE).iloc[0, 0]
    return max(",;\t|", key=lambda separator: len(next(csv.reader(io.StringIO(str(header)), delimiter=separator))))
