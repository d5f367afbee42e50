"""The hierarchical model of how tasks differ.

Whatever is measured for each of some categories, such as each group's selection rate, is at a task

    the mean over tasks + a level common to all categories + a deviation for each category

The deviations are normal. Their standard deviation, the task's *spread*, itself varies between tasks around a
typical spread. So they follow Student's t, and a task unlike the others is hardly shrunk once it has the rows to
show it. A measurement adds noise of variance 1 / ``rows``, where ``rows`` is the effective number of rows behind it.

The last axis of every tensor is that of the categories.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor, nn

SPREADS = torch.logspace(-2.5, 0.5, 37, dtype=torch.float64)
"""The grid of spreads, from one that only 100,000 rows would show to one under which tasks share nothing."""
# The fewest at which Student's t has a finite kurtosis.
_DEGREES_OF_FREEDOM = 5
# The mean of the exponential prior on the typical spread, which matters only where there are very few tasks.
_PRIOR_MEAN_SPREAD = 0.25
# The mean and the spread depend on each other only weakly, so their estimates settle at once.
_ALTERNATIONS = 3

# Not in torch, which would start its threads at import. A process that is forked after that hangs.
_GRID = SPREADS.numpy()
_RATIOS = (_GRID[:, None] / _GRID) ** 2
_LOG_SPREAD_GIVEN_TYPICAL = torch.from_numpy(log_softmax(_DEGREES_OF_FREEDOM / 2 * (np.log(_RATIOS) - _RATIOS), -1))
_LOG_PRIOR_OF_TYPICAL = torch.from_numpy(log_softmax(np.log(_GRID) - _GRID / _PRIOR_MEAN_SPREAD))


def precisions(variances: Tensor, rows: Tensor) -> Tensor:
    """Return one over the variance of a measured deviation, from that of the true one. It is 0 without rows."""
    return rows / (1 + rows * variances)


def _total(values: Tensor) -> Tensor:
    if values.shape[-1] > 4:
        return values.sum(-1, keepdim=True)
    # Adding the slices is several times as fast as torch's sum over so short an axis.
    return reduce(torch.add, values.split(1, -1))


def centred(values: Tensor, weights: Tensor) -> Tensor:
    """Return the values minus their weighted mean over the categories."""
    return values - (_total(weights * values) / _total(weights)).nan_to_num()


def shrink(measured: Tensor, variances: Tensor, rows: Tensor) -> Tensor:
    """Return the posterior mean of the deviations, from measured ones and the prior variances of the true ones.

    The gap between two categories keeps the share ``variance / (variance + sampling variance)`` of its size.

    >>> shrink(torch.tensor([0.0, 1.0]), torch.tensor(0.01), torch.tensor([100, 100])).tolist()
    [-0.25, 0.25]
    """
    weights = precisions(variances, rows)
    return variances * weights * centred(measured, weights)


def _log_likelihoods(measured: Tensor, rows: Tensor) -> Tensor:
    """Return the log-likelihood of each of `SPREADS` along the last axis, with the level integrated out."""
    rows = rows.unsqueeze(-2)
    variances = SPREADS[:, None] ** 2
    weights = precisions(variances, rows)
    deviances = weights * centred(measured.unsqueeze(-2), weights) ** 2 + (rows * variances).log1p()
    return -(deviances.sum(-1) + weights.sum(-1).clamp(min=1e-300).log()) / 2


class Spread(nn.Module):
    """The prior of a new task's spread, learned from earlier tasks.

    Attributes:
        chances: The probability of each of `SPREADS`, along the last axis.
    """

    chances: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        probabilities = _LOG_PRIOR_OF_TYPICAL.exp() @ _LOG_SPREAD_GIVEN_TYPICAL.exp()
        self.register_buffer("chances", probabilities.repeat(*shape, 1))

    def fit(self, measured: Tensor, rows: Tensor) -> None:
        """Learn the prior from deviations of (tasks, ..., categories), which were taken from those tasks' mean."""
        num_tasks = ((rows > 0).sum(-1, keepdim=True) > 1).sum(0).double()
        # Bessel's correction: a task lies closer to a mean that includes it, and a single task shows nothing.
        unbiased = measured * (num_tasks / (num_tasks - 1).clamp(min=1)).sqrt()
        of_spreads = _log_likelihoods(unbiased, rows * (num_tasks > 1))
        of_typical = (of_spreads.unsqueeze(-2) + _LOG_SPREAD_GIVEN_TYPICAL).logsumexp(-1).sum(0)
        self.chances = (of_typical + _LOG_PRIOR_OF_TYPICAL).softmax(-1) @ _LOG_SPREAD_GIVEN_TYPICAL.exp()

    def set_typical(self, spread: Tensor) -> None:
        """Take the typical spread as known."""
        nearest = (SPREADS / spread[..., None]).log().abs().argmin(-1)
        self.chances = _LOG_SPREAD_GIVEN_TYPICAL[nearest].exp()

    def posterior(self, measured: Tensor, rows: Tensor) -> Tensor:
        """Return the probability of each of `SPREADS` at a task with these measurements, by Bayes' rule."""
        return (self.chances.log() + _log_likelihoods(measured, rows)).softmax(-1)

    def variance(self, measured: Tensor, rows: Tensor) -> Tensor:
        """Return the `central_variance` of the deviations at a task with these measurements."""
        return central_variance(self.posterior(measured, rows))

    def p_value(self, measured: Tensor, rows: Tensor) -> Tensor:
        """Return the probability that a task like the earlier ones deviates as far, as each task's least."""
        weights = precisions(SPREADS[:, None] ** 2, rows.unsqueeze(-2))
        chi_squared = (weights * centred(measured.unsqueeze(-2), weights) ** 2).sum(-1)
        freedom = (rows > 0).sum(-1, keepdim=True).double() - 1
        tails = torch.where(freedom > 0, torch.special.gammaincc(freedom.clamp(min=1) / 2, chi_squared / 2), 1)
        return (self.chances * tails).sum(-1).reshape(len(measured), -1).amin(1)


def central_variance(probabilities: Tensor) -> Tensor:
    """Return the geometric mean of the deviations' variance as (..., 1), from the probabilities of `SPREADS`."""
    return (2 * (probabilities @ SPREADS.log())).exp().unsqueeze(-1)


def draw_variances(probabilities: Tensor, quantiles: Tensor) -> Tensor:
    """Return variances of (draws, ..., 1), from the probabilities of `SPREADS` and quantiles of (draws, ...)."""
    quantiles = quantiles.movedim(0, -1).expand(*probabilities.shape[:-1], -1).contiguous()
    places = torch.searchsorted(probabilities.cumsum(-1)[..., :-1].contiguous(), quantiles)
    return (SPREADS**2).take(places).movedim(-1, 0).unsqueeze(-1)


class PooledMean(NamedTuple):
    """The precision-weighted mean over tasks of measurements of (tasks, sets, categories).

    Attributes:
        weights: (tasks, sets, categories, categories).
        variance: (sets, categories), that of the mean. It adds to the variance of a new task's deviations.
    """

    weights: Tensor
    variance: Tensor

    @classmethod
    def fit(cls, measured: Tensor, rows: Tensor, spread: Spread) -> "PooledMean":
        """Estimate the mean and ``spread`` in turns."""
        count = rows.shape[-1]
        identity = torch.eye(count)
        variances = torch.tensor(_PRIOR_MEAN_SPREAD**2)
        for _ in range(_ALTERNATIONS):
            weights = precisions(variances, rows).unsqueeze(-2)
            information = weights * centred(identity, weights)
            # The identity is a prior of variance 1, which settles the level and any category without rows.
            covariance = torch.linalg.inv(information.sum(0) + identity)
            variance = (covariance.diagonal(dim1=-2, dim2=-1) * count - 1) / (count - 1)
            mean = cls(covariance @ information, variance)
            deviations = measured - mean.of(measured)
            spread.fit(deviations, rows)
            variances = spread.variance(deviations, rows)
        return mean

    def of(self, measured: Tensor) -> Tensor:
        """Return the mean, (..., sets, categories), of measurements of (..., tasks, sets, categories)."""
        return torch.einsum("tskj,...tsj->...sk", self.weights, measured)
