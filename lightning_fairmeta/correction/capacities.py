"""The prior of tasks that select other shares of their rows than the earlier tasks did."""

import copy
import math

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from lightning_fairmeta.correction.gaps import GapPrior
from lightning_fairmeta.correction.solver import Response
from lightning_fairmeta.correction.tasks import FEWEST_ROWS
from lightning_fairmeta.correction.variation import SPREADS

# How far a contrast drifts while the threshold moves by one standard deviation of the scores: so much in any case, and
# this share of its uncorrected size. With less, forecasts flatter where one group's scores vary a fifth more than
# another's. With more, a capacity of a few percent leaves a wider gap than a fit with it does.
_DRIFT = 0.08
_RELATIVE_DRIFT = 0.25
# No level is 0 or 1, where a decision has no variance.
_LEAST_LEVEL = 1e-6


def rows_to_place(capacity: float) -> int:
    """Return the fewest rows that place a task's threshold by themselves, which is with two of the rarer decision.

    >>> rows_to_place(0.1), rows_to_place(0.9), rows_to_place(0.5)
    (20, 20, 5)
    """
    return max(FEWEST_ROWS, math.ceil(round(2 / min(capacity, 1 - capacity), 6)))


def contrast_drift(response: Response, distances: Tensor) -> Tensor:
    """Return the variance that the contrasts gain when thresholds move by ``distances`` of (tasks, 1)."""
    uncorrected = response.contrasts_at(torch.zeros_like(response.multipliers))
    drift = _DRIFT**2 + _RELATIVE_DRIFT**2 * uncorrected.var(-1, keepdim=True)
    return drift * distances.abs().unsqueeze(-1)


def prior_at(fitted: GapPrior, usual_share: Tensor, capacities: Tensor) -> GapPrior:
    """Return the prior of tasks with some ``capacities``, from one that was learned where ``usual_share`` is selected.

    The contrasts are taken to follow a random walk as the threshold moves. So their mean stays, and the further a
    capacity is from the usual share, the more a task's own rows count. Those rows alone give its rates of selection.
    The result's ``doubt`` and ``levels`` have a leading axis of tasks.
    """
    prior = copy.deepcopy(fitted)
    distances = (ndtri(capacities) - ndtri(usual_share)).unsqueeze(-1)
    prior.doubt = fitted.doubt + contrast_drift(fitted.response, distances)

    levels = ndtr(ndtri(fitted.levels.usual[:, 1]) + distances).clamp(_LEAST_LEVEL, 1 - _LEAST_LEVEL)
    prior.levels.usual = torch.stack([1 - levels, levels], dim=-1)
    prior.levels.set_typical(SPREADS[-1].expand(levels.shape[1]))
    return prior
