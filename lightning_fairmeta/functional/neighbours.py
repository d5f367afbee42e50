"""Individual fairness: do similar rows get the same decision?"""

from typing import NamedTuple

import torch
from torch import Tensor

_DISTANCES_AT_ONCE = 2**21
# Of so many columns, most are indicators of categories that these rows lack, which add nothing to a distance.
_WIDE = 1000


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


def consistency(decisions: Tensor, neighbours: Neighbours | None) -> Tensor:
    """Give Cons: ``1 - mean |decision - mean decision of the row's neighbours|``.

    >>> features = torch.tensor([[0.0], [1], [10], [11]])
    >>> consistency(torch.tensor([1, 0, 1, 1]), find_neighbours(features, k=1)).item()
    0.5
    """
    if neighbours is None:
        return torch.tensor(torch.nan, dtype=torch.float64)
    points, nearest, shares = neighbours
    decisions = decisions.cpu().double()
    positives = decisions.new_zeros(len(nearest)).index_add_(0, points, decisions)
    around = (shares * positives[nearest]).sum(1)[points] - shares[points, 0] * decisions
    return 1 - (decisions - around).abs().mean()
