"""The search for the multipliers with the least expected excess over the bound, plus the price of their accuracy.

A *contrast* is a group's rate of positive decisions, less the task's, in standard deviations of one decision. On that
scale its sampling variance is one over the group's rows, whatever share of the rows is selected.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.correction.belief import Belief

# Candidates close these shares of the contrasts. Those near 1 also close what the multipliers can hardly move.
_CLOSED = torch.cat([torch.linspace(0.1, 0.9, 9), 1 - torch.logspace(-1.5, -3, 3)]).double()
# Others go these parts of the straight way to the last of those, since few or tied scores move gaps in jumps.
_STRAIGHT = torch.tensor([0.2, 0.4, 0.6, 0.8, 1.5, 3.0], dtype=torch.float64)
# How far the candidates reach from the best so far, in each round.
_REACHES = (1.0, 1.0, 1.0, 0.3, 0.1)


class Response(NamedTuple):
    """How contrasts and accuracy depend on the multipliers, near some: the former linearly, the latter as a square.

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
        return self.contrasts + torch.inner(multipliers - self.multipliers, self.slopes)

    def cost_at(self, multipliers: Tensor) -> Tensor:
        return (multipliers @ self.curvature * multipliers).sum(-1)

    def path(self, shifts: Tensor | float = 0.0, closed: Tensor = _CLOSED) -> Tensor:
        """Give the multipliers that narrow the contrasts most for their cost, from 0 to those that close them.

        The result is (..., candidates, multipliers), where ``shifts`` of (..., sets, groups) add to the contrasts.
        """
        slopes = (self.slopes - self.slopes.mean(1, keepdim=True)).flatten(0, 1)
        pull = -(self.contrasts_at(torch.zeros_like(self.multipliers)) + shifts).flatten(-2) @ slopes
        fit, eye = slopes.T @ slopes, torch.eye(slopes.shape[1])
        # With more than two groups the pressures add up to 0, and the small ridge picks one of equal answers.
        cost = (self.curvature / self.curvature.trace()).nan_to_num() + 1e-6 * eye
        inverses = torch.linalg.inv(fit + (1 / closed - 1)[:, None, None] * fit.trace().clamp(min=1e-12) * cost)
        candidates = torch.inner(pull, inverses)
        return torch.cat([torch.zeros_like(candidates[..., :1, :]), candidates], dim=-2)


@dataclass(frozen=True)
class Problem:
    """What the search needs to know at some multipliers.

    Attributes:
        loss: Maps (candidates, multipliers) to what is to be least.
    """

    response: Response
    loss: Callable[[Tensor], Tensor]
    belief: Belief


def solve(problem_at: Callable[[Tensor], Problem], start: Tensor, largest: Tensor) -> Tensor:
    """Propose multipliers by the linear response, judge them by their real decisions, and go on from the best."""
    best, problem = start, None
    for reach in _REACHES:
        if problem is None or (reach == 1 and not problem.response.multipliers.equal(best)):
            problem = problem_at(best)
        path = problem.response.path().clamp(-largest, largest)
        moves = torch.cat([path - best, _STRAIGHT[:, None] * (path[-1] - best)])
        candidates = torch.cat([best[None], (best + reach * moves).clamp(-largest, largest)])
        best = candidates[problem.loss(candidates).argmin()]
    return best
