"""An audit's finding, in words."""

from collections.abc import Iterator
from typing import Any, Protocol

import pandas as pd

from lightning_fairmeta.auditing.figures import Tables
from lightning_fairmeta.auditing.redaction import has_partial_gap
from lightning_fairmeta.core.judge import MET, NOT_MET, UNDECIDED, WORST_FIRST
from lightning_fairmeta.core.sums import PARITY
from lightning_fairmeta.errors import as_amount, quoted


class Naming(Protocol):
    """What one task is called, and several."""

    @property
    def noun(self) -> str: ...

    @property
    def plural(self) -> str: ...


def word_finding(
    judged: Tables, worst: pd.DataFrame, naming: Naming, criterion: str, drift: pd.DataFrame, adapt_again: list[Any]
) -> list[str]:
    """Return the sentences: first on all tasks together, then on single ones, and then on drift."""
    sentences = [
        *_about_all(judged.overall, len(worst), naming, criterion),
        *_about_tasks(judged, worst, naming, criterion),
    ]
    hidden = [caution for found in judged.tasks["cautions"] for caution in found if caution.code == "hidden_groups"]
    if hidden:
        sentences.append(
            f"No figure of fewer than {hidden[0].values['least']} people is shown, though everybody counts in the "
            "verdicts."
        )
    if len(drift):
        moved = drift.groupby("task", sort=False)["column"].agg(lambda columns: quoted(columns, 3))
        listed = "; ".join(f"{quoted([task])} in {columns}" for task, columns in moved.head(5).items())
        more = f"; and {len(moved) - 5:,} more" if len(moved) > 5 else ""
        sentences.append(f"Rows have changed since their model adapted: {listed}{more}. Check those columns first.")
    if adapt_again:
        sentences.append(f"Adapt again: {quoted(adapt_again)}.")
    return sentences


def _about_all(overall: pd.DataFrame, num_tasks: int, naming: Naming, criterion: str) -> Iterator[str]:
    if num_tasks == 1:
        return
    ranked = overall.sort_values("verdict", key=lambda verdicts: verdicts.map(WORST_FIRST.index), kind="stable")
    row: Any
    for row in ranked.head(3).itertuples():
        figures = ""
        if pd.notna(row.gap):
            is_partial = has_partial_gap([caution.code for caution in row.cautions], criterion)
            figures = f" Within {naming.plural}{', without the hidden groups' if is_partial else ''}, the gap is"
            figures += f" {row.gap:.3f} ({row.gap_low:.3f} to {row.gap_high:.3f})"
            ratio = getattr(row, "impact_ratio", None)
            figures += f" and the impact ratio {ratio:.2f}." if pd.notna(ratio) else "."
            adverse_ratio = getattr(row, "adverse_ratio", None)
            figures += f" The ratio of adverse decisions is {adverse_ratio:.2f}." if pd.notna(adverse_ratio) else ""
        # Where the figures are within their bounds, it is a caution that stands in the way.
        blocking = [caution for caution in row.cautions if caution.blocks and not row.excess > 0]
        reason = f" {blocking[0]}" if blocking else ""
        yield f"All {num_tasks:,} {naming.plural} together, by {row.attribute}: {row.verdict}.{figures}{reason}"


def _about_tasks(judged: Tables, worst: pd.DataFrame, naming: Naming, criterion: str) -> Iterator[str]:
    tasks = judged.tasks

    def where(rows: pd.DataFrame) -> str:
        if len(worst) == 1:
            return ""
        return f" at {len(rows):,} of {len(worst):,} {naming.plural} ({quoted(rows['task'], 5)})"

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

    undecided = worst[worst["verdict"] == UNDECIDED]
    if len(undecided):
        yield f"There is {UNDECIDED}{where(undecided)}, which is no sign of fairness."
        if suspects := undecided["task"].isin(tasks["task"][tasks["excess"] > 0]).sum():
            at = f"At {suspects:,} of those" if len(undecided) > 1 else "Even so,"
            yield f"{at} a measured figure is beyond a bound, though chance could explain it."
        blocking = [(row.task, caution) for row in tasks.itertuples() for caution in row.cautions if caution.blocks]
        first = next((pair for pair in blocking if pair[0] in set(undecided["task"])), None)
        if first:
            at = f" at {quoted([first[0]])}" if len(worst) > 1 else ""
            yield f"Caution{at}: {first[1]}"

    met = worst[worst["verdict"] == MET]
    if len(met):
        yield f"Every bound is met{where(met)}."
        if doubted := met["task"].isin(tasks["task"][tasks["cautions"].map(len) > 0]).sum():
            which = f"{doubted:,} of those" if len(met) > 1 else "That verdict"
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
