"""Dates as people write them."""

import re

import pandas as pd

from lightning_fairmeta.data.dialect import facts_of
from lightning_fairmeta.errors import InputError, listing

_TIME = r"(,?[ t]\d{1,2}:\d\d.*)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th)?"
DATE = re.compile(
    rf"([a-z]{{3,9}},? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{{4}})|\d\d?[-/](19|20)\d\d"
    rf"|(19|20)\d\d[-/](0[1-9]|1[0-2])|({_DAY}\.?[- ]?)?{_MONTH}[- ]?({_DAY},? )?(\d\d|\d{{4}})"
    rf"|\d\d?\.? (de )?[^\W\d]{{3,}}\.? (de )?(19|20)\d\d|\d{{4}}年\d\d?月\d\d?日){_TIME}"
)
"""What looks like a date, once normalised, whether or not it can be read."""
_ISO = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ T][0-9].*)?|[0-9]{8}"
_YEAR_LAST = r"^(?:[A-Za-z]+,? )?(\d\d?)([-/.])(\d\d?)[-/.]\d{4}"


def _day_first(texts: pd.Series, parts: pd.DataFrame, column: pd.Series) -> bool:
    """Tell from dates that end in the year whether they begin with the day."""
    first, second = parts[0].astype(int), parts[2].astype(int)
    given = facts_of(column).get("day_first")
    if given is not None or (first > 12).any() or (second > 12).any():
        return bool((first > 12).any() if given is None else given)
    if (first != second).any() and (parts[1] != ".").any():
        raise InputError(
            f"Column {column.name!r} holds dates such as {listing(texts[first != second][:2])}, which may begin with "
            "the day or with the month. Say which with day_first=True or day_first=False."
        )
    return True


def parse_dates(texts: pd.Series, column: pd.Series) -> pd.Series:
    """Read the distinct texts of a column as moments in UTC. What is no date, or lacks its century, becomes NaT."""
    texts = texts.str.strip()
    iso = texts.str.fullmatch(_ISO).astype(bool)
    others = texts[~iso]
    others = others.loc[[bool(DATE.fullmatch(own.lower()) and re.search(r"\d{4}", own)) for own in others]]
    parts = others.str.extract(_YEAR_LAST).dropna()
    year_last = others[parts.index]
    day_first = _day_first(year_last, parts, column)
    # pandas takes the order as a hint, and would swap day and month where it does not fit.
    fitting = year_last[parts[2 if day_first else 0].astype(int) <= 12]
    moments = [
        pd.to_datetime(own, errors="coerce", utc=True, **how).dt.as_unit("us")
        for own, how in (
            (texts[iso], {"format": "ISO8601"}),
            (fitting, {"format": "mixed", "dayfirst": day_first}),
            (others.drop(parts.index), {"format": "mixed"}),
        )
    ]
    return pd.concat(moments).reindex(texts.index)
