"""What one would do without meta-learning. A rival learns from a DataModule, and gives a scorer of episodes."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairlearn.preprocessing import CorrelationRemover
from fairlearn.reductions import (
    DemographicParity,
    EqualizedOdds,
    ErrorRate,
    ExponentiatedGradient,
    TruePositiveRateParity,
)
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.logistic import linear_logits
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Episodes, Rows

Scorer = Callable[[Episodes, Rows], Tensor]
"""Maps episodes, and each one's unlabelled rows, to the logits of their query rows."""
_MOMENTS = {
    "demographic_parity": DemographicParity,
    "equal_opportunity": TruePositiveRateParity,
    "equalized_odds": EqualizedOdds,
}
_ROWS_OF_A_TASK = 1000
_MOST_ROWS = 50_000
_MOST_VALUES = 2**26
_BOUND = 0.01
_STRENGTH = 0.1
"""scikit-learn's C."""


@dataclass(frozen=True)
class OfSchema:
    """A scorer of rows that are encoded by a schema of its own."""

    scorer: Scorer
    schema: Schema

    def __call__(self, batch: Episodes, unlabelled: Rows) -> Tensor:
        return self.scorer(batch, unlabelled)


def _pooled(data: EpisodicDataModule) -> list[np.ndarray]:
    """Return the features, targets and groups of the training tasks, at most 1,000 rows of each.

    Where those are over 50,000 or would not fit in half a gigabyte, a random part of those rows.
    """
    table = data.task_table
    store = data.task_set.store()
    generator = np.random.default_rng(data.seed)
    starts, sizes = table.strata(by_label=False)
    tasks = data.task_set.of("train")
    places = [starts[task] + generator.permutation(sizes[task, 0])[:_ROWS_OF_A_TASK] for task in tasks]
    chosen = np.concatenate(places)
    most = min(_MOST_ROWS, _MOST_VALUES // store.row_size)
    if len(chosen) > most:
        chosen = generator.choice(chosen, most, replace=False)
    features, targets, groups, _ = store.gather(table.order[chosen])
    return [features.flatten(1).double().numpy(), targets.double().numpy(), groups.numpy()]


def on_query(decide: Callable[[np.ndarray], np.ndarray]) -> Scorer:
    """Return a scorer that applies a function of flat features, and adapts to nothing."""

    def scorer(batch: Episodes, unlabelled: Rows) -> Tensor:
        rows = batch.query.features.flatten(0, 1).flatten(1).double().numpy()
        return torch.as_tensor(decide(rows), dtype=torch.float64).unflatten(0, batch.query.mask.shape)

    return scorer


def _fairlearn(rows: list[np.ndarray], criterion: str, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """Fit fairlearn's reduction. It decides at random, so its decisions, as -1 and 1, stand in for logits."""
    features, targets, groups = rows
    if len(np.unique(targets)) < 2:
        decision = 1.0 if targets.any() else -1.0
        return lambda new: np.full(len(new), decision)
    # Where the group tells the label, equal costs can cancel every row's weight, and fairlearn divides by their sum.
    group_tells_label = len(set(zip(groups, targets, strict=True))) == len(set(groups))
    errors = ErrorRate(costs={"fp": 1.0, "fn": 1 + 1e-9 if group_tells_label else 1.0})
    regression = LogisticRegression(C=_STRENGTH, max_iter=1000)
    model = ExponentiatedGradient(regression, _MOMENTS[criterion](difference_bound=_BOUND), objective=errors)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(features, targets.astype(int), sensitive_features=groups)
    generator = np.random.RandomState(seed)
    return lambda new: 2.0 * np.asarray(model.predict(new, random_state=generator)) - 1


def constant(data: EpisodicDataModule, aim: Aim) -> Scorer:
    """The training tasks' commonest label, or their mean, for every row."""
    logits = regression_for(data.task_set.schema.label_type).constant(_pooled(data)[1])
    return on_query(lambda rows: np.full((len(rows), *np.shape(logits)), logits))


def _linear(data: EpisodicDataModule, features: np.ndarray, targets: np.ndarray) -> Callable[[np.ndarray], Any]:
    regression = regression_for(data.task_set.schema.label_type)
    weights = regression.fit(torch.from_numpy(features), torch.from_numpy(targets), _STRENGTH)
    return lambda rows: linear_logits(weights, torch.from_numpy(rows))


def pooled_linear(data: EpisodicDataModule, aim: Aim) -> Scorer:
    """Logistic, multinomial or ridge regression on the pooled training tasks."""
    features, targets, _ = _pooled(data)
    return on_query(_linear(data, features, targets))


def pooled_decorrelated(data: EpisodicDataModule, aim: Aim) -> Scorer:
    """`pooled_linear`, on features that fairlearn's CorrelationRemover has decorrelated from the group."""
    features, targets, groups = _pooled(data)
    count = data.num_groups

    def with_groups(features: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return np.c_[np.eye(count)[groups, 1:], features]

    remover = CorrelationRemover(sensitive_feature_ids=list(range(count - 1)))
    predict = _linear(data, remover.fit_transform(with_groups(features, groups)), targets)

    def scorer(batch: Episodes, unlabelled: Rows) -> Tensor:
        query_groups = batch.query.groups.flatten().numpy()
        return on_query(lambda rows: predict(remover.transform(with_groups(rows, query_groups))))(batch, unlabelled)

    return scorer


def pooled_fairlearn(data: EpisodicDataModule, aim: Aim) -> Scorer:
    """fairlearn's ExponentiatedGradient over a logistic regression, on the pooled training tasks."""
    return on_query(_fairlearn(_pooled(data), aim.criterion, data.seed))


def site_fairlearn(data: EpisodicDataModule, aim: Aim) -> Scorer:
    """fairlearn's ExponentiatedGradient on each task's support rows alone."""

    def scorer(batch: Episodes, unlabelled: Rows) -> Tensor:
        logits = []
        for features, targets, groups, mask, query in zip(*batch.support, batch.query.features, strict=True):
            support = [features[mask].flatten(1).double().numpy(), targets[mask].long().numpy(), groups[mask].numpy()]
            logits.append(_fairlearn(support, aim.criterion, data.seed)(query.flatten(1).double().numpy()))
        return torch.from_numpy(np.stack(logits))

    return scorer
