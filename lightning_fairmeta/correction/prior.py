"""What the correction learns about tasks in general, and how that becomes one task's rule."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_fairmeta.correction.logistic import fit_binary_logistic, fit_logistic
from lightning_fairmeta.correction.pool import TaskPool, TradeOff, aim_inside
from lightning_fairmeta.correction.rule import FairRule, thresholded
from lightning_fairmeta.correction.solver import Gaps, narrow_gaps, solve_multipliers
from lightning_fairmeta.functional.episodes import Rows, join_rows, membership

# In order of preference. A few validation tasks cannot show how much steadier an even blend is between tasks,
# so another must beat it by this factor in loss.
_BLENDS, _CLEARLY_WORSE = (0.5, 0.75, 0.25, 1.0, 0.0), 1.02
_OFFSET_VARIANCES = (0.0, 0.03, 0.1, 0.3, 1.0)
# The furthest from the meta-learned multipliers that a few rows are believed to point.
_REACH = 2.0
# The threshold moves this share of the way from 1/2 to the task's rate of positives. Accuracy is flat there, and
# fewer tasks get the same decision for all.
_LEAN = 0.1


class ScoredTask(NamedTuple):
    """One task's rows on the CPU, with a scorer's logits. The first ``labelled`` are its support."""

    features: Tensor
    targets: Tensor
    groups: Tensor
    network_logits: Tensor
    labelled: int


def _label_offset(logits: Tensor, targets: Tensor, variance: float) -> Tensor:
    """Find a task's most likely shift of the logits, under a normal prior, by Newton's method."""
    offset = logits.new_zeros(())
    # Rows of one class would only teach that one answer.
    if variance and 0 < targets.sum() < len(targets):
        for _ in range(4):
            chances = (logits + offset).sigmoid()
            slope = (targets - chances).sum() - offset / variance
            offset += (slope / ((chances * (1 - chances)).sum() + 1 / variance)).clamp(-1, 1)
    return offset


class Correction(nn.Module):
    """Makes a scorer's decisions fair at each task. It works on the CPU.

    Call `fit_pooled_models` once, and `fit` whenever the scorer has changed. `rule_for` then gives a task its rule.

    Attributes:
        rule: The rule of a task about which nothing is known, without its network.
        linear: The weights and, last, the bias of a logistic model of the label over the pooled training tasks.
        offset_variance: Of a task's own shift in the logit.
        prior_rows: How many rows of a task weigh as much as the training tasks' mix of groups.
        spreads: For each constraint, the standard deviation between tasks of the true gap under ``rule``.
        label_model: Where the criterion needs labels: the weights of `_label_clues` and, last, the bias of a
            logistic model of the label. It stands in for the labels that a new task's rows lack.
    """

    linear: Tensor
    offset_variance: Tensor
    prior_rows: Tensor
    spreads: Tensor
    label_model: Tensor | None

    def __init__(self, inputs: int, num_groups: int, criterion: str, max_gap: float, group_aware: bool) -> None:
        super().__init__()
        self.num_groups, self.criterion = num_groups, criterion
        # If each of several groups is within half of the bound from the rest, any two are within the bound.
        self.limit = max_gap if num_groups == 2 else max_gap / 2
        self.rule = FairRule(nn.Identity(), inputs, num_groups, criterion, group_aware)
        self.register_buffer("linear", torch.zeros(inputs + 1))
        self.register_buffer("offset_variance", torch.zeros(()))
        self.register_buffer("prior_rows", torch.ones(()))
        self.register_buffer("spreads", torch.zeros_like(self.rule.multipliers))
        needs_labels = criterion != "demographic_parity"
        self.register_buffer("label_model", torch.zeros(self.rule.columns + 2) if needs_labels else None)

    def _set_blend(self, blend: float) -> None:
        self.rule.blend.fill_(blend)
        self.rule.linear.weight.copy_((1 - blend) * self.linear[:-1])
        self.rule.linear.bias.copy_((1 - blend) * self.linear[-1])

    def _uncorrected_rule(self, task: ScoredTask) -> tuple[FairRule, Tensor, Tensor]:
        """Fit the rule's offset and its groups' shares to a task. Also give its rows' logits and pressures."""
        rule, support = copy.deepcopy(self.rule), slice(task.labelled)
        logits = rule.uncorrected(task.features, task.network_logits)
        offset = _label_offset(logits[support], task.targets[support], float(self.offset_variance))
        rate = ((logits + offset).sigmoid().sum() + 0.5) / (len(logits) + 1)
        offset -= (0.5 + _LEAN * (rate - 0.5)).logit()
        rule.linear.bias += offset
        logits = logits + offset
        relevance = rule.relevance(logits)
        totals = relevance.T @ rule.group_chances(task.features)
        rule.shares = (totals + self.prior_rows * rule.shares) / (relevance.sum(0).unsqueeze(1) + self.prior_rows)
        return rule, logits, rule.pressures(task.features, logits)

    def _label_clues(self, task: ScoredTask, logits: Tensor) -> Tensor:
        """Give each row's logit, and what its group tells beyond its features."""
        surprise = membership(task.groups, self.num_groups).to(logits) - self.rule.group_chances(task.features)
        return torch.cat([logits.unsqueeze(1), surprise], dim=1)

    def _gaps(self, task: ScoredTask, logits: Tensor) -> Gaps:
        targets = task.targets
        if self.label_model is not None:
            chances = (self._label_clues(task, logits) @ self.label_model[:-1] + self.label_model[-1]).sigmoid()
            targets = torch.where(targets.isnan(), chances, targets)
        return Gaps.of(task.groups, targets, self.num_groups, self.criterion)

    def rule_for(self, task: ScoredTask) -> FairRule:
        """Give a task's rule, without its network.

        Its multipliers move from the meta-learned ones toward those that close the gap on its own rows, by the
        share ``spread ** 2 / (spread ** 2 + the gap's sampling variance)``.
        """
        rule, logits, pressures = self._uncorrected_rule(task)
        gaps, start = self._gaps(task, logits), rule.multipliers
        variances = gaps.variances(thresholded(logits, pressures, start) > 0).to(start.dtype)
        problem = logits, pressures, gaps.weights(), aim_inside(self.limit, variances.sqrt()), start
        closing = narrow_gaps(*problem, rule.columns) if len(start) > rule.columns else solve_multipliers(*problem)
        trust = self.spreads**2 / (self.spreads**2 + variances)
        # Closing the gap of a handful of rows can take any multiplier at all, and a small share of that is still large.
        reach = _REACH / (1 - trust)
        rule.multipliers = start + trust * (closing - start).clamp(-reach, reach)
        return rule

    def _query_loss(self, tasks: Sequence[ScoredTask], variance: float) -> float:
        total = 0.0
        for task in tasks:
            logits, cut = self.rule.uncorrected(task.features, task.network_logits), task.labelled
            logits = logits[cut:] + _label_offset(logits[:cut], task.targets[:cut], variance)
            loss = binary_cross_entropy_with_logits(logits, task.targets[cut:].to(logits.dtype), reduction="sum")
            total += float(loss) / max(len(logits), 100)
        return total

    def fit_pooled_models(self, training: Sequence[Rows], validation: Sequence[Rows]) -> None:
        """Fit logistic models of the label and of the group, which do not depend on the scorer, to unpadded tasks."""
        rows = join_rows([*training, *validation])
        features, cut = rows.features.flatten(1), sum(len(task.mask) for task in training)
        self.linear.copy_(fit_binary_logistic(features[:cut], rows.targets[:cut], (features[cut:], rows.targets[cut:])))
        if not self.rule.group_aware:
            weights = fit_logistic(
                features[:cut], rows.groups[:cut], self.num_groups, (features[cut:], rows.groups[cut:])
            )
            self.rule.groups.weight.copy_(weights[:, :-1])
            self.rule.groups.bias.copy_(weights[:, -1])

    def fit(self, training: Sequence[ScoredTask], validation: Sequence[ScoredTask], blend: float) -> TradeOff:
        """Choose the blend on the validation tasks, if any, and learn the rest from all."""
        tasks, losses = [*training, *validation], {}
        for candidate in _BLENDS if validation else [blend]:
            self._set_blend(candidate)
            losses[candidate] = self._query_loss(validation, 0.1)
        self._set_blend(next(blend for blend, loss in losses.items() if loss <= _CLEARLY_WORSE * min(losses.values())))
        self.offset_variance.fill_(min(_OFFSET_VARIANCES, key=lambda variance: self._query_loss(tasks, variance)))

        relevance = [self.rule.relevance(self.rule.uncorrected(task.features, task.network_logits)) for task in tasks]
        chances = [self.rule.group_chances(task.features) for task in tasks]
        self.rule.shares = torch.cat(relevance).T @ torch.cat(chances) / torch.cat(relevance).sum(0).unsqueeze(1)
        means = torch.stack([task.mean(0) for task in chances])
        within = torch.stack([task.var(0).sum() for task in chances]).nan_to_num()
        noise = (within / torch.tensor(list(map(len, chances)))).mean()
        between = (means.var(0, correction=0).sum() - noise).clamp(min=1e-9)
        self.prior_rows.copy_((within.mean() / between).clamp(2, 500))
        return self._fit_multipliers(tasks)

    def _fit_multipliers(self, tasks: Sequence[ScoredTask]) -> TradeOff:
        _, logits, pressures = zip(*map(self._uncorrected_rule, tasks), strict=True)
        targets = torch.cat([task.targets for task in tasks])
        if self.label_model is not None:
            clues = torch.cat(list(map(self._label_clues, tasks, logits)))
            self.label_model.copy_(fit_binary_logistic(clues, targets, strengths=[1.0]))
        pool = TaskPool(logits, pressures, list(map(self._gaps, tasks, logits)))
        self.rule.multipliers, self.spreads = pool.solve(self.limit, self.rule.columns)
        return pool.trade_off(self.rule.multipliers, self.spreads, targets)
