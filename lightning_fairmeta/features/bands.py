"""Binning a column into a few readable values, none of which stands for only a few people."""

import math
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import code_column
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.identifiers import is_identifier
from lightning_fairmeta.tables.dialect import Notation
from lightning_fairmeta.tables.kinds import Kind, as_numbers, typed

EMPTY = "(empty)"
OTHERS = "(other values)"
# So few numbers, such as grades or children, are clearer one by one than as ranges.
_MOST_SINGLE_NUMBERS = 8
_QUARTILES = (0.25, 0.5, 0.75)


def names_people(column: pd.Series, kind: Kind) -> bool:
    """Say whether a column tells people apart. One that names places, such as the task, does not."""
    one_code = np.zeros(len(column), dtype=int)
    return is_identifier(column, kind, tasks=one_code, groups=one_code)


def in_bands(column: pd.Series, kind: Kind, notation: Notation, min_cell: int) -> pd.Categorical:
    """Return each row's value as text, or for numbers and dates its range.

    Values of under ``min_cell`` rows are pooled, if need be with the next rarest, so that no subtraction gives them
    away. With fewer rows than that in all, every row is NaN.
    """
    codes, names = _coded(column, kind, notation)
    values = np.array([*names, EMPTY], dtype=object)[codes]
    sizes = pd.Series(values).value_counts(ascending=True)
    is_pooled = sizes < min_cell
    if 0 < sizes[is_pooled].sum() < min_cell:
        is_pooled.iloc[: is_pooled.sum() + 1] = True
    values[pd.Series(values).isin(sizes.index[is_pooled])] = OTHERS
    if len(values) < min_cell:
        values[:] = None
    return pd.Categorical(values, list(dict.fromkeys([*names, EMPTY, OTHERS])))


def _coded(column: pd.Series, kind: Kind, notation: Notation) -> tuple[np.ndarray, list[str]]:
    """Return each row's code, which is -1 where it is empty, and the names of the codes in their order."""
    if kind == "number" and pd.api.types.is_float_dtype(column):
        return _ranges(column.to_numpy(float, na_value=np.nan), kind)
    # A column that the model never read may hold words among its numbers.
    with suppress(InputError):
        if kind != "category" and not pd.api.types.is_bool_dtype(column):
            numbers = as_numbers(typed(column, kind, notation), kind)
            return _ranges(np.floor(numbers) if kind == "date" else numbers, kind)
    coded = code_column(column)
    return coded.codes, list(map(str, coded.names))


def _ranges(numbers: np.ndarray, kind: Kind) -> tuple[np.ndarray, list[str]]:
    known = ~np.isnan(numbers)
    distinct = np.unique(numbers[known])
    if len(distinct) <= _MOST_SINGLE_NUMBERS:
        return np.where(known, distinct.searchsorted(numbers), -1), [_written(value, kind) for value in distinct]
    edges = _round_edges(numbers[np.isfinite(numbers)])
    texts = [_written(edge, kind) for edge in edges]
    above = "after" if kind == "date" else "over"
    between = [f"{above} {low}, up to {high}" for low, high in pairwise(texts)]
    return np.where(known, edges.searchsorted(numbers), -1), [f"up to {texts[0]}", *between, f"{above} {texts[-1]}"]


def _round_edges(numbers: np.ndarray) -> np.ndarray:
    """Return the quartiles, rounded to the second digit of the spread, which also keeps one row's value out of them."""
    distinct = np.unique(numbers)
    quartiles = np.quantile(numbers, _QUARTILES, method="inverted_cdf")
    spread = np.ptp(quartiles) or np.ptp(np.quantile(distinct, _QUARTILES))
    digits = 1 - math.floor(math.log10(spread))
    if (distinct % 1 == 0).all():
        digits = min(digits, 0)
    # Where many rows have the highest value, it gets a range of its own.
    return np.unique(quartiles.clip(max=distinct[-2]).round(digits))


def _written(number: float, kind: Kind) -> str:
    if kind == "date":
        return str(np.datetime64(math.floor(number), "D"))
    # Four digits may be a year, which takes no comma.
    return f"{number:z,.12g}" if abs(number) >= 10_000 else f"{number:z.12g}"
