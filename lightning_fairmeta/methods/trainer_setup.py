"""The Trainer's settings and tools that a method completes or refuses."""

from collections.abc import Iterator
from typing import Any

from pytorch_lightning import Trainer
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_fairmeta import _lightning
from lightning_fairmeta._lightning import is_one_of
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.episodes import Episodes
from lightning_fairmeta.methods.callbacks import SizesTheModel
from lightning_fairmeta.methods.checkpoints import AtomicCheckpointIO
from lightning_fairmeta.methods.requeue import hold_back_requeueing

DEFAULT_STEPS = 4000
"""The paper's number, for a fit without any limit."""
CHANGE_WEIGHTS = ("WeightAveraging", "StochasticWeightAveraging", "ModelPruning")
_PRECISIONS = ("32-true", "64-true", "bf16-mixed")
_HOOKS_OF_BACKWARD = ("backward", "on_before_backward", "on_after_backward", "on_before_zero_grad")
_HOOKS_OF_A_STEP = ("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")


def prepare(trainer: Any) -> None:
    """Check a Trainer and complete its settings, before Lightning applies its own checks and defaults."""
    _check_settings(trainer)
    timed = any(hasattr(callback, "time_remaining") for callback in trainer.callbacks)
    if trainer.state.fn == "fit" and trainer.max_epochs is None and trainer.max_steps == -1 and not timed:
        trainer.fit_loop.epoch_loop.max_steps = DEFAULT_STEPS
    if not any(isinstance(callback, SizesTheModel) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, SizesTheModel())
    hold_back_requeueing(trainer)
    _lightning.slow_rich_bar(trainer)
    _lightning.accept_lists_of(Episodes, trainer)
    _lightning.report_ends_of_steps_and_epochs(trainer)
    _lightning.name_tuned_settings(trainer, rate="meta_lr", batch_size="tasks_per_batch")
    if type(trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


def _check_settings(trainer: Trainer) -> None:
    """Refuse settings under which the multipliers or the meta-gradient would be wrong."""
    if trainer.precision not in _PRECISIONS:
        raise InputError(
            f"precision={trainer.precision!r} would corrupt the multipliers and the second-order gradients. "
            f"Use one of {', '.join(_PRECISIONS)}."
        )
    if trainer.lightning_module is not None and trainer.lightning_module.automatic_optimization:
        raise InputError("A method takes its own gradient and step, so leave automatic_optimization at False.")
    if trainer.gradient_clip_val:
        raise InputError("gradient_clip_val cannot clip a meta-gradient. Give the model max_grad_norm= instead.")
    if trainer.accumulate_grad_batches != 1:
        raise InputError(
            "accumulate_grad_batches cannot accumulate meta-gradients. Raise the data's tasks_per_batch instead."
        )
    if is_one_of(trainer.strategy, "FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"):
        name = type(trainer.strategy).__name__
        raise InputError(f"{name} shards the weights, but each task needs all of them. Use strategy='ddp'.")


def check_tools(trainer: Any, model: Any) -> None:
    """Refuse a fit with tools that would run and not do their job."""
    if problems := list(_idle_tools(trainer, model)):
        raise InputError(" ".join(problems))


def _idle_tools(trainer: Any, model: Any) -> Iterator[str]:
    # A subclass's own step may well call backward.
    hook_owners = [] if _lightning.overrides(model, "training_step") else [model, *trainer.callbacks]
    for owner in hook_owners:
        for hook in (*_HOOKS_OF_BACKWARD, *_HOOKS_OF_A_STEP):
            if _lightning.overrides(owner, hook):
                yield (
                    f"{type(owner).__name__}.{hook} is never called, since a method takes its own gradient and step. "
                    "Use on_before_optimizer_step, where the gradients are in place."
                )
    if _lightning.overrides(model, "forward"):
        yield f"{type(model).__name__}.forward is never called by the method. Change its network, or rename it."
    if _lightning.is_compiled(model):
        yield "torch.compile(model) fails where Lightning logs a figure. Compile only the network."
    for owners, registered, hooks in [
        (model.parameters(), "register_post_accumulate_grad_hook", "_post_accumulate_grad_hooks"),
        (model.modules(), "register_full_backward_hook", "_backward_hooks"),
        (model.modules(), "register_full_backward_pre_hook", "_backward_pre_hooks"),
    ]:
        if any(getattr(owner, hooks) for owner in owners):
            yield f"A hook from {registered} does not see the meta-gradient. Use .grad in on_before_optimizer_step."
    if _lightning.has_communication_hook(trainer.strategy):
        yield "ddp_comm_hook has no effect, since a method averages its gradient by itself. Leave it out."
    averages = any(is_one_of(callback, "StochasticWeightAveraging") for callback in trainer.callbacks)
    if averages and any(isinstance(layer, _BatchNorm) for layer in model.modules()):
        yield "StochasticWeightAveraging would lose BatchNorm's statistics, which stay fixed. Use WeightAveraging."
