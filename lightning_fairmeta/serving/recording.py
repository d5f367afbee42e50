"""From a period's rows to its entries in the record, and from the record to what steering answers for."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.periods import in_order
from lightning_fairmeta.core.codebook import places_by_code
from lightning_fairmeta.core.sums import GroupSums, divide
from lightning_fairmeta.correction.steering import Past
from lightning_fairmeta.features.hashing import row_hashes
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.labels.numbers import robust_spread
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.period_rows import PeriodRows, recorded_as_model_groups
from lightning_fairmeta.serving.record import COPIES, ENTRY, Record

# So many rows of so many kinds do not recur by chance, and their digest tells nothing of one person.
_ROWS_FOR_A_DIGEST = 30
_KINDS_FOR_A_DIGEST = 10
_DIGEST_BITS = 40


def record_of(model: Model, period: str, rows: PeriodRows, decisions: np.ndarray, earlier: Record) -> Record:
    """Count one period's decisions, which are given as targets."""
    label_type = model.schema.label_type
    decided = decisions[~np.isnan(decisions)]
    robust_share = 1.0
    if label_type.is_amount and len(decided) and decided.std():
        robust_share = robust_spread(decided, np.ones(len(decided))) / decided.std()
    versions, capacities = zip(*_rules_in_force(model, period, rows, earlier), strict=True)
    entries = {
        "period": period,
        "task": rows.tasks.keys,
        "name": rows.tasks.names,
        "version": versions,
        "digest": _digests(rows, ~np.isnan(decisions), earlier.without_period(period)),
        "capacity": capacities,
        "robust_share": robust_share,
    }
    cells = _count_cells(rows, decisions, label_type).assign(period=period).astype({"period": object})
    return Record(pd.DataFrame(entries, dtype=object).astype({"capacity": float, "robust_share": float}), cells)


def _from_period_on(period: str, record: Record) -> list[str]:
    """Return a period and the recorded ones that come after it."""
    periods = in_order(list(dict.fromkeys([*record.entries["period"].unique(), period])))
    return periods[periods.index(period) :]


def _rules_in_force(model: Model, period: str, rows: PeriodRows, earlier: Record) -> Iterator[tuple[str, float | None]]:
    """Yield each task's version and capacity in a period.

    Decisions that come late, or replace others, were made by the rules of the task's first entry from then on.
    """
    later = [] if rows.decisions is None else _from_period_on(period, earlier)
    places = pd.Index(later, dtype=object).get_indexer(earlier.entries["period"])
    following = earlier.entries.assign(place=places)[places >= 0].sort_values("place").drop_duplicates("task")
    known: dict[Any, tuple[Any, Any]]
    known = {entry.task: (entry.version, entry.capacity) for entry in following.itertuples()}
    for key in rows.tasks.keys:
        task = model.task_for(key)
        has_changed_since = task.steering.get("until") in later
        capacity_then = task.steering["earlier_capacity"] if has_changed_since else task.capacity
        version, capacity = known.get(key, (model.version, capacity_then))
        yield rows.versions.get(key) or version, capacity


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


def _digests(rows: PeriodRows, is_decided: np.ndarray, earlier: Record) -> list[str]:
    """Return the digest of each task's decided rows."""
    if rows.routed is None:
        hashes = pd.util.hash_pandas_object(rows.cells, index=False).to_numpy()
    else:
        hashes = row_hashes(rows.routed.rows.features)
    known = earlier.entries[~earlier.entries["digest"].isin(["", COPIES])].drop_duplicates("task", keep="last")
    last_digests = dict(zip(known["task"], known["digest"], strict=True))
    codes = np.where(is_decided, rows.tasks.codes, -1)
    digests = []
    for key, places in zip(rows.tasks.keys, places_by_code(codes, len(rows.tasks.keys))[1:], strict=True):
        digests.append(_digest(hashes[places], last_digests.get(key)))
    return digests


def _digest(hashes: np.ndarray, last: str | None) -> str:
    """Return the number of some rows and their checksum, or nothing where they are too few.

    Rows that begin with those of the ``last`` digest, as a log does that has grown, get that one.
    """
    if last is not None:
        last_rows = int(last.partition("-")[0])
        if _checksum(hashes[:last_rows]) == last:
            return last
    _, counts = np.unique(hashes, return_counts=True)
    if len(hashes) < _ROWS_FOR_A_DIGEST or len(counts) < _KINDS_FOR_A_DIGEST:
        return ""
    # By chance, even 30 kinds of rows all have an even number only once in a billion tables.
    if len(counts) >= _ROWS_FOR_A_DIGEST and np.gcd.reduce(counts) > 1:
        return COPIES
    return _checksum(hashes)


def _checksum(hashes: np.ndarray) -> str:
    return f"{len(hashes)}-{int(hashes.sum()) % 2**_DIGEST_BITS:x}"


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
    index = (tasks[kept], np.where(groups < 0, schema.num_groups, groups)[kept])
    return schema.label_type.sum_decisions(decisions[kept], None, index, shape, None if rows is None else rows[kept])


def past_of(schema: Schema, record: Record, keys: Sequence[str], window: int | None) -> Past:
    """Sum up some tasks' recorded decisions: all, or those that will share a window with the next period's."""
    cells = record.cells.dropna(subset="decision")
    if window is not None:
        places = pd.Series(pd.Index(record.periods).get_indexer(cells["period"]), cells.index)
        ages = places.groupby(cells["task"]).rank(method="dense", ascending=False)
        cells = cells[ages < window]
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
