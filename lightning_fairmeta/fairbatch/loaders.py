"""Copies of a user's DataLoader that draw other rows, with its collate function, workers and all else."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from lightning_fairmeta.errors import InputError


def check_steerable(loader: Any, processes: int, unwrap: Callable[[Any], Any]) -> tuple[int, np.ndarray | None]:
    """Return a loader's batch size and its rows' weights, or refuse it where choosing its rows would lose something.

    ``unwrap`` finds the user's sampler inside one that a framework has put round it.
    """
    if not isinstance(loader, DataLoader):
        raise InputError(
            f"FairBatch cannot choose the rows of a {type(loader).__name__}. Train on a torch DataLoader over a "
            "map-style data set, or on an EpisodicDataModule."
        )
    if isinstance(loader.dataset, data.IterableDataset) or not hasattr(loader.dataset, "__len__"):
        raise InputError(
            f"FairBatch draws rows by their index, but {type(loader.dataset).__name__} is an iterable data set or "
            "has no length. Give a map-style one, with __getitem__ and __len__."
        )
    if hasattr(loader, "load_state_dict"):
        raise InputError(
            f"{type(loader).__name__} restores its own position, and so does FairBatch, which would skip rows twice "
            "on resuming. Use a plain DataLoader."
        )
    batches: Any = loader.batch_sampler
    if batches is None:
        raise InputError("With batch_size=None the data set makes the batches. Give the DataLoader a batch_size.")
    sampler = batches.sampler if type(batches) is data.BatchSampler else batches
    if type(batches) is data.BatchSampler and type(unwrap(sampler)) is data.WeightedRandomSampler:
        return batches.batch_size, _chances(unwrap(sampler), len(loader.dataset))
    if not _is_plain(sampler, loader.dataset, processes):
        name = type(unwrap(sampler)).__name__
        raise InputError(
            f"FairBatch chooses the rows itself and would discard your {name}. Build the DataLoader with only "
            "batch_size and shuffle. To train on some rows, use a Subset; to weigh them, a WeightedRandomSampler."
        )
    return batches.batch_size, None


def _chances(sampler: data.WeightedRandomSampler, rows: int) -> np.ndarray:
    """Return how often a sampler draws each row, up to a factor."""
    weights = sampler.weights.numpy(force=True)
    if len(weights) != rows or not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise InputError(
            f"The WeightedRandomSampler has {len(weights)} weights, from {weights.min():g} to {weights.max():g}, but "
            f"needs one of at least 0 for each of the {rows} rows. To weigh labels, give it weights[labels]."
        )
    if sampler.replacement:
        return weights
    # Without replacement, each row is drawn once its own exponential clock has rung.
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


def with_batches(loader: DataLoader, batches: Iterable[list[int]], **changes: Any) -> DataLoader:
    """Copy a loader and give it a batch sampler. Unlike building it anew, this works for any subclass."""
    twin = copy.copy(loader)
    vars(twin).update(batch_sampler=batches, _iterator=None, **changes)
    return twin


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

    def load(self, batches: Iterator[list[int]]) -> Iterator[Any]:
        self._feed.batches = batches
        for batch in self._loader:
            if not self._feed.asked:
                raise InputError(
                    f"{type(self._loader).__name__} does not take its rows from its batch_sampler, so FairBatch cannot "
                    "choose them. Use a plain DataLoader."
                )
            yield batch
