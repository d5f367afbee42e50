"""Keeps the figures of a few people out of tables of tasks."""

from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.request import MIN_CELL
from lightning_fairmeta.core.sums import GAP_NAMES, PARITY
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.methods.figures import WORKING_COLUMNS

_OF_ONE_LABEL = ["opportunity_gap", "odds_gap", "balanced_accuracy"]


def tasks_with_few(data: EpisodicDataModule, by_label: bool, min_cell: int = MIN_CELL) -> list[Any]:
    """Name the tasks at which a group has some rows but under ``min_cell``, in all or with one label."""
    table = data.task_table
    counts = table.counts if by_label else table.counts.sum(1, keepdims=True)
    has_few = ((counts > 0) & (counts < min_cell)).any((1, 2))
    return [table.task_names[task] for task in np.flatnonzero(has_few)]


def hide_small_tasks(tasks: pd.DataFrame, data: Any, criterion: str, min_cell: int = MIN_CELL) -> pd.DataFrame:
    """Empty the figures, in a table by task, that would tell of a small group.

    Of a user's own loader, only the groups that were too small to be scored are known.
    """
    shown = tasks.copy()
    figures = [name for name in tasks.select_dtypes("float") if not name.startswith("groups_without")]
    if isinstance(data, EpisodicDataModule):
        shown.loc[tasks.index.isin(tasks_with_few(data, False, min_cell)), figures] = np.nan
        # The working columns hold the square of the criterion's gap.
        revealing = _OF_ONE_LABEL if criterion == PARITY else _OF_ONE_LABEL + WORKING_COLUMNS
        of_one_label = tasks.columns.intersection(revealing)
        shown.loc[tasks.index.isin(tasks_with_few(data, True, min_cell)), of_one_label] = np.nan
    elif min_cell > 1:
        shown.loc[tasks["small_groups"] != "", figures] = np.nan
    return shown


def hide_small_worst_tasks(results: pd.DataFrame, data: EpisodicDataModule, criterion: str) -> pd.DataFrame:
    """Empty the worst task's gap, in the results of a comparison, where it would tell of a small group."""
    column = f"worst_{GAP_NAMES[criterion]}"
    is_hidden = results["worst_task"].isin(tasks_with_few(data, by_label=criterion != PARITY))
    return results.assign(**{column: results[column].mask(is_hidden)})
