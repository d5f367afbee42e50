"""A running average of a network's weights, and the best that it has been."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_fairmeta.functional.networks import flatten, named_weights, unflatten, with_weights

_MEMORY_IN_STEPS = 100


class WeightAverage(nn.Module):
    """Holds flat vectors, as buffers, so that a checkpoint resumes with them. A step never waits for them.

    Attributes:
        names: The weights in those vectors, which are all that have ever learned.
    """

    running: Tensor
    steps: Tensor
    best: Tensor
    best_loss: Tensor

    def __init__(self, network: nn.Module, names: Sequence[str] = ()) -> None:
        super().__init__()
        self.names = list[str]()
        weight = next(network.parameters())
        self.register_buffer("running", weight.new_zeros(0))
        self.register_buffer("steps", weight.new_zeros(()))
        self.register_buffer("best", weight.new_zeros(0))
        self.register_buffer("best_loss", weight.new_full((), -1))
        self.cover(network, names)

    def cover(self, network: nn.Module, names: Sequence[str] = ()) -> None:
        """Take in some weights as they are now; by default those that have begun to learn."""
        weights = named_weights(network)
        names = names or [name for name, weight in weights.items() if weight.requires_grad]
        added = [name for name in names if name not in self.names]
        self.names = self.names + added
        self.running, self.best = (
            flatten([own, *map(weights.__getitem__, added)]) for own in (self.running, self.best)
        )

    def _covered(self, network: nn.Module) -> list[Tensor]:
        return list(map(named_weights(network).__getitem__, self.names))

    @property
    def has_best(self) -> bool:
        return bool(self.best_loss >= 0)

    def update(self, network: nn.Module) -> None:
        """Move toward the network's weights. Early on, the average reaches back a fifth of the run."""
        self.running.lerp_(flatten(self._covered(network)), (5 / (self.steps + 5)).clamp(min=1 / _MEMORY_IN_STEPS))
        self.steps += 1

    def offer(self, loss: Tensor) -> None:
        """Keep the running average if it has the lowest loss so far."""
        better = (self.best_loss < 0) | (loss < self.best_loss)
        self.best.copy_(self.running.where(better, self.best))
        self.best_loss.copy_(loss.where(better, self.best_loss))

    def rescore(self, loss: Tensor | None) -> None:
        """Give the best average a new loss, or forget it."""
        self.best_loss.fill_(-1 if loss is None else loss)

    @property
    def chosen_vector(self) -> Tensor:
        """The best average, or the running one until any has been offered."""
        return torch.where(self.best_loss >= 0, self.best, self.running)

    def current(self, network: nn.Module) -> nn.Module:
        """Give a copy of the network with the running average."""
        return self._with_vector(network, self.running)

    def chosen(self, network: nn.Module) -> nn.Module:
        """Give a copy with `chosen_vector`."""
        return self._with_vector(network, self.chosen_vector)

    def _with_vector(self, network: nn.Module, vector: Tensor) -> nn.Module:
        return with_weights(network, dict(zip(self.names, unflatten(vector, self._covered(network)), strict=True)))
