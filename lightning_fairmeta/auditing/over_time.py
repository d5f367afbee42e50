"""The judging of one attribute over time: all periods so far, and the recent ones."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.attribute_judging import Judging
from lightning_fairmeta.auditing.figures import Tables, insert_columns
from lightning_fairmeta.auditing.rows import CountedRows
from lightning_fairmeta.auditing.running import BREAKS_A_BOUND, period_table
from lightning_fairmeta.auditing.timeline import Timeline
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.judge import MET, NOT_MET, UNDECIDED
from lightning_fairmeta.core.looks import running_total


@dataclass(frozen=True)
class OverTime:
    """The periods, capacities and recent windows, which all attributes share.

    Attributes:
        capacities: (tasks, periods), if any task has one.
        starts: Each task's first recent period.
        are_stale: Whether its recent periods ended too long ago to be "met".
    """

    timeline: Timeline
    capacities: np.ndarray | None
    starts: np.ndarray
    are_stale: np.ndarray

    @classmethod
    def of(cls, rows: CountedRows, timeline: Timeline, capacities: np.ndarray | None, criterion: str) -> Self:
        starts = timeline.recent_starts(rows.cells, len(rows.tasks), criterion)
        are_stale = timeline.are_stale(rows.cells, len(rows.tasks), criterion)
        return cls(timeline, capacities, starts, are_stale)

    def tables(self, judging: Judging, tests: float, overall_tests: float) -> Tables:
        """Judge all periods, with the verdict and the figures of the recent ones beside them."""
        of_total = replace(judging, looks=running_total)
        if self.timeline.has_moved:
            window = judging.attribute.since(self.starts)
            of_window = replace(judging, attribute=window, looks=self.timeline.looks_at_window)
            recent = of_window.tables(tests, overall_tests)
            total = self._with_recent_cautions(recent, of_total).tables(tests, overall_tests)
        else:
            total = recent = of_total.tables(tests, overall_tests)
        insert_columns(total.tasks, _recent_columns(recent.tasks, self.are_stale))
        insert_columns(total.overall, _recent_columns(recent.overall, self.are_stale.all()))

        periods = period_table(
            judging.attribute, len(self.starts), self.timeline, self.capacities, judging.bounds, tests
        )
        is_evened_out = periods.pop(BREAKS_A_BOUND) & (total.tasks["excess"] <= 0).to_numpy()[periods["task"]]
        for task, names in periods[is_evened_out].groupby("task")["period"]:
            total.tasks["cautions"][task].append(Caution.of("periods_even_out", periods=list(names)))
        return total._replace(periods=periods)

    def _with_recent_cautions(self, recent: Tables, judging: Judging) -> Judging:
        """Keep a total from being "met" where its recent periods are not."""

        def cautions(verdict: str) -> list[Caution]:
            return [Caution.of("recent_not_met", recent=self.timeline.recent)] if verdict == NOT_MET else []

        known = {task: judging.known[task] + cautions(verdict) for task, verdict in enumerate(recent.tasks["verdict"])}
        return replace(judging, known=known, known_of_all=cautions(recent.overall["verdict"][0]))


def _recent_columns(recent: pd.DataFrame, is_stale: Any) -> dict[str, pd.Series]:
    verdicts = recent["verdict"].mask(is_stale & (recent["verdict"] == MET), UNDECIDED)
    figures = recent.filter(regex="^(gap|impact_ratio|adverse_ratio)")
    return {"recent_verdict": verdicts} | {f"recent_{name}": figure for name, figure in figures.items()}
