"""Fairness constraints on the logits of a batch of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.episodes import Rows, membership

Constraint = Callable[[Tensor, Rows], tuple[Tensor, Tensor]]
"""From logits (tasks, rows) and their rows to violations and whether each is active, both (tasks, constraints)."""


@dataclass(frozen=True)
class WeightedScore(ABC):
    """A constraint on a weighted sum of scores: ``violation = |sum(weights * scores)| - tolerance``.

    The bars are dropped where ``two_sided`` is False. A subclass says only what the weights are, and every
    backend can then run it.
    """

    tolerance: float
    score: str
    two_sided: ClassVar[bool] = True

    @abstractmethod
    def weights(self, rows: Rows, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Give the weights, (tasks, rows, constraints) and 0 on padding, and which constraints are active."""

    def __call__(self, logits: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        weights, active = self.weights(rows, logits.dtype)
        scores = logits.sigmoid() if self.score == "probability" else logits
        total = (weights * scores.unsqueeze(-1)).sum(1)
        return (total.abs() if self.two_sided else total) - self.tolerance, active


@dataclass(frozen=True)
class BoundedCovariance(WeightedScore):
    """The paper's constraint, ``|mean((s - mean s) * score)| <= tolerance``, with s the membership of a group.

    It is inactive in a task whose rows are all inside the group, or all outside it.

    >>> groups = torch.tensor([[0, 0, 1, 1]])
    >>> rows = Rows(torch.zeros(1, 4, 1), torch.zeros(1, 4), groups, torch.ones(1, 4, dtype=torch.bool))
    >>> BoundedCovariance(0.25, "logit", num_groups=2)(torch.tensor([[-1.0, -1, 1, 1]]), rows)
    (tensor([[0.2500]]), tensor([[True]]))
    """

    num_groups: int

    def weights(self, rows: Rows, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        present = rows.mask.unsqueeze(-1).to(dtype)
        inside = membership(rows.groups, self.num_groups) * present
        size = present.sum(1, keepdim=True).clamp_(min=1)
        share = inside.sum(1, keepdim=True) / size
        return (inside - share * present) / size, ((share > 0) & (share < 1)).squeeze(1)


def violations(constraint: Constraint, logits: Tensor, rows: Rows) -> Tensor:
    """Evaluate a constraint, counting 0 where it is inactive."""
    result = constraint(logits, rows)
    pair = isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(part, Tensor) for part in result)
    if not pair or result[0].ndim != 2 or result[0].shape != result[1].shape or len(result[0]) != len(logits):
        found = [tuple(part.shape) for part in result] if pair else type(result).__name__
        raise InputError(
            "A constraint must return two tensors, the violations and whether each is active, both of shape "
            f"(tasks, constraints) with {len(logits)} tasks. It returned {found}."
        )
    violation, active = result
    return torch.where(active.bool(), violation, 0)
