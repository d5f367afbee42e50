"""The iterables that a Trainer gets.

They are no DataLoaders: Lightning would rebuild their samplers under DDP, and pad evaluation with repeats.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.data.dataset import PADDING
from lightning_fairmeta.data.sampling import Draw, TrainingSampler
from lightning_fairmeta.data.store import RowStore
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, Episodes, Rows
from lightning_fairmeta.processes import Processes

_STEERED_STEPS_AT_ONCE = 8
_VALUES_AHEAD = VALUES_AT_ONCE // 8
# Streams of random numbers beside those of the three splits.
_STEERING_STREAM = 3
_PROBE_STREAM = 4


class TrainingLoader:
    """Yields an epoch of batches, and new ones each time. Processes divide each step's episodes among them.

    FairBatch knows it by `steer`, `probe`, `cell_shares` and `group_names`.

    Args:
        repeating: Every epoch has the batches of the first, as ``overfit_batches`` asks.
    """

    def __init__(
        self,
        store: RowStore,
        sampler: TrainingSampler,
        tasks_per_batch: int,
        steps: int,
        processes: Processes,
        steps_done: int,
        repeating: bool = False,
    ) -> None:
        self.store = store
        self.sampler = sampler
        self.steps = steps
        self._repeating = repeating
        self._offsets = processes.rank * tasks_per_batch + np.arange(tasks_per_batch)
        self._stride = processes.count * tasks_per_batch
        self._drawn = steps_done * self._stride
        self._weights: np.ndarray | None = None
        self._ready: deque[Episodes] = deque()

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Episodes]:
        if self._repeating:
            self.load_state_dict({"episodes": 0})
        for left in range(self.steps, 0, -1):
            if not self._ready:
                self._gather_ahead(left)
            self._drawn += self._stride
            yield self._ready.popleft()

    def upcoming(self) -> Episodes | None:
        """Return the next batch without taking it, if it has been gathered."""
        return self._ready[0] if self._ready else None

    def _gather_ahead(self, most: int) -> None:
        """Gather several steps at once, which spreads the cost of each call over them."""
        size = len(self._offsets)
        values_of_a_step = size * 3 * self.sampler.support_size * self.store.row_size
        steps = min(most, max(1, _VALUES_AHEAD // values_of_a_step))
        if self._weights is not None:
            steps = min(steps, _STEERED_STEPS_AT_ONCE)
        numbers = (self._drawn + self._stride * np.arange(steps)[:, None] + self._offsets).ravel()
        positions = self.sampler.draw(numbers)
        if self._weights is not None:
            keys = [[_STEERING_STREAM, number] for number in numbers.tolist()]
            positions = self.sampler.redraw(positions, self._weights, keys)
        support, query = self._gather(positions)
        self._ready.extend(map(Episodes, _in_batches(support, size), _in_batches(query, size)))

    def _gather(self, positions: np.ndarray) -> Episodes:
        support, query = np.split(positions, [self.sampler.support_size], axis=1)
        return Episodes(self.store.gather(support), self.store.gather(query))

    @property
    def group_names(self) -> list[Any]:
        """The groups, in the order of their codes in a batch."""
        return self.store.schema.group_names

    @property
    def cell_shares(self) -> np.ndarray:
        """The share of each (label, group) among the rows of unsteered episodes."""
        self.store.schema.label_type.require_favourable(
            "FairBatch on episodes", "Use PDFM's or DecisionPDFM's own bound."
        )
        shares = np.zeros((self.store.schema.label_type.num_classes, len(self.group_names)))
        shares[:, self.store.group_codes] = self.sampler.cell_shares()
        return shares

    def steer(self, weights: np.ndarray | None) -> None:
        """From the next batch on, draw a row in proportion to the positive weight of its (label, group).

        The tasks and each row's label stay as they would have been.
        """
        self._weights = None if weights is None else np.asarray(weights, dtype=float)[:, self.store.group_codes]
        self._ready.clear()

    def probe(self, number: int, episodes: int) -> Episodes:
        """Return unsteered episodes of the training tasks to measure on, the same on every process."""
        return self._gather(self.sampler.draw_apart([_PROBE_STREAM, number], episodes))

    def state_dict(self) -> dict[str, int]:
        """Return the number of episodes that all processes have used. Lightning keeps it in its checkpoints."""
        return {"episodes": self._drawn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._drawn = state["episodes"]
        self._ready.clear()


def _in_batches(rows: Rows, size: int) -> list[Rows]:
    """Split the rows of many episodes into batches of ``size`` episodes."""
    fields = [field.split(size) for field in rows]
    return [Rows(*batch) for batch in zip(*fields, strict=True)]


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Stack the positions of some episodes' rows into an array of at least one episode and one row."""
    width = max([1, *map(len, rows)])
    positions = np.full((max(1, len(rows)), width), PADDING)
    for place, episode in enumerate(rows):
        positions[place, : len(episode)] = episode
    return positions


class EvaluationLoader:
    """Yields fixed draws, with all scored rows as the query.

    Every process gets as many batches as the others and no draw twice; a batch that only fills up is all padding.

    Attributes:
        batches: The draws in each of this process's batches.
        suits_correction: False where it lacks unlabelled rows only because it was made for no method that uses them.
    """

    def __init__(
        self, table: TaskTable, store: RowStore, draws: Sequence[Draw], tasks_per_batch: int, processes: Processes
    ) -> None:
        self.table = table
        self.store = store
        self.suits_correction = True
        self.tasks = sorted({draw.task for draw in draws})
        rest = sorted(draws, key=lambda draw: -len(draw.scored))
        batches = []
        while rest:
            rows = len(rest[0].scored) + len(rest[0].unlabelled)
            size = max(1, min(tasks_per_batch, VALUES_AT_ONCE // (rows * store.row_size)))
            batches.append(rest[:size])
            del rest[:size]
        while len(batches) % processes.count:
            batches.append([])
        self.batches = batches[processes.rank :: processes.count]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Episodes]:
        for draws in self.batches:
            support = self.store.gather(_padded([draw.support for draw in draws]))
            yield Episodes(support, self.store.gather(_padded([draw.scored for draw in draws])))

    def unlabelled(self, batch: int) -> Rows:
        """Return the rows of a batch's draws that may be used without their labels, which are NaN."""
        rows = self.store.gather(_padded([draw.unlabelled for draw in self.batches[batch]]))
        return rows._replace(targets=rows.targets * np.nan)

    def task_names(self, batch: int) -> list[Any]:
        """Return the task of each of a batch's draws."""
        return [self.table.task_names[draw.task] for draw in self.batches[batch]]

    def has_group(self, batch: int) -> Tensor:
        """Say whether the task of each of a batch's draws has any row of each of the model's groups."""
        draws = self.batches[batch]
        present = torch.zeros(max(1, len(draws)), self.store.schema.num_groups, dtype=torch.bool)
        counts = self.table.counts[[draw.task for draw in draws]].sum(1)
        present[: len(draws), self.store.group_codes] = torch.from_numpy(counts > 0)
        return present

    def identify(self, batch: int) -> pd.DataFrame:
        """Return the index and the task of each scored row of a batch, in the order of its unmasked rows."""
        draws = self.batches[batch]
        positions = np.concatenate([np.empty(0, dtype=int), *(draw.scored for draw in draws)])
        tasks: list[Any] = [self.table.task_names[draw.task] for draw in draws for _ in draw.scored]
        return pd.DataFrame({"index": self.table.frame.index[positions].to_numpy(), "task": tasks})
