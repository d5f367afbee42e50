"""Whether a column holds numbers, dates or categories, and its values as numbers."""

import re
from typing import Literal

import numpy as np
import pandas as pd
from pandas.api import types

from lightning_fairmeta.data.values import MISSING, code_column, normalise
from lightning_fairmeta.errors import InputError, listing

Kind = Literal["number", "category", "date"]
KINDS = ("number", "category", "date")

# Among words these can be values of their own, but not among numbers.
_NO_NUMBER = MISSING | {"none", "-", "--", ".", "missing", "unknown"}
_CODE = re.compile(r"0\d+")
_AMOUNT = re.compile(r"[-+(\u2212]?[$€£]? ?[-+\u2212]?\d[\d.,' ]*[-%$€£)]?")
_TIME = r"([ t]\d{1,2}:\d\d.*)?"
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d" + _TIME)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{{4}})|(19|20)\d\d[-/]\d\d|\d\d?[-/](19|20)\d\d"
    rf"|(\d\d?\.?[- ])?{_MONTH}[- ](\d\d?,? )?(\d\d|\d{{4}})),?{_TIME}"
)
_SAMPLE = 10_000


def detect_kind(column: pd.Series) -> Kind:
    """Tell a column's kind, and refuse one that is ambiguous."""
    if types.is_datetime64_any_dtype(column):
        return "date"
    if isinstance(column.dtype, pd.CategoricalDtype) or types.is_bool_dtype(column):
        return "category"
    if types.is_numeric_dtype(column):
        return "number"
    present = column.dropna()
    coded = code_column(present.iloc[:: max(1, len(present) // _SAMPLE)], _NO_NUMBER)
    if not coded.keys:
        return "number"
    keys = pd.Series(coded.keys, dtype=object)
    shares = np.bincount(coded.codes[coded.codes >= 0]) / (coded.codes >= 0).sum()

    def share_like(pattern: re.Pattern[str]) -> float:
        return float(shares[[pattern.fullmatch(key) is not None for key in coded.keys]].sum())

    if share_like(_ISO_DATE) > 0.9:
        return "date"
    if share_like(_DATE) > 0.5:
        raise InputError(
            f"Column {column.name!r} holds dates such as {listing(coded.names, 2)}. Write them as YYYY-MM-DD to use "
            f"them as days, leave them out with drop=, or give kinds={{{column.name!r}: 'category'}}."
        )
    numeric = pd.to_numeric(keys, errors="coerce").notna().to_numpy()
    if share_like(_CODE) > 0:
        return "category"
    # A column of numbers with a few stray words counts as numbers, so that reading it names those words.
    mostly_numbers = shares[numeric].sum() > 0.5 and numeric.sum() > 10
    return "number" if numeric.all() or mostly_numbers or share_like(_AMOUNT) > 0.9 else "category"


def as_numbers(column: pd.Series, kind: Kind) -> np.ndarray:
    """Give a column as floats, NaN where missing. A date counts the days since 1970."""
    if kind == "number" and types.is_numeric_dtype(column):
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
    else:
        codes, spellings = pd.factorize(column)
        values = pd.Series(np.asarray(spellings, dtype=object), dtype=object)
        parsed = _parse(values, kind)
        if wrong := [value for value in values[np.isnan(parsed)] if normalise(value) not in _NO_NUMBER]:
            raise InputError(
                f"Column {column.name!r} holds {kind}s, but also {listing(wrong, 3)}. Mend or empty those cells, "
                f"or train with kinds={{{column.name!r}: 'category'}} or with the column in drop=."
            )
        numbers = np.append(parsed, np.nan)[codes]
    if (endless := np.abs(numbers) > 1e150).any():
        raise InputError(
            f"Column {column.name!r} holds {numbers[endless][0]}, for one at index "
            f"{listing(column.index[endless][:1])}. Mend or empty such cells."
        )
    return numbers


def _parse(values: pd.Series, kind: Kind) -> np.ndarray:
    if kind == "number":
        return pd.to_numeric(values, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    moments = pd.to_datetime(values.astype(str).str.strip(), format="ISO8601", errors="coerce", utc=True)
    return ((moments - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(dtype=float, na_value=np.nan)
