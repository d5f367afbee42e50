"""The codebook: when two cells are one label, group or task, and when a cell holds none. All entry points use it."""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.errors import InputError, quoted

MISSING = frozenset(
    {"", "?", "-", "--", ".", "..", "na", "n/a", "n.a.", "nan", "-nan", "null", "#n/a", "#na", "<na>", "nat", "\\n"}
    | {"(null)", "<null>", "(blank)", "#null!"}
)
MAYBE_MISSING = frozenset({"none", "nil", "missing", "unknown", "not available", "not applicable"})
"""Missing among numbers and dates, but values of their own among words."""
NO_ANSWER = frozenset({"missing", "unknown", "not known", "not available", "not recorded"})
"""Words that say that a value is not known. Unlike "none", they are never an answer."""
UNKNOWN_GROUP = (
    MISSING
    | NO_ANSWER
    | {"unspecified", "not specified", "not stated", "not reported", "unreported", "undisclosed", "not disclosed"}
    | {"declined", "declined to answer", "decline to state", "refused", "prefer not to say", "prefer not to answer"}
)
"""Missing in a protected column."""
NO_TASK = MISSING - {"na"}
"""Missing in a task column, where NA is also Namibia, North America and any number of sites."""
_WHOLE_WITH_DECIMALS = re.compile(r"(-?\d+)(\.0*|,00?)")
# Dashes and apostrophes as a word processor sets them, and characters that cannot be seen.
_TYPOGRAPHY = str.maketrans("\u2010\u2013\u2014\u2212\u2018\u2019", "----''", "\0\u00ad\u200b\u200e\u200f\u2060\ufeff")
# The command line and YAML turn "yes" into True, and programs write True as "true" or as 1.
_SYNONYMS = ({"true", "yes", "on", "1"}, {"false", "no", "off", "0"})
_JOINT = "\x1f"


def normalise(value: Any, trim_zeros: bool = True) -> str:
    """Return a value's key, in which letter case, spacing, typography and a trailing ``.0`` do not count.

    >>> normalise(" YES "), normalise(1.0), normalise("1,0"), normalise("007")
    ('yes', '1', '1', '007')
    """
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = str(value)
    if not text.isascii() or "\0" in text:
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    text = " ".join(text.split()).casefold()
    if trim_zeros and (whole := _WHOLE_WITH_DECIMALS.fullmatch(text)):
        return whole[1]
    return text


def matching(value: Any, keys: Sequence[str]) -> list[str]:
    """Return the keys that a value stands for: its own, or else those that say yes or no as it does."""
    key = normalise(value)
    if key in keys:
        return [key]
    return [other for synonyms in _SYNONYMS if key in synonyms for other in keys if other in synonyms]


def plain(value: Any) -> str | int | float | bool:
    """Return a value in a form that JSON holds, as it would be shown."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | float | np.number):
        return int(value) if float(value).is_integer() else float(value)
    return " ".join(str(value).split())


def as_list(value: Any) -> list[Any]:
    """Read an argument that is one value, several or None."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


class CodedColumn(NamedTuple):
    """A column as integer codes, -1 where missing, into its sorted normalised ``keys`` and their ``names``."""

    codes: np.ndarray
    keys: list[str]
    names: list[Any]

    def recode(self, keys: Sequence[str], unknown: int = -1) -> np.ndarray:
        """Return codes into another list of keys. Missing stays -1."""
        places = {key: place for place, key in enumerate(keys)}
        return np.array([*(places.get(key, unknown) for key in self.keys), -1])[self.codes]

    def spelled_as(self, keys: Sequence[str]) -> "CodedColumn":
        """Let True stand for yes or 1, and False likewise, where the known keys are no more than two."""
        if len(set(keys) - {""}) > 2:
            return self
        return self._replace(keys=[(matching(key, keys) or [key])[0] for key in self.keys])

    def outside(self, keys: Collection[str]) -> list[Any]:
        """Name the values that are not among some keys."""
        known = set(keys)
        return [name for key, name in zip(self.keys, self.names, strict=True) if key not in known]

    def select(self, rows: np.ndarray) -> "CodedColumn":
        """Keep some rows, none of them missing, and only the values that they hold."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return CodedColumn(codes, [self.keys[code] for code in used], [self.names[code] for code in used])


class Spellings:
    """Gives the distinct cells of a column codes that stay the same from one part of a table to the next."""

    def __init__(self) -> None:
        self._codes: dict[Any, int] = {"": 0}

    @property
    def cells(self) -> list[Any]:
        """The distinct cells so far that are not empty."""
        return list(self._codes)[1:]

    def add(self, column: pd.Series) -> np.ndarray:
        """Return the codes of some rows. A null is an empty cell."""
        codes, cells = factorize(column)
        known = self._codes
        return np.array([*(known.setdefault(cell, len(known)) for cell in cells.tolist()), 0])[codes]

    def decode(self, codes: Any) -> pd.Categorical:
        """Undo `add`."""
        return pd.Categorical.from_codes(codes, pd.Index(list(self._codes), dtype=object))


def places_by_code(codes: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the places of the rows whose code is -1, and then those of each code from 0."""
    return np.split(codes.argsort(kind="stable"), np.bincount(codes + 1, minlength=count + 1).cumsum()[:-1])


@lru_cache(maxsize=4)
def sampled(rows: int) -> np.ndarray:
    """Return the places of a fixed random sample of at most 5,000 rows."""
    return np.random.default_rng(0).choice(rows, min(rows, 5000), replace=False)


def factorize(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return codes, -1 where a cell is null, into a column's distinct cells."""
    try:
        return pd.factorize(column)
    except (TypeError, NotImplementedError) as error:
        raise InputError(
            f"Column {column.name!r} holds lists or other containers. Give one value a cell, or put it in drop=."
        ) from error


def missing_beside(keys: Iterable[str], missing: frozenset[str] = MISSING) -> frozenset[str]:
    """Return the spellings of a missing value, less those that are among a column's known keys."""
    return missing - {part for key in keys for part in key.split(_JOINT) if part}


def code_column(column: pd.Series, missing: Collection[str] = MISSING, exact: bool = False) -> CodedColumn:
    """Code a column. Each value is named as it was first spelled. With ``exact``, only spacing does not count."""
    codes, cells = factorize(column)
    spellings = cells.tolist()
    keys = [normalise(spelling) for spelling in spellings]
    # Beside a plus, a minus is a value.
    absent = set(missing) - {"-"} if "+" in keys else missing
    is_value = [key not in absent for key in keys]
    if exact:
        keys = [str(plain(spelling)) for spelling in spellings]
    first: dict[str, Any] = {}
    for key, spelling in compress(zip(keys, spellings, strict=True), is_value):
        first.setdefault(key, spelling)
    kept = sorted(first)
    return CodedColumn(CodedColumn(codes, keys, []).recode(kept), kept, [plain(first[key]) for key in kept])


def code_columns(
    table: pd.DataFrame, names: Sequence[Any], missing: Collection[str] = MISSING, exact: bool = False
) -> CodedColumn:
    """Code the combinations of some columns that occur. A row that lacks one of them is missing."""
    joint = code_column(table[names[0]], missing, exact)
    for name in names[1:]:
        other = code_column(table[name], missing, exact)
        present = (joint.codes >= 0) & (other.codes >= 0)
        used, inverse = np.unique(joint.codes[present] * len(other.keys) + other.codes[present], return_inverse=True)
        codes = np.full(len(table), -1)
        codes[present] = inverse
        pairs = [divmod(int(code), len(other.keys)) for code in used]
        joint = CodedColumn(
            codes,
            [joint.keys[left] + _JOINT + other.keys[right] for left, right in pairs],
            [f"{joint.names[left]} / {other.names[right]}" for left, right in pairs],
        )
    return joint


def code_tasks(table: pd.DataFrame, headers: Sequence[Any], exact: bool = False) -> CodedColumn:
    """Code the tasks that some columns name. Without any, all rows are of one, which is called "all"."""
    if not headers:
        return CodedColumn(np.zeros(len(table), dtype=int), ["all"], ["all"])
    return code_columns(table, headers, NO_TASK, exact)


def joint_key(name: Any) -> str:
    """Return the key of a name from `code_columns`, or of a sequence of its parts."""
    return _JOINT.join(normalise(part) for part in as_list(name))


def key_parts(key: str) -> list[str]:
    """Undo `joint_key`."""
    return key.split(_JOINT)


def digest(key: str) -> str:
    """Return the hash by which a model remembers a name."""
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def find_columns(table: pd.DataFrame, names: Sequence[Any], role: str, taken: Sequence[Any] = ()) -> list[Any]:
    """Return the table's own headers for some names, whatever their letter case and spacing.

    Args:
        taken: Columns with another role, which an error does not suggest.
    """
    headers = {normalise(header): header for header in table.columns}
    if absent := [name for name in names if normalise(name) not in headers]:
        close = get_close_matches(normalise(absent[0]), headers.keys() - set(map(normalise, [*names, *taken])), n=1)
        hint = f" Did you mean {headers[close[0]]!r}?" if close else ""
        if "," in str(absent[0]):
            hint = """ Give several as a list, with quotes round a name that has punctuation: '[id,"Smoker?"]'."""
        raise InputError(
            f"The table has no column {quoted(absent)} for {role}.{hint} Its columns are {quoted(table.columns, 30)}."
        )
    return [headers[normalise(name)] for name in names]
