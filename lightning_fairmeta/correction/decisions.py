"""What some multipliers do to the decisions on the rows of each of several tasks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.correction.rule import apply_rule

# Silverman's factor of 1.06, over the standard deviation of the logistic kernel, which is 1.81.
_BANDWIDTH_FACTOR = 0.6
# Where all margins are equal, the rule of thumb gives 0.
_LEAST_BANDWIDTH = 1e-3


class RowsInUse(NamedTuple):
    """A period's rows as `Decisions` describes them. Each task's threshold is already taken from its logits."""

    logits: Tensor
    influences: Tensor
    members: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Decisions(ABC):
    """Rows to decide on, padded to (tasks, rows). Each type of label has a subclass.

    The methods take ``multipliers`` of (tasks or 1, constraints), or ``candidates`` with one more axis in front.

    Attributes:
        influences: (tasks, rows, constraints).
        gains: What is expected of each row's label, from which the cost of changing its decision follows.
        counted: (tasks, rows, sets of labels), how much each row counts toward its group's rate, from 0 to 1.
        members: (tasks, rows, groups), 1 for the row's group, and all 0 for a row that counts toward no rate.
        mask: False for padding.
    """

    logits: Tensor
    influences: Tensor
    gains: Tensor
    counted: Tensor
    members: Tensor
    mask: Tensor

    @cached_property
    def sizes(self) -> Tensor:
        return self.mask.sum(1).double()

    @cached_property
    def _weights(self) -> Tensor:
        return self.counted.unsqueeze(3) * self.members.unsqueeze(2)

    @cached_property
    def totals(self) -> Tensor:
        """The rows that count toward each rate, as (tasks, sets, groups)."""
        return self._weights.sum(1)

    @cached_property
    def rows(self) -> Tensor:
        """The effective number of those rows, by Kish's formula."""
        return (self.totals**2 / self._weights.square().sum(1)).nan_to_num(posinf=0)

    def _group_means(self, values: Tensor) -> Tensor:
        """Return the means of values of (n, tasks, rows), as (n, tasks, sets, groups). They are 0 without rows."""
        sums = (values.transpose(0, 1) @ self._weights.flatten(2)).unflatten(2, self.totals.shape[1:])
        return sums.transpose(0, 1) / self.totals.clamp(min=1e-300)

    def _task_means(self, values: Tensor) -> Tensor:
        """Return the means of values of (..., tasks, rows) over each task's rows."""
        return (values * self.mask).sum(-1) / self.sizes.clamp(min=1)

    def _mean_row(self, values: Tensor, pooled: bool) -> Tensor:
        """Return the mean of values of (tasks, rows, n) over each task's rows or over all, and keep the axes."""
        mask = self.mask.unsqueeze(2)
        axes = (0, 1) if pooled else (1,)
        return (values * mask).sum(axes, keepdim=True) / mask.sum(axes, keepdim=True).clamp(min=1)

    @cached_property
    def tied_shares(self) -> Tensor:
        """The share of each task's rows that repeat another's logits and influences."""
        rows = torch.cat([self.logits.reshape(*self.mask.shape, -1), self.influences], dim=2)
        # Sums with unequal weights tell unequal rows apart.
        sums = (rows * torch.arange(2, rows.shape[2] + 2).sqrt()).sum(2).where(self.mask, torch.nan)
        return torch.from_numpy(np.diff(np.sort(sums.numpy())) == 0).sum(1) / self.sizes.clamp(min=1)

    def pooled(self, task_means: Tensor) -> Tensor:
        """Return the mean over all rows, from each task's mean along the last axis."""
        return task_means @ self.sizes / self.sizes.sum()

    def thresholds(self, multipliers: Tensor) -> Tensor:
        """Return each task's threshold under some multipliers or candidates."""
        return self.logits.new_zeros(*multipliers.shape[:-2], len(self.logits))

    def final(self, multipliers: Tensor) -> Tensor:
        """Return the corrected logits under some multipliers or candidates."""
        return apply_rule(self.logits, self.influences, multipliers, self.thresholds(multipliers))

    @abstractmethod
    def outcomes(self, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the groups' rates as (candidates, tasks, sets, groups), and the accuracy that each task loses."""

    def outcomes_of(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `outcomes` of a single candidate."""
        rates, costs = self.outcomes(multipliers[None])
        return rates[0], costs[0]

    @abstractmethod
    def advantages(self, multipliers: Tensor, pooled: bool = False) -> Tensor:
        """Return what each row's decision gains over the best constant one, as (tasks, rows).

        Args:
            pooled: That constant is one for all tasks, and not each task's own.
        """

    @abstractmethod
    def slopes(self, multipliers: Tensor, pooled: bool = False) -> tuple[Tensor, Tensor]:
        """Return the derivatives of the rates as (constraints, tasks, sets, groups), and each cost's curvature.

        Args:
            pooled: Smooth the decisions with the bandwidth of all rows together, and not with each task's.
        """

    def moved_by(self, added: Tensor, multipliers: Tensor) -> Tensor:
        """Return how far a part of the logits has moved the rates, as (tasks, sets, groups).

        The slope halfway along that move is much less noisy than a count of the decisions that it changed.
        """
        halfway = apply_rule(self.logits - added / 2, self.influences, multipliers, added.new_zeros(len(added)))
        by_output = added.reshape(*self.mask.shape, -1)
        along = replace(self, logits=halfway, influences=-by_output)
        slopes, _ = along.slopes(added.new_zeros(1, by_output.shape[2]))
        return slopes.sum(0)

    def _bandwidth(self, margins: Tensor, pooled: bool) -> Tensor:
        """Return the width of a kernel around the threshold by Silverman's rule, from margins of (tasks, rows, n)."""
        count = (self.sizes.sum() if pooled else self.sizes.view(-1, 1, 1)).clamp(min=1)
        deviations = margins - self._mean_row(margins, pooled)
        variance = self._mean_row(deviations.square(), pooled).mean(2, keepdim=True)
        return (_BANDWIDTH_FACTOR * variance.sqrt() * count**-0.2).clamp(min=_LEAST_BANDWIDTH)
