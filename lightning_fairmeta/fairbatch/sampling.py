"""The sampling lever: it deals the rows of each batch by the shares, and schedules the measurements."""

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
from lightning_fairmeta.fairbatch.coding import IGNORED, LabelCodes, TrainingRows
from lightning_fairmeta.fairbatch.controller import MEASURED_ROWS, Controller, regrouped
from lightning_fairmeta.fairbatch.held_out import LEAST_TURNS, HeldOutRows, held_shares
from lightning_fairmeta.fairbatch.label_check import BatchLabels
from lightning_fairmeta.fairbatch.logits import Model
from lightning_fairmeta.fairbatch.measurement import Measurement, label_losses
from lightning_fairmeta.fairbatch.pools import Deck, Pools, select_clean
from lightning_fairmeta.fairbatch.readers import IndexReader
from lightning_fairmeta.fairbatch.scoring import RowsAndLogits, RowScorer, sample_shares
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
        scorer: Scores rows with the model, once that is connected.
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
        self.steps = steps
        if settings.federated:
            self.steps = math.ceil(self.pools.total_rows / sum(processes.gather(batch_size)))
        self.batch_size = min(batch_size, math.ceil(len(rows.targets) / self._sharers.count))
        self._global_batch_size = sum(processes.gather(self.batch_size))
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
        self._samples: Iterator[RowsAndLogits] | None = None

    def hold_back(self, holds_back: bool, contents: np.ndarray | None = None) -> None:
        """Set whether some rows of each cell are kept from training to steer. ``contents`` are for `IndexReader`."""
        if holds_back == self.holds_back and contents is None:
            return
        self.holds_back = holds_back
        self.reader = IndexReader(self._rows.targets, self._rows.groups, contents)
        self._trained = np.ones(len(self._rows.targets), dtype=bool)
        if holds_back:
            shares = np.pad(held_shares(self.layout.sizes), (0, 1))
            self._trained = self.reader.lots >= shares[self.pools.labels, self.pools.groups]

    def disconnect(self) -> None:
        """Let go of the model, and of the loaders with their workers."""
        self.scorer: RowScorer | None = None
        self._held_out: HeldOutRows | None = None
        self._samples = None

    def connect(self, loader: DataLoader, model: Model) -> BatchLabels | None:
        """Measure this model on this loader's rows from now on, and return where its batches hold the labels."""
        self.disconnect()
        self._lag = max(_LAG, loader.num_workers * (loader.prefetch_factor or 0))
        scorer = RowScorer(loader, model, self.pools, self.controller.settings, self.processes)
        batch_labels = scorer.try_out(self._sample_batches())
        self.scorer = scorer
        if self.holds_back:
            rows = np.flatnonzero(~self._trained)
            if all(self.processes.gather(len(rows))):
                self.steer_by(scorer.held_out(rows, self.reader, self.batch_size, self._owners))
        return batch_labels

    def steer_by(self, held_out: HeldOutRows) -> None:
        """Steer by these held-out rows, the more so the more the training rows mislead."""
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
        rows = deck.deal(shares if shares.any() else self.pools.own_mix)
        return rows[self._sharers.rank :: self._sharers.count]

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
        assert self.scorer
        controller = self.controller
        if self._held_out and controller.is_held_out_turn(LEAST_TURNS):
            sums = self._held_out.measure(controller, 0, self.processes, batches * self._global_batch_size)
            controller.compare(held_out=sums)
            controller.update(sums, self.epoch, held_out=True)
            return
        if self._samples is None:
            self._samples = self.scorer.score_sample(self._sample_batches(self._measured))
        self._measured += batches
        sums = self.scorer.sample_sums(itertools.islice(self._samples, batches))
        controller.compare(training=sums)
        controller.update(sums, self.epoch)

    def _pace(self) -> tuple[int, int]:
        """Return the batches of one measurement, and the training steps from one to the next."""
        rows = max(MEASURED_ROWS, _MEASURED_PER_CELL * self.layout.sizes.size)
        batches = max(1, min(math.ceil(rows / self._global_batch_size), self.steps // _STEPS_PER_MEASURED_BATCH))
        interval = batches * _STEPS_PER_MEASURED_BATCH
        if self.controller.memorising:
            interval //= 2
        else:
            interval *= 2 ** bisect_right(_STEPS_TO_SETTLE, self.epoch * self.steps)
        return batches, min(interval, self.steps)

    def _sample_batches(self, first: int = 0) -> Iterator[np.ndarray]:
        """Return this epoch's endless batches to measure on. They do not depend on the shares or on a selection."""
        deck = self._deck(_MEASURING)
        shares = sample_shares(self.pools, self.settings.criterion)
        return itertools.islice((self._deal(deck, shares) for _ in itertools.count()), first, None)

    def measure_last(self) -> dict[str, Measurement | None]:
        """Measure the model as it is now, on as many rows as a run of this length can spare. Nothing is steered."""
        controller = self.controller
        if self.scorer is None:
            return {"": controller.recent}
        trained = (self.epoch * self.steps + self.position) * self._global_batch_size
        rows = min(np.clip(trained // _TRAINED_PER_LAST_ROW, *_LAST_ROWS), self.layout.sizes.sum())
        with torch.random.fork_rng(devices=[]):
            if self._held_out and controller.is_misled:
                sums = self._held_out.measure(copy.copy(controller), 0, self.processes, rows)
            else:
                batches = itertools.islice(self._sample_batches(), math.ceil(rows / self._global_batch_size))
                sums = self.scorer.sample_sums(self.scorer.score_sample(batches))
        return {"": controller.measurement(sums)}

    def end_epoch(self) -> None:
        """Score all rows if the published rule or ``clean_share`` needs them, and begin the next epoch."""
        self._samples = None
        clean_share = self.settings.clean_share if self.epoch + 1 >= self.settings.warmup_epochs else None
        if self.settings.published or clean_share is not None:
            assert self.scorer
            rows, logits = self.scorer.score_all(self.batch_size, self._sharers)
            if self.settings.published:
                self._update_published(self.scorer, rows, logits)
            if clean_share is not None:
                self._select_clean(rows, logits, clean_share)
        self.begin_epoch(self.epoch + 1)

    def _update_published(self, scorer: RowScorer, rows: np.ndarray, logits: np.ndarray) -> None:
        """Record the sums of all rows, and steer by those of the rows that are selected as clean."""
        sums = scorer.sums(rows, logits)
        steering = None
        if self._selected is not None:
            selected = self._selected[rows]
            steering = scorer.sums(rows[selected], logits[selected])
        self.controller.update(sums, self.epoch, steering)

    def _select_clean(self, rows: np.ndarray, logits: np.ndarray, clean_share: float) -> None:
        losses = np.zeros(len(self.pools.codes))
        losses[rows] = label_losses(logits, self.pools.labels[rows])
        shares = self.pools.shares_for(self.controller.shares)
        drawn = self._trained & (self.pools.codes >= 0)
        losses = self.processes.add(losses)[drawn]
        self._selected = np.zeros(len(drawn), dtype=bool)
        self._selected[drawn] = select_clean(losses, self.pools.codes[drawn], clean_share, shares)

    def figures(self) -> dict[str, dict[str, float]]:
        """Return the controller's figures, and the share of the rows that are selected as clean."""
        figures = self.controller.figures(self.shares)
        if self.settings.clean_share is not None:
            figures["selected"] = 1.0 if self._selected is None else float(self._selected.mean())
        return {"": figures}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("scorer", "_held_out", "_samples"))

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
