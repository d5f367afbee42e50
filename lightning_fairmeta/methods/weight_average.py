"""A running average of a network's weights, and the best that it has been."""

from torch import Tensor, nn

from lightning_fairmeta.functional.networks import flatten, trainable, unflatten, with_weights

_MEMORY_IN_STEPS = 100


class WeightAverage(nn.Module):
    """Holds flat vectors, as buffers, so that a checkpoint resumes with them."""

    running: Tensor
    steps: Tensor
    best: Tensor
    best_loss: Tensor

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        weights = flatten(trainable(network).values())
        self.register_buffer("running", weights)
        self.register_buffer("steps", weights.new_zeros(()))
        self.register_buffer("best", weights.clone())
        self.register_buffer("best_loss", weights.new_full((), -1))

    @property
    def has_best(self) -> bool:
        return bool(self.best_loss >= 0)

    def update(self, network: nn.Module) -> None:
        """Move toward the network's weights. Early on, the average reaches back a fifth of the run."""
        self.running.lerp_(flatten(trainable(network).values()), (5 / (self.steps + 5)).clamp(min=1 / _MEMORY_IN_STEPS))
        self.steps += 1

    def offer(self, loss: float) -> bool:
        """Keep the running average if it has the lowest loss so far, and say whether it has."""
        better = not self.has_best or loss < float(self.best_loss)
        if better:
            self.best.copy_(self.running)
            self.best_loss.fill_(loss)
        return better

    def rescore(self, loss: float | None) -> None:
        """Give the best average a new loss, or forget it."""
        self.best_loss.fill_(-1 if loss is None else loss)

    def current(self, network: nn.Module) -> nn.Module:
        """Give a copy of the network with the running average."""
        return _with_vector(network, self.running)

    def chosen(self, network: nn.Module) -> nn.Module:
        """Give a copy with the best average, or with the running one until any has been offered."""
        return _with_vector(network, self.best if self.has_best else self.running)


def _with_vector(network: nn.Module, vector: Tensor) -> nn.Module:
    weights = trainable(network)
    return with_weights(network, dict(zip(weights, unflatten(vector, weights.values()), strict=True)))
