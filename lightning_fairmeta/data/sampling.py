"""Which rows make up an episode: a pure function of the seed, the split and the episode's number."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_fairmeta.data.dataset import PADDING
from lightning_fairmeta.data.splits import SPLITS
from lightning_fairmeta.data.table import TaskTable

# Training episodes are drawn in blocks, each from its own generator. Changing this changes every run.
_BLOCK = 512
_MOST_UNLABELLED = 10_000


def full_support(shots: int, strata: int) -> int:
    """Return the support rows of a stratum that has enough: ``shots`` of each class, or twice as many as they come."""
    return shots if strata > 1 else 2 * shots


def episode_sizes(sizes: np.ndarray, shots: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of support and query rows from strata of these sizes. The support takes at most half."""
    full = full_support(shots, sizes.shape[-1])
    support = np.minimum(full, sizes // 2)
    return support, np.minimum(2 * full, sizes - support)


def distinct_ranks(uniforms: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Turn (draws, ...) uniform numbers into draws without replacement from ``range(size)``.

    The time does not depend on the sizes. Draws beyond the size-th have no meaning.
    """
    left = np.maximum(sizes - np.arange(len(uniforms)).reshape(-1, *[1] * sizes.ndim), 1)
    ranks = (uniforms * left).astype(np.int32)
    # Each draw is a rank among the rows that the earlier ones left. Put those back, from the last to the first.
    for draw in range(len(ranks) - 2, -1, -1):
        ranks[draw + 1 :] += ranks[draw + 1 :] >= ranks[draw]
    return ranks


class TrainingSampler:
    """Draws training episodes: ``support_size`` rows of one task, and twice as many others as the query.

    Tasks are equally likely, or, with ``size_cap``, in proportion to their rows up to that many.
    """

    def __init__(
        self, table: TaskTable, tasks: np.ndarray, shots: int, balance_classes: bool, seed: int, size_cap: int | None
    ) -> None:
        self.table = table
        self.tasks = tasks
        self.shots = shots
        self.seed = seed
        self.starts, self.sizes = table.strata(balance_classes)
        self.support_size = full_support(shots, self.sizes.shape[1]) * self.sizes.shape[1]
        self.probabilities: np.ndarray | None = None
        if size_cap is not None:
            capped = np.minimum(self.sizes[tasks].sum(1), size_cap)
            self.probabilities = capped / capped.sum()
        self._last: tuple[int, np.ndarray] | None = None

    def draw(self, numbers: np.ndarray) -> np.ndarray:
        """Return the positions of the rows, support first, of some episodes in rising order of number."""
        blocks, places = np.divmod(numbers, _BLOCK)
        return np.concatenate([self._block(int(block))[places[blocks == block]] for block in np.unique(blocks)])

    def draw_apart(self, key: list[int], episodes: int) -> np.ndarray:
        """Draw episodes from the generator of ``key``."""
        generator = np.random.default_rng([self.seed, *key])
        return self._rows(generator.choice(self.tasks, episodes, p=self.probabilities), generator)

    def redraw(self, positions: np.ndarray, weights: np.ndarray, keys: list[list[int]]) -> np.ndarray:
        """Replace each row by one of the same task and label, drawn without replacement in proportion to a weight.

        Args:
            positions: (episodes, rows), as drawn without weights.
            weights: (label, group), positive: the weight of one row of that cell.
            keys: Each episode's seed.
        """
        episodes, width = positions.shape
        table = self.table
        present = positions != PADDING
        tasks = table.cells[positions.max(1)] // weights.size
        labels = table.classes[positions]
        sizes = table.counts[tasks]
        numbers = [np.random.default_rng([self.seed, *key]).random((2, width, *weights.shape)) for key in keys]
        clocks, uniforms = np.stack(numbers, axis=2)
        candidates = table.starts[tasks] + distinct_ranks(uniforms, sizes)

        # Every row waits an exponential time at the rate of its weight, and those that come first are drawn.
        rates = np.maximum(sizes - np.arange(width)[:, None, None, None], 0) * weights
        waits = np.divide(-np.log1p(-clocks), rates, out=np.full(rates.shape, np.inf), where=rates > 0)
        by_label = (episodes, len(weights), -1)
        arrivals = waits.cumsum(0).transpose(1, 2, 3, 0).reshape(by_label)
        candidates = candidates.transpose(1, 2, 3, 0).reshape(by_label)
        queue = np.take_along_axis(candidates, arrivals.argsort(-1), axis=-1)
        turns = np.choose(labels, [(present & (labels == label)).cumsum(1) - 1 for label in range(len(weights))])
        drawn = table.order.take(queue[np.arange(episodes)[:, None], labels, turns], mode="clip")
        return np.where(present, drawn, PADDING)

    def cell_shares(self) -> np.ndarray:
        """Return the expected share of each (label, group) among the rows of episodes."""
        sizes = self.sizes[self.tasks]
        support, query = episode_sizes(sizes, self.shots)
        drawn = (support + query) / np.maximum(sizes, 1)
        expected = np.average(self.table.counts[self.tasks] * drawn[..., None], axis=0, weights=self.probabilities)
        return expected / expected.sum()

    def _block(self, block: int) -> np.ndarray:
        if self._last is None or self._last[0] != block:
            self._last = block, self.draw_apart([SPLITS.index("train"), block], _BLOCK)
        return self._last[1]

    def _rows(self, tasks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        starts = self.starts[tasks]
        sizes = self.sizes[tasks]
        full = full_support(self.shots, sizes.shape[1])
        ranks = distinct_ranks(generator.random((3 * full, *sizes.shape)), sizes)
        support, query = episode_sizes(sizes, self.shots)
        parts = []
        for width, first, count in ((full, 0, support), (2 * full, support, query)):
            slots = np.arange(width)[:, None, None]
            chosen = np.take_along_axis(ranks, np.broadcast_to(slots + first, (width, *sizes.shape)), axis=0)
            rows = np.where(slots < count, self.table.order.take(starts + chosen, mode="clip"), PADDING)
            parts.append(rows.transpose(1, 2, 0).reshape(len(tasks), -1))
        return np.concatenate(parts, axis=1)


class Draw(NamedTuple):
    """One evaluation episode, as positions of rows that do not overlap."""

    task: int
    support: np.ndarray
    scored: np.ndarray
    unlabelled: np.ndarray


@dataclass(frozen=True)
class EvaluationSampler:
    """Draws a task's support rows, gives the share ``unlabelled`` of the others without labels, and scores the rest."""

    table: TaskTable
    shots: int
    balance_classes: bool
    unlabelled: float
    max_scored_rows: int
    seed: int

    def draw(self, split: str, tasks: np.ndarray, times: int) -> list[Draw]:
        """Draw each of some tasks of a split several times."""
        starts, sizes = self.table.strata(self.balance_classes)
        strata = np.stack([starts, sizes, episode_sizes(sizes, self.shots)[0]], axis=-1)
        return [
            self._draw(split, task, number, strata[task].tolist()) for task in tasks.tolist() for number in range(times)
        ]

    def _draw(self, split: str, task: int, number: int, strata: list[list[int]]) -> Draw:
        generator = np.random.default_rng([self.seed, SPLITS.index(split), task, number])
        shuffled = [(self.table.order[start + generator.permutation(size)], count) for start, size, count in strata]
        support = np.concatenate([rows[:count] for rows, count in shuffled])
        others = np.concatenate([rows[count:] for rows, count in shuffled])
        generator.shuffle(others)
        num_unlabelled = int(self.unlabelled * len(others))
        scored = others[num_unlabelled:][: self.max_scored_rows]
        unlabelled = others[:num_unlabelled][:_MOST_UNLABELLED]
        return Draw(task, support, scored.copy(), unlabelled.copy())
