"""Counted rows with their tasks, people and groups coded."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.batches import Scale
from lightning_fairmeta.auditing.selective import find_selective_labels, find_selective_periods
from lightning_fairmeta.auditing.suppression import cell_keys, count_people_by
from lightning_fairmeta.auditing.tally import TOO_MANY_GROUPS, Tally
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.codebook import (
    MISSING,
    UNKNOWN_GROUP,
    CodedColumn,
    as_list,
    code_column,
    code_columns,
    code_tasks,
    missing_beside,
    normalise,
)
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.spellings import lookalikes, measurement_as_groups

# More rare values than a form offers as choices are taken to be names, addresses or the like.
_FEW_NAMES = 10
_NUMBERED = (
    "The rare values of {columns} could name people, so they are replaced by numbers. Give min_cell=0 to keep them."
)
# Amounts count as positive if the negative ones, such as refunds, add up to less than this share of the others.
_NEGATIVE_SHARE = 0.05


def unknown_spellings(missing: Any) -> frozenset[str]:
    """Read the argument that spells an unknown group. An empty cell always is one."""
    return UNKNOWN_GROUP if missing is None else frozenset(["", *map(normalise, as_list(missing))])


@dataclass(frozen=True)
class Attribute:
    """A protected column or an intersection. Its tables are ``cells`` as `batches` describes them.

    Attributes:
        names: The groups' names, by code.
        codes: The group of each of `CountedRows.cells`. One that is unknown is -1 less its place in ``unknown_names``.
        unknown: The cells of unknown group. Their ``group`` is a place in ``unknown_names``.
        as_spelled: The cells of the tasks in which spellings were merged, coded by their exact spelling, and the real
            code of each such task.
        nameless: The cells that name no task, with their own codes of groups.
    """

    name: str
    scale: Scale
    names: np.ndarray
    codes: np.ndarray
    cells: pd.DataFrame
    unknown_names: np.ndarray
    unknown: pd.DataFrame
    as_spelled: tuple[pd.DataFrame, np.ndarray]
    nameless: pd.DataFrame

    @property
    def tasks_with_a_gap(self) -> int:
        return int((self.cells.groupby("task")["group"].nunique() > 1).sum())

    def without(self, groups: np.ndarray, labels: np.ndarray) -> "Attribute":
        """Leave out some groups at some tasks, and the labels of some more. Each is given as its `cell_keys`."""
        keys = cell_keys(self.cells["task"], self.cells["group"])
        cells = self.cells.assign(label=self.cells["label"].mask(np.isin(keys, labels)))[~np.isin(keys, groups)]
        unknown = self.unknown[~np.isin(cell_keys(self.unknown["task"], -1 - self.unknown["group"]), groups)]
        return replace(self, cells=cells, unknown=unknown)

    def since(self, starts: np.ndarray) -> "Attribute":
        """Leave out each task's periods before some start. A group that had rows only then is one that it lacks."""

        def is_recent(cells: pd.DataFrame, starts: np.ndarray) -> pd.Series:
            return cells["period"] >= starts[cells["task"]]

        recent = is_recent(self.cells, starts)
        placeholders = self.cells[~recent].drop_duplicates(["task", "group"]).assign(decision=np.nan, rows=0)
        spelled, merged_into = self.as_spelled
        return replace(
            self,
            cells=pd.concat([self.cells[recent], placeholders]),
            unknown=self.unknown[is_recent(self.unknown, starts)],
            as_spelled=(spelled[is_recent(spelled, starts[merged_into])], merged_into),
        )

    def in_unit(self, label_type: LabelType) -> "Attribute":
        """Return the attribute with its numbers in another unit."""
        old = self.scale.label_type
        if label_type == old:
            return self

        def converted(cells: pd.DataFrame) -> pd.DataFrame:
            return cells.assign(**label_type.from_users(old.to_users(cells[["decision", "label"]])).round(9))

        zero = None if self.scale.zero is None else label_type.from_users(0.0)
        return replace(
            self,
            scale=replace(self.scale, label_type=label_type, zero=zero),
            cells=converted(self.cells),
            unknown=converted(self.unknown),
            nameless=converted(self.nameless),
        )


class CountedRows:
    """The counted rows that an audit judges.

    Args:
        table: The table's own columns, from `Tally.counted`.
        values: Beside those, the decisions and labels as targets of ``label_type``, and any codes of ``periods``.
        missing: The spellings of an unknown group.

    Attributes:
        tasks: The tasks' names, by code, as ``task_keys`` has their keys.
        cells: The rows that have a task, as `batches` describes them but without a group.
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
        min_cell: int,
        periods: Sequence[str] = (),
    ) -> None:
        self.sensitive = tally.sensitive
        self.min_cell = min_cell
        self._missing = missing
        tasks = code_tasks(table, tally.tasks)
        limits.check_limit(len(tasks.keys), limits.TASKS, "tasks", limits.TOO_MANY_TASKS)
        advice = "Audit fewer tasks at a time, or longer periods."
        limits.check_limit(len(tasks.keys) * len(periods), limits.TASKS_BY_PERIODS, "tasks times periods", advice)
        self.tasks = tasks.names
        self.task_keys = tasks.keys
        people = code_columns(table, tally.person, MISSING).codes if tally.person else -1
        if tally.person and np.max(people, initial=-1) < 0:
            raise InputError(f"person={quoted(tally.person)} names nobody in any row. Give the column of IDs.")
        cells = values[["decision", "label", "rows"]].assign(task=tasks.codes, person=people)
        cells["period"] = values["period"] if periods else 0
        if periods and label_type.is_amount:
            cells = cells.join(_extremes(cells, values, label_type))
        self.notes = list(_left_out(cells))
        self._nameless_table = table[tasks.codes < 0]
        self._nameless_cells = cells[tasks.codes < 0]
        self._table = table[tasks.codes >= 0]
        self.cells = cells[tasks.codes >= 0]
        if self.cells["decision"].isna().all():
            raise InputError("No row has both a task and a decision, so there is nothing to audit.")
        self._spelled_tasks = code_tasks(self._table, tally.tasks, exact=True).codes
        self.scale = Scale(label_type, _zero_of(self.cells, label_type), only_moments="lowest" in values)
        self.cautions: dict[int, list[Caution]] = defaultdict(list)
        undecided = self.cells[self.cells["decision"].isna()].groupby("task")["rows"].sum()
        for task, rows in undecided.items():
            self.cautions[task].append(Caution.of("missing_decisions", rows=rows))
        if label_type.has_favourable:
            groupings = [code_column(self._table[name]).codes for name in self.sensitive]
            if periods:
                self._withhold_selective_periods(groupings, periods)
            self._withhold_selective_labels(groupings)

        self._numbered = self._table.copy()
        self._name_tasks(tasks, tally.tasks, table)
        for name in self.sensitive:
            self._name_groups(table[name])

    def _name_tasks(self, tasks: CodedColumn, columns: list[Any], table: pd.DataFrame) -> None:
        """Note doubtful spellings, or number the tasks if most look like one person: small, and of a single group."""
        is_small = count_people_by(self.cells, self.cells["task"].to_numpy(), ["task"]) < self.min_cell
        groups = code_columns(self._table, self.sensitive, missing=()).codes
        is_personal = is_small & (pd.Series(groups).groupby(self.cells["task"].to_numpy()).nunique().to_numpy() == 1)
        if is_personal.sum() > max(_FEW_NAMES, len(self.tasks) / 2):
            self.tasks = _numbered(self.tasks, is_small)
            self.notes.append(_NUMBERED.format(columns=quoted(columns)))
            return
        self.notes += lookalikes(tasks, columns)
        for name in columns:
            self.notes += _merged_spellings(table[name], self._missing)

    def _name_groups(self, column: pd.Series) -> None:
        """Note doubtful spellings, or number the small groups of a column if they hold most of its people."""
        groups = code_column(column, self._missing)
        self.notes += measurement_as_groups(groups.keys, column.name)
        codes = groups.codes[self.cells.index]
        people = np.zeros(len(groups.keys))
        people[: codes.max() + 1] = count_people_by(self.cells, codes + 1)[1:]
        is_small = people < self.min_cell
        if is_small.sum() > _FEW_NAMES and people[is_small].sum() > people.sum() / 2:
            names = np.array(_numbered(groups.names, is_small), dtype=object)
            self._numbered[column.name] = np.where(codes < 0, self._table[column.name], names[codes])
            self.notes.append(_NUMBERED.format(columns=quoted([column.name])))
            return
        self.notes += lookalikes(groups, [column.name]) + _merged_spellings(column, self._missing)

    def _withhold_selective_periods(self, groupings: list[np.ndarray], periods: Sequence[str]) -> None:
        """Drop the labels of the periods in which those of one decision have come in first."""
        decided = self.cells["decision"].notna().to_numpy()
        withheld = np.zeros(len(decided), dtype=bool)
        withheld[decided] = find_selective_periods(self.cells[decided], [groups[decided] for groups in groupings])
        for task, codes in self.cells[withheld].groupby("task")["period"].unique().items():
            self.cautions[task].append(
                Caution.of("selective_periods", periods=[periods[code] for code in sorted(codes)])
            )
        if withheld.any():
            self.cells = self.cells.assign(label=self.cells["label"].mask(withheld))
            self.notes.append("Labels are left out of the periods in which having one depends on the decision.")

    def _withhold_selective_labels(self, groupings: list[np.ndarray]) -> None:
        """Drop the labels of each task where having one depends on the decision, overall or within a group."""
        # A period whose labels are all still to come says nothing about that.
        by_period = self.cells.groupby(["task", "period"])["label"].transform("count")
        is_waiting = (by_period == 0) & (self.cells.groupby("task")["label"].transform("count") > 0)
        decided = (self.cells["decision"].notna() & ~is_waiting).to_numpy()
        withheld = find_selective_labels(self.cells[decided], [groups[decided] for groups in groupings])
        for task, cautions in withheld.items():
            self.cautions[task] += cautions
        if withheld:
            self.cells = self.cells.assign(label=self.cells["label"].mask(self.cells["task"].isin(list(withheld))))
            self.notes.append(
                "No error rates are given where having a label depends on the decision. See the cautions."
            )

    def attribute(self, columns: Sequence[Any], expected: Mapping[str, Any] = {}) -> Attribute:
        """Code the groups of some columns. Every task gets the ``expected`` ones, given as names by key."""
        missing = missing_beside(expected, self._missing)
        # A model's own groups are no people.
        table = self._table if expected else self._numbered
        groups = code_columns(table, columns, missing).spelled_as(list(expected))
        limits.check_limit(
            len(groups.keys), limits.INTERSECTIONS, f"combinations of {quoted(columns)}", TOO_MANY_GROUPS
        )
        names = dict(expected) | dict(zip(groups.keys, groups.names, strict=True))
        keys = sorted(names)
        codes = groups.recode(keys)
        known = codes >= 0
        cells = self.cells.assign(group=codes)[known]

        spelled = code_columns(self._table, columns, missing, exact=True).codes
        as_spelled = _split_by_spelling(cells, self._spelled_tasks[known], spelled[known])
        if expected:
            every = pd.MultiIndex.from_product(
                [range(len(self.tasks)), map(keys.index, expected)], names=["task", "group"]
            )
            placeholders = every.to_frame(index=False).assign(
                decision=np.nan, label=np.nan, rows=0, person=-1, period=0
            )
            cells = pd.concat([cells, placeholders], ignore_index=True)

        nameless = self._nameless_cells.assign(group=code_columns(self._nameless_table, columns, missing).codes)
        unknown = code_columns(table[~known], columns, missing=())
        codes[~known] = -1 - unknown.codes
        return Attribute(
            name=" x ".join(map(str, columns)),
            scale=self.scale,
            codes=codes,
            names=np.array([names[key] for key in keys], dtype=object),
            cells=cells,
            unknown_names=np.array(unknown.names, dtype=object),
            unknown=self.cells[~known].assign(group=unknown.codes),
            as_spelled=as_spelled,
            nameless=nameless[nameless["group"] >= 0],
        )


def _numbered(names: list[Any], chosen: np.ndarray) -> list[Any]:
    return [f"#{place + 1}" if chosen[place] else name for place, name in enumerate(names)]


def _left_out(cells: pd.DataFrame) -> Iterator[str]:
    for role, without in (("task", cells["task"] < 0), ("decision", cells["decision"].isna())):
        if rows := cells["rows"][without].sum():
            yield f"Left out of every figure: {counted(rows, 'row')} without a {role}."


def _extremes(cells: pd.DataFrame, values: pd.DataFrame, label_type: LabelType) -> pd.DataFrame:
    """Return the lowest and the highest number of each cell's task and period. A record has its own."""
    if "lowest" in values:
        return values[["lowest", "highest"]]
    decisions = cells.groupby(["task", "period"])["decision"]
    ends = pd.DataFrame({"lowest": decisions.transform("min"), "highest": decisions.transform("max")})
    return label_type.to_users(ends)


def _zero_of(cells: pd.DataFrame, label_type: LabelType) -> float | None:
    """Return `Scale.zero`. Classes have none, nor do amounts of which much is negative."""
    if not label_type.is_amount:
        return 0.0 if label_type.has_favourable else None
    amounts = label_type.to_users(cells["decision"]).clip(cells.get("lowest")) * cells["rows"]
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
    """Return `Attribute.as_spelled`, given each cell's task and group as coded by their exact spelling."""
    distinct = pd.DataFrame({"task": cells["task"], "group": cells["group"], "spelled": tasks, "as": groups})
    distinct = distinct.drop_duplicates()
    several = distinct.duplicated(["task", "group"]) | (distinct.groupby("task")["spelled"].transform("nunique") > 1)
    kept = cells["task"].isin(distinct["task"][several]).to_numpy()
    _, firsts, codes = np.unique(tasks[kept], return_index=True, return_inverse=True)
    return cells[kept].assign(task=codes, group=groups[kept]), cells["task"].to_numpy()[kept][firsts]
