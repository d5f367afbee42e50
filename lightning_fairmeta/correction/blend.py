"""Steadies a network's scores with a regression on the pooled tasks, and calibrates the two."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_fairmeta.correction.logistic import STRENGTHS, linear_logits
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.tasks import ScoredTasks
from lightning_fairmeta.functional.episodes import Rows, join_rows
from lightning_fairmeta.labels import LabelType

# The network's shares, in order of preference. A few validation tasks cannot show how much steadier an even blend is
# between tasks, so a later share must beat an earlier one by this factor in loss.
_BLENDS = (0.5, 0.75, 0.25, 1.0, 0.0)
_CLEARLY_WORSE = 1.02
# A task's loss counts by its rows up to this number, so that neither a tiny task nor a huge one decides.
_MOST_TASK_WEIGHT = 100


def validation_loss(logits: Tensor, targets: Tensor, mask: Tensor, label_type: LabelType) -> Tensor:
    """Return the weighted sum of some tasks' mean losses."""
    return (label_type.loss(logits, targets, mask) * mask.sum(1).clamp(max=_MOST_TASK_WEIGHT)).sum()


def fit_linear(training: Sequence[Rows], validation: Sequence[Rows], label_type: LabelType) -> Tensor:
    """Return the weights and, last, the bias of the regression whose strength suits the validation tasks, if any."""
    regression = regression_for(label_type)
    rows = join_rows(training)
    if not validation:
        return regression.fit(rows.features.flatten(1), rows.targets, STRENGTHS[0])
    held_out = join_rows(validation)

    def loss(weights: Tensor) -> float:
        logits = linear_logits(weights, held_out.features.flatten(1))
        return float(label_type.loss(logits, held_out.targets, held_out.mask))

    return min((regression.fit(rows.features.flatten(1), rows.targets, strength) for strength in STRENGTHS), key=loss)


def _blended(tasks: ScoredTasks, linear: Tensor, blend: float) -> Tensor:
    return linear_logits(linear, tasks.rows.features.flatten(2)).lerp(tasks.network_logits, blend)


def choose_blend(validation: Sequence[ScoredTasks], linear: Tensor, label_type: LabelType) -> float:
    """Return the network's share of the blend, by the loss on the validation tasks' query rows."""
    losses = dict.fromkeys(_BLENDS, 0.0)
    for tasks in validation:
        query = tasks.rows.mask & ~tasks.support
        for blend in _BLENDS:
            logits = _blended(tasks, linear, blend)
            losses[blend] += float(validation_loss(logits, tasks.rows.targets, query, label_type))
    return next(blend for blend, loss in losses.items() if loss <= _CLEARLY_WORSE * min(losses.values()))


def set_blend(rule: FairRule, batches: Sequence[ScoredTasks], linear: Tensor, blend: float) -> None:
    """Make the rule's uncorrected logits that blend, scaled and shifted to be calibrated on some tasks."""
    logits = torch.cat([_blended(tasks, linear, blend)[tasks.rows.mask] for tasks in batches])
    targets = torch.cat([tasks.rows.targets[tasks.rows.mask] for tasks in batches])
    slope, bias = regression_for(rule.label_type).rescale(logits, targets)
    rule.blend.fill_(slope * blend)
    rule.linear.weight.copy_(slope * (1 - blend) * linear[..., :-1])
    rule.linear.bias.copy_(slope * (1 - blend) * linear[..., -1] + bias)
