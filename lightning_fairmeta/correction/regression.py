"""The models that suit each type of label: its regression, its calibration of scores, and its correction."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax
from sklearn.linear_model import Ridge
from torch import Tensor

from lightning_fairmeta.correction.binary import BinaryCorrection
from lightning_fairmeta.correction.calibration import Curve, calibrate
from lightning_fairmeta.correction.classes import ClassCorrection
from lightning_fairmeta.correction.logistic import fit_logistic, one_thread
from lightning_fairmeta.correction.numbers import NumberCorrection
from lightning_fairmeta.correction.prior import Correction
from lightning_fairmeta.labels import LabelType


@dataclass(frozen=True)
class Regression(ABC):
    """Fits the logits of one type of label, to features or to another model's scores.

    Attributes:
        correction: The class that makes the decisions from such logits fair.
    """

    label_type: LabelType
    correction: ClassVar[type[Correction]]

    @abstractmethod
    def fit(self, features: Tensor, targets: Tensor, strength: float = 1.0) -> Tensor:
        """Return weights of (*shape, features + 1), with the bias last. A higher strength penalises them less."""

    @abstractmethod
    def constant(self, targets: np.ndarray) -> Any:
        """Return the logits that fit best without any feature. Half a row of each class keeps them finite."""

    @abstractmethod
    def calibrate_scores(self, scores: np.ndarray, targets: np.ndarray) -> list[Curve]:
        """Return the calibration of each column of scores of (rows, outputs)."""

    def rescale(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slope and the bias that calibrate some logits."""
        slope, bias = self.fit(logits[:, None], targets)
        return slope, bias

    def _straight_lines(self, scores: np.ndarray, targets: np.ndarray) -> list[Curve]:
        """Return calibrations of one slope. Unlike ranks, they hold well beyond the most extreme scores."""
        mean = scores.mean(0)
        scale = (scores - mean).std()
        standardised = torch.from_numpy((scores - mean) / scale).reshape(-1, *self.label_type.shape)
        slope, bias = self.rescale(standardised, torch.tensor(targets))
        # A power of two, so that the stored ends do not give the most extreme score away.
        reach = scale * 2 ** np.ceil(np.log2(2 * float(standardised.abs().max())))
        ends = np.stack([mean - reach, mean + reach])
        logits = slope.numpy() * (ends - mean) / scale + bias.numpy()
        return list(zip(ends.T, logits.T, strict=True))


class _Logistic(Regression):
    correction = BinaryCorrection

    def fit(self, features: Tensor, targets: Tensor, strength: float = 1.0) -> Tensor:
        negative, positive = fit_logistic(features, targets, 2, strength)
        return positive - negative

    def constant(self, targets: np.ndarray) -> Any:
        rate = (targets.sum() + 0.5) / (len(targets) + 1)
        return np.log(rate / (1 - rate))

    def calibrate_scores(self, scores: np.ndarray, targets: np.ndarray) -> list[Curve]:
        return [calibrate(scores[:, 0], targets)]


class _Multinomial(Regression):
    correction = ClassCorrection

    def fit(self, features: Tensor, targets: Tensor, strength: float = 1.0) -> Tensor:
        return fit_logistic(features, targets, self.label_type.num_classes, strength)

    def constant(self, targets: np.ndarray) -> Any:
        return log_softmax(np.log(np.bincount(targets.astype(int), minlength=self.label_type.num_classes) + 0.5))

    def rescale(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return one slope for all classes and a bias for each, under a standard normal prior."""
        values = logits.numpy()
        indicators = self.label_type.outcomes(targets).numpy()

        def negative_log_posterior(weights: np.ndarray) -> tuple[float, np.ndarray]:
            log_probabilities = log_softmax(weights[0] * values + weights[1:], axis=1)
            errors = np.exp(log_probabilities) - indicators
            value = weights @ weights / 2 - (indicators * log_probabilities).sum()
            gradient = weights + np.r_[(errors * values).sum(), errors.sum(0)]
            return value, gradient

        start = np.r_[1.0, np.zeros(self.label_type.num_classes)]
        weights = torch.from_numpy(minimize(negative_log_posterior, start, jac=True, method="L-BFGS-B", tol=1e-12).x)
        return weights[0], weights[1:]

    def calibrate_scores(self, scores: np.ndarray, targets: np.ndarray) -> list[Curve]:
        """Calibrate each class against the rest, which suits probabilities, or take the scores as logits if better."""
        indicators = targets == np.arange(scores.shape[1])[:, None]
        against_rest = [(knots, log_expit(logits)) for knots, logits in map(calibrate, scores.T, indicators)]
        every_row = torch.ones(len(targets), dtype=torch.bool)

        def loss(curves: list[Curve]) -> float:
            logits = np.array([np.interp(column, *curve) for column, curve in zip(scores.T, curves, strict=True)])
            return float(self.label_type.loss(torch.tensor(logits).T, torch.tensor(targets), every_row))

        return min(against_rest, self._straight_lines(scores, targets), key=loss)


class _Ridge(Regression):
    correction = NumberCorrection

    def fit(self, features: Tensor, targets: Tensor, strength: float = 1.0) -> Tensor:
        with one_thread():
            model = Ridge(alpha=1 / strength).fit(features.double().numpy(), targets.double().numpy())
        return torch.from_numpy(np.r_[model.coef_, model.intercept_])

    def constant(self, targets: np.ndarray) -> Any:
        return targets.mean()

    def calibrate_scores(self, scores: np.ndarray, targets: np.ndarray) -> list[Curve]:
        return self._straight_lines(scores, targets)


_REGRESSIONS: dict[str, type[Regression]] = {"binary": _Logistic, "multiclass": _Multinomial, "continuous": _Ridge}


def regression_for(label_type: LabelType) -> Regression:
    """Return the models of a type of label. This is the correction's one lookup by that type."""
    return _REGRESSIONS[label_type.name](label_type)
