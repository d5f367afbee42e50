"""From the shares that a rule wants to the rows that make up a batch.

A *pool* is a cell's rows, or those of one label whose group is not known. Arrays over pools are (labels, groups + 1).
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from lightning_fairmeta.core.codebook import places_by_code
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.coding import TrainingRows, distinct, ordered_labels, places, spellings
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes

_LEAST_KEPT = 0.1
_GOLDEN = (5**0.5 - 1) / 2


class Pools:
    """This process's rows, beside how much of each pool all processes hold.

    Args:
        weights: Each row's weight in the user's own sampler.
        owners: The processes that each hold other rows.
        ignored: Labels whose rows are left out.

    Attributes:
        layout: Of all those rows.
        labels: Each row's label by its place in the layout, as is ``groups``, or -1 where it is not known.
        codes: Each row's pool, once flattened, or -1 for a row that is not drawn.
        unsteered: Each pool's share of the batches without FairBatch.
    """

    def __init__(
        self,
        rows: TrainingRows,
        settings: Settings,
        weights: np.ndarray | None,
        owners: Processes,
        ignored: Collection[Any] = (),
    ) -> None:
        spelled = [label for label in spellings(rows.targets, owners) if label not in ignored]
        label_names = ordered_labels(spelled, settings.classes or rows.order)
        group_names = distinct(spellings(rows.groups, owners))
        self.labels = places(rows.targets, label_names)
        self.groups = places(rows.groups, group_names)
        self._weights = weights
        self._shape = len(label_names), len(group_names) + 1
        pools = self.labels * self._shape[1] + self.groups % self._shape[1]
        self.codes = np.where(self.labels >= 0, pools, -1)

        own_sizes = self._count()
        own_amounts = self._count(weights)
        sizes = owners.add(own_sizes)
        amounts = owners.add(own_amounts)
        # The known rows of a label stand for all of its rows.
        weighted = amounts[:, :-1] * _ratio(amounts.sum(1, keepdims=True), amounts[:, :-1].sum(1, keepdims=True))
        positive = settings.positive_among(label_names)
        self.layout = CellLayout(label_names, group_names, sizes[:, :-1], positive, weighted)
        self.total_rows = int(sizes.sum())

        self.unsteered = amounts / amounts.sum()
        self.own_mix = own_amounts / own_amounts.sum()
        # The part of each pool that is this process's.
        self.own_part_to_train = _ratio(own_amounts, amounts)
        self.own_part_to_measure = _ratio(own_sizes, sizes)

    def _count(self, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.codes + 1, weights, math.prod(self._shape) + 1)[1:].reshape(self._shape)

    def split(self, codes: np.ndarray) -> list[np.ndarray]:
        """Return the places of each pool's rows among some codes, where -1 is of no pool."""
        count = math.prod(self._shape)
        # NumPy sorts narrow integers in linear time.
        return places_by_code(codes.astype(np.min_scalar_type(-count - 1)), count)[1:]

    def shares_for(self, wanted: np.ndarray) -> np.ndarray:
        """Return the pools' shares under which batches hold the ``wanted`` shares of the cells, known or not.

        Rows without a group are taken to be like the others of their label. They are drawn as far as the group that
        is wanted least allows, and the known rows make up the rest.
        """
        natural = self.layout.natural
        unknown = self.unsteered[:, -1:]
        if not unknown.any():
            return np.concatenate([wanted, unknown], axis=1)
        kept = self.layout.weights(wanted).min(1, keepdims=True).clip(max=1) * unknown
        of_all = wanted * (1 - unknown[~natural.any(1)].sum())
        known = (of_all - kept * _ratio(natural, natural.sum(1, keepdims=True))).clip(0)
        return np.concatenate([known, kept], axis=1)

    def rows(self, kept: np.ndarray) -> list[np.ndarray]:
        """Return the rows of each pool that are ``kept``, once each."""
        return self.split(np.where(kept, self.codes, -1))

    def weighted_rows(self, kept: np.ndarray, key: list[int]) -> list[np.ndarray]:
        """Return those rows, each as often as its weight asks."""
        pools = self.rows(kept)
        weights = self._weights
        if weights is None:
            return pools
        generator = np.random.default_rng(key)
        return [
            rows.repeat(quotas(weights[rows], len(rows), generator.random())) if weights[rows].any() else rows
            for rows in map(generator.permutation, pools)
        ]


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)


def quotas(shares: np.ndarray, size: int, offset: float) -> np.ndarray:
    """Round shares to whole rows that add up to ``size``. Over offsets spread in [0, 1), no pool gains or loses.

    >>> quotas(np.array([0.25, 0.25, 0.5]), 6, offset=0.7).tolist()
    [2, 1, 3]
    """
    totals = shares.cumsum()
    edges = np.minimum((totals / totals[-1] * size + offset).astype(np.int64), size)
    edges[1:] -= edges[:-1].copy()
    return edges


class Deck:
    """Deals batches of ``size`` rows. No row of a pool comes again before all its others have come.

    What it deals depends only on its key and on the shares that it was given so far.
    """

    def __init__(self, pools: Sequence[np.ndarray], size: int, key: Sequence[int]) -> None:
        self._generator = np.random.default_rng(key)
        self._size = size
        self._pools = [self._generator.permutation(pool) for pool in pools]
        self._used = [0] * len(pools)
        self._offset = self._generator.random()

    def deal(self, shares: np.ndarray) -> np.ndarray:
        """Return the next batch, in random order."""
        self._offset = (self._offset + _GOLDEN) % 1
        parts = []
        for pool, wanted in enumerate(quotas(shares, self._size, self._offset).tolist()):
            while wanted:
                if self._used[pool] == len(self._pools[pool]):
                    self._turn_over(pool)
                part = self._pools[pool][self._used[pool] :][:wanted]
                parts.append(part)
                self._used[pool] += len(part)
                wanted -= len(part)
        return self._generator.permutation(np.concatenate(parts))

    def _turn_over(self, pool: int) -> None:
        rows = self._pools[pool]
        if not len(rows):
            raise ValueError(f"Pool {pool} has a share and no rows.")
        self._used[pool] = 0
        # Shuffling only within halves, and small pools not at all, keeps a row from coming twice in one batch.
        if len(rows) >= 2 * self._size:
            self._pools[pool] = np.concatenate([self._generator.permutation(half) for half in np.array_split(rows, 2)])


def select_clean(losses: np.ndarray, codes: np.ndarray, clean_share: float, shares: np.ndarray) -> np.ndarray:
    """Say which rows' labels are likely clean, to train on those (Roh, Lee, Whang and Suh, NeurIPS 2021).

    Rows join the selection S in order of rising loss, for as long as |S| stays within ``clean_share`` of all rows.
    So must every pool's ``|S| + |S_yz| - λ_yz |S_y|``, as published, where λ_yz is the pool's share of
    its label. A hard pool could be left out altogether, so each keeps at least its easiest tenth.
    """
    order = losses.argsort(kind="stable")
    ranked = codes[order]
    surplus = np.zeros(len(codes))
    kept = np.zeros(len(codes), dtype=bool)
    for pool in np.unique(codes):
        inside = ranked == pool
        kept[order[inside][: math.ceil(_LEAST_KEPT * inside.sum())]] = True
        label, group = divmod(pool, shares.shape[1])
        of_label = (ranked // shares.shape[1] == label).cumsum()
        wanted = shares[label, group] / max(shares[label].sum(), 1e-300) * of_label
        surplus = np.maximum(surplus, inside.cumsum() - wanted)
    over = np.arange(1, len(codes) + 1) + surplus > clean_share * len(codes) + 1e-9
    count = over.argmax() if over.any() else len(codes)
    kept[order[:count]] = True
    return kept
