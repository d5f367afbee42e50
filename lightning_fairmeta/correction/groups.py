"""The model that estimates a row's group from its features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot, pad

from lightning_fairmeta.correction.logistic import ABSENT, STRENGTHS, fit_logistic, linear_logits, one_thread
from lightning_fairmeta.correction.trees import LEAVES, Trees
from lightning_fairmeta.functional.episodes import Rows, join_rows

FOLDS = 3
_SHARES_OF_TREES = (0.0, 0.25, 0.5, 0.75, 1.0)
# Trees cost time in proportion to both, and learn little from single pixels or very rare groups.
_MOST_COLUMNS, _MOST_GROUPS = 1000, 10
_LEAST_ROWS = 20
_SCALING_STEPS = 20
# Without the penalty, a leaf of a few alike rows gets an extreme logit.
TREE_SETTINGS = {"max_leaf_nodes": LEAVES, "l2_regularization": 10, "early_stopping": True, "random_state": 0}


def boosted_trees(features: np.ndarray, classes: np.ndarray) -> HistGradientBoostingClassifier | None:
    """Fit scikit-learn's boosted trees to the classes that have 20 rows, if two do."""
    kept = np.bincount(classes)[classes] >= _LEAST_ROWS
    if len(np.unique(classes[kept])) < 2:
        return None
    model = HistGradientBoostingClassifier(**TREE_SETTINGS)
    with one_thread():
        return model.fit(features[kept], classes[kept])


def folds_of(sizes: Sequence[int]) -> Tensor:
    """Give each row of some tasks a fold. A task stays whole, unless there are too few tasks."""
    if len(sizes) < FOLDS:
        return torch.arange(sum(sizes)) % FOLDS
    ranks = torch.tensor(sizes).argsort(stable=True).argsort()
    return (ranks % FOLDS).repeat_interleave(torch.tensor(sizes))


class GroupModel(NamedTuple):
    """The logits of a row's group are the sum of those of ``linear``, which has the bias last, and of ``trees``."""

    linear: Tensor
    trees: Trees

    def logits(self, features: Tensor) -> Tensor:
        return linear_logits(self.linear, features) + self.trees(features.float())


def _fit_trees(features: Tensor, groups: Tensor, count: int) -> GroupModel:
    linear = features.new_zeros(count, features.shape[1] + 1)
    if (model := boosted_trees(features.numpy(), groups.numpy())) is None:
        return GroupModel(linear, Trees(count))
    trees, first = Trees.of(model, count), features[:1]
    linear[:, -1] = ABSENT
    linear[model.classes_, -1] = torch.from_numpy(model.predict_proba(first.numpy())[0]).log()
    linear[:, -1] -= trees(first)[0]
    return GroupModel(linear, trees)


def _loss_within_tasks(logits: Tensor, groups: Tensor, sizes: Sequence[int]) -> float:
    """Return the cross-entropy of some tasks' rows, after the shift of each task's logits that fits its groups.

    A rule gives every task such a shift, so a model must not be judged by how well it guesses a task's mix of groups.
    """
    tasks = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    empty = logits.new_zeros(len(sizes), logits.shape[1])
    observed = empty.index_add(0, tasks, one_hot(groups, logits.shape[1]).double())
    for _ in range(_SCALING_STEPS):
        expected = empty.index_add(0, tasks, logits.softmax(1))
        # Iterative scaling. Half a row keeps the shift of an absent group finite.
        logits = logits + ((observed + 0.5) / (expected + 0.5)).log()[tasks]
    return float(cross_entropy(logits, groups))


def fit_group_model(tasks: Sequence[Rows], count: int) -> tuple[GroupModel, list[Tensor]]:
    """Fit logistic regression, blended with boosted trees as far as tasks that they did not see favour those.

    Also give each task's logits from such a model that did not see it, which are as good as a new task's will be.
    """
    rows, sizes = join_rows(tasks), [len(task.mask) for task in tasks]
    features, groups, folds = rows.features.flatten(1).double(), rows.groups.long(), folds_of(sizes)
    # A column that is constant within every task can only stand in for the task's shift, and misleads at a new task.
    varies = torch.stack([(part != part[:1]).any(0) for part in features.split(sizes)]).any(0)
    features = features * varies
    with_trees = rows.features.ndim == 2 and features.shape[1] <= _MOST_COLUMNS and count <= _MOST_GROUPS
    linear, of_trees = features.new_zeros(len(STRENGTHS), len(groups), count), features.new_zeros(len(groups), count)
    for held_out in (folds == fold for fold in folds.unique()):
        training = features[~held_out], groups[~held_out], count
        for logits, strength in zip(linear, STRENGTHS, strict=True):
            logits[held_out] = linear_logits(fit_logistic(*training, strength), features[held_out])
        if with_trees:
            of_trees[held_out] = _fit_trees(*training).logits(features[held_out])

    best = min(range(len(STRENGTHS)), key=lambda place: _loss_within_tasks(linear[place], groups, sizes))
    share = min(
        _SHARES_OF_TREES if with_trees else [0.0],
        key=lambda share: _loss_within_tasks(linear[best].lerp(of_trees, share), groups, sizes),
    )
    held_out, usual = linear[best].lerp(of_trees, share), (groups.bincount(minlength=count).double() + 0.5).log()
    # A model of mere noise could close a gap on a task's own rows, and would only cost accuracy on all others.
    if _loss_within_tasks(held_out, groups, sizes) >= _loss_within_tasks(usual.expand_as(held_out), groups, sizes):
        constant = pad(usual[:, None], (features.shape[1], 0))
        return GroupModel(constant, Trees(count)), list(usual.expand_as(held_out).split(sizes))
    model = GroupModel(fit_logistic(features, groups, count, STRENGTHS[best]), Trees(count))
    if share:
        constant, trees = _fit_trees(features, groups, count)
        trees.leaves *= share
        model = GroupModel(model.linear.lerp(constant, share), trees)
    return model, list(held_out.split(sizes))
