"""Numbers as people write them: with a decimal comma, thousands separators, a currency or a percent sign."""

import re

import numpy as np
import pandas as pd

from lightning_fairmeta.data.dialect import facts_of
from lightning_fairmeta.data.values import normalise
from lightning_fairmeta.errors import InputError, listing, notify

_UNIT = "[$€£¥₹%]?"
NUMERAL = re.compile(
    rf"(?P<before>[-+(]?) ?(?P<first>{_UNIT}) ?(?P<inner>[-+(]?)"
    rf"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9.,])?(?:e[-+]?[0-9]+)?) ?(?P<last>{_UNIT})(?P<after>[-)]?)"
)
"""What may be a number, once normalised."""
_SIGNS = {"": "", "+": "", "-": "-", "()": "-"}
_OTHER = {".": ",", ",": "."}
_HEAD, _SAMPLE = 1000, 2000


def _pattern(decimal: str) -> str:
    """Match a number with that decimal mark, and with its thousands in threes or as in India."""
    between = f"[{_OTHER[decimal]}' ]"
    whole = f"[0-9]+|[1-9][0-9]?[0-9]?(?:{between}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9][0-9])+,[0-9]{{3}}"
    whole = whole if decimal == "." else whole.rpartition("|")[0]
    return f"-?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[-+]?[0-9]+)?"


_VALID = {decimal: re.compile(_pattern(decimal)) for decimal in _OTHER}


def _undressed(text: str) -> tuple[str, str]:
    """Give a numeral's signed digits and its unit; no digits for what is no numeral."""
    found = NUMERAL.fullmatch(normalise(text, trim_zeros=False))
    sign = found and _SIGNS.get(found["before"] + found["inner"] + found["after"])
    if not found or sign is None or (found["first"] and found["last"]):
        return "", ""
    return sign + found["digits"], found["first"] or found["last"]


def _marks(digits: str) -> frozenset[str]:
    """Give the decimal marks with which some digits are a number."""
    return frozenset(decimal for decimal, pattern in _VALID.items() if pattern.fullmatch(digits))


def _shown_mark(numerals: list[str]) -> str | None:
    """Give the mark that most of those numerals need which can be read in only one way."""
    shown = [decimal for marks in map(_marks, numerals) if len(marks) == 1 for decimal in marks]
    return max(_OTHER, key=shown.count) if shown else None


def usual_decimal(table: pd.DataFrame) -> str | None:
    """Give the decimal mark that the first rows show, if all their columns of numbers agree on it."""
    shown = set()
    for _, column in table.iloc[: max(20, min(_HEAD, 100 * _HEAD // max(1, table.shape[1])))].items():
        if not pd.api.types.is_numeric_dtype(column):
            texts = {cell for cell in column.tolist() if isinstance(cell, str) and ("." in cell or "," in cell)}
            numerals = [_undressed(text)[0] for text in sorted(texts)[:: 1 + len(texts) // 100]]
            if sum(bool(_marks(digits)) for digits in numerals) > 0.9 * len(numerals):
                shown.add(_shown_mark(numerals))
    shown.discard(None)
    return shown.pop() if len(shown) == 1 else None


def _decimal(digits: pd.Series, column: pd.Series) -> str:
    """Choose a column's decimal mark: as it was given, as the column shows it, or as the rest of its table does."""
    facts = facts_of(column)
    if "decimal" in facts:
        return facts["decimal"]
    marked = digits[digits.str.contains("[.,]")]
    sample, usual = marked.iloc[:: 1 + len(marked) // _SAMPLE].tolist(), facts.get("usual_decimal")
    if own := _shown_mark(sample):
        if usual not in (None, own):
            notify(f"Column {column.name!r} is read with the decimal mark {own!r}, though the others have {usual!r}.")
        return own
    doubtful = [text for text in sample if _marks(text)]
    if usual or not doubtful:
        return usual or "."
    doubt = f"Column {column.name!r} holds {listing(doubtful, 2)}, where the mark may begin decimals or part thousands."
    # Whoever writes decimal commas does not put commas between cells.
    if facts.get("separator", ",") != ",":
        raise InputError(f"{doubt} Say which mark begins decimals with decimal='.' or decimal=','.")
    if any("," in text for text in doubtful):
        notify(f"{doubt} It is taken to part thousands. Give decimal='.' to confirm that, or decimal=','.")
    return "."


def parse_numbers(texts: pd.Series, column: pd.Series) -> np.ndarray:
    """Read the distinct texts of a column. What is no number becomes NaN, and 5% becomes .05."""
    digits, scales = texts.str.strip(), np.ones(len(texts))
    dressed = ~digits.str.fullmatch("-?[0-9.,]+").to_numpy(dtype=bool)
    units = np.full(len(texts), "")
    if dressed.any():
        bare, units[dressed] = zip(*map(_undressed, digits[dressed].tolist()), strict=True)
        digits[dressed] = list(bare)
        scales[units == "%"] = 100
    decimal = _decimal(digits, column)
    valid = digits.str.fullmatch(_VALID[decimal].pattern).to_numpy(dtype=bool)
    plain = digits[valid]
    for mark in (_OTHER[decimal], "'", " "):
        plain = plain.str.replace(mark, "", regex=False)
    numbers = np.full(len(texts), np.nan)
    numbers[valid] = plain.str.replace(",", ".", regex=False).astype(float)

    # A currency is often left off, but 45 beside 45% may be either.
    counted = valid & (numbers != 0) & ((units != "") | (units == "%").any())
    _, firsts = np.unique(units[counted], return_index=True)
    if len(firsts) > 1:
        raise InputError(f"Column {column.name!r} mixes units: {listing(texts[counted].iloc[firsts])}. Keep to one.")
    return numbers / scales
