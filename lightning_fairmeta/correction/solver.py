"""The search for the multipliers with the least expected excess over the bound, plus the price of their accuracy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.correction.aim import PRICE_OF_ACCURACY, Aim
from lightning_fairmeta.correction.posterior import DRAWS, Posterior

# Candidates close these shares of the contrasts. Those near 1 also close what the multipliers can hardly move.
_CLOSED_SHARES = torch.cat([torch.linspace(0.1, 0.9, 9), 1 - torch.logspace(-1.5, -3, 3)]).double()
# Others go these parts of the straight way to the last of those, since few or tied scores move gaps in jumps.
_LINE_STEPS = torch.tensor([0.2, 0.4, 0.6, 0.8, 1.5, 3.0], dtype=torch.float64)
# Three rounds at full length, each linearised anew, come near the optimum, and two shorter ones refine it.
_STEP_SIZES = (1.0, 1.0, 1.0, 0.3, 0.1)
# With a tenth of this, a small group's multiplier still drags the others to their limits.
_OWN_COST = 0.1
# A group's limit is so many times another's where it has about a third as many rows.
_UNEVEN_LIMITS = 2
# So many stay in the processor's cache.
_RATES_AT_ONCE = 2**18


class Response(NamedTuple):
    """A local model around some multipliers: the contrasts are linear in them, and the accuracy lost is quadratic.

    Each part may have a leading axis of tasks. An axis of candidates comes before that.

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

    def path(
        self, shifts: Tensor | float = 0.0, closed_shares: Tensor = _CLOSED_SHARES, own_cost: float = 0.0
    ) -> Tensor:
        """Return the ridge path: the multipliers that narrow the contrasts most for their cost, from 0 onward.

        The result is (candidates, ..., multipliers), where ``shifts`` of (..., sets, groups) add to the contrasts.
        The cost that each multiplier has on its own counts ``own_cost`` times more.
        """
        slopes = (self.slopes - self.slopes.mean(-2, keepdim=True)).flatten(-3, -2)
        uncorrected = (self.contrasts_at(torch.zeros_like(self.multipliers)) + shifts).flatten(-2)
        descent = -torch.einsum("...c,...ck->...k", uncorrected, slopes)
        gram = slopes.mT @ slopes
        # With more than two groups the influences add up to 0, and the small diagonal picks one of equal answers.
        penalty = (self.curvature / _trace(self.curvature)).nan_to_num() + 1e-6 * torch.eye(slopes.shape[-1])
        penalty = penalty + own_cost * penalty.diagonal(dim1=-2, dim2=-1).diag_embed()
        strengths = (1 / closed_shares - 1).view(-1, *[1] * (descent.ndim + 1))
        inverses = torch.linalg.inv(gram + strengths * _trace(gram).clamp(min=1e-12) * penalty)
        candidates = torch.einsum("...kl,...l->...k", inverses, descent)
        return torch.cat([torch.zeros_like(candidates[:1]), candidates])


def _trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]


@dataclass(frozen=True)
class Problem:
    """The search's problem, linearised at some multipliers.

    Attributes:
        outcomes: Maps (candidates, ..., multipliers) to their expected contrasts, and the accuracy that they lose.
    """

    aim: Aim
    response: Response
    posterior: Posterior
    outcomes: Callable[[Tensor], tuple[Tensor, Tensor]]
    draws: int = DRAWS

    @cached_property
    def _errors(self) -> Tensor:
        """(..., draws, sets, groups), with the draws side by side in memory."""
        return self.posterior.rate_errors(count=self.draws).movedim(0, -1).contiguous().movedim(-1, -3)

    def loss(self, candidates: Tensor) -> Tensor:
        """Return each candidate's expected violation of the bound plus its cost in accuracy."""
        contrasts, costs = self.outcomes(candidates)
        expected_rates = self.posterior.rates(contrasts).unsqueeze(-3)
        chunks = expected_rates.split(max(1, _RATES_AT_ONCE // self._errors.numel()))
        violations = torch.cat([self.aim.loss(self._errors + rates).mean(-1) for rates in chunks])
        return violations + PRICE_OF_ACCURACY * costs


def solve(problem_at: Callable[[Tensor], Problem], start: Tensor, limits: Tensor) -> Tensor:
    """Return the best multipliers. Each round proposes some by the local model, and judges their real decisions."""
    best = start
    problem = problem_at(best)
    # Adding one amount to all groups' multipliers changes nothing, until one meets its limit. A small group needs a
    # large multiplier, so the path must leave that to it, and not spread it over the others.
    has_small_group = problem.response.contrasts.shape[-1] > 2 and limits.max() > _UNEVEN_LIMITS * limits.min()
    own_cost = _OWN_COST if has_small_group else 0.0
    for step_size in _STEP_SIZES:
        if step_size == 1 and not problem.response.multipliers.equal(best):
            problem = problem_at(best)
        path = problem.response.path(own_cost=own_cost).clamp(-limits, limits)
        line = _LINE_STEPS.view(-1, *[1] * best.ndim) * (path[-1] - best)
        proposals = best + step_size * torch.cat([path - best, line])
        candidates = torch.cat([best[None], proposals.clamp(-limits, limits)])
        winners = problem.loss(candidates).argmin(0)
        best = candidates.take_along_dim(winners[None, ..., None], 0)[0]
    return best
