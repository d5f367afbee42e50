"""From a flat meta-gradient to a step on the shared weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim import AdamW, Optimizer

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.networks import flatten, named_weights, unflatten
from lightning_fairmeta.processes import one_torch_thread
from lightning_fairmeta.serving.migrations import migrate_optimizer_state

_DEVICES_WITH_FUSED_ADAM = ("cpu", "cuda", "mps", "xpu")


def build_optimizer(learned: list[nn.Parameter], added: list[nn.Parameter], lr: float, weight_decay: float) -> AdamW:
    """Return a method's default optimiser. The key ``own`` tells its groups from those that a callback adds.

    Args:
        added: The parameters that a subclass or a constraint has brought, which do not decay.
    """
    groups: list[dict[str, Any]] = [{"params": learned, "own": True}]
    if added:
        groups.append({"params": added, "own": True, "weight_decay": 0.0})
    fused = learned[0].device.type in _DEVICES_WITH_FUSED_ADAM
    optimizer = AdamW(groups, lr, weight_decay=weight_decay, fused=fused)
    optimizer.register_load_state_dict_pre_hook(_state_for_this_device)
    return optimizer


def _state_for_this_device(optimizer: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored state in the newest format, and fused only where the receiving optimiser is."""
    shapes = [[weight.shape for weight in group["params"]] for group in optimizer.param_groups]
    state = migrate_optimizer_state(stored, shapes)
    groups = [group | {"fused": optimizer.defaults["fused"]} for group in state["param_groups"]]
    return state | {"param_groups": groups}


def names_of(parameters: Iterable[Tensor], model: nn.Module) -> list[str]:
    """Return the names that some parameters have in a model."""
    names: dict[Tensor, str] = {weight: name for name, weight in named_weights(model).items()}
    return [names[weight] for weight in parameters if weight in names]


def names_by_group(optimizers: Iterable[Optimizer], model: nn.Module) -> list[list[str]]:
    """Name the parameters of each group, except of the groups that a callback has added and will restore."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [names_of(group["params"], model) for group in groups if group is groups[0] or group.get("own")]


def _run_hooks(parameter: Tensor, gradient: Tensor) -> None:
    """Pass a gradient through the hooks from ``register_hook``, as a backward pass would."""
    for hook in list((parameter._backward_hooks or {}).values()):  # noqa: SLF001 (torch)
        changed = hook(gradient)
        if changed is not None:
            gradient.copy_(changed)


class Descent:
    """Clips a flat gradient and hands it to the optimiser. Each parameter's ``.grad`` is a view of one buffer.

    Args:
        added: A subclass's own parameters. The gradient may end before theirs.
    """

    def __init__(
        self, learned: list[nn.Parameter], added: list[nn.Parameter], optimizer: Any, max_grad_norm: float | None
    ) -> None:
        self._optimizer = optimizer
        self._parameters = learned + added
        self._max_grad_norm = max_grad_norm
        self._gradient = torch.zeros_like(flatten(self._parameters))
        self._views = unflatten(self._gradient, self._parameters)
        self._has_backward_pass = False
        self._hooked: set[Tensor] = set()
        for parameter in self._parameters:
            # Fused Adam pairs a parameter with its gradient by their order in memory.
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        self._follow_freezing()

    def _follow_freezing(self) -> None:
        """Stop the steps of frozen parameters, and give the default optimiser those that were unfrozen."""
        groups = getattr(self._optimizer, "param_groups", [])
        held = {parameter for group in groups for parameter in group["params"]}
        for parameter in held:
            if not parameter.requires_grad:
                parameter.grad = None
        if groups and groups[0].get("own"):
            # A new group would be unknown to a scheduler.
            groups[0]["params"] += [parameter for parameter in self._parameters if parameter not in held]

    def run_hooks_of(self, parameters: Iterable[Tensor]) -> None:
        """From now on, pass these parameters' gradients through their hooks."""
        self._hooked = set(parameters)

    def expect_backward_pass(self) -> None:
        """Clear the last step's gradients, so that those of backward passes can be added to the next."""
        if not self._has_backward_pass:
            for parameter in self._parameters:
                parameter.grad = None
        self._has_backward_pass = True

    def __call__(self, gradient: Tensor) -> None:
        if isinstance(self._optimizer, list | torch.optim.LBFGS):
            raise InputError(
                "configure_optimizers must give one optimiser, and not LBFGS, since a step has one meta-gradient. "
                "Use parameter groups for several rates."
            )
        missing = len(self._gradient) - len(gradient)
        self._gradient.copy_(pad(gradient, (0, missing)) if missing else gradient)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter in self._hooked:
                _run_hooks(parameter, view)
            if self._has_backward_pass and parameter.grad is not None:
                view += parameter.grad
            if parameter.grad is not view:
                parameter.grad = view
        self._has_backward_pass = False
        if self._max_grad_norm is not None:
            self._gradient *= (self._max_grad_norm / (self._gradient.norm() + 1e-6)).clamp(max=1)
        with one_torch_thread():
            self._optimizer.step()
