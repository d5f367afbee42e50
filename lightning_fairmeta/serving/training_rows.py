"""Adapting on rows that the estimator was trained on.

A forest gives those rows nearly their own labels as scores, and no later row such a score. A rule that is made from
them would not hold, and its forecast would flatter. So they get their held-out scores back, or else are refused.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import CodedColumn, digest
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.features.encoding import ReadColumn
from lightning_fairmeta.features.hashing import row_hashes
from lightning_fairmeta.features.profile import LEAST_ROWS
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.serving.rows import EncodedRows, require_table
from lightning_fairmeta.serving.seen import SeenTasks

if TYPE_CHECKING:
    from lightning_fairmeta.data.module import EpisodicDataModule
    from lightning_fairmeta.data.store import RowStore


@dataclass(frozen=True)
class TrainingRows:
    """The held-out scores of a fit. They are of single people, so no file and no adapted model holds them.

    Attributes:
        keys: One for each row, from its task and its features, and ``scores`` of (rows, outputs).
    """

    keys: pd.Index = field(default_factory=lambda: pd.Index(np.zeros(0, dtype=np.uint64)))
    scores: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def of(cls, data: "EpisodicDataModule", store: "RowStore", score_columns: Sequence[str]) -> "TrainingRows":
        """Take the scores from a table's columns. ``store`` has its rows as the final estimator scores them."""
        table = data.task_table
        rows = np.flatnonzero(np.isin(data.task_set.splits, ["train", "val"])[table.tasks])
        # Where many people look alike, later ones do too, and get the same score.
        _, kinds, sizes = np.unique(store.hashes[rows], return_inverse=True, return_counts=True)
        rows = rows[sizes[kinds] < LEAST_ROWS]
        keys = _keys(store.hashes[rows], table.tasks[rows], list(map(digest, table.task_keys)))
        keys, firsts = np.unique(keys, return_index=True)
        return cls(pd.Index(keys), table.frame[list(score_columns)].to_numpy()[rows[firsts]])

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep them out of pickles too."""
        return TrainingRows, ()

    def __deepcopy__(self, memo: Any) -> "TrainingRows":
        return self

    def rescored(
        self,
        schema: Schema,
        seen: SeenTasks,
        rows: EncodedRows,
        tasks: CodedColumn,
        named: Sequence[Mapping[str, Any]],
        check: bool,
    ) -> EncodedRows:
        """Give the training rows among some their held-out scores, and refuse those for which none is known.

        Args:
            named: For each task, the names that its rows have in the task column, by hash.
        """
        if not _memorises(schema) or not rows.read:
            return rows
        hashes = row_hashes(rows.features)
        places = self.keys.get_indexer(_keys(hashes, tasks.codes, [next(iter(names), "") for names in named]))
        is_known = places >= 0
        others = ~is_known & (tasks.codes >= 0)
        if check and (found := seen.has_rows(hashes[others], tasks.codes[others], len(named))).any():
            names = [name for place in np.flatnonzero(found).tolist() for name in named[place].values()]
            raise InputError(
                f"The estimator was trained on these rows{f' of {quoted(names, 5)}' if names else ''}. It scores them "
                "better than any later row, so the rule and its forecast would be wrong. Give newer rows. Or adapt "
                "before you save the correction, with the task column as in training, which uses their held-out "
                "scores. To adapt all the same, pass check=False."
            )
        if not is_known.any():
            return rows
        encoder = require_table(schema)
        read = list(rows.read)
        for place, held_out in enumerate(self.scores.T, len(encoder.columns) - self.scores.shape[1]):
            read[place] = ReadColumn(read[place].cells, np.where(is_known, held_out[places], read[place].values))
        return rows._replace(features=encoder.compact(read[: len(encoder.columns)]), read=read)


def refuse_training_rows(schema: Schema, seen: SeenTasks, rows: EncodedRows, routes: Iterable[np.ndarray]) -> None:
    """Refuse to draw figures from rows that the estimator has memorised. ``routes`` has the places of each task's."""
    if not _memorises(schema):
        return
    tasks = np.zeros(len(rows.index), dtype=int)
    for task, places in enumerate(routes):
        tasks[places] = task
    if seen.has_rows(row_hashes(rows.features), tasks, tasks.max(initial=0) + 1).any():
        raise InputError(
            "The estimator was trained on these rows. It is surer of them than of any later row, so the correction "
            "would seem to change fewer decisions than it will. Give newer rows, or pass check=False."
        )


def _memorises(schema: Schema) -> bool:
    return schema.estimator is not None and schema.estimator.memorises


def _keys(hashes: np.ndarray, tasks: np.ndarray, task_hashes: Sequence[str]) -> np.ndarray:
    """Join each row's hash with that of its task, whose code is -1 for none."""
    return hashes + pd.util.hash_array(np.array([*task_hashes, ""], dtype=object))[tasks]
