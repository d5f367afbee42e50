"""The one model of how tasks differ.

Whatever is measured for each of some categories, such as each group's rate of selection, is at a task

    the mean over tasks + a level common to all categories + a deviation for each category

The deviations are normal. Their standard deviation, the task's *spread*, itself differs between tasks, so that they
follow Student's t and a task unlike the others is believed once it has the rows to show it. A measurement adds
noise of variance 1 / ``rows``, where ``rows`` is the number of rows behind it, or what they are worth.

The last axis of every tensor is that of the categories.
"""

from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.quasirandom import SobolEngine

SPREADS = torch.logspace(-2.5, 0.5, 37, dtype=torch.float64)
"""The spreads that are considered."""
# The fewest degrees of freedom at which Student's t has a finite kurtosis.
_FREEDOM = 5
# The mean of the exponential prior on the typical spread, which decides only where there are very few tasks.
_EXPECTED_SPREAD = 0.25
_FEW = 4


def _normalised(logs: np.ndarray) -> Tensor:
    # Not in torch, which would start its threads at import. A process that is forked after that hangs.
    return torch.from_numpy(logs - np.logaddexp.reduce(logs, axis=-1, keepdims=True))


_RATIOS = (SPREADS.numpy()[:, None] / SPREADS.numpy()) ** 2
_LOG_SPREAD_GIVEN_TYPICAL = _normalised(_FREEDOM / 2 * (np.log(_RATIOS) - _RATIOS))
_LOG_TYPICAL = _normalised(np.log(SPREADS.numpy()) - SPREADS.numpy() / _EXPECTED_SPREAD)


@cache
def uniforms(count: int, *shape: int) -> Tensor:
    """Give evenly spread numbers between 0 and 1, of (count, *shape), the same at every call."""
    with torch.inference_mode(False):
        engine = SobolEngine(torch.Size(shape).numel(), scramble=True, seed=0)
        return engine.draw(count, dtype=torch.float64).clamp(1e-6, 1 - 1e-6).view(count, *shape)


def precisions(variances: Tensor, rows: Tensor) -> Tensor:
    """Give one over the variance of a measured deviation; 0 without rows."""
    return rows / (1 + rows * variances)


def _total(values: Tensor) -> Tensor:
    # Adding the slices is several times as fast as torch's sum over a short last axis.
    return reduce(torch.add, values.split(1, -1)) if values.shape[-1] <= _FEW else values.sum(-1, keepdim=True)


def less_level(measured: Tensor, weights: Tensor) -> Tensor:
    """Subtract the weighted mean over the categories."""
    return measured - (_total(weights * measured) / _total(weights)).nan_to_num()


def shrink(measured: Tensor, variances: Tensor, rows: Tensor) -> Tensor:
    """Give the expected deviations, from measured ones and the variances of the true ones.

    The gap between two categories keeps the share ``variance / (variance + sampling variance)`` of its size.

    >>> shrink(torch.tensor([0.0, 1.0]), torch.tensor(0.01), torch.tensor([100, 100])).tolist()
    [-0.25, 0.25]
    """
    weights = precisions(variances, rows)
    return variances * weights * less_level(measured, weights)


def _log_likelihoods(measured: Tensor, rows: Tensor) -> Tensor:
    """Give that of each of `SPREADS`, along the last axis, whatever the level is."""
    measured, rows, variances = measured.unsqueeze(-2), rows.unsqueeze(-2), SPREADS[:, None] ** 2
    weights = precisions(variances, rows)
    misfit = weights * less_level(measured, weights) ** 2 + (rows * variances).log1p()
    return -(misfit.sum(-1) + weights.sum(-1).clamp(min=1e-300).log()) / 2


class Spread(nn.Module):
    """What earlier tasks say of a new task's spread.

    Attributes:
        chances: Of each of `SPREADS`, along the last axis.
    """

    chances: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("chances", (_LOG_TYPICAL.exp() @ _LOG_SPREAD_GIVEN_TYPICAL.exp()).repeat(*shape, 1))

    def fit(self, measured: Tensor, rows: Tensor) -> None:
        """Learn from deviations of (tasks, ..., categories), which were taken from those tasks' own mean."""
        # A task lies closer to a mean that includes it. A single task shows nothing.
        tasks = ((rows > 0).sum(-1, keepdim=True) > 1).sum(0).double()
        each = _log_likelihoods(measured * (tasks / (tasks - 1).clamp(min=1)).sqrt(), rows * (tasks > 1))
        typical = (each.unsqueeze(-2) + _LOG_SPREAD_GIVEN_TYPICAL).logsumexp(-1).sum(0) + _LOG_TYPICAL
        self.chances = typical.softmax(-1) @ _LOG_SPREAD_GIVEN_TYPICAL.exp()

    def set_typical(self, spread: Tensor) -> None:
        """Take the typical spread as known."""
        self.chances = _LOG_SPREAD_GIVEN_TYPICAL[(SPREADS / spread[..., None]).log().abs().argmin(-1)].exp()

    def variance(self, measured: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
        """Give a typical variance of the deviations, (..., 1), at a task with these measurements or at any."""
        chances = self.chances if measured is None or rows is None else self.given(measured, rows)
        return (chances @ SPREADS.log()).mul(2).exp().unsqueeze(-1)

    def given(self, measured: Tensor, rows: Tensor) -> Tensor:
        """Give `chances` at a task with these measurements."""
        return (self.chances.log() + _log_likelihoods(measured, rows)).softmax(-1)

    def chance_of_more(self, measured: Tensor, rows: Tensor) -> Tensor:
        """Give the chance that a task like the earlier ones deviates as much or more, as the least of each task's."""
        weights = precisions(SPREADS[:, None] ** 2, rows.unsqueeze(-2))
        squares = (weights * less_level(measured.unsqueeze(-2), weights) ** 2).sum(-1)
        freedom = (rows > 0).sum(-1, keepdim=True).double() - 1
        tails = torch.where(freedom > 0, torch.special.gammaincc(freedom.clamp(min=1) / 2, squares / 2), 1)
        return (self.chances * tails).sum(-1).reshape(len(measured), -1).amin(1)


def draw_variances(chances: Tensor, quantiles: Tensor) -> Tensor:
    """Give (draws, ..., 1) variances, from `Spread.chances` and quantiles of (draws, ...)."""
    quantiles = quantiles.movedim(0, -1).expand(*chances.shape[:-1], -1).contiguous()
    places = torch.searchsorted(chances.cumsum(-1)[..., :-1].contiguous(), quantiles)
    return (SPREADS**2).take(places).movedim(-1, 0).unsqueeze(-1)


class PooledMean(NamedTuple):
    """The mean over tasks of some measurements of (tasks, sets, categories), each weighed by its precision.

    Attributes:
        weights: (tasks, sets, categories, categories), for `mixed`.
        doubt: (sets, categories), the mean's variance. It adds to that of a new task's deviations.
    """

    weights: Tensor
    doubt: Tensor

    @classmethod
    def fit(cls, measured: Tensor, rows: Tensor, spread: Spread) -> "PooledMean":
        """Estimate the mean and ``spread`` in turns."""
        eye, variances = torch.eye(rows.shape[-1]), torch.tensor(_EXPECTED_SPREAD**2)
        for _ in range(3):
            each = precisions(variances, rows).unsqueeze(-2)
            projections = each * less_level(eye, each)
            # The identity is a prior of variance 1, which settles the level and any category without rows.
            covariance = torch.linalg.inv(projections.sum(0) + eye)
            weights = covariance @ projections
            spread.fit(deviations := measured - mixed(weights, measured), rows)
            variances = spread.variance(deviations, rows)
        return cls(weights, (covariance.diagonal(dim1=-2, dim2=-1) * len(eye) - 1) / (len(eye) - 1))


def mixed(weights: Tensor, measured: Tensor) -> Tensor:
    """Give the weighted sum, (..., sets, categories), of measurements of (..., tasks, sets, categories)."""
    return torch.einsum("tskj,...tsj->...sk", weights, measured)
