"""The update rules: from a measurement of the cells to each cell's share of a batch.

They are pure: state in, state out. A state is a dict of arrays, and its ``"shares"`` add up to 1. They move rows
between the groups within each label, or under loss parity between whole groups.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_fairmeta.fairbatch.cells import BY_LABEL, CellLayout
from lightning_fairmeta.fairbatch.measurement import FAVOURED, FIELDS, LOSS, POSITIVE_LOSS, RIGHT, ROWS, Measurement

State = dict[str, np.ndarray]
_PRIOR_ROWS = 10
"""Added to each cell, so that a small one is not chased."""
_HEAD_STARTS = {"demographic_parity": 1.7, "equal_opportunity": 0.5, "equalized_odds": 0.5, "loss_parity": 0.0}
_RARE = 0.3
"""With a more common label, false alarms are far from 0, and moving the mix costs accuracy and closes nothing."""
_NEAR_PUSH = 0.5
_FAR_PUSH = 1.0


@dataclass(frozen=True)
class Rule(ABC):
    """An update rule for some cells and a criterion."""

    layout: CellLayout
    criterion: str

    @abstractmethod
    def start(self) -> State:
        """Return the state before any measurement."""

    @abstractmethod
    def update(self, state: State, measured: Measurement, memorising: float = 0) -> State:
        """Return the state after a measurement. ``memorising`` is the `Controller`'s, from 0 to 1."""

    def at_bound(self, state: State) -> np.ndarray:
        """Say which cells the rule can move no further."""
        return (state["shares"] < 1e-12) & (self.layout.sizes > 0)

    @property
    def _signs(self) -> np.ndarray:
        """A group gets more favourable decisions from more favourable rows, and from fewer of the others."""
        return np.where(self.layout.favourable, 1, -1)

    def _shortfalls(self, measured: Measurement, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Return how far each cell's group is behind the groups' weighted mean. An unmeasured cell is not."""
        if self.criterion == "demographic_parity":
            lags = -self._signs * measured.group_means(FAVOURED)
        elif self.criterion == "loss_parity":
            lags = np.broadcast_to(measured.group_means(LOSS), self.layout.sizes.shape)
        elif self.criterion == "equal_opportunity":
            lags = np.where(self.layout.favourable, -measured.cell_means(RIGHT), np.nan)
        else:
            lags = -measured.cell_means(RIGHT)
        return _centred(lags, weights) / self._unit(measured)

    def _unit(self, measured: Measurement) -> float:
        """Return the unit of the shortfalls. A loss has no scale of its own, unlike a rate."""
        if self.criterion != "loss_parity":
            return 1.0
        return max(measured.sums[LOSS].sum() / max(measured.sums[ROWS].sum(), 1), 0.05)

    def _tilt(self, offsets: np.ndarray, floor: float) -> np.ndarray:
        """Return shares in proportion to ``size * exp(offset)``, of which none is below ``floor`` times the data's."""
        natural = self.layout.natural
        axis = None if self.criterion == "loss_parity" else 1
        tilted = natural * np.exp(offsets)
        tilted *= natural.sum(axis, keepdims=True) / np.maximum(tilted.sum(axis, keepdims=True), 1e-300)
        return (1 - floor) * tilted + floor * natural


def _centred(values: np.ndarray, weights: np.ndarray | float) -> np.ndarray:
    """Take each label's weighted mean from its cells. Those that are NaN count for nothing, and get 0."""
    weights = ~np.isnan(values) * weights
    mean = np.nansum(values * weights, axis=1, keepdims=True) / np.maximum(weights.sum(1, keepdims=True), 1e-12)
    return np.nan_to_num(values - mean)


def _range(values: np.ndarray) -> np.ndarray:
    return np.ptp(values, axis=1, keepdims=True)


@dataclass(frozen=True)
class PublishedRule(Rule):
    """The paper's rule. Find the label and the two groups whose losses differ most, and move ``alpha`` between them.

    Under loss parity the groups' shares are (1 ± λ)/2, so a step of λ moves ``alpha / 2``.
    """

    alpha: float = 0.005

    def start(self) -> State:
        return {"shares": self.layout.natural}

    def update(self, state: State, measured: Measurement, memorising: float = 0) -> State:
        shares = state["shares"].copy()
        within_group = self.layout.sizes / np.where(self.layout.sizes.any(0), self.layout.sizes.sum(0), 1)
        if self.criterion == "loss_parity":
            group_shares = shares.sum(0)
            _move(group_shares, measured.group_means(LOSS), self.alpha / 2)
            return {"shares": group_shares * within_group}
        if self.criterion == "demographic_parity":
            claims = self._signs * measured.cell_means(POSITIVE_LOSS) * within_group
        else:
            claims = measured.cell_means(LOSS)
        differences = np.nan_to_num(np.fmax.reduce(claims, axis=1) - np.fmin.reduce(claims, axis=1))
        label = self.layout.positive if self.criterion == "equal_opportunity" else differences.argmax()
        _move(shares[label], claims[label], self.alpha * shares[label].sum())
        return {"shares": shares}


def _move(shares: np.ndarray, claims: np.ndarray, amount: float) -> None:
    """Move an amount from the share with the smallest claim to that with the largest."""
    if np.isnan(claims).all():
        return
    taker = np.nanargmax(claims)
    giver = np.nanargmin(claims)
    moved = min(amount, shares[giver]) if taker != giver else 0
    shares[giver] -= moved
    shares[taker] += moved


@dataclass(frozen=True)
class AdaptiveRule(Rule):
    """Ascent on each cell's offset I, from a head start. With e the shortfalls of recent measurements::

        I += rate * step * (e - tolerance * I / range(I) - shrinkage * variance * (I - its start))
        shares = tilt(I + rate * gain * e)

    ``rate`` falls each time that the step changes its sign, so the shares settle. The second term lets go of a gap that
    is within the tolerance. The third is a prior: ``variance`` is that of a cell's rate in data of this size, and
    the less the data can show, the closer it stays to its start. The length of the run does not enter, so a run that is
    extended takes the path of one that was planned so long.

    Attributes:
        moves_labels: Under equalized odds, where the labels' gaps pull against each other, a rare one of two labels
            may get fewer rows, down to ``exp(-label_limit)`` of its odds. No threshold for each group can close both
            gaps then, but both shrink as that decision gets rarer.
        may_reverse: For a model with a fairness constraint of its own, which holds on the steered rows. More
            favourable rows of a group hide its disadvantage from the constraint, which then helps that group less,
            and the gap on unsteered rows can widen without end.
        shrinkage: The change of a rate for each unit of offset, about 0.15, over the square of a usual gap, about 0.09.
        memorising_gain: A network that has learned its rows hardly feels their weights, so it is pushed harder. It can
            still learn that a group means a label, so under opportunity the other labels move in the opposite way.
    """

    tolerance: float = 0.005
    starts_ahead: bool = True
    moves_labels: bool = True
    may_reverse: bool = False
    step: float = 0.7
    patience: float = 20.0
    gain: float = 1.5
    memory: float = 0.45
    shrinkage: float = 20.0
    limit: float = 3.0
    floor: float = 0.1
    memorising_gain: float = 8.0
    label_gain: float = 100.0
    label_limit: float = 0.7

    @cached_property
    def _variance(self) -> np.ndarray:
        sizes = self.layout.sizes
        rows = sizes if self.criterion in BY_LABEL else sizes.sum(0, keepdims=True)
        return np.broadcast_to(0.2 / np.maximum(rows, 1), sizes.shape)

    @cached_property
    def _precision(self) -> np.ndarray:
        """Each group's weight in the mean of the groups, which a small one must not drag along."""
        return (self.layout.sizes > 0) / (self._variance + 0.02**2)

    @cached_property
    def _head_start(self) -> np.ndarray:
        """The offsets that close a gap in typical data, before any model has been measured.

        Weighing each cell by P(label) P(group) / P(label, group) makes label and group independent (Kamiran and
        Calders, 2012). Features that predict the label bring some of the parity gap back, so parity takes more than
        that, and equal error rates take less.
        """
        natural = self.layout.natural
        prior = _PRIOR_ROWS / self.layout.sizes.sum()
        offsets = np.log((natural.sum(1, keepdims=True) * natural.sum(0) + prior) / (natural + prior))
        if self.criterion == "equal_opportunity":
            favourable = self.layout.favourable
            offsets = np.where(favourable, offsets - offsets.mean(0, where=~favourable), 0)
        # These close a gap about as wide as that of the labels.
        labels_gap = _range(natural / np.maximum(natural.sum(0), 1e-12)).max()
        needed = max(0, 1 - self.tolerance / max(labels_gap, 1e-12)) if self.starts_ahead else 0
        offsets = needed * (_HEAD_STARTS[self.criterion] * offsets)
        return _centred(offsets, self._precision).clip(-self.limit, self.limit)

    def start(self) -> State:
        shape = self.layout.sizes.shape
        return {
            "shares": self._tilt(self._head_start, self.floor),
            "integral": self._head_start,
            "sums": np.zeros((FIELDS, *shape)),
            "signs": np.zeros(shape),
            "flips": np.zeros(shape),
            "conflict": np.zeros(shape[1]),
            "updates": np.zeros(()),
            "direction": np.ones(()),
        }

    def update(self, state: State, measured: Measurement, memorising: float = 0) -> State:
        recent = Measurement(self.layout, self.memory * state["sums"] + measured.sums)
        behind = state["direction"] * self._shortfalls(recent, self._precision)
        if self.criterion == "equal_opportunity":
            behind = np.where(self.layout.favourable, behind, behind - memorising * behind[self.layout.positive])
        tolerance = self.tolerance / self._unit(recent)
        force = 1 + self.memorising_gain * memorising
        excess = behind * (1 - tolerance / np.maximum(_range(behind), tolerance + 1e-12))
        offsets = _centred(state["integral"], self._precision)
        # Offsets that are nearly level have no direction yet, and only a gap beyond the tolerance moves them.
        pull = np.where(_range(offsets) > 0.1, behind - tolerance * offsets / _range(offsets).clip(0.1), excess)

        prior = self.shrinkage * self._variance / force
        signs = np.sign(pull - prior * (offsets - self._head_start))
        flips = state["flips"] + (signs * state["signs"] < 0)
        rate = 1 / (1 + flips / self.patience)
        step = rate * self.step * force
        offsets = (offsets + step * (pull + prior * self._head_start)) / (1 + step * prior)
        offsets = offsets.clip(-self.limit, self.limit)
        with_gain = (offsets + rate * self.gain * excess / (1 + 6 * prior)).clip(-self.limit, self.limit)

        updates = int(state["updates"]) + 1
        conflict = state["conflict"] + (behind.mean(0) - state["conflict"]) * max(1 / max(updates, 30), 0.02)
        state = state | {
            "shares": self._with_labels_moved(self._tilt(with_gain, self.floor / force), conflict),
            "integral": offsets,
            "sums": recent.sums,
            "signs": signs,
            "flips": flips,
            "conflict": conflict,
            "updates": np.asarray(updates),
        }
        return self._reversed_if_widening(state, recent) if self.may_reverse else state

    def _with_labels_moved(self, shares: np.ndarray, conflict: np.ndarray) -> np.ndarray:
        """Take rows from a rare label. ``conflict`` is the running mean of how far a group lags under all labels."""
        labels = self.layout.natural.sum(1)
        if not (self.moves_labels and self.criterion == "equalized_odds" and len(labels) == 2 and labels.min() < _RARE):
            return shares
        errors = np.sqrt(self._variance.sum(0)) / 2
        significant_conflict = (conflict - errors).max() - (conflict + errors).min() - self.tolerance
        if significant_conflict <= 0:
            return shares
        label_offsets = np.zeros((2, 1))
        label_offsets[labels.argmin()] = -min(self.label_gain * significant_conflict, self.label_limit)
        shares = shares * np.exp(label_offsets)
        return shares / shares.sum()

    def _reversed_if_widening(self, state: State, recent: Measurement) -> State:
        """Start again in the other direction where a far push has widened the gap, and rest if that fails too."""
        # Moving means: the latest gap, and what that was when the push was last near.
        latest, when_near = state.get("gaps", np.zeros(2))
        latest = (latest + _range(self._shortfalls(recent)).max()) / 2
        push = np.abs(state["integral"]).max()
        if push <= _NEAR_PUSH:
            when_near = latest
        if push >= _FAR_PUSH and latest > when_near:
            return self.start() | {"direction": np.array(-1.0 if state["direction"] > 0 else 0.0)}
        return state | {"gaps": np.array([latest, when_near])}

    def at_bound(self, state: State) -> np.ndarray:
        return (np.abs(state["integral"]) >= 0.9 * self.limit) & (self.layout.sizes > 0)


@dataclass(frozen=True)
class RefitRule(Rule):
    """The adaptive rule's offsets, for a model that is fitted anew after each update, so that a measurement has no lag.

    Each offset moves by the sign of its shortfall, and its step halves when that sign flips. Where one number sets all
    shares, as for two groups under any criterion but odds, this is bisection.

    Attributes:
        secant: For a model that can be fitted only a few times: each step is as long as the last one shows is needed.
        slope: How far a shortfall usually falls for each unit of offset.
    """

    secant: bool = False
    step: float = 0.5
    longest_step: float = 1.5
    slope: float = 0.15
    limit: float = 4.0
    floor: float = 0.01

    def start(self) -> State:
        zeros = np.zeros(self.layout.sizes.shape)
        return {
            "shares": self.layout.natural,
            "offsets": zeros,
            "signs": zeros,
            "steps": zeros + self.step,
            "slope": np.array(self.slope),
            "behind": zeros,
            "overshot": np.stack([zeros, zeros]),
        }

    def update(self, state: State, measured: Measurement, memorising: float = 0) -> State:
        if self.secant:
            return self._secant_step(state, measured)
        signs = np.sign(self._shortfalls(measured))
        halved = signs * state["signs"] < 0
        if len(self.layout.groups) == 2 and self.criterion != "equalized_odds":
            halved |= state["steps"] < self.step
        return self._moved(state, state["offsets"], signs, np.where(halved, state["steps"] / 2, state["steps"]))

    def retreat(self, state: State) -> State:
        """Take back half of the last step, which went too far to tell anything."""
        before = state["offsets"] - state["signs"] * state["steps"]
        return self._moved(state, before, state["signs"], state["steps"] / 2)

    def _secant_step(self, state: State, measured: Measurement) -> State:
        rows = measured.sums[ROWS] if self.criterion in BY_LABEL else measured.sums[ROWS].sum(0)
        weights = rows / (rows + _PRIOR_ROWS)
        behind = weights * self._shortfalls(measured, weights)
        moved = state["signs"] * state["steps"]
        slope = state["slope"]
        if moved.any():
            observed = (weights * (state["behind"] - behind) * moved).sum() / (weights * moved**2).sum()
            slope = observed.clip(slope / 3, slope * 3)
        step = (behind / slope).clip(-self.longest_step, self.longest_step)
        # Once a fit has overshot, stay between the two sides, since a gap may jump where a slope says nothing.
        overshot = state["overshot"]
        if (behind * state["behind"]).sum() < 0:
            overshot = np.stack([state["offsets"] - moved, state["behind"]])
        other_offsets, other_behind = overshot
        if (behind * other_behind).sum() < 0:
            fraction = np.linalg.norm(behind) / (np.linalg.norm(behind) + np.linalg.norm(other_behind))
            step = (other_offsets - state["offsets"]) * np.clip(fraction, 0.25, 0.75)
        state = state | {"slope": slope, "behind": behind, "overshot": overshot}
        return self._moved(state, state["offsets"], np.sign(step), abs(step))

    def _moved(self, state: State, offsets: np.ndarray, signs: np.ndarray, steps: np.ndarray) -> State:
        offsets = (offsets + signs * steps).clip(-self.limit, self.limit)
        return state | {"shares": self._tilt(offsets, self.floor), "offsets": offsets, "signs": signs, "steps": steps}
