"""Divides the tasks of a batch among threads, which take them one by one.

Waking a thread and handing it the GIL takes as long as several tasks. So between two steps a helper stays in compiled
code for a moment, and watches the count of begun tasks for the next batch.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from lightning_fairmeta.backends.fused.heads import Array, Settings
from lightning_fairmeta.backends.fused.intrinsics import atomic_exchange, atomic_read, give_way
from lightning_fairmeta.backends.fused.kernel import BEGUN, FINISHED, Batch, run_tasks
from lightning_fairmeta.backends.fused.layout import Layout

# About a millisecond on an idle core, which covers the optimiser's step.
_PATIENCE = 4000


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    try:
        return njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:
        # No folder can be written to, so each process compiles for itself.
        return njit(nogil=True, error_model="numpy")(function)


def _entries() -> tuple[Callable[..., None], Callable[..., None]]:
    """Return the compiled functions. They are kept on disk until a file of this folder changes."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    digest = hashlib.sha256(sources).hexdigest()

    def open_tasks(progress: Array) -> None:
        """Set both counts to 0. Once that of the begun tasks is, any thread may read the inputs."""
        # Numba's cache watches only this file, and what a closure holds.
        _ = digest
        atomic_exchange(progress, FINISHED, 0)
        atomic_exchange(progress, BEGUN, 0)

    def work(is_helper: bool, patience: int, tasks: int, progress: Array, *arguments: Any) -> None:
        """Take tasks. A helper then waits a while for new ones, and the owner until all are finished."""
        _ = digest
        waited = 0
        while waited <= patience if is_helper else atomic_read(progress, FINISHED) < tasks:
            if atomic_read(progress, BEGUN) < tasks:
                run_tasks(progress, *arguments)
                waited = 0
            else:
                give_way()
                waited += 1

    return _compiled(open_tasks), _compiled(work)


open_tasks, work = _entries()


class Inputs(NamedTuple):
    """All that a run of the kernel depends on and that can change."""

    weights: Array
    multipliers: Array
    support: Batch
    query: Batch

    def arrays(self) -> list[Array]:
        return [self.weights, self.multipliers, *self.support, *self.query]


class Run:
    """The kernel's arguments for batches of one shape, and the threads that help with them.

    Args:
        repeats: Whether it is started again and again, so that helpers should wait for the next time.
    """

    def __init__(self, layout: Layout, cells: Array, settings: Settings, like: Inputs, repeats: bool) -> None:
        weights, multipliers, *rows = (np.empty_like(array) for array in like.arrays())
        inputs = Inputs(weights, multipliers, Batch(*rows[:4]), Batch(*rows[4:]))
        tasks, query_rows = inputs.query.mask.shape
        self._arrays = inputs.arrays()
        self._results = np.empty((tasks, len(weights) + len(multipliers) + 1), weights.dtype)
        self._logits = np.empty((tasks, query_rows * settings.outputs), weights.dtype)
        self._progress = np.full(2, tasks, np.int64)
        self._arguments = (tasks, self._progress, layout, cells, settings, *inputs, self._results, self._logits)
        self._patience = _PATIENCE if repeats else 0
        self._helpers: list[Future[None]] = []
        self._is_open = False

    def fits(self, inputs: Inputs) -> bool:
        return all(own.shape == given.shape for own, given in zip(self._arrays, inputs.arrays(), strict=True))

    def is_working_on(self, inputs: Inputs) -> bool:
        pairs = zip(self._arrays, inputs.arrays(), strict=True)
        return self._is_open and all(own.tobytes() == given.tobytes() for own, given in pairs)

    def start(self, inputs: Inputs, helpers: int, pool: ThreadPoolExecutor) -> None:
        """Copy some inputs that fit, and have some helpers begin with them."""
        if self._is_open:
            # No thread may still be reading the last inputs.
            self.finish()
        for own, given in zip(self._arrays, inputs.arrays(), strict=True):
            own[...] = given
        self._is_open = True
        open_tasks(self._progress)
        self._helpers = [helper for helper in self._helpers if not helper.done()]
        for _ in range(helpers - len(self._helpers)):
            self._helpers.append(pool.submit(work, True, self._patience, *self._arguments))

    def finish(self) -> tuple[Array, Array]:
        """Work on the tasks that are left. Return the results and the logits, which the next start overwrites."""
        work(False, 0, *self._arguments)
        self._is_open = False
        return self._results, self._logits
