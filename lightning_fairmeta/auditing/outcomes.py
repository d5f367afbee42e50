"""What one task's rows show where no decision is the favourable one: for classes, and for numbers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import scipy
import torch

from lightning_fairmeta.auditing.bounds import ROWS_TO_JUDGE, UNDECIDED, Bounds, Verdict
from lightning_fairmeta.auditing.cautions import CONSTANT, RARE
from lightning_fairmeta.auditing.intervals import Limits, difference_interval, rate_limits, with_limits
from lightning_fairmeta.errors import as_amount, quoted
from lightning_fairmeta.functional import measures
from lightning_fairmeta.labels import LabelType

_WIDE_GAP = 0.1
# Another task's values can inflate the unit. To be met, a bound must also hold in 4 of a task's own deviations.
_NARROW = 0.25


class Outcomes(ABC):
    """A task's decisions, its targets with NaN where missing, and each row's place among the ``names`` of its groups.

    Attributes:
        mean: What a group's mean outcome is called.
        unseen: Says that the `distribution_gap` is wide.
        least_rows: With fewer in a group, the limits cannot be trusted to call a bound met.
        rare: Without labels to compare with, decisions that vary less are nearly constant.
    """

    mean: ClassVar[str]
    unseen: ClassVar[str]
    least_rows: ClassVar[int] = 0
    rare: ClassVar[float] = RARE

    def __init__(
        self, labels: LabelType, decisions: np.ndarray, targets: np.ndarray, groups: np.ndarray, names: Any
    ) -> None:
        self.labels, self.label_type, self.names = labels, labels, np.array(names, dtype=object)
        self.decisions, self.targets, self.groups = decisions, targets, groups
        self.labelled, self.sizes = ~np.isnan(targets), self._by_group()
        self.constant = bool(len(decisions)) and bool(np.ptp(decisions) <= 1e-6)
        self.totals = self._totals()

    def _by_group(self, values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.groups, values, len(self.names))

    def _mean_by_group(self, values: np.ndarray) -> np.ndarray:
        """Average over each group's labelled rows."""
        return _share(self._by_group(np.where(self.labelled, values, 0)), self._by_group(self.labelled))

    @abstractmethod
    def _totals(self) -> np.ndarray:
        """Give each group's sum of outcomes, as (outputs, groups)."""

    @abstractmethod
    def _extremes(self) -> tuple[float, float]:
        """Give the least and the most that a row's outcome could be."""

    @abstractmethod
    def limits(self, tail: float, times: float = 1.0) -> Limits:
        """Give the groups' mean outcomes and their limits, if there were so many ``times`` the rows."""

    @abstractmethod
    def figures(self) -> dict[str, float]:
        """Give the label type's ``measures``, on the labelled rows."""

    @cached_property
    def distribution_gap(self) -> float:
        """The widest gap in selection rates that a choice by these decisions could leave."""
        return self._distance() if len(self.names) > 1 and self.sizes.all() else np.nan

    @abstractmethod
    def _distance(self) -> float: ...

    @abstractmethod
    def _distance_by_chance(self) -> float:
        """Give what `_distance` rarely passes between equal groups, times the root of their effective size."""

    @property
    def gap(self) -> float:
        return float(np.ptp(_share(self.totals, self.sizes), axis=1).max()) if len(self.names) > 1 else np.nan

    def interval(self, confidence: float, comparisons: int = 1, times: float = 1.0) -> tuple[float, float]:
        limits = partial(self.limits, times=times)
        low, high = difference_interval(limits, confidence, comparisons, self.label_type.widest_gap)
        return float(low), float(high)

    def verdict(self, interval: tuple[float, float], bounds: Bounds, times: float = 1.0) -> Verdict:
        verdict = bounds.verdict(interval, (np.nan, np.nan)).item()
        unfit = self.constant or self.sizes.min() * times < self.least_rows
        unfit = unfit or bounds.excess(interval[1] * self._inflation, np.nan) > 0
        return UNDECIDED if verdict == "met" and unfit else verdict

    @cached_property
    def _inflation(self) -> float:
        """How many times too large the gap's unit is for this task."""
        return 1.0

    def gap_with(self, blank: np.ndarray) -> float:
        """Give the widest gap that so many more decisions in each group could leave."""
        least, most = (_share(self.totals + blank * extreme, self.sizes + blank) for extreme in self._extremes())
        return float((most.max(1) - least.min(1)).max())

    def table(self, confidence: float) -> dict[str, np.ndarray]:
        """Give the columns of a table with a row for each group and output. Those that need labels come last."""
        each = partial(np.repeat, repeats=len(self.totals))
        means = with_limits(self.mean, [self._shown(part.T.ravel()) for part in self.limits((1 - confidence) / 2)])
        known = {"labelled_rows": self._by_group(self.labelled).astype(int)} | self._errors()
        rest = {name: each(column) for name, column in ({"too_small": self.sizes < ROWS_TO_JUDGE} | known).items()}
        return {"group": each(self.names)} | self._keys() | {"rows": each(self.sizes)} | means | rest

    def _shown(self, means: np.ndarray) -> np.ndarray:
        return means

    def _keys(self) -> dict[str, np.ndarray]:
        return {}

    @abstractmethod
    def _errors(self) -> dict[str, np.ndarray]: ...

    def cautions(self, confidence: float) -> Iterator[str]:
        """Say where the decisions are of little use, or unfair in a way that the gap does not show."""
        if self.constant:
            yield CONSTANT
            return
        ours, theirs = self._spread(self.decisions), self._spread(self.targets[self.labelled])
        if self.label_type.is_nearly_constant(ours, theirs) or (np.isnan(theirs) and ours < self.rare):
            variety = self.label_type.describe_variety(ours, None if np.isnan(theirs) else theirs)
            yield f"The decisions are nearly constant, which makes any gap small: {variety}."
        chance = self._distance_by_chance() * np.sqrt((1 / np.sort(self.sizes.clip(1))[:2]).sum())
        if self.distribution_gap > _WIDE_GAP + chance:
            points = 100 * self.distribution_gap
            yield f"{self.unseen} could leave two groups' selection rates {points:.0f} points apart."
        yield from self._unseen_by_the_gap(confidence)

    @abstractmethod
    def _spread(self, values: np.ndarray) -> float:
        """Give the label type's figure of ``variety``; NaN without values."""

    @abstractmethod
    def _unseen_by_the_gap(self, confidence: float) -> Iterator[str]: ...

    @abstractmethod
    def of_a_constant(self) -> float:
        """Give the first of the `figures` for the best single decision."""


class ClassOutcomes(Outcomes):
    """The outcomes are 1 for the class that a row was given, and 0 for the others."""

    mean, unseen = "rate", "The gap is that of one class. Selecting by several together"

    def _count(self, classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(classes.astype(int), weights, self.label_type.num_classes)

    def _totals(self) -> np.ndarray:
        shape = self.label_type.num_classes, len(self.names)
        return np.bincount(self.decisions.astype(int) * shape[1] + self.groups, None, np.prod(shape)).reshape(shape)

    def _extremes(self) -> tuple[float, float]:
        return 0, 1

    def limits(self, tail: float, times: float = 1.0) -> Limits:
        return rate_limits(np.stack([self.sizes - self.totals, self.totals], -1) * times, tail)

    def figures(self) -> dict[str, float]:
        targets, right = self.targets[self.labelled], (self.decisions == self.targets)[self.labelled]
        recalls = _share(self._count(targets, right), self._count(targets))
        balanced = np.nanmean(recalls) if np.isfinite(recalls).sum() > 1 else np.nan
        return {"accuracy": float(_share(right.sum(), len(right))), "balanced_accuracy": float(balanced)}

    def _distance(self) -> float:
        return float(scipy.spatial.distance.pdist((self.totals / self.sizes).T, "cityblock").max() / 2)

    def _distance_by_chance(self) -> float:
        shares = _share(self.totals.sum(1), self.sizes.sum())
        return float(1 + np.sqrt(shares * (1 - shares)).sum()) / 2

    def _keys(self) -> dict[str, np.ndarray]:
        return {"class": np.tile(np.array(self.labels.class_names, dtype=object), len(self.names))}

    def _errors(self) -> dict[str, np.ndarray]:
        return {"accuracy": self._mean_by_group(self.decisions == self.targets)}

    def _spread(self, values: np.ndarray) -> float:
        return float(1 - _share(self._count(values).max(), len(values)))

    def _unseen_by_the_gap(self, confidence: float) -> Iterator[str]:
        rates, low, high = self.limits((1 - confidence) / 2)
        pairs = zip(
            self.labels.class_names, rates, low.argmax(1), high.argmin(1), low.max(1) > high.min(1), strict=True
        )
        uneven = [
            f"The class {name!r} is given more than twice as often to {quoted([self.names[most]])} "
            f"({own[most]:.1%}) as to {quoted([self.names[least]])} ({own[least]:.1%})."
            for name, own, most, least, clear in pairs
            if clear and own[most] > 2 * own[least]
        ]
        yield from uneven[:2]
        if uneven[2:]:
            yield f"In all, {len(uneven)} classes are that uneven."

    def of_a_constant(self) -> float:
        return 1 - self._spread(self.targets[self.labelled])


class NumberOutcomes(Outcomes):
    """The outcome is the prediction. Its limits take a group's mean to be nearly normal, which needs some rows."""

    mean, least_rows, rare = "mean", ROWS_TO_JUDGE, 0.0
    unseen = "The gap compares only means. A cut-off on these numbers"

    def _totals(self) -> np.ndarray:
        return self._by_group(self.decisions)[None]

    def _extremes(self) -> tuple[float, float]:
        return (self.decisions.min(), self.decisions.max()) if len(self.decisions) else (np.nan, np.nan)

    def limits(self, tail: float, times: float = 1.0) -> Limits:
        means, sizes = _share(self.totals, self.sizes), self.sizes * times
        squares = self._by_group((self.decisions - means[0, self.groups]) ** 2) * times
        reach = -scipy.special.stdtrit(sizes.clip(1), tail)

        # Each limit is Student's for the group with one more row, at the task's extreme on that side. Without it, a
        # group that happened to draw none of a few large values would seem to be known best.
        def limit(extreme: float, side: int) -> np.ndarray:
            pull = (extreme - means) / (sizes + 1)
            errors = np.sqrt(_share(squares, sizes * (sizes + 1)) + pull**2)
            return np.where(sizes > 1, means + pull + side * reach * errors, means + side * np.inf)

        least, most = self._extremes()
        return means, limit(least, -1), limit(most, 1)

    def _shown(self, means: np.ndarray) -> np.ndarray:
        return self.labels.predictions(torch.from_numpy(means))

    def _in_unit(self, squares: Any) -> Any:
        return np.sqrt(squares) * self.label_type.unit

    def figures(self) -> dict[str, float]:
        ours, theirs = self.decisions[self.labelled], self.targets[self.labelled]
        spreads = self._spread(ours) * self._spread(theirs)
        return {
            "rmse": float(self._in_unit(_share(((ours - theirs) ** 2).sum(), len(ours)))),
            "correlation": float(np.corrcoef(ours, theirs)[0, 1]) if spreads > 1e-12 else np.nan,
        }

    @cached_property
    def _inflation(self) -> float:
        return max(1.0, _NARROW / self._spread(self.decisions))

    def _distance(self) -> float:
        values, groups = torch.from_numpy(self.decisions), torch.from_numpy(self.groups)
        return float(measures.distribution_gap(values, groups, groups >= 0, len(self.names)))

    def _distance_by_chance(self) -> float:
        # Kolmogorov and Smirnov's 95% limit.
        return 1.36

    def _errors(self) -> dict[str, np.ndarray]:
        errors = self.decisions - self.targets
        return {"rmse": self._in_unit(self._mean_by_group(errors**2))}

    def _spread(self, values: np.ndarray) -> float:
        return float(values.std()) if len(values) else np.nan

    def _unseen_by_the_gap(self, confidence: float) -> Iterator[str]:
        if (spread := self._spread(self.decisions)) < _NARROW and np.isfinite(self.gap):
            unit = self.label_type.unit
            yield (
                f"Gaps are in a standard deviation of {as_amount(unit)}, but these decisions have one of only "
                f"{as_amount(spread * unit)}, so any gap looks small. The means differ by "
                f"{as_amount(self.gap * unit)}. To be met, the bound must hold in a unit of "
                f"{as_amount(unit / self._inflation)}."
            )

    def of_a_constant(self) -> float:
        return float(self._in_unit(self._spread(self.targets[self.labelled]) ** 2))


def _share(totals: Any, sizes: Any) -> Any:
    """Divide, and give NaN without rows."""
    return totals / np.where(sizes > 0, sizes, np.nan)
