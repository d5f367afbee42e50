"""Features that alone give away the label or the protected group. Values are numbers or codes, and NaN if missing."""

import numpy as np
from scipy.stats import spearmanr

NEAR_PROXY = 0.6
"""The separation from which a feature is worth a look."""
# A code that agrees in 94% of the rows is a copy with slips. An honest measurement can separate that well.
_COPY_AS_CODES = 0.88
_COPY_AS_NUMBERS = 0.99
# Last year's salary correlates less than this with this year's.
_RANK_CORRELATION_OF_A_COPY = 0.995
_MOST_CODES = 20
# A scale of more steps than this is a measurement, whose two ends may honestly settle the class.
_MOST_STEPS_OF_A_COPY = 5
# A slip cancels so many rows that agree. A code that agrees in 94% of a class's rows then determines half of them.
_COST_OF_A_SLIP = 7
_LEAST_ROWS = 20
_LEAST_ROWS_OF_A_CATEGORY = 5


def separation(values: np.ndarray, is_number: bool, classes: np.ndarray) -> float:
    """Return how well a feature tells some classes from the others: 0 for no better than chance, 1 for perfectly.

    That is Youden's J, the true positive rate minus the false positive rate, of the best rule that errs less than a
    constant. A category predicts by its rows, and a number is cut at a threshold.
    """
    counts = _cross_table(values, classes)
    # A coarser copy joins the classes that share a commonest value.
    commonest = counts.argmax(0)
    joined = counts @ (commonest[:, None] == np.unique(commonest))
    inside = np.hstack([counts, joined])
    outside = counts.sum(1, keepdims=True) - inside
    judged = np.minimum(inside.sum(0), outside.sum(0)) >= _LEAST_ROWS
    inside = inside[:, judged]
    outside = outside[:, judged]

    if is_number and not _are_codes(values):
        hits = _on_either_side(inside)
        false_alarms = _on_either_side(outside)
    else:
        says_yes = (inside / inside.sum(0) > outside / outside.sum(0)) & (inside + outside >= _LEAST_ROWS_OF_A_CATEGORY)
        hits = (inside * says_yes).sum(0, keepdims=True)
        false_alarms = (outside * says_yes).sum(0, keepdims=True)
    separations = hits / inside.sum(0) - false_alarms / outside.sum(0)
    errors = inside.sum(0) - hits + false_alarms
    return float(separations.max(initial=0, where=errors < np.minimum(inside.sum(0), outside.sum(0))))


def _cross_table(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Count the rows by (value, class), with the values in order."""
    levels, codes = np.unique(values, return_inverse=True)
    width = classes.max() + 1
    return np.bincount(codes * width + classes, minlength=len(levels) * width).reshape(-1, width)


def _on_either_side(counts: np.ndarray) -> np.ndarray:
    """Return the rows up to each threshold, and then those above it."""
    below = counts.cumsum(0)
    return np.vstack([below, counts.sum(0) - below])


def _are_codes(values: np.ndarray) -> bool:
    return len(np.unique(values)) <= _MOST_CODES


def copies_classes(values: np.ndarray, is_number: bool, classes: np.ndarray) -> bool:
    """Say whether a feature copies some classes: in all rows, in those that it fills, or by which it fills."""
    is_filled = ~np.isnan(values)
    if not is_filled.any():
        return False
    views = [(values[is_filled], classes[is_filled])]
    if not is_filled.all():
        views += [(values, classes), (is_filled, classes)]
    if any(_is_copy(feature, is_number, labels) for feature, labels in views):
        return True
    return _is_copy_with_other_values(values[is_filled], is_number, classes[is_filled])


def _is_copy_with_other_values(values: np.ndarray, is_number: bool, classes: np.ndarray) -> bool:
    """Say whether two classes have values of their own, beside some such as "pending" that all classes share.

    Their own values must hold most of their rows, unless one value alone is shared.
    """
    counts = _cross_table(values, classes)
    if is_number and len(counts) > _MOST_STEPS_OF_A_COPY:
        return False
    common = counts[counts.sum(1) >= _LEAST_ROWS_OF_A_CATEGORY]
    slips = common.sum(1, keepdims=True) - common
    is_shared = (common > 0).sum(1) > 1
    if is_shared.sum() == 1 and (common[~is_shared].sum(0) >= _LEAST_ROWS).sum() >= 2:
        return True
    determined = (common - _COST_OF_A_SLIP * slips).clip(0).sum(0)
    return bool((determined > np.maximum(counts.sum(0) / 2, _LEAST_ROWS)).sum() >= 2)


def _is_copy(values: np.ndarray, is_number: bool, classes: np.ndarray) -> bool:
    if _are_codes(values):
        return separation(values, is_number, classes) > _COPY_AS_CODES
    # A measurement may set one class of several apart. Only a copy sorts them all.
    in_order = classes[values.argsort(kind="stable")]
    sorts_all = (in_order[1:] == in_order[:-1]).mean() > _COPY_AS_CODES
    return sorts_all and separation(values, is_number, classes) > _COPY_AS_NUMBERS


def copies_amounts(values: np.ndarray, is_number: bool, amounts: np.ndarray) -> bool:
    """Say whether a feature is some amounts on another scale, or bands of them."""
    is_filled = ~np.isnan(values)
    values = values[is_filled]
    amounts = amounts[is_filled]
    if len(values) < 2 * _LEAST_ROWS or amounts.min() == amounts.max():
        return False
    if _are_codes(values):
        bands = np.unique(values, return_inverse=True)[1]
        return separation(amounts, is_number=True, classes=bands) > _COPY_AS_NUMBERS
    return is_number and abs(spearmanr(values, amounts).statistic) > _RANK_CORRELATION_OF_A_COPY
