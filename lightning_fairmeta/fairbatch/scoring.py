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
REORDERED = (
    "collate_fn changes the order of a batch's rows, as by sorting, so FairBatch cannot tell whose score is whose. "
    "Keep their order, and sort inside the model if it needs that."
)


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


def _is_one_hot(part: Tensor) -> bool:
    return bool(((part == 0) | (part == 1)).all() and (part.sum(1) == 1).all())


def reorders(batch: Any, reversed_batch: Any, rows: int) -> bool:
    """Say whether a loader changes the order of rows, from a batch and one whose rows it was asked for backward."""
    forward, backward = label_columns(batch, rows), label_columns(reversed_batch, rows)
    # Mixed or jittered values show nothing.
    telling = [at for at, own in forward.items() if len(set(own)) > 1 and sorted(own) == sorted(backward.get(at, ()))]
    return bool(telling) and not any(forward[place] == backward[place][::-1] for place in telling)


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
        elif isinstance(part, Tensor) and part.ndim == 2 and len(part) == rows and _is_one_hot(part):
            found[place] = part.argmax(1).tolist()
    return found


@dataclass(frozen=True)
class BatchLabels:
    """Where a batch holds its labels, and the class that some of the values there stand for."""

    place: Any
    classes: dict[Any, int]

    @classmethod
    def find(cls, columns: dict[Any, list[Any]], codes: list[int], labels: list[Any]) -> "BatchLabels | None":
        """Find the column that divides some rows as their labels do, and warn if it numbers them otherwise."""
        for place, column in _of_classes(columns, labels).items():
            if len(pairs := set(zip(column, codes, strict=True))) == len(set(codes)) == len(set(column)):
                if set(column) <= set(range(len(labels))) and any(value != code for value, code in pairs):
                    order = [labels[code] for _, code in sorted(pairs)]
                    warn(
                        f"The batches number the labels in the order {quoted(order)}, but FairBatch takes the model's "
                        f"outputs to be in the order {quoted(labels)}. If they follow the batches, it steers the wrong "
                        "class and its figures mean nothing. Give their order with classes=."
                    )
                return cls(place, dict(pairs))
        return None


def _of_classes(columns: dict[Any, list[Any]], labels: list[Any]) -> dict[Any, list[Any]]:
    return {place: column for place, column in columns.items() if 2 <= len(set(column)) <= len(labels)}


def joined(batches: list[dict[Any, list[Any]]]) -> dict[Any, list[Any]]:
    """Join the `label_columns` of some batches."""
    shared = [place for place in batches[0] if all(place in own for own in batches)]
    return {place: [value for own in batches for value in own[place]] for place in shared}


def contradict(columns: dict[Any, list[Any]], codes: list[int], labels: list[Any]) -> bool:
    """Say whether batches seem to hold labels, and none of their columns follows from the given ones."""
    usual = {place: column for place, column in columns.items() if place in (*LABEL_KEYS, 1)}
    agrees = (
        len(set(zip(own, codes, strict=True))) == len(set(codes)) for own in _of_classes(columns, labels).values()
    )
    return bool(_of_classes(usual or columns, labels)) and not any(agrees)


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
        *loaded, backward = self._sample.load(rows.tolist() for rows in [*asked, first[::-1]])
        columns, own = (
            joined([label_columns(batch, len(first)) for batch in loaded]),
            codes[np.concatenate(asked)].tolist(),
        )
        if reorders(loaded[0], backward, len(first)):
            warn(f"The loader's {REORDERED} Until then its figures mean nothing.")
        elif contradict(columns, own, labels):
            warn(
                "targets does not agree with the labels in the loader's batches. If targets and groups are not in "
                "the data set's order, FairBatch steers by the wrong rows and its figures mean nothing."
            )
        by_class(self._model.logits(loaded[0]), len(first), self._classes)
        return BatchLabels.find(columns, own, labels)
