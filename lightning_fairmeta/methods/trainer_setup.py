"""The Trainer's settings that a method checks or completes."""

from pytorch_lightning import Trainer

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.methods.checkpoints import AtomicCheckpointIO

DEFAULT_STEPS = 4000
"""The paper's number, for a fit without any limit."""
_PRECISIONS = ("32-true", "64-true", "bf16-mixed")


def prepare(trainer: Trainer) -> None:
    """Check a Trainer and complete its settings, before Lightning applies its own checks and defaults."""
    _check_settings(trainer)
    timed = any(hasattr(callback, "time_remaining") for callback in trainer.callbacks)  # type: ignore[attr-defined]
    if trainer.state.fn == "fit" and trainer.max_epochs is None and trainer.max_steps == -1 and not timed:
        trainer.fit_loop.epoch_loop.max_steps = DEFAULT_STEPS
    _lightning.slow_rich_bar(trainer)
    if type(trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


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
