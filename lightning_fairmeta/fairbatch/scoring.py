"""Measuring a model on chosen training rows, for the sampling lever."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
from torch.utils.data import DataLoader

from lightning_fairmeta.fairbatch.cells import FULL_CELL
from lightning_fairmeta.fairbatch.coding import LabelCodes
from lightning_fairmeta.fairbatch.decisions import Scored
from lightning_fairmeta.fairbatch.held_out import HeldOutRows, draws
from lightning_fairmeta.fairbatch.label_check import BatchLabels, try_out
from lightning_fairmeta.fairbatch.loaders import SideLoader
from lightning_fairmeta.fairbatch.logits import Model
from lightning_fairmeta.fairbatch.pools import Pools
from lightning_fairmeta.fairbatch.readers import IndexReader, Rows
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes

RowsAndLogits = tuple[np.ndarray, np.ndarray]


def sample_shares(pools: Pools, criterion: str) -> np.ndarray:
    """Return each pool's share of a measurement: most for the cells that the criterion compares, and some for all."""
    sizes = pools.layout.sizes
    present = sizes > 0
    if criterion == "equal_opportunity":
        focus = present & pools.layout.favourable
    elif criterion == "equalized_odds":
        focus = present
    else:
        focus = sizes / np.maximum(sizes.sum(0), 1)
    shares = (0.6 * focus / focus.sum() + 0.4 * present / present.sum()) * np.minimum(sizes / FULL_CELL, 1)
    return np.pad(shares / shares.sum(), [(0, 0), (0, 1)]) * pools.own_part_to_measure


class RowScorer:
    """Loads training rows beside the training loader, and scores them with a model."""

    def __init__(
        self, loader: DataLoader, model: Model, pools: Pools, settings: Settings, processes: Processes
    ) -> None:
        self._model = model
        self._pools = pools
        self._labels = LabelCodes(pools.layout.labels)
        self._settings = settings
        self._processes = processes
        few_workers = math.ceil(loader.num_workers / 4)
        self._sample_loader = SideLoader(loader, few_workers)
        self._held_out_loader = SideLoader(loader, few_workers)
        self._whole_loader = SideLoader(loader, loader.num_workers)

    def try_out(self, batches: Iterator[np.ndarray]) -> BatchLabels | None:
        """Check the model and the labels on a few batches, and return where a batch holds its labels."""
        codes = self._pools.labels[:, None], self._pools.groups
        return try_out(self._sample_loader, self._model, batches, self._labels, codes, self._settings.check)

    def score_sample(self, batches: Iterator[np.ndarray]) -> Iterator[RowsAndLogits]:
        """Yield the rows of each batch with their logits. The batches may be endless."""
        return self._score(self._sample_loader, batches)

    def score_all(self, batch_size: int, sharers: Processes) -> RowsAndLogits:
        """Return this process's part of all rows, and their logits."""
        size = len(self._pools.codes)
        # Every process gets as many batches as the others, since a forward pass may communicate.
        padded_size = math.ceil(size / sharers.count) * sharers.count
        padded = np.arange(sharers.rank, padded_size, sharers.count)
        batches = np.split(padded % size, range(batch_size, len(padded), batch_size))
        logits = np.concatenate([logits for _, logits in self._score(self._whole_loader, batches)])
        return padded[padded < size], logits[padded < size]

    def _score(self, loader: SideLoader, batches: Iterable[np.ndarray]) -> Iterator[RowsAndLogits]:
        for batch, rows in loader.with_rows(rows.tolist() for rows in batches):
            yield np.array(rows), self._labels.split(self._model.logits(batch), len(rows))[0]

    def sums(self, rows: np.ndarray, logits: np.ndarray, weight: float = 1.0) -> np.ndarray:
        """Return the sums of a `Measurement` of some scored rows, over all processes."""
        scored = Scored(logits, self._pools.labels[rows], self._pools.groups[rows])
        return scored.sums(self._pools.layout, self._settings, self._processes, weight)

    def sample_sums(self, scored: Iterable[RowsAndLogits]) -> np.ndarray:
        """Return the sums of some batches that were drawn by `sample_shares`."""
        rows, logits = map(np.concatenate, zip(*scored, strict=True))
        if not self._settings.federated:
            return self.sums(rows, logits)
        # Clients measure equally many rows, however many they hold.
        weight = sample_shares(self._pools, self._settings.criterion).sum() * self._processes.count
        return self.sums(rows, logits, weight)

    def held_out(self, rows: np.ndarray, reader: IndexReader, batch_size: int, owners: Processes) -> HeldOutRows:
        """Return some training rows that are not trained on, to steer by them."""

        def load(chances: np.ndarray, first: int) -> Iterator[Rows]:
            batches = draws(rows, chances, batch_size, self._processes.rank, first)
            return itertools.starmap(reader.read, self._held_out_loader.with_rows(batches))

        held = reader.read(None, rows)
        return HeldOutRows(held.targets, held.groups, load, self._model, self._labels, owners)
