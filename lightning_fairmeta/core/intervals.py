"""Confidence limits for groups' means, their gap and their ratio.

The limit that can call decisions fair holds for each comparison alone: the widest gap is below its own upper limit. The
limit that can call them unfair holds for all pairs of groups at once, and for all ``tests`` that are made side by side.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from lightning_fairmeta.core import gaps
from lightning_fairmeta.core.looks import Looks, one_look
from lightning_fairmeta.core.sums import GroupMeans, divide

# The share of the allowed error at each end. Under half, since combined limits fall just short on a few rows.
_TAIL = 0.35
ENDS = ("", "_low", "_high")
"""The suffixes of the columns of a figure and its limits."""


class Estimate(NamedTuple):
    """Measured figures, with the lower and upper limits of the true ones."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def columns(self, name: str) -> dict[str, np.ndarray]:
        return {name + end: part for end, part in zip(ENDS, self, strict=True)}


def mean_limits(compared: GroupMeans, tail: Any) -> Estimate:
    """Return each group's mean, with one-sided confidence limits whose error probability is ``tail`` each."""
    if compared.are_rates:
        return _rate_limits(compared, tail)
    # Each limit is Student's for the group with one more row, at the task's extreme on that side. Without it, a group
    # that happened to draw none of a few large values would seem to be known best.
    rows = compared.rows
    means = compared.means
    quantile = -scipy.special.stdtrit(rows.clip(1), tail)
    limits = []
    for extreme, side in ((compared.lowest, -1), (compared.highest, 1)):
        pull = (extreme - means) / (rows + 1)
        standard_error = np.sqrt(compared.variances / (rows + 1) + pull**2)
        limits.append(np.where(rows > 1, means + pull + side * quantile * standard_error, means + side * np.inf))
    return Estimate(means, *limits)


def _rate_limits(compared: GroupMeans, tail: Any) -> Estimate:
    """Clopper and Pearson's exact limits."""
    yes = np.nan_to_num(compared.means) * compared.rows
    no = compared.rows - yes
    low = np.where(yes > 0, scipy.special.betaincinv(yes, no + 1, tail), 0)
    high = np.where(no > 0, 1 - scipy.special.betaincinv(no, yes + 1, tail), 1)
    return Estimate(compared.means, low, high)


def tails(compared: GroupMeans, confidence: float, tests: float) -> tuple[float, float]:
    """Return the error probability of a limit for one pair of groups, and its Bonferroni share among all pairs."""
    sets, groups = compared.means.shape[-2:]
    alone = _TAIL * (1 - confidence)
    return alone, alone / (max(1, math.comb(groups, 2)) * sets * tests)


def _differences(limits: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """Return each mean less each other, and how far above that its upper limit lies (Newcombe, 1998)."""
    means, low, high = limits
    return means[..., None] - means[..., None, :], np.hypot((high - means)[..., None], (means - low)[..., None, :])


def highest_gap(limits: Estimate) -> np.ndarray:
    """Return the upper limit of the gap, from the groups' limits."""
    differences, reach = _differences(limits)
    groups = limits.value.shape[-1]
    upper = differences + reach
    # A group without rows could have any mean.
    upper = np.where(np.isnan(upper) | (groups < 2), np.inf, np.where(np.eye(groups), 0, upper))
    return upper.max((-3, -2, -1))


def lowest_gap(limits: Estimate) -> np.ndarray:
    """Return the lower limit of the gap, from the groups' limits."""
    differences, reach = _differences(limits)
    return np.nan_to_num(-differences - reach).max((-3, -2, -1)).clip(0)


def _lowest_ratios(limits: Estimate) -> np.ndarray:
    """Return the lower limit of each mean p over each other q: the r at which that of p - r q is 0 (Donner and Zou)."""
    means, low, high = limits
    low = low.clip(0)
    groups = means.shape[-1]
    with np.errstate(invalid="ignore", divide="ignore"):
        product = means[..., None] * means[..., None, :]
        above = (low * (2 * means - low))[..., None]
        below = (high * (2 * means - high))[..., None, :]
        # A group without rows, or without the outcome, could have any share of another's mean.
        lowest = np.nan_to_num(above / (product + np.sqrt(product**2 - above * below)))
    return np.where(np.eye(groups), groups > 1, lowest)


def lowest_ratios(limits: Estimate) -> np.ndarray:
    """Return the lower limit of each group's mean over the highest, from the groups' limits."""
    return _lowest_ratios(limits).min(-1)


def highest_ratios(limits: Estimate) -> np.ndarray:
    """Return the upper limit of each group's mean over the highest, from the groups' limits."""
    return 1 / _lowest_ratios(limits).max(-2).clip(1)


def class_distance(rates: GroupMeans, confidence: float, tests: float, looks: Looks = one_look) -> Estimate:
    """Return the widest gap of any choice of classes, with limits.

    The upper limit is that of one difference of rates, since the measured distance is at least the measured gap of the
    truly widest choice. The lower limit is Hoeffding's, over all choices.
    """
    classes, groups = rates.means.shape[-2:]
    rows = rates.rows.min(-2)
    inverse = divide(1, rows)
    spread = np.sqrt(inverse[..., None] + inverse[..., None, :]) * (1 - np.eye(groups))
    # A pair has the smaller of its groups' tails.
    of_groups = (np.broadcast_to(looks(tail, rows), rows.shape) for tail in tails(rates, confidence, tests))
    alone, together = (np.minimum(tail[..., None], tail[..., None, :]) for tail in of_groups)
    distances = gaps.class_distances(rates.means)
    upper = distances - scipy.special.ndtri(alone) * spread / 2
    lower = distances - np.sqrt((classes * math.log(2) - np.log(together * classes)) / 2) * spread
    value = distances.max((-2, -1)) if groups > 1 else np.full(distances.shape[:-2], np.nan)
    return Estimate(value, np.nan_to_num(lower).max((-2, -1)), np.nan_to_num(upper, nan=1).max((-2, -1)).clip(0, 1))


def allow_for_people(compared: GroupMeans, people: GroupMeans, cells: np.ndarray, copies: np.ndarray) -> GroupMeans:
    """Replace the rows by the effective sample size, with each person as a cluster (Korn and Graubard, 1998).

    That follows from how much people's means vary, by the jackknife. It is at most the rows, and at least what they
    would be worth if all of a person's rows were equal (Kish).

    Args:
        compared: (tasks, sets, groups).
        people: (sets, people), each person's rows and mean.
        cells: Each person's place in the flattened (tasks, groups).
        copies: How many people each one stands for.
    """
    tasks, _, groups = compared.rows.shape

    def total(values: np.ndarray) -> np.ndarray:
        sums = [np.bincount(cells, copies * np.nan_to_num(row), tasks * groups) for row in values]
        return np.reshape(sums, (-1, tasks, groups)).swapaxes(0, 1)

    def of_each_person(values: np.ndarray) -> np.ndarray:
        return values.swapaxes(0, 1).reshape(-1, tasks * groups)[:, cells]

    others = of_each_person(compared.rows) - people.rows
    influence = divide(people.rows * (people.means - of_each_person(compared.means)), others)
    fewest = np.nan_to_num(divide(compared.rows**2, total(people.rows**2)))
    worth = divide(compared.variances, total(influence**2))
    # The variance is itself an estimate, from as many people.
    worth *= (scipy.special.ndtri(0.025) / scipy.special.stdtrit((fewest - 1).clip(1), 0.025)) ** 2
    varies = (compared.variances > 1e-12) & (fewest > 1)
    # People whose means are all equal show no dependence, unless no row varies at all.
    worth = np.where(varies, np.nan_to_num(worth, nan=np.inf), fewest)
    return replace(compared, rows=worth.clip(fewest, compared.rows))


def p_value_of_change(before: np.ndarray, rows_before: np.ndarray, now: np.ndarray, rows_now: np.ndarray) -> np.ndarray:
    """Bound the p-value of two shares being equal by twice their likelihood ratio, which holds for rare values too."""

    def entropy(count: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return scipy.special.entr(count) + scipy.special.entr(rows - count) - scipy.special.entr(rows)

    together = entropy(before + now, rows_before + rows_now)
    return 2 * np.exp(entropy(before, rows_before) + entropy(now, rows_now) - together)
