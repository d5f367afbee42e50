"""Finding the labels in a loader's batches, to check that FairBatch has the same rows and classes in mind."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.fairbatch.coding import LabelCodes
from lightning_fairmeta.fairbatch.loaders import SideLoader
from lightning_fairmeta.fairbatch.logits import Model
from lightning_fairmeta.features.items import LABEL_KEYS

Candidates = dict[Any, list[Any]]
"""The parts of some batches that could be their labels, by key or place, the likeliest first."""
USUAL_PLACES = (*LABEL_KEYS, 1)
REORDERED = (
    "collate_fn changes the order of a batch's rows, as by sorting, so FairBatch cannot tell whose score is whose. "
    "Keep their order, or put the label and the group into the batches, name them, and give lever='weights'."
)
_ROWS_TO_COMPARE = 128
"""So many rows nearly always hold a label that one row in twenty has."""


@dataclass(frozen=True)
class BatchLabels:
    """Where a batch holds its labels, and the class that some of the values there stand for."""

    place: Any
    classes: dict[Any, int]


def candidates(batch: Any, rows: int) -> Candidates:
    """Return those parts of a batch that have one value for each row.

    Weights over classes give their mean class, and several labels give a tuple.
    """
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
        elif isinstance(part, Tensor) and part.ndim == 2 and len(part) == rows:
            if _is_distribution(part):
                found[place] = (part.cpu().double() * torch.arange(part.shape[1])).sum(1).tolist()
            elif place in USUAL_PLACES and ((part == 0) | (part == 1)).all():
                found[place] = list(map(tuple, part.tolist()))
    return found


def _is_distribution(part: Tensor) -> bool:
    """Say whether each row is one-hot, or a smoothed or mixed form of that."""
    return bool((part >= 0).all() and ((part.sum(1) - 1).abs() < 0.01).all())


def joined(batches: Sequence[Candidates]) -> Candidates:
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
    single = {place: values for place, values in found.items() if not isinstance(values[0], tuple)}
    return {place: values for place, values in single.items() if 2 <= len(set(values)) <= classes}


def _following(found: Candidates, codes: list[int]) -> Candidates:
    """Return the candidates whose value follows from each row's code, where it has one."""
    following = {}
    for place, values in found.items():
        pairs = {(code, value) for code, value in zip(codes, values, strict=True) if code >= 0}
        if len(pairs) == len(set(codes) - {-1}):
            following[place] = values
    return following


def _likeliest(found: Candidates) -> Candidates:
    return {place: values for place, values in found.items() if place in USUAL_PLACES} or found


def _several_labels(found: Candidates, width: int) -> list[np.ndarray]:
    """Return the candidates that have so many labels for each row."""
    return [np.array(values) for values in found.values() if isinstance(values[0], tuple) and len(values[0]) == width]


def contradict(found: Candidates, labels: np.ndarray, groups: np.ndarray, classes: int) -> bool:
    """Say whether batches seem to hold labels, and none of their parts follows from the given (rows, outputs)."""
    if labels.shape[1] > 1:
        agree = [((values == labels) | (labels < 0)).all() for values in _several_labels(found, labels.shape[1])]
        return bool(agree) and not any(agree)
    counted = labels[:, 0] >= 0
    found = {place: list(itertools.compress(values, counted)) for place, values in found.items()}
    if not counted.any() or _following(_like_labels(found, classes), labels[counted, 0].tolist()):
        return False
    suspects = _like_labels(_likeliest(found), classes)
    return suspects.keys() != _following(suspects, groups[counted].tolist()).keys()


def try_out(
    loader: SideLoader,
    model: Model,
    batches: Iterator[np.ndarray],
    names: LabelCodes,
    codes: tuple[np.ndarray, np.ndarray],
    check: bool,
) -> BatchLabels | None:
    """Score a batch, so that a mistake shows before the first step, and find the labels in a few.

    Args:
        codes: The labels of all rows as (rows, outputs), and their groups.
    """
    first = next(batches)
    size = len(first)
    asked = [first, *itertools.islice(batches, (_ROWS_TO_COMPARE - 1) // size)]
    # Random transforms would otherwise use up numbers, and a resumed run twice as many.
    with torch.random.fork_rng(devices=[]):
        loaded = loader.load(rows.tolist() for rows in [first, first[::-1], *asked, *asked])
        batch = next(loaded)
        if reorders(batch, next(loaded), size):
            raise InputError(f"The loader's {REORDERED}")
        each = [candidates(other, size) for other in loaded]
        logits = names.split(model.logits(batch), size)[0]
    found = joined(each[: len(asked)])
    again = joined(each[len(asked) :])
    # Labels that change from one loading to the next, as under mixup, contradict nothing.
    are_fixed = pd.DataFrame(_likeliest(found)).equals(pd.DataFrame(_likeliest(again)))
    asked_rows = np.concatenate(asked)
    labels = codes[0][asked_rows]
    groups = codes[1][asked_rows]
    if check and are_fixed and contradict(found, labels, groups, len(names.names)):
        raise InputError(
            "targets does not agree with the labels in the loader's batches, so FairBatch would steer by the wrong "
            "rows. Give targets and groups in the data set's order, or by the names of their columns. If the batches "
            "hold other labels on purpose, give check=False."
        )
    if len(names.outputs) > 1:
        return None
    if check and _several_labels(found, logits.shape[1]):
        raise InputError(
            f"The batches hold {logits.shape[1]} independent labels a row, and FairBatch would take their logits "
            "for the classes of one. Give all of them as targets, or give forward= a function that picks one logit."
        )
    for place, values in _following(_like_labels(found, len(names.names)), labels[:, 0].tolist()).items():
        classes = dict(zip(values, labels[:, 0].tolist(), strict=True))
        if len(classes) == len(set(labels[:, 0])):
            if check:
                _check_numbering(classes, names.names)
            return BatchLabels(place, classes)
    return None


def _check_numbering(classes: dict[Any, int], names: list[Any]) -> None:
    """Refuse batches that number the labels in another order than FairBatch reads the model's outputs."""
    if not set(classes) <= set(range(len(names))):
        return
    order = [classes[value] for value in sorted(classes)]
    if order != sorted(order):
        raise InputError(
            f"The batches number the labels in the order {quoted(names[label] for label in order)}, but FairBatch "
            f"takes the model's outputs to be in the order {quoted(names)}, and would steer the wrong class. Give the "
            "batches' order as classes=. If the training step numbers them anew, give check=False."
        )
