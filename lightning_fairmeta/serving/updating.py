"""An update: record a period's decisions, steer each task's rule by the record, and say what is amiss."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from lightning_fairmeta.auditing.periods import are_dates, period_name
from lightning_fairmeta.auditing.request import MIN_CELL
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
    "The rows repeat each other or another period's, so the history is never met. Record the right rows with "
    "overwrite=True."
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
    if check:
        _check_name(period, record)
    stale = _entries_to_replace(model, period, rows, record, overwrite)

    traced = Traced.of(model, rows.routed) if rows.routed and not not_steered else None
    of_rules = _decisions_of_rules(model, rows, traced)
    new = record_of(model, period, rows, of_rules if rows.decisions is None else rows.decisions, record)
    if traced is None:
        stale += _decided_by_earlier_rules(model, new, record)
    record = record.followed_by(new)

    tasks = dict(model.tasks)
    cautions: dict[str, list[str]] = {key: [] for key in rows.tasks.keys}
    if not_steered:
        warn(f"The decisions are recorded, but no rule is steered: {not_steered}")
    else:
        fresh_decisions = np.where(rows.tasks.recode(stale) < 0, of_rules, np.nan)
        to_steer = Period(period, rows.tasks, rows.groups, fresh_decisions, traced)
        for key, task, of_steering in steered_tasks(model, to_steer, record, window, capacities):
            tasks[key] = task
            cautions[key] = of_steering
    for key in new.entries.merge(record.repeated(), on=ENTRY)["task"]:
        cautions[key].append(_REPEATED_ROWS)
    for key in _with_unseen_group(rows):
        cautions[key].append(_UNSEEN_GROUP)

    names = dict(zip(rows.tasks.keys, rows.tasks.names, strict=True)) | {key: task.name for key, task in tasks.items()}
    _warn_of(cautions, names)
    tasks |= {key: _with_cautions(tasks[key], of_task) for key, of_task in cautions.items() if key in tasks}
    return tasks, record


def _decisions_of_rules(model: Model, rows: PeriodRows, traced: Traced | None) -> np.ndarray:
    """Return the present rules' decisions. Where the rows were not traced, any that were made stand for them."""
    if traced is not None:
        logits = traced.final
    elif rows.decisions is not None:
        return rows.decisions
    else:
        assert rows.routed is not None
        logits = model.logits(rows.routed)
    return model.schema.label_type.decide(logits).double().numpy()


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
    given = read_capacities(capacity, {key: task.name for key, task in model.tasks.items()})
    changed = {key: share for key, share in given.items() if share != model.tasks[key].capacity}
    if changed and not_steered:
        raise InputError(
            "These rules are not steered, so another threshold could leave them unfair. Leave out capacity= here, "
            "and adapt again with it."
        )
    return changed


def _check_name(period: str, record: Record) -> None:
    """Refuse a date that is a recorded one with other punctuation, as 202701 is beside 2027-01."""
    for recorded in record.periods:
        if recorded.replace("-", "") == re.sub(r"[\W_]", "", period) and recorded != period and are_dates([recorded]):
            raise InputError(
                f"period={period!r} looks like the recorded {recorded!r}. If it is another, pass check=False."
            )


def _entries_to_replace(model: Model, period: str, rows: PeriodRows, record: Record, overwrite: bool) -> list[str]:
    """Return the keys of the tasks that have recorded a period, if the rows may take its place."""
    entries = record.entries
    again = entries[(entries["period"] == period) & entries["task"].isin(rows.tasks.keys)]
    recorded = f"The period {period!r} is already recorded at {quoted(again['name'], 5)}"
    if len(again) and not overwrite:
        raise InputError(
            f"{recorded}, so nothing was changed. To replace its counts, give all its rows with the decisions that "
            "were made, and overwrite=True."
        )
    if rows.decisions is None and (again["version"] != model.version).any():
        raise InputError(
            f"{recorded}, and the rules have changed since, so they would not repeat its decisions. Name the column "
            "of those with decision=."
        )
    if rows.decisions is not None and np.isnan(rows.decisions).all() and not len(again):
        raise InputError("The column of decisions is empty, so there is nothing to record.")
    return again["task"].tolist()


def _decided_by_earlier_rules(model: Model, new: Record, record: Record) -> list[str]:
    """Return the keys of the tasks whose rules have been steered since the version that made the new decisions."""
    known = new.entries.merge(record.entries, on=["task", "version"])
    return known["task"][known["version"] != model.version].unique().tolist()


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
    for key, of_task in cautions.items():
        for caution in of_task:
            having[caution].append(names[key])
    warn(*(f"At {quoted(tasks, 5)}: {caution}" for caution, tasks in having.items()))
