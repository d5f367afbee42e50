"""Whether a column holds numbers, dates or categories, and its values as numbers."""

import re
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from lightning_fairmeta.core.codebook import MAYBE_MISSING, MISSING, code_column, factorize, normalise, sampled
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.tables.dates import CLOCK, DATE, YEAR_LAST, parse_dates
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.numerals import NUMERAL, parse_numbers, plain_numbers

Kind = Literal["number", "category", "date"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_NO_NUMBER = MISSING | MAYBE_MISSING
_CODE = re.compile(r"0\d+")
_NUMBER = re.compile(rf"{NUMERAL.pattern}|[-+]?inf(inity)?")
_CODE_OR_MONTH = r"^(0\d|1[0-2]\.(19|20)\d\d$)"
_CURRENCY = r"[$€£¥₹]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|brl|pln|sek|nok|dkk|czk|r\$|rs\.?|kr\.?"
# With # for each number. Ranges, ordinals, quarters and the 5a of a school class are names.
_AMOUNT = re.compile(rf"""(({_CURRENCY}|[<>~]) ?)?#(?! to |(st|nd|rd|th|a|b)\b| ?q#)( ?([^\W\d]|[°'"]).*|/[a-z]+)?""")
_FEW_VALUES = 10
# Fewer times of day than this, such as the starts of shifts, serve as categories.
_SLOTS_OF_A_DAY = 48
_LARGEST = 1e150
_ADVICE = {
    "number": "Mend those cells, list them in missing=, check decimal=",
    "date": "Write them as YYYY-MM-DD, list them in missing=, check day_first=",
}


def detect_kind(column: pd.Series, notation: Notation = UNKNOWN) -> Kind:
    """Tell a column's kind from a sample. One of numbers or dates stays that with a few stray cells, to name them."""
    if types.is_datetime64_any_dtype(column):
        return "date"
    if types.is_bool_dtype(column):
        return "category"
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return "number"
    sample = column.iloc[sampled(len(column))]
    if _is_plainly_numbers(sample, notation):
        return "number"
    coded = code_column(sample, _NO_NUMBER)
    if not coded.keys:
        coded = code_column(column, _NO_NUMBER)
    sizes = np.bincount(coded.codes[coded.codes >= 0])

    def share_like(pattern: re.Pattern[str]) -> float:
        return sizes[[pattern.fullmatch(key) is not None for key in coded.keys]].sum() / max(1, sizes.sum())

    if share_like(DATE) > 0.5 or (len(coded.keys) > _SLOTS_OF_A_DAY and share_like(CLOCK) > 0.5):
        return "date"
    if isinstance(column.dtype, pd.CategoricalDtype) or share_like(_CODE) > 0:
        return "category"
    if not coded.keys:
        return "category" if len(code_column(column).keys) > 1 else "number"
    return "number" if share_like(_NUMBER) > (0.5 if len(coded.keys) > _FEW_VALUES else 0.9) else "category"


def _is_plainly_numbers(sample: pd.Series, notation: Notation) -> bool:
    # pyarrow is slow to fail on many words, so a few cells go first.
    if plain_numbers(sample.iloc[:10], notation) is None:
        return False
    numbers = plain_numbers(sample, notation)
    if numbers is None or not np.isfinite(numbers).any():
        return False
    return not pc.any(pc.match_substring_regex(pa.array(sample), _CODE_OR_MONTH)).as_py()


def numbers_as_text(column: pd.Series, kind: Kind) -> list[Any]:
    """Return the cells, such as ``35.2 h``, because of which a column of many amounts was taken for categories."""
    if kind != "category" or isinstance(column.dtype, pd.CategoricalDtype):
        return []
    coded = code_column(column.iloc[sampled(len(column))], _NO_NUMBER)
    keys = pd.Series(coded.keys, dtype=object)
    if len(keys) <= _FEW_VALUES or any(map(_CODE.fullmatch, keys)):
        return []
    forms = keys.str.replace(r"-?\d[\d.,]*", "#", regex=True)
    # The words after the number of an address, or the letters in a hash, vary more than units do.
    units = forms[forms.str.fullmatch(_AMOUNT) & (forms != "#")].value_counts().index[:2]
    is_amount = forms.isin(["#", *units])
    if is_amount.sum() <= _FEW_VALUES or is_amount.mean() < 0.8:
        return []
    return [name for name, form in zip(coded.names, forms, strict=True) if form != "#"]


def depends_on_notation(column: pd.Series, kind: Kind, notation: Notation) -> bool:
    """Say whether some of a column's cells could be read in another way without their table."""
    if kind == "category" or not types.is_string_dtype(column.dtype):
        return False
    marks = "[.,]" if (notation.decimal or notation.usual_decimal) == "," else ","
    ambiguous = re.compile(YEAR_LAST if kind == "date" else marks)
    return any(isinstance(cell, str) and ambiguous.search(cell) for cell in column.unique())


def typed(column: pd.Series, kind: Kind, notation: Notation = UNKNOWN, advice: str = "") -> pd.Series:
    """Convert a column to numbers or dates. Refuses a cell that is neither such a value nor missing."""
    if kind == "category" or (kind == "date" and types.is_datetime64_any_dtype(column)):
        return column
    if kind == "number":
        if types.is_numeric_dtype(column):
            return column
        if types.is_timedelta64_dtype(column):
            return column.dt.total_seconds()
        numbers = plain_numbers(column, notation)
        if numbers is not None:
            return pd.Series(numbers, column.index, name=column.name, copy=False)
    codes, spellings = factorize(column)
    cells = pd.Series(spellings)
    parse = _numbers if kind == "number" else _dates
    parsed = parse(cells, column.name, notation)
    wrong = [cell for cell in cells[parsed.isna()].iloc[:1000] if normalise(cell) not in _NO_NUMBER]
    if wrong:
        usual = f"{_ADVICE[kind]}, or train with kinds={{{column.name!r}: 'category'}} or with the column in drop="
        found = "no numbers, but" if kind == "number" and parsed.isna().all() else f"{kind}s, but also"
        places = column.index[(column == wrong[0]).to_numpy(dtype=bool, na_value=False)]
        raise InputError(
            f"Column {column.name!r} holds {found} {quoted(wrong, 3)}, first at index {quoted(places[:1])}. "
            f"{advice or usual}."
        )
    return pd.Series(parsed.array.take(codes, allow_fill=True), column.index, name=column.name)


def _dates(cells: pd.Series, name: Any, notation: Notation) -> pd.Series:
    # Beside a missing value, 20240131 is a float.
    if types.is_float_dtype(cells):
        cells = cells.astype("int64")
    return parse_dates(cells.astype("string"), name, notation)


def _numbers(cells: pd.Series, name: Any, notation: Notation) -> pd.Series:
    if isinstance(cells.dtype, pd.StringDtype):
        return pd.Series(parse_numbers(cells, name, notation))
    # A workbook's number is a number, whichever decimal mark its texts have.
    cells = cells.astype(object)
    is_text = np.array([isinstance(cell, str) for cell in cells], dtype=bool)
    numbers = pd.to_numeric(cells.mask(is_text), errors="coerce").astype(float)
    numbers[is_text] = parse_numbers(cells[is_text].astype("string"), name, notation)
    return numbers


def as_numbers(column: pd.Series, kind: Kind, notation: Notation = UNKNOWN) -> np.ndarray:
    """Return a column as floats, NaN where missing. A date counts the days since 1970."""
    numbers = plain_numbers(column, notation) if kind == "number" else None
    if numbers is None:
        numbers = _as_floats(typed(column, kind, notation), kind)
    too_large = (numbers > _LARGEST) | (numbers < -_LARGEST)
    if too_large.any():
        raise InputError(
            f"Column {column.name!r} holds {numbers[too_large][0]}, for one at index "
            f"{quoted(column.index[too_large][:1])}. Mend such cells."
        )
    return numbers


def _as_floats(column: pd.Series, kind: Kind) -> np.ndarray:
    if kind == "date":
        column = (pd.to_datetime(column, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    return column.to_numpy() if column.dtype == float else column.to_numpy(dtype=float, na_value=np.nan)
