"""Hands tensors to the kernel, and divides the tasks among threads."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn

from lightning_fairmeta.backends.fused.kernel import Batch, Settings, run_tasks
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


class FusedBackend:
    """Runs a plain MLP under a `CellConstraint`. The results do not depend on the number of threads."""

    def __init__(self, network: nn.Module, loop: InnerLoop) -> None:
        assert isinstance(loop.constraint, CellConstraint)
        self._parameters = trainable(network)
        self._cells = loop.constraint.cells().expand(2, -1, -1).contiguous().numpy()
        self._layout, self._places = read_layout(network)
        self._kind = next(network.parameters()).detach().numpy().dtype
        self._size, self._largest = int(self._layout.weight_starts[-1]), int(np.diff(self._layout.weight_starts).max())
        self._training = Settings(
            *(int(loop.steps), int(loop.primal_steps), float(loop.lr), float(loop.dual_lr)),
            *(float(loop.constraint.tolerance), loop.constraint.centred, loop.constraint.score == "probability"),
            order=1 if loop.first_order else 2,
        )
        self._pool = ThreadPoolExecutor(thread_name_prefix="fairmeta")
        self._blas: ThreadpoolController | None = None

    def adapt(self, support: Rows, multipliers: Tensor) -> Adapted:
        batch = self._batch(support)
        results, _ = self._run(self._training._replace(order=0), multipliers, batch, batch)
        parts = torch.from_numpy(results[:, self._places]).split([p.numel() for p in self._parameters.values()], dim=1)
        weights = {
            name: part.reshape(len(part), *parameter.shape)
            for (name, parameter), part in zip(self._parameters.items(), parts, strict=True)
        }
        return Adapted(weights, torch.from_numpy(results[:, self._size : -1].copy()))

    def meta_gradient(self, episodes: Episodes, multipliers: Tensor) -> MetaGradient:
        results, logits = self._run(self._training, multipliers, *map(self._batch, episodes))
        means = np.add.reduce(results) / len(results)
        gradient, violations, loss = means.take(self._places), means[self._size : -1], means[-1, ...]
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
            *(np.ascontiguousarray(part.detach().numpy(), kind) for part, kind in zip(rows, kinds, strict=True))
        )

    def _run(self, settings: Settings, multipliers: Tensor, support: Batch, query: Batch) -> tuple[np.ndarray, ...]:
        (tasks, rows), constraints, dtype = support.mask.shape, self._cells.shape[2], self._kind
        if multipliers.shape != (constraints,):
            raise InputError(
                f"There are {constraints} constraints, but multipliers has shape {tuple(multipliers.shape)}."
            )
        shared = np.zeros(self._size, dtype)
        shared[self._places] = np.concatenate([p.detach().numpy().ravel() for p in self._parameters.values()])
        results, logits = np.zeros((tasks, self._size + constraints + 1), dtype), np.zeros(query.mask.shape, dtype)
        start = shared, multipliers.numpy().astype(dtype)
        arguments = np.zeros(1, np.int64), self._layout, self._cells, settings, *start, support, query, results, logits

        work = tasks * rows * self._size * (settings.steps * settings.primal_steps + 1)
        threads = max(1, min(torch.get_num_threads(), tasks, work // _WORK_FOR_A_THREAD))
        with self._one_blas_thread() if query.mask.shape[1] * self._largest >= _THREADED_PRODUCT else nullcontext():
            waiting = [self._pool.submit(run_tasks, *arguments) for _ in range(threads - 1)]
            run_tasks(*arguments)
            for future in waiting:
                if not future.cancel():
                    future.result()
        return results, logits

    @contextmanager
    def _one_blas_thread(self) -> Iterator[None]:
        self._blas = self._blas or ThreadpoolController().select(user_api="blas")
        with GLOBAL_SETTINGS, self._blas.limit(limits=1):
            yield
