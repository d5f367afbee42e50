"""The checks of a user's columns of scores."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from lightning_fairmeta.core.codebook import as_list, normalise
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.labels.columns import upper_half

# A shuffled score goes so many standard errors beyond an AUC of one half about once in a thousand times.
_CLEARLY = 3
# Each of many tasks is tested, so one of them must be further out.
_CLEARLY_AT_ONE_TASK = 4.5
# A forest reaches this AUC on its own training rows, where only rows with equal features keep it from 1.
_NEARLY_PERFECT = 0.995
# With fewer rows of either label, an honest score may be perfect by chance.
_ROWS_TO_BE_PERFECT = 30
# Another order of the columns must add this much AUC, in a sample of so many scores.
_BETTER_ORDER = 0.05
_ORDER_SAMPLE = 100_000
_WAY_OUT = "To fit on it as it is, give check=False."


class Advice(NamedTuple):
    """What to do about scores that are constant, reversed, no better than chance, or nearly perfect."""

    constant: str
    reversed: str
    random: str
    perfect: str


FOR_A_COLUMN = Advice(
    "Check score_column=.",
    "Negate it, or check target= and positive=.",
    "Check that it is in their order.",
    "So does a model on the rows that it trained on. The rule would then be wrong for new rows, so give scores of "
    "held-out rows.",
)
FOR_AN_ESTIMATOR = Advice(
    "The estimator has learned nothing. Give it more rows, or less regularisation.",
    "The estimator must give higher scores to the label 1, which stands for positive=.",
    "The estimator learns nothing that holds at other tasks. Check it and its features.",
    "These tasks were held out, so look for features that give the label away, or rows that stand in several tasks.",
)


def check_score_column(given: Any) -> None:
    """Refuse what is neither a column's name, nor a list of them, nor a mapping to them."""
    several = list(given.values()) if isinstance(given, Mapping) else given
    names = several if isinstance(several, list | tuple) else [several]
    if not names or any(isinstance(name, bool) or not isinstance(name, str | int) for name in names):
        way_out = "Give it as estimator=." if hasattr(given, "fit") else "Add the scores to the table as a column."
        raise InputError(f"score_column must be the name of a column, but is a {type(given).__name__}. {way_out}")


def score_names(given: Any, label_type: LabelType) -> list[Any]:
    """Return the column of each of the model's outputs, from a name, a list, or a mapping from each class."""
    count = label_type.num_outputs
    names = list(given.values()) if isinstance(given, Mapping) else as_list(given)
    if len(names) != count or len(set(names)) != count:
        found = counted(len(set(names)), "column")
        needed = "one"
        if count > 1:
            needed = f"a column of its own for each of the classes {quoted(label_type.class_names)}"
        raise InputError(f"score_column names {found}, but target_type={label_type.name!r} needs {needed}.")
    if isinstance(given, Mapping) and count > 1:
        codes = label_type.transform(pd.Series(list(given), name="score_column", dtype=object))
        if sorted(codes) != list(range(count)):
            raise InputError(f"score_column must name each of the classes {quoted(label_type.class_names)} once.")
        return [names[place] for place in codes.argsort()]
    return _by_class_names(names, label_type) if count > 1 else names


def _by_class_names(names: list[Any], label_type: LabelType) -> list[Any]:
    """Return the columns in the order of the classes if each is named for one, as ``p_high`` is, or else as given."""
    classes = [_words(name) for name in label_type.class_names]

    def class_of(name: Any) -> int:
        # The longest, since "very high" holds "high" too.
        named = [place for place, words in enumerate(classes) if words in _words(name)]
        return max(named, key=lambda place: len(classes[place]), default=-1)

    if sorted(map(class_of, names)) != list(range(len(classes))):
        return names
    return sorted(names, key=class_of)


def _words(name: Any) -> str:
    """Return a name's words and numbers, each between spaces."""
    return " " + " ".join(re.findall(r"\d+|[^\W\d_]+", normalise(name))) + " "


def _rank_sums(scores: np.ndarray, is_positive: np.ndarray, tasks: np.ndarray) -> pd.DataFrame:
    """Return each task's Mann-Whitney statistic as the ``surplus`` of its ``pairs`` in order, with its ``variance``."""
    rows = pd.DataFrame({"rank": pd.Series(scores).groupby(tasks).rank(), "positive": is_positive.astype(float)})
    each = rows.groupby(tasks)
    deviations = rows["rank"] - each["rank"].transform("mean")
    sizes = each.size()
    positives = each["positive"].sum()
    pairs = positives * (sizes - positives)
    return pd.DataFrame(
        {
            "surplus": (deviations * rows["positive"]).groupby(tasks).sum(),
            "variance": (pairs * each["rank"].var() / sizes).fillna(0),
            "pairs": pairs,
            "rarer_rows": np.minimum(positives, sizes - positives),
        }
    )


def check_varies(scores: np.ndarray, names: list[str], advice: Advice = FOR_A_COLUMN) -> None:
    """Refuse scores of (rows, outputs) that are the same in every row, and so cannot be calibrated."""
    if (scores == scores[0]).all():
        raise InputError(
            f"The score {quoted(names)} is constant: it is {scores[0, 0]:g} in every row. {advice.constant}"
        )


def check_scores(
    scores: np.ndarray,
    targets: np.ndarray,
    tasks: np.ndarray,
    names: list[str],
    label_type: LabelType,
    advice: Advice = FOR_A_COLUMN,
) -> None:
    """Refuse scores of (rows, outputs) that do not rank the rows of each task as an honest model's would.

    Args:
        tasks: The name of each row's task.
    """
    name = quoted(names)
    if len(names) == 1:
        _check_ranking(scores[:, 0], upper_half(targets), tasks, name, advice)
        return
    indicators = targets[:, None] == np.arange(len(names))
    relative = scores - scores.mean(1, keepdims=True)
    _check_order(relative, indicators, names, label_type.class_names)
    _check_ranking((relative - relative.mean(0)).ravel(), indicators.ravel(), tasks.repeat(len(names)), name, advice)


def _check_ranking(scores: np.ndarray, is_positive: np.ndarray, tasks: np.ndarray, name: str, advice: Advice) -> None:
    codes, task_names = pd.factorize(tasks)
    each = _rank_sums(scores, is_positive, codes)
    total = each.sum()
    auc = 0.5 + total["surplus"] / max(total["pairs"], 1)
    noise = _CLEARLY * np.sqrt(total["variance"])
    if total["surplus"] < -noise:
        raise InputError(
            f"The score {name} is reversed: it falls as the label rises (AUC {auc:.2f}). {advice.reversed} {_WAY_OUT}"
        )
    is_reversed = each["surplus"] < -_CLEARLY_AT_ONE_TASK * np.sqrt(each["variance"])
    if is_reversed.any():
        raise InputError(
            f"The score {name} is reversed at {quoted(task_names[is_reversed.to_numpy()])}. Check the scores and the "
            f"labels there. {_WAY_OUT}"
        )
    if total["surplus"] <= noise:
        raise InputError(
            f"The score {name} ranks a task's rows no better than chance (AUC {auc:.2f}). {advice.random} {_WAY_OUT}"
        )
    large = each[each["rarer_rows"] >= _ROWS_TO_BE_PERFECT]
    is_perfect = 0.5 + large["surplus"] / large["pairs"] > _NEARLY_PERFECT
    if (auc > _NEARLY_PERFECT and total["rarer_rows"] >= _ROWS_TO_BE_PERFECT) or is_perfect.mean() >= 0.5:
        raise InputError(f"The score {name} ranks rows almost perfectly (AUC {auc:.3f}). {advice.perfect} {_WAY_OUT}")


def _check_order(scores: np.ndarray, indicators: np.ndarray, names: list[str], class_names: list[str]) -> None:
    step = max(1, scores.size // _ORDER_SAMPLE)
    ranks = pd.DataFrame(scores[::step]).rank(pct=True).to_numpy()
    indicators = indicators[::step]
    sizes = indicators.sum(0)
    # For each class and column, the AUC less one half. A rare class counts less, since its noise is larger.
    surplus = indicators.T @ (ranks - ranks.mean(0)) / (sizes + _ROWS_TO_BE_PERFECT)[:, None]
    surplus /= (1 - sizes / (len(ranks) + 1))[:, None]
    classes, columns = linear_sum_assignment(surplus, maximize=True)
    moved = classes != columns
    noise = _CLEARLY * np.sqrt((1 / (6 * (sizes[moved] + _ROWS_TO_BE_PERFECT))).sum())
    if surplus[classes, columns].sum() - surplus.trace() > max(_BETTER_ORDER, noise):
        raise InputError(
            f"The scores {quoted(names)} are taken for the classes {quoted(class_names)}, but fit them better as "
            f"{quoted(names[column] for column in columns)}. Give score_column a mapping from class to column. "
            f"{_WAY_OUT}"
        )
