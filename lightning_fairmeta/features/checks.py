"""What would mislead a model in a table that can be read. Each check returns its reasons to refuse the table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import NO_ANSWER, UNKNOWN_GROUP, CodedColumn, normalise, places_by_code
from lightning_fairmeta.errors import as_amount, counted, quoted, warn
from lightning_fairmeta.labels.numbers import robust_spread
from lightning_fairmeta.tables.missing import codes_among_numbers
from lightning_fairmeta.tables.spellings import lookalikes, measurement_as_groups

_LEAST_ROWS = 20
# A group with this share of its tasks' rows would not be absent from the others by chance.
_COMMON = 0.1
# A standard deviation inflated so much turns the default bound on a gap, .02, into an audit's, .1.
_MOST_INFLATION = 5
_ROWS_OF_A_TASK = 30
# Tasks that share a unit lie within the first factor of the usual size. Months and years are 12 apart.
_SAME_UNIT = 3
_OTHER_UNIT = 8
# In standard deviations of the tasks' log medians. California's share of people who speak little English lies at 5.
_OUTLYING_TASK = 6


def each_column(names: Sequence[Any]) -> str:
    """Begin a sentence, whose verb is singular, about one column or several."""
    return f"Column {quoted(names)}" if len(names) == 1 else f"Each of the columns {quoted(names)}"


def codes_in_role(name: Any, numbers: np.ndarray) -> list[str]:
    """Name the codes such as -999 in a label or a protected column, whose rows are not ours to leave out."""
    codes = list(codes_among_numbers(numbers))
    if not codes:
        return []
    return [
        f"Column {name!r} holds {', '.join(codes)}, which looks like a code for a missing value. Say that it is with "
        f"missing={{{name!r}: [{', '.join(codes)}]}}, or that it is not with kinds={{{name!r}: 'number'}}."
    ]


def unknown_as_class(name: Any, classes: Sequence[Any]) -> list[str]:
    """Name the classes of a label that say that it is not known."""
    unknown = [value for value in classes if normalise(value) in NO_ANSWER]
    if not unknown:
        return []
    return [
        f"The label {quoted(unknown)} would count as a class. Say that it is missing with "
        f"missing={{{name!r}: {unknown}}}, or that it is a class with kinds={{{name!r}: 'category'}}."
    ]


def extreme_amounts(name: Any, amounts: np.ndarray) -> list[str]:
    """Report a few extreme labels that set the standard deviation, which is the unit of every gap."""
    if amounts.std() <= _MOST_INFLATION * robust_spread(amounts, np.ones(len(amounts))) or not np.ptp(amounts):
        return []
    return [
        f"A few values of {name!r}, such as {amounts[abs(amounts - amounts.mean()).argmax()]:.10g}, make up nearly all "
        "of its standard deviation, and would hide a gap between the others. Mend those cells, list them in missing=, "
        "or take the logarithm."
    ]


def unfit_groups(name: Any, groups: CodedColumn, tasks: np.ndarray) -> list[str]:
    """Report a protected column that is a measurement, or spells one group in two ways."""
    are_numbered = "0" in groups.keys or "1" in groups.keys
    as_measurement = [] if are_numbered else measurement_as_groups(groups.keys, name)
    return lookalikes(groups, [name]) or as_measurement or _respelled_groups(name, groups, tasks)


def _respelled_groups(name: Any, groups: CodedColumn, tasks: np.ndarray) -> list[str]:
    """Name a common group that every other task has replaced with groups which it never meets."""
    counts = np.zeros((tasks.max() + 1, len(groups.keys)), dtype=int)
    np.add.at(counts, (tasks, groups.codes), 1)
    counts = counts[(counts > 0).sum(1) > 1]

    def is_common(rows: np.ndarray, among: np.ndarray) -> bool:
        return rows.sum() >= max(_LEAST_ROWS, _COMMON * among.sum())

    for code, group in enumerate(groups.names):
        with_it = counts[counts[:, code] > 0]
        without_it = counts[counts[:, code] == 0]
        is_replacement = ~with_it.any(0) & without_it.any(0)
        replaced = without_it[:, is_replacement]
        if replaced.any(1).all() and is_common(with_it[:, code], with_it) and is_common(replaced, without_it):
            return [
                f"In {name!r}, some tasks have the group {group!r}, and all others have "
                f"{quoted(np.array(groups.names, dtype=object)[is_replacement])} instead. Spell each group in one way."
            ]
    return []


def rows_by_task(tasks: np.ndarray) -> np.ndarray:
    """Return the places, (tasks, rows), of equally many rows from each task that has enough to show its unit."""
    large = [places for places in places_by_code(tasks, tasks.max() + 1) if len(places) >= _ROWS_OF_A_TASK]
    spread = [places[np.arange(_ROWS_OF_A_TASK) * len(places) // _ROWS_OF_A_TASK] for places in large]
    return np.array(spread, dtype=int).reshape(-1, _ROWS_OF_A_TASK)


def other_unit(name: Any, numbers: np.ndarray, task_names: Sequence[Any]) -> list[str]:
    """Name the tasks in which a column, (tasks, rows), is many times as large or small as in the rest, which agree."""
    sizes = np.where(numbers == 0, np.nan, np.abs(numbers))
    judged = np.flatnonzero(np.isfinite(sizes).mean(1) > 0.5)
    quartiles = np.log(pd.DataFrame(sizes[judged]).quantile([0.25, 0.5, 0.75], axis=1).to_numpy().T)
    # A column that is constant within a task describes the task, and tasks may differ by any factor.
    varies = quartiles[:, 0] < quartiles[:, 2]
    if varies.sum() < 4:
        return []
    quartiles = quartiles[varies]
    usual = quartiles[quartiles[:, 1].argsort()[len(quartiles) // 2]]
    shifts = quartiles - usual
    is_other = (shifts.min(1) > np.log(_OTHER_UNIT)) | (shifts.max(1) < -np.log(_OTHER_UNIT))
    if not is_other.any() or (np.abs(shifts[~is_other, 1]) < np.log(_SAME_UNIT)).mean() < 0.9:
        return []
    # Where the other tasks differ widely among themselves, a large factor may be no more than their tail.
    is_other &= np.abs(shifts[:, 1]) > _OUTLYING_TASK * shifts[~is_other, 1].std()
    if not is_other.any():
        return []
    others = [task_names[task] for task in judged[varies][is_other]]
    return [
        f"Column {name!r} is around {as_amount(np.exp(quartiles[is_other][0, 1]))} in the task {quoted(others, 3)}, "
        f"but around {as_amount(np.exp(usual[1]))} in the others. Bring it to one unit, leave it out with drop=, or "
        f"confirm it with kinds={{{name!r}: 'number'}}."
    ]


def na_as_task(table: pd.DataFrame, tasks: CodedColumn, columns: Sequence[Any]) -> list[str]:
    """Report a task named NA, where NA stands for a missing value in other columns."""
    if "na" not in tasks.keys or not table.iloc[:5000].drop(columns=list(columns)).isin(["NA"]).to_numpy().any():
        return []
    return [f"'NA' counts as a task of {quoted(columns)}. If it is missing, give missing={{{columns[0]!r}: 'NA'}}."]


def warn_left_out(index: pd.Index, columns: Sequence[Any], cells: pd.DataFrame | None = None) -> None:
    """Count and name the rows that lack a value which they need. ``cells`` are what they hold instead."""
    held = [] if cells is None else pd.unique(cells.to_numpy(dtype=object).ravel())
    texts = [cell for cell in held if isinstance(cell, str) and normalise(cell)]
    spelled = [text for text in texts if normalise(text) in UNKNOWN_GROUP]
    places = quoted(index, 5) if len(index) <= 1000 else f"{quoted(index[:5])} and more"
    lack = "has" if len(index) == 1 else "have"
    warn(
        f"{counted(len(index), 'row')} {lack} no value in {quoted(columns)} and will be left out: at index {places}."
        + (f" {quoted(spelled)} counts as missing; rename it if it is a value." if spelled else "")
    )
