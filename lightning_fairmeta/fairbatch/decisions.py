"""The decision that a model will be deployed with: its likeliest label, a threshold or a capacity."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_fairmeta.core.sums import divide
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.measurement import likeliest, sum_cells
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes


class Scored(NamedTuple):
    """Some rows' logits, as (rows, 1) or (rows, labels), and the places of their labels and groups, or -1."""

    logits: np.ndarray
    labels: np.ndarray
    groups: np.ndarray

    @classmethod
    def joined(cls, batches: Sequence["Scored"]) -> "Scored":
        """Concatenate some batches."""
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    @property
    def has_cell(self) -> np.ndarray:
        """Whether each row has both a label and a group."""
        return (self.labels >= 0) & (self.groups >= 0)

    def where(self, kept: np.ndarray) -> "Scored":
        """Return the rows that a mask keeps."""
        return Scored(self.logits[kept], self.labels[kept], self.groups[kept])

    def decide(self, layout: CellLayout, settings: Settings, processes: Processes) -> np.ndarray:
        """Return each row's decision. Under a capacity, the rows of all processes stand for those of the layout."""
        if not settings.is_deployed:
            return likeliest(self.logits)
        logits = self.logits
        if logits.shape[1] == 1:
            logits = np.pad(logits, [(0, 0), (1, 0)])
        others = np.where(layout.favourable.T, -np.inf, logits)
        with np.errstate(invalid="ignore"):
            log_odds = logits[:, layout.positive] - np.logaddexp.reduce(others, axis=1)
        if settings.capacity is None:
            cutoff = np.log(settings.threshold / (1 - settings.threshold))
        else:
            gathered = processes.gather((log_odds, self.labels, self.groups))
            all_odds, labels, groups = map(np.concatenate, zip(*gathered, strict=True))
            # A sample favours small cells, which these weights undo.
            weights = divide(layout.sizes, layout.count(labels, groups))[labels, groups]
            cutoff = _cutoff(all_odds, np.where((labels >= 0) & (groups >= 0), weights, 1), settings.capacity)
        return np.where(log_odds > cutoff, layout.positive or 0, others.argmax(1))

    def sums(self, layout: CellLayout, settings: Settings, processes: Processes, weight: float = 1.0) -> np.ndarray:
        """Return the sums of a `Measurement`, over all processes."""
        return processes.add(weight * sum_cells(layout, *self, self.decide(layout, settings, processes)))


def _cutoff(scores: np.ndarray, weights: np.ndarray, capacity: float) -> float:
    """Return the highest score that is left out where the best rows fill a share of the weight."""
    order = np.argsort(-scores)
    filled = weights[order].cumsum() - weights[order] / 2
    return float(scores[order][filled > capacity * weights.sum()].max(initial=-np.inf))
