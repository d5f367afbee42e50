"""Keeps a method whole where a user's subclass overrides one of its hooks in Lightning's usual way."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError

# Lightning's own versions of these are empty, so its users do not call super().
_NEEDED = (
    *("setup", "on_fit_start", "on_train_start", "on_train_end", "on_fit_end", "teardown"),
    *("on_validation_start", "on_validation_epoch_end", "on_test_start", "on_test_epoch_end", "on_predict_start"),
    *("on_save_checkpoint", "on_load_checkpoint"),
)
_ADD_A_TERM = "To add a term to the loss, call self.manual_backward(term) before super().training_step."


def complete_hooks(cls: type) -> None:
    """Have the method's own hook run before an override that does not call it, and watch an overridden step."""
    for name in (*_NEEDED, "training_step"):
        hook = getattr(cls, name)
        if not _lightning.overrides(cls, name) or getattr(hook, "completed", False):
            continue
        if name == "training_step":
            wrapper = _watched(hook)
        elif name in inspect.unwrap(hook).__code__.co_names:
            continue
        else:
            wrapper = _after(next(getattr(base, name) for base in cls.__mro__ if _is_ours(base)), hook)
        vars(wrapper)["completed"] = True
        setattr(cls, name, wrapper)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lightning_fairmeta.")


def _after(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    @wraps(theirs)
    def hook(*args: Any, **kwargs: Any) -> None:
        ours(*args, **kwargs)
        theirs(*args, **kwargs)

    return hook


def _watched(training_step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(training_step)
    def step(model: Any, *args: Any, **kwargs: Any) -> Any:
        before, result = (model.global_step, model.backward_passes), training_step(model, *args, **kwargs)
        loss = result.get("loss") if isinstance(result, dict) else result
        if isinstance(loss, Tensor) and loss.requires_grad and model.backward_passes == before[1]:
            problem = f"The loss that {type(model).__name__}.training_step returns is not trained on. {_ADD_A_TERM}"
            if model.global_step == before[0] and model.trainer.max_epochs in (None, -1):
                raise InputError(f"{problem} Without a step of the optimiser, this run would never end.")
            model.warn_once(problem)
        return result

    return step
