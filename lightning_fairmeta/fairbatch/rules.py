"""The update rules: from sums over the cells to each cell's share of a batch.

They are pure: state in, state out. A state is a dict of arrays, and its ``"shares"`` add up to 1. They move rows
between the groups within each label, or under loss parity between whole groups.
"""

from dataclasses import dataclass

import numpy as np

from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.measuring import (
    FAVOURED,
    LOSS,
    POSITIVE_LOSS,
    RIGHT,
    ROWS,
    cell_means,
    group_means,
)

State = dict[str, np.ndarray]
_HEAD_STARTS = {"demographic_parity": 1.7, "equal_opportunity": 0.5, "equalized_odds": 0.5, "loss_parity": 0.0}
_USUAL_SLOPE, _LONGEST_STEP = 0.15, 1.5
"""How far a shortfall usually falls for each unit of offset, and the most that one guess moves an offset."""
_PRIOR_ROWS = 10
"""Added to each cell, so that a small one gets little of a head start."""


@dataclass(frozen=True)
class PublishedRule:
    """The paper's rule. Find the label and the two groups whose losses differ most, and move ``alpha`` between them.

    Under loss parity the groups' shares are (1 ± λ)/2, so a step of λ moves ``alpha / 2``.
    """

    layout: CellLayout
    criterion: str
    alpha: float = 0.005

    def start(self) -> State:
        return {"shares": self.layout.natural}

    def update(self, state: State, sums: np.ndarray) -> State:
        shares, layout = state["shares"].copy(), self.layout
        if self.criterion == "loss_parity":
            groups, sizes = shares.sum(0), layout.sizes.sum(0)
            _move(groups, group_means(sums, LOSS, layout), self.alpha / 2)
            return {"shares": groups * layout.sizes / np.where(sizes > 0, sizes, 1)}
        claims = self._claims(sums)
        differences = np.nan_to_num(np.fmax.reduce(claims, axis=1) - np.fmin.reduce(claims, axis=1))
        label = layout.positive if self.criterion == "equal_opportunity" else differences.argmax()
        _move(shares[label], claims[label], self.alpha * shares[label].sum())
        return {"shares": shares}

    def _claims(self, sums: np.ndarray) -> np.ndarray:
        """Give the quantity of which the largest, within a label, gains rows from the smallest."""
        if self.criterion != "demographic_parity":
            return cell_means(sums, LOSS)
        sizes = self.layout.sizes
        within_group = sizes / np.where(sizes.any(0), sizes.sum(0), 1)
        return _signs(self.layout) * cell_means(sums, POSITIVE_LOSS) * within_group

    def at_bound(self, state: State) -> np.ndarray:
        """Say which cells can give up no more rows."""
        return (state["shares"] < 1e-12) & (self.layout.sizes > 0)


def _move(shares: np.ndarray, claims: np.ndarray, amount: float) -> None:
    if not np.isnan(claims).all():
        taker, giver = np.nanargmax(claims), np.nanargmin(claims)
        moved = min(amount, shares[giver]) if taker != giver else 0
        shares[giver] -= moved
        shares[taker] += moved


def _signs(layout: CellLayout) -> np.ndarray:
    """A group gets more favourable decisions from more favourable rows, and from fewer of the others."""
    return np.where(np.arange(len(layout.labels)) == layout.positive, 1, -1)[:, None]


def _lags(criterion: str, sums: np.ndarray, layout: CellLayout) -> np.ndarray:
    """Give, for each cell, the figure that more of its rows lower. It is NaN where the criterion has none."""
    if criterion == "demographic_parity":
        return -_signs(layout) * group_means(sums, FAVOURED, layout)
    if criterion == "loss_parity":
        return np.broadcast_to(group_means(sums, LOSS, layout), layout.sizes.shape)
    lags = -cell_means(sums, RIGHT)
    return np.where(_signs(layout) > 0, lags, np.nan) if criterion == "equal_opportunity" else lags


def centred(values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """Take each label's weighted mean from its cells. Those that are NaN count for nothing, and get 0."""
    weights = ~np.isnan(values) * weights
    mean = np.nansum(values * weights, axis=1, keepdims=True) / np.maximum(weights.sum(1, keepdims=True), 1e-12)
    return np.nan_to_num(values - mean)


def shortfalls(criterion: str, sums: np.ndarray, layout: CellLayout, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """Give how far each cell's group is behind the mean of the groups. A cell that was not measured is not."""
    return centred(_lags(criterion, sums, layout), weights) / scale_of(criterion, sums)


def scale_of(criterion: str, sums: np.ndarray) -> float:
    """Give the unit of the shortfalls. A loss has no scale of its own, unlike a rate."""
    return max(sums[LOSS].sum() / max(sums[ROWS].sum(), 1), 0.05) if criterion == "loss_parity" else 1.0


def head_start(criterion: str, layout: CellLayout) -> np.ndarray:
    """Give the offsets that close a gap in typical data, before any model has been measured.

    Weighing each cell by P(label) P(group) / P(label, group) makes label and group independent (Kamiran and Calders,
    2012). Features that predict the label bring some of the parity gap back, so parity takes more than that, and
    equal error rates take less.
    """
    natural, prior = layout.natural, _PRIOR_ROWS / layout.sizes.sum()
    offsets = np.log((natural.sum(1, keepdims=True) * natural.sum(0) + prior) / (natural + prior))
    if criterion == "equal_opportunity":
        favoured = _signs(layout) > 0
        offsets = favoured * (offsets - offsets.mean(0, where=~favoured))
    return _HEAD_STARTS[criterion] * offsets


def tilt(criterion: str, layout: CellLayout, offsets: np.ndarray, floor: float) -> np.ndarray:
    """Give shares in proportion to ``size * exp(offset)``, of which none is below ``floor`` times the data's."""
    natural, axis = layout.natural, None if criterion == "loss_parity" else 1
    tilted = natural * np.exp(offsets)
    tilted *= natural.sum(axis, keepdims=True) / np.maximum(tilted.sum(axis, keepdims=True), 1e-300)
    return (1 - floor) * tilted + floor * natural


@dataclass(frozen=True)
class BisectionRule:
    """For a model that is fitted anew after every update, so that a measurement has no lag.

    Each cell's offset moves by the sign of its shortfall, and its step halves when that sign flips. Where one number
    sets all shares, as for two groups under any criterion but odds, this is bisection.
    """

    layout: CellLayout
    criterion: str
    step: float = 0.5
    limit: float = 4.0
    floor: float = 0.01

    def start(self) -> State:
        zeros = np.zeros(self.layout.sizes.shape)
        return {"shares": self.layout.natural, "offsets": zeros, "signs": zeros, "steps": zeros + self.step}

    def update(self, state: State, sums: np.ndarray) -> State:
        signs = np.sign(shortfalls(self.criterion, sums, self.layout))
        flipped, bracketed = signs * state["signs"] < 0, state["steps"] < self.step
        single = len(self.layout.groups) == 2 and self.criterion != "equalized_odds"
        steps = np.where(flipped | (bracketed & single), state["steps"] / 2, state["steps"])
        return self._moved(state["offsets"], signs, steps)

    def retreat(self, state: State) -> State:
        """Take back half of the last step, which went too far to tell anything."""
        return self._moved(state["offsets"] - state["signs"] * state["steps"], state["signs"], state["steps"] / 2)

    def _moved(self, offsets: np.ndarray, signs: np.ndarray, steps: np.ndarray) -> State:
        offsets = (offsets + signs * steps).clip(-self.limit, self.limit)
        shares = tilt(self.criterion, self.layout, offsets, self.floor)
        return {"shares": shares, "offsets": offsets, "signs": signs, "steps": steps}


@dataclass(frozen=True)
class SecantRule(BisectionRule):
    """For a model that can be fitted only a few times. Each step is as long as the last shows that the rest takes."""

    def start(self) -> State:
        zeros = np.zeros(self.layout.sizes.shape)
        return super().start() | {"slope": np.array(_USUAL_SLOPE), "behind": zeros, "across": np.stack([zeros] * 2)}

    def update(self, state: State, sums: np.ndarray) -> State:
        # A cell's few rows must neither set the slope nor be chased.
        rows = sums[ROWS] if self.criterion in ("equal_opportunity", "equalized_odds") else sums[ROWS].sum(0)
        trust = rows / (rows + _PRIOR_ROWS)
        behind, slope = trust * shortfalls(self.criterion, sums, self.layout, trust), state["slope"]
        if (moved := state["signs"] * state["steps"]).any():
            found = (trust * (state["behind"] - behind) * moved).sum() / (trust * moved**2).sum()
            slope = found.clip(slope / 3, slope * 3)
        step = (behind / slope).clip(-_LONGEST_STEP, _LONGEST_STEP)
        # Once a fit has overshot, stay between the two sides, since a gap may jump where a slope says nothing.
        crossed = (behind * state["behind"]).sum() < 0
        offsets, other = across = np.stack([state["offsets"] - moved, state["behind"]]) if crossed else state["across"]
        if (behind * other).sum() < 0:
            near, far = np.linalg.norm(behind), np.linalg.norm(other)
            step = (offsets - state["offsets"]) * np.clip(near / (near + far), 0.25, 0.75)
        remembered = {"slope": slope, "behind": behind, "across": across}
        return self._moved(state["offsets"], np.sign(step), abs(step)) | remembered

    def retreat(self, state: State) -> State:
        return state | super().retreat(state)
