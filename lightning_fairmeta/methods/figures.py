"""From scored episodes to the figures that are logged."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.episodes import Rows, join_rows, map_rows, unpadded
from lightning_fairmeta.functional.neighbours import Neighbours, consistency, find_neighbours
from lightning_fairmeta.functional.primal_dual import MetaGradient
from lightning_fairmeta.tables.schema import Schema

MOSTLY = 0.5
"""From this share of constant predictors on, a model's gaps say nothing in its favour."""
_NEIGHBOURS = 5
_TRAINING_KEYS, _MOST_TRAINING_BATCHES = ("accuracy", "balanced_accuracy", "dbc", "disc"), 50


def measure_episodes(logits: Tensor, rows: Rows, schema: Schema) -> dict[str, Tensor]:
    """Give each episode's figures, NaN where one is undefined. All tensors are on the CPU."""
    logits, label_type, num_groups = logits.double(), schema.label_type, schema.num_groups
    counts = label_type.count_cells(label_type.decide(logits), rows.targets, rows.groups, rows.mask, num_groups)
    return {
        "loss": label_type.loss(logits, rows.targets, rows.mask),
        "accuracy": measures.accuracy(counts),
        "balanced_accuracy": measures.balanced_accuracy(counts),
        "dbc": measures.covariance(measures.group_sums(logits, rows.groups, rows.mask, num_groups)),
        "disc": measures.parity_gap(counts),
        "squared_gap": measures.denoised_squared_gap(counts.sum(-2)),
        "opportunity_gap": measures.opportunity_gap(counts),
        "odds_gap": measures.odds_gap(counts),
        "constant": measures.is_constant(counts).double(),
    }


def neighbours_of(rows: Rows) -> list[Neighbours | None]:
    """Find each episode's neighbours among its unmasked rows."""
    return [find_neighbours(episode.features, _NEIGHBOURS) for episode in unpadded(rows)]


def record_episodes(
    logits: Tensor, rows: Rows, schema: Schema, neighbours: Sequence[Neighbours | None], tasks: Sequence[object]
) -> pd.DataFrame:
    """Give one record for each episode that has rows, with its task and its figures."""
    figures = measure_episodes(logits, rows, schema)
    episodes = zip(schema.label_type.decide(logits), rows.mask, neighbours, strict=True)
    figures["cons"] = torch.stack([consistency(decisions[mask], near) for decisions, mask, near in episodes])
    kept = rows.mask.any(1).numpy()
    named = {"task": [task for task, keep in zip(tasks, kept, strict=False) if keep]}
    return pd.DataFrame(named | {name: values.numpy()[kept] for name, values in figures.items()})


def summarise(tasks: pd.DataFrame) -> dict[str, float]:
    """Weigh tasks equally. A task that lacks a figure stays out of its mean, and those without a gap are counted."""
    means = {str(name): float(value) for name, value in tasks.mean().items()}
    means["true_gap"] = float(np.sqrt(np.maximum(means.pop("squared_gap"), 0)))
    gap = means["disc"] if np.isnan(means["true_gap"]) else means["true_gap"]
    means["guarded_gap"] = 1.0 if means["constant"] >= MOSTLY else gap
    return means | {"tasks_without_gap": float(tasks["disc"].isna().sum())}


class TrainingFigures:
    """Keeps each step's outcome as it is, and measures when asked: logging every step would cost more than the step.

    The losses and violations of all steps count, and the decisions of the last 50.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._totals: dict[str, Tensor] = {}
        self._scored: deque[Rows] = deque(maxlen=_MOST_TRAINING_BATCHES)

    def add(self, meta: MetaGradient, query: Rows) -> None:
        """Record a step, whose loss and violations are already the means over the processes."""
        self._steps += 1
        for name, value in (("loss", meta.loss), ("violations", meta.violations)):
            self._totals[name] = self._totals[name].add_(value) if name in self._totals else value.clone()
        self._scored.append(query._replace(features=meta.logits))

    def is_finite(self) -> bool:
        return all(total.isfinite().all() for total in self._totals.values())

    def report(self, schema: Schema, average: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Give the figures so far, with the ``violations`` of each constraint. ``average`` is over the processes."""
        width = max(rows.mask.shape[1] for rows in self._scored)
        padded = (map_rows(rows, lambda part: _widened(part, width)) for rows in self._scored)
        scored = map_rows(join_rows(padded), Tensor.cpu)
        figures = measure_episodes(scored.features, scored, schema)
        values = torch.stack([figures[key] for key in _TRAINING_KEYS])
        sums = torch.stack([values.nansum(1), (~values.isnan()).sum(1)]).float()
        totals, counts = average(sums.to(self._totals["loss"].device)).cpu()
        means = {name: (total / self._steps).cpu() for name, total in self._totals.items()}
        return means | dict(zip(_TRAINING_KEYS, totals / counts, strict=True))


def _widened(part: Tensor, width: int) -> Tensor:
    return part if part.shape[1] == width else pad(part, (0, width - part.shape[1]))
