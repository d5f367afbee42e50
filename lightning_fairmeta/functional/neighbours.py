"""Individual fairness: do similar rows get the same decision?"""

from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

_DISTANCES_AT_ONCE = 2**21
# Of so many columns, most are indicators of categories that these rows lack, which add nothing to a distance.
_WIDE = 1000
# Up to so many rows, the calls for one task cost more than its distances.
_SMALL_TASK = 400


class Neighbours(NamedTuple):
    """The k nearest neighbours of some rows, which depend on their features alone.

    Rows with equal features are one *point*. Where only some of a point's rows fit among the k, each counts in
    part, so the order of the rows has no effect.

    Attributes:
        points: (rows,), each row's point.
        nearest: (points, up to k + 1), the nearest points, beginning with the point itself.
        shares: the same shape: how much one row at that point counts, of k in all.
    """

    points: Tensor
    nearest: Tensor
    shares: Tensor


def find_neighbours(features: Tensor, k: int) -> Neighbours | None:
    """Find neighbours by Euclidean distance, a block of rows at a time. None where there are not k others."""
    if len(features) <= k:
        return None
    flat = features.detach().cpu().reshape(len(features), -1)
    if flat.shape[1] > _WIDE and (varying := flat.amax(0) != flat.amin(0)).any():
        flat = flat[:, varying]
    places, points, sizes = flat.double().unique(dim=0, return_inverse=True, return_counts=True)
    # Distances come from inner products, which lose their digits far from the origin.
    places -= places.median(0).values
    norms = places.square().sum(1)
    nearest = torch.empty(len(places), min(k + 1, len(places)), dtype=torch.long)
    block = max(1, _DISTANCES_AT_ONCE // len(places))
    for start in range(0, len(places), block):
        distances = torch.addmm(norms, places[start : start + block], places.T, alpha=-2)
        distances.diagonal(start).fill_(-torch.inf)
        nearest[start : start + block] = distances.topk(nearest.shape[1], largest=False).indices
    offered = sizes[nearest]
    offered[:, 0] -= 1
    taken = (k - (offered.cumsum(1) - offered)).clamp(min=0).minimum(offered)
    return Neighbours(points, nearest, taken.double() / (k * offered.clamp(min=1)))


def consistency(decisions: Tensor, neighbours: Neighbours | None, mask: Tensor | None = None) -> Tensor:
    """Give Cons: ``1 - mean |decision - mean decision of the row's neighbours|``, for each task where there is a mask.

    >>> features = torch.tensor([[0.0], [1], [10], [11]])
    >>> consistency(torch.tensor([1, 0, 1, 1]), find_neighbours(features, k=1)).item()
    0.5
    """
    if neighbours is None:
        return torch.tensor(torch.nan, dtype=torch.float64)
    points, nearest, shares = neighbours
    mask = torch.ones(len(points), dtype=torch.bool) if mask is None else mask
    decisions = (decisions.cpu() * mask).double().flatten()
    positives = decisions.new_zeros(len(nearest)).index_add_(0, points, decisions)
    around = (shares * positives[nearest]).sum(1)[points] - shares[points, 0] * decisions
    return 1 - ((decisions - around).abs().view(mask.shape) * mask).sum(-1) / mask.sum(-1)


def consistency_of_classes(decisions: Tensor, neighbours: Neighbours | None, mask: Tensor | None = None) -> Tensor:
    """Return the share of a row's neighbours that get its own decision."""
    # A neighbour with another decision differs in two of the classes.
    differing = [1 - consistency(decisions == chosen, neighbours, mask) for chosen in decisions.unique()]
    return 1 - torch.stack(differing).sum(0) / 2


def neighbours_within_tasks(features: Tensor, mask: Tensor, k: int) -> Neighbours:
    """Do `find_neighbours` for each task of a padded batch, whose rows are then numbered through.

    The rows of a task that has not k others get shares of NaN.
    """
    tasks, rows = mask.shape
    sizes = mask.sum(1)
    points = torch.arange(tasks * rows).view(tasks, rows)
    nearest = points.unsqueeze(2).repeat(1, 1, k + 1)
    shares = torch.full((tasks, rows, k + 1), 1 / k, dtype=torch.float64)
    shares[..., 0] = 0
    open_question = sizes > k
    if k + 1 < rows <= _SMALL_TASK:
        size = max(1, _DISTANCES_AT_ONCE // 8 // rows**2)
        found, tied = map(
            torch.cat, zip(*map(_nearest, features.split(size), mask.split(size), repeat(k)), strict=True)
        )
        nearest[..., 1:] = found + points[:, :1, None]
        open_question &= tied
    for task in open_question.nonzero().flatten().tolist():
        own = find_neighbours(features[task, mask[task]], k)
        assert own is not None
        count, width = own.nearest.shape
        points[task, mask[task]] = task * rows + own.points
        shares[task] = 0
        nearest[task, :count, :width] = task * rows + own.nearest
        shares[task, :count, :width] = own.shares
    shares[sizes <= k] = torch.nan
    return Neighbours(points.flatten(), nearest.flatten(0, 1), shares.flatten(0, 1))


def _nearest(features: Tensor, mask: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Give each row's k nearest others in its task, and for each task whether a tie leaves those of any row open."""
    places = features.reshape(*mask.shape, -1).double()
    places = places - places[:, :1]
    norms = places.square().sum(2)
    distances = torch.baddbmm(norms.masked_fill(~mask, torch.inf).unsqueeze(1), places, places.mT, alpha=-2)
    distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    least, found = distances.topk(k + 1, largest=False)
    tied = least[..., k] - least[..., k - 1] <= 1e-9 * norms.amax(1, keepdim=True)
    return found[..., :k], (tied & mask).any(1)
