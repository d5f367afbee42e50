"""Runs a method's work at the start and end of Lightning's loops.

Lightning's own hooks of a module are empty, so its users override them without calling ``super()``. With that work in
callbacks, a subclass may call it or not.
"""

# ruff: noqa: SLF001 (these callbacks are a part of MetaLearner)

from os import PathLike
from pathlib import Path
from typing import Any

from lightning_fairmeta import _lightning


class SizesTheModel(_lightning.Callback):
    """Builds the default network before other callbacks look for it, and so stands first among them."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not _lightning.is_one_of(pl_module, "MetaLearner"):
            # The Trainer has gone on to another kind of module.
            trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, MethodHooks)]
            return
        # A subclass may have overridden configure_callbacks.
        trainer.callbacks = trainer.callbacks + missing_hooks(trainer)
        # A module that has loaders of its own may prepare them in its setup.
        if _lightning.data_given_to(trainer) is not pl_module or not _lightning.overrides(pl_module, "setup"):
            pl_module.size_from_data(stage)


class MethodHooks(_lightning.Callback):
    """Starts and finishes a method's training and evaluation, just before the module's hook of the same name."""

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        pl_module._begin_fit()
        _describe_run(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        pl_module._begin_training()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        pl_module._end_training()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        pl_module._end_fit()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            pl_module._report_fit()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        pl_module.evaluator.start(pl_module, "val")
        if trainer.state.fn != "fit":
            _describe_run(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        pl_module.evaluator.finish(pl_module, "val")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        pl_module.evaluator.start(pl_module, "test")
        _describe_run(trainer, pl_module)

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        pl_module.evaluator.finish(pl_module, "test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        pl_module.evaluator.start(pl_module, "test")


def _describe_run(trainer: Any, model: Any) -> None:
    """Give a W&B run's config what runs are grouped by. What it has under these names already stays."""
    if not trainer.is_global_zero or not trainer.enable_autolog_hparams:
        return
    settings = {"method": type(model).__name__, "seed": model._step_seed}
    if data := model._episodic_data():
        settings |= {
            "table": name_of_table(data),
            "shots": data.shots,
            "tasks_per_batch": data.tasks_per_batch,
            "data_seed": data.seed,
            "episode_seed": data.episode_seed,
        }
    for logger in trainer.loggers:
        if _lightning.is_one_of(logger, "WandbLogger"):
            logger.experiment.config.setdefaults(settings)


def name_of_table(data: Any) -> str:
    """Return a built-in name, a file's name without its folder, or else the name of the data's class."""
    source = data._source if data.dataset is None else data.dataset.dataset
    return Path(source).name if isinstance(source, str | PathLike) else type(source).__name__


def missing_hooks(trainer: Any) -> list[Any]:
    """Return a list with a new `MethodHooks`, or an empty one where the Trainer has it from an earlier call."""
    if any(isinstance(callback, MethodHooks) for callback in trainer.callbacks):
        return []
    return [MethodHooks()]
