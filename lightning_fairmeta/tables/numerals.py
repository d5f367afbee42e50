"""Numbers as people write them: with a decimal comma, thousands separators, a currency or a percent sign."""

import re
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.tables.dialect import facts_of
from lightning_fairmeta.tables.values import normalise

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
        digits[dressed] = list(bare)
    return digits, units


def _validity(digits: pd.Series) -> dict[str, np.ndarray]:
    """Say, for each decimal mark, which digits are a number with it."""
    return {decimal: digits.str.fullmatch(pattern).to_numpy(dtype=bool) for decimal, pattern in _VALID.items()}


def _shown_mark(valid: dict[str, np.ndarray]) -> str | None:
    """Give the mark with which more digits are numbers, where some can be read in only one way."""
    return max(valid, key=lambda decimal: valid[decimal].sum()) if (valid["."] != valid[","]).any() else None


def usual_decimal(table: pd.DataFrame) -> str | None:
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
    if facts_of(table).get("separator") in marks:
        warn(
            f"Column {quoted(shown, 3)} is read with decimal commas, though commas also part the cells. Give "
            "decimal=',' to confirm that. If it lists codes, name it in kinds= or drop=."
        )
    return marks.pop()


def _trusted_mark(facts: dict[str, Any]) -> str | None:
    """Give the table's decimal mark, unless it is a point among semicolons, where points often part thousands."""
    usual = facts.get("usual_decimal")
    return facts.get("decimal", None if (usual, facts.get("separator")) == (".", ";") else usual)


def plain_numbers(column: pd.Series) -> np.ndarray | None:
    """Read text at once where all of it is empty or as a program writes numbers. None where it is not."""
    decimals = r"(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?" if _trusted_mark(facts_of(column)) == "." else ""
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    if not column.str.fullmatch(f"(?:-?(?:0|[1-9][0-9]*){decimals})?", na=True).all():
        return None
    texts = column.to_numpy(dtype=object, na_value="")
    return np.where(texts == "", np.nan, texts).astype(float)


def _decimal(digits: pd.Series, valid: dict[str, np.ndarray], column: pd.Series) -> str:
    """Choose a column's decimal mark: as it was given, as the column shows it, or as the rest of its table does."""
    facts = facts_of(column)
    if "decimal" in facts:
        return facts["decimal"]
    usual = facts.get("usual_decimal")
    if shown := _shown_mark(valid):
        if usual not in (None, shown):
            warn(f"Column {column.name!r} is read with the decimal mark {shown!r}, though the others have {usual!r}.")
        return shown
    doubtful = digits[valid["."] & digits.str.contains("[.,]")].tolist()
    if not doubtful or _trusted_mark(facts):
        return usual or "."
    # Whoever writes decimal commas seldom puts commas between the cells.
    separator = facts.get("separator")
    doubt = f"Column {column.name!r} holds {quoted(doubtful[:2])}, where the mark may begin decimals or part thousands."
    if not usual and separator != "," and "header_row" in facts:
        raise InputError(f"{doubt} Say which mark begins decimals with decimal='.' or decimal=','.")
    if separator != "," or any("," in text for text in doubtful):
        warn(f"{doubt} A point is taken to begin decimals. Give decimal='.' to confirm that, or decimal=','.")
    return "."


def parse_numbers(texts: pd.Series, column: pd.Series) -> np.ndarray:
    """Read the distinct texts of a column. What is no number becomes NaN, and 5% becomes .05."""
    digits, units = _digits(texts)
    decimal = _decimal(digits, validity := _validity(digits), column)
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
        raise InputError(f"Column {column.name!r} mixes units: {quoted(texts[counted].iloc[firsts])}. Keep to one.")
    return np.where(units == "%", numbers / 100, numbers)
