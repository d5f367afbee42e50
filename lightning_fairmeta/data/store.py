"""Encoded rows, from which batches are gathered by position."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.data.dataset import PADDING, DatasetFeatures, EmbeddedFeatures
from lightning_fairmeta.features.encoding import CompactRows
from lightning_fairmeta.features.hashing import row_hashes
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows


@dataclass(frozen=True)
class RowStore:
    """Every usable row. ``targets``, ``groups`` and a tensor of ``features`` end in a row of zeros for padding."""

    features: Tensor | CompactRows | DatasetFeatures | EmbeddedFeatures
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
        assert not isinstance(self.features, DatasetFeatures | EmbeddedFeatures)
        features = self.features.cpu() if isinstance(self.features, Tensor) else self.features
        return row_hashes(features)[: len(self.targets) - 1]

    def resident_on(self, device: torch.device) -> "RowStore":
        """Move a spread-out table to a device that reports room for it, so that a step copies no rows."""
        memory = getattr(getattr(torch, device.type, None), "mem_get_info", None)
        if memory is None or not isinstance(self.features, Tensor) or self.features.nbytes >= memory(device)[0] / 2:
            return self
        return replace(
            self, features=self.features.to(device), targets=self.targets.to(device), groups=self.groups.to(device)
        )

    def gather(self, positions: np.ndarray) -> Rows:
        """Gather the rows at an array of positions, masking `PADDING`."""
        if self.targets.is_cpu:
            # torch would wake its thread pool, which then spins on the cores that the fused kernel needs.
            targets = self.targets.numpy().take(positions)
            groups = self.groups.numpy().take(positions)
            if isinstance(self.features, Tensor):
                features: Any = self.features.numpy().take(positions, axis=0)
            else:
                features = self.features.spread(positions.ravel())
                features = features.reshape(*positions.shape, *features.shape[1:])
            return Rows(*map(torch.as_tensor, (features, targets, groups, positions != PADDING)))
        assert isinstance(self.features, Tensor)
        places = torch.from_numpy(np.ascontiguousarray(positions))
        if self.targets.is_cuda:
            places = places.pin_memory()
        places = places.to(self.targets.device, non_blocking=True)
        return Rows(self.features[places], self.targets[places], self.groups[places], places != PADDING)
