"""Fairness constraints on the logits of a batch of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import ClassVar

import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.episodes import Rows, membership
from lightning_fairmeta.labels import BINARY, LabelType

Constraint = Callable[[Tensor, Rows], tuple[Tensor, Tensor]]
"""From logits (tasks, rows, ...) and their rows to violations and whether each is active, both (tasks, constraints)."""


@dataclass(frozen=True)
class CellConstraint(ABC):
    """Constraints on the scores of the rows in some (label, group) cells. With s = 1 for those rows::

        violation = |mean((s - mean s) * score)| - tolerance       where ``centred``
        violation = 1 - mean(score where s = 1) - tolerance        otherwise

    One is inactive in a task that has no such row or, where ``centred``, no other row. A subclass says only
    which cells count, and every backend can then run it. Several outputs each get all the constraints, in turn.
    """

    tolerance: float
    score: str
    num_groups: int
    centred: ClassVar[bool]
    # A CUDA graph cannot copy from the host, so each device keeps its table.
    _tables: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @abstractmethod
    def cells(self) -> Tensor:
        """Say which cells each constraint is about, as booleans of (class, group, constraints); one class for all."""

    def on(self, rows: Rows, label_type: LabelType = BINARY) -> Callable[[Tensor], Tensor]:
        """Give the violations of these rows, whose padding is cleared, as a function of their logits."""
        if (device := rows.mask.device) not in self._tables:
            self._tables[device] = self.cells().to(device)
        table = self._tables[device]
        present = rows.mask.unsqueeze(-1)
        inside = table[rows.targets.long() if len(table) > 1 else 0, rows.groups.long()] & present
        count = inside.sum(1, keepdim=True)
        size = present.sum(1, keepdim=True)
        if self.centred:
            active = (count > 0) & (count < size)
            numerators = inside * size - present * count
            denominators = size * size
        else:
            active = count > 0
            numerators = inside * -1
            denominators = count

        @cache
        def row_weights(dtype: torch.dtype) -> Tensor:
            return (numerators.to(dtype) / denominators.clamp(min=1)).unsqueeze(2)

        def violation(logits: Tensor) -> Tensor:
            scores = label_type.constrained(logits, self.score)
            total = (row_weights(scores.dtype) * scores.unsqueeze(-1)).sum(1)
            # This is abs, whose own second derivative torch computes slowly, in Python.
            excess = total * total.detach().sign() if self.centred else 1 + total
            return ((excess - self.tolerance) * active).flatten(1)

        return violation


@dataclass(frozen=True)
class BoundedCovariance(CellConstraint):
    """The paper's constraint on the decision boundary covariance, for each group against the rest.

    >>> groups = torch.tensor([[0, 0, 1, 1]])
    >>> rows = Rows(torch.zeros(1, 4, 1), torch.zeros(1, 4), groups, torch.ones(1, 4, dtype=torch.bool))
    >>> BoundedCovariance(0.25, "logit", num_groups=2).on(rows)(torch.tensor([[-1.0, -1, 1, 1]]))
    tensor([[0.2500]])
    """

    centred = True

    def cells(self) -> Tensor:
        return membership(torch.arange(self.num_groups)[None], self.num_groups)


@dataclass(frozen=True)
class LowGroupScore(CellConstraint):
    """How far the mean score of one group's rows, or of its positive rows alone, falls short of 1."""

    group: int
    positives_only: bool
    centred = False

    def cells(self) -> Tensor:
        cells = torch.zeros(BINARY.num_classes, self.num_groups, 1, dtype=torch.bool)
        cells[int(self.positives_only) :, self.group] = True
        return cells


Constraints = CellConstraint | Constraint | tuple[CellConstraint | Constraint, ...]


def violations_on(constraint: Constraints, rows: Rows, label_type: LabelType = BINARY) -> Callable[[Tensor], Tensor]:
    """Give the violations, 0 where inactive, as a function of the logits of some rows. Several stand side by side."""
    if isinstance(constraint, tuple):
        parts = [violations_on(part, rows, label_type) for part in constraint]
        return lambda logits: torch.cat([part(logits) for part in parts], dim=1)
    if isinstance(constraint, CellConstraint):
        return constraint.on(rows, label_type)
    return partial(_checked, constraint, rows)


def _checked(constraint: Constraint, rows: Rows, logits: Tensor) -> Tensor:
    result = constraint(logits, rows)
    pair = isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(part, Tensor) for part in result)
    if not pair or result[0].ndim != 2 or result[0].shape != result[1].shape or len(result[0]) != len(logits):
        found = [tuple(part.shape) for part in result] if pair else type(result).__name__
        raise InputError(
            "A constraint must return two tensors, the violations and whether each is active, both of shape "
            f"(tasks, constraints) with {len(logits)} tasks. It returned {found}."
        )
    violation, active = result
    violation = torch.where(active.bool(), violation, 0)
    expect_gradient("constraint", violation, logits)
    return violation


def expect_gradient(name: str, value: Tensor, logits: Tensor) -> None:
    """Refuse what a user's function gave, if it cannot change the weights. Zeros mean that it rests in this step."""
    if logits.requires_grad and not value.requires_grad and value.any():
        raise InputError(
            f"What {name}= gave has no gradient, so it would change no weight. Avoid comparisons, argmax and detach in "
            "it; a sigmoid can stand in for a decision."
        )
