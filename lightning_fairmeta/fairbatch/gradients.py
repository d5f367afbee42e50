"""Weighting each row's gradient without a change to the module.

For a loss that is a sum over rows, scaling a row's gradient at the network's last layer gives exactly the gradient
of the weighted loss.
"""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.logits import Model, logits_in

_WAY_OUT = "Compute the logits in one module's forward, and have the training step call that module."


def _tensor_of(output: Any) -> Tensor | None:
    try:
        return logits_in(output)
    except InputError:
        return None


def _is_only_way(logits: Tensor, node: Any) -> bool:
    """Say whether every gradient from the logits to a weight passes through a node of their graph."""
    seen = {node, None}
    ahead = [logits.grad_fn]
    while ahead:
        current: Any = ahead.pop()
        if hasattr(current, "variable"):
            return False
        if current not in seen:
            seen.add(current)
            ahead.extend(earlier for earlier, _ in current.next_functions)
    return node is not None and logits.grad_fn is not None


def _is_innermost(layer: nn.Module) -> bool:
    return next(layer.parameters(recurse=False), None) is not None and not any(layer.children())


def find_head(model: Model, batch: Any, rows: int, outputs: int) -> nn.Module:
    """Return the last layer with weights or, where gradients bypass it, the smallest module round it that none do."""
    calls = []

    @torch.compiler.disable
    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        tensor = _tensor_of(output)
        if tensor is not None:
            calls.append((layer, tensor.shape, tensor.grad_fn))

    weighted = [layer for layer in model.module.modules() if next(layer.parameters(), None) is not None]
    handles = [layer.register_forward_hook(note) for layer in weighted if not isinstance(layer, torch.jit.ScriptModule)]
    try:
        logits = model.output(batch, with_gradients=True)
    finally:
        for handle in handles:
            handle.remove()
    times = Counter(layer for layer, _, _ in calls)
    innermost = [place for place, (layer, _, _) in enumerate(calls) if _is_innermost(layer)]
    for layer, shape, node in calls[max(innermost, default=0) :]:
        fits = shape[:1] == (rows,) if outputs == 1 else shape == (rows, outputs)
        if fits and times[layer] == 1 and _is_only_way(logits, node):
            return layer
    raise InputError(f"FairBatch weights gradients at the layer that gives the logits, but finds none. {_WAY_OUT}")


class GradientWeights:
    """A hook on the head. Its calls within a step take the rows' weights in turn, and begin again after the last.

    Attributes:
        taken: How many rows of this step the head has given.
    """

    def __init__(self, head: nn.Module) -> None:
        self._handle = head.register_forward_hook(self._scale)
        self._weights: np.ndarray | None = None
        self.taken = 0

    def apply(self, weights: np.ndarray | None) -> None:
        """Take a step's weights as (rows, outputs), or None between steps."""
        self._weights = weights
        self.taken = 0

    @torch.compiler.disable
    def _scale(self, head: nn.Module, inputs: Any, output: Any) -> None:
        if self._weights is None:
            return
        scores = logits_in(output)
        if not scores.requires_grad:
            return
        size = len(self._weights)
        start = self.taken % size
        if start + len(scores) > size and (start or len(scores) % size):
            raise InputError(
                f"The training step scores {len(scores)} rows at once, but the batch has {size}, so FairBatch cannot "
                "tell whose gradient is whose. Score all rows of the batch, in their order."
            )
        weights = np.resize(self._weights[start:], (len(scores), self._weights.shape[1]))
        shape = scores.shape if weights.shape[1] > 1 else (-1,) + (1,) * (scores.ndim - 1)
        factors = torch.as_tensor(weights, dtype=scores.dtype, device=scores.device).reshape(shape)
        scores.register_hook(lambda gradient: gradient * factors)
        self.taken += len(scores)

    def check_taken(self, rows: int) -> None:
        """Refuse a step that has trained without the weights of some rows."""
        if self.taken < rows:
            raise InputError(
                f"The training step passed {self.taken} of the batch's {rows} rows through the layer that gives "
                "FairBatch's logits, so it cannot weight them all. Score every row with that layer, and leave rows "
                "out of the loss afterwards. Of several loaders, put those with groups first."
            )

    def remove(self) -> None:
        self._handle.remove()
