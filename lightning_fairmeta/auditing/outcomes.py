"""What one task's rows show where no decision is the favourable one: for classes, and for numbers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
import scipy
import torch

from lightning_fairmeta.auditing.bounds import ROWS_TO_JUDGE, UNDECIDED, Bounds, Verdict
from lightning_fairmeta.auditing.cautions import CONSTANT, RARE
from lightning_fairmeta.auditing.intervals import Limits, difference_interval, rate_limits, with_limits
from lightning_fairmeta.errors import quoted
from lightning_fairmeta.functional import measures
from lightning_fairmeta.tables.labels import Labels

_WIDE_GAP = 0.1
# Over the root of the effective size, the 95% limit of the distance between two samples of one distribution.
_BY_CHANCE = 1.36


class Outcomes(ABC):
    """A task's decisions, its targets with NaN where missing, and each row's place among the ``names`` of its groups.

    Attributes:
        mean: What a group's mean outcome is called.
        least_rows: With fewer in a group, the limits cannot be trusted to call a bound met.
    """

    mean: ClassVar[str]
    least_rows: ClassVar[int] = 0

    def __init__(
        self, labels: Labels, decisions: np.ndarray, targets: np.ndarray, groups: np.ndarray, names: Any
    ) -> None:
        self.labels, self.label_type, self.names = labels, labels.label_type, np.array(names, dtype=object)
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

    def other_gaps(self) -> dict[str, float]:
        return {}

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
        return UNDECIDED if verdict == "met" and unfit else verdict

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
        if self.label_type.is_nearly_constant(ours, theirs) or (np.isnan(theirs) and ours < RARE):
            variety = self.label_type.describe_variety(ours, None if np.isnan(theirs) else theirs)
            yield f"The decisions are nearly constant, which makes any gap small: {variety}."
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

    mean = "rate"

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

    def _keys(self) -> dict[str, np.ndarray]:
        return {"class": np.tile(np.array(self.labels.class_names, dtype=object), len(self.names))}

    def _errors(self) -> dict[str, np.ndarray]:
        return {"accuracy": self._mean_by_group(self.decisions == self.targets)}

    def _spread(self, values: np.ndarray) -> float:
        return float(1 - _share(self._count(values).max(), len(values)))

    def _unseen_by_the_gap(self, confidence: float) -> Iterator[str]:
        rates, low, high = self.limits((1 - confidence) / 2)
        for name, own, above, below in zip(self.labels.class_names, rates, low, high, strict=True):
            most, least = above.argmax(), below.argmin()
            if above[most] > below[least] and own[most] > 2 * own[least]:
                yield (
                    f"The class {name!r} is given more than twice as often to {quoted([self.names[most]])} "
                    f"({own[most]:.1%}) as to {quoted([self.names[least]])} ({own[least]:.1%})."
                )

    def of_a_constant(self) -> float:
        return 1 - self._spread(self.targets[self.labelled])


class NumberOutcomes(Outcomes):
    """The outcome is the prediction. Its limits take a group's mean to be nearly normal, which needs some rows."""

    mean, least_rows = "mean", ROWS_TO_JUDGE

    def _totals(self) -> np.ndarray:
        return self._by_group(self.decisions)[None]

    def _extremes(self) -> tuple[float, float]:
        return self.decisions.min(), self.decisions.max()

    def limits(self, tail: float, times: float = 1.0) -> Limits:
        means, sizes = _share(self.totals, self.sizes), self.sizes * times
        # One row's worth of the whole task's variance, since a few equal predictions do not show that a mean is known.
        squares = (
            self._by_group((self.decisions - means[0, self.groups]) ** 2) * times + self._spread(self.decisions) ** 2
        )
        errors = np.sqrt(_share(squares, sizes * (sizes - 1).clip(1)))
        reach = np.where(sizes > 1, -scipy.special.stdtrit((sizes - 1).clip(1), tail) * errors, np.inf)
        return means, means - reach, means + reach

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

    def other_gaps(self) -> dict[str, float]:
        if len(self.names) < 2 or not self.sizes.all():
            return {"distribution_gap": np.nan}
        values, groups = torch.from_numpy(self.decisions), torch.from_numpy(self.groups)
        gap = measures.distribution_gap(values, groups, torch.ones_like(groups, dtype=torch.bool), len(self.names))
        return {"distribution_gap": float(gap)}

    def _errors(self) -> dict[str, np.ndarray]:
        errors = self.decisions - self.targets
        return {"rmse": self._in_unit(self._mean_by_group(errors**2))}

    def _spread(self, values: np.ndarray) -> float:
        return float(values.std()) if len(values) else np.nan

    def _unseen_by_the_gap(self, confidence: float) -> Iterator[str]:
        distance = self.other_gaps()["distribution_gap"]
        if distance > _WIDE_GAP + _BY_CHANCE * np.sqrt((1 / np.sort(self.sizes.clip(1))[:2]).sum()):
            yield (
                "The groups' predictions differ by more than their means show: a cut-off on them could select "
                f"{distance:.0%} more of one group than of another."
            )

    def of_a_constant(self) -> float:
        return float(self._in_unit(self._spread(self.targets[self.labelled]) ** 2))


def _share(totals: Any, sizes: Any) -> Any:
    """Divide, and give NaN without rows."""
    return totals / np.where(sizes > 0, sizes, np.nan)
