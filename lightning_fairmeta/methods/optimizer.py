"""From a flat meta-gradient to a step on the shared weights."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.networks import flatten, unflatten


class FlatAdam(torch.optim.Optimizer):
    """AdamW with the state of each parameter group in one vector. A parameter without a gradient stays as it is.

    For a small network, ``torch.optim.Adam`` spends as long on its bookkeeping as the fused kernel does on a step.
    """

    def __init__(self, parameters: Iterable[Any], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = closure() if closure else None
        with torch.no_grad():
            for place, group in enumerate(self.param_groups):
                if any(parameter.grad is not None for parameter in group["params"]):
                    self._step(group, *self._buffer(place))
        return result

    def _buffer(self, place: int) -> tuple[Tensor, list[Tensor]]:
        buffers, parameters = vars(self).setdefault("_buffers", {}), self.param_groups[place]["params"]
        if place not in buffers or len(buffers[place][1]) != len(parameters):
            buffers[place] = _flat_buffer(parameters)
        return buffers[place]

    def _step(self, group: dict[str, Any], flat: Tensor, views: list[Tensor]) -> None:
        state, (beta1, beta2) = self.state[group["params"][0]], group["betas"]
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if len(parameters) < len(views):
            flat.zero_()
            views = [view for parameter, view in zip(group["params"], views, strict=True) if parameter.grad is not None]
        torch._foreach_copy_(views, [parameter.grad for parameter in parameters])
        if added := len(flat) - len(state.get("mean", ())):
            state.update({name: pad(state.get(name, flat[:0]), (0, added)) for name in ("mean", "square")})
        state["step"] = state.get("step", 0) + 1
        root = math.sqrt(1 - beta2 ** state["step"])
        vectors: list[Any] = [flat, state["mean"], state["square"]]
        # torch's square root wakes its thread pool, which then spins on the cores that the kernel needs.
        change, mean, square = [vector.numpy() for vector in vectors] if flat.is_cpu else vectors
        mean += (1 - beta1) * (change - mean)
        square += (1 - beta2) * (change * change - square)
        change[:] = mean / (square**0.5 + group["eps"] * root)
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(parameters, views, alpha=-group["lr"] * root / (1 - beta1 ** state["step"]))


def _flat_buffer(parameters: list[nn.Parameter]) -> tuple[Tensor, list[Tensor]]:
    """Give a vector of zeros with room for some parameters, and a view of it in the shape of each."""
    flat = torch.zeros_like(flatten(parameters))
    return flat, unflatten(flat, parameters)


class Descent:
    """Clips a flat gradient and hands it to the optimiser. Each parameter's ``.grad`` is a view of one buffer.

    Args:
        added: A subclass's own parameters. The gradient may end before theirs.
    """

    def __init__(
        self, learned: list[nn.Parameter], added: list[nn.Parameter], optimizer: Any, max_grad_norm: float | None
    ) -> None:
        self._parameters, self._added, self._adding = learned + added, added, False
        self._optimizer, self._max_grad_norm = optimizer, max_grad_norm
        self._gradient, self._views = _flat_buffer(self._parameters)
        groups = getattr(optimizer, "param_groups", [])
        held = {id(parameter): parameter for group in groups for parameter in group["params"]}
        for parameter in held.values():
            if not parameter.requires_grad:
                parameter.grad = None
        if isinstance(optimizer, FlatAdam):
            # A new group would be unknown to a scheduler.
            groups[0]["params"] += [parameter for parameter in self._parameters if id(parameter) not in held]

    def let_go(self) -> None:
        """Clear the last step's gradients, so that those of a backward pass can be added to the next."""
        for parameter in self._parameters if not self._adding else ():
            parameter.grad = None
        self._adding = True

    def __call__(self, gradient: Tensor) -> None:
        if isinstance(self._optimizer, list | torch.optim.LBFGS):
            raise InputError(
                "configure_optimizers must give one optimiser, and not LBFGS, since a step has one meta-gradient. "
                "Use parameter groups for several rates."
            )
        self._gradient.copy_(pad(gradient, (0, len(self._gradient) - len(gradient))) if self._added else gradient)
        for parameter, view in zip(self._parameters, self._views, strict=True) if self._adding else ():
            if parameter.grad is not None:
                view += parameter.grad
        self._adding = False
        if self._max_grad_norm is not None:
            self._gradient *= (self._max_grad_norm / (self._gradient.norm() + 1e-6)).clamp(max=1)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter.grad is not view:
                parameter.grad = view
        self._optimizer.step()
