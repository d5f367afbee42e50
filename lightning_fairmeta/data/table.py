"""A table with the roles of its columns: tasks, labels, groups and features."""

from collections.abc import Iterable, Mapping, Sequence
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
    key_parts,
    normalise,
)
from lightning_fairmeta.data.store import DatasetFeatures, RowStore
from lightning_fairmeta.datasets.catalogue import BUILT_IN, BuiltIn
from lightning_fairmeta.errors import InputError, WarnOnce, quoted, warn
from lightning_fairmeta.features import checks
from lightning_fairmeta.features.checking import warn_of_wild_cells
from lightning_fairmeta.features.columns import spellings_of
from lightning_fairmeta.features.encoding import CompactRows, Encoder
from lightning_fairmeta.features.identifiers import is_identifier
from lightning_fairmeta.features.roles import Roles
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.features.usual import learn_usual, sample_of
from lightning_fairmeta.labels import BINARY, LabelType
from lightning_fairmeta.processes import in_threads
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.kinds import Kind, as_numbers, depends_on_notation, detect_kind, typed
from lightning_fairmeta.tables.missing import codes_among_days, codes_among_numbers, without_codes
from lightning_fairmeta.tables.reading import TableLike, read_table
from lightning_fairmeta.tables.spellings import lookalikes

# A larger table stays compact, and each batch is spread out when it is gathered.
_MOST_SPREAD_VALUES = 2**27
_MOST_CODES_NAMED = 5


def built_in_named(table: TableLike) -> BuiltIn | None:
    """Give the built-in data set of that name, if there is one."""
    return BUILT_IN.get(table) if isinstance(table, str) else None


class TaskTable:
    """The rows that have a task, a label and a group. ``dataset`` supplies the features where there is one.

    Attributes:
        frame: Their cells, of which those are empty that hold one of the user's codes for a missing value.
        task_keys: Of every task that the table names, whether or not any of its rows is usable.
        targets: Each row's label as a number, and ``classes`` the class by which it is counted and drawn.
        incomplete: For each task, how many of its rows lack a label or a group.
        splits_are_fixed: Whether tasks share rows, so that no other split of them would be honest.
    """

    splits_are_fixed = False

    def __init__(self, table: TableLike, roles: Roles, dialect: Dialect, dataset: Any = None) -> None:
        built_in = built_in_named(table)
        frame, self.notation = (
            Table(built_in.load()) if built_in else read_table(table, dialect, roles.expected_columns)
        )
        roles = roles.completed_by(built_in) if built_in else roles
        self.roles = roles = roles.found_in(frame)
        # The gaps and rare values of a built-in set are documented, and nothing that its user could mend.
        self.quiet = built_in is not None
        self.dialect, self.dataset = dialect, dataset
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

        self.rows_read, self.positions = len(frame), np.flatnonzero(usable)
        self.frame = frame if usable.all() else frame.iloc[self.positions]
        self._as_written = self.frame if as_written is frame else as_written.iloc[self.positions]
        self.task_keys, self.task_names, self.tasks = tasks.keys, tasks.names, tasks.codes[usable]
        self.incomplete = np.bincount(tasks.codes[~usable & (tasks.codes >= 0)], minlength=len(tasks.keys))
        self.targets, self.classes, self.groups = targets[usable], classes[usable], groups.select(self.positions)
        if len(self.groups.keys) < 2:
            raise InputError(
                f"The protected column {quoted(roles.sensitive)} holds only one group: "
                f"{quoted(self.groups.names) or 'none'}. Fairness compares two or more; check sensitive=."
            )
        warn(*lookalikes(tasks, roles.task), *checks.na_as_task(self.frame, tasks, roles.task))
        self._shape = len(tasks.keys), self.labels.num_classes, len(self.groups.keys)
        limits.check_limit(prod(self._shape), limits.CELLS, "combinations of task, class and group", "Join rare ones.")
        self._warn_once = WarnOnce()
        self._typed: dict[tuple[Any, Kind], pd.Series] = {}
        self._found_codes: dict[Any, dict[str, float]] = {}

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows by (task, label, group)."""
        return np.bincount(self.cells, minlength=np.prod(self._shape)).reshape(self._shape)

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
        """Give the starts and sizes, (tasks, 1 or labels), of the ranges from which an episode draws equally."""
        if by_label:
            return self.starts[:, :, 0], self.counts.sum(2)
        return self.starts[:, :1, 0], self.counts.sum((1, 2))[:, None]

    @cached_property
    def protected(self) -> dict[Any, CodedColumn]:
        """The groups of each protected column on its own."""
        return {name: code_column(self.frame[name], ()) for name in self.roles.sensitive}

    @cached_property
    def _other_columns(self) -> dict[Any, Kind | None]:
        """The kind of each column that has no role, and None for an identifier."""
        roles = self.roles
        taken = {*roles.task, roles.target, *roles.sensitive, *roles.drop}
        names = [] if self.dataset is not None else [name for name in self.frame.columns if name not in taken]

        def kind_of(column: pd.Series) -> Kind | None:
            if column.name in roles.kinds:
                return roles.kinds[column.name]
            kind = detect_kind(column, self.notation)
            return None if is_identifier(column, kind, self.tasks, self.groups.codes) else kind

        kinds = in_threads(kind_of, [self.frame[name] for name in names], self.frame.size)
        return dict(zip(names, kinds, strict=True))

    @cached_property
    def kinds(self) -> dict[Any, Kind]:
        """The feature columns with their kinds."""
        return {name: kind for name, kind in self._other_columns.items() if kind}

    @property
    def identifiers(self) -> list[Any]:
        """The columns that are no features, since they name rows, people or places."""
        return [name for name, kind in self._other_columns.items() if kind is None]

    def check_categories(self, kinds: Mapping[Any, Kind]) -> None:
        """Refuse a column with too many categories."""
        advice = "If it is an identifier or free text, leave it out with drop=. Or join its rare values."
        categories = [name for name, kind in kinds.items() if kind == "category"]
        limits.check_distinct(self.frame, categories, limits.CATEGORIES, "categories", advice)

    def rows_of(self, tasks: Sequence[int] | np.ndarray) -> pd.DataFrame:
        """Give some tasks' rows. A column that only the whole table shows how to read is rewritten in plain text."""
        rows = self._as_written[chosen := np.isin(self.tasks, tasks)].copy()
        for name, kind in self.kinds.items():
            if depends_on_notation(rows[name], kind, self.notation):
                values = self.features({name: kind})[name][chosen]
                rows[name] = values.astype(str).where(values.notna(), "").to_numpy()
        return rows

    def features(self, kinds: Mapping[Any, Kind]) -> pd.DataFrame:
        """Give some columns in the types of their kinds. Each is parsed whole, since any cell may show how."""
        # The encoder reads a category's codes for missing itself, and so learns how they are spelled.
        new = {
            (name, kind): (self._as_written if kind == "category" else self.frame)[name]
            for name, kind in kinds.items()
            if (name, kind) not in self._typed
        }
        parsed = in_threads(lambda key: typed(new[key], key[1], self.notation), new, len(new) * len(self.frame))
        self._typed |= {key: column.reset_index(drop=True) for key, column in zip(new, parsed, strict=True)}
        columns = {name: self._typed[name, kind] for name, kind in kinds.items()}
        return pd.DataFrame(columns, index=pd.RangeIndex(len(self.frame)), copy=False)

    def values(self, name: Any, kind: Kind, rows: np.ndarray) -> np.ndarray:
        """Return a feature in some rows as numbers, or as the codes of categories. What is not known is NaN."""
        if kind == "category":
            codes = code_column(self.frame[name].iloc[rows], UNKNOWN_GROUP).codes
            return np.where(codes < 0, np.nan, codes)
        found = list(self.found_codes(name, kind).values())
        numbers = as_numbers(self.features({name: kind})[name].iloc[rows], kind)
        return np.where(np.isin(numbers, found), np.nan, numbers)

    def found_codes(self, name: Any, kind: Kind) -> dict[str, float]:
        """Return the codes for a missing value that a feature shows, unless the user has confirmed its kind."""
        if kind == "category" or name in self.roles.kinds or self.quiet:
            return {}
        if name not in self._found_codes:
            find = codes_among_days if kind == "date" else codes_among_numbers
            self._found_codes[name] = find(as_numbers(self.features({name: kind})[name], kind))
        return self._found_codes[name]

    def hashes(self, tasks: Iterable[int]) -> dict[str, Any]:
        """Map the hash by which a model remembers each of some tasks to the task's name."""
        return {digest(self.task_keys[task]): self.task_names[task] for task in tasks}

    def fit_schema(
        self,
        rows: np.ndarray,
        kinds: Mapping[Any, Kind] | None = None,
        scores: Sequence[ScoreColumn] = (),
        labels: LabelType | None = None,
    ) -> Schema:
        """Describe the table, learning the encoder, and the labels unless they are given, from the given rows alone.

        It encodes the columns of ``kinds``, by default all features, and after them ``scores``.
        """
        kinds = self.kinds if kinds is None else kinds
        self.check_categories(kinds)
        features = self.features(kinds)
        if kinds or not scores:
            self._warn_of_identifiers([score.name for score in scores])
        encoder = None
        usual = []
        if self.dataset is None:
            fitted = Encoder.fit(features, kinds, rows, self._missing(kinds), self.groups.codes, self.tasks)
            encoder = Encoder([*fitted.columns, *scores])
            if not encoder.width:
                raise InputError(
                    f"No feature is left: the table's columns are {quoted(self.frame.columns)}. "
                    "Add columns that describe each row, or shorten drop=."
                )
            advice = "Each category counts as one. Leave out the columns with the most categories, with drop=."
            limits.check_limit(encoder.width, limits.ENCODED_COLUMNS, "encoded columns", advice)
            sample = sample_of(rows)
            read = encoder.read(self.features(encoder.headers(self.frame)).iloc[sample])
            usual = [
                learn_usual(column, values, self.tasks[sample])
                for column, (_, values) in zip(encoder.columns, read, strict=True)
            ]
        shape = [encoder.width] if encoder else list(DatasetFeatures(self.dataset, self.positions).shape)
        sensitive = [str(name) for name in self.roles.sensitive]
        parts = [part for key in self.groups.keys for part in key_parts(key)]
        missing = {normalise(name): list(map(normalise, codes)) for name, codes in self.roles.missing.items()}
        others = set(map(normalise, [self.roles.target, *sensitive, *(score.name for score in scores)]))
        return Schema(
            shape,
            self.groups.keys,
            self.groups.names,
            sensitive,
            labels or self.labels.learned_on(self.targets[rows]),
            encoder,
            usual,
            [spelling for name in self.roles.sensitive for spelling in spellings_of(self.frame[name], parts)],
            {key: codes for key, codes in missing.items() if key in others},
        )

    def _warn_of_identifiers(self, scores: Sequence[str]) -> None:
        names = [name for name in self.identifiers if str(name) not in scores]
        if names:
            self._warn_once(
                f"Column {quoted(names)} looks like an identifier of rows, people or places, and is left out of the "
                "features. Name it in drop= to confirm that, or in kinds= to keep it."
            )

    def _missing(self, kinds: Mapping[Any, Kind]) -> dict[Any, list[Any]]:
        """Return each feature's codes for a missing value, both the user's and those that it shows."""
        given = self.roles.missing
        found = {name: list(self.found_codes(name, kind)) for name, kind in kinds.items()}
        named = [f"{code} in {name!r}" for name, codes in found.items() for code in codes]
        if named:
            more = " and others" if len(named) > _MOST_CODES_NAMED else ""
            self._warn_once(
                f"The value {', '.join(named[:_MOST_CODES_NAMED])}{more} is read as missing. List it in missing= to "
                "confirm that, or name the column in kinds= if it is a real value."
            )
        return {name: [*given.get(name, ()), *codes] for name, codes in found.items()}

    def encode(self, schema: Schema) -> RowStore:
        """Encode every row as a model with that schema expects it."""
        self._check_fits(schema)
        # Binary labels of ready tensors have no names to check.
        unnamed = schema.label_type == BINARY and self.labels.name == BINARY.name
        own = self.targets if unnamed else schema.label_type.recode(self.targets, self.labels)
        features: Tensor | CompactRows | DatasetFeatures
        features = self.compact(schema) if schema.encoder else DatasetFeatures(self.dataset, self.positions)
        if isinstance(features, CompactRows) and len(self.targets) * features.width <= _MOST_SPREAD_VALUES:
            features = torch.from_numpy(features.spread_all(padding=1))
        targets, groups = torch.from_numpy(np.c_[[own, self.groups.recode(schema.group_keys)], [0, 0]])
        codes = list(map(schema.group_keys.index, self.groups.keys))
        return RowStore(features, targets.float(), groups.long(), schema, codes)

    def compact(self, schema: Schema) -> CompactRows:
        """Encode the features of a table."""
        encoder = schema.encoder
        assert encoder
        read = encoder.read(self.features(encoder.headers(self.frame)).set_axis(self.frame.index))
        if not self.quiet:
            warn_of_wild_cells(schema, read)
        return encoder.compact(read)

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


def _code(
    frame: pd.DataFrame, names: Sequence[Any], missing: frozenset[str], limit: int, what: str, advice: str
) -> CodedColumn:
    limits.check_distinct(frame, names, limit, what, advice)
    coded = code_columns(frame, names, missing)
    limits.check_limit(len(coded.keys), limit, f"{what} in {quoted(names)}", advice)
    return coded
