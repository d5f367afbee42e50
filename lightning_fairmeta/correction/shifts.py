"""The ways in which a task differs from the pooled tasks, each as a case of the model in `variation`."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.correction.variation import PooledMean, Spread, shrink

# A step moves a logit by at most 1, and a shift of 20 is beyond any probability that matters.
_NEWTON_STEPS = 20
_NEWTON_TOLERANCE = 1e-3
LEAST_VARIANCE = 1e-6
"""The floor that keeps a constant or a perfect prediction from dividing by 0."""


class Counted(NamedTuple):
    """A model's logits for some rows, (..., rows, categories), and how many of each category each row stands for."""

    logits: Tensor
    counts: Tensor

    def measured(self) -> tuple[Tensor, Tensor]:
        """Return each category's shift by one step of Newton's method, and the effective rows behind it."""
        probabilities = self.logits.softmax(-1)
        expected = self.counts.sum(-1, keepdim=True) * probabilities
        totals = expected.sum(-2)
        information = (expected * (1 - probabilities)).sum(-2)
        rows = (information / (1 - totals / totals.sum(-1, keepdim=True))).nan_to_num(posinf=0)
        return ((self.counts.sum(-2) - totals) / rows).nan_to_num(posinf=0, neginf=0), rows


class Shift(Spread):
    """The prior of the offset that a task adds to a model's logits."""

    def learn(self, tasks: Counted) -> None:
        self.fit(*tasks.measured())

    def estimate(self, tasks: Counted) -> Tensor:
        """Return the posterior mode of each task's shift of each category's logit, by Newton's method."""
        variance = self.variance(*tasks.measured())
        sizes = tasks.counts.sum(-1, keepdim=True)
        observed = tasks.counts.sum(-2)
        shift = torch.zeros_like(observed)
        moving = torch.ones_like(observed[..., :1])
        for _ in range(_NEWTON_STEPS):
            probabilities = (tasks.logits + shift.unsqueeze(-2)).softmax(-1)
            expected = sizes * probabilities
            totals = expected.sum(-2)
            hessian = (totals + 1 / variance).diag_embed() - expected.mT @ probabilities
            step = torch.linalg.solve(hessian, observed - totals - shift / variance) * moving
            length = step.abs().amax(-1, keepdim=True)
            # Far from the mode a whole step overshoots.
            shift = shift + step / length.clamp(min=1)
            # Each task stops for itself, so that the others in its batch have no effect on it.
            moving = length >= _NEWTON_TOLERANCE
            if not moving.any():
                break
        return shift

    def p_value_of(self, tasks: Counted) -> Tensor:
        return self.p_value(*tasks.measured())


class Shares(Shift):
    """The prior of how a task's rows divide among some categories. The methods take counts of (..., categories).

    Attributes:
        usual: The shares at a task without rows.
    """

    usual: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__(*shape[:-1])
        self.register_buffer("usual", torch.full(shape, 1 / shape[-1], dtype=torch.float64))

    def _counted(self, counts: Tensor) -> Counted:
        return Counted(self.usual.log().unsqueeze(-2), counts.unsqueeze(-2))

    def learn_counts(self, counts: Tensor) -> None:
        """Learn the prior from counts with a leading axis of tasks."""
        # Half a row for each category keeps every share above 0.
        totals = counts.sum(0) + 0.5
        self.usual = totals / totals.sum(-1, keepdim=True)
        self.learn(self._counted(counts))

    def estimate_shares(self, counts: Tensor) -> Tensor:
        """Return the shares at the posterior mode."""
        return (self.usual.log() + self.estimate(self._counted(counts))).softmax(-1)

    def p_value_of_counts(self, counts: Tensor) -> Tensor:
        return self.p_value_of(self._counted(counts))

    def prior_rows(self, counts: Tensor) -> Tensor:
        """Return how many of a task's own rows the usual share of one of two categories is worth there."""
        logit_variance = 2 * self.variance(*self._counted(counts).measured())[..., 0]
        return 1 / (logit_variance * self.usual.prod(-1))


class Rates(Spread):
    """The prior of the differences between some categories' rates of an event, whatever their level at a task is.

    The methods take counts of (tasks, categories, without the event or with it).

    Attributes:
        usual: The differences at a task without rows.
    """

    usual: Tensor

    def __init__(self, categories: int) -> None:
        super().__init__(1)
        self.register_buffer("usual", torch.zeros(1, categories, dtype=torch.float64))

    @staticmethod
    def _measured(counts: Tensor) -> tuple[Tensor, Tensor]:
        # On the arcsine scale, the sampling variance of any rate is one over its rows.
        rows = counts.sum(-1).unsqueeze(-2)
        return 2 * (counts[..., None, :, 1] / rows).nan_to_num().sqrt().asin(), rows

    def learn_counts(self, counts: Tensor) -> None:
        measured, rows = self._measured(counts)
        self.usual = PooledMean.fit(measured, rows, self).of(measured)

    def p_value_of_counts(self, counts: Tensor) -> Tensor:
        measured, rows = self._measured(counts)
        return self.p_value(measured - self.usual, rows)


class Residuals(NamedTuple):
    """Labels minus predictions, as (tasks, rows), with 0 where the label is not ``known``."""

    values: Tensor
    known: Tensor


class MeanShift(Spread):
    """The prior of a task's mean residual, which is modelled as the difference between two categories.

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
        self.noise = tasks.values[tasks.known].square().mean().clamp(min=LEAST_VARIANCE)
        self.fit(*self._measured(tasks))

    def estimate(self, tasks: Residuals) -> Tensor:
        """Return the posterior mean of each task's shift."""
        measured, rows = self._measured(tasks)
        return shrink(measured, self.variance(measured, rows), rows).diff()[:, 0]

    def p_value_of(self, tasks: Residuals) -> Tensor:
        return self.p_value(*self._measured(tasks))
