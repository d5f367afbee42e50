"""Getting logits out of a module that was written without knowledge of FairBatch."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.coding import WAY_OUT
from lightning_fairmeta.features.items import LABEL_KEYS
from lightning_fairmeta.functional.networks import evaluating

Forward = Callable[[Any, Any], Any] | str | None
Call = Callable[[nn.Module, Any], Any]
_WRAPPERS = ("DistributedDataParallel", "_FabricModule")
_LEAST_PROBABILITY = 1e-7
"""About the precision of float32, in which a sigmoid rounds to 0 or 1."""


def check_forward(forward: Any) -> None:
    """Refuse a ``forward`` that is neither a function nor a name."""
    if not (forward is None or isinstance(forward, str) or callable(forward)):
        raise InputError(f"forward is a {type(forward).__name__}. {WAY_OUT}")


class _Probabilities(TorchFunctionMode):
    """Keeps the result of the last sigmoid or softmax that is computed inside it."""

    last = torch.empty(0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in ("sigmoid", "sigmoid_", "special_expit", "softmax"):
            self.last = result
        return result


def _logits_of(probabilities: np.ndarray) -> np.ndarray:
    """Undo a softmax over the last axis, or else a sigmoid."""
    clipped = probabilities.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    has_classes = probabilities.ndim == 2 and probabilities.shape[1] > 1
    if has_classes and np.allclose(probabilities.sum(1), 1, atol=0.01):
        return np.log(clipped)
    return np.log(clipped / (1 - clipped))


@dataclass
class Model:
    """A module, with the way in which training would hand it a batch.

    Attributes:
        forward: If it is None, the first of the `usual_calls` that gives logits takes its place.
        not_inputs: The keys of a batch that hold labels or groups.
        gives_probabilities: Whether the module ends in a sigmoid or a softmax, once it has scored a batch.
    """

    module: nn.Module
    forward: Forward
    prepare: Callable[[Any], Any]
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    not_inputs: tuple[Any, ...] = ()
    gives_probabilities: bool | None = None

    def logits(self, batch: Any, prepared: bool = False) -> np.ndarray:
        """Score a batch, and leave the module as it was."""
        scores = self.output(batch if prepared else self.prepare(batch)).cpu().double().numpy()
        return _logits_of(scores) if self.gives_probabilities else scores

    def output(self, batch: Any, with_gradients: bool = False) -> Tensor:
        """Return the scores of a prepared batch, in evaluation mode."""
        with evaluating(self.module), torch.set_grad_enabled(with_gradients), self.precision():
            output = self._find_call(batch) if self.forward is None else logits_in(self._call(batch))
            if self.gives_probabilities is None:
                self.gives_probabilities = bool(((output >= 0) & (output <= 1)).all()) and self._is_squashed(batch)
        return output if with_gradients else output.detach()

    def _is_squashed(self, batch: Any) -> bool:
        """Say whether a sigmoid or a softmax gives the scores. An untrained network's logits may lie in [0, 1] too."""
        with _Probabilities() as probabilities:
            output = logits_in(self._call(batch))
        return bool(torch.isin(output.cpu().double(), probabilities.last.cpu().double()).all())

    def _call(self, batch: Any) -> Any:
        if not isinstance(self.forward, str):
            return self.forward(self.module, batch)  # type: ignore[misc]
        method = getattr(self.module, self.forward, None)
        if not callable(method):
            raise InputError(f"{type(self.module).__name__} has no method {self.forward!r}. {WAY_OUT}")
        return method(batch)

    def _find_call(self, batch: Any) -> Tensor:
        failures = {}
        for description, call in usual_calls(self.module, batch, (*LABEL_KEYS, *self.not_inputs)):
            try:
                logits = logits_in(call(self.module, batch))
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
    """Yield the ways in which a training step commonly calls its model, the likeliest first, each described."""
    path, forward = _model_in(module)
    name = f"module.{path}".rstrip(".")
    parameters = inspect.signature(forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    named = [key for key, parameter in parameters.items() if parameter.kind in by_keyword]
    needed = [key for key in named if parameters[key].default is inspect.Parameter.empty]

    def by_position(*places: Any) -> tuple[str, Call]:
        def call(module: nn.Module, batch: Any) -> Any:
            arguments = [batch[place] for place in places] if places else [batch]
            return module.get_submodule(path)(*arguments)

        text = ", ".join(f"batch[{place!r}]" for place in places) or "batch"
        return f"{name}({text})", call

    def by_name(pick: Callable[[Any], Mapping[Any, Any]]) -> Iterator[tuple[str, Call]]:
        def is_input(key: Any, value: Any) -> bool:
            return key not in not_inputs and (key in named or (takes_any and isinstance(value, Tensor)))

        def call(module: nn.Module, batch: Any) -> Any:
            return module.get_submodule(path)(**{key: pick(batch)[key] for key in keys})

        keys = [key for key, value in pick(batch).items() if key in needed or is_input(key, value)]
        if keys and set(needed) <= set(keys):
            yield f"{name}({'=, '.join(keys)}=)", call

    count = max(1, len(needed))
    if isinstance(batch, Mapping):
        yield from by_name(lambda batch: batch)
        yield by_position()
        tensors = [key for key, value in batch.items() if isinstance(value, Tensor) and key not in not_inputs]
        if len(tensors) >= count:
            yield by_position(*tensors[:count])
        return
    if isinstance(batch, list | tuple):
        yield by_position(*range(min(count, len(batch))))
        if isinstance(batch[0], Mapping):
            yield from by_name(lambda batch: batch[0])
    yield by_position()


def _model_in(module: nn.Module) -> tuple[str, Callable[..., Any]]:
    """Return the path and the ``forward`` of the module or, where it has none, of its one part with weights."""
    if hasattr(module, "module") and type(module).__name__ in _WRAPPERS:
        return "", _model_in(module.module)[1]  # type: ignore[arg-type]
    origin = getattr(module.forward, "__module__", None) or ""
    parts = [(name, part) for name, part in module.named_children() if next(part.parameters(), None) is not None]
    is_inherited = origin.endswith(("lightning.core.module", "pytorch.core.module", "nn.modules.module", "_lightning"))
    if is_inherited and len(parts) == 1:
        return parts[0][0], parts[0][1].forward
    return "", module.forward


def logits_in(output: Any) -> Tensor:
    """Return the logits in a module's output: a tensor, an object or dict with ``logits``, or a tuple."""
    output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(output, tuple) and all(part is None or isinstance(part, Tensor) for part in output):
        # Such as (loss, logits).
        wide = [part for part in output if part is not None and part.ndim]
        output = wide[0] if len(wide) == 1 else output
    if not isinstance(output, Tensor) or not output.is_floating_point():
        found = f"tensor of {output.dtype}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"FairBatch needs a tensor of logits, but the module gave a {found}. {WAY_OUT}")
    return output


def copied(batch: Any) -> Any:
    """Return a copy of a batch, which a module may change as it likes."""
    return apply_to_collection(batch, Tensor, Tensor.clone)


def beside(module: nn.Module, batch: Any) -> Any:
    """Move a batch to a module's device."""
    weight = next(module.parameters(), None)
    return batch if weight is None or weight.is_cpu else apply_to_collection(batch, Tensor, Tensor.to, weight.device)
