"""Whether a model is being judged on the rows that it adapted on, without keeping those rows."""

import hashlib

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom
from torch import Tensor

_SHUFFLES, _MOST_KINDS = 1000, 3000


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def fingerprint(features: Tensor, groups: Tensor, index: pd.Index) -> Tensor:
    """Give two hashes of each row, (rows, 2): of its features and group, and of those with its index."""
    # In half precision, so that a row is still known after a trip through a text file.
    values = features.flatten(1).float().numpy() + 0.0
    values = values if not features.is_floating_point() else values.clip(-6e4, 6e4).astype(np.float16)
    contents = [row.tobytes() + str(group).encode() for row, group in zip(values, groups.tolist(), strict=True)]
    pairs = [(_digest(own), _digest(own + str(name).encode())) for own, name in zip(contents, index, strict=True)]
    return torch.tensor(pairs, dtype=torch.long).reshape(-1, 2)


def overlaps(first: Tensor, second: Tensor) -> bool:
    """Say whether two sets of fingerprints share more rows than different people with equal features explain."""
    small, large = sorted((first.numpy(), second.numpy()), key=len)
    if not len(small):
        return False
    _, kinds, totals = np.unique(np.r_[small[:, 0], large[:, 0]], return_inverse=True, return_counts=True)
    own = np.bincount(kinds[: len(small)], minlength=len(totals))
    same_index = np.isin(small[:, 1], large[:, 1]).sum()
    if same_index == len(small) or np.array_equal(2 * own, totals):
        return True
    # Two people at the same index are of one kind no more often than any two people.
    others = totals - own
    chance = ((others * (others - 1)).sum() + 1) / (len(large) * (len(large) - 1) + 1)
    return bool(binom.sf(same_index - 1, len(small), chance) < 1 / _SHUFFLES) or _alike_beyond_chance(own, totals)


def _alike_beyond_chance(own: np.ndarray, totals: np.ndarray) -> bool:
    """Say whether more rows pair off between the two sets than in any random division of all their rows."""
    repeated = np.flatnonzero(totals > 1)[:_MOST_KINDS]
    sizes = np.r_[totals[repeated], totals.sum() - totals[repeated].sum()]
    divisions = np.random.default_rng(0).multivariate_hypergeometric(sizes, own.sum(), _SHUFFLES)[:, :-1]
    by_chance = np.minimum(divisions, totals[repeated] - divisions).sum(1)
    return bool(np.minimum(own, totals - own)[repeated].sum() > by_chance.max())
