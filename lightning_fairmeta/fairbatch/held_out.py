"""The gaps on validation rows."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_fairmeta.errors import DivergedError, InputError, check_aligned, quoted
from lightning_fairmeta.fairbatch import measuring
from lightning_fairmeta.fairbatch.calling import LABEL_KEYS, Model
from lightning_fairmeta.fairbatch.cells import CellLayout, codes, find_positive, ordered_labels
from lightning_fairmeta.fairbatch.columns import check_length, from_dataset, read_groups, read_labels
from lightning_fairmeta.fairbatch.loaders import SideLoader
from lightning_fairmeta.fairbatch.measuring import FAVOURED, GAP_OF, RIGHT
from lightning_fairmeta.fairbatch.scoring import (
    REORDERED,
    BatchLabels,
    by_class,
    contradict,
    joined,
    label_columns,
    reorders,
)
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes


@dataclass(frozen=True)
class Validation:
    """What one pass over the validation rows showed. ``accuracy`` includes the rows without a group."""

    sums: np.ndarray
    layout: CellLayout
    accuracy: float

    def figures(self, settings: Settings, all_judged: bool) -> dict[str, float]:
        figures = measuring.gaps(self.sums, self.layout) | {"accuracy": self.accuracy}
        if self.layout.positive is not None:
            rates = measuring.group_means(self.sums, FAVOURED, self.layout)
            figures["impact_ratio"] = float(rates.min() / rates.max()) if rates.any() and len(rates) > 1 else np.nan
            figures["positive_rate"] = measuring.overall_mean(self.sums, FAVOURED, self.layout)
        gap = figures[GAP_OF[settings.criterion]]
        if np.isnan(gap) or measuring.is_nearly_constant(self.sums, self.layout):
            return figures | {"fair_accuracy": -1.0}
        return figures | {"fair_accuracy": self.accuracy if gap <= settings.bound and all_judged else -min(gap, 1)}

    def unjudged(self, criterion: str, groups: list[Any]) -> list[Any]:
        """Name those of some groups that lack the rows which the criterion compares."""
        present: Any = self.layout.sizes > 0
        if criterion == "equal_opportunity":
            present = present[[self.layout.positive]]
        judged = present[present.any(1)].all(0) if criterion == "equalized_odds" else present.any(0)
        compared = {group for group, there in zip(self.layout.groups, judged, strict=True) if there}
        return [group for group in dict.fromkeys([*groups, *self.layout.groups]) if group not in compared]


class HeldOut:
    """A validation loader's rows with their groups, and their labels unless those come from its batches."""

    def __init__(self, loader: Any, groups: Any, targets: Any) -> None:
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None or not hasattr(loader.dataset, "__len__"):
            raise InputError(
                "val_groups needs a validation DataLoader with a batch_size over a map-style data set, so that each "
                "row can be given its group. For other loaders, log the metric classes in validation_step."
            )
        data: Any = loader.dataset
        self.loader, self._side = loader, SideLoader(loader, loader.num_workers)
        groups, targets = (from_dataset(*pair, data) for pair in (("val_groups", groups), ("val_targets", targets)))
        check_aligned(val_targets=targets, val_groups=groups)
        self._groups = read_groups("val_groups", groups, len(data))
        self._targets = None if targets is None else read_labels("val_targets", targets)
        for name, values in (("val_groups", self._groups), ("val_targets", self._targets or self._groups)):
            check_length(name, values, len(data), "validation")
        with torch.random.fork_rng(devices=[]):
            rows = next(iter(loader.batch_sampler))
            batch, backward = self._side.load(iter([rows, rows[::-1]]))
        if reorders(batch, backward, len(rows)):
            raise InputError(f"The validation loader's {REORDERED}")

    def measure(
        self,
        model: Model,
        most: float,
        settings: Settings,
        labels: list[Any] | None,
        found: BatchLabels | None,
        processes: Processes,
    ) -> Validation:
        """Score the rows of the loader's first batches. Without ``labels`` from a fit, they are those that occur."""
        with torch.random.fork_rng(devices=[]):
            batches = list(itertools.islice(self.loader.batch_sampler or (), None if most == np.inf else int(most)))
            loaded = zip(batches, self._side.load(iter(batches)), strict=True)
            scored = [(label_columns(batch, len(rows)), model.logits(batch)) for rows, batch in loaded]
        rows, columns = np.concatenate(batches).astype(int), joined([columns for columns, _ in scored])
        named = [self._targets[row] for row in rows] if self._targets else _in_batches(columns, labels, found, settings)
        own = set(named)
        labels = labels or ordered_labels(set().union(*processes.gather(own)), settings.classes)
        if unseen := own - set(labels):
            raise InputError(
                f"The validation rows have the labels {quoted(unseen)}, but training has {quoted(labels)}."
            )
        if contradict(columns, (targets := codes(named, labels)).tolist(), labels):
            raise InputError(
                "The validation labels that FairBatch has read do not agree with those in the loader's batches, so "
                "val_groups is probably not in the data set's order either. Give both as the data set returns its rows."
            )
        pairs = zip(batches, scored, strict=True)
        logits = np.concatenate([by_class(logits, len(own), len(labels)) for own, (_, logits) in pairs])
        # Lightning pads the processes' shares with repeats, which count once.
        together = [rows] if settings.federated else processes.gather(rows)
        before = sum(map(len, together[: 0 if settings.federated else processes.rank]))
        firsts = np.unique(np.concatenate(together), return_index=True)[1] - before
        kept = firsts[(firsts >= 0) & (firsts < len(rows))]
        return self._validation(rows[kept], targets[kept], logits[kept], labels, settings, processes)

    def _validation(
        self,
        rows: np.ndarray,
        targets: np.ndarray,
        logits: np.ndarray,
        labels: list[Any],
        settings: Settings,
        processes: Processes,
    ) -> Validation:
        groups = [self._groups[row] for row in rows]
        each = processes.gather(list(dict.fromkeys(groups)))
        if not (names := [group for group in dict.fromkeys(itertools.chain(*each)) if group is not None]):
            raise InputError("val_groups gives no validation row a group.")
        # The rows without a group are one more, for the accuracy.
        shape = len(labels), len(names) + 1
        layout = CellLayout(labels, [*names, None], np.ones(shape), find_positive(settings.positive, labels))
        sums = processes.add(measuring.sum_cells(logits, targets * shape[1] + codes(groups, layout.groups), layout))
        if not np.isfinite(sums).all():
            raise DivergedError("FairBatch measured validation logits that are not finite. Look for NaN in the data.")
        sizes = sums[measuring.ROWS]
        known = CellLayout(labels, names, sizes[:, :-1].astype(int), layout.positive)
        return Validation(sums[..., :-1], known, float(sums[RIGHT].sum() / sizes.sum()))


def _in_batches(
    columns: dict[Any, list[Any]], labels: list[Any] | None, found: BatchLabels | None, settings: Settings
) -> list[Any]:
    """Give the labels from where training found them, or else from their usual place."""
    places = [found.place] if found else [*LABEL_KEYS, 1]
    if (place := next((place for place in places if place in columns), None)) is None:
        raise InputError("FairBatch does not know where the validation batches hold their labels. Give val_targets=.")
    # A value is the label itself, or its place.
    names = labels or settings.classes or []
    known = dict(enumerate(names)) | {label: label for label in names}
    known |= {value: names[code] for value, code in found.classes.items()} if found else {}
    return [known.get(value, value) for value in columns[place]]
