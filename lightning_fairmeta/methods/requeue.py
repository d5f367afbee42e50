"""SLURM's signal to requeue. Lightning saves a checkpoint inside its handler, which fails in the middle of a step."""

import signal
from typing import Any

from lightning_fairmeta import _lightning


class RequeuesBetweenSteps(_lightning.Callback):
    """Holds the signal back during a fit, and hands it to Lightning after the next batch."""

    def __init__(self, requeue_signal: int) -> None:
        self._signal = requeue_signal
        self._handler: Any = None
        self._waiting: list[int] = []

    def _hold_back(self) -> None:
        handler = signal.getsignal(self._signal)
        if self._handler is None and callable(handler):
            self._handler = handler
            signal.signal(self._signal, lambda number, frame: self._waiting.append(number))

    def _pass_on(self) -> None:
        while self._waiting:
            self._handler(self._waiting.pop(), None)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._hold_back()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._hold_back()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._pass_on()

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._pass_on()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._handler:
            signal.signal(self._signal, self._handler)
        self._pass_on()
        self._handler = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning puts the earlier handlers back.
        self._handler = None
        self._waiting = []


def hold_back_requeueing(trainer: Any) -> None:
    """Add the callback to a Trainer in a job that may be requeued."""
    environment = _lightning.cluster_environment(trainer)
    has_it = any(isinstance(callback, RequeuesBetweenSteps) for callback in trainer.callbacks)
    if getattr(environment, "auto_requeue", False) and not has_it:
        trainer.callbacks.append(RequeuesBetweenSteps(environment.requeue_signal))
