"""What the user must be told about a correction: where it misses its aim, and where its forecast may mislead."""

from collections.abc import Iterator, Mapping

import numpy as np

from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.posterior import standard_deviations
from lightning_fairmeta.labels import LabelType

EXCESS_WORTH_A_WARNING = 0.02
"""As much again as the default bound."""
IMPUTATION_CHECK = "imputation"
"""The name of the check that a task's groups are scored like the earlier ones, on which imputed labels rest."""
# Ten points of accuracy are about all that many a model has over a constant.
_HIGH_COST = 0.1
# Each of four checks has this chance of a false alarm, so about one ordinary task in a hundred gets one.
_SIGNIFICANCE = 0.0025
# Fewer rows may all get one decision by chance.
_ROWS_TO_SHOW_A_RATE = 100


def about_fit(prior: Forecaster, decisions: np.ndarray, labels: np.ndarray, group_aware: bool) -> Iterator[str]:
    """Yield the warnings about a fit, from the `LabelType.variety` of each earlier task's decisions and labels."""
    aim = prior.aim
    label_type = aim.label_type
    if aim.capacity is None and label_type.is_nearly_constant(decisions, labels):
        variety = label_type.describe_variety(float(decisions.mean()), float(labels.mean()))
        rare = "Where a label is rare, give miss_cost='balanced' or a capacity. Otherwise improve"
        yield (
            f"The model is nearly constant: on its training tasks {variety}. That makes every gap small without being "
            f"fair. {rare if label_type.has_favourable else 'Improve'} the scores, or loosen the bound."
        )
    rates = prior.posterior.rates(prior.response.contrasts)
    # Two standard errors of a difference between two groups.
    standard_errors = (2 * prior.posterior.mean_variance).sqrt() * standard_deviations(prior.posterior.levels)
    margin = 2 * float(standard_errors.max())
    if aim.excess(rates) - margin > EXCESS_WORTH_A_WARNING:
        yield (
            f"On the tasks that it learned from, the mean gap is still at least {aim.gap(rates) - margin:.2f}, against "
            f"{aim.bound}. {advice(group_aware)}"
        )
    yield from about_cost(prior, group_aware)


def about_cost(forecaster: Forecaster, group_aware: bool) -> Iterator[str]:
    """Yield a warning if the multipliers give up much accuracy."""
    if forecaster.cost > _HIGH_COST:
        aim = forecaster.aim
        way_out = f"Loosen {aim.bound}"
        if not group_aware:
            way_out += ", or train with group_aware=True, since the features may say little of the group"
        yield f"Closing the gap costs about {forecaster.cost:.2f} in {aim.label_type.cost}. {way_out}."


def advice(group_aware: bool) -> str:
    """Return what to do about a gap that stays open."""
    other_way = "use a score with fewer ties" if group_aware else "train with group_aware=True"
    return f"Give adapt more rows, or {other_way}, and use evaluate before relying on a model."


def about_task(
    p_values: Mapping[str, float], group_sizes: np.ndarray, variety: float, expected: float, label_type: LabelType
) -> Iterator[str]:
    """Yield the cautions of a task's forecast.

    Args:
        p_values: For each thing in which tasks differ, that a task like the earlier ones differs as much as this one.
        variety: The `LabelType.variety` of its decisions, where the scores imply ``expected`` for its labels.
    """
    failed = [name for name, p_value in p_values.items() if p_value < _SIGNIFICANCE]
    unlike = [name for name in failed if name != IMPUTATION_CHECK]
    if unlike:
        yield (
            f"This task is unlike the earlier ones in its {' and its '.join(unlike)}, so the forecast may be wrong. "
            "Check that its columns mean what they did in training."
        )
    rows = group_sizes.sum()
    absent = (group_sizes == 0).sum()
    if rows and absent:
        yield f"{absent} of the {len(group_sizes)} groups have no row here, so their rates are those of earlier tasks."
    if rows >= _ROWS_TO_SHOW_A_RATE and label_type.is_nearly_constant(variety, expected):
        yield f"The model is nearly constant, which makes any gap small: {label_type.describe_variety(variety)}."
    if IMPUTATION_CHECK in failed:
        yield (
            "This task is unlike the earlier ones in how its groups are scored. The forecast estimates missing labels "
            "from the scores, so the gap may be far larger. Label some hundreds of rows, and adapt again."
        )
