"""The columns of a training table that have no role, and so may be features."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import UNKNOWN_GROUP, code_column
from lightning_fairmeta.errors import WarnOnce
from lightning_fairmeta.features.checks import each_column
from lightning_fairmeta.features.encoding import Encoder, ReadColumn
from lightning_fairmeta.features.identifiers import is_identifier
from lightning_fairmeta.features.roles import Roles
from lightning_fairmeta.processes import in_threads
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Notation
from lightning_fairmeta.tables.kinds import Kind, as_numbers, detect_kind, typed
from lightning_fairmeta.tables.missing import codes_among_days, codes_among_numbers

_MOST_CODES_NAMED = 5


@dataclass
class FeatureColumns:
    """The feature columns' kinds, parsed values and codes for a missing value, each worked out once.

    Attributes:
        frame: The table's cells, without the user's codes for a missing value. ``as_written`` still has those.
        names: The headers of the columns that have no role.
        tasks: Each row's task, and ``groups`` its group, by which identifiers are told.
        finds_codes: Whether to look for more codes than the user's.
    """

    frame: pd.DataFrame
    as_written: pd.DataFrame
    notation: Notation
    roles: Roles
    names: list[Any]
    tasks: np.ndarray
    groups: np.ndarray
    finds_codes: bool
    parsed: dict[tuple[Any, Kind], pd.Series] = field(default_factory=dict, init=False)
    _found_codes: dict[Any, dict[str, float]] = field(default_factory=dict, init=False)
    _warn_once: WarnOnce = field(default_factory=WarnOnce, init=False)

    @cached_property
    def kinds(self) -> dict[Any, Kind]:
        """The kind of each column that is no identifier."""
        kinds = in_threads(self._kind_of, [self.frame[name] for name in self.names], self.frame.size)
        return {name: kind for name, kind in zip(self.names, kinds, strict=True) if kind}

    def _kind_of(self, column: pd.Series) -> Kind | None:
        if column.name in self.roles.kinds:
            return self.roles.kinds[column.name]
        kind = detect_kind(column, self.notation)
        return None if is_identifier(column, kind, self.tasks, self.groups) else kind

    @property
    def identifiers(self) -> list[Any]:
        """The columns that are no features, since they name rows, people or places."""
        return [name for name in self.names if name not in self.kinds]

    def warn_of_identifiers(self, used: Collection[str]) -> None:
        """Name the identifiers, except those that are used in another way."""
        names = [name for name in self.identifiers if str(name) not in used]
        if not names:
            return
        kept = {str(names[0]): detect_kind(self.frame[names[0]], self.notation)}
        self._warn_once(
            f"{each_column(names)} looks like an identifier of rows, people or places, and is left out of the "
            f"features. Name it in drop= to confirm that, or keep it as in kinds={kept}."
        )

    def check_categories(self, kinds: Mapping[Any, Kind]) -> None:
        """Refuse a column with too many categories."""
        advice = "If it is an identifier or free text, leave it out with drop=. Or join its rare values."
        categories = [name for name, kind in kinds.items() if kind == "category"]
        limits.check_distinct(self.frame, categories, limits.CATEGORIES, "categories", advice)

    def typed(self, kinds: Mapping[Any, Kind]) -> pd.DataFrame:
        """Return some columns in the types of their kinds. Each is parsed whole, since any cell may show how."""
        # The encoder reads a category's codes for missing itself, and so learns how they are spelled.
        new = {
            (name, kind): (self.as_written if kind == "category" else self.frame)[name]
            for name, kind in kinds.items()
            if (name, kind) not in self.parsed
        }

        def parse(key: tuple[Any, Kind]) -> pd.Series:
            _, kind = key
            return typed(new[key], kind, self.notation).reset_index(drop=True)

        self.parsed.update(zip(new, in_threads(parse, new, len(new) * len(self.frame)), strict=True))
        columns = {name: self.parsed[name, kind] for name, kind in kinds.items()}
        return pd.DataFrame(columns, index=pd.RangeIndex(len(self.frame)), copy=False)

    def fit_encoder(self, kinds: Mapping[Any, Kind], rows: np.ndarray) -> Encoder:
        """Fit an encoder of some columns on some rows."""
        return Encoder.fit(self.typed(kinds), kinds, rows, self.missing(kinds), self.groups, self.tasks)

    def read_by(self, encoder: Encoder) -> list[ReadColumn]:
        """Return an encoder's columns as it reads them."""
        return encoder.read(self.typed(encoder.headers(self.frame)).set_axis(self.frame.index))

    def values(self, name: Any, kind: Kind, rows: np.ndarray) -> np.ndarray:
        """Return a column in some rows as numbers, or as the codes of categories. What is not known is NaN."""
        if kind == "category":
            codes = code_column(self.frame[name].iloc[rows], UNKNOWN_GROUP).codes
            return np.where(codes < 0, np.nan, codes)
        found = list(self._codes_in(name, kind).values())
        numbers = as_numbers(self.typed({name: kind})[name].iloc[rows], kind)
        return np.where(np.isin(numbers, found), np.nan, numbers)

    def missing(self, kinds: Mapping[Any, Kind]) -> dict[Any, list[Any]]:
        """Return some columns' codes for a missing value: the user's, and those that they show, which are named."""
        found = {name: list(self._codes_in(name, kind)) for name, kind in kinds.items()}
        named = [f"{code} in {name!r}" for name, codes in found.items() for code in codes]
        if named:
            more = " and others" if len(named) > _MOST_CODES_NAMED else ""
            subject = "The value" if len(named) == 1 else "Each of the values"
            first = next(name for name, codes in found.items() if codes)
            self._warn_once(
                f"{subject} {', '.join(named[:_MOST_CODES_NAMED])}{more} is read as missing. List it in missing= to "
                f"confirm that, or keep a real value as in kinds={{{str(first)!r}: {kinds[first]!r}}}."
            )
        return {name: [*self.roles.missing.get(name, ()), *codes] for name, codes in found.items()}

    def _codes_in(self, name: Any, kind: Kind) -> dict[str, float]:
        if kind == "category" or name in self.roles.kinds or not self.finds_codes:
            return {}
        if name not in self._found_codes:
            find = codes_among_days if kind == "date" else codes_among_numbers
            self._found_codes[name] = find(as_numbers(self.typed({name: kind})[name], kind))
        return self._found_codes[name]
