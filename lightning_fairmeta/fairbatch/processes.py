"""All that FairBatch sends from one process to another."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed


@dataclass(frozen=True)
class Processes:
    """This process's place among those that train one model."""

    rank: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Processes":
        """Give the place in torch's default process group, if there is one."""
        joined = distributed.is_available() and distributed.is_initialized()
        return cls(distributed.get_rank(), distributed.get_world_size()) if joined else cls()

    def add(self, values: np.ndarray) -> np.ndarray:
        """Sum an array over the processes."""
        if self.count == 1:
            return values
        total = torch.tensor(values, device="cuda" if distributed.get_backend() == "nccl" else "cpu")
        distributed.all_reduce(total)
        return total.cpu().numpy()

    def gather(self, item: Any) -> list[Any]:
        """Give every process's item, by rank."""
        items = [item] * self.count
        if self.count > 1:
            distributed.all_gather_object(items, item)
        return items
