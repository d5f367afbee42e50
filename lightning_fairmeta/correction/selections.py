"""What some multipliers do to decisions of yes or no."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_fairmeta.correction.decisions import Decisions


@dataclass(frozen=True)
class Selections(Decisions):
    """``gains`` are what selecting each row is expected to add to the accuracy.

    Attributes:
        threshold: Of the logits.
        capacity: Where given, each task's threshold moves by its share ``trust`` to that which selects so many.
    """

    threshold: float
    capacity: float | None = None
    trust: Tensor | float = 1.0

    def as_one(self) -> "Selections":
        """Pool the tasks."""
        names = ("logits", "pressures", "gains", "counted", "members")
        return replace(self, **{name: getattr(self, name).flatten(0, 1)[None] for name in names})

    def _scores(self, multipliers: Tensor) -> Tensor:
        each = multipliers.transpose(0, 1).expand(len(self.logits), -1, -1)
        return torch.baddbmm(self.logits.unsqueeze(1), each, self.pressures.mT, alpha=-1)

    def thresholds(self, multipliers: Tensor) -> Tensor:
        usual = self.logits.new_full((len(self.logits), len(multipliers)), self.threshold)
        if self.capacity is None:
            return usual
        own = cut(self._scores(multipliers), self.mask.unsqueeze(1), self.capacity)
        return torch.where(own.isfinite(), usual.lerp(own, torch.as_tensor(self.trust).to(own).view(-1, 1)), usual)

    def margins(self, multipliers: Tensor) -> Tensor:
        """Give (tasks, candidates, rows), above 0 where a row is selected."""
        return self._scores(multipliers).sub_(self.thresholds(multipliers).unsqueeze(2))

    def final(self, multipliers: Tensor) -> Tensor:
        return self.margins(multipliers[None])[:, 0]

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
        selected = self.margins(multipliers).gt_(0)
        return self._means(selected), self._best_gain - self._gain(selected)

    def slopes(self, multipliers: Tensor, pooled: bool = False) -> tuple[Tensor, Tensor]:
        margins, mask, pressures = self.margins(multipliers[None]).mT, self.mask.unsqueeze(2), self.pressures
        width = self._kernel_width(margins, pooled)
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
