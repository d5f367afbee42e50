"""What the correction learns about tasks in general, and how that becomes one task's rule."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fairmeta.correction import remarks
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.belief import DRAWS
from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.gaps import GapPrior, Solved
from lightning_fairmeta.correction.groups import fit_group_model
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.shifts import Counted, Shares, Shift
from lightning_fairmeta.correction.tasks import Adjustments, ScoredTasks, Tasks
from lightning_fairmeta.correction.variation import SPREADS
from lightning_fairmeta.functional.episodes import Rows, unpadded
from lightning_fairmeta.functional.networks import Weights

_VALUES_AT_ONCE = 2**18


@contextmanager
def correcting() -> Iterator[None]:
    """Keep a caller's autograd, inference mode and mixed precision out of the correction."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


class Shifted(NamedTuple):
    """Tasks under their own shifts, with their rows' logits and chances of each group."""

    tasks: Tasks
    label_shift: Tensor
    group_shift: Tensor
    logits: Tensor
    chances: Tensor


class _Adapted(NamedTuple):
    adjustments: Adjustments
    shifted: Shifted
    decisions: Decisions
    solved: Solved


class TaskRules(NamedTuple):
    """What some tasks' rules have of their own, what is known about their gaps, and their decisions on their rows."""

    weights: Weights
    forecasters: list[Forecaster]
    decisions: Tensor


class Correction(nn.Module, ABC):
    """Makes a scorer's decisions fair at each task. It works on the CPU in float64, inside `correcting`.

    Call `fit_groups` once, and `fit` whenever the scorer has changed. `rules_for` then gives tasks their rules. Tasks
    differ in all of the following as `variation` states it. Each type of label has a subclass.

    Attributes:
        rule: The rule of a task about which nothing is known, without its network.
        label_shift: Of the scorer's logits.
        group_shift: Of the group model's.
        mixes: The groups' shares in each set of labels.
        gaps: The groups' rates of positive decisions.
        worth: How many rows of each set of labels an unlabelled row is worth.
        unexplained: The share of the variance of a row's group that its features leave.
        extra_cost: See `Forecaster`.
        learned: False for a converted checkpoint, which lacks what a forecast needs.
    """

    worth: Tensor
    unexplained: Tensor
    label_shift: Any
    extra_cost: Tensor
    learned: Tensor

    def __init__(self, inputs: int, num_groups: int, aim: Aim, group_aware: bool) -> None:
        super().__init__()
        self.num_groups, self.label_type, self.aim = num_groups, aim.label_type, aim
        self.rule = FairRule(nn.Identity(), inputs, num_groups, aim.label_type, aim.criterion, group_aware)
        sets = len(self.rule.shares)
        self.group_shift, self.mixes = Shift(), Shares(sets, num_groups)
        self.gaps = GapPrior(aim, sets, num_groups, len(self.rule.multipliers))
        self.register_buffer("worth", torch.zeros(sets))
        self.register_buffer("unexplained", torch.zeros(()))
        self.register_buffer("extra_cost", torch.zeros(()))
        self.register_buffer("learned", torch.tensor(False))
        self._add_parts()
        self.double()

    # What depends on the type of label

    @abstractmethod
    def _add_parts(self) -> None:
        """Add ``label_shift``, and whatever else is learned."""

    @abstractmethod
    def _labels(self, tasks: Tasks, known: Tensor) -> Any:
        """Give the logits and the ``known`` labels as ``label_shift`` takes them."""

    def _fit_labels(self, tasks: Tasks, balanced_support: bool) -> None:
        self.label_shift.learn(self._labels(tasks, tasks.mask))
        if balanced_support:
            self.label_shift.set_typical(SPREADS[0])

    def _shift_of_labels(self, tasks: Tasks) -> Tensor:
        return self.label_shift.at(self._labels(tasks, tasks.support))

    @abstractmethod
    def _to_decide(self, shifted: Shifted, pressures: Tensor, known: Tensor) -> Decisions:
        """Give the rows to decide on, of which only some labels are ``known``."""

    @abstractmethod
    def _with_labels(self, pool: Any, tasks: Tasks) -> Decisions:
        """Give the same rows with their true labels in place of what is expected."""

    @abstractmethod
    def _expected_variety(self, shifted: Shifted) -> Tensor:
        """Give the `LabelType.variety_of` each task's labels that its scores lead one to expect."""

    def _before_gaps(self, shifted: Shifted, balanced_support: bool) -> None:
        """Learn what `_to_decide` needs."""

    def _after_gaps(self, pool: Any) -> None:
        """Learn what depends on the multipliers."""

    def _at_new_tasks(self, decisions: Any) -> Decisions:
        return decisions

    def _surprises(self, shifted: Shifted, decisions: Any) -> tuple[dict[str, Tensor], Tensor]:
        """Give the chances for `remarks.about_task` that concern the labels, and those for `about_stand_ins`."""
        chances = self.label_shift.chance_of(self._labels(shifted.tasks, shifted.tasks.support))
        return {"labels": chances}, torch.ones_like(chances)

    # Tasks, whether they are learned from or new

    def _shifted(self, tasks: Tasks) -> Shifted:
        shifts, usable = self._shift_of_labels(tasks), self.label_type.can_learn_from(tasks.targets, tasks.support)
        label_shift = shifts * usable.view(-1, *[1] * (shifts.ndim - 1))
        group_shift = torch.zeros_like(tasks.members[:, 0])
        if not self.rule.group_aware:
            group_shift = self.group_shift.at(Counted(tasks.group_logits, tasks.members)) * tasks.is_mixed[:, None]
        chances = (tasks.group_logits + group_shift[:, None]).softmax(-1)
        return Shifted(tasks, label_shift, group_shift, tasks.logits + label_shift[:, None], chances)

    def _group_totals(self, shifted: Shifted) -> Tensor:
        """Give the expected rows of (tasks, sets of labels, groups), as many as they are worth.

        Chances vary less than groups do, so their mean is surer. A share that missed it would let a multiplier move
        every row's threshold alike.
        """
        counted = (shifted.tasks.mask & shifted.tasks.is_mixed[:, None]).unsqueeze(-1)
        totals = (self.rule.relevance(shifted.logits) * counted).mT @ shifted.chances
        return totals / (1 - self.unexplained).clamp(min=1e-4)

    def _decisions(self, shifted: Shifted, known: Tensor) -> tuple[Decisions, Tensor, Tensor]:
        """Give the rows with the ``known`` labels, the groups' shares, and the units of each task's multipliers.

        In these units a multiplier moves the groups' mean thresholds equally far apart at every task. The less the
        features say of the group, the more a rare group needs for that.
        """
        shares = self.mixes.given_counts(self._group_totals(shifted))
        own, usual = shares[..., -self.rule.columns :], self.mixes.usual[:, -self.rule.columns :]
        units = (usual * (1 - usual) / (own * (1 - own))).flatten(1) ** self.unexplained
        pressures = self.rule.pressures(shifted.logits, shifted.chances, own[:, None]) * units[:, None]
        return self._to_decide(shifted, pressures, known), shares, units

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
        self._fit_labels(tasks, balanced_support)
        if not self.rule.group_aware:
            self.group_shift.learn(Counted(tasks.group_logits, tasks.members))
        self._fit_mixes(shifted := self._shifted(tasks))
        self._before_gaps(shifted, balanced_support)
        pool, _, _ = self._decisions(shifted, torch.zeros_like(mask := tasks.mask))
        labelled = self._with_labels(pool, tasks)
        self.gaps.fit(pool, labelled if self.aim.needs_labels else None, self.mixes.usual)
        self.rule.multipliers = (usual := self.gaps.multipliers).clone()
        measured, implied = (rows.outcomes(usual[None, None])[1][0] for rows in (labelled, pool))
        self.extra_cost, self.learned = pool.pooled(measured - implied), torch.tensor(True)
        self.worth = pool.rows.sum((0, 2)) / mask.sum()
        self._after_gaps(pool)
        decided = self.label_type.decide(pool.final(usual[None]))
        ours, theirs = (self.label_type.variety_of(values, mask) for values in (decided, tasks.targets))
        return list(remarks.about_fit(self.forecaster(), ours, theirs, self.rule.group_aware))

    def _fit_mixes(self, shifted: Shifted) -> None:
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
        decisions = self._at_new_tasks(decisions)
        solved = self.gaps.solve_for(decisions, shares, 1 - tasks.support.sum(1) / decisions.sizes.clamp(min=1))
        multipliers = solved.response.multipliers
        chosen = shares[..., -self.rule.columns :], multipliers * units, decisions.thresholds(multipliers[None])[:, 0]
        return _Adapted(Adjustments(shifted.label_shift, shifted.group_shift, *chosen), shifted, decisions, solved)

    def _in_parts(self, scored: ScoredTasks) -> list[Tasks]:
        size = self.gaps.slopes.numel() + scored.rows.mask.shape[1] + DRAWS
        return Tasks.of(scored, self.rule).split(
            max(1, _VALUES_AT_ONCE // (size * self.num_groups * self.label_type.num_outputs))
        )

    def query_logits(self, scored: ScoredTasks, query: ScoredTasks) -> Tensor:
        """Adapt to each task on some of its rows, and give the final logits of others."""
        each = (self._adapt(part).adjustments for part in self._in_parts(scored))
        return Adjustments(*map(torch.cat, zip(*each, strict=True))).logits(Tasks.of(query, self.rule), self.rule)

    def rules_for(self, scored: ScoredTasks) -> TaskRules:
        """Adapt to each task, and give what its rule has of its own."""
        parts, forecasters, decisions = [], list[Forecaster](), []
        for tasks in self._in_parts(scored):
            parts.append((adapted := self._adapt(tasks)).adjustments)
            decisions.append(self.label_type.decide(adapted.decisions.final(adapted.solved.response.multipliers)))
            forecasters += self._forecasters(adapted, decisions[-1])
        weights = Adjustments(*map(torch.cat, zip(*parts, strict=True))).weights(self.rule)
        return TaskRules(weights, forecasters, torch.cat(decisions))

    def rule_around(self, network: nn.Module, dtype: torch.dtype) -> FairRule:
        """Give the whole classifier of a task without rows."""
        rule = copy.deepcopy(self.rule).to(dtype)
        rule.network = network
        return rule

    def _forecasters(self, adapted: _Adapted, decided: Tensor) -> Iterator[Forecaster]:
        _, shifted, decisions, solved = adapted
        chances, of_stand_ins = self._surprises(shifted, decisions)
        chances["mix of groups"] = self.mixes.chance_of(self.mixes.counted(self._group_totals(shifted)))
        chances["gap"] = self.gaps.spread.chance_of_more(solved.belief.measured, solved.belief.rows)
        varieties = self.label_type.variety_of(decided, decisions.mask), self._expected_variety(shifted)
        columns = (column.tolist() for column in (torch.stack(list(chances.values()), 1), *varieties, of_stand_ins))
        each = zip(solved.of_each_task(), decisions.members.sum(1).numpy(), *columns, strict=True)
        for own, sizes, own_chances, variety, expected, chance in each:
            named = dict(zip(chances, own_chances, strict=True))
            cautions = remarks.about_task(named, sizes, variety, self.aim.capacity or expected, self.label_type)
            forecaster = self.forecaster(own, int(sizes.sum()), [*cautions, *remarks.about_stand_ins(chance)])
            forecaster.cautions.extend(remarks.about_cost(forecaster, self.rule.group_aware))
            yield forecaster
