"""Counted rows with their tasks, people and groups coded."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.batches import Scale
from lightning_fairmeta.auditing.selective import find_selective_labels
from lightning_fairmeta.auditing.tally import TOO_MANY_GROUPS, Tally
from lightning_fairmeta.core.bounds import FOUR_FIFTHS, Bounds, MinRatio
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.codebook import (
    MISSING,
    UNKNOWN_GROUP,
    as_list,
    code_column,
    code_columns,
    code_tasks,
    missing_beside,
    normalise,
)
from lightning_fairmeta.core.sums import CRITERIA, PARITY
from lightning_fairmeta.errors import InputError, check_choice, check_counts, counted, quoted
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.spellings import lookalikes, measurement_as_groups

MIN_CELL = 10
"""By default, no figure of fewer people is shown."""
# Amounts count as positive if the negative ones, such as refunds, add up to less than this share of the others.
_NEGATIVE_SHARE = 0.05


def unknown_spellings(missing: Any) -> frozenset[str]:
    """Read the argument that spells an unknown group. An empty cell always is one."""
    return UNKNOWN_GROUP if missing is None else frozenset(["", *map(normalise, as_list(missing))])


@dataclass(frozen=True)
class Request:
    """The bounds that a user asked for, before the decisions have been seen."""

    max_gap: float | None
    min_ratio: MinRatio
    confidence: float
    adverse: bool
    criterion: str
    usual_ratio: float = FOUR_FIFTHS
    min_cell: int = MIN_CELL

    def check(self, label_type: LabelType | type[LabelType]) -> None:
        """Refuse what has no meaning for the type of label, before any row is read."""
        check_choice("criterion", self.criterion, CRITERIA)
        check_counts(0, min_cell=self.min_cell)
        label_type.check_criterion(self.criterion)
        if self.adverse:
            label_type.require_favourable("adverse=")
        if self.min_ratio not in ("auto", None) and not label_type.is_amount:
            label_type.require_favourable("min_ratio=")

    def bounds(self, scale: Scale) -> Bounds:
        """Return the bounds. By default the ratio is judged under parity, wherever there is one."""
        min_ratio = self.min_ratio
        if min_ratio == "auto":
            min_ratio = self.usual_ratio if scale.zero is not None and self.criterion == PARITY else None
        elif min_ratio is not None and scale.zero is None:
            raise scale.label_type.refuse("With negative amounts, min_ratio=", "Leave it out.")
        return Bounds(self.max_gap, min_ratio, self.confidence, self.adverse, self.criterion, scale.label_type.gap_unit)


@dataclass(frozen=True)
class Attribute:
    """A protected column or an intersection. Its tables are ``cells`` as `batches` describes them.

    Attributes:
        names: Of its groups, by code.
        unknown: The cells of unknown group. Their ``group`` is a place in ``unknown_names``.
        as_spelled: The cells of the tasks in which spellings were merged, coded by their exact spelling, and the real
            code of each such task.
        nameless: The cells that name no task, with their own codes of groups.
    """

    name: str
    names: np.ndarray
    cells: pd.DataFrame
    unknown_names: np.ndarray
    unknown: pd.DataFrame
    as_spelled: tuple[pd.DataFrame, np.ndarray]
    nameless: pd.DataFrame

    @property
    def tasks_with_a_gap(self) -> int:
        return int((self.cells.groupby("task")["group"].nunique() > 1).sum())


class CountedRows:
    """What an audit judges. ``decisions`` and ``labels`` are targets of ``label_type``, beside the rows of ``table``.

    Attributes:
        tasks: Their names, by code.
        cautions: Those of each task that hold whatever the groups are.
        notes: What concerns the whole audit.
    """

    def __init__(
        self,
        tally: Tally,
        table: pd.DataFrame,
        values: pd.DataFrame,
        label_type: LabelType,
        missing: frozenset[str],
        min_cell: int = MIN_CELL,
    ) -> None:
        self.sensitive = tally.sensitive
        self.min_cell = min_cell
        self._missing = missing
        tasks = code_tasks(table, tally.tasks)
        limits.check_limit(len(tasks.keys), limits.TASKS, "tasks", limits.TOO_MANY_TASKS)
        self.tasks = tasks.names
        people = code_columns(table, tally.person, MISSING).codes if tally.person else -1
        if tally.person and np.max(people, initial=-1) < 0:
            raise InputError(f"person={quoted(tally.person)} names nobody in any row. Give the column of IDs.")
        cells = values[["decision", "label", "rows"]].assign(task=tasks.codes, person=people)
        self.notes = list(_left_out(cells))
        self._nameless = table[tasks.codes < 0], cells[tasks.codes < 0]
        self._table = table[tasks.codes >= 0]
        self._cells = cells[tasks.codes >= 0]
        if self._cells["decision"].isna().all():
            raise InputError("No row has both a task and a decision, so there is nothing to audit.")
        self._spelled_tasks = code_tasks(self._table, tally.tasks, exact=True).codes
        self.scale = Scale(label_type, _zero_of(self._cells, label_type))
        self.cautions: dict[int, list[Caution]] = defaultdict(list)
        undecided = self._cells[self._cells["decision"].isna()].groupby("task")["rows"].sum()
        for task, rows in undecided.items():
            self.cautions[task].append(Caution.of("missing_decisions", rows=rows))
        if label_type.has_favourable:
            self._withhold_selective_labels()

        self.notes += lookalikes(tasks, tally.tasks)
        for name in self.sensitive:
            groups = code_column(table[name], missing)
            self.notes += lookalikes(groups, [name]) + measurement_as_groups(groups.keys, name)
        for name in (*tally.tasks, *self.sensitive):
            self.notes += _merged_spellings(table[name], missing)

    def _withhold_selective_labels(self) -> None:
        """Drop the labels of each task where having one depends on the decision, overall or within a group."""
        decided = self._cells["decision"].notna().to_numpy()
        groupings = [code_column(self._table[name]).codes[decided] for name in self.sensitive]
        withheld = find_selective_labels(self._cells[decided], groupings)
        for task, cautions in withheld.items():
            self.cautions[task] += cautions
        if withheld:
            self._cells = self._cells.assign(label=self._cells["label"].mask(self._cells["task"].isin(list(withheld))))
            self.notes.append(
                "No error rates are given where having a label depends on the decision. See the cautions."
            )

    def attribute(self, columns: Sequence[Any], expected: Mapping[str, Any] = {}) -> Attribute:
        """Code the groups of some columns. Every task gets the ``expected`` ones, given as names by key."""
        missing = missing_beside(expected, self._missing)
        groups = code_columns(self._table, columns, missing).spelled_as(list(expected))
        limits.check_limit(
            len(groups.keys), limits.INTERSECTIONS, f"combinations of {quoted(columns)}", TOO_MANY_GROUPS
        )
        names = dict(expected) | dict(zip(groups.keys, groups.names, strict=True))
        keys = sorted(names)
        codes = groups.recode(keys)
        known = codes >= 0
        cells = self._cells.assign(group=codes)[known]

        spelled = code_columns(self._table, columns, missing, exact=True).codes
        as_spelled = _split_by_spelling(cells, self._spelled_tasks[known], spelled[known])
        if expected:
            every = pd.MultiIndex.from_product(
                [range(len(self.tasks)), map(keys.index, expected)], names=["task", "group"]
            )
            placeholders = every.to_frame(index=False).assign(decision=np.nan, label=np.nan, rows=0, person=-1)
            cells = pd.concat([cells, placeholders], ignore_index=True)

        nameless = self._nameless[1].assign(group=code_columns(self._nameless[0], columns, missing).codes)
        unknown = code_columns(self._table[~known], columns, missing=())
        return Attribute(
            name=" x ".join(map(str, columns)),
            names=np.array([names[key] for key in keys], dtype=object),
            cells=cells,
            unknown_names=np.array(unknown.names, dtype=object),
            unknown=self._cells[~known].assign(group=unknown.codes),
            as_spelled=as_spelled,
            nameless=nameless[nameless["group"] >= 0],
        )


def _left_out(cells: pd.DataFrame) -> Iterator[str]:
    for role, without in (("task", cells["task"] < 0), ("decision", cells["decision"].isna())):
        if rows := cells["rows"][without].sum():
            yield f"Left out of every figure: {counted(rows, 'row')} without a {role}."


def _zero_of(cells: pd.DataFrame, label_type: LabelType) -> float | None:
    if not label_type.is_amount:
        return 0.0 if label_type.has_favourable else None
    amounts = label_type.to_users(cells["decision"]) * cells["rows"]
    is_positive = -amounts[amounts < 0].sum() < _NEGATIVE_SHARE * amounts[amounts > 0].sum()
    return label_type.from_users(0.0) if is_positive else None


def _merged_spellings(column: pd.Series, missing: frozenset[str]) -> list[str]:
    spellings = defaultdict(list)
    for text in code_column(column, missing, exact=True).keys:
        spellings[normalise(text)].append(text)
    merged = [" and ".join(map(repr, texts[:3])) for texts in spellings.values() if len(texts) > 1]
    if not merged:
        return []
    more = f", as do {len(merged) - 5:,} more" if len(merged) > 5 else ""
    return [f"In {column.name!r}, {'; '.join(merged[:5])} count as one value{more}. Rename them if they are not."]


def _split_by_spelling(cells: pd.DataFrame, tasks: np.ndarray, groups: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    distinct = pd.DataFrame({"task": cells["task"], "group": cells["group"], "spelled": tasks, "as": groups})
    distinct = distinct.drop_duplicates()
    several = distinct.duplicated(["task", "group"]) | (distinct.groupby("task")["spelled"].transform("nunique") > 1)
    kept = cells["task"].isin(distinct["task"][several]).to_numpy()
    _, firsts, codes = np.unique(tasks[kept], return_index=True, return_inverse=True)
    return cells[kept].assign(task=codes, group=groups[kept]), cells["task"].to_numpy()[kept][firsts]
