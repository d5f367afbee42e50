"""Algorithms 1 and 2 through autograd, for any network and any constraint."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.batched import BatchedNetwork
from lightning_fairmeta.functional import primal_dual
from lightning_fairmeta.functional.episodes import Episodes, Rows, map_rows
from lightning_fairmeta.functional.networks import Weights, trainable
from lightning_fairmeta.functional.primal_dual import Adapted, InnerLoop, MetaGradient


class GeneralBackend:
    """Adapts all tasks at once, with ``torch.func.vmap`` over the network."""

    def __init__(self, network: nn.Module, loop: InnerLoop, others: Sequence[Tensor] = ()) -> None:
        self.forward = BatchedNetwork(network, loop.label_type)
        self.loop = loop
        self.others = others

    def _shared(self) -> Weights:
        # Detached, so that DDP's hooks on the parameters stay out of the inner loop.
        return {name: weight.detach().requires_grad_() for name, weight in trainable(self.forward.network).items()}

    def adapt(self, support: Rows, multipliers: Tensor) -> Adapted:
        # Lightning evaluates in inference mode, whose tensors autograd refuses until they are cloned outside it.
        with torch.inference_mode(False), torch.enable_grad(), self.forward.differentiable():
            support = map_rows(support, torch.clone)
            multipliers = multipliers.clone()
            weights, multipliers = primal_dual.adapt(self.loop, self.forward, self._shared(), multipliers, support)
        return Adapted({name: weight.detach() for name, weight in weights.items()}, multipliers)

    def meta_gradient(self, episodes: Episodes, multipliers: Tensor) -> MetaGradient:
        with torch.enable_grad(), self.forward.differentiable():
            return primal_dual.meta_gradient(
                self.loop, self.forward, self._shared(), multipliers, episodes, self.others
            )
