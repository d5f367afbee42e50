"""How a table is written: what its user said about that, and what was found."""

import codecs
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pandas as pd

from lightning_fairmeta.errors import InputError, check_choice, check_counts

_ATTRIBUTE = "fairmeta"


@dataclass(frozen=True)
class Dialect:
    """The options of `EpisodicDataModule` that settle an ambiguous table. What is None is told from the table."""

    encoding: str | None = None
    separator: str | None = None
    header_row: int | None = None
    sheet: str | float | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except (LookupError, TypeError) as error:
                raise InputError(f"encoding={self.encoding!r} is not known. Give one such as 'cp1250'.") from error
        if self.separator in ("\\t", "tab"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(str(self.separator)) != 1 or self.separator in '"\r\n'):
            raise InputError(f"separator={self.separator!r} must be one character, such as ';', or 'tab'.")
        if self.header_row is not None:
            check_counts(1, header_row=self.header_row)
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.day_first not in (None, True, False):
            raise InputError(f"day_first={self.day_first!r} must be True or False.")


class ExpectedColumns(NamedTuple):
    """What is known of a table's columns before it is read, by their normalised names.

    Attributes:
        names: Some that it should have, by which its header and its sheet are found.
        is_number: Whether one may be used as a number. No other may show the table's decimal mark.
        dates: Those that are known to hold dates.
    """

    names: Collection[str]
    is_number: Callable[[str], bool]
    dates: Collection[str] = ()


def facts_of(table: pd.DataFrame | pd.Series) -> dict[str, Any]:
    """Give what is known of how a table, or the table of a column, was written."""
    return table.attrs.get(_ATTRIBUTE, {})


def how_written(table: pd.DataFrame) -> dict[str, Any]:
    """Give those facts to show, with the one decimal mark that applies."""
    facts = dict(facts_of(table))
    facts.pop("orders", None)
    if usual := facts.pop("usual_decimal", None):
        facts.setdefault("decimal", usual)
    return facts


def with_facts(table: pd.DataFrame, **facts: Any) -> pd.DataFrame:
    """Give a table that carries more such facts. They are plain values, since pandas writes them into Parquet."""
    known = facts_of(table) | {name: value for name, value in facts.items() if value is not None}
    table = table.copy(deep=False)
    table.attrs = table.attrs | {_ATTRIBUTE: known}
    return table
