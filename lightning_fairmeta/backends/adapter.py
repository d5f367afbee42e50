"""The part of a method that adapts a network to tasks by gradient steps, on the backend that suits it."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.fused import layout
from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.backends.graph import GraphBackend
from lightning_fairmeta.backends.hosted import HostedBackend
from lightning_fairmeta.errors import InputError, check_choice
from lightning_fairmeta.functional.constraints import CellConstraint
from lightning_fairmeta.functional.episodes import Episodes, Rows, map_rows
from lightning_fairmeta.functional.networks import Weights, trainable
from lightning_fairmeta.functional.primal_dual import Adapted, InnerLoop, MetaGradient

BackendName = Literal["auto", "general", "fused", "cuda_graph"]


class Backend(Protocol):
    """Runs from a network's current weights, which it never changes."""

    def adapt(self, support: Rows, multipliers: Tensor) -> Adapted:
        """Do what `primal_dual.adapt` does. Works in inference mode too."""

    def meta_gradient(self, episodes: Episodes, multipliers: Tensor) -> MetaGradient:
        """Do what `primal_dual.meta_gradient` does."""


def _fused_obstacle(network: nn.Module, loop: InnerLoop) -> str | None:
    weight = next(network.parameters())
    if weight.dtype not in (torch.float32, torch.float64):
        return f"the network is in {weight.dtype}"
    if not isinstance(loop.constraint, CellConstraint):
        return "the constraint is not a built-in one"
    if loop.loss is not None or loop.outer_term is not None:
        return "the loss is not the built-in one"
    if loop.adapted is not None:
        return "only some layers adapt"
    return layout.obstacle(network, loop.label_type.num_outputs)


def choose_backend(name: BackendName, network: nn.Module, loop: InnerLoop, others: Sequence[Tensor] = ()) -> Backend:
    """Give the backend of that name. ``auto`` takes the fused one where it applies, and else the general one.

    The meta-gradient also covers ``others``, except in the fused kernel, where nothing can depend on them.
    """
    device = next(network.parameters()).device
    # Only autograd can name the operation behind a NaN, which is what detect_anomaly asks for.
    if name == "general" or (name == "auto" and torch.is_anomaly_enabled()):
        return GeneralBackend(network, loop, others)
    if name == "cuda_graph":
        # A model that trained on a GPU still adapts anywhere.
        return GraphBackend(network, loop, others) if device.type == "cuda" else choose_backend("auto", network, loop)
    obstacle = _fused_obstacle(network, loop)
    if obstacle is None:
        # Importing Numba takes a second, which other backends need not pay.
        from lightning_fairmeta.backends.fused.backend import FusedBackend

        if device.type == "cpu":
            return FusedBackend(network, loop)
        return HostedBackend(network, lambda on_host: FusedBackend(on_host, loop))
    if name == "fused":
        raise InputError(f"backend='fused' does not apply, because {obstacle}. Use backend='auto' or 'general'.")
    return GeneralBackend(network, loop, others)


class Adapter:
    """Runs inner loops on the backend that the user named. ``backend`` is the one that trains."""

    def __init__(self, name: BackendName) -> None:
        check_choice("backend", name, get_args(BackendName))
        self._name: BackendName = name

    def start_training(self, network: nn.Module, loop: InnerLoop, others: Sequence[Tensor]) -> bool:
        """Choose the backend that trains, and say whether it is a fast one."""
        is_built_in = isinstance(loop.constraint, CellConstraint) and loop.loss is None and loop.outer_term is None
        if self._name == "cuda_graph" and not is_built_in:
            raise InputError(
                "backend='cuda_graph' would freeze any Python value that your constraint, loss or outer_term reads, "
                "such as a weight that a callback changes. Use backend='general'."
            )
        if self._name == "cuda_graph" and (device := next(network.parameters()).device).type != "cuda":
            raise InputError(f"backend='cuda_graph' needs a CUDA device, but the model is on {device}. Use 'auto'.")
        self.backend = choose_backend(self._name, network, loop, others)
        return type(self.backend) is not GeneralBackend

    def begin(self, episodes: Episodes, multipliers: Tensor) -> None:
        """Tell the backend that trains of the likely next step, if it can work ahead."""
        if begin := getattr(self.backend, "begin", None):
            begin(episodes, multipliers)

    def adapt(self, network: nn.Module, loop: InnerLoop, support: Rows, multipliers: Tensor) -> Weights:
        """Give each task's weights. A task whose support can teach nothing keeps the network's."""
        backend = choose_backend(self._name, network, loop)
        usable = loop.label_type.can_learn_from(support.targets, support.mask)
        shared = trainable(network)
        if not usable.is_cpu:
            # Picking the usable tasks would wait for the device.
            adapted = backend.adapt(support, multipliers).weights
            return {
                name: adapted[name].where(usable.view(-1, *[1] * weight.ndim), weight.detach())
                for name, weight in shared.items()
            }
        weights = {name: weight.detach().repeat(len(usable), *[1] * weight.ndim) for name, weight in shared.items()}
        if usable.any():
            adapted = backend.adapt(map_rows(support, lambda part: part[usable]), multipliers).weights
            for name, weight in adapted.items():
                weights[name][usable] = weight
        return weights

    def __getstate__(self) -> dict[str, Any]:
        # A backend holds threads and its network's own tensors. A copy chooses one when it trains.
        return {"_name": self._name}
