"""The inner loop through autograd, for any network and any constraint."""

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.base import MetaStep, trainable
from lightning_fairmeta.backends.batched import BatchedNetwork
from lightning_fairmeta.functional.constraints import violations_on
from lightning_fairmeta.functional.episodes import Episodes, Rows, clear_padding
from lightning_fairmeta.functional.inner_loop import Adapted, InnerLoop, Weights, task_losses


class GeneralBackend:
    """Adapts all tasks at once, with ``torch.func.vmap`` over the network."""

    def __init__(self, network: nn.Module, loop: InnerLoop) -> None:
        self.forward = BatchedNetwork(network)
        self.loop = loop

    def _shared(self) -> Weights:
        # Detached, so that DDP's hooks on the parameters stay out of the inner loop.
        return {name: weight.detach().requires_grad_() for name, weight in trainable(self.forward.network).items()}

    def _run(self, shared: Weights, support: Rows, multipliers: Tensor, second_order: bool) -> Adapted:
        copies = {name: weight.expand(len(support.mask), *weight.shape) for name, weight in shared.items()}
        return self.loop.run(self.forward, copies, multipliers, clear_padding(support), second_order=second_order)

    def adapt(self, support: Rows, multipliers: Tensor) -> Adapted:
        # Lightning evaluates in inference mode, whose tensors autograd refuses until they are cloned outside it.
        with torch.inference_mode(False), torch.enable_grad(), self.forward.differentiable():
            support = Rows(*(part.clone() for part in support))
            weights, multipliers = self._run(self._shared(), support, multipliers.clone(), second_order=False)
        return Adapted({name: weight.detach() for name, weight in weights.items()}, multipliers)

    def meta_step(self, episodes: Episodes, multipliers: Tensor) -> MetaStep:
        shared, query = self._shared(), clear_padding(episodes.query)
        with torch.enable_grad(), self.forward.differentiable():
            adapted = self._run(shared, episodes.support, multipliers, second_order=not self.loop.first_order)
            logits = self.forward(adapted.weights, query.features)
            loss = task_losses(logits, query).mean()
            violation = violations_on(self.loop.constraint, query)(logits).mean(0)
            gradients = torch.autograd.grad(
                loss + (multipliers * violation).sum(), list(shared.values()), materialize_grads=True
            )
        means = torch.cat([part.detach().reshape(-1) for part in (*gradients, violation, loss)])
        return MetaStep(means, logits.detach())
