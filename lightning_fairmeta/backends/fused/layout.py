"""Reading a network as the kernel's flat arrays."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import nn

from lightning_fairmeta.backends.stack import hooks_on, layers_of
from lightning_fairmeta.errors import counted
from lightning_fairmeta.functional.networks import trainable


class Layout(NamedTuple):
    """An MLP. Layer l is a matrix of ``widths[l] + 1`` by ``widths[l + 1]``, whose last row is the bias.

    Each layer's input ends in a constant unit, so the bias needs no code of its own.

    Attributes:
        weight_starts: Where each layer begins among the flat weights, and where the last ends.
        unit_starts: The same for the layers' outputs, each with its constant unit, within one row.
        constants: The value of that unit in each layer's input: 0 where the layer has no bias.
        rectified: Whether a ReLU follows each layer.
    """

    widths: np.ndarray
    weight_starts: np.ndarray
    unit_starts: np.ndarray
    constants: np.ndarray
    rectified: np.ndarray


def obstacle(network: nn.Module, outputs: int = 1) -> str | None:
    """Say why the kernel would not compute what the network does, if it would not."""
    leaves = list(layers_of(network))
    linears = [module for module in leaves if type(module) is nn.Linear]
    if others := [type(module).__name__ for module in leaves if type(module) not in (nn.Linear, nn.ReLU)]:
        return f"the network holds a {others[0]}, and so is no plain Sequential of Linear and ReLU"
    if not linears or leaves[0] is not linears[0] or linears[-1].out_features != outputs:
        return f"the network does not begin with a Linear layer and end in {counted(outputs, 'logit')}"
    if any(before.out_features != after.in_features for before, after in pairwise(linears)):
        return "the sizes of the network's layers do not fit together"
    if sum(1 + (layer.bias is not None) for layer in linears) != len(trainable(network)):
        return "the network has frozen or shared weights"
    return hooks_on(network)


def read_layout(network: nn.Module) -> tuple[Layout, np.ndarray]:
    """Give a network's layout, and the place in it of each value of the network's flattened parameters."""
    layers: list[nn.Linear] = []
    rectified: list[bool] = []
    for module in layers_of(network):
        if isinstance(module, nn.Linear):
            layers.append(module)
            rectified.append(False)
        else:
            rectified[-1] = True
    widths = np.array([layers[0].in_features, *(layer.out_features for layer in layers)], dtype=np.int64)
    weight_starts = np.r_[0, np.cumsum((widths[:-1] + 1) * widths[1:])]
    places: dict[int, np.ndarray] = {}
    for layer, start, end in zip(layers, weight_starts, weight_starts[1:], strict=False):
        matrix = np.arange(start, end).reshape(layer.in_features + 1, layer.out_features)
        places |= {id(layer.weight): matrix[:-1].T.ravel(), id(layer.bias): matrix[-1]}
    constants = np.array([*(layer.bias is not None for layer in layers), False])
    layout = Layout(widths, weight_starts, np.r_[0, np.cumsum(widths[1:] + 1)], constants, np.array(rectified))
    return layout, np.concatenate([places[id(parameter)] for parameter in trainable(network).values()])
