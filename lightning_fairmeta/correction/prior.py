"""What the correction learns about tasks in general, and how that becomes one task's rule."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fairmeta.correction import refusals, remarks
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.decisions import Decisions, RowsInUse
from lightning_fairmeta.correction.forecast import Forecaster, SelectedShare
from lightning_fairmeta.correction.gaps import GapPrior, Solution
from lightning_fairmeta.correction.groups import GroupModel, fit_group_model, revealed_groups
from lightning_fairmeta.correction.heads import EarlierTask, HeadPrior, Heads, without_outliers
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.shifts import Counted, Shares, Shift
from lightning_fairmeta.correction.tasks import FEWEST_ROWS, Adjustments, ScoredTasks, Tasks
from lightning_fairmeta.correction.variation import SPREADS, precisions
from lightning_fairmeta.functional.episodes import Rows, unpadded
from lightning_fairmeta.labels import LabelType


@contextmanager
def correcting() -> Iterator[None]:
    """Keep a caller's autograd, inference mode and mixed precision out of the correction."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


class Shifted(NamedTuple):
    """Tasks with their estimated shifts, and their rows' logits and probabilities of each group under those."""

    tasks: Tasks
    label_shift: Tensor
    group_shift: Tensor
    logits: Tensor
    group_probabilities: Tensor


class Solved(NamedTuple):
    """How some new tasks' rules differ from that of an unknown task, and how that was found.

    Attributes:
        aims: Each task's aim. They differ at most in their capacity.
        gaps: The prior of their gaps at those capacities.
    """

    adjustments: Adjustments
    shifted: Shifted
    decisions: Decisions
    solution: Solution
    aims: list[Aim]
    gaps: GapPrior


class Correction(nn.Module, ABC):
    """Makes a scorer's decisions fair at each task. It works on the CPU in float64, inside `correcting`.

    Call `fit_groups` once, and `fit` whenever the scorer has changed. `TaskRules` then gives tasks their rules. Each
    type of label has a subclass.

    Attributes:
        rule: The rule of a task about which nothing is known, without its network.
        label_shift: The prior of a task's shift of the scorer's logits.
        heads: The prior of the weights of its head.
        group_shift: The prior of its shift of the group model's logits.
        mixes: The prior of its groups' shares in each set of labels.
        gaps: The prior of its groups' rates of positive decisions.
        worth: The effective rows that one unlabelled row adds to each set of labels.
        unexplained: The share of the variance of a row's group that its features leave.
        extra_cost: The accuracy that the earlier tasks' labels showed to be lost, beyond what their scores implied.
        learned: False for a converted checkpoint, which lacks what a forecast needs.
    """

    label_shift: Any
    held_out_groups: Sequence[GroupModel] = ()
    """Each earlier task's `GroupModel.held_out`, from `fit_groups`. No file holds them."""
    worth: Tensor
    unexplained: Tensor
    extra_cost: Tensor
    learned: Tensor

    def __init__(self, inputs: int, num_groups: int, aim: Aim, group_aware: bool) -> None:
        super().__init__()
        self.num_groups = num_groups
        self.label_type = aim.label_type
        self.aim = aim
        self.rule = FairRule(nn.Identity(), inputs, num_groups, aim.label_type, aim.criterion, group_aware)
        sets = len(self.rule.shares)
        self.heads = HeadPrior(self.rule.head)
        self.group_shift = Shift()
        self.mixes = Shares(sets, num_groups)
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
        """Add ``label_shift``, and whatever else this type of label learns."""

    @abstractmethod
    def _labels(self, tasks: Tasks, known: Tensor) -> Any:
        """Return the logits and the ``known`` labels in the form that ``label_shift`` takes."""

    @abstractmethod
    def _derivatives(self, logits: Tensor, targets: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `heads.Derivatives` of this type of label, which are 0 where it is not ``known``."""

    def _estimate_label_shift(self, tasks: Tasks) -> Tensor:
        return self.label_shift.estimate(self._labels(tasks, tasks.support))

    def _fit_label_model(self, shifted: Shifted, balanced_support: bool) -> None:
        """Learn what `_to_decide` needs to know about the labels."""

    @abstractmethod
    def _to_decide(self, shifted: Shifted, influences: Tensor, known: Tensor) -> Decisions:
        """Return the rows to decide on, of which only some labels are ``known``."""

    @staticmethod
    @abstractmethod
    def in_use(rows: RowsInUse, label_type: LabelType, capacities: Tensor) -> Decisions:
        """Return rows that the tasks' rules have decided. A task without a capacity has NaN."""

    @abstractmethod
    def _with_labels(self, decisions: Any, tasks: Tasks) -> Decisions:
        """Return the same rows with their true labels in place of the expected ones."""

    def _fit_threshold(self, decisions: Any) -> None:
        """Learn the threshold of a task without rows, once its multipliers are known."""

    def _with_threshold_prior(self, decisions: Any) -> Decisions:
        """Return new tasks' rows with their thresholds shrunk toward that of a task without rows."""
        return decisions

    def _at_capacities(self, decisions: Any, capacities: Tensor) -> tuple[Decisions, Tensor, GapPrior]:
        """Return new tasks' rows under other capacities than the fit's, a factor on their units, and their prior."""
        raise NotImplementedError

    def _selected_shares(self, decisions: Any, multipliers: Tensor) -> list[SelectedShare | None]:
        """Return the forecast of each new task's share of positive decisions, where the label has such."""
        return [None] * len(multipliers)

    @abstractmethod
    def _expected_variety(self, shifted: Shifted) -> Tensor:
        """Return the `LabelType.variety_of` each task's labels that its scores imply."""

    def _p_values(self, shifted: Shifted, decisions: Any) -> dict[str, Tensor]:
        """Return each task's p-values for `remarks.about_task`, of the checks that concern its labels and scores."""
        return {"labels": self.label_shift.p_value_of(self._labels(shifted.tasks, shifted.tasks.support))}

    # Steps that earlier and new tasks share

    def _shifted(self, tasks: Tasks) -> Shifted:
        label_shift = self._estimate_label_shift(tasks)
        label_shift[~self.label_type.can_learn_from(tasks.targets, tasks.support)] = 0
        if self.rule.group_aware:
            group_shift = torch.zeros_like(tasks.members[:, 0])
        else:
            group_shift = self.group_shift.estimate(Counted(tasks.group_logits, tasks.members))
            group_shift[~tasks.is_mixed] = 0
        group_probabilities = (tasks.group_logits + group_shift[:, None]).softmax(-1)
        return Shifted(tasks, label_shift, group_shift, tasks.logits + label_shift[:, None], group_probabilities)

    def _group_totals(self, shifted: Shifted) -> Tensor:
        """Return the expected rows of (tasks, sets of labels, groups), scaled up to their effective number.

        Probabilities vary less than groups do, so their mean is surer. A share that missed that mean would let a
        multiplier move every row's threshold alike.
        """
        counted = (shifted.tasks.members.any(-1) & shifted.tasks.is_mixed[:, None]).unsqueeze(-1)
        totals = (self.rule.relevance(shifted.logits) * counted).mT @ shifted.group_probabilities
        return totals / (1 - self.unexplained).clamp(min=1e-4)

    def _decisions(self, shifted: Shifted, known: Tensor) -> tuple[Decisions, Tensor, Tensor]:
        """Return the rows with the ``known`` labels, the groups' shares, and the units of each task's multipliers.

        In these units a multiplier moves the groups' mean thresholds equally far apart at every task. The less the
        features say of the group, the more a rare group needs for that.
        """
        all_shares = self.mixes.estimate_shares(self._group_totals(shifted))
        shares = all_shares[..., -self.rule.columns :]
        usual = self.mixes.usual[:, -self.rule.columns :]
        units = (usual * (1 - usual) / (shares * (1 - shares))).flatten(1) ** self.unexplained
        influences = self.rule.influences(shifted.logits, shifted.group_probabilities, shares[:, None])
        return self._to_decide(shifted, influences * units[:, None], known), all_shares, units

    # Earlier tasks

    def fit_groups(self, batches: Sequence[Rows], proxies: Tensor | None = None) -> Sequence[Tensor | None]:
        """Fit the model of the group, which does not depend on the scorer. Return each batch's ``group_logits``."""
        if self.rule.group_aware:
            return [None] * len(batches)
        tasks = [task for batch in batches for task in unpadded(batch)]
        model, held_out_logits = fit_group_model(tasks, self.num_groups, proxies)
        self.held_out_groups = model.held_out
        self.rule.trees = model.trees
        self.rule.groups.weight.copy_(model.linear[:, :-1])
        self.rule.groups.bias.copy_(model.linear[:, -1])
        parts = torch.cat(held_out_logits).split([int(batch.mask.sum()) for batch in batches])
        return [
            part.new_zeros(*batch.mask.shape, self.num_groups).index_put_((batch.mask,), part)
            for batch, part in zip(batches, parts, strict=True)
        ]

    def fit(self, batches: Sequence[ScoredTasks], balanced_support: bool, is_trained: bool = True) -> str | None:
        """Learn the priors from tasks whose rows all have labels and calibrated logits.

        Return the reason to refuse the result, if there is one.

        Args:
            balanced_support: Supports hold as many rows of each class, and so say nothing of a task's rate.
            is_trained: False for a scorer that has hardly begun to learn, and so cannot be blamed yet.
        """
        return self._fit_to_bound(self._fit_tasks(batches, balanced_support), is_trained)

    def fit_copies(
        self, batches: Sequence[ScoredTasks], balanced_support: bool, aims: Sequence[Aim]
    ) -> Iterator[tuple["Correction", str | None]]:
        """Yield a fitted copy and its refusal for each of some aims, which differ from its own only in their bound."""
        shifted = self._fit_tasks(batches, balanced_support)
        for aim in aims:
            bounded = copy.deepcopy(self)
            bounded.aim = aim
            bounded.gaps.aim = aim
            yield bounded, bounded._fit_to_bound(shifted, is_trained=True)  # noqa: SLF001 (of this class)

    def _fit_tasks(self, batches: Sequence[ScoredTasks], balanced_support: bool) -> Shifted:
        """Learn all that does not depend on the bound."""
        tasks = Tasks.joined([Tasks.of(batch, self.rule) for batch in batches])
        mask = tasks.mask
        self.label_shift.learn(self._labels(tasks, mask))
        self._fit_heads(batches, tasks)
        if balanced_support:
            self.label_shift.set_typical(SPREADS[0])
        if not self.rule.group_aware:
            self.group_shift.learn(Counted(tasks.group_logits, tasks.members))
        shifted = self._shifted(tasks)
        self._fit_mixes(shifted)
        self._fit_label_model(shifted, balanced_support)
        return shifted

    def _fit_to_bound(self, shifted: Shifted, is_trained: bool) -> str | None:
        tasks = shifted.tasks
        mask = tasks.mask
        imputed, _, _ = self._decisions(shifted, known=torch.zeros_like(mask))
        labelled = self._with_labels(imputed, tasks)
        is_revealed = revealed_groups(shifted.group_probabilities, tasks.members)[-self.rule.columns :]
        compared = labelled if self.aim.needs_labels else None
        uncorrected_rates = self.gaps.fit(imputed, compared, self.mixes.usual, is_revealed)
        self.rule.multipliers = self.gaps.multipliers.clone()
        self._fit_threshold(imputed)

        multipliers = self.rule.multipliers[None]
        _, measured_costs = labelled.outcomes_of(multipliers)
        _, implied_costs = imputed.outcomes_of(multipliers)
        self.extra_cost = imputed.pooled(measured_costs - implied_costs)
        self.worth = imputed.rows.sum((0, 2)) / mask.sum()
        self.learned = torch.tensor(True)

        trial = refusals.Trial(self.forecaster(), labelled, tasks.targets, uncorrected_rates, self.rule.group_aware)
        return trial.refusal() if is_trained else trial.refusal_of_short_fit()

    def _fit_heads(self, batches: Sequence[ScoredTasks], tasks: Tasks) -> None:
        logits = tasks.logits_by_output
        shifts = self._estimate_label_shift(tasks._replace(support=tasks.mask)).view(len(logits), 1, -1)
        slopes, curvatures = self._derivatives(logits + shifts, tasks.targets, tasks.mask)
        slopes = without_outliers(slopes, curvatures)
        features = [task.features.flatten(1) for batch in batches for task in unpadded(batch.rows)]
        earlier = [
            EarlierTask(features[task], logits[task, mask], slopes[task, mask], curvatures[task, mask])
            for task, mask in enumerate(tasks.mask)
        ]
        self.heads.learn(self.rule.head, earlier)

    def _fit_mixes(self, shifted: Shifted) -> None:
        mask = shifted.tasks.mask
        sizes = mask.sum(1, keepdim=True)
        probabilities = shifted.group_probabilities * mask.unsqueeze(-1)
        shares = probabilities.sum(1) / sizes
        residual_variance = (probabilities * (1 - probabilities)).sum()
        self.unexplained = (residual_variance / (sizes * shares * (1 - shares)).sum()).nan_to_num()
        self.mixes.learn_counts(self._group_totals(shifted))
        self.rule.shares = self.mixes.usual[:, -self.rule.columns :].clone()

    # New tasks

    def forecaster(self, solution: Solution | None = None, rows: int = 0) -> Forecaster:
        """Return the forecaster of a task's solution, or of a task without rows."""
        response, posterior = solution or self.gaps.without_rows(self.mixes.usual)
        row_weights = self.worth[:, None] * posterior.shares
        extra_cost = float(self.extra_cost)
        return Forecaster(self.aim, posterior, response, row_weights, rows, [], extra_cost, bool(self.learned))

    def heads_for(self, tasks: Tasks, inputs: Tensor) -> Heads:
        """Fit each task's head to its labelled rows. ``inputs`` are the `LinearHead.inputs` of all its rows.

        A head moves the gap, so a task gets one only where its rows can measure that.
        """
        has_gap = (tasks.members.sum(1) >= FEWEST_ROWS).sum(1) > 1
        known = tasks.support & (has_gap & self.label_type.can_learn_from(tasks.targets, tasks.support)).unsqueeze(1)
        # The labelled rows come first.
        end = 1 + max(known.any(0).nonzero()[:, 0].tolist(), default=0)
        logits = tasks.logits_by_output[:, :end]
        weight = self.heads.estimate(inputs[:, :end], logits, tasks.targets[:, :end], known[:, :end], self._derivatives)
        return Heads.centred(weight, inputs, tasks.mask)

    def _moved_by_heads(self, shifted: Shifted, decisions: Decisions) -> Tensor:
        """Return how far each task's head has moved its groups' rates.

        A row counts by its probability of each group. That has the same mean as its group, and much less noise.
        """
        from_head = shifted.tasks.from_head
        if not from_head.any():
            return torch.zeros_like(decisions.totals)
        if not self.rule.group_aware:
            decisions = replace(decisions, members=shifted.group_probabilities * decisions.mask.unsqueeze(2))
        return decisions.moved_by(from_head, self.rule.multipliers[None])

    def adapt(self, tasks: Tasks, capacities: Tensor | None = None) -> Solved:
        """Estimate each task's shifts, and solve for its multipliers.

        Args:
            capacities: Each task's capacity, in place of the fit's operating point. Only for a binary label.
        """
        tasks = tasks.without_handfuls()
        shifted = self._shifted(tasks)
        decisions, shares, units = self._decisions(shifted, known=tasks.support)
        is_measured = tasks.members.sum(1, keepdim=True) >= FEWEST_ROWS
        decisions = replace(decisions, members=tasks.members * is_measured)
        if capacities is None:
            decisions = self._with_threshold_prior(decisions)
            gaps = self.gaps
            aims = [self.aim] * len(shares)
        else:
            decisions, factors, gaps = self._at_capacities(decisions, capacities)
            units = units * factors
            aims = [self.aim.with_capacity(capacity) for capacity in capacities.tolist()]
        imputed = 1 - tasks.support.sum(1) / tasks.members.sum((1, 2)).clamp(min=1)
        solution = gaps.solve_for(decisions, shares, imputed, self._moved_by_heads(shifted, decisions))
        multipliers = solution.response.multipliers
        adjustments = Adjustments(
            shifted.label_shift,
            shifted.group_shift,
            shares[..., -self.rule.columns :],
            multipliers * units,
            decisions.thresholds(multipliers),
        )
        return Solved(adjustments, shifted, decisions, solution, aims, gaps)

    def forecasters(self, solved: Solved, decided: Tensor) -> Iterator[Forecaster]:
        """Yield each task's forecaster, with its cautions."""
        _, shifted, decisions, solution, aims, gaps = solved
        # The earlier tasks were measured without heads, and a head could hide what is unusual about a task's scores.
        tasks = shifted.tasks
        logits = shifted.logits - tasks.from_head
        without_heads = shifted._replace(tasks=tasks.plus(-tasks.from_head), logits=logits)
        checks = self._p_values(without_heads, replace(decisions, logits=logits))
        checks["mix of groups"] = self.mixes.p_value_of_counts(self._group_totals(shifted))
        # The variance that another capacity adds is no sign of an unusual task.
        telling_rows = precisions(gaps.doubt - self.gaps.doubt, solution.posterior.rows)
        checks["gap"] = self.gaps.spread.p_value(solution.posterior.measured, telling_rows)
        p_values = torch.stack(list(checks.values()), dim=1).tolist()
        sizes = decisions.sizes.long().tolist()
        varieties = self.label_type.variety_of(decided, decisions.mask).tolist()
        expected_varieties = self._expected_variety(shifted).tolist()
        selected = self._selected_shares(decisions, solution.response.multipliers)
        for task, task_solution in enumerate(solution.of_each_task()):
            forecaster = replace(self.forecaster(task_solution, sizes[task]), aim=aims[task], selected=selected[task])
            named = dict(zip(checks, p_values[task], strict=True))
            expected = aims[task].capacity or expected_varieties[task]
            forecaster.cautions.extend(remarks.about_forecast(forecaster, named, varieties[task], expected))
            forecaster.cautions.extend(remarks.about_cost(forecaster, self.rule.group_aware))
            yield forecaster
