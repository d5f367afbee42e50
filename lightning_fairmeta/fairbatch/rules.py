"""The update rules: from sums over the cells to each cell's share of a batch.

They are pure: state in, state out. A state is a dict of arrays, and its ``"shares"`` add up to 1. Every criterion
keeps the data's mix of labels, except loss parity, which keeps the mix of labels within each group.
"""

from dataclasses import dataclass

import numpy as np

from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.measuring import FAVOURED, FIELDS, LOSS, POSITIVE_LOSS, RIGHT, cell_means, group_means

State = dict[str, np.ndarray]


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


def shortfalls(criterion: str, sums: np.ndarray, layout: CellLayout, tolerance: float) -> np.ndarray:
    """Give how far each cell's group is behind the mean of the groups; more rows of a cell lower its shortfall.

    Only the part of a gap that exceeds the tolerance counts. A cell that was not measured has none.
    """
    if criterion == "demographic_parity":
        behind = -_signs(layout) * group_means(sums, FAVOURED, layout)
    elif criterion == "loss_parity":
        behind = np.broadcast_to(group_means(sums, LOSS, layout), layout.sizes.shape)
    else:
        behind = -cell_means(sums, RIGHT)
        if criterion == "equal_opportunity":
            behind = np.where(_signs(layout) > 0, behind, np.nan)
    known = ~np.isnan(behind)
    mean = np.nansum(behind, axis=1, keepdims=True) / np.maximum(known.sum(1, keepdims=True), 1)
    centred = np.where(known, behind - mean, 0)
    gap = np.ptp(centred, axis=1, keepdims=True)
    excess = centred * np.maximum(gap - tolerance, 0) / np.maximum(gap, 1e-12)
    # A loss has no scale of its own, unlike a rate.
    return excess / np.maximum(mean, 0.05) if criterion == "loss_parity" else excess


def tilt(criterion: str, layout: CellLayout, offsets: np.ndarray, floor: float) -> np.ndarray:
    """Give shares in proportion to ``size * exp(offset)``, of which none is below ``floor`` times the data's."""
    natural, axis = layout.natural, None if criterion == "loss_parity" else 1
    tilted = natural * np.exp(offsets)
    tilted *= natural.sum(axis, keepdims=True) / np.maximum(tilted.sum(axis, keepdims=True), 1e-300)
    return (1 - floor) * tilted + floor * natural


@dataclass(frozen=True)
class AdaptiveRule:
    """A proportional-integral controller of the gap in decisions, for an update every few batches.

    With e the `shortfalls` of a moving sum of the measurements::

        integral += step / (1 + flips / patience) * e
        shares = tilt(clip(integral + gain * e))

    where ``flips`` counts how often a cell's shortfall changed its sign. The length of the run does not enter, so
    a run that is extended takes the path of one that was planned so long.
    """

    layout: CellLayout
    criterion: str
    tolerance: float = 0.005
    step: float = 0.7
    patience: float = 10.0
    gain: float = 2.5
    memory: float = 0.45
    limit: float = 2.5
    floor: float = 0.1
    leak: float = 0.02

    def start(self) -> State:
        zeros = np.zeros(self.layout.sizes.shape)
        state = dict.fromkeys(("integral", "flips", "signs"), zeros)
        sums = np.zeros((FIELDS, *zeros.shape))
        return state | {"shares": self.layout.natural, "sums": sums, "direction": np.ones(())}

    def update(self, state: State, sums: np.ndarray) -> State:
        sums = self.memory * state["sums"] + sums
        behind = state["direction"] * shortfalls(self.criterion, sums, self.layout, self.tolerance)
        if not behind.any():
            return state | {"sums": sums}
        flips = state["flips"] + (behind * state["signs"] < 0)
        step = self.step / (1 + flips / self.patience)
        integral = state["integral"] + step * behind
        if self.criterion == "equalized_odds":
            # More rows of a group under every label hardly move its decisions. Where the labels' gaps pull
            # against each other, that direction would wind up to the bound and gain nothing.
            integral -= self.leak * step * integral.mean(0)
        integral = integral.clip(-self.limit, self.limit)
        offsets = (integral + self.gain * behind).clip(-self.limit, self.limit)
        return state | {
            "shares": tilt(self.criterion, self.layout, offsets, self.floor),
            "integral": integral,
            "flips": flips,
            "signs": np.where(behind == 0, state["signs"], np.sign(behind)),
            "sums": sums,
        }

    def at_bound(self, state: State) -> np.ndarray:
        """Say which cells have been pushed as far as the rule goes."""
        return (np.abs(state["integral"]) >= 0.98 * self.limit) & (self.layout.sizes > 0)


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
        gap = np.ptp(shortfalls(self.criterion, state["sums"], self.layout, self.tolerance), axis=1).max()
        # Moving means: the latest gap, and what that was when the push was last near.
        latest = (state["gaps"][0] + gap) / 2
        earlier = latest if push <= self.near else state["gaps"][1]
        if push >= self.far and latest > earlier:
            return self.start() | {"direction": np.array(-1.0 if state["direction"] > 0 else 0.0)}
        return state | {"gaps": np.array([latest, earlier])}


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
        signs = np.sign(shortfalls(self.criterion, sums, self.layout, tolerance=0))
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
