"""Boosted trees on the pooled training tasks: alone, and made fair afterwards in three ways."""

import numpy as np
import torch
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import Tensor

from lightning_fairmeta.comparison.pooled_trees import PooledTrees
from lightning_fairmeta.comparison.rivals import Scorer, on_query
from lightning_fairmeta.comparison.thresholds import at_each_task, true_members
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.groups import folds_of
from lightning_fairmeta.correction.scores import CorrectedScores
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.functional.episodes import Episodes, Rows, as_batch, join_rows, unpadded_tasks

_CONSTRAINTS = {
    "demographic_parity": "demographic_parity",
    "equal_opportunity": "true_positive_rate_parity",
    "equalized_odds": "equalized_odds",
}


def _tasks(data: EpisodicDataModule, aim: Aim) -> list[Episodes]:
    """Return the rows that `DecisionPDFM` and `TaskCorrection` fit their correction on."""
    return unpadded_tasks(batch for split in ("train", "val") for batch in data.whole_tasks(split, aim.rows_of_a_task))


def _arrays(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    return rows.features.flatten(1).double().numpy(), rows.targets.double().numpy()


class CrossFitted:
    """Trees of some tasks, with the logits of those tasks' ``rows`` from trees that did not see the task."""

    def __init__(self, data: EpisodicDataModule, aim: Aim) -> None:
        self.tasks = _tasks(data, aim)
        self.rows = join_rows(part for task in self.tasks for part in task)
        features, targets = _arrays(self.rows)
        folds = folds_of([len(task.support.mask) + len(task.query.mask) for task in self.tasks]).numpy()
        label_type = data.task_set.schema.label_type
        self.trees = PooledTrees(features, targets, label_type)
        self.logits = np.zeros((len(folds), *label_type.shape))
        for fold in np.unique(folds):
            held_out = folds == fold
            trees = PooledTrees(features[~held_out], targets[~held_out], label_type)
            self.logits[held_out] = trees.logits(features[held_out])


def _fit_trees(data: EpisodicDataModule, aim: Aim) -> PooledTrees:
    rows = join_rows(part for task in _tasks(data, aim) for part in task)
    return PooledTrees(*_arrays(rows), data.task_set.schema.label_type)


def pooled_trees(data: EpisodicDataModule, aim: Aim) -> Scorer:
    """Boosted trees on the pooled training and validation tasks."""
    return on_query(_fit_trees(data, aim).logits)


class _GivenLogits(ClassifierMixin, BaseEstimator):
    """Stands for the trees before fairlearn: its one feature is their logit."""

    def fit(self, logits: np.ndarray, targets: np.ndarray) -> "_GivenLogits":
        return self

    def decision_function(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0]


def trees_fairlearn(data: EpisodicDataModule, aim: Aim) -> Scorer:
    """fairlearn's ThresholdOptimizer over `pooled_trees`. It needs each row's group, and decides at random."""
    fitted = CrossFitted(data, aim)
    generator = np.random.RandomState(data.seed)
    targets = fitted.rows.targets.long().numpy()
    groups = fitted.rows.groups.numpy()
    # fairlearn refuses a group that lacks a label. Such a group keeps the trees' decisions.
    usable = np.intersect1d(groups[targets == 0], groups[targets == 1])
    kept = np.isin(groups, usable)
    model = ThresholdOptimizer(estimator=_GivenLogits(), constraints=_CONSTRAINTS[aim.criterion])
    model.fit(fitted.logits[kept, None], targets[kept], sensitive_features=groups[kept])

    def scorer(batch: Episodes, unlabelled: Rows) -> Tensor:
        logits = fitted.trees.of_rows(batch.query)
        groups = batch.query.groups.numpy()
        kept = np.isin(groups, usable)
        if kept.any():
            decisions = model.predict(logits[kept][:, None], sensitive_features=groups[kept], random_state=generator)
            logits[kept] = 2.0 * decisions - 1
        return torch.from_numpy(logits)

    return scorer


def trees_site_thresholds(data: EpisodicDataModule, aim: Aim) -> Scorer:
    """A threshold on `pooled_trees` for each group, fitted on the new task's own rows. It needs each row's group."""
    trees = _fit_trees(data, aim)
    return at_each_task(trees.of_rows, lambda rows: true_members(rows, data.num_groups), aim)


class CorrectedTrees:
    """What `TaskCorrection` does with the pooled trees' scores, on rows that are already encoded."""

    def __init__(self, data: EpisodicDataModule, fitted: CrossFitted, aim: Aim) -> None:
        schema = data.task_set.schema
        self.trees = fitted.trees
        self._calibrated = self.trees.calibration(fitted.logits, fitted.rows.targets.numpy())
        features = data.num_features + data.num_outputs
        self.scores = CorrectedScores(features, schema.num_groups, aim.for_label(schema.label_type), group_aware=False)
        parts = [part for task in fitted.tasks for part in task]
        logits = np.split(fitted.logits, np.cumsum([len(part.mask) for part in parts[:-1]]))
        scored = [as_batch(rows) for rows in map(self.with_score, parts, logits)]
        self.scores.fit(list(map(Episodes, scored[::2], scored[1::2])), data.balance_classes)

    def with_score(self, rows: Rows, logits: np.ndarray | None = None) -> Rows:
        """Append the calibrated logits to the features."""
        calibrated = self._calibrated(self.trees.of_rows(rows) if logits is None else logits)
        columns = torch.from_numpy(calibrated).float().reshape(*rows.mask.shape, self.trees.label_type.num_outputs)
        features = rows.features.flatten(rows.mask.ndim).float()
        return rows._replace(features=torch.cat([features, columns], dim=-1))

    def __call__(self, batch: Episodes, unlabelled: Rows) -> Tensor:
        return self.scores.query_logits(Episodes(*map(self.with_score, batch)), self.with_score(unlabelled))


def trees_corrected(data: EpisodicDataModule, aim: Aim) -> Scorer:
    """`TaskCorrection` over `pooled_trees`, with its defaults."""
    return CorrectedTrees(data, CrossFitted(data, aim), aim)
