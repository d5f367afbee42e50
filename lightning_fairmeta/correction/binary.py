"""The correction of decisions of yes or no. It alone has an operating point, and criteria that need labels."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_fairmeta.correction.aim import MissCost
from lightning_fairmeta.correction.capacities import prior_at
from lightning_fairmeta.correction.decisions import Decisions, RowsInUse
from lightning_fairmeta.correction.forecast import USUAL_SPREAD, SelectedShare
from lightning_fairmeta.correction.gaps import GapPrior
from lightning_fairmeta.correction.logistic import fit_logistic, linear_logits
from lightning_fairmeta.correction.prior import Correction, Shifted
from lightning_fairmeta.correction.remarks import IMPUTATION_CHECK
from lightning_fairmeta.correction.rule import apply_rule
from lightning_fairmeta.correction.shifts import Counted, Rates, Shares, Shift
from lightning_fairmeta.correction.tasks import Tasks
from lightning_fairmeta.correction.variation import SPREADS
from lightning_fairmeta.labels import LabelType

# The usual spread counts as so many rows. That keeps a task's above 0, and a weak score's near its own.
_ROWS_OF_USUAL_SPREAD = 2


def _of_both_labels(positive: Tensor) -> Tensor:
    """Return the probabilities of the two labels along a new last axis, from that of the positive one."""
    return torch.stack([1 - positive, positive], dim=-1)


def _mistake_costs(label_rates: Tensor, miss_cost: MissCost) -> Tensor:
    """Return the cost of a mistake on a row of each label. Its mean over the rows is 1."""
    costs = 1 / label_rates if miss_cost == "balanced" else label_rates.new_tensor([1, miss_cost])
    return costs / (costs @ label_rates)


def _capacity_threshold(scores: Tensor, mask: Tensor, share: Tensor | float) -> Tensor:
    """Return the threshold along the last axis that some rows pass, as near a share of them as their ties allow."""
    scores = scores.masked_fill(~mask, -torch.inf)
    sizes = mask.sum(-1, keepdim=True)
    # The k-th highest of n rows is expected to have k / (n + 1) of later rows above it.
    ideal_rank = torch.as_tensor(share, dtype=torch.get_default_dtype()).view(-1, 1) * (sizes + 1.0)
    wanted = (ideal_rank - 0.5).clamp(min=1).minimum(sizes - 1).clamp(min=0)
    place = wanted.long()
    marginal = scores.topk(int(place.max()) + 1).values.gather(-1, place.expand(*scores.shape[:-1], 1))
    above = scores > marginal
    below = scores < marginal
    without_marginal = above.sum(-1, keepdim=True)
    with_marginal = scores.shape[-1] - below.sum(-1, keepdim=True)
    takes_marginal = (with_marginal - wanted < wanted - without_marginal) | (without_marginal == 0)
    passing = with_marginal.where(takes_marginal, without_marginal)
    lowest_in = marginal.where(takes_marginal, scores.where(above, torch.inf).amin(-1, keepdim=True))
    highest_out = marginal.where(~takes_marginal, scores.where(below, -torch.inf).amax(-1, keepdim=True))
    # Where all rows pass, the next is taken to lie a logit lower.
    distance = (lowest_in - highest_out).nan_to_num(posinf=1)
    # Clear of both rows, so that rounding moves neither across it.
    return (lowest_in - (ideal_rank - passing).clamp(0.1, 0.9) * distance).squeeze(-1)


@dataclass(frozen=True)
class Selections(Decisions):
    """Rows are selected where their corrected logit is above 0. ``gains`` are what that adds to the accuracy.

    Attributes:
        threshold: The threshold of a task without rows.
        capacity: The share of each task's rows to select, if any: one for all, or (tasks,).
        shrinkage: How far each task's threshold moves from ``threshold`` to the one that fills its capacity.
    """

    threshold: float
    capacity: Tensor | float | None = None
    shrinkage: Tensor | float = 1.0

    def as_one(self) -> "Selections":
        """Return the rows of all tasks as those of one."""
        pooled = {field.name: getattr(self, field.name).flatten(0, 1)[None] for field in fields(Decisions)}
        return replace(self, **pooled)

    def thresholds(self, multipliers: Tensor) -> Tensor:
        zeros = super().thresholds(multipliers)
        usual = zeros + self.threshold
        if self.capacity is None:
            return usual
        scores = apply_rule(self.logits, self.influences, multipliers, zeros)
        filling = _capacity_threshold(scores, self.mask, self.capacity)
        return torch.where(filling.isfinite(), usual.lerp(filling, self.shrinkage), usual)

    @cached_property
    def tied_shares(self) -> Tensor:
        """The share of tied rows, less as far as a capacity sets the threshold, which then jumps with the ties."""
        return super().tied_shares * (1 if self.capacity is None else 1 - self.shrinkage)

    def counts(self, multipliers: Tensor) -> Tensor:
        """Return the rows of (tasks, groups, decision)."""
        selected = (self.final(multipliers).gt_(0).unsqueeze(1) @ self.members)[:, 0]
        return torch.stack([self.members.sum(1) - selected, selected], dim=-1)

    def task_counts(self, multipliers: Tensor) -> Tensor:
        """Return the rows of (tasks, decision), with those of no known group."""
        selected = (self.final(multipliers).gt_(0) * self.mask).sum(1)
        return torch.stack([self.sizes - selected, selected], dim=-1)

    def spreads(self, multipliers: Tensor) -> Tensor:
        """Return the standard deviation of each task's corrected logits, shrunk toward the usual one."""
        margins = self.final(multipliers)
        variances = self._task_means((margins - self._task_means(margins).unsqueeze(1)).square())
        weight = self.sizes / (self.sizes + _ROWS_OF_USUAL_SPREAD)
        return (weight * variances + (1 - weight) * USUAL_SPREAD**2).sqrt()

    @cached_property
    def _net_gains(self) -> Tensor:
        """The gains less, under a capacity, the marginal row's, so that overfilling it gains nothing."""
        if self.capacity is None:
            return self.gains * self.mask
        marginal_logits = self.thresholds(self.logits.new_zeros(1, self.influences.shape[2]))
        return (self.gains - (marginal_logits.unsqueeze(1) / 2).tanh()) * self.mask

    def _mean_gains(self, selected: Tensor) -> Tensor:
        sums = selected.transpose(0, 1) @ self._net_gains.unsqueeze(2)
        return sums[..., 0].T / self.sizes.clamp(min=1)

    @cached_property
    def _uncorrected_gains(self) -> Tensor:
        zeros = self.logits.new_zeros(1, 1, self.influences.shape[2])
        return self._mean_gains(self.final(zeros).gt_(0))

    def outcomes(self, candidates: Tensor) -> tuple[Tensor, Tensor]:
        selected = self.final(candidates).gt_(0)
        return self._group_means(selected), self._uncorrected_gains - self._mean_gains(selected)

    def advantages(self, multipliers: Tensor, pooled: bool = False) -> Tensor:
        """Return each row's gain over a constant decision, which under a capacity is a lottery for as many places."""
        selected = self.final(multipliers).gt_(0)
        if self.capacity is None:
            constant = self._mean_row(self.gains.unsqueeze(2), pooled)[..., 0].gt_(0)
        else:
            constant = self._task_means(selected).unsqueeze(1)
        return (selected - constant) * self.gains

    def slopes(self, multipliers: Tensor, pooled: bool = False) -> tuple[Tensor, Tensor]:
        margins = self.final(multipliers).unsqueeze(2)
        width = self._bandwidth(margins, pooled)
        density = (margins / width).sigmoid() * (-margins / width).sigmoid() / width * self.mask.unsqueeze(2)
        influences = self.influences
        if self.capacity is not None:
            # The threshold follows the mean influence of the rows near it.
            mean = (density.mT @ influences / density.sum(1, keepdim=True)).nan_to_num()
            influences = influences - torch.as_tensor(self.shrinkage).view(-1, 1, 1) * mean
        weighted = density * influences
        # Near the threshold a logit of z gains z / 2, so moving it by t loses density * t ** 2 / 4.
        curvature = weighted.mT @ influences / (4 * self.sizes.clamp(min=1).view(-1, 1, 1))
        return -self._group_means(weighted.movedim(2, 0)), curvature


class BinaryCorrection(Correction):
    """Selects the rows whose corrected logit is above a threshold.

    Attributes:
        selection: The prior of the share of a task's rows that ``rule`` selects.
        score_gaps: The prior of each group's share of high scores, without any multiplier.
        costs: The cost of a mistake on a row of each label, with a mean of 1 over the rows.
        label_model: The weights of the logistic regression on `_label_predictors` that imputes a missing label.
        stand_in_shift: The prior of a task's shift of that regression's logits, for each group.
    """

    costs: Tensor
    label_model: Tensor

    def _add_parts(self) -> None:
        self.label_shift = Shift()
        self.selection = Shares(2)
        self.stand_in_shift = Shift(self.num_groups)
        self.score_gaps = Rates(self.num_groups)
        self.register_buffer("costs", torch.ones(2))
        self.register_buffer("label_model", torch.zeros(2, 2 * self.rule.columns + 2))

    def _labels(self, tasks: Tasks, known: Tensor) -> Counted:
        logits = torch.stack([torch.zeros_like(tasks.logits), tasks.logits], dim=-1)
        return Counted(logits, _of_both_labels(tasks.targets).nan_to_num() * known.unsqueeze(-1))

    def _derivatives(self, logits: Tensor, targets: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.sigmoid()
        mask = known.unsqueeze(2)
        return (targets.unsqueeze(2) - probabilities).where(mask, 0), probabilities * (1 - probabilities) * mask

    def _estimate_label_shift(self, tasks: Tasks) -> Tensor:
        return super()._estimate_label_shift(tasks).diff()[:, 0]

    def _label_predictors(self, shifted: Shifted) -> Tensor:
        """Return each row's logit, its group, and its probability of each group."""
        groups = shifted.tasks.members[..., -self.rule.columns :]
        probabilities = shifted.group_probabilities[..., -self.rule.columns :]
        return torch.cat([shifted.logits.unsqueeze(-1), groups, probabilities], dim=-1)

    def _imputations(self, shifted: Shifted, known: Tensor) -> Counted:
        """Return, for each task and group, the logits of `label_model` and the known labels of that group's rows."""
        logits = linear_logits(self.label_model, self._label_predictors(shifted))
        labels = self._labels(shifted.tasks, known).counts
        return Counted(logits.unsqueeze(1), shifted.tasks.members.mT.unsqueeze(-1) * labels.unsqueeze(1))

    def _fit_label_model(self, shifted: Shifted, balanced_support: bool) -> None:
        mask = shifted.tasks.mask
        targets = shifted.tasks.targets[mask]
        self.costs = _mistake_costs(_of_both_labels(targets).mean(0), self.aim.miss_cost)
        # The threshold of the Bayes rule under these costs.
        self.rule.threshold = self.costs[0].log() - self.costs[1].log()
        if self.aim.needs_labels:
            self.label_model = fit_logistic(self._label_predictors(shifted)[mask], targets, 2)
            self.stand_in_shift.learn(self._imputations(shifted, mask))
            if balanced_support:
                self.stand_in_shift.set_typical(SPREADS[0].expand(self.num_groups))

    def _gains(self, label_probabilities: Tensor) -> Tensor:
        """Return the cost that a positive decision on each row is expected to save."""
        return (label_probabilities * self.costs).diff()[..., 0]

    def _to_decide(self, shifted: Shifted, influences: Tensor, known: Tensor) -> Selections:
        tasks = shifted.tasks
        if self.aim.needs_labels:
            imputations = self._imputations(shifted, tasks.support)
            shifts = tasks.members @ self.stand_in_shift.estimate(imputations)
            imputed = (imputations.logits[:, 0] + shifts).softmax(-1)
            counted = torch.where(known[..., None], _of_both_labels(tasks.targets), imputed) @ self.rule.compared
        else:
            counted = torch.ones_like(shifted.logits).unsqueeze(-1)
        gains = self._gains(_of_both_labels(shifted.logits.sigmoid()))
        threshold = float(self.rule.threshold)
        capacity = self.aim.capacity
        return Selections(shifted.logits, influences, gains, counted, tasks.members, tasks.mask, threshold, capacity)

    @staticmethod
    def in_use(rows: RowsInUse, label_type: LabelType, capacities: Tensor) -> Selections:
        logits, influences, members, mask = rows
        gains = (logits / 2).tanh()
        counted = torch.ones_like(logits).unsqueeze(-1)
        decisions = Selections(logits, influences, gains, counted, members, mask, threshold=0.0)
        if capacities.isnan().all():
            return decisions
        return replace(decisions, capacity=capacities.nan_to_num(0.5), shrinkage=capacities.isfinite().double())

    def _with_labels(self, decisions: Selections, tasks: Tasks) -> Selections:
        labels = self._labels(tasks, tasks.mask).counts
        return replace(decisions, counted=labels @ self.rule.compared, gains=self._gains(labels))

    def _at_usual_threshold(self, decisions: Selections) -> Selections:
        return replace(decisions, capacity=None, threshold=float(self.rule.threshold))

    def _usual_counts(self, decisions: Selections) -> Tensor:
        """Return the rows of (tasks, decision) under ``rule``."""
        return self._at_usual_threshold(decisions).task_counts(self.rule.multipliers[None])

    def _high_scores(self, decisions: Selections) -> Tensor:
        """Return the rows of (tasks, groups, decision) under ``rule`` without its multipliers."""
        return self._at_usual_threshold(decisions).counts(torch.zeros_like(self.rule.multipliers[None]))

    def _fit_threshold(self, decisions: Selections) -> None:
        self.rule.threshold = decisions.as_one().thresholds(self.rule.multipliers[None])[0]
        self.selection.learn_counts(self._usual_counts(decisions))
        self.score_gaps.learn_counts(self._high_scores(decisions))

    def _weight_of_own_share(self, decisions: Selections) -> tuple[Tensor, Tensor]:
        """Return the weight of each task's own selected share against the usual one, and the rows that this is worth.

        However alike the earlier tasks were, a stronger task must keep to its capacity too. So the weight rises to 1
        as the task's rows come to hold two, and not one, of the rarer decision.
        """
        prior_rows = self.selection.prior_rows(self._usual_counts(decisions))
        by_bayes = decisions.sizes / (decisions.sizes + prior_rows)
        has_enough = (decisions.sizes * self.selection.usual.min() - 1).clamp(0, 1)
        return by_bayes + has_enough * (1 - by_bayes), prior_rows

    def _with_threshold_prior(self, decisions: Selections) -> Selections:
        if self.aim.capacity is None:
            return decisions
        weight, _ = self._weight_of_own_share(decisions)
        return replace(decisions, shrinkage=weight)

    def _at_capacities(self, decisions: Selections, capacities: Tensor) -> tuple[Selections, Tensor, GapPrior]:
        """Let each task's rows place its threshold. As in a fit with a capacity, both mistakes cost the same."""
        gains = _of_both_labels(decisions.logits.sigmoid()).diff()[..., 0]
        decisions = replace(decisions, gains=gains, capacity=capacities)
        # Where a criterion compares one label, a row's influence grows with its chance of that label. In these units
        # a multiplier moves the rows at the new threshold no further than it moved those at the fit's. Larger ones
        # would overturn the decisions of the rows that are surest to have the label.
        thresholds = decisions.thresholds(torch.zeros_like(self.rule.multipliers[None]))
        of_sets = self.rule.relevance(self.rule.threshold[None]) / self.rule.relevance(thresholds)
        units = of_sets.clamp(max=1).repeat_interleave(self.rule.columns, dim=1)
        decisions = replace(decisions, influences=decisions.influences * units[:, None])
        # A task without rows keeps the fit's threshold, and so its share.
        usual_share = self.selection.usual[1]
        return decisions, units, prior_at(self.gaps, usual_share, capacities.where(decisions.sizes > 0, usual_share))

    def _selected_shares(self, decisions: Selections, multipliers: Tensor) -> list[SelectedShare | None]:
        weight, prior_rows = self._weight_of_own_share(decisions)
        if isinstance(decisions.capacity, Tensor):
            # The usual share is that of another threshold, which only a task without rows keeps.
            weight = decisions.sizes.clamp(max=1)
        sizes = decisions.sizes.clamp(min=1)
        shares = self.selection.usual[1].lerp(decisions.task_counts(multipliers)[:, 1] / sizes, weight)
        rows = 1 / ((1 - weight) ** 2 / prior_rows + weight**2 / sizes)
        return list(map(SelectedShare, shares.tolist(), rows.tolist(), decisions.spreads(multipliers).tolist()))

    def _expected_variety(self, shifted: Shifted) -> Tensor:
        return (shifted.logits.sigmoid() * shifted.tasks.mask).sum(1) / shifted.tasks.mask.sum(1)

    def _p_values(self, shifted: Shifted, decisions: Selections) -> dict[str, Tensor]:
        p_values = {
            "rate of positive labels": super()._p_values(shifted, decisions)["labels"],
            "share of high scores": self.selection.p_value_of_counts(self._usual_counts(decisions)),
        }
        if self.aim.needs_labels:
            of_labels = self.stand_in_shift.p_value_of(self._imputations(shifted, shifted.tasks.support))
            of_scores = self.score_gaps.p_value_of_counts(self._high_scores(decisions))
            p_values[IMPUTATION_CHECK] = of_labels.minimum(of_scores)
        return p_values
