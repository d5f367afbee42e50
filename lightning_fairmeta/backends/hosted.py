"""The fused kernel for a model that is on an accelerator, where a small network's step is bound by kernel launches."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_fairmeta.functional.episodes import Episodes, Rows
from lightning_fairmeta.functional.networks import copied, unflatten
from lightning_fairmeta.functional.primal_dual import Adapted, MetaGradient

if TYPE_CHECKING:
    from lightning_fairmeta.backends.fused.backend import FusedBackend


class HostedBackend:
    """Runs on a copy of the network on the CPU. Each call makes one transfer each way."""

    def __init__(self, network: nn.Module, backend_for: Callable[[nn.Module], "FusedBackend"]) -> None:
        self._weights = list(network.parameters())
        with torch.inference_mode(False):
            copies = [nn.Parameter(torch.empty_like(weight, device="cpu")) for weight in self._weights]
            twin = copied(network, dict(zip(map(id, self._weights), copies, strict=True)))
        self._copies = copies
        self._backend = backend_for(twin)

    def adapt(self, support: Rows, multipliers: Tensor) -> Adapted:
        *rows, multipliers = self._fetch([*support, multipliers])
        adapted = self._backend.adapt(Rows(*rows), multipliers)
        *weights, multipliers = self._moved([*adapted.weights.values(), adapted.multipliers], self._weights[0].device)
        return Adapted(dict(zip(adapted.weights, weights, strict=True)), multipliers)

    def meta_gradient(self, episodes: Episodes, multipliers: Tensor) -> MetaGradient:
        *rows, multipliers = self._fetch([*episodes.support, *episodes.query, multipliers])
        meta = self._backend.meta_gradient(Episodes(Rows(*rows[:4]), Rows(*rows[4:])), multipliers)
        return MetaGradient(*self._moved(meta, self._weights[0].device))

    @torch.no_grad()
    def _fetch(self, tensors: list[Tensor]) -> list[Tensor]:
        """Bring the copy's weights up to date, and return some more tensors on the CPU."""
        fetched = self._moved([*tensors, *self._weights], torch.device("cpu"))
        for copy, weight in zip(self._copies, fetched[len(tensors) :], strict=True):
            copy.copy_(weight)
        return fetched[: len(tensors)]

    def _moved(self, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        """Move tensors as one vector in the network's precision, which holds masks and codes exactly."""
        dtype = self._weights[0].dtype
        vector = torch.cat([tensor.detach().reshape(-1).to(dtype) for tensor in tensors]).to(device)
        return [part.to(tensor.dtype) for part, tensor in zip(unflatten(vector, tensors), tensors, strict=True)]
