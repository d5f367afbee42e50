"""Keeping a column's extreme numbers from setting the scale of all others."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# A cell is wild where it lies this many times as far from the median as all ordinary ones.
_JUMP = 10
# More different values than this beyond such a jump are no slips but a second scale, such as large claims.
_MOST_WILD_VALUES = 20
# No ordinary value is capped within this many standard deviations, so that dates can go on and sites can differ.
_LEAST_REACH = 10
# A tail is heavy where the standard deviation is this many typical distances from the median, and the furthest value
# this many standard deviations. A normal column has 1.5 and 4, and a column with two clusters passes only the first.
_SPREAD_OF_HEAVY = 5
_EXTREME_OF_HEAVY = 8


def rounded(value: float, direction: Callable[[float], int], digits: int = 1) -> float:
    """Round to some significant digits, so that a stored limit does not give away the row that set it.

    >>> rounded(123_456.0, math.ceil), rounded(0.0271, math.floor)
    (200000.0, 0.02)
    """
    if not value:
        return 0.0
    exponent = math.floor(math.log10(abs(value))) + 1 - digits
    return float(f"{direction(value / 10.0**exponent)}e{exponent}")


def _median(ordered: np.ndarray) -> float:
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


@dataclass(frozen=True)
class Tails:
    """Caps a number at ``reach`` from ``centre``, and with a ``unit`` also compresses that distance.

    A distance d then gives ``centre + unit * asinh(d / unit)``.
    """

    centre: float
    reach: float
    unit: float | None

    @classmethod
    def fit(cls, numbers: np.ndarray) -> tuple["Tails", np.ndarray]:
        """Fit the tails to numbers that vary, and return them with the numbers that are not wild."""
        centre = _median(np.sort(numbers))
        distances = np.abs(numbers - centre)
        # Without the zeros, since most rows of a flag or of a rare payment lie at the median.
        ranked = np.sort(distances[distances > 0])
        furthest = ranked[-1 - max(1, len(ranked) // 10) :] if len(ranked) > 2 else ranked[-1:]
        jumps = np.flatnonzero(furthest[1:] > _JUMP * furthest[:-1])
        extreme = float(furthest[jumps[0] if len(jumps) else -1])
        within, beyond = np.split(ranked, [ranked.searchsorted(extreme, "right")])
        ordinary = numbers[distances <= extreme] if len(beyond) else numbers
        typical = _median(within)
        spread = float(ordinary.std())
        if len(np.unique(beyond)) > _MOST_WILD_VALUES:
            return cls(centre, rounded(_JUMP * ranked[-1], math.ceil), typical), numbers
        if spread > _SPREAD_OF_HEAVY * typical and extreme > _EXTREME_OF_HEAVY * spread:
            return cls(centre, rounded(_JUMP * extreme, math.ceil), typical), ordinary
        # Twice as far, since any long tail sets a new record now and then.
        return cls(centre, max(rounded(2 * extreme, math.ceil), _LEAST_REACH * spread), None), ordinary

    def tame(self, numbers: np.ndarray) -> np.ndarray:
        capped = np.minimum(np.maximum(numbers, self.centre - self.reach), self.centre + self.reach)
        if self.unit is None:
            return capped
        return self.centre + self.unit * np.arcsinh((capped - self.centre) / self.unit)

    def restore(self, tamed: float) -> float:
        """Undo the compression of `tame`."""
        if self.unit is None:
            return tamed
        return self.centre + self.unit * float(np.sinh((tamed - self.centre) / self.unit))
