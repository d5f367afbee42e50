"""The part of a method that adapts a network to tasks by gradient steps."""

from collections.abc import Callable
from typing import Any

from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_fairmeta import _lightning
from lightning_fairmeta.backends.choice import BACKENDS, BackendName, choose_backend
from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.errors import InputError, check_choice
from lightning_fairmeta.functional.episodes import Rows, map_rows
from lightning_fairmeta.functional.networks import Weights, trainable
from lightning_fairmeta.functional.primal_dual import InnerLoop


class Adapter:
    """Runs an inner loop on the backend that the user named. ``backend`` is the one that trains."""

    def __init__(self, name: BackendName) -> None:
        check_choice("backend", name, BACKENDS)
        self._name: BackendName = name

    def start_training(
        self, trainer: Trainer, network: nn.Module, loop: InnerLoop, tell: Callable[[str], None]
    ) -> None:
        if self._name == "cuda_graph" and (device := next(network.parameters()).device).type != "cuda":
            raise InputError(f"backend='cuda_graph' needs a CUDA device, but the model is on {device}. Use 'auto'.")
        self.backend = choose_backend(self._name, network, loop, tell)
        if type(self.backend) is not GeneralBackend:
            _lightning.slow_tqdm_bar(trainer)

    def adapt(self, network: nn.Module, loop: InnerLoop, support: Rows, multipliers: Tensor) -> Weights:
        """Give each task's weights. A task whose support can teach nothing keeps the network's."""
        backend = choose_backend(self._name, network, loop)
        usable, shared = loop.label_type.can_learn_from(support.targets, support.mask), trainable(network)
        weights = {name: weight.detach().repeat(len(usable), *[1] * weight.ndim) for name, weight in shared.items()}
        if usable.any():
            for name, adapted in backend.adapt(
                map_rows(support, lambda part: part[usable]), multipliers
            ).weights.items():
                weights[name][usable] = adapted
        return weights

    def __getstate__(self) -> dict[str, Any]:
        # A backend holds threads and its network's own tensors. A copy chooses one when it trains.
        return {"_name": self._name}
