"""FairBatch around an estimator that has no batches and no gradients."""

import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin
from sklearn.utils import check_random_state, get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, column_or_1d

from lightning_fairmeta.errors import InputError, check_counts, in_words, warn
from lightning_fairmeta.fairbatch.coding import TrainingRows, distinct, places
from lightning_fairmeta.fairbatch.measurement import GAP_OF
from lightning_fairmeta.fairbatch.pools import Pools
from lightning_fairmeta.fairbatch.refits import RefitDriver, Search, Trial
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes


def _labels(y: Any) -> Any:
    """Refuse labels as scikit-learn does, and give a pandas column as it is, since its index is checked."""
    if y is None:
        raise InputError("FairBatchClassifier requires y to be passed, but the target y is None.")
    column = column_or_1d(y, warn=True)
    if column.dtype.kind == "f" and not (np.isnan(column) | (column % 1 == 0)).all() and len(np.unique(column)) != 2:
        raise InputError("Unknown label type: continuous. y holds numbers that are no classes.")
    return y if hasattr(y, "iloc") else column


def _inner_has(method: str) -> Any:
    return available_if(lambda self: hasattr(getattr(self, "estimator_", self.estimator), method))


class FairBatchClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Refits a scikit-learn classifier with a weight for each (label, group) until its gap is closed.

    Each round fits all rows, estimates that fit's gap on new rows by cross-validation, and moves the weights by its
    sign. The best round's fit is kept. An estimator without ``sample_weight`` gets resampled rows.
    Predicting needs no groups.

    Args:
        estimator: Any classifier or pipeline, or any object with ``fit`` and ``predict``. It is cloned, or copied.
        criterion: As for `FairBatch`. ``"loss_parity"`` needs ``predict_proba``.
        positive: The favourable label: 1 or True by default. Parity and opportunity need it for other labels.
        tolerance: The search ends at a gap within this.
        max_rounds: The most sets of weights to try. Each costs ``folds + 1`` fits, or with ``folds=1`` one.
        folds: Of the cross-validation. 1 is for costly fits: a quarter of the rows are held out from every fit.
        random_state: Of the folds and of resampling. The estimator has its own.

    Attributes:
        estimator_: The fitted estimator.
        shares_: The share of the weight that each (label, group) got.
        gap_: Its estimated gap on new rows. Being the best of several, it errs low: judge on held-out rows.

    Examples:
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> X, y, groups = np.arange(60).reshape(-1, 1) % 2, np.arange(60) % 2, ["a"] * 30 + ["b"] * 30
        >>> FairBatchClassifier(DecisionTreeClassifier(max_depth=2)).fit(X, y, groups=groups).predict([[1]]).tolist()
        [1]
    """

    def __init__(
        self,
        estimator: Any,
        criterion: str = "equal_opportunity",
        *,
        positive: Any = None,
        tolerance: float = 0.01,
        max_rounds: int = 12,
        folds: int = 3,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.criterion = criterion
        self.positive = positive
        self.tolerance = tolerance
        self.max_rounds = max_rounds
        self.folds = folds
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit on rows with their labels and their groups. Several protected columns give their intersections."""
        self._check_arguments(groups)
        X = indexable(X)[0]
        y = _labels(y)
        given = TrainingRows.read(y, groups, X.shape[0] if hasattr(X, "shape") else len(X), X=X)
        # The estimator gets one spelling of each label, and orders them itself.
        labels = distinct(given.targets)
        rows = TrainingRows([labels[place] for place in places(given.targets, labels)], given.groups)
        y = np.array(rows.targets, dtype=np.asarray(y).dtype)
        positive = self.positive
        if positive is None and len(labels) == 2 and self.criterion in ("equalized_odds", "loss_parity"):
            # These treat all labels alike.
            positive = max(labels, key=str)
        settings = Settings(self.criterion, positive, tolerance=self.tolerance)
        pools = Pools(rows, settings, None, Processes())
        pools.layout.check(self.criterion)
        fewest = np.bincount(pools.labels).min()
        if fewest < max(2, self.folds):
            raise InputError(f"A label has {fewest} rows, too few for folds={self.folds}. Add rows, or lower folds.")

        seed = int(check_random_state(self.random_state).randint(2**31))
        search = Search(self.estimator, X, y) if Search.ends(self.estimator) else None
        driver = RefitDriver(settings, search.chosen if search else self.estimator, X, y, pools, self.folds, seed)
        best, unweighted_gap = driver.search(self.max_rounds)
        self.estimator_ = search.around(best.estimator) if search else best.estimator
        self.shares_ = pools.layout.named(best.shares)
        self.gap_ = best.gap
        self.classes_ = np.unique(y)
        self._warn(best, unweighted_gap)
        return self

    def _check_arguments(self, groups: Any) -> None:
        check_counts(1, max_rounds=self.max_rounds, folds=self.folds)
        if groups is None:
            raise InputError(
                "FairBatchClassifier needs each row's group: call fit(X, y, groups=...). Inside a search, "
                "turn on scikit-learn's enable_metadata_routing, and call set_fit_request(groups=True)."
            )
        # Some estimators have predict only once they are fitted.
        kind = get_tags(self.estimator).estimator_type if isinstance(self.estimator, BaseEstimator) else None
        if kind == "regressor" or not (hasattr(self.estimator, "fit") and hasattr(type(self.estimator), "predict")):
            raise InputError(f"estimator must be a classifier, but is a {type(self.estimator).__name__}.")
        has_probabilities = hasattr(self.estimator, "predict_proba") or hasattr(self.estimator, "final_estimator")
        if self.criterion == "loss_parity" and not has_probabilities:
            raise InputError(
                f"criterion='loss_parity' needs probabilities, but {type(self.estimator).__name__} has no "
                "predict_proba. Choose another criterion, or wrap it in CalibratedClassifierCV."
            )

    def _warn(self, best: Trial, unweighted_gap: float) -> None:
        if best.constant or best.nearly_constant:
            warn("The estimator gave every held-out row, or nearly, the same decision, so a small gap means nothing.")
        if not best.constant and not best.gap <= self.tolerance:
            warn(
                f"The {in_words(GAP_OF[self.criterion])} on held-out rows stays at {best.gap:.3f} (unweighted: "
                f"{unweighted_gap:.3f}), above tolerance={self.tolerance}. Raise max_rounds, or merge very small "
                "groups. Weights cannot move an estimator that memorises its rows, so if yours is an unpruned tree, "
                "limit its depth."
            )

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's label."""
        check_is_fitted(self)
        return self.estimator_.predict(X)

    @_inner_has("predict_proba")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the estimator's probabilities. The weights shift them, so they are not calibrated."""
        check_is_fitted(self)
        return self.estimator_.predict_proba(X)

    @_inner_has("decision_function")
    def decision_function(self, X: Any) -> np.ndarray:
        """Return the estimator's scores."""
        check_is_fitted(self)
        return self.estimator_.decision_function(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if isinstance(self.estimator, BaseEstimator):
            inner = get_tags(self.estimator)
            tags.input_tags = copy.copy(inner.input_tags)
            tags.non_deterministic = inner.non_deterministic
            tags.classifier_tags.multi_class = getattr(inner.classifier_tags, "multi_class", True)
        return tags

    @property
    def n_features_in_(self) -> int:
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.estimator_.feature_names_in_
