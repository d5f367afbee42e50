"""The reasons to refuse a fit on a table, which ``check=False`` overrules."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import code_column, find_columns, sampled
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.features import checks, scales
from lightning_fairmeta.features.copies import copies_amounts, copies_classes
from lightning_fairmeta.features.profile import LEAST_ROWS
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.tables.kinds import Kind, numbers_as_text

_MOST_NAMED = 5
# Up to this share of the rows, those of rare groups are a few odd ones.
_MOST_RARE = 0.05


def check_table(table: TaskTable, kinds: Mapping[Any, Kind], rows: np.ndarray, scores: Sequence[ScoreColumn]) -> None:
    """Refuse a table that would mislead a model."""
    problems = [*problems_of(table, kinds, rows), *_of_scores(table, scores, rows)]
    if problems:
        raise InputError(" ".join([*problems[:_MOST_NAMED], "To fit on the table as it is, give check=False."]))


def problems_of(table: TaskTable, kinds: Mapping[Any, Kind], rows: np.ndarray) -> list[str]:
    """Return what is wrong with a table's label, its groups and some features, for a fit on some rows."""
    return [*_of_label(table, rows), *_of_groups(table), *_copies(table, kinds, rows), *_of_units(table, kinds)]


def _of_label(table: TaskTable, rows: np.ndarray) -> list[str]:
    name = table.roles.target
    if name in table.roles.kinds:
        return []
    if table.labels.is_amount:
        return checks.codes_in_role(name, table.targets) or checks.extreme_amounts(name, table.targets[rows])
    numbers = _as_numbers(table.frame[name])
    return checks.codes_in_role(name, numbers) or checks.unknown_as_class(name, table.labels.class_names)


def _of_groups(table: TaskTable) -> Iterator[str]:
    for name, groups in table.protected.items():
        if name not in table.roles.kinds:
            yield from checks.codes_in_role(name, _as_numbers(table.frame[name]))
            yield from checks.unfit_groups(name, groups, table.tasks)
    if table.rare_rows > _MOST_RARE * (table.rare_rows + len(table.targets)):
        yield (
            f"{table.rare_rows:,} rows are in groups of {quoted(table.roles.sensitive)} that have under {LEAST_ROWS} "
            "rows each, which is too many to leave out. Join rare groups, or protect fewer columns."
        )
    has_label = table.counts.sum(0) > 0
    if len(has_label) > 1 and (has_label.sum(0) == 1).all():
        yield f"Each group of {quoted(table.roles.sensitive)} has only one label. Check sensitive= and target=."


def _of_scores(table: TaskTable, columns: Sequence[ScoreColumn], rows: np.ndarray) -> Iterator[str]:
    names = find_columns(table.frame, [column.name for column in columns], "score_column=")
    for place, (name, column) in enumerate(zip(names, columns, strict=True)):
        if name in table.roles.kinds:
            continue
        scores = column.read(table.frame[name], table.notation)[rows]
        its_class = place if len(columns) > 1 else 1
        labels = table.targets[rows] if table.labels.is_amount else table.classes[rows] == its_class
        tasks = np.array(table.task_names, dtype=object)[table.tasks[rows]]
        yield from scales.codes_in_score(name, scores) or scales.other_scale(name, scores, labels, tasks)


def _as_numbers(column: pd.Series) -> np.ndarray:
    """Return the cells of a column of few values as numbers, and NaN for its words."""
    coded = code_column(column)
    return pd.to_numeric(pd.Series([*coded.keys, None]), errors="coerce").to_numpy(float)[coded.codes]


def _copies(table: TaskTable, kinds: Mapping[Any, Kind], rows: np.ndarray) -> Iterator[str]:
    sample = rows[sampled(len(rows))]
    # Parsed together, the columns share the cores.
    table.features.typed(kinds)
    of_label = []
    of_groups: dict[Any, list[Any]] = {name: [] for name in table.protected}
    for name, kind in kinds.items():
        values = table.features.values(name, kind, sample)
        is_number = kind != "category"
        if table.labels.is_amount:
            is_copy = copies_amounts(values, is_number, table.targets[sample])
        else:
            is_copy = copies_classes(values, is_number, table.classes[sample])
        if is_copy:
            of_label.append(name)
        for protected, groups in table.protected.items():
            if copies_classes(values, is_number, groups.codes[sample]):
                of_groups[protected].append(name)
    if of_label:
        yield (
            f"{checks.each_column(of_label)} alone gives away the label {table.roles.target!r}, so accuracy would "
            "look better than it is. Leave it out with drop=."
        )
    for protected, names in of_groups.items():
        if names:
            yield (
                f"{checks.each_column(names)} alone gives away the protected column {protected!r}, so decisions "
                "would rest on the group. Leave it out with drop=."
            )


def _of_units(table: TaskTable, kinds: Mapping[Any, Kind]) -> Iterator[str]:
    """Name the features with mixed or written units. All tasks are judged, so that no split changes the verdict."""
    by_task = checks.rows_by_task(table.tasks)
    task_names = [table.task_names[task] for task in table.tasks[by_task[:, 0]]]
    for name, kind in kinds.items():
        if name in table.roles.kinds:
            continue
        if kind == "number" and len(by_task):
            numbers = table.features.values(name, kind, by_task.ravel()).reshape(by_task.shape)
            yield from checks.other_unit(name, numbers, task_names)
        if cells := numbers_as_text(table.frame[name], kind):
            yield (
                f"Column {name!r} holds numbers, but {quoted(cells, 3)} would make a category of each. Take off the "
                f"unit, list words for a missing value in missing=, or confirm it with kinds={{{name!r}: 'category'}}."
            )
