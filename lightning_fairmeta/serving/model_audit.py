"""The audit of adapted models. Beyond their decisions it knows the rows, and so can see drift and reused rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.judging import OfModel, judge_rows
from lightning_fairmeta.auditing.people import PersonFinder, count_people, looks_like_ids
from lightning_fairmeta.auditing.request import Request
from lightning_fairmeta.auditing.result import DRIFT_COLUMNS, Audit, Subject
from lightning_fairmeta.auditing.rows import CountedRows, unknown_spellings
from lightning_fairmeta.auditing.tally import Tally, protected_columns
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.codebook import as_list, code_tasks, digest, normalise, places_by_code
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.features.checking import RowCheck
from lightning_fairmeta.features.profile import LEAST_ROWS
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.drift import find_drift
from lightning_fairmeta.serving.independence import are_copies
from lightning_fairmeta.serving.old_tasks import old_row_hashes
from lightning_fairmeta.serving.rows import EncodedRows
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.sketch import UsedRows
from lightning_fairmeta.serving.task import Task
from lightning_fairmeta.tables.dialect import Dialect

# The cautions that are also notes of the whole audit.
_NOTED = ("in_sample", "training_rows", "maybe_training_rows", "copies", "overlap_unchecked")


class Decided(NamedTuple):
    """A part of a table, with the columns that name its tasks, its encoded rows and the model's decisions."""

    cells: pd.DataFrame
    task_columns: list[Any]
    rows: EncodedRows
    decisions: np.ndarray


class Audited(Protocol):
    """What an audit needs of a model."""

    schema: Schema
    seen: SeenTasks
    architecture: Architecture
    tasks: dict[str, Task]

    @property
    def aim(self) -> Bounds | None: ...

    @property
    def version(self) -> str: ...

    def decide_in_parts(self, rows: Any, dialect: Dialect) -> Iterable[Decided]: ...

    def task_for(self, key: str) -> Task: ...

    def profiles_for(self, keys: Iterable[str]) -> dict[str, np.ndarray]: ...

    def strangers(self, named: Mapping[str, Any]) -> list[Any]: ...


def audit_model(
    model: Audited,
    table: Any,
    sensitive: Any,
    request: Request,
    person: Any,
    missing: Any,
    dialect: Dialect,
    check: bool,
    with_drift: bool = True,
) -> Audit:
    """Predict a table a part at a time, and audit the decisions, and if asked the drift."""
    schema = model.schema
    label_type = schema.label_type
    request.check(label_type)
    trained_for = schema.protected_columns
    protected = protected_columns(trained_for if sensitive is None else sensitive)
    if normalise(label_type.column) in map(normalise, protected):
        raise InputError(f"sensitive= names the label, {label_type.column!r}. Name the protected columns.")
    row_check = RowCheck(schema, model.architecture.group_aware)
    has_old_hashes = any(task.used_rows.is_of_old_file for task in model.tasks.values())

    def read(people: list[Any], finder: PersonFinder | None) -> Tally:
        row_check.profiles.clear()
        tally = Tally([], protected, people, merge=False)
        for cells, task_columns, rows, decisions in model.decide_in_parts(table, dialect):
            tally.tasks = task_columns
            tally.add(cells, _values_of(rows, decisions, has_old_hashes))
            if finder:
                # Copies without an identifier are found from the encoded rows instead.
                others = [name for name in cells if not looks_like_ids(cells[name])]
                finder.add(cells, [*tally.tasks, *tally.sensitive, *others])
            row_check.add(rows.read, code_tasks(cells, tally.tasks))
        return tally

    tally, notes = count_people(read, as_list(person))
    cells, values = tally.counted()
    tasks = code_tasks(cells, tally.tasks)
    if (tasks.codes < 0).all():
        # An empty column of tasks is as good as none.
        tally.tasks = []
        tasks = code_tasks(cells, tally.tasks)
        row_check.profiles = dict(zip(tasks.keys, row_check.profiles.values(), strict=False))
    rows = CountedRows(tally, cells, values, label_type, unknown_spellings(missing), request.min_cell)
    bounds = request.bounds(rows.scale)

    named = dict(zip(tasks.keys, tasks.names, strict=True))
    strangers = model.strangers(named) if tally.tasks else []
    adapted = [model.task_for(key) for key in tasks.keys]
    has_task = tasks.codes >= 0
    of_training = model.seen.has_rows(values["features"].to_numpy()[has_task], tasks.codes[has_task], len(named))
    earlier = model.profiles_for(row_check.profiles)
    faults = row_check.faults(earlier) if check else []
    cautions = {}
    for task, places in enumerate(places_by_code(tasks.codes, len(named))[1:]):
        key = tasks.keys[task]
        # Rows that name no task are taken to be of the model's own.
        hashes = [digest(key)] if tally.tasks else adapted[task].hashes
        cautions[task] = list(_about_rows(adapted[task].used_rows, values.iloc[places], has_people=bool(tally.person)))
        if of_training[task]:
            cautions[task].append(Caution.of("training_rows"))
        elif not model.seen.can_tell_rows and model.seen.among(dict.fromkeys(hashes)):
            cautions[task].append(Caution.of("maybe_training_rows"))
        if broken := [fault.column for fault in faults if key in fault.tasks]:
            cautions[task].append(Caution.of("broken_rows", columns=broken))
        if named[key] in strangers:
            cautions[task].append(Caution.of("other_task", task=named[key]))

    headers = {normalise(name): name for name in tally.sensitive}
    columns = [headers[key] for key in map(normalise, trained_for) if key in headers]
    groups = dict(zip(schema.group_keys, schema.group_names, strict=True))
    of_model = OfModel(columns if len(columns) == len(trained_for) else [], groups, model.aim, cautions)

    checked = [key for key in named if key in earlier] if with_drift else []
    moved = pd.DataFrame(columns=DRIFT_COLUMNS)
    if checked:
        before = np.array([earlier[key] for key in checked])
        now = np.array([row_check.profiles[key] for key in checked])
        moved = find_drift(row_check.columns, [named[key] for key in checked], before, now, bounds.confidence)

    notes += [*rows.notes, *_noted(tasks.names, cautions)]
    without_profile = [name for name, task in zip(tasks.names, adapted, strict=True) if not len(task.profile)]
    unchecked = [name for name in without_profile if name not in strangers]
    if with_drift and unchecked:
        notes.append(
            f"Drift could not be checked at {counted(len(unchecked), 'task')} ({quoted(unchecked, 5)}). That takes a "
            f"model which adapted on {LEAST_ROWS} rows or more, and kept their counts."
        )
    subject = Subject.of(table, f"the model predicts {label_type.predicted}", tally, label_type)
    again = list(dict.fromkeys([*moved["task"], *strangers]))
    return Audit(judge_rows(rows, bounds, of_model), bounds, subject, notes, moved, len(checked), again, model.version)


def _values_of(rows: EncodedRows, decisions: np.ndarray, with_old_hashes: bool) -> dict[str, np.ndarray]:
    values = {
        "decision": decisions,
        "label": rows.targets.double().numpy(),
        "group": rows.groups.numpy(),
        "features": rows.hashes(),
    }
    if with_old_hashes:
        hashes = []
        for places in rows.in_chunks(np.arange(len(decisions))):
            hashes += old_row_hashes(rows.take(places), rows.groups[places])
        values["old hash"] = np.array(hashes, dtype=np.uint64)
    return values


def _about_rows(used: UsedRows, rows: pd.DataFrame, has_people: bool) -> Iterator[Caution]:
    """Yield the reasons why one task's rows may be no evidence about its model."""
    groups = rows["group"].to_numpy()
    if used.is_of_old_file:
        if used.overlap(rows["old hash"].to_numpy(), np.zeros_like(groups)):
            yield Caution.of("in_sample")
        elif (groups < 0).all():
            yield Caution.of("overlap_unchecked")
    elif used.overlap(rows["features"].to_numpy(), groups):
        yield Caution.of("in_sample")
    if not has_people and are_copies(*(rows[name].to_numpy() for name in ("features", "group", "label"))):
        yield Caution.of("copies")


def _noted(names: Sequence[Any], cautions: Mapping[int, list[Caution]]) -> Iterator[str]:
    for code in _NOTED:
        if concerned := [names[task] for task, found in cautions.items() if Caution.of(code) in found]:
            yield f"At {counted(len(concerned), 'task')} ({quoted(concerned, 5)}): {Caution.of(code)}"
