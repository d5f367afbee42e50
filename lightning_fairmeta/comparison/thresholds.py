"""Thresholds that make some rows' decisions fair at the least cost, by the linear program of Xian and Zhao (2024).

With each row's true group, this gives a threshold for each group. With its probability of each, it is LinearPost.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linprog
from scipy.special import expit
from torch import Tensor

from lightning_fairmeta.comparison.rivals import Scorer
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.functional.episodes import Episodes, Rows, join_rows


class Thresholds(NamedTuple):
    """A row is selected where its expected gain in accuracy exceeds the ``base`` plus the ``prices`` of its cells.

    A cell is a group within a set of labels that the criterion compares.
    """

    prices: np.ndarray
    base: float

    @classmethod
    def fit(cls, gains: np.ndarray, cells: np.ndarray, aim: Aim) -> "Thresholds":
        """Solve for the best decisions within the bound, and read the thresholds from the dual.

        Args:
            cells: (rows, sets, groups), how far each row belongs to each cell.
        """
        rows, sets, groups = cells.shape
        totals = cells.sum(0).ravel()
        present = totals > 0
        rates = cells.reshape(rows, -1).T[present] / totals[present, None]
        # Each set has one more variable, a level that all its groups' rates must lie near.
        deviations = np.c_[rates, -np.eye(sets).repeat(groups, axis=0)[present]]
        places = None if aim.capacity is None else np.r_[np.ones(rows), np.zeros(sets)][None]
        solution = linprog(
            np.r_[-gains, np.zeros(sets)],
            A_ub=np.r_[deviations, -deviations],
            b_ub=np.full(2 * len(rates), aim.max_gap / 2),
            A_eq=places,
            b_eq=None if aim.capacity is None else [aim.capacity * rows],
            bounds=(0, 1),
        )
        above, below = -solution.ineqlin.marginals.reshape(2, -1)
        prices = np.zeros(sets * groups)
        prices[present] = (above - below) / totals[present]
        return cls(prices.reshape(sets, groups), -float(solution.eqlin.marginals.sum()))

    def margins(self, gains: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return gains - (cells * self.prices).sum((-2, -1)) - self.base


def gains_and_cells(logits: np.ndarray, members: np.ndarray, aim: Aim) -> tuple[np.ndarray, np.ndarray]:
    """Return what selecting each row gains, and its cells. A row has each label by its probability.

    Args:
        members: (..., groups), each row's group or its probability of each.
    """
    positive = expit(logits)
    sets = np.stack([1 - positive, positive], axis=-1) @ aim.label_type.compared_matrix(aim.criterion)
    return 2 * positive - 1, sets[..., None] * members[..., None, :]


def at_each_task(logits_of: Callable[[Rows], np.ndarray], members_of: Callable[[Rows], np.ndarray], aim: Aim) -> Scorer:
    """Return a scorer that fits thresholds to each task's labelled and unlabelled rows, and uses no label."""

    def scorer(batch: Episodes, unlabelled: Rows) -> Tensor:
        seen = join_rows([batch.support, unlabelled], dim=1)
        gains, cells = gains_and_cells(logits_of(seen), members_of(seen), aim)
        query_gains, query_cells = gains_and_cells(logits_of(batch.query), members_of(batch.query), aim)
        margins = []
        for task, mask in enumerate(seen.mask.numpy()):
            thresholds = Thresholds.fit(gains[task][mask], cells[task][mask], aim)
            margins.append(thresholds.margins(query_gains[task], query_cells[task]))
        return torch.from_numpy(np.stack(margins))

    return scorer


def true_members(rows: Rows, num_groups: int) -> np.ndarray:
    """Return each row's group, one-hot."""
    return (rows.groups.numpy()[..., None] == np.arange(num_groups)).astype(float)
