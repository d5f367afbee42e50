"""Scores of a training table that are not all on one scale. Each check returns its reasons to refuse the table."""

from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.errors import as_amount, counted, quoted
from lightning_fairmeta.tables.missing import codes_among_numbers

# Points out of 100 spread ten times as widely as those out of 10, and logits at least 4 times as their probabilities.
_OTHER_SCALE = 6
_OTHER_SCALE_AND_SIGN = 3
# A linear model's probabilities stray a little below 0, and logits go further.
_NEGATIVE = -0.25
_LEAST_ROWS = 10
# A few scores on a scale without a floor may all lie just above 0 by chance.
_ROWS_TO_SHOW_A_FLOOR = 30


def codes_in_score(name: Any, scores: np.ndarray) -> list[str]:
    """Name the codes such as -999 in a column of scores, which has no place for a missing value."""
    codes = codes_among_numbers(scores)
    if not codes:
        return []
    rows = counted(np.isin(scores, list(codes.values())).sum(), "row")
    return [
        f"The score {name!r} holds {', '.join(codes)} in {rows}, which looks like a code for a missing value. Score "
        f"those rows, or take them out of the table. If it is a real score, give kinds={{{name!r}: 'number'}}."
    ]


def other_scale(name: Any, scores: np.ndarray, labels: np.ndarray, tasks: np.ndarray) -> list[str]:
    """Name the tasks whose scores spread many times as widely or narrowly as the median task's.

    Probabilities and odds spread less where the label is rare, so tasks may differ as much more as their labels do.

    Args:
        labels: Amounts, or whether each row is of the score's class.
        tasks: The name of each row's task.
    """
    if scores.min() >= 0 and scores.max() <= 1:
        return []
    each = _by_task(scores, labels, tasks)
    if each.empty:
        return []
    usual = each.sort_values("spread").iloc[len(each) // 2]
    noise = 3 / np.sqrt(each["rows"].clip(upper=usual["rows"]))
    distance = np.log(each["spread"] / usual["spread"]).abs() - noise
    is_other = distance > np.log(_OTHER_SCALE) + np.log(each["level"] / usual["level"]).abs()
    # A longer tail, as odds may have, leaves the low scores where they were.
    is_other &= ~((each["low"] / usual["low"]).between(1 / _OTHER_SCALE, _OTHER_SCALE) & (usual["low"] > 0))
    if labels.dtype == bool:
        has_other_sign = (each["low"] < _NEGATIVE) != (usual["low"] < _NEGATIVE)
        # The percentages of a rare label spread as its logits do, but crowd against 0.
        has_floor = (each["lowest"] >= 0) & (each["low"] < each["high"] / 8) & (each["rows"] >= _ROWS_TO_SHOW_A_FLOOR)
        is_negative = each["median"] < _NEGATIVE
        is_other |= has_other_sign & (distance > np.log(_OTHER_SCALE_AND_SIGN))
        is_other |= (has_floor & is_negative[usual.name]) | (is_negative & has_floor[usual.name])
    if not is_other.any():
        return []
    first = each[is_other].iloc[0]
    return [
        f"The score {name!r} is on another scale at {quoted(each.index[is_other])}: it runs from about "
        f"{as_amount(first['low'])} to {as_amount(first['high'])} at {quoted([first.name])}, but from "
        f"{as_amount(usual['low'])} to {as_amount(usual['high'])} at {quoted([usual.name])}. Bring all tasks to one "
        f"scale, or confirm it with kinds={{{name!r}: 'number'}}."
    ]


def _by_task(scores: np.ndarray, labels: np.ndarray, tasks: np.ndarray) -> pd.DataFrame:
    """Describe the tasks that show their scale. Their ``level`` is the odds of the class, or the amounts' deviation."""
    of_scores = pd.Series(scores).groupby(tasks, sort=False)
    of_labels = pd.Series(labels).groupby(tasks, sort=False)
    rows = of_scores.size()
    each = pd.DataFrame({"rows": rows, "lowest": of_scores.min(), "median": of_scores.median()})
    each["low"] = of_scores.quantile(0.1)
    each["high"] = of_scores.quantile(0.9)
    each["spread"] = each["high"] - each["low"]
    if labels.dtype == bool:
        each["level"] = (of_labels.sum() + 0.5) / (rows - of_labels.sum() + 0.5)
    else:
        each["level"] = of_labels.std()
    return each[(rows >= _LEAST_ROWS) & (each["spread"] > 0) & (each["level"] > 0)]
