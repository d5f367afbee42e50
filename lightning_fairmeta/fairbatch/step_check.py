"""Checking that the model which FairBatch measures is the one that the module trains."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.coding import LabelCodes
from lightning_fairmeta.fairbatch.logits import Model, copied
from lightning_fairmeta.fairbatch.measurement import label_losses
from lightning_fairmeta.fairbatch.readers import tensors_in

_FIRST_STEP = 4
_SETTLED_STEP = 32
"""Before this, a model's losses are mostly chance, and BatchNorm's stored statistics lag."""
_ROWS_TO_ORDER = 32
"""Random noise hardly ever leaves so many rows in their order."""
_FEATURES_TO_ORDER = 256
_OTHER_INPUTS = (
    "The training step gives the network other inputs than FairBatch does, as when it normalises them. Move that into "
    "forward, or give FairBatch forward="
)
_OTHER_LABELS = (
    "The logits that FairBatch measures fit targets worse than a guess, although the training loss is lower. Check "
    "targets, the order of classes=, and that forward= gives the logits that are trained"
)


class _FirstInput:
    """Notes what the first layer with weights is given, and hands it any ``substitute``, until it is closed."""

    def __init__(self, module: nn.Module, substitute: Tensor | None = None, needs_gradient: bool = False) -> None:
        self.value: Tensor | None = None
        self._needs_gradient = needs_gradient
        self._substitute = substitute
        self._handles = []
        for layer in module.modules():
            has_weights = next(layer.parameters(recurse=False), None) is not None or isinstance(layer, _NormBase)
            if has_weights and not isinstance(layer, torch.jit.ScriptModule):
                self._handles.append(layer.register_forward_pre_hook(self._note))

    @torch.compiler.disable
    def _note(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self.value is not None or not inputs or not isinstance(inputs[0], Tensor):
            return None
        if self._needs_gradient and not torch.is_grad_enabled():
            return None
        self.value = inputs[0].detach().clone()
        return None if self._substitute is None else (self._substitute.to(self.value), *inputs[1:])

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _some_features(inputs: Tensor) -> Tensor:
    """Return each row's values at evenly spaced places."""
    flat = inputs.reshape(len(inputs), -1)
    return flat[:, torch.linspace(0, flat.shape[1] - 1, _FEATURES_TO_ORDER).long()].float().cpu()


def _is_rescaled(first: Tensor, second: Tensor) -> bool:
    """Say whether each feature of ``second`` is one rising function of that in ``first``."""
    ordered, order = first.sort(0)
    steps = second.gather(0, order).diff(dim=0)
    is_rising = torch.where(ordered.diff(dim=0) > 0, steps >= 0, steps == 0).all()
    return bool(is_rising)


def _is_reordered(first: Tensor, second: Tensor) -> bool:
    """Say whether two batches hold the same inputs in different rows."""
    ours = _some_features(first)
    theirs = _some_features(second)
    return not ours.equal(theirs) and ours.sort(0).values.equal(theirs.sort(0).values)


def _clearly_above(values: np.ndarray, bound: float) -> bool:
    """Say whether a mean exceeds a bound by two standard errors."""
    return len(values) > 1 and values.mean() - 2 * values.std(ddof=1) / math.sqrt(len(values)) > bound


class StepCheck:
    """At steps 4, 8, 16 and so on, compares FairBatch's view of the training batch with the module's own.

    Augmentation, class weights, smoothing and dropout make the two differ too. So it stops a run only for inputs that
    are rescaled alike in every batch, or for losses that point to one cause at two checks in a row.
    """

    def __init__(self, model: Model, labels: LabelCodes, weights_rows: bool) -> None:
        self._model = model
        self._weights_rows = weights_rows
        self._names = labels
        self._training_input: _FirstInput | None = None
        self._measured_features: list[Tensor] = []
        self._trained_features: list[Tensor] = []
        self._suspected: str | None = None

    def before_step(self, step: int, batches: list[Any], labels: Callable[[], np.ndarray]) -> None:
        """Keep each loader's batch and begin to watch the module, if this step is checked.

        Args:
            labels: Gives the batch's labels of the first output.
        """
        if step < _FIRST_STEP or step.bit_count() != 1 or not (labels() >= 0).any():
            return
        self.close()
        self._step = step
        self._batches = copied(batches)
        self._counted = labels() >= 0
        self._labels = labels()[self._counted]
        self._training_input = _FirstInput(self._model.module, needs_gradient=len(batches) > 1)

    def after_step(self, loss: Tensor, accumulated_batches: int) -> None:
        """Take the loss that the module trains on, and refuse to go on with another model than that."""
        if self._training_input is None:
            return
        trained_on = self._training_input.value
        batch, *others = self._batches
        self.close()
        if others:
            self._check_order(trained_on, batch, others)
            return
        logits, measured_on = self._score(batch)
        cause = None
        if self._fits_other_labels(logits, loss.item() * accumulated_batches):
            cause = _OTHER_LABELS
        if measured_on is not None and trained_on is not None and measured_on.shape == trained_on.shape:
            if self._weights_rows and _is_reordered(measured_on, trained_on):
                raise InputError(
                    "The training step scores the batch's rows in another order, so FairBatch would weight the wrong "
                    "ones. Keep their order, or sort them in collate_fn together with their labels and groups."
                )
            if self._is_always_rescaled(measured_on, trained_on):
                raise _refusal(_OTHER_INPUTS)
            if not measured_on.equal(trained_on.to(measured_on)) and self._fits_other_inputs(logits, batch, trained_on):
                cause = _OTHER_INPUTS
        if cause is not None and cause == self._suspected:
            raise _refusal(cause)
        self._suspected = cause if self._step >= _SETTLED_STEP else None

    def _check_order(self, trained_on: Tensor | None, first: Any, others: list[Any]) -> None:
        """Refuse a step that begins with the batch of a later loader."""

        def begins_with(batch: Any) -> bool:
            candidates = tensors_in(batch)
            # A loader without labels may give another kind of batch than the one that FairBatch can score.
            with suppress(Exception):
                candidates = [self._run(batch)[1], *candidates]  # type: ignore[list-item]
            inputs = [part for part in candidates if part is not None]
            return trained_on is not None and any(trained_on[: len(part)].equal(part.to(trained_on)) for part in inputs)

        if not begins_with(first) and any(map(begins_with, others)):
            raise InputError(
                "The training step scores the loaders' batches in another order than the Trainer has the loaders in, "
                "so FairBatch would weight the wrong rows. Give the loaders in the order in which they are scored."
            )

    def _score(self, batch: Any, substitute: Tensor | None = None) -> tuple[np.ndarray, Tensor | None]:
        logits, first_input = self._run(batch, substitute)
        return self._names.split(logits, len(self._counted))[0][self._counted], first_input

    def _run(self, batch: Any, substitute: Tensor | None = None) -> tuple[np.ndarray, Tensor | None]:
        """Return the logits that FairBatch would measure, and what the first layer is given for them."""
        first_input = _FirstInput(self._model.module, substitute)
        try:
            with torch.random.fork_rng(devices=[]):
                logits = self._model.logits(copied(batch), prepared=True)
        finally:
            first_input.close()
        return logits, first_input.value

    def _is_always_rescaled(self, measured_on: Tensor, trained_on: Tensor) -> bool:
        """Add a batch's inputs to those of earlier checks, and say whether one function rescaled them all."""
        if not measured_on.is_floating_point():
            return False
        self._measured_features.append(_some_features(measured_on))
        self._trained_features.append(_some_features(trained_on))
        measured = torch.cat(self._measured_features)
        trained = torch.cat(self._trained_features)
        is_enough = len(self._measured_features) > 1 and len(measured) >= _ROWS_TO_ORDER
        return is_enough and not measured.allclose(trained, 0.01, 0.01) and _is_rescaled(measured, trained)

    def _fits_other_inputs(self, logits: np.ndarray, batch: Any, trained_on: Tensor) -> bool:
        """Say whether the model does clearly better on the training step's inputs. Augmented ones are harder."""
        losses = label_losses(self._score(batch, trained_on)[0], self._labels)
        return _clearly_above(label_losses(logits, self._labels) - losses, 0.1 * losses.mean() + 0.02)

    def _fits_other_labels(self, logits: np.ndarray, training_loss: float) -> bool:
        """Say whether the logits are clearly worse than a guess, and than the module's own loss."""
        losses = label_losses(logits, self._labels)
        # Class weights shift all logits, which must not count as a model that knows nothing.
        with np.errstate(invalid="ignore"):
            centred = label_losses(logits - logits.mean(0), self._labels)
        guess = math.log(len(self._names.names))
        return _clearly_above(centred, guess) and _clearly_above(losses, max(guess, 1.5 * training_loss))

    def close(self) -> None:
        """Leave no hook on the module, and keep no batch."""
        if self._training_input is not None:
            self._training_input.close()
        self._training_input = None
        self._batches = []


def _refusal(cause: str) -> InputError:
    return InputError(
        f"FairBatch would steer by another model than the one that trains. {cause}. If what FairBatch measures is how "
        "the model will be used, give check=False."
    )
