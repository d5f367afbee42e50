"""Group sums: the counts, sums and squares from which every reported gap, ratio and interval follows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, get_args

import numpy as np

Criterion = Literal["demographic_parity", "equal_opportunity", "equalized_odds"]
CRITERIA: tuple[Criterion, ...] = get_args(Criterion)
PARITY: Criterion = "demographic_parity"
GAP_NAMES = {"demographic_parity": "parity_gap", "equal_opportunity": "opportunity_gap", "equalized_odds": "odds_gap"}
"""What each criterion's gap is called in logs and tables."""


def divide(totals: Any, rows: Any) -> Any:
    """Return ``totals / rows``, and NaN where there are no rows."""
    return totals / np.where(rows > 0, rows, np.nan)


@dataclass(frozen=True)
class GroupMeans:
    """The means that a criterion wants equal between the groups. Each array is (..., sets, groups).

    A set is one comparison, such as the rate of one class, or the selection rate among rows with a positive label.

    Attributes:
        rows: The rows behind each mean or, where rows are not independent, the effective sample size.
        means: NaN without rows.
        variances: Of one row's value.
        are_rates: Whether every value is 0 or 1.
        lowest: The least that a row's value could be, as ``highest`` is the most. Numbers get them from `between`.
    """

    rows: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    are_rates: bool
    lowest: Any = 0.0
    highest: Any = 1.0

    @classmethod
    def of_rates(cls, rows: np.ndarray, rates: np.ndarray) -> "GroupMeans":
        """Describe rates of an event."""
        return cls(rows, rates, rates * (1 - rates), are_rates=True)

    @property
    def lacking(self) -> np.ndarray:
        """(..., groups): whether a group has no rows in some set, and so is not part of that set's gap."""
        return (self.rows == 0).any(-2)

    def between(self, lowest: Any, highest: Any) -> "GroupMeans":
        """Return the means with the range of a row's value set."""
        return replace(self, lowest=lowest, highest=highest)

    def _arrays(self) -> dict[str, np.ndarray]:
        names = ("rows", "means", "variances", "lowest", "highest")
        return {name: np.broadcast_to(getattr(self, name), self.means.shape) for name in names}

    def __getitem__(self, index: Any) -> "GroupMeans":
        arrays: dict[str, Any] = {name: array[index] for name, array in self._arrays().items()}
        return replace(self, **arrays)

    def paired_with(self, other: "GroupMeans") -> "GroupMeans":
        """Set each group beside the single group of ``other``, as (..., groups, sets, 2)."""
        arrays: dict[str, Any] = {
            name: np.stack(np.broadcast_arrays(array, getattr(other, name)), axis=-1).swapaxes(-3, -2)
            for name, array in self._arrays().items()
        }
        return replace(self, **arrays)


@dataclass(frozen=True)
class GroupSums:
    """Sums over rows by group, label and output. They add up across batches, processes and periods.

    Leading axes, such as of tasks, are free. Rows without a label may have a place after the labels. A yes-or-no
    decision and a number have one output. A choice among classes has one for each, which is 1 for the chosen class.

    Attributes:
        counts: (..., groups, labels).
        sums: (..., groups, labels, outputs), as is ``squares``.
        are_rates: Whether every value is 0 or 1.

    Examples:
        >>> groups, labels = np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1])
        >>> sums = GroupSums.of_decisions(np.array([0, 1, 1, 0]), (groups, labels), shape=(2, 2))
        >>> sums.compared("equal_opportunity").means
        array([[1. , 0.5]])
    """

    counts: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    are_rates: bool

    @classmethod
    def of_values(
        cls, values: np.ndarray, index: Sequence[np.ndarray], shape: Sequence[int], weights: np.ndarray | None = None
    ) -> "GroupSums":
        """Add up numbers of (rows,) or (rows, outputs).

        Args:
            index: Each row's place along each axis of ``shape``, which ends in the groups and the labels.
            weights: How many rows each row stands for.
        """
        cells = np.ravel_multi_index(tuple(index), tuple(shape))
        columns = values.T if values.ndim == 2 else values[None]
        times = 1 if weights is None else weights

        def total(row_values: np.ndarray | None) -> np.ndarray:
            return np.bincount(cells, row_values, prod(shape)).reshape(shape).astype(float)

        sums = np.stack([total(times * column) for column in columns], axis=-1)
        squares = np.stack([total(times * column**2) for column in columns], axis=-1)
        return cls(total(weights), sums, squares, are_rates=False)

    @classmethod
    def of_decisions(
        cls,
        decisions: np.ndarray,
        index: Sequence[np.ndarray],
        shape: Sequence[int],
        weights: np.ndarray | None = None,
        num_classes: int | None = None,
    ) -> "GroupSums":
        """Count decisions of 0 and 1, or among ``num_classes``. The other arguments are those of `of_values`."""
        full_shape = (*shape, num_classes or 2)
        cells = np.ravel_multi_index((*index, decisions.astype(int)), full_shape)
        decided = np.bincount(cells, weights, prod(full_shape)).reshape(full_shape).astype(float)
        sums = decided if num_classes else decided[..., 1:]
        return cls.of_counts(decided.sum(-1), sums)

    @classmethod
    def of_counts(cls, counts: np.ndarray, sums: np.ndarray) -> "GroupSums":
        """Take decisions that are already counted."""
        return cls(counts, sums, sums, are_rates=True)

    def __add__(self, other: "GroupSums") -> "GroupSums":
        return replace(
            self, counts=self.counts + other.counts, sums=self.sums + other.sums, squares=self.squares + other.squares
        )

    def __getitem__(self, index: Any) -> "GroupSums":
        """Choose along the leading axes and the groups."""
        return replace(self, counts=self.counts[index], sums=self.sums[index], squares=self.squares[index])

    @property
    def sizes(self) -> np.ndarray:
        """(..., groups): each group's rows."""
        return self.counts.sum(-1)

    def pooled(self) -> "GroupSums":
        """Return the sums of all groups together, as one group."""
        return replace(
            self,
            counts=self.counts.sum(-2, keepdims=True),
            sums=self.sums.sum(-3, keepdims=True),
            squares=self.squares.sum(-3, keepdims=True),
        )

    def compared(self, criterion: str = PARITY) -> GroupMeans:
        """Return the means that a criterion compares.

        Parity compares each output over all rows. With one output, equal opportunity compares it over the rows with
        label 1, and equalized odds over those of each label. With classes, both compare each class's recall.
        """
        num_outputs = self.sums.shape[-1]
        if criterion == PARITY:
            sums = self.sums.sum(-2)
            squares = self.squares.sum(-2)
            rows = np.broadcast_to(self.sizes[..., None], sums.shape)
        else:
            if num_outputs > 1:
                labels = outputs = list(range(num_outputs))
            else:
                labels = [1] if criterion == "equal_opportunity" else [0, 1]
                outputs = [0] * len(labels)
            sums = self.sums[..., labels, outputs]
            squares = self.squares[..., labels, outputs]
            rows = self.counts[..., labels]
        means = divide(sums, rows)
        variances = (divide(squares, rows) - means**2).clip(0)
        return GroupMeans(rows.mT, means.mT, variances.mT, self.are_rates)
