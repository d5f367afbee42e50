"""Scoring chosen rows of a loader's data set, and finding their labels in its batches."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.fairbatch.calling import LABEL_KEYS, WAY_OUT, Model
from lightning_fairmeta.fairbatch.loaders import SideLoader

_ROWS_TO_COMPARE = 32


def by_class(logits: np.ndarray, rows: int, classes: int) -> np.ndarray:
    """Give the logits of so many rows as (rows, 1) or (rows, classes), and refuse any others."""
    if classes == 2 and logits.shape in ((rows,), (rows, 1), () if rows == 1 else None):
        return logits.reshape(rows, 1)
    if logits.shape == (rows, classes) or (rows == 1 and logits.shape == (classes,)):
        return logits.reshape(rows, classes)
    wanted = f"({rows},), ({rows}, 1) or " * (classes == 2) + f"({rows}, {classes})"
    raise InputError(
        f"The logits of {rows} rows have shape {logits.shape}, but the {classes} labels in targets need {wanted}. "
        f"If the model has further classes, name them all with classes=. {WAY_OUT}"
    )


def label_columns(batch: Any, rows: int) -> dict[Any, list[Any]]:
    """Give those parts of a batch that could be its labels, by their key or place, the likeliest first."""
    parts = dict(
        batch.items() if isinstance(batch, Mapping) else enumerate(batch) if isinstance(batch, list | tuple) else ()
    )
    found = {}
    for place in sorted(parts, key=lambda place: place not in (*LABEL_KEYS, 1)):
        if isinstance(part := parts[place], list | tuple) and len(part) == rows and isinstance(part[0], str):
            found[place] = list(part)
        elif isinstance(part, Tensor) and part.numel() == rows:
            found[place] = part.flatten().tolist()
        elif isinstance(part, Tensor) and part.ndim == 2 and len(part) == rows and (part.sum(1) == 1).all():
            found[place] = part.argmax(1).tolist()
    return found


@dataclass(frozen=True)
class BatchLabels:
    """Where a batch holds its labels, and the class that some of the values there stand for."""

    place: Any
    classes: dict[Any, int]

    @classmethod
    def find(cls, columns: dict[Any, list[Any]], codes: list[int], labels: list[Any]) -> "BatchLabels | None":
        """Find the column that divides some rows as their labels do, and warn where it contradicts them."""
        columns = {place: column for place, column in columns.items() if 2 <= len(set(column)) <= len(labels)}
        for place, column in columns.items():
            if len(pairs := set(zip(column, codes, strict=True))) == len(set(codes)) == len(set(column)):
                if set(column) <= set(range(len(labels))) and any(value != code for value, code in pairs):
                    order = [labels[code] for _, code in sorted(pairs)]
                    warn(
                        f"The batches number the labels in the order {quoted(order)}, but FairBatch takes the model's "
                        f"outputs to be in the order {quoted(labels)}. If they follow the batches, it steers the wrong "
                        "class and its figures mean nothing. Give their order with classes=."
                    )
                return cls(place, dict(pairs))
        if columns:
            warn(
                "targets does not agree with the labels in the loader's batches. If targets and groups are not in "
                "the data set's order, FairBatch steers by the wrong rows and its figures mean nothing."
            )
        return None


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
            yield rows, by_class(self._model.logits(batch), len(rows), self._classes)

    def try_out(self, batches: Iterator[np.ndarray], codes: np.ndarray, labels: list[Any]) -> BatchLabels | None:
        """Score a batch, so that a mistake shows before the first step, and find the labels in a few."""
        asked = [first := next(batches), *itertools.islice(batches, (_ROWS_TO_COMPARE - 1) // len(first))]
        loaded = list(self._sample.load(rows.tolist() for rows in asked))
        each = [label_columns(batch, len(first)) for batch in loaded]
        columns = {
            place: [value for own in each for value in own[place]]
            for place in each[0]
            if all(place in own for own in each)
        }
        found = BatchLabels.find(columns, codes[np.concatenate(asked)].tolist(), labels)
        by_class(self._model.logits(loaded[0]), len(first), self._classes)
        return found
