"""The checks that find a batch of tasks' cautions. Each yields a task's place in the batch, and a `Caution`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.batches import Scale, TaskBatch, compare, in_batches
from lightning_fairmeta.core import gaps
from lightning_fairmeta.core.bounds import FOUR_FIFTHS, Bounds
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.intervals import mean_limits
from lightning_fairmeta.core.judge import ROWS_TO_JUDGE
from lightning_fairmeta.core.sums import PARITY, GroupMeans, divide
from lightning_fairmeta.errors import as_amount, in_words

Found = Iterator[tuple[int, Caution]]

# Without labels to compare with, a choice that is this rare makes the decisions nearly constant.
_RARE = 0.02
# In standard errors. Guessing falls this far below chance in about one audit of fifty.
_CLEARLY_WORSE = -2
# Whoever weighs a rare label more gives up accuracy on purpose, and gets a balanced accuracy such as this for it.
_USEFUL_BALANCED_ACCURACY = 0.65
_WIDE_DISTANCE = 0.1
_NEXT_TO_NOBODY = 0.005
_KOLMOGOROV_SMIRNOV_95 = 1.36


def _where(found: np.ndarray) -> list[int]:
    return np.flatnonzero(found).tolist()


def check_usefulness(batch: TaskBatch) -> Found:
    """Find decisions that are constant, nearly so, or no better than guessing. Any of these makes a gap small."""
    label_type = batch.label_type
    of_decisions = label_type.variety_in(batch.sums)
    of_labels = batch.label_variety
    spread = label_type.spread(of_decisions)
    constant = spread <= (1e-6 if label_type.is_amount else 0)
    for task in _where(constant):
        yield task, Caution.of("constant")

    unlabelled = np.isnan(of_labels)
    rare = unlabelled & (spread < _RARE) & (not label_type.is_amount)
    for task in _where(~constant & (rare | (spread <= label_type.least_variety * label_type.spread(of_labels)))):
        variety = label_type.describe_variety(of_decisions[task], None if unlabelled[task] else of_labels[task])
        yield task, Caution.of("nearly_constant", variety=variety)

    first, second = label_type.measures
    figures = batch.performance(by_group=False)
    label_counts = batch.sums.counts[..., :-1].sum(1)
    worse = label_type.edge_over_chance(figures[second], label_counts) < _CLEARLY_WORSE
    for task in _where(worse):
        yield task, Caution.of("worse_than_chance", measure=in_words(second), figure=figures[second][task])
    of_constant = label_type.of_a_constant(of_labels)
    idle = (label_type.spread(of_labels) > 0) & ~label_type.beats(figures[first], of_constant)
    finds_rare_labels = (figures[second] >= _USEFUL_BALANCED_ACCURACY) & (not label_type.is_amount)
    for task in _where(idle & ~worse & ~constant & ~finds_rare_labels):
        values = {"figure": figures[first][task], "of_constant": of_constant[task]}
        yield task, Caution.of("no_better_than_constant", measure=in_words(first), **values)


def check_groups(batch: TaskBatch, names: np.ndarray, bounds: Bounds) -> Found:
    """Find groups that have few rows, or none. ``names`` are those of all the attribute's groups, by code."""
    sizes = batch.sums.sizes
    alone = (sizes > 0).sum(1) < 2
    for task in _where(alone):
        yield task, Caution.of("nothing_to_compare")
    lacking = batch.sums.compared(bounds.criterion).lacking & (batch.groups >= 0)
    for task in _where(lacking.any(1)):
        yield task, Caution.of("lacks_group", groups=names[batch.groups[task, lacking[task]]])
    small = (sizes > 0) & (sizes < ROWS_TO_JUDGE)
    for task in _where(small.any(1) & ~alone):
        yield task, Caution.of("small_groups", least=ROWS_TO_JUDGE, groups=names[batch.groups[task, small[task]]])
    for task in _where((batch.groups >= 0).sum(1) < len(names)):
        yield task, Caution.of("absent_groups", groups=np.delete(names, batch.groups[task, batch.groups[task] >= 0]))


def check_labels(batch: TaskBatch, bounds: Bounds) -> Found:
    """Find labels that seem to be the groups, or to have been filled in from the decisions."""
    if not batch.label_type.has_favourable:
        return
    labelled = batch.sums.counts[..., :-1]
    for task in _where(((labelled > 0).sum(2) <= 1).all(1) & labelled.sum(1).all(1)):
        yield task, Caution.of("labels_are_groups")
    selected = batch.sums.sums[..., :-1, 0].sum(1)
    turned_down = labelled.sum(1) - selected
    many = (selected[:, 1] >= ROWS_TO_JUDGE) & (turned_down[:, 0] >= ROWS_TO_JUDGE)
    for task in _where(many & (turned_down[:, 1] <= _NEXT_TO_NOBODY * selected[:, 1])):
        # Decisions without any error may simply be good.
        is_judged = bounds.criterion != PARITY and selected[task, 0] > _NEXT_TO_NOBODY * selected[task, 1]
        yield task, Caution.of("labels_follow_decisions" if is_judged else "labels_may_follow_decisions")


def check_missing_decisions(batch: TaskBatch, names: np.ndarray, bounds: Bounds) -> Found:
    """Find tasks where some way to fill in the missing decisions would put a figure beyond its bound."""
    if not batch.blank.any():
        return
    blank = batch.blank[:, None]

    def filled(criterion: str) -> GroupMeans:
        """Return the lowest and the highest mean that any group could get, as two groups."""
        means = batch.compared(criterion)
        rows = batch.sums.compared(criterion).rows
        totals = np.nan_to_num(means.means) * rows
        lowest = np.fmin.reduce(divide(totals + blank * means.lowest, rows + blank), axis=-1)
        highest = np.fmax.reduce(divide(totals + blank * means.highest, rows + blank), axis=-1)
        return replace(means[..., [0, 0]], means=np.stack([lowest, highest], axis=-1))[:, None]

    compared = filled(bounds.criterion)
    worst = compare(batch.scale, compared, filled(PARITY), bounds)
    # Each class could take all the missing decisions, but not all classes at once.
    excess = bounds.excess(gaps.gap(compared.means)[:, 0], np.nan) if worst.has_classes else worst.excess
    shares = np.nan_to_num(divide(batch.blank, batch.blank + batch.sums.sizes))
    for task in _where(batch.blank.any(1) & (excess > 0)):
        group = names[batch.groups[task, shares[task].argmax()]]
        yield task, Caution.of("missing_decisions_could_hide", share=shares[task].max(), group=group)


def check_unknown_groups(batch: TaskBatch, unknown: pd.DataFrame, spellings: np.ndarray, bounds: Bounds) -> Found:
    """Hold the rows of each spelling of an unknown group against each of their task's groups.

    They block "met" where they break a bound, unless they are so few that chance explains it.
    """
    unknown = unknown[unknown["task"].isin(batch.tasks) & unknown["decision"].notna()]
    if unknown.empty:
        return
    keys, codes = np.unique(unknown[["task", "group"]].to_numpy(), axis=0, return_inverse=True)
    for strays in in_batches(unknown.assign(task=codes.ravel(), group=0), len(keys), batch.scale):
        tasks = batch.tasks.searchsorted(keys[strays.tasks, 0])
        pairs = [batch.compared(name)[tasks].paired_with(strays.compared(name)) for name in (bounds.criterion, PARITY)]
        comparison = compare(batch.scale, pairs[0], pairs[1], bounds)
        rows = strays.sums.sizes[:, 0]
        is_certain = comparison.is_beyond()
        differs = (comparison.excess > 0) & ((rows >= ROWS_TO_JUDGE) | (comparison.gap.low > 0))
        for place, task in enumerate(tasks.tolist()):
            code = "unknown_group_differs" if differs[place] else "unknown_group"
            spelling = spellings[keys[strays.tasks[place], 1]]
            values = {"rows": rows[place], "outcome": _outcome(strays, place), "is_certain": is_certain[place]}
            yield task, Caution.of(code, spelling=spelling, **values)


def _outcome(batch: TaskBatch, task: int) -> str:
    """Describe the decisions of a task's only group, for a caution."""
    label_type = batch.label_type
    means = batch.parity.means[task, :, 0]
    if label_type.has_favourable:
        return f"were selected at a rate of {means[0]:.1%}"
    if label_type.is_amount:
        return f"have a mean of {as_amount(label_type.to_users(means[0]))}"
    return f"were given {label_type.class_names[means.argmax()]!r} at a rate of {means.max():.1%}"


def check_disparities(batch: TaskBatch, names: np.ndarray, bounds: Bounds) -> Found:
    """Find differences between the groups that the judged figures do not show."""
    if batch.label_type.has_favourable:
        return _check_selections(batch, names, bounds)
    if batch.label_type.is_amount:
        return _check_numbers(batch)
    return _check_classes(batch, names, bounds)


def _check_selections(batch: TaskBatch, names: np.ndarray, bounds: Bounds) -> Found:
    rates = batch.parity.means[:, 0]
    favoured = 1 - rates if bounds.adverse else rates
    ratios = gaps.impact_ratio(favoured[:, None], skip_lacking=True)
    for task in _where(ratios == 0):
        yield task, Caution.of("nobody_favoured", groups=names[batch.groups[task, favoured[task] == 0]])
    yield from _under_four_fifths("under_four_fifths", np.where(ratios[:, None] > 0, favoured, np.nan), batch, names)
    if bounds.adverse:
        yield from _under_four_fifths("adverse_under_four_fifths", rates, batch, names)


def _under_four_fifths(code: str, rates: np.ndarray, batch: TaskBatch, names: np.ndarray) -> Found:
    for task in _where(gaps.impact_ratio(rates[:, None], skip_lacking=True) < FOUR_FIFTHS - 1e-12):
        ends = [np.nanargmin(rates[task]), np.nanargmax(rates[task])]
        lowest, highest = names[batch.groups[task, ends]]
        low, high = rates[task, ends]
        yield task, Caution.of(code, lowest=lowest, highest=highest, low=low, high=high)


def check_nameless_rows(cells: pd.DataFrame, scale: Scale, bounds: Bounds) -> list[Caution]:
    """Judge the rows that name no task as one, and return a caution for every task if they show a disparity."""
    if cells["decision"].isna().all():
        return []
    (batch,) = in_batches(cells.assign(task=0), 1, scale)
    comparison = batch.comparison(bounds)
    if comparison.excess[0] > 0 and comparison.gap.low[0] > 0:
        return [Caution.of("nameless_rows_differ", rows=batch.sums.sizes.sum())]
    return []


def _check_classes(batch: TaskBatch, names: np.ndarray, bounds: Bounds) -> Found:
    limits = mean_limits(batch.parity, (1 - bounds.confidence) / 2)
    ends = np.stack([limits.high.argmin(-1), limits.low.argmax(-1)], axis=-1)
    rates = np.take_along_axis(limits.value, ends, axis=-1)
    uneven = (limits.low.max(-1) > limits.high.min(-1)) & (rates[..., 1] > 2 * rates[..., 0])
    for task in _where(uneven.any(1)):
        for code in _where(uneven[task])[:2]:
            lowest, highest = names[batch.groups[task, ends[task, code]]]
            low, high = rates[task, code]
            name = batch.label_type.class_names[code]
            yield task, Caution.of("uneven_class", name=name, lowest=lowest, highest=highest, low=low, high=high)
        if uneven[task].sum() > 2:
            yield task, Caution.of("uneven_classes", count=uneven[task].sum())


def _check_numbers(batch: TaskBatch) -> Found:
    two_smallest = np.sort(batch.parity.rows[:, 0].clip(1))[:, :2]
    by_chance = _KOLMOGOROV_SMIRNOV_95 * np.sqrt((1 / two_smallest).sum(1))
    for task in _where(batch.threshold_gaps > _WIDE_DISTANCE + by_chance):
        yield task, Caution.of("distributions_differ", distance=batch.threshold_gaps[task])
    unit = batch.label_type.unit
    for task in _where(batch.inflation > 1):
        values = {"spread": batch.spreads[task] * unit, "strict_unit": unit / batch.inflation[task]}
        yield task, Caution.of("unit_inflated", unit=unit, **values)
