"""Which rows make each batch, and when the model is measured. Free of Lightning and of DataLoaders."""

import itertools
import math
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, Protocol

import numpy as np
import torch

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.cells import CellLayout, code_cells
from lightning_fairmeta.fairbatch.columns import Columns
from lightning_fairmeta.fairbatch.control import Controller
from lightning_fairmeta.fairbatch.drawing import Deck, select_clean
from lightning_fairmeta.fairbatch.measuring import class_losses, sum_cells
from lightning_fairmeta.fairbatch.mixing import Pools
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes

LAG = 16
"""Batches before new shares apply. Workers draw ahead, and up to this depth they change no result."""
STEPS_PER_MEASURED_BATCH = 8
_LEAST_MEASURED_ROWS, _MEASURED_PER_CELL = 128, 8
_TRAINED_PER_LAST_ROW, _LAST_ROWS = 16, (384, 4096)
_STEPS_TO_SETTLE = 500
"""Epochs that begin later measure half as often, since the rule then moves slowly."""
_TRAINING, _MEASURING = 0, 1


class Scorer(Protocol):
    """Gives the logits of the rows of endless batches, in their order, and may load them ahead."""

    def __call__(self, batches: Iterator[np.ndarray], whole_pass: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]: ...


class RowSteering:
    """Deals an epoch's batches, and moves the shares as the batches are consumed.

    An epoch's batches are a function of the seed, the epoch and its schedule of shares. Those are equal on every
    process, so the first one's checkpoint serves them all.

    Attributes:
        steps: The batches of an epoch.
        position: How many of them have been consumed.
    """

    def __init__(
        self,
        settings: Settings,
        columns: Columns,
        batch_size: int,
        steps: int,
        processes: Processes,
        weights: np.ndarray | None = None,
    ) -> None:
        self.settings, self.processes, self.steps = settings, processes, steps
        self.epoch, self.position = 0, 0
        self._seed = processes.gather(torch.initial_seed() if settings.seed is None else int(settings.seed))[0]
        owners, self._place = (processes, Processes()) if settings.federated else (Processes(), processes)
        layout, self.cells = code_cells(columns, settings.positive, settings.classes, owners.gather(columns.distinct()))
        if len(set(self._place.gather((zlib.crc32(self.cells.tobytes()), batch_size)))) > 1:
            raise InputError(
                "The processes have different targets, groups or batch sizes. Give each the whole data set, in "
                "one order, or say with federated=True that each holds its own rows."
            )
        self.pools = Pools(layout, self.cells, weights, owners)
        if settings.federated:
            self.steps = math.ceil(self.pools.rows / sum(processes.gather(batch_size)))
        self.batch_size = min(batch_size, math.ceil(len(self.cells) / self._place.count))
        self._common_batch = sum(processes.gather(self.batch_size))
        measured_rows = max(_LEAST_MEASURED_ROWS, _MEASURED_PER_CELL * layout.sizes.size)
        self._batches_to_measure = math.ceil(measured_rows / self._common_batch)
        self.controller = Controller(settings, self.pools.layout, moves_labels=weights is None)
        self._schedule = [(0, self.controller.shares)]
        self._selected: np.ndarray | None = None
        self._samples: Iterator[tuple[np.ndarray, np.ndarray]] | None = None
        self._latest: tuple[np.ndarray, np.ndarray] | None = None
        self._dealt: dict[int, list[int]] = {}

    @property
    def layout(self) -> CellLayout:
        return self.controller.layout

    @property
    def shares(self) -> dict[tuple[Any, Any], float]:
        """The share of a batch that each (label, group) has now. The group of rows that have none is None."""
        shares, labels = self.pools.shares_for(self.controller.shares), self.layout.labels
        unknown = {(labels[y], None): float(shares[y, -1]) for y in np.flatnonzero(self.pools.unsteered[:, -1])}
        return self.layout.named(shares) | unknown

    def _shares_at(self, position: int) -> np.ndarray:
        """Give this process's part of the pools' shares."""
        wanted = self._schedule[bisect_right(self._schedule, position, key=itemgetter(0)) - 1][1]
        if self._latest is None or self._latest[0] is not wanted:
            self._latest = wanted, self.pools.own_part(self.pools.shares_for(wanted))
        return self._latest[1]

    def _deck(self, stream: int) -> Deck:
        key = [self._seed, stream, self.epoch, self.processes.rank if self.settings.federated else 0]
        pools = self.pools.to_train(self._selected, [*key, 1]) if stream == _TRAINING else self.pools.to_measure()
        return Deck(pools, self.batch_size * self._place.count, key)

    def _deal(self, deck: Deck, shares: np.ndarray) -> np.ndarray:
        # A client whose cells have no share left must still take part in the step; its gradient weighs nothing.
        return deck.deal(shares if shares.any() else self.pools.own_mix)[self._place.rank :: self._place.count]

    def batches(self) -> Iterator[list[int]]:
        """Give the rest of this epoch. Drawing changes nothing: only `advance` does."""
        deck, first, epoch = self._deck(_TRAINING), self.position, self.epoch
        dealt: deque[list[int]] = deque()
        for position in itertools.count():
            if position >= self.steps or epoch != self.epoch:
                return
            if not dealt:
                # The shares are settled for LAG batches ahead, and dealing those in one go is several times as fast.
                ahead = range(position, min(self.steps, max(position + 1, self.position + LAG)))
                dealt.extend(self._deal(deck, self._shares_at(step)).tolist() for step in ahead)
            rows = dealt.popleft()
            if position >= first:
                self._dealt[position] = rows
                yield rows

    @property
    def current_rows(self) -> list[int]:
        """The rows of the batch that is being consumed."""
        return self._dealt.get(self.position, [])

    @property
    def gradient_weight(self) -> float:
        """The factor that makes the mean of private clients' gradients that of one batch from all their rows."""
        if not self.settings.federated:
            return 1.0
        return float(self._shares_at(self.position).sum()) * self.processes.count

    def advance(self, score: Scorer, depth: int = 0) -> bool:
        """Count one batch as consumed, measure if that is due, and say whether the epoch has ended.

        Args:
            depth: How many batches the loader draws ahead.
        """
        self._dealt.pop(self.position, None)
        self.position += 1
        batches, interval = self._pace()
        if not self.settings.published and self.position % interval == 0:
            self.controller.update(self._sample(score, batches, self.position // interval - 1), self.epoch)
            self._schedule.append((max(self.position + max(LAG, depth), self._schedule[-1][0]), self.controller.shares))
        if self.position < self.steps:
            return False
        self.end_epoch(score)
        return True

    def _pace(self) -> tuple[int, int]:
        """Give the batches of one measurement, and the training steps from one to the next."""
        batches = max(1, min(self._batches_to_measure, self.steps // STEPS_PER_MEASURED_BATCH))
        settled = self.epoch * self.steps >= _STEPS_TO_SETTLE
        return batches, min(batches * STEPS_PER_MEASURED_BATCH * (1 + settled), self.steps)

    def sample_batches(self, first: int = 0) -> Iterator[np.ndarray]:
        """Give this epoch's endless batches to measure on. They do not depend on the shares or on a selection."""
        deck, shares = self._deck(_MEASURING), self._measured_shares()
        return itertools.islice((self._deal(deck, shares) for _ in itertools.count()), first, None)

    def _measured_shares(self) -> np.ndarray:
        shares = _sampling_shares(self.settings.criterion, self.layout)
        return self.pools.own_part(np.pad(shares, [(0, 0), (0, 1)]), weighted=False)

    def _sample(self, score: Scorer, batches: int, number: int) -> np.ndarray:
        if self._samples is None:
            self._samples = score(self.sample_batches(number * batches), whole_pass=False)
        return self._sums_of(itertools.islice(self._samples, batches))

    def _sums_of(self, scored: Iterator[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        rows, logits = (np.concatenate(parts) for parts in zip(*scored, strict=True))
        sums = sum_cells(logits, self.cells[rows], self.layout)
        if self.settings.federated:
            # Clients measure equally many rows, however many they hold.
            sums *= self._measured_shares().sum() * self.processes.count
        return self.processes.add(sums)

    def measure_last(self, score: Scorer) -> np.ndarray:
        """Measure the model as it is now, on as many rows as a run of this length can spare. Nothing is steered."""
        trained = (self.epoch * self.steps + self.position) * self._common_batch
        rows = np.clip(trained // _TRAINED_PER_LAST_ROW, *_LAST_ROWS)
        batches = itertools.islice(
            self.sample_batches(), math.ceil(min(rows, self.layout.sizes.sum()) / self._common_batch)
        )
        return self._sums_of(score(batches, whole_pass=False))

    def end_epoch(self, score: Scorer | None) -> None:
        """Do what takes a pass over all rows, if there is a model to score them, and begin the next epoch."""
        self.release()
        selecting = self.settings.clean_share is not None and self.epoch + 1 >= self.settings.warmup_epochs
        if score is not None and (self.settings.published or selecting):
            self._pass_over_rows(score, selecting)
        self.epoch, self.position, self._schedule = self.epoch + 1, 0, [(0, self.controller.shares)]
        self._dealt.clear()

    def _pass_over_rows(self, score: Scorer, selecting: bool) -> None:
        # Every process gets as many batches as the others, since a forward pass may communicate.
        size, place = len(self.cells), self._place
        padded = np.arange(place.rank, math.ceil(size / place.count) * place.count, place.count)
        batches = np.split(padded % size, range(self.batch_size, len(padded), self.batch_size))
        logits = np.concatenate([logits for _, logits in score(iter(batches), whole_pass=True)])[padded < size]
        rows = padded[padded < size]
        cells = self.cells[rows]
        if self.settings.published:
            sums, of_selected = self.processes.add(sum_cells(logits, cells, self.layout)), None
            if self._selected is not None:
                inside = self._selected[rows]
                of_selected = self.processes.add(sum_cells(logits[inside], cells[inside], self.layout))
            self.controller.update(sums, self.epoch, of_selected)
        if selecting and self.settings.clean_share is not None:
            losses = np.zeros(size)
            losses[rows] = class_losses(logits)[np.arange(len(rows)), self.pools.labels[rows]]
            losses = self.processes.add(losses)
            shares = self.pools.shares_for(self.controller.shares)
            self._selected = select_clean(losses, self.pools.codes, self.settings.clean_share, shares)

    def figures(self) -> dict[str, float]:
        """Give the controller's figures, and the share of the rows that are selected as clean."""
        figures = self.controller.figures(self.shares)
        if self.settings.clean_share is not None:
            figures["selected"] = 1.0 if self._selected is None else float(self._selected.mean())
        return figures

    def release(self) -> None:
        """Let go of the rows that were loaded ahead for measuring, and of their workers."""
        self._samples = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_samples": None}

    def state_dict(self) -> dict[str, Any]:
        return self.controller.state_dict() | {
            "source": "rows",
            "seed": str(self._seed),
            "epoch": self.epoch,
            "position": self.position,
            "starts": [start for start, _ in self._schedule],
            "schedule": torch.tensor(np.array([shares for _, shares in self._schedule])),
            "selected": None if self._selected is None else torch.tensor(self._selected),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.controller.load_state_dict(saved)
        if saved["source"] != "rows":
            raise InputError("FairBatch's earlier state is of a run on episodes. Load only the weights.")
        self._seed, self.epoch, self.position = int(saved["seed"]), saved["epoch"], saved["position"]
        self._schedule = list(zip(saved["starts"], saved["schedule"].cpu().numpy(), strict=True))
        selected = saved["selected"]
        usable = selected is not None and self.settings.clean_share is not None and len(selected) == len(self.cells)
        self._selected = selected.cpu().numpy() if usable else None
        if (self.controller.shares[self.layout.sizes == 0] > 0).any():
            raise InputError(
                f"The (label, group) cells {self.layout.where(self.layout.sizes == 0)} are empty, but were not "
                "earlier in this run. Continue with the same data, or load only the weights and start a new run."
            )
        self.release()
        if self.position >= self.steps:
            self.end_epoch(None)


def _sampling_shares(criterion: str, layout: CellLayout) -> np.ndarray:
    """Spread a measurement over the cells: most where the criterion looks, and some everywhere for the other gaps."""
    present = layout.sizes > 0
    if criterion == "equal_opportunity":
        focus = present * (np.arange(len(layout.labels)) == layout.positive)[:, None]
    elif criterion == "equalized_odds":
        focus = present
    else:
        focus = layout.sizes / np.maximum(layout.sizes.sum(0), 1)
    # Measuring the few rows of a tiny cell over and over would tell nothing new.
    shares = (0.6 * focus / focus.sum() + 0.4 * present / present.sum()) * np.minimum(layout.sizes / 32, 1)
    return shares / shares.sum()
