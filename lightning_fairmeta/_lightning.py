"""Lightning's two packages, and every use of its private names. Check this file against a new Lightning release.

A Trainer from ``pytorch_lightning`` refuses the classes of ``lightning``, and the reverse. So our base classes
inherit from both where both are installed.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytorch_lightning as standalone
import torch
from pytorch_lightning import Trainer

from lightning_fairmeta.errors import InputError

if TYPE_CHECKING or find_spec("lightning") is None:
    Callback = standalone.Callback
    LightningDataModule = standalone.LightningDataModule
    LightningModule = standalone.LightningModule
else:
    import lightning.pytorch as unified

    class Callback(standalone.Callback, unified.Callback):
        """A callback of both packages."""

    class LightningDataModule(standalone.LightningDataModule, unified.LightningDataModule):
        """A DataModule of both packages."""

    class LightningModule(standalone.LightningModule, unified.LightningModule):
        """A module of both packages."""

        # Each package would otherwise take the other's empty hook for an override of a deprecated one.
        configure_sharded_model = None


class QuickHooks:
    """Lightning notes the running hook on its module 24 times a step, and torch would check each for a parameter."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)


class IgnoresCheckpointSettings:
    """Keeps a LightningCLI from reading a checkpoint's settings, which would override the user's flags."""

    def _parse_ckpt_path(self) -> None:
        pass


def replace_hparams(module: Any, hparams: dict[str, Any]) -> None:
    """Change the saved hyper-parameters, and with them the copy that loggers read."""
    module.hparams.clear()
    module.hparams.update(hparams)
    module._hparams_initial = copy.deepcopy(module.hparams)


def _data_source(trainer: Any) -> Any:
    return getattr(trainer, f"{trainer.state.fn.value}_loop")._data_source


def data_given_to(trainer: Trainer) -> Any:
    """Give the DataModule or the loader that serves this call. ``trainer.datamodule`` may be of an earlier one."""
    return _data_source(trainer).instance


def first_batch(trainer: Trainer) -> Any:
    """Look at the first batch of this call's loader, without taking it from the run."""
    source = _data_source(trainer)
    loader = source.dataloader()
    state = loader.state_dict() if hasattr(loader, "state_dict") else None
    with torch.random.fork_rng(devices=[]):
        batch = next(iter(loader), None)
    if batch is None:
        raise InputError("The loader gave no batch.")
    if state is not None:
        loader.load_state_dict(state)
    elif isinstance(loader, Iterator) and source.instance is loader:
        source.instance = itertools.chain([batch], loader)
    return batch


def intercept_training_loader(trainer: Trainer, replace: Callable[[Any], Any]) -> Callable[[], None]:
    """Pass each training loader through ``replace``, and give a function that undoes this.

    Workers draw their first rows before any hook of a callback sees the loader, so no hook would do.
    """
    strategy = trainer.strategy
    original, overridden = strategy.process_dataloader, "process_dataloader" in vars(strategy)

    def process(loader: Any) -> Any:
        return original(replace(loader) if trainer.training else loader)

    def undo() -> None:
        vars(strategy).pop("process_dataloader", None)
        if overridden:
            vars(strategy)["process_dataloader"] = original

    vars(strategy)["process_dataloader"] = process
    return undo


def transfer_batch(trainer: Trainer, batch: Any) -> Any:
    """Take a batch through a training step's precision, transfer hooks and move to the device."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def users_sampler(sampler: Any) -> Any:
    """Give the sampler that Lightning has wrapped in one of its own under DDP; any other as it is."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def keep_logged_in_place(module: Any, prefix: str) -> None:
    """Spare a run on the CPU from moving its logged keys to the CPU each time, which costs a tenth of a fast step."""
    for logged in module.trainer._results.values() if module.device.type == "cpu" else ():
        if logged.meta.name.startswith(prefix):
            vars(logged)["to"] = partial(_itself, logged)


def _itself(logged: Any, *_: Any, **__: Any) -> Any:
    return logged


def slow_tqdm_bar(trainer: Trainer) -> None:
    """Have tqdm's bar redraw every few steps. By default it redraws at each, which costs a fifth of a fast step."""
    bar: Any = trainer.progress_bar_callback
    if hasattr(bar, "init_train_tqdm") and bar.refresh_rate == 1:
        bar._refresh_rate = 20


def slow_rich_bar(trainer: Trainer) -> None:
    """Have rich's bar redraw 4 times a second. By default it does 100 times, which costs a third of a fast step."""
    bar: Any = trainer.progress_bar_callback
    if hasattr(bar, "theme") and bar.refresh_rate == 100:
        bar._refresh_rate = 4
    if hasattr(bar, "theme") and trainer.max_epochs in (None, -1) and trainer.max_steps != -1:
        # Where steps end the run, it would count to "Epoch 3/-2".
        bar._get_train_description = "Epoch {}".format
