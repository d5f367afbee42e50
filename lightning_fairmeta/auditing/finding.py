"""An audit's finding, in words."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lightning_fairmeta.auditing.figures import Tables
from lightning_fairmeta.auditing.judging import Judged
from lightning_fairmeta.auditing.periods import skipped_months
from lightning_fairmeta.auditing.redaction import has_partial_gap
from lightning_fairmeta.auditing.timeline import NO_PERIOD, Timeline
from lightning_fairmeta.core.judge import MET, NOT_MET, UNDECIDED, WORST_FIRST
from lightning_fairmeta.core.sums import PARITY
from lightning_fairmeta.errors import as_amount, counted, quoted


def word_finding(
    audit: Judged, worst: pd.DataFrame, plural: str, criterion: str, drift: pd.DataFrame, adapt_again: list[Any]
) -> list[str]:
    """Return the sentences: on any periods, on all tasks together, on single ones, and on capacities and drift.

    Args:
        worst: Each task's worst row.
        plural: What the tasks are called, such as "sites".
    """
    judged = audit.shown
    sentences: list[str] = []
    if audit.timeline:
        sentences += _about_periods(judged, audit.timeline, worst, plural, criterion)
    sentences += _about_all(judged.overall, len(worst), plural, criterion)
    sentences += _about_tasks(judged, worst, plural, criterion)
    sentences += _about_capacities(judged.tasks, plural)
    hidden = [caution for found in judged.tasks["cautions"] for caution in found if caution.code == "hidden_groups"]
    if hidden or (audit.timeline and judged.periods["hidden"].any()):
        sentences.append(
            f"No figure of fewer than {audit.min_cell} people is shown, though everybody counts in the verdicts."
        )
    if len(drift):
        moved = drift.groupby("task", sort=False)["column"].agg(lambda columns: quoted(columns, 3))
        listed = "; ".join(f"{quoted([task])} in {columns}" for task, columns in moved.head(5).items())
        more = f"; and {len(moved) - 5:,} more" if len(moved) > 5 else ""
        sentences.append(f"Rows have changed since their model adapted: {listed}{more}. Check those columns first.")
    if adapt_again:
        sentences.append(f"Adapt again: {quoted(adapt_again)}.")
    return sentences


def _where(tasks: pd.Series, num_tasks: int, plural: str) -> str:
    if num_tasks == 1:
        return ""
    return f" at {len(tasks):,} of {num_tasks:,} {plural} ({quoted(tasks, 5)})"


def _at(task: Any, num_tasks: int) -> str:
    return f" at {quoted([task])}" if num_tasks > 1 else ""


def _about_periods(
    judged: Tables, timeline: Timeline, worst: pd.DataFrame, plural: str, criterion: str
) -> Iterator[str]:
    periods = [name for name in timeline.periods if name != NO_PERIOD]
    span = quoted(periods) if len(periods) == 1 else f"from {periods[0]!r} to {periods[-1]!r}"
    versions = judged.periods["version"].nunique() if "version" in judged.periods else 0
    rules = f", under {counted(versions, 'version')} of the rules" if versions else ""
    yield f"{counted(len(periods), 'period')}, {span}{rules}. The verdicts hold however often you look."
    if skipped := skipped_months(periods):
        yield f"There are no decisions of {quoted(skipped)}, so no verdict covers that time."
    uneven = judged.tasks["cautions"].map(lambda found: "periods_even_out" in {caution.code for caution in found})
    if uneven.any():
        where = _where(judged.tasks["task"][uneven].drop_duplicates(), len(worst), plural)
        yield f"The total evens out single periods that break a bound{where}."
    if not timeline.has_moved:
        return
    failed = judged.tasks[judged.tasks["recent_verdict"] == NOT_MET]
    failed = failed.sort_values("recent_gap_low", ascending=False, kind="stable")
    if len(failed):
        row = failed.iloc[0]
        yield f"In {timeline.recent}, a bound is not met{_where(failed['task'].drop_duplicates(), len(worst), plural)}."
        if pd.notna(row["recent_gap"]) and not has_partial_gap([found.code for found in row["cautions"]], criterion):
            at = _at(row["task"], len(worst))
            limits = f"{row['recent_gap_low']:.3f} to {row['recent_gap_high']:.3f}"
            recent = f"The recent gap{at} by {row['attribute']} is {row['recent_gap']:.3f} ({limits})"
            yield f"{recent}, and that of all periods {row['gap']:.3f}."
    elif (judged.overall["recent_verdict"] == NOT_MET).any():
        yield f"In {timeline.recent}, a bound is not met by all {plural} together."


def _about_capacities(tasks: pd.DataFrame, plural: str) -> Iterator[str]:
    found = pd.DataFrame(
        [
            (row.task, caution.code, caution.values["side"])
            for row in tasks.itertuples()
            for caution in row.cautions
            if caution.code in ("off_capacity", "recently_off_capacity")
        ],
        columns=["task", "code", "side"],
    )
    for (code, side), rows in found.drop_duplicates(["task", "side"]).groupby(["code", "side"]):
        subject = f"{side.capitalize()} people were" if code == "off_capacity" else f"Recently, {side} people were"
        yield f"{subject} selected than the capacity{_where(rows['task'], tasks['task'].nunique(), plural)}."


def _about_all(overall: pd.DataFrame, num_tasks: int, plural: str, criterion: str) -> Iterator[str]:
    if num_tasks == 1:
        return
    ranked = overall.sort_values("verdict", key=lambda verdicts: verdicts.map(WORST_FIRST.index), kind="stable")
    row: Any
    for row in ranked.head(3).itertuples():
        figures = _overall_figures(row, plural, criterion) if pd.notna(row.gap) else ""
        # Where the figures are within their bounds, it is a caution that stands in the way.
        blocking = [caution for caution in row.cautions if caution.blocks and not row.excess > 0]
        reason = f" {blocking[0]}" if blocking else ""
        yield f"All {num_tasks:,} {plural} together, by {row.attribute}: {row.verdict}.{figures}{reason}"


def _overall_figures(row: Any, plural: str, criterion: str) -> str:
    text = f" Within {plural}"
    if has_partial_gap([caution.code for caution in row.cautions], criterion):
        text += ", without the hidden groups"
    text += f", the gap is {row.gap:.3f} ({row.gap_low:.3f} to {row.gap_high:.3f})"
    if pd.notna(getattr(row, "impact_ratio", None)):
        text += f" and the impact ratio {row.impact_ratio:.2f}"
    if pd.notna(getattr(row, "adverse_ratio", None)):
        text += f". The ratio of adverse decisions is {row.adverse_ratio:.2f}"
    return text + "."


def _about_tasks(judged: Tables, worst: pd.DataFrame, plural: str, criterion: str) -> Iterator[str]:
    tasks = judged.tasks

    def where(rows: pd.DataFrame) -> str:
        return _where(rows["task"], len(worst), plural)

    failed = worst[worst["verdict"] == NOT_MET]
    if len(failed):
        task, attribute = failed.iloc[0][["task", "attribute"]]
        groups = judged.groups[(judged.groups["task"] == task) & (judged.groups["attribute"] == attribute)]
        at = f" at {quoted([task])}," if len(worst) > 1 else ""
        yield f"A bound is not met{where(failed)}."
        if "hidden_not_met" in failed.iloc[0]["caution_codes"]:
            yield f"The clearest case is{at} by {attribute}, in a figure that is hidden."
        else:
            yield f"The clearest case is{at} by {attribute}: {_clearest_case(groups, criterion)}."

    undecided = worst[(worst["verdict"] == UNDECIDED) & ~worst["caution_codes"].str.contains("recent_not_met")]
    if len(undecided):
        yield f"There is {UNDECIDED}{where(undecided)}, which is no sign of fairness."
        if suspects := undecided["task"].isin(tasks["task"][tasks["excess"] > 0]).sum():
            at = f"At {suspects:,} of those" if len(undecided) > 1 else "Even so,"
            yield f"{at} a measured figure is beyond a bound, though chance could explain it."
        blocking = [(row.task, caution) for row in tasks.itertuples() for caution in row.cautions if caution.blocks]
        open_tasks = set(undecided["task"])
        first = next(((task, caution) for task, caution in blocking if task in open_tasks), None)
        if first:
            task, caution = first
            yield f"Caution{_at(task, len(worst))}: {caution}"

    met = worst[worst["verdict"] == MET]
    if len(met):
        yield f"Every bound is met{where(met)}."
        if with_cautions := met["task"].isin(tasks["task"][tasks["cautions"].map(len) > 0]).sum():
            which = f"{with_cautions:,} of those" if len(met) > 1 else "That verdict"
            yield f"{which} should be read with the cautions, on the page or in the table of tasks."


def _clearest_case(groups: pd.DataFrame, criterion: str) -> str:
    """Name the two groups that are most surely apart. The extremes may be those of tiny groups."""

    def surest(rows: pd.DataFrame, figure: str) -> tuple[pd.Series, pd.Series]:
        return rows.loc[rows[f"{figure}_high"].idxmin()], rows.loc[rows[f"{figure}_low"].idxmax()]

    def name(row: pd.Series) -> str:
        return quoted([row["group"]])

    if "mean" in groups:
        low, high = surest(groups, "mean")
        return f"the mean is {as_amount(low['mean'])} for {name(low)}, and {as_amount(high['mean'])} for {name(high)}"
    if "class" in groups:
        by_class = groups.groupby("class", sort=False)
        chosen = (by_class["rate_low"].max() - by_class["rate_high"].min()).idxmax()
        low, high = surest(groups[groups["class"] == chosen], "rate")
        return f"{low['rate']:.1%} of {name(low)} were given {chosen!r}, and {high['rate']:.1%} of {name(high)}"
    among = {
        "selection_rate": "",
        "true_positive_rate": "among people with a positive label, ",
        "false_positive_rate": "among people with a negative label, ",
    }
    judged: dict[str, list[str]] = {
        PARITY: [],
        "equal_opportunity": ["true_positive_rate"],
        "equalized_odds": ["true_positive_rate", "false_positive_rate"],
    }
    apart = {figure: groups[f"{figure}_low"].max() - groups[f"{figure}_high"].min() for figure in judged[criterion]}
    figure = max((figure for figure in apart if apart[figure] > 0), key=apart.__getitem__, default="selection_rate")
    low, high = surest(groups, figure)
    return f"{among[figure]}{low[figure]:.1%} of {name(low)} were selected, and {high[figure]:.1%} of {name(high)}"
