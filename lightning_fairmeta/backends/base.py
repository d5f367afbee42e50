"""What every backend offers."""

from typing import NamedTuple, Protocol

from torch import Tensor, nn

from lightning_fairmeta.functional.episodes import Episodes, Rows
from lightning_fairmeta.functional.inner_loop import Adapted


class MetaStep(NamedTuple):
    """The outcome of a batch of episodes, without any autograd graph.

    Attributes:
        means: One vector, so that processes average it in one exchange. It holds the means over the tasks of
            the meta-gradient (flat, in the order of `trainable`), of each query violation, and of the query loss.
        logits: (tasks, rows), of the query rows after adapting.
    """

    means: Tensor
    logits: Tensor


class Backend(Protocol):
    """Runs the inner loop from a network's current weights, which it never changes."""

    def adapt(self, support: Rows, multipliers: Tensor) -> Adapted:
        """Adapt to each task. Works in inference mode too."""

    def meta_step(self, episodes: Episodes, multipliers: Tensor) -> MetaStep:
        """Adapt, and differentiate ``loss + multipliers . violations`` of the query rows."""


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    """Give the parameters that adapt and are meta-learned."""
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
