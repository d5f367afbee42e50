"""Whether a model is being judged on the rows that it adapted on, without keeping those rows."""

import hashlib

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom
from torch import Tensor

_LEVEL = 0.001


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
    # Where few kinds of rows exist, equal features prove nothing, but an equal index beside them does.
    if np.isin(small[:, 1], large[:, 1]).mean() > 0.75:
        return True
    _, counts = np.unique(large[:, 0], return_counts=True)
    with_a_twin = counts[counts > 1].sum()
    shared = np.isin(np.unique(small[:, 0]), large[:, 0]).sum()
    chance = min(1.0, (with_a_twin + 3 * np.sqrt(2 * with_a_twin) + 2) / len(large))
    return bool(binom.sf(shared - 1, len(small), chance) < _LEVEL or (shared == len(small) > 4 and chance < 0.9))
