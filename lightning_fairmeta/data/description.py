"""What became of each task."""

import numpy as np
import pandas as pd

from lightning_fairmeta.data.sampling import episode_sizes
from lightning_fairmeta.data.splits import LEFT_OUT, is_mixed
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.errors import warn


def describe_tasks(table: TaskTable, splits: np.ndarray, strata: np.ndarray, shots: int, min_rows: int) -> pd.DataFrame:
    """Give one row for each task. ``strata`` holds the sizes of the ranges that its episodes draw from."""
    rows = table.counts.sum((1, 2))
    support, query = (part.sum(1) for part in episode_sizes(strata, shots))
    one_group = ~is_mixed(table.counts)
    notes = []
    for task, split in enumerate(splits):
        remarks = []
        if split == LEFT_OUT:
            remarks.append(f"left out: {rows[task]} rows, fewer than min_rows={min_rows}")
        else:
            if support[task] < 2 * shots or (split == "train" and query[task] < 4 * shots):
                others = f"{query[task]} query rows" if split == "train" else "the others scored"
                remarks.append(f"thin: used with {support[task]} support rows and {others}")
            if one_group[task]:
                remarks.append("one group only: it has no gap")
        if table.incomplete[task]:
            remarks.append(f"{table.incomplete[task]} more rows lack a label or a group")
        notes.append("; ".join(remarks))
    cells = {
        f"{label}, {name}": table.counts[:, code, group]
        for code, label in enumerate(("negative", "positive"))
        for group, name in enumerate(table.groups.names)
    }
    support = np.where(splits == LEFT_OUT, 0, support)
    head = {"task": table.task_names, "split": splits, "rows": rows, "support": support}
    return pd.DataFrame(head | cells | {"note": notes})


def warn_thin_tasks(tasks: pd.DataFrame, shots: int, min_rows: int) -> None:
    """Name the tasks that cannot fill a support, and say what is done with them."""

    def named(some: pd.DataFrame) -> str:
        shown = [f"{task!r} ({rows} rows)" for task, rows in zip(some["task"][:5], some["rows"], strict=False)]
        return ", ".join(shown) + (f" and {len(some) - 5:,} more" if len(some) > 5 else "")

    left_out = tasks["split"] == LEFT_OUT
    thin = ~left_out & (tasks["support"] < 2 * shots)
    remarks = []
    if thin.any():
        remarks.append(
            f"Too thin for {2 * shots} support rows, and so used with smaller episodes: {named(tasks[thin])}."
        )
    if left_out.any():
        remarks.append(f"Left out, with fewer than min_rows={min_rows} rows: {named(tasks[left_out])}.")
    if remarks:
        warn(" ".join([*remarks, "describe() and fairmeta inspect list every task."]))
