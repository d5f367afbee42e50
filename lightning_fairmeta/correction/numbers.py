"""The correction of a predicted number, in standard deviations of the labels.

The solver works on rates. A group's *rate* here is one half, plus its mean prediction less the task's. Rates then
differ as the means do, and a row is worth as many decisions at a rate of one half as have the same noise.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.prior import Correction, Shifted
from lightning_fairmeta.correction.tasks import Tasks
from lightning_fairmeta.correction.variation import Spread, shrink

# A variance from a few rows may be near 0, so that of the earlier tasks counts as so many more.
_USUAL_ROWS = 10
_LEAST_VARIANCE = 1e-6


class Residuals(NamedTuple):
    """Labels less predictions, as (tasks, rows), with 0 where the label is not ``known``."""

    values: Tensor
    known: Tensor


class MeanShift(Spread):
    """The spread of the mean residual between tasks. It is the difference between two categories of `variation`.

    Attributes:
        noise: The variance of one residual.
    """

    noise: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("noise", torch.ones(()))

    def _measured(self, tasks: Residuals) -> tuple[Tensor, Tensor]:
        sizes = tasks.known.sum(1, keepdim=True)
        means = tasks.values.sum(1, keepdim=True) / sizes.clamp(min=1)
        return torch.cat([-means, means], dim=1) / 2, (2 * sizes / self.noise).expand(-1, 2)

    def learn(self, tasks: Residuals) -> None:
        self.noise = tasks.values[tasks.known].square().mean().clamp(min=_LEAST_VARIANCE)
        self.fit(*self._measured(tasks))

    def at(self, tasks: Residuals) -> Tensor:
        measured, rows = self._measured(tasks)
        return shrink(measured, self.variance(measured, rows), rows).diff()[:, 0]

    def chance_of(self, tasks: Residuals) -> Tensor:
        return self.chance_of_more(*self._measured(tasks))


@dataclass(frozen=True)
class Amounts(Decisions):
    """``gains`` are the expected residuals, and ``variances`` those of each task's predictions."""

    variances: Tensor

    @cached_property
    def rows(self) -> Tensor:
        return self.totals / (4 * self.variances.view(-1, 1, 1))

    def _task_means(self, values: Tensor) -> Tensor:
        return (values * self.mask.unsqueeze(1)).sum(2).T / self.sizes.clamp(min=1)

    def _deviations(self, values: Tensor) -> Tensor:
        return (self._means(values) - self._task_means(values)[..., None, None]) * (self.totals > 0)

    def _pushes(self, multipliers: Tensor) -> Tensor:
        return multipliers.transpose(0, 1) @ self.pressures.mT

    def final(self, multipliers: Tensor) -> Tensor:
        return self.logits - self._pushes(multipliers[None])[:, 0]

    def outcomes(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        pushes = self._pushes(multipliers)
        costs = self._task_means(pushes * (pushes + 2 * self.gains.unsqueeze(1)))
        return 0.5 + self._deviations(self.logits.unsqueeze(1) - pushes), costs

    def slopes(self, multipliers: Tensor, pooled: bool = False) -> tuple[Tensor, Tensor]:
        pressures = self.pressures * self.mask.unsqueeze(2)
        return -self._deviations(pressures.mT), pressures.mT @ pressures / self.sizes.clamp(min=1).view(-1, 1, 1)


class NumberCorrection(Correction):
    """Brings the groups' mean predictions together, at the least cost in squared error.

    Attributes:
        variance: That of the predictions within an earlier task.
    """

    variance: Tensor

    def _add_parts(self) -> None:
        self.label_shift = MeanShift()
        self.register_buffer("variance", torch.ones(()))

    def _labels(self, tasks: Tasks, known: Tensor) -> Residuals:
        return Residuals((tasks.targets - tasks.logits).where(known, 0), known)

    def _squares(self, shifted: Shifted) -> tuple[Tensor, Tensor]:
        sizes = shifted.tasks.mask.sum(1)
        spreads = torch.from_numpy(self.label_type.variety_of(shifted.logits, shifted.tasks.mask))
        return spreads.nan_to_num() ** 2 * sizes, sizes

    def _before_gaps(self, shifted: Shifted, balanced_support: bool) -> None:
        squares, sizes = self._squares(shifted)
        self.variance = (squares.sum() / sizes.sum()).clamp(min=_LEAST_VARIANCE)

    def _to_decide(self, shifted: Shifted, pressures: Tensor, known: Tensor) -> Amounts:
        (squares, sizes), logits = self._squares(shifted), shifted.logits
        variances = (squares + _USUAL_ROWS * self.variance) / (sizes + _USUAL_ROWS)
        counted = torch.ones_like(logits).unsqueeze(-1)
        return Amounts(logits, pressures, torch.zeros_like(logits), counted, shifted.tasks.members, variances)

    def _with_labels(self, pool: Amounts, tasks: Tasks) -> Amounts:
        return replace(pool, gains=(tasks.targets - pool.logits).where(tasks.mask, 0))

    def _expected_variety(self, shifted: Shifted) -> Tensor:
        squares, sizes = self._squares(shifted)
        return (squares / sizes + self.label_shift.noise).sqrt()
