"""The linear model that suits each type of label."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import Ridge
from torch import Tensor

from lightning_fairmeta.correction.logistic import fit_logistic, one_thread
from lightning_fairmeta.labels import BINARY, LabelType


@dataclass(frozen=True)
class Regression(ABC):
    """Fits the logits that a network of that type of label gives."""

    label_type: LabelType

    @abstractmethod
    def fit(self, features: Tensor, targets: Tensor, strength: float = 1.0) -> Tensor:
        """Give weights of (*shape, features + 1), with the bias last. A higher strength penalises them less."""

    @abstractmethod
    def constant(self, targets: np.ndarray) -> Any:
        """Give the logits that fit best without any feature. Half a row of each class keeps them finite."""

    def rescale(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Give the slope and the bias that calibrate some logits."""
        slope, bias = self.fit(logits[:, None], targets)
        return slope, bias


class _Logistic(Regression):
    def fit(self, features: Tensor, targets: Tensor, strength: float = 1.0) -> Tensor:
        negative, positive = fit_logistic(features, targets, BINARY.num_classes, strength)
        return positive - negative

    def constant(self, targets: np.ndarray) -> Any:
        rate = (targets.sum() + 0.5) / (len(targets) + 1)
        return np.log(rate / (1 - rate))


class _Multinomial(Regression):
    def fit(self, features: Tensor, targets: Tensor, strength: float = 1.0) -> Tensor:
        return fit_logistic(features, targets, self.label_type.num_classes, strength)

    def constant(self, targets: np.ndarray) -> Any:
        return log_softmax(np.log(np.bincount(targets.astype(int), minlength=self.label_type.num_classes) + 0.5))

    def rescale(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        values, labels = logits.numpy(), self.label_type.outcomes(targets).numpy()

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logs = log_softmax(weights[0] * values + weights[1:], axis=1)
            errors = np.exp(logs) - labels
            return weights @ weights / 2 - (labels * logs).sum(), weights + np.r_[
                (errors * values).sum(), errors.sum(0)
            ]

        weights = torch.from_numpy(
            minimize(loss, np.eye(labels.shape[1] + 1)[0], jac=True, method="L-BFGS-B", tol=1e-12).x
        )
        return weights[0], weights[1:]


class _Ridge(Regression):
    def fit(self, features: Tensor, targets: Tensor, strength: float = 1.0) -> Tensor:
        with one_thread():
            model = Ridge(alpha=1 / strength).fit(features.double().numpy(), targets.double().numpy())
        return torch.from_numpy(np.r_[model.coef_, model.intercept_])

    def constant(self, targets: np.ndarray) -> Any:
        return targets.mean()


_REGRESSIONS: dict[str, type[Regression]] = {"binary": _Logistic, "multiclass": _Multinomial, "continuous": _Ridge}


def regression_for(label_type: LabelType) -> Regression:
    return _REGRESSIONS[label_type.name](label_type)
