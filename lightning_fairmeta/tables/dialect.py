"""How a table is written: what its user said about that, and what was found."""

import codecs
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import pandas as pd

from lightning_fairmeta.errors import InputError, check_choice, check_counts


@dataclass(frozen=True)
class Dialect:
    """The options of `EpisodicDataModule` that settle an ambiguous table. What is None is told from the table."""

    encoding: str | None = None
    separator: str | None = None
    header_row: int | None = None
    sheet: str | float | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Dialect":
        """Take the further keyword arguments of a call."""
        known = list(cls.__annotations__)
        unknown = [name for name in options if name not in known]
        if unknown:
            raise InputError(
                f"This call takes no {unknown[0]}=. A setting of the model goes to its constructor. The options for "
                f"reading a file are {', '.join(known)}."
            )
        return cls(**options)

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
        keeps_empty_rows: Whether a file's empty rows keep their places, as rows to score must. Blank lines at its end,
            and those of a double-spaced file, are never rows.
        dropped: Where all other columns are used, as in training, those that are not. By default only ``names`` are.
        missing: For some, the codes that stand for a missing value. Those cells are emptied.
    """

    names: Collection[str]
    is_number: Callable[[str], bool]
    dates: Collection[str] = ()
    keeps_empty_rows: bool = False
    dropped: Collection[str] | None = None
    missing: Mapping[str, Collection[str]] = MappingProxyType({})

    def is_used(self, name: str) -> bool:
        """Say whether a column's cells matter."""
        return name in self.names if self.dropped is None else name not in self.dropped


@dataclass(frozen=True)
class Notation:
    """How a table turned out to be written. The default is that of a DataFrame about which nothing is known.

    Attributes:
        header_row: Only a text file or a workbook has one. Its labels have no type of their own.
        unnamed_columns: The places, from 1, of those that hold values, but are left out for lack of a name.
        decimal: The decimal mark that the user gave.
        day_first: The order of dates that the user gave.
        usual_decimal: The mark that the first rows show.
        orders: For some columns, by normalised name, whether the dates so far begin with the day.
    """

    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    unnamed_columns: list[int] | None = None
    decimal: str | None = None
    day_first: bool | None = None
    usual_decimal: str | None = None
    orders: Mapping[str, bool | None] = field(default_factory=dict)

    def shown(self) -> dict[str, Any]:
        """Return the known facts, with the one decimal mark that applies."""
        facts = vars(self) | {"decimal": self.decimal or self.usual_decimal, "usual_decimal": None, "orders": None}
        return {name: fact for name, fact in facts.items() if fact is not None}


UNKNOWN = Notation()


class Table(NamedTuple):
    """Cells, with what it takes to read those that are text as numbers and dates."""

    cells: pd.DataFrame
    notation: Notation = UNKNOWN
