"""The lever that leaves the loader alone: each row's gradient is weighted by its cell's share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_fairmeta.fairbatch.cells import LEAST_SHOWN, CellLayout
from lightning_fairmeta.fairbatch.coding import Codes, LabelCodes, are_independent, check_groups, outside, read_groups
from lightning_fairmeta.fairbatch.controller import MEASURED_ROWS, Controller, key_of, other_run, regrouped
from lightning_fairmeta.fairbatch.decisions import Scored
from lightning_fairmeta.fairbatch.gradients import GradientWeights, find_head
from lightning_fairmeta.fairbatch.held_out import (
    LEAST_TURNS,
    DistinctRows,
    HeldOutRows,
    Recognition,
    held_shares,
    safe_rows,
)
from lightning_fairmeta.fairbatch.logits import Model, copied
from lightning_fairmeta.fairbatch.measurement import Measurement, sum_cells
from lightning_fairmeta.fairbatch.migrations import FORMAT_VERSION
from lightning_fairmeta.fairbatch.readers import Rows
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes

_SOURCE = "weights"
_STEPS_PER_UPDATE = 8
_ROWS_TO_SCORE_ALL = 2048
"""Of more rows, only every second batch is scored, and so on to every eighth."""
_ROWS_OF_A_STREAM = 2000
"""A stream is taken to have at least so many rows, where its groups are judged too many."""


class _Seen(NamedTuple):
    """What is kept of a batch until the next update. Arrays are (rows, outputs), and few batches have logits."""

    labels: np.ndarray
    groups: list[Any]
    lots: np.ndarray
    is_held: np.ndarray
    logits: list[np.ndarray] | None


class WeightingDriver:
    """Learns the cells from the batches as they come, and scores some of those before they are trained on.

    Every process gets what all have seen, so their shares are equal. Each independent label has its own controller,
    from the time that it has two groups to compare.

    Attributes:
        labels: Known from the first batch on, unless they were given.
        holds_back: Whether some training rows get no weight, to steer by them.
    """

    def __init__(self, settings: Settings, processes: Processes) -> None:
        self.settings = settings
        self._hook: GradientWeights | None = None
        self.restart(processes)

    def restart(self, processes: Processes) -> None:
        """Forget all that was seen."""
        self.processes = processes
        self.labels: LabelCodes | None = None
        self.controllers: dict[str, Controller] = {}
        self.holds_back = True
        self.epoch = 0
        self.step = 0
        self._groups = Codes([])
        # As (outputs, labels, groups): the rows of this epoch, and the most that any epoch had.
        self._counts = np.zeros((0, 0, 0), int)
        self._sizes = np.zeros_like(self._counts)
        self._distinct_rows = 0.0
        self._known_rows = 0
        self._scored_every = 1
        self._next_update = _STEPS_PER_UPDATE // 2
        self._seen: list[_Seen] = []
        self._recognition = Recognition()
        self._sketch = DistinctRows()
        self.disconnect()

    @property
    def group_names(self) -> list[Any]:
        return self._groups.names

    def disconnect(self) -> None:
        """Leave no hook on the module, and hold on to no loader."""
        if self._hook:
            self._hook.remove()
        self._hook = None
        self._model: Any = None
        self._validation: Callable[[], HeldOutRows] | None = None
        self._held_out: HeldOutRows | None = None

    def connect(
        self, model: Model, first: Rows, keys: Sequence[Any], rows: int, validation: Callable[[], HeldOutRows] | None
    ) -> None:
        """Find the labels and the head from a first batch.

        Args:
            keys: The names that were given for the labels.
            rows: The length of the training data, or 0 where that is not known.
        """
        self.disconnect()
        labels = self.labels or self._labels_of(model, first, keys)
        self.labels = labels
        labels.split(model.logits(copied(first.batch), prepared=True), len(first.groups))
        self._output_settings = self.settings.of_outputs(len(labels.outputs))
        self._positive = self.settings.positive_among(labels.names)
        if not len(self._sizes):
            self._counts = np.zeros((len(labels.outputs), len(labels.names), 0), int)
            self._sizes = np.zeros_like(self._counts)
        self._model = model
        self._hook = GradientWeights(find_head(model, copied(first.batch), len(first.groups), len(labels.outputs)))
        self._safe_rows = safe_rows(model.module)
        self._known_rows = rows
        self._distinct_rows = max(self._distinct_rows, float(rows))
        self._validation = validation
        self.holds_back = self.holds_back and validation is None and self._can_memorise
        self._tabulate()

    def _labels_of(self, model: Model, first: Rows, keys: Sequence[Any]) -> LabelCodes:
        """Take a batch's labels to number the model's classes, unless each row has several."""
        targets = [target for of_process in self.processes.gather(first.targets) for target in of_process]
        if isinstance(targets[0], tuple) and (len(keys) > 1 or are_independent(targets)):
            return LabelCodes.found_in(targets, None, keys)
        classes = model.logits(copied(first.batch), prepared=True).size // len(first.groups)
        return LabelCodes(self.settings.classes or range(max(2, classes)))

    @property
    def _can_memorise(self) -> bool:
        return bool(self._safe_rows > max(self._known_rows, self._distinct_sizes[0].sum()))

    @property
    def _distinct_sizes(self) -> np.ndarray:
        """The cells' sizes without repeats, of which an endless stream has many within one epoch."""
        rows = self._sizes[0].sum()
        if self._known_rows or self._distinct_rows >= rows:
            return self._sizes
        return self._sizes * (self._distinct_rows / rows)

    def before_step(self, parts: Sequence[Rows | int]) -> None:
        """Set the weights of a step's batches, one from each loader. A number is of rows that have no group."""
        assert self.labels and self._hook
        outputs = np.arange(len(self.labels.outputs))
        weights = []
        for part in parts:
            if isinstance(part, int):
                weights.append(np.ones((part, len(outputs))))
                continue
            labels = self.labels.of(part.targets)
            cells = outputs, labels, self._groups.of(part.groups)[:, None]
            is_held = part.lots[:, None] < self._held_shares[cells]
            weights.append(np.where(is_held, 0, self._weights[cells]))
            logits = None
            if (self.step + self.epoch) % self._scored_every == 0:
                logits = self.labels.split(self._model.logits(copied(part.batch), prepared=True), len(labels))
            self._seen.append(_Seen(labels, part.groups, part.lots, is_held, logits))
        self._hook.apply(np.concatenate(weights))

    def check_step(self, rows: int) -> None:
        """Refuse a step that has trained without weighting so many rows."""
        assert self._hook
        self._hook.check_taken(rows)

    def advance(self) -> None:
        """Count one step as done, and update if that is due."""
        assert self._hook
        self._hook.apply(None)
        self.step += 1
        if self.step >= self._next_update:
            self._update()

    def end_epoch(self, is_whole: bool) -> None:
        """Use the last batches, and refuse cells that cannot be compared. ``is_whole`` says that no row was skipped."""
        self._update()
        for output in range(len(self._sizes)):
            layout = self._layout(output)
            if self.epoch == 0 or not layout.can_trade(self.settings.criterion):
                layout.check(self.settings.criterion)
        if is_whole and self.holds_back and self.settings.check:
            self._recognition.end_pass()
        self._counts = np.zeros_like(self._counts)
        self.epoch += 1

    def _update(self) -> None:
        seen = [batch for of_process in self.processes.gather(self._seen) for batch in of_process]
        batches = max(1, len(self._seen))
        self._seen = []
        if not seen:
            return
        self._add_groups([group for batch in seen for group in batch.groups])
        labels = np.concatenate([batch.labels for batch in seen])
        groups = np.concatenate([self._groups.of(batch.groups) for batch in seen])
        added = [self._layout(output).count(codes, groups) for output, codes in enumerate(labels.T)]
        self._counts = self._counts + added
        self._sizes = np.maximum(self._sizes, self._counts)
        lots = np.concatenate([batch.lots for batch in seen])
        if not self._known_rows:
            self._sketch.add(lots)
            self._distinct_rows = max(self._distinct_rows, self._sketch.estimate)
        if self.holds_back:
            self._recognition.add(lots)
            self.holds_back = self._can_memorise and not self._recognition.has_few_kinds
        self._steer([batch for batch in seen if batch.logits is not None], math.ceil(len(lots) / batches))
        self._tabulate()

    def _add_groups(self, spelled: list[Any]) -> None:
        new = [group for group in dict.fromkeys(spelled) if group is not None and self._groups[group] < 0]
        if new and (added := outside(read_groups("groups", new, len(new)), self.group_names)):
            names = [*self.group_names, *added]
            check_groups(names, max(_ROWS_OF_A_STREAM, self._sizes[0].sum()))
            earlier_places = np.arange(len(names))
            earlier_places[len(self.group_names) :] = -1
            self._regroup(names, earlier_places)

    def _regroup(self, names: list[Any], places: np.ndarray) -> None:
        self._groups = Codes(names)
        self._counts = regrouped(self._counts, places)
        self._sizes = regrouped(self._sizes, places)
        for output, name in enumerate(self.labels.outputs if self.labels else ()):
            if name in self.controllers:
                self.controllers[name].regroup(places)
                self.controllers[name].rule = self.settings.rule_for(self._layout(output))

    def _layout(self, output: int) -> CellLayout:
        assert self.labels
        return CellLayout(self.labels.names, self.group_names, self._sizes[output], self._positive)

    def _steer(self, scored: list[_Seen], rows_per_step: int) -> None:
        """Update each output's controller, and plan the next update."""
        assert self.labels
        if self._validation and not self._held_out and self._can_memorise:
            self._held_out = self._validation()
        for output, name in enumerate(self.labels.outputs):
            layout = self._layout(output)
            if not (scored and layout.can_trade(self.settings.criterion)):
                continue
            rule = self.settings.rule_for(layout)
            if name not in self.controllers:
                self.controllers[name] = Controller(self._output_settings[output], rule, _SOURCE)
            self.controllers[name].rule = rule
            self._measure(self.controllers[name], output, scored)
        # Few rows of a batch are held back, so more batches are scored where those steer.
        distrust = 0.0
        if self.holds_back:
            distrust = max((controller.distrust for controller in self.controllers.values()), default=0)
        by_rows = min(self._sizes[0].sum() / _ROWS_TO_SCORE_ALL, _STEPS_PER_UPDATE)
        self._scored_every = max(1, round(by_rows * (1 - distrust)))
        steps = self._scored_every * math.ceil(MEASURED_ROWS / rows_per_step)
        self._next_update = self.step + max(_STEPS_PER_UPDATE, steps)

    def _measure(self, controller: Controller, output: int, batches: list[_Seen]) -> None:
        layout = controller.layout
        groups = np.concatenate([self._groups.of(batch.groups) for batch in batches])
        labels = np.concatenate([batch.labels[:, output] for batch in batches])
        logits = np.concatenate([batch.logits[output] for batch in batches if batch.logits])
        all_rows = Scored(logits, labels, groups)
        scored = all_rows.where(all_rows.has_cell)
        decisions = scored.decide(layout, controller.settings, Processes())
        sums = sum_cells(layout, *scored, decisions)
        is_held_out = False
        if self.holds_back:
            is_held = np.concatenate([batch.is_held[:, output] for batch in batches])[all_rows.has_cell]
            held = sum_cells(layout, scored.logits, scored.labels, np.where(is_held, scored.groups, -1), decisions)
            controller.held_sizes = self._distinct_sizes[output] * held_shares(self._distinct_sizes[output])
            controller.compare(training=sums - held, held_out=held)
            is_held_out = controller.is_held_out_turn(0)
            sums = held if is_held_out else sums
        elif self._held_out and self._can_memorise:
            controller.held_sizes = self._held_out.sizes(layout, output, self.processes)
            controller.compare(training=sums)
            is_held_out = controller.is_held_out_turn(LEAST_TURNS)
            if is_held_out:
                sums = self._held_out.measure(controller, output, self.processes)
                controller.compare(held_out=sums)
        else:
            controller.trust()
        controller.update(sums, self.epoch, held_out=is_held_out)

    def _tabulate(self) -> None:
        """Work out each cell's weight and held share. The last label and group stand for those that are not known."""
        assert self.labels
        padding = [(0, 0), (0, 1), (0, 1)]
        shares = np.pad(held_shares(self._distinct_sizes), padding)
        if not self.holds_back:
            shares[:] = 0
        elif not self.group_names:
            shares[:] = held_shares(np.zeros(1))
        self._held_shares = shares
        self._weights = 1 / (1 - shares)
        for output, name in enumerate(self.labels.outputs):
            if controller := self.controllers.get(name):
                self._weights[output, :-1, :-1] *= controller.layout.weights(controller.shares)

    @property
    def shares(self) -> dict[tuple[Any, Any], float]:
        """The share of a batch's weight that each (label, group) has. One of several labels is (its name, value)."""
        return {
            ((name, label) if name else label, group): share
            for name, controller in self.controllers.items()
            for (label, group), share in controller.layout.named(controller.shares).items()
        }

    def figures(self) -> dict[str, dict[str, float]]:
        """Return each output's figures. One that has no two groups yet has no gap."""
        outputs = self.labels.outputs if self.labels else []
        figures = {
            name: controller.figures(controller.layout.named(controller.shares))
            for name, controller in self.controllers.items()
        }
        return {key_of(name): figures.get(name, {}) for name in outputs}

    def measure_last(self) -> dict[str, Measurement | None]:
        return {name: controller.recent for name, controller in self.controllers.items()}

    def state_dict(self) -> dict[str, Any]:
        if self.labels is None:
            return {}
        is_named = self._sizes.sum(1).max(0, initial=0) >= LEAST_SHOWN
        return {
            "format_version": FORMAT_VERSION,
            "source": _SOURCE,
            "labels": self.labels.names,
            "outputs": self.labels.outputs,
            "groups": [name if named else None for name, named in zip(self.group_names, is_named, strict=True)],
            "counts": torch.tensor(self._counts),
            "sizes": torch.tensor(self._sizes),
            "controllers": {name: controller.state_dict() for name, controller in self.controllers.items()},
            "holds_back": self.holds_back,
            "distinct_rows": self._distinct_rows,
            "epoch": self.epoch,
            "step": self.step,
            "scored_every": self._scored_every,
            "next_update": self._next_update,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["source"] != _SOURCE:
            raise other_run("source", saved["source"], _SOURCE)
        self.labels = LabelCodes(saved["labels"], saved["outputs"])
        self._positive = self.settings.positive_among(self.labels.names)
        names = [tuple(name) if isinstance(name, list) else name for name in saved["groups"]]
        self._groups = Codes(names)
        self._counts = saved["counts"].cpu().numpy()
        self._sizes = saved["sizes"].cpu().numpy()
        self.controllers = {}
        settings = self.settings.of_outputs(len(self.labels.outputs))
        for name, state in saved["controllers"].items():
            output = self.labels.outputs.index(name)
            self.controllers[name] = Controller(settings[output], self.settings.rule_for(self._layout(output)), _SOURCE)
            self.controllers[name].load_state_dict(state)
        # A group that was too small to be named starts anew.
        places = np.flatnonzero([name is not None for name in names])
        self._regroup([names[place] for place in places], places)
        self.holds_back = saved["holds_back"]
        self._distinct_rows = saved["distinct_rows"]
        self.epoch = saved["epoch"]
        self.step = saved["step"]
        self._scored_every = saved["scored_every"]
        self._next_update = saved["next_update"]
        self._seen = []
        self._recognition = Recognition(is_aligned=not self._counts.any())
        self._sketch = DistinctRows()
        if self._hook:
            self._tabulate()
