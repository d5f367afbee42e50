"""Runs any network with a set of weights for each task."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.prune import BasePruningMethod

from lightning_fairmeta.errors import InputError, warn
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE
from lightning_fairmeta.functional.networks import Weights, derived_tensors
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.processes import GLOBAL_SETTINGS


class BatchedNetwork:
    """A network as a function from weights and features, each with a leading axis of tasks, to logits.

    Call it inside `differentiable`.
    """

    def __init__(self, network: nn.Module, label_type: LabelType) -> None:
        for name, module in network.named_modules():
            if isinstance(module, _BatchNorm) and not module.track_running_stats:
                raise InputError(
                    f"The layer {name!r} has track_running_stats=False, so a row's score would depend on the other "
                    "rows and on padding. Use track_running_stats=True, LayerNorm or GroupNorm."
                )
            if getattr(module, "sparse", False) is True:
                raise InputError(f"The layer {name!r} has sparse=True, but a meta-gradient is dense. Leave that out.")
        self.network, self.label_type = network, label_type
        self._norms = [module for module in network.modules() if isinstance(module, _NormBase)]
        # Shared weights are tied here: torch's own tying fails to restore a layer that is used twice.
        names = {parameter: name for name, parameter in network.named_parameters()}
        self._places = {
            place: names[parameter]
            for prefix, module in network.named_modules()
            for place, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
        }
        # vmap has no rule for recurrent layers.
        self._one_by_one = any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in network.modules())

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """Select kernels that have second derivatives, and hold normalisation to its stored statistics.

        Statistics of the batch would tie a row's score to its neighbours, and carry one task into the next.
        """
        with GLOBAL_SETTINGS, sdpa_kernel(SDPBackend.MATH):
            derived = derived_tensors(self.network)
            learning = [module for module in self._norms if module.training]
            fastpath, cudnn = torch.backends.mha.get_fastpath_enabled(), torch.backends.cudnn.enabled
            try:
                for module in learning:
                    module.training = False
                torch.backends.mha.set_fastpath_enabled(False)
                torch.backends.cudnn.enabled = cudnn and not self._one_by_one
                yield
            finally:
                torch.backends.cudnn.enabled = cudnn
                torch.backends.mha.set_fastpath_enabled(fastpath)
                for module in learning:
                    module.training = True
                _restore(derived)

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        if self._one_by_one:
            return self._loop(weights, features)
        try:
            return vmap(self._one_task, randomness="different")(weights, features)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = str(error).splitlines()[0]
        # A fault of the network itself comes up again here, with a plain traceback.
        logits = self._loop(weights, features)
        self._one_by_one = True
        warn(f"torch.func.vmap cannot run this network, so tasks adapt one at a time, which is slower: {reason}")
        return logits

    def score(self, weights: Weights, features: Tensor) -> Tensor:
        """Give logits without a graph, some rows at a time."""
        rows = max(1, VALUES_AT_ONCE // max(1, features[:, :1].numel()))
        with torch.no_grad(), self.differentiable():
            return torch.cat([self(weights, part) for part in features.split(rows, dim=1)], dim=1)

    def _one_task(self, weights: Weights, features: Tensor) -> Tensor:
        placed = {place: weights[name] for place, name in self._places.items() if name in weights}
        output = functional_call(self.network, placed, (features,), tie_weights=False)
        logits = self.label_type.read_output(output, len(features))
        # Under mixed precision the loss and the multipliers still get full precision.
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _loop(self, weights: Weights, features: Tensor) -> Tensor:
        tasks = zip(features, *weights.values(), strict=True)
        return torch.stack([self._one_task(dict(zip(weights, task, strict=True)), rows) for rows, *task in tasks])


def _restore(derived: list[tuple[nn.Module, str, Tensor]]) -> None:
    """Take back what hooks computed from a task's weights. Pruning ranks by its own, so that is computed anew."""
    for layer, name, tensor in derived:
        vars(layer)[name] = tensor
        for hook in vars(layer)["_forward_pre_hooks"].values():
            if isinstance(hook, BasePruningMethod):
                with torch.no_grad():
                    hook(layer, None)
