"""Gaps in decisions, and the multipliers that close them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.correction.rule import thresholded
from lightning_fairmeta.functional.episodes import membership
from lightning_fairmeta.functional.label_types import BINARY

_FIRST_STEP, _LARGEST_MULTIPLIER = 0.2, 200.0
# The gap wins, but not at any price: a point of it is worth four points of accuracy.
_PRICE_OF_ACCURACY = 0.25
# The gap that a move of 1 in one multiplier must save.
_PRICE_OF_MOVING = 0.01


class Gaps(NamedTuple):
    """Each constraint's signed gap on some rows: a group's rate of positive decisions minus that of the others.

    Attributes:
        inside: (rows, constraints), how much the row counts toward the group's rate, from 0 to 1.
        outside: The same, toward the others'.
    """

    inside: Tensor
    outside: Tensor

    @classmethod
    def of(cls, groups: Tensor, targets: Tensor, num_groups: int, criterion: str) -> "Gaps":
        """A target may be the chance of a 1. A row whose target is NaN counts only where the label does not matter."""
        chances = {(0,): 1 - targets, (1,): targets, (0, 1): torch.ones_like(targets)}
        counted = torch.stack([chances[labels] for labels in BINARY.compared_classes[criterion]], dim=1)
        counted, members = counted.nan_to_num().float().unsqueeze(2), membership(groups, num_groups).unsqueeze(1)
        return cls((counted * members).flatten(1), (counted * ~members).flatten(1))

    def weights(self) -> Tensor:
        """Give the matrix that maps decisions to gaps; 0 for a constraint that lacks one side."""
        return (self.inside / self.inside.sum(0) - self.outside / self.outside.sum(0)).nan_to_num()

    def variances(self, decisions: Tensor) -> Tensor:
        """Give each gap's sampling variance; infinite where it lacks one side."""
        counted = self.inside + self.outside
        # Smoothed, since a few rows that all got the same decision do not show that the gap is known.
        rate = ((counted * decisions.unsqueeze(1)).sum(0) + 2) / (counted.sum(0) + 4)
        inside, outside = ((side.sum(0) * (side.sum(0) / side.square().sum(0))).nan_to_num() for side in self)
        return rate * (1 - rate) * (1 / inside + 1 / outside)


def accuracy_cost(logits: Tensor, decisions: Tensor) -> float:
    """Give the expected accuracy that some decisions lose against deciding by the logits alone."""
    return float(((logits / 2).tanh().abs() * (decisions != (logits > 0))).sum()) / max(len(logits), 1)


def solve_multipliers(logits: Tensor, pressures: Tensor, weights: Tensor, limits: Tensor, start: Tensor) -> Tensor:
    """Find the smallest multipliers at which each gap, ``decisions @ weights``, is within its limit.

    Gaps move in jumps, so the result is the best point met. A constraint without weights stays at ``start``.
    """
    live, weights = weights.ne(0).any(0), weights.to(start.dtype)
    if not live.any():
        return start
    best, miss, score = _ascend(logits, pressures, weights, limits, start)
    # Where the features tell the groups apart the other way round than in training, so do the pressures.
    if miss > (jump := float(weights.abs().max()) + 0.01):
        mirrored, _, mirrored_score = _ascend(logits, -pressures, weights, limits, torch.where(live, 0, -start))
        if mirrored_score < score - jump:
            return -mirrored
    return best


def _ascend(
    logits: Tensor, pressures: Tensor, weights: Tensor, limits: Tensor, start: Tensor
) -> tuple[Tensor, float, float]:
    """Run dual ascent on signs: a step grows until its gap overshoots, and is then halved, as in bisection.

    Gives the best multipliers, by how much their gaps miss, and that miss plus the price of the accuracy lost.
    """
    live, multipliers, steps = weights.ne(0).any(0), start.clone(), torch.full_like(start, _FIRST_STEP)
    before, best = torch.zeros_like(start), (start, torch.inf, torch.inf)
    for _ in range(24 if len(start) == 1 else 80):
        decisions = thresholded(logits, pressures, multipliers) > 0
        gaps = decisions.to(start.dtype) @ weights
        # A multiplier that is not 0 must hold its gap at the limit; at 0 the gap may be anywhere within it.
        aims = torch.where(multipliers == 0, gaps.clamp(-limits, limits), multipliers.sign() * limits)
        errors = (gaps - aims) * live
        miss = float(errors.norm())
        if miss < best[2] and (score := miss + _PRICE_OF_ACCURACY * accuracy_cost(logits, decisions)) < best[2]:
            best = multipliers, miss, score
        if miss == 0:
            break
        signs = errors.sign()
        steps = steps * torch.where(signs * before < 0, 0.5, torch.where(signs * before > 0, 1.5, 1.0))
        before = torch.where(signs * before < 0, 0, signs)
        moved = (multipliers + steps * signs).clamp(-_LARGEST_MULTIPLIER, _LARGEST_MULTIPLIER)
        multipliers = torch.where((moved * multipliers < 0) & (limits > 0), 0, moved)
    return best


def search_multipliers(objective: Callable[[Tensor], float], start: Tensor, columns: int) -> Tensor:
    """Lower an objective by small steps from ``start``: in one multiplier, or in all those of one group.

    The two rates of equalized odds can hardly be moved apart without knowing the group. Multipliers that close
    both gaps exactly may then be large and opposed, and widen the gap on any other rows.
    """
    single = torch.eye(len(start), dtype=start.dtype)
    directions = torch.cat([single, single[:columns, :columns].repeat(1, len(start) // columns)])
    best, least, step = start, objective(start), 0.5
    for _ in range(30):
        moved = min((best + move for move in torch.cat([directions, -directions]) * step), key=objective)
        if (found := objective(moved)) < least:
            best, least = moved, found
        elif (step := step / 2) < 0.2:
            break
    return best


def narrow_gaps(
    logits: Tensor, pressures: Tensor, weights: Tensor, limits: Tensor, start: Tensor, columns: int
) -> Tensor:
    """Like `solve_multipliers`, for gaps that cannot all be closed: stay near ``start`` unless moving pays."""

    def objective(multipliers: Tensor) -> float:
        decisions = thresholded(logits, pressures, multipliers) > 0
        miss = ((decisions.to(weights.dtype) @ weights).abs() - limits).clamp(min=0).norm()
        price = _PRICE_OF_MOVING * (multipliers - start).abs().sum()
        return float(miss + price) + _PRICE_OF_ACCURACY * accuracy_cost(logits, decisions)

    return search_multipliers(objective, start, columns)
