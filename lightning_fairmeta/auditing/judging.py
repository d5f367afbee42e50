"""From counted rows to an audit's tables, for each protected column and each intersection of them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.attribute_judging import Judging
from lightning_fairmeta.auditing.capacity import capacity_columns, check_capacities
from lightning_fairmeta.auditing.figures import Tables
from lightning_fairmeta.auditing.period_redaction import find_block_ends, without_small_periods
from lightning_fairmeta.auditing.redaction import find_redactions, unit_to_show
from lightning_fairmeta.auditing.rows import Attribute, CountedRows
from lightning_fairmeta.auditing.running import period_table
from lightning_fairmeta.auditing.timeline import Timeline
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.judge import MET, NOT_MET, UNDECIDED
from lightning_fairmeta.core.looks import running_total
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
        cautions: By the code of the task.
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

    # Half of the error that is allowed is at the end of an interval that decides "not met". Over time, the total and
    # the recent periods are a chance each.
    chances = 1 if timeline else 1 / 2
    tests = max(1, chances * sum(attribute.tasks_with_a_gap for attribute in attributes))
    overall_tests = max(1, chances * len(attributes))
    known = {task: [*rows.cautions.get(task, ()), *of_model.cautions.get(task, ())] for task in range(len(rows.tasks))}
    is_off_capacity = np.zeros(len(rows.tasks), dtype=bool)
    if capacities is not None:
        for task, caution in check_capacities(rows, capacities, bounds.confidence, timeline):
            known[task].append(caution)
            is_off_capacity[task] = True
    over_time = timeline and _OverTime.of(rows, timeline, bounds.criterion)
    # A model's unit is that of its training, and tells nothing of these rows.
    label_type = rows.scale.label_type if model else unit_to_show(rows, attributes[-1])

    def judge(attribute: Attribute, aim: Bounds | None, unit: LabelType) -> Tables:
        attribute = attribute.in_unit(unit)
        judging = Judging(rows.tasks, attribute, bounds, aim, known)
        if over_time:
            periods = period_table(attribute, len(rows.tasks), over_time.timeline, capacities, bounds, tests)
            tables = over_time.tables(judging, tests, overall_tests)._replace(periods=periods)
        else:
            tables = judging.tables(tests, overall_tests)
        if capacities is not None:
            _insert(tables.tasks, capacity_columns(attribute, capacities, is_off_capacity, pooled=False))
            _insert(tables.overall, capacity_columns(attribute, capacities, is_off_capacity, pooled=True))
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


def _insert(table: pd.DataFrame, columns: Mapping[str, Any]) -> None:
    """Add columns to a table of tasks, before its cautions and all that needs labels."""
    for name, column in columns.items():
        table.insert(table.columns.get_loc("cautions"), name, column)


class _OverTime(NamedTuple):
    """Each task's first recent period, and whether its recent periods ended too long ago to be "met"."""

    timeline: Timeline
    starts: np.ndarray
    are_stale: np.ndarray

    @classmethod
    def of(cls, rows: CountedRows, timeline: Timeline, criterion: str) -> "_OverTime":
        arguments = rows.cells, len(rows.tasks), criterion
        return cls(timeline, timeline.recent_starts(*arguments), timeline.are_stale(*arguments))

    def tables(self, judging: Judging, tests: float, overall_tests: float) -> Tables:
        """Judge all periods, with the verdict and the figures of the recent ones beside them."""
        of_total = replace(judging, looks=running_total)
        if not self.timeline.has_moved:
            total = recent = of_total.tables(tests, overall_tests)
        else:
            of_window = replace(
                judging, attribute=judging.attribute.since(self.starts), looks=self.timeline.looks_at_window
            )
            recent = of_window.tables(tests, overall_tests)

            def cautions(verdict: str) -> list[Caution]:
                return [Caution.of("recent_not_met", recent=self.timeline.recent)] if verdict == NOT_MET else []

            known = {
                task: judging.known[task] + cautions(verdict) for task, verdict in enumerate(recent.tasks["verdict"])
            }
            of_total = replace(of_total, known=known, known_of_all=cautions(recent.overall["verdict"][0]))
            total = of_total.tables(tests, overall_tests)
        _insert(total.tasks, _recent_columns(recent.tasks, self.are_stale))
        _insert(total.overall, _recent_columns(recent.overall, self.are_stale.all()))
        return total


def _recent_columns(recent: pd.DataFrame, is_stale: Any) -> dict[str, pd.Series]:
    verdicts = recent["verdict"].mask(is_stale & (recent["verdict"] == MET), UNDECIDED)
    figures = recent.filter(regex="^(gap|impact_ratio|adverse_ratio)")
    return {"recent_verdict": verdicts} | {f"recent_{name}": figure for name, figure in figures.items()}
