"""A table's tasks, each in its split."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import CodedColumn
from lightning_fairmeta.data.fitting import fit_schema
from lightning_fairmeta.data.problems import check_table
from lightning_fairmeta.data.sampling import episode_sizes, full_support
from lightning_fairmeta.data.splits import LEFT_OUT, HeldOut, check_training_tasks, is_mixed, split_tasks
from lightning_fairmeta.data.store import RowStore
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.errors import counted
from lightning_fairmeta.features.checking import RowCheck
from lightning_fairmeta.features.embedder import Embedder
from lightning_fairmeta.features.encoding import ReadColumn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.tables.kinds import Kind


class TaskSet:
    """Which tasks train, validate and test, and their rows as a model takes them.

    Attributes:
        splits: For each task of the table: "train", "val", "test" or "left out".
    """

    def __init__(
        self, table: TaskTable, val_tasks: HeldOut, test_tasks: HeldOut, min_rows: int, seed: int, check: bool
    ) -> None:
        self.table = table
        self.min_rows = min_rows
        self._check = check
        self.splits = split_tasks(table, val_tasks, test_tasks, min_rows, seed)
        self._store: RowStore | None = None

    def of(self, split: str) -> np.ndarray:
        """Return the codes of a split's tasks."""
        return np.flatnonzero(self.splits == split)

    def hashes(self, split: str) -> dict[str, Any]:
        """Return `TaskTable.hashes` of a split's tasks."""
        return self.table.hashes(self.of(split))

    def rows_to_learn_from(self, splits: Sequence[str]) -> np.ndarray:
        """Return the positions of some splits' rows, and refuse training tasks from which nothing can be learned."""
        check_training_tasks(self.table, self.splits)
        return np.flatnonzero(np.isin(self.splits, splits)[self.table.tasks])

    @cached_property
    def schema(self) -> Schema:
        """The schema, whose encoder has seen the training tasks alone."""
        return self.fit_schema(self.rows_to_learn_from(["train"]), self.table.kinds)

    def schema_for(self, embedder: Embedder | None) -> Schema:
        """Return `schema`, or that of the rows which an encoder makes of a data set's items."""
        if embedder is None:
            return self.schema
        return self.fit_schema(self.rows_to_learn_from(["train"]), {}, embedder=embedder)

    def fit_schema(
        self,
        rows: np.ndarray,
        kinds: Mapping[Any, Kind],
        scores: Sequence[ScoreColumn] = (),
        labels: LabelType | None = None,
        embedder: Embedder | None = None,
    ) -> Schema:
        """Check the table, unless that is turned off, and learn a schema from some of its rows."""
        if self._check:
            check_table(self.table, kinds, rows, scores)
        return fit_schema(self.table, rows, kinds, scores, labels, embedder)

    def store(self, schema: Schema | None = None) -> RowStore:
        """Return all rows, encoded by a fitted model's schema or else by `schema`."""
        schema = schema or self.schema
        if self._store is None or self._store.schema != schema:
            self._store = self.table.encode(schema)
        return self._store

    def check_rows(self, schema: Schema, split: str) -> None:
        """Refuse a split's rows that are plainly unlike those of a model that was fitted elsewhere."""
        table = self.table
        if not self._check or table.quiet or not schema.encoder or schema == vars(self).get("schema"):
            return
        rows = np.flatnonzero((self.splits == split)[table.tasks])
        read = [ReadColumn(cells.iloc[rows], values[rows]) for cells, values in table.features.read_by(schema.encoder)]
        row_check = RowCheck(schema)
        row_check.add(read, CodedColumn(table.tasks[rows], table.task_keys, table.task_names))
        row_check.refuse_faults()

    def full_support(self, shots: int, balance_classes: bool) -> int:
        """Return the support rows of a task that is not thin."""
        strata = self.table.strata(balance_classes)[1].shape[1]
        return full_support(shots, strata) * strata

    def describe(self, shots: int, balance_classes: bool) -> pd.DataFrame:
        """Return one row for each task, with the size of its support under these settings."""
        table = self.table
        splits = self.splits
        rows = table.counts.sum((1, 2))
        _, sizes = table.strata(balance_classes)
        support_by_stratum, query_by_stratum = episode_sizes(sizes, shots)
        support = support_by_stratum.sum(1)
        query = query_by_stratum.sum(1)
        full = self.full_support(shots, balance_classes)
        one_group = ~is_mixed(table.counts)
        notes = []
        for task, split in enumerate(splits):
            remarks = []
            if split == LEFT_OUT:
                remarks.append(f"left out: {counted(rows[task], 'row')}, fewer than min_rows={self.min_rows}")
            else:
                if support[task] < full or (split == "train" and query[task] < 2 * full):
                    others = counted(query[task], "query row") if split == "train" else "the others scored"
                    remarks.append(f"thin: used with {counted(support[task], 'support row')} and {others}")
                if one_group[task]:
                    remarks.append("one group only: it has no gap")
            if table.incomplete[task]:
                remarks.append(f"{counted(table.incomplete[task], 'more row')} without a label or a group")
            notes.append("; ".join(remarks))
        cells = {
            f"{label}, {name}": table.counts[:, code, group]
            for code, label in enumerate(table.labels.class_names)
            for group, name in enumerate(table.groups.names)
        }
        support = np.where(splits == LEFT_OUT, 0, support)
        head = {"task": table.task_names, "split": splits, "rows": rows, "support": support}
        return pd.DataFrame(head | cells | {"note": notes})
