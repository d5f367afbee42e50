"""Hands tensors to the kernel, and divides the tasks among threads."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn

from lightning_fairmeta.backends.fused.heads import Settings
from lightning_fairmeta.backends.fused.kernel import Batch, run_tasks
from lightning_fairmeta.backends.fused.layout import read_layout
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.constraints import CellConstraint
from lightning_fairmeta.functional.episodes import Episodes, Rows
from lightning_fairmeta.functional.networks import trainable
from lightning_fairmeta.functional.primal_dual import Adapted, InnerLoop, MetaGradient
from lightning_fairmeta.processes import GLOBAL_SETTINGS

# Below this many multiplications, a thread costs more to wake than it saves.
_WORK_FOR_A_THREAD = 300_000
# From this many in one product, BLAS starts threads of its own, which would compete with ours.
_THREADED_PRODUCT = 2**18


class _Inputs(NamedTuple):
    """All that a run of the kernel depends on and that can change."""

    weights: np.ndarray
    multipliers: np.ndarray
    support: Batch
    query: Batch

    def content(self) -> list[tuple[Any, bytes]]:
        return [(part.shape, part.tobytes()) for part in (self.weights, self.multipliers, *self.support, *self.query)]


class _Run(NamedTuple):
    """The kernel's arguments, and the other threads that work on them."""

    arguments: tuple[Any, ...]
    helpers: list[Future[None]]

    def finish(self) -> tuple[np.ndarray, ...]:
        """Work on the tasks that are left, and give the results and the logits."""
        run_tasks(*self.arguments)
        for future in self.helpers:
            if not future.cancel():
                future.result()
        return self.arguments[-2:]


class FusedBackend:
    """Runs a plain MLP under a `CellConstraint`. The results do not depend on the number of threads."""

    def __init__(self, network: nn.Module, loop: InnerLoop) -> None:
        assert isinstance(loop.constraint, CellConstraint)
        self._parameters, self._shape = trainable(network), loop.label_type.shape
        self._cells = loop.constraint.cells().expand(2, -1, -1).contiguous().numpy()
        self._layout, self._places = read_layout(network)
        self._kind = next(network.parameters()).detach().numpy().dtype
        self._size, self._largest = int(self._layout.weight_starts[-1]), int(np.diff(self._layout.weight_starts).max())
        self._training = Settings(
            *(int(loop.steps), int(loop.primal_steps), float(loop.lr), float(loop.dual_lr)),
            *(float(loop.constraint.tolerance), loop.constraint.centred, loop.constraint.score == "probability"),
            link=int(loop.label_type.link),
            outputs=loop.label_type.num_outputs,
            order=1 if loop.first_order else 2,
        )
        self._pool = ThreadPoolExecutor(thread_name_prefix="fairmeta")
        self._blas: ThreadpoolController | None = None
        self._ahead: tuple[_Run, list[tuple[Any, bytes]]] | None = None

    def adapt(self, support: Rows, multipliers: Tensor) -> Adapted:
        results, _ = self._run(self._training._replace(order=0), self._inputs(Episodes(support, support), multipliers))
        parts = torch.from_numpy(results[:, self._places]).split([p.numel() for p in self._parameters.values()], dim=1)
        weights = {
            name: part.reshape(len(part), *parameter.shape)
            for (name, parameter), part in zip(self._parameters.items(), parts, strict=True)
        }
        return Adapted(weights, torch.from_numpy(results[:, self._size : -1].copy()))

    def begin(self, episodes: Episodes, multipliers: Tensor) -> None:
        """Have other threads begin what `meta_gradient` will probably be asked next, while this one runs Lightning.

        Their work is used only if every weight and row is still the same by then.
        """
        helpers = self._count_helpers(self._training, episodes.support)
        if not helpers or self._is_large(episodes.query):
            return
        inputs, begun = self._inputs(episodes, multipliers), Lock()
        run = self._new_run(self._training, inputs)
        self._ahead = run, inputs.content()

        def work() -> None:
            begun.release()
            run_tasks(*run.arguments)

        begun.acquire()
        run.helpers.extend(self._pool.submit(run_tasks, *run.arguments) for _ in range(helpers - 1))
        run.helpers.append(self._pool.submit(work))
        # A thread cannot enter the kernel while this one holds the GIL.
        begun.acquire()

    def meta_gradient(self, episodes: Episodes, multipliers: Tensor) -> MetaGradient:
        inputs, ahead, self._ahead = self._inputs(episodes, multipliers), self._ahead, None
        results, logits = (
            ahead[0].finish() if ahead and ahead[1] == inputs.content() else self._run(self._training, inputs)
        )
        means = np.add.reduce(results) / len(results)
        gradient, violations, loss = means.take(self._places), means[self._size : -1], means[-1, ...]
        logits = logits.reshape(*inputs.query.mask.shape, *self._shape)
        return MetaGradient(*map(torch.from_numpy, (gradient, violations, loss, logits)))

    def _batch(self, rows: Rows) -> Batch:
        # The kernel checks no bounds.
        if rows.features.shape[2:] != (self._layout.widths[0],):
            raise InputError(
                f"The network takes {self._layout.widths[0]} features, but a row has shape "
                f"{tuple(rows.features.shape[2:])}. Size its first layer by data.num_features."
            )
        kinds: tuple[Any, ...] = (self._kind, self._kind, np.int64, np.bool_)
        return Batch(
            *(np.ascontiguousarray(part.numpy(force=True), kind) for part, kind in zip(rows, kinds, strict=True))
        )

    def _inputs(self, episodes: Episodes, multipliers: Tensor) -> _Inputs:
        if multipliers.shape != (constraints := self._cells.shape[2] * self._training.outputs,):
            raise InputError(
                f"There are {constraints} constraints, but multipliers has shape {tuple(multipliers.shape)}."
            )
        shared = np.zeros(self._size, self._kind)
        shared[self._places] = np.concatenate([p.numpy(force=True) for p in self._parameters.values()], axis=None)
        return _Inputs(shared, multipliers.numpy().astype(self._kind), *map(self._batch, episodes))

    def _count_helpers(self, settings: Settings, support: Rows | Batch) -> int:
        tasks, rows = support.mask.shape
        work = tasks * rows * self._size * (settings.steps * settings.primal_steps + 1)
        return max(1, min(torch.get_num_threads(), tasks, work // _WORK_FOR_A_THREAD)) - 1

    def _is_large(self, query: Rows | Batch) -> bool:
        return query.mask.shape[1] * self._largest >= _THREADED_PRODUCT

    def _new_run(self, settings: Settings, inputs: _Inputs) -> _Run:
        tasks, rows = inputs.query.mask.shape
        shapes = (tasks, self._size + len(inputs.multipliers) + 1), (tasks, rows * settings.outputs)
        outputs = (np.zeros(shape, self._kind) for shape in shapes)
        return _Run((np.zeros(1, np.int64), self._layout, self._cells, settings, *inputs, *outputs), [])

    def _run(self, settings: Settings, inputs: _Inputs) -> tuple[np.ndarray, ...]:
        run, helpers = self._new_run(settings, inputs), self._count_helpers(settings, inputs.support)
        with self._one_blas_thread() if self._is_large(inputs.query) else nullcontext():
            run.helpers.extend(self._pool.submit(run_tasks, *run.arguments) for _ in range(helpers))
            return run.finish()

    @contextmanager
    def _one_blas_thread(self) -> Iterator[None]:
        self._blas = self._blas or ThreadpoolController().select(user_api="blas")
        with GLOBAL_SETTINGS, self._blas.limit(limits=1):
            yield
