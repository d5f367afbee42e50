"""The gaps on validation rows."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import DivergedError, InputError, WarnOnce, check_aligned, quoted
from lightning_fairmeta.fairbatch import batch_labels, coding
from lightning_fairmeta.fairbatch.batch_labels import BatchLabels, Candidates
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.columns import from_dataset
from lightning_fairmeta.fairbatch.loaders import SideLoader
from lightning_fairmeta.fairbatch.logits import Model, by_class
from lightning_fairmeta.fairbatch.measurement import GAP_OF, ROWS, Measurement, decide, sum_cells
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes


class _ValidationRows:
    """A validation loader's rows with their groups, and their labels unless those come from its batches."""

    def __init__(self, loader: Any, groups: Any, targets: Any) -> None:
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None or not hasattr(loader.dataset, "__len__"):
            raise InputError(
                "val_groups needs a validation DataLoader with a batch_size over a map-style data set, so that each "
                "row can be given its group. For other loaders, log the metric classes in validation_step."
            )
        data: Any = loader.dataset
        groups = from_dataset("val_groups", groups, data)
        targets = from_dataset("val_targets", targets, data)
        check_aligned(val_targets=targets, **coding.group_columns("val_groups", groups))
        self.groups = coding.read_groups("val_groups", groups, len(data))
        coding.check_length("val_groups", self.groups, len(data), "validation")
        self.targets = None
        if targets is not None:
            self.targets = coding.read_labels("val_targets", targets)
            coding.check_length("val_targets", self.targets, len(data), "validation")
        self.loader: Any = loader
        self.side_loader = SideLoader(loader, loader.num_workers)
        with torch.random.fork_rng(devices=[]):
            rows = next(iter(loader.batch_sampler))
            batch, backward = self.side_loader.load(iter([rows, rows[::-1]]))
        if batch_labels.reorders(batch, backward, len(rows)):
            raise InputError(f"The validation loader's {batch_labels.REORDERED}")


class Validator:
    """Measures the model on the rows of a Trainer's first validation loader.

    Attributes:
        training: The cells of training, once there is a fit.
        batch_labels: Where the training batches hold their labels.
        latest: What the last validation of a fit showed.
    """

    def __init__(self, settings: Settings, groups: Any, targets: Any, training_targets: Any) -> None:
        self._settings = settings
        self._groups = groups
        # A name serves any data set. A function may well return the training labels whatever it is given.
        is_name = isinstance(training_targets, str | int)
        self._targets = training_targets if targets is None and is_name else targets
        self._training_targets = None if is_name or callable(training_targets) else training_targets
        self._warn_once = WarnOnce()
        self._rows: _ValidationRows | None = None
        self.training: CellLayout | None = None
        self.batch_labels: BatchLabels | None = None
        self.latest: Measurement | None = None

    def release(self) -> None:
        """Hold on to no loader, and forget the last validation."""
        self._rows = None
        self.latest = None

    def validate(self, trainer: Any, model: Model) -> dict[str, float]:
        """Return the figures to log. A sanity check has none, and only reads the rows."""
        loader = _lightning.evaluation_loaders(trainer)[0]
        if self._rows is None or self._rows.loader is not loader:
            self._rows = _ValidationRows(loader, self._groups, self._targets)
        if trainer.sanity_checking:
            return {}
        measured, accuracy = self._measure(self._rows, model, trainer.num_val_batches[0], Processes.of(trainer))
        self.latest = measured
        figures = measured.figures() | {"accuracy": accuracy}
        if measured.layout.positive is not None:
            figures["impact_ratio"] = measured.impact_ratio()
        # A gap that leaves a group out could pass for a small one.
        for criterion, name in GAP_OF.items():
            if name in figures and self._unjudged_groups(measured.layout, criterion):
                figures[name] = np.nan
        if "impact_ratio" in figures and np.isnan(figures["parity_gap"]):
            figures["impact_ratio"] = np.nan
        unjudged = self._unjudged_groups(measured.layout, self._settings.criterion)
        if unjudged:
            self._warn_once(
                f"The validation gap is NaN and fair_accuracy is never positive, since {quoted(unjudged)} lack the "
                "rows that it compares. Add such validation rows, or merge groups."
            )
        gap = measured.gap(self._settings.criterion)
        if np.isnan(gap) or measured.is_nearly_constant():
            figures["fair_accuracy"] = -1.0
        else:
            figures["fair_accuracy"] = accuracy if gap <= self._settings.bound and not unjudged else -min(gap, 1)
        return figures

    def _measure(
        self, data: _ValidationRows, model: Model, most_batches: float, processes: Processes
    ) -> tuple[Measurement, float]:
        """Return the measurement of the loader's first batches, and an accuracy that counts rows without a group."""
        outputs = []
        candidates = []
        with torch.random.fork_rng(devices=[]):
            batches = list(
                itertools.islice(data.loader.batch_sampler, None if most_batches == np.inf else int(most_batches))
            )
            for asked, batch in zip(batches, data.side_loader.load(iter(batches)), strict=True):
                candidates.append(batch_labels.candidates(batch, len(asked)))
                outputs.append((model.logits(batch), len(asked)))
        rows = np.concatenate(batches).astype(int)
        targets = None if data.targets is None else [data.targets[row] for row in rows]
        found = batch_labels.joined(candidates)
        label_names, labels = self._code_labels(targets, found, processes)
        self._check_order(found, labels, [data.groups[row] for row in rows], len(label_names))
        logits = np.concatenate([by_class(output, size, len(label_names)) for output, size in outputs])

        kept = _first_occurrences(rows, Processes() if self._settings.federated else processes)
        labels = labels[kept]
        logits = logits[kept]
        spelled = [data.groups[row] for row in rows[kept]]
        group_names = coding.distinct(coding.spellings(spelled, processes))
        if not group_names:
            raise InputError("val_groups gives no validation row a group.")
        positive = coding.find_positive(self._settings.positive, label_names)
        layout = CellLayout(label_names, group_names, np.zeros((len(label_names), len(group_names)), int), positive)
        sums = processes.add(sum_cells(layout, logits, labels, coding.places(spelled, group_names)))
        counts = [len(labels), np.count_nonzero(decide(logits) == labels), np.count_nonzero(np.isnan(logits))]
        total, right, undefined = processes.add(np.array(counts))
        if undefined or not np.isfinite(sums).all():
            raise DivergedError("FairBatch measured validation logits that are not finite. Look for NaN in the data.")
        return Measurement(replace(layout, sizes=sums[ROWS].astype(int)), sums), float(right / total)

    def _code_labels(
        self, targets: list[Any] | None, candidates: Candidates, processes: Processes
    ) -> tuple[list[Any], np.ndarray]:
        """Return the labels of training or else those that occur, and each row's place among them."""
        names = self._training_labels()
        if targets is None:
            targets = self._labels_in_batches(candidates, names or self._settings.classes or [])
        if names is None:
            names = coding.ordered_labels(coding.spellings(targets, processes), self._settings.classes)
        labels = coding.places(targets, names)
        if (labels < 0).any():
            unseen = {targets[row] for row in np.flatnonzero(labels < 0)}
            raise InputError(f"The validation rows have the labels {quoted(unseen)}, but training has {quoted(names)}.")
        return names, labels

    def _check_order(self, found: Candidates, labels: np.ndarray, groups: list[Any], classes: int) -> None:
        codes = coding.places(groups, coding.distinct(groups))
        if self._settings.check and batch_labels.contradict(found, labels.tolist(), codes.tolist(), classes):
            raise InputError(
                "The validation labels that FairBatch has read do not agree with those in the loader's batches, so "
                "val_groups is probably not in the data set's order either. Give both as the data set returns its "
                "rows. If the batches hold other labels on purpose, give check=False."
            )

    def _training_labels(self) -> list[Any] | None:
        if self.training is not None:
            return self.training.labels
        if self._training_targets is None:
            return None
        rows = coding.TrainingRows.read(self._training_targets, [None] * len(self._training_targets))
        return coding.ordered_labels(rows.targets, self._settings.classes or rows.order)

    def _labels_in_batches(self, candidates: Candidates, names: Any) -> list[Any]:
        """Return the labels from where training found them, or else from their usual place."""
        places = [self.batch_labels.place] if self.batch_labels else batch_labels.USUAL_PLACES
        found = [candidates[place] for place in places if place in candidates]
        if not found:
            raise InputError(
                "FairBatch does not know where the validation batches hold their labels. Give val_targets=."
            )
        # A value is the label itself, or its place.
        meanings = dict(enumerate(names)) | {name: name for name in names}
        if self.batch_labels:
            meanings |= {value: names[label] for value, label in self.batch_labels.classes.items()}
        return [meanings.get(value, value) for value in found[0]]

    def _unjudged_groups(self, layout: CellLayout, criterion: str) -> list[Any]:
        """Return the groups, of training too, that lack the validation rows which a criterion compares."""
        present: Any = layout.sizes > 0
        if criterion == "equal_opportunity":
            judged = present[layout.positive]
        elif criterion == "equalized_odds":
            judged = present[present.any(1)].all(0)
        else:
            judged = present.any(0)
        groups = [*self.training.groups, *layout.groups] if self.training else layout.groups
        return coding.outside(groups, list(itertools.compress(layout.groups, judged)))


def _first_occurrences(rows: np.ndarray, processes: Processes) -> np.ndarray:
    """Return the places of those rows that no earlier place or process has, since Lightning pads with repeats."""
    of_each = processes.gather(rows)
    _, firsts = np.unique(np.concatenate(of_each), return_index=True)
    firsts -= sum(map(len, of_each[: processes.rank]))
    return firsts[(firsts >= 0) & (firsts < len(rows))]
