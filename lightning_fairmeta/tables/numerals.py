"""Numbers as people write them: with a decimal comma, thousands separators, a currency or a percent sign.

This file splits off signs and units and chooses the decimal mark, and pandas or pyarrow converts the digits. A locale's
parser would have to be told the locale, and either refuses ``1'234.5`` and ``1,23,456`` or reads ``2,5`` as 25.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_fairmeta.core.codebook import MISSING, normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.tables.dialect import Notation

_UNIT = "[$€£¥₹%]?"
NUMERAL = re.compile(
    rf"(?P<before>[-+(]?) ?(?P<first>{_UNIT}) ?(?P<inner>[-+(]?)"
    rf"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9.,])?(?:e[-+]?[0-9]+)?) ?(?P<last>{_UNIT})(?P<after>[-)]?)"
)
"""What may be a number, once normalised."""
_SIGNS = {"": "", "+": "", "-": "-", "()": "-"}
# Flags, and the dash by which accountants write an amount of nothing.
_IN_WORDS = {"true": "1", "false": "0"} | dict.fromkeys(["$-", "-$", "€-", "-€", "£-", "-£"], "0")
# For each decimal mark, the whole part: ungrouped, in thousands, or as in India.
_WHOLE = {
    ".": r"[0-9]+|[1-9][0-9]{0,2}(?:[,' ][0-9]{3})+|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}",
    ",": r"[0-9]+|[1-9][0-9]{0,2}(?:[.' ][0-9]{3})+",
}
_GROUPING = {".": ",' ", ",": ".' "}
_PLAINLY_MISSING = sorted(MISSING | {text.upper() for text in MISSING})
_FIRST_ROWS = 1000
_ENOUGH_COLUMNS = 20


def _split_unit(text: str) -> tuple[str, str]:
    """Return a numeral's signed digits and its unit, or two empty texts for what is no numeral."""
    text = normalise(text, trim_zeros=False)
    found = NUMERAL.fullmatch(_IN_WORDS.get(text.replace(" ", ""), text))
    if not found or (found["first"] and found["last"]):
        return "", ""
    sign = _SIGNS.get(found["before"] + found["inner"] + found["after"])
    if sign is None:
        return "", ""
    return sign + found["digits"], found["first"] or found["last"]


def _digits_and_units(texts: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Return the signed digits and the unit of each text."""
    digits = texts.str.strip()
    units = np.full(len(texts), "")
    needs_split = ~digits.str.fullmatch("-?[0-9.,]+").to_numpy(dtype=bool)
    if needs_split.any():
        parts = np.array([_split_unit(text) for text in digits[needs_split].tolist()], dtype=object)
        digits[needs_split] = parts[:, 0]
        units[needs_split] = parts[:, 1]
    return digits, units


def _validity(digits: pd.Series) -> dict[str, np.ndarray]:
    """Say, for each decimal mark, which digits are a number with it."""
    valid = {}
    for mark, whole in _WHOLE.items():
        number = f"-?(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[-+]?[0-9]+)?"
        valid[mark] = digits.str.fullmatch(number).to_numpy(dtype=bool)
    return valid


def _shown_mark(valid: dict[str, np.ndarray]) -> str | None:
    """Return the decimal mark with which more digits are numbers, or None if all can be read with either."""
    if (valid["."] == valid[","]).all():
        return None
    return max(valid, key=lambda mark: valid[mark].sum())


def _column_mark(column: pd.Series) -> str | None:
    """Return the decimal mark that a column shows, unless it holds codes or words."""
    texts = {cell for cell in column.tolist() if isinstance(cell, str) and ("." in cell or "," in cell)}
    if not texts:
        return None
    digits, _ = _digits_and_units(pd.Series(list(texts), dtype="string"))
    valid = _validity(digits)
    if digits.str.match("0[0-9]").any() or (valid["."] | valid[","]).mean() <= 0.9:
        return None
    return _shown_mark(valid)


def usual_decimal(table: pd.DataFrame) -> str | None:
    """Return the decimal mark that the first rows show, if their columns of numbers agree on it."""
    shown: dict[Any, str] = {}
    for name, column in table.iloc[:_FIRST_ROWS].select_dtypes(exclude="number").items():
        mark = _column_mark(column)
        if mark:
            shown[name] = mark
        if len(shown) == _ENOUGH_COLUMNS:
            break
    marks = set(shown.values())
    return marks.pop() if len(marks) == 1 else None


def _trusted_mark(notation: Notation) -> str | None:
    """Return the table's decimal mark, unless it is unusual beside its separator, and so may be that of some codes."""
    if (notation.usual_decimal, notation.separator) in ((".", ";"), (",", ",")):
        return notation.decimal
    return notation.decimal or notation.usual_decimal


def plain_numbers(column: pd.Series, notation: Notation) -> np.ndarray | None:
    """Have pyarrow read text in which every cell is missing or as a program writes numbers. None for other text."""
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    texts = pa.array(column)
    mark = _trusted_mark(notation)
    if mark is None and notation.usual_decimal == "." and _shown_mark(_validity(column.iloc[:100].dropna())) == ".":
        mark = "."
    if mark != "." and pc.any(pc.match_substring(texts, ".")).as_py():
        return None
    pointed = pc.replace_substring(texts, ",", ".") if mark == "," else texts
    numbers = _finite_floats(pointed)
    if numbers is None:
        numbers = _finite_floats(pc.if_else(pc.is_in(texts, pa.array(_PLAINLY_MISSING)), None, pointed))
    return numbers


def _finite_floats(texts: Any) -> np.ndarray | None:
    try:
        numbers = pc.cast(texts, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return None if np.isinf(numbers).any() else numbers


def _choose_mark(digits: pd.Series, valid: dict[str, np.ndarray], name: Any, notation: Notation) -> str:
    """Choose a column's decimal mark: as it was given, as the column shows it, or as the rest of its table does."""
    if notation.decimal:
        return notation.decimal
    shown = _shown_mark(valid) or _trusted_mark(notation)
    if shown:
        return shown
    ambiguous = digits[valid["."] & digits.str.contains("[.,]")]
    if ambiguous.empty:
        return "."
    # Whoever writes decimal commas seldom puts commas between the cells, and a DataFrame's text is Python's.
    by_convention = notation.separator == "," or not notation.header_row
    mark = notation.usual_decimal or ("." if by_convention else None)
    if mark == "." and notation.separator == ",":
        return mark
    # Beside 950, the mark in 1.234 may well part thousands.
    has_hundreds = digits.str.fullmatch("-?[1-9][0-9]{2}").any()
    if mark is None or (has_hundreds and ambiguous.str.contains(mark, regex=False).any()):
        raise InputError(
            f"Column {name!r} holds {quoted(ambiguous[:2])}, where the mark may begin decimals or part thousands. "
            "Say which mark begins decimals with decimal='.' or decimal=','."
        )
    return mark


def _hundredth(digits: str) -> float:
    """Return a percentage as the float nearest to its decimal. Dividing would make 33.3% less than 0.333."""
    mantissa, _, exponent = digits.partition("e")
    return float(f"{mantissa}e{int(exponent or 0) - 2}")


def parse_numbers(texts: pd.Series, name: Any, notation: Notation) -> np.ndarray:
    """Read the distinct texts of a column. What is no number becomes NaN, and 5% becomes .05."""
    digits, units = _digits_and_units(texts)
    validity = _validity(digits)
    mark = _choose_mark(digits, validity, name, notation)
    for grouping in _GROUPING[mark]:
        digits = digits.str.replace(grouping, "", regex=False)
    digits = digits.str.replace(",", ".", regex=False)

    valid = validity[mark]
    percent = valid & (units == "%")
    numbers = np.full(len(texts), np.nan)
    numbers[valid] = digits[valid].astype(float)
    numbers[percent] = [_hundredth(text) for text in digits[percent].tolist()]

    # A currency is often left off, but 45 beside 45% may be either.
    counted = valid & (numbers != 0) & ((units != "") | percent.any())
    _, firsts = np.unique(units[counted], return_index=True)
    if len(firsts) > 1:
        raise InputError(f"Column {name!r} mixes units: {quoted(texts[counted].iloc[firsts])}. Keep to one.")
    return numbers
