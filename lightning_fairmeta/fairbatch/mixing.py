"""From the shares that a rule wants to the rows that can give them.

A *pool* is a cell's rows, or those of one label whose group is not known. Arrays over pools are (labels, groups + 1).
"""

from dataclasses import replace

import numpy as np

from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.drawing import quotas, split_by_cell
from lightning_fairmeta.processes import Processes

_MOSTLY_KNOWN, _ONE_SPARED_IN = 0.5, 3


class Pools:
    """This process's rows, beside how much of each pool all processes hold.

    Args:
        weights: Each row's weight in the user's own sampler.
        owners: The processes that each hold other rows.
        sparing: Where most rows lack a group, the others are drawn so often that the model memorises them. So a third
            of those are drawn as if they had no group either, and only they are measured.

    Attributes:
        layout: Of all those rows.
        codes: Each row's pool, once flattened.
        unsteered: Each pool's share of the batches without FairBatch.
    """

    def __init__(
        self, layout: CellLayout, cells: np.ndarray, weights: np.ndarray | None, owners: Processes, sparing: bool = True
    ) -> None:
        (labels, groups), self._weights = layout.sizes.shape, weights
        known = cells < layout.sizes.size
        self.labels = np.where(known, cells // max(groups, 1), cells - layout.sizes.size)
        ungrouped = self.labels * (groups + 1) + groups
        self.codes = self._measured = np.where(known, cells + self.labels, ungrouped)

        def counted(codes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
            return np.bincount(codes, weights, labels * (groups + 1)).reshape(labels, -1)

        sizes, amounts = owners.add(counted(self.codes)), owners.add(counted(self.codes, weights))
        # The known rows of a label stand for all of its rows.
        whole = amounts[:, :-1] * _ratio(amounts.sum(1, keepdims=True), amounts[:, :-1].sum(1, keepdims=True))
        self.rows, self.layout = int(sizes.sum()), replace(layout, sizes=sizes[:, :-1], weighted=whole)
        if sparing and self.layout.sizes.sum() < _MOSTLY_KNOWN * self.rows:
            pools = split_by_cell(self.codes, sizes.size)
            spared = np.isin(np.arange(len(cells)), np.concatenate([rows[1::_ONE_SPARED_IN] for rows in pools]))
            alone = sizes.ravel()[self.codes] < 2
            self.codes, self._measured = (np.where(own, self.codes, ungrouped) for own in (~spared, spared | alone))
        self._sizes, self._amounts = counted(self._measured), counted(self.codes, weights)
        self._all_sizes, self._all_amounts = owners.add(self._sizes), owners.add(self._amounts)
        self.unsteered = self._all_amounts / self._all_amounts.sum()

    def shares_for(self, wanted: np.ndarray) -> np.ndarray:
        """Give the pools' shares under which batches hold the ``wanted`` shares of the cells, known or not.

        Rows without a group are taken to be like the others of their label. They are drawn as far as the group that
        is wanted least allows, and the known rows make up the rest.
        """
        natural, unknown = self.layout.natural, self.unsteered[:, -1:]
        if not unknown.any():
            return np.c_[wanted, unknown]
        kept = np.where(natural > 0, _ratio(wanted, natural), 1).min(1, keepdims=True).clip(max=1) * unknown
        of_all = wanted * (1 - unknown[~natural.any(1)].sum())
        return np.c_[(of_all - kept * _ratio(natural, natural.sum(1, keepdims=True))).clip(0), kept]

    def own_part(self, shares: np.ndarray, weighted: bool = True) -> np.ndarray:
        """Give the part of each pool's share that falls to this process's rows."""
        return shares * (_ratio(self._amounts, self._all_amounts) if weighted else _ratio(self._sizes, self._all_sizes))

    @property
    def own_mix(self) -> np.ndarray:
        return self._amounts / self._amounts.sum()

    def to_measure(self) -> list[np.ndarray]:
        """Give each pool's rows, once each."""
        return split_by_cell(self._measured, self._sizes.size)

    def to_train(self, kept: np.ndarray | None, key: list[int]) -> list[np.ndarray]:
        """Give each pool's rows, or those that are ``kept``, each as often as its weight asks."""
        pools = split_by_cell(self.codes, self._sizes.size, kept)
        if (weights := self._weights) is None:
            return pools
        generator = np.random.default_rng(key)
        return [
            rows.repeat(quotas(weights[rows], len(rows), generator.random())) if weights[rows].any() else rows
            for rows in map(generator.permutation, pools)
        ]


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, 1)
