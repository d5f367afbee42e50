"""The (label, group) cells of a data set."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightning_fairmeta.errors import InputError, quoted, warn

BY_LABEL = ("equal_opportunity", "equalized_odds")
"""The criteria that compare the cells of a label. The others compare whole groups."""
FULL_CELL = 32
"""Measuring the few rows of a smaller cell over and over would tell nothing new."""
LEAST_SHOWN = 10
"""As in an audit, the figures of fewer people are not logged, and the name of a smaller group is not stored."""


@dataclass(frozen=True)
class CellLayout:
    """The cells, without their rows.

    Attributes:
        labels: In the order of the columns of the logits.
        groups: In the order of their first rows, so that no result depends on their names.
        sizes: (labels, groups), the rows of each cell. For episodes, they are of a large number of draws.
        positive: The favourable label's place, or None where there are more than two and none was named.
        weighted: How much of each cell the user's own sampler would draw, where that is not ``sizes``.
    """

    labels: list[Any]
    groups: list[Any]
    sizes: np.ndarray
    positive: int | None
    weighted: np.ndarray | None = None

    @cached_property
    def natural(self) -> np.ndarray:
        """Each cell's share of the batches without FairBatch."""
        amounts = self.sizes if self.weighted is None else self.weighted
        return amounts / amounts.sum()

    @cached_property
    def favourable(self) -> np.ndarray:
        """(labels, 1): whether a label is the favourable one."""
        return (np.arange(len(self.labels)) == self.positive)[:, None]

    @property
    def positive_rate(self) -> float:
        """The share of the rows that have the favourable label."""
        return self.sizes[self.positive].sum() / self.sizes.sum()

    def weights(self, shares: np.ndarray) -> np.ndarray:
        """Return the weight under which each cell's rows have these shares. An empty cell's is 1."""
        return np.divide(shares, self.natural, out=np.ones_like(shares), where=self.natural > 0)

    def count(self, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return how many of some rows are in each cell. Those with a label or a group of -1 are in none."""
        known = (labels >= 0) & (groups >= 0)
        cells = labels[known] * len(self.groups) + groups[known]
        return np.bincount(cells, minlength=self.sizes.size).reshape(self.sizes.shape)

    def named(self, values: np.ndarray) -> dict[tuple[Any, Any], float]:
        """Return the value of each cell that has rows, by (label, group)."""
        return {(self.labels[y], self.groups[z]): float(values[y, z]) for y, z in np.argwhere(self.sizes > 0)}

    def where(self, chosen: np.ndarray) -> str:
        """Name some cells for a message."""
        return quoted((self.labels[y], self.groups[z]) for y, z in np.argwhere(chosen))

    def can_trade(self, criterion: str) -> bool:
        """Say whether there are two groups between which the criterion could move rows."""
        present = self.sizes > 0
        if criterion == "loss_parity":
            return bool(present.any(0).sum() >= 2)
        shared = present.sum(1) >= 2
        return bool(shared[self.positive] if criterion == "equal_opportunity" else shared.any())

    def check(self, criterion: str) -> None:
        """Refuse cells on which the criterion has no meaning, and name the empty ones that it would compare."""
        present = self.sizes > 0
        if present.any(0).sum() < 2:
            raise InputError(
                f"groups holds only {quoted(self.groups) or 'missing values'}. A gap needs at least two groups."
            )
        if not self.can_trade(criterion):
            raise InputError(
                f"The (label, group) cells {self.where(~present)} are empty, which leaves criterion={criterion!r} "
                "no two groups to trade rows between. Add such rows, or merge groups."
            )
        lacking = ~present & present.any(1, keepdims=True)
        if criterion == "equal_opportunity":
            lacking &= self.favourable
        if criterion in BY_LABEL and lacking.any():
            warn(
                f"The (label, group) cells {self.where(lacking)} are empty, so within those labels FairBatch can "
                "neither measure nor help those groups. Add such rows, or merge groups."
            )
