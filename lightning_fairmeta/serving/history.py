"""The audit of the decisions that a model has recorded."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.judging import judge_rows
from lightning_fairmeta.auditing.request import MIN_CELL, Request
from lightning_fairmeta.auditing.result import Audit, Subject
from lightning_fairmeta.auditing.rows import CountedRows
from lightning_fairmeta.auditing.tally import Tally
from lightning_fairmeta.auditing.timeline import Timeline
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.codebook import UNKNOWN_GROUP, missing_beside, normalise
from lightning_fairmeta.core.sums import PARITY
from lightning_fairmeta.errors import InputError, check_counts, in_words
from lightning_fairmeta.labels import ClassLabel, LabelType, NumberLabel
from lightning_fairmeta.labels.numbers import robust_spread
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.period_rows import RARE_GROUP
from lightning_fairmeta.serving.record import ENTRY, Record


def audit_record(model: Model, record: Record, request: Request, window: int) -> Audit:
    """Judge a record as `audit` judges the log that it counts."""
    schema = model.schema
    request.check(schema.label_type)
    check_counts(1, window=window)
    if not len(record):
        raise InputError(
            "No decisions are recorded, so there is no history. Record a period with sites = sites.update(rows, "
            "period), which returns new models, or judge other rows with sites.audit(rows)."
        )
    periods = record.periods
    names = record.entries.drop_duplicates("task").set_index("task")["name"]
    cells, label_type = _as_decisions(record, schema.label_type)

    codes, groups = pd.factorize(cells["group"])
    log = pd.DataFrame(map(json.loads, groups), columns=schema.sensitive, dtype=object).iloc[codes]
    task_column = " / ".join(model.seen.columns)
    log[task_column] = names[cells["task"]].to_numpy()
    values = {name: column.to_numpy() for name, column in cells.filter(["decision", "lowest", "highest"]).items()}
    values |= {"label": np.full(len(cells), np.nan), "period": pd.Index(periods).get_indexer(cells["period"])}
    tally = Tally([task_column], schema.sensitive, [], merge=False)
    tally.add(log, values, cells["rows"].to_numpy())
    missing = missing_beside(schema.group_keys, UNKNOWN_GROUP)
    rows = CountedRows(tally, *tally.counted(), label_type, missing, request.min_cell, periods)

    keys = {normalise(name): key for key, name in names.items()}
    task_keys = [keys[key] for key in rows.task_keys]
    of_all = list(_beyond_sums(record, label_type, request.criterion))
    of_tasks = _of_tasks(record)
    for task, key in enumerate(task_keys):
        rows.cautions[task] += of_all + of_tasks[key]

    def of_entries(column: str) -> np.ndarray:
        by_period = record.entries.pivot(index="task", columns="period", values=column)
        return by_period.reindex(index=task_keys, columns=periods).to_numpy()

    bounds = request.bounds(rows.scale)
    capacities = of_entries("capacity") if record.entries["capacity"].notna().any() else None
    judged = judge_rows(rows, bounds, timeline=Timeline(periods, window, of_entries("version")), capacities=capacities)
    subject = Subject("", f"it was decided {schema.label_type.predicted}", model.seen.columns, [], label_type)
    return Audit(judged, bounds, subject, [*map(str, of_all), *rows.notes])


def _as_decisions(record: Record, label_type: LabelType) -> tuple[pd.DataFrame, LabelType]:
    """Return cells whose decisions are targets of the label that an audit of their log would find."""
    cells = record.cells
    if isinstance(label_type, NumberLabel):
        points = _two_points(cells)
        decided = points.dropna(subset="decision")
        spread = robust_spread(decided["decision"].to_numpy(), decided["rows"].to_numpy())
        # Two points show no long tail, which would have narrowed the unit.
        shares = cells.merge(record.entries, on=ENTRY)["robust_share"]
        spread *= np.average(shares, weights=cells["rows"])
        in_unit = NumberLabel(label_type.column, float(decided["decision"].median()), spread or 1.0)
        return points.assign(decision=in_unit.from_users(points["decision"])), in_unit
    cells = cells.drop(columns=["lowest", "highest"])
    if isinstance(label_type, ClassLabel):
        given = np.unique(cells["decision"].dropna()).astype(int)
        cells["decision"] = cells["decision"].map(dict(zip(given, np.arange(len(given), dtype=float), strict=True)))
        keys = [label_type.keys[code] for code in given]
        return cells, replace(label_type, keys=keys, values=[label_type.values[code] for code in given])
    return cells, label_type


def _two_points(cells: pd.DataFrame) -> pd.DataFrame:
    """Replace each cell of numbers by two, which together have its rows, its mean and its variance."""
    below = cells["rows"] // 2
    above = cells["rows"] - below
    lower = cells["decision"] - np.sqrt(cells["variance"] * above / below.clip(1))
    upper = cells["decision"] + np.sqrt(cells["variance"] * below / above)
    points = pd.concat([cells.assign(decision=lower, rows=below), cells.assign(decision=upper, rows=above)])
    return points[points["rows"] > 0].reset_index(drop=True)


def _beyond_sums(record: Record, label_type: LabelType, criterion: str) -> Iterator[Caution]:
    """Yield what only the log of decisions could settle."""
    if criterion != PARITY:
        yield Caution.of("record_lacks_labels", criterion=in_words(criterion))
    if len(label_type.wild(label_type.from_users(record.cells[["lowest", "highest"]].to_numpy()))):
        yield Caution.of("far_values")


def _of_tasks(record: Record) -> dict[Any, list[Caution]]:
    """Return the cautions, by key, of the tasks whose rows count twice or whose groups the record cannot tell apart."""
    cautions = defaultdict(list)
    for key, periods in record.repeated().groupby("task")["period"]:
        cautions[key].append(Caution.of("recorded_twice", periods=list(periods)))
    rare = record.cells[record.cells["group"].str.contains(RARE_GROUP, regex=False)].groupby("task")["rows"].sum()
    for key in rare.index[rare >= MIN_CELL]:
        cautions[key].append(Caution.of("rare_groups_joined"))
    return cautions
