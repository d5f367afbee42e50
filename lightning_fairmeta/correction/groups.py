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

# Each fold costs a fit of every model, and three leave each fit most of the rows.
FOLDS = 3
_SHARES_OF_TREES = (0.0, 0.25, 0.5, 0.75, 1.0)
# Trees cost time in proportion to both, and learn little from single pixels or very rare groups.
_MOST_COLUMNS = 1000
_MOST_GROUPS = 10
# scikit-learn's smallest leaf, which keeps a stored tree from singling out a few people. No rarer class fills one.
_LEAST_ROWS = 20
# Iterative scaling converges geometrically, and only has to rank a few models.
_SCALING_STEPS = 20
# Mere noise correlates with a group by so many standard errors about once in a thousand times.
_REVEALING = 3
TREE_SETTINGS = {
    "max_leaf_nodes": LEAVES,
    "min_samples_leaf": _LEAST_ROWS,
    # Without the penalty, a leaf of a few alike rows gets an extreme logit.
    "l2_regularization": 10,
    "early_stopping": True,
    "random_state": 0,
}


def boosted_trees(features: np.ndarray, classes: np.ndarray) -> HistGradientBoostingClassifier | None:
    """Fit scikit-learn's boosted trees to the classes that have 20 rows, if two do."""
    kept = np.bincount(classes)[classes] >= _LEAST_ROWS
    if len(np.unique(classes[kept])) < 2:
        return None
    with one_thread():
        return HistGradientBoostingClassifier(**TREE_SETTINGS).fit(features[kept], classes[kept])


def folds_of(sizes: Sequence[int]) -> Tensor:
    """Return the fold of each row of some tasks. A task stays whole, unless there are too few tasks."""
    if len(sizes) < FOLDS:
        return torch.arange(sum(sizes)) % FOLDS
    ranks = torch.tensor(sizes).argsort(stable=True).argsort()
    return (ranks % FOLDS).repeat_interleave(torch.tensor(sizes))


class GroupModel(NamedTuple):
    """The logits of a row's group are the sum of those of ``linear``, which has the bias last, and of ``trees``.

    Attributes:
        held_out: For each task that it was fitted on, the same kind of model from the other folds' tasks.
    """

    linear: Tensor
    trees: Trees
    held_out: Sequence["GroupModel"] = ()

    def logits(self, features: Tensor) -> Tensor:
        return linear_logits(self.linear, features) + self.trees(features.float())


def _fit_trees(features: Tensor, groups: Tensor, num_groups: int) -> GroupModel:
    """Return boosted trees, with their constant in the bias of a linear part that has no other weight."""
    linear = features.new_zeros(num_groups, features.shape[1] + 1)
    model = boosted_trees(features.numpy(), groups.numpy())
    if model is None:
        return GroupModel(linear, Trees(num_groups))
    trees = Trees.of(model, num_groups)
    any_row = features[:1]
    linear[:, -1] = ABSENT
    linear[model.classes_, -1] = torch.from_numpy(model.predict_proba(any_row.numpy())[0]).log()
    linear[:, -1] -= trees(any_row)[0]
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
        # Half a row keeps the shift of an absent group finite.
        logits = logits + ((observed + 0.5) / (expected + 0.5)).log()[tasks]
    return float(cross_entropy(logits, groups))


def fit_group_model(
    tasks: Sequence[Rows], num_groups: int, proxies: Tensor | None = None
) -> tuple[GroupModel, list[Tensor]]:
    """Fit logistic regression, blended with boosted trees as far as cross-validation over the tasks favours those.

    Also return each task's logits from a model that did not see it, which are as good as a new task's will be.

    Args:
        proxies: Marks the inputs that the model may use. It learns from zeros in place of the others, so they get no
            weight and no split.
    """
    rows = join_rows(tasks)
    sizes = [len(task.mask) for task in tasks]
    groups = rows.groups.long()
    features = rows.features.flatten(1).double()
    # A column that is constant within every task can only mimic the task's shift, and misleads at a new task.
    varies = torch.stack([(part != part[:1]).any(0) for part in features.split(sizes)]).any(0)
    features = features.where(varies if proxies is None else varies & proxies, 0)
    with_trees = rows.features.ndim == 2 and features.shape[1] <= _MOST_COLUMNS and num_groups <= _MOST_GROUPS

    linear = {strength: features.new_zeros(len(groups), num_groups) for strength in STRENGTHS}
    of_trees = features.new_zeros(len(groups), num_groups)
    folds = folds_of(sizes)
    fold_weights = {}
    fold_trees = {}
    for fold in folds.unique().tolist():
        held_out = folds == fold
        training = (features[~held_out], groups[~held_out], num_groups)
        for strength in STRENGTHS:
            fold_weights[fold, strength] = fit_logistic(*training, strength)
            linear[strength][held_out] = linear_logits(fold_weights[fold, strength], features[held_out])
        if with_trees:
            fold_trees[fold] = _fit_trees(*training)
            of_trees[held_out] = fold_trees[fold].logits(features[held_out])

    def loss(logits: Tensor) -> float:
        return _loss_within_tasks(logits, groups, sizes)

    strength = min(STRENGTHS, key=lambda strength: loss(linear[strength]))
    shares = _SHARES_OF_TREES if with_trees else (0.0,)
    share = min(shares, key=lambda share: loss(linear[strength].lerp(of_trees, share)))
    logits = linear[strength].lerp(of_trees, share)
    constant = (groups.bincount(minlength=num_groups).double() + 0.5).log()
    # A model of mere noise could close a gap on the rows that a task adapts on, and would only cost accuracy on others.
    if loss(logits) >= loss(constant.expand_as(logits)):
        model = GroupModel(pad(constant[:, None], (features.shape[1], 0)), Trees(num_groups))
        return model._replace(held_out=[model] * len(sizes)), list(constant.expand_as(logits).split(sizes))

    weights = fit_logistic(features, groups, num_groups, strength)
    model = _blended(weights, _fit_trees(features, groups, num_groups) if share else None, share)
    of_folds = [_blended(fold_weights[fold, strength], fold_trees.get(fold), share) for fold in folds.unique().tolist()]
    held_out_models = [of_folds[part[0]] for part in folds.split(sizes)]
    return model._replace(held_out=held_out_models), list(logits.split(sizes))


def _blended(weights: Tensor, of_trees: GroupModel | None, share: float) -> GroupModel:
    """Return a regression with a share of some trees, whose leaves it scales in place."""
    if of_trees is None or not share:
        return GroupModel(weights, Trees(len(weights)))
    of_trees.trees.leaves *= share
    return GroupModel(weights.lerp(of_trees.linear, share), of_trees.trees)


def revealed_groups(probabilities: Tensor, members: Tensor) -> Tensor:
    """Mark the groups whose held-out probability tells their rows from a task's others. Both are (tasks, rows, groups).

    A model that is sound as a whole may hold only noise for a small group. A multiplier on that would move the few
    rows at hand by luck, and cost everybody's accuracy. With two groups, `fit_group_model` has settled this.
    """
    if members.shape[-1] == 2:
        return torch.ones(2, dtype=torch.bool)
    mask = members.sum(-1, keepdim=True)
    sizes = mask.sum(1, keepdim=True).clamp(min=1)
    deviations = (probabilities - (probabilities * mask).sum(1, keepdim=True) / sizes) * mask
    shares = members.sum(1, keepdim=True) / sizes
    variances = (deviations.square() * shares * (1 - shares)).sum((0, 1))
    return (deviations * members).sum((0, 1)) > _REVEALING * variances.sqrt()
