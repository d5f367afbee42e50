"""From a score on any scale to the logit of the positive label."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, ndtr, ndtri
from scipy.stats import mannwhitneyu

from lightning_fairmeta.errors import InputError, warn

# Both in standard deviations of a normal score, so that they are closest where rows are rare.
_KNOTS, _BENDS = np.linspace(-4, 4, 161), np.linspace(-2.5, 2.5, 11)
# Above 0, so that no two scores change places or become equal.
_LEAST_SLOPE = 0.01
_SIGNIFICANT = 0.01
_NEARLY_PERFECT = 0.999


def ranking(scores: np.ndarray, targets: np.ndarray) -> tuple[float, bool]:
    """Give the area under the ROC curve, and whether it differs from one half by more than chance explains."""
    positive, negative = scores[targets == 1], scores[targets == 0]
    if not len(positive) or not len(negative):
        return 0.5, False
    test = mannwhitneyu(positive, negative, method="asymptotic")
    return float(test.statistic / len(positive) / len(negative)), bool(test.pvalue < _SIGNIFICANT)


def reversed_area(scores: np.ndarray, targets: np.ndarray) -> float | None:
    """Give the area under the ROC curve if it is below one half by more than chance explains."""
    positive, negative = scores[targets == 1], np.sort(scores[targets == 0])
    # The test takes far longer than this count.
    if negative.searchsorted(positive).sum() >= len(positive) * len(negative) / 2:
        return None
    area, significant = ranking(scores, targets)
    return area if significant and area < 0.5 else None


def check_score(scores: np.ndarray, targets: np.ndarray, name: str, rising: str, setting: str) -> None:
    """Refuse a score that cannot rank rows, and warn of one that ranks them too poorly or too well."""
    if scores.min() == scores.max():
        raise InputError(f"The score {name!r} is constant: it is {scores[0]:g} in every row. Check score_column=.")
    area, significant = ranking(scores, targets)
    if significant and area < 0.5:
        raise InputError(
            f"The score {name!r} is reversed: it falls as {rising} (AUC {area:.2f}). Negate it, or check {setting}."
        )
    if not significant:
        warn(f"The score {name!r} ranks rows no better than chance (AUC {area:.2f}). Check that it is in their order.")
    elif area > _NEARLY_PERFECT:
        warn(
            f"The score {name!r} ranks rows almost perfectly (AUC {area:.3f}). If its model trained on these rows, "
            "the correction and its forecast will be wrong for new ones. Give scores of held-out rows."
        )
    if len(distinct := np.unique(scores)) == 2:
        warn(
            f"The score {name!r} has only the values {distinct[0]:g} and {distinct[1]:g}, like a decision. "
            "The probabilities behind it would let the gap close at less cost."
        )


def calibrate(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give rising scores and their logits, between which to interpolate.

    The logit is a rising, piecewise linear function of a row's rank on the normal scale. So only the order of the
    scores matters, and probabilities, logits and points of one model all give the same.
    """
    ordered = np.sort(scores)
    knots = np.unique(np.quantile(ordered, [0, *ndtr(_KNOTS), 1], method="inverted_cdf"))
    ranks = ndtri((ordered.searchsorted(knots) + ordered.searchsorted(knots, "right")) / (2 * len(ordered)))
    ramps = ranks[:, None].clip([-np.inf, *_BENDS], [*_BENDS, np.inf])
    basis = np.c_[ramps - np.clip(0, [-np.inf, *_BENDS], [*_BENDS, np.inf]), np.ones(len(knots))]
    # Each row counts at its nearest knot.
    nearest = np.interp(scores, knots, np.arange(len(knots))).round().astype(int)
    rows, positives = (np.bincount(nearest, weights, len(knots)) for weights in (None, targets))
    # The slope is expected to change by about a third at a bend, which keeps it steady where rows are few.
    bending = 3 * np.diff(np.eye(basis.shape[1])[:-1], axis=0)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, bends = basis @ weights, bending @ weights
        value = rows @ np.logaddexp(0, logits) - positives @ logits + bends @ bends / 2
        return value, basis.T @ (rows * expit(logits) - positives) + bending.T @ bends

    bounds = [(_LEAST_SLOPE, 1 / _LEAST_SLOPE)] * ramps.shape[1] + [(None, None)]
    return knots, basis @ minimize(loss, np.ones(len(bounds)), jac=True, bounds=bounds, tol=1e-12).x
