"""A task's own linear head: the prior of its weights, learned from earlier tasks, and their posterior mode.

Each weight is normal around 0, with a variance for each input. An input whose effect was the same at all earlier tasks
gets a variance near 0, and so hardly any weight.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_fairmeta.correction.rule import LinearHead
from lightning_fairmeta.correction.shifts import LEAST_VARIANCE
from lightning_fairmeta.correction.tasks import FEWEST_ROWS

Derivatives = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From logits of (tasks, rows, outputs), targets and which are known, to each log-likelihood's slope and curvature."""

# The variances start at a standard deviation of 0.14 logits, and change by a few percent in the last round.
_FIRST_VARIANCE = 0.02
_ROUNDS = 12
# The mean variance of all inputs counts as so many tasks, which steadies that of a rare category.
_TASKS_OF_MEAN_VARIANCE = 2
# So wide that a task's rate of each label is no reason for a weight. The task's shift then replaces the intercept.
_INTERCEPT_VARIANCE = 1.0
# So wide that it only settles inputs that copy each other.
_SHARED_VARIANCE = 100.0
_NEWTON_STEPS = 4
# Such a row has a label that its logit gave under one chance in a thousand.
_MOST_SURPRISE = 1000


class EarlierTask(NamedTuple):
    """A task's (rows, features) and its (rows, outputs) logits, with the `Derivatives` there under its own shift."""

    features: Tensor
    logits: Tensor
    slopes: Tensor
    curvatures: Tensor

    def centred(self, inputs: Tensor) -> Tensor:
        """Return (rows, n) inputs without the part that the task's shift stands for."""
        weights = self.curvatures.sum(1)
        return inputs - weights @ inputs / weights.sum().clamp(min=LEAST_VARIANCE)


def without_outliers(slopes: Tensor, curvatures: Tensor) -> Tensor:
    """Leave out the slopes of rows with next to no curvature, each of which would ask for endless weights."""
    return slopes * (slopes.square() <= _MOST_SURPRISE * curvatures)


def _telling_columns(tasks: Sequence[EarlierTask], count: int) -> Tensor:
    """Return the features whose effects the logits miss most, by the sum of the tasks' score tests."""
    evidence = torch.zeros(tasks[0].features.shape[1], dtype=torch.float64)
    if count == len(evidence):
        return torch.arange(count)
    for task in tasks:
        features = task.centred(task.features.double())
        information = task.curvatures.T @ features.square()
        evidence += (((task.slopes.T @ features).square() - information) / (information + 1 / _FIRST_VARIANCE)).sum(0)
    return evidence.argsort(descending=True, stable=True)[:count].sort().values


def _around_shared_effect(information: Tensor, gradients: Tensor, outputs: int) -> Tensor:
    """Return the gradients once the weights that fit all tasks together are taken out.

    What the scorer misses at every task alike is no difference between tasks, and a few labels would only add noise.
    """
    information = information.unflatten(0, (-1, outputs))
    gradients = gradients.unflatten(0, (-1, outputs))
    precision = information.sum(0) + torch.eye(gradients.shape[-1]) / _SHARED_VARIANCE
    shared = torch.linalg.solve(precision, gradients.sum(0))
    return (gradients - torch.einsum("toij,oj->toi", information, shared)).flatten(0, 1)


def _likeliest_variances(information: Tensor, gradients: Tensor, outputs: int) -> Tensor:
    """Maximise the marginal likelihood by MacKay's updates, from (tasks, inputs, inputs) and (tasks, inputs).

    The first inputs are the logits. Their scale says nothing of the features, so they are not pooled with those.
    """
    variances = torch.full_like(gradients[0], _FIRST_VARIANCE)
    for _ in range(_ROUNDS):
        covariances = torch.linalg.inv(information + (1 / variances).diag())
        squares = torch.einsum("tij,tj->ti", covariances, gradients).square().sum(0)
        determined = (1 - covariances.diagonal(dim1=1, dim2=2) / variances).sum(0)
        variances = squares / determined.clamp(min=LEAST_VARIANCE)
        mean = squares[outputs:].sum() / determined[outputs:].sum().clamp(min=LEAST_VARIANCE)
        pooled = (squares + _TASKS_OF_MEAN_VARIANCE * mean) / (determined + _TASKS_OF_MEAN_VARIANCE)
        variances[outputs:] = pooled[outputs:]
        variances = variances.clamp(min=LEAST_VARIANCE)
    return variances


def _posterior_mode(
    inputs: Tensor, logits: Tensor, derivatives_at: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """Return weights of (tasks, outputs, inputs) under a standard normal prior, by Newton's method on each output."""
    weights = inputs.new_zeros(len(inputs), logits.shape[2], inputs.shape[2])
    identity = torch.eye(inputs.shape[2])
    for _ in range(_NEWTON_STEPS):
        for output in range(logits.shape[2]):
            slopes, curvatures = derivatives_at(logits + inputs @ weights.mT)
            gradient = (inputs * slopes[..., output, None]).sum(1) - weights[:, output]
            hessian = (inputs * curvatures[..., output, None]).mT @ inputs + identity
            step = torch.linalg.solve(hessian, gradient)
            # Far from the mode a whole step overshoots, so it moves the rows by at most about one logit.
            moves = (inputs @ step.unsqueeze(2))[..., 0]
            length = (moves.square().sum(1) / inputs.any(2).sum(1).clamp(min=1)).sqrt()
            weights[:, output] += step / length.clamp(min=1).unsqueeze(1)
    return weights


class Heads(NamedTuple):
    """The tensors of some tasks' `LinearHead`, with a leading axis of tasks."""

    weight: Tensor
    bias: Tensor

    def outputs(self, inputs: Tensor) -> Tensor:
        """Return (tasks, rows, outputs), from each task's `LinearHead.inputs`."""
        # Unlike a matrix product, this rounds equal rows equally, so no threshold can fall between them.
        sums = [(inputs * weight.unsqueeze(1)).sum(2) for weight in self.weight.unbind(1)]
        return torch.stack(sums, dim=2) + self.bias.unsqueeze(1)

    @classmethod
    def centred(cls, weight: Tensor, inputs: Tensor, mask: Tensor) -> "Heads":
        """Return heads whose mean over each task's rows is 0, which leaves its level to its shift."""
        means = mask.unsqueeze(1).double() @ inputs / mask.sum(1).clamp(min=1).view(-1, 1, 1)
        return cls(weight, -(weight * means).sum(2))


class HeadPrior(nn.Module):
    """The prior of the weights of a task's `LinearHead`.

    Attributes:
        variances: One for each of the head's inputs. They are 0 until it is learned, so that no task gets a head.
    """

    variances: Tensor

    def __init__(self, head: LinearHead) -> None:
        super().__init__()
        self.register_buffer("variances", torch.zeros(head.weight.shape[1]))

    def learn(self, head: LinearHead, tasks: Sequence[EarlierTask]) -> None:
        """Choose the features that the head reads, and learn the variances."""
        head.columns = _telling_columns(tasks, len(head.columns))
        outputs = len(head.weight)
        information = []
        gradients = []
        products = torch.zeros_like(self.variances).diag()
        for task in tasks:
            inputs = task.centred(head.inputs(task.features, task.logits))
            information += [(inputs.T * curvatures) @ inputs for curvatures in task.curvatures.T]
            gradients += list(task.slopes.T @ inputs)
            products += inputs.T @ inputs
        # A table's numbers are standardised and its indicators are smaller, but other data may have any scale.
        scales = (products.diagonal() / sum(len(task.logits) for task in tasks)).sqrt().clamp(min=1)
        # A score is among the features too, and needs only one weight.
        is_copy = products[:outputs].isclose(products.diagonal(), 1e-9).any(0) & (torch.arange(len(scales)) >= outputs)
        factors = ~is_copy / scales
        scaled = torch.stack(information) * factors.outer(factors)
        deviations = _around_shared_effect(scaled, torch.stack(gradients) * factors, outputs)
        self.variances = _likeliest_variances(scaled, deviations, outputs) * factors**2

    def estimate(
        self, inputs: Tensor, logits: Tensor, targets: Tensor, known: Tensor, derivatives: Derivatives
    ) -> Tensor:
        """Return each task's weights as (tasks, outputs, inputs), from its rows whose label is ``known``.

        The weights are stored, and one that rests on a few people would tell their labels. So an input gets one only
        where `FEWEST_ROWS` rows differ from its usual value, and a task has at most one for every `FEWEST_ROWS` rows.
        """
        sizes = known.sum(1, keepdim=True)
        mask = known.unsqueeze(2)
        usual = inputs.where(mask, torch.nan).nanmedian(1, keepdim=True).values
        is_common = ((inputs != usual) & mask).sum(1) >= FEWEST_ROWS
        means = (inputs * mask).sum(1, keepdim=True) / sizes.clamp(min=1).unsqueeze(2)
        deviations = self.variances.sqrt() * is_common
        scaled = (inputs - means) * mask * deviations.unsqueeze(1)

        allowed = sizes // FEWEST_ROWS
        chosen = scaled.square().sum(1).argsort(descending=True, stable=True)[:, : int(allowed.max())]
        is_allowed = torch.arange(chosen.shape[1]) < allowed
        scaled = scaled.take_along_dim(chosen.unsqueeze(1), 2) * is_allowed.unsqueeze(1)
        with_intercept = pad(scaled, (0, 1), value=_INTERCEPT_VARIANCE**0.5) * mask
        mode = _posterior_mode(with_intercept, logits, lambda moved: derivatives(moved, targets, known))[..., :-1]
        weights = inputs.new_zeros(*mode.shape[:2], inputs.shape[2])
        return weights.scatter(2, chosen.unsqueeze(1).expand_as(mode), mode) * deviations.unsqueeze(1)
