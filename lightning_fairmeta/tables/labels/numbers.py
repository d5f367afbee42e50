"""A label column of amounts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from lightning_fairmeta.errors import InputError, as_amount, warn
from lightning_fairmeta.functional.label_types import LabelType, NumberLabel
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.kinds import as_numbers, typed
from lightning_fairmeta.tables.labels.base import Columns, Labels, Terms

# Of a normal label, the farthest hundredth makes up 8% of the variance, and of incomes about half.
_FARTHEST, _THEIR_SHARE = 0.01, 0.75
# A gradient step on a label from further out can wreck a network.
_WILD = 10


class InUnit(nn.Module):
    """Gives a network's predictions in the label's unit."""

    def __init__(self, network: nn.Module, mean: float, scale: float) -> None:
        super().__init__()
        self.network, self.mean, self.scale = network, mean, scale

    def forward(self, features: Tensor) -> Tensor:
        return self.network(features) * self.scale + self.mean


@dataclass(frozen=True)
class NumberLabels(Labels):
    """A target is the label less ``mean``, over ``scale``. A model has the mean and standard deviation of training."""

    mean: float = 0.0
    scale: float = 1.0
    target_type, is_amount = "continuous", True

    @classmethod
    def check_settings(cls, positive: Any, balance_classes: bool = False) -> None:
        super().check_settings(positive)
        if balance_classes:
            raise NumberLabel().refuse("balance_classes=True", "Leave it out.")

    @classmethod
    def fit(cls, column: pd.Series, positive: Any, notation: Notation = UNKNOWN) -> "NumberLabels":
        return cls(str(column.name))

    @classmethod
    def of_tensors(cls) -> "NumberLabels":
        return cls("")

    def learned_on(self, targets: np.ndarray) -> "NumberLabels":
        if targets.min() == targets.max():
            raise InputError(f"The label {self.column!r} is {targets[0]:g} in every training row. Check target=.")
        warn(*self.about_extremes(targets))
        return self.scaled_to(targets)

    def scaled_to(self, targets: np.ndarray) -> "NumberLabels":
        return replace(self, mean=float(targets.mean()), scale=float(targets.std()))

    def about_extremes(self, targets: np.ndarray) -> list[str]:
        """Say so if a few values set the unit."""
        squares = np.sort((targets - targets.mean()) ** 2)
        if not (far := int(_FARTHEST * len(squares))) or squares[-far:].sum() <= _THEIR_SHARE * squares.sum():
            return []
        return [
            f"A few values of {self.column!r}, such as {targets[abs(targets - targets.mean()).argmax()]:.10g}, make up "
            "most of its standard deviation. Gaps are measured in that, and so will look small. Mend those cells, or "
            "take the logarithm."
        ]

    @property
    def label_type(self) -> LabelType:
        return NumberLabel(self.scale)

    @property
    def class_names(self) -> list[str]:
        return ["rows"]

    def transform(self, column: pd.Series, notation: Notation = UNKNOWN) -> np.ndarray:
        advice = "A continuous label must be a number. Mend those cells, or give target_type='multiclass'"
        return self.from_users(as_numbers(typed(column, "number", notation, advice), "number"))

    def recode(self, targets: np.ndarray, source: Any) -> np.ndarray:
        return self.from_users(super().recode(targets, source))

    def from_users(self, targets: Any) -> Any:
        return (targets - self.mean) / self.scale

    def wild(self, targets: np.ndarray) -> dict[int, str]:
        return {
            int(place): f"{as_amount(targets[place] * self.scale + self.mean)}, over {_WILD} standard deviations from "
            f"the mean of training, {as_amount(self.mean)}"
            for place in np.flatnonzero(abs(targets) > _WILD)
        }

    def predictions(self, logits: Tensor) -> Any:
        return logits.double().numpy() * self.scale + self.mean

    def scores(self, logits: Tensor) -> Columns:
        return {}

    def probabilities(self, logits: Tensor, index: pd.Index) -> Any:
        raise self.label_type.refuse("predict_proba", "Use predict, which gives the numbers.")

    def explain(self, terms: Terms) -> Columns:
        return {
            "prediction_before": self.predictions(terms.before),
            "task_shift": terms.shift.numpy() * self.scale,
            "correction": terms.correction.numpy() * self.scale,
            "prediction": self.predictions(terms.logits),
        }

    def exported(self, network: nn.Module) -> nn.Module:
        return InUnit(network, self.mean, self.scale).eval()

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
        return {"mean": means[0] * self.scale + self.mean}
