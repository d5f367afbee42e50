"""FairBatch in Hugging Face's Trainer, whose callbacks are shown no batch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from lightning_fairmeta.errors import InputError, warn
from lightning_fairmeta.fairbatch import summary
from lightning_fairmeta.fairbatch.logits import Forward, Model, beside
from lightning_fairmeta.fairbatch.migrations import current_state
from lightning_fairmeta.fairbatch.readers import KeyReader, keys_of
from lightning_fairmeta.fairbatch.validation import Validator
from lightning_fairmeta.fairbatch.weighting import WeightingDriver
from lightning_fairmeta.processes import Processes

_STORED_AS = "FairBatch"
_LABELS = "fairbatch_labels"


@dataclass
class _KeepsLabels:
    """A collator that adds a copy of the labels. Label smoothing and many a ``compute_loss`` take the first away."""

    collate: Callable[[list[Any]], Any]
    keys: list[str]

    def __call__(self, items: list[Any]) -> dict[str, Any]:
        batch = dict(self.collate(items))
        return batch | {_LABELS: {key: batch[key] for key in (*self.keys, "labels") if key in batch}}


class _ForwardWithGroups:
    """A model's ``forward`` that also takes the group columns, since the Trainer drops any that it does not take."""

    def __init__(self, forward: Callable[..., Any], keys: list[str]) -> None:
        self.forward = forward
        self.watcher: Callable[[dict[str, Any]], None] | None = None
        signature = inspect.signature(forward)
        self.keys = [key for key in keys if key not in signature.parameters]
        added = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in self.keys]
        parameters = sorted([*signature.parameters.values(), *added], key=lambda parameter: parameter.kind)
        self.__signature__ = signature.replace(parameters=parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        labels = kwargs.pop(_LABELS, {})
        if self.watcher:
            self.watcher(kwargs | labels)
        return self.forward(*args, **{key: value for key, value in kwargs.items() if key not in self.keys})

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"watcher": None}


class TransformersCallback(TrainerCallback):
    """Weights the gradients of each batch that the model trains on. `FairBatch.for_transformers` makes it."""

    def __init__(self, driver: WeightingDriver, reader: KeyReader, forward: Forward, validator: Validator) -> None:
        self._driver = driver
        self._reader = reader
        self._forward = forward
        self._validator = validator
        self._wrapper: _ForwardWithGroups | None = None
        self._is_connected = False
        self._rows = 0

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.n_gpu > 1 or args.fsdp or args.deepspeed:
            raise InputError("FairBatch needs a whole model in each process. Start one for each GPU, with torchrun.")
        self._module = _unadapted(kwargs["model"])
        forward = self._module.forward
        if isinstance(forward, _ForwardWithGroups):
            forward = forward.forward
        keys = keys_of(self._reader.groups)
        if not all(key.isidentifier() for key in keys):
            raise InputError(f"The Trainer passes groups={keys!r} as arguments. Rename them to be Python names.")
        self._wrapper = _ForwardWithGroups(forward, keys)
        self._module.forward = self._wrapper
        self._model = Model(self._module, self._forward, partial(beside, self._module), not_inputs=tuple(keys))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._wrapper is None or self._module is not _unadapted(kwargs["model"]):
            raise InputError(
                "Give FairBatch's callback to the Trainer as callbacks=[...], with model= and no model_init."
            )
        self._driver.restart(Processes.current())
        if state.global_step:
            if _STORED_AS not in state.stateful_callbacks:
                raise InputError("The checkpoint is of a run without FairBatch. Load only its weights, and start anew.")
            self._driver.load_state_dict(current_state(_from_json(state.stateful_callbacks[_STORED_AS])))
        loader = getattr(kwargs["train_dataloader"], "base_dataloader", kwargs["train_dataloader"])
        loader.collate_fn = _KeepsLabels(loader.collate_fn, keys_of(self._reader.targets))
        data = loader.dataset
        self._length = len(data) if hasattr(data, "__len__") else 0
        self._is_connected = False
        self._wrapper.watcher = self._before_step
        # The first batch finds the head. If that is the whole model, torch would skip a first hook that came so late.
        self._placeholder = self._module.register_forward_hook(lambda *arguments: None)

    def _before_step(self, batch: dict[str, Any]) -> None:
        if not self._module.training:
            return
        # The Trainer adds numbers of its own, which evaluation lacks.
        rows = self._reader.read({key: value for key, value in batch.items() if getattr(value, "ndim", 0)})
        if not self._is_connected:
            self._driver.connect(self._model, rows, keys_of(self._reader.targets), self._length, None)
            self._is_connected = True
        self._driver.before_step([rows])
        self._rows = len(rows.groups)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_connected:
            raise InputError("The Trainer did not call the model in training mode, so FairBatch saw no batch.")
        self._driver.check_step(self._rows)
        self._driver.advance()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_substep_end(args, state, control)
        self._store(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._is_connected:
            self._driver.end_epoch(is_whole=float(state.epoch).is_integer())
            self._store(state, control)

    def _store(self, state: Any, control: Any) -> None:
        if control.should_save or control.should_evaluate:
            state.stateful_callbacks[_STORED_AS] = apply_to_collection(self._driver.state_dict(), Tensor, _to_json)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._is_connected and kwargs["logs"].keys() & {"loss", "train_loss"}:
            figures = summary.logged("fairbatch", self._driver.figures())
            kwargs["logs"].update(figures)
            state.log_history[-1].update(figures)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        given = kwargs["eval_dataloader"]
        loader = DataLoader(given.dataset, args.eval_batch_size, collate_fn=given.collate_fn)
        if not self._validator.can_read(loader):
            warn(f"FairBatch logs no gaps of these evaluation rows, which lack the column {self._reader.groups!r}.")
            return
        self._validator.labels = self._driver.labels
        self._validator.training_groups = self._driver.group_names
        measured = self._validator.validate(loader, float("inf"), self._model, Processes())
        # Such as "eval", or "eval_north" for one of several sets.
        prefix = next(key for key in kwargs["metrics"] if key.endswith("_runtime")).removesuffix("_runtime")
        figures = summary.logged(f"{prefix}_fairbatch", measured)
        kwargs["metrics"].update(figures)
        state.log_history[-1].update(figures)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self._wrapper
        self._wrapper.watcher = None
        self._placeholder.remove()
        self._is_connected = False
        self._driver.disconnect()
        for name, measured in self._driver.measure_last().items():
            validation = self._validator.latest.get(name)
            summary.warn_of_outcome(self._driver.controllers[name], name, state.global_step, measured, validation)


def _unadapted(model: Any) -> nn.Module:
    """Return the model inside PEFT's wrapper, whose arguments the Trainer reads, or any other as it is."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _to_json(values: Tensor) -> dict[str, Any]:
    return {"values": values.tolist(), "shape": list(values.shape), "is_float": values.is_floating_point()}


def _from_json(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    if stored.keys() != {"values", "shape", "is_float"}:
        return {key: _from_json(value) for key, value in stored.items()}
    dtype = torch.float64 if stored["is_float"] else torch.int64
    return torch.tensor(stored["values"], dtype=dtype).reshape(stored["shape"])
