"""What earlier tasks say about the gaps of a new one, and the multipliers that follow from it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_fairmeta.correction.aim import PRICE_OF_ACCURACY, Aim
from lightning_fairmeta.correction.belief import Belief, standard_deviations
from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.shifts import Shares
from lightning_fairmeta.correction.solver import Problem, Response, solve
from lightning_fairmeta.correction.variation import PooledMean, Spread, mixed


class Solved(NamedTuple):
    """The chosen multipliers, in ``response``, and what is known about their gaps."""

    response: Response
    belief: Belief


def _calibrated(curvature: Tensor, multipliers: Tensor, cost: Tensor) -> Tensor:
    """Scale a curvature so that it gives the measured cost of some multipliers."""
    return curvature * (cost / (multipliers @ curvature @ multipliers)).nan_to_num(1, 1, 1) if cost > 0 else curvature


class GapPrior(nn.Module):
    """The mean `Response` of the earlier tasks, and how far a task's contrasts lie from it.

    Where the criterion needs labels, a row without one counts by its chance of each label. The earlier tasks show by
    how much the contrasts of such stand-ins are off.

    Attributes:
        doubt: The variance of ``contrasts``.
        bias: The mean of true less stand-in contrasts.
        scatter: The variance of that difference at a new task.
        largest: The size that no multiplier exceeds.
        levels: For each set of labels, the shares of its rows that get each decision.
    """

    multipliers: Tensor
    contrasts: Tensor
    slopes: Tensor
    curvature: Tensor
    doubt: Tensor
    bias: Tensor
    scatter: Tensor
    largest: Tensor

    def __init__(self, aim: Aim, sets: int, groups: int, constraints: int) -> None:
        super().__init__()
        self.aim, self.spread, self.levels = aim, Spread(sets), Shares(sets, 2)
        shapes = dict.fromkeys(("contrasts", "doubt", "bias", "scatter"), (sets, groups))
        for name, shape in (shapes | {"slopes": (sets, groups, constraints)}).items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("multipliers", torch.zeros(constraints))
        self.register_buffer("largest", torch.zeros(constraints))
        self.register_buffer("curvature", torch.zeros(constraints, constraints))

    @property
    def response(self) -> Response:
        return Response(self.multipliers, self.contrasts, self.slopes, self.curvature)

    def limit_multipliers(self, shares: Tensor, counted: Tensor) -> None:
        """Set ``largest`` from the groups' shares of each set of labels, and those sets' shares of the rows.

        Near the threshold a logit of z gains z / 2 in accuracy, and a pressure of p widens a gap by p over the
        variance below. A larger multiplier would so pay more for the gap than it is worth, unless the group model
        is wrong. It could then close the gap only by drowning the scores in that model's noise.
        """
        variances = (shares * (1 - shares) * counted[:, None])[:, -(len(self.largest) // len(shares)) :]
        self.largest = 2 / (PRICE_OF_ACCURACY * variances.flatten())

    def without_rows(self, shares: Tensor) -> Solved:
        """Give the multipliers of a task about which nothing is known but its groups' ``shares``."""
        levels, none = self.levels.usual[:, 1], torch.zeros_like(self.doubt)
        return Solved(self.response, Belief(levels, shares, none, none, self.spread.chances, self.doubt, self.scatter))

    def _problem(self, solved: Solved, outcomes: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Problem:
        """``outcomes`` gives some candidates' expected contrasts and cost."""
        errors = solved.belief.errors()

        def loss(candidates: Tensor) -> Tensor:
            contrasts, costs = outcomes(candidates)
            return self.aim.loss(solved.belief.rates(contrasts[:, None] + errors)).mean(1) + PRICE_OF_ACCURACY * costs

        return Problem(solved.response, loss, solved.belief)

    def fit(self, tasks: Decisions, labelled: Decisions | None, shares: Tensor) -> None:
        """Learn from earlier tasks, at the multipliers that are best for a task without rows.

        Args:
            tasks: With stand-ins for all labels.
            labelled: The same rows with their true labels, where the criterion needs any.
        """
        self.limit_multipliers(shares, tasks.counted.mean(0))
        learn_at = partial(self._learn_at, tasks, labelled, shares)
        learn_at(solve(learn_at, torch.zeros_like(self.multipliers), self.largest))

    def _learn_at(self, tasks: Decisions, labelled: Decisions | None, shares: Tensor, multipliers: Tensor) -> Problem:
        (rates,), (cost,) = tasks.outcomes(multipliers[None])
        decided = _decided(rates, tasks.totals)
        self.levels.learn_counts(decided)
        scales = standard_deviations(self.levels.given_counts(decided)[..., 1])
        mean = PooledMean.fit(rates / scales, tasks.rows, self.spread)
        if labelled is not None:
            errors, spread = (labelled.outcomes(multipliers[None])[0][0] - rates) / scales, Spread(len(self.bias))
            # Both are measured on the same rows, so only the noise that labels add is in their difference.
            rows = (1 / (1 / labelled.rows - 1 / tasks.rows).clamp(min=1e-6)).nan_to_num()
            error = PooledMean.fit(errors, rows, spread)
            self.bias, self.scatter = mixed(error.weights, errors), spread.variance() + error.doubt

        def outcomes(candidates: Tensor) -> tuple[Tensor, Tensor]:
            rates, costs = tasks.outcomes(candidates)
            return mixed(mean.weights, rates / scales) + self.bias, costs

        slopes, curvature = tasks.slopes(multipliers)
        self.multipliers, self.doubt = multipliers, mean.doubt
        self.contrasts = mixed(mean.weights, rates / scales) + self.bias
        self.slopes = mixed(mean.weights, slopes / scales).permute(1, 2, 0).contiguous()
        self.curvature = _calibrated(curvature, multipliers, cost)
        return self._problem(self.without_rows(shares), outcomes)

    def solve_for(self, task: Decisions, shares: Tensor, unlabelled: float) -> Solved:
        """Choose a task's multipliers. ``unlabelled`` is the share of its rows that have stand-ins for labels."""
        if len(task.groups.unique()) < 2:
            return self.without_rows(shares)
        problem_at = partial(self._problem_at, task, shares, unlabelled)
        problem = problem_at(solve(problem_at, self.multipliers, self.largest))
        return Solved(problem.response, problem.belief)

    def _problem_at(self, task: Decisions, shares: Tensor, unlabelled: float, multipliers: Tensor) -> Problem:
        ((rates,),), (cost,) = task.outcomes(multipliers[None])
        levels, (rows,) = self.levels.given_counts(_decided(rates, task.totals[0]))[:, 1], task.rows
        scales, (slopes, curvature) = standard_deviations(levels), task.slopes(multipliers)
        own_slopes, curvature = (slopes[:, 0] / scales).permute(1, 2, 0), _calibrated(curvature, multipliers, cost)
        # A converted checkpoint did not store these two, so there the task's own rows stand in.
        prior = self.response if self.slopes.any() else self.response._replace(slopes=own_slopes, curvature=curvature)
        measured = rates / scales + unlabelled * self.bias - prior.contrasts_at(multipliers)
        doubt, hidden = self.doubt + (1 - unlabelled) ** 2 * self.scatter, unlabelled**2 * self.scatter
        belief = Belief(levels, shares, rows, measured, self.spread.given(measured, rows), doubt, hidden)
        trust = belief.trust()
        # The task's own cost is believed as far as its own contrasts are.
        share = trust.diagonal(dim1=1, dim2=2).sum(1).mean() / (rows.shape[1] - 1)

        def outcomes(candidates: Tensor) -> tuple[Tensor, Tensor]:
            (rates, costs), expected = task.outcomes(candidates), prior.contrasts_at(candidates)
            deviations = mixed(trust[None], rates / scales + unlabelled * self.bias - expected[:, None])
            return expected + deviations, prior.cost_at(candidates).lerp(costs, share)

        response = Response(
            multipliers,
            prior.contrasts_at(multipliers) + mixed(trust[None], measured[None]),
            prior.slopes + trust @ (own_slopes - prior.slopes),
            prior.curvature.lerp(curvature, share),
        )
        return self._problem(Solved(response, belief), outcomes)


def _decided(rates: Tensor, totals: Tensor) -> Tensor:
    """Give counts of (..., sets, decision)."""
    return torch.stack([((1 - rates) * totals).sum(-1), (rates * totals).sum(-1)], dim=-1)
