"""The two algorithms of PDFM (Zhao, Chen, Wang and Khan, ICDM 2020), for all tasks of a batch at once.

With f a task's loss and g its violations, both alternate the same two steps::

    primal:  weights     move down the gradient of  f + multipliers . g
    dual:    multipliers = max(0, multipliers + rate * g)

Algorithm 1, `adapt`, takes them on one task's support rows, starting from the shared weights and multipliers.
Algorithm 2, `meta_gradient` and then `meta_update`, takes them on that shared pair, with f and g of the query rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.constraints import BoundedCovariance, Constraints, expect_gradient, violations_on
from lightning_fairmeta.functional.episodes import Episodes, Rows, clear_padding
from lightning_fairmeta.functional.networks import Weights, flatten
from lightning_fairmeta.labels import BINARY, LabelType

Forward = Callable[[Weights, Tensor], Tensor]
"""From each task's weights and features to its logits."""
Loss = Callable[[Tensor, Rows], Tensor]
"""From logits and their rows to each task's loss."""
OuterTerm = Callable[[Tensor, Rows, Weights, Weights], Tensor]
"""From the query's logits and rows, the tasks' weights and the shared ones, to a term of the outer loss."""
_PAPERS_CONSTRAINT = BoundedCovariance(tolerance=0.05, score="logit", num_groups=2)


@dataclass(frozen=True)
class InnerLoop:
    """The settings of Algorithm 1: each of ``steps`` dual steps follows ``primal_steps`` primal ones.

    Attributes:
        loss: Replaces that of the type of label.
        adapted: The weights that a task changes. By default all.
    """

    steps: int
    primal_steps: int
    lr: float
    dual_lr: float
    first_order: bool = False
    constraint: Constraints = _PAPERS_CONSTRAINT
    label_type: LabelType = BINARY
    loss: Loss | None = None
    outer_term: OuterTerm | None = None
    adapted: tuple[str, ...] | None = None

    def losses(self, logits: Tensor, rows: Rows) -> Tensor:
        """Give each task's loss."""
        if self.loss is None:
            return self.label_type.loss(logits, rows.targets, rows.mask)
        return _checked("loss", self.loss(logits, rows), logits, (len(logits),))


def _checked(name: str, value: Tensor, logits: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    if not isinstance(value, Tensor) or value.shape not in shapes:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(f"{name}= gave {found}, but must give one value for each task, of shape {shapes[0]}.")
    expect_gradient(name, value, logits)
    return value


class Adapted(NamedTuple):
    """Each task's own weights, and its multipliers of (tasks, constraints)."""

    weights: Weights
    multipliers: Tensor


class MetaGradient(NamedTuple):
    """What a batch's query rows show after adapting, without any autograd graph.

    Attributes:
        gradient: Of the shared weights, as one vector. This and the next two are means over the tasks.
        violations: (constraints,)
        loss: ()
        logits: (tasks, rows, ...)
    """

    gradient: Tensor
    violations: Tensor
    loss: Tensor
    logits: Tensor


def adapt(
    loop: InnerLoop,
    forward: Forward,
    shared: Weights,
    multipliers: Tensor,
    support: Rows,
    second_order: bool = False,
    last_dual_step: bool = True,
) -> Adapted:
    """Algorithm 1. No gradient flows through the multipliers, and their last step changes no weight."""
    support = clear_padding(support)
    tasks = len(support.mask)
    weights = {name: weight.expand(tasks, *weight.shape) for name, weight in shared.items()}
    multipliers = multipliers.expand(tasks, -1)
    violations = violations_on(loop.constraint, support, loop.label_type)
    adapted = [name for name in weights if loop.adapted is None or name in loop.adapted]
    means = {name: weights[name].detach() for name in adapted}
    for step in range(1, loop.steps + 1):
        for _ in range(loop.primal_steps):
            logits = forward(weights, support.features)
            penalty = multipliers * violations(logits)
            # Tasks share no weights, so the gradient of the sum is each task's own gradient.
            lagrangian = loop.losses(logits, support).sum() + penalty.sum()
            gradients = torch.autograd.grad(
                lagrangian, [weights[name] for name in adapted], create_graph=second_order, allow_unused=True
            )
            weights = weights | {
                name: weights[name].sub(gradient, alpha=loop.lr)
                for name, gradient in zip(adapted, gradients, strict=True)
                if gradient is not None
            }
        if loop.dual_lr and (step < loop.steps or last_dual_step):
            # The dual step reads the violations of the mean of the weights so far.
            with torch.no_grad():
                means = {name: mean.lerp(weights[name], 1 / step) for name, mean in means.items()}
                violation = violations(forward(weights | means, support.features))
                multipliers = multipliers.add(violation, alpha=loop.dual_lr).clamp(min=0)
    return Adapted(weights, multipliers)


def meta_gradient(
    loop: InnerLoop,
    forward: Forward,
    shared: Weights,
    multipliers: Tensor,
    episodes: Episodes,
    others: Sequence[Tensor] = (),
) -> MetaGradient:
    """Algorithm 2, first half: adapt, then differentiate the query rows' Lagrangian back to the shared weights.

    ``others`` are further tensors that it may depend on, and that do not adapt. Their gradient comes last.
    """
    query = clear_padding(episodes.query)
    adapted = adapt(
        loop, forward, shared, multipliers, episodes.support, second_order=not loop.first_order, last_dual_step=False
    )
    logits = forward(adapted.weights, query.features)
    loss = loop.losses(logits, query).mean()
    violations = violations_on(loop.constraint, query, loop.label_type)(logits).mean(0)
    lagrangian = loss + (multipliers * violations).sum()
    if loop.outer_term is not None:
        term = loop.outer_term(logits, query, adapted.weights, shared)
        lagrangian = lagrangian + _checked("outer_term", term, logits, (len(logits),), ()).mean()
    gradients = torch.autograd.grad(lagrangian, [*shared.values(), *others], materialize_grads=True)
    return MetaGradient(flatten(gradients), violations.detach(), loss.detach(), logits.detach())


def meta_update(meta: MetaGradient, descend: Callable[[Tensor], None], multipliers: Tensor, dual_lr: float) -> None:
    """Algorithm 2, second half, in place. ``descend`` is the optimiser's step on the shared weights."""
    descend(meta.gradient)
    multipliers.add_(meta.violations, alpha=dual_lr).clamp_(min=0)
