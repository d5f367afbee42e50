"""The lever that chooses the rows: which make each batch, and when the model is measured."""

import copy
import itertools
import math
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.cells import FULL_CELL
from lightning_fairmeta.fairbatch.coding import IGNORED, LabelCodes, TrainingRows
from lightning_fairmeta.fairbatch.controller import MEASURED_ROWS, Controller, regrouped
from lightning_fairmeta.fairbatch.decisions import Scored
from lightning_fairmeta.fairbatch.held_out import LEAST_TURNS, HeldOutRows, draws, held_shares
from lightning_fairmeta.fairbatch.label_check import BatchLabels, try_out
from lightning_fairmeta.fairbatch.loaders import SideLoader
from lightning_fairmeta.fairbatch.logits import Model
from lightning_fairmeta.fairbatch.measurement import Measurement, label_losses
from lightning_fairmeta.fairbatch.pools import Deck, Pools, select_clean
from lightning_fairmeta.fairbatch.readers import IndexReader
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes

_LAG = 16
"""Batches before new shares apply. Workers draw ahead, and up to this depth they change no result."""
_STEPS_PER_MEASURED_BATCH = 8
_MEASURED_PER_CELL = 8
_TRAINED_PER_LAST_ROW = 16
_LAST_ROWS = (384, 4096)
_STEPS_TO_SETTLE = (500, 1000)
"""Epochs that begin after each of these measure half as often, since the rule then moves slowly."""
_TRAINING, _MEASURING = range(2)


class SamplingDriver:
    """Deals an epoch's batches, and moves the shares as the batches are consumed.

    An epoch's batches are a function of the seed, the epoch and its schedule of shares. Those are equal on every
    process, so the first one's checkpoint serves them all.

    Attributes:
        steps: The batches of an epoch.
        position: How many of them have been consumed.
        model: What is measured, once it is connected.
    """

    def __init__(
        self,
        settings: Settings,
        rows: TrainingRows,
        batch_size: int,
        steps: int,
        processes: Processes,
        weights: np.ndarray | None = None,
    ) -> None:
        self.settings = settings
        self.processes = processes
        self._seed = processes.gather(torch.initial_seed() if settings.seed is None else int(settings.seed))[0]
        # Processes either each own other rows, or divide the same rows among them.
        self._owners = processes if settings.federated else Processes()
        self._sharers = Processes() if settings.federated else processes
        self.pools = Pools(rows, settings, weights, self._owners, ignored=[IGNORED])
        checksum = zlib.crc32(self.pools.labels.tobytes() + self.pools.groups.tobytes())
        if len(set(self._sharers.gather((checksum, batch_size)))) > 1:
            raise InputError(
                "The processes have different targets, groups or batch sizes. Give each the whole data set, in "
                "one order, or say with federated=True that each holds its own rows."
            )
        self.steps = (
            math.ceil(self.pools.total_rows / sum(processes.gather(batch_size))) if settings.federated else steps
        )
        self.batch_size = min(batch_size, math.ceil(len(rows.targets) / self._sharers.count))
        self._common_batch = sum(processes.gather(self.batch_size))
        self.layout = self.pools.layout
        self.layout.check(settings.criterion)
        self.labels = LabelCodes(self.layout.labels)
        self.group_names = self.layout.groups
        rule = settings.rule_for(self.layout, moves_labels=weights is None)
        self.controller = Controller(settings.of_outputs(1)[0], rule, "rows")
        self.controllers = {"": self.controller}
        self._rows = rows
        self._trained = np.ones(len(rows.targets), dtype=bool)
        self.holds_back = False
        self.disconnect()
        self._selected: np.ndarray | None = None
        self.begin_epoch(0)

    def begin_epoch(self, epoch: int) -> None:
        """Go to an epoch's first batch."""
        self.epoch = epoch
        self.position = 0
        # Each of the shares in the schedule applies from its start on.
        self._starts = [0]
        self._schedule = [self.controller.shares]
        self._dealt: dict[int, list[int]] = {}
        self._measured = 0
        self._samples: Iterator[tuple[np.ndarray, np.ndarray]] | None = None

    def hold_back(self, holds_back: bool, contents: np.ndarray | None = None) -> None:
        """Draw some rows of each cell no more, to steer by them, or draw all. ``contents`` are for `IndexReader`."""
        if holds_back == self.holds_back and contents is None:
            return
        self.holds_back = holds_back
        self.reader = IndexReader(self._rows.targets, self._rows.groups, contents)
        shares = np.pad(held_shares(self.layout.sizes), (0, 1)) * holds_back
        self._trained = self.reader.lots >= shares[self.pools.labels, self.pools.groups]

    def disconnect(self) -> None:
        """Let go of the model, and of the loaders with their workers."""
        self.model: Any = None
        self._sample_loader: Any = None
        self._whole_loader: Any = None
        self._held_out: HeldOutRows | None = None
        self._samples = None

    def connect(self, loader: DataLoader, model: Model) -> BatchLabels | None:
        """Measure this model on this loader's rows from now on, and return where its batches hold the labels."""
        self.disconnect()
        workers = math.ceil(loader.num_workers / 4)
        self._sample_loader = SideLoader(loader, workers)
        self._whole_loader = SideLoader(loader, loader.num_workers)
        self._lag = max(_LAG, loader.num_workers * (loader.prefetch_factor or 0))
        codes = self.pools.labels[:, None], self.pools.groups
        found = try_out(self._sample_loader, model, self.sample_batches(), self.labels, codes, self.settings.check)
        self.model = model
        if self.holds_back:
            rows = np.flatnonzero(~self._trained)
            held = self.reader.read(None, rows)
            side_loader = SideLoader(loader, workers)

            def load(chances: np.ndarray, first: int) -> Iterator[Any]:
                batches = draws(rows, chances, self.batch_size, self.processes.rank, first)
                return itertools.starmap(self.reader.read, side_loader.with_rows(batches))

            if all(self.processes.gather(len(rows))):
                self.steer_by(HeldOutRows(held.targets, held.groups, load, model, self.labels, self._owners))
        return found

    def steer_by(self, held_out: HeldOutRows) -> None:
        """Turn to these rows as far as the training rows mislead."""
        self._held_out = held_out
        self.controller.held_sizes = held_out.sizes(self.layout, 0, self.processes)

    @property
    def shares(self) -> dict[tuple[Any, Any], float]:
        """The share of a batch that each (label, group) has now. The group of rows that have none is None."""
        shares = self.pools.shares_for(self.controller.shares)
        unknown = np.flatnonzero(self.pools.unsteered[:, -1])
        return self.layout.named(shares) | {(self.layout.labels[y], None): float(shares[y, -1]) for y in unknown}

    def current_labels(self) -> np.ndarray:
        """Return the labels of the batch that is being consumed."""
        return self.pools.labels[self._dealt.get(self.position, [])]

    @property
    def gradient_weight(self) -> float:
        """The factor that makes the mean of private clients' gradients that of one batch from all their rows."""
        return float(self._shares_at(self.position).sum()) * self.processes.count

    def _shares_at(self, position: int) -> np.ndarray:
        """Return this process's part of the pools' shares."""
        wanted = self._schedule[bisect_right(self._starts, position) - 1]
        return self.pools.shares_for(wanted) * self.pools.own_part_to_train

    def _deck(self, stream: int) -> Deck:
        key = [self._seed, stream, self.epoch, self.processes.rank if self.settings.federated else 0]
        if stream == _TRAINING:
            kept = self._trained if self._selected is None else self._trained & self._selected
            pools = self.pools.weighted_rows(kept, [*key, 1])
        else:
            pools = self.pools.rows(self._trained)
        return Deck(pools, self.batch_size * self._sharers.count, key)

    def _deal(self, deck: Deck, shares: np.ndarray) -> np.ndarray:
        # A client whose cells have no share left must still take part in the step; its gradient weighs nothing.
        return deck.deal(shares if shares.any() else self.pools.own_mix)[self._sharers.rank :: self._sharers.count]

    def batches(self, first: int | None = None) -> Iterator[list[int]]:
        """Yield the rest of this epoch. Drawing changes nothing: only `advance` does."""
        deck = self._deck(_TRAINING)
        first = self.position if first is None else first
        epoch = self.epoch
        trained = self._trained
        ahead: deque[list[int]] = deque()
        for position in itertools.count():
            if position >= self.steps or epoch != self.epoch:
                return
            if trained is not self._trained:
                yield from self.batches(max(first, position))
                return
            if not ahead:
                # The shares are settled for _LAG batches ahead, and dealing those in one go is several times as fast.
                settled = range(position, min(self.steps, max(position + 1, self.position + _LAG)))
                ahead.extend(self._deal(deck, self._shares_at(step)).tolist() for step in settled)
            rows = ahead.popleft()
            if position >= first:
                self._dealt[position] = rows
                yield rows

    def advance(self) -> None:
        """Count one batch as consumed, measure if that is due, and end the epoch after its last."""
        self._dealt.pop(self.position, None)
        self.position += 1
        batches, interval = self._pace()
        if not self.settings.published and self.position % interval == 0:
            self._measure(batches)
            self._starts.append(max(self.position + self._lag, self._starts[-1]))
            self._schedule.append(self.controller.shares)
        if self.position >= self.steps:
            self.end_epoch()

    def _measure(self, batches: int) -> None:
        controller = self.controller
        if self._held_out and controller.is_held_out_turn(LEAST_TURNS):
            sums = self._held_out.measure(controller, 0, self.processes, batches * self._common_batch)
            controller.compare(held_out=sums)
            controller.update(sums, self.epoch, held_out=True)
            return
        if self._samples is None:
            self._samples = self._score(self._sample_loader, self.sample_batches(self._measured))
        self._measured += batches
        sums = self._sample_sums(itertools.islice(self._samples, batches))
        controller.compare(training=sums)
        controller.update(sums, self.epoch)

    def _score(self, loader: SideLoader, batches: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rows of each batch with their logits."""
        for batch, rows in loader.with_rows(rows.tolist() for rows in batches):
            yield np.array(rows), self.labels.split(self.model.logits(batch), len(rows))[0]

    def _pace(self) -> tuple[int, int]:
        """Return the batches of one measurement, and the training steps from one to the next."""
        rows = max(MEASURED_ROWS, _MEASURED_PER_CELL * self.layout.sizes.size)
        batches = max(1, min(math.ceil(rows / self._common_batch), self.steps // _STEPS_PER_MEASURED_BATCH))
        interval = batches * _STEPS_PER_MEASURED_BATCH
        if self.controller.memorising:
            interval //= 2
        else:
            interval *= 2 ** bisect_right(_STEPS_TO_SETTLE, self.epoch * self.steps)
        return batches, min(interval, self.steps)

    def sample_batches(self, first: int = 0) -> Iterator[np.ndarray]:
        """Return this epoch's endless batches to measure on. They do not depend on the shares or on a selection."""
        deck = self._deck(_MEASURING)
        shares = self._sample_shares()
        return itertools.islice((self._deal(deck, shares) for _ in itertools.count()), first, None)

    def _sample_shares(self) -> np.ndarray:
        """Spread a measurement over the pools: most where the criterion looks, and some everywhere for other gaps."""
        sizes = self.layout.sizes
        present = sizes > 0
        if self.settings.criterion == "equal_opportunity":
            focus = present & self.layout.favourable
        elif self.settings.criterion == "equalized_odds":
            focus = present
        else:
            focus = sizes / np.maximum(sizes.sum(0), 1)
        shares = (0.6 * focus / focus.sum() + 0.4 * present / present.sum()) * np.minimum(sizes / FULL_CELL, 1)
        return np.pad(shares / shares.sum(), [(0, 0), (0, 1)]) * self.pools.own_part_to_measure

    def _sums(self, rows: np.ndarray, logits: np.ndarray, weight: float = 1.0) -> np.ndarray:
        """Add up some scored rows over all processes."""
        scored = Scored(logits, self.pools.labels[rows], self.pools.groups[rows])
        return scored.sums(self.layout, self.controller.settings, self.processes, weight)

    def _sample_sums(self, scored: Iterator[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        rows, logits = map(np.concatenate, zip(*scored, strict=True))
        # Clients measure equally many rows, however many they hold.
        weight = self._sample_shares().sum() * self.processes.count if self.settings.federated else 1.0
        return self._sums(rows, logits, weight)

    def measure_last(self) -> dict[str, Measurement | None]:
        """Measure the model as it is now, on as many rows as a run of this length can spare. Nothing is steered."""
        controller = self.controller
        if self.model is None:
            return {"": controller.recent}
        trained = (self.epoch * self.steps + self.position) * self._common_batch
        rows = min(np.clip(trained // _TRAINED_PER_LAST_ROW, *_LAST_ROWS), self.layout.sizes.sum())
        with torch.random.fork_rng(devices=[]):
            if self._held_out and controller.is_misled:
                sums = self._held_out.measure(copy.copy(controller), 0, self.processes, rows)
            else:
                batches = itertools.islice(self.sample_batches(), math.ceil(rows / self._common_batch))
                sums = self._sample_sums(self._score(self._sample_loader, batches))
        return {"": controller.measurement(sums)}

    def end_epoch(self) -> None:
        """Do what takes a pass over all rows, and begin the next epoch."""
        self._samples = None
        clean_share = self.settings.clean_share if self.epoch + 1 >= self.settings.warmup_epochs else None
        if self.settings.published or clean_share is not None:
            rows, logits = self._score_all_rows()
            if self.settings.published:
                sums = self._sums(rows, logits)
                selected = None if self._selected is None else self._selected[rows]
                steering = None if selected is None else self._sums(rows[selected], logits[selected])
                self.controller.update(sums, self.epoch, steering)
            if clean_share is not None:
                losses = np.zeros(len(self.pools.codes))
                losses[rows] = label_losses(logits, self.pools.labels[rows])
                shares = self.pools.shares_for(self.controller.shares)
                drawn = self._trained & (self.pools.codes >= 0)
                losses = self.processes.add(losses)[drawn]
                self._selected = np.zeros(len(drawn), dtype=bool)
                self._selected[drawn] = select_clean(losses, self.pools.codes[drawn], clean_share, shares)
        self.begin_epoch(self.epoch + 1)

    def _score_all_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return this process's part of all rows, and their logits."""
        size = len(self.pools.codes)
        # Every process gets as many batches as the others, since a forward pass may communicate.
        padded = np.arange(self._sharers.rank, size + -size % self._sharers.count, self._sharers.count)
        batches = np.split(padded % size, range(self.batch_size, len(padded), self.batch_size))
        logits = np.concatenate([logits for _, logits in self._score(self._whole_loader, iter(batches))])
        return padded[padded < size], logits[padded < size]

    def figures(self) -> dict[str, dict[str, float]]:
        """Return the controller's figures, and the share of the rows that are selected as clean."""
        figures = self.controller.figures(self.shares)
        if self.settings.clean_share is not None:
            figures["selected"] = 1.0 if self._selected is None else float(self._selected.mean())
        return {"": figures}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("model", "_sample_loader", "_whole_loader", "_held_out", "_samples"))

    def state_dict(self) -> dict[str, Any]:
        return self.controller.state_dict() | {
            "seed": str(self._seed),
            "epoch": self.epoch,
            "position": self.position,
            "measured": self._measured,
            "holds_back": self.holds_back,
            "starts": list(self._starts),
            "schedule": torch.tensor(np.array(self._schedule)),
            "selected": None if self._selected is None else torch.tensor(self._selected),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        places = self.controller.load_state_dict(saved)
        empty = self.layout.sizes == 0
        if (self.controller.shares[empty] > 0).any():
            raise InputError(
                f"The (label, group) cells {self.layout.where(empty)} are empty, but were not earlier in this run. "
                "Continue with the same data, or load only the weights and start a new run."
            )
        self._seed = int(saved["seed"])
        self.epoch = saved["epoch"]
        self.position = saved["position"]
        batches, interval = self._pace()
        self._measured = self.position // interval * batches if saved["measured"] is None else saved["measured"]
        self.hold_back(saved["holds_back"])
        self._starts = list(saved["starts"])
        self._schedule = list(regrouped(saved["schedule"].cpu().numpy(), places))
        self._samples = None
        selected = saved["selected"]
        fits = selected is not None and self.settings.clean_share is not None and len(selected) == len(self.pools.codes)
        self._selected = selected.cpu().numpy() if fits else None
        if self.position >= self.steps:
            self.begin_epoch(self.epoch + 1)
