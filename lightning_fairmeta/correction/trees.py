"""Boosted trees as plain tensors, so that they are stored without a pickle and run inside a torch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from lightning_fairmeta.processes import in_threads

LEAVES = 31
"""The most leaves of a tree, as in scikit-learn by default. Stored trees have this shape."""
# So many pairs of a row and a tree stay in the processor's cache.
_PLACES_AT_ONCE = 2**17


class Trees(nn.Module):
    """Maps (rows, features) to (rows, outputs), the sum of the leaves that each row reaches.

    Leaves are numbered from left to right, and a split comes before those under it. A row starts at leaf 0. At a split
    whose first leaf it is at, it moves on past the left branch if its value is above the threshold. All trees take
    each such step at once.

    Attributes:
        columns: (splits, trees, 1), as are the next three.
        firsts: The first leaf under a split.
        skips: The number of leaves in its left branch.
        leaves: (trees, leaves, outputs).
    """

    columns: Tensor
    thresholds: Tensor
    firsts: Tensor
    skips: Tensor
    leaves: Tensor

    def __init__(self, outputs: int, count: int = 0) -> None:
        super().__init__()
        kinds = {"columns": torch.long, "thresholds": torch.float64, "firsts": torch.uint8, "skips": torch.uint8}
        for name, kind in kinds.items():
            self.register_buffer(name, torch.zeros(LEAVES - 1, count, 1, dtype=kind))
        self.register_buffer("leaves", torch.zeros(count, LEAVES, outputs, dtype=torch.float64))

    @classmethod
    def of(cls, model: Any, outputs: int) -> "Trees":
        """Copy a HistGradientBoostingClassifier of ``range(outputs)``. Its logits are the result plus a constant."""
        rounds = model._predictors  # noqa: SLF001 (scikit-learn has no public view of these trees)
        trees = [pair for of_round in rounds for pair in zip(of_round, model.classes_[-len(of_round) :], strict=True)]
        copied = cls(outputs, len(trees))
        arrays = {name: buffer.numpy() for name, buffer in copied.named_buffers()}
        for place, (tree, output) in enumerate(trees):
            # Its nodes are in the same order: a split, its left branch, and its right one.
            is_leaf = tree.nodes["is_leaf"].astype(bool)
            splits = tree.nodes[~is_leaf]
            firsts = is_leaf.cumsum() - is_leaf
            of_tree = np.s_[: len(splits), place, 0]
            arrays["columns"][of_tree] = splits["feature_idx"]
            arrays["thresholds"][of_tree] = _float32_at_most(splits["num_threshold"])
            arrays["firsts"][of_tree] = firsts[~is_leaf]
            arrays["skips"][of_tree] = firsts[splits["right"]] - firsts[~is_leaf]
            arrays["leaves"][place, : is_leaf.sum(), output] = tree.nodes["value"][is_leaf]
        return copied

    def forward(self, features: Tensor) -> Tensor:
        count = len(self.leaves)
        if not count:
            return features.new_zeros(features.shape[0], self.leaves.shape[2])
        splits = [self.columns, self.thresholds.to(features.dtype), self.firsts, self.skips]
        if not features.is_cpu or torch.jit.is_tracing() or torch.compiler.is_compiling():
            reached = _walk(features.T, *splits)
        else:
            # NumPy is several times as fast as torch on bytes.
            arrays = [part.numpy() for part in splits]
            chunks = features.detach().split(_PLACES_AT_ONCE // count)
            walked = in_threads(lambda rows: _walk(rows.numpy().T.copy(), *arrays), chunks, 10 * count * len(features))
            reached = torch.from_numpy(np.concatenate(walked, axis=1))
        places = reached.T.contiguous() + LEAVES * torch.arange(count, dtype=torch.int32, device=features.device)
        return embedding_bag(places, self.leaves.flatten(0, 1).to(features.dtype), mode="sum")

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Make room for as many trees as were stored.
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, buffer.new_zeros(state.get(prefix + name, buffer).shape))
        super()._load_from_state_dict(state, prefix, *args)


def _float32_at_most(thresholds: np.ndarray) -> np.ndarray:
    """Round thresholds down to float32, so that the same float32 features lie above them."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)


def _walk(values: Any, columns: Any, thresholds: Any, firsts: Any, skips: Any) -> Any:
    """Return the leaves of (trees, rows), from values of (features, rows). These are all arrays, or all tensors."""
    reached = firsts[0]
    for split in range(LEAVES - 1):
        moves = (values[columns[split, :, 0]] > thresholds[split]) & (reached == firsts[split])
        reached = reached + skips[split] * (moves.view(np.uint8) if isinstance(moves, np.ndarray) else moves)
    return reached
