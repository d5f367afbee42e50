"""When two cells name one period, and in which order periods come."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lightning_fairmeta.core.codebook import MISSING, normalise
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.tables.dates import parse_dates
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation

_YEAR = r"(?P<year>(19|20)\d\d)"
_PARTS_OF_A_YEAR = {
    "{year}-{number:02}": r"(?<=[-/m])(?P<number>0?[1-9]|1[0-2])",
    "{year}-Q{number}": r"(q|quarter )(?P<number>[1-4])",
    "{year}-W{number:02}": r"(w|wk ?|week )(?P<number>0?[1-9]|[1-4]\d|5[0-3])",
}
"""How a month, a quarter and a week are named, and how their number is written before or after the year."""
# The day is meant as it is written, whatever the time zone.
_MIDNIGHT = re.compile(r"[ t]00:00(:00(\.0+)?)? ?(z|utc|[-+]\d\d(:?\d\d)?)?$")
# As pandas writes a week.
_RANGE_OF_DAYS = re.compile(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d")
_YEAR_AND_WORD = r"^(\d{4}),?[-/ ]?([a-z]+)$"
_NUMBER = re.compile(r"-?\d+(\.\d*[1-9])?")


def period_name(period: Any) -> str:
    """Return the text by which a period is recorded and shown. The first day of a month stands for the month.

    >>> [period_name(period) for period in ("2027-1", "Jan 2027", pd.Timestamp("2027-01-01"), "q1 2027", 3.0)]
    ['2027-01', '2027-01', '2027-01', '2027-Q1', '3']
    """
    if pd.api.types.is_list_like(period) or isinstance(period, bool) or pd.isna(period) or normalise(period) in MISSING:
        raise InputError("Name the period with one value, such as period='2027-01'.")
    try:
        return period_names([period], "period", UNKNOWN)[0]
    except InputError as error:
        raise InputError(f"period={period!r} may begin with the day or the month. Write it as YYYY-MM-DD.") from error


def period_names(cells: Sequence[Any], column: Any, notation: Notation) -> list[str]:
    """Name the period of each of a column's distinct cells. Together they may show whether the day comes first."""
    texts = [_MIDNIGHT.sub("", normalise(cell)) for cell in cells]
    as_dates = pd.Series(texts, dtype="string").str.replace(_YEAR_AND_WORD, r"\2 \1", regex=True).str.upper()
    moments = parse_dates(as_dates, column, notation)
    return [
        _part_of_a_year(text) or _name_of_moment(moment) or re.sub(r"^0+(?=\d+$)", "", text)
        for text, moment in zip(texts, moments, strict=True)
    ]


def _part_of_a_year(text: str) -> str | None:
    if days := _RANGE_OF_DAYS.fullmatch(text):
        first = pd.to_datetime(days[1], errors="coerce")
        return first.strftime("%G-W%V") if first.weekday() == 0 else days[1]
    for name, number in _PARTS_OF_A_YEAR.items():
        for pattern in (rf"{_YEAR}[-/ m]?{number}", rf"{number},?[-/ ]?{_YEAR}"):
            if found := re.fullmatch(pattern, text):
                return name.format(year=found["year"], number=int(found["number"]))
    return None


def _name_of_moment(moment: pd.Timestamp) -> str | None:
    if pd.isna(moment):
        return None
    if moment != moment.normalize():
        return str(moment.tz_localize(None))
    return moment.strftime("%Y-%m" if moment.day == 1 else "%Y-%m-%d")


def in_order(names: Sequence[str]) -> list[str]:
    """Sort some distinct names of periods, which are given in the order of their first appearance, by time.

    >>> in_order(["month 10", "month 9"]), in_order(["spring", "autumn"])
    (['month 9', 'month 10'], ['spring', 'autumn'])
    """
    return by_time(names) or list(names)


def by_time(names: Sequence[str]) -> list[str] | None:
    """Sort the names that `period_name` gave, or return None if they do not show their order."""
    if all(map(_NUMBER.fullmatch, names)):
        return sorted(names, key=float)
    starts = {name: _start_of(name) for name in names}
    if not any(map(pd.isna, starts.values())):
        return sorted(names, key=starts.__getitem__)
    if len({re.sub(r"\d+", "0", name) for name in names}) > 1:
        return None
    # The names differ only in their numbers. Beside a year, one of those may vary.
    numbers = {name: [int(digits) for digits in re.findall(r"\d+", name)] for name in names}
    varying = [place for place, values in enumerate(zip(*numbers.values(), strict=True)) if len(set(values)) > 1]
    years = [place for place in varying if all(1900 <= of_name[place] < 2100 for of_name in numbers.values())]
    others = [place for place in varying if place not in years]
    if len(others) > 1:
        return None
    return sorted(names, key=lambda name: [numbers[name][place] for place in years + others])


def are_dates(names: Sequence[str]) -> bool:
    """Say whether some names that `period_name` gave are all of years, quarters, months, weeks or days."""
    return not any(pd.isna(_start_of(name)) for name in names)


def skipped_months(names: Sequence[str]) -> list[str]:
    """Return the months that are missing between some periods, if those are all months.

    >>> skipped_months(["2027-01", "2027-02", "2027-04"]), skipped_months(["2027-01", "2027-04", "2027-07"])
    (['2027-03'], [])
    """
    if not all(re.fullmatch(r"\d{4}-\d\d", name) for name in names) or not are_dates(names):
        return []
    months = pd.period_range(min(names), max(names), freq="M").astype(str)
    skipped = [month for month in months if month not in names]
    # Otherwise the periods are longer, and named by their first month.
    return skipped if len(skipped) < len(names) - 1 else []


def _start_of(name: str) -> Any:
    """Return the moment at which a period begins, or NaT."""
    if re.fullmatch(r"\d{4}-W\d\d", name):
        return pd.to_datetime(f"{name}-1", format="%G-W%V-%u", errors="coerce")
    if re.fullmatch(r"\d{4}-Q\d", name):
        return pd.Period(name).start_time
    is_date = re.fullmatch(rf"{_YEAR}(-\d\d(-\d\d( [\d:.]+)?)?)?", name)
    return pd.to_datetime(name, format="ISO8601", errors="coerce") if is_date else pd.NaT
