"""What the processes of one run send to each other, and what the threads of one process share."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as distributed
from threadpoolctl import ThreadpoolController
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")
_VALUES_FOR_THREADS = 10**6
_OPENMP = ThreadpoolController().select(user_api="openmp").lib_controllers
GLOBAL_SETTINGS = threading.RLock()
"""Held while a setting of the whole process is changed, or two threads would restore each other's changes."""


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

    @classmethod
    def of(cls, trainer: Any) -> "Processes":
        """Give the place in a Trainer's run; without a Trainer, that of a single process."""
        return cls(trainer.global_rank, trainer.world_size) if trainer else cls()

    def add(self, values: np.ndarray) -> np.ndarray:
        """Sum an array over the processes."""
        if self.count == 1:
            return values
        return self._sum(torch.tensor(values)).numpy()

    def mean(self, values: Tensor) -> Tensor:
        """Average a tensor over the processes, in one all-reduce. Lightning's own reduction adds a barrier."""
        return values if self.count == 1 else self._sum(values / self.count)

    def _sum(self, values: Tensor) -> Tensor:
        # Such as "cuda:nccl", also where the group was made without naming a backend.
        served = [pair.partition(":")[0] for pair in distributed.get_backend_config().split(",")]
        total = values if values.device.type in served else values.to(served[0])
        distributed.all_reduce(total)
        return total.to(values.device)

    def gather(self, item: Any) -> list[Any]:
        """Give every process's item, by rank."""
        items = [item] * self.count
        if self.count > 1:
            with torch.inference_mode(False):
                distributed.all_gather_object(items, item)
        return items


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], values: int) -> list[Result]:
    """Map in torch's number of threads, if the work is on enough ``values``. It pays where that work frees the GIL."""
    if values < _VALUES_FOR_THREADS or torch.get_num_threads() == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(torch.get_num_threads(), "fairmeta") as pool:
        return list(pool.map(function, items))


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keep this thread's small operations from waking torch's pool.

    The pool would then spin on the cores that the fused kernel needs, and on a busy machine a step would take ten times
    as long.
    """
    counts = [library.get_num_threads() for library in _OPENMP]
    for library in _OPENMP:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, count in zip(_OPENMP, counts, strict=True):
            library.set_num_threads(count)
