"""What the model of one task and those of many have in common: from a table's rows to decisions and their audit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from torch import Tensor

from lightning_fairmeta.auditing.bounds import USUAL_RATIO
from lightning_fairmeta.auditing.judges import bounds_for
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.auditing.task_identity import code_tasks
from lightning_fairmeta.core.codebook import CodedColumn
from lightning_fairmeta.errors import warn
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.serving.classifier import Classifier, Routes
from lightning_fairmeta.serving.model_audit import audit_models
from lightning_fairmeta.serving.rows import EncodedRows, encode_rows, read_for, warn_unscored
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike, stream_table

if TYPE_CHECKING:
    from lightning_fairmeta.serving.record import TaskRecord

_CELLS_AT_ONCE, _LEAST_ROWS_AT_ONCE = 18_000_000, 500


class Routed(NamedTuple):
    """A table's cells and encoded rows, with their tasks, the columns that name those, and each row's network."""

    cells: pd.DataFrame
    rows: EncodedRows
    tasks: CodedColumn
    task_columns: list[Any]
    routes: Routes

    @property
    def named(self) -> dict[str, Any]:
        """Map the keys of the tasks that the rows name to those names."""
        return dict(zip(self.tasks.keys, self.tasks.names, strict=True)) if self.task_columns else {}


class Predictor:
    """Scores each row with the network of its task. A subclass says which tasks there are, and what each one has.

    Attributes:
        classifier: Reads the rows, and scores those that no route names.
    """

    classifier: Classifier

    def find_task_columns(self, table: pd.DataFrame) -> list[Any]:
        """Give those of a table's columns that name a row's task, if any."""
        raise NotImplementedError

    def routes(self, tasks: CodedColumn) -> Routes:
        raise NotImplementedError

    def record_of(self, key: str) -> "TaskRecord":
        """Give that of the model which scores a task's rows."""
        raise NotImplementedError

    def strangers(self, named: Mapping[str, Any]) -> list[Any]:
        """Name those of some tasks, given by key, that have no model of their own."""
        raise NotImplementedError

    def remarks_on(self, named: Mapping[str, Any]) -> list[str]:
        """Say where rows of these tasks are scored by a model that was not made for them."""
        raise NotImplementedError

    def route(self, table: Table, *, judged: bool = False) -> Routed:
        """Encode a table. Rows that are to be ``judged`` get their labels and groups, where it has those columns."""
        schema, aware = self.classifier.schema, self.classifier.architecture.group_aware
        wanted = None if judged else False
        rows = encode_rows(schema, table, Dialect(), labels=wanted, groups=aware or wanted)
        columns = self.find_task_columns(cells := with_index_as_columns(table.cells))
        return Routed(cells, rows, tasks := code_tasks(cells, columns), columns, self.routes(tasks))

    def parts(self, rows: TableLike, dialect: Dialect) -> Iterator[Table]:
        """Read a table a part at a time, so that memory does not grow with its rows."""
        schema = self.classifier.schema
        # A cell's text takes the room of about two encoded values more.
        room = (schema.feature_shape or [1])[0] + 2 * len(schema.expected_columns.names)
        return stream_table(rows, dialect, schema.expected_columns, max(_LEAST_ROWS_AT_ONCE, _CELLS_AT_ONCE // room))

    def _read(self, rows: TableLike | Rows | Tensor, dialect: dict[str, Any]) -> tuple[EncodedRows, Routes]:
        routed = self.route(read_for(self.classifier.schema, rows, Dialect(**dialect)))
        warn_unscored(routed.rows.empty_rows)
        warn(*self.remarks_on(routed.named))
        return routed.rows, routed.routes

    def predict(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> pd.Series:
        """Give each row's decision as the table's own label, or as 0 and 1 where several values made up a class."""
        return self.classifier.predict(*self._read(rows, dialect))["prediction"]

    def predict_proba(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> Any:
        """Give each row's score from 0 to 1. The decision is positive exactly where it is above .5.

        Classes give a DataFrame with a column for each. A number has no probability, and is refused.
        """
        return self.classifier.probabilities(*self._read(rows, dialect))

    def explain(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> pd.DataFrame:
        """Show what the fairness correction does to each row, where

            logit(score) = logit(score_before) + task_shift + correction

        ``task_shift`` is the same for all rows of a task: it follows the task's rate of positive labels, and the
        capacity or the costs. ``changed`` says whether the ``prediction`` would be another without ``correction``.

        Classes have these columns once for each class. For a number, ``prediction`` is the sum of
        ``prediction_before``, ``task_shift`` and ``correction``, in the label's unit.
        """
        self.classifier.architecture.require_correction("An explanation")
        return self.classifier.explain(*self._read(rows, dialect))

    def audit(
        self,
        rows: TableLike,
        sensitive: str | int | Sequence[str | int] | None = None,
        *,
        max_gap: float | None = 0.1,
        min_ratio: float | None = USUAL_RATIO,
        confidence: float = 0.95,
        adverse: bool | None = None,
        **dialect: Any,
    ) -> Audit:
        """Predict some rows, and judge the decisions as `audit` does, with ``drift`` and ``adapt_again``.

        Labels are used where the rows have them. A task is never *met* on rows that its model adapted on.

        Args:
            sensitive: Any protected columns of the rows. By default those of training.
            adverse: The positive label is the bad outcome. By default as the model was told.
        """
        adverse = self.classifier.architecture.adverse if adverse is None else adverse
        bounds = bounds_for(self.classifier.schema.label_type, max_gap, min_ratio, confidence, adverse)
        return audit_models(self, rows, sensitive, bounds, Dialect(**dialect))
