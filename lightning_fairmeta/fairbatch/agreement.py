"""Whether the model that FairBatch measures is the one that the module trains."""

import math
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lightning_fairmeta.errors import warn
from lightning_fairmeta.fairbatch.calling import Model
from lightning_fairmeta.fairbatch.measuring import class_losses
from lightning_fairmeta.fairbatch.scoring import by_class

_FIRST_STEP, _CHECKS_IN_A_ROW, _ROWS_TO_ORDER = 4, 2, 8


class _FirstInput:
    """Notes what the first layer with weights is given, until it is closed."""

    def __init__(self, module: nn.Module) -> None:
        self.value: Tensor | None = None
        layers = [own for own in module.modules() if [*own.parameters(recurse=False)] or isinstance(own, _NormBase)]
        hookable = (layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule))
        self._handles = [layer.register_forward_pre_hook(self._note) for layer in hookable]

    @torch.compiler.disable
    def _note(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self.value is None and inputs and isinstance(inputs[0], Tensor):
            self.value = inputs[0].detach().clone()

    def close(self) -> Tensor | None:
        for handle in self._handles:
            handle.remove()
        return self.value


def _is_rescaled(first: Any, second: Any) -> bool:
    """Say whether each feature has other values in the same order of rows. Random augmentation changes that order."""
    if first.shape != second.shape or first.ndim < 2 or len(first) < _ROWS_TO_ORDER or not first.is_floating_point():
        return False
    first, second = (own.flatten(1).float().cpu() for own in (first, second))
    return not first.allclose(second, 0.01, 0.01) and bool((second.gather(0, first.argsort(0)).diff(dim=0) >= 0).all())


class Agreement:
    """At steps 4, 8, 16 and so on, compares FairBatch's loss on the training batch with the module's own.

    Losses differ for good reasons too, such as class weights, smoothing or dropout. So a higher loss counts only if the
    network was given other inputs, or if it is worse than a guess's. Inputs that were rescaled count at any loss.
    """

    def __init__(self, model: Model, classes: int) -> None:
        self._model, self._classes, self._failed = model, classes, 0
        self._pending: tuple[float, float, Tensor | None, _FirstInput] | None = None

    def is_due(self, step: int) -> bool:
        return step >= _FIRST_STEP and not step & (step - 1) and self._failed < _CHECKS_IN_A_ROW

    def before_step(self, batch: Any, labels: np.ndarray) -> None:
        self.close()
        if not len(labels):
            return
        watch = _FirstInput(self._model.module)
        try:
            with torch.random.fork_rng(devices=[]):
                logits = self._model.logits(apply_to_collection(batch, Tensor, Tensor.clone), prepared=True)
        finally:
            inputs = watch.close()
        logits = by_class(logits, len(labels), self._classes)
        # Class weights shift all logits, which must not count as a model that knows nothing.
        with np.errstate(invalid="ignore"):
            loss, centred = (
                class_losses(own)[np.arange(len(labels)), labels].mean() for own in (logits, logits - logits.mean(0))
            )
        self._pending = float(loss), float(centred), inputs, _FirstInput(self._model.module)

    @property
    def waiting(self) -> bool:
        return self._pending is not None

    def after_step(self, trained: float) -> None:
        """Take the loss that the module trains on."""
        assert self._pending is not None
        measured, centred, inputs, watch = self._pending
        self.close()
        guess = math.log(self._classes) + 0.1
        if other_inputs := inputs is not None and watch.value is not None and not inputs.equal(watch.value.to(inputs)):
            disagrees = measured > min(guess, 1.15 * trained + 0.02) or _is_rescaled(inputs, watch.value)
        else:
            disagrees = min(measured, centred) > guess and measured > 1.5 * trained
        self._failed = self._failed + 1 if disagrees else 0
        if self._failed == _CHECKS_IN_A_ROW:
            cause = (
                "The training step gives the network other inputs, as when it normalises them. Move that into forward, "
                "or give FairBatch forward=."
                if other_inputs
                else "Check targets, the order of classes=, and that forward= gives the logits that are trained."
            )
            warn(
                f"What FairBatch measures disagrees with the training loss ({measured:.3f} against {trained:.3f} on "
                f"one batch). It steers by another model than the one that trains, and its gaps mean nothing. {cause}"
            )

    def close(self) -> None:
        """Leave no hook on the module."""
        if self._pending is not None:
            self._pending[-1].close()
        self._pending = None
