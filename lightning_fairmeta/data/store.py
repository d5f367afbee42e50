"""Encoded rows, from which batches are gathered by position."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.encoding import CompactRows
from lightning_fairmeta.features.hashing import row_hashes
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows

PADDING = -1
"""The position that stands for no row."""


class DatasetFeatures:
    """Loads features from a map-style data set when a batch needs them.

    An item is the features, a sequence that begins with them, or a mapping whose first value they are.
    """

    def __init__(self, dataset: Any, items: np.ndarray) -> None:
        self.dataset, self.items = dataset, items
        first = self._load(0)
        self.shape, self.dtype = first.shape, torch.float32 if first.is_floating_point() else first.dtype
        self.width = first.numel()

    def _load(self, position: int) -> Tensor:
        item = self.dataset[int(self.items[position])]
        if isinstance(item, Mapping):
            item = item.get("features", next(iter(item.values())))
        elif isinstance(item, tuple) or (isinstance(item, list) and np.ndim(item[0])):
            item = item[0]
        try:
            return torch.as_tensor(item)
        except (TypeError, RuntimeError, ValueError) as error:
            raise InputError(
                f"Item {self.items[position]} of the data set begins with a {type(item).__name__}. "
                "Give the data set a transform that makes it a tensor."
            ) from error

    def spread(self, positions: np.ndarray) -> Tensor:
        features = torch.zeros((len(positions), *self.shape), dtype=self.dtype)
        for place, position in enumerate(positions.tolist()):
            if position == PADDING:
                continue
            if (row := self._load(position)).shape != self.shape:
                raise InputError(
                    f"Item {self.items[position]} of the data set has shape {tuple(row.shape)}, but the first has "
                    f"{tuple(self.shape)}. Resize or pad the items to one shape."
                )
            features[place] = row
        return features


@dataclass(frozen=True)
class RowStore:
    """Every usable row. ``targets`` and ``groups`` end in one more, of zeros, and so does a tensor of ``features``."""

    features: Tensor | CompactRows | DatasetFeatures
    targets: Tensor
    groups: Tensor
    schema: Schema
    group_codes: list[int]
    """The model's code for each of the table's groups."""

    @property
    def row_size(self) -> int:
        """The number of values in one row's features."""
        return self.features.shape[1] if isinstance(self.features, Tensor) else self.features.width

    @cached_property
    def hashes(self) -> np.ndarray:
        """The hash of each row of a table."""
        assert not isinstance(self.features, DatasetFeatures)
        features = self.features.cpu() if isinstance(self.features, Tensor) else self.features
        return row_hashes(features)[: len(self.targets) - 1]

    def resident_on(self, device: torch.device) -> "RowStore":
        """Move a spread-out table to a device that reports room for it, so that a step copies no rows."""
        memory = getattr(getattr(torch, device.type, None), "mem_get_info", None)
        if memory is None or not isinstance(self.features, Tensor) or self.features.nbytes >= memory(device)[0] / 2:
            return self
        return replace(self, **{name: getattr(self, name).to(device) for name in ("features", "targets", "groups")})

    def gather(self, positions: np.ndarray) -> Rows:
        """Gather the rows at an array of positions, masking `PADDING`."""
        if self.targets.is_cpu:
            # torch would wake its thread pool, which then spins on the cores that the fused kernel needs.
            targets, groups = (part.numpy().take(positions) for part in (self.targets, self.groups))
            if isinstance(self.features, Tensor):
                features: Any = self.features.numpy().take(positions, axis=0)
            else:
                features = self.features.spread(positions.ravel())
                features = features.reshape(*positions.shape, *features.shape[1:])
            return Rows(*map(torch.as_tensor, (features, targets, groups, positions != PADDING)))
        assert isinstance(self.features, Tensor)
        places = torch.from_numpy(np.ascontiguousarray(positions))
        places = (places.pin_memory() if self.targets.is_cuda else places).to(self.targets.device, non_blocking=True)
        return Rows(self.features[places], self.targets[places], self.groups[places], places != PADDING)
