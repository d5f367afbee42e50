"""What a table of results shows, in words, and what it cannot show."""

from collections.abc import Sequence
from math import inf

import pandas as pd

from lightning_fairmeta.comparison.candidates import RIVALS
from lightning_fairmeta.core.bounds import FOUR_FIFTHS
from lightning_fairmeta.core.gaps import LEAST_ROWS
from lightning_fairmeta.core.sums import PARITY
from lightning_fairmeta.data.splits import ROWS_TO_JUDGE
from lightning_fairmeta.errors import as_amount, counted, in_words, quoted
from lightning_fairmeta.labels import BINARY, LabelType

# Among gaps this close to the smallest, accuracy decides.
_AS_FAIR = 0.02


def finding(
    results: pd.DataFrame,
    untested: int = 0,
    untested_groups: Sequence[object] = (),
    criterion: str = PARITY,
    label_type: LabelType = BINARY,
) -> str:
    """Say which method to use, if the results at one number of shots can tell, and what they leave out.

    Args:
        untested: The number of tasks that are too small to be tested on.
        untested_groups: The groups that no tested task has.
    """
    complete = results[results["failed"] == 0].set_index("method")
    if complete.empty:
        return "Every method had a run that failed, so there is nothing to compare."
    sampled = complete["tasks"][complete["tasks"] < complete["tasks"].max()]
    complete = complete.drop(index=sampled.index)
    # The others all get the same rows, so any of them shows what could be measured.
    counts = complete.iloc[0]
    tasks = int(counts["tasks"])
    missed = int(counts["tasks_without_true_gap"])
    partly = int(counts["tasks_partly_measured"])
    lacks = []
    if missed:
        lacks.append(f"is missing for {missed:,}")
    if partly:
        lacks.append(f"leaves out a group in {partly:,}")
    left_out = (
        f"true gap {' and '.join(lacks)} of {counted(tasks, 'task')}, since a group needs {LEAST_ROWS} scored rows"
    )
    sentences = []
    if 2 * (missed + partly) > tasks:
        sentences.append(f"Most tasks could not be measured, so no winner is named: the {left_out}. Join rare groups.")
    else:
        # Reading the group makes fairness cheaper, and is often not allowed, so such methods do not compete.
        needs_group = complete["needs_group"]
        aware = complete.iloc[:0] if needs_group.all() else complete[needs_group]
        sentences.append(_choice(complete.drop(index=aware.index), criterion, label_type))
        sentences += [
            f"{name}, which needs each row's group to predict, has {_gap_and_level(row, label_type)}."
            for name, row in aware[aware["guarded_gap"] < 1].iterrows()
        ]
        if missed + partly:
            sentences.append(f"The {left_out}. The choice rests on the guarded gap, which counts those groups too.")
    if criterion != PARITY:
        sentences.append(f"These gaps are of {in_words(criterion)}, and only rows with the compared label count.")
    sentences += [
        f"{name} is slow, so it was tried on only {count:,} of the {tasks:,} tasks and does not compete."
        for name, count in sampled.items()
    ]
    if failed := list(results["method"][results["failed"] > 0]):
        sentences.append(f"Not considered, because runs failed: {', '.join(failed)}.")
    if untested:
        sentences.append(f"Not tested: {counted(untested, 'task')} with under {ROWS_TO_JUDGE} rows or one group.")
    if untested_groups:
        sentences.append(f"No gap says anything of {quoted(untested_groups)}, which no tested task has.")
    return " ".join(sentences)


def _gap_and_level(row: pd.Series, label_type: LabelType) -> str:
    measure = label_type.measures[0]
    interval = f"{row['true_gap_low']:.3f} to {row['true_gap_high']:.3f}"
    return f"a true gap of {row['true_gap']:.3f} ({interval}) at {in_words(measure)} {as_amount(row[measure])}"


def _change(best: pd.Series, other: pd.Series, measure: str) -> str:
    decimals = 0 if other[measure] >= 1000 else 3
    return f"{best[measure] - other[measure]:+,.{decimals}f}"


def _choice(results: pd.DataFrame, criterion: str, label_type: LabelType) -> str:
    """Of the methods that predict something, choose the most accurate among those whose gap is near the smallest."""
    first, second = label_type.measures
    edge = results[second] - label_type.chance
    # A model that has given up on predicting has no gap either.
    useful = results[(results["guarded_gap"] < 1) & (edge >= edge.max() / 2)]
    if useful.empty:
        return "No method predicted much better than a constant, so their gaps show nothing."
    merit = label_type.merit(useful)
    fairest = useful["guarded_gap"] <= useful["guarded_gap"].min() + _AS_FAIR
    name = merit[fairest].idxmax()
    best = useful.loc[name]
    others = useful.drop(index=name)
    figures = _gap_and_level(best, label_type)
    if criterion == PARITY and best["true_gap"] > (1 - FOUR_FIFTHS) * best.get("selection_rate", inf):
        figures += f" (it selects {best['selection_rate']:.1%} of the rows, so mind its impact ratio of "
        figures += f"{best['impact_ratio']:.2f})"
    # Written so that a limit which one task cannot give, being NaN, tells nothing apart.
    as_fair = ~(others["guarded_gap_low"] > best["guarded_gap_high"])
    as_accurate = label_type.could_match(others, best)
    if tied := list(others.index[as_fair & as_accurate]):
        return (
            f"These data cannot tell them apart: {', '.join([name, *tied])}. The intervals of their gaps overlap, so "
            f"no winner is named. The best estimate is that of {name}, with {figures}."
        )
    opening = "A simple rival wins:" if name in RIVALS and RIVALS[name].is_simple else "Use"
    verdict = f"{opening} {name}, with {figures}"
    if as_fair.any():
        verdict += f"; {', '.join(others.index[as_fair])} may be as fair, but at a {label_type.worse}"
    most_accurate = merit.idxmax()
    reference = useful.loc[most_accurate]
    if name == most_accurate:
        return f"{verdict}. No method predicted better, so its fairness costs nothing here."
    return (
        f"{verdict}. Against {most_accurate}, which predicts best and has a gap of {reference['true_gap']:.3f}, "
        f"{in_words(first)} changes by {_change(best, reference, first)} and {in_words(second)} by "
        f"{_change(best, reference, second)}."
    )
