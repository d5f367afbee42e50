"""Networks that are a plain stack of layers, which can run for all tasks at once without ``vmap``."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_fairmeta.functional.networks import Weights

_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Dropout, nn.Identity)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def layers_of(network: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers of nested ``Sequential``s in order. Any other module is one layer."""
    if type(network) is nn.Sequential:
        for module in network:
            yield from layers_of(module)
    else:
        yield network


def hooks_on(network: nn.Module) -> str | None:
    """Say why calling a network does more than run its layers, if it does."""
    if any(getattr(nn.modules.module, f"_global{name}") for name in _HOOKS):
        return "there are hooks on all modules"
    if any("forward" in vars(module) or any(getattr(module, name) for name in _HOOKS) for module in network.modules()):
        return "the network has hooks"
    return None


class Stack:
    """Runs linear layers as batched products, in about half the operations that ``vmap`` makes of them."""

    def __init__(self, network: nn.Module) -> None:
        self._layers = list(layers_of(network))
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in network.named_parameters()}

    @staticmethod
    def can_run(network: nn.Module, outputs: int) -> bool:
        """Say whether a network has only linear and elementwise layers, and ends in so many outputs."""
        layers = [layer for layer in layers_of(network) if type(layer) not in _ELEMENTWISE]
        linears = [layer for layer in layers if type(layer) is nn.Linear]
        if not linears or linears != layers or hooks_on(network):
            return False
        return linears[-1].out_features == outputs

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        """Map (tasks, rows, inputs) to (tasks, rows, outputs)."""

        def of_each_task(parameter: Tensor) -> Tensor:
            name = self._names[parameter]
            return weights[name] if name in weights else parameter.expand(len(features), *parameter.shape)

        values = features
        for layer in self._layers:
            if not isinstance(layer, nn.Linear):
                values = layer.forward(values)
            elif layer.bias is None:
                values = torch.bmm(values, of_each_task(layer.weight).mT)
            else:
                values = torch.baddbmm(of_each_task(layer.bias).unsqueeze(1), values, of_each_task(layer.weight).mT)
        return values
