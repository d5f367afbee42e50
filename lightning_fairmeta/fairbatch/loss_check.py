"""Whether the model that FairBatch measures is the one that the module trains."""

import math
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lightning_fairmeta.errors import warn
from lightning_fairmeta.fairbatch.logits import Model, by_class
from lightning_fairmeta.fairbatch.measurement import label_losses

_FIRST_STEP = 4
_CHECKS_IN_A_ROW = 2
_ROWS_TO_ORDER = 8


class _FirstInput:
    """Notes what the first layer with weights is given, until it is closed."""

    def __init__(self, module: nn.Module) -> None:
        self.value: Tensor | None = None
        self._handles = []
        for layer in module.modules():
            has_weights = any(True for _ in layer.parameters(recurse=False)) or isinstance(layer, _NormBase)
            if has_weights and not isinstance(layer, torch.jit.ScriptModule):
                self._handles.append(layer.register_forward_pre_hook(self._note))

    @torch.compiler.disable
    def _note(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self.value is None and inputs and isinstance(inputs[0], Tensor):
            self.value = inputs[0].detach().clone()

    def close(self) -> Tensor | None:
        for handle in self._handles:
            handle.remove()
        return self.value


def _is_rescaled(first: Tensor, second: Tensor) -> bool:
    """Say whether each feature has other values in the same order of rows. Random augmentation changes that order."""
    if first.shape != second.shape or first.ndim < 2 or len(first) < _ROWS_TO_ORDER or not first.is_floating_point():
        return False
    first = first.flatten(1).float().cpu()
    second = second.flatten(1).float().cpu()
    return not first.allclose(second, 0.01, 0.01) and bool((second.gather(0, first.argsort(0)).diff(dim=0) >= 0).all())


class LossCheck:
    """At steps 4, 8, 16 and so on, compares FairBatch's loss on the training batch with the module's own.

    Losses differ for good reasons too, such as class weights, smoothing or dropout. So a higher loss counts only if the
    network was given other inputs, or if it is worse than a guess's. Inputs that were rescaled count at any loss.
    """

    def __init__(self, model: Model, classes: int) -> None:
        self._model = model
        self._classes = classes
        self._failures = 0
        self._training_input: _FirstInput | None = None

    def is_due(self, step: int) -> bool:
        """Say whether a step is to be checked."""
        return step >= _FIRST_STEP and step.bit_count() == 1 and self._failures < _CHECKS_IN_A_ROW

    def before_step(self, batch: Any, labels: np.ndarray) -> None:
        """Measure the training batch, and begin to watch the module."""
        self.close()
        if not len(labels):
            return
        measured_input = _FirstInput(self._model.module)
        try:
            with torch.random.fork_rng(devices=[]):
                logits = self._model.logits(apply_to_collection(batch, Tensor, Tensor.clone), prepared=True)
        finally:
            self._measured_input = measured_input.close()
        logits = by_class(logits, len(labels), self._classes)
        self._loss = label_losses(logits, labels).mean()
        # Class weights shift all logits, which must not count as a model that knows nothing.
        with np.errstate(invalid="ignore"):
            self._centred_loss = label_losses(logits - logits.mean(0), labels).mean()
        self._training_input = _FirstInput(self._model.module)

    def after_step(self, loss: Tensor, accumulated_batches: int) -> None:
        """Take the loss that the module trains on, if this step is checked."""
        if self._training_input is None:
            return
        trained_on = self._training_input.value
        measured_on = self._measured_input
        self.close()
        trained = loss.item() * accumulated_batches
        guess = math.log(self._classes) + 0.1
        if measured_on is not None and trained_on is not None and not measured_on.equal(trained_on.to(measured_on)):
            disagrees = self._loss > min(guess, 1.15 * trained + 0.02) or _is_rescaled(measured_on, trained_on)
            cause = (
                "The training step gives the network other inputs, as when it normalises them. Move that into forward, "
                "or give FairBatch forward=."
            )
        else:
            disagrees = min(self._loss, self._centred_loss) > guess and self._loss > 1.5 * trained
            cause = "Check targets, the order of classes=, and that forward= gives the logits that are trained."
        self._failures = self._failures + 1 if disagrees else 0
        if self._failures == _CHECKS_IN_A_ROW:
            warn(
                f"What FairBatch measures disagrees with the training loss ({self._loss:.3f} against {trained:.3f} on "
                f"one batch). It steers by another model than the one that trains, and its gaps mean nothing. {cause}"
            )

    def close(self) -> None:
        """Leave no hook on the module, and keep no batch."""
        if self._training_input is not None:
            self._training_input.close()
        self._training_input = None
        self._measured_input = None
