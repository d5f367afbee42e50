"""From counted rows to an audit's tables, for each protected column and each intersection of them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.attribute_judging import Judging
from lightning_fairmeta.auditing.capacity import capacity_columns, check_capacities
from lightning_fairmeta.auditing.figures import Tables, insert_columns
from lightning_fairmeta.auditing.over_time import OverTime
from lightning_fairmeta.auditing.period_redaction import find_block_ends, without_small_periods
from lightning_fairmeta.auditing.redaction import find_redactions, unit_to_show
from lightning_fairmeta.auditing.rows import Attribute, CountedRows
from lightning_fairmeta.auditing.timeline import Timeline
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.labels import LabelType


class Judged(NamedTuple):
    """An audit's tables of all rows, and those that it may show, with the unit of the latter."""

    whole: Tables
    shown: Tables
    shown_label_type: LabelType
    min_cell: int
    timeline: Timeline | None


@dataclass(frozen=True)
class OfModel:
    """What is known of the model that made the decisions.

    Attributes:
        columns: The protected columns that it was trained for.
        groups: Their groups in training, as a mapping from key to name. A task that lacks one is never "met".
        aim: Its own bounds for those columns.
        cautions: The model's cautions, by the code of the task.
    """

    columns: Sequence[Any] = ()
    groups: Mapping[str, Any] = field(default_factory=dict)
    aim: Bounds | None = None
    cautions: Mapping[int, Sequence[Caution]] = field(default_factory=dict)


def judge_rows(
    rows: CountedRows,
    bounds: Bounds,
    model: OfModel | None = None,
    timeline: Timeline | None = None,
    capacities: np.ndarray | None = None,
) -> Judged:
    """Judge every task, and all together, by every attribute.

    Args:
        timeline: With one, the verdicts hold however often someone looks.
        capacities: (tasks, periods), with NaN where there is none.
    """
    of_model = model or OfModel()
    attributes = []
    aims = []
    for size in range(1, len(rows.sensitive) + 1):
        for columns in itertools.combinations(rows.sensitive, size):
            if set(columns) == set(of_model.columns):
                attributes.append(rows.attribute(of_model.columns, of_model.groups))
                aims.append(of_model.aim)
            else:
                attributes.append(rows.attribute(columns))
                aims.append(None)

    # Only one end of an interval decides "not met", so it counts as half a test in the Bonferroni correction. Over
    # time, the total and the recent periods have an interval each.
    tests_per_gap = 1 if timeline else 1 / 2
    tests = max(1, tests_per_gap * sum(attribute.tasks_with_a_gap for attribute in attributes))
    overall_tests = max(1, tests_per_gap * len(attributes))
    known = {task: [*rows.cautions.get(task, ()), *of_model.cautions.get(task, ())] for task in range(len(rows.tasks))}
    is_off_capacity = np.zeros(len(rows.tasks), dtype=bool)
    if capacities is not None:
        for task, caution in check_capacities(rows, capacities, bounds.confidence, timeline):
            known[task].append(caution)
            is_off_capacity[task] = True
    over_time = OverTime.of(rows, timeline, capacities, bounds.criterion) if timeline else None
    # A model's unit is that of its training, and tells nothing of these rows.
    label_type = rows.scale.label_type if model else unit_to_show(rows, attributes[-1])

    def judge(attribute: Attribute, aim: Bounds | None, unit: LabelType) -> Tables:
        attribute = attribute.in_unit(unit)
        judging = Judging(rows.tasks, attribute, bounds, aim, known)
        tables = over_time.tables(judging, tests, overall_tests) if over_time else judging.tables(tests, overall_tests)
        if capacities is not None:
            insert_columns(tables.tasks, capacity_columns(attribute, capacities, is_off_capacity, pooled=False))
            insert_columns(tables.overall, capacity_columns(attribute, capacities, is_off_capacity, pooled=True))
        return tables

    whole = []
    shown = []
    redactions = list(find_redactions(rows, attributes))
    for redaction, aim in zip(redactions, aims, strict=True):
        whole.append(judge(redaction.attribute, aim, rows.scale.label_type))
        judge_again = partial(judge, aim=aim, unit=label_type)
        shown.append(redaction.tables(whole[-1], judge_again, label_type != rows.scale.label_type, bounds.criterion))
    if over_time:
        block_ends = find_block_ends(rows, redactions, bounds.criterion, len(over_time.timeline.periods))
        shown = [
            without_small_periods(tables, ends, over_time.starts, rows.min_cell)
            for tables, ends in zip(shown, block_ends, strict=True)
        ]
    return Judged(_joined(whole, rows.tasks), _joined(shown, rows.tasks), label_type, rows.min_cell, timeline)


def _joined(of_attributes: list[Tables], task_names: list[Any]) -> Tables:
    joined = Tables(*(pd.concat(frames, ignore_index=True) for frames in zip(*of_attributes, strict=True)))

    def named(table: pd.DataFrame) -> pd.DataFrame:
        table = table.sort_values("task", kind="stable", ignore_index=True)
        return table.assign(task=pd.Index(task_names)[table["task"]])

    return Tables(named(joined.groups), named(joined.tasks), joined.overall.assign(task="all"), named(joined.periods))
