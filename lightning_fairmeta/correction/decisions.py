"""What some multipliers do on the rows of one task or of several."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Decisions:
    """Rows to decide on, task after task. ``multipliers`` are of (candidates, constraints).

    Attributes:
        pressures: (rows, constraints).
        gains: What selecting each row is expected to add to the accuracy.
        counted: (rows, sets of labels), how much each row counts toward its group's rate, from 0 to 1.
        sizes: The number of each task's rows.
        threshold: Of the logits.
        capacity: Where given, each task's threshold moves by the share ``trust`` to that which selects so many.
    """

    logits: Tensor
    pressures: Tensor
    gains: Tensor
    counted: Tensor
    groups: Tensor
    num_groups: int
    sizes: list[int]
    threshold: float
    capacity: float | None = None
    trust: float = 1.0

    @classmethod
    def joined(cls, tasks: Sequence["Decisions"]) -> "Decisions":
        names = ("logits", "pressures", "gains", "counted", "groups")
        rows = {name: torch.cat([getattr(task, name) for task in tasks]) for name in names}
        return replace(tasks[0], **rows, sizes=[size for task in tasks for size in task.sizes])  # type: ignore[arg-type]

    @cached_property
    def _tasks(self) -> Tensor:
        return torch.arange(len(self.sizes)).repeat_interleave(torch.tensor(self.sizes))

    def _sums(self, values: Tensor) -> Tensor:
        """Add up (rows, sets, values), as (values, tasks, sets, groups)."""
        sums = values.new_zeros(len(self.sizes) * self.num_groups, *values.shape[1:])
        sums.index_add_(0, self._tasks * self.num_groups + self.groups, values)
        return sums.unflatten(0, (-1, self.num_groups)).permute(3, 0, 2, 1)

    @cached_property
    def totals(self) -> Tensor:
        """The rows that count, as (tasks, sets, groups)."""
        return self._sums(self.counted.unsqueeze(2))[0]

    @cached_property
    def rows(self) -> Tensor:
        """How many whole rows those are worth."""
        return (self.totals**2 / self._sums(self.counted.unsqueeze(2) ** 2)[0]).nan_to_num(posinf=0)

    def _means(self, values: Tensor) -> Tensor:
        """Give each group's mean of (rows, values), or 0."""
        return self._sums(self.counted.unsqueeze(2) * values.unsqueeze(1)) / self.totals.clamp(min=1e-300)

    def _scores(self, multipliers: Tensor) -> Tensor:
        return self.logits.unsqueeze(1) - self.pressures @ multipliers.T

    def thresholds(self, multipliers: Tensor) -> Tensor:
        """Give (tasks, candidates)."""
        usual = self.logits.new_full((len(self.sizes), len(multipliers)), self.threshold)
        if self.capacity is None or not len(self.logits):
            return usual
        own = [cut(scores, self.capacity) for scores in self._scores(multipliers).split(self.sizes)]
        return usual.lerp(torch.stack(own), self.trust)

    def margins(self, multipliers: Tensor) -> Tensor:
        """Give (rows, candidates), above 0 where a row is selected."""
        thresholds = self.threshold if self.capacity is None else self.thresholds(multipliers)[self._tasks]
        return self._scores(multipliers) - thresholds

    @cached_property
    def _best_gain(self) -> Tensor:
        return self.gains @ (self.margins(self.logits.new_zeros(1, self.pressures.shape[1])) > 0).double()

    def outcomes(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Give the groups' rates as (candidates, tasks, sets, groups), and the accuracy that each candidate loses."""
        selected = (self.margins(multipliers) > 0).double()
        return self._means(selected), (self._best_gain - self.gains @ selected) / max(len(selected), 1)

    def slopes(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Give the derivatives of the rates as (constraints, tasks, sets, groups), and the curvature of the cost.

        Both depend on the rows near the threshold, which a kernel of Silverman's width picks out.
        """
        margins, pressures = self.margins(multipliers[None]), self.pressures
        width = (0.6 * margins.std(correction=0) * len(margins) ** -0.2).clamp(min=1e-3) if len(margins) else 1.0
        density = (margins / width).sigmoid() * (-margins / width).sigmoid() / width
        if self.capacity is not None:
            # The threshold follows the mean of those rows.
            sums = pressures.new_zeros(len(self.sizes), pressures.shape[1] + 1)
            sums.index_add_(0, self._tasks, torch.cat([density * pressures, density], dim=1))
            pressures = pressures - self.trust * (sums[:, :-1] / sums[:, -1:]).nan_to_num()[self._tasks]
        return -self._means(density * pressures), (density * pressures).T @ pressures / (4 * max(len(margins), 1))


def cut(scores: Tensor, share: float) -> Tensor:
    """Give, for each column, a threshold that at most a share of the rows pass, midway between two rows."""
    last_out = scores.kthvalue(len(scores) - min(round(share * len(scores)), len(scores) - 1), dim=0).values
    first_in = torch.where(scores > last_out, scores, torch.inf).amin(0)
    return last_out + (first_in - last_out).nan_to_num(posinf=1e-3) / 2
