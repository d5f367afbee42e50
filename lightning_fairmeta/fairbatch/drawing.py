"""Which rows make up a batch, given the cells' shares."""

import math
from collections.abc import Sequence

import numpy as np

_GOLDEN = (5**0.5 - 1) / 2
_LEAST_KEPT = 0.1


def quotas(shares: np.ndarray, size: int, offset: float) -> np.ndarray:
    """Round shares to whole rows that add up to ``size``. Over offsets spread in [0, 1), no cell gains or loses.

    >>> quotas(np.array([0.25, 0.25, 0.5]), 6, offset=0.7).tolist()
    [2, 1, 3]
    """
    totals = shares.cumsum()
    edges = np.minimum((totals / totals[-1] * size + offset).astype(np.int64), size)
    edges[1:] -= edges[:-1].copy()
    return edges


def split_by_cell(cells: np.ndarray, count: int, kept: np.ndarray | None = None) -> list[np.ndarray]:
    """Give the rows of each of ``count`` cells, or only those that are ``kept``."""
    rows = np.arange(len(cells)) if kept is None else np.flatnonzero(kept)
    # NumPy sorts narrow integers in linear time.
    own = cells[rows].astype(np.min_scalar_type(count))
    return np.split(rows[own.argsort(kind="stable")], np.bincount(own, minlength=count).cumsum()[:-1])


class Deck:
    """Deals batches of ``size`` rows. No row of a cell comes again before all its others have come.

    What it deals depends only on its key and on the shares that it was given so far.
    """

    def __init__(self, pools: Sequence[np.ndarray], size: int, key: Sequence[int]) -> None:
        self._generator, self._size = np.random.default_rng(key), size
        self._pools = [self._generator.permutation(pool) for pool in pools]
        self._used = [0] * len(pools)
        self._offset = self._generator.random()

    def deal(self, shares: np.ndarray) -> np.ndarray:
        """Give the next batch, in random order."""
        self._offset = (self._offset + _GOLDEN) % 1
        parts: list[np.ndarray] = []
        for cell, wanted in enumerate(quotas(shares, self._size, self._offset).tolist()):
            while wanted:
                if self._used[cell] == len(self._pools[cell]):
                    self._turn_over(cell)
                parts.append(self._pools[cell][self._used[cell] :][:wanted])
                self._used[cell] += len(parts[-1])
                wanted -= len(parts[-1])
        return self._generator.permutation(np.concatenate(parts))

    def _turn_over(self, cell: int) -> None:
        pool, self._used[cell] = self._pools[cell], 0
        if not len(pool):
            raise ValueError(f"Cell {cell} has a share and no rows.")
        # Shuffling only within halves, and small cells not at all, keeps a row from coming twice in one batch.
        if len(pool) >= 2 * self._size:
            self._pools[cell] = np.concatenate([self._generator.permutation(half) for half in np.array_split(pool, 2)])


def select_clean(losses: np.ndarray, cells: np.ndarray, clean_share: float, shares: np.ndarray) -> np.ndarray:
    """Say which rows' labels are likely clean, to train on those (Roh, Lee, Whang and Suh, NeurIPS 2021).

    Rows join the selection S in order of rising loss, for as long as |S| stays within ``clean_share`` of all rows.
    So must every cell's ``|S| + |S_yz| - λ_yz |S_y|``, as published, where λ_yz is the cell's share of
    its label. A hard cell could be left out altogether, so each keeps at least its easiest tenth.
    """
    order = losses.argsort(kind="stable")
    ranked, surplus, kept = cells[order], np.zeros(len(cells)), np.zeros(len(cells), dtype=bool)
    for cell in np.unique(cells):
        inside = ranked == cell
        kept[order[inside][: math.ceil(_LEAST_KEPT * inside.sum())]] = True
        label, group = divmod(cell, shares.shape[1])
        of_label = (ranked // shares.shape[1] == label).cumsum()
        wanted = shares[label, group] / max(shares[label].sum(), 1e-300) * of_label
        surplus = np.maximum(surplus, inside.cumsum() - wanted)
    over = np.arange(1, len(cells) + 1) + surplus > clean_share * len(cells) + 1e-9
    kept[order[: over.argmax() if over.any() else None]] = True
    return kept
