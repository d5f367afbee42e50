"""Redrawing training episodes with another mix of groups."""

import numpy as np

from lightning_fairmeta.data.sampling import TaskIndex, distinct_ranks
from lightning_fairmeta.data.store import PADDING


def redraw(
    index: TaskIndex, positions: np.ndarray, cells: np.ndarray, weights: np.ndarray, keys: list[list[int]]
) -> np.ndarray:
    """Replace each row by one of the same task and label, drawn without replacement in proportion to a weight.

    Args:
        positions: (episodes, rows), as drawn without weights.
        cells: Each table row's place in ``index.counts``, flattened.
        weights: (label, group), positive: the weight of one row of that cell.
        keys: Each episode's seed.
    """
    episodes, width = positions.shape
    num_groups, present = weights.shape[1], positions != PADDING
    tasks = cells[positions.max(1)] // (2 * num_groups)
    labels = cells[positions] // num_groups % 2
    sizes = index.counts[tasks]
    generators = [np.random.default_rng(key) for key in keys]
    clocks, uniforms = np.stack([rng.random((2, width, 2, num_groups)) for rng in generators], axis=2)
    candidates = index.starts[tasks] + distinct_ranks(uniforms, sizes)

    # Every row waits an exponential time at the rate of its weight, and those that come first are drawn.
    rates = np.maximum(sizes - np.arange(width)[:, None, None, None], 0) * weights
    waits = np.divide(-np.log1p(-clocks), rates, out=np.full(rates.shape, np.inf), where=rates > 0)
    arrivals, candidates = (
        part.transpose(1, 2, 3, 0).reshape(episodes, 2, -1) for part in (waits.cumsum(0), candidates)
    )
    queue = np.take_along_axis(candidates, arrivals.argsort(-1), axis=-1)
    turns = np.where(labels == 1, (present & (labels == 1)).cumsum(1), (present & (labels == 0)).cumsum(1)) - 1
    drawn = index.order.take(queue[np.arange(episodes)[:, None], labels, turns], mode="clip")
    return np.where(present, drawn, PADDING)
