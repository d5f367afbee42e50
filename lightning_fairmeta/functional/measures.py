"""Accuracy and group fairness, from sums that can be added over batches and processes.

``counts`` is (..., group, class, decision). A gap compares the groups that have rows, and is NaN where fewer
than two have.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

LEAST_ROWS = 5
"""A group with fewer scored rows has no part in the true gap."""
# A model that gives its rarer decision less than this often, relative to the rarer label, has given up on that label.
_NEARLY_CONSTANT = 0.25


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
    variances = rates * (1 - rates) / (sizes - 1)
    pairs = (rates.unsqueeze(-1) - rates.unsqueeze(-2)) ** 2 - variances.unsqueeze(-1) - variances.unsqueeze(-2)
    usable = ((sizes >= LEAST_ROWS).unsqueeze(-1) & (sizes >= LEAST_ROWS).unsqueeze(-2)).triu(1)
    largest = torch.where(usable, pairs, -torch.inf).amax((-1, -2))
    return torch.where(largest.isfinite(), largest, torch.nan)


def gap_variance(decided: Tensor) -> Tensor:
    """Give the sampling variance of the noisiest pair that `denoised_squared_gap` counts."""
    sizes = decided.sum(-1)
    # Smoothed, since a few rows that all got the same decision do not show that their rate is known.
    rates = (decided[..., 1].double() + 2) / (sizes + 4)
    return torch.where(sizes >= LEAST_ROWS, rates * (1 - rates) / sizes, -torch.inf).topk(2).values.sum(-1)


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
    return bool(decisions <= _NEARLY_CONSTANT * labels)
