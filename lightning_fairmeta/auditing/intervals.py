"""Confidence limits for groups' rates, their gap and their ratio."""

import math

import numpy as np
import scipy

from lightning_fairmeta.functional.label_types import BINARY

# The share of the allowed error at each end. Under half, since combined limits fall just short on a few rows.
_TAIL = 0.35


def rate_limits(decided: np.ndarray, tail: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give rates and Clopper and Pearson's exact limits, from counts of (..., decision)."""
    no, yes = decided[..., 0], decided[..., 1]
    rates = np.divide(yes, yes + no, out=np.full(yes.shape, np.nan), where=yes + no > 0)
    return (
        rates,
        np.where(yes > 0, scipy.stats.beta.ppf(tail, yes, no + 1), 0),
        np.where(no > 0, scipy.stats.beta.isf(tail, yes + 1, no), 1),
    )


def compared_counts(counts: np.ndarray, criterion: str) -> np.ndarray:
    """Give counts of (sets of labels, groups, decision)."""
    return np.stack([counts[:, labels, :].sum(1) for labels in BINARY.compared_classes[criterion]])


def gap_interval(counts: np.ndarray, criterion: str, confidence: float) -> tuple[float, float]:
    """Give limits for the largest difference between two groups' rates, from counts of (group, label, decision).

    A difference combines the exact limits of its two rates, in squares (Newcombe, 1998). The largest difference
    is below its own upper limit, so that side needs no allowance for the number of pairs; the lower side does.
    """
    decided, tail = compared_counts(counts, criterion), _TAIL * (1 - confidence)
    different = ~np.eye(len(counts), dtype=bool)
    rates, low, high = rate_limits(decided, tail)
    differences = rates[:, :, None] - rates[:, None, :]
    upper = differences + np.hypot((high - rates)[:, :, None], (rates - low)[:, None, :])
    _, low, high = rate_limits(decided, tail / (len(decided) * math.comb(len(counts), 2)))
    lower = differences - np.hypot((rates - low)[:, :, None], (high - rates)[:, None, :])
    # A group without rows could have any rate.
    return float(np.nan_to_num(lower).max().clip(0)), float(np.nan_to_num(upper[:, different], nan=1).max().clip(0, 1))


def ratio_interval(decided: np.ndarray, confidence: float) -> tuple[float, float]:
    """Give limits for the lowest rate over the highest, from counts of (group, without the outcome or with it).

    The lower limit of p / q is the r at which that of the difference p - r q is 0 (Donner and Zou, 2012). The
    smallest ratio is above its own lower limit, so only the upper side needs an allowance for the number of pairs.
    """

    def lower_limits(tail: float) -> np.ndarray:
        rates, low, high = rate_limits(decided, tail)
        product, above, below = np.outer(rates, rates), (low * (2 * rates - low))[:, None], high * (2 * rates - high)
        with np.errstate(invalid="ignore"):
            limits = above / (product + np.sqrt(product**2 - above * below))
        # A group without rows, or without the outcome, could have any share of another's rate.
        return np.nan_to_num(limits)[~np.eye(len(rates), dtype=bool)]

    tail = _TAIL * (1 - confidence)
    return min(float(lower_limits(tail).min()), 1), 1 / max(
        float(lower_limits(tail / math.comb(len(decided), 2)).max()), 1
    )


def true_gap_limit(squares: np.ndarray, variances: np.ndarray) -> float:
    """Give the 97.5% upper limit of some tasks' true gap, from each one's denoised square and sampling variance.

    The sum of the measured squares is near a noncentral chi-squared times a scale. The scale is the tasks' variance,
    weighted toward those where the gap seems to lie, and the degrees of freedom match the sum's variance without a gap.
    """
    scale = np.average(variances, weights=squares.clip(0) + variances)
    freedom = (variances**2).sum() / scale**2
    noncentrality = scipy.special.chndtrinc(freedom + max(squares.sum(), 0) / scale, freedom, 0.025)
    return min(math.sqrt(scale * noncentrality / len(squares)), 1.0)
