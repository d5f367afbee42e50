"""Getting logits out of a user's model and batches."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_fairmeta.errors import InputError, warn
from lightning_fairmeta.fairbatch.loaders import SideLoader
from lightning_fairmeta.functional.networks import evaluating

Forward = Callable[[Any, Any], Any] | str | None
_WAY_OUT = "Give forward= a function of (module, batch) that returns the logits, or the name of such a method."


def check_forward(forward: Any) -> None:
    """Refuse a ``forward`` that is neither a function nor a name."""
    if not (forward is None or isinstance(forward, str) or callable(forward)):
        raise InputError(f"forward is a {type(forward).__name__}. {_WAY_OUT}")


@dataclass(frozen=True)
class Model:
    """A module, with the way in which training would hand it a batch."""

    module: nn.Module
    forward: Forward
    prepare: Callable[[Any], Any]
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext

    def logits(self, batch: Any) -> np.ndarray:
        """Score a batch, and leave the module as it was."""
        with evaluating(self.module), torch.no_grad():
            batch = self.prepare(batch)
            with self.precision():
                output = self._call(batch)
        output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = f"tensor of {output.dtype}" if isinstance(output, Tensor) else type(output).__name__
            raise InputError(f"FairBatch needs a tensor of logits, but the module gave a {found}. {_WAY_OUT}")
        return output.detach().cpu().double().numpy()

    def _call(self, batch: Any) -> Any:
        if isinstance(self.forward, str):
            if not callable(method := getattr(self.module, self.forward, None)):
                raise InputError(f"{type(self.module).__name__} has no method {self.forward!r}. {_WAY_OUT}")
            return method(batch)
        if self.forward is not None:
            return self.forward(self.module, batch)
        if not isinstance(batch, list | tuple):
            raise InputError(f"FairBatch calls module(batch[0]), but a batch is a {type(batch).__name__}. {_WAY_OUT}")
        try:
            return self.module(batch[0])
        except (NotImplementedError, TypeError) as error:
            raise InputError(f"FairBatch called module(batch[0]), which failed: {error}. {_WAY_OUT}") from error


class LoaderScorer:
    """Scores rows of a training loader's data set, in batches no larger than its own."""

    def __init__(self, loader: DataLoader, model: Model, classes: int) -> None:
        self._model, self._classes = model, classes
        self._whole = SideLoader(loader, loader.num_workers)
        self._sample = SideLoader(loader, math.ceil(loader.num_workers / 4))

    def __call__(self, batches: Iterator[np.ndarray], whole_pass: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        asked, answered = itertools.tee(batches)
        loaded = (self._whole if whole_pass else self._sample).load(rows.tolist() for rows in asked)
        for batch, rows in zip(loaded, answered, strict=True):
            yield rows, self._logits(batch, len(rows))

    def _logits(self, batch: Any, rows: int) -> np.ndarray:
        logits = self._model.logits(batch)
        if self._classes == 2 and logits.shape in ((rows,), (rows, 1), () if rows == 1 else None):
            return logits.reshape(rows, 1)
        if logits.shape == (rows, self._classes) or (rows == 1 and logits.shape == (self._classes,)):
            return logits.reshape(rows, self._classes)
        wanted = f"({rows},), ({rows}, 1) or " * (self._classes == 2) + f"({rows}, {self._classes})"
        raise InputError(
            f"The logits of {rows} rows have shape {logits.shape}, but the {self._classes} labels in targets need "
            f"{wanted}. {_WAY_OUT}"
        )

    def try_out(self, rows: np.ndarray, labels: np.ndarray) -> None:
        """Score one batch, so that a mistake shows before the first step, and compare its labels with ``labels``."""
        batch = next(self._sample.load(iter([rows.tolist()])))
        parts = batch.values() if isinstance(batch, Mapping) else batch[1:] if isinstance(batch, list | tuple) else []
        columns = [part.flatten().tolist() for part in parts if isinstance(part, Tensor) and part.numel() == len(rows)]
        columns = [column for column in columns if 2 <= len(set(column)) <= self._classes]
        if columns and not any(len(set(zip(labels, column, strict=True))) == len(set(labels)) for column in columns):
            warn(
                "targets does not agree with the labels in the loader's batches. If targets and groups are not in "
                "the data set's order, FairBatch steers by the wrong rows and its figures mean nothing."
            )
        self._logits(batch, len(rows))
