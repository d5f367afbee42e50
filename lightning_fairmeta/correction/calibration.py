"""The calibration of a user's score, from any scale to the logit of the positive label."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, ndtr, ndtri
from scipy.stats import trim_mean

Curve = tuple[np.ndarray, np.ndarray]
"""Rising scores and their logits, between which to interpolate."""
# Both are evenly spaced in normal scores, so that their ranks are closest in the tails, where rows are rare.
_KNOTS = np.linspace(-4, 4, 161)
_BENDS = np.linspace(-2.5, 2.5, 11)
# The slope is expected to change by about so much at a bend, which keeps it steady where rows are few.
_BEND_DEVIATION = 1 / 3
# Above 0, so that no two scores change places or become equal.
_LEAST_SLOPE = 0.01
# The knots are stored, so each stands for at least so many people.
_ROWS_OF_A_KNOT = 10


def _bin_edges(ordered: np.ndarray) -> np.ndarray:
    """Return the places that cut sorted scores into bins of `_ROWS_OF_A_KNOT` or more, with equal scores together."""
    quantiles = np.quantile(ordered, ndtr(_KNOTS), method="inverted_cdf")
    edges = [0]
    for edge in np.union1d(ordered.searchsorted(quantiles), ordered.searchsorted(quantiles, "right")):
        if edges[-1] + _ROWS_OF_A_KNOT <= edge <= len(ordered) - _ROWS_OF_A_KNOT:
            edges.append(edge)
    return np.array([*edges, len(ordered)])


def calibrate(scores: np.ndarray, targets: np.ndarray) -> Curve:
    """Fit the logit of a target of 0 or 1 as a rising, piecewise linear function of the score's normal rank.

    Only the order of the scores matters, so probabilities, logits and points of one model all give the same.
    No knot is one row's score: each is the central score of a bin, or lies beyond them all.
    """
    order = scores.argsort(kind="stable")
    ordered = scores[order]
    edges = _bin_edges(ordered)
    # Around a bin's lowest score, so that equal scores stay exact.
    centres = np.array([part[0] + trim_mean(part - part[0], 0.25) for part in np.split(ordered, edges[1:-1])])
    # The outer knots keep the most extreme rows in their order.
    margin = (np.ptp(centres) or scores.std()) / 4
    knots = np.r_[centres[0] - margin, centres, centres[-1] + margin]
    ranks = np.r_[0.5, (edges[:-1] + edges[1:]) / 2, len(scores) - 0.5]
    normal_ranks = ndtri(ranks / len(scores))
    starts = [-np.inf, *_BENDS]
    ends = [*_BENDS, np.inf]
    ramps = normal_ranks[:, None].clip(starts, ends) - np.clip(0, starts, ends)
    basis = np.c_[ramps, np.ones(len(knots))]
    rows = np.r_[0, np.diff(edges), 0]
    positives = np.r_[0, np.add.reduceat(targets[order].astype(float), edges[:-1]), 0]
    differences = np.diff(np.eye(basis.shape[1])[:-1], axis=0) / _BEND_DEVIATION

    def negative_log_posterior(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = basis @ weights
        bends = differences @ weights
        value = rows @ np.logaddexp(0, logits) - positives @ logits + bends @ bends / 2
        gradient = basis.T @ (rows * expit(logits) - positives) + differences.T @ bends
        return value, gradient

    bounds = [(_LEAST_SLOPE, 1 / _LEAST_SLOPE)] * ramps.shape[1] + [(None, None)]
    best = minimize(negative_log_posterior, np.ones(len(bounds)), jac=True, bounds=bounds, tol=1e-12)
    return knots, basis @ best.x
