"""The audit of a table of decisions, whoever made them."""

from collections.abc import Sequence
from typing import Any

from lightning_fairmeta.auditing.bounds import USUAL_RATIO
from lightning_fairmeta.auditing.columns import Named, columns_for
from lightning_fairmeta.auditing.judges import bounds_for, judge_of
from lightning_fairmeta.auditing.result import Audit, Subject
from lightning_fairmeta.auditing.tally import Tally, name_of, protected_columns
from lightning_fairmeta.auditing.task_identity import code_tasks
from lightning_fairmeta.core.codebook import as_list, normalise
from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.labels import TargetType
from lightning_fairmeta.tables.dialect import Dialect, ExpectedColumns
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
    min_ratio: float | None = USUAL_RATIO,
    confidence: float = 0.95,
    adverse: bool = False,
    score_column: str | int | None = None,
    threshold: float | None = None,
    positive_target: Any = None,
    target_type: TargetType = "binary",
    **dialect: Any,
) -> Audit:
    """Judge a table of decisions at each task, for each protected column and their intersections. It needs no labels.

    The result has the tables ``groups`` and ``tasks``, and ``save`` writes a page. Print it for the finding.

    Args:
        table: A DataFrame or a path, with a row for each person. A file is read a part at a time.
        decision: The column of decisions.
        positive: Its value, or list of values, for a person who was selected. By default yes, true or 1.
        sensitive: The protected column, or a list of them.
        task: The column, or columns, that name a row's task. Without it, all rows are one task.
        target: The column of true labels, if there is one. It adds error rates.
        max_gap: The largest difference between two groups' selection rates that is accepted, or None.
        min_ratio: The smallest impact ratio that is accepted, or None. By default 0.8.
        confidence: Chance alone calls any task "not met" in at most one minus this share of all audits.
        adverse: Being selected is the bad outcome, so the impact ratio is of the other decision.
        score_column: A column of scores, in place of ``decision``.
        threshold: The least score that is selected.
        positive_target: The positive label, where it is spelled unlike ``positive``.
        target_type: With ``"multiclass"`` the gap is that of the class whose rates differ most. With ``"continuous"``
            it is between the groups' means, in standard deviations of all decisions. Neither has an impact ratio.
        dialect: The options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.

    Examples:
        >>> import pandas as pd
        >>> rows = pd.DataFrame({"sex": ["f", "m"] * 300, "hired": ["no", "yes", "no", "no", "yes", "yes"] * 100})
        >>> audit(rows, "hired", sensitive="sex").tasks[["gap", "impact_ratio", "verdict"]].round(2)
            gap  impact_ratio  verdict
        0  0.33           0.5  not met
    """
    columns = columns_for(target_type, Named(decision, target, positive, positive_target, score_column, threshold))
    bounds = bounds_for(columns.label_type, max_gap, min_ratio, confidence, adverse)
    tally, task_columns = Tally(protected_columns(sensitive)), as_list(task)
    named = [*columns.names, *task_columns, *tally.sensitive]
    if len(keys := set(map(normalise, named))) < len(named):
        raise InputError(f"Among {quoted(named)}, a column has more than one role. Each must be another column.")

    expected = ExpectedColumns(keys, set(map(normalise, columns.amounts)).__contains__)
    for cells, notation in stream_table(table, Dialect(**dialect), expected, _ROWS_AT_ONCE):
        part = with_index_as_columns(cells)
        tally.add(part, code_tasks(part, task_columns), *columns.read(part, notation))
    found = columns.finish(tally)
    judge, notes = judge_of(found.labels), [*found.remarks, *tally.remarks(task_columns)]
    groups, tasks = judge.tables(tally, bounds, {})
    warn(*notes)
    return judge.result(
        groups,
        tasks,
        bounds,
        Subject(name_of(table), found.decision, task_columns, found.labels.unit),
        notes,
    )
