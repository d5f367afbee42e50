"""The search for the multipliers with the least expected excess over the bound, plus the price of their accuracy.

A *contrast* is a group's rate of positive decisions, less the task's, in standard deviations of one decision. On that
scale its sampling variance is one over the group's rows, whatever share of the rows is selected.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.correction.aim import PRICE_OF_ACCURACY, Aim
from lightning_fairmeta.correction.belief import Belief

# Candidates close these shares of the contrasts. Those near 1 also close what the multipliers can hardly move.
_CLOSED = torch.cat([torch.linspace(0.1, 0.9, 9), 1 - torch.logspace(-1.5, -3, 3)]).double()
# Others go these parts of the straight way to the last of those, since few or tied scores move gaps in jumps.
_STRAIGHT = torch.tensor([0.2, 0.4, 0.6, 0.8, 1.5, 3.0], dtype=torch.float64)
# How far the candidates reach from the best so far, in each round.
_REACHES = (1.0, 1.0, 1.0, 0.3, 0.1)
_RATES_AT_ONCE = 2**18


class Response(NamedTuple):
    """How contrasts and accuracy depend on the multipliers, near some: the former linearly, the latter as a square.

    Each may have a leading axis of tasks. Candidates for the multipliers come before that.

    Attributes:
        contrasts: (sets of labels, groups), at ``multipliers``.
        slopes: (sets of labels, groups, multipliers).
        curvature: Multipliers m lose ``m @ curvature @ m`` of accuracy.
    """

    multipliers: Tensor
    contrasts: Tensor
    slopes: Tensor
    curvature: Tensor

    def contrasts_at(self, multipliers: Tensor) -> Tensor:
        return self.contrasts + torch.einsum("...k,...sgk->...sg", multipliers - self.multipliers, self.slopes)

    def cost_at(self, multipliers: Tensor) -> Tensor:
        return (torch.einsum("...k,...kl->...l", multipliers, self.curvature) * multipliers).sum(-1)

    def path(self, shifts: Tensor | float = 0.0, closed: Tensor = _CLOSED) -> Tensor:
        """Give the multipliers that narrow the contrasts most for their cost, from 0 to those that close them.

        The result is (candidates, ..., multipliers), where ``shifts`` of (..., sets, groups) add to the contrasts.
        """
        slopes = (self.slopes - self.slopes.mean(-2, keepdim=True)).flatten(-3, -2)
        uncorrected = (self.contrasts_at(torch.zeros_like(self.multipliers)) + shifts).flatten(-2)
        pull, fit = -torch.einsum("...c,...ck->...k", uncorrected, slopes), slopes.mT @ slopes
        # With more than two groups the pressures add up to 0, and the small ridge picks one of equal answers.
        cost = (self.curvature / _trace(self.curvature)).nan_to_num() + 1e-6 * torch.eye(slopes.shape[-1])
        prices = (1 / closed - 1).view(-1, *[1] * (pull.ndim + 1))
        inverses = torch.linalg.inv(fit + prices * _trace(fit).clamp(min=1e-12) * cost)
        candidates = torch.einsum("...kl,...l->...k", inverses, pull)
        return torch.cat([torch.zeros_like(candidates[:1]), candidates])


def _trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]


@dataclass(frozen=True)
class Problem:
    """What the search needs to know at some multipliers.

    Attributes:
        outcomes: Maps (candidates, ..., multipliers) to their expected contrasts, and the accuracy that they lose.
    """

    aim: Aim
    response: Response
    belief: Belief
    outcomes: Callable[[Tensor], tuple[Tensor, Tensor]]

    @cached_property
    def _errors(self) -> Tensor:
        errors = self.belief.rates(self.belief.errors()) - self.belief.levels[..., None]
        return errors.movedim(0, -1).contiguous().movedim(-1, -3)

    def loss(self, candidates: Tensor) -> Tensor:
        """Give what is to be least."""
        contrasts, costs = self.outcomes(candidates)
        # A few candidates at a time stay in the processor's cache.
        expected = self.belief.rates(contrasts).unsqueeze(-3).split(max(1, _RATES_AT_ONCE // self._errors.numel()))
        return (
            torch.cat([self.aim.loss(self._errors + rates).mean(-1) for rates in expected]) + PRICE_OF_ACCURACY * costs
        )


def solve(problem_at: Callable[[Tensor], Problem], start: Tensor, largest: Tensor) -> Tensor:
    """Propose multipliers by the linear response, judge them by their real decisions, and go on from the best."""
    best, problem = start, None
    for reach in _REACHES:
        if problem is None or (reach == 1 and not problem.response.multipliers.equal(best)):
            problem = problem_at(best)
        path = problem.response.path().clamp(-largest, largest)
        moves = torch.cat([path - best, _STRAIGHT.view(-1, *[1] * best.ndim) * (path[-1] - best)])
        candidates = torch.cat([best[None], (best + reach * moves).clamp(-largest, largest)])
        best = candidates.take_along_dim(problem.loss(candidates).argmin(0)[None, ..., None], 0)[0]
    return best
