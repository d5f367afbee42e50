"""Finding the column that tells people apart, where a table has several rows of one person and does not say so."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.tally import Tally
from lightning_fairmeta.core.codebook import MISSING, UNKNOWN_GROUP, code_column, factorize, normalise
from lightning_fairmeta.errors import quoted
from lightning_fairmeta.tables.kinds import detect_kind

_PERSON = (
    r"person|people|patient|applicant|candidate|student|pupil|customer|client|emp(loyee)?|member|user|subject|account"
)
_NAMES_PEOPLE = re.compile(
    r"(?i:(^|[\W_])(id|[pu]id|uuid|guid|key|no|nr|number|ref|ssn|mrn)([\W_]|$)|e-?mail)|[a-z]I[dD]$"
    rf"|(?i:^({_PERSON}|full|case|record)?[\W_]?(id|s|no|nr|num|number|code|key|ref|name)?$)"
)
# These never mix the groups either: a finer coding of a protected column, a given name, and a place for one sex.
_NAMES_GROUPS = re.compile(
    r"(?i)(^|[\W_])(race|ethnic\w*|sex|gender|religion|nationality|country|language|age|group|first|given"
    r"|ward|room|dorm|team|school|prison)([\W_]|id|$)"
)
_LIKE_A_CODE = re.compile(r"\S*(\d|@)\S*")
_WATCHED = 2000
# Identifiers must be expected to mix groups at least this often by chance, and do so under a tenth as often.
_EXPECTED_MIXED = 5
# So many values that all repeat equally often are copies, whatever their column is called.
_LEAST_COPIED = 16


class PersonFinder:
    """Looks at a table's first part, and in later ones at the rows of some of that part's people."""

    def __init__(self) -> None:
        self._parts: list[pd.DataFrame] = []
        self._watched: dict[Any, pd.Series] = {}

    def add(self, part: pd.DataFrame, roles: Collection[Any]) -> None:
        """Take a part of the table. ``roles`` are the headers that cannot tell people apart."""
        if not self._parts:
            self._parts.append(part)
            self._others = [name for name in part.columns if name not in roles and _is_plain(part[name])]
            step = max(1, len(part) // _WATCHED)
            self._watched = {name: part[name][::step].dropna() for name in self._others if looks_like_ids(part[name])}
            return
        for name, watched in self._watched.items():
            again = part[part[name].isin(watched)]
            if 0 < len(again) < len(part) or (len(again) and len(self._parts) < 3):
                self._parts.append(again)

    def find(self, tasks: Sequence[Any], sensitive: Sequence[Any]) -> list[Any]:
        """Return the column whose repeated values keep to one group, as a person does, if there is one."""
        rows = pd.concat(self._parts, ignore_index=True)
        groups = [code_column(rows[name], UNKNOWN_GROUP).codes for name in sensitive]
        found = {}
        for name in self._others:
            codes, cells = factorize(rows[name])
            repeats = np.bincount(codes[codes >= 0], minlength=len(cells))
            is_copied = len(cells) >= _LEAST_COPIED and np.gcd.reduce(repeats) > 1
            may_be_ids = (name in self._watched or is_copied) and not _NAMES_GROUPS.search(str(name))
            if not may_be_ids or repeats.max(initial=0) < 2:
                continue
            blank = [code for code in np.flatnonzero(repeats > 1)[:_WATCHED] if normalise(cells[code]) in MISSING]
            named = (codes >= 0) & ~np.isin(codes, blank)
            # Each task may number its people anew.
            within_tasks = rows.groupby([*tasks, name], sort=False, dropna=False, observed=True).ngroup().to_numpy()
            for people in (codes, within_tasks):
                if any(_keep_to_one(people[named & (group >= 0)], group[named & (group >= 0)]) for group in groups):
                    # Of a visit's ID and a person's, the latter has fewer values.
                    found[name] = name not in self._watched, len(cells)
        return sorted(found, key=found.__getitem__)[:1]


def count_people(
    read: Callable[[list[Any], PersonFinder | None], Tally], person: Iterable[Any]
) -> tuple[Tally, list[str]]:
    """Read a table, and again if it turns out to have a column of people. Return the tally, and notes."""
    if people := list(person):
        return read(people, None), []
    finder = PersonFinder()
    tally = read([], finder)
    found = finder.find(tally.tasks, tally.sensitive)
    if not found:
        return tally, []
    note = (
        f"Rows that share a value of {quoted(found)} look like one person's, and the intervals allow for that. Confirm "
        "it with person=, or remove that column if they are different people."
    )
    return read(found, None), [note]


def _is_plain(column: pd.Series) -> bool:
    return all(pd.api.types.is_scalar(cell) for cell in column.iloc[:100].tolist())


def looks_like_ids(column: pd.Series) -> bool:
    """Say whether a column's name, or else its first cells, suggest identifiers of people."""
    if not _is_plain(column):
        return False
    if _NAMES_PEOPLE.search(str(column.name)):
        return True
    first = column.iloc[:100]
    return all(_LIKE_A_CODE.fullmatch(str(cell)) for cell in first.tolist()) and detect_kind(first) == "category"


def _keep_to_one(people: np.ndarray, groups: np.ndarray) -> bool:
    """Say whether the rows of one person differ in their group far less often than chance would have it."""
    sizes = np.bincount(people)
    shares = np.bincount(groups) / max(1, len(groups))
    sizes, counts = np.unique(sizes[sizes > 1], return_counts=True)
    by_chance = counts @ (1 - (shares ** sizes[:, None]).sum(1))
    mixed = (pd.Series(groups).groupby(people).nunique() > 1).sum()
    return bool(by_chance >= _EXPECTED_MIXED and mixed < by_chance / 10)
