"""Recording a period's decisions, and steering each task's rule by the record."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.periods import period_name
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.period_rows import count_cells, read_period
from lightning_fairmeta.serving.record import Record
from lightning_fairmeta.serving.task import Task
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike


def update_tasks(
    model: Model,
    record: Record,
    table: TableLike,
    period: Any,
    decision: Any,
    window: int | None,
    capacity: float | Mapping[Any, float] | None,
    check: bool,
    overwrite: bool,
    dialect: Dialect,
) -> tuple[dict[str, Task], Record]:
    """Return a model's tasks and its record after one more period."""
    period = period_name(period)
    label_type = model.schema.label_type
    rows = read_period(model, table, decision, dialect, check)
    decisions = rows.decisions
    if decisions is None:
        decisions = label_type.decide(model._logits(rows.routed)).double().numpy()  # noqa
    capacities = [
        (task.forecaster and task.forecaster.aim.capacity) or np.nan for task in map(model.task_for, rows.tasks.keys)
    ]
    entries = pd.DataFrame(
        {
            "period": period,
            "task": rows.tasks.keys,
            "name": rows.tasks.names,
            "version": model.version,
            "capacity": capacities,
            "digest": "",
        },
        dtype=object,
    ).astype({"capacity": float})
    new = Record(entries, count_cells(rows, decisions, label_type).assign(period=period).astype({"period": object}))
    if len(again := new.shared_with(record)) and not overwrite:
        raise InputError(f"The period {period!r} is already recorded at {quoted(again.entries['name'])}.")
    return model.tasks, record.followed_by(new)
