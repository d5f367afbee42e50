"""Hands tensors to the kernel, and its results back."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn

from lightning_fairmeta.backends.fused.heads import Settings
from lightning_fairmeta.backends.fused.kernel import Batch
from lightning_fairmeta.backends.fused.layout import read_layout
from lightning_fairmeta.backends.fused.threads import Inputs, Run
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
        self._shape = loop.label_type.shape
        self._cells = loop.constraint.cells().expand(2, -1, -1).contiguous().numpy()
        self._layout, self._places = read_layout(network)
        self._kind = next(network.parameters()).detach().numpy().dtype
        self._size = int(self._layout.weight_starts[-1])
        self._largest = int(np.diff(self._layout.weight_starts).max())
        # A layer without a bias has zeros in its place, which come from the end of the joined parameters.
        self._sources = np.full(self._size, len(self._places))
        self._sources[self._places] = np.arange(len(self._places))
        self._training = Settings(
            steps=int(loop.steps),
            primal_steps=int(loop.primal_steps),
            lr=float(loop.lr),
            dual_lr=float(loop.dual_lr),
            tolerance=float(loop.constraint.tolerance),
            centred=loop.constraint.centred,
            on_probability=loop.constraint.score == "probability",
            link=int(loop.label_type.link),
            outputs=loop.label_type.num_outputs,
            order=1 if loop.first_order else 2,
        )
        self._pool = ThreadPoolExecutor(thread_name_prefix="fairmeta")
        self._blas: ThreadpoolController | None = None
        self._run: Run | None = None

    def adapt(self, support: Rows, multipliers: Tensor) -> Adapted:
        inputs = self._inputs(Episodes(support, support), multipliers)
        run = Run(self._layout, self._cells, self._training._replace(order=0), inputs, repeats=False)
        results, _ = self._complete(run, inputs)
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
        if self._count_helpers(episodes.support) and not self._is_large(episodes.query):
            inputs = self._inputs(episodes, multipliers)
            self._start(self._training_run(inputs), inputs)

    def meta_gradient(self, episodes: Episodes, multipliers: Tensor) -> MetaGradient:
        inputs = self._inputs(episodes, multipliers)
        run = self._training_run(inputs)
        results, logits = run.finish() if run.is_working_on(inputs) else self._complete(run, inputs)
        means = np.add.reduce(results) / len(results)
        return MetaGradient(
            gradient=torch.from_numpy(means.take(self._places)),
            violations=torch.from_numpy(means[self._size : -1]),
            loss=torch.from_numpy(means[-1, ...]),
            logits=torch.from_numpy(logits.reshape(*inputs.query.mask.shape, *self._shape).copy()),
        )

    def _batch(self, rows: Rows) -> Batch:
        if rows.features.shape[2:] != (self._layout.widths[0],):
            raise InputError(
                f"The network takes {self._layout.widths[0]} features, but a row has shape "
                f"{tuple(rows.features.shape[2:])}. Size its first layer by data.num_features."
            )
        kinds: tuple[Any, ...] = (self._kind, self._kind, np.int64, np.bool_)
        return Batch(
            *(np.ascontiguousarray(part.numpy(force=True), kind) for part, kind in zip(rows, kinds, strict=True))
        )

    def _inputs(self, episodes: Episodes, multipliers: Tensor) -> Inputs:
        """Return the kernel's inputs. It checks no bounds, so their shapes are checked here."""
        if multipliers.shape != (constraints := self._cells.shape[2] * self._training.outputs,):
            raise InputError(
                f"There are {constraints} constraints, but multipliers has shape {tuple(multipliers.shape)}."
            )
        parameters = [parameter.numpy(force=True) for parameter in self._parameters.values()]
        weights = np.concatenate([*parameters, np.zeros(1, self._kind)], axis=None).take(self._sources)
        return Inputs(weights, multipliers.numpy().astype(self._kind), *map(self._batch, episodes))

    def _training_run(self, inputs: Inputs) -> Run:
        if self._run is None or not self._run.fits(inputs):
            self._run = Run(self._layout, self._cells, self._training, inputs, repeats=True)
        return self._run

    def _start(self, run: Run, inputs: Inputs) -> None:
        for rows in (inputs.support, inputs.query):
            # Without a sign, a negative code is a large one.
            if ((rows.groups.view(np.uint64) >= self._cells.shape[1]) & rows.mask).any():
                raise IndexError("a group code is out of range")
        run.start(inputs, self._count_helpers(inputs.support), self._pool)

    def _complete(self, run: Run, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        with self._one_blas_thread() if self._is_large(inputs.query) else nullcontext():
            self._start(run, inputs)
            return run.finish()

    def _count_helpers(self, support: Rows | Batch) -> int:
        tasks, rows = support.mask.shape
        work = tasks * rows * self._size * (self._training.steps * self._training.primal_steps + 1)
        return max(1, min(torch.get_num_threads(), tasks, work // _WORK_FOR_A_THREAD)) - 1

    def _is_large(self, query: Rows | Batch) -> bool:
        return query.mask.shape[1] * self._largest >= _THREADED_PRODUCT

    @contextmanager
    def _one_blas_thread(self) -> Iterator[None]:
        self._blas = self._blas or ThreadpoolController().select(user_api="blas")
        with GLOBAL_SETTINGS, self._blas.limit(limits=1):
            yield
