"""What is known about the true rates of one task's groups. All is in the contrasts that `solver` defines."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.correction.variation import draw_variances, less_level, precisions, shrink, uniforms

DRAWS = 256


def standard_deviations(levels: Tensor) -> Tensor:
    """Give that of one decision, from rates of positive decisions, with a new last axis for the groups."""
    return (levels * (1 - levels)).sqrt().unsqueeze(-1)


class Belief(NamedTuple):
    """How a task's true contrasts are distributed around their expected values. The axes are (..., sets, groups).

    Attributes:
        levels: (sets,), the task's rate of positive decisions.
        shares: Of the groups in each set.
        rows: What the task's own rows are worth.
        measured: The contrasts on those rows, less the ones that earlier tasks lead one to expect.
        chances: (sets, spreads), see `Spread.chances`.
        doubt: A variance that adds to that of the spread.
        hidden: A variance that no number of unlabelled rows removes.
    """

    levels: Tensor
    shares: Tensor
    rows: Tensor
    measured: Tensor
    chances: Tensor
    doubt: Tensor
    hidden: Tensor

    def _draws(self, count: int) -> tuple[Tensor, Tensor]:
        """Give variances of the deviations, and four arrays of standard normal numbers."""
        *tasks, sets, groups = self.rows.shape
        quantiles = uniforms(count, 4 * groups + 1, sets)
        normals = torch.special.ndtri(quantiles[:, 1:]).unflatten(1, (4, groups)).permute(1, 3, 2, 0)
        # With the draws side by side in memory, all that follows runs on vectors.
        normals = normals.contiguous().view(4, *[1] * len(tasks), sets, groups, count).movedim(-1, 1)
        variances = draw_variances(self.chances, quantiles[:, 0]).movedim(0, -1) + self.doubt.unsqueeze(-1)
        return variances.movedim(-1, 0), normals

    def trust(self) -> Tensor:
        """Give the matrices, (..., sets, groups, groups), that take ``measured`` to the expected deviations."""
        variances = self._draws(DRAWS)[0].movedim(0, -1)
        weights = precisions(variances, self.rows.unsqueeze(-1))
        kept, of_level = variances * weights, (weights / weights.sum(-2, keepdim=True)).nan_to_num()
        return kept.mean(-1).diag_embed() - kept @ of_level.mT / DRAWS

    def errors(self, count: int = DRAWS, more: Tensor | float = 0.0) -> Tensor:
        """Draw true less expected contrasts, (count, ..., sets, groups), as they will be with ``more`` rows.

        Each draw is a task from the model, less what would be inferred about it. The draws are the same at every call,
        so the difference between those for two numbers of rows is what the further rows would reveal.
        """
        variances, (deviation, noise, later_noise, hidden) = self._draws(count)
        true, rows = variances.sqrt() * deviation, self.rows + more
        noise = ((self.rows.sqrt() * noise + (rows - self.rows).sqrt() * later_noise) / rows).nan_to_num()
        errors = true - shrink(true + noise, variances, rows) + self.hidden.sqrt() * hidden
        # A wider spread would have trusted the measurement further.
        inferred = shrink(self.measured, variances, self.rows)
        return errors + (inferred - inferred.mean(0)) * ((1 + self.rows * variances) / (1 + rows * variances)).sqrt()

    def rates(self, contrasts: Tensor) -> Tensor:
        """Give the rates of positive decisions that some contrasts of (..., sets, groups) mean."""
        return self.levels[..., None] + standard_deviations(self.levels) * less_level(contrasts, self.shares)
