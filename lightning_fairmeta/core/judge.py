"""The one judge: from groups' means, bounds and cautions to a verdict."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lightning_fairmeta.core import gaps, intervals
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.intervals import Estimate
from lightning_fairmeta.core.looks import Looks, one_look
from lightning_fairmeta.core.sums import PARITY, GroupMeans, divide

Verdict = Literal["met", "not met", "not enough evidence"]
MET: Verdict = "met"
NOT_MET: Verdict = "not met"
UNDECIDED: Verdict = "not enough evidence"
WORST_FIRST = (NOT_MET, UNDECIDED, MET)
ROWS_TO_JUDGE = 30
"""With fewer, the limits of a group's rate can lie 40 points apart, and a mean need not be near normal."""
_MOST_ROWS = 10**8


@dataclass(frozen=True)
class Comparison:
    """The groups of some tasks, and the bounds that they are held to. Every result has one value for each task.

    The means are (tasks, parts, sets, groups). A task usually has one part, and is as bad as its worst. All tasks
    together are one task whose parts are the pairs of groups.

    Attributes:
        compared: What the criterion wants equal.
        amounts: The selection rates, or the mean amounts, whose ratio is the impact ratio. None where there is none.
        tests: The number of tests in the audit that can give "not met", for the Bonferroni correction.
        inflation: (tasks,), how many times too large the unit of a number is. To be met, a bound must hold without it.
        looks: The alpha-spending function, for tasks that are judged repeatedly.
    """

    compared: GroupMeans
    amounts: GroupMeans | None
    bounds: Bounds
    tests: float = 1.0
    inflation: Any = 1.0
    looks: Looks = one_look

    def with_rows(self, tasks: np.ndarray, times: np.ndarray) -> "Comparison":
        """Return some of the tasks, as if each had so many times its rows."""

        def scaled(means: GroupMeans) -> GroupMeans:
            return replace(means[tasks], rows=means.rows[tasks] * times[:, None, None, None])

        compared = scaled(self.compared)
        amounts = None
        if self.amounts is not None:
            amounts = compared if self.amounts is self.compared else scaled(self.amounts)
        inflation = np.broadcast_to(self.inflation, len(self.compared.rows))[tasks]
        return replace(self, compared=compared, amounts=amounts, inflation=inflation)

    # The groups' limits. Those that hold alone can show a bound met, and those that hold together that it is not.

    @property
    def _all_tests(self) -> float:
        return self.tests * self.compared.rows.shape[1]

    def _limits(self, means: GroupMeans, together: bool) -> Estimate:
        single_tail, joint_tail = intervals.tails(means, self.bounds.confidence, self._all_tests)
        return intervals.mean_limits(means, self.looks(joint_tail if together else single_tail, means.rows))

    @cached_property
    def _alone(self) -> Estimate:
        return self._limits(self.compared, together=False)

    @cached_property
    def _together(self) -> Estimate:
        return self._limits(self.compared, together=True)

    @cached_property
    def _favoured(self) -> GroupMeans:
        """The rates of the favourable decision and, as a second set, those of an adverse one."""
        assert self.amounts is not None
        if not self.bounds.adverse:
            return self.amounts
        rates = np.concatenate([1 - self.amounts.means, self.amounts.means], axis=-2)
        return GroupMeans.of_rates(np.broadcast_to(self.amounts.rows, rates.shape), rates)

    @cached_property
    def _lowest_ratios(self) -> np.ndarray:
        same = self._favoured is self.compared
        return intervals.lowest_ratios(self._alone if same else self._limits(self._favoured, together=False))

    @cached_property
    def _highest_ratios(self) -> np.ndarray:
        same = self._favoured is self.compared
        return intervals.highest_ratios(self._together if same else self._limits(self._favoured, together=True))

    # The figures

    @cached_property
    def _measured_gap(self) -> np.ndarray:
        return np.fmax.reduce(gaps.gap(self.compared.means), axis=1)

    @cached_property
    def gap(self) -> Estimate:
        """The largest difference between two groups' means. NaN where a group lacks the rows for it."""
        widest = 1 if self.compared.are_rates else np.inf
        low = intervals.lowest_gap(self._together).max(1)
        high = intervals.highest_gap(self._alone).max(1).clip(0, widest)
        return Estimate(self._measured_gap, low, high)

    @property
    def has_classes(self) -> bool:
        return self.bounds.criterion == PARITY and self.compared.rows.shape[2] > 1

    @cached_property
    def distance(self) -> Estimate:
        """For classes, the widest gap that several of them have together. Among three, that is the gap of one."""
        if self.compared.rows.shape[2] <= 3:
            return self.gap
        value, low, high = intervals.class_distance(self.compared, self.bounds.confidence, self._all_tests, self.looks)
        return Estimate(value.max(1), np.fmax(low.max(1), self.gap.low), np.fmax(high.max(1), self.gap.high))

    @cached_property
    def ratios(self) -> list[Estimate]:
        """The impact ratio and, with an adverse decision, the ratio of that."""
        if self.amounts is None:
            return []
        # Each is (tasks, sets).
        values = np.fmin.reduce(gaps.impact_ratio(self._favoured.means[..., None, :]), axis=1)
        lows = self._lowest_ratios.min((1, 3))
        highs = self._highest_ratios.min((1, 3))
        return [Estimate(*parts) for parts in zip(values.T, lows.T, highs.T, strict=True)]

    @property
    def group_ratios(self) -> Estimate:
        """(tasks, groups): each group's rate of the favourable decision over the highest, in a task of one part."""
        means = self._favoured.means[:, 0, 0]
        values = divide(means, means.max(-1, keepdims=True)) if means.shape[-1] > 1 else np.full(means.shape, np.nan)
        return Estimate(values, self._lowest_ratios[:, 0, 0], self._highest_ratios[:, 0, 0])

    # The verdict

    @cached_property
    def excess(self) -> np.ndarray:
        """How far the measured figures lie beyond the bound that they miss most."""
        gap = gaps.class_distances(self.compared.means).max((1, 2, 3)) if self.has_classes else self._measured_gap
        if self.amounts is None:
            return self.bounds.excess(gap, np.nan)
        return self.bounds.excess(gap, np.fmin.reduce(gaps.impact_ratio(self._favoured.means), axis=1))

    def is_within(self) -> np.ndarray:
        """Say at which tasks every interval lies within its bound."""
        gap = self.distance.high if self.has_classes else intervals.highest_gap(self._alone).max(1)
        ratio = np.nan if self.bounds.min_ratio is None else self._lowest_ratios.min((1, 2, 3))
        enough = self.compared.are_rates | (self.compared.rows.min((1, 2, 3)) >= ROWS_TO_JUDGE)
        return enough & (self.bounds.excess(gap * self.inflation, ratio) <= 0)

    def is_beyond(self) -> np.ndarray:
        """Say at which tasks some interval lies beyond its bound."""
        gap = self.distance.low if self.has_classes else intervals.lowest_gap(self._together).max(1)
        ratio = np.nan if self.bounds.min_ratio is None else self._highest_ratios.min((1, 2, 3))
        return self.bounds.excess(gap, ratio) > 0

    def verdicts(self, blocked: np.ndarray) -> np.ndarray:
        """Judge each task. One interval beyond its bound fails it. "Met" needs all within, and no blocking caution."""
        return np.select([self.is_beyond(), self.is_within() & ~blocked], [NOT_MET, MET], UNDECIDED)

    def rows_needed(self, rows: np.ndarray, blocked: np.ndarray) -> np.ndarray:
        """Return, to within 1%, the rows in all that would settle each open verdict if the means stayed as they are.

        It is NaN where the verdict is settled, or where no number of rows would do.
        """
        needed = np.full(len(rows), np.nan)
        is_open = (self.verdicts(blocked) == UNDECIDED) & (rows > 0)
        # More rows can only confirm what was measured.
        for tasks, settles in (
            (np.flatnonzero(is_open & (self.excess <= 0) & ~blocked), Comparison.is_within),
            (np.flatnonzero(is_open & ~(self.excess <= 0)), Comparison.is_beyond),
        ):
            tasks = tasks[settles(self.with_rows(tasks, _MOST_ROWS / rows[tasks]))]
            too_few = rows[tasks].astype(float)
            enough = np.full(len(tasks), float(_MOST_ROWS))
            while (enough > 1.01 * too_few).any():
                middle = np.sqrt(too_few * enough)
                settled = settles(self.with_rows(tasks, middle / rows[tasks]))
                too_few = np.where(settled, too_few, middle)
                enough = np.where(settled, middle, enough)
            needed[tasks] = np.ceil(enough)
        return needed
