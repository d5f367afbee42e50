"""Dates as people write them.

pandas parses them. It would also guess a century, a year or the order of day and month, so it gets only the forms
that leave none of those open.
"""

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
_DAY = r"\d\d?(st|nd|rd|th)?"
_YEAR = r"(19|20)\d\d"
_MARK = r"(?:[-/]|\. ?)"
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME = r"(,?[ t]\d\d?:\d\d.*)?"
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
YEAR_LAST = r"^\s*(?:[A-Za-z]+,? )?(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)[-/.] ?\d{4}"
"""A date in digits whose day and month may stand in either order."""


def _day_and_month(texts: pd.Series) -> pd.DataFrame:
    """Return the first number, the mark and the second number of the dates that end in the year."""
    return texts.str.extract(YEAR_LAST).dropna().astype({"first": int, "second": int})


def shown_order(column: pd.Series) -> bool | None:
    """Say whether dates that end in the year begin with the day, if any of them can be read in only one way."""
    if pd.api.types.is_datetime64_any_dtype(column):
        return None
    parts = _day_and_month(column.astype("string").drop_duplicates())
    if (parts["first"] > 12).any():
        return True
    return False if (parts["second"] > 12).any() else None


def _choose_order(texts: pd.Series, parts: pd.DataFrame, name: Any, notation: Notation) -> bool:
    """Say whether the day is first: as it was given, or as the dates show, in this part of a file or an earlier one."""
    for order in (notation.day_first, notation.orders.get(normalise(name)), shown_order(texts)):
        if order is not None:
            return order
    ambiguous = (parts["first"] != parts["second"]) & (parts["mark"] != ".")
    if ambiguous.any():
        raise InputError(
            f"Column {name!r} holds dates such as {quoted(texts[ambiguous][:2])}, which may begin with "
            "the day or with the month. Say which with day_first=True or day_first=False."
        )
    return True


def _to_utc(texts: pd.Series, **options: Any) -> pd.Series:
    return pd.to_datetime(texts, errors="coerce", utc=True, **options).dt.as_unit("us")


def parse_dates(texts: pd.Series, name: Any, notation: Notation) -> pd.Series:
    """Read the distinct texts of a column as moments in UTC. What is no date, or lacks its century, becomes NaT."""
    texts = texts.str.strip().str.removesuffix(" UTC").str.replace(_NAMED_OFFSET, r" \1", regex=True)
    is_clock = texts.str.fullmatch(CLOCK.pattern, case=False).astype(bool)
    if not texts[~is_clock].str.contains(r"\d").any():
        texts = texts.mask(is_clock, "1 Jan 1970 " + texts)
    is_iso = texts.str.fullmatch(_ISO).astype(bool)
    others = texts[~is_iso]
    others = others.loc[[_READABLE_DATE.fullmatch(text) is not None for text in others]]

    parts = _day_and_month(others)
    year_last = others[parts.index]
    day_first = _choose_order(year_last, parts, name, notation)
    # pandas takes the order as a hint, and would swap day and month where it does not fit.
    months = parts["second" if day_first else "first"]
    fitting = year_last[months <= 12].str.replace(". ", ".", regex=False)
    unambiguous = others.drop(parts.index).str.replace(r"^(\d\d)\.(\d{4})$", r"\2-\1", regex=True)
    moments = [
        _to_utc(texts[is_iso], format="ISO8601"),
        _to_utc(fitting, format="mixed", dayfirst=day_first),
        _to_utc(unambiguous, format="mixed"),
    ]
    return pd.concat(moments).reindex(texts.index)
