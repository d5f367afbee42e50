"""From a period's rows to its entries in the record, and from the record to what steering answers for."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.periods import in_order
from lightning_fairmeta.core.codebook import places_by_code
from lightning_fairmeta.core.sums import GroupSums, divide
from lightning_fairmeta.correction.steering import Past
from lightning_fairmeta.features.hashing import mixed, row_hashes
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.period_rows import PeriodRows, recorded_as_model_groups
from lightning_fairmeta.serving.record import ENTRY, Record

# Rows that change so often from one to the next do not recur by chance, and their digest tells nothing of one person.
_CHANGES_FOR_A_DIGEST = 30
_DIGEST_BITS = 40


def record_of(model: Model, period: str, rows: PeriodRows, decisions: np.ndarray, earlier: Record) -> Record:
    """Count one period's decisions, which are given as targets."""
    forecasters = [model.task_for(key).forecaster for key in rows.tasks.keys]
    entries = {
        "period": period,
        "task": rows.tasks.keys,
        "name": rows.tasks.names,
        "version": model.version,
        "capacity": [forecaster and forecaster.aim.capacity for forecaster in forecasters],
        "digest": _digests(rows, earlier.without_period(period)),
    }
    cells = _count_cells(rows, decisions, model.schema.label_type).assign(period=period)
    return Record(pd.DataFrame(entries, dtype=object).astype({"capacity": float}), cells.astype({"period": object}))


def _count_cells(rows: PeriodRows, decisions: np.ndarray, label_type: LabelType) -> pd.DataFrame:
    tasks = pd.Categorical.from_codes(rows.tasks.codes, pd.Index(rows.tasks.keys, dtype=object))
    table = pd.DataFrame({"task": tasks, "group": rows.recorded_groups, "decision": decisions})
    if label_type.is_amount:
        cells = _sums_of_numbers(table.assign(decision=label_type.to_users(decisions)))
    else:
        sizes = table.groupby(["task", "group", "decision"], dropna=False, observed=True).size()
        cells = sizes.reset_index(name="rows").assign(variance=0.0, lowest=0.0, highest=0.0)
    return cells.astype({"task": object, "group": object})


def _sums_of_numbers(table: pd.DataFrame) -> pd.DataFrame:
    by_cell = table.groupby(["task", "group", table["decision"].isna().rename("is_empty")], observed=True)["decision"]
    cells = by_cell.agg(decision="mean", rows="size").assign(variance=by_cell.var(ddof=0).fillna(0))
    extremes = table.groupby("task", observed=True)["decision"].agg(lowest="min", highest="max")
    return cells.reset_index().drop(columns="is_empty").join(extremes, on="task")


def _digests(rows: PeriodRows, earlier: Record) -> list[str]:
    """Return each task's number of rows and a checksum of their features in order, or those of an earlier period.

    The latter stand where the rows begin with that period's, as a stale export does, or a log that has grown.
    """
    if rows.routed is None:
        return [""] * len(rows.tasks.keys)
    known = earlier.entries[earlier.entries["digest"] != ""].drop_duplicates("task", keep="last")
    last_digests = dict(zip(known["task"], known["digest"], strict=True))
    hashes = row_hashes(rows.routed.rows.features)
    digests = []
    for key, places in zip(rows.tasks.keys, places_by_code(rows.tasks.codes, len(rows.tasks.keys))[1:], strict=True):
        own = hashes[places]
        last = last_digests.get(key)
        is_repeated = last and _digest(own[: int(last.partition("-")[0])]) == last
        digests.append(last if last and is_repeated else _digest(own))
    return digests


def _digest(hashes: np.ndarray) -> str:
    if np.count_nonzero(hashes[1:] != hashes[:-1]) < _CHANGES_FOR_A_DIGEST:
        return ""
    checksum = int(mixed(hashes + np.arange(len(hashes), dtype=np.uint64)).sum())
    return f"{len(hashes)}-{checksum % 2**_DIGEST_BITS:x}"


def sums_of(
    schema: Schema, decisions: np.ndarray, tasks: np.ndarray, groups: np.ndarray, count: int, rows: np.ndarray | None
) -> GroupSums:
    """Add up decisions by task and group, with those of no known group last. A task of -1 or no decision is left out.

    Args:
        count: The number of tasks.
        rows: How many rows each decision stands for.
    """
    kept = (tasks >= 0) & ~np.isnan(decisions)
    shape = (count, schema.num_groups + 1)
    index = (tasks[kept], groups[kept] % shape[1])
    return schema.label_type.sum_decisions(decisions[kept], None, index, shape, None if rows is None else rows[kept])


def past_of(schema: Schema, record: Record, keys: Sequence[str], window: int | None) -> Past:
    """Sum up some tasks' recorded decisions: all, or those that will share a window with the next period's."""
    cells = record.cells.dropna(subset="decision")
    if window is not None:
        periods = in_order(record.entries["period"].unique().tolist())
        cells = cells[cells["period"].isin(periods[::-1][: window - 1])]
    tasks = pd.Index(keys, dtype=object).get_indexer(cells["task"])
    decisions = schema.label_type.from_users(cells["decision"].to_numpy())
    groups = recorded_as_model_groups(schema, cells["group"])
    sums = sums_of(schema, decisions, tasks, groups, len(keys), cells["rows"].to_numpy())

    of_entries = cells.assign(selected=cells["rows"] * cells["decision"]).groupby(ENTRY)[["rows", "selected"]].sum()
    entries = record.entries.join(of_entries, on=ENTRY)
    entries["surplus"] = entries["selected"] - entries["capacity"] * entries["rows"]
    entries["squares"] = entries["rows"] ** 2
    totals = entries.groupby("task")[["surplus", "squares", "rows"]].sum().reindex(keys, fill_value=0)
    period_rows = np.nan_to_num(divide(totals["squares"].to_numpy(), totals["rows"].to_numpy()))
    return Past(sums, totals["surplus"].to_numpy(), period_rows, window)
