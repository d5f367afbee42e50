"""Stepping the schedulers of learning rates, which Lightning leaves to a module that optimises by hand."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_fairmeta.errors import InputError


class Schedules:
    """Brings each scheduler up to the step or epoch of the run. What a subclass has stepped itself counts."""

    def __init__(self) -> None:
        self._starts: dict[int, int] = {}
        self._stepped: dict[int, int] = {}

    def follow(self, model: Any) -> None:
        """Step each of a model's schedulers as often as it is behind."""
        trainer = model.trainer
        for config in trainer.lr_scheduler_configs:
            scheduler = config.scheduler
            key = id(scheduler)
            epochs = trainer.fit_loop.epoch_progress.current.processed
            due = (trainer.global_step if config.interval == "step" else epochs) // config.frequency
            behind = due - _steps_of(scheduler, self._stepped.get(key, 0))
            # A checkpoint is written just before a scheduler's step. Any other new scheduler starts now.
            behind -= self._starts.setdefault(key, 0 if trainer.ckpt_path and behind == 1 else behind)
            if isinstance(scheduler, ReduceLROnPlateau):
                # Within its patience it would not have acted, and a subclass may yet step it.
                if scheduler.last_epoch == 0 and behind > scheduler.patience + 1:
                    raise InputError(
                        "ReduceLROnPlateau is not stepped, since Lightning drops its monitor here. Call "
                        "self.lr_schedulers().step(metric) in on_train_epoch_end."
                    )
                continue
            for _ in range(behind):
                model.lr_scheduler_step(scheduler, None)
                self._stepped[key] = self._stepped.get(key, 0) + 1


def _steps_of(scheduler: Any, otherwise: int) -> int:
    """Return the number of steps that a scheduler has counted. A ChainedScheduler leaves that to its parts."""
    if not hasattr(scheduler, "last_epoch"):
        scheduler = getattr(scheduler, "_schedulers", [scheduler])[0]
    return int(getattr(scheduler, "last_epoch", otherwise))
