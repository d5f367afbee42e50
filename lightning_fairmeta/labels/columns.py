"""Reading a column of labels, whatever their type."""

import re
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import CodedColumn, code_column, matching, missing_beside, normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Notation
from lightning_fairmeta.tables.numerals import NUMERAL

_MOST_GRADES = 20
_FOR_NUMBERS = "To predict a number, give target_type='continuous'."


def as_in_file(names: list[Any], notation: Notation) -> list[Any]:
    """Give labels from a text file the type that a reader of that file would give them."""
    if not notation.header_row:
        return names
    keys = [normalise(name) for name in names]
    if set(keys) == {"true", "false"}:
        return [key == "true" for key in keys]
    if all(re.fullmatch(r"0|-?[1-9]\d*", key) for key in keys):
        return [int(key) for key in keys]
    return names


def places_among(column: pd.Series, known: list[str]) -> np.ndarray:
    """Return each cell's place among some normalised labels, or -1 where it is missing, and refuse any other value."""
    coded = code_column(column, missing_beside(known))
    matches = [[key] if key in known else matching(key, known) for key in coded.keys]
    if unknown := [name for name, match in zip(coded.names, matches, strict=True) if not match]:
        raise InputError(
            f"Column {column.name!r} holds {quoted(unknown)}, but the model's labels are {quoted(known)}. "
            "Mend those rows, or empty their label."
        )
    return np.array([*(known.index(match[0]) for match in matches), -1])[coded.codes]


def code_labels(column: pd.Series, limit: int, what: str) -> CodedColumn:
    """Code a column of classes, and refuse more of them than a limit."""
    advice = f"Check target=, or join rare values. {_FOR_NUMBERS}"
    limits.check_distinct(column.to_frame(column.name), [column.name], limit, what, advice)
    return code_column(column)


def suggest_type(column: pd.Series) -> str:
    """Say which ``target_type`` suits a column of many values, by its first rows."""
    keys = code_column(column.iloc[:5000]).keys
    if not keys or np.mean([NUMERAL.fullmatch(key) is not None for key in keys]) < 0.9:
        return "To predict each value as a class, give target_type='multiclass'."
    if len(keys) > _MOST_GRADES:
        return _FOR_NUMBERS
    return "To predict each value as a class, give target_type='multiclass', or 'continuous' if it is an amount."


def upper_half(targets: np.ndarray) -> np.ndarray:
    """Mark the targets above their median or, if there are none, at it. Of 0 and 1, that marks the 1."""
    above = targets > np.median(targets)
    return above if above.any() else targets == targets.max()
