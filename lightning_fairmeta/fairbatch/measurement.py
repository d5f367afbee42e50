"""What is measured of a model: sums over each cell's rows, which add up over batches and processes."""

from dataclasses import dataclass

import numpy as np

from lightning_fairmeta.core.gaps import gap, impact_ratio
from lightning_fairmeta.core.sums import GAP_NAMES, GroupSums, divide
from lightning_fairmeta.fairbatch.cells import BY_LABEL, CellLayout
from lightning_fairmeta.labels import BINARY

FIELDS = 6
ROWS, LOSS, POSITIVE_LOSS, FAVOURED, RIGHT, LIKE_PROBABILITY = range(FIELDS)
"""Rows; -log p(own label); -log p(favourable label); favourable decisions; right decisions; scores in [0, 1]."""

_FEW_SELECTED = 0.03
"""Where fewer are selected, no gap in selection could be much above the usual bound."""

GAP_OF = GAP_NAMES | {"loss_parity": "loss_gap"}
"""The criteria, and the gap that each closes."""


def class_losses(logits: np.ndarray) -> np.ndarray:
    """Return -log p of every class, as (rows, labels). One column of logits scores the second of two labels."""
    with np.errstate(invalid="ignore"):
        if logits.shape[1] == 1:
            return np.logaddexp(0, logits * [1, -1])
        return np.logaddexp.reduce(logits, axis=1, keepdims=True) - logits


def label_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's cross-entropy."""
    return class_losses(logits)[np.arange(len(labels)), labels]


def likeliest(logits: np.ndarray) -> np.ndarray:
    """Return each row's likeliest label."""
    return logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)


def sum_cells(
    layout: CellLayout, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray, decisions: np.ndarray | None = None
) -> np.ndarray:
    """Return the sums of a `Measurement`, from logits of (rows, 1) or (rows, labels). Rows with a -1 do not count."""
    positive = layout.positive or 0
    decisions = likeliest(logits) if decisions is None else decisions
    losses = class_losses(logits)
    like_probability = ((logits >= 0) & (logits <= 1)).all(1)
    row_losses = losses[np.arange(len(labels)), labels]
    values = np.column_stack(
        [row_losses, losses[:, positive], decisions == positive, decisions == labels, like_probability]
    )
    known = (labels >= 0) & (groups >= 0)
    sums = GroupSums.of_values(values[known], (groups[known], labels[known]), layout.sizes.T.shape)
    return np.stack([sums.counts.T, *sums.sums.T]).copy(order="C")


@dataclass(frozen=True)
class Measurement:
    """A model's sums over some rows of each cell, as (fields, labels, groups).

    Attributes:
        distinct: How many different rows of each cell stand behind the sums at most, by default all.
    """

    layout: CellLayout
    sums: np.ndarray
    distinct: np.ndarray | None = None

    def cell_means(self, field: int) -> np.ndarray:
        """Return each cell's mean, or NaN where none of its rows was measured."""
        return divide(self.sums[field], self.sums[ROWS])

    def _group_sums(self, field: int) -> GroupSums:
        """Scale the sums up to all rows of the data, since a sample favours small cells. Only the means hold."""
        sizes = self.layout.sizes
        totals = np.where(sizes > 0, self.cell_means(field) * sizes, 0)
        return GroupSums.of_counts(sizes.T, totals.T[..., None])

    def group_means(self, field: int) -> np.ndarray:
        """Return each group's mean, or NaN where one of its cells was not measured."""
        return self._group_sums(field).compared().means[0]

    def mean(self, field: int) -> float:
        """Return the mean over all the data."""
        return self._group_sums(field).pooled().compared().means.item()

    def gaps(self) -> dict[str, float]:
        """Return every gap that has a meaning.

        A gap is NaN where it has fewer than two groups, or where one that it should compare was not measured.
        """
        present = self.layout.sizes > 0
        unmeasured = present & (self.sums[ROWS] <= 0)
        recalls = np.where(present, self.cell_means(RIGHT), np.nan)
        recall_gaps = np.where(unmeasured.any(1), np.nan, gap(recalls[:, None], skip_lacking=True))
        shared = present.sum(1) >= 2
        gaps = {
            "odds_gap": recall_gaps[shared].max() if shared.any() else np.nan,
            "loss_gap": gap(self.group_means(LOSS)[None, present.any(0)]),
        }
        if self.layout.positive is not None:
            gaps["opportunity_gap"] = recall_gaps[self.layout.positive]
            gaps["parity_gap"] = gap(self.group_means(FAVOURED)[None, present.any(0)])
        return {name: float(value) for name, value in gaps.items()}

    def gap(self, criterion: str) -> float:
        """Return the gap that a criterion closes."""
        return self.gaps()[GAP_OF[criterion]]

    def impact_ratio(self) -> float:
        """Return the lowest group's rate of the favourable decision over the highest group's."""
        return float(impact_ratio(self.group_means(FAVOURED)[None]))

    def figures(self) -> dict[str, float]:
        """Return the gaps, and what reveals a model that closes them by giving everyone one decision."""
        figures = self.gaps() | {"accuracy": self.mean(RIGHT)}
        if self.layout.positive is not None:
            figures["positive_rate"] = self.mean(FAVOURED)
        return figures

    def variances(self, field: int) -> np.ndarray:
        """Return the sampling variance of each cell's mean."""
        rows = np.maximum(self.sums[ROWS], 1)
        rates = (self.sums[field] + 0.5) / (rows + 1)
        # A loss's standard deviation is about its mean.
        spread = (self.sums[LOSS] / rows) ** 2 if field == LOSS else rates * (1 - rates)
        return spread / rows.clip(1, np.maximum(self.layout.sizes if self.distinct is None else self.distinct, 1))

    def standard_error(self, criterion: str) -> float:
        """Return the standard error of a gap: that of the difference between the two groups that make it."""
        if np.isnan(self.gap(criterion)):
            return np.nan
        if criterion in BY_LABEL:
            means = self.cell_means(RIGHT)
            widths = np.nan_to_num(gap(means[:, None], skip_lacking=True), nan=-1)
            label = self.layout.positive if criterion == "equal_opportunity" else widths.argmax()
            means = means[label]
            variances = self.variances(RIGHT)[label]
        else:
            field = FAVOURED if criterion == "demographic_parity" else LOSS
            means = self.group_means(field)
            variances = (divide(self.layout.sizes, self.layout.sizes.sum(0)) ** 2 * self.variances(field)).sum(0)
        return float(np.sqrt(variances[np.nanargmin(means)] + variances[np.nanargmax(means)]))

    def is_constant(self) -> bool:
        """Say whether every measured row got the same decision, which closes the gaps and is of no use."""
        if self.layout.positive is not None:
            return not self.sums[FAVOURED].any() or np.array_equal(self.sums[FAVOURED], self.sums[ROWS])
        right = self.sums[RIGHT].sum(1)
        return bool(np.count_nonzero(right) == 1 and right.sum() == self.sums[ROWS, right.argmax()].sum())

    def is_nearly_constant(self) -> bool:
        """Say whether the model is constant, or hardly ever gives, or withholds, the favourable decision."""
        if self.is_constant():
            return True
        if self.layout.positive is None:
            return False
        return BINARY.is_nearly_constant(self.mean(FAVOURED), self.layout.positive_rate)

    def hardly_selects(self) -> bool:
        """Say whether the selection rate is tiny and far below the positive rate, as under too high a threshold."""
        if self.layout.positive is None:
            return False
        return bool(self.mean(FAVOURED) < min(_FEW_SELECTED, self.layout.positive_rate / 2))
