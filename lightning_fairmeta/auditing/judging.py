"""From a tally to an audit's tables of groups and of tasks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.bounds import UNDECIDED
from lightning_fairmeta.auditing.tally import Tally
from lightning_fairmeta.errors import counted


class Attribute(Protocol):
    """A protected column or an intersection, with its number of groups at each task."""

    sizes: np.ndarray

    def tables(self, comparisons: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Give its rows of both tables, in an audit that makes this many comparisons."""


class Doubts(NamedTuple):
    """What the counts cannot show about a task. Where its rows are ``unfit`` as evidence, it is never *met*."""

    cautions: Sequence[str] = ()
    unfit: bool = False


def join_tables(
    tally: Tally, attributes: Sequence[Attribute], doubts: Mapping[int, Doubts]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give both tables. ``doubts`` are by the codes of the tally's tasks."""
    comparisons = sum(int((attribute.sizes > 1).sum()) for attribute in attributes)
    groups, tasks = (
        pd.concat(frames, ignore_index=True)
        for frames in zip(*(attribute.tables(comparisons) for attribute in attributes), strict=True)
    )
    lacking, of_rows = tally.undecided(), [doubts.get(task, Doubts()) for task in tasks["task"]]
    left_out = (f"Left out: {counted(rows, 'row')} without a decision." * bool(rows) for rows in lacking[tasks["task"]])
    said = zip(tasks["cautions"], left_out, of_rows, strict=True)
    tasks["cautions"] = [" ".join(filter(None, [own, rows, *more.cautions])) for own, rows, more in said]
    tasks.loc[(tasks["verdict"] == "met") & np.array([more.unfit for more in of_rows]), "verdict"] = UNDECIDED
    if not groups["labelled_rows"].any():
        groups, tasks = groups.loc[:, :"too_small"], tasks.loc[:, :"cautions"]
    ranks, names = tally.tasks.ranks(), pd.Index(tally.tasks.names)

    def named(table: pd.DataFrame) -> pd.DataFrame:
        table = table.iloc[ranks[table["task"]].argsort(kind="stable")].reset_index(drop=True)
        return table.assign(task=names[table["task"]])

    return named(groups), named(tasks)
