"""The rows that one or many new tasks adapt on."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.auditing.people import PersonFinder, looks_like_ids
from lightning_fairmeta.core.codebook import CodedColumn, code_column, places_by_code
from lightning_fairmeta.correction.tasks import FEWEST_ROWS
from lightning_fairmeta.errors import InputError, check_flags, counted, quoted
from lightning_fairmeta.features.checking import RowCheck
from lightning_fairmeta.features.profile import LEAST_ROWS
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, Rows
from lightning_fairmeta.serving.independence import are_copies, one_row_a_person
from lightning_fairmeta.serving.rows import EncodedRows
from lightning_fairmeta.serving.sketch import UsedRows

_TASK = "fairmeta task"
_GROUP = "fairmeta group"
# 128 MB. A task of wider rows adapts on a sample of its unlabelled ones.
_MOST_VALUES_OF_A_TASK = 2**25
# Below this share, the rows without a known group are a few odd ones.
_NOTABLE_SHARE = 0.05


def _rows_with_capped_cells(schema: Schema, rows: EncodedRows, tasks: np.ndarray) -> np.ndarray:
    """Return the places of labelled rows with a capped cell, on which a gradient step would go far astray.

    Where most of a task's rows have one, the task has another unit, and keeps its labels.
    """
    _, usual_of_columns = schema.profiled
    capped = np.zeros(len(tasks), dtype=bool)
    for usual, (_, values) in zip(usual_of_columns, rows.read, strict=False):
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
        people = rows.hashes()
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
    return [
        torch.tensor(row_check.profiles.get(key, []) if size >= LEAST_ROWS else [], dtype=torch.int32)
        for key, size in zip(tasks.keys, sizes, strict=True)
    ]


def _check_groups(schema: Schema, rows: EncodedRows, tasks: CodedColumn) -> None:
    """Refuse tasks whose rows have no group, or unseen ones in place of those of training and not beside them."""
    has_task = tasks.codes >= 0
    counts = np.zeros((len(tasks.keys), schema.num_groups + 2), dtype=int)
    np.add.at(counts, (tasks.codes[has_task], rows.groups.numpy()[has_task].clip(max=schema.num_groups)), 1)
    known = counts[:, :-2]
    unseen = counts[:, -2]
    missing = counts[:, -1]

    def refuse(refused: np.ndarray, fault: str) -> None:
        at = f" at {quoted(np.array(tasks.names, dtype=object)[refused], 5)}" if len(tasks.keys) > 1 else ""
        raise InputError(f"Column {quoted(schema.sensitive)}{at} {fault} To adapt all the same, pass check=False.")

    replaces_a_group = (known == 0).any(1) & (unseen > _NOTABLE_SHARE * counts.sum(1))
    is_respelled = (replaces_a_group | (unseen > known.sum(1))) & (unseen >= FEWEST_ROWS)
    if not known.any():
        is_respelled = unseen > 0
    if is_respelled.any():
        refuse(
            is_respelled,
            f"holds {quoted(rows.group_names[schema.num_groups :])} in {counted(unseen[is_respelled].sum(), 'row')}, "
            f"but the model's groups are {quoted(schema.group_names)}. Spell them as training did, or fit again.",
        )
    is_empty = (missing >= FEWEST_ROWS) & ~known.any(1)
    if is_empty.any():
        refuse(is_empty, f"is empty or unknown in {counted(missing[is_empty].sum(), 'row')}, and gives no row's group.")


def _evenly_spaced(places: np.ndarray, most: int) -> np.ndarray:
    return places if len(places) <= most else places[np.arange(most) * len(places) // most]


class NewTasks:
    """Some tasks' rows, sorted by task.

    A correction takes a row without a known group as an unlabelled one, which counts toward its capacity. Other methods
    take only labelled rows with a known group.

    Attributes:
        labelled: How many rows each task adapts on with their label, and ``unlabelled`` how many others it has.
        has_unseen_group: Which tasks have more than a few stray rows of a group that training did not see.
        used_rows: Each task's sketch of the rows that it adapts on.
        profiles: Each task's profile of all its rows. It is empty where they are too few.
    """

    def __init__(self, schema: Schema, rows: EncodedRows, coded: CodedColumn, corrected: bool, check: bool) -> None:
        self.profiles = _checked_profiles(schema, rows, coded, check)
        if check:
            _check_groups(schema, rows, coded)
        self._schema = schema
        self._corrected = corrected
        tasks = coded.codes
        count = len(coded.keys)

        def in_each_task(places: np.ndarray) -> np.ndarray:
            return np.bincount(tasks[places] + 1, minlength=count + 1)[1:]

        is_unseen = rows.groups >= schema.num_groups
        groups = rows.groups.masked_fill(is_unseen, -1)
        self._unseen = in_each_task(is_unseen.numpy())
        self._without_group = in_each_task((rows.groups < 0).numpy())
        self._given = in_each_task(tasks >= 0)
        self.has_unseen_group = (self._unseen >= LEAST_ROWS) | (self._unseen > _NOTABLE_SHARE * self._given)
        self._given_without_label = in_each_task(rows.targets.isnan().numpy())

        targets = rows.targets.masked_fill(groups < 0, torch.nan)
        wild = schema.label_type.wild(targets.numpy())
        self._wild = in_each_task(wild)
        targets[wild] = torch.nan
        targets[_rows_with_capped_cells(schema, rows, tasks)] = torch.nan
        self._rows = rows._replace(targets=targets, groups=groups)

        has_label = ~targets.isnan().numpy()
        is_used = (tasks >= 0) & (has_label | corrected)
        order = np.lexsort((~has_label, tasks))
        order = order[is_used[order]]
        self.used_rows = self._sketches(order, tasks, count)

        is_repeat = _repeats(self._rows, tasks, np.flatnonzero(tasks >= 0), count)
        self._repeats = in_each_task(is_repeat)
        self.labelled = in_each_task(has_label & ~is_repeat)
        self.unlabelled = in_each_task(~has_label & ~is_repeat)
        order = order[~is_repeat[order]]
        self._places = np.split(order, in_each_task(order).cumsum()[:-1])

    def _sketches(self, order: np.ndarray, tasks: np.ndarray, count: int) -> list[UsedRows]:
        hashes = self._rows.hashes()
        groups = self._rows.groups.numpy()
        has_label = ~self._rows.targets.isnan().numpy()
        each = (order[places] for places in places_by_code(tasks[order], count)[1:])
        return [UsedRows.of(hashes[places], groups[places], has_label[places].sum()) for places in each]

    def batches(self, chosen: np.ndarray, most_tasks: int) -> Iterator[tuple[np.ndarray, Rows, Rows]]:
        """Yield the ``chosen`` tasks by size, with their labelled rows, and the others with any spare labels."""
        row_size = max(1, self._rows.row_size)
        # Rows that came as a tensor already fit into memory.
        is_tensor = isinstance(self._rows.features, Tensor)
        most_unlabelled = len(self._rows.index) if is_tensor else _MOST_VALUES_OF_A_TASK // row_size
        sizes = np.array([len(places) for places in self._places])
        targets = self._rows.targets
        spare = targets if self._rows.spare_targets is None else self._rows.spare_targets
        rest = chosen[np.argsort(-sizes[chosen], kind="stable")]
        while len(rest):
            tasks_at_once = max(1, min(most_tasks, VALUES_AT_ONCE // max(1, sizes[rest[0]] * row_size)))
            batch, rest = np.split(rest, [tasks_at_once])
            labelled = [self._places[task][: self.labelled[task]] for task in batch]
            unlabelled = [_evenly_spaced(self._places[task][self.labelled[task] :], most_unlabelled) for task in batch]
            yield batch, self._padded(labelled, targets), self._padded(unlabelled, spare)

    def _padded(self, places: list[np.ndarray], targets: Tensor) -> Rows:
        sizes = np.array(list(map(len, places)))
        mask = torch.from_numpy(np.arange(max(1, sizes.max())) < sizes[:, None])
        chosen = np.concatenate(places)
        rows = self._rows

        def padded(part: Tensor) -> Tensor:
            return part.new_zeros(*mask.shape, *part.shape[1:]).index_put_((mask,), part)

        return Rows(padded(rows.take(chosen)), padded(targets[chosen]), padded(rows.groups[chosen]), mask)

    def about_groups(self, task: int) -> Iterator[str]:
        """Yield the cautions about people for whom a task's gap is not closed. They are stored, and name nobody."""
        if self._unseen[task]:
            yield "Some rows are of a group that training did not see. The gap is neither closed nor forecast for it."
        share = self._without_group[task] / max(1, self._given[task])
        if share > _NOTABLE_SHARE and self._without_group[task] >= FEWEST_ROWS:
            yield f"{share:.0%} of the rows have no group, so the gap is closed for the others alone."
        groups = self._rows.groups.numpy()[self._places[task]]
        sizes = np.bincount(groups[groups >= 0], minlength=self._schema.num_groups)
        if sizes.sum() >= LEAST_ROWS and not sizes.all():
            absent = (name for name, size in zip(self._schema.group_names, sizes, strict=True) if not size)
            yield f"No row is of {quoted(absent)}, so the gap is closed for them only as far as at the earlier tasks."

    def about_rows(self, task: int) -> Iterator[str]:
        """Yield the cautions about rows and labels that were given in vain. They are stored, and name nobody."""
        if self._repeats[task]:
            yield (
                "Many rows look like copies of others, or like visits of the same people. "
                f"{counted(self._repeats[task], 'row')} are left out, so that people count and not their rows."
            )
        if self._wild[task]:
            yield (
                f"Taken as missing: {counted(self._wild[task], 'label')} very far from those of training. Mend any "
                "slip, or the unit."
            )
        if self._corrected:
            return
        if self._given_without_label[task]:
            yield "This method makes no use of unlabelled rows. DecisionPDFM does."
        label_type = self._schema.label_type
        classes = np.unique(label_type.classes_of(self._rows.targets.numpy()[self._places[task]]))
        if 0 < len(classes) < min(2, label_type.num_classes):
            yield "The labelled rows hold only one class, so the scores stay as they were learned from earlier tasks."
