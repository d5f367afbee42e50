"""Whether rows are independent evidence: other people than the model adapted on, and each of them once.

Overlap is found from hashes, so that no row is kept. Copies, as after a join, would narrow an interval.
"""

import hashlib

import numpy as np
import pandas as pd
import scipy
import torch
from torch import Tensor

_SHUFFLES, _MOST_KINDS = 1000, 3000
_LEAST_KINDS, _LEAST_MIXED = 16, 10


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def fingerprint(features: Tensor, groups: Tensor, index: pd.Index) -> Tensor:
    """Give two hashes of each row, (rows, 2): of its features and group, and of those with its index."""
    # In half precision, so that a row is still known after a trip through a text file.
    values = features.flatten(1).float().numpy() + 0.0
    values = values if not features.is_floating_point() else values.clip(-6e4, 6e4).astype(np.float16)
    contents = [row.tobytes() + str(group).encode() for row, group in zip(values, groups.tolist(), strict=True)]
    pairs = [(_digest(row), _digest(row + str(name).encode())) for row, name in zip(contents, index, strict=True)]
    return torch.tensor(pairs, dtype=torch.long).reshape(-1, 2)


def overlaps(first: Tensor, second: Tensor) -> bool:
    """Say whether two sets of fingerprints share more rows than different people with equal features explain."""
    small, large = sorted((first.numpy(), second.numpy()), key=len)
    if not len(small):
        return False
    _, kinds, totals = np.unique(np.r_[small[:, 0], large[:, 0]], return_inverse=True, return_counts=True)
    in_small = np.bincount(kinds[: len(small)], minlength=len(totals))
    same_index = np.isin(small[:, 1], large[:, 1]).sum()
    if same_index == len(small) or np.array_equal(2 * in_small, totals):
        return True
    # Two people at the same index are of one kind no more often than any two people.
    others = totals - in_small
    chance = ((others * (others - 1)).sum() + 1) / (len(large) * (len(large) - 1) + 1)
    return bool(scipy.stats.binom.sf(same_index - 1, len(small), chance) < 1 / _SHUFFLES) or _alike_beyond_chance(
        in_small, totals
    )


def _alike_beyond_chance(in_small: np.ndarray, totals: np.ndarray) -> bool:
    """Say whether more rows pair off between the two sets than in any random division of all their rows."""
    repeated = np.flatnonzero(totals > 1)[:_MOST_KINDS]
    sizes = np.r_[totals[repeated], totals.sum() - totals[repeated].sum()]
    divisions = np.random.default_rng(0).multivariate_hypergeometric(sizes, in_small.sum(), _SHUFFLES)[:, :-1]
    by_chance = np.minimum(divisions, totals[repeated] - divisions).sum(1)
    return bool(np.minimum(in_small, totals - in_small)[repeated].sum() > by_chance.max())


def are_copies(hashes: np.ndarray, groups: np.ndarray, targets: np.ndarray) -> bool:
    """Say whether rows repeat more than different people with equal features explain, given their `row_hashes`."""
    _, kinds, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    groups = groups - groups.min(initial=0)
    values, labels = np.unique(targets, return_inverse=True)
    candidates = [len(values) * groups + labels]
    if 2 * len(sizes) <= len(kinds):
        # The visits of one person share a group, and may differ in their label. It takes many to tell them from people.
        candidates.append(groups)
    for cells in candidates:
        width = cells.max(initial=0) + 1
        distinct, copies = np.unique(kinds * width + cells, return_counts=True)
        if _are_multiplied(copies) or _never_differ(sizes, distinct // width, distinct % width):
            return True
    return False


def one_row_a_person(people: np.ndarray) -> np.ndarray:
    """Return the places of as many rows as some people's are worth, spread evenly over all (Kish).

    Where everybody has equally many rows, that is one of each.
    """
    sizes = np.unique(people, return_counts=True)[1]
    worth = max(1, round(len(people) ** 2 / (sizes**2).sum()))
    return people.argsort(kind="stable")[((np.arange(worth) + 0.5) * len(people) / worth).astype(int)]


def _are_multiplied(copies: np.ndarray) -> bool:
    return (len(copies) >= _LEAST_KINDS and bool(np.gcd.reduce(copies) > 1)) or _one_count_stands_out(copies)


def _one_count_stands_out(copies: np.ndarray) -> bool:
    """Among independent draws from any population, k! times the number of rows that occur k times is log-convex."""
    rows = np.r_[np.bincount(copies), 0]
    before, middle, after = rows[1:-2], rows[2:-1], rows[3:]

    def at_most(count: np.ndarray) -> np.ndarray:
        return count + 2 * np.sqrt(count) + 2

    return bool((middle - 3 * np.sqrt(middle) > np.sqrt(1.5 * at_most(before) * at_most(after))).any())


def _never_differ(sizes: np.ndarray, kinds: np.ndarray, cells: np.ndarray) -> bool:
    """Different people with equal features differ now and then in their group or label, and copies never do."""
    shares = np.bincount(cells) / len(cells)
    by_chance = (sizes > 1).sum() * (1 - (shares**2).sum())
    return bool(by_chance >= _LEAST_MIXED and (np.bincount(kinds) > 1).sum() < by_chance / 30)
