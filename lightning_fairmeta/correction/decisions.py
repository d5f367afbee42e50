"""What some multipliers do on the rows of each of several tasks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True)
class Decisions(ABC):
    """Rows to decide on, padded to (tasks, rows). ``multipliers`` are of (candidates, tasks or 1, constraints).

    Attributes:
        pressures: (tasks, rows, constraints).
        gains: What is expected of each row's label, from which the cost of changing its decision follows.
        counted: (tasks, rows, sets of labels), how much each row counts toward its group's rate, from 0 to 1.
        members: (tasks, rows, groups), 1 for the row's group, and all 0 for padding.
    """

    logits: Tensor
    pressures: Tensor
    gains: Tensor
    counted: Tensor
    members: Tensor

    @cached_property
    def mask(self) -> Tensor:
        return self.members.any(-1)

    @cached_property
    def sizes(self) -> Tensor:
        return self.mask.sum(1).double()

    @cached_property
    def _weights(self) -> Tensor:
        return self.counted.unsqueeze(3) * self.members.unsqueeze(2)

    @cached_property
    def totals(self) -> Tensor:
        """The rows that count, as (tasks, sets, groups)."""
        return self._weights.sum(1)

    @cached_property
    def rows(self) -> Tensor:
        """How many whole rows those are worth."""
        return (self.totals**2 / self._weights.square().sum(1)).nan_to_num(posinf=0)

    def _means(self, values: Tensor) -> Tensor:
        """Give each group's mean of (tasks, values, rows), or 0, as (values, tasks, sets, groups)."""
        sums = (values @ self._weights.flatten(2)).unflatten(2, self.totals.shape[1:])
        return sums.transpose(0, 1) / self.totals.clamp(min=1e-300)

    def pooled(self, values: Tensor) -> Tensor:
        """Give the mean over all rows, from each task's own mean along the last axis."""
        return values @ self.sizes / self.sizes.sum()

    @abstractmethod
    def final(self, multipliers: Tensor) -> Tensor:
        """Give the corrected logits, under multipliers of (tasks or 1, constraints)."""

    def thresholds(self, multipliers: Tensor) -> Tensor:
        """Give (tasks, candidates)."""
        return self.logits.new_zeros(len(self.logits), len(multipliers))

    @abstractmethod
    def outcomes(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Give the groups' rates as (candidates, tasks, sets, groups), and what each task loses."""

    @abstractmethod
    def slopes(self, multipliers: Tensor, pooled: bool = False) -> tuple[Tensor, Tensor]:
        """Give the derivatives of the rates as (constraints, tasks, sets, groups), and each cost's curvature."""

    def _kernel_width(self, margins: Tensor, pooled: bool) -> Tensor:
        """Give Silverman's, which picks out the rows near a threshold, from margins of (tasks, rows, ...).

        It is each task's own, or that of the ``pooled`` rows.
        """
        mask, over = self.mask.unsqueeze(2), (0, 1) if pooled else (1,)
        count = mask.sum(over, keepdim=True).clamp(min=1).double()
        deviations = (margins - (margins * mask).sum(over, keepdim=True) / count) * mask
        variance = (deviations.square().sum(over, keepdim=True) / count).mean(2, keepdim=True)
        return (0.6 * variance.sqrt() * count**-0.2).clamp(min=1e-3)
