"""Which backend runs a network."""

from typing import Literal, get_args

from torch import nn

from lightning_fairmeta.backends.base import Backend
from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.functional.inner_loop import InnerLoop

BackendName = Literal["auto", "general"]
BACKENDS = get_args(BackendName)


def choose_backend(name: BackendName, network: nn.Module, loop: InnerLoop) -> Backend:
    """Give the backend of that name."""
    return GeneralBackend(network, loop)
