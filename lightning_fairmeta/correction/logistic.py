"""Logistic regression, from tensors to weights."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightning_fairmeta.processes import GLOBAL_SETTINGS

_STRENGTHS = (0.1, 0.01, 1.0)
_ABSENT = -10.0


def fit_logistic(
    features: Tensor,
    classes: Tensor,
    count: int,
    held_out: Sequence[Tensor] = (),
    strengths: Sequence[float] = _STRENGTHS,
) -> Tensor:
    """Give (count, features + 1) weights, with the bias last, whose softmax is the chance of each class.

    ``held_out``, features and classes, chooses among ``strengths``, scikit-learn's C. Without it the first serves.
    """
    choices = strengths if len(held_out) and len(held_out[0]) else strengths[:1]
    fits = [_fit(features.numpy(), classes.long().numpy(), count, strength) for strength in choices]
    if len(fits) == 1:
        return fits[0]
    rows, answers = held_out[0].double(), held_out[1].long()
    return min(fits, key=lambda fit: float(cross_entropy(rows @ fit[:, :-1].T + fit[:, -1], answers)))


def fit_binary_logistic(
    features: Tensor, targets: Tensor, held_out: Sequence[Tensor] = (), strengths: Sequence[float] = _STRENGTHS
) -> Tensor:
    """Give the (features + 1,) weights of the logit of class 1."""
    return fit_logistic(features, targets, 2, held_out, strengths).diff(dim=0)[0]


def _fit(features: np.ndarray, classes: np.ndarray, count: int, strength: float) -> Tensor:
    weights, present = np.zeros((count, features.shape[1] + 1)), np.unique(classes)
    weights[np.setdiff1d(range(count), present), -1] = _ABSENT
    if len(present) > 1:
        # One thread is faster at this size, and gives the same result on every process.
        with GLOBAL_SETTINGS, warnings.catch_warnings(), threadpool_limits(1):
            warnings.simplefilter("ignore", ConvergenceWarning)
            model = LogisticRegression(C=strength, max_iter=300).fit(features.astype(np.float64), classes)
        weights[present[-len(model.coef_) :]] = np.c_[model.coef_, model.intercept_]
    return torch.from_numpy(weights)
