"""Reading one period's rows, and counting their decisions for the record."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.rows import MIN_CELL
from lightning_fairmeta.core.codebook import (
    UNKNOWN_GROUP,
    CodedColumn,
    code_column,
    code_columns,
    code_tasks,
    find_columns,
    key_parts,
    matching,
    missing_beside,
    normalise,
)
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.labels import BinaryLabel, LabelType
from lightning_fairmeta.serving.routing import HasTasks, Routed, route_table
from lightning_fairmeta.serving.rows import are_empty, require_table
from lightning_fairmeta.serving.task_checks import check_groups
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, Notation, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike, read_table

RARE_GROUP = "(rare values)"
"""Stands in the record for the values of a protected column that training did not see, and that could name a person."""


class PeriodRows(NamedTuple):
    """A period's rows, without the empty ones.

    Attributes:
        groups: Each row's group among the model's, or -1.
        recorded_groups: Each row's group as the record has it, which also tells the others apart.
        decisions: Those of the table as targets, if it has any.
        routed: None for a log of decisions that lacks the model's inputs.
    """

    tasks: CodedColumn
    groups: np.ndarray
    recorded_groups: pd.Categorical
    decisions: np.ndarray | None
    routed: Routed | None


def read_period(model: HasTasks, rows: TableLike, decision: Any, dialect: Dialect, check: bool) -> PeriodRows:
    """Read the tasks, groups and decisions, and encode the model's inputs if the rows have them."""
    schema = model.schema
    encoder = require_table(schema)
    table = rows if isinstance(rows, Table) else read_table(rows, dialect, schema.expected_columns)
    empty = are_empty(with_index_as_columns(table.cells))
    if empty.all():
        raise InputError("There are no rows, so there is nothing to record. Leave out a period without decisions.")
    table = Table(table.cells[~empty], table.notation) if empty.any() else table
    cells = with_index_as_columns(table.cells)

    tasks = code_tasks(cells, model.task_columns_in(cells))
    if nameless := (tasks.codes < 0).sum():
        raise InputError(f"The task is empty in {counted(nameless, 'row')}, so they fit into no record. Name it.")
    protected = find_columns(cells, schema.sensitive, "the protected group, which the record counts by")
    groups = _model_groups(schema, cells[protected], check)
    decisions = None
    if decision is not None:
        (header,) = find_columns(cells, [decision], "decision=")
        decisions = _read_decisions(schema.label_type, cells[header], table.notation)

    routed = None
    if decision is None or set(encoder.keys) <= set(map(normalise, cells.columns)):
        routed = route_table(model, table, check)
    elif check:
        model.check_tasks(dict(zip(tasks.keys, tasks.names, strict=True)), 0)
    return PeriodRows(tasks, groups, _recorded_groups(schema, cells[protected], groups), decisions, routed)


def _model_groups(schema: Schema, cells: pd.DataFrame, check: bool) -> np.ndarray:
    """Code the groups, and refuse a period in which they are missing or have another spelling."""
    headers = list(cells.columns)
    limits.check_distinct(cells, headers, 2 * limits.GROUPS, "groups", "Write the groups as in training.")
    coded = code_columns(cells, headers, missing_beside(schema.group_keys, UNKNOWN_GROUP)).spelled_as(schema.group_keys)
    groups = coded.recode(schema.group_keys)
    if not check:
        return groups
    unseen = coded.outside(schema.group_keys)
    check_groups(unseen, schema.group_names)
    sizes = np.bincount(groups[groups >= 0], minlength=schema.num_groups)
    unseen_rows = ((coded.codes >= 0) & (groups < 0)).sum()
    if (unseen_rows >= MIN_CELL and not sizes.all()) or (len(groups) >= MIN_CELL and not sizes.any()):
        absent = [name for name, size in zip(schema.group_names, sizes, strict=True) if not size]
        found = f"some are of {quoted(unseen)}" if unseen else f"{quoted(headers)} is empty or unknown"
        raise InputError(
            f"No row is of {quoted(absent)}, but {found}. Write the groups as in training, or pass check=False to "
            "record the rows as they are."
        )
    return groups


def _recorded_groups(schema: Schema, cells: pd.DataFrame, groups: np.ndarray) -> pd.Categorical:
    known_parts = zip(*map(key_parts, schema.group_keys), strict=True)
    combinations = np.zeros(len(cells), dtype=np.int64)
    columns = []
    for (_, column), known in zip(cells.items(), known_parts, strict=True):
        coded = code_column(column, missing=()).spelled_as(known)
        sizes = np.bincount(coded.codes + 1, minlength=len(coded.keys) + 1)[1:]
        names = [
            name if key in known or key in UNKNOWN_GROUP or size >= MIN_CELL else RARE_GROUP
            for key, name, size in zip(coded.keys, coded.names, sizes, strict=True)
        ]
        columns.append((coded.codes, [*names, ""]))
        combinations = combinations * (len(names) + 1) + coded.codes + 1
    _, firsts, codes = np.unique(combinations, return_index=True, return_inverse=True)

    def text_of(row: int) -> str:
        # Where one column has the group, the model's own spelling holds in every period.
        if len(columns) == 1 and groups[row] >= 0:
            return json.dumps([schema.group_names[groups[row]]])
        return json.dumps([names[of_rows[row]] for of_rows, names in columns])

    merged, texts = pd.factorize(np.array([text_of(row) for row in firsts], dtype=object))
    return pd.Categorical.from_codes(merged[codes], pd.Index(texts, dtype=object))


def _read_decisions(label_type: LabelType, column: pd.Series, notation: Notation) -> np.ndarray:
    """Read decisions that are spelled like the predictions or like the labels or, for a selection, as yes and no."""
    if isinstance(label_type, BinaryLabel):
        label_type = _spelling_of(label_type, column)
    decisions = label_type.transform(column, notation)
    if np.isnan(decisions).all():
        raise InputError(f"Column {column.name!r} is empty, so there is no decision to record.")
    return decisions


def _spelling_of(label: BinaryLabel, column: pd.Series) -> BinaryLabel:
    keys = set(code_column(column, missing_beside(label.negative + label.positive)).keys)
    negative, positive = map(normalise, label.values)
    for spelling in (replace(label, negative=[negative], positive=[positive]), label):
        if keys <= {*spelling.negative, *spelling.positive}:
            return spelling
    # Where the label "no" is the favourable one, True could mean that label or its opposite.
    is_reversed = matching(False, label.positive) or matching(True, label.negative)
    if not is_reversed and all(matching(key, ["yes", "no"]) for key in keys):
        return replace(label, negative=["no"], positive=["yes"])
    raise InputError(
        f"Column {column.name!r} holds {quoted(code_column(column).names)}, but the model's decisions are "
        f"{quoted(label.values)}. Spell them as predict does, and leave the cell empty where none was made."
    )


def count_cells(rows: PeriodRows, decisions: np.ndarray, label_type: LabelType) -> pd.DataFrame:
    """Return the period's cells, as `Record` describes them but without the period."""
    tasks = pd.Categorical.from_codes(rows.tasks.codes, pd.Index(rows.tasks.keys, dtype=object))
    table = pd.DataFrame({"task": tasks, "group": rows.recorded_groups, "decision": decisions})
    if label_type.is_amount:
        cells = _sums_of_numbers(table.assign(decision=label_type.to_users(decisions)))
    else:
        sizes = table.groupby(["task", "group", "decision"], dropna=False, observed=True).size()
        cells = sizes.reset_index(name="rows").assign(variance=0.0, lowest=0.0, highest=0.0)
    return cells.astype({"task": object, "group": object})


def _sums_of_numbers(table: pd.DataFrame) -> pd.DataFrame:
    by_cell = table.groupby(["task", "group", table["decision"].isna().rename("is_empty")], observed=True)["decision"]
    cells = by_cell.agg(decision="mean", rows="size").assign(variance=by_cell.var(ddof=0).fillna(0))
    extremes = table.groupby("task", observed=True)["decision"].agg(lowest="min", highest="max")
    return cells.reset_index().drop(columns="is_empty").join(extremes, on="task")
