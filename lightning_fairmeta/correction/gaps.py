"""The prior of a new task's gaps, learned from earlier tasks, and the multipliers that follow from it."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_fairmeta.correction.aim import PRICE_OF_ACCURACY, Aim
from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.posterior import Posterior, standard_deviations
from lightning_fairmeta.correction.shifts import Shares
from lightning_fairmeta.correction.solver import Problem, Response, solve
from lightning_fairmeta.correction.variation import PooledMean, Spread, central_variance

# A head's move of a gap is known to about half its size. Taken as exact, a large move makes the forecast flatter.
_VARIANCE_OF_A_MOVE = 0.5


class Solution(NamedTuple):
    """The chosen multipliers, in ``response``, and the posterior of their gaps."""

    response: Response
    posterior: Posterior

    def of_each_task(self) -> list["Solution"]:
        responses = map(Response, *(part.contiguous().unbind() for part in self.response))
        posteriors = map(Posterior, *(part.contiguous().unbind() for part in self.posterior))
        return list(map(Solution, responses, posteriors))


def _scaled_to_cost(curvature: Tensor, multipliers: Tensor, cost: Tensor) -> Tensor:
    """Scale a curvature so that it gives the measured cost of some multipliers."""
    factor = cost / torch.einsum("...k,...kl,...l->...", multipliers, curvature, multipliers)
    return curvature * torch.where(cost > 0, factor.nan_to_num(1, 1, 1), 1)[..., None, None]


def _decision_counts(rates: Tensor, totals: Tensor) -> Tensor:
    """Return the rows of (..., sets, decision), from the rates and rows of (..., sets, groups)."""
    return torch.stack([((1 - rates) * totals).sum(-1), (rates * totals).sum(-1)], dim=-1)


def largest_multipliers(group_shares: Tensor, set_shares: Tensor | float = 1.0) -> Tensor:
    """Return the limit on the multiplier of each set of labels and group.

    Near the threshold a logit of z gains z / 2 in accuracy, and an influence of p widens a gap by p over the variance
    below. A larger multiplier would so pay more for the gap than `PRICE_OF_ACCURACY` allows, unless the group model is
    wrong. It could then close the gap only by drowning the scores in that model's noise.
    """
    variances = group_shares * (1 - group_shares) * set_shares
    return 2 / (PRICE_OF_ACCURACY * variances)


class GapPrior(nn.Module):
    """The mean `Response` of the earlier tasks, and the prior of a task's deviation from its contrasts.

    Where the criterion needs labels, a row without one is imputed: it counts by its probability of each label. The
    earlier tasks show how far contrasts with imputed labels are off.

    Attributes:
        levels: For each set of labels, the shares of its rows that get each decision.
        doubt: The variance of the mean ``contrasts``.
        bias: The mean of the true contrasts minus those with imputed labels.
        scatter: The variance of that difference at a new task.
        largest: The limit on the size of each multiplier. It is 0 for a group that the features do not reveal.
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
        self.aim = aim
        self.spread = Spread(sets)
        self.levels = Shares(sets, 2)
        for name in ("contrasts", "doubt", "bias", "scatter"):
            self.register_buffer(name, torch.zeros(sets, groups))
        self.register_buffer("slopes", torch.zeros(sets, groups, constraints))
        self.register_buffer("multipliers", torch.zeros(constraints))
        self.register_buffer("largest", torch.zeros(constraints))
        self.register_buffer("curvature", torch.zeros(constraints, constraints))

    @property
    def response(self) -> Response:
        return Response(self.multipliers, self.contrasts, self.slopes, self.curvature)

    def limit_multipliers(self, group_shares: Tensor, set_shares: Tensor) -> None:
        """Set ``largest`` from the groups' shares of each set of labels, and those sets' shares of the rows."""
        columns = len(self.largest) // len(group_shares)
        self.largest = largest_multipliers(group_shares, set_shares[:, None])[:, -columns:].flatten()

    def _within_limits(self, tasks: Decisions) -> Decisions:
        """Return the rows without the influences that have no multiplier, so that the search does not count on them."""
        return replace(tasks, influences=tasks.influences * (self.largest > 0))

    def without_rows(self, shares: Tensor) -> Solution:
        """Return the solution for a task about which nothing is known but its groups' ``shares``."""
        zeros = torch.zeros_like(self.doubt)
        prior = Posterior(
            self.levels.usual[..., 1], shares, zeros, zeros, self.spread.chances, self.doubt, self.scatter
        )
        return Solution(self.response, prior)

    # Earlier tasks

    def fit(
        self, tasks: Decisions, labelled: Decisions | None, shares: Tensor, is_revealed: Tensor | bool = True
    ) -> Tensor:
        """Learn the prior from earlier tasks, at the multipliers that are best for a task without rows.

        Return the groups' mean rates without any multiplier.

        Args:
            tasks: With all labels imputed.
            labelled: The same rows with their true labels, where the criterion needs any.
            is_revealed: Which of the constrained groups get a multiplier.
        """
        self.limit_multipliers(shares, tasks.totals.sum((0, 2)) / tasks.sizes.sum())
        self.largest = (self.largest.view(len(shares), -1) * is_revealed).flatten()
        learn_at = partial(self._learn_at, self._within_limits(tasks), labelled, shares)
        best = solve(learn_at, torch.zeros_like(self.multipliers), self.largest)
        problem = learn_at(best)
        uncorrected, _ = problem.outcomes(torch.zeros_like(best)[None])
        return problem.posterior.rates(uncorrected[0])

    def _learn_at(self, tasks: Decisions, labelled: Decisions | None, shares: Tensor, multipliers: Tensor) -> Problem:
        """Learn the prior at some multipliers, and return the problem of a task without rows there."""
        rates, costs = tasks.outcomes_of(multipliers[None])
        counts = _decision_counts(rates, tasks.totals)
        self.levels.learn_counts(counts)
        scales = standard_deviations(self.levels.estimate_shares(counts)[..., 1])
        mean = PooledMean.fit(rates / scales, tasks.rows, self.spread)
        if labelled is not None:
            true_rates, _ = labelled.outcomes_of(multipliers[None])
            # Both are measured on the same rows, so only the noise that labels add is in their difference.
            rows = (1 / (1 / labelled.rows - 1 / tasks.rows).clamp(min=1e-6)).nan_to_num()
            self._learn_imputation_error((true_rates - rates) / scales, rows)

        slopes, curvatures = tasks.slopes(multipliers[None], pooled=True)
        self.multipliers = multipliers
        self.doubt = mean.variance
        self.contrasts = mean.of(rates / scales) + self.bias
        self.slopes = mean.of(slopes / scales).permute(1, 2, 0).contiguous()
        self.curvature = _scaled_to_cost(tasks.pooled(curvatures.movedim(0, -1)), multipliers, tasks.pooled(costs))

        def outcomes(candidates: Tensor) -> tuple[Tensor, Tensor]:
            rates, costs = tasks.outcomes(candidates[:, None])
            return mean.of(rates / scales) + self.bias, tasks.pooled(costs)

        return Problem(self.aim, *self.without_rows(shares), outcomes)

    def _learn_imputation_error(self, errors: Tensor, rows: Tensor) -> None:
        spread = Spread(len(self.bias))
        mean = PooledMean.fit(errors, rows, spread)
        self.bias = mean.of(errors)
        self.scatter = central_variance(spread.chances) + mean.variance

    # New tasks

    def solve_for(self, tasks: Decisions, shares: Tensor, imputed: Tensor, moved: Tensor) -> Solution:
        """Choose each task's multipliers.

        Args:
            imputed: The share of its rows that have no label.
            moved: How far its head has moved its rates. The prior is of tasks without one.
        """
        problem_at = partial(self._problem_at, self._within_limits(tasks), shares, imputed[:, None, None], moved)
        best = solve(problem_at, self.multipliers.expand(len(shares), -1), self.largest)
        problem = problem_at(best)
        prior = self.without_rows(shares)
        has_gap = tasks.members.any(1).sum(-1) > 1

        def where_measured(of_tasks: Tensor, of_prior: Tensor) -> Tensor:
            return torch.where(has_gap.view(-1, *[1] * (of_tasks.ndim - 1)), of_tasks, of_prior)

        response = Response(*map(where_measured, problem.response, prior.response))
        posterior = Posterior(*map(where_measured, problem.posterior, prior.posterior))
        return Solution(response, posterior)

    def _problem_at(
        self, tasks: Decisions, shares: Tensor, imputed: Tensor, moved: Tensor, multipliers: Tensor
    ) -> Problem:
        """Return each task's problem at some multipliers, with what its rows show shrunk toward the prior."""
        rates, costs = tasks.outcomes_of(multipliers)
        levels = self.levels.estimate_shares(_decision_counts(rates, tasks.totals))[..., 1]
        scales = standard_deviations(levels)
        slopes, curvature = tasks.slopes(multipliers)
        slopes = (slopes / scales).movedim(0, -1)
        curvature = _scaled_to_cost(curvature, multipliers, costs)
        # A converted checkpoint did not store these two, so there the task's are used.
        prior = self.response if self.slopes.any() else self.response._replace(slopes=slopes, curvature=curvature)
        prior = prior._replace(contrasts=prior.contrasts + moved / scales)

        measured = rates / scales + imputed * self.bias - prior.contrasts_at(multipliers)
        posterior = Posterior(
            levels,
            shares,
            tasks.rows,
            measured,
            spread_probabilities=self.spread.posterior(measured, tasks.rows),
            mean_variance=self.doubt + (1 - imputed) ** 2 * self.scatter + _VARIANCE_OF_A_MOVE * (moved / scales) ** 2,
            imputation_variance=imputed**2 * self.scatter,
        )
        shrinkage = posterior.shrinkage()
        # The task's cost is shrunk as far as its contrasts are on average.
        cost_weight = shrinkage.diagonal(dim1=-2, dim2=-1).sum(-1).mean(-1) / (rates.shape[-1] - 1)

        def shrunk(deviations: Tensor) -> Tensor:
            return torch.einsum("tskj,...tsj->...tsk", shrinkage, deviations)

        def outcomes(candidates: Tensor) -> tuple[Tensor, Tensor]:
            rates, costs = tasks.outcomes(candidates)
            expected = prior.contrasts_at(candidates)
            deviations = rates / scales + imputed * self.bias - expected
            return expected + shrunk(deviations), prior.cost_at(candidates).lerp(costs, cost_weight)

        response = Response(
            multipliers,
            prior.contrasts_at(multipliers) + shrunk(measured),
            prior.slopes + shrinkage @ (slopes - prior.slopes),
            prior.curvature.lerp(curvature, cost_weight[:, None, None]),
        )
        return Problem(self.aim, response, posterior, outcomes)
