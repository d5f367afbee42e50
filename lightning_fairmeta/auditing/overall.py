"""All tasks together, with the groups compared within tasks.

Each pair of groups is compared over the tasks that have both, with Mantel and Haenszel's weights. Pooling the rows
would show a gap wherever the groups merely apply to different tasks.
"""

import numpy as np
import pandas as pd

from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.sums import GroupMeans, divide


class PairSums:
    """Weighted sums over tasks of the means that one criterion compares, for each pair of groups."""

    def __init__(self, num_groups: int) -> None:
        self._num_groups = num_groups
        self._sums = pd.DataFrame()

    def add(self, compared: GroupMeans, groups: np.ndarray) -> None:
        """Add some tasks' means of (tasks, sets, groups), given the codes of each one's groups."""
        if groups.shape[1] < 2 or not len(groups):
            return
        sides = np.stack(np.triu_indices(groups.shape[1], 1), axis=-1)
        # Each is (tasks, pairs, sets, 2).
        rows, means, variances = (
            part[..., sides].swapaxes(1, 2) for part in (compared.rows, compared.means, compared.variances)
        )
        weight = np.nan_to_num(1 / divide(1, rows).sum(-1, keepdims=True))
        noise = divide(variances, rows - 1).sum(-1, keepdims=True)
        square = np.diff(means) ** 2 - noise
        terms = [
            weight,
            weight * means,
            weight**2 * divide(1, rows),
            weight**2 * divide(variances, rows),
            weight * ~np.isnan(square),
            weight * square,
            2 * (weight * noise) ** 2,
        ]
        values = np.nan_to_num(np.stack(np.broadcast_arrays(*terms), axis=2))
        self._shape = values.shape[2:]
        pairs = (groups[:, sides] @ [self._num_groups, 1]).ravel()
        added = pd.DataFrame(values.reshape(len(pairs), -1), index=pairs)
        self._sums = pd.concat([self._sums, added] if len(self._sums) else [added]).groupby(level=0).sum()

    @property
    def pairs(self) -> np.ndarray:
        """(pairs, 2): the codes of the groups that share a task."""
        return np.stack(np.divmod(self._sums.index.to_numpy(dtype=int), self._num_groups), axis=-1)

    def _terms(self) -> np.ndarray:
        return self._sums.to_numpy().reshape(-1, *self._shape).swapaxes(0, 1)

    def means(self, pooled: GroupMeans, groups: np.ndarray) -> GroupMeans:
        """Return the pairs' means as (1, pairs, sets, 2), given some groups' codes and their means over all rows."""
        weight, total, inverse_rows, variance = self._terms()[:4]
        ends = pooled[:, groups.searchsorted(self.pairs)]
        # Somebody who has rows at several tasks is still one person.
        rows = np.minimum(np.nan_to_num(divide(weight**2, inverse_rows)), ends.rows.swapaxes(0, 1))
        means = divide(total, weight).clip(np.min(pooled.lowest), np.max(pooled.highest))
        paired = GroupMeans(rows, means, divide(variance, inverse_rows), pooled.are_rates)
        return paired.between(np.min(pooled.lowest), np.max(pooled.highest))[None]

    def cancelled_gap(self, bounds: Bounds, zero: float | None) -> float | None:
        """Return the root mean square of the tasks' true gaps, if it is beyond the bounds by a standard error."""
        weight, total, _, _, measured_weight, square, null_variance = self._terms()
        allowed = np.full(weight.shape[:-1], np.inf if bounds.max_gap is None else bounds.max_gap)
        if bounds.min_ratio is not None and zero is not None:
            amounts = divide(total, weight) - zero
            level = np.minimum(amounts.max(-1), 1 - amounts.min(-1)) if bounds.adverse else amounts.max(-1)
            allowed = np.fmin(allowed, (1 - bounds.min_ratio) * level)
        estimate = divide(square, measured_weight)[..., 0]
        standard_error = divide(np.sqrt(null_variance), measured_weight)[..., 0]
        beyond = estimate - standard_error > allowed**2
        return float(np.sqrt(estimate[beyond].max())) if beyond.any() else None
