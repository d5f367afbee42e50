"""Copies of a user's DataLoader that draw other rows, with its collate function, workers and all else."""

import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from lightning_fairmeta._lightning import users_sampler
from lightning_fairmeta.errors import InputError


def is_indexed(loader: Any) -> bool:
    """Say whether a loader's batches are of rows that its batch sampler names, and that can be loaded again."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    has_own_order = hasattr(loader, "load_state_dict") or not loader.in_order
    return hasattr(loader.dataset, "__len__") and loader.batch_sampler is not None and not has_own_order


def obstacle_to_sampling(loader: Any, processes: int) -> str | None:
    """Say what would be lost if FairBatch chose a loader's rows, or return None."""
    if not isinstance(loader, DataLoader):
        return f"it cannot choose the rows of a {type(loader).__name__}"
    if isinstance(loader.dataset, data.IterableDataset) or not hasattr(loader.dataset, "__len__"):
        return f"{type(loader.dataset).__name__} is an iterable data set or has no length"
    if hasattr(loader, "load_state_dict"):
        return f"{type(loader).__name__} restores its own position"
    batches: Any = loader.batch_sampler
    if batches is None:
        return "with batch_size=None the data set makes the batches"
    sampler = batches.sampler if type(batches) is data.BatchSampler else batches
    if type(users_sampler(sampler)) is data.WeightedRandomSampler or _is_plain(sampler, loader.dataset, processes):
        return None
    return f"it would discard your {type(users_sampler(sampler)).__name__}"


def row_weights(loader: Any) -> np.ndarray | None:
    """Return how often a loader draws each row, up to a factor, unless it draws all alike."""
    sampler = users_sampler(loader.batch_sampler.sampler)
    return _chances(sampler, len(loader.dataset)) if type(sampler) is data.WeightedRandomSampler else None


def _chances(sampler: data.WeightedRandomSampler, rows: int) -> np.ndarray:
    """Return each row's weight or, without replacement, its inclusion probability."""
    weights = sampler.weights.numpy(force=True)
    if len(weights) != rows or not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise InputError(
            f"The WeightedRandomSampler has {len(weights)} weights, from {weights.min():g} to {weights.max():g}, but "
            f"needs one of at least 0 for each of the {rows} rows. To weigh labels, give it weights[labels]."
        )
    if sampler.replacement:
        return weights
    # Without replacement, a row is drawn with probability 1 - exp(-weight * time). Newton's method finds the time.
    time = 1 / weights.max()
    for _ in range(100):
        chances = -np.expm1(-weights * time)
        time += (min(len(sampler), np.count_nonzero(weights) - 0.5) - chances.sum()) / (weights @ (1 - chances))
    return chances


def _is_plain(sampler: Any, dataset: Any, processes: int) -> bool:
    """Say whether a sampler only goes through every row once."""
    if type(sampler) is data.DistributedSampler:
        return sampler.num_replicas == processes and len(sampler.dataset) == len(dataset)  # type: ignore[arg-type]
    whole = type(sampler) in (data.RandomSampler, data.SequentialSampler) and len(sampler) == len(dataset)
    return whole and not getattr(sampler, "replacement", False)


def with_batches(loader: DataLoader, batches: Iterable[list[int]] | None, **changes: Any) -> DataLoader:
    """Copy a loader and give it a batch sampler. Unlike building it anew, this works for any subclass."""
    twin = copy.copy(loader)
    vars(twin).update(batch_sampler=batches, _iterator=None, **changes)
    return twin


class NotedBatches:
    """Stands in for a user's batch sampler, and notes the rows of the batches that are on their way."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches
        self.pending: deque[list[int]] = deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        self.pending.clear()
        for rows in self._batches:
            self.pending.append([int(row) for row in rows])
            yield rows


class _Feed:
    """A batch sampler whose batches can be replaced, so that persistent workers outlive them."""

    batches: Iterator[list[int]]
    asked = False

    def __iter__(self) -> Iterator[list[int]]:
        self.asked = True
        return self.batches


class SideLoader:
    """Loads chosen rows the way the training loader would, without touching it or the global generator."""

    def __init__(self, loader: DataLoader, workers: int) -> None:
        self._feed = _Feed()
        generator = torch.Generator().manual_seed(0)
        self._loader = with_batches(loader, self._feed, num_workers=workers, generator=generator, in_order=True)

    def with_rows(self, batches: Iterator[list[int]]) -> Iterator[tuple[Any, list[int]]]:
        """Yield each batch with its rows. The batches may be endless, and are loaded ahead."""
        asked, answered = itertools.tee(batches)
        return zip(self.load(asked), answered, strict=True)

    def load(self, batches: Iterator[list[int]]) -> Iterator[Any]:
        self._feed.batches = batches
        for batch in self._loader:
            if not self._feed.asked:
                raise InputError(
                    f"{type(self._loader).__name__} does not take its rows from its batch_sampler, so FairBatch cannot "
                    "tell them. Use a plain DataLoader."
                )
            yield batch
