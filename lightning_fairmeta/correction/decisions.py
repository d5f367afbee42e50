"""What some multipliers do on the rows of each of several tasks."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Decisions:
    """Rows to decide on, padded to (tasks, rows). ``multipliers`` are of (candidates, tasks or 1, constraints).

    Attributes:
        pressures: (tasks, rows, constraints).
        gains: What selecting each row is expected to add to the accuracy.
        counted: (tasks, rows, sets of labels), how much each row counts toward its group's rate, from 0 to 1.
        members: (tasks, rows, groups), 1 for the row's group, and all 0 for padding.
        threshold: Of the logits.
        capacity: Where given, each task's threshold moves by its share ``trust`` to that which selects so many.
    """

    logits: Tensor
    pressures: Tensor
    gains: Tensor
    counted: Tensor
    members: Tensor
    threshold: float
    capacity: float | None = None
    trust: Tensor | float = 1.0

    def as_one(self) -> "Decisions":
        """Pool the tasks."""
        names = ("logits", "pressures", "gains", "counted", "members")
        return replace(self, **{name: getattr(self, name).flatten(0, 1)[None] for name in names})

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

    def _scores(self, multipliers: Tensor) -> Tensor:
        each = multipliers.transpose(0, 1).expand(len(self.logits), -1, -1)
        return torch.baddbmm(self.logits.unsqueeze(1), each, self.pressures.mT, alpha=-1)

    def thresholds(self, multipliers: Tensor) -> Tensor:
        """Give (tasks, candidates)."""
        usual = self.logits.new_full((len(self.logits), len(multipliers)), self.threshold)
        if self.capacity is None:
            return usual
        own = cut(self._scores(multipliers), self.mask.unsqueeze(1), self.capacity)
        return torch.where(own.isfinite(), usual.lerp(own, torch.as_tensor(self.trust).to(own).view(-1, 1)), usual)

    def margins(self, multipliers: Tensor) -> Tensor:
        """Give (tasks, candidates, rows), above 0 where a row is selected."""
        return self._scores(multipliers).sub_(self.thresholds(multipliers).unsqueeze(2))

    def selected(self, multipliers: Tensor) -> Tensor:
        """Count the rows of (tasks, groups, decision), under multipliers of (tasks or 1, constraints)."""
        chosen = (self.margins(multipliers[None]).gt_(0) @ self.members)[:, 0]
        return torch.stack([self.members.sum(1) - chosen, chosen], dim=-1)

    def _gain(self, selected: Tensor) -> Tensor:
        return (selected @ (self.gains * self.mask).unsqueeze(2))[..., 0].T / self.sizes.clamp(min=1)

    @cached_property
    def _best_gain(self) -> Tensor:
        return self._gain(self.margins(self.logits.new_zeros(1, 1, self.pressures.shape[2])).gt_(0))

    def outcomes(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Give the groups' rates as (candidates, tasks, sets, groups), and the accuracy that each task loses."""
        selected = self.margins(multipliers).gt_(0)
        return self._means(selected), self._best_gain - self._gain(selected)

    def pooled(self, values: Tensor) -> Tensor:
        """Give the mean over all rows, from each task's own mean along the last axis."""
        return values @ self.sizes / self.sizes.sum()

    def slopes(self, multipliers: Tensor, pooled: bool = False) -> tuple[Tensor, Tensor]:
        """Give the derivatives of the rates as (constraints, tasks, sets, groups), and each cost's curvature.

        Both depend on the rows near the threshold, which a kernel of Silverman's width picks out. That width is each
        task's own, or that of the ``pooled`` rows.
        """
        margins, mask, pressures = self.margins(multipliers[None]).mT, self.mask.unsqueeze(2), self.pressures
        over = (0, 1) if pooled else (1,)
        count = mask.sum(over, keepdim=True).clamp(min=1).double()
        deviations = (margins - (margins * mask).sum(over, keepdim=True) / count) * mask
        width = (0.6 * (deviations.square().sum(over, keepdim=True) / count).sqrt() * count**-0.2).clamp(min=1e-3)
        density = (margins / width).sigmoid() * (-margins / width).sigmoid() / width * mask
        if self.capacity is not None:
            # The threshold follows the mean of those rows.
            mean = (density.mT @ pressures / density.sum(1, keepdim=True)).nan_to_num()
            pressures = pressures - torch.as_tensor(self.trust).view(-1, 1, 1) * mean
        near = (density * pressures).mT
        return -self._means(near), near @ pressures / (4 * self.sizes.clamp(min=1).view(-1, 1, 1))


def cut(scores: Tensor, mask: Tensor, share: float) -> Tensor:
    """Give a threshold along the last axis that at most a share of the unmasked rows pass, midway between two rows."""
    scores, sizes = scores.masked_fill(~mask, -torch.inf), mask.sum(-1, keepdim=True)
    passing = (share * sizes.double()).round().long().minimum(sizes - 1).clamp(min=0)
    last_out = scores.topk(int(passing.max()) + 1).values.take_along_dim(passing, -1)
    first_in = torch.where(scores > last_out, scores, torch.inf).amin(-1, keepdim=True)
    return (last_out + (first_in - last_out).nan_to_num(posinf=1e-3) / 2).squeeze(-1)
