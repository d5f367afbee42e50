"""The audit of a table of decisions, whoever made them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_fairmeta.auditing.columns import DecisionColumns, read_counts
from lightning_fairmeta.auditing.counts import refuse_unnamed_counts
from lightning_fairmeta.auditing.judging import judge_rows
from lightning_fairmeta.auditing.people import PersonFinder, count_people
from lightning_fairmeta.auditing.request import MIN_CELL, Request
from lightning_fairmeta.auditing.result import Audit, Subject
from lightning_fairmeta.auditing.rows import CountedRows, unknown_spellings
from lightning_fairmeta.auditing.tally import Tally, protected_columns
from lightning_fairmeta.auditing.timeline import TOO_MANY_PERIODS, WINDOW, Timeline, code_periods
from lightning_fairmeta.core.bounds import MinRatio
from lightning_fairmeta.core.capacities import read_capacities
from lightning_fairmeta.core.codebook import as_list, code_tasks, find_columns, normalise
from lightning_fairmeta.core.sums import PARITY, Criterion
from lightning_fairmeta.errors import InputError, check_counts, quoted
from lightning_fairmeta.labels import TargetType, label_class
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, ExpectedColumns, Notation
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike, stream_table

_ROWS_AT_ONCE = 200_000


def audit(
    table: TableLike,
    decision: str | int | None = None,
    positive: Any = None,
    sensitive: str | int | Sequence[str | int] | None = None,
    task: str | int | Sequence[str | int] | None = None,
    target: str | int | None = None,
    *,
    max_gap: float | None = 0.1,
    min_ratio: MinRatio = "auto",
    confidence: float = 0.95,
    adverse: bool = False,
    score_column: str | int | None = None,
    threshold: float | None = None,
    positive_target: Any = None,
    target_type: TargetType = "binary",
    criterion: Criterion = "demographic_parity",
    count: str | int | None = None,
    person: str | int | Sequence[str | int] | None = None,
    period: str | int | None = None,
    window: int = WINDOW,
    capacity: float | Mapping[Any, float | None] | None = None,
    missing: Any = None,
    min_cell: int = MIN_CELL,
    check: bool = True,
    **dialect: Any,
) -> Audit:
    """Judge a table of decisions at each task, for each protected column and their intersections. It needs no labels.

    The result has the tables ``overall``, ``tasks``, ``groups`` and, over time, ``periods``. Print it for the finding,
    or ``save`` a page.

    Args:
        table: A DataFrame or a path, with a row for each decision. A file is read a part at a time.
        decision: The column of decisions.
        positive: Its value, or list of values, for a person who was selected. By default yes, true or 1.
        sensitive: The protected column, or a list of them.
        task: The column, or columns, that name a row's task. Without it, all rows are one task.
        target: The column of true labels, if there is one. It adds error rates.
        max_gap: The largest difference between two groups' rates that is accepted, or None.
        min_ratio: The smallest impact ratio that is accepted, or None. By default 0.8, for demographic parity of
            selections or of positive amounts.
        confidence: Chance alone calls any task "not met" in at most one minus this share of all audits.
        adverse: Being selected is the bad outcome. Then min_ratio bounds the ratios of both decisions.
        score_column: A column of scores, in place of decision.
        threshold: The least score that is selected.
        positive_target: The positive label, where it is spelled unlike positive.
        target_type: With multiclass the gap is that of the class whose rates differ most. With continuous it is
            between the groups' means, in standard deviations of all decisions.
        criterion: Which gap to judge. Any but demographic parity needs a target.
        count: The column that says how many people each row stands for, as after a GROUP BY.
        person: The column, or columns, that tell people apart. The intervals then allow for several rows of one person.
        period: The column that names each row's month, week or other period. The verdicts then stay valid however
            often you audit the growing log.
        window: With period, ``recent_verdict`` is of the last so many.
        capacity: The share that each task should select, or a mapping of them. A task that is off it is reported.
        missing: The spellings of an unknown group, in place of the usual ones such as NA and Unknown. They also stand
            for a missing decision or label, as a code such as -9 does.
        min_cell: What is printed or saved has no figure of fewer people. They still count in the verdict.
        check: With False, a value that looks like a code for a missing one is taken to be real.
        dialect: The options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.

    Examples:
        >>> import pandas as pd
        >>> rows = pd.DataFrame({"sex": ["f", "m"] * 300, "hired": ["no", "yes", "no", "no", "yes", "yes"] * 100})
        >>> audit(rows, "hired", sensitive="sex").tasks[["gap", "impact_ratio", "verdict"]].round(2)
            gap  impact_ratio  verdict
        0  0.33           0.5  not met
    """
    kind = label_class(target_type)
    columns = DecisionColumns(
        kind, decision, target, positive, positive_target, score_column, threshold, missing, check
    )
    request = Request(max_gap, min_ratio, confidence, adverse, criterion, min_cell=min_cell)
    request.check(kind)
    if criterion != PARITY and target is None:
        raise InputError(f"criterion={criterion!r} compares rows by their true label. Name its column with target=.")
    check_counts(1, window=window)
    if period is None and window != WINDOW:
        raise InputError("window= counts periods. Name their column with period=.")
    if len(as_list(period)) > 1:
        raise InputError(f"period= names one column, not {quoted(as_list(period))}. Join them, as in '2027-01'.")
    if capacity is not None:
        kind.require_favourable("capacity=")
    protected = protected_columns(sensitive)
    # Each task may number its people anew.
    ids = [name for name in as_list(person) if name not in as_list(task)]
    named = [*columns.names, *as_list(task), *protected, *as_list(count), *as_list(period), *ids]
    if len(set(map(normalise, named))) < len(named):
        raise InputError(f"Among {quoted(named)}, a column has more than one role. Each must be another column.")
    amounts = set(map(normalise, [*columns.amounts, *as_list(count)]))
    expected = ExpectedColumns(set(map(normalise, named)), amounts.__contains__)

    def read(people: list[Any], finder: PersonFinder | None) -> Tally:
        tally = Tally(as_list(task), protected, people, merge=not kind.is_amount)
        for number, (cells, notation) in enumerate(stream_table(table, Dialect(**dialect), expected, _ROWS_AT_ONCE)):
            part = with_index_as_columns(cells)
            values = columns.read(part, notation)
            if period is not None:
                values["period"] = part[find_columns(part, as_list(period), "period=")[0]]
            tally.add(part, values, 1 if count is None else read_counts(part, count, notation))
            columns.check_limits(tally)
            if period is not None:
                tally.check_limit("period", values["period"].name, limits.PERIODS, "periods", TOO_MANY_PERIODS)
            roles = find_columns(part, named, "the audit")
            if count is None and number == 0:
                refuse_unnamed_counts(part, roles, notation)
            if finder:
                finder.add(part, roles)
        return tally

    if count is None:
        tally, notes = count_people(read, as_list(person))
    else:
        tally = read(as_list(person), None)
        notes = []
    cells, values = tally.counted()
    label_type, decided, reading_notes = columns.interpret(values)
    notes += reading_notes
    periods: list[str] = []
    if period is not None:
        tasks = code_tasks(cells, tally.tasks).codes
        periods, period_notes = code_periods(values, tasks, period, Notation(day_first=dialect.get("day_first")))
        notes += period_notes
    rows = CountedRows(tally, cells, values, label_type, unknown_spellings(missing), min_cell, periods)
    bounds = request.bounds(rows.scale)
    timeline = Timeline(periods, window) if periods else None
    judged = judge_rows(rows, bounds, timeline=timeline, capacities=_capacities(capacity, rows, len(periods) or 1))
    return Audit(judged, bounds, Subject.of(table, decided, tally, label_type), notes + rows.notes)


def _capacities(capacity: Any, rows: CountedRows, periods: int) -> np.ndarray | None:
    """Return the capacities as (tasks, periods), with NaN where there is none."""
    if capacity is None:
        return None
    shares = read_capacities(capacity, dict(zip(rows.task_keys, rows.tasks, strict=True)))
    return np.array([[shares.get(key, np.nan)] for key in rows.task_keys]).repeat(periods, axis=1)
