"""The judging of one attribute: its rows in the tables of groups and tasks, and that of all tasks together."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing import checks
from lightning_fairmeta.auditing.batches import TaskBatch, compare, in_batches
from lightning_fairmeta.auditing.figures import Tables, group_table, task_columns
from lightning_fairmeta.auditing.overall import PairSums
from lightning_fairmeta.auditing.rows import Attribute
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.judge import NOT_MET
from lightning_fairmeta.core.looks import Looks, one_look
from lightning_fairmeta.core.sums import PARITY, GroupMeans

# With one of these at any task, the figures of all tasks together cannot be trusted either.
_SPOIL_THE_WHOLE = {
    "in_sample",
    "training_rows",
    "maybe_training_rows",
    "overlap_unchecked",
    "copies",
    "broken_rows",
    "spellings_differ",
    "labels_follow_decisions",
    "recent_not_met",
    "recorded_twice",
    "rare_groups_joined",
    "record_lacks_labels",
    "far_values",
}
# From so many rows on, one decision for all is no accident, and would only dilute the gaps of other tasks.
_ROWS_OF_A_CONSTANT = 100


@dataclass(frozen=True)
class Judging:
    """One attribute, with the bounds and the cautions by which it is judged.

    Attributes:
        aim: The model's own bounds, if a model decided.
        known: The cautions of each task that were found elsewhere.
        known_of_all: Those of all tasks together.
    """

    task_names: list[Any]
    attribute: Attribute
    bounds: Bounds
    aim: Bounds | None
    known: Mapping[int, list[Caution]]
    known_of_all: Sequence[Caution] = ()
    looks: Looks = one_look

    def tables(self, tests: float, overall_tests: float) -> Tables:
        """Judge each task and all together, given the audit's number of tests of each kind."""
        attribute = self.attribute
        num_tasks = len(self.task_names)
        pairs = {criterion: PairSums(len(attribute.names)) for criterion in attribute.scale.label_type.criteria}
        as_spelled = self._sure_gaps_as_spelled()
        about_nameless = checks.check_nameless_rows(attribute.nameless, attribute.scale, self.bounds)
        groups = []
        tasks = []
        is_compared = np.ones(num_tasks, dtype=bool)
        inflation = np.ones(num_tasks)
        for batch in in_batches(attribute.cells, num_tasks, attribute.scale):
            comparison = batch.comparison(self.bounds, tests, self.looks)
            cautions = [self.known[task] + about_nameless for task in batch.tasks]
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
            is_constant = np.array([Caution.of("constant") in of_task for of_task in cautions])
            kept = ~is_constant | (columns["rows"] < _ROWS_OF_A_CONSTANT)
            is_compared[batch.tasks] = kept & ((batch.sums.sizes > 0).sum(1) > 1)
            for criterion, sums in pairs.items():
                sums.add(batch.compared(criterion)[kept], batch.groups[kept])

        of_tasks = pd.concat(tasks).sort_values("task", ignore_index=True)
        unknown = attribute.unknown.dropna(subset="decision")
        of_tasks.insert(2, "unknown_rows", np.bincount(unknown["task"], unknown["rows"], len(of_tasks)).astype(int))
        overall = of_tasks.copy()
        if len(of_tasks) > 1:
            known = [
                *about_nameless,
                *self.known_of_all,
                *self._inherited(of_tasks),
                *_about_uncompared(of_tasks["rows"], is_compared),
            ]
            overall = self._overall(of_tasks, pairs, inflation, overall_tests, known)
        tables = pd.concat(groups).sort_values("task", kind="stable"), of_tasks, overall
        for table in tables:
            table.insert(1, "attribute", attribute.name)
        return Tables(*tables, periods=pd.DataFrame({"task": np.zeros(0, dtype=int)}))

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
            scale, compared(self.bounds.criterion), compared(PARITY), self.bounds, tests, mean_inflation, self.looks
        )
        cautions = [caution for _, caution in self._about_rows(pooled, attribute.unknown.assign(task=0))]
        cautions += known
        never_compared = np.setdiff1d(pooled.groups[pooled.groups >= 0], shared)
        if len(never_compared):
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
        failed = names[(tasks["verdict"] == NOT_MET).to_numpy()]
        if len(failed):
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
