"""Completes a subclass's overrides of the hooks for which no callback can stand in.

``load_from_checkpoint`` and a checkpoint of the weights alone run no callback. Nor does any callback run after a
module's ``setup``, or see the graph of a step's loss.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError

Hook = Callable[..., Any]


def complete_hooks(cls: type) -> None:
    """Run the method's own hook beside each such override. It does no harm if ``super()`` runs it again."""
    method = next(base for base in cls.__mro__ if base.__module__.startswith("lightning_fairmeta."))
    for name in ("setup", "on_save_checkpoint", "on_load_checkpoint", "training_step"):
        override = getattr(cls, name)
        if not _lightning.overrides(cls, name) or hasattr(override, "completed"):
            continue
        if name == "training_step":
            hook = _watched(override)
        elif name == "setup":
            hook = _in_turn(override, getattr(method, name))
        else:
            hook = _in_turn(getattr(method, name), override)
        vars(hook)["completed"] = True
        setattr(cls, name, wraps(override)(hook))


def _in_turn(first: Hook, second: Hook) -> Hook:
    def hook(*args: Any, **kwargs: Any) -> None:
        first(*args, **kwargs)
        second(*args, **kwargs)

    return hook


def _watched(training_step: Hook) -> Hook:
    """Return a step that refuses a returned loss on which nothing was trained."""

    def step(model: Any, *args: Any, **kwargs: Any) -> Any:
        passes_before = model.backward_passes
        result = training_step(model, *args, **kwargs)
        loss = result.get("loss") if isinstance(result, dict) else result
        if isinstance(loss, Tensor) and loss.requires_grad and model.backward_passes == passes_before:
            raise InputError(
                f"The loss that {type(model).__name__}.training_step returns is not trained on. To add a term to the "
                "loss, call self.manual_backward(term) before super().training_step. If the loss is only to be shown, "
                "detach it."
            )
        return result

    return step
