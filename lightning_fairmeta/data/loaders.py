"""The iterables that a Trainer gets.

They are no DataLoaders: Lightning would rebuild their samplers under DDP, and pad evaluation with repeats.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.data.sampling import Draw, TrainingSampler
from lightning_fairmeta.data.store import PADDING, RowStore
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.functional.episodes import Episodes, Rows

_VALUES_AT_ONCE = 2**21


class TrainingLoader:
    """Yields an epoch of batches, and new ones each time. Processes divide each step's episodes among them."""

    def __init__(
        self,
        store: RowStore,
        sampler: TrainingSampler,
        tasks_per_batch: int,
        steps: int,
        rank: int = 0,
        processes: int = 1,
        steps_done: int = 0,
    ) -> None:
        self.store, self.sampler, self.steps = store, sampler, steps
        self._own = rank * tasks_per_batch + np.arange(tasks_per_batch)
        self._stride = processes * tasks_per_batch
        self._drawn = steps_done * self._stride

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Episodes]:
        # Gathering several steps at once spreads the cost of each call over them.
        ahead = max(1, _VALUES_AT_ONCE // 8 // (len(self._own) * 6 * self.sampler.shots * self.store.row_size))
        for done in range(0, self.steps, ahead):
            numbers = self._drawn + self._stride * np.arange(min(ahead, self.steps - done))[:, None] + self._own
            halves = [self.store.gather(rows) for rows in self.sampler.draw(numbers.ravel())]
            steps = [zip(*(part.split(len(self._own)) for part in rows), strict=True) for rows in halves]
            for support, query in zip(*steps, strict=True):
                self._drawn += self._stride
                yield Episodes(Rows(*support), Rows(*query))

    def state_dict(self) -> dict[str, int]:
        """Give the number of episodes that all processes have used. Lightning keeps it in its checkpoints."""
        return {"episodes": self._drawn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._drawn = state["episodes"]


def _padded(rows: Sequence[np.ndarray], width: int = 1) -> np.ndarray:
    positions = np.full((max(1, len(rows)), max([width, *map(len, rows)])), PADDING)
    for place, own in enumerate(rows):
        positions[place, : len(own)] = own
    return positions


class EvaluationLoader:
    """Yields fixed draws, with all scored rows as the query.

    Every process gets as many batches as the others and no draw twice; a batch that only fills up is all padding.

    Attributes:
        batches: The draws in each of this process's batches.
    """

    def __init__(
        self,
        table: TaskTable,
        store: RowStore,
        draws: Sequence[Draw],
        tasks_per_batch: int,
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        self.table, self.store = table, store
        self.tasks = sorted({draw.task for draw in draws})
        batches: list[list[Draw]] = []
        for draw in sorted(draws, key=lambda draw: -len(draw.scored)):
            last = batches[-1] if batches else []
            if last and len(last) < min(tasks_per_batch, _VALUES_AT_ONCE // (len(last[0].scored) * store.row_size)):
                last.append(draw)
            else:
                batches.append([draw])
        self.batches = (batches + [[]] * (-len(batches) % processes))[rank::processes]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Episodes]:
        for draws in self.batches:
            support = self.store.gather(_padded([draw.support for draw in draws]))
            yield Episodes(support, self.store.gather(_padded([draw.scored for draw in draws])))

    def identify(self, batch: int) -> pd.DataFrame:
        """Give the index and the task of each scored row of a batch, in the order of its unmasked rows."""
        draws = self.batches[batch]
        positions = np.concatenate([np.empty(0, dtype=int), *(draw.scored for draw in draws)])
        tasks: list[Any] = [self.table.task_names[draw.task] for draw in draws for _ in draw.scored]
        return pd.DataFrame({"index": self.table.frame.index[positions].to_numpy(), "task": tasks})
