"""What the user must be told about a correction: where it misses its aim, and where its forecast may mislead."""

from collections.abc import Iterator, Mapping

import numpy as np

from lightning_fairmeta.correction.belief import standard_deviations
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.labels import LabelType

EXCESS_WORTH_A_WARNING, _COST_WORTH_A_WARNING = 0.02, 0.1
# Each of four checks has this chance of a false alarm, so about one ordinary task in a hundred gets one.
_SURPRISING = 0.0025
_ROWS_TO_SHOW_A_RATE = 100


def about_fit(usual: Forecaster, decisions: np.ndarray, labels: np.ndarray, group_aware: bool) -> Iterator[str]:
    """Judge a correction on the tasks that it learned from, given their figures of `LabelType.variety`."""
    aim, response, belief, label_type = usual.aim, usual.response, usual.belief, usual.aim.label_type
    if aim.capacity is None and label_type.is_nearly_constant(decisions, labels):
        variety = label_type.describe_variety(float(decisions.mean()), float(labels.mean()))
        rare = "Where a label is rare, give miss_cost='balanced' or a capacity. Otherwise improve"
        yield (
            f"The model is nearly constant: on its training tasks {variety}. That makes every gap small without being "
            f"fair. {rare if label_type.has_favourable else 'Improve'} the scores, or loosen the bound."
        )
    means = belief.rates(response.contrasts)
    # Two standard errors of a difference between two groups.
    doubt = float(2 * (2 * belief.doubt).sqrt().mul(standard_deviations(belief.levels)).max())
    if aim.excess(means) - doubt > EXCESS_WORTH_A_WARNING:
        yield (
            f"On the tasks that it learned from, the mean gap is still at least {aim.gap(means) - doubt:.2f}, against "
            f"{aim.bound}. {advice(group_aware)}"
        )
    yield from about_cost(usual, group_aware)


def about_cost(forecaster: Forecaster, group_aware: bool) -> Iterator[str]:
    """Say where the multipliers give up much accuracy."""
    if (cost := forecaster.cost) > _COST_WORTH_A_WARNING:
        other_way = ", or train with group_aware=True, since the features may say little of the group"
        yield (
            f"Closing the gap costs about {cost:.2f} in {forecaster.aim.label_type.cost}. "
            f"Loosen {forecaster.aim.bound}{other_way * (not group_aware)}."
        )


def advice(group_aware: bool) -> str:
    """Say what to do about a gap that stays open."""
    other_way = "use a score with fewer ties" if group_aware else "train with group_aware=True"
    return f"Give adapt more rows, or {other_way}, and use evaluate before relying on a model."


def about_task(
    chances: Mapping[str, float], sizes: np.ndarray, variety: float, expected: float, label_type: LabelType
) -> Iterator[str]:
    """Give the cautions of a task's forecast.

    Args:
        chances: For each thing in which tasks differ, that a task like the earlier ones differs as much as this one.
        sizes: The rows of each of the task's groups.
        variety: That of its decisions, where the scores lead one to expect ``expected`` of its labels.
    """
    if unlike := [name for name, chance in chances.items() if chance < _SURPRISING]:
        yield (
            f"This task is unlike the earlier ones in its {' and its '.join(unlike)}, so the forecast may be wrong. "
            "Check that its columns mean what they did in training."
        )
    if (rows := sizes.sum()) and (absent := int((sizes == 0).sum())):
        yield f"{absent} of the {len(sizes)} groups have no row here, so their rates are those of earlier tasks."
    if rows >= _ROWS_TO_SHOW_A_RATE and label_type.is_nearly_constant(variety, expected):
        yield f"The model is nearly constant, which makes any gap small: {label_type.describe_variety(variety)}."


def about_stand_ins(chance: float) -> Iterator[str]:
    """Take the least chance that a task's groups differ as much in their scores, or in the labels behind those."""
    if chance < _SURPRISING:
        yield (
            "This task is unlike the earlier ones in how its groups are scored. The forecast estimates missing labels "
            "from the scores, so the gap may be far larger. Label some hundreds of rows, and adapt again."
        )
