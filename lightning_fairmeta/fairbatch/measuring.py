"""What is measured of a model: sums over each cell's rows, which add up over batches and processes.

``sums`` is (fields, labels, groups). A sample may favour small cells, so a group's mean weighs the means of its cells
by their sizes in the data.
"""

from typing import Any

import numpy as np

from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.functional import measures

FIELDS = 6
ROWS, LOSS, POSITIVE_LOSS, FAVOURED, RIGHT, LIKE_PROBABILITY = range(FIELDS)
"""Rows; -log p(own label); -log p(favourable label); favourable decisions; right decisions; scores in [0, 1]."""

GAP_OF = {
    "equal_opportunity": "opportunity_gap",
    "equalized_odds": "odds_gap",
    "demographic_parity": "parity_gap",
    "loss_parity": "loss_gap",
}
"""The criteria, and the gap that each closes."""


def class_losses(logits: np.ndarray) -> np.ndarray:
    """Give -log p of every class, as (rows, labels). One column of logits scores the second of two labels."""
    if logits.shape[1] == 1:
        return np.logaddexp(0, logits * [1, -1])
    return np.logaddexp.reduce(logits, axis=1, keepdims=True) - logits


def sum_cells(
    logits: np.ndarray, cells: np.ndarray, layout: CellLayout, decisions: np.ndarray | None = None
) -> np.ndarray:
    """Sum over rows with (rows, 1) or (rows, labels) logits. A row's decision is its likeliest label by default.

    Rows beyond the cells have no group, and do not count.
    """
    if not (known := cells < layout.sizes.size).all():
        return sum_cells(logits[known], cells[known], layout, None if decisions is None else decisions[known])
    labels, positive = cells // len(layout.groups), layout.positive or 0
    with np.errstate(invalid="ignore"):
        losses = class_losses(logits)
    if decisions is None:
        decisions = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)
    label_losses, bounded = losses[np.arange(len(cells)), labels], ((logits >= 0) & (logits <= 1)).all(1)
    fields = (None, label_losses, losses[:, positive], decisions == positive, decisions == labels, bounded)
    sums = [np.bincount(cells, field, layout.sizes.size) for field in fields]
    return np.array(sums, dtype=float).reshape(FIELDS, *layout.sizes.shape)


def cell_means(sums: np.ndarray, field: int) -> np.ndarray:
    """Give each cell's mean, or NaN where none of its rows was measured."""
    return sums[field] / np.where(sums[ROWS] > 0, sums[ROWS], np.nan)


def _totals(sums: np.ndarray, field: int, layout: CellLayout) -> np.ndarray:
    return np.where(layout.sizes > 0, cell_means(sums, field) * layout.sizes, 0).sum(0)


def group_means(sums: np.ndarray, field: int, layout: CellLayout) -> np.ndarray:
    """Give each group's mean, or NaN where one of its cells was not measured."""
    sizes = layout.sizes.sum(0)
    return _totals(sums, field, layout) / np.where(sizes > 0, sizes, np.nan)


def overall_mean(sums: np.ndarray, field: int, layout: CellLayout) -> float:
    """Give the mean over all the data."""
    return float(_totals(sums, field, layout).sum() / layout.sizes.sum())


def is_constant(sums: np.ndarray, layout: CellLayout) -> bool:
    """Say whether every measured row got the same decision, which closes the gaps and is of no use."""
    if layout.positive is not None:
        return not sums[FAVOURED].any() or np.array_equal(sums[FAVOURED], sums[ROWS])
    rows, right = sums[ROWS].sum(1), sums[RIGHT].sum(1)
    return bool(np.count_nonzero(right) == 1 and right.sum() == rows[right.argmax()])


def is_nearly_constant(sums: np.ndarray, layout: CellLayout) -> bool:
    """Say whether the model is constant, or hardly ever gives, or withholds, the favourable decision."""
    if is_constant(sums, layout) or layout.positive is None:
        return is_constant(sums, layout)
    return measures.is_nearly_constant(
        overall_mean(sums, FAVOURED, layout), layout.sizes[layout.positive].sum() / layout.sizes.sum()
    )


def gaps(sums: np.ndarray, layout: CellLayout) -> dict[str, float]:
    """Give every gap that has a meaning: the largest minus the smallest of the groups' means.

    A gap is NaN where it has fewer than two groups, or where one that it should compare was not measured.
    """

    def spread(means: np.ndarray, sizes: np.ndarray) -> float:
        return float(np.ptp(means[sizes > 0])) if np.count_nonzero(sizes) >= 2 else np.nan

    sizes = layout.sizes.sum(0)
    recalls = np.array([spread(*label) for label in zip(cell_means(sums, RIGHT), layout.sizes, strict=True)])
    shared = np.count_nonzero(layout.sizes, axis=1) >= 2
    found = {
        "odds_gap": float(recalls[shared].max()) if shared.any() else np.nan,
        "loss_gap": spread(group_means(sums, LOSS, layout), sizes),
    }
    if layout.positive is not None:
        found["opportunity_gap"] = float(recalls[layout.positive])
        found["parity_gap"] = spread(group_means(sums, FAVOURED, layout), sizes)
    return found


def gap_noise(criterion: str, sums: np.ndarray, layout: CellLayout) -> float:
    """Give the standard error of a gap, which is that of the difference between the two groups that make it."""
    rows = np.maximum(sums[ROWS], 1)
    if criterion in ("equal_opportunity", "equalized_odds"):
        labels: Any = [layout.positive] if criterion == "equal_opportunity" else slice(None)
        means, variances = cell_means(sums, RIGHT)[labels], _variances(sums[RIGHT], rows)[labels]
    else:
        field, within = FAVOURED if criterion == "demographic_parity" else LOSS, layout.sizes / layout.sizes.sum(0)
        # A loss spreads about as widely as its mean is.
        each = _variances(sums[field], rows) if field == FAVOURED else (sums[field] / rows) ** 2 / rows
        means, variances = group_means(sums, field, layout)[None], (within**2 * each).sum(0)[None]
    lowest, highest = np.nan_to_num(means, nan=np.inf), np.nan_to_num(means, nan=-np.inf)
    label = (highest.max(1) - lowest.min(1)).argmax()
    return float(np.sqrt(variances[label, lowest[label].argmin()] + variances[label, highest[label].argmax()]))


def _variances(counts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    rates = (counts + 0.5) / (rows + 1)
    return rates * (1 - rates) / rows
