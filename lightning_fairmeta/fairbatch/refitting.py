"""Fitting any estimator to given shares of the cells, and judging that fit."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.fairbatch.cells import CellLayout, codes
from lightning_fairmeta.fairbatch.columns import plain_values
from lightning_fairmeta.fairbatch.drawing import Deck, split_by_cell
from lightning_fairmeta.fairbatch.measuring import is_constant, sum_cells
from lightning_fairmeta.fairbatch.mixing import Pools

_ONE_HELD_OUT_IN = 4


@dataclass(frozen=True)
class Refits:
    """An estimator with its rows. ``cells`` are those of `code_cells`."""

    estimator: Any
    X: Any
    y: np.ndarray
    cells: np.ndarray
    pools: Pools
    seed: int
    with_losses: bool

    @property
    def layout(self) -> CellLayout:
        return self.pools.layout

    def fit(self, shares: np.ndarray, rows: np.ndarray) -> Any:
        pools, options, unsteered = self.pools.codes[rows], {}, self.pools.unsteered.ravel()
        weights = self.pools.shares_for(shares).ravel()[pools] / unsteered[pools]
        if name := _weight_argument(self.estimator):
            options[name] = weights
        else:
            # Copies of a row would fall into several folds of an estimator's own cross-validation.
            size = round(weights.sum() / weights.max()) if _cross_validates(self.estimator) else len(rows)
            deck = Deck(split_by_cell(pools, len(unsteered)), size, [self.seed])
            drawn = deck.deal(np.bincount(pools, weights, len(unsteered)))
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

    def fit_and_judge(self, shares: np.ndarray, folds: int) -> tuple[Any, np.ndarray, bool]:
        """Give a fit, the sums that it would show on new rows, and whether it is constant.

        With one fold, that is the only fit, and it leaves out the rows that judge it. Otherwise it is of all rows. A
        tree's gap can jump from one fit to the next, so the fits of the folds do not stand for it. They tell only how
        held-out rows differ from fitted ones, which is added to the sums of the fit itself.
        """
        # The folds divide each cell evenly, however small.
        order = np.lexsort((np.random.default_rng(self.seed).random(len(self.cells)), self.cells))
        rows = np.arange(len(order))
        if folds == 1:
            ranks = rows - self.cells[order].searchsorted(self.cells[order])
            judged = order[ranks % _ONE_HELD_OUT_IN == 0]
            sums = self._sums(fitted := self.fit(shares, np.setdiff1d(rows, judged)), judged)
            return fitted, sums, is_constant(sums, self.layout)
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
        predictions = plain_values("predict", fitted.predict(features))
        if len(predictions) != len(rows):
            raise InputError(f"The estimator's predict gave {len(predictions)} values for {len(rows)} rows.")
        if (decisions := codes(predictions, self.layout.labels)).min() < 0:
            raise InputError(
                f"The estimator's predict gave {quoted(set(predictions) - set(self.layout.labels), 3)}, but the labels "
                f"are {quoted(self.layout.labels)}. Have it give one of those for each row."
            )
        return sum_cells(logits, self.cells[rows], self.layout, decisions)


def _weight_argument(estimator: Any) -> str | None:
    """Give the argument of ``fit`` that weighs the rows, if there is one."""
    if isinstance(estimator, Pipeline):
        step, last = estimator.steps[-1]
        return (inner := _weight_argument(last)) and f"{step}__{inner}"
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
    """A search over settings, at the end of an estimator. It runs once, on the rows as they are."""

    def __init__(self, estimator: Any, X: Any, y: np.ndarray) -> None:
        self._fitted = _last(clone(estimator).fit(X, y))
        self.chosen = _with_last(estimator, self._fitted.best_estimator_)

    @staticmethod
    def ends(estimator: Any) -> bool:
        return hasattr(last := _last(estimator), "_run_search") and bool(last.refit)

    def around(self, refitted: Any, estimator: Any) -> Any:
        """Give the fitted ``estimator``, whose search has a refit of `chosen` as its best."""
        if isinstance(estimator, Pipeline):
            return _with_step(refitted, self.around(refitted.steps[-1][1], estimator.steps[-1][1]))
        self._fitted.best_estimator_ = refitted
        return self._fitted


def _last(estimator: Any) -> Any:
    return _last(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def _with_last(estimator: Any, last: Any) -> Any:
    return _with_step(estimator, _with_last(estimator.steps[-1][1], last)) if isinstance(estimator, Pipeline) else last


def _with_step(pipeline: Pipeline, last: Any) -> Pipeline:
    changed = copy.copy(pipeline)
    changed.steps = [*pipeline.steps[:-1], (pipeline.steps[-1][0], last)]
    return changed
