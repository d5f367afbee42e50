"""Recognising the result of a GROUP BY, whose rows would each count as one person."""

import re
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import factorize, normalise
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.tables.dialect import Notation
from lightning_fairmeta.tables.kinds import as_numbers, detect_kind

_NAMES_A_COUNT = re.compile(
    r"n|cnt|size|total|freq(uency)?|(.*[\W_]|head)?counts?([\W_].*)?|(n_|num_)?(rows|people|persons|applicants)"
)
_MOST_COLUMNS = 12
_ROWS_TO_DETECT = 200
# Among people, at least this many pairs of rows that are otherwise alike would share their decision too.
_EXPECTED_ALIKE = 6


def refuse_unnamed_counts(part: pd.DataFrame, roles: list[Any], notation: Notation) -> None:
    """Refuse a table with whole numbers, in which many rows differ only in their decision and no two are alike.

    Args:
        roles: The columns that the audit reads, of which the first is the decision.
    """
    if len(part.columns) > _MOST_COLUMNS:
        return
    first = part.iloc[:_ROWS_TO_DETECT]
    others = [name for name in part.columns.drop(roles) if first[name].map(pd.api.types.is_scalar).all()]
    numbers = [name for name in others if detect_kind(first[name], notation) == "number"]
    whole = [name for name in numbers if _could_count(as_numbers(first[name], "number", notation))]
    if not whole:
        return
    named = [name for name in whole if _NAMES_A_COUNT.fullmatch(normalise(name))]
    count = max(named or whole, key=lambda name: first[name].nunique())
    codes = {name: factorize(part[name])[0] for name in (*roles, *others) if name != count}
    # A number with few values, such as the year, may be a key as well.
    words = [name for name in codes if name not in numbers]
    with_numbers = [name for name in codes if name in words or 8 * codes[name].max() < len(part)]
    for keys in (words, with_numbers):
        if _is_grouped(pd.DataFrame(np.stack([codes[name] for name in keys], axis=1)), bool(named)):
            raise InputError(
                f"The table looks like counts: no two rows are alike, and {count!r} holds whole numbers. Give "
                f"count={count!r}, or remove that column if each row is one person."
            )


def _could_count(numbers: np.ndarray) -> bool:
    return bool(len(numbers) and (numbers == numbers.round()).all() and numbers.min() >= 0 and numbers.max() > 1)


def _is_grouped(keys: pd.DataFrame, has_named_count: bool) -> bool:
    """Say whether rows are those of a GROUP BY. Column 0 is the decision."""
    decisions = keys[0].nunique()
    if decisions > max(2, len(keys) // 2) or keys.duplicated().any():
        return False
    repeats = keys.drop(columns=0).duplicated().sum()
    return bool(10 * repeats >= len(keys) and (has_named_count or repeats >= _EXPECTED_ALIKE * decisions))
