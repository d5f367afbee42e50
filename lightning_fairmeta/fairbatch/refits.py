"""Driving the controller by refits: fitting any estimator to the cells' shares, and judging that fit."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.fairbatch.coding import places
from lightning_fairmeta.fairbatch.controller import Controller
from lightning_fairmeta.fairbatch.measurement import RIGHT, Measurement, sum_cells
from lightning_fairmeta.fairbatch.pools import Deck, Pools
from lightning_fairmeta.fairbatch.rules import RefitRule
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.features.dataset_columns import plain_values

_ONE_HELD_OUT_IN = 4


@dataclass(order=True)
class Trial:
    """One round's fit. Trials sort from best to worst."""

    constant: bool
    gap: float
    error: float
    nearly_constant: bool
    estimator: Any = field(compare=False)
    shares: np.ndarray = field(compare=False)


@dataclass(frozen=True)
class RefitDriver:
    """An estimator with its rows."""

    settings: Settings
    estimator: Any
    X: Any
    y: np.ndarray
    pools: Pools
    folds: int
    seed: int

    def search(self, max_rounds: int) -> tuple[Trial, float]:
        """Refit until the gap is within the tolerance. Return the best trial, and the gap without weights."""
        criterion = self.settings.criterion
        rule = RefitRule(self.pools.layout, criterion, secant=self.folds == 1)
        controller = Controller(self.settings, rule, "refits")
        first = None
        best = None
        for _ in range(max_rounds):
            shares = controller.shares
            fitted, measured, constant = self._fit_and_judge(shares)
            # Where labels are rare even the unweighted fit may be nearly constant, and then that is no fault of a step.
            nearly_constant = measured.is_nearly_constant()
            if nearly_constant and first and not first.nearly_constant:
                constant = True
            # The correction from the folds can overshoot in a tiny cell.
            gap = min(measured.gap(criterion), np.inf if criterion == "loss_parity" else 1.0)
            trial = Trial(constant, gap, 1 - measured.mean(RIGHT), nearly_constant, fitted, shares)
            if constant and first:
                controller.state = rule.retreat(controller.state)
            else:
                controller.update(measured.sums)
            first = first or replace(trial, estimator=None)
            if best is None or trial <= best:
                best = trial
            if (gap <= self.settings.tolerance and not constant) or np.array_equal(controller.shares, shares):
                break
        assert first and best
        return best, first.gap

    def _fit(self, shares: np.ndarray, rows: np.ndarray) -> Any:
        codes = self.pools.codes[rows]
        unsteered = self.pools.unsteered.ravel()
        weights = self.pools.shares_for(shares).ravel()[codes] / unsteered[codes]
        options = {}
        if name := _weight_argument(self.estimator):
            options[name] = weights
        else:
            # Copies of a row would fall into several folds of an estimator's own cross-validation.
            size = round(weights.sum() / weights.max()) if _cross_validates(self.estimator) else len(rows)
            drawn = Deck(self.pools.split(codes), size, [self.seed]).deal(np.bincount(codes, weights, len(unsteered)))
            rows = rows[np.unique(drawn) if size < len(rows) else np.sort(drawn)]
        try:
            fitted = clone(self.estimator, safe=False)
        except TypeError as error:
            raise InputError(
                f"Each fit needs a deep copy of the estimator, which failed: {error}. Open any client inside fit."
            ) from error
        # With routing on, a pipeline would want every step to declare whether it takes the weights.
        with config_context(enable_metadata_routing=False):
            fitted.fit(_safe_indexing(self.X, rows), self.y[rows], **options)
        return fitted

    def _fit_and_judge(self, shares: np.ndarray) -> tuple[Any, Measurement, bool]:
        """Return a fit, what it would show on new rows, and whether it is constant.

        With one fold, that is the only fit, and it leaves out the rows that judge it. Otherwise it is of all rows. A
        tree's gap can jump from one fit to the next, so the fits of the folds do not stand for it. They tell only how
        held-out rows differ from fitted ones, which is added to the sums of the fit itself.
        """
        layout = self.pools.layout
        # The folds divide each pool evenly, however small. Those without a group come last.
        pools = self.pools.codes + np.where(self.pools.groups < 0, self.pools.unsteered.size, 0)
        order = np.lexsort((np.random.default_rng(self.seed).random(len(pools)), pools))
        rows = np.arange(len(order))
        if self.folds == 1:
            ranks = rows - pools[order].searchsorted(pools[order])
            judged = order[ranks % _ONE_HELD_OUT_IN == 0]
            fitted = self._fit(shares, np.setdiff1d(rows, judged))
            measured = Measurement(layout, self._sums(fitted, judged))
            return fitted, measured, measured.is_constant()
        whole = self._fit(shares, rows)
        in_sample = self._sums(whole, rows)
        held_out = np.zeros_like(in_sample)
        fitted_on = np.zeros_like(in_sample)
        for fold in range(self.folds):
            judged = order[fold :: self.folds]
            rest = np.setdiff1d(rows, judged)
            fitted = self._fit(shares, rest)
            held_out += self._sums(fitted, judged)
            fitted_on += self._sums(fitted, rest)
        constant = Measurement(layout, in_sample).is_constant() or Measurement(layout, held_out).is_constant()
        return whole, Measurement(layout, in_sample + held_out - fitted_on / (self.folds - 1)), constant

    def _sums(self, fitted: Any, rows: np.ndarray) -> np.ndarray:
        layout = self.pools.layout
        features = _safe_indexing(self.X, rows)
        logits = np.zeros((len(rows), len(layout.labels)))
        if self.settings.criterion == "loss_parity":
            logits = np.log(np.clip(fitted.predict_proba(features), 1e-6, None))
        predictions = plain_values("predict", fitted.predict(features))
        if len(predictions) != len(rows):
            raise InputError(f"The estimator's predict gave {len(predictions)} values for {len(rows)} rows.")
        decisions = places(predictions, layout.labels)
        if decisions.min() < 0:
            others = {predictions[row] for row in np.flatnonzero(decisions < 0)}
            raise InputError(
                f"The estimator's predict gave {quoted(others, 3)}, but the labels are {quoted(layout.labels)}. "
                "Have it give one of those for each row."
            )
        return sum_cells(layout, logits, self.pools.labels[rows], self.pools.groups[rows], decisions)


def _weight_argument(estimator: Any) -> str | None:
    """Return the argument of ``fit`` that weighs the rows, if there is one."""
    if isinstance(estimator, Pipeline):
        step, last = estimator.steps[-1]
        inner = _weight_argument(last)
        return f"{step}__{inner}" if inner else None
    if hasattr(estimator, "named_estimators"):
        # An ensemble hands the weights on to all its parts.
        parts = [*estimator.named_estimators.values(), getattr(estimator, "final_estimator", None)]
        takes = all(part in (None, "drop") or has_fit_parameter(part, "sample_weight") for part in parts)
        return "sample_weight" if takes else None
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def _cross_validates(estimator: Any) -> bool:
    settings = estimator.get_params() if hasattr(estimator, "get_params") else {}
    return any(name.rpartition("__")[2] == "cv" for name in settings)


class Search:
    """A search over settings, at the end of an estimator. It runs once, on the rows as they are.

    Attributes:
        chosen: The estimator, with the search's best in place of the search.
    """

    def __init__(self, estimator: Any, X: Any, y: np.ndarray) -> None:
        self._fitted = _last_step(clone(estimator).fit(X, y))
        self.chosen = _replace_last(estimator, estimator, lambda search: self._fitted.best_estimator_)
        self._estimator = estimator

    @staticmethod
    def ends(estimator: Any) -> bool:
        """Say whether an estimator ends in such a search."""
        last = _last_step(estimator)
        return hasattr(last, "_run_search") and bool(last.refit)

    def around(self, refitted: Any) -> Any:
        """Return the fitted estimator, whose search has a refit of ``chosen`` as its best."""

        def as_best(best: Any) -> Any:
            self._fitted.best_estimator_ = best
            return self._fitted

        return _replace_last(refitted, self._estimator, as_best)


def _last_step(estimator: Any) -> Any:
    return _last_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def _replace_last(estimator: Any, template: Any, change: Callable[[Any], Any]) -> Any:
    """Copy an estimator, and change what it has in the place of the template's last step."""
    if not isinstance(template, Pipeline):
        return change(estimator)
    name, last = estimator.steps[-1]
    changed = copy.copy(estimator)
    changed.steps = [*estimator.steps[:-1], (name, _replace_last(last, template.steps[-1][1], change))]
    return changed
