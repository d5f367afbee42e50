"""The primal half of Algorithm 2: from a flat meta-gradient to a step of the optimiser."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.base import trainable


class OuterStep:
    """Hands a flat gradient to the optimiser. Each parameter's ``.grad`` is a view of one buffer."""

    def __init__(self, network: nn.Module, optimizer: Any, max_grad_norm: float | None) -> None:
        self._parameters = list(trainable(network).values())
        self._optimizer, self._max_grad_norm = optimizer, max_grad_norm
        sizes = [parameter.numel() for parameter in self._parameters]
        self._gradient = self._parameters[0].new_zeros(sum(sizes))
        self._views = [
            part.view(p.shape) for part, p in zip(self._gradient.split(sizes), self._parameters, strict=True)
        ]

    def descend(self, means: Tensor) -> Tensor:
        """Step on the gradient with which ``means`` begins, and give the rest of it."""
        size = len(self._gradient)
        self._gradient.copy_(means[:size])
        if self._max_grad_norm is not None:
            self._gradient *= (self._max_grad_norm / (self._gradient.norm() + 1e-6)).clamp(max=1)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter.grad is not view:
                parameter.grad = view
        self._optimizer.step()
        return means[size:]


@contextmanager
def seeded_step(key: list[int]) -> Iterator[None]:
    """Make dropout on the CPU a function of ``key``, so that a resumed run repeats it and processes differ."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
        yield
