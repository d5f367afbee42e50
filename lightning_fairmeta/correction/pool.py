"""The multipliers that serve many tasks at once, from which each new task starts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.correction.rule import thresholded
from lightning_fairmeta.correction.solver import Gaps, accuracy_cost, search_multipliers, solve_multipliers

# With few tasks the estimate can be 0, and a new task's own rows would then never count.
_LEAST_SPREAD = 0.025
# How much of the mean gap stays, for each unit of scatter between tasks that their own rows cannot correct.
_SLACK = 3.0
_MUCH_ACCURACY = 0.02
# A new task's gap scatters by this much more than those of the tasks to which the rule was fitted.
_UNSEEN = 0.05
# For equalized odds: the gap that a multiplier of 1 must save.
_PRICE_OF_SIZE = 0.005


def aim_inside(limit: float, deviations: Tensor) -> Tensor:
    """Aim inside a limit by the gap's uncertainty: aiming at it would miss half the time."""
    return (limit - deviations).clamp(min=0)


class TradeOff(NamedTuple):
    """The largest of some tasks' mean gaps, less two standard errors, and the accuracy paid for narrowing it.

    Attributes:
        rates: Each task's rate of positive decisions, and of positive labels.
    """

    open_gap: float = 0.0
    accuracy_cost: float = 0.0
    rates: tuple[Tensor, ...] = ()


class TaskPool:
    """The rows of some tasks, with their logits and pressures."""

    def __init__(self, logits: Sequence[Tensor], pressures: Sequence[Tensor], gaps: Sequence[Gaps]) -> None:
        self.logits, self.pressures = torch.cat(list(logits)), torch.cat(list(pressures))
        self.weights = torch.cat([task.weights() for task in gaps]).to(self.logits.dtype)
        self.tasks = torch.arange(len(gaps)).repeat_interleave(torch.tensor(list(map(len, logits))))
        variances = [task.variances(scores > 0) for task, scores in zip(gaps, logits, strict=True)]
        self.variances = torch.stack(variances).to(self.logits)

    def _gaps(self, multipliers: Tensor) -> Tensor:
        """Give (tasks, constraints)."""
        decisions = thresholded(self.logits, self.pressures, multipliers) > 0
        return torch.zeros_like(self.variances).index_add_(0, self.tasks, self.weights * decisions.unsqueeze(1))

    def _trust(self, spreads: Tensor | float, power: int = 1) -> Tensor:
        """Weigh each task's gap by its precision; the weights of a constraint add up to 1."""
        trust = (spreads**2 + self.variances) ** -power
        return (trust / trust.sum(0)).nan_to_num()

    def _spreads(self, multipliers: Tensor) -> Tensor:
        """Estimate the root mean square of the tasks' true gaps."""
        squares = (self._gaps(multipliers) ** 2 - self.variances).nan_to_num(neginf=0)
        spreads = torch.full_like(multipliers, 2 * _LEAST_SPREAD)
        for _ in range(10):
            spreads = (self._trust(spreads, power=2) * squares).sum(0).clamp(min=_LEAST_SPREAD**2).sqrt()
        return spreads

    def _close_mean_gap(self, spreads: Tensor, limits: Tensor, start: Tensor) -> Tensor:
        weights = self.weights * self._trust(spreads)[self.tasks]
        return solve_multipliers(self.logits, self.pressures, weights, limits, start)

    def solve(self, limit: float, columns: int) -> tuple[Tensor, Tensor]:
        """Give the multipliers, and how far a new task's true gap scatters under them.

        ``columns`` is the number of constraints for each set of labels.
        """
        zeros = self.logits.new_zeros(self.weights.shape[1])
        closing = self._close_mean_gap(zeros + 2 * _LEAST_SPREAD, zeros, zeros)
        spreads = self._spreads(closing)
        multipliers = self._close_mean_gap(spreads, aim_inside(limit, spreads), closing)
        if len(zeros) == 1:
            multipliers = self._eased(multipliers, spreads, limit)
        elif len(zeros) > columns:
            multipliers = self._search(multipliers, limit, columns)
            spreads = self._spreads(multipliers)
        # Among several groups the errors of their corrections add up in the gap, so each is trusted less.
        return multipliers, (spreads**2 + (_UNSEEN / len(zeros)) ** 2).sqrt()

    def _cost(self, multipliers: Tensor) -> float:
        return accuracy_cost(self.logits, thresholded(self.logits, self.pressures, multipliers) > 0)

    def trade_off(self, multipliers: Tensor, spreads: Tensor, targets: Tensor) -> TradeOff:
        """Say what some multipliers do on these tasks."""
        means = (self._trust(spreads) * self._gaps(multipliers)).sum(0)
        errors = (spreads**2 + self.variances).reciprocal().sum(0).rsqrt()
        decisions = thresholded(self.logits, self.pressures, multipliers) > 0
        rates = tuple(self.tasks.bincount(rows.double()) / self.tasks.bincount() for rows in (decisions, targets))
        return TradeOff(float((means.abs() - 2 * errors).max()), self._cost(multipliers), rates)

    def _eased(self, multipliers: Tensor, spreads: Tensor, limit: float) -> Tensor:
        """Leave part of the mean gap where thin tasks scatter widely, if that saves much accuracy.

        No multiplier serves all such tasks. Closing the last of their mean gap reverses it at about as many of them
        as it helps.
        """
        uncorrected = (self.variances / (self.variances + spreads**2)).nanmedian(0).values.nan_to_num()
        limits = aim_inside(limit, spreads).maximum(_SLACK * (spreads - _LEAST_SPREAD) * uncorrected)
        eased = self._close_mean_gap(spreads, limits, multipliers)
        return eased if self._cost(multipliers) - self._cost(eased) > _MUCH_ACCURACY else multipliers

    def _search(self, proposal: Tensor, limit: float, columns: int) -> Tensor:
        """Lower the tasks' own largest gaps directly, by small steps from 0. A proposal must do far better to count."""
        measurable = self.variances.isfinite().any(1)

        def beyond(multipliers: Tensor) -> Tensor:
            return (self._gaps(multipliers)[measurable].abs().amax(1) - limit).clamp(min=0)

        def excess(multipliers: Tensor) -> float:
            return float(beyond(multipliers).mean().nan_to_num() + _PRICE_OF_SIZE * multipliers.abs().mean())

        best = search_multipliers(excess, torch.zeros_like(proposal), columns)
        best = proposal if excess(proposal) < 0.6 * excess(best) else best
        # A gain that few noisy tasks show is partly chance, and a step too far reverses the gap.
        gains = beyond(torch.zeros_like(best)) - beyond(best)
        doubt = 4 * gains.var(correction=0) / (len(gains) * gains.mean() ** 2)
        return best * (1 - doubt.nan_to_num()).clamp(min=0.5)
