"""What the correction learns about tasks in general, and how that becomes one task's rule."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_fairmeta.correction import remarks
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.belief import DRAWS
from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.gaps import GapPrior, Solved
from lightning_fairmeta.correction.groups import fit_group_model
from lightning_fairmeta.correction.logistic import fit_logistic, linear_logits
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.shifts import Counted, Rates, Shares, Shift
from lightning_fairmeta.correction.tasks import Adjustments, ScoredTasks, Tasks
from lightning_fairmeta.correction.variation import SPREADS
from lightning_fairmeta.functional.episodes import Rows, unpadded
from lightning_fairmeta.functional.label_types import LabelType
from lightning_fairmeta.functional.networks import Weights

_VALUES_AT_ONCE = 2**18


@contextmanager
def correcting() -> Iterator[None]:
    """Keep a caller's autograd, inference mode and mixed precision out of the correction."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


class _Shifted(NamedTuple):
    """Tasks under their own shifts, with their rows' logits and chances of each group."""

    tasks: Tasks
    label_shift: Tensor
    group_shift: Tensor
    logits: Tensor
    chances: Tensor


class _Adapted(NamedTuple):
    adjustments: Adjustments
    shifted: _Shifted
    decisions: Decisions
    solved: Solved


class TaskRules(NamedTuple):
    """What some tasks' rules have of their own, what is known about their gaps, and their decisions on their rows."""

    weights: Weights
    forecasters: list[Forecaster]
    decisions: Tensor


class Correction(nn.Module):
    """Makes a scorer's decisions fair at each task. It works on the CPU in float64, inside `correcting`.

    Call `fit_groups` once, and `fit` whenever the scorer has changed. `rules_for` then gives tasks their rules. Tasks
    differ in all of the following as `variation` states it.

    Attributes:
        rule: The rule of a task about which nothing is known, without its network.
        label_shift: Of the scorer's logits.
        group_shift: Of the group model's.
        stand_in_shift: For each group, of the logits that stand in for a missing label.
        score_gaps: Each group's share of high scores, without any multiplier.
        mixes: The groups' shares in each set of labels.
        selection: The share of the rows that ``rule`` selects.
        gaps: The groups' rates of positive decisions.
        costs: Of a mistake on a row of each class, with a mean of 1 over the rows.
        worth: How many rows of each set of labels an unlabelled row is worth.
        unexplained: The share of the variance of a row's group that its features leave.
        label_model: The weights, for `_clues`, of the chances that stand in for a missing label.
        extra_cost: See `Forecaster`.
        learned: False for a converted checkpoint, which lacks what a forecast needs.
    """

    costs: Tensor
    worth: Tensor
    unexplained: Tensor
    label_model: Tensor
    extra_cost: Tensor
    learned: Tensor

    def __init__(self, inputs: int, num_groups: int, label_type: LabelType, aim: Aim, group_aware: bool) -> None:
        super().__init__()
        self.num_groups, self.label_type, self.aim = num_groups, label_type, aim
        self.rule = FairRule(nn.Identity(), inputs, num_groups, label_type, aim.criterion, group_aware)
        sets = len(self.rule.shares)
        self.label_shift, self.group_shift, self.selection = Shift(), Shift(), Shares(2)
        self.mixes, self.stand_in_shift = Shares(sets, num_groups), Shift(num_groups)
        self.score_gaps = Rates(num_groups)
        self.gaps = GapPrior(aim, sets, num_groups, len(self.rule.multipliers))
        self.register_buffer("costs", torch.ones(label_type.num_classes))
        self.register_buffer("worth", torch.zeros(sets))
        self.register_buffer("unexplained", torch.zeros(()))
        self.register_buffer("label_model", torch.zeros(label_type.num_classes, 2 * self.rule.columns + 2))
        self.register_buffer("extra_cost", torch.zeros(()))
        self.register_buffer("learned", torch.tensor(False))
        self.double()

    # Tasks, whether they are learned from or new

    def _labels(self, tasks: Tasks, known: Tensor) -> Counted:
        labels = self.label_type.indicators(tasks.targets).nan_to_num() * known.unsqueeze(-1)
        return Counted(self.label_type.class_logits(tasks.logits), labels)

    def _shifted(self, tasks: Tasks) -> _Shifted:
        shifts = self.label_type.from_class_logits(self.label_shift.at(self._labels(tasks, tasks.support)).T)
        label_shift = shifts * self.label_type.can_learn_from(tasks.targets, tasks.support)
        group_shift = torch.zeros_like(tasks.members[:, 0])
        if not self.rule.group_aware:
            group_shift = self.group_shift.at(Counted(tasks.group_logits, tasks.members)) * tasks.is_mixed[:, None]
        chances = (tasks.group_logits + group_shift[:, None]).softmax(-1)
        return _Shifted(tasks, label_shift, group_shift, tasks.logits + label_shift[:, None], chances)

    def _group_totals(self, shifted: _Shifted) -> Tensor:
        """Give the expected rows of (tasks, sets of labels, groups), as many as they are worth.

        Chances vary less than groups do, so their mean is surer. A share that missed it would let a multiplier move
        every row's threshold alike.
        """
        counted = (shifted.tasks.mask & shifted.tasks.is_mixed[:, None]).unsqueeze(-1)
        totals = (self.rule.relevance(shifted.logits) * counted).mT @ shifted.chances
        return totals / (1 - self.unexplained).clamp(min=1e-4)

    def _clues(self, shifted: _Shifted) -> Tensor:
        """Give what tells of a row's label: its logit, its group, and its chance of that."""
        of_groups = (part[..., -self.rule.columns :] for part in (shifted.tasks.members, shifted.chances))
        return torch.cat([shifted.logits.unsqueeze(-1), *of_groups], dim=-1)

    def _stand_ins(self, shifted: _Shifted, known: Tensor) -> Counted:
        """Give, for each task and group, the logits of `label_model` and the known labels of that group's rows."""
        labels = shifted.tasks.members.mT.unsqueeze(-1) * self._labels(shifted.tasks, known).counts.unsqueeze(1)
        return Counted(linear_logits(self.label_model, self._clues(shifted)).unsqueeze(1), labels)

    def _decisions(self, shifted: _Shifted, known: Tensor) -> tuple[Decisions, Tensor, Tensor]:
        """Give the rows with the ``known`` labels, the groups' shares, and the units of each task's multipliers.

        In these units a multiplier moves the groups' mean thresholds equally far apart at every task. The less the
        features say of the group, the more a rare group needs for that.
        """
        tasks, _, _, logits, chances = shifted
        shares = self.mixes.given_counts(self._group_totals(shifted))
        own, usual = shares[..., -self.rule.columns :], self.mixes.usual[:, -self.rule.columns :]
        units = (usual * (1 - usual) / (own * (1 - own))).flatten(1) ** self.unexplained
        counted = torch.ones_like(logits).unsqueeze(-1)
        if self.aim.needs_labels:
            stand_ins = self._stand_ins(shifted, tasks.support)
            likely = (stand_ins.logits[:, 0] + tasks.members @ self.stand_in_shift.at(stand_ins)).softmax(-1)
            counted = (
                torch.where(known[..., None], self.label_type.indicators(tasks.targets), likely) @ self.rule.compared
            )
        pressures = self.rule.pressures(logits, chances, own[:, None]) * units[:, None]
        gains, threshold = (
            self.label_type.gains(self.label_type.chances(logits), self.costs),
            float(self.rule.threshold),
        )
        return Decisions(logits, pressures, gains, counted, tasks.members, threshold, self.aim.capacity), shares, units

    def _selected(self, tasks: Decisions, multipliers: Tensor) -> Tensor:
        """Count the rows of (tasks, groups, decision) under the usual threshold."""
        return replace(tasks, capacity=None, threshold=float(self.rule.threshold)).selected(multipliers[None])

    # Learning from earlier tasks

    def fit_groups(self, batches: Sequence[Rows]) -> Sequence[Tensor | None]:
        """Fit the model of the group, which does not depend on the scorer. Give each batch's ``group_logits``."""
        if self.rule.group_aware:
            return [None] * len(batches)
        tasks = [task for batch in batches for task in unpadded(batch)]
        (linear, self.rule.trees), logits = fit_group_model(tasks, self.num_groups)
        self.rule.groups.weight.copy_(linear[:, :-1])
        self.rule.groups.bias.copy_(linear[:, -1])
        parts = torch.cat(logits).split([int(batch.mask.sum()) for batch in batches])
        return [
            part.new_zeros(*batch.mask.shape, self.num_groups).index_put_((batch.mask,), part)
            for batch, part in zip(batches, parts, strict=True)
        ]

    def fit(self, batches: Sequence[ScoredTasks], balanced_support: bool = False) -> list[str]:
        """Learn from tasks whose rows all have labels and calibrated logits. Give what the user should be warned of.

        Args:
            balanced_support: Supports hold as many rows of each class, and so say nothing of a task's rate.
        """
        tasks = Tasks.joined([Tasks.of(batch, self.rule) for batch in batches])
        self.label_shift.learn(labels := self._labels(tasks, mask := tasks.mask))
        if balanced_support:
            self.label_shift.set_typical(SPREADS[0])
        if not self.rule.group_aware:
            self.group_shift.learn(Counted(tasks.group_logits, tasks.members))
        self.costs = self.label_type.mistake_costs(labels.counts[mask].mean(0), self.aim.miss_cost)
        self.rule.threshold = -self.label_type.from_class_logits(self.costs.log())

        self._fit_mixes(shifted := self._shifted(tasks))
        if self.aim.needs_labels:
            self.label_model = fit_logistic(
                self._clues(shifted)[mask], tasks.targets[mask], self.label_type.num_classes
            )
            self.stand_in_shift.learn(self._stand_ins(shifted, mask))
            if balanced_support:
                self.stand_in_shift.set_typical(SPREADS[0].expand(self.num_groups))
        pool, _, _ = self._decisions(shifted, torch.zeros_like(mask))
        gains = self.label_type.gains(labels.counts, self.costs)
        labelled = replace(pool, counted=labels.counts @ self.rule.compared, gains=gains)
        self.gaps.fit(pool, labelled if self.aim.needs_labels else None, self.mixes.usual)
        self.rule.multipliers = (usual := self.gaps.multipliers).clone()
        measured, implied = (rows.outcomes(usual[None, None])[1][0] for rows in (labelled, pool))
        self.extra_cost, self.learned = pool.pooled(measured - implied), torch.tensor(True)
        self.worth = pool.rows.sum((0, 2)) / mask.sum()
        self.rule.threshold = pool.as_one().thresholds(usual[None, None])[0, 0]
        self.selection.learn_counts(selected := self._selected(pool, usual).sum(1))
        self.score_gaps.learn_counts(self._selected(pool, 0 * usual))
        return list(remarks.about_fit(self.forecaster(), selected, labels.counts.sum(1), self.rule.group_aware))

    def _fit_mixes(self, shifted: _Shifted) -> None:
        sizes, chances = shifted.tasks.mask.sum(1, keepdim=True), shifted.chances * shifted.tasks.mask.unsqueeze(-1)
        shares = chances.sum(1) / sizes
        self.unexplained = ((chances * (1 - chances)).sum() / (sizes * shares * (1 - shares)).sum()).nan_to_num()
        self.mixes.learn_counts(self._group_totals(shifted))
        self.rule.shares = self.mixes.usual[:, -self.rule.columns :].clone()

    # A new task

    def forecaster(self, solved: Solved | None = None, rows: int = 0, cautions: Iterable[str] = ()) -> Forecaster:
        """Give that of a task, by default of one without rows."""
        response, belief = solved or self.gaps.without_rows(self.mixes.usual)
        worth, extra_cost = self.worth[:, None] * belief.shares, float(self.extra_cost)
        return Forecaster(self.aim, belief, response, worth, rows, list(cautions), extra_cost, bool(self.learned))

    def _adapt(self, tasks: Tasks) -> _Adapted:
        decisions, shares, units = self._decisions(shifted := self._shifted(tasks), tasks.support)
        if self.aim.capacity is not None:
            selected = self._selected(decisions, self.rule.multipliers).sum(1)
            decisions = replace(decisions, trust=self.selection.trust(selected))
        solved = self.gaps.solve_for(decisions, shares, 1 - tasks.support.sum(1) / decisions.sizes.clamp(min=1))
        multipliers = solved.response.multipliers
        chosen = shares[..., -self.rule.columns :], multipliers * units, decisions.thresholds(multipliers[None])[:, 0]
        return _Adapted(Adjustments(shifted.label_shift, shifted.group_shift, *chosen), shifted, decisions, solved)

    def _in_parts(self, scored: ScoredTasks) -> list[Tasks]:
        size = self.gaps.slopes.numel() + scored.rows.mask.shape[1] + DRAWS
        return Tasks.of(scored, self.rule).split(max(1, _VALUES_AT_ONCE // (size * self.num_groups)))

    def query_logits(self, scored: ScoredTasks, query: ScoredTasks) -> Tensor:
        """Adapt to each task on some of its rows, and give the final logits of others."""
        each = (self._adapt(part).adjustments for part in self._in_parts(scored))
        return Adjustments(*map(torch.cat, zip(*each, strict=True))).logits(Tasks.of(query, self.rule), self.rule)

    def rules_for(self, scored: ScoredTasks) -> TaskRules:
        """Adapt to each task, and give what its rule has of its own."""
        parts, forecasters, decisions = [], list[Forecaster](), []
        for tasks in self._in_parts(scored):
            parts.append((adapted := self._adapt(tasks)).adjustments)
            forecasters += self._forecasters(adapted)
            decisions.append(adapted.decisions.margins(adapted.solved.response.multipliers[None])[:, 0] > 0)
        weights = Adjustments(*map(torch.cat, zip(*parts, strict=True))).weights(self.rule)
        return TaskRules(weights, forecasters, torch.cat(decisions))

    def rule_around(self, network: nn.Module, dtype: torch.dtype) -> FairRule:
        """Give the whole classifier of a task without rows."""
        rule = copy.deepcopy(self.rule).to(dtype)
        rule.network = network
        return rule

    def _forecasters(self, adapted: _Adapted) -> Iterator[Forecaster]:
        _, shifted, decisions, solved = adapted
        tasks, usual = shifted.tasks, self.rule.multipliers
        high = self.selection.counted(self._selected(decisions, usual).sum(1))
        chances = {
            "rate of positive labels": self.label_shift.chance_of(self._labels(tasks, tasks.support)),
            "share of high scores": self.selection.chance_of(high),
            "mix of groups": self.mixes.chance_of(self.mixes.counted(self._group_totals(shifted))),
            "gap": self.gaps.spread.chance_of_more(solved.belief.measured, solved.belief.rows),
        }
        of_stand_ins = torch.ones_like(decisions.sizes)
        if self.aim.needs_labels:
            of_labels = self.stand_in_shift.chance_of(self._stand_ins(shifted, tasks.support))
            of_stand_ins = of_labels.minimum(self.score_gaps.chance_of(self._selected(decisions, 0 * usual)))
        positive = (self.label_type.chances(shifted.logits)[..., -1] * tasks.mask).sum(1) / decisions.sizes
        columns = torch.stack(list(chances.values()), 1), positive, of_stand_ins
        selected = decisions.selected(solved.response.multipliers).numpy()
        each = zip(solved.of_each_task(), selected, *(column.tolist() for column in columns), strict=True)
        for own, counts, own_chances, expected, chance in each:
            cautions = remarks.about_task(
                dict(zip(chances, own_chances, strict=True)), counts, self.aim.capacity or expected
            )
            forecaster = self.forecaster(own, int(counts.sum()), [*cautions, *remarks.about_stand_ins(chance)])
            forecaster.cautions.extend(remarks.about_cost(forecaster, self.rule.group_aware))
            yield forecaster
