"""Following the share of its rows that a task selects, and moving its threshold to select another."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from lightning_fairmeta.correction.forecast import SelectedShare
from lightning_fairmeta.correction.tracking import LEAST_SHARE, USUAL_CHI_SQUARED, elapsed

# How far the share is taken to drift in a period, in standard deviations of one decision: a point at a share of 15%.
_DRIFT = 0.03
# A period repays at most this part of the capacity, or of the rest where that is smaller.
_MOST_REPAID = 0.25
# The normal curve of the logits counts as so many rows against a period's own.
_ROWS_OF_THE_CURVE = 100
# The effect of a move may be wrong by this part of it.
_RELATIVE_ERROR = 0.25
# People may select more than the capacity whatever the rule says, and must not push it on until it selects nobody.
# So the threshold follows a log without the model's inputs for at most so many standard deviations of the logits.
_MOST_UNCONFIRMED = 1.0


def _probit(share: float) -> float:
    return float(ndtri(min(max(share, LEAST_SHARE), 1 - LEAST_SHARE)))


def _passed_by(share: float, logits: np.ndarray) -> float:
    """Return the quantile above which a share of the logits lie. `np.quantile` is slow to call for each task."""
    return float(np.interp((1 - share) * (len(logits) - 1), np.arange(len(logits)), np.sort(logits)))


class Threshold(NamedTuple):
    """One task's threshold, with the share that it is expected to select. Without a capacity it never moves.

    Attributes:
        unconfirmed: How far that share has moved, as a probit, since a period last had the model's inputs.
    """

    value: float
    capacity: float | None
    selected: SelectedShare
    unconfirmed: float

    @property
    def is_stuck(self) -> bool:
        return abs(self.unconfirmed) >= _MOST_UNCONFIRMED

    def after_decisions(self, chosen: float, rows: float, is_confirmed: bool) -> "Threshold":
        """Learn that so many of a period's rows were chosen, which the rule's own decisions confirm or not."""
        if not rows:
            return self
        earlier = self.selected
        start = _probit(earlier.share)
        usual = float(ndtr(start))
        variance = 1 / earlier.rows + 1 / rows
        chi_squared = (chosen / rows - usual) ** 2 / (usual * (1 - usual) * variance)
        earlier_rows = 1 / (1 / earlier.rows + max(chi_squared / USUAL_CHI_SQUARED - 1, 0) * variance)
        all_rows = earlier_rows + rows
        change = _probit((usual * earlier_rows + chosen) / all_rows) - start
        unconfirmed = 0.0
        if self.capacity and not is_confirmed:
            unconfirmed = min(max(self.unconfirmed + change, -_MOST_UNCONFIRMED), _MOST_UNCONFIRMED)
            change = unconfirmed - self.unconfirmed
        effective_rows = 1 / (1 / all_rows + _DRIFT**2 * float(elapsed(rows)))
        selected = earlier._replace(share=float(ndtr(start + change)), rows=effective_rows)
        return self._replace(selected=selected, unconfirmed=unconfirmed)

    def share_to_select(self, surplus: float, horizon: float) -> float:
        """Return the share that gives back a ``surplus`` of selected people over the next ``horizon`` rows."""
        if self.capacity is None:
            return self.selected.share
        most = _MOST_REPAID * min(self.capacity, 1 - self.capacity)
        return self.capacity - min(max(surplus / horizon, -most), most)

    def distance_to(self, share: float) -> float:
        """Return how far the threshold must rise to select a share, in standard deviations of normal logits."""
        return _probit(self.selected.share) - _probit(share)

    def moved_to(self, share: float, before: np.ndarray, after: np.ndarray) -> "Threshold":
        """Return the threshold that selects a share.

        Args:
            before: The corrected logits of a period's rows, if it has any, and ``after`` under the new multipliers.
        """
        if self.capacity is None:
            return self
        earlier = self.selected
        step = earlier.spread * self.distance_to(share)
        if len(before):
            on_rows = _passed_by(share, after) - _passed_by(earlier.share, before)
            step += (on_rows - step) * len(before) / (len(before) + _ROWS_OF_THE_CURVE)
        error = _RELATIVE_ERROR * (share - earlier.share)
        effective_rows = 1 / (1 / earlier.rows + error**2 / (share * (1 - share)))
        return self._replace(value=self.value + step, selected=earlier._replace(share=share, rows=effective_rows))
