"""The gaps on validation and test rows, and the half of the validation rows that may steer."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_fairmeta.errors import DivergedError, InputError, WarnOnce, check_aligned, quoted
from lightning_fairmeta.fairbatch import coding, label_check
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.coding import Codes, LabelCodes
from lightning_fairmeta.fairbatch.controller import key_of
from lightning_fairmeta.fairbatch.decisions import Scored
from lightning_fairmeta.fairbatch.held_out import HeldOutRows, draws
from lightning_fairmeta.fairbatch.label_check import BatchLabels
from lightning_fairmeta.fairbatch.loaders import SideLoader, is_indexed, with_batches
from lightning_fairmeta.fairbatch.logits import Model
from lightning_fairmeta.fairbatch.measurement import GAP_OF, Measurement, sum_cells
from lightning_fairmeta.fairbatch.readers import IndexReader, KeyReader, Probe, Rows, holds, keys_of
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.features.dataset_columns import from_dataset, has_columns
from lightning_fairmeta.processes import Processes

_STEERING_SHARE = 0.5


class EvaluationRows:
    """A validation or test loader's rows, read by their indices where the data set has their columns.

    Attributes:
        checksum: Tells these rows from others, as far as their labels and groups do. A stream's is 0.
    """

    def __init__(self, loader: Any, targets: Any, groups: Any) -> None:
        self.loader = loader
        self.reader: KeyReader | IndexReader = KeyReader(targets, groups, "val_")
        self.side_loader = None
        self.checksum = 0
        if not is_indexed(loader):
            return
        probe = Probe(loader)
        data = loader.dataset
        in_batch = holds(probe.batch, groups) and (targets is None or holds(probe.batch, targets))
        if not probe.keeps_order:
            if not in_batch:
                raise InputError(f"The validation loader's {label_check.REORDERED}")
            return
        self.side_loader = SideLoader(loader, loader.num_workers)
        if in_batch and not has_columns(data, keys_of(groups) + keys_of(targets)):
            return
        groups = from_dataset("val_groups", groups, data)
        targets = from_dataset("val_targets", targets, data)
        check_aligned(val_targets=targets, **coding.group_columns("val_groups", groups))
        groups = coding.read_groups("val_groups", groups, len(data))
        coding.check_length("val_groups", groups, len(data), "validation")
        if targets is not None:
            targets = coding.read_labels("val_targets", targets)
            coding.check_length("val_targets", targets, len(data), "validation")
        self.reader = IndexReader(targets or [], groups)
        self.checksum = self.reader.checksums()[1]

    def batches(self, most: float = np.inf) -> Iterator[tuple[Any, Any]]:
        """Yield the first batches of one pass, each with its rows' indices or None."""
        stop = None if most == np.inf else int(most)
        if self.side_loader:
            return self.side_loader.with_rows(map(list, itertools.islice(self.loader.batch_sampler, stop)))
        loader = self.loader
        if isinstance(loader, DataLoader):
            loader = with_batches(loader, loader.batch_sampler, generator=torch.Generator().manual_seed(0))
        return ((batch, None) for batch in itertools.islice(loader, stop))


class Validator:
    """Measures a model on the rows of a loader.

    Attributes:
        labels: The labels of training, once there is a fit.
        training_groups: The groups of training, likewise.
        batch_labels: Where the training batches hold their labels.
        steered: The checksum of the rows of which half have steered, and are therefore not measured.
        latest: What the last validation of a fit showed, for each output.
    """

    def __init__(self, settings: Settings, groups: Any, targets: Any, training_targets: Any) -> None:
        self._settings = settings
        self._groups = groups
        # A name serves any data set. A function may well return the training labels whatever it is given.
        are_names = _are_names(training_targets)
        self._targets = training_targets if targets is None and are_names else targets
        self._training_targets = None if are_names or callable(training_targets) else training_targets
        self._warn_once = WarnOnce()
        self._rows: EvaluationRows | None = None
        self.labels: LabelCodes | None = None
        self.training_groups: list[Any] = []
        self.batch_labels: BatchLabels | None = None
        self.steered: int | None = None
        self.latest: dict[str, Measurement] = {}

    def release(self) -> None:
        """Hold on to no loader, and forget the last validation."""
        self._rows = None
        self.latest = {}

    def rows_of(self, loader: Any) -> EvaluationRows:
        """Read a loader's columns, or refuse them."""
        if self._rows is None or self._rows.loader is not loader:
            self._rows = EvaluationRows(loader, self._targets, self._groups)
        return self._rows

    def can_read(self, loader: Any) -> bool:
        """Say whether a test loader has the columns. Values are of other rows, and a function may return those."""
        if not (_are_names(self._groups) and (self._targets is None or _are_names(self._targets))):
            return False
        keys = keys_of(self._groups) + keys_of(self._targets)
        if is_indexed(loader) and has_columns(loader.dataset, keys):
            return True
        with torch.random.fork_rng(devices=[]):
            batch = next(iter(loader), None)
        return all(holds(batch, key) for key in keys)

    def _read(self, data: EvaluationRows, batch: Any, indices: Any) -> Rows:
        """Read a batch. Labels that were not given are where training found them, or else at their usual place."""
        rows = data.reader.read(batch, indices)
        if rows.targets:
            return rows
        candidates = label_check.candidates(batch, len(rows.groups))
        places = [self.batch_labels.place] if self.batch_labels else label_check.USUAL_PLACES
        found = [candidates[place] for place in places if place in candidates]
        if not found:
            raise InputError(
                "FairBatch does not know where the validation batches hold their labels. Give val_targets=."
            )
        # A value is the label itself, or its place.
        names = self.labels.names if self.labels else self._settings.classes or []
        meanings = dict(enumerate(names)) | {name: name for name in names}
        if self.batch_labels:
            meanings |= {value: names[label] for value, label in self.batch_labels.classes.items()}
        return rows._replace(targets=[meanings.get(value, value) for value in found[0]])

    def steering_rows(self, loader: Any, most_batches: float, model: Model, processes: Processes) -> HeldOutRows:
        """Set half of a validation loader's rows apart, to steer by them."""
        assert self.labels
        data = EvaluationRows(loader, self._targets, self._groups)
        self.steered = data.checksum

        def read(batches: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Rows, Any]]:
            for batch, indices in batches:
                rows = self._read(data, batch, indices)
                steers = rows.lots < _STEERING_SHARE
                groups = [group if is_used else None for group, is_used in zip(rows.groups, steers, strict=True)]
                yield rows._replace(groups=groups), indices

        found: list[tuple[int, Any, Any]] = []
        with torch.random.fork_rng(devices=[]):
            for rows, indices in read(data.batches(np.inf if data.side_loader else most_batches)):
                size = len(rows.groups)
                found += zip(indices or [0] * size, rows.targets, rows.groups, strict=True)
        found = sorted((row for row in found if row[2] is not None), key=lambda row: row[0])
        if not found:
            raise InputError("val_groups gives no validation row a group.")
        indices, targets, groups = map(list, zip(*found, strict=True))
        size = (loader.batch_size or max(map(len, loader.batch_sampler))) if data.side_loader else 0

        def load(chances: np.ndarray, first: int) -> Iterator[Rows]:
            if data.side_loader:
                batches = data.side_loader.with_rows(draws(np.array(indices), chances, size, processes.rank, first))
            else:
                batches = itertools.chain.from_iterable(data.batches(most_batches) for _ in itertools.count())
            return (rows for rows, _ in read(batches))

        owners = processes if self._settings.federated else Processes()
        return HeldOutRows(targets, groups, load, model, self.labels, owners)

    def validate(
        self, loader: Any, most_batches: float, model: Model, processes: Processes, is_test: bool = False
    ) -> dict[str, dict[str, float]]:
        """Return each output's figures on a loader's first batches."""
        data = self.rows_of(loader)
        self.labels = self.labels or self._given_labels()
        passed = []
        with torch.random.fork_rng(devices=[]):
            for batch, indices in data.batches(most_batches):
                rows = self._read(data, batch, indices)
                candidates = label_check.candidates(batch, len(rows.groups))
                passed.append((rows._replace(batch=None), indices, candidates, model.logits(batch)))
        if not passed:
            raise InputError("The validation loader gave FairBatch no rows. Give one that can be gone through twice.")
        batches, indices, candidates, outputs = zip(*passed, strict=True)
        targets = [target for rows in batches for target in rows.targets]
        spelled = coding.read_groups("val_groups", [group for rows in batches for group in rows.groups], len(targets))
        labels = self.labels or LabelCodes.found_in(
            coding.spellings(targets, processes), self._settings.classes, keys_of(self._targets)
        )
        names = coding.distinct(coding.spellings(spelled, processes))
        if not names:
            raise InputError("val_groups gives no validation row a group.")
        codes = labels.of(targets)
        groups = Codes(names).of(spelled)
        if self._settings.check and isinstance(data.reader, IndexReader):
            _check_order(label_check.joined(candidates), codes, groups, len(labels.names))

        kept = np.ones(len(targets), dtype=bool)
        if data.side_loader:
            kept = _are_first(np.concatenate(indices), Processes() if self._settings.federated else processes)
        if self.steered == data.checksum and (data.checksum or not is_test):
            kept &= np.concatenate([rows.lots for rows in batches]) >= _STEERING_SHARE
        split = [labels.split(logits, len(rows.groups)) for logits, rows in zip(outputs, batches, strict=True)]
        empty = np.zeros((len(labels.names), len(names)), int)
        layout = CellLayout(labels.names, names, empty, self._settings.positive_among(labels.names))
        figures = {}
        for output, settings in enumerate(self._settings.of_outputs(len(labels.outputs))):
            logits = np.concatenate([parts[output] for parts in split])
            scored = Scored(logits, codes[:, output], groups).where(kept & (codes[:, output] >= 0))
            measured, accuracy = _measure(scored, layout, settings, processes)
            self.latest[labels.outputs[output]] = measured
            figures[key_of(labels.outputs[output])] = self._figures(measured, accuracy)
        return figures

    def _given_labels(self) -> LabelCodes | None:
        if self._training_targets is None:
            return None
        rows = coding.TrainingRows.read(self._training_targets, [None] * len(self._training_targets))
        return LabelCodes.found_in(rows.targets, self._settings.classes or rows.order)

    def _figures(self, measured: Measurement, accuracy: float) -> dict[str, float]:
        settings = self._settings
        figures = settings.figures(measured) | {"accuracy": accuracy}
        # A gap that leaves a group out could pass for a small one.
        for criterion, name in GAP_OF.items():
            if name in figures and self._unjudged_groups(measured.layout, criterion):
                figures[name] = np.nan
        if measured.layout.positive is not None:
            figures["impact_ratio"] = np.nan if np.isnan(figures["parity_gap"]) else measured.impact_ratio()
        unjudged = self._unjudged_groups(measured.layout, settings.criterion)
        if unjudged:
            self._warn_once(
                f"The validation gap is NaN and fair_accuracy is never positive, since the groups {quoted(unjudged)} "
                "lack the rows that it compares. Add such validation rows, or merge groups."
            )
        gap = measured.gap(settings.criterion)
        if np.isnan(gap) or settings.is_trivial(measured):
            figures["fair_accuracy"] = -1.0
        elif gap <= settings.bound and not unjudged:
            figures["fair_accuracy"] = accuracy
        else:
            figures["fair_accuracy"] = -min(gap, 1)
        return figures

    def _unjudged_groups(self, layout: CellLayout, criterion: str) -> list[Any]:
        """Return the groups, of training too, that lack the validation rows which a criterion compares."""
        present: Any = layout.sizes > 0
        if criterion == "equal_opportunity":
            judged = present[layout.positive]
        elif criterion == "equalized_odds":
            judged = present[present.any(1)].all(0)
        else:
            judged = present.any(0)
        groups = [*self.training_groups, *layout.groups]
        return coding.outside(groups, list(itertools.compress(layout.groups, judged)))


def _are_names(given: Any) -> bool:
    """Say whether an argument names columns. A few rows' labels in words would repeat."""
    keys = keys_of(given)
    return 0 < len(keys) == len(set(keys))


def _measure(scored: Scored, layout: CellLayout, settings: Settings, processes: Processes) -> tuple[Measurement, float]:
    """Return the measurement of all processes' rows, and an accuracy that counts those without a group."""
    layout = replace(layout, sizes=processes.add(layout.count(scored.labels, scored.groups)))
    decisions = scored.decide(layout, settings, processes)
    sums = processes.add(sum_cells(layout, *scored, decisions))
    counts = [len(decisions), np.count_nonzero(decisions == scored.labels), np.count_nonzero(np.isnan(scored.logits))]
    total, right, undefined = processes.add(np.array(counts))
    if undefined or not np.isfinite(sums).all():
        raise DivergedError("FairBatch measured validation logits that are not finite. Look for NaN in the data.")
    return Measurement(layout, sums), float(right / max(total, 1))


def _check_order(found: label_check.Candidates, labels: np.ndarray, groups: np.ndarray, classes: int) -> None:
    if label_check.contradict(found, labels, groups, classes):
        raise InputError(
            "The validation labels that FairBatch has read do not agree with those in the loader's batches, so "
            "val_groups is probably not in the data set's order either. Give both as the data set returns its "
            "rows. If the batches hold other labels on purpose, give check=False."
        )


def _are_first(rows: np.ndarray, processes: Processes) -> np.ndarray:
    """Say which rows no earlier place or process has, since Lightning pads with repeats."""
    of_each = processes.gather(rows)
    _, firsts = np.unique(np.concatenate(of_each), return_index=True)
    start = sum(map(len, of_each[: processes.rank]))
    return np.isin(start + np.arange(len(rows)), firsts)
