"""Steadies a meta-learned scorer with a regression on the pooled tasks, and calibrates the two."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_fairmeta.correction.logistic import STRENGTHS, linear_logits
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.tasks import ScoredTasks
from lightning_fairmeta.functional.episodes import Rows, join_rows
from lightning_fairmeta.labels import LabelType

# In order of preference. A few validation tasks cannot show how much steadier an even blend is between tasks,
# so another must beat it by this factor in loss.
_BLENDS, _CLEARLY_WORSE = (0.5, 0.75, 0.25, 1.0, 0.0), 1.02


def fit_linear(training: Sequence[Rows], validation: Sequence[Rows], label_type: LabelType) -> Tensor:
    """Give the weights and, last, the bias of the regression whose strength suits the validation tasks, if any."""
    features, targets, _, _ = join_rows(training)
    strengths = STRENGTHS if validation else STRENGTHS[:1]
    fits = [regression_for(label_type).fit(features.flatten(1), targets, strength) for strength in strengths]
    if validation:
        features, targets, _, mask = join_rows(validation)
        fits.sort(key=lambda fit: float(label_type.loss(linear_logits(fit, features.flatten(1)), targets, mask)))
    return fits[0]


def _blended(tasks: ScoredTasks, linear: Tensor, blend: float) -> Tensor:
    return linear_logits(linear, tasks.rows.features.flatten(2)).lerp(tasks.network_logits, blend)


def choose_blend(validation: Sequence[ScoredTasks], linear: Tensor, label_type: LabelType) -> float:
    """Give the network's share. A task counts by its query rows, up to 100."""
    losses = dict.fromkeys(_BLENDS, 0.0)
    for tasks in validation:
        query = tasks.rows.mask & (torch.arange(tasks.rows.mask.shape[1]) >= tasks.labelled)
        for blend in _BLENDS:
            loss = label_type.loss(_blended(tasks, linear, blend), tasks.rows.targets, query)
            losses[blend] += float((loss * query.sum(1).clamp(max=100)).sum())
    return next(blend for blend, loss in losses.items() if loss <= _CLEARLY_WORSE * min(losses.values()))


def set_blend(rule: FairRule, batches: Sequence[ScoredTasks], linear: Tensor, blend: float) -> None:
    """Make the rule's uncorrected logits that blend, scaled and shifted to be calibrated on some tasks."""
    logits = torch.cat([_blended(tasks, linear, blend)[tasks.rows.mask] for tasks in batches])
    targets, label_type = torch.cat([tasks.rows.targets[tasks.rows.mask] for tasks in batches]), rule.label_type
    slope, bias = regression_for(label_type).rescale(logits, targets)
    rule.blend.fill_(slope * blend)
    rule.linear.weight.copy_(slope * (1 - blend) * linear[..., :-1])
    rule.linear.bias.copy_(slope * (1 - blend) * linear[..., -1] + bias)
