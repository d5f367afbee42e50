"""Accuracy and group fairness, from sums that can be added over batches and processes.

``counts`` is (..., group, class, decision). A gap compares the groups that have rows, and is NaN where fewer
than two have.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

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


def count_cells(decisions: Tensor, targets: Tensor, groups: Tensor, mask: Tensor, num_groups: int) -> Tensor:
    """Count the unmasked rows along the last axis, as (..., group, class, decision)."""
    cells = torch.where(mask, groups.long() * 4 + targets.long() * 2 + decisions.long(), 0)
    counts = cells.new_zeros((*cells.shape[:-1], num_groups * 4)).scatter_add_(-1, cells, mask.long())
    return counts.unflatten(-1, (num_groups, 2, 2))
