"""Finding the labels in a loader's batches, to check that FairBatch has the same rows and classes in mind."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.fairbatch.logits import LABEL_KEYS, LoaderScorer, by_class

Candidates = dict[Any, list[Any]]
"""The parts of some batches that could be their labels, by key or place, the likeliest first."""
USUAL_PLACES = (*LABEL_KEYS, 1)
REORDERED = (
    "collate_fn changes the order of a batch's rows, as by sorting, so FairBatch cannot tell whose score is whose. "
    "Keep their order, and sort inside the model if it needs that."
)
_ROWS_TO_COMPARE = 32


@dataclass(frozen=True)
class BatchLabels:
    """Where a batch holds its labels, and the class that some of the values there stand for."""

    place: Any
    classes: dict[Any, int]


def candidates(batch: Any, rows: int) -> Candidates:
    """Return those parts of a batch that have one value for each row, or are one-hot."""
    if isinstance(batch, list | tuple):
        batch = dict(enumerate(batch))
    if not isinstance(batch, Mapping):
        return {}
    found = {}
    for place in sorted(batch, key=lambda place: place not in USUAL_PLACES):
        part = batch[place]
        if isinstance(part, list | tuple) and len(part) == rows and isinstance(part[0], str):
            found[place] = list(part)
        elif isinstance(part, Tensor) and part.numel() == rows:
            found[place] = part.flatten().tolist()
        elif isinstance(part, Tensor) and part.ndim == 2 and len(part) == rows and _is_one_hot(part):
            found[place] = part.argmax(1).tolist()
    return found


def _is_one_hot(part: Tensor) -> bool:
    return bool(((part == 0) | (part == 1)).all() and (part.sum(1) == 1).all())


def joined(batches: list[Candidates]) -> Candidates:
    """Join the candidates of some batches."""
    shared = [place for place in batches[0] if all(place in batch for batch in batches)]
    return {place: [value for batch in batches for value in batch[place]] for place in shared}


def reorders(batch: Any, reversed_batch: Any, rows: int) -> bool:
    """Say whether a loader changes the order of rows, from a batch and one whose rows it was asked for backward."""
    backward = candidates(reversed_batch, rows)
    # Mixed or jittered values show nothing.
    in_order = [
        values == backward[place][::-1]
        for place, values in candidates(batch, rows).items()
        if len(set(values)) > 1 and sorted(values) == sorted(backward.get(place, ()))
    ]
    return bool(in_order) and not any(in_order)


def _like_labels(found: Candidates, classes: int) -> Candidates:
    return {place: values for place, values in found.items() if 2 <= len(set(values)) <= classes}


def _following(found: Candidates, labels: list[int], classes: int) -> Candidates:
    """Return the candidates whose value follows from each row's label."""
    return {
        place: values
        for place, values in _like_labels(found, classes).items()
        if len(set(zip(values, labels, strict=True))) == len(set(labels))
    }


def contradict(found: Candidates, labels: list[int], classes: int) -> bool:
    """Say whether batches seem to hold labels, and none of their parts follows from the given ones."""
    usual = {place: values for place, values in found.items() if place in USUAL_PLACES}
    return bool(_like_labels(usual or found, classes)) and not _following(found, labels, classes)


def try_out(
    scorer: LoaderScorer, batches: Iterator[np.ndarray], row_labels: np.ndarray, names: list[Any]
) -> BatchLabels | None:
    """Score a batch, so that a mistake shows before the first step, and find the labels in a few."""
    first = next(batches)
    asked = [first, *itertools.islice(batches, (_ROWS_TO_COMPARE - 1) // len(first))]
    *loaded, backward = scorer.sample_loader.load(rows.tolist() for rows in [*asked, first[::-1]])
    found = joined([candidates(batch, len(first)) for batch in loaded])
    labels = row_labels[np.concatenate(asked)].tolist()
    if reorders(loaded[0], backward, len(first)):
        raise InputError(f"The loader's {REORDERED}")
    if contradict(found, labels, len(names)):
        warn(
            "targets does not agree with the labels in the loader's batches. If targets and groups are not in "
            "the data set's order, FairBatch steers by the wrong rows and its figures mean nothing."
        )
    by_class(scorer.model.logits(loaded[0]), len(first), len(names))
    for place, values in _following(found, labels, len(names)).items():
        classes = dict(zip(values, labels, strict=True))
        if len(classes) == len(set(labels)):
            _check_numbering(classes, names)
            return BatchLabels(place, classes)
    return None


def _check_numbering(classes: dict[Any, int], names: list[Any]) -> None:
    are_places = set(classes) <= set(range(len(names)))
    if are_places and any(value != label for value, label in classes.items()):
        order = [names[classes[value]] for value in sorted(classes)]
        warn(
            f"The batches number the labels in the order {quoted(order)}, but FairBatch takes the model's "
            f"outputs to be in the order {quoted(names)}. If they follow the batches, it steers the wrong "
            "class and its figures mean nothing. Give their order with classes=."
        )
