"""scikit-learn's boosted trees for each type of label, giving what a network would."""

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


class PooledTrees:
    """Boosted trees on the rows of all tasks. Where those are too few for trees, every row gets the pooled rate."""

    model: Any

    def __init__(self, features: np.ndarray, targets: np.ndarray, label_type: LabelType) -> None:
        self.label_type = label_type
        self.constant = regression_for(label_type).constant(targets)
        if label_type.is_amount:
            with one_thread():
                self.model = HistGradientBoostingRegressor(**TREE_SETTINGS).fit(features, targets)
        else:
            self.model = boosted_trees(features, targets.astype(int))

    def logits(self, features: np.ndarray) -> np.ndarray:
        """Return the logits of features of (rows, columns)."""
        shape = (len(features), *self.label_type.shape)
        if self.model is None or not len(features):
            return np.full(shape, self.constant)
        with one_thread():
            if self.label_type.is_amount:
                return self.model.predict(features)
            if self.label_type.has_favourable:
                return self.model.decision_function(features)
            logits = np.full(shape, ABSENT)
            logits[:, self.model.classes_] = np.log(self.model.predict_proba(features)).clip(ABSENT)
            return logits

    def of_rows(self, rows: Rows) -> np.ndarray:
        """Return the logits of rows with any leading axes."""
        flat = rows.features.flatten(0, rows.mask.ndim - 1).flatten(1)
        return self.logits(flat.double().numpy()).reshape(*rows.mask.shape, *self.label_type.shape)

    def calibration(self, logits: np.ndarray, targets: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function that calibrates the trees' logits, fitted on some that are held out."""
        if self.label_type.has_favourable:
            curve = calibrate(logits, targets)
            return lambda new: np.interp(new, *curve)
        slope, bias = regression_for(self.label_type).rescale(torch.from_numpy(logits), torch.from_numpy(targets))
        return lambda new: slope.numpy() * new + bias.numpy()
