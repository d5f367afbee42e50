"""How a table was read, in plain values."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import MISSING, NO_TASK, UNKNOWN_GROUP, code_column, sampled
from lightning_fairmeta.core.gaps import gap
from lightning_fairmeta.data.fitting import fit_schema
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.data.problems import problems_of
from lightning_fairmeta.data.splits import LEFT_OUT, ROWS_TO_JUDGE, can_be_judged
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.errors import FairMetaWarning, InputError, quoted, warn
from lightning_fairmeta.features.copies import NEAR_PROXY, separation
from lightning_fairmeta.tables.kinds import Kind
from lightning_fairmeta.tables.spellings import lookalikes

_EXAMPLES = 3


def inspect_table(data: EpisodicDataModule) -> dict[str, Any]:
    """Read a new DataModule's table as training would, and return its file, columns, groups, tasks and warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FairMetaWarning)
        table = data.task_table
        data.setup("test")
        kinds = {name: kind for name, kind in table.kinds.items() if _is_within_limit(table, name)}
        rows = data.task_set.rows_to_learn_from(["train"])
        schema = fit_schema(table, rows, kinds)
        for problem in problems_of(table, kinds, rows):
            warn(f"Training will refuse this table. {problem}" if data.check else problem)
    remarks = [str(warning.message) for warning in caught if issubclass(warning.category, FairMetaWarning)]
    remarks += _about_features(table, kinds)
    tasks = data.describe()
    labels = schema.label_type
    is_used = tasks["split"] != LEFT_OUT
    unjudged = ~can_be_judged(table.counts) & is_used
    if unjudged.any():
        remarks.append(
            f"Too thin to show a gap, with under {ROWS_TO_JUDGE} rows or one group: "
            f"{quoted(tasks['task'][unjudged])}. They are the last to be held out."
        )
    targets = labels.from_users(table.targets)
    codes = table.groups.codes
    num_tasks, _, num_groups = table.counts.shape
    of_tasks = labels.sum_decisions(targets, targets, (table.tasks, codes), (num_tasks, num_groups)).compared()
    overall = labels.sum_decisions(targets, targets, (codes,), (num_groups,)).compared()
    tasks.insert(len(tasks.columns) - 1, "label_gap", gap(of_tasks.means, skip_lacking=True))
    groups = zip(table.groups.names, overall.rows[0].astype(int).tolist(), overall.means.T.tolist(), strict=True)
    return {
        "file": table.notation.shown(),
        "rows": {"read": table.rows_read, "used": int(tasks["rows"][is_used].sum())},
        "labels": labels.describe(),
        "columns": [_column(table, name) for name in table.frame.columns],
        "groups": [{"group": name, "rows": rows} | labels.name_means(means) for name, rows, means in groups],
        "label_gap": float(gap(overall.means)),
        "tasks": tasks.astype(object).where(tasks.notna(), None).to_dict("records"),
        "warnings": list(dict.fromkeys(remarks)),
    }


def _about_features(table: TaskTable, kinds: dict[Any, Kind]) -> Iterator[str]:
    """Name the features that spell a category in two ways, or that alone nearly tell a protected group."""
    sample = sampled(len(table.frame))
    for name, kind in kinds.items():
        if kind == "category":
            yield from lookalikes(code_column(table.frame[name].iloc[sample]), [name])
        values = table.features.values(name, kind, sample)
        for protected, groups in table.protected.items():
            score = separation(values, kind != "category", groups.codes[sample])
            if score > NEAR_PROXY:
                yield (
                    f"Column {name!r} is a near proxy of {protected!r}: alone it tells a group from the others with a "
                    f"score of {score:.2f}, where chance has 0 and a copy 1. If decisions must not rest on the group, "
                    "leave it out with drop=."
                )


def _is_within_limit(table: TaskTable, name: Any) -> bool:
    try:
        table.features.check_categories({name: table.kinds[name]})
    except InputError as error:
        warn(f"Training will refuse this table. {error}")
        return False
    return True


def _column(table: TaskTable, name: Any) -> dict[str, Any]:
    """Describe a column over the rows that have a task, a label and a group."""
    roles = table.roles
    taken = {"task": roles.task, "target": [roles.target], "sensitive": roles.sensitive, "dropped": roles.drop}
    taken["identifier"] = table.features.identifiers
    role = next((role for role, names in taken.items() if name in names), "feature")
    head = {"name": str(name), "role": role}
    if role in ("dropped", "identifier"):
        return head | {"kind": None, "missing": None, "distinct": None, "values": ""}
    kind = table.kinds.get(name, "number" if role == "target" and table.labels.is_amount else "category")
    if kind == "category":
        coded = code_column(table.frame[name], {"task": NO_TASK, "sensitive": UNKNOWN_GROUP}.get(role, MISSING))
        sizes = np.bincount(coded.codes[coded.codes >= 0], minlength=len(coded.keys))
        values = quoted([coded.names[code] for code in np.argsort(-sizes, kind="stable")], _EXAMPLES)
        return head | {"kind": kind, "missing": int((coded.codes < 0).sum()), "distinct": len(sizes), "values": values}
    all_rows = np.arange(len(table.frame))
    numbers = pd.Series(table.targets if role == "target" else table.features.values(name, kind, all_rows))
    column = table.features.typed({name: kind})[name][numbers.notna()]
    if kind == "number":
        form = ".10g"
    else:
        are_times_of_day = numbers.dropna().between(0, 1, "left").all()
        form = "%H:%M:%S" if are_times_of_day else "%Y-%m-%d"
    values = f"{column.min():{form}} to {column.max():{form}}" if numbers.notna().any() else ""
    return head | {"kind": kind, "missing": int(numbers.isna().sum()), "distinct": numbers.nunique(), "values": values}
