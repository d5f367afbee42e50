"""Boosted trees as plain tensors, so that they are stored without a pickle and run inside a torch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

LEAVES = 31
_TREES_AT_ONCE = 4


class Trees(nn.Module):
    """Maps (rows, features) to (rows, outputs), the sum of the leaves that each row reaches.

    A split sends a row right where its value in ``columns`` is above ``thresholds``. A row reaches the leaf whose
    path agrees with all its turns, which a product of matrices finds without walking down a tree.

    Attributes:
        columns: (trees, splits).
        paths: (trees, leaves, splits): 1 where the way to a leaf turns right, -1 where it turns left, and else 0.
        leaves: (trees, leaves, outputs).
    """

    columns: Tensor
    thresholds: Tensor
    paths: Tensor
    leaves: Tensor

    def __init__(self, outputs: int, count: int = 0) -> None:
        super().__init__()
        self.register_buffer("columns", torch.zeros(count, LEAVES - 1, dtype=torch.long))
        self.register_buffer("thresholds", torch.zeros(count, LEAVES - 1, dtype=torch.float64))
        self.register_buffer("paths", torch.zeros(count, LEAVES, LEAVES - 1, dtype=torch.int8))
        self.register_buffer("leaves", torch.zeros(count, LEAVES, outputs, dtype=torch.float64))

    @classmethod
    def of(cls, model: Any, outputs: int) -> "Trees":
        """Copy a HistGradientBoostingClassifier of ``range(outputs)``. Its logits are the result plus a constant."""
        rounds = model._predictors  # noqa: SLF001 (scikit-learn has no public view of these trees)
        trees = [pair for of_round in rounds for pair in zip(of_round, model.classes_[-len(of_round) :], strict=True)]
        copied = cls(outputs, len(trees))
        columns, thresholds, paths, leaves = (buffer.numpy() for buffer in copied.buffers())
        for place, (tree, output) in enumerate(trees):
            ends = tree.nodes["is_leaf"].astype(bool)
            splits, turns = tree.nodes[~ends], np.zeros((len(ends), LEAVES - 1))
            columns[place, : len(splits)], thresholds[place, : len(splits)] = (
                splits["feature_idx"],
                splits["num_threshold"],
            )
            # A node comes before its children.
            for split, node in enumerate(np.flatnonzero(~ends)):
                children = [splits["left"][split], splits["right"][split]]
                turns[children] = turns[node]
                turns[children, split] = -1, 1
            paths[place, : ends.sum()], leaves[place, : ends.sum(), output] = turns[ends], tree.nodes["value"][ends]
        return copied

    def forward(self, features: Tensor) -> Tensor:
        total, values = features.new_zeros(features.shape[0], self.leaves.shape[2]), features.T.contiguous()
        paths = self.paths.to(features.dtype)
        # A leaf's agreement is 1 where every turn is as its path has it, and at most 0 elsewhere.
        start = 1 - paths.clamp(min=0).sum(2, keepdim=True)
        for first in range(0, self.leaves.shape[0], _TREES_AT_ONCE):
            some = slice(first, first + _TREES_AT_ONCE)
            right = (values[self.columns[some]] > self.thresholds[some, :, None]).to(features.dtype)
            reached = torch.baddbmm(start[some], paths[some], right).relu()
            total = total + reached.flatten(0, 1).T @ self.leaves[some].flatten(0, 1).to(features.dtype)
        return total

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Make room for as many trees as were stored. Format version 1 has none.
        for name, own in list(self.named_buffers()):
            setattr(self, name, own.new_zeros(state.setdefault(prefix + name, own[:0]).shape))
        super()._load_from_state_dict(state, prefix, *args)
