"""What a method needs of its Trainer. Every use of Lightning's internals is in this file."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch.distributed
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.methods.checkpoint_io import WholeCheckpointIO

DEFAULT_STEPS = 4000
_PRECISIONS = ("32-true", "64-true", "bf16-mixed")
_LOOPS = {"validate": "validate_loop", "test": "test_loop", "predict": "predict_loop", "fit": "fit_loop"}


def prepare(trainer: Trainer) -> None:
    """Check a Trainer and complete its settings, before Lightning applies its own checks and defaults."""
    _check_settings(trainer)
    _limit_steps(trainer)
    _calm_rich_bar(trainer)
    # Lightning trips a deprecation inside torch at every loader, which no user can mend.
    warnings.filterwarnings("ignore", message=r"`isinstance\(treespec, LeafSpec\)` is deprecated")
    if type(trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
        trainer.strategy.checkpoint_io = WholeCheckpointIO()


def _limit_steps(trainer: Trainer) -> None:
    """Stop at the paper's number of steps where the user set no limit."""
    timed = any(hasattr(callback, "time_remaining") for callback in trainer.callbacks)  # type: ignore[attr-defined]
    if trainer.state.fn == "fit" and trainer.max_epochs is None and trainer.max_steps == -1 and not timed:
        trainer.fit_loop.epoch_loop.max_steps = DEFAULT_STEPS


def _check_settings(trainer: Trainer) -> None:
    """Refuse settings under which the multipliers or the meta-gradient would be wrong."""
    if trainer.precision not in _PRECISIONS:
        raise InputError(
            f"precision={trainer.precision!r} would corrupt the multipliers and the second-order gradients. "
            f"Use one of {', '.join(_PRECISIONS)}."
        )
    if trainer.gradient_clip_val:
        raise InputError("The Trainer cannot clip a meta-gradient. Give the model max_grad_norm= instead.")
    if trainer.accumulate_grad_batches != 1:
        raise InputError("The Trainer cannot accumulate meta-gradients. Raise the data's tasks_per_batch instead.")
    strategy = type(trainer.strategy).__name__
    if any(sharded in strategy for sharded in ("FSDP", "DeepSpeed", "ModelParallel")):
        raise InputError(f"{strategy} shards the weights, but each task needs all of them. Use strategy='ddp'.")


def calm_tqdm_bar(trainer: Trainer) -> None:
    """Have tqdm's bar redraw every few steps. By default it redraws at each, which costs a fifth of a fast step."""
    bar: Any = trainer.progress_bar_callback
    if hasattr(bar, "init_train_tqdm") and bar.refresh_rate == 1:
        bar._refresh_rate = 20


def _calm_rich_bar(trainer: Trainer) -> None:
    """Have rich's bar redraw 4 times a second. By default it does 100 times, which costs a third of a fast step."""
    bar: Any = trainer.progress_bar_callback
    if hasattr(bar, "theme") and bar.refresh_rate == 100:
        bar._refresh_rate = 4
    if hasattr(bar, "theme") and trainer.max_epochs in (None, -1) and trainer.max_steps != -1:
        # Where steps end the run, it would count to "Epoch 3/-2".
        bar._get_train_description = "Epoch {}".format


def episodic_data(trainer: Trainer) -> EpisodicDataModule | None:
    """Give the Trainer's DataModule, if it is ours and serves this call."""
    source = getattr(trainer, _LOOPS[trainer.state.fn.value])._data_source.instance  # type: ignore[union-attr]
    return source if isinstance(source, EpisodicDataModule) else None


def first_batch(trainer: Trainer) -> Any:
    """Look at the first batch of this call's loader, without taking it from the run."""
    source = getattr(trainer, _LOOPS[trainer.state.fn.value])._data_source  # type: ignore[union-attr]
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


def current_loader(trainer: Trainer) -> Any:
    """Give the loader of the evaluation that is running."""
    if trainer.predicting:
        return trainer.predict_dataloaders
    return trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders


def is_logging_step(trainer: Trainer) -> bool:
    """Say whether the step that just ended is one that the Trainer logs, or the last of an epoch or of the run."""
    step, every = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
    return (every > 0 and step % every == 0) or trainer.is_last_batch or step == trainer.max_steps


def monitored(trainer: Trainer) -> set[str | None]:
    """Give the keys by which callbacks choose a checkpoint or stop early."""
    return {getattr(callback, "monitor", None) for callback in trainer.callbacks}  # type: ignore[attr-defined]


def average(trainer: Trainer, values: Tensor) -> Tensor:
    """Average a tensor over the processes."""
    return values if trainer.world_size == 1 else trainer.strategy.reduce(values, reduce_op="mean")


def gather(trainer: Trainer, items: list[Any]) -> list[Any]:
    """Join the processes' lists."""
    if trainer.world_size == 1:
        return items
    lists: list[Any] = [None] * trainer.world_size
    with torch.inference_mode(False):
        torch.distributed.all_gather_object(lists, items)
    return list(itertools.chain(*lists))
