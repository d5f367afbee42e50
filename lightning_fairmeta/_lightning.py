"""Lightning's two packages, and every use of its private names. Check this file against a new Lightning release.

A Trainer from ``pytorch_lightning`` refuses the classes of ``lightning``, and the reverse. So our base classes
inherit from both where both are installed.
"""

import copy
import inspect
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import pytorch_lightning as standalone
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import CombinedLoader

from lightning_fairmeta.errors import InputError


class _EitherCode:
    """Lightning takes a hook for overridden if its code differs from its own base's. This equals both packages'."""

    def __init__(self, *codes: CodeType) -> None:
        self.__code__ = self
        self._codes = codes

    def __eq__(self, other: object) -> bool:
        return other in self._codes


def _inherited(own: FunctionType, other: FunctionType) -> Any:
    @wraps(own)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return own(self, *args, **kwargs)

    codes = (getattr(function, "__wrapped__", function).__code__ for function in (own, other))
    vars(method).update(__signature__=inspect.signature(own), __wrapped__=_EitherCode(*codes))
    return method


def _overriding_nothing(cls: type) -> type:
    """Have neither package take the hooks that a class inherits from the other for overrides."""
    for name in dir(cls):
        own, other = (inspect.getattr_static(base, name, None) for base in cls.__bases__)
        plain = isinstance(own, FunctionType) and isinstance(other, FunctionType) and name not in vars(cls)
        if plain and name not in _NO_HOOKS and not name.startswith("_") and own.__code__ != other.__code__:
            setattr(cls, name, _inherited(own, other))
    return cls


# The first reads its caller's frame.
_NO_HOOKS = ("save_hyperparameters", "log", "log_dict")

if TYPE_CHECKING or find_spec("lightning") is None:
    Callback = standalone.Callback
    LightningDataModule = standalone.LightningDataModule
    LightningModule = standalone.LightningModule
else:
    import lightning.pytorch as unified

    @_overriding_nothing
    class Callback(standalone.Callback, unified.Callback):
        """A callback of both packages."""

    @_overriding_nothing
    class LightningDataModule(standalone.LightningDataModule, unified.LightningDataModule):
        """A DataModule of both packages."""

    @_overriding_nothing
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


def is_one_of(tool: object, *names: str) -> bool:
    """Say whether an object is of a class of either package, or of a subclass, by the class's name."""
    return any(cls.__name__ in names for cls in type(tool).__mro__)


def cluster_environment(trainer: Any) -> Any:
    """Give the cluster's plugin, which a strategy of one device does not hold."""
    return trainer._accelerator_connector.cluster_environment


def is_fitting(module: Any) -> bool:
    """Say whether a module is within a call of ``fit``, from its setup on."""
    return module._trainer is not None and module._trainer.state.fn == "fit" and not module._trainer.state.stopped


def evaluation_loaders(trainer: Any) -> list[Any]:
    """Give the loaders of the running evaluation by ``dataloader_idx``, whatever collection they came in."""
    return trainer._active_loop._combined_loader.flattened


class _Listed:
    """A list that Lightning does not look into."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def _with_lists_closed(source: Any, batch_type: type) -> Any:
    def closed(given: Any) -> Any:
        if type(given) is dict:
            return {name: closed(loader) for name, loader in given.items()}
        if type(given) in (list, tuple) and given:
            return _Listed(given) if isinstance(given[0], batch_type) else type(given)(map(closed, given))
        return given

    return closed(type(source).dataloader(source))


def accept_lists_of(batch_type: type, trainer: Any) -> None:
    """Have a list of such batches count as one loader. Lightning would take each of their tensors for one."""
    fit = trainer.fit_loop
    for loop in (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        vars(loop._data_source)["dataloader"] = partial(_with_lists_closed, loop._data_source, batch_type)


def _update_schedulers(loop: Any, interval: str, update_plateau_schedulers: bool) -> None:
    type(loop).update_lr_schedulers(loop, interval, update_plateau_schedulers)
    # Of Lightning's two calls, the one for plateaus follows all hooks in which a module could step them itself.
    module = loop.trainer.lightning_module
    if update_plateau_schedulers and hasattr(module, "follow_schedules"):
        module.follow_schedules()


def report_ends_of_steps_and_epochs(trainer: Any) -> None:
    """Call the module's ``follow_schedules``. Lightning steps no scheduler of a module that optimises by hand."""
    vars(trainer.fit_loop.epoch_loop)["update_lr_schedulers"] = partial(_update_schedulers, trainer.fit_loop.epoch_loop)


def name_tuned_settings(trainer: Any, rate: str, batch_size: str) -> None:
    """Tell the Tuner's callbacks what to set, where they would find nothing under their usual names."""
    module = trainer.lightning_module
    holders = [module, getattr(module, "hparams", None), trainer.datamodule]

    def lacks(*names: str) -> bool:
        return not any(hasattr(holder, name) for holder in holders for name in names)

    for callback in trainer.callbacks:
        if is_one_of(callback, "LearningRateFinder") and not callback._attr_name and lacks("lr", "learning_rate"):
            callback._attr_name = rate
        if is_one_of(callback, "BatchSizeFinder") and callback._batch_arg_name == "batch_size" and lacks("batch_size"):
            callback._batch_arg_name = batch_size


def overrides(owner: Any, hook: str) -> bool:
    """Say whether a callback or a module has a hook from outside Lightning and this package."""
    package = (getattr(getattr(owner, hook, None), "__module__", None) or "lightning").partition(".")[0]
    return package not in ("lightning", "pytorch_lightning", "lightning_fairmeta")


def is_compiled(module: Any) -> bool:
    return module._compiler_ctx is not None


def has_communication_hook(strategy: Any) -> bool:
    return getattr(strategy, "_ddp_comm_hook", None) is not None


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


def _override(owner: Any, name: str, method: Callable[..., Any]) -> Callable[[], None]:
    """Give one object another method, and return a function that undoes this."""
    earlier = vars(owner).get(name)
    vars(owner)[name] = method

    def undo() -> None:
        vars(owner).pop(name, None)
        if earlier:
            vars(owner)[name] = earlier

    return undo


def intercept_training_loader(trainer: Trainer, replace: Callable[[Any], Any]) -> list[Callable[[], None]]:
    """Pass the training loader through ``replace``, unless there are several. Return the functions that undo this.

    Workers draw their first rows before any hook of a callback sees the loader, so no hook would do.
    """
    source = trainer.fit_loop._data_source
    request = source.dataloader
    original = trainer.strategy.process_dataloader
    are_several = False

    def note() -> Any:
        nonlocal are_several
        given = request()
        loaders = given.iterables if is_one_of(given, "CombinedLoader") else given
        are_several = isinstance(loaders, list | tuple | Mapping)
        return given

    def process(loader: Any) -> Any:
        return original(replace(loader) if trainer.training and not are_several else loader)

    return [_override(source, "dataloader", note), _override(trainer.strategy, "process_dataloader", process)]


def first_validation_loader(trainer: Any) -> Any:
    """Give the first validation loader of a fit, which need not have validated yet."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    given = loop._data_source.dataloader() if loop._combined_loader is None else loop._combined_loader
    return (given if is_one_of(given, "CombinedLoader") else CombinedLoader(given)).flattened[0]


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
    if module.device.type != "cpu":
        return
    for logged in module.trainer._results.values():
        if logged.meta.name.startswith(prefix):
            vars(logged)["to"] = partial(_itself, logged)


def _itself(logged: Any, *_: Any, **__: Any) -> Any:
    return logged


def slow_tqdm_bar(trainer: Trainer) -> None:
    """Have tqdm's bar redraw every few steps. By default it redraws at each, which costs a fifth of a fast step."""
    bar: Any = trainer.progress_bar_callback
    if hasattr(bar, "init_train_tqdm") and bar.refresh_rate == 1:
        bar._refresh_rate = 20


class _UpdatesNowAndThen:
    """Stands in for the hook in which rich's bar collects the logged figures after every step."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar
        self._due = 0.0

    def __call__(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        is_last = trainer.is_last_batch or trainer.should_stop or trainer.global_step == trainer.max_steps
        if is_last or time.time() >= self._due:
            type(self._bar).on_train_batch_end(self._bar, trainer, *args, **kwargs)
            self._due = time.time() + 0.1


def slow_rich_bar(trainer: Trainer) -> None:
    """Have rich's bar redraw 4 times a second. By default it does 100 times, which costs a third of a fast step."""
    bar: Any = trainer.progress_bar_callback
    if not is_one_of(bar, "RichProgressBar"):
        return
    if bar.refresh_rate == 100:
        bar._refresh_rate = 4
        if not overrides(bar, "on_train_batch_end"):
            vars(bar)["on_train_batch_end"] = _UpdatesNowAndThen(bar)
    if trainer.max_epochs in (None, -1) and trainer.max_steps != -1:
        # Where steps end the run, it would count to "Epoch 3/-2".
        bar._get_train_description = "Epoch {}".format


def _open_runs_before_forking(package: str) -> None:
    """Have a package's launcher open the W&B run of a method or of FairBatch first, as it does when it spawns.

    A forked process would open the run itself, and exit without finishing it. No hook runs before the fork.
    """
    launcher = import_module(f"{package}.strategies.launchers")._MultiProcessingLauncher
    launch = launcher.launch

    @wraps(launch)
    def open_and_launch(*args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        parts = [] if trainer is None else [trainer.lightning_module, *trainer.callbacks]
        if any(is_one_of(part, "MetaLearner", "FairBatch") for part in parts):
            for logger in trainer.loggers:
                if is_one_of(logger, "WandbLogger"):
                    _ = logger.experiment
        return launch(*args, trainer=trainer, **kwargs)

    launcher.launch = open_and_launch


_open_runs_before_forking("pytorch_lightning")
if find_spec("lightning") is not None:
    _open_runs_before_forking("lightning.pytorch")
