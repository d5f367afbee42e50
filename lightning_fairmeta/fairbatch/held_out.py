"""Steering by held-out rows. On rows that a network has memorised, every gap looks closed.

Each row has a *lot* between 0 and 1, which it keeps whenever it comes again. The rows with the lowest are held out.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.cells import FULL_CELL, CellLayout
from lightning_fairmeta.fairbatch.coding import Codes, LabelCodes
from lightning_fairmeta.fairbatch.controller import MEASURED_ROWS, Controller
from lightning_fairmeta.fairbatch.decisions import Scored
from lightning_fairmeta.fairbatch.logits import Model
from lightning_fairmeta.fairbatch.readers import Probe, Rows, has_few_kinds
from lightning_fairmeta.processes import Processes

_ROWS_PER_WEIGHT = 10
"""A model with fewer weights than a tenth of its rows fits them hardly better than new ones."""
_HELD_SHARES = (0.02, 0.2)
_HELD_PER_CELL = 512
"""So many rows measure a rate to 0.02."""
LEAST_TURNS = 0.25
"""Held-out rows get this share of the measurements anyway, or memorising would go unseen."""
_NOTED_LOTS = 4096
_LEAST_RECOGNISED = 0.6
"""Less than all, since a pass may drop some rows or draw with replacement."""
_WAY_OUT = "Give val_groups= and a validation loader. If each epoch has new rows, give check=False."


def safe_rows(module: nn.Module) -> float:
    """Return the least number of training rows that a network cannot memorise."""
    weights = sum(np.inf if nn.parameter.is_lazy(weight) else weight.numel() for weight in module.parameters())
    return weights * _ROWS_PER_WEIGHT


def contents_of(loader: DataLoader, module: nn.Module, may_reorder: bool = False) -> np.ndarray | None:
    """Return `Probe.contents`. A network with far fewer weights than rows learns no single row, even from copies."""
    is_large = safe_rows(module) > len(loader.dataset) * _ROWS_PER_WEIGHT / 2  # type: ignore[arg-type]
    return Probe(loader).contents(may_reorder) if may_reorder or is_large else None


def held_shares(sizes: np.ndarray) -> np.ndarray:
    """Return the share of each cell's training rows to hold back. It never grows as more rows come."""
    return np.clip(_HELD_PER_CELL / np.maximum(sizes, 1), *_HELD_SHARES)


def draws(rows: np.ndarray, chances: np.ndarray, size: int, rank: int, first: int) -> Iterator[list[int]]:
    """Yield endless batches of some rows, each of which depends on its number alone."""
    totals = chances.cumsum()
    for number in itertools.count(first):
        generator = np.random.default_rng([rank, number])
        yield rows[totals.searchsorted((np.arange(size) + generator.random(size)) / size * totals[-1])].tolist()


def check_order(earlier: list[int] | None, now: list[int] | None) -> None:
    """Refuse the same rows in another order, given `IndexReader.checksums` of an earlier loader and of this one."""
    if earlier and now and earlier[0] == now[0] and earlier[1] != now[1]:
        raise InputError(
            "The training rows are in another order than earlier in this run, so FairBatch no longer knows which it "
            f"has held back, and would steer by rows that the network has learned. Keep their order. Or: {_WAY_OUT}"
        )


class DistinctRows:
    """Estimates how many different rows a stream has given, from their lowest lots (a k-minimum-values sketch)."""

    def __init__(self) -> None:
        self._lowest = np.zeros(0)

    def add(self, lots: np.ndarray) -> None:
        self._lowest = np.union1d(self._lowest, lots)[:_NOTED_LOTS]

    @property
    def estimate(self) -> float:
        count = len(self._lowest)
        return count if count < _NOTED_LOTS else count / float(self._lowest[-1])


class Recognition:
    """Checks that the lots of a first pass come again in the second, as they do not under augmentation.

    Args:
        is_aligned: Whether the first rows to come are the start of a pass.

    Attributes:
        has_few_kinds: Whether most of the first rows are copies.
    """

    def __init__(self, is_aligned: bool = True) -> None:
        self._passes = 0 if is_aligned else -1
        self._first = np.zeros(0)
        self._is_back = np.zeros(0, dtype=bool)
        self.has_few_kinds = False

    def add(self, lots: np.ndarray) -> None:
        if self._passes == 0 and len(self._first) < _NOTED_LOTS:
            if not len(self._first):
                self.has_few_kinds = has_few_kinds(lots)
            self._first = np.append(self._first, lots)
            self._is_back = np.zeros(len(self._first), dtype=bool)
        elif self._passes == 1:
            self._is_back |= np.isin(self._first, lots)

    def end_pass(self) -> None:
        self._passes += 1
        if self._passes == 2 and self._is_back.mean() < _LEAST_RECOGNISED:
            raise InputError(
                "The rows of the second epoch differ from those of the first, as under augmentation, so FairBatch "
                f"cannot hold any back, and would steer by rows that the network has learned. {_WAY_OUT}"
            )


@dataclass
class HeldOutRows:
    """This process's rows that steer and are not trained on: some training rows, or half of the validation rows.

    Attributes:
        load: From each row's chance to be drawn, and the number of the first batch, to endless batches.
        owners: The processes that each hold other rows.
    """

    targets: list[Any]
    groups: list[Any]
    load: Callable[[np.ndarray, int], Iterator[Rows]]
    model: Model
    labels: LabelCodes
    owners: Processes

    def __post_init__(self) -> None:
        self._label_codes = self.labels.of(self.targets)
        self._batches: Iterator[Rows] | None = None
        self._group_codes = Codes([])
        self._sizes: dict[int, np.ndarray] = {}
        cells = list(zip(self.targets, self.groups, strict=True))
        sizes: Counter[Any] = sum(self.owners.gather(Counter(cells)), Counter())
        self._chances = np.array([1 / max(sizes[cell], FULL_CELL) for cell in cells])
        # Owners measure equally many rows, however many they hold.
        self._weight = float(self._chances.sum() / np.mean(self.owners.gather(self._chances.sum())))

    def _codes(self, layout: CellLayout) -> Codes:
        if self._group_codes.names != layout.groups:
            self._group_codes = Codes(layout.groups)
            self._sizes = {}
        return self._group_codes

    def sizes(self, layout: CellLayout, output: int, processes: Processes) -> np.ndarray:
        """Return how many rows each cell has here, the same on every process."""
        codes = self._codes(layout)
        if output not in self._sizes:
            counts = layout.count(self._label_codes[:, output], codes.of(self.groups))
            self._sizes[output] = processes.add(counts) * self.owners.count / processes.count
        return self._sizes[output]

    def measure(
        self, controller: Controller, output: int, processes: Processes, rows: int = MEASURED_ROWS
    ) -> np.ndarray:
        """Return the sums of at least so many rows."""
        layout = controller.layout
        parts = []
        while rows > 0:
            self._batches = self._batches or self.load(self._chances, controller.held_batches)
            batch = next(self._batches)
            logits = self.labels.split(self.model.logits(batch.batch), len(batch.groups))[output]
            labels = self.labels.of(batch.targets)[:, output]
            parts.append(Scored(logits, labels, self._codes(layout).of(batch.groups)))
            rows -= len(batch.groups) * processes.count
        controller.held_batches += len(parts)
        scored = Scored.joined(parts)
        return scored.where(scored.has_cell).sums(layout, controller.settings, processes, self._weight)
