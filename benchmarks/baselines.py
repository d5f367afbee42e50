"""PDFM's meta-step as one would write it without this package. Each is a function that takes one step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from lightning_fairmeta import Episodes
from tests.reference.oracle import import_learn2learn

INNER_STEPS, INNER_LR, INNER_DUAL_LR, META_DUAL_LR, TOLERANCE = 10, 0.01, 0.01, 0.08, 0.05
Step = Callable[[Episodes], None]
Loss = Callable[[Tensor, Tensor], Tensor]
LOSSES: dict[str, Loss] = {
    "binary": lambda logits, targets: binary_cross_entropy_with_logits(logits[:, 0], targets),
    "multiclass": lambda logits, targets: cross_entropy(logits, targets.long()),
    "continuous": lambda logits, targets: mse_loss(logits[:, 0], targets),
}


def _violation(logits: Tensor, groups: Tensor) -> Tensor:
    """Take logits of (rows, outputs), and give a violation for each output."""
    centred, scores = groups - groups.mean(), logits - logits.mean(1, keepdim=True) if logits.shape[1] > 1 else logits
    return ((centred @ scores / len(groups)).abs() - TOLERANCE) * (centred[0] != 0)


def _lagrangian(loss: Loss, logits: Tensor, targets: Tensor, groups: Tensor, multiplier: Tensor) -> Tensor:
    return loss(logits, targets) + multiplier @ _violation(logits, groups)


def _meta_learner(network: nn.Module, loss: Loss, query_logits: Callable[[Episodes, Tensor], Tensor]) -> Step:
    optimizer = torch.optim.Adam(network.parameters(), lr=0.001)
    multiplier = torch.ones_like(list(network.parameters())[-1])

    def step(batch: Episodes) -> None:
        logits, query = query_logits(batch, multiplier.clone()), batch.query
        violation = vmap(_violation)(logits, query.groups.float()).mean(0)
        optimizer.zero_grad()
        (loss(logits.flatten(0, 1), query.targets.flatten()) + multiplier @ violation).backward()
        optimizer.step()
        multiplier.add_(META_DUAL_LR * violation.detach()).clamp_(min=0)

    return step


def learn2learn_step(network: nn.Module, loss: Loss) -> Step:
    """Adapt task by task with learn2learn's MAML."""
    maml = import_learn2learn().algorithms.MAML(network, lr=INNER_LR)
    return _task_by_task(network, loss, maml.clone)


def plain_loop_step(network: nn.Module, loss: Loss) -> Step:
    """Adapt task by task with autograd, for machines without learn2learn."""

    class Learner:
        def __init__(self) -> None:
            self.weights = list(network.parameters())

        def __call__(self, features: Tensor) -> Tensor:
            return _mlp(self.weights, features)

        def parameters(self) -> list[Tensor]:
            return self.weights

        def adapt(self, loss: Tensor) -> None:
            slopes = torch.autograd.grad(loss, self.weights, create_graph=True)
            self.weights = [weight - INNER_LR * slope for weight, slope in zip(self.weights, slopes, strict=True)]

    return _task_by_task(network, loss, Learner)


def _mlp(weights: list[Tensor], features: Tensor) -> Tensor:
    for layer in range(0, len(weights), 2):
        features = nn.functional.linear(features.relu() if layer else features, *weights[layer : layer + 2])
    return features


def _task_by_task(network: nn.Module, loss: Loss, clone: Callable[[], Any]) -> Step:
    def one_task(x: Tensor, y: Tensor, s: Tensor, query: Tensor, multiplier: Tensor) -> Tensor:
        learner, totals = clone(), [torch.zeros_like(weight) for weight in network.parameters()]
        for step in range(1, INNER_STEPS + 1):
            learner.adapt(_lagrangian(loss, learner(x), y, s, multiplier))
            with torch.no_grad():
                means = [total.add_(weight) / step for total, weight in zip(totals, learner.parameters(), strict=True)]
                multiplier = (multiplier + INNER_DUAL_LR * _violation(_mlp(means, x), s)).clamp(min=0)
        return learner(query)

    def query_logits(batch: Episodes, multiplier: Tensor) -> Tensor:
        tasks = zip(*batch.support[:2], batch.support.groups.float(), batch.query.features, strict=True)
        return torch.stack([one_task(*task, multiplier) for task in tasks])

    return _meta_learner(network, loss, query_logits)


def vmap_grad_step(network: nn.Module, loss: Loss) -> Step:
    """Adapt all tasks at once with ``vmap(grad)``."""

    def logits(weights: dict[str, Tensor], features: Tensor) -> Tensor:
        return functional_call(network, weights, features)

    def one_task(x: Tensor, y: Tensor, s: Tensor, query: Tensor, multiplier: Tensor) -> Tensor:
        weights = dict(network.named_parameters())
        totals = dict.fromkeys(weights, 0.0)
        for step in range(1, INNER_STEPS + 1):
            slopes = grad(lambda own, mu: _lagrangian(loss, logits(own, x), y, s, mu))(weights, multiplier)
            weights = {name: weight - INNER_LR * slopes[name] for name, weight in weights.items()}
            totals = {name: total + weights[name].detach() for name, total in totals.items()}
            violation = _violation(logits({name: total / step for name, total in totals.items()}, x), s)
            multiplier = (multiplier + INNER_DUAL_LR * violation).clamp(min=0)
        return logits(weights, query)

    def query_logits(batch: Episodes, multiplier: Tensor) -> Tensor:
        arguments = (*batch.support[:2], batch.support.groups.float(), batch.query.features, multiplier)
        return vmap(one_task, in_dims=(0, 0, 0, 0, None))(*arguments)

    return _meta_learner(network, loss, query_logits)
