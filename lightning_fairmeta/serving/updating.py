"""An update: record a period's decisions, steer each task's rule by the record, and say what is amiss."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from lightning_fairmeta.auditing.periods import period_name
from lightning_fairmeta.auditing.rows import MIN_CELL
from lightning_fairmeta.core.capacities import Capacities, read_capacities
from lightning_fairmeta.core.sums import PARITY
from lightning_fairmeta.errors import InputError, check_counts, check_flags, in_words, quoted, warn
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.period_rows import PeriodRows, read_period
from lightning_fairmeta.serving.record import ENTRY, Record
from lightning_fairmeta.serving.recording import record_of
from lightning_fairmeta.serving.steering import Period, Traced, steered_tasks
from lightning_fairmeta.serving.task import Task
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike

_REPEATED_ROWS = (
    "The rows repeat those of another period, so the history is never met. If the export was stale, record the right "
    "rows with overwrite=True."
)
_UNSEEN_GROUP = (
    "Some rows are of a group that training did not see. The history judges its gap, but steering leaves it out. Fit "
    "again with that group."
)


def update_tasks(
    model: Model,
    record: Record,
    table: TableLike,
    period: Any,
    decision: Any,
    window: int | None,
    capacity: Capacities,
    check: bool,
    overwrite: bool,
    dialect: Dialect,
) -> tuple[dict[str, Task], Record]:
    """Return a model's tasks and its record after one more period."""
    check_flags(check=check, overwrite=overwrite)
    if window is not None:
        check_counts(1, window=window)
    period = period_name(period)
    not_steered = _why_not_steered(model)
    capacities = _new_capacities(model, capacity, not_steered)
    rows = read_period(model, table, period, decision, dialect, check)
    if not overwrite:
        _check_is_new(period, rows, record)

    traced = None
    own_decisions = rows.decisions
    if rows.routed and (rows.decisions is None or not not_steered):
        traced = None if not_steered else Traced.of(model, rows.routed)
        logits = traced.final if traced else model.logits(rows.routed)
        own_decisions = model.schema.label_type.decide(logits).double().numpy()
    assert own_decisions is not None
    new = record_of(model, period, rows, own_decisions if rows.decisions is None else rows.decisions, record)
    record = record.followed_by(new)

    tasks = dict(model.tasks)
    cautions: dict[str, list[str]] = {key: [] for key in rows.tasks.keys}
    if not_steered:
        warn(f"The decisions are recorded, but no rule is steered: {not_steered}")
    else:
        to_steer = Period(rows.tasks, rows.groups, own_decisions, traced)
        for key, task, of_steering in steered_tasks(model, to_steer, record, window, capacities):
            tasks[key] = task
            cautions[key] = of_steering
    for key in _with_repeated_rows(new, record):
        cautions[key].append(_REPEATED_ROWS)
    for key in _with_unseen_group(rows):
        cautions[key].append(_UNSEEN_GROUP)

    names = dict(zip(rows.tasks.keys, rows.tasks.names, strict=True)) | {key: task.name for key, task in tasks.items()}
    _warn_of(cautions, names)
    tasks |= {key: _with_cautions(tasks[key], own) for key, own in cautions.items() if key in tasks}
    return tasks, record


def _why_not_steered(model: Model) -> str | None:
    architecture = model.architecture
    if not architecture.corrected:
        return f"{architecture.method} has no correction to steer. DecisionPDFM and TaskCorrection have."
    if architecture.criterion != PARITY:
        return f"{in_words(architecture.criterion)} needs labels. When they arrive, audit your log and adapt again."
    if model.aim is None:
        return "release 0.1.0 did not store what steering needs. Adapt again."
    return None


def _new_capacities(model: Model, capacity: Capacities, not_steered: str | None) -> dict[str, float]:
    """Return the capacities that differ from the present ones, by their task's key."""
    if capacity is None:
        return {}
    model.architecture.require_correction("A capacity")
    model.schema.label_type.require_favourable("capacity=")
    present = {key: task.forecaster and task.forecaster.aim.capacity for key, task in model.tasks.items()}
    given = read_capacities(capacity, {key: task.name for key, task in model.tasks.items()})
    changed = {key: share for key, share in given.items() if share != present[key]}
    if changed and not_steered:
        raise InputError(
            "These rules are not steered, so another threshold could leave them unfair. Leave out capacity= here, "
            "and adapt again with it."
        )
    return changed


def _check_is_new(period: str, rows: PeriodRows, record: Record) -> None:
    entries = record.entries
    again = entries[(entries["period"] == period) & entries["task"].isin(rows.tasks.keys)]
    if len(again):
        raise InputError(
            f"The period {period!r} is already recorded at {quoted(again['name'], 5)}, so nothing was changed. "
            "To replace its counts with these, pass overwrite=True."
        )


def _with_repeated_rows(new: Record, record: Record) -> list[str]:
    """Return the keys of the tasks whose new rows are recorded under another period too."""
    digests = record.entries[record.entries["digest"] != ""]
    repeated = digests[digests.duplicated(["task", "digest"], keep=False)]
    return new.entries.merge(repeated, on=ENTRY)["task"].tolist()


def _with_unseen_group(rows: PeriodRows) -> list[str]:
    counts = np.bincount(rows.tasks.codes[rows.has_unseen_group], minlength=len(rows.tasks.keys))
    return list(compress(rows.tasks.keys, counts >= MIN_CELL))


def _with_cautions(task: Task, cautions: list[str]) -> Task:
    """Replace a task's cautions. Those of its forecast stay."""
    forecaster = task.forecaster
    if forecaster is None:
        return replace(task, cautions=cautions)
    if _UNSEEN_GROUP in cautions:
        forecaster = replace(forecaster, has_unseen_group=True)
    return replace(task, forecaster=forecaster, cautions=cautions + forecaster.cautions)


def _warn_of(cautions: Mapping[str, list[str]], names: Mapping[str, Any]) -> None:
    having = defaultdict(list)
    for key, own in cautions.items():
        for caution in own:
            having[caution].append(names[key])
    warn(*(f"At {quoted(tasks, 5)}: {caution}" for caution, tasks in having.items()))
