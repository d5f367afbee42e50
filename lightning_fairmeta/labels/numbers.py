"""A label that is a number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_DOWN, Context
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.sums import GroupSums, divide
from lightning_fairmeta.errors import InputError, as_amount, quoted
from lightning_fairmeta.labels.base import LabelType, Link, Terms
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.kinds import as_numbers, typed

if TYPE_CHECKING:
    from torch import Tensor

# Of a normal label, the farthest hundredth makes up 8% of the variance, and of incomes about half.
_FARTHEST = 0.01
_MOST_VARIANCE_OF_FARTHEST = 0.75
# A gradient step on a label from further out can wreck a network.
_WILD = 10
# Normal, uniform and exponential values have a standard deviation within this many upper quartiles of their deviations.
_MOST_QUARTILES = 1.5
# So few labels lie lower that a floor there costs no accuracy.
_FLOOR_QUANTILE = 0.002


def robust_spread(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the standard deviation of some numbers, but no more than the nearest three quarters allow.

    Values at the median do not count among those, since most rows may have one value, such as 0.

    >>> round(robust_spread(np.array([1.0, 2, 3, 4, 1e9]), np.ones(5)), 2)
    3.0
    """
    if not len(values) or values.min() == values.max():
        return 0.0
    deviations = np.abs(values - np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
    apart = deviations > 0
    quartile = np.quantile(deviations[apart], 0.75, weights=weights[apart], method="inverted_cdf")
    variance = np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)
    return float(min(np.sqrt(variance), _MOST_QUARTILES * quartile))


def _floor_of(labels: np.ndarray) -> float | None:
    """Return a low quantile of labels that are never negative, rounded down to one digit so that it tells of no row.

    It stays within a standard deviation of 0. Labels that lie far from 0 have no natural floor, and may well be lower
    at a new task.
    """
    if labels.min() < 0:
        return None
    low = min(np.quantile(labels, _FLOOR_QUANTILE), labels.std())
    return float(Context(prec=1, rounding=ROUND_DOWN).create_decimal(str(low)))


@dataclass(frozen=True)
class NumberLabel(LabelType):
    """Numbers, which the network predicts under the squared error. The gap is that of the groups' mean predictions.

    A target is the label less ``mean``, over ``scale``. A model has the mean and standard deviation of training.

    Attributes:
        floor: No prediction is lower. It is None where a label of training was negative.
    """

    mean: float = 0.0
    scale: float = 1.0
    floor: float | None = None

    name = "continuous"
    link = Link.IDENTITY
    is_amount = True
    widest_gap = math.inf
    gap_unit = " standard deviations"
    constraint_scores = ("logit",)
    measures = ("rmse", "correlation")
    other_gaps = ("distribution_gap",)
    # Predictions that vary this little explain at most 1% of the labels' variance.
    least_variety = 0.1
    worse = "higher RMSE"
    cost = "squared error, as a share of the label's variance"
    cost_heading = "error added"

    @property
    def class_names(self) -> list[str]:
        return ["rows"]

    @property
    def unit(self) -> float:
        return self.scale

    @property
    def chance(self) -> float:
        return 0.0

    @classmethod
    def fit(cls, column: pd.Series, positive: Any, notation: Notation = UNKNOWN) -> NumberLabel:
        return cls(str(column.name))

    @classmethod
    def of_tensors(cls) -> NumberLabel:
        return NUMBER

    def learned_on(self, targets: np.ndarray) -> NumberLabel:
        if targets.min() == targets.max():
            raise InputError(f"The label {self.column!r} is {targets[0]:g} in every training row. Check target=.")
        return replace(self, mean=float(targets.mean()), scale=float(targets.std()), floor=_floor_of(targets))

    def about_extremes(self, targets: np.ndarray) -> list[str]:
        """Return a note if a few outliers make up most of the variance."""
        squares = np.sort((targets - targets.mean()) ** 2)
        far = int(_FARTHEST * len(squares))
        if not far or squares[-far:].sum() <= _MOST_VARIANCE_OF_FARTHEST * squares.sum():
            return []
        return [
            f"A few values of {self.column!r} make up most of its standard deviation, and can hide a gap between the "
            "other values. Mend those cells, or take the logarithm."
        ]

    def transform(self, column: pd.Series, notation: Notation = UNKNOWN) -> np.ndarray:
        advice = "A continuous label must be a number. Mend those cells, or give target_type='multiclass'"
        return self.from_users(as_numbers(typed(column, "number", notation, advice), "number"))

    def recode(self, targets: np.ndarray, source: Any) -> np.ndarray:
        return self.from_users(super().recode(targets, source))

    def from_users(self, targets: Any) -> Any:
        return (targets - self.mean) / self.scale

    def to_users(self, targets: Any) -> Any:
        return targets * self.scale + self.mean

    def wild(self, targets: np.ndarray) -> np.ndarray:
        return np.flatnonzero(abs(targets) > _WILD)

    def check_targets(self, targets: Tensor, name: str) -> None:
        if len(wrong := targets[~targets.isfinite()]):
            raise InputError(f"{name} holds {quoted(wrong[:1])}. Give finite numbers, and mask rows without one.")

    def clamped(self, targets: Tensor) -> Tensor:
        return targets

    def classes_of(self, targets: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(targets), -1, 0)

    def _wanted_output(self) -> str:
        return "one number a row, of shape (rows,) or (rows, 1): end it with Linear(..., 1)."

    def _row_losses(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return (logits - targets.to(logits.dtype)).square()

    def can_learn_from(self, targets: Tensor, mask: Tensor) -> Tensor:
        return mask.any(-1)

    def decide(self, logits: Tensor) -> Tensor:
        return logits if self.floor is None else logits.clamp(min=self.from_users(self.floor))

    def performance(
        self,
        decisions: np.ndarray,
        targets: np.ndarray,
        index: Sequence[np.ndarray],
        shape: Sequence[int],
        weights: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        known = ~np.isnan(targets)
        values = np.stack([decisions, targets, decisions - targets], axis=1)[known]
        index = [*(codes[known] for codes in index), np.zeros(len(values), dtype=int)]
        sums = GroupSums.of_values(values, index, (*shape, 1), None if weights is None else weights[known])
        of_decisions, of_targets, of_errors = np.moveaxis(sums.compared().variances, -2, 0)
        correlation = divide((of_decisions + of_targets - of_errors) / 2, np.sqrt(of_decisions * of_targets))
        # A constant prediction counts as uncorrelated.
        correlation = np.where(of_decisions <= 1e-12 * of_targets, 0, correlation)
        return {
            "rmse": self.scale * np.sqrt(divide(sums.squares[..., 0, 2], sums.sizes)),
            "correlation": np.where(of_targets > 1e-12, correlation, np.nan),
        }

    def edge_over_chance(self, figure: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        return figure * np.sqrt(label_counts.sum(-1))

    def variety_in(self, sums: GroupSums) -> np.ndarray:
        return np.sqrt(sums.pooled().compared().variances[..., 0, 0])

    def describe_variety(self, decisions: float, labels: float | None = None) -> str:
        of_labels = "" if labels is None else f", and the labels one of {as_amount(self.unit * labels)}"
        return f"its predictions have a standard deviation of {as_amount(self.unit * decisions)}{of_labels}"

    def of_a_constant(self, label_variety: Any) -> Any:
        return self.scale * label_variety

    def merit(self, figures: Any) -> Any:
        return -figures["rmse"]

    def beats(self, first: Any, second: Any) -> Any:
        return first < second

    def could_match(self, others: Any, best: Any) -> Any:
        return ~(others["rmse_low"] > best["rmse_high"])

    def predictions(self, logits: Tensor) -> Any:
        amounts = self.to_users(logits.double().numpy())
        return amounts if self.floor is None else amounts.clip(min=self.floor)

    def scores(self, logits: Tensor) -> dict[str, Any]:
        return {}

    def probabilities(self, logits: Tensor, index: pd.Index) -> Any:
        raise self.refuse("predict_proba", "Use predict, which gives the numbers.")

    def explain(self, terms: Terms) -> dict[str, Any]:
        return {
            "prediction_before": self.predictions(terms.before),
            "task_shift": terms.shift.numpy() * self.scale,
            "task_head": terms.head.numpy() * self.scale,
            "correction": terms.correction.numpy() * self.scale,
            "prediction": self.predictions(terms.logits),
        }

    @property
    def predicted(self) -> str:
        return self.column

    def describe(self) -> dict[str, Any]:
        reading = (
            f"The label is a number with a mean of {as_amount(self.mean)}. Gaps are in its standard deviation, "
            f"{as_amount(self.scale)}."
        )
        return {"mean": self.mean, "standard_deviation": self.scale, "reading": reading}

    def name_means(self, means: Sequence[float]) -> dict[str, float]:
        return {"mean": self.to_users(means[0])}


NUMBER = NumberLabel("")
"""The label of ready tensors."""
