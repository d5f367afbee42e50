"""From the rows that a user gives to encoded, checked rows, each with the task whose rule decides it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_fairmeta.core.codebook import CodedColumn, code_tasks, joint_key, normalise, places_by_code
from lightning_fairmeta.errors import check_flags
from lightning_fairmeta.features.checking import RowCheck
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.rows import (
    EncodedRows,
    are_empty,
    encode_ordinary_row,
    encode_rows,
    is_table,
    require_table,
)
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.task_checks import check_groups
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike, read_table, stream_table

AnyRows = TableLike | Rows | Tensor
_CELLS_AT_ONCE = 3_000_000
_LEAST_ROWS_AT_ONCE = 500


class HasTasks(Protocol):
    """What routing needs of a model."""

    schema: Schema
    architecture: Architecture
    seen: SeenTasks

    def task_columns_in(self, cells: pd.DataFrame) -> list[Any]: ...

    def key_for(self, key: str | None) -> str | None: ...

    def strangers(self, named: Mapping[str, Any]) -> list[Any]: ...

    def check_tasks(self, named: Mapping[str, Any], nameless: int) -> None: ...

    def profiles_for(self, keys: Iterable[str]) -> dict[str, np.ndarray]: ...


class Routed(NamedTuple):
    """Encoded rows, sorted to their tasks.

    Attributes:
        routes: The places of the rows that each task's rule decides, by its key. None stands for an unknown task.
        empty: Where their table has empty rows, which get no decision, a mark for each of its rows.
    """

    rows: EncodedRows
    routes: dict[str | None, np.ndarray]
    empty: pd.Series | None = None

    def with_empty_rows(self, results: Any) -> Any:
        """Return the rows' Series or DataFrame of results with the empty rows in their places."""
        if self.empty is None:
            return results
        # Whole numbers would turn into floats beside a missing value.
        results = _with_nullable_types(results)
        placed = results.set_axis(np.flatnonzero(~self.empty)).reindex(range(len(self.empty)))
        return placed.set_axis(self.empty.index)


def _with_nullable_types(results: Any) -> Any:
    if isinstance(results, pd.DataFrame):
        return results.apply(_with_nullable_types) if len(results) else results
    return results.convert_dtypes() if results.dtype.kind in "iub" else results


def route(model: HasTasks, rows: AnyRows, dialect: Dialect, check: bool) -> Routed:
    """Route all rows at once."""
    check_flags(check=check)
    if not is_table(model.schema, rows):
        encoded = encode_rows(model.schema, rows, dialect, labels=False, groups=model.architecture.group_aware)
        cells = _cells_of(model.schema, encoded)
        columns = model.task_columns_in(cells)
        tasks = code_tasks(cells, columns)
        if check and columns:
            model.check_tasks(dict(zip(tasks.keys, tasks.names, strict=True)), int((tasks.codes < 0).sum()))
        return Routed(encoded, _routes(model, tasks))
    require_table(model.schema)
    routed = _route_ordinary_row(model, rows) if isinstance(rows, Mapping | pd.Series) else None
    if routed is None:
        table = read_table(rows, dialect, model.schema.expected_columns._replace(keeps_empty_rows=True))
        routed = route_table(model, table, check)
    return routed


def route_table(model: HasTasks, table: Table, check: bool) -> Routed:
    """Route a table that has been read."""
    ((_, routed),) = _route_tables(model, [table], check)
    return routed


def route_in_parts(
    model: HasTasks, rows: TableLike, dialect: Dialect, check: bool
) -> Iterator[tuple[pd.DataFrame, Routed]]:
    """Yield the cells and the rows of each part of a table. A refusal follows the last."""
    check_flags(check=check)
    return _route_tables(model, _parts(model.schema, rows, dialect, keeps_empty_rows=True), check)


def route_for_audit(model: HasTasks, rows: AnyRows | Table, dialect: Dialect) -> Iterator[tuple[pd.DataFrame, Routed]]:
    """Yield the cells and the rows of each part, unchecked, with their labels and groups where they have any."""
    groups = True if model.architecture.group_aware else None
    is_unread = is_table(model.schema, rows) and not isinstance(rows, Table)
    for part in _parts(model.schema, rows, dialect) if is_unread else [rows]:
        table = part._replace(cells=with_index_as_columns(part.cells)) if isinstance(part, Table) else part
        encoded = encode_rows(model.schema, table, dialect, labels=None, groups=groups)
        cells = table.cells if isinstance(table, Table) else _cells_of(model.schema, encoded)
        yield cells, Routed(encoded, _routes(model, code_tasks(cells, model.task_columns_in(cells))))


def _parts(schema: Schema, rows: TableLike, dialect: Dialect, keeps_empty_rows: bool = False) -> Iterator[Table]:
    """Read a table a part at a time, so that memory does not grow with its rows."""
    require_table(schema)
    expected = schema.expected_columns._replace(keeps_empty_rows=keeps_empty_rows)
    return stream_table(rows, dialect, expected, max(_LEAST_ROWS_AT_ONCE, _CELLS_AT_ONCE // len(expected.names)))


def _cells_of(schema: Schema, rows: EncodedRows) -> pd.DataFrame:
    """Return the columns of rows that are no table: their group, and their task if items name it."""
    names = pd.Categorical.from_codes(rows.groups.numpy(), pd.Index(rows.group_names, dtype=object))
    return pd.concat([pd.DataFrame({schema.protected_columns[0]: names}), *rows.unread], axis=1)


def _routes(model: HasTasks, tasks: CodedColumn) -> dict[str | None, np.ndarray]:
    keys = [model.key_for(key) for key in (None, *tasks.keys)]
    chosen, distinct = pd.factorize(np.array(keys, dtype=object))
    places = places_by_code(chosen[tasks.codes + 1], len(distinct))
    return {key: rows for key, rows in zip([None, *distinct], places, strict=True) if len(rows)}


def _route_tables(model: HasTasks, tables: Iterable[Table], check: bool) -> Iterator[tuple[pd.DataFrame, Routed]]:
    schema = model.schema
    group_aware = model.architecture.group_aware
    row_check = RowCheck(schema, group_aware)
    named: dict[str, Any] = {}
    nameless = 0
    for table in tables:
        cells = with_index_as_columns(table.cells)
        empty = are_empty(cells)
        filled = table._replace(cells=table.cells[~empty]) if empty.any() else table
        rows = encode_rows(schema, filled, Dialect(), labels=False, groups=group_aware)
        columns = model.task_columns_in(cells)
        tasks = code_tasks(cells[columns][~empty], columns)
        if check:
            check_groups(rows.group_names[schema.num_groups :], schema.group_names)
            row_check.add(rows.read, tasks)
            if columns:
                named |= zip(tasks.keys, tasks.names, strict=True)
            nameless += (tasks.codes < 0).sum()
        yield cells, Routed(rows, _routes(model, tasks), pd.Series(empty, table.cells.index) if empty.any() else None)
    if check:
        model.check_tasks(named, nameless)
        row_check.refuse_faults(model.profiles_for(row_check.profiles))


def _route_ordinary_row(model: HasTasks, row: Mapping[Any, Any] | pd.Series) -> Routed | None:
    """Route one row quickly, if it is of a known task and no check could object to it."""
    cells = {normalise(header): cell for header, cell in row.items()}
    columns = model.seen.columns_among(cells)
    named = joint_key([cells[column] for column in columns]) if columns else None
    key = model.key_for(named)
    if key is None or len(cells) < len(row) or (named and model.strangers({named: named})):
        return None
    rows = encode_ordinary_row(model.schema, cells, model.architecture.group_aware)
    return None if rows is None else Routed(rows, {key: np.zeros(1, dtype=int)})
