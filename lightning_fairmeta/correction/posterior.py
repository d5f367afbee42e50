"""The posterior of a task's true rates of positive decisions, in contrasts.

A *contrast* is a group's rate minus the task's, in standard deviations of one decision. On that scale its sampling
variance is one over the group's rows, whatever share of the rows is selected.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from lightning_fairmeta.correction.variation import centred, draw_variances, precisions, shrink

DRAWS = 256
"""A power of two, at which Sobol's points are balanced. The search's time grows in proportion."""


@cache
def _uniforms(count: int, *shape: int) -> Tensor:
    """Return quasi-random numbers strictly between 0 and 1, of (count, *shape), the same at every call."""
    with torch.inference_mode(False):
        engine = SobolEngine(torch.Size(shape).numel(), scramble=True, seed=0)
        return engine.draw(count, dtype=torch.float64).clamp(1e-6, 1 - 1e-6).view(count, *shape)


def standard_deviations(rates: Tensor) -> Tensor:
    """Return the standard deviation of one decision at some rates, with a new last axis for the groups."""
    return (rates * (1 - rates)).sqrt().unsqueeze(-1)


class Posterior(NamedTuple):
    """The distribution of a task's true contrasts around their posterior mean. The axes are (..., sets, groups).

    Attributes:
        levels: (..., sets), the task's rate of positive decisions.
        shares: The groups' shares of each set.
        rows: The effective number of the task's rows.
        measured: The contrasts on those rows, minus their prior mean.
        spread_probabilities: (..., sets, spreads), see `Spread.posterior`.
        mean_variance: The variance of the prior mean, which adds to that of the deviations.
        imputation_variance: The variance that comes of imputed labels, which no number of unlabelled rows removes.
    """

    levels: Tensor
    shares: Tensor
    rows: Tensor
    measured: Tensor
    spread_probabilities: Tensor
    mean_variance: Tensor
    imputation_variance: Tensor

    def _draws(self, count: int) -> tuple[Tensor, Tensor]:
        """Draw the prior variances of the deviations, and four arrays of standard normal numbers."""
        *tasks, sets, groups = self.rows.shape
        quantiles = _uniforms(count, 4 * groups + 1, sets)
        normals = torch.special.ndtri(quantiles[:, 1:]).unflatten(1, (4, groups)).permute(1, 3, 2, 0)
        # With the draws side by side in memory, all that follows runs on vectors.
        normals = normals.contiguous().view(4, *[1] * len(tasks), sets, groups, count)
        variances = draw_variances(self.spread_probabilities, quantiles[:, 0]).movedim(0, -1)
        variances = variances + self.mean_variance.unsqueeze(-1)
        return variances.movedim(-1, 0), normals.movedim(-1, 1)

    def shrinkage(self) -> Tensor:
        """Return the matrices, (..., sets, groups, groups), that take ``measured`` to its posterior mean."""
        variances = self._draws(DRAWS)[0].movedim(0, -1)
        weights = precisions(variances, self.rows.unsqueeze(-1))
        factors = variances * weights
        level_weights = (weights / weights.sum(-2, keepdim=True)).nan_to_num()
        return factors.mean(-1).diag_embed() - factors @ level_weights.mT / DRAWS

    def errors(self, count: int = DRAWS, more_rows: Tensor | float = 0.0) -> Tensor:
        """Draw the true contrasts minus their posterior mean, (count, ..., sets, groups), after ``more_rows``.

        Each draw is a task from the prior, minus what would be inferred about it. The draws are the same at every call,
        so the difference between those for two numbers of rows is what the further rows would reveal.
        """
        variances, (deviation, noise, later_noise, imputation_noise) = self._draws(count)
        true = variances.sqrt() * deviation
        rows = self.rows + more_rows
        noise = ((self.rows.sqrt() * noise + (rows - self.rows).sqrt() * later_noise) / rows).nan_to_num()
        errors = true - shrink(true + noise, variances, rows) + self.imputation_variance.sqrt() * imputation_noise
        # The spread is uncertain too, and a wider one would have shrunk the measurement less.
        means = shrink(self.measured, variances, self.rows)
        return errors + (means - means.mean(0)) * ((1 + self.rows * variances) / (1 + rows * variances)).sqrt()

    def rates(self, contrasts: Tensor) -> Tensor:
        """Return the rates of positive decisions that some contrasts of (..., sets, groups) mean."""
        return self.levels[..., None] + standard_deviations(self.levels) * centred(contrasts, self.shares)

    def rate_errors(self, more_rows: Tensor | float = 0.0, count: int = DRAWS) -> Tensor:
        """Draw `errors` as differences of rates."""
        return self.rates(self.errors(count, more_rows)) - self.levels[..., None]
