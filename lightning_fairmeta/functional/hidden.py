"""What a network makes of tokens or pixels, on which a linear model or trees could learn little."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from lightning_fairmeta.errors import InputError


class _LinearInputs(TorchFunctionMode):
    """Collects what linear layers get. Unlike a hook, it leaves the network alone and sees only its own thread."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Tensor] = []

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is linear and args:
            self.found.append(args[0])
        return function(*args, **kwargs or {})


def are_raw(features: Tensor) -> bool:
    """Say whether (tasks, rows, ...) hold tokens, images or the like, and no flat rows of measurements."""
    return features.ndim > 3 or not features.is_floating_point()


def run_with_hidden_layer(network: nn.Module, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return a network's output, and the widest vector for each row that one of its linear layers gets.

    The flattened features themselves count only if there is no other.

    >>> import torch
    >>> network = nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.ReLU(), nn.Linear(9, 4), nn.Linear(4, 1))
    >>> run_with_hidden_layer(network, torch.ones(3, 8, 8))[1].shape
    torch.Size([3, 9])
    """
    with _LinearInputs() as inputs:
        output = network(features)
    flat = [values for values in inputs.found if values.shape[:-1] == (len(features),)]
    if not flat:
        raise InputError(
            "The group cannot be estimated from token IDs or pixels, and the network has no Linear layer that gets "
            "one vector for each row instead. End it with one, or give a pretrained model as encoder=."
        )
    learned = [values for values in flat if values.shape[1] != features.shape[1:].numel()]
    return output, max(learned or flat, key=lambda values: values.shape[1])
