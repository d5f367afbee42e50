"""Runs any network with a set of weights for each task."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.prune import BasePruningMethod

from lightning_fairmeta.backends.stack import Stack
from lightning_fairmeta.errors import InputError, warn
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE
from lightning_fairmeta.functional.hidden import run_with_hidden_layer
from lightning_fairmeta.functional.networks import Weights, derived_tensors
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.processes import GLOBAL_SETTINGS


class BatchedNetwork:
    """A network as a function from weights and features, each with a leading axis of tasks, to logits.

    Call it inside `differentiable`.

    Args:
        with_hidden_layer: Follow each row's logits by a hidden layer, which `score_with_features` takes apart again.
    """

    def __init__(self, network: nn.Module, label_type: LabelType, with_hidden_layer: bool = False) -> None:
        for name, module in network.named_modules():
            if isinstance(module, _BatchNorm) and not module.track_running_stats:
                raise InputError(
                    f"The layer {name!r} has track_running_stats=False, so a row's score would depend on the other "
                    "rows and on padding. Use track_running_stats=True, LayerNorm or GroupNorm."
                )
            if getattr(module, "sparse", False) is True:
                raise InputError(f"The layer {name!r} has sparse=True, but a meta-gradient is dense. Leave that out.")
        self.network = network
        self.label_type = label_type
        self._norms = [module for module in network.modules() if isinstance(module, _NormBase)]
        # A weight that layers share has one name, and a place in each of them.
        names = {parameter: name for name, parameter in network.named_parameters()}
        self._places = [
            (names[parameter], vars(module)["_parameters"], key)
            for module in network.modules()
            for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self._with_hidden_layer = with_hidden_layer
        is_stack = Stack.can_run(network, label_type.num_outputs) and not with_hidden_layer
        self._stack = Stack(network) if is_stack else None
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
            fastpath = torch.backends.mha.get_fastpath_enabled()
            cudnn = torch.backends.cudnn.enabled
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
        logits = self._logits(weights, features)
        # Under mixed precision the loss and the multipliers still get full precision.
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _logits(self, weights: Weights, features: Tensor) -> Tensor:
        if self._one_by_one:
            return self._loop(weights, features)
        try:
            if self._stack is not None and features.ndim == 3:
                return self._stack(weights, features).view(*features.shape[:2], *self.label_type.shape)
            return vmap(partial(self._one_task, list(weights)), randomness="different")(features, *weights.values())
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

    def score_with_features(self, weights: Weights, features: Tensor) -> tuple[Tensor, Tensor]:
        """Give `score`, and the features that a correction reads: the hidden layer, or else those that were given."""
        scores = self.score(weights, features)
        if not self._with_hidden_layer:
            return scores, features
        outputs = self.label_type.num_outputs
        return scores[..., :outputs].reshape(*features.shape[:2], *self.label_type.shape), scores[..., outputs:]

    def _one_task(self, names: list[str], features: Tensor, *tensors: Tensor) -> Tensor:
        # torch's functional_call does the same, but looks up each layer anew, and fails on one that is used twice.
        weights = dict(zip(names, tensors, strict=True))
        originals = [parameters[key] for _, parameters, key in self._places]
        try:
            for name, parameters, key in self._places:
                if name in weights:
                    parameters[key] = weights[name]
            return self._run(features)
        finally:
            for (_, parameters, key), original in zip(self._places, originals, strict=True):
                parameters[key] = original

    def _run(self, features: Tensor) -> Tensor:
        if not self._with_hidden_layer:
            return self.label_type.read_output(self.network(features), len(features))
        output, hidden = run_with_hidden_layer(self.network, features)
        logits = self.label_type.read_output(output, len(features))
        return torch.cat([logits.reshape(len(features), -1), hidden], dim=1)

    def _loop(self, weights: Weights, features: Tensor) -> Tensor:
        tasks = zip(features, *weights.values(), strict=True)
        return torch.stack([self._one_task(list(weights), *task) for task in tasks])


def _restore(derived: list[tuple[nn.Module, str, Tensor]]) -> None:
    """Take back what hooks computed from a task's weights. Pruning ranks by its own, so that is computed anew."""
    for layer, name, tensor in derived:
        vars(layer)[name] = tensor
        for hook in vars(layer)["_forward_pre_hooks"].values():
            if isinstance(hook, BasePruningMethod):
                with torch.no_grad():
                    hook(layer, None)
