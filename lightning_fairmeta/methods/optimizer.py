"""From a flat meta-gradient to a step on the shared weights."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fairmeta.functional.networks import flatten, unflatten


class FlatAdam(torch.optim.Optimizer):
    """AdamW with its state in one vector.

    For a small network, ``torch.optim.Adam`` spends as long on its bookkeeping as the fused kernel does on a step.
    Every parameter must have a gradient.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay})
        self._change, self._changes = _flat_buffer(self.param_groups[0]["params"])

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


def _flat_buffer(parameters: list[nn.Parameter]) -> tuple[Tensor, list[Tensor]]:
    """Give a vector of zeros with room for some parameters, and a view of it in the shape of each."""
    flat = torch.zeros_like(flatten(parameters))
    return flat, unflatten(flat, parameters)


class Descent:
    """Clips a flat gradient and hands it to the optimiser. Each parameter's ``.grad`` is a view of one buffer."""

    def __init__(self, parameters: Iterable[nn.Parameter], optimizer: Any, max_grad_norm: float | None) -> None:
        self._parameters, self._optimizer, self._max_grad_norm = list(parameters), optimizer, max_grad_norm
        self._gradient, self._views = _flat_buffer(self._parameters)

    def __call__(self, gradient: Tensor) -> None:
        self._gradient.copy_(gradient)
        if self._max_grad_norm is not None:
            self._gradient *= (self._max_grad_norm / (self._gradient.norm() + 1e-6)).clamp(max=1)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter.grad is not view:
                parameter.grad = view
        self._optimizer.step()
