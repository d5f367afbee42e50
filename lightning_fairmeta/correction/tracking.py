"""Following a task's true contrasts from period to period, with a Kalman filter on each period's decisions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.core.sums import GroupSums
from lightning_fairmeta.correction.capacities import contrast_drift
from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.posterior import Posterior, standard_deviations
from lightning_fairmeta.correction.solver import Response
from lightning_fairmeta.correction.variation import SPREADS, centred, precisions, shrink

# How far a contrast is taken to drift in a period, which is about a point of the gap. More follows noise.
_DRIFT = 0.02
# A period of fewer rows has its share of that variance, so that seven small days drift as far as one week.
_ROWS_OF_A_PERIOD = 200
USUAL_CHI_SQUARED = 4
"""A surprise beyond two standard errors is taken for a jump."""
# What was known of the slopes and of the mix of groups counts as so many rows against a period's.
_EARLIER_ROWS = 300
# A kernel on fewer rows has no useful bandwidth.
_ROWS_FOR_SLOPES = 20
# The slopes may be wrong by half, and so may the effect of every move.
_RELATIVE_ERROR_OF_SLOPES = 0.5
LEAST_SHARE = 1e-4
"""No level or share is 0 or 1, where it would have no variance."""


def elapsed(rows: Any) -> Any:
    """Return the share of a period's drift that comes with so many rows."""
    return np.minimum(rows / _ROWS_OF_A_PERIOD, 1)


def means_and_rows(sums: GroupSums) -> tuple[Tensor, Tensor]:
    """Return the mean decisions and the rows as (tasks, outputs, groups), without the rows of no known group."""
    compared = sums[:, :-1].compared()
    return torch.tensor(np.nan_to_num(compared.means)), torch.tensor(compared.rows)


def _after_measuring(variances: Tensor, rows: Tensor) -> Tensor:
    """Return the variances of the contrasts once some rows have shown them. One group alone shows nothing."""
    weights = precisions(variances, rows)
    groups = rows.shape[-1]
    of_others = 1 - (weights / weights.sum(-1, keepdim=True)).nan_to_num()
    explained = variances**2 * weights * of_others * groups / (groups - 1)
    return torch.maximum(variances - explained, variances / (1 + rows * variances))


class Estimate(NamedTuple):
    """What is known of some tasks' decisions under their present rules. All parts have a leading axis of tasks.

    Attributes:
        response: The local model, with multipliers in the rule's units.
        variances: The variances of the contrasts, which are taken to be normal and independent.
        levels: The rate of each set's positive decisions.
        shares: The groups' shares of the rows.
        worth: The effective rows that one row adds to each set.
    """

    response: Response
    variances: Tensor
    levels: Tensor
    shares: Tensor
    worth: Tensor

    @classmethod
    def of(cls, forecasters: Sequence[Forecaster], multipliers: Tensor) -> "Estimate":
        """Take up some tasks' forecasts, with the ``multipliers`` that their rules have."""
        response = Response(*map(torch.stack, zip(*(one.response for one in forecasters), strict=True)))
        posterior = Posterior(*map(torch.stack, zip(*(one.posterior for one in forecasters), strict=True)))
        units = (multipliers / response.multipliers).nan_to_num(1, 1, 1)
        slopes = response.slopes / units[:, None, None]
        curvature = response.curvature / (units[:, :, None] * units[:, None])
        prior_variances = (posterior.spread_probabilities @ SPREADS**2).unsqueeze(-1) + posterior.mean_variance
        return cls(
            Response(multipliers, response.contrasts, slopes, curvature),
            _after_measuring(prior_variances, posterior.rows),
            posterior.levels,
            posterior.shares,
            torch.stack([one.row_weights for one in forecasters]).sum(-1, keepdim=True),
        )

    def posterior(self) -> Posterior:
        """Return the variances as a posterior without rows, whose spread is the least."""
        zeros = torch.zeros_like(self.variances)
        least_spread = (SPREADS[0] == SPREADS).double().expand(*self.levels.shape, -1)
        return Posterior(self.levels, self.shares, zeros, zeros, least_spread, self.variances, zeros)

    def with_levels(self, levels: Tensor) -> "Estimate":
        return self._replace(levels=levels.clamp(LEAST_SHARE, 1 - LEAST_SHARE))

    def after_decisions(self, sums: GroupSums) -> "Estimate":
        """Learn from the decisions that the rules made in a period."""
        means, counts = means_and_rows(sums)
        sizes = counts.sum(-1, keepdim=True)
        weight = sizes / (sizes + _EARLIER_ROWS)
        mix = (counts / sizes).nan_to_num()
        estimate = self._replace(shares=self.shares.lerp(mix, weight).clamp(min=LEAST_SHARE))
        if sums.are_rates:
            estimate = estimate.with_levels(self.levels.lerp((means * mix).sum(-1), weight[..., 0]))

        rows = counts * self.worth
        surprises = means / standard_deviations(estimate.levels) - self.response.contrasts
        variances = self.variances + _jump_variance(surprises, self.variances, rows)
        contrasts = self.response.contrasts + shrink(surprises, variances, rows)
        variances = _after_measuring(variances, rows) + _DRIFT**2 * torch.tensor(elapsed(sizes.numpy()))
        return estimate._replace(response=self.response._replace(contrasts=contrasts), variances=variances)

    def after_rows(self, decisions: Decisions) -> "Estimate":
        """Learn from a period's rows how the multipliers act, and what they cost."""
        response = self.response
        # A group that the features do not reveal has no slope, and must not get one by chance.
        is_usable = response.slopes.flatten(1, 2).any(1, keepdim=True)
        decisions = replace(decisions, influences=decisions.influences * is_usable)
        slopes, curvature = decisions.slopes(response.multipliers)
        has_enough = (decisions.sizes >= _ROWS_FOR_SLOPES).view(-1, 1, 1)
        earlier_slopes = response.slopes.movedim(-1, 0)
        surprises = slopes / standard_deviations(self.levels) - earlier_slopes
        variance = torch.tensor(self.shares.shape[-1] / _EARLIER_ROWS)
        slopes = earlier_slopes + shrink(surprises, variance, decisions.totals * has_enough)
        weight = (decisions.sizes / (decisions.sizes + _EARLIER_ROWS)).view(-1, 1, 1) * has_enough
        curvature = response.curvature.lerp(curvature, weight)
        return self._replace(response=response._replace(slopes=slopes.movedim(0, -1), curvature=curvature))

    def at_shares(self, shares: list[float], distances: list[float]) -> "Estimate":
        """Return what is expected of thresholds that select some shares, and lie so far from the present ones."""
        drift = contrast_drift(self.response, self.levels.new_tensor(distances).unsqueeze(1))
        return self._replace(variances=self.variances + drift).with_levels(self.levels.new_tensor(shares).unsqueeze(1))

    def contrasts_of(self, candidates: Tensor, decisions: Decisions | None) -> Tensor:
        """Return the contrasts that some multipliers are expected to give.

        The slopes smooth over single rows, which will not come again. Scores that many rows share will, so as far as a
        period's rows are tied, the changes in their decisions count instead.
        """
        response = self.response
        by_slopes = response.contrasts_at(candidates)
        if decisions is None or not decisions.tied_shares.any():
            return by_slopes
        rates, _ = decisions.outcomes(torch.cat([response.multipliers[None], candidates]))
        on_rows = response.contrasts + (rates[1:] - rates[0]) / standard_deviations(self.levels)
        return by_slopes.lerp(on_rows, decisions.tied_shares.view(-1, 1, 1) * (decisions.totals > 0))

    def moved_to(self, multipliers: Tensor, contrasts: Tensor) -> "Estimate":
        """Return the estimate under other multipliers, which are expected to give these contrasts."""
        errors = _RELATIVE_ERROR_OF_SLOPES * centred(contrasts - self.response.contrasts, self.shares)
        response = self.response._replace(multipliers=multipliers, contrasts=contrasts)
        return self._replace(response=response, variances=self.variances + errors.square().mean(-1, keepdim=True))


def _jump_variance(surprises: Tensor, variances: Tensor, rows: Tensor) -> Tensor:
    """Return the variance that must be added for some surprises to be no larger than usual."""
    weights = precisions(variances, rows)
    groups = (rows > 0).sum(-1, keepdim=True)
    chi_squared = (weights * centred(surprises, weights) ** 2).sum(-1, keepdim=True) / (groups - 1).clamp(min=1)
    mean_variance = (groups / weights.sum(-1, keepdim=True)).nan_to_num()
    return (chi_squared / USUAL_CHI_SQUARED - 1).clamp(min=0) * mean_variance
