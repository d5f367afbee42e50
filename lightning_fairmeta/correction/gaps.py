"""What earlier tasks say about the gaps of a new one, and the multipliers that follow from it."""

from collections.abc import Iterator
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

    def of_each_task(self) -> Iterator["Solved"]:
        responses, beliefs = (map(type(parts), *(part.contiguous().unbind() for part in parts)) for parts in self)
        return map(Solved, responses, beliefs)  # type: ignore[arg-type]


def _calibrated(curvature: Tensor, multipliers: Tensor, cost: Tensor) -> Tensor:
    """Scale a curvature so that it gives the measured cost of some multipliers."""
    factor = cost / torch.einsum("...k,...kl,...l->...", multipliers, curvature, multipliers)
    return curvature * torch.where(cost > 0, factor.nan_to_num(1, 1, 1), 1)[..., None, None]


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

    def fit(self, tasks: Decisions, labelled: Decisions | None, shares: Tensor) -> None:
        """Learn from earlier tasks, at the multipliers that are best for a task without rows.

        Args:
            tasks: With stand-ins for all labels.
            labelled: The same rows with their true labels, where the criterion needs any.
        """
        self.limit_multipliers(shares, tasks.totals.sum((0, 2)) / tasks.sizes.sum())
        learn_at = partial(self._learn_at, tasks, labelled, shares)
        learn_at(solve(learn_at, torch.zeros_like(self.multipliers), self.largest))

    def _learn_at(self, tasks: Decisions, labelled: Decisions | None, shares: Tensor, multipliers: Tensor) -> Problem:
        (rates,), (costs,) = tasks.outcomes(multipliers[None, None])
        decided = _decided(rates, tasks.totals)
        self.levels.learn_counts(decided)
        scales = standard_deviations(self.levels.given_counts(decided)[..., 1])
        mean = PooledMean.fit(rates / scales, tasks.rows, self.spread)
        if labelled is not None:
            errors, spread = (labelled.outcomes(multipliers[None, None])[0][0] - rates) / scales, Spread(len(self.bias))
            # Both are measured on the same rows, so only the noise that labels add is in their difference.
            rows = (1 / (1 / labelled.rows - 1 / tasks.rows).clamp(min=1e-6)).nan_to_num()
            error = PooledMean.fit(errors, rows, spread)
            self.bias, self.scatter = mixed(error.weights, errors), spread.variance() + error.doubt

        def outcomes(candidates: Tensor) -> tuple[Tensor, Tensor]:
            rates, costs = tasks.outcomes(candidates[:, None])
            return mixed(mean.weights, rates / scales) + self.bias, tasks.pooled(costs)

        slopes, curvatures = tasks.slopes(multipliers[None], pooled=True)
        self.multipliers, self.doubt = multipliers, mean.doubt
        self.contrasts = mixed(mean.weights, rates / scales) + self.bias
        self.slopes = mixed(mean.weights, slopes / scales).permute(1, 2, 0).contiguous()
        self.curvature = _calibrated(tasks.pooled(curvatures.movedim(0, -1)), multipliers, tasks.pooled(costs))
        return Problem(self.aim, *self.without_rows(shares), outcomes)

    def solve_for(self, tasks: Decisions, shares: Tensor, unlabelled: Tensor) -> Solved:
        """Choose each task's multipliers. ``unlabelled`` is the share of its rows that have stand-ins for labels."""
        problem_at = partial(self._problem_at, tasks, shares, unlabelled[:, None, None])
        problem = problem_at(solve(problem_at, self.multipliers.expand(len(shares), -1), self.largest))
        measurable = tasks.members.any(1).sum(-1) > 1

        def own_or(own: Tensor, usual: Tensor) -> Tensor:
            return torch.where(measurable.view(-1, *[1] * (own.ndim - 1)), own, usual)

        response, belief = self.without_rows(shares)
        return Solved(Response(*map(own_or, problem.response, response)), Belief(*map(own_or, problem.belief, belief)))

    def _problem_at(self, tasks: Decisions, shares: Tensor, unlabelled: Tensor, multipliers: Tensor) -> Problem:
        ((rates,), (costs,)), rows = tasks.outcomes(multipliers[None]), tasks.rows
        levels = self.levels.given_counts(_decided(rates, tasks.totals))[..., 1]
        scales, (slopes, curvature) = standard_deviations(levels), tasks.slopes(multipliers)
        own_slopes, curvature = (slopes / scales).movedim(0, -1), _calibrated(curvature, multipliers, costs)
        # A converted checkpoint did not store these two, so there the task's own rows stand in.
        prior = self.response if self.slopes.any() else self.response._replace(slopes=own_slopes, curvature=curvature)
        measured = rates / scales + unlabelled * self.bias - prior.contrasts_at(multipliers)
        doubt, hidden = self.doubt + (1 - unlabelled) ** 2 * self.scatter, unlabelled**2 * self.scatter
        belief = Belief(levels, shares, rows, measured, self.spread.given(measured, rows), doubt, hidden)
        trust = belief.trust()
        # The task's own cost is believed as far as its own contrasts are.
        share = trust.diagonal(dim1=-2, dim2=-1).sum(-1).mean(-1) / (rows.shape[-1] - 1)

        def trusted(deviations: Tensor) -> Tensor:
            return torch.einsum("tskj,...tsj->...tsk", trust, deviations)

        def outcomes(candidates: Tensor) -> tuple[Tensor, Tensor]:
            (rates, costs), expected = tasks.outcomes(candidates), prior.contrasts_at(candidates)
            deviations = trusted(rates / scales + unlabelled * self.bias - expected)
            return expected + deviations, prior.cost_at(candidates).lerp(costs, share)

        response = Response(
            multipliers,
            prior.contrasts_at(multipliers) + trusted(measured),
            prior.slopes + trust @ (own_slopes - prior.slopes),
            prior.curvature.lerp(curvature, share[:, None, None]),
        )
        return Problem(self.aim, response, belief, outcomes)


def _decided(rates: Tensor, totals: Tensor) -> Tensor:
    """Give counts of (..., sets, decision)."""
    return torch.stack([((1 - rates) * totals).sum(-1), (rates * totals).sum(-1)], dim=-1)
