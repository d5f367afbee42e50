"""The checks of a user's score, and its calibration from any scale to the logit of the positive label."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment, minimize
from scipy.special import expit, ndtr, ndtri
from scipy.stats import mannwhitneyu

from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.labels import LabelType

Curve = tuple[np.ndarray, np.ndarray]
"""Rising scores and their logits, between which to interpolate."""
# Both are evenly spaced in normal scores, so that their ranks are closest in the tails, where rows are rare.
_KNOTS = np.linspace(-4, 4, 161)
_BENDS = np.linspace(-2.5, 2.5, 11)
# The slope is expected to change by about so much at a bend, which keeps it steady where rows are few.
_BEND_DEVIATION = 1 / 3
# Above 0, so that no two scores change places or become equal.
_LEAST_SLOPE = 0.01
_SIGNIFICANCE = 0.01
# Only a model that has seen the labels reaches this AUC.
_NEARLY_PERFECT = 0.999
# In a sample of so many scores, another order of the columns must add this much AUC, which is beyond their noise.
_ORDER_SAMPLE = 20_000
_BETTER_ORDER = 0.05


def score_names(given: Any, label_type: LabelType) -> list[Any]:
    """Return the column of each of the model's outputs, from a name, a list, or a mapping from each class."""
    count = label_type.num_outputs
    names = list(given.values()) if isinstance(given, Mapping) else as_list(given)
    if len(names) != count or len(set(names)) != count:
        found = counted(len(set(names)), "column")
        needed = "one"
        if count > 1:
            needed = f"a column of its own for each of the classes {quoted(label_type.class_names)}"
        raise InputError(f"score_column names {found}, but target_type={label_type.name!r} needs {needed}.")
    if isinstance(given, Mapping) and count > 1:
        codes = label_type.transform(pd.Series(list(given), name="score_column", dtype=object))
        if sorted(codes) != list(range(count)):
            raise InputError(f"score_column must name each of the classes {quoted(label_type.class_names)} once.")
        return [names[place] for place in codes.argsort()]
    return names


def _auc(scores: np.ndarray, targets: np.ndarray) -> tuple[float, bool]:
    """Return the area under the ROC curve, and whether it differs significantly from one half."""
    positive = scores[targets == 1]
    negative = scores[targets == 0]
    if not len(positive) or not len(negative):
        return 0.5, False
    test = mannwhitneyu(positive, negative, method="asymptotic")
    return float(test.statistic / len(positive) / len(negative)), bool(test.pvalue < _SIGNIFICANCE)


def reversed_auc(scores: np.ndarray, targets: np.ndarray) -> float | None:
    """Return the area under the ROC curve if it is significantly below one half."""
    positive = scores[targets == 1]
    negative = np.sort(scores[targets == 0])
    # The test takes far longer than this count of the pairs that are in order.
    if negative.searchsorted(positive).sum() >= len(positive) * len(negative) / 2:
        return None
    auc, significant = _auc(scores, targets)
    return auc if significant and auc < 0.5 else None


def check_score(scores: np.ndarray, targets: np.ndarray, name: str, rising: str, setting: str) -> None:
    """Refuse a score that cannot rank rows, and warn of one that ranks them too poorly or too well."""
    distinct = np.unique(scores)
    if len(distinct) == 1:
        raise InputError(f"The score {name!r} is constant: it is {scores[0]:g} in every row. Check score_column=.")
    auc, significant = _auc(scores, targets)
    if significant and auc < 0.5:
        raise InputError(
            f"The score {name!r} is reversed: it falls as {rising} (AUC {auc:.2f}). Negate it, or check {setting}."
        )
    if not significant:
        warn(f"The score {name!r} ranks rows no better than chance (AUC {auc:.2f}). Check that it is in their order.")
    elif auc > _NEARLY_PERFECT:
        warn(
            f"The score {name!r} ranks rows almost perfectly (AUC {auc:.3f}). If its model trained on these rows, "
            "the correction and its forecast will be wrong for new ones. Give scores of held-out rows."
        )
    if len(distinct) == 2:
        warn(
            f"The score {name!r} has only the values {distinct[0]:g} and {distinct[1]:g}, like a decision. "
            "The probabilities behind it would let the gap close at less cost."
        )


def check_class_scores(scores: np.ndarray, indicators: np.ndarray, names: list[str], class_names: list[str]) -> None:
    """Check scores of (classes, rows) as `check_score` does, and warn if they fit the classes in another order."""
    relative = scores - scores.mean(0)
    pooled = (relative - relative.mean(1, keepdims=True)).ravel()
    check_score(pooled, indicators.ravel(), ", ".join(names), "its class gets likelier", "the columns' order")
    step = max(1, scores.size // _ORDER_SAMPLE)
    aucs = np.array([[_auc(column[::step], of_class[::step])[0] for column in relative] for of_class in indicators])
    classes, columns = linear_sum_assignment(aucs, maximize=True)
    if aucs[classes, columns].sum() > aucs.trace() + _BETTER_ORDER:
        warn(
            f"The scores {quoted(names)} are taken for the classes {quoted(class_names)}, but fit them better "
            f"as {quoted(names[column] for column in columns)}. Give score_column a mapping from class to column."
        )


def calibrate(scores: np.ndarray, targets: np.ndarray) -> Curve:
    """Fit the logit of a target of 0 or 1 as a rising, piecewise linear function of the score's normal rank.

    Only the order of the scores matters, so probabilities, logits and points of one model all give the same.
    """
    ordered = np.sort(scores)
    knots = np.unique(np.quantile(ordered, [0, *ndtr(_KNOTS), 1], method="inverted_cdf"))
    normal_ranks = ndtri((ordered.searchsorted(knots) + ordered.searchsorted(knots, "right")) / (2 * len(ordered)))
    starts = [-np.inf, *_BENDS]
    ends = [*_BENDS, np.inf]
    ramps = normal_ranks[:, None].clip(starts, ends) - np.clip(0, starts, ends)
    basis = np.c_[ramps, np.ones(len(knots))]
    # Each row counts at its nearest knot.
    nearest = np.interp(scores, knots, np.arange(len(knots))).round().astype(int)
    rows = np.bincount(nearest, minlength=len(knots))
    positives = np.bincount(nearest, targets, len(knots))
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
