"""A table with the roles of its columns: tasks, labels, groups and features."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.core.codebook import (
    NO_TASK,
    UNKNOWN_GROUP,
    CodedColumn,
    code_column,
    code_columns,
    digest,
    normalise,
)
from lightning_fairmeta.data.dataset import DatasetFeatures, EmbeddedFeatures, Items
from lightning_fairmeta.data.features import FeatureColumns
from lightning_fairmeta.data.store import RowStore
from lightning_fairmeta.datasets.catalogue import BUILT_IN, BuiltIn
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.features import checks
from lightning_fairmeta.features.encoding import CompactRows
from lightning_fairmeta.features.profile import LEAST_ROWS
from lightning_fairmeta.features.roles import Roles
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.labels import BINARY
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.kinds import Kind, depends_on_notation
from lightning_fairmeta.tables.missing import without_codes
from lightning_fairmeta.tables.reading import TableLike, read_table
from lightning_fairmeta.tables.spellings import lookalikes

# A larger table stays compact, and each batch is spread out when it is gathered.
_MOST_SPREAD_VALUES = 2**27


def built_in_named(table: TableLike) -> BuiltIn | None:
    """Return the built-in data set of that name, if there is one."""
    return BUILT_IN.get(table) if isinstance(table, str) else None


class TaskTable:
    """The rows that have a task, a label and a group. ``dataset`` supplies the features where there is one.

    Attributes:
        frame: The rows' cells, with the user's codes for a missing value emptied.
        task_keys: The key of every task that the table names, whether or not any of its rows is usable.
        targets: Each row's label as a number, and ``classes`` the class by which it is counted and drawn.
        incomplete: For each task, how many of its rows lack a label or a group.
        rare_rows: How many rows are left out because their group is too small. They count as lacking a group.
        splits_are_fixed: Whether tasks share rows, so that no other split of them would be honest.
    """

    splits_are_fixed = False

    def __init__(self, table: TableLike, roles: Roles, dialect: Dialect, dataset: Items | None = None) -> None:
        built_in = built_in_named(table)
        if built_in:
            frame, self.notation = Table(built_in.load())
            roles = roles.completed_by(built_in)
        else:
            frame, self.notation = read_table(table, dialect, roles.expected_columns)
        roles = roles.found_in(frame)
        self.roles = roles
        # The gaps and rare values of a built-in set are documented, and nothing that its user could mend.
        self.quiet = built_in is not None
        self.dialect = dialect
        self.dataset = dataset
        if frame.empty:
            raise InputError("The table has no rows.")
        if self.notation.unnamed_columns:
            warn(f"Column {quoted(self.notation.unnamed_columns)} has no name, and is left out. Name it to use it.")
        as_written = frame
        frame = without_codes(frame, roles.missing)

        tasks = _code(frame, roles.task, NO_TASK, limits.TASKS, "tasks", limits.TOO_MANY_TASKS)
        advice = "Join rare groups, or cut a number such as age into bands."
        groups = _code(frame, roles.sensitive, UNKNOWN_GROUP, limits.GROUPS, "groups", advice)
        self.labels = roles.labels.fit(frame[roles.target], roles.positive, self.notation)
        targets = self.labels.transform(frame[roles.target], self.notation)
        classes = self.labels.classes_of(targets)
        columns = [(roles.task, tasks.codes), ([roles.target], classes), (roles.sensitive, groups.codes)]
        usable = np.logical_and.reduce([codes >= 0 for _, codes in columns])
        for names, codes in columns:
            if (codes < 0).any() and not self.quiet:
                checks.warn_left_out(frame.index[codes < 0], names, frame[list(names)][codes < 0])

        is_rare = _of_rare_groups(groups, usable, roles.sensitive)
        self.rare_rows = int(is_rare.sum())
        usable &= ~is_rare

        self.rows_read = len(frame)
        self.positions = np.flatnonzero(usable)
        self.frame = frame if usable.all() else frame.iloc[self.positions]
        self.task_keys = tasks.keys
        self.task_names = tasks.names
        self.tasks = tasks.codes[usable]
        self.incomplete = np.bincount(tasks.codes[~usable & (tasks.codes >= 0)], minlength=len(tasks.keys))
        self.targets = targets[usable]
        self.classes = classes[usable]
        self.groups = groups.select(self.positions)
        if len(self.groups.keys) < 2:
            raise InputError(
                f"The protected column {quoted(roles.sensitive)} holds only one group: "
                f"{quoted(self.groups.names) or 'none'}. Fairness compares two or more; check sensitive=."
            )
        warn(*lookalikes(tasks, roles.task), *checks.na_as_task(self.frame, tasks, roles.task))
        self._shape = len(tasks.keys), self.labels.num_classes, len(self.groups.keys)
        limits.check_limit(prod(self._shape), limits.CELLS, "combinations of task, class and group", "Join rare ones.")

        taken = {*roles.task, roles.target, *roles.sensitive, *roles.drop}
        others = [] if dataset is not None else [name for name in frame.columns if name not in taken]
        as_written = self.frame if as_written is frame else as_written.iloc[self.positions]
        self.features = FeatureColumns(
            self.frame, as_written, self.notation, roles, others, self.tasks, self.groups.codes, not self.quiet
        )

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows by (task, label, group)."""
        return np.bincount(self.cells, minlength=prod(self._shape)).reshape(self._shape)

    @cached_property
    def cells(self) -> np.ndarray:
        """Each row's place in the flattened `counts`."""
        return np.ravel_multi_index((self.tasks, self.classes, self.groups.codes), self._shape)

    @cached_property
    def order(self) -> np.ndarray:
        """The rows' positions sorted by task, label and group, so that each of these is a range."""
        return np.argsort(self.cells, kind="stable")

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each (task, label, group) begins in `order`."""
        return (self.counts.cumsum() - self.counts.ravel()).reshape(self.counts.shape)

    def strata(self, by_label: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and sizes, (tasks, 1 or labels), of the ranges from which an episode draws equally."""
        if by_label:
            return self.starts[:, :, 0], self.counts.sum(2)
        return self.starts[:, :1, 0], self.counts.sum((1, 2))[:, None]

    @cached_property
    def protected(self) -> dict[Any, CodedColumn]:
        """The groups of each protected column on its own."""
        return {name: code_column(self.frame[name], ()) for name in self.roles.sensitive}

    @property
    def kinds(self) -> dict[Any, Kind]:
        """The feature columns with their kinds."""
        return self.features.kinds

    def with_scores(self, scores: Mapping[str, np.ndarray]) -> "TaskTable":
        """Return the table with more columns, which are known to be numbers and are no features."""
        table = copy.copy(self)
        table.frame = self.frame.assign(**scores)
        table.roles = replace(self.roles, kinds={**self.roles.kinds, **dict.fromkeys(scores, "number")})
        table.features = copy.copy(self.features)
        table.features.frame = table.frame
        # The parsed scores of one estimator must not serve for another.
        table.features.parsed = dict(self.features.parsed)
        return table

    def rows_of(self, tasks: Sequence[int] | np.ndarray) -> pd.DataFrame:
        """Return some tasks' rows. A column that only the whole table shows how to read is rewritten in plain text."""
        chosen = np.isin(self.tasks, tasks)
        rows = self.features.as_written[chosen].copy()
        for name, kind in self.kinds.items():
            if depends_on_notation(rows[name], kind, self.notation):
                values = self.features.typed({name: kind})[name][chosen]
                rows[name] = values.astype(str).where(values.notna(), "").to_numpy()
        return rows

    def hashes(self, tasks: Iterable[int]) -> dict[str, Any]:
        """Map the hash by which a model remembers each of some tasks to the task's name."""
        return {digest(self.task_keys[task]): self.task_names[task] for task in tasks}

    def encode(self, schema: Schema) -> RowStore:
        """Encode every row as a model with that schema expects it."""
        self._check_fits(schema)
        # Binary labels of ready tensors have no names to check.
        unnamed = schema.label_type == BINARY and self.labels.name == BINARY.name
        labels = self.targets if unnamed else schema.label_type.recode(self.targets, self.labels)
        features: Tensor | CompactRows | DatasetFeatures | EmbeddedFeatures
        if self.dataset is None:
            assert schema.encoder
            features = schema.encoder.compact(self.features.read_by(schema.encoder))
        elif schema.embedder:
            features = EmbeddedFeatures(self.dataset.embeddings(schema.embedder), self.positions)
        else:
            features = DatasetFeatures(self.dataset, self.positions)
        if isinstance(features, CompactRows) and len(self.targets) * features.width <= _MOST_SPREAD_VALUES:
            features = torch.from_numpy(features.spread_all(padding=1))
        targets = torch.from_numpy(np.append(labels, 0))
        groups = torch.from_numpy(np.append(self.groups.recode(schema.group_keys), 0))
        codes = list(map(schema.group_keys.index, self.groups.keys))
        return RowStore(features, targets.float(), groups.long(), schema, codes)

    def _check_fits(self, schema: Schema) -> None:
        if (schema.encoder is None) != (self.dataset is not None):
            was, now = ("a table", "a data set") if schema.encoder else ("tensors", "a table")
            raise InputError(f"The model was fitted on {was}, but this is {now}. Give it data of the same kind.")
        if schema.sensitive and list(map(normalise, schema.sensitive)) != list(map(normalise, self.roles.sensitive)):
            raise InputError(
                f"The model was fitted to be fair by {quoted(schema.sensitive)}, but this data protects "
                f"{quoted(self.roles.sensitive)}. Give the same sensitive= as in training."
            )
        if unknown := self.groups.outside(schema.group_keys):
            raise InputError(
                f"The data holds the groups {quoted(unknown)}, but the model was fitted on "
                f"{quoted(schema.group_names)}. Give the same sensitive= as in training, or fit a new model."
            )


def _of_rare_groups(groups: CodedColumn, usable: np.ndarray, columns: Sequence[Any]) -> np.ndarray:
    """Mark and warn of the usable rows of groups too small to estimate, or to name in a file, if two others remain."""
    sizes = np.bincount(groups.codes[usable], minlength=len(groups.keys))
    rare = np.flatnonzero((sizes > 0) & (sizes < LEAST_ROWS))
    if not len(rare) or (sizes >= LEAST_ROWS).sum() < 2:
        return np.zeros_like(usable)
    warn(
        f"Left out, since a group needs {LEAST_ROWS} rows: {counted(sizes[rare].sum(), 'row')} of "
        f"{quoted((groups.names[code] for code in rare), 5)} in {quoted(columns)}. No gap is closed or measured for "
        "them here. To include them, give them the name of another group, or one name together."
    )
    return usable & np.isin(groups.codes, rare)


def _code(
    frame: pd.DataFrame, names: Sequence[Any], missing: frozenset[str], limit: int, what: str, advice: str
) -> CodedColumn:
    limits.check_distinct(frame, names, limit, what, advice)
    coded = code_columns(frame, names, missing)
    limits.check_limit(len(coded.keys), limit, f"{what} in {quoted(names)}", advice)
    return coded
