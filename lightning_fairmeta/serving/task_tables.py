"""Reading the labelled and the unlabelled table of one new task, or of many."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta.core import codebook
from lightning_fairmeta.core.codebook import CodedColumn, code_tasks
from lightning_fairmeta.errors import InputError, warn
from lightning_fairmeta.features.checks import warn_left_out
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.serving.rows import EncodedRows, encode_rows, is_table, read_for
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike
from lightning_fairmeta.tables.spellings import lookalikes

Given = TableLike | Rows | None


def _tables(rows: Given, unlabelled: Given) -> list[tuple[TableLike | Rows, bool]]:
    """Return the tables that were given and are not empty, and whether each is to have labels."""
    paths = [Path(table).resolve() for table in (rows, unlabelled) if isinstance(table, str | PathLike)]
    if len(set(paths)) < len(paths):
        raise InputError(
            f"{paths[0].name} is given twice, so its rows would count twice. Give it once, with an empty label "
            "in the unlabelled rows, or save those as a file of their own."
        )
    given = ((rows, True), (unlabelled, False))
    return [
        (table, labels)
        for table, labels in given
        if table is not None and not (isinstance(table, pd.DataFrame) and table.empty)
    ]


def _encoded(schema: Schema, table: TableLike | Table | Rows, dialect: Dialect, labels: bool | None) -> EncodedRows:
    """Encode a table. Where ``labels`` is False, those that it holds are set aside, if they can be read."""
    if labels is not False:
        return encode_rows(schema, table, dialect, labels=labels, groups=True)
    if is_table(schema, table) and not isinstance(table, Table):
        table = read_for(schema, table, dialect)
    try:
        rows = encode_rows(schema, table, dialect, labels=None, groups=True)
    except InputError:
        return encode_rows(schema, table, dialect, labels=False, groups=True)
    return rows._replace(targets=torch.full_like(rows.targets, torch.nan), spare_targets=rows.targets)


def _joined(schema: Schema, parts: list[EncodedRows]) -> EncodedRows:
    """Join the tables' rows. The groups that the model has not seen keep their names, but not their own codes."""
    if len(parts) == 1:
        return parts[0]
    labelled, unlabelled = parts
    names = dict.fromkeys([*labelled.group_names, *unlabelled.group_names])
    spare = unlabelled.spare_targets
    if spare is not None:
        spare = torch.cat([torch.full_like(labelled.targets, torch.nan), spare])
    return labelled.followed_by(unlabelled)._replace(group_names=list(names), spare_targets=spare)


def read_task(schema: Schema, rows: Given, unlabelled: Given, dialect: Dialect) -> EncodedRows:
    """Read one task's two tables. A row of the first that lacks its label counts as one of the second."""
    tables = _tables(rows, unlabelled)
    parts = [_encoded(schema, table, dialect, labels) for table, labels in tables]
    if parts:
        return _joined(schema, parts)
    if schema.feature_shape is None:
        raise InputError(
            "A model with a network and a loader of your own does not know the shape of a row. "
            "Give adapt Rows; their mask may be all False."
        )
    return encode_rows(schema, torch.zeros(0, *schema.feature_shape), dialect, labels=False, groups=False)


class ManyTasks(NamedTuple):
    """Rows with their tasks, and the columns that name those."""

    rows: EncodedRows
    tasks: CodedColumn
    columns: list[Any]


def read_tasks(
    schema: Schema, rows: Given, unlabelled: Given, dialect: Dialect, find_columns: Callable[[pd.DataFrame], list[Any]]
) -> ManyTasks:
    """Read many tasks' two tables, of which neither needs a label. ``find_columns`` gives a table's task columns."""
    tables = [(read_for(schema, given, dialect), labels) for given, labels in _tables(rows, unlabelled)]
    cells = [with_index_as_columns(table.cells) for table, _ in tables]
    columns = find_columns(cells[0]) if cells else []
    names = [part[codebook.find_columns(part, columns, "task=")].set_axis(columns, axis=1) for part in cells]
    tasks = code_tasks(pd.concat(names) if names else pd.DataFrame(), columns)
    if not columns or not tasks.names:
        raise InputError("No row names a task, so there is nothing to adapt to.")
    warn(*lookalikes(tasks, columns))

    parts = []
    for (table, labels), codes in zip(tables, np.split(tasks.codes, [len(cells[0])]), strict=False):
        if (codes < 0).any():
            warn_left_out(table.cells.index[codes < 0], columns)
        parts.append(_encoded(schema, table, dialect, None if labels else False))
    return ManyTasks(_joined(schema, parts), tasks, columns)
