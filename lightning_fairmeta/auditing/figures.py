"""The columns of an audit's tables."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.batches import TaskBatch
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.intervals import Estimate, mean_limits
from lightning_fairmeta.core.judge import ROWS_TO_JUDGE, Comparison
from lightning_fairmeta.core.sums import GAP_NAMES, GroupMeans
from lightning_fairmeta.labels import LabelType


class Tables(NamedTuple):
    """An audit's tables with all their columns. Each cell of ``cautions`` is a list of `Caution`.

    Only an audit over time has rows in ``periods``.
    """

    groups: pd.DataFrame
    tasks: pd.DataFrame
    overall: pd.DataFrame
    periods: pd.DataFrame


def judged_figures(comparison: Comparison, label_type: LabelType) -> dict[str, np.ndarray]:
    """Return the figures that a bound can apply to, with their limits."""
    columns = comparison.gap.columns("gap")
    for name, ratio in zip(("impact_ratio", "adverse_ratio"), comparison.ratios, strict=False):
        columns |= ratio.columns(name)
    if not label_type.is_amount and not label_type.has_favourable:
        columns |= comparison.distance.columns("distribution_gap")
    return columns


def task_columns(
    batch: TaskBatch, comparison: Comparison, compared: Callable[[str], GroupMeans], cautions: list[list[Caution]]
) -> dict[str, Any]:
    """Judge a batch, and return its columns of the table of tasks. Those that need labels come last.

    Args:
        compared: From a criterion to its means, in the shape that ``comparison`` has.
    """
    label_type = batch.label_type
    bounds = comparison.bounds
    rows = batch.sums.sizes.sum(1)
    blocked = np.array([any(caution.blocks for caution in found) for found in cautions])
    columns = {"rows": rows.astype(int)} | judged_figures(comparison, label_type)
    if label_type.is_amount:
        columns["distribution_gap"] = batch.threshold_gaps
    columns["verdict"] = comparison.verdicts(blocked)
    columns["rows_needed"] = comparison.rows_needed(rows, blocked)
    columns["excess"] = comparison.excess
    columns["cautions"] = pd.Series(cautions, dtype=object).to_numpy()

    columns["labelled_rows"] = batch.sums.counts[..., :-1].sum((1, 2)).astype(int)
    columns |= batch.performance(by_group=False)
    if label_type.has_favourable:
        for criterion in label_type.criteria:
            other = comparison if criterion == bounds.criterion else replace(comparison, compared=compared(criterion))
            columns |= other.gap.columns(GAP_NAMES[criterion])
    return columns


def insert_columns(tasks: pd.DataFrame, columns: Mapping[str, Any]) -> None:
    """Add columns to a table of tasks, before its cautions and all that needs labels."""
    for name, column in columns.items():
        tasks.insert(list(tasks.columns).index("cautions"), name, column)


def group_table(batch: TaskBatch, comparison: Comparison, names: np.ndarray) -> pd.DataFrame:
    """Return a row for each task and group, and for each class if there are several, under the group's code.

    The columns that need labels come last.
    """
    label_type = batch.label_type
    tail = (1 - comparison.bounds.confidence) / 2
    sums = batch.sums
    means = mean_limits(batch.parity, tail)

    # Each column is (tasks, groups), or (tasks, classes, groups).
    columns: dict[str, Any] = {"task": batch.tasks[:, None], "group": np.append(names, np.array([None]))[batch.groups]}
    if label_type.has_favourable:
        columns |= {"rows": sums.sizes.astype(int), "selected": sums.sums.sum((2, 3)).astype(int)}
        columns |= means.columns("selection_rate")
    elif label_type.is_amount:
        columns["rows"] = sums.sizes.astype(int)
        columns |= Estimate(*map(label_type.to_users, means)).columns("mean")
    else:
        columns["class"] = np.array(label_type.class_names, dtype=object)[None, :, None]
        columns["rows"] = sums.sizes.astype(int)
        columns |= means.columns("rate")
    if comparison.amounts is not None:
        columns |= comparison.group_ratios.columns("impact_ratio")
    columns["too_small"] = sums.sizes < ROWS_TO_JUDGE

    columns["labelled_rows"] = sums.counts[..., :-1].sum(2).astype(int)
    measure = label_type.measures[0]
    columns[measure] = batch.performance(by_group=True)[measure]
    if label_type.has_favourable:
        by_label = batch.compared("equalized_odds")
        selected = sums.sums[..., 0].astype(int)
        others = sums.counts.astype(int) - selected
        columns |= mean_limits(by_label[:, 1], tail).columns("true_positive_rate")
        columns |= mean_limits(by_label[:, 0], tail).columns("false_positive_rate")
        columns |= {"true_negatives": others[..., 0], "false_positives": selected[..., 0]}
        columns |= {"false_negatives": others[..., 1], "true_positives": selected[..., 1]}

    def flat(column: np.ndarray) -> np.ndarray:
        spread_out = np.broadcast_to(column if column.ndim == 3 else column[:, None], means.value.shape)
        return spread_out.swapaxes(1, 2).ravel()

    codes = flat(batch.groups)
    return pd.DataFrame({name: flat(column) for name, column in columns.items()}, codes)[codes >= 0]
