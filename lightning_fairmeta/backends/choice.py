"""Which backend runs a network."""

from collections.abc import Callable
from typing import Literal, Protocol, get_args

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.fused import layout
from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.backends.graph import GraphBackend
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.constraints import CellConstraint
from lightning_fairmeta.functional.episodes import Episodes, Rows
from lightning_fairmeta.functional.primal_dual import Adapted, InnerLoop, MetaGradient

BackendName = Literal["auto", "general", "fused", "cuda_graph"]
BACKENDS = get_args(BackendName)


class Backend(Protocol):
    """Runs from a network's current weights, which it never changes."""

    def adapt(self, support: Rows, multipliers: Tensor) -> Adapted:
        """Do what `primal_dual.adapt` does. Works in inference mode too."""

    def meta_gradient(self, episodes: Episodes, multipliers: Tensor) -> MetaGradient:
        """Do what `primal_dual.meta_gradient` does."""


def _fused_obstacle(network: nn.Module, loop: InnerLoop) -> str | None:
    weight = next(network.parameters())
    if weight.device.type != "cpu":
        return f"the model is on {weight.device.type} and the kernel runs on the CPU"
    if weight.dtype not in (torch.float32, torch.float64):
        return f"the network is in {weight.dtype}"
    if not isinstance(loop.constraint, CellConstraint):
        return "the constraint is not a built-in one"
    return layout.obstacle(network)


def choose_backend(
    name: BackendName, network: nn.Module, loop: InnerLoop, tell: Callable[[str], None] | None = None
) -> Backend:
    """Give the backend of that name. Where ``auto`` cannot take the fused one, it tells ``tell`` why."""
    device = next(network.parameters()).device
    if name == "general":
        return GeneralBackend(network, loop)
    if name == "cuda_graph":
        # A model that trained on a GPU still adapts anywhere.
        return GraphBackend(network, loop) if device.type == "cuda" else choose_backend("auto", network, loop)
    obstacle = _fused_obstacle(network, loop)
    if obstacle is None:
        # Importing Numba takes a second, which other backends need not pay.
        from lightning_fairmeta.backends.fused.backend import FusedBackend

        return FusedBackend(network, loop)
    if name == "fused":
        raise InputError(f"backend='fused' does not apply, because {obstacle}. Use backend='auto' or 'general'.")
    if tell:
        advice = "To hide this notice," if device.type == "cpu" else "For a small MLP try accelerator='cpu'; or"
        advice += " try backend='cuda_graph'; or" * (device.type == "cuda")
        tell(f"The slower general backend runs, because {obstacle}. {advice} choose backend='general'.")
    return GeneralBackend(network, loop)
