"""What the user must be told about a sound rule: what it costs, where it may miss, and where its forecast may."""

from collections.abc import Iterator, Mapping

from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.steering import MOST_COST, TaskState

IMPUTATION_CHECK = "imputation"
"""The name of the check that a task's groups are scored like the earlier ones, on which imputed labels rest."""
# Ten points of accuracy are about all that many a model has over a constant.
_HIGH_COST = 0.1
# As far from even odds as the chance that a forecast asks for, on the other side.
_LOW_CHANCE = 0.1
# Each of four checks has this chance of a false alarm, so about one ordinary task in a hundred gets one.
_SIGNIFICANCE = 0.0025
# Fewer rows may all get one decision by chance.
_ROWS_TO_SHOW_A_RATE = 100


def about_cost(forecaster: Forecaster, group_aware: bool) -> Iterator[str]:
    """Yield a caution if the multipliers give up much accuracy."""
    if forecaster.cost > _HIGH_COST:
        aim = forecaster.aim
        way_out = f"Loosen {aim.bound}"
        if not group_aware:
            way_out += ", or train with group_aware=True, since the features may say little of the group"
        yield f"Closing the gap costs about {forecaster.cost:.2f} in {aim.label_type.cost}. {way_out}."


def about_chance(chance_met: float, aim: Aim) -> Iterator[str]:
    """Yield a caution if a task is unlikely to meet the bound."""
    if chance_met < _LOW_CHANCE:
        yield (
            f"The chance that {aim} is under {_LOW_CHANCE:.0%}. The forecast gives the likely gap, and says whether "
            "more rows would help."
        )


def about_capacity(forecaster: Forecaster) -> Iterator[str]:
    """Yield a caution if the forecast of the selected share rules the capacity out."""
    capacity = forecaster.aim.capacity
    if capacity is None or forecaster.selected is None:
        return
    share, (low, high) = forecaster.selected.median_and_interval(1 - _SIGNIFICANCE)
    if not low <= capacity <= high:
        yield (
            f"The model selects about {share:.1%} of the rows, against capacity={capacity}, since rows with equal "
            "scores all get one decision. Give a finer score."
        )


def about_steering(state: TaskState, group_aware: bool) -> Iterator[str]:
    """Yield a caution for each limit that holds a task's steering back."""
    if state.obstacle == "cost":
        aim = state.forecaster.aim
        way_out = "Watch the history. If its gap stays open, adapt again"
        way_out += f" or loosen {aim.bound}" if group_aware else f", loosen {aim.bound}, or fit with group_aware=True"
        yield (
            f"The limit on steering's cost binds, so the gap may stay beyond the bound. Steering gives up at most "
            f"{MOST_COST} in {aim.label_type.cost}, and less where that would close little. {way_out}."
        )
    if state.obstacle == "ties":
        yield (
            "Rows with equal scores all get one decision, so the gap moves in jumps. Single periods may be far from "
            "the bound, and the total may stay beyond it. Give a finer score."
        )
    if state.threshold and state.threshold.is_stuck:
        yield (
            "The share selected does not follow the threshold, which has reached its limit. Record the rows with the "
            "model's inputs, so that the rule's own decisions can be told from those that people made."
        )


def about_forecast(
    forecaster: Forecaster, p_values: Mapping[str, float], variety: float, expected: float
) -> Iterator[str]:
    """Yield the cautions of a task's forecast.

    Args:
        p_values: For each thing in which tasks differ, that a task like the earlier ones differs as much as this one.
        variety: The `LabelType.variety` of its decisions, where the scores imply ``expected`` for its labels.
    """
    label_type = forecaster.aim.label_type
    failed = [name for name, p_value in p_values.items() if p_value < _SIGNIFICANCE]
    unlike = [name for name in failed if name != IMPUTATION_CHECK]
    if unlike:
        yield (
            f"This task is unlike the earlier ones in its {' and its '.join(unlike)}, so the forecast may be wrong. "
            "Check that its columns mean what they did in training."
        )
    if forecaster.rows >= _ROWS_TO_SHOW_A_RATE and label_type.is_nearly_constant(variety, expected):
        yield f"The model is nearly constant, which makes any gap small: {label_type.describe_variety(variety)}."
    if IMPUTATION_CHECK in failed:
        yield (
            "This task is unlike the earlier ones in how its groups are scored. The forecast estimates missing labels "
            "from the scores, so the gap may be far larger. Label some hundreds of rows, and adapt again."
        )
