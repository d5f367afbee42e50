"""Codes that stand for a missing value, such as -999: those that the user names, and those that a column shows."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from lightning_fairmeta.core.codebook import factorize, normalise

_CODE = re.compile(r"-[1789]|9|-?(77|88|9+[789]|(\d)\2\2+)(\.9+)?|-?3276[78]|65535|-?214748364[78]")
_PLACEHOLDER_DAY = re.compile(r"(0001|1753|1800|190[014]|19[67]0|2100|3000|\d\d99)-(01-01|12-3[01])")
_MIDNIGHT = " 00:00:00"
_LEAST_ROWS = 3
_MANY_ROWS = 30
# The thin end of a scale can look like a code, so a value that lies near the others must be this common.
_LEAST_SHARE = 0.01
# With no more values than this, it is ordinary for one of them to hold most rows.
_FEW_VALUES = 10


def without_codes(table: pd.DataFrame, missing: Mapping[Any, Collection[Any]]) -> pd.DataFrame:
    """Return a table in which the cells are empty that hold one of their column's codes."""
    if not missing:
        return table
    emptied = table.copy(deep=False)
    for name, codes in missing.items():
        emptied[name] = table[name].mask(_holds_code(table[name], list(map(normalise, codes))))
    return emptied


def _holds_code(column: pd.Series, codes: list[str]) -> np.ndarray:
    if types.is_numeric_dtype(column) and not types.is_bool_dtype(column):
        numbers = pd.to_numeric(np.array(codes, dtype=object), errors="coerce")
        return np.isin(column.to_numpy(float, na_value=np.nan), numbers)
    places, cells = factorize(column)
    keys = {code.removesuffix(_MIDNIGHT) for code in codes}
    is_code = [normalise(cell).removesuffix(_MIDNIGHT) in keys for cell in cells]
    return np.array([*is_code, False])[places]


def codes_among_numbers(numbers: np.ndarray) -> dict[str, float]:
    """Return the numbers that look like codes for a missing value, by their spelling."""
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    usual = _usual_codes(values, counts)
    found = usual + _far_ends(values, counts, np.delete(np.arange(len(values)), usual))
    return {f"{values[place]:.15g}": values[place] for place in found}


def _usual_codes(values: np.ndarray, counts: np.ndarray) -> list[int]:
    """Return the places of the sorted values that are spelled like a code, and stand out from the others."""
    # A lone -999 is a code too, while a lone 999999999 is a slip, which the encoder caps.
    is_end = np.isin(np.arange(len(values)), [0, len(values) - 1]) & (np.abs(values) > 9) & (np.abs(values) < 10**5)
    # Spelling a number is slow, and most can be no code at a glance.
    is_round = (values == values.round()) | ((np.abs(values) > 9) & (np.abs(values) % 1 > 0.89))
    candidates = np.flatnonzero(((counts >= _LEAST_ROWS) | is_end) & is_round).tolist()
    spelled = {place: f"{values[place]:.15g}" for place in candidates}
    suspects = [place for place, text in spelled.items() if _CODE.fullmatch(text)]
    others = np.delete(values, suspects)
    if len(others) < 2:
        return []
    rivals = np.delete(counts, suspects)[others != 0]
    found = []
    for place in suspects:
        value = values[place]
        is_common = counts[place] >= max(_LEAST_ROWS, _LEAST_SHARE * counts.sum())
        is_spike = is_common and _is_spike(counts[place], rivals) and not _is_cap(value, others)
        if is_spike or _is_far(value, others) or _is_off_the_scale(value, others, is_common):
            found.append(place)
    return found


def _far_ends(values: np.ndarray, counts: np.ndarray, rest: np.ndarray) -> list[int]:
    """Return the first and last of the places ``rest``, where the value is far out and has many rows."""
    if len(rest) <= _FEW_VALUES:
        return []
    found = []
    for place in rest[[0, -1]]:
        others = values[rest[rest != place]]
        is_apart = _is_far(values[place], others) or _is_off_the_scale(values[place], others, is_common=False)
        # A large value that is not round may be the size of one task.
        is_plausible = values[place] <= 0 or np.log10(values[place]).is_integer()
        if is_apart and is_plausible and counts[place] >= max(_MANY_ROWS, _LEAST_SHARE * counts.sum()):
            found.append(place)
    return found


def codes_among_days(days: np.ndarray) -> dict[str, float]:
    """Return the usual placeholders of a date, such as 1900-01-01, that are out of place, by their spelling."""
    values, counts = np.unique(days[~np.isnan(days)], return_counts=True)
    whole = np.flatnonzero(values == values.round())
    spelled = {place: str(np.datetime64(int(values[place]), "D")) for place in whole}
    suspects = [place for place, text in spelled.items() if _PLACEHOLDER_DAY.fullmatch(text)]
    others = np.delete(values, suspects)
    if not len(others):
        return {}
    found = {}
    for place in suspects:
        is_outside = not others[0] - 366 <= values[place] <= others[-1] + 366
        if is_outside or _is_spike(counts[place], np.delete(counts, suspects)):
            found[spelled[place]] = values[place]
    return found


def _is_far(value: float, others: np.ndarray) -> bool:
    """Say whether a value lies over twice the range of some sorted ones away."""
    return max(others[0] - value, value - others[-1]) > 2 * (others[-1] - others[0])


def _is_cap(value: float, others: np.ndarray) -> bool:
    """Say whether some sorted values run right up to one above them all."""
    return 0 < value - others[-1] <= np.diff(others).max()


def _is_off_the_scale(value: float, others: np.ndarray, is_common: bool) -> bool:
    """Say whether a value is negative among amounts, or lies beyond a scale of whole steps, as 9 does after 1 to 5."""
    if value < 0:
        return len(others) > 3 and others[0] >= 0 and (is_common or others[0] - value > 1)
    return is_common and (np.diff(others) == 1).all() and value > others[-1] + 1 and len(others) <= _FEW_VALUES


def _is_spike(count: int, other_counts: np.ndarray) -> bool:
    """Say whether a value has five times the rows of any of many others. Favourite prices and hours have rivals."""
    return len(other_counts) > _FEW_VALUES and count >= 5 * other_counts.max()
