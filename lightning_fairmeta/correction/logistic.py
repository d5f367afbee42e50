"""Logistic regression, from tensors to weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController
from torch import Tensor

from lightning_fairmeta.processes import GLOBAL_SETTINGS

STRENGTHS = (0.1, 0.01, 1.0)
"""The values of scikit-learn's C to choose from, the usual one first."""
ABSENT = -10.0
"""The logit of a class that no row has: finite, at a probability of one in 22,000."""
_IGNORE_CONVERGENCE = ("ignore", None, ConvergenceWarning, None, 0)
_thread_pools = cache(ThreadpoolController)


@contextmanager
def one_thread() -> Iterator[None]:
    """Fit with scikit-learn on one thread, which gives the same result on every process."""
    with GLOBAL_SETTINGS, _thread_pools().limit(limits=1):
        # In place, since catch_warnings would bring back any filter that another thread had set for a moment.
        filters: Any = warnings.filters
        filters.insert(0, _IGNORE_CONVERGENCE)
        try:
            yield
        finally:
            filters.remove(_IGNORE_CONVERGENCE)


def fit_logistic(features: Tensor, classes: Tensor, count: int, strength: float = 1.0) -> Tensor:
    """Return weights of (count, features + 1), with the bias last, for the logit of each of ``count`` classes."""
    weights = np.zeros((count, features.shape[1] + 1))
    present = classes.long().unique().numpy()
    weights[np.setdiff1d(range(count), present), -1] = ABSENT
    if len(present) > 1:
        with one_thread():
            model = LogisticRegression(C=strength, max_iter=300).fit(features.double().numpy(), classes.long().numpy())
        # Of two classes, scikit-learn gives weights only to the second.
        weights[present[-len(model.coef_) :]] = np.c_[model.coef_, model.intercept_]
    return torch.from_numpy(weights)


def linear_logits(weights: Tensor, features: Tensor) -> Tensor:
    """Return the logits of (rows, features) under weights of (..., features + 1), with the bias last."""
    return torch.inner(features.to(weights.dtype), weights[..., :-1]) + weights[..., -1]
