"""The reasons to refuse a correction: before training, on the earlier tasks, and at a new one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.capacities import rows_to_place
from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.groups import boosted_trees
from lightning_fairmeta.correction.logistic import linear_logits, one_thread
from lightning_fairmeta.correction.posterior import standard_deviations
from lightning_fairmeta.correction.tasks import Tasks
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.episodes import Rows, join_rows
from lightning_fairmeta.labels import LabelType

_FOR_A_RARE_LABEL = "Where a label is rare, give miss_cost='balanced', your own miss_cost, or a capacity."
# Below this rate, ordinary features leave most rows likelier to have the other label.
_RARE = 0.2
# A weak score may rightly give the rarer decision to far fewer rows than have that label, but not to fewer than this.
_NEXT_TO_NOBODY = 0.025
# A rule that keeps less than this share of the scores' advantage over a constant may lose to one on new rows.
_LEAST_KEPT = 0.1
# As much again as the default bound.
_CLEAR_EXCESS = 0.02
# Chance goes so many standard errors one way about once in a thousand times.
_CLEARLY = 3
# At a task whose labels are nearly all alike, a sound rule may cost a few points and fall short of the constant.
_CLEAR_HARM = 0.05
# At some real tasks the scores have little over a constant, and closing the gap takes that. It costs less than this.
_RUINOUS_COST = 0.1
# A sound rule may select nobody among rows that are expected to hold only a few positives.
_MANY_POSITIVES = 20
# Labels follow a calibrated score with a slope of 1, and at few real tasks with less than half of that.
_LEAST_SLOPE = 0.5
# Labels among unlabelled rows with less than this share of the variance that the scores imply may be placeholders.
_LEAST_VARIANCE = 0.5
# Numbers are capped at so many standard deviations, or a single row could decide a slope.
_FARTHEST = 3


def _mean_and_error(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of the unmasked values along the last axis, and its standard error."""
    sizes = mask.sum(-1).clamp(min=1)
    means = values.where(mask, 0).sum(-1) / sizes
    squares = (values - means.unsqueeze(-1)).where(mask, 0).square().sum(-1)
    return means, squares.sqrt() / sizes


def _hardly_varies(label_type: LabelType, variety: Any, of_labels: Any) -> bool:
    """Say whether decisions are nearly constant, from some tasks' `LabelType.variety` and that of their labels."""
    is_rare = label_type.is_amount or np.mean(label_type.spread(variety)) < _NEXT_TO_NOBODY
    return bool(is_rare) and label_type.is_nearly_constant(variety, of_labels)


def _has_default_threshold(aim: Aim) -> bool:
    """Say whether a binary label is decided at even odds, with neither a capacity nor costs."""
    return aim.label_type.has_favourable and aim.capacity is None and aim.miss_cost == 1


def _tied_at_the_top(share: float, capacity: float) -> str:
    return (
        f"{share:.1%} of the rows share the highest score, and all get one decision. That is far above "
        f"capacity={capacity}. Give a finer score, or a larger capacity."
    )


def _for_a_costly_bound(aim: Aim, group_aware: bool) -> str:
    if group_aware:
        return f"Loosen {aim.bound}, or use a finer score, since equal scores in a group all get one decision."
    return (
        "The features may say too little of the group. Give group_aware=True where the law allows it, or loosen "
        f"{aim.bound}. tradeoff(data) shows what each would cost."
    )


# Before training


def check_rare_label(aim: Aim, tasks: Sequence[Rows], linear: Tensor) -> None:
    """Refuse a rare label that neither the regression ``linear`` nor boosted trees predict, even on their own rows."""
    label_type = aim.label_type
    if not _has_default_threshold(aim):
        return
    rows = join_rows(tasks)
    rate = float(rows.targets.mean())
    if label_type.spread(rate) >= _RARE:
        return
    # A task's own rate moves its logits, as its labelled rows will.
    task_rates = [((task.targets.sum() + rate) / (len(task.targets) + 1)).expand_as(task.targets) for task in tasks]
    shifts = torch.cat(task_rates).logit() - torch.tensor(rate).logit()

    def is_nearly_constant(logits: Tensor) -> bool:
        return _hardly_varies(label_type, float((logits + shifts > 0).double().mean()), rate)

    features = rows.features.flatten(1)
    if not is_nearly_constant(linear_logits(linear, features)):
        return
    trees = boosted_trees(features.double().numpy(), rows.targets.long().numpy())
    with one_thread():
        if trees and not is_nearly_constant(torch.from_numpy(trees.decision_function(features.double().numpy()))):
            return
    raise InputError(
        f"{rate:.1%} of the training rows are positive, and the features make hardly any row likelier to have the "
        f"rarer label, so nearly all would get one decision. {_FOR_A_RARE_LABEL} To train anyway, give the "
        "DataModule check=False."
    )


# On the earlier tasks


@dataclass(frozen=True)
class Trial:
    """How the rule of a task without rows does on the earlier tasks.

    Attributes:
        prior: The forecaster of a task without rows.
        rows: The earlier tasks' rows with their true labels, which are ``targets``.
        uncorrected_rates: The groups' mean rates of positive decisions without any multiplier.
    """

    prior: Forecaster
    rows: Decisions
    targets: Tensor
    uncorrected_rates: Tensor
    group_aware: bool

    @property
    def _multipliers(self) -> Tensor:
        return self.prior.response.multipliers[None]

    @cached_property
    def _label_variety(self) -> np.ndarray:
        return self.prior.aim.label_type.variety_of(self.targets, self.rows.mask)

    def _variety(self, multipliers: Tensor) -> np.ndarray:
        label_type = self.prior.aim.label_type
        return label_type.variety_of(label_type.decide(self.rows.final(multipliers)), self.rows.mask)

    def _advantage(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean gain over the best constant decision, and its standard error."""
        return _mean_and_error(self.rows.advantages(multipliers, pooled=True).flatten(), self.rows.mask.flatten())

    def _is_nearly_constant(self, multipliers: Tensor) -> bool:
        aim = self.prior.aim
        if aim.capacity is not None:
            return False
        labels = self._label_variety
        # Somebody who fears false alarms means to select fewer rows than are positive.
        cost = 1.0 if aim.miss_cost == "balanced" else aim.miss_cost
        weighted_labels = cost * labels / (cost * labels + 1 - labels)
        variety = self._variety(multipliers)
        return all(_hardly_varies(aim.label_type, variety, wanted) for wanted in (labels, weighted_labels))

    @property
    def _is_rarely_decided(self) -> bool:
        """Whether the default operating point gives few rows the rarer decision, even without the bound."""
        aim = self.prior.aim
        if not _has_default_threshold(aim):
            return False
        return bool(np.mean(aim.label_type.spread(self._variety(torch.zeros_like(self._multipliers)))) < _RARE)

    def _describe_constancy(self, variety: np.ndarray) -> str:
        label_type = self.prior.aim.label_type
        if label_type.has_favourable and variety.min() < 0.5 < variety.max():
            return "nearly constant within each task: it selects nearly all rows of some, and hardly any of the others"
        described = label_type.describe_variety(float(variety.mean()), float(self._label_variety.mean()))
        return f"nearly constant: {described}"

    def _uselessness(self, multipliers: Tensor) -> str | None:
        """Describe how the decisions under some multipliers fail to beat a constant, or return None if they beat it."""
        aim = self.prior.aim
        if self._is_nearly_constant(multipliers):
            return self._describe_constancy(self._variety(multipliers))
        advantage, _ = self._advantage(multipliers)
        of_scores, _ = self._advantage(torch.zeros_like(multipliers))
        constant = "one decision for everybody" if aim.capacity is None else "a lottery"
        if advantage <= 0:
            return f"no better than {constant}, which it trails by {abs(advantage):.2f} in {aim.label_type.cost}"
        return f"hardly better than {constant}" if advantage < _LEAST_KEPT * of_scores else None

    def _useless_rule(self) -> str | None:
        aim = self.prior.aim
        fault = self._uselessness(self._multipliers)
        if fault is None:
            return None
        of_scores = self._uselessness(torch.zeros_like(self._multipliers))
        if of_scores is None:
            advice = _for_a_costly_bound(aim, self.group_aware)
            if self._is_rarely_decided:
                advice = f"{_FOR_A_RARE_LABEL} {advice}"
            return f"On the earlier tasks, {aim.bound} makes the model {fault}. {advice}"
        advice = "Improve the scores, or train for longer."
        if aim.label_type.has_favourable:
            advice = f"{_FOR_A_RARE_LABEL} Otherwise improve the scores, or train for longer."
        return f"On the earlier tasks, even without the bound, the model is {of_scores}. {advice}"

    def _missed_capacity(self) -> str | None:
        capacity = self.prior.aim.capacity
        share = float(self.rows.pooled(torch.from_numpy(self._variety(self._multipliers))))
        # From twice the capacity on, selecting nobody would be nearer to it.
        if capacity is None or share < 2 * capacity + len(self.rows.sizes) / self.rows.sizes.sum():
            return None
        return f"On the earlier tasks, {_tied_at_the_top(share, capacity)}"

    def _open_gap(self) -> str | None:
        aim = self.prior.aim
        posterior = self.prior.posterior
        rates = posterior.rates(self.prior.response.contrasts)
        excess = aim.excess(rates)
        # Two standard errors of a difference between two groups.
        margin = 2 * ((2 * posterior.mean_variance).sqrt() * standard_deviations(posterior.levels)).max()
        if excess - margin < _CLEAR_EXCESS or excess < aim.excess(self.uncorrected_rates) / 2:
            return None
        return (
            f"On the earlier tasks, the correction leaves a mean gap of {aim.gap(rates):.2f}, from "
            f"{aim.gap(self.uncorrected_rates):.2f}, against {aim.bound}. {_for_a_costly_bound(aim, self.group_aware)}"
        )

    def refusal(self) -> str | None:
        """Refuse a rule that misses its capacity, is no better than a constant, or leaves most of a clear gap."""
        return self._missed_capacity() or self._useless_rule() or self._open_gap()

    def refusal_of_short_fit(self) -> str | None:
        """Refuse only what more training would hardly mend: a bound that clearly ruins clearly useful scores."""
        corrected, corrected_error = self._advantage(self._multipliers)
        uncorrected, uncorrected_error = self._advantage(torch.zeros_like(self._multipliers))
        if corrected < -_CLEARLY * corrected_error and uncorrected > _CLEARLY * uncorrected_error:
            return self._useless_rule()
        return None


# At new tasks


def of_few_rows(capacity: float, rows: int) -> str | None:
    """Refuse a capacity other than the fit's, where a task has too few rows to place its threshold."""
    needed = rows_to_place(capacity)
    if rows >= needed:
        return None
    return (
        f"capacity={capacity} takes at least {needed:,} rows to place the threshold, so with {rows:,} the share "
        "selected may be far from it. Give more rows, which need no label, or fit with that capacity."
    )


def of_ties(forecaster: Forecaster) -> str | None:
    """Refuse a capacity other than the fit's, where equal scores clearly select twice as many, as a fit would."""
    capacity = forecaster.aim.capacity
    assert capacity is not None and forecaster.selected is not None
    share, (low, _) = forecaster.selected.median_and_interval(math.erf(_CLEARLY / math.sqrt(2)))
    if low < 2 * capacity:
        return None
    return f"About {_tied_at_the_top(share, capacity)}"


def _label_slopes(label_type: LabelType, logits: Tensor, targets: Tensor, known: Tensor) -> tuple[Tensor, ...]:
    """Return the slope of each task's ``known`` labels on their expected values.

    Also return its standard error if there is no link, and the labels' variance over the one that the scores imply.
    """
    known = known.unsqueeze(-1)
    sizes = known.sum(1, keepdim=True).clamp(min=1)

    def centred(values: Tensor) -> tuple[Tensor, Tensor]:
        values = values.clamp(-_FARTHEST, _FARTHEST).where(known, 0)
        means = values.sum(1, keepdim=True) / sizes
        return (values - means) * known, means

    expected, expected_means = centred(label_type.constrained(logits, label_type.constraint_scores[-1]))
    labels, _ = centred(label_type.outcomes(targets.nan_to_num()))
    # Labels that happen to be nearly all alike would understate the noise.
    implied = torch.ones_like(expected_means) if label_type.is_amount else expected_means * (1 - expected_means)
    observed = labels.square().sum(1, keepdim=True) / sizes
    variances = observed.maximum(implied)
    # The classes' indicators add up to 1, so one of them repeats the others.
    variances = variances * label_type.num_outputs / max(label_type.num_outputs - 1, 1)
    squares = expected.square().sum((1, 2))
    slopes = (expected * labels).sum((1, 2)) / squares
    errors = (expected.square() * variances).sum((1, 2)).sqrt() / squares
    return slopes, errors, observed.sum((1, 2)) / implied.sum((1, 2))


def _contradictions(label_type: LabelType, logits: Tensor, tasks: Tasks) -> Iterator[tuple[Any, str]]:
    """Yield the tasks whose labels contradict their scores. Labels among the unlabelled rows serve for this alone."""
    spare = tasks.mask & ~tasks.support & ~tasks.targets.isnan()
    for known, which in ((spare, "unlabelled rows that hold a label"), (tasks.support, "labelled rows")):
        slopes, errors, variances = _label_slopes(label_type, logits, tasks.targets, known)
        is_unrelated = (slopes < 2 * errors) & (slopes + _CLEARLY * errors < _LEAST_SLOPE)
        is_telling = variances > _LEAST_VARIANCE if known is spare else label_type.can_learn_from(tasks.targets, known)
        for task in np.flatnonzero(is_unrelated & is_telling):
            fault = "are reversed" if slopes[task] < -2 * errors[task] else "are no better than chance"
            yield task, f"In the {known[task].sum():,} {which} the scores {fault}."


def of_new_tasks(aim: Aim, tasks: Tasks, rows: Decisions, multipliers: Tensor, group_aware: bool) -> list[str | None]:
    """Refuse each rule whose labels contradict its scores, that selects nobody, or that a constant could replace."""
    label_type = aim.label_type
    reasons: list[str | None] = [None] * len(multipliers)

    corrected = rows.advantages(multipliers)
    uncorrected = rows.advantages(torch.zeros_like(multipliers))
    advantages, advantage_errors = _mean_and_error(corrected, rows.mask)
    costs, cost_errors = _mean_and_error(uncorrected - corrected, rows.mask)
    is_useless = advantages < _LEAST_KEPT * (advantages + costs)
    is_ruined = is_useless & (costs - _CLEARLY * cost_errors > _RUINOUS_COST)
    for task in np.flatnonzero(is_ruined | (advantages + _CLEARLY * advantage_errors < -_CLEAR_HARM)):
        fault = "worse" if advantages[task] < 0 else "hardly better"
        reasons[task] = (
            f"Keeping {aim.bound} would cost about {costs[task]:.2f} in {label_type.cost}, and make the decisions "
            f"{fault} than a constant one. {_for_a_costly_bound(aim, group_aware)}"
        )

    if label_type.has_favourable:
        positives = (rows.logits.sigmoid() * rows.mask).sum(1)
        selects_nobody = ~((rows.final(multipliers) > 0) & rows.mask).any(1)
        for task in np.flatnonzero(selects_nobody & (positives >= _MANY_POSITIVES)):
            reasons[task] = (
                f"The model would select none of the {rows.sizes[task]:,.0f} rows, of which about "
                f"{positives[task]:,.0f} are positive by their scores. {_FOR_A_RARE_LABEL} Otherwise check the scores."
            )

    for task, fault in _contradictions(label_type, rows.logits - tasks.from_head, tasks):
        reasons[task] = (
            f"{fault} Check that the scores, the features and the labels mean what they did in training, and are in "
            "the rows' order."
        )
    return reasons
