"""The primal half of Algorithm 2: from a flat meta-gradient to a step of the optimiser."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.base import trainable


class FlatAdam(torch.optim.Optimizer):
    """AdamW with its state in one vector.

    For a small network, ``torch.optim.Adam`` spends as long on its bookkeeping as the fused kernel does on a step.
    Every parameter must have a gradient.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay})
        self._change, self._changes = flat_buffer(self.param_groups[0]["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = closure() if closure else None
        (group,) = self.param_groups
        parameters, (beta1, beta2) = group["params"], group["betas"]
        state = self.state[parameters[0]]
        with torch.no_grad():
            torch._foreach_copy_(self._changes, [parameter.grad for parameter in parameters])
            if not state:
                state.update(step=0, mean=torch.zeros_like(self._change), square=torch.zeros_like(self._change))
            state["step"] += 1
            root = math.sqrt(1 - beta2 ** state["step"])
            vectors: list[Any] = [self._change, state["mean"], state["square"]]
            # torch's square root wakes its thread pool, which then spins on the cores that the kernel needs.
            change, mean, square = [vector.numpy() for vector in vectors] if self._change.is_cpu else vectors
            mean += (1 - beta1) * (change - mean)
            square += (1 - beta2) * (change * change - square)
            change[:] = mean / (square**0.5 + group["eps"] * root)
            if group["weight_decay"]:
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(parameters, self._changes, alpha=-group["lr"] * root / (1 - beta1 ** state["step"]))
        return result


def flat_buffer(parameters: list[nn.Parameter]) -> tuple[Tensor, list[Tensor]]:
    """Give a vector of zeros with room for some parameters, and a view of it in the shape of each."""
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    return flat, [part.view(parameter.shape) for part, parameter in zip(flat.split(sizes), parameters, strict=True)]


class OuterStep:
    """Hands a flat gradient to the optimiser. Each parameter's ``.grad`` is a view of one buffer."""

    def __init__(self, network: nn.Module, optimizer: Any, max_grad_norm: float | None) -> None:
        self._parameters = list(trainable(network).values())
        self._optimizer, self._max_grad_norm = optimizer, max_grad_norm
        self._gradient, self._views = flat_buffer(self._parameters)

    def descend(self, means: Tensor) -> Tensor:
        """Step on the gradient with which ``means`` begins, and give the rest of it."""
        size = len(self._gradient)
        self._gradient.copy_(means[:size])
        if self._max_grad_norm is not None:
            self._gradient *= (self._max_grad_norm / (self._gradient.norm() + 1e-6)).clamp(max=1)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter.grad is not view:
                parameter.grad = view
        self._optimizer.step()
        return means[size:]


@contextmanager
def seeded_step(key: list[int]) -> Iterator[None]:
    """Make dropout on the CPU a function of ``key``, so that a resumed run repeats it and processes differ."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
        yield
