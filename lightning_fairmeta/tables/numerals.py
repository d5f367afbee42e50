"""Numbers as people write them: with a decimal comma, thousands separators, a currency or a percent sign."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_fairmeta.core.codebook import MISSING, normalise
from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.tables.dialect import Notation

_UNIT = "[$€£¥₹%]?"
NUMERAL = re.compile(
    rf"(?P<before>[-+(]?) ?(?P<first>{_UNIT}) ?(?P<inner>[-+(]?)"
    rf"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9.,])?(?:e[-+]?[0-9]+)?) ?(?P<last>{_UNIT})(?P<after>[-)]?)"
)
"""What may be a number, once normalised."""
_SIGNS = {"": "", "+": "", "-": "-", "()": "-"}
# Flags, and the dash by which accountants write an amount of nothing.
_IN_WORDS = {"true": "1", "false": "0"} | {form.format(unit): "0" for unit in "$€£" for form in ("{}-", "-{}")}
_OTHER = {".": ",", ",": "."}
_PLAINLY_MISSING = pa.array([spell(text) for text in MISSING for spell in (str.lower, str.upper)])
_HEAD, _ENOUGH_COLUMNS = 1000, 20


def _pattern(decimal: str) -> str:
    """Match a number with that decimal mark, and with its thousands in threes or as in India."""
    between = f"[{_OTHER[decimal]}' ]"
    whole = f"[0-9]+|[1-9][0-9]?[0-9]?(?:{between}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9][0-9])+,[0-9]{{3}}"
    whole = whole if decimal == "." else whole.rpartition("|")[0]
    return f"-?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[-+]?[0-9]+)?"


_VALID = {decimal: _pattern(decimal) for decimal in _OTHER}


def _undressed(text: str) -> tuple[str, str]:
    """Give a numeral's signed digits and its unit; no digits for what is no numeral."""
    text = normalise(text, trim_zeros=False)
    found = NUMERAL.fullmatch(_IN_WORDS.get(text.replace(" ", ""), text))
    sign = found and _SIGNS.get(found["before"] + found["inner"] + found["after"])
    if not found or sign is None or (found["first"] and found["last"]):
        return "", ""
    return sign + found["digits"], found["first"] or found["last"]


def _digits(texts: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Give `_undressed` of each text."""
    digits, units = texts.str.strip(), np.full(len(texts), "")
    if (dressed := ~digits.str.fullmatch("-?[0-9.,]+").to_numpy(dtype=bool)).any():
        bare, units[dressed] = zip(*map(_undressed, digits[dressed].tolist()), strict=True)
        digits[dressed] = np.array(bare, dtype=object)
    return digits, units


def _validity(digits: pd.Series) -> dict[str, np.ndarray]:
    """Say, for each decimal mark, which digits are a number with it."""
    return {decimal: digits.str.fullmatch(pattern).to_numpy(dtype=bool) for decimal, pattern in _VALID.items()}


def _shown_mark(valid: dict[str, np.ndarray]) -> str | None:
    """Give the mark with which more digits are numbers, where some can be read in only one way."""
    return max(valid, key=lambda decimal: valid[decimal].sum()) if (valid["."] != valid[","]).any() else None


def usual_decimal(table: pd.DataFrame, notation: Notation) -> str | None:
    """Give the decimal mark that the first rows show, if their columns of numbers agree on it."""
    shown: dict[Any, str] = {}
    for name, column in table.iloc[:_HEAD].select_dtypes(exclude="number").items():
        texts = {cell for cell in column.tolist() if isinstance(cell, str) and ("." in cell or "," in cell)}
        if texts:
            digits, _ = _digits(pd.Series(list(texts), dtype="string"))
            valid, is_code = _validity(digits), digits.str.match("0[0-9]").any()
            if not is_code and (valid["."] | valid[","]).mean() > 0.9 and (mark := _shown_mark(valid)):
                shown[name] = mark
        if len(shown) == _ENOUGH_COLUMNS:
            break
    if len(marks := set(shown.values())) != 1:
        return None
    if notation.separator in marks:
        warn(
            f"Column {quoted(shown, 3)} is read with decimal commas, though commas also part the cells. Give "
            "decimal=',' to confirm that. If it lists codes, name it in kinds= or drop=."
        )
    return marks.pop()


def _trusted_mark(notation: Notation) -> str | None:
    """Give the table's decimal mark, unless it is a point among semicolons, where points often part thousands."""
    doubtful = (notation.usual_decimal, notation.separator) == (".", ";")
    return notation.decimal or (None if doubtful else notation.usual_decimal)


def plain_numbers(column: pd.Series, notation: Notation) -> np.ndarray | None:
    """Have pyarrow read text in which every cell is missing or as a program writes numbers. None for other text."""
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    texts, mark = pa.array(column), _trusted_mark(notation)
    if mark is None and notation.usual_decimal == "." and _shown_mark(_validity(column.iloc[:100].dropna())) == ".":
        mark = "."
    if mark != "." and pc.any(pc.match_substring(texts, ".")).as_py():
        return None
    pointed = pc.replace_substring(texts, ",", ".") if mark == "," else texts
    numbers = _cast(pointed)
    return _cast(pc.if_else(pc.is_in(texts, _PLAINLY_MISSING), None, pointed)) if numbers is None else numbers


def _cast(texts: Any) -> np.ndarray | None:
    try:
        numbers = pc.cast(texts, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return None if np.isinf(numbers).any() else numbers


def _decimal(digits: pd.Series, valid: dict[str, np.ndarray], name: Any, notation: Notation) -> str:
    """Choose a column's decimal mark: as it was given, as the column shows it, or as the rest of its table does."""
    if notation.decimal:
        return notation.decimal
    usual, separator = notation.usual_decimal, notation.separator
    if shown := _shown_mark(valid):
        if usual not in (None, shown):
            warn(f"Column {name!r} is read with the decimal mark {shown!r}, though the others have {usual!r}.")
        return shown
    doubtful = digits[valid["."] & digits.str.contains("[.,]")].tolist()
    if not doubtful or _trusted_mark(notation):
        return usual or "."
    # Whoever writes decimal commas seldom puts commas between the cells.
    doubt = f"Column {name!r} holds {quoted(doubtful[:2])}, where the mark may begin decimals or part thousands."
    if not usual and separator != "," and notation.header_row:
        raise InputError(f"{doubt} Say which mark begins decimals with decimal='.' or decimal=','.")
    if separator != "," or any("," in text for text in doubtful):
        warn(f"{doubt} A point is taken to begin decimals. Give decimal='.' to confirm that, or decimal=','.")
    return "."


def parse_numbers(texts: pd.Series, name: Any, notation: Notation) -> np.ndarray:
    """Read the distinct texts of a column. What is no number becomes NaN, and 5% becomes .05."""
    digits, units = _digits(texts)
    decimal = _decimal(digits, validity := _validity(digits), name, notation)
    valid = validity[decimal]
    plain = digits[valid]
    for mark in (_OTHER[decimal], "'", " "):
        plain = plain.str.replace(mark, "", regex=False)
    numbers = np.full(len(texts), np.nan)
    numbers[valid] = plain.str.replace(",", ".", regex=False).astype(float)

    # A currency is often left off, but 45 beside 45% may be either.
    counted = valid & (numbers != 0) & ((units != "") | (units == "%").any())
    _, firsts = np.unique(units[counted], return_index=True)
    if len(firsts) > 1:
        raise InputError(f"Column {name!r} mixes units: {quoted(texts[counted].iloc[firsts])}. Keep to one.")
    return np.where(units == "%", numbers / 100, numbers)
