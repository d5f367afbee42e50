"""Steering: the dual update in use, which chooses each period's multipliers by the gap of all decisions so far.

The part of that gap which lies beyond the bound is owed. It is spread over the next periods, and added to the
contrasts that are expected there. The search of an adaptation then finds the multipliers that close the sum.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.core.sums import GroupSums
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.gaps import Solution, largest_multipliers
from lightning_fairmeta.correction.posterior import standard_deviations
from lightning_fairmeta.correction.rule import apply_rule
from lightning_fairmeta.correction.solver import Problem, solve
from lightning_fairmeta.correction.tasks import FEWEST_ROWS
from lightning_fairmeta.correction.thresholds import Threshold
from lightning_fairmeta.correction.tracking import Estimate, means_and_rows
from lightning_fairmeta.correction.variation import centred

Obstacle = Literal["cost", "ties"] | None
MOST_COST = 0.02
"""The accuracy that a period's multipliers may be expected to lose, beyond what those of the adaptation do."""
# A debt is spread over so many periods. Fewer close the total sooner, and make single periods less fair.
_PERIODS_TO_REPAY = 6
# And over at least so many rows, since the gap of fewer is mostly chance.
_ROWS_TO_REPAY = 400
# The widest contrast that repayment adds to a period: a gap of 0.1 where half are selected, and of 0.07 at 15%.
_MOST_REPAID = 0.2
# The total is held so many standard errors inside the bound, of the noise that has not been repaid yet.
_MARGIN = 2
STEERING_DRAWS = 64
"""The posterior is normal, so fewer draws serve than at an adaptation."""
# Equal scores move the gap in jumps, so these parts of the way to the best multipliers are tried on the rows.
_STEPS = torch.tensor([1, 0, 0.5, 1.5, 2], dtype=torch.float64)


class TaskState(NamedTuple):
    """One task's rule as steering takes it and returns it.

    Attributes:
        adapted: The multipliers that its adaptation gave.
        threshold: None unless the label is binary.
        obstacle: What keeps the multipliers from closing its gap, if anything does.
    """

    multipliers: Tensor
    adapted: Tensor
    threshold: Threshold | None
    forecaster: Forecaster
    obstacle: Obstacle = None


class Past(NamedTuple):
    """The recorded decisions that some tasks answer for.

    Attributes:
        sums: By task and group, with the rows of no known group last.
        surplus: How many more people each task selected than its capacities allowed.
        period_rows: The size of the period in which a typical row of each task was decided.
        window: The number of periods whose gap is held, if that is limited.
    """

    sums: GroupSums
    surplus: np.ndarray
    period_rows: np.ndarray
    window: int | None

    def of_tasks(self, tasks: slice) -> "Past":
        return Past(self.sums[tasks], self.surplus[tasks], self.period_rows[tasks], self.window)

    @property
    def horizons(self) -> np.ndarray:
        """The rows over which each task repays."""
        periods = min(_PERIODS_TO_REPAY, self.window or _PERIODS_TO_REPAY)
        return np.maximum(periods * self.period_rows, _ROWS_TO_REPAY)


def steer(
    states: Sequence[TaskState], made: GroupSums, rows: Decisions | None, past: Past, usual_shares: Tensor
) -> list[TaskState]:
    """Return some tasks' states after a period. Their aims may differ only in the capacity.

    Args:
        made: The decisions of the tasks' present rules in that period, laid out like those of ``past``.
        rows: Its rows, where it has the model's inputs.
        usual_shares: The groups' shares in the rule of an unknown task.
    """
    before = torch.stack([state.multipliers for state in states])
    estimate = Estimate.of([state.forecaster for state in states], before).after_decisions(made)
    if rows is not None:
        estimate = estimate.after_rows(rows)

    sizes = made.sizes.sum(-1).tolist()
    chosen = made.pooled().sums[:, 0, 0, 0].tolist()
    thresholds = [
        state.threshold.after_decisions(count, size, is_confirmed=rows is not None)
        for state, count, size in zip(states, chosen, sizes, strict=True)
        if state.threshold
    ]
    shares = list(map(Threshold.share_to_select, thresholds, past.surplus.tolist(), past.horizons.tolist()))
    if thresholds:
        estimate = estimate.at_shares(shares, list(map(Threshold.distance_to, thresholds, shares)))

    adapted = torch.stack([state.adapted for state in states])
    estimate, obstacles = _next_multipliers(states[0].forecaster.aim, estimate, rows, past, adapted, usual_shares)
    after = estimate.response.multipliers
    if thresholds:
        thresholds = list(map(Threshold.moved_to, thresholds, shares, _logits(rows, before), _logits(rows, after)))

    solutions = Solution(estimate.response, estimate.posterior()).of_each_task()
    row_weights = estimate.worth * estimate.shares
    steered = []
    for task, (state, (response, posterior)) in enumerate(zip(states, solutions, strict=True)):
        threshold = thresholds[task] if thresholds else None
        forecaster = replace(
            state.forecaster,
            response=response,
            posterior=posterior,
            row_weights=row_weights[task],
            rows=state.forecaster.rows + int(sizes[task]),
            selected=threshold.selected if threshold else None,
        )
        steered.append(TaskState(response.multipliers, state.adapted, threshold, forecaster, obstacles[task]))
    return steered


def _next_multipliers(
    aim: Aim, estimate: Estimate, rows: Decisions | None, past: Past, adapted: Tensor, usual_shares: Tensor
) -> tuple[Estimate, list[Obstacle]]:
    """Move to the multipliers that close the gap and repay. Also return what stands in the way at each task."""
    response = estimate.response
    posterior = estimate.posterior()
    repayment = _repayment(aim, estimate, past)

    def outcomes(candidates: Tensor) -> tuple[Tensor, Tensor]:
        return response.contrasts_at(candidates) + repayment, response.cost_at(candidates)

    def affordable_part(candidates: Tensor) -> Tensor:
        # The cost is quadratic in the multipliers.
        costs = response.cost_at(candidates).clamp(min=MOST_COST)
        return ((response.cost_at(adapted) + MOST_COST) / costs).clamp(max=1).sqrt().unsqueeze(-1)

    def falls_behind(contrasts: Tensor) -> Tensor:
        """Say where some contrasts are beyond the bound, and add to what is owed."""
        is_beyond = aim.excess(posterior.rates(contrasts)) > 0
        return is_beyond & ((contrasts * repayment).sum((1, 2)) > 0)

    with_repayment = response._replace(contrasts=response.contrasts + repayment)
    problem = Problem(aim, with_repayment, posterior, outcomes, STEERING_DRAWS)
    best = solve(lambda _: problem, response.multipliers, largest_multipliers(usual_shares).flatten())
    candidates = response.multipliers.lerp(best, _STEPS.view(-1, 1, 1))
    candidates = candidates * affordable_part(candidates)
    tied_shares = best.new_zeros(len(best)) if rows is None else rows.tied_shares
    contrasts = estimate.contrasts_of(candidates, rows)
    problem = replace(problem, outcomes=lambda _: (contrasts + repayment, response.cost_at(candidates)))
    winners = (problem.loss(candidates).argmin(0), torch.arange(len(best)))

    # A limit that only narrows the margin inside the bound is no obstacle.
    rates = torch.stack([_recorded_rates(past)[0], posterior.rates(contrasts[winners])])
    is_limited = (affordable_part(best)[:, 0] < 1) & (aim.excess(rates) > 0).any(0)
    # The search stops short by itself where the multipliers hardly move the gap.
    is_too_costly = is_limited | falls_behind(response.contrasts_at(best))
    is_too_coarse = falls_behind(contrasts[winners]) & (tied_shares > 0.5)
    obstacles = list(map(_obstacle, is_too_costly.tolist(), is_too_coarse.tolist()))
    return estimate.moved_to(candidates[winners], contrasts[winners]), obstacles


def _obstacle(is_too_costly: bool, is_too_coarse: bool) -> Obstacle:
    if is_too_costly:
        return "cost"
    return "ties" if is_too_coarse else None


def _recorded_rates(past: Past) -> tuple[Tensor, Tensor]:
    """Return each group's rate and rows. A group of too few people to owe anything has its task's rate."""
    means, rows = means_and_rows(past.sums)
    return means.where(rows >= FEWEST_ROWS, means - centred(means, rows)), rows


def _repayment(aim: Aim, estimate: Estimate, past: Past) -> Tensor:
    """Return what each task's earlier decisions add to the contrasts that its next period is to close."""
    rates, rows = _recorded_rates(past)
    deviations = centred(rates, rows)
    coming = torch.tensor(past.horizons).view(-1, 1, 1) * estimate.shares
    scales = standard_deviations(estimate.levels)

    # Chance adds a gap to the coming rows, most in the two smallest groups, and the total gets their share of it.
    variances = (1 / (coming * estimate.worth)).topk(2).values.sum(-1, keepdim=True)
    noise = scales * variances.sqrt() * coming.sum(-1, keepdim=True) / rows.sum(-1, keepdim=True)
    allowed = _allowed_range(aim, rates) - _MARGIN * noise
    owed = deviations * (1 - (allowed / _range(deviations)).nan_to_num().clamp(0, 1))

    contrasts = owed * rows / coming / scales
    return contrasts * (_MOST_REPAID / _range(contrasts)).clamp(max=1)


def _range(values: Tensor) -> Tensor:
    return values.amax(-1, keepdim=True) - values.amin(-1, keepdim=True)


def _allowed_range(aim: Aim, rates: Tensor) -> Tensor | float:
    """Return the widest gap between some rates that keeps to the bound."""
    if aim.min_ratio is None:
        return aim.max_gap
    highest = rates.amax(-1, keepdim=True)
    if aim.adverse:
        highest = highest.minimum(1 - rates.amin(-1, keepdim=True))
    return (1 - aim.min_ratio) * highest


def _logits(rows: Decisions | None, multipliers: Tensor) -> list[np.ndarray]:
    """Return the logits of each task's rows under some multipliers, and its present threshold."""
    if rows is None:
        return [np.zeros(0)] * len(multipliers)
    logits = apply_rule(rows.logits, rows.influences, multipliers, multipliers.new_zeros(len(multipliers)))
    return [of_task[mask] for of_task, mask in zip(logits.numpy(), rows.mask.numpy(), strict=True)]
