"""A quick hash of encoded rows, by which copies and rows of the training table are recognised."""

import numpy as np
from torch import Tensor

from lightning_fairmeta.features.encoding import CompactRows

# Values are rounded to so many steps of a standard deviation, so that a row is still known after a trip through text.
_STEPS = np.float32(2**17)


def row_hashes(features: Tensor | CompactRows) -> np.ndarray:
    """Return a 64-bit hash of each row, which is the same in both forms of the rows."""
    if isinstance(features, Tensor):
        values = features.flatten(1).float().numpy()
        return mixed(_weighted_bits(values, _multipliers(values.shape[1])))
    multipliers = _multipliers(features.width)
    totals = _weighted_bits(features.numbers, multipliers[features.number_places])
    of_indicators = np.append(multipliers * np.uint64(_STEPS.view(np.uint32)), np.uint64(0))
    for codes, start in zip(features.categories.T, features.starts, strict=True):
        totals += of_indicators[np.where(codes >= 0, start + codes, -1)]
    return mixed(totals)


def run_hashes(hashes: np.ndarray, run: int) -> np.ndarray:
    """Return a hash of every ``run`` consecutive rows, a power of two, from the hashes of single rows."""
    length = 1
    while length < run:
        hashes = mixed(hashes[:-length] * np.uint64(3) + hashes[length:])
        length *= 2
    return hashes


def _multipliers(width: int) -> np.ndarray:
    return mixed(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)


def _weighted_bits(values: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    # Adding 0 turns -0 into 0, whose bits differ.
    rounded = np.rint(values * _STEPS) + np.float32(0)
    return np.einsum("rc,c->r", rounded.view(np.uint32), multipliers, dtype=np.uint64)


def mixed(values: np.ndarray) -> np.ndarray:
    """Apply the finaliser of SplitMix64, after which every bit depends on every input bit."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
