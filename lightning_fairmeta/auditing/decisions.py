"""The audit of a table of decisions, whoever made them."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.bounds import Bounds
from lightning_fairmeta.auditing.judging import judge
from lightning_fairmeta.auditing.result import Audit, Subject
from lightning_fairmeta.auditing.tally import Tally, name_of, protected_columns
from lightning_fairmeta.auditing.task_identity import code_tasks
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.functional.label_types import BINARY
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, ExpectedColumns, Notation
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.kinds import as_numbers, typed
from lightning_fairmeta.tables.reading import TableLike, stream_table
from lightning_fairmeta.tables.values import Register, as_list, code_column, find_columns, matching, normalise

_ROWS_AT_ONCE = 200_000
_MOST_VALUES = 20


class _Classes:
    """Reads a column of decisions or labels, a part at a time. ``argument`` is the one that names its positive."""

    def __init__(self, name: Any, role: str, positive: Any, argument: str = "positive") -> None:
        self.name, self._role, self._positive, self._argument = name, role, positive, argument
        self._wanted, self._values = as_list(positive) or [True], Register()

    def _are_positive(self) -> list[bool]:
        return [any(matching(value, [key]) for value in self._wanted) for key in self._values.codes]

    def read(self, part: pd.DataFrame, notation: Notation) -> np.ndarray:
        """Give 1, 0, or -1 where the cell is empty."""
        (name,) = find_columns(part, [self.name], f"{self._role}=")
        advice = "Give a column of yes and no, or give scores as score_column= with a threshold=."
        limits.check_distinct(part, [name], _MOST_VALUES, "different values", advice)
        codes = self._values.add(code_column(part[name]))
        limits.check_limit(len(self._values.names), _MOST_VALUES, f"different values in {name!r}", advice)
        return np.array([*self._are_positive(), -1])[codes]

    def _named(self, positive: bool) -> list[Any]:
        return [name for name, own in zip(self._values.names, self._are_positive(), strict=True) if own == positive]

    def remarks(self) -> Iterator[str]:
        """Refuse a positive value that seems mistaken, now that all rows are read. Name what counts as negative."""
        found, negatives = f"Column {self.name!r} holds {quoted(self._values.names)}", self._named(False)
        # Rows that all say no need no yes among them.
        keys = [*self._values.codes, *["yes"] * all(matching(False, [normalise(name)]) for name in negatives)]
        absent = [value for value in self._wanted if self._values.names and not matching(value, keys)]
        if self._positive is None and (absent or len(negatives) > 1):
            raise InputError(f"{found}. Say which value is the positive one with {self._argument}=.")
        if absent:
            raise InputError(f"{found}, but never {quoted(absent)}. Name its positive value with {self._argument}=.")
        if len(negatives) > 1:
            yield f"In {self.name!r}, all of {quoted(negatives, _MOST_VALUES)} count as negative."

    def __str__(self) -> str:
        return f"{self.name} is {' or '.join(map(str, self._named(True) or self._wanted))}"


class _Threshold:
    """Reads a column of scores as decisions."""

    def __init__(self, name: Any, threshold: Any) -> None:
        if isinstance(threshold, bool) or not isinstance(threshold, Real) or not math.isfinite(threshold):
            raise InputError(
                f"With score_column=, give threshold=, the least score that is selected, not {threshold!r}."
            )
        self.name, self._threshold, self._ties = name, float(threshold), 0

    def read(self, part: pd.DataFrame, notation: Notation) -> np.ndarray:
        (name,) = find_columns(part, [self.name], "score_column=")
        column = typed(part[name], "number", notation, "Mend or empty those cells, or check decimal=")
        # A float32 score of 0.7 lies just below the float64 0.7.
        threshold = float(np.float32(self._threshold)) if str(column.dtype).lower() == "float32" else self._threshold
        scores = as_numbers(column, "number")
        self._ties += int((scores == threshold).sum())
        return np.where(np.isnan(scores), -1, scores >= threshold)

    def remarks(self) -> Iterator[str]:
        if self._ties:
            yield f"A score exactly at the threshold counts as selected. That concerns {counted(self._ties, 'row')}."

    def __str__(self) -> str:
        return f"{self.name} is at least {self._threshold:g}"


def audit(
    table: TableLike,
    decision: str | int | None = None,
    positive: Any = None,
    sensitive: str | int | Sequence[str | int] | None = None,
    task: str | int | Sequence[str | int] | None = None,
    target: str | int | None = None,
    *,
    max_gap: float | None = 0.1,
    min_ratio: float | None = 0.8,
    confidence: float = 0.95,
    adverse: bool = False,
    score_column: str | int | None = None,
    threshold: float | None = None,
    positive_target: Any = None,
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
        min_ratio: The smallest impact ratio that is accepted, or None.
        confidence: Chance alone calls any task "not met" in at most one minus this share of all audits.
        adverse: Being selected is the bad outcome, so the impact ratio is of the other decision.
        score_column: A column of scores, in place of ``decision``.
        threshold: The least score that is selected.
        positive_target: The positive label, where it is spelled unlike ``positive``.
        dialect: The options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.

    Examples:
        >>> rows = pd.DataFrame({"sex": ["f", "m"] * 300, "hired": ["no", "yes", "no", "no", "yes", "yes"] * 100})
        >>> audit(rows, "hired", sensitive="sex").tasks[["gap", "impact_ratio", "verdict"]].round(2)
            gap  impact_ratio  verdict
        0  0.33           0.5  not met
    """
    bounds, tally = Bounds(max_gap, min_ratio, confidence, adverse), Tally(protected_columns(sensitive), BINARY)
    if (decision is None) == (score_column is None) or (decision is not None and threshold is not None):
        raise InputError("Give either decision=, a column of decisions, or score_column= with threshold=.")
    decisions = _Threshold(score_column, threshold) if decision is None else _Classes(decision, "decision", positive)
    wanted = positive if positive_target is None else positive_target
    labels = None if target is None else _Classes(target, "target", wanted, "positive_target")
    named = [decisions.name, *as_list(target), *as_list(task), *tally.sensitive]
    if len(keys := set(map(normalise, named))) < len(named):
        raise InputError(f"Among {quoted(named)}, a column has more than one role. Each must be another column.")

    expected = ExpectedColumns(keys, lambda name: score_column is not None and name == normalise(score_column))
    for cells, notation in stream_table(table, Dialect(**dialect), expected, _ROWS_AT_ONCE):
        part = with_index_as_columns(cells)
        known = labels.read(part, notation) if labels else np.full(len(part), -1)
        tally.add(part, code_tasks(part, as_list(task)), known, decisions.read(part, notation))
    notes = [*decisions.remarks(), *(labels.remarks() if labels else ()), *tally.remarks(as_list(task))]
    groups, tasks = judge(tally, bounds, {})
    warn(*notes)
    return Audit(groups, tasks, bounds, Subject(name_of(table), str(decisions), as_list(task)), notes)
