"""The default rule, which moves the shares every few batches by the gap in decisions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.measuring import FIELDS
from lightning_fairmeta.fairbatch.rules import State, centred, head_start, scale_of, shortfalls, tilt

_RARE = 0.3
"""With a more common label, false alarms are far from 0, and moving the mix costs accuracy and closes nothing."""


@dataclass(frozen=True)
class AdaptiveRule:
    """Ascent on each cell's offset I, from a `head_start`. With e the `shortfalls` of recent measurements::

        I += rate * step * (e - tolerance * I / range(I) - doubt * noise * (I - its start))
        shares = tilt(I + rate * gain * e)

    ``rate`` falls each time that the step changes its sign, so the shares settle. The second term lets go of a gap that
    is within the tolerance. The third is a prior: ``noise`` is the variance of a cell's rate in data of this size, and
    the less the data can show, the closer it stays to its start. The length of the run does not enter, so a run that is
    extended takes the path of one that was planned so long.

    Attributes:
        doubt: The change of a rate for each unit of offset, about 0.15, over the square of a usual gap, about 0.09.
        leak: Under equalized odds, more rows of a group under every label hardly move its decisions. Where the labels'
            gaps pull against each other, that direction would otherwise wind up to the limit.
        moves_labels: Where they do, a rare one of two labels may get fewer rows, down to ``exp(-label_limit)`` of its
            odds. No threshold for each group can close both gaps then, but both shrink as that decision gets rarer.
    """

    layout: CellLayout
    criterion: str
    tolerance: float = 0.005
    starts_ahead: bool = True
    moves_labels: bool = True
    step: float = 0.7
    patience: float = 20.0
    gain: float = 1.5
    memory: float = 0.45
    doubt: float = 20.0
    limit: float = 3.0
    floor: float = 0.1
    leak: float = 0.3
    label_gain: float = 100.0
    label_limit: float = 0.7

    @cached_property
    def _noise(self) -> np.ndarray:
        sizes = self.layout.sizes
        rows = sizes if self.criterion in ("equal_opportunity", "equalized_odds") else sizes.sum(0, keepdims=True)
        return np.broadcast_to(0.2 / np.maximum(rows, 1), sizes.shape)

    @cached_property
    def _trust(self) -> np.ndarray:
        """Each group's weight in the mean of the groups, which a small one must not drag along."""
        return (self.layout.sizes > 0) / (self._noise + 0.02**2)

    @cached_property
    def _first(self) -> np.ndarray:
        # The head start closes a gap about as wide as that of the labels.
        natural = self.layout.natural
        labels_gap = np.ptp(natural / np.maximum(natural.sum(0), 1e-12), axis=1).max()
        needed = max(0, 1 - self.tolerance / max(labels_gap, 1e-12)) * self.starts_ahead
        return centred(needed * head_start(self.criterion, self.layout), self._trust).clip(-self.limit, self.limit)

    def start(self) -> State:
        zeros, offsets = np.zeros(self.layout.sizes.shape), self._first
        state = dict.fromkeys(("flips", "signs"), zeros) | {"conflict": zeros[0], "updates": np.zeros(())}
        state |= {"integral": offsets, "sums": np.zeros((FIELDS, *zeros.shape)), "direction": np.ones(())}
        return state | {"shares": tilt(self.criterion, self.layout, offsets, self.floor)}

    def update(self, state: State, sums: np.ndarray) -> State:
        sums, offsets = self.memory * state["sums"] + sums, centred(state["integral"], self._trust)
        behind = state["direction"] * shortfalls(self.criterion, sums, self.layout, self._trust)
        tolerance, prior = self.tolerance / scale_of(self.criterion, sums), self.doubt * self._noise
        excess = behind * (1 - tolerance / np.maximum(_range(behind), tolerance + 1e-12))
        # Offsets that are nearly level have no direction yet, and only a gap beyond the tolerance moves them.
        pushed = _range(offsets) > 0.1
        pull = np.where(pushed, behind - tolerance * offsets / _range(offsets).clip(0.1), excess)
        signs = np.sign(pull - prior * (offsets - self._first))
        flips = state["flips"] + (signs * state["signs"] < 0)
        rate = 1 / (1 + flips / self.patience)
        offsets = (offsets + rate * self.step * (pull + prior * self._first)) / (1 + rate * self.step * prior)
        if self.criterion == "equalized_odds":
            offsets -= self.leak * rate * self.step * offsets.mean(0)
        offsets = offsets.clip(-self.limit, self.limit)
        quick = (offsets + rate * self.gain * excess / (1 + 6 * prior)).clip(-self.limit, self.limit)

        updates = int(state["updates"]) + 1
        conflict = state["conflict"] + (behind.mean(0) - state["conflict"]) * max(1 / max(updates, 30), 0.02)
        state = state | {"integral": offsets, "flips": flips, "signs": signs, "sums": sums}
        shares = self._with_labels_moved(tilt(self.criterion, self.layout, quick, self.floor), conflict)
        return state | {"shares": shares, "conflict": conflict, "updates": np.asarray(updates)}

    def _with_labels_moved(self, shares: np.ndarray, conflict: np.ndarray) -> np.ndarray:
        """``conflict`` is the running mean of how far a group lags under all labels at once."""
        labels = self.layout.natural.sum(1)
        if not (self.moves_labels and self.criterion == "equalized_odds" and len(labels) == 2 and labels.min() < _RARE):
            return shares
        errors = np.sqrt(self._noise.sum(0)) / 2
        sure = (conflict - errors).max() - (conflict + errors).min() - self.tolerance
        if sure <= 0:
            return shares
        rarer = np.arange(2) == labels.argmin()
        shares = shares * np.exp(-min(self.label_gain * sure, self.label_limit) * rarer)[:, None]
        return shares / shares.sum()

    def at_bound(self, state: State) -> np.ndarray:
        """Say which cells have been pushed as far as the rule goes."""
        return (np.abs(state["integral"]) >= 0.9 * self.limit) & (self.layout.sizes > 0)


def _range(values: np.ndarray) -> np.ndarray:
    return np.ptp(values, axis=1, keepdims=True)


@dataclass(frozen=True)
class TurningRule(AdaptiveRule):
    """The adaptive rule, for a model that has a fairness constraint of its own.

    Such a constraint holds on the steered rows. More favourable rows of a group hide its disadvantage from the
    constraint, which then helps that group less, and the gap on unsteered rows can widen without end. So where the
    gap is wider after a far push than it was during the first part of that push, the rule starts again in the other
    direction; and if that fails too, it rests at the data's shares.
    """

    near: float = 0.5
    far: float = 1.0

    def start(self) -> State:
        return super().start() | {"gaps": np.zeros(2)}

    def update(self, state: State, sums: np.ndarray) -> State:
        state = super().update(state, sums)
        push = np.abs(state["integral"]).max()
        gap = np.ptp(shortfalls(self.criterion, state["sums"], self.layout), axis=1).max()
        # Moving means: the latest gap, and what that was when the push was last near.
        latest = (state["gaps"][0] + gap) / 2
        earlier = latest if push <= self.near else state["gaps"][1]
        if push >= self.far and latest > earlier:
            return self.start() | {"direction": np.array(-1.0 if state["direction"] > 0 else 0.0)}
        return state | {"gaps": np.array([latest, earlier])}
