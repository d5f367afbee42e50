"""The gaps on validation rows."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_fairmeta.errors import DivergedError, InputError, quoted
from lightning_fairmeta.fairbatch import measuring
from lightning_fairmeta.fairbatch.calling import Model
from lightning_fairmeta.fairbatch.cells import CellLayout, codes, find_positive, ordered_labels
from lightning_fairmeta.fairbatch.columns import check_length, from_dataset, read_groups, read_labels
from lightning_fairmeta.fairbatch.loaders import SideLoader
from lightning_fairmeta.fairbatch.measuring import FAVOURED, GAP_OF, RIGHT
from lightning_fairmeta.fairbatch.scoring import BatchLabels, by_class, label_columns
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes


@dataclass(frozen=True)
class Validation:
    """What one pass over the validation rows showed. ``accuracy`` includes the rows without a group."""

    sums: np.ndarray
    layout: CellLayout
    accuracy: float

    def figures(self, settings: Settings) -> dict[str, float]:
        figures = measuring.gaps(self.sums, self.layout) | {"accuracy": self.accuracy}
        if self.layout.positive is not None:
            rates = measuring.group_means(self.sums, FAVOURED, self.layout)
            figures["impact_ratio"] = float(rates.min() / rates.max()) if rates.any() and len(rates) > 1 else np.nan
            figures["positive_rate"] = measuring.overall_mean(self.sums, FAVOURED, self.layout)
        gap = figures[GAP_OF[settings.criterion]]
        if np.isnan(gap) or measuring.is_nearly_constant(self.sums, self.layout):
            return figures | {"fair_accuracy": -1.0}
        return figures | {"fair_accuracy": self.accuracy if gap <= settings.bound else -min(gap, 1)}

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
        self._groups = read_groups("val_groups", from_dataset("val_groups", groups, data), len(data))
        check_length("val_groups", self._groups, len(data), "validation")
        self._targets = (
            None if targets is None else read_labels("val_targets", from_dataset("val_targets", targets, data))
        )
        if self._targets is not None:
            check_length("val_targets", self._targets, len(data), "validation")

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
            scored = [
                (rows, self._labels_of(rows, batch, labels, found), model.logits(batch))
                for rows, batch in zip(batches, self._side.load(iter(batches)), strict=True)
            ]
        own = {label for _, targets, _ in scored for label in targets}
        labels = labels or ordered_labels(set().union(*processes.gather(own)), settings.classes)
        if unseen := own - set(labels):
            raise InputError(
                f"The validation rows have the labels {quoted(unseen)}, but training has {quoted(labels)}."
            )
        rows = np.concatenate([rows for rows, _, _ in scored]).astype(int)
        targets = codes([label for _, targets, _ in scored for label in targets], labels)
        logits = np.concatenate([by_class(logits, len(rows), len(labels)) for rows, _, logits in scored])
        # Lightning pads the processes' shares with repeats, which count once.
        together = [rows] if settings.federated else processes.gather(rows)
        before = sum(map(len, together[: 0 if settings.federated else processes.rank]))
        firsts = np.unique(np.concatenate(together), return_index=True)[1] - before
        kept = firsts[(firsts >= 0) & (firsts < len(rows))]
        return self._validation(rows[kept], targets[kept], logits[kept], labels, settings, processes)

    def _labels_of(self, rows: list[int], batch: Any, labels: list[Any] | None, found: BatchLabels | None) -> list[Any]:
        if self._targets is not None:
            return [self._targets[row] for row in rows]
        columns = label_columns(batch, len(rows))
        if found is None or labels is None or found.place not in columns:
            raise InputError(
                "FairBatch does not know where the validation batches hold their labels. Give val_targets=."
            )
        # A value that training's first batches lacked is the label itself, or its place.
        known = dict(enumerate(labels)) | {label: label for label in labels}
        known |= {value: labels[code] for value, code in found.classes.items()}
        return [known.get(value, value) for value in columns[found.place]]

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
