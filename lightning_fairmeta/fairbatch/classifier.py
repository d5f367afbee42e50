"""FairBatch around an estimator that has no batches and no gradients."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_random_state, get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from lightning_fairmeta.errors import InputError, check_counts, warn
from lightning_fairmeta.fairbatch.cells import CellLayout, Columns
from lightning_fairmeta.fairbatch.drawing import Deck, split_by_cell
from lightning_fairmeta.fairbatch.measuring import (
    GAP_OF,
    RIGHT,
    gaps,
    is_constant,
    is_nearly_constant,
    overall_mean,
    sum_cells,
)
from lightning_fairmeta.fairbatch.rules import BisectionRule
from lightning_fairmeta.fairbatch.settings import Settings


class _Trial(NamedTuple):
    """Ordered from best to worst."""

    constant: bool
    gap: float
    error: float
    nearly_constant: bool


def _inner_has(method: str) -> Any:
    return available_if(lambda self: hasattr(getattr(self, "estimator_", self.estimator), method))


class FairBatchClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Refits a scikit-learn classifier with a weight for each (label, group) until its gap is closed.

    Each round fits all rows, estimates that fit's gap on new rows by cross-validation, and moves the weights by its
    sign. The best round's fit is kept. An estimator without ``sample_weight`` gets resampled rows.
    Predicting needs no groups.

    Args:
        estimator: Any classifier or pipeline. It is cloned.
        criterion: As for `FairBatch`. ``"loss_parity"`` needs ``predict_proba``.
        positive: The favourable label: 1 or True by default, and required for other labels.
        tolerance: The search ends at a gap within this.
        max_rounds: The most sets of weights to try. Each costs ``folds + 1`` fits.
        folds: Of the cross-validation.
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
        self.estimator, self.criterion, self.positive, self.tolerance = estimator, criterion, positive, tolerance
        self.max_rounds, self.folds, self.random_state = max_rounds, folds, random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit on rows with their labels and their groups. Several protected columns give their intersections."""
        self._check_arguments(groups)
        (X,) = indexable(X)
        rows = X.shape[0] if hasattr(X, "shape") else len(X)
        layout, cells = Columns.read(y, groups, rows, X=X).code(self.positive)
        layout.check(self.criterion)
        if (fewest := layout.sizes.sum(1).min()) < self.folds:
            raise InputError(f"A label has {fewest} rows, too few for folds={self.folds}. Add rows, or lower folds.")
        seed = int(check_random_state(self.random_state).randint(2**31))
        search = _Search(
            self.estimator, X, np.asarray(y).reshape(-1), cells, layout, seed, self.criterion == "loss_parity"
        )

        rule = BisectionRule(layout, self.criterion)
        trials: list[_Trial] = []
        state = rule.start()
        for _ in range(self.max_rounds):
            fitted, sums, constant = search.fit_and_judge(state["shares"], self.folds)
            # Where labels are rare even the unweighted fit may be nearly constant, and then that is no fault of a step.
            nearly = is_nearly_constant(sums, layout)
            constant |= nearly and bool(trials) and not trials[0].nearly_constant
            # The correction from the folds can overshoot in a tiny cell.
            gap = min(gaps(sums, layout)[GAP_OF[self.criterion]], np.inf if self.criterion == "loss_parity" else 1.0)
            trials.append(trial := _Trial(constant, gap, 1 - overall_mean(sums, RIGHT, layout), nearly))
            if trial == min(trials):
                self.estimator_, self.shares_, self.gap_ = fitted, layout.named(state["shares"]), gap
            before = state
            state = rule.retreat(state) if constant and len(trials) > 1 else rule.update(state, sums)
            if (gap <= self.tolerance and not constant) or np.array_equal(state["shares"], before["shares"]):
                break
        self.classes_ = np.unique(search.y)
        self._warn(min(trials), trials[0])
        return self

    def _check_arguments(self, groups: Any) -> None:
        Settings(self.criterion, tolerance=self.tolerance)
        check_counts(1, max_rounds=self.max_rounds)
        check_counts(2, folds=self.folds)
        if groups is None:
            raise InputError("FairBatchClassifier needs each row's group: call fit(X, y, groups=...).")
        regressor = isinstance(self.estimator, BaseEstimator) and get_tags(self.estimator).estimator_type == "regressor"
        if regressor or not (hasattr(self.estimator, "fit") and hasattr(self.estimator, "predict")):
            raise InputError(f"estimator must be a classifier, but is a {type(self.estimator).__name__}.")
        if self.criterion == "loss_parity" and not hasattr(self.estimator, "predict_proba"):
            raise InputError(
                f"criterion='loss_parity' needs probabilities, but {type(self.estimator).__name__} has no "
                "predict_proba. Choose another criterion, or wrap it in CalibratedClassifierCV."
            )

    def _warn(self, best: _Trial, unweighted: _Trial) -> None:
        if best.constant or best.nearly_constant:
            warn("The estimator gave every held-out row, or nearly, the same decision, so a small gap means nothing.")
        if not best.constant and best.gap > self.tolerance:
            warn(
                f"The {GAP_OF[self.criterion].replace('_', ' ')} on held-out rows stays at {best.gap:.3f} (unweighted: "
                f"{unweighted.gap:.3f}), above tolerance={self.tolerance}. Raise max_rounds, or merge very small "
                "groups. Weights cannot move an estimator that memorises its rows, so if yours is an unpruned tree, "
                "limit its depth."
            )

    def predict(self, X: Any) -> np.ndarray:
        """Give each row's label."""
        check_is_fitted(self)
        return self.estimator_.predict(X)

    @_inner_has("predict_proba")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Give the estimator's probabilities. The weights shift them, so they are not calibrated."""
        check_is_fitted(self)
        return self.estimator_.predict_proba(X)

    @_inner_has("decision_function")
    def decision_function(self, X: Any) -> np.ndarray:
        """Give the estimator's scores."""
        check_is_fitted(self)
        return self.estimator_.decision_function(X)

    @property
    def n_features_in_(self) -> int:
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.estimator_.feature_names_in_


@dataclass(frozen=True)
class _Search:
    """Fits an estimator to given shares of the cells."""

    estimator: Any
    X: Any
    y: np.ndarray
    cells: np.ndarray
    layout: CellLayout
    seed: int
    with_losses: bool

    def fit(self, shares: np.ndarray, rows: np.ndarray) -> Any:
        cells, options = self.cells[rows], {}
        weights = shares.ravel()[cells] / self.layout.natural.ravel()[cells]
        if name := _weight_argument(self.estimator):
            options[name] = weights
        else:
            count = shares.size
            deck = Deck(split_by_cell(cells, count), len(rows), [self.seed])
            rows = np.sort(rows[deck.deal(np.bincount(cells, weights, count))])
        fitted = clone(self.estimator)
        # With routing on, a pipeline would want every step to declare whether it takes the weights.
        with config_context(enable_metadata_routing=False):
            fitted.fit(_safe_indexing(self.X, rows), self.y[rows], **options)
        return fitted

    def fit_and_judge(self, shares: np.ndarray, folds: int) -> tuple[Any, np.ndarray, bool]:
        """Fit all rows; give the fit, the sums that it would show on new rows, and whether it is constant.

        A tree's gap can jump from one fit to the next, so the fits of the folds do not stand for it. They tell only
        how held-out rows differ from fitted ones, which is added to the sums of the fit itself.
        """
        # The folds divide each cell evenly, however small.
        order = np.lexsort((np.random.default_rng(self.seed).random(len(self.cells)), self.cells))
        rows = np.arange(len(order))
        in_sample = self._sums(whole := self.fit(shares, rows), rows)
        held_out, fitted_on = np.zeros_like(in_sample), np.zeros_like(in_sample)
        for fold in range(folds):
            fitted = self.fit(shares, rest := np.setdiff1d(rows, order[fold::folds]))
            held_out += self._sums(fitted, order[fold::folds])
            fitted_on += self._sums(fitted, rest)
        constant = is_constant(in_sample, self.layout) or is_constant(held_out, self.layout)
        return whole, in_sample + held_out - fitted_on / (folds - 1), constant

    def _sums(self, fitted: Any, rows: np.ndarray) -> np.ndarray:
        features, logits = _safe_indexing(self.X, rows), np.zeros((len(rows), len(self.layout.labels)))
        if self.with_losses:
            logits = np.log(np.clip(fitted.predict_proba(features), 1e-6, None))
        decisions = np.searchsorted(np.unique(self.y), fitted.predict(features))
        return sum_cells(logits, self.cells[rows], self.layout, decisions)


def _weight_argument(estimator: Any) -> str | None:
    """Give the argument of ``fit`` that weighs the rows, if there is one."""
    if isinstance(estimator, Pipeline):
        step, last = estimator.steps[-1]
        return (inner := _weight_argument(last)) and f"{step}__{inner}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None
