"""Dates as people write them."""

import re
from typing import Any

import pandas as pd

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.tables.dialect import Notation

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?"
    r"|dec(ember)?)\.?"
)
_DAY, _YEAR, _MARK = r"\d\d?(st|nd|rd|th)?", r"(19|20)\d\d", r"(?:[-/]|\. ?)"
_WEEKDAY, _TIME = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?", r"(,?[ t]\d\d?:\d\d.*)?"
_READABLE = "|".join(
    [
        rf"\d{{4}}{_MARK}(\d\d?|{_MONTH}){_MARK}\d\d?",
        rf"\d{{4}},? {_MONTH} {_DAY}",
        rf"{_MONTH} +{_DAY} \d\d:\d\d:\d\d (utc )?\d{{4}}",
        rf"\d\d?{_MARK}\d\d?{_MARK}\d{{4}}",
        rf"(0?[1-9]|1[0-2])[-/]{_YEAR}|(0[1-9]|1[0-2])\.{_YEAR}|{_YEAR}[-/](0[1-9]|1[0-2])",
        rf"({_DAY}\.?[- /]?)?{_MONTH}[- /]?({_DAY},? )?\d{{4}}",
    ]
)
# Without a year or its century, in other languages, and as some statistics programs write them.
_UNREADABLE = "|".join(
    [
        r"\d\d?[-/.]\d\d?[-/.]\d\d",
        rf"({_DAY}\.?[- /]?)?{_MONTH}[- /]?({_DAY},? )?\d\d?|{_DAY}\.?[- ]{_MONTH}",
        rf"\d\d?\.? (de )?[^\W\d]{{3,}}\.? (de )?{_YEAR}|\d{{4}}年\d\d?月(\d\d?日)?",
        rf"{_YEAR}m\d\d?|{_YEAR}\d{{4}}[ t]\d\d",
    ]
)
DATE = re.compile(rf"{_WEEKDAY}({_READABLE}|{_UNREADABLE})(,?[-: t]?\d\d?[:.]?\d\d.*|:\d\d)?")
"""What looks like a date, once normalised, whether or not it can be read."""
CLOCK = re.compile(r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?( ?[ap]m)?")
"""A time of day, which counts as one on the first day of 1970."""
# Browsers write GMT-0600 for six hours behind. dateutil, which pandas calls, would take it for six hours ahead.
_NAMED_OFFSET = r"(?i) ?(?:GMT|UTC) ?([-+]\d[\d:]*)(?: \(.*\))?$"
_READABLE_DATE = re.compile(f"{_WEEKDAY}({_READABLE}){_TIME}", re.IGNORECASE)
_ISO = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ T][0-9]{2}(?::.*)?)?|[0-9]{8}(?:T[0-9]{6}Z?)?"
YEAR_LAST = r"^\s*(?:[A-Za-z]+,? )?(\d\d?)([-/.]) ?(\d\d?)[-/.] ?\d{4}"


def shown_order(column: pd.Series) -> bool | None:
    """Say whether dates that end in the year begin with the day, if any of them can be read in only one way."""
    if pd.api.types.is_datetime64_any_dtype(column):
        return None
    parts = column.astype("string").drop_duplicates().str.extract(YEAR_LAST).dropna()
    first, second = ((parts[place].astype(int) > 12).any() for place in (0, 2))
    return bool(first) if first or second else None


def _day_first(texts: pd.Series, parts: pd.DataFrame, name: Any, notation: Notation) -> bool:
    """Choose a column's order: as it was given, or as its dates show it, in this part of the file or an earlier one."""
    for order in (notation.day_first, notation.orders.get(normalise(name)), shown_order(texts)):
        if order is not None:
            return order
    if (doubtful := (parts[0].astype(int) != parts[2].astype(int)) & (parts[1] != ".")).any():
        raise InputError(
            f"Column {name!r} holds dates such as {quoted(texts[doubtful][:2])}, which may begin with "
            "the day or with the month. Say which with day_first=True or day_first=False."
        )
    return True


def parse_dates(texts: pd.Series, name: Any, notation: Notation) -> pd.Series:
    """Read the distinct texts of a column as moments in UTC. What is no date, or lacks its century, becomes NaT."""
    texts = texts.str.strip().str.removesuffix(" UTC").str.replace(_NAMED_OFFSET, r" \1", regex=True)
    clock = texts.str.fullmatch(CLOCK.pattern, case=False).astype(bool)
    if not texts[~clock].str.contains(r"\d").any():
        texts = texts.mask(clock, "1 Jan 1970 " + texts)
    iso = texts.str.fullmatch(_ISO).astype(bool)
    others = texts[~iso]
    others = others.loc[[_READABLE_DATE.fullmatch(text) is not None for text in others]]
    parts = others.str.extract(YEAR_LAST).dropna()
    year_last = others[parts.index]
    day_first = _day_first(year_last, parts, name, notation)
    # pandas takes the order as a hint, and would swap day and month where it does not fit.
    fitting = year_last[parts[2 if day_first else 0].astype(int) <= 12].str.replace(". ", ".", regex=False)
    rest = others.drop(parts.index).str.replace(r"^(\d\d)\.(\d{4})$", r"\2-\1", regex=True)
    moments = [
        pd.to_datetime(dates, errors="coerce", utc=True, **how).dt.as_unit("us")
        for dates, how in (
            (texts[iso], {"format": "ISO8601"}),
            (fitting, {"format": "mixed", "dayfirst": day_first}),
            (rest, {"format": "mixed"}),
        )
    ]
    return pd.concat(moments).reindex(texts.index)
