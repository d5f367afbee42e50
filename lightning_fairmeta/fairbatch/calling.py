"""Getting logits out of a module that was written without knowledge of FairBatch."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.networks import evaluating

Forward = Callable[[Any, Any], Any] | str | None
Call = Callable[[nn.Module, Any], Any]
WAY_OUT = "Give forward= a function of (module, batch) that returns the logits, or the name of such a method."
LABEL_KEYS = ("labels", "label", "targets", "target", "y")


def check_forward(forward: Any) -> None:
    """Refuse a ``forward`` that is neither a function nor a name."""
    if not (forward is None or isinstance(forward, str) or callable(forward)):
        raise InputError(f"forward is a {type(forward).__name__}. {WAY_OUT}")


@dataclass
class Model:
    """A module, with the way in which training would hand it a batch.

    Attributes:
        forward: If it is None, the first of the `usual_calls` that gives logits takes its place.
        not_inputs: The keys of a batch that hold labels or groups.
    """

    module: nn.Module
    forward: Forward
    prepare: Callable[[Any], Any]
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    not_inputs: tuple[Any, ...] = ()

    def logits(self, batch: Any, prepared: bool = False) -> np.ndarray:
        """Score a batch, and leave the module as it was."""
        with evaluating(self.module), torch.no_grad():
            batch = batch if prepared else self.prepare(batch)
            with self.precision():
                logits = self._find_call(batch) if self.forward is None else _logits_in(self._call(batch))
        return logits.detach().cpu().double().numpy()

    def _call(self, batch: Any) -> Any:
        if not isinstance(self.forward, str):
            return self.forward(self.module, batch)  # type: ignore[misc]
        if not callable(method := getattr(self.module, self.forward, None)):
            raise InputError(f"{type(self.module).__name__} has no method {self.forward!r}. {WAY_OUT}")
        return method(batch)

    def _find_call(self, batch: Any) -> Tensor:
        failures = {}
        for description, call in usual_calls(self.module, batch, (*LABEL_KEYS, *self.not_inputs)):
            try:
                logits = _logits_in(call(self.module, batch))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                failures[description] = error
            else:
                self.forward = call
                return logits
        tried = "; ".join(
            f"{call} gave: {str(error).removesuffix(WAY_OUT).rstrip('. ')}" for call, error in failures.items()
        )
        cause = next(iter(failures.values()), None)
        raise InputError(f"FairBatch could not get logits for a {type(batch).__name__}. {tried}. {WAY_OUT}") from cause


def usual_calls(module: nn.Module, batch: Any, not_inputs: tuple[Any, ...]) -> Iterator[tuple[str, Call]]:
    """Give the ways in which a training step commonly calls its model, the likeliest first, with their descriptions."""
    path, forward = _model_in(module)
    parameters = list(inspect.signature(forward).parameters.values())
    named = [own.name for own in parameters if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)]
    needed = [own.name for own in parameters if own.name in named and own.default is own.empty]
    takes_any, name = any(own.kind is own.VAR_KEYWORD for own in parameters), f"module.{path}".rstrip(".")

    def by_position(*places: Any) -> tuple[str, Call]:
        text = ", ".join(f"batch[{place!r}]" for place in places) or "batch"
        return f"{name}({text})", lambda own, given: own.get_submodule(path)(*[given[at] for at in places] or [given])

    def by_name(inputs: Mapping[Any, Any], pick: Callable[[Any], Any]) -> Iterator[tuple[str, Call]]:
        others = [key for key in inputs if key not in not_inputs and (key in named or isinstance(inputs[key], Tensor))]
        keys = [key for key in inputs if key in needed or (key in others and (takes_any or key in named))]
        if keys and set(needed) <= set(keys):
            yield (
                f"{name}({'=, '.join(keys)}=)",
                lambda own, given: own.get_submodule(path)(**{key: pick(given)[key] for key in keys}),
            )

    if isinstance(batch, Mapping):
        yield from by_name(batch, lambda given: given)
        tensors = [key for key, value in batch.items() if isinstance(value, Tensor) and key not in not_inputs]
        yield by_position()
        if len(tensors) >= max(1, len(needed)):
            yield by_position(*tensors[: max(1, len(needed))])
    elif isinstance(batch, list | tuple):
        yield by_position(*range(max(1, min(len(needed), len(batch)))))
        if isinstance(batch[0], Mapping):
            yield from by_name(batch[0], lambda given: given[0])
        yield by_position()
    else:
        yield by_position()


def _model_in(module: nn.Module) -> tuple[str, Callable[..., Any]]:
    """Give the path and the ``forward`` of the module or, where it has none, of its one part with weights."""
    origin = getattr(module.forward, "__module__", None) or ""
    parts = [(name, part) for name, part in module.named_children() if next(part.parameters(), None) is not None]
    if (
        origin.endswith(("lightning.core.module", "pytorch.core.module", "nn.modules.module", "_lightning"))
        and len(parts) == 1
    ):
        return parts[0][0], parts[0][1].forward
    return "", module.forward


def _logits_in(output: Any) -> Tensor:
    output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(output, tuple) and all(part is None or isinstance(part, Tensor) for part in output):
        # Such as (loss, logits).
        wide = [part for part in output if part is not None and part.ndim]
        output = wide[0] if len(wide) == 1 else output
    if not isinstance(output, Tensor) or not output.is_floating_point():
        found = f"tensor of {output.dtype}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"FairBatch needs a tensor of logits, but the module gave a {found}. {WAY_OUT}")
    return output
