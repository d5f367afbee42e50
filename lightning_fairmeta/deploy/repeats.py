"""Whether rows are copies of each other, as after a join or an export appended twice. Copies narrow an interval."""

import numpy as np
from torch import Tensor

_LEAST_KINDS, _LEAST_MIXED = 16, 10


def are_copies(features: Tensor, groups: Tensor, targets: Tensor) -> bool:
    """Say whether rows repeat more than different people with equal features explain."""
    kinds = np.unique([hash(row.tobytes()) for row in features.flatten(1).float().numpy()], return_inverse=True)[1]
    cells = (2 * groups + targets.long()).numpy()
    width = cells.max() + 1
    distinct, copies = np.unique(kinds * width + cells, return_counts=True)
    multiplied = len(copies) >= _LEAST_KINDS and bool(np.gcd.reduce(copies) > 1)
    return (
        multiplied
        or _one_count_stands_out(copies)
        or _never_differ(np.bincount(kinds), distinct // width, distinct % width)
    )


def _one_count_stands_out(copies: np.ndarray) -> bool:
    """Among independent draws from any population, k! times the number of rows that occur k times is log-convex."""
    rows = np.r_[np.bincount(copies), 0]
    before, own, after = rows[1:-2], rows[2:-1], rows[3:]

    def at_most(count: np.ndarray) -> np.ndarray:
        return count + 2 * np.sqrt(count) + 2

    return bool((own - 3 * np.sqrt(own) > np.sqrt(1.5 * at_most(before) * at_most(after))).any())


def _never_differ(sizes: np.ndarray, kinds: np.ndarray, cells: np.ndarray) -> bool:
    """Different people with equal features differ now and then in their group or label, and copies never do."""
    shares = np.bincount(cells) / len(cells)
    by_chance = (sizes > 1).sum() * (1 - (shares**2).sum())
    return bool(by_chance >= _LEAST_MIXED and (np.bincount(kinds) > 1).sum() < by_chance / 30)
