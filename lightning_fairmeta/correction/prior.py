"""What the correction learns about tasks in general, and how that becomes one task's rule."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from lightning_fairmeta.correction import remarks
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.gaps import GapPrior, Solved
from lightning_fairmeta.correction.groups import fit_group_model
from lightning_fairmeta.correction.logistic import fit_logistic, linear_logits
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.shifts import Counted, Rates, Shares, Shift
from lightning_fairmeta.correction.variation import SPREADS
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.functional.label_types import LabelType


@contextmanager
def correcting() -> Iterator[None]:
    """Keep a caller's autograd, inference mode and mixed precision out of the correction."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


class ScoredTask(NamedTuple):
    """One task's rows on the CPU, with a scorer's logits. The first ``labelled`` are its support.

    Attributes:
        group_logits: For a task to learn from, those that `Correction.fit_groups` gave.
    """

    features: Tensor
    targets: Tensor
    groups: Tensor
    network_logits: Tensor
    labelled: int
    group_logits: Tensor | None = None

    @property
    def is_mixed(self) -> bool:
        """Rows of one group may have been picked for it, and so say nothing of the task's mix."""
        return len(self.groups.unique()) > 1


class _Shifted(NamedTuple):
    """A task under its own shifts: its rule so far, and its rows' logits and chances of each group."""

    task: ScoredTask
    rule: FairRule
    logits: Tensor
    chances: Tensor

    def group_totals(self, unexplained: Tensor) -> Tensor:
        """Give the expected rows of (sets of labels, groups), as many as they are worth.

        Chances vary less than groups do, so their mean is surer. A share that missed it would let a multiplier move
        every row's threshold alike.
        """
        totals = self.rule.relevance(self.logits).T @ self.chances * self.task.is_mixed
        return totals / (1 - unexplained).clamp(min=1e-4)

    def clues(self) -> Tensor:
        """Give what tells of a row's label: its logit, its group, and its chance of that."""
        members, columns = one_hot(self.task.groups, self.chances.shape[1]), slice(-self.rule.columns, None)
        return torch.cat([self.logits[:, None], members[:, columns], self.chances[:, columns]], dim=1)


class Correction(nn.Module):
    """Makes a scorer's decisions fair at each task. It works on the CPU in float64, inside `correcting`.

    Call `fit_groups` once, and `fit` whenever the scorer has changed. `rule_for` then gives a task its rule. Tasks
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
        label_model: The weights, for `_Shifted.clues`, of the chances that stand in for a missing label.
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

    # One task, whether it is learned from or new

    def _labels(self, task: ScoredTask, rows: int | None) -> Counted:
        logits = self.rule.uncorrected(task.features[:rows], task.network_logits[:rows])
        return Counted(self.label_type.class_logits(logits), self.label_type.indicators(task.targets[:rows]).double())

    def _groups(self, task: ScoredTask) -> Counted:
        assert task.group_logits is not None
        return Counted(task.group_logits, one_hot(task.groups, self.num_groups).double())

    def _shifted(self, task: ScoredTask) -> _Shifted:
        # All tasks' rules share the trees, which none of them changes.
        rule, support = copy.deepcopy(self.rule, {id(self.rule.trees): self.rule.trees}), task.targets[: task.labelled]
        if self.label_type.can_learn_from(support, ~support.isnan()):
            shift = self.label_shift.at(self._labels(task, task.labelled))
            rule.linear.bias += self.label_type.from_class_logits(shift)
        if task.group_logits is None:
            chances = one_hot(task.groups, self.num_groups).double()
        else:
            rule.groups.bias += (shift := self.group_shift.at(self._groups(task)) * task.is_mixed)
            chances = (task.group_logits + shift).softmax(1)
        return _Shifted(task, rule, rule.uncorrected(task.features, task.network_logits), chances)

    def _stand_ins(self, shifted: _Shifted, rows: int | None) -> Counted:
        """Give, for each group, the logits of `label_model` and the labels of that group's rows."""
        task = shifted.task
        members = one_hot(task.groups[:rows], self.num_groups).T.unsqueeze(-1)
        labels = self.label_type.indicators(task.targets[:rows]).double()
        return Counted(linear_logits(self.label_model, shifted.clues()[:rows]), members * labels)

    def _decisions(self, shifted: _Shifted, targets: Tensor) -> tuple[Decisions, Tensor, Tensor]:
        """Give a task's rule its shares. Return its rows, those shares, and the units of its multipliers.

        In these units a multiplier moves the groups' mean thresholds equally far apart at every task. The less the
        features say of the group, the more a rare group needs for that.
        """
        task, rule, logits, chances = shifted
        shares = self.mixes.given_counts(shifted.group_totals(self.unexplained))
        rule.shares, usual = shares[:, -rule.columns :].clone(), self.mixes.usual[:, -rule.columns :]
        units = (usual * (1 - usual) / (rule.shares * (1 - rule.shares))).flatten() ** self.unexplained
        classes = self.label_type.indicators(targets).double()
        stand_ins = linear_logits(self.label_model, shifted.clues())
        if self.aim.needs_labels:
            stand_ins = stand_ins + self.stand_in_shift.at(self._stand_ins(shifted, task.labelled))[task.groups]
        decisions = Decisions(
            logits=logits,
            pressures=rule.pressures(logits, chances) * units,
            gains=self.label_type.gains(self.label_type.chances(logits), self.costs),
            counted=torch.where(classes.isnan(), stand_ins.softmax(1), classes) @ rule.compared,
            groups=task.groups,
            num_groups=self.num_groups,
            sizes=[len(logits)],
            threshold=float(self.rule.threshold),
            capacity=self.aim.capacity,
        )
        return decisions, shares, units

    def _selected(self, task: Decisions) -> Tensor:
        """Count the rows that get each decision under the usual multipliers and threshold."""
        usual = replace(task, capacity=None, threshold=float(self.rule.threshold))
        return (usual.margins(self.rule.multipliers[None])[:, 0] > 0).long().bincount(minlength=2).double()

    def _high_scores(self, task: Decisions) -> Tensor:
        """Count the rows by (group, whether they would be selected without any multiplier)."""
        cells = 2 * task.groups + (task.logits > self.rule.threshold)
        return cells.bincount(minlength=2 * self.num_groups).view(-1, 2).double()

    # Learning from earlier tasks

    def fit_groups(self, tasks: Sequence[Rows]) -> Sequence[Tensor | None]:
        """Fit the model of the group, which does not depend on the scorer. Give each task's ``group_logits``."""
        if self.rule.group_aware:
            return [None] * len(tasks)
        (linear, self.rule.trees), logits = fit_group_model(tasks, self.num_groups)
        self.rule.groups.weight.copy_(linear[:, :-1])
        self.rule.groups.bias.copy_(linear[:, -1])
        return logits

    def fit(self, tasks: Sequence[ScoredTask], balanced_support: bool = False) -> list[str]:
        """Learn from tasks whose rows all have labels and calibrated logits. Give what the user should be warned of.

        Args:
            balanced_support: Supports hold as many rows of each class, and so say nothing of a task's rate.
        """
        labels = [self._labels(task, None) for task in tasks]
        self.label_shift.learn(labels)
        if balanced_support:
            self.label_shift.set_typical(SPREADS[0])
        if not self.rule.group_aware:
            self.group_shift.learn(list(map(self._groups, tasks)))
        classes = torch.cat([task.counts for task in labels])
        self.costs = self.label_type.mistake_costs(classes.mean(0), self.aim.miss_cost)
        self.rule.threshold = -self.label_type.from_class_logits(self.costs.log())

        shifted = list(map(self._shifted, tasks))
        self._fit_mixes(shifted)
        if self.aim.needs_labels:
            clues = torch.cat([task.clues() for task in shifted])
            self.label_model = fit_logistic(clues, classes.argmax(1), self.label_type.num_classes)
            self.stand_in_shift.learn([self._stand_ins(task, None) for task in shifted])
            if balanced_support:
                self.stand_in_shift.set_typical(SPREADS[0].expand(self.num_groups))
        each = [self._decisions(task, task.task.targets * torch.nan)[0] for task in shifted]
        pool = Decisions.joined(each)
        labelled = replace(pool, counted=classes @ self.rule.compared, gains=self.label_type.gains(classes, self.costs))
        self.gaps.fit(pool, labelled if self.aim.needs_labels else None, self.mixes.usual)
        (measured,), (implied,) = (rows.outcomes(self.gaps.multipliers[None])[1] for rows in (labelled, pool))
        self.extra_cost = measured - implied
        self.worth, self.learned = pool.rows.sum((0, 2)) / len(classes), torch.tensor(True)
        self.rule.multipliers = self.gaps.multipliers.clone()
        self.rule.threshold = replace(pool, sizes=[len(classes)]).thresholds(self.rule.multipliers[None])[0, 0]
        selected = torch.stack(list(map(self._selected, each)))
        self.selection.learn_counts(selected)
        self.score_gaps.learn_counts(torch.stack(list(map(self._high_scores, each))))
        counts = torch.stack([task.counts.sum(0) for task in labels])
        return list(remarks.about_fit(self.forecaster(), selected, counts, self.rule.group_aware))

    def _fit_mixes(self, tasks: Sequence[_Shifted]) -> None:
        chances = torch.cat([task.chances for task in tasks])
        shares = torch.cat([task.chances.mean(0).expand_as(task.chances) for task in tasks])
        self.unexplained = ((chances * (1 - chances)).sum() / (shares * (1 - shares)).sum()).nan_to_num()
        self.mixes.learn_counts(torch.stack([task.group_totals(self.unexplained) for task in tasks]))
        self.rule.shares = self.mixes.usual[:, -self.rule.columns :].clone()

    # A new task

    def forecaster(self, solved: Solved | None = None, rows: int = 0, cautions: Iterable[str] = ()) -> Forecaster:
        """Give that of a task, by default of one without rows."""
        response, belief = solved or self.gaps.without_rows(self.mixes.usual)
        worth, extra_cost = self.worth[:, None] * belief.shares, float(self.extra_cost)
        return Forecaster(self.aim, belief, response, worth, rows, list(cautions), extra_cost, bool(self.learned))

    def rule_for(self, task: ScoredTask) -> tuple[FairRule, Forecaster]:
        """Give a task's rule, without its network, and what is known about that rule's gap."""
        if not self.rule.group_aware:
            task = task._replace(group_logits=self.rule.group_logits(task.features))
        shifted = self._shifted(task)
        decisions, shares, units = self._decisions(shifted, task.targets)
        selected = self._selected(decisions)
        decisions = replace(decisions, trust=self.selection.trust(selected))
        unlabelled = 1 - task.labelled / max(len(task.groups), 1)
        response, belief = solved = self.gaps.solve_for(decisions, shares, unlabelled)
        shifted.rule.multipliers = response.multipliers * units
        shifted.rule.threshold = decisions.thresholds(response.multipliers[None])[0, 0]

        chances = {
            "rate of positive labels": self.label_shift.chance_of(self._labels(task, task.labelled)),
            "share of high scores": self.selection.chance_of(self.selection.counted(selected)),
            "mix of groups": self.mixes.chance_of(self.mixes.counted(shifted.group_totals(self.unexplained))),
            "gap": self.gaps.spread.chance_of_more(belief.measured, belief.rows),
        }
        positive = self.label_type.chances(shifted.logits)[:, -1]
        cautions = list(remarks.about_task(chances, decisions, response.multipliers, positive))
        if self.aim.needs_labels:
            of_labels = self.stand_in_shift.chance_of(self._stand_ins(shifted, task.labelled))
            cautions += remarks.about_stand_ins(min(of_labels, self.score_gaps.chance_of(self._high_scores(decisions))))
        forecaster = self.forecaster(solved, len(task.groups), cautions)
        forecaster.cautions.extend(remarks.about_cost(forecaster, self.rule.group_aware))
        return shifted.rule, forecaster
