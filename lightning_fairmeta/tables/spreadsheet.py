"""Writing CSV that a spreadsheet shows as it is."""

import csv
import io
from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value


def _cells(column: pd.Series) -> pa.Array:
    if column.dtype == float:
        texts = pc.cast(pa.array(column, from_pandas=True), pa.string())
        return pc.if_else(
            pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-")), pc.binary_join_element_wise(texts, ".0", ""), texts
        )
    codes, values = pd.factorize(column)
    return pa.array([_line([value, ""])[:-2] for value in values], pa.string()).take(pa.array(codes, mask=codes < 0))


def _line(values: Iterable[Any]) -> str:
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerow(map(_as_text, values))
    return buffer.getvalue()


def as_csv(table: pd.DataFrame, header: bool = True) -> bytes:
    """Give a table as UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    lines = pc.binary_join_element_wise(*(_cells(table[name]) for name in table), ",", null_handling="replace")
    return "\n".join([*[_line(table.columns)[:-1]] * header, *lines.to_pylist(), ""]).encode()
