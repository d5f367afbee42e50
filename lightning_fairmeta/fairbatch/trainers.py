"""What the callback needs of its Trainer. Every use of Lightning's internals is in this file."""

from collections.abc import Callable, Mapping
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.scoring import Forward, Model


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


def check_one_loader(trainer: Trainer) -> None:
    """Refuse a collection of training loaders."""
    loaders = trainer.train_dataloader
    if isinstance(loaders, list | tuple | Mapping):
        raise InputError(
            f"FairBatch steers one training loader, but got a {type(loaders).__name__} of {len(loaders)}. Give "
            "several loaders' data sets to one DataLoader, joined with ConcatDataset."
        )


def as_model(trainer: Trainer, module: LightningModule, forward: Forward) -> Model:
    """Give the module with a training step's transfer hooks, device and precision."""

    def prepare(batch: Any) -> Any:
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    return Model(module, forward, prepare, trainer.precision_plugin.forward_context)


def epoch_was_cut(trainer: Trainer) -> bool:
    """Say whether the module ended this epoch early, by returning -1 from ``on_train_batch_start``."""
    return trainer.is_last_batch and trainer.fit_loop.batch_idx + 1 < trainer.num_training_batches
