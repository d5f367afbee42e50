"""The sizes beyond which a table is refused, before it can exhaust the machine."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from lightning_fairmeta.core.codebook import code_column
from lightning_fairmeta.errors import InputError, quoted

COLUMNS = 10_000
CATEGORIES = 10_000
ENCODED_COLUMNS = 20_000
GROUPS = 100
CLASSES = 100
CLASSES_BY_GROUPS = 200
"""A correction holds a value for each class and group in each row, and solves for as many multipliers."""
GROUPS_FOR_ODDS = 20
"""`DecisionPDFM` searches for these multipliers, in a time that grows with the square of the groups."""
TASKS = 200_000
TOO_MANY_TASKS = "Check that task= names no identifier."
CELLS = 2 * TASKS * GROUPS
"""Rows are counted by task, class and group."""
AUDITED_COLUMNS = 5
INTERSECTIONS = 1000
"""An audit judges every combination of its protected columns, and every pair of groups in each."""
PERIODS = 2000
TASKS_BY_PERIODS = 5_000_000
"""An audit over time has a row for each task and period."""
VALUES_IN_A_CALL = 2**30
"""Encoded values of the rows in one call of ``adapt``, ``predict`` or ``evaluate``."""
LINE = 2**24
"""Characters in a line of text."""
EXPANDED_BYTES = 10**9
EXPANSION = 200
"""A compressed file may expand to so many bytes, or to so many times its size if that is more."""

_SPELLINGS_OF_A_VALUE = 10


def check_limit(count: int, limit: int, what: str, advice: str) -> None:
    """Refuse a count above its limit."""
    if count > limit:
        raise InputError(f"There are {count:,} {what}, but the limit is {limit:,}. {advice}")


def check_columns(count: int) -> None:
    """Refuse a table with too many columns."""
    check_limit(count, COLUMNS, "columns", "Keep those that describe a row best.")


def check_expansion(name: str, size: int, expanded: int) -> None:
    """Refuse a file whose size says too little of the memory that it would take."""
    if expanded > max(EXPANDED_BYTES, EXPANSION * size):
        raise InputError(
            f"{name} expands to over {EXPANDED_BYTES / 1e9:g} GB and over {EXPANSION} times its size, which is the "
            "limit. If it really is such a table, unpack it or save it as CSV."
        )


def check_distinct(table: pd.DataFrame, names: Sequence[Any], limit: int, what: str, advice: str) -> None:
    """Refuse a column with more values than a limit, without the work of coding millions of them."""
    if len(table) <= limit:
        return
    for name in names:
        column = table[name]
        try:
            spellings = pd.Series(column.unique(), name=name)
        except (TypeError, NotImplementedError):
            spellings = column
        if len(spellings) > limit and len(code_column(spellings.iloc[: _SPELLINGS_OF_A_VALUE * limit]).keys) > limit:
            check_limit(len(spellings), limit, f"{what} in {quoted([name])}", advice)
