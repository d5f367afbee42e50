"""How a table was read, in plain values."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.data.splits import LEFT_OUT, ROWS_TO_JUDGE, can_be_judged
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.errors import FairMetaWarning, InputError, quoted, warn
from lightning_fairmeta.tables.checks import proxies
from lightning_fairmeta.tables.kinds import as_numbers
from lightning_fairmeta.tables.labels import Labels
from lightning_fairmeta.tables.values import MISSING, NO_TASK, code_column

_EXAMPLES = 3


def inspect_table(data: EpisodicDataModule) -> dict[str, Any]:
    """Read a new DataModule's table as training would, and give its file, columns, groups, tasks and warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FairMetaWarning)
        table = data.task_table
        data.setup("test")
        kinds = {name: kind for name, kind in table.kinds.items() if _is_within_limit(table, name)}
        schema = table.fit_schema(data.task_set.rows_to_learn_from(["train"]), kinds)
        table.compact(schema.encoder)  # type: ignore[arg-type]
    remarks = [str(one.message) for one in caught if issubclass(one.category, FairMetaWarning)]
    protected = {name: code_column(table.frame[name], ()) for name in table.roles.sensitive}
    remarks += proxies(table.features(kinds), kinds, protected)
    tasks, labels, sizes = data.describe(), schema.target, table.counts.sum(1)
    if (unjudged := ~can_be_judged(table.counts) & (tasks["split"] != LEFT_OUT)).any():
        remarks.append(
            f"Too thin to show a gap, with under {ROWS_TO_JUDGE} rows or one group: "
            f"{quoted(tasks['task'][unjudged])}. They are the last to be held out."
        )
    sums = _outcome_sums(table, labels)
    tasks.insert(len(tasks.columns) - 1, "label_gap", _label_gap(sizes, sums))
    groups = zip(table.groups.names, sizes.sum(0).tolist(), (sums.sum(0) / sizes.sum(0)).T.tolist(), strict=True)
    return {
        "file": table.notation.shown(),
        "rows": {"read": table.rows_read, "used": int(tasks["rows"][tasks["split"] != LEFT_OUT].sum())},
        "labels": labels.describe(),
        "columns": [_column(table, name) for name in table.frame.columns],
        "groups": [{"group": name, "rows": rows} | labels.name_means(means) for name, rows, means in groups],
        "label_gap": float(_label_gap(sizes.sum(0), sums.sum(0))),
        "tasks": tasks.astype(object).where(tasks.notna(), None).to_dict("records"),
        "warnings": list(dict.fromkeys(remarks)),
    }


def _is_within_limit(table: TaskTable, name: Any) -> bool:
    try:
        table.check_categories({name: table.kinds[name]})
    except InputError as error:
        warn(f"Training will refuse this table. {error}")
        return False
    return True


def _outcome_sums(table: TaskTable, labels: Labels) -> np.ndarray:
    """Add up the labels' `LabelType.outcomes` by (task, outcome, group)."""
    tasks, _, groups = table.counts.shape
    outcomes = labels.label_type.outcomes(torch.tensor(labels.from_users(table.targets))).numpy()
    sums = [np.bincount(table.tasks * groups + table.groups.codes, own, tasks * groups) for own in outcomes.T]
    return np.reshape(sums, (-1, tasks, groups)).swapaxes(0, 1)


def _label_gap(sizes: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Give the parity gap of the labels themselves; NaN without two groups."""
    means, present = sums / np.maximum(sizes, 1)[..., None, :], (sizes > 0)[..., None, :]
    spread = np.where(present, means, -np.inf).max(-1) - np.where(present, means, np.inf).min(-1)
    return np.where((sizes > 0).sum(-1) >= 2, spread.max(-1), np.nan)


def _column(table: TaskTable, name: Any) -> dict[str, Any]:
    """Describe a column over the rows that have a task, a label and a group."""
    roles = table.roles
    taken = {"task": roles.task, "target": [roles.target], "sensitive": roles.sensitive, "dropped": roles.drop}
    role = next((role for role, names in taken.items() if name in names), "feature")
    head = {"name": str(name), "role": role}
    if role == "dropped":
        return head | {"kind": None, "missing": None, "distinct": None, "values": ""}
    kind = table.kinds.get(name, "number" if role == "target" and table.labels.is_amount else "category")
    if kind == "category":
        coded = code_column(table.frame[name], NO_TASK if role == "task" else MISSING)
        sizes = np.bincount(coded.codes[coded.codes >= 0], minlength=len(coded.keys))
        values = quoted([coded.names[code] for code in np.argsort(-sizes, kind="stable")], _EXAMPLES)
        return head | {"kind": kind, "missing": int((coded.codes < 0).sum()), "distinct": len(sizes), "values": values}
    column = table.features({name: kind})[name]
    numbers = pd.Series(as_numbers(column, kind))
    form = ".10g" if kind == "number" else "%H:%M:%S" if numbers.dropna().between(0, 1, "left").all() else "%Y-%m-%d"
    values = f"{column.min():{form}} to {column.max():{form}}" if numbers.notna().any() else ""
    return head | {"kind": kind, "missing": int(numbers.isna().sum()), "distinct": numbers.nunique(), "values": values}
