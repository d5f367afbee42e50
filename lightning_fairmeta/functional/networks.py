"""The default network, and any network's weights and mode."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_fairmeta.errors import InputError, quoted

Network = TypeVar("Network", bound=nn.Module)
Weights = dict[str, Tensor]
"""A network's trainable parameters by name. Those of several tasks have a leading axis of tasks."""


def build_mlp(inputs: int, hidden: Sequence[int], outputs: int = 1, initialise: bool = True) -> nn.Sequential:
    """Build linear layers with ReLU between them. Without hidden layers it is logistic regression."""
    layers: list[nn.Module] = []
    for narrow, wide in pairwise([inputs, *hidden, outputs]):
        layers += [nn.Linear(narrow, wide) if initialise else nn.utils.skip_init(nn.Linear, narrow, wide), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode, and then give each submodule its own mode back."""
    modes = {module: module.training for module in network.modules()}
    try:
        network.eval()
        yield
    finally:
        # Parents come first. train() is called, since some layers do more in it than set the flag.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    """Give the parameters that adapt and are meta-learned."""
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def named_weights(network: nn.Module) -> dict[str, nn.Parameter]:
    """Give all parameters, under names that pruning does not change."""
    return {name.removesuffix("_orig"): parameter for name, parameter in network.named_parameters()}


def frozen_names(network: nn.Module) -> list[str]:
    """Name those of `named_weights` that do not learn."""
    return [name for name, weight in named_weights(network).items() if not weight.requires_grad]


def freeze_only(network: nn.Module, frozen: Collection[str]) -> nn.Module:
    """Make `frozen_names` these."""
    for name, weight in named_weights(network).items():
        weight.requires_grad_(name not in frozen)
    return network


def build_of(layers: Iterable[Any]) -> list[Any]:
    """Give a value that changes when one of some layers is frozen, replaced, hooked or parametrised. It is quick."""
    return [
        (
            [(id(weight), weight.requires_grad) for weight in own["_parameters"].values() if weight is not None],
            [*own["_modules"].values(), *own["_forward_hooks"], *own["_forward_pre_hooks"], *own["_backward_hooks"]],
        )
        for own in map(vars, layers)
    ]


def derived_tensors(network: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Give the tensors that are neither parameter nor buffer. Pruning's hook leaves its weight there, graph and all."""
    return [
        (layer, name, value)
        for layer in network.modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor)
    ]


def copied(network: Network, copies: dict[int, Any] | None = None) -> Network:
    """Copy a network, even one with `derived_tensors`. ``copies`` holds ready copies, by the original's id."""
    derived = {id(tensor): tensor.detach().clone() for *_, tensor in derived_tensors(network) if not tensor.is_leaf}
    return copy.deepcopy(network, derived | (copies or {}))


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Join tensors into one vector, without their graph."""
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def unflatten(vector: Tensor, like: Collection[Tensor]) -> list[Tensor]:
    """Cut a vector into views with the shapes of some tensors."""
    parts = vector.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def with_weights(network: nn.Module, weights: Weights) -> nn.Module:
    """Give a copy of a network, in evaluation mode, with some of its `named_weights` replaced."""
    with torch.inference_mode(False), torch.no_grad():
        network = copied(network).eval()
        for name, parameter in named_weights(network).items():
            parameter.copy_(weights.get(name, parameter).reshape(parameter.shape))
            parameter.grad = None
    return network


def tensors_of(network: nn.Module) -> Weights:
    """Give all parameters and buffers by name."""
    return dict(network.named_parameters()) | dict(network.named_buffers())


def sharing_weights(network: nn.Module, own: Weights) -> nn.Module:
    """Give a copy of a network that has some tensors of its own, and shares the others."""
    copies = {}
    with torch.inference_mode(False):
        for name, shared in tensors_of(network).items():
            tensor = own[name].reshape(shared.shape).clone() if name in own else shared
            is_new_parameter = name in own and isinstance(shared, nn.Parameter)
            copies[id(shared)] = nn.Parameter(tensor, shared.requires_grad) if is_new_parameter else tensor
        return copied(network, copies)


def weights_of_layers(network: nn.Module, layers: Collection[str], outputs: int) -> tuple[str, ...]:
    """Name the trainable parameters of some layers. If none is called "head", that is the last with ``outputs``."""
    named = {name: layer for name, layer in network.named_modules() if next(layer.parameters(), None) is not None}
    direct = [layer for layer in named.values() if next(layer.parameters(recurse=False), None) is not None]
    # A network may declare its layers in another order than it runs them.
    fitting = [layer for layer in direct if getattr(layer, "out_features", None) == outputs]
    known = {"head": (fitting or direct)[-1]} | named
    if unknown := [name for name in layers if name not in known]:
        raise InputError(
            f"The network has no layer {quoted(unknown)} with weights. It has {quoted(filter(None, known), 20)}."
        )
    chosen = {weight for name in layers for weight in known[name].parameters()}
    if not (names := tuple(name for name, weight in trainable(network).items() if weight in chosen)):
        raise InputError(
            f"The layers {quoted(layers)} are frozen, so nothing would adapt. Unfreeze one, or name others."
        )
    return names
