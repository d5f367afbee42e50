"""The rows that one or many new tasks adapt on."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.auditing.people import PersonFinder, looks_like_ids
from lightning_fairmeta.core import codebook
from lightning_fairmeta.core.codebook import CodedColumn, code_column, code_tasks, places_by_code
from lightning_fairmeta.errors import InputError, check_flags, counted, quoted, warn
from lightning_fairmeta.features.checking import RowCheck
from lightning_fairmeta.features.checks import lookalikes, warn_left_out
from lightning_fairmeta.features.hashing import row_hashes
from lightning_fairmeta.features.profile import LEAST_ROWS
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, Rows
from lightning_fairmeta.serving.independence import are_copies, one_row_a_person
from lightning_fairmeta.serving.rows import EncodedRows, encode_rows, read_for
from lightning_fairmeta.serving.sketch import UsedRows
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike

Given = TableLike | Rows | None
_TASK = "fairmeta task"
_GROUP = "fairmeta group"


def _tables(rows: Given, unlabelled: Given) -> list[tuple[TableLike | Rows, bool]]:
    """Give those of the two that there are, and whether each is to have labels."""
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


def _joined(schema: Schema, parts: list[EncodedRows]) -> EncodedRows:
    """Join the tables' rows, and warn of those whose group cannot be used."""
    for part in parts:
        if (missing := part.groups < 0).any():
            warn_left_out(part.index[missing.numpy()], schema.sensitive)
        if (unseen := part.groups >= schema.num_groups).any():
            warn(
                f"{int(unseen.sum()):,} rows are of {quoted(part.group_names[schema.num_groups :])}, which training "
                "did not see. They are left out of adapting, and no gap is closed for them."
            )
    return parts[0] if len(parts) == 1 else parts[0].followed_by(parts[1])


def read_task(schema: Schema, rows: Given, unlabelled: Given, dialect: Dialect) -> EncodedRows:
    """Read one task's two tables. A row of the first that lacks its label counts as one of the second."""
    parts = []
    for table, labels in _tables(rows, unlabelled):
        parts.append(part := encode_rows(schema, table, dialect, labels=labels, groups=True))
        if labels and (blank := part.targets.isnan() & (part.groups >= 0) & (part.groups < schema.num_groups)).any():
            warn(
                f"{int(blank.sum()):,} rows have no label and count as unlabelled: those at index "
                f"{quoted(part.index[blank.numpy()], 5)}."
            )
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
        parts.append(encode_rows(schema, table, dialect, labels=None if labels else False, groups=True))
    return ManyTasks(_joined(schema, parts), tasks, columns)


def _slips(schema: Schema, rows: EncodedRows, tasks: np.ndarray) -> np.ndarray:
    """Return the places of labelled rows with a capped cell, on which a gradient step would go far astray.

    Where most of a task's rows have one, the task has another unit, and keeps its labels.
    """
    capped = np.zeros(len(tasks), dtype=bool)
    for usual, (_, values) in zip(schema.profiled[1], rows.read, strict=False):
        capped |= usual.are_wild(values)
    is_rare = pd.Series(capped).groupby(tasks).transform("mean").to_numpy() < 0.5
    return np.flatnonzero(capped & is_rare & (tasks >= 0) & ~rows.targets.isnan().numpy())


def _repeats(rows: EncodedRows, tasks: np.ndarray, kept: np.ndarray, count: int) -> np.ndarray:
    """Mark those ``kept`` rows that add nothing to a task's people, and would make a forecast too sure."""
    groups = rows.groups.numpy()
    targets = rows.targets.numpy()
    people = _identifiers(rows, tasks)
    is_named = people is not None
    if people is None:
        people = row_hashes(rows.features)
    is_repeat = np.zeros(len(tasks), dtype=bool)
    duplicated = pd.DataFrame({"task": tasks[kept], "person": people[kept]}).duplicated().to_numpy()
    of_tasks = places_by_code(tasks[kept], count)[1:]
    for task in np.unique(tasks[kept][duplicated]):
        places = kept[of_tasks[task]]
        if not is_named and not are_copies(people[places], groups[places], targets[places]):
            continue
        is_repeat[places] = True
        # Apart, so that the few labelled rows are not thinned out with the others.
        labelled = places[~np.isnan(targets[places])]
        for alike in (labelled, places[~np.isin(people[places], people[labelled])]):
            if len(alike):
                is_repeat[alike[one_row_a_person(people[alike])]] = False
    return is_repeat


def _identifiers(rows: EncodedRows, tasks: np.ndarray) -> np.ndarray | None:
    """Code the column that tells people apart, if the rows have one in which people repeat."""
    if not rows.unread:
        return None
    cells = pd.concat(rows.unread, ignore_index=True)
    cells = cells[[name for name in cells if looks_like_ids(cells[name])]]
    finder = PersonFinder()
    finder.add(cells.assign(**{_TASK: tasks, _GROUP: rows.groups.numpy()}), [_TASK, _GROUP])
    found = finder.find([_TASK], [_GROUP])
    if not found:
        return None
    codes = code_column(cells[found[0]]).codes
    return np.where(codes >= 0, codes, -1 - np.arange(len(codes)))


def _checked_profiles(schema: Schema, rows: EncodedRows, tasks: CodedColumn, check: bool) -> list[Tensor]:
    """Return each task's profile, and refuse rows that are plainly unlike those of training."""
    check_flags(check=check)
    row_check = RowCheck(schema)
    row_check.add(rows.read, tasks)
    if check:
        row_check.refuse_faults()
    sizes = np.bincount(tasks.codes + 1, minlength=len(tasks.keys) + 1)[1:]
    profiles = [
        row_check.profiles.get(key, []) if size >= LEAST_ROWS else []
        for key, size in zip(tasks.keys, sizes, strict=True)
    ]
    return [torch.tensor(profile, dtype=torch.int32) for profile in profiles]


class NewTasks:
    """Some tasks' rows, sorted by task. Those without a task or a known group are not adapted on.

    Attributes:
        repeats: How many of each task's rows were left out, because they were of people who have others.
        counts: The other rows by (task, group, label), where the last label is that of rows without one.
        used_rows: By which the rows that each task adapts on are recognised.
        profiles: Each task's, of all its rows. It is empty where they are too few.
    """

    def __init__(
        self, schema: Schema, rows: EncodedRows, coded: CodedColumn, with_unlabelled: bool, check: bool
    ) -> None:
        tasks = coded.codes
        count = len(coded.keys)
        self.profiles = _checked_profiles(schema, rows, coded, check)
        wild, targets = schema.label_type.wild(rows.targets.numpy()), rows.targets.clone()
        self._wild = defaultdict[int, list[str]](list)
        for place, what in wild.items():
            self._wild[tasks[place]].append(f"at index {quoted([rows.index[place]])} is {what}")
        targets[list(wild)] = torch.nan
        slips = _slips(schema, rows, tasks)
        targets[slips] = torch.nan
        self._slips = np.bincount(tasks[slips], minlength=count)
        rows = rows._replace(targets=targets)
        self._schema, self._rows, self._with_unlabelled = schema, rows, with_unlabelled
        groups, classes = rows.groups.numpy(), schema.label_type.num_classes
        labels = schema.label_type.classes_of(rows.targets.numpy()) % (classes + 1)
        kept = np.flatnonzero((tasks >= 0) & (groups >= 0) & (groups < schema.num_groups))
        self.left_out = np.bincount(tasks + 1, minlength=count + 1)[1:] - np.bincount(tasks[kept], minlength=count)
        seen = kept if with_unlabelled else kept[labels[kept] < classes]
        seen = seen[np.lexsort((labels[seen] == classes, tasks[seen]))]
        hashes = row_hashes(rows.features)
        self.used_rows = [
            UsedRows.of(hashes[seen[own]], groups[seen[own]], (labels[seen[own]] < classes).sum())
            for own in places_by_code(tasks[seen], count)[1:]
        ]
        is_repeat = _repeats(rows, tasks, kept, count)
        self.repeats = np.bincount(tasks[is_repeat], minlength=count)
        kept = kept[~is_repeat[kept]]

        shape = count, schema.num_groups, classes + 1
        cells = np.ravel_multi_index((tasks[kept], groups[kept], labels[kept]), shape)
        self.counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
        self.labelled, self.unlabelled = self.counts[..., :-1].sum((1, 2)), self.counts[..., -1].sum(1)

        self._order = seen[~is_repeat[seen]]
        self._sizes = self.labelled + self.unlabelled * with_unlabelled
        self._starts = self._sizes.cumsum() - self._sizes

    def batches(self, most_tasks: int) -> Iterator[tuple[np.ndarray, Rows, Rows]]:
        """Give tasks of a similar size, with their labelled and their unlabelled rows."""
        rest, row_size = np.argsort(-self._sizes, kind="stable"), self._rows.row_size
        while len(rest):
            size = max(1, min(most_tasks, VALUES_AT_ONCE // max(1, self._sizes[rest[0]] * row_size)))
            batch, rest = np.split(rest, [size])
            starts, labelled = self._starts[batch], self.labelled[batch]
            yield batch, self._padded(starts, labelled), self._padded(starts + labelled, self._sizes[batch] - labelled)

    def _padded(self, starts: np.ndarray, sizes: np.ndarray) -> Rows:
        steps = np.arange(max(1, sizes.max()))
        mask = steps < sizes[:, None]
        places = (torch.from_numpy(mask),)
        chosen = self._order[(starts[:, None] + steps)[mask]]
        rows = self._rows

        def padded(part: Tensor) -> Tensor:
            return part.new_zeros(*mask.shape, *part.shape[1:]).index_put_(places, part)

        return Rows(*map(padded, (rows.take(chosen), rows.targets[chosen], rows.groups[chosen])), places[0])

    def shortcomings(self, task: int, expects_labels: bool) -> Iterator[str]:
        """Say where a task's rows are too few to adapt on, and what is done instead."""
        counts, names = self.counts[task], self._schema.group_names
        if repeats := self.repeats[task]:
            yield (
                f"Many rows look like copies of others, or like visits of the same people. {counted(repeats, 'row')} "
                "are left out, so that people count and not their rows."
            )
        if wild := self._wild[task]:
            yield f"The label {wild[0]}. Such labels, {len(wild):,} in all, count as missing. Mend them, or their unit."
        classes = np.count_nonzero(counts[:, :-1].sum(0))
        # A correction works on unlabelled rows alone.
        needs_no_label = self._with_unlabelled and self.unlabelled[task] and not expects_labels
        if classes < min(2, counts.shape[1] - 1) and not needs_no_label:
            problem = "The labelled rows hold only one class" if classes else "There are no labelled rows"
            yield f"{problem}, so the scores stay as they were learned from earlier tasks."
        present = (counts if self._with_unlabelled else counts[:, :-1]).any(1)
        if present.sum() == 1:
            yield (
                f"The rows hold only one group, {names[present.argmax()]!r}, so no gap can be measured "
                "and the model falls back on the multipliers of earlier tasks."
            )
        elif present.any() and not present.all():
            absent = (name for name, there in zip(names, present, strict=True) if not there)
            yield f"No row is of {quoted(absent)}, so this task's gap is not closed for them."
        if self.unlabelled[task] > len(wild) + self._slips[task] and not self._with_unlabelled:
            yield "This method makes no use of unlabelled rows. DecisionPDFM does."
