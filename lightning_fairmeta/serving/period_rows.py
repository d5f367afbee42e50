"""Reading one period's rows, and counting their decisions for the record."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.periods import in_order, period_names
from lightning_fairmeta.auditing.request import MIN_CELL
from lightning_fairmeta.core.codebook import (
    UNKNOWN_GROUP,
    CodedColumn,
    code_column,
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
from lightning_fairmeta.serving.rows import are_empty, code_groups, require_table
from lightning_fairmeta.serving.task_checks import check_groups
from lightning_fairmeta.serving.version import versions_in
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, Notation, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike, read_table

RARE_GROUP = "(rare values)"
"""Stands in the record for the values of a protected column that training did not see, and that could name a person."""
_HEADERS_OF_PERIODS = {"period", "year", "quarter", "month", "week"}
# A column of more values is no column of periods, and would be slow to name.
_MOST_PERIODS = 1000
_NO = ["no", "n", "false", "0"]
_YES = ["yes", "y", "true", "1"]


class PeriodRows(NamedTuple):
    """A period's rows, without the empty ones.

    Attributes:
        groups: Each row's group among the model's, or -1.
        has_unseen_group: Whether a row is of a group that training did not see, and not of an unknown one.
        recorded_groups: Each row's group as the record has it, which also tells the others apart.
        decisions: The table's decisions as targets, if it has any.
        routed: None for a log of decisions that lacks the model's inputs.
        versions: The versions of the rules that made the decisions, by task, as far as the rows name them.
        cells: All that was read.
    """

    tasks: CodedColumn
    groups: np.ndarray
    has_unseen_group: np.ndarray
    recorded_groups: pd.Categorical
    decisions: np.ndarray | None
    routed: Routed | None
    versions: dict[str, str]
    cells: pd.DataFrame


def read_period(
    model: HasTasks, rows: TableLike, period: str, decision: Any, dialect: Dialect, check: bool
) -> PeriodRows:
    """Read the tasks, groups and decisions, and encode the model's inputs if the rows have them."""
    schema = model.schema
    encoder = require_table(schema)
    table = rows if isinstance(rows, Table) else read_table(rows, dialect, schema.expected_columns)
    empty = are_empty(with_index_as_columns(table.cells))
    if empty.all():
        raise InputError("There are no rows, so there is nothing to record. Leave out a period without decisions.")
    table = Table(table.cells[~empty], table.notation) if empty.any() else table
    cells = with_index_as_columns(table.cells)

    if check:
        _check_one_period(cells[schema.other_columns(cells)], period, table.notation)
    tasks = code_tasks(cells, model.task_columns_in(cells))
    if nameless := (tasks.codes < 0).sum():
        raise InputError(f"The task is empty in {counted(nameless, 'row')}, so they fit into no record. Name it.")
    protected = find_columns(cells, schema.sensitive, "the protected group, which the record counts by")
    limits.check_distinct(cells, protected, 2 * limits.GROUPS, "groups", "Write the groups as in training.")
    coded = code_groups(schema, cells, protected)
    groups = coded.recode(schema.group_keys)
    has_unseen_group = (coded.codes >= 0) & (groups < 0)
    if check:
        _check_groups(schema, groups, coded.outside(schema.group_keys), has_unseen_group.sum(), protected)
    decisions = None
    versions = {}
    if decision is not None:
        (header,) = find_columns(cells, [decision], "decision=")
        decisions = _read_decisions(schema.label_type, cells[header], table.notation)
        versions = _versions_by_task(cells, tasks)
        if check and schema.label_type.has_favourable:
            _check_blanks(decisions, header)

    routed = None
    if decision is None or set(map(normalise, encoder.kinds)) <= set(map(normalise, cells.columns)):
        routed = route_table(model, table, check)
    elif check:
        model.check_tasks(dict(zip(tasks.keys, tasks.names, strict=True)), 0)
    recorded_groups = _recorded_groups(schema, cells[protected], groups)
    return PeriodRows(tasks, groups, has_unseen_group, recorded_groups, decisions, routed, versions, cells)


def _check_one_period(cells: pd.DataFrame, period: str, notation: Notation) -> None:
    """Refuse a log of several periods, such as one that grows each month, whose rows would be counted again."""
    for header, column in cells.items():
        if normalise(header) not in _HEADERS_OF_PERIODS or column.nunique() > _MOST_PERIODS:
            continue
        try:
            found = set(period_names(code_column(column).names, header, notation))
        except InputError:
            # Then it does not clearly name this period.
            continue
        if period in found and len(found) > 1:
            raise InputError(
                f"Column {header!r} holds {quoted(in_order(sorted(found)), 4)}, but all rows would be recorded as "
                f"{period!r}. Give that period's rows alone. If the column means something else, pass check=False."
            )


def recorded_as_model_groups(schema: Schema, groups: pd.Series) -> np.ndarray:
    """Code the groups of a record's cells among the model's, or as -1."""
    codes, texts = pd.factorize(groups)
    cells = pd.DataFrame(map(json.loads, texts), columns=schema.sensitive, dtype=object)
    return code_groups(schema, cells, schema.sensitive).recode(schema.group_keys)[codes]


def _check_groups(schema: Schema, groups: np.ndarray, unseen: list[Any], unseen_rows: int, headers: list[Any]) -> None:
    """Refuse a period in which the groups are missing or have another spelling. ``unseen`` names any new ones."""
    check_groups(unseen, schema.group_names)
    sizes = np.bincount(groups[groups >= 0], minlength=schema.num_groups)
    if (unseen_rows >= MIN_CELL and not sizes.all()) or (len(groups) >= MIN_CELL and not sizes.any()):
        absent = [name for name, size in zip(schema.group_names, sizes, strict=True) if not size]
        found = f"some are of {quoted(unseen)}" if unseen else f"{quoted(headers)} is empty or unknown"
        raise InputError(
            f"No row is of {quoted(absent)}, but {found}. Write the groups as in training, or pass check=False to "
            "record the rows as they are."
        )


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
    return label_type.transform(column, notation)


def _check_blanks(decisions: np.ndarray, header: Any) -> None:
    if np.isnan(decisions).sum() >= MIN_CELL and (decisions == 1).any() and not (decisions == 0).any():
        raise InputError(
            f"Column {header!r} is either positive or empty, and an empty cell counts as no decision. Fill in the "
            "negative decisions. If everybody who was decided on was selected, pass check=False."
        )


def _versions_by_task(cells: pd.DataFrame, tasks: CodedColumn) -> dict[str, str]:
    versions = versions_in(cells)
    if versions is None:
        return {}
    made_by = pd.DataFrame({"task": tasks.codes, "version": versions.to_numpy()}).dropna().drop_duplicates()
    return {tasks.keys[code]: ", ".join(of_task) for code, of_task in made_by.groupby("task")["version"]}


def _spelling_of(label: BinaryLabel, column: pd.Series) -> BinaryLabel:
    keys = set(code_column(column, missing_beside(label.negative + label.positive)).keys)
    negative, positive = map(normalise, label.values)
    for spelling in (replace(label, negative=[negative], positive=[positive]), label):
        if keys <= {*spelling.negative, *spelling.positive}:
            return spelling
    # Where the label "no" is the favourable one, True could mean that label or its opposite.
    is_reversed = matching(False, label.positive) or matching(True, label.negative)
    if not is_reversed and keys <= {*_NO, *_YES}:
        return replace(label, negative=_NO, positive=_YES)
    raise InputError(
        f"Column {column.name!r} holds {quoted(code_column(column).names)}, but the model's decisions are "
        f"{quoted(label.values)}. Spell them as predict does, and leave the cell empty where none was made."
    )
