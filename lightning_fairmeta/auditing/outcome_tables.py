"""An audit's rows and page for classes and for numbers."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.bounds import UNDECIDED, Bounds
from lightning_fairmeta.auditing.cautions import about_blanks, about_sizes, nothing_to_compare
from lightning_fairmeta.auditing.intervals import with_limits
from lightning_fairmeta.auditing.outcomes import Outcomes
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.core.codebook import places_by_code
from lightning_fairmeta.errors import as_amount, counted, quoted


class OutcomeTables:
    """A protected column or an intersection, at every task. ``outcomes_of`` takes a task's rows and group names."""

    def __init__(
        self,
        name: str,
        groups: list[Any],
        cells: pd.DataFrame,
        count: int,
        bounds: Bounds,
        outcomes_of: Callable[..., Outcomes],
    ) -> None:
        self.name, self.names, self.bounds = name, np.array([*groups, None], dtype=object), bounds
        self._cells, self._outcomes_of = {name: column.to_numpy() for name, column in cells.items()}, outcomes_of
        self.sizes = np.bincount(cells.query("group >= 0").drop_duplicates(["task", "group"])["task"], minlength=count)

    def tables(self, comparisons: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        groups, tasks = [], []
        for task, places in enumerate(places_by_code(self._cells["task"], len(self.sizes))[1:]):
            rows = places.repeat(self._cells["rows"][places])
            decisions, labels, codes = (self._cells[name][rows] for name in ("decision", "label", "group"))
            own, judged = self._judge(decisions, labels, codes, comparisons)
            groups.append({"task": np.full(len(own["group"]), task)} | own)
            tasks.append({"task": task, "attribute": self.name} | judged)
        table = pd.DataFrame({name: np.concatenate([own[name] for own in groups]) for name in groups[0]})
        table.insert(1, "attribute", self.name)
        return table[self.sizes[table["task"]] > 0], pd.DataFrame(tasks)

    def _judge(
        self, decisions: np.ndarray, labels: np.ndarray, groups: np.ndarray, comparisons: int
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Give a task's columns of both tables. One without groups counts as having an empty one."""
        known, decided, bounds = groups >= 0, ~np.isnan(decisions), self.bounds
        present, codes = np.unique(groups[known], return_inverse=True)
        names, used = self.names[present if len(present) else [-1]], decided[known]
        outcomes = self._outcomes_of(decisions[known][used], labels[known][used], codes[used], names)
        interval, unknown = outcomes.interval(bounds.confidence, comparisons), int((decided & ~known).sum())
        verdict, blank = outcomes.verdict(interval, bounds), np.bincount(codes[~used], minlength=len(names))
        cautions = list(self._cautions(outcomes, unknown))
        if verdict != "not met" and blank.any() and used.any() and bounds.excess(outcomes.gap_with(blank), np.nan) > 0:
            verdict, cautions = UNDECIDED, [about_blanks(names, outcomes.sizes, blank), *cautions]
        task = {"rows": int(used.sum()), "unknown_rows": unknown} | with_limits("gap", (outcomes.gap, *interval))
        task |= {"distribution_gap": outcomes.distribution_gap, "verdict": verdict, "cautions": " ".join(cautions)}
        return outcomes.table(bounds.confidence), task | {"labelled_rows": outcomes.labelled.sum()} | outcomes.figures()

    def _cautions(self, outcomes: Outcomes, unknown: int) -> Iterator[str]:
        if unknown:
            yield f"Left out: {counted(unknown, 'row')} of unknown group."
        if (outcomes.sizes > 0).sum() < 2:
            yield nothing_to_compare(outcomes.names[outcomes.sizes > 0])
        else:
            yield from outcomes.cautions(self.bounds.confidence)
            yield from about_sizes(outcomes.names, outcomes.sizes, self.names[:-1])


class ClassAudit(Audit):
    """Its ``groups`` has a row for each class too."""

    wording = "classes"

    def _apart(self, groups: pd.DataFrame) -> str:
        by_class = groups.groupby("class", sort=False)
        name = (by_class["rate_low"].max() - by_class["rate_high"].min()).idxmax()
        low, high = self._surest(groups[groups["class"] == name], "rate")
        return (
            f"{low['rate']:.1%} of {quoted([low['group']])} were given {quoted([name])}, and {high['rate']:.1%} of "
            f"{quoted([high['group']])}"
        )


class NumberAudit(Audit):
    wording = "numbers"

    def _apart(self, groups: pd.DataFrame) -> str:
        low, high = self._surest(groups, "mean")
        return (
            f"the mean is {as_amount(low['mean'])} for {quoted([low['group']])}, and {as_amount(high['mean'])} for "
            f"{quoted([high['group']])}"
        )
