"""From the scores of the user's model to logits, for each type of label."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import log_expit

from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.correction.calibration import calibrate, check_score, ranking
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.labels.columns import upper_half

Curve = tuple[np.ndarray, np.ndarray]
"""Rising scores, and their logits."""
# Another order of the columns must add this much to the areas under their ROC curves.
_BETTER_ORDER = 0.05


def score_names(given: Any, labels: LabelType) -> list[Any]:
    """Give the column for each of the model's outputs, from a name, a list, or a mapping from each class."""
    wanted, names = (
        labels.num_outputs,
        list(given.values()) if isinstance(given, Mapping) else as_list(given),
    )
    if len(names) != wanted or len(set(names)) != wanted:
        each = f"a column of its own for each of the classes {quoted(labels.class_names)}" if wanted > 1 else "one"
        raise InputError(
            f"score_column names {counted(len(set(names)), 'column')}, but target_type={labels.name!r} needs {each}."
        )
    if isinstance(given, Mapping) and wanted > 1:
        codes = labels.transform(pd.Series(list(given), name="score_column", dtype=object))
        if sorted(codes) != list(range(wanted)):
            raise InputError(f"score_column must name each of the classes {quoted(labels.class_names)} once.")
        return [names[place] for place in codes.argsort()]
    return names


def _binary(scores: np.ndarray, targets: np.ndarray, names: list[str], labels: LabelType) -> list[Curve]:
    check_score(scores[:, 0], targets, names[0], "the positive label gets likelier", "positive=")
    return [calibrate(scores[:, 0], targets)]


def _lines(scores: np.ndarray, targets: np.ndarray, labels: LabelType) -> list[Curve]:
    """Give straight lines of one slope. Unlike ranks, they hold some way beyond the scores of training."""
    mean, scale, shape = scores.mean(0), (scores - scores.mean(0)).std(), labels.shape
    values = torch.from_numpy((scores - mean) / scale).reshape(-1, *shape)
    slope, bias = (part.numpy() for part in regression_for(labels).rescale(values, torch.tensor(targets)))
    reach = np.maximum(np.ptp(scores, axis=0), scale) / 2
    ends = np.stack([scores.min(0) - reach, scores.max(0) + reach])
    return list(zip(ends.T, (slope * (ends - mean) / scale + bias).T, strict=True))


def _number(scores: np.ndarray, targets: np.ndarray, names: list[str], labels: LabelType) -> list[Curve]:
    check_score(scores[:, 0], upper_half(targets), names[0], "the label rises", "target=")
    return _lines(scores, targets, labels)


def _classes(scores: np.ndarray, targets: np.ndarray, names: list[str], labels: LabelType) -> list[Curve]:
    """Calibrate each class against the rest, which suits probabilities, or else take the scores as logits."""
    marks, centred = (targets[:, None] == np.arange(len(names))).T, (scores - scores.mean(1, keepdims=True)).T
    check_score(
        (centred - centred.mean(1, keepdims=True)).ravel(),
        marks.ravel(),
        ", ".join(names),
        "its class gets likelier",
        "the columns' order",
    )
    step = max(1, len(targets) * len(names) // 20_000)
    areas = np.array([[ranking(own[::step], marked[::step])[0] for own in centred] for marked in marks])
    if areas[order := linear_sum_assignment(areas, maximize=True)].sum() > areas.trace() + _BETTER_ORDER:
        warn(
            f"The scores {quoted(names)} are taken for the classes {quoted(labels.class_names)}, but fit them better "
            f"as {quoted(names[place] for place in order[1])}. Give score_column a mapping from class to column."
        )
    curves = [calibrate(own, marked) for own, marked in zip(scores.T, marks, strict=True)]

    def loss(curves: list[Curve]) -> float:
        logits = torch.tensor(np.array([np.interp(own, *curve) for own, curve in zip(scores.T, curves, strict=True)]))
        return float(labels.loss(logits.T, torch.tensor(targets), torch.ones(len(targets), dtype=torch.bool)))

    return min([(knots, log_expit(logits)) for knots, logits in curves], _lines(scores, targets, labels), key=loss)


_CALIBRATIONS: dict[str, Callable[..., list[Curve]]] = {
    "binary": _binary,
    "multiclass": _classes,
    "continuous": _number,
}


def fit_score_columns(
    scores: np.ndarray, targets: np.ndarray, names: list[str], labels: LabelType
) -> list[ScoreColumn]:
    """Calibrate scores of (rows, outputs), and refuse those that cannot predict the label."""
    curves = _CALIBRATIONS[labels.name](scores, targets, names, labels)
    return [
        ScoreColumn(name, "number", *map(np.ndarray.tolist, curve)) for name, curve in zip(names, curves, strict=True)
    ]
