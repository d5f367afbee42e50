"""Algorithm 1 of the PDFM paper, for all tasks of a batch at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_fairmeta.functional.constraints import CellConstraint, Constraint, violations_on
from lightning_fairmeta.functional.episodes import Rows

Weights = dict[str, Tensor]
"""A network's trainable parameters by name, each with a leading axis of tasks."""


class Adapted(NamedTuple):
    """Each task's own weights and its multipliers, (tasks, constraints)."""

    weights: Weights
    multipliers: Tensor


def task_losses(logits: Tensor, rows: Rows) -> Tensor:
    """Give each task's mean cross-entropy over its unmasked rows; 0 where it has none."""
    losses = binary_cross_entropy_with_logits(logits, rows.targets.to(logits.dtype), reduction="none")
    return torch.where(rows.mask, losses, 0).sum(-1) / rows.mask.sum(-1).clamp(min=1)


@dataclass(frozen=True)
class InnerLoop:
    """The primal-dual steps that adapt shared weights to a task. Repeated ``steps`` times::

    weights     -= lr * gradient(loss + multipliers . violations)        # primal_steps times
    multipliers  = max(0, multipliers + dual_lr * violations(mean of the weights after each step so far))
    """

    constraint: CellConstraint | Constraint
    steps: int
    primal_steps: int
    lr: float
    dual_lr: float
    first_order: bool = False

    def run(
        self,
        forward: Callable[[Weights, Tensor], Tensor],
        weights: Weights,
        multipliers: Tensor,
        support: Rows,
        *,
        second_order: bool,
    ) -> Adapted:
        """Adapt ``weights`` on the support rows. No gradient flows through the multipliers."""
        multipliers = multipliers.expand(len(support.mask), -1)
        violations = violations_on(self.constraint, support)
        totals = {name: torch.zeros_like(weight) for name, weight in weights.items()} if self.dual_lr else {}
        for step in range(1, self.steps + 1):
            for _ in range(self.primal_steps):
                logits = forward(weights, support.features)
                penalty = multipliers * violations(logits)
                # Tasks share no weights, so the gradient of the sum is each task's own gradient.
                lagrangian = task_losses(logits, support).sum() + penalty.sum()
                gradients = torch.autograd.grad(
                    lagrangian, list(weights.values()), create_graph=second_order, allow_unused=True
                )
                weights = {
                    name: weight if gradient is None else weight.sub(gradient, alpha=self.lr)
                    for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
                }
            if self.dual_lr:
                with torch.no_grad():
                    averages = {name: total.add_(weights[name]) / step for name, total in totals.items()}
                    violation = violations(forward(averages, support.features))
                    multipliers = (multipliers + self.dual_lr * violation).clamp(min=0)
        return Adapted(weights, multipliers)
