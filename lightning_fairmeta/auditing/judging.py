"""From counted rows to an audit's tables, for each protected column and each intersection of them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing import checks
from lightning_fairmeta.auditing.batches import TaskBatch, compare, in_batches
from lightning_fairmeta.auditing.figures import Tables, group_table, task_columns
from lightning_fairmeta.auditing.overall import PairSums
from lightning_fairmeta.auditing.redaction import find_redactions, unit_to_show
from lightning_fairmeta.auditing.rows import Attribute, CountedRows
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.judge import NOT_MET
from lightning_fairmeta.core.sums import PARITY, GroupMeans
from lightning_fairmeta.labels import LabelType

# With one of these at any task, the figures of all tasks together cannot be trusted either.
_SPOIL_THE_WHOLE = {
    "in_sample",
    "training_rows",
    "maybe_training_rows",
    "overlap_unchecked",
    "copies",
    "broken_rows",
    "spellings_differ",
}
# From so many rows on, one decision for all is no accident, and would only dilute the gaps of other tasks.
_ROWS_OF_A_CONSTANT = 100


class Judged(NamedTuple):
    """An audit's tables of all rows, and those that it may show, with the unit of the latter."""

    whole: Tables
    shown: Tables
    shown_label_type: LabelType
    min_cell: int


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


def judge_rows(rows: CountedRows, bounds: Bounds, model: OfModel | None = None) -> Judged:
    """Judge every task, and all together, by every attribute."""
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

    # Half of the error that is allowed is at the end of an interval that decides "not met".
    tests = max(1, sum(attribute.tasks_with_a_gap for attribute in attributes) / 2)
    known = {task: [*rows.cautions.get(task, ()), *of_model.cautions.get(task, ())] for task in range(len(rows.tasks))}
    # A model's unit is that of its training, and tells nothing of these rows.
    label_type = rows.scale.label_type if model else unit_to_show(rows, attributes[-1])

    def judge(attribute: Attribute, aim: Bounds | None, unit: LabelType) -> Tables:
        return _Judging(rows.tasks, attribute.in_unit(unit), bounds, aim, known).tables(tests, len(attributes))

    whole = []
    shown = []
    for redaction, aim in zip(find_redactions(rows, attributes), aims, strict=True):
        whole.append(judge(redaction.attribute, aim, rows.scale.label_type))
        judge_again = partial(judge, aim=aim, unit=label_type)
        shown.append(redaction.tables(whole[-1], judge_again, label_type != rows.scale.label_type, bounds.criterion))
    return Judged(_joined(whole, rows.tasks), _joined(shown, rows.tasks), label_type, rows.min_cell)


def _joined(of_attributes: list[Tables], task_names: list[Any]) -> Tables:
    groups, tasks, overall = (pd.concat(frames, ignore_index=True) for frames in zip(*of_attributes, strict=True))

    def named(table: pd.DataFrame) -> pd.DataFrame:
        table = table.sort_values("task", kind="stable", ignore_index=True)
        return table.assign(task=pd.Index(task_names)[table["task"]])

    return Tables(named(groups), named(tasks), overall.assign(task="all"))


@dataclass(frozen=True)
class _Judging:
    """The judging of one attribute. ``known`` are the cautions of each task that hold for every attribute."""

    task_names: list[Any]
    attribute: Attribute
    bounds: Bounds
    aim: Bounds | None
    known: Mapping[int, list[Caution]]

    def tables(self, tests: float, num_attributes: int) -> Tables:
        attribute = self.attribute
        num_tasks = len(self.task_names)
        pairs = {criterion: PairSums(len(attribute.names)) for criterion in attribute.scale.label_type.criteria}
        as_spelled = self._sure_gaps_as_spelled()
        of_all = checks.check_nameless_rows(attribute.nameless, attribute.scale, self.bounds)
        groups = []
        tasks = []
        is_compared = np.ones(num_tasks, dtype=bool)
        inflation = np.ones(num_tasks)
        for batch in in_batches(attribute.cells, num_tasks, attribute.scale):
            comparison = batch.comparison(self.bounds, tests)
            cautions = [self.known[task] + of_all for task in batch.tasks]
            found = itertools.chain(
                self._about_rows(batch, attribute.unknown),
                checks.check_disparities(batch, attribute.names, self.bounds),
                self._about_aim(batch),
            )
            for place, caution in found:
                cautions[place].append(caution)
            hides_a_part = (comparison.excess <= 0) & (as_spelled[batch.tasks] > comparison.gap.value)
            for place in np.flatnonzero(hides_a_part).tolist():
                cautions[place].append(Caution.of("spellings_differ"))
            columns = task_columns(batch, comparison, batch.in_one_part, cautions)
            tasks.append(pd.DataFrame({"task": batch.tasks} | columns))
            groups.append(group_table(batch, comparison, attribute.names))
            inflation[batch.tasks] = batch.inflation
            is_constant = np.array([Caution.of("constant") in found for found in cautions])
            kept = ~is_constant | (columns["rows"] < _ROWS_OF_A_CONSTANT)
            is_compared[batch.tasks] = kept & ((batch.sums.sizes > 0).sum(1) > 1)
            for criterion, sums in pairs.items():
                sums.add(batch.compared(criterion)[kept], batch.groups[kept])

        of_tasks = pd.concat(tasks).sort_values("task", ignore_index=True)
        unknown = attribute.unknown.dropna(subset="decision")
        of_tasks.insert(2, "unknown_rows", np.bincount(unknown["task"], unknown["rows"], len(of_tasks)).astype(int))
        overall = of_tasks.copy()
        if len(of_tasks) > 1:
            known = [*of_all, *self._inherited(of_tasks), *_about_uncompared(of_tasks["rows"], is_compared)]
            overall = self._overall(of_tasks, pairs, inflation, max(1, num_attributes / 2), known)
        tables = Tables(pd.concat(groups).sort_values("task", kind="stable"), of_tasks, overall)
        for table in tables:
            table.insert(1, "attribute", attribute.name)
        return tables

    def _about_rows(self, batch: TaskBatch, unknown: pd.DataFrame) -> checks.Found:
        names = self.attribute.names
        yield from checks.check_usefulness(batch)
        yield from checks.check_groups(batch, names, self.bounds)
        yield from checks.check_labels(batch, self.bounds)
        yield from checks.check_missing_decisions(batch, names, self.bounds)
        yield from checks.check_unknown_groups(batch, unknown, self.attribute.unknown_names, self.bounds)

    def _about_aim(self, batch: TaskBatch) -> checks.Found:
        if self.aim is not None:
            for place in np.flatnonzero(batch.comparison(self.aim).is_beyond()).tolist():
                yield place, Caution.of("misses_aim", aim=self.aim)

    def _sure_gaps_as_spelled(self) -> np.ndarray:
        """Judge merged spellings of tasks and groups apart, and return the lower limit of each task's widest such gap.

        That limit is infinite where a part surely breaks a bound, which may be that of the ratio.
        """
        found = np.zeros(len(self.task_names))
        cells, merged_into = self.attribute.as_spelled
        for batch in in_batches(cells, len(merged_into), self.attribute.scale):
            comparison = batch.comparison(self.bounds, len(merged_into))
            sure_gaps = np.where(comparison.is_beyond(), np.inf, comparison.gap.low)
            np.maximum.at(found, merged_into[batch.tasks], np.where(comparison.excess > 0, sure_gaps, 0))
        return found

    def _overall(
        self, tasks: pd.DataFrame, pairs: dict[str, PairSums], inflation: np.ndarray, tests: float, known: list[Caution]
    ) -> pd.DataFrame:
        attribute = self.attribute
        scale = attribute.scale
        (pooled,) = in_batches(attribute.cells.assign(task=0), 1, scale)
        shared = pairs[PARITY].pairs

        def compared(criterion: str) -> GroupMeans:
            if len(shared):
                return pairs[criterion].means(pooled.compared(criterion)[0], pooled.groups[0])
            # No task has two groups, so one alone stands for them.
            return pooled.compared(criterion)[:, None, :, :1]

        mean_inflation = np.average(inflation, weights=tasks["rows"] + 1e-9)
        comparison = compare(
            scale, compared(self.bounds.criterion), compared(PARITY), self.bounds, tests, mean_inflation
        )
        cautions = [caution for _, caution in self._about_rows(pooled, attribute.unknown.assign(task=0))]
        cautions += known
        if len(never_compared := np.setdiff1d(pooled.groups[pooled.groups >= 0], shared)):
            cautions.append(Caution.of("lacks_group", groups=attribute.names[never_compared]))
        if len(shared) and comparison.excess[0] <= 0:
            zero = scale.zero if self.bounds.criterion == PARITY else None
            if (gap := pairs[self.bounds.criterion].cancelled_gap(self.bounds, zero)) is not None:
                cautions.append(Caution.of("gaps_cancel", gap=gap))
        table = pd.DataFrame({"task": 0} | task_columns(pooled, comparison, compared, [cautions]))
        table.insert(2, "unknown_rows", tasks["unknown_rows"].sum())
        return table

    def _inherited(self, tasks: pd.DataFrame) -> Iterator[Caution]:
        """Yield what is wrong at single tasks, and would not show in the figures of all."""
        names = np.array(self.task_names, dtype=object)
        if len(failed := names[(tasks["verdict"] == NOT_MET).to_numpy()]):
            yield Caution.of("task_not_met", tasks=failed)
        if all(Caution.of("constant") in found for found in tasks["cautions"]):
            yield Caution.of("task_unfit", tasks=names, reason=Caution.of("constant"))
        concerned = defaultdict(list)
        first: dict[str, Caution] = {}
        for name, cautions in zip(names, tasks["cautions"], strict=True):
            for caution in cautions:
                if caution.code in _SPOIL_THE_WHOLE or (caution.blocks and caution.values.get("is_certain")):
                    concerned[caution.code].append(name)
                    first.setdefault(caution.code, caution)
        for code, caution in first.items():
            yield Caution.of("task_unfit", tasks=list(dict.fromkeys(concerned[code])), reason=caution)


def _about_uncompared(rows: pd.Series, is_compared: np.ndarray) -> Iterator[Caution]:
    if left_out := rows[~is_compared].sum():
        yield Caution.of("mostly_uncompared" if 2 * left_out > rows.sum() else "partly_uncompared", rows=left_out)
