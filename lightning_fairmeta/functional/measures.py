"""Accuracy and group fairness, from sums that can be added over batches and processes.

``counts`` is (..., group, class, decision). A gap compares the groups that have rows, and is NaN where fewer
than two have.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

LEAST_ROWS = 5
"""A group with fewer scored rows has no part in the true gap."""
NEARLY_CONSTANT = 0.25
"""A model whose rarer decisions are this rare, relative to the rarer labels, has given up on those labels."""


def group_sums(scores: Tensor, groups: Tensor, mask: Tensor, num_groups: int) -> Tensor:
    """Give each group's number of unmasked rows and their sum of scores, as (..., groups, 2)."""
    inside = one_hot(torch.where(mask, groups.long(), 0), num_groups) * mask.unsqueeze(-1)
    totals = (inside * torch.where(mask, scores, 0).unsqueeze(-1)).sum(-2)
    return torch.stack([inside.sum(-2).to(scores.dtype), totals], dim=-1)


def covariance(sums: Tensor) -> Tensor:
    """Give the DBC from `group_sums`: the largest ``|mean((s - mean s) * score)|`` of a group against the rest."""
    sizes, totals = sums.unbind(-1)
    size = sizes.sum(-1, keepdim=True)
    each = (totals - sizes / size * totals.sum(-1, keepdim=True)) / size
    return torch.where((sizes > 0).sum(-1) >= 2, each.abs().amax(-1), torch.nan)


class Moments(NamedTuple):
    """Each group's number of rows, and the mean and variance of their values, as (..., outputs, groups)."""

    sizes: Tensor
    means: Tensor
    variances: Tensor

    def gap(self) -> Tensor:
        """Give the largest difference between two groups' means, over the outputs."""
        spread = self.means.nan_to_num(-torch.inf).amax(-1) - self.means.nan_to_num(torch.inf).amin(-1)
        return torch.where((self.sizes > 0).sum(-1) >= 2, spread, torch.nan).amax(-1)


def group_moments(values: Tensor, groups: Tensor, mask: Tensor, num_groups: int) -> Moments:
    """Take float64 values of (..., rows, outputs). A group without rows gets NaN."""
    inside = (one_hot(torch.where(mask, groups.long(), 0), num_groups) * mask.unsqueeze(-1)).double()
    values = torch.where(mask.unsqueeze(-1), values, 0).mT
    sizes = inside.sum(-2, keepdim=True)
    means = values @ inside / sizes
    return Moments(sizes.expand_as(means), means, (values - means.nan_to_num() @ inside.mT).square() @ inside / sizes)


def distribution_gap(values: Tensor, groups: Tensor, mask: Tensor, num_groups: int) -> Tensor:
    """Give the largest parity gap that any threshold on some numbers would leave: the Kolmogorov-Smirnov distance.

    >>> distribution_gap(torch.tensor([1.0, 2, 3, 4]), torch.tensor([0, 1, 0, 1]), torch.ones(4, dtype=torch.bool), 2)
    tensor(0.5000, dtype=torch.float64)
    """
    ordered, order = values.masked_fill(~mask, torch.inf).sort()
    inside = one_hot(torch.where(mask, groups.long(), 0).gather(-1, order), num_groups) * ordered.isfinite()[..., None]
    sizes = inside.sum(-2, keepdim=True)
    shares = inside.cumsum(-2).double() / sizes
    # No threshold lies between two equal values.
    distances = (shares.nan_to_num(0).amax(-1) - shares.nan_to_num(1).amin(-1)) * (ordered != ordered.roll(-1, -1))
    return torch.where((sizes > 0).sum((-1, -2)) >= 2, distances.amax(-1), torch.nan)


def _spread(decided: Tensor) -> Tensor:
    sizes = decided.sum(-1)
    rates = decided[..., 1].double() / sizes
    spread = rates.nan_to_num(0).amax(-1) - rates.nan_to_num(1).amin(-1)
    return torch.where((sizes > 0).sum(-1) >= 2, spread, torch.nan)


def parity_gap(counts: Tensor) -> Tensor:
    """Give Disc: the largest minus the smallest of the groups' rates of positive decisions."""
    return _spread(counts.sum(-2))


def opportunity_gap(counts: Tensor) -> Tensor:
    """Give the largest minus the smallest of the groups' true positive rates."""
    return _spread(counts[..., 1, :])


def odds_gap(counts: Tensor) -> Tensor:
    """Give the larger of the gaps in true and in false positive rates."""
    return torch.maximum(_spread(counts[..., 0, :]), _spread(counts[..., 1, :]))


def denoised_squared_gap(decided: Tensor) -> Tensor:
    """Estimate the square of the gap that endless rows would show, from counts of (..., groups, decision).

    It is ``gap ** 2 - variance``, which is unbiased and may be negative. Only groups with `LEAST_ROWS`
    count. With more than two it is the largest over the pairs, which errs toward the larger gap.
    """
    sizes = decided.sum(-1)
    rates = decided[..., 1].double() / sizes
    return denoised_square(sizes, rates, rates * (1 - rates) / (sizes - 1))


def denoised_square(sizes: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """Do the same from any means of (..., groups) and their sampling variances."""
    pairs = (means.unsqueeze(-1) - means.unsqueeze(-2)) ** 2 - variances.unsqueeze(-1) - variances.unsqueeze(-2)
    usable = ((sizes >= LEAST_ROWS).unsqueeze(-1) & (sizes >= LEAST_ROWS).unsqueeze(-2)).triu(1)
    largest = torch.where(usable, pairs, -torch.inf).amax((-1, -2))
    return torch.where(largest.isfinite(), largest, torch.nan)


def gap_variance(decided: Tensor) -> Tensor:
    """Give the sampling variance of the noisiest pair that `denoised_squared_gap` counts."""
    sizes = decided.sum(-1)
    # Smoothed, since a few rows that all got the same decision do not show that their rate is known.
    rates = (decided[..., 1].double() + 2) / (sizes + 4)
    return noisiest_pair(sizes, rates * (1 - rates) / sizes)


def noisiest_pair(sizes: Tensor, variances: Tensor) -> Tensor:
    """Do the same from the sampling variances of (..., groups)."""
    return torch.where(sizes >= LEAST_ROWS, variances, -torch.inf).topk(2).values.sum(-1)


def accuracy(counts: Tensor) -> Tensor:
    """Give the share of right decisions."""
    confusion = counts.sum(-3).double()
    return confusion.diagonal(dim1=-2, dim2=-1).sum(-1) / confusion.sum((-1, -2))


def balanced_accuracy(counts: Tensor) -> Tensor:
    """Give the mean of the two labels' shares of right decisions; NaN where a label has no rows."""
    confusion = counts.sum(-3).double()
    return (confusion.diagonal(dim1=-2, dim2=-1) / confusion.sum(-1)).mean(-1)


def is_constant(counts: Tensor) -> Tensor:
    """Say whether every row got the same decision, which closes every gap and is of no use."""
    return (counts.sum((-3, -2)) == 0).any(-1)


def is_nearly_constant(selection_rates: Any, positive_rates: Any) -> bool:
    """Say whether a model hardly ever gives one of the decisions, from one task's rates or from several tasks'."""
    decisions, labels = (
        (0.5 - (torch.as_tensor(rates, dtype=torch.float64) - 0.5).abs()).nanmean()
        for rates in (selection_rates, positive_rates)
    )
    return bool(decisions <= NEARLY_CONSTANT * labels)


def in_words(measure: str) -> str:
    return measure.replace("_", " ").replace("rmse", "RMSE")
