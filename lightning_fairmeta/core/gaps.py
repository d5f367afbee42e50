"""The gaps and ratios between groups. Every figure that the package reports about groups is computed here.

``means`` is always (..., sets, groups), as in `GroupMeans`, with NaN for a group that has no rows.
"""

import math

import numpy as np
import scipy

from lightning_fairmeta.core.sums import GroupMeans, divide

LEAST_ROWS = 5
"""A group with fewer rows has no part in the true gap."""


def gap(means: np.ndarray, *, skip_lacking: bool = False) -> np.ndarray:
    """Return the highest group's mean minus the lowest, in the set where that is largest.

    It is NaN where a group lacks a mean, unless ``skip_lacking``, and always where a set has fewer than two means.

    >>> float(gap(np.array([[0.5, 0.25, np.nan]]), skip_lacking=True))
    0.25
    """
    lowest, highest = _extremes(means, skip_lacking)
    return (highest - lowest).max(-1)


def impact_ratio(means: np.ndarray, *, skip_lacking: bool = False) -> np.ndarray:
    """Return the lowest group's mean over the highest, in the set where that is smallest.

    It is NaN where `gap` is, and where the means of every set are all 0.
    """
    lowest, highest = _extremes(means, skip_lacking)
    smallest = np.fmin.reduce(divide(lowest, highest), axis=-1)
    return np.where(np.isnan(highest).any(-1), np.nan, smallest)


def _extremes(means: np.ndarray, skip_lacking: bool) -> tuple[np.ndarray, np.ndarray]:
    present = (~np.isnan(means)).sum(-1)
    comparable = present >= (2 if skip_lacking else max(2, means.shape[-1]))
    lowest = np.where(comparable, np.fmin.reduce(means, axis=-1), np.nan)
    highest = np.where(comparable, np.fmax.reduce(means, axis=-1), np.nan)
    return lowest, highest


def covariance(scores: GroupMeans) -> np.ndarray:
    """Return the decision boundary covariance: the largest ``|mean((s - mean s) * score)|`` of a group and output.

    s is 1 inside the group and 0 outside it. The result is NaN with fewer than two groups.
    """
    shares = divide(scores.rows, scores.rows.sum(-1, keepdims=True))
    means = np.nan_to_num(scores.means)
    overall = (shares * means).sum(-1, keepdims=True)
    largest = np.abs(shares * (means - overall)).max((-2, -1))
    return np.where((~scores.lacking).sum(-1) >= 2, largest, np.nan)


def class_distances(rates: np.ndarray) -> np.ndarray:
    """Return, for each pair of groups, the widest gap that any choice of classes has: the total variation distance."""
    distances = np.zeros((*rates.shape[:-2], rates.shape[-1], rates.shape[-1]))
    for of_class in np.moveaxis(rates, -2, 0):
        distances += np.abs(of_class[..., :, None] - of_class[..., None, :]) / 2
    return distances


def threshold_gap(values: np.ndarray, groups: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the widest parity gap that any threshold on one task's numbers leaves: the Kolmogorov-Smirnov distance.

    >>> threshold_gap(np.array([1.0, 2, 3, 4]), np.array([0, 1, 0, 1]))
    0.5
    """
    present, groups = np.unique(groups, return_inverse=True)
    if len(present) < 2:
        return math.nan
    thresholds, places = np.unique(values, return_inverse=True)
    shape = len(thresholds), len(present)
    rows = np.bincount(np.ravel_multi_index((places, groups), shape), weights, math.prod(shape)).reshape(shape)
    return float(gap(rows.cumsum(0) / rows.sum(0)))


# The true gap: what endless rows would show.


def squared_gaps(compared: GroupMeans, least_rows: int = LEAST_ROWS) -> np.ndarray:
    """Estimate each set's squared true gap as ``gap ** 2 - sampling variance``, which is unbiased and may be negative.

    Only groups with ``least_rows`` count. With more than two it is the largest over the pairs, which errs upward. So
    does a group of one row, whose variance is not known.
    """
    means = np.where(compared.rows >= least_rows, compared.means, np.nan)
    noise = _variances_of_means(compared)
    first, second = np.triu_indices(means.shape[-1], 1)
    pairs = (means[..., first] - means[..., second]) ** 2 - noise[..., first] - noise[..., second]
    return np.fmax.reduce(pairs, axis=-1)


def squared_gap_bounds(compared: GroupMeans, least_rows: int = LEAST_ROWS) -> np.ndarray:
    """Estimate, without bias, twice the sum of the squared deviations of each set's true means.

    No squared gap exceeds that, and with two groups it is the squared gap. Among more groups with small gaps it is
    closer than `squared_gaps`, whose largest pair picks up noise.
    """
    counted = compared.rows >= least_rows
    groups = counted.sum(-1)
    means = np.where(counted, compared.means, 0)
    noise = np.where(counted, _variances_of_means(compared), 0).sum(-1)
    squares = (means**2).sum(-1) - divide(means.sum(-1) ** 2, groups)
    return np.where(groups > 1, 2 * (squares - noise + divide(noise, groups)), np.nan)


def _variances_of_means(compared: GroupMeans) -> np.ndarray:
    """Return the unbiased sampling variance of each mean, and 0 for that of one row."""
    return compared.variances / np.maximum(compared.rows - 1, 1)


def gap_variances(compared: GroupMeans, least_rows: int = LEAST_ROWS) -> np.ndarray:
    """Return, for each set, the sampling variance of the noisiest pair that `squared_gaps` counts."""
    if compared.are_rates:
        # Smoothed, since a few rows that all got one decision do not show that their rate is known.
        rates = (compared.means * compared.rows + 2) / (compared.rows + 4)
        noise = divide(rates * (1 - rates), compared.rows)
    else:
        # The floor keeps the limit of a constant prediction defined.
        noise = _variances_of_means(compared).clip(1e-18)
    noisiest = np.sort(np.where(compared.rows >= least_rows, noise, -np.inf))[..., -2:].sum(-1)
    return np.where(np.isfinite(noisiest), noisiest, np.nan)


def squared_gap_estimates(compared: GroupMeans, num_outputs: int, least_rows: int) -> list[np.ndarray]:
    """Return estimates of each task's squared gap, none of which errs downward."""
    squares = squared_gaps(compared, least_rows)
    if num_outputs == 1:
        return [squares.max(-1)]
    # The largest of the classes' estimates picks up noise, and so stays above 0 even without a gap. Two groups'
    # differences add up to 0 over the classes, so no square exceeds this share of the squares' sum. That sum is free of
    # noise, but too large where few classes make up the gap.
    return [squares.max(-1), (1 - 1 / num_outputs) * squares.sum(-1)]


def widest_gap_variance(compared: GroupMeans, num_outputs: int, least_rows: int) -> np.ndarray:
    """Return the sampling variance of each task's gap."""
    variances = gap_variances(compared, least_rows)
    return variances.max(-1) if num_outputs == 1 else (1 - 1 / num_outputs) * variances.sum(-1)


def true_gap_limit(squares: np.ndarray, variances: np.ndarray, widest: float = 1.0) -> float:
    """Return the 97.5% upper limit of some tasks' true gap, from their `squared_gaps` and `gap_variances`.

    The sum of the measured squares is near a noncentral chi-squared times a scale. The scale is the tasks' variance,
    weighted toward those where the gap seems to lie, and the degrees of freedom match the sum's variance without a gap.
    """
    scale = np.average(variances, weights=squares.clip(0) + variances)
    freedom = (variances**2).sum() / scale**2
    noncentrality = scipy.special.chndtrinc(freedom + max(squares.sum(), 0) / scale, freedom, 0.025)
    return min(math.sqrt(scale * noncentrality / len(squares)), widest)
