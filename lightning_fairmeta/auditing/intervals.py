"""Confidence limits for groups' rates, their gap and their ratio. Counts may have leading axes, such as of tasks.

The limit that can call a model fair holds for each comparison alone. The other one, which can call it unfair, holds
for all pairs of groups at once, and for as many ``comparisons`` as are made side by side.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy

from lightning_fairmeta.labels import BINARY

# The share of the allowed error at each end. Under half, since combined limits fall just short on a few rows.
_TAIL = 0.35
COMPARED: Any = {"demographic_parity": [(0, 1)], "equal_opportunity": [(1,)], "equalized_odds": [(0,), (1,)]}
ENDS = ("", "_low", "_high")
"""Of the names of a figure and its limits."""
Limits = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Some figures, with their lower and upper limits."""


def with_limits(name: str, parts: Sequence[Any]) -> dict[str, Any]:
    return {name + end: part for end, part in zip(ENDS, parts, strict=True)}


def rates_of(decided: np.ndarray) -> np.ndarray:
    """Give the rates of positive decisions from counts of (..., decision); NaN without rows."""
    with np.errstate(invalid="ignore"):
        return decided[..., 1] / decided.sum(-1)


def rate_limits(decided: np.ndarray, tail: float) -> Limits:
    """Give rates and Clopper and Pearson's exact limits, from counts of (..., decision)."""
    no, yes = decided[..., 0], decided[..., 1]
    return (
        rates_of(decided),
        np.where(yes > 0, scipy.special.betaincinv(yes, no + 1, tail), 0),
        np.where(no > 0, 1 - scipy.special.betaincinv(no, yes + 1, tail), 1),
    )


def rate_columns(counts: np.ndarray, confidence: float) -> dict[str, np.ndarray]:
    """Name each group's rates and their limits, from counts of (..., group, label, decision)."""
    of_rows = {
        "selection_rate": counts.sum(-2),
        "true_positive_rate": counts[..., 1, :],
        "false_positive_rate": counts[..., 0, :],
    }
    return {
        name + end: column
        for name, decided in of_rows.items()
        for end, column in zip(ENDS, rate_limits(decided, (1 - confidence) / 2), strict=True)
    }


def compared_counts(counts: np.ndarray, criterion: str) -> np.ndarray:
    """Give counts of (..., sets of labels, groups, decision), from those of (..., group, label, decision).

    A place after the labels holds the rows without one. They count where the criterion ignores the label.
    """
    sets = [slice(None) if len(own) == BINARY.num_classes else own for own in COMPARED[criterion]]
    return np.stack([counts[..., labels, :].sum(-2) for labels in sets], axis=-3)


def favoured_counts(counts: np.ndarray, adverse: bool) -> np.ndarray:
    """Give counts of (..., group, without the favourable decision or with it)."""
    return counts.sum(-2)[..., :: -1 if adverse else 1]


def _shared(tail: float, groups: int, comparisons: int) -> float:
    """Give the error of a limit that holds for all pairs at once. Many comparisons share both ends' error."""
    return tail / max(1, math.comb(groups, 2)) / max(1, comparisons / 2)


def measured_gap(counts: np.ndarray, criterion: str) -> Any:
    """Give the largest difference between two groups' rates; NaN unless there are two, and all have rows."""
    gap = np.ptp(rates_of(compared_counts(counts, criterion)), axis=-1).max(-1)
    return gap if counts.shape[-3] > 1 else gap * np.nan


def gap_interval(counts: np.ndarray, criterion: str, confidence: float, comparisons: int = 1) -> tuple[Any, Any]:
    """Give limits for that gap, from counts of (..., group, label, decision)."""
    return difference_interval(partial(rate_limits, compared_counts(counts, criterion)), confidence, comparisons)


def difference_interval(
    limits: Callable[[float], Limits], confidence: float, comparisons: int = 1, widest: float = 1.0
) -> tuple[Any, Any]:
    """Give limits for the largest difference between two groups, from those of (..., sets, groups) at a given tail.

    A difference combines the limits of its two means, in squares (Newcombe, 1998). The largest difference
    is below its own upper limit, so that side needs no allowance for the number of pairs; the lower side does.
    """
    alone = _TAIL * (1 - confidence)
    means, low, high = limits(alone)
    sets, groups = means.shape[-2:]
    differences = means[..., None] - means[..., None, :]
    upper = differences + np.hypot((high - means)[..., None], (means - low)[..., None, :])
    _, low, high = limits(_shared(alone, groups, comparisons) / sets)
    lower = differences - np.hypot((means - low)[..., None], (high - means)[..., None, :])
    # A group without rows could have any mean.
    upper = np.where(np.isnan(upper) | (groups < 2), widest, np.where(np.eye(groups), 0, upper))
    return np.nan_to_num(lower).max((-3, -2, -1)).clip(0), upper.max((-3, -2, -1)).clip(0, widest)


def group_ratios(decided: np.ndarray, confidence: float, comparisons: int = 1) -> tuple[np.ndarray, ...]:
    """Give each group's rate over the highest, and its limits, from counts of (..., group, without or with).

    The lower limit of p / q is the r at which that of the difference p - r q is 0 (Donner and Zou, 2012). The
    smallest ratio is above its own lower limit, so only the upper side needs an allowance for the number of pairs.
    """
    rates, groups, tail = rates_of(decided), decided.shape[-2], _TAIL * (1 - confidence)

    def lower_limits(tail: float) -> np.ndarray:
        _, low, high = rate_limits(decided, tail)
        product = rates[..., None] * rates[..., None, :]
        above, below = (low * (2 * rates - low))[..., None], (high * (2 * rates - high))[..., None, :]
        # A group without rows, or without the outcome, could have any share of another's rate.
        limits = np.nan_to_num(above / (product + np.sqrt(product**2 - above * below)))
        return np.where(np.eye(groups), groups > 1, limits)

    with np.errstate(invalid="ignore"):
        alone, together = lower_limits(tail), lower_limits(_shared(tail, groups, comparisons))
        ratios = rates / rates.max(-1, keepdims=True) * (1 if groups > 1 else np.nan)
    return ratios, alone.min(-1), 1 / together.max(-2).clip(1)


def ratio_interval(decided: np.ndarray, confidence: float) -> tuple[Any, Any]:
    """Give limits for the lowest rate over the highest."""
    _, low, high = group_ratios(decided, confidence)
    return low.min(-1), high.min(-1)


def count_rows(decisions: Any, targets: Any, groups: Any, mask: Any, num_groups: int) -> np.ndarray:
    """Count tensors' rows by (..., group, label, decision)."""
    places = np.nonzero(mask.numpy())
    index = (*places[:-1], groups.long().numpy()[places])
    sums = BINARY.sum_decisions(
        decisions.numpy()[places], targets.numpy()[places], index, (*mask.shape[:-1], num_groups)
    )
    return np.stack([sums.counts - sums.sums[..., 0], sums.sums[..., 0]], -1).astype(int)
