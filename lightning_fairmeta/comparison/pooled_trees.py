"""scikit-learn's boosted trees for each type of label, giving what a network would."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingRegressor

from lightning_fairmeta.correction.calibration import calibrate
from lightning_fairmeta.correction.groups import TREE_SETTINGS, boosted_trees
from lightning_fairmeta.correction.logistic import ABSENT, one_thread
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.labels import LabelType


class PooledTrees(ABC):
    """Where the rows are too few for trees, every row gets the pooled rate."""

    def __init__(self, features: np.ndarray, targets: np.ndarray, label_type: LabelType) -> None:
        self.label_type, self.model = label_type, self._fit(features, targets)
        self.usual = regression_for(label_type).constant(targets)

    def _fit(self, features: np.ndarray, targets: np.ndarray) -> Any:
        return boosted_trees(features, targets.astype(int))

    @abstractmethod
    def _logits(self, features: np.ndarray) -> np.ndarray: ...

    def logits(self, features: np.ndarray) -> np.ndarray:
        if self.model is None or not len(features):
            return np.full((len(features), *self.label_type.shape), self.usual)
        with one_thread():
            return self._logits(features)

    def of_rows(self, rows: Rows) -> np.ndarray:
        flat = rows.features.flatten(0, rows.mask.ndim - 1).flatten(1)
        return self.logits(flat.double().numpy()).reshape(*rows.mask.shape, *self.label_type.shape)

    def calibration(self, logits: np.ndarray, targets: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        slope, bias = regression_for(self.label_type).rescale(torch.from_numpy(logits), torch.from_numpy(targets))
        return lambda new: slope.numpy() * new + bias.numpy()


class _OfBinary(PooledTrees):
    def _logits(self, features: np.ndarray) -> np.ndarray:
        return self.model.decision_function(features)

    def calibration(self, logits: np.ndarray, targets: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        curve = calibrate(logits, targets)
        return lambda new: np.interp(new, *curve)


class _OfClasses(PooledTrees):
    def _logits(self, features: np.ndarray) -> np.ndarray:
        logits = np.full((len(features), self.label_type.num_classes), ABSENT)
        logits[:, self.model.classes_] = np.log(self.model.predict_proba(features)).clip(ABSENT)
        return logits


class _OfNumbers(PooledTrees):
    def _fit(self, features: np.ndarray, targets: np.ndarray) -> Any:
        with one_thread():
            return HistGradientBoostingRegressor(**TREE_SETTINGS).fit(features, targets)

    def _logits(self, features: np.ndarray) -> np.ndarray:
        return self.model.predict(features)


_TREES: dict[str, type[PooledTrees]] = {"binary": _OfBinary, "multiclass": _OfClasses, "continuous": _OfNumbers}


def fit_trees(features: np.ndarray, targets: np.ndarray, label_type: LabelType) -> PooledTrees:
    return _TREES[label_type.name](features, targets, label_type)
