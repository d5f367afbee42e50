"""What the model of one task and those of many have in common: from a table's rows to decisions and their audit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from torch import Tensor

from lightning_fairmeta.auditing.evidence import Evidence
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.auditing.rows import Request
from lightning_fairmeta.core.bounds import FOUR_FIFTHS, Bounds, MinRatio
from lightning_fairmeta.core.codebook import CodedColumn
from lightning_fairmeta.core.sums import Criterion
from lightning_fairmeta.errors import InputError, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.serving.classifier import Classifier, Routes
from lightning_fairmeta.serving.model_audit import Decided, audit_model
from lightning_fairmeta.serving.rows import EncodedRows, encode_rows, read_for, warn_unscored
from lightning_fairmeta.serving.task_identity import code_tasks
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

    def parts(self, rows: TableLike | Table, dialect: Dialect) -> Iterator[Table]:
        """Read a table a part at a time, so that memory does not grow with its rows."""
        if isinstance(rows, Table):
            return iter([rows])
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

    @property
    def schema(self) -> Schema:
        return self.classifier.schema

    @property
    def aim(self) -> Bounds | None:
        """The bounds that the model was made to keep."""
        raise NotImplementedError

    def decide_in_parts(self, rows: Any, dialect: Dialect) -> Iterator[Decided]:
        if isinstance(rows, Rows):
            encoded = encode_rows(self.schema, rows, dialect, labels=None, groups=True)
            groups = pd.Series(self.schema.group_names).take(encoded.groups.numpy())
            cells = pd.DataFrame({self.schema.protected_columns[0]: groups.to_numpy()})
            yield Decided(cells, [], encoded, self.classifier.decide(encoded).double().numpy())
            return
        if self.schema.encoder is None:
            raise InputError("This model was not fitted on a table. Give it Rows.")
        for part in self.parts(rows, dialect):
            routed = self.route(part, judged=True)
            decisions = self.classifier.decide(routed.rows, routed.routes).double().numpy()
            yield Decided(routed.cells, routed.task_columns, routed.rows, decisions)

    def _request(
        self, max_gap: float | None, min_ratio: MinRatio, confidence: float, adverse: bool | None, criterion: str | None
    ) -> Request:
        architecture = self.classifier.architecture
        adverse = architecture.adverse if adverse is None else adverse
        usual_ratio = max(FOUR_FIFTHS, (self.aim and self.aim.min_ratio) or 0)
        return Request(max_gap, min_ratio, confidence, adverse, criterion or architecture.criterion, usual_ratio)

    def audit(
        self,
        rows: TableLike,
        sensitive: str | int | Sequence[str | int] | None = None,
        *,
        max_gap: float | None = 0.1,
        min_ratio: MinRatio = "auto",
        confidence: float = 0.95,
        adverse: bool | None = None,
        criterion: Criterion | None = None,
        person: str | int | Sequence[str | int] | None = None,
        missing: Any = None,
        **dialect: Any,
    ) -> Audit:
        """Predict some rows, and judge the decisions as `audit` does, with ``drift`` and ``adapt_again``.

        Labels are used where the rows have them. A task is never *met* on rows that its model learned from.

        Args:
            rows: A DataFrame or a path.
            sensitive: Any protected columns of the rows. By default those of training.
            max_gap: The largest gap that is accepted, or None. For a number it is in standard deviations.
            min_ratio: The smallest impact ratio that is accepted, or None. By default 0.8 under demographic parity,
                or the model's own if that is higher.
            confidence: Of the intervals.
            adverse: The positive label is the bad outcome. By default as the model was told.
            criterion: Which gap to judge. By default the one that the model was made to close.
            person: The column, or columns, that tell people apart, where one person has several rows.
            missing: The spellings of an unknown group, in place of the usual ones such as NA and Unknown.
        """
        request = self._request(max_gap, min_ratio, confidence, adverse, criterion)
        return audit_model(self, rows, sensitive, request, person, missing, Dialect(**dialect))

    def evaluate(
        self,
        rows: TableLike | Rows,
        max_gap: float | None = 0.1,
        confidence: float = 0.95,
        criterion: Criterion | None = None,
        *,
        min_ratio: MinRatio = "auto",
        adverse: bool | None = None,
        person: str | int | Sequence[str | int] | None = None,
        missing: Any = None,
        **dialect: Any,
    ) -> Evidence:
        """Do what `audit` does for the groups of training, and return the worst task's figures, ready to print.

        Args:
            rows: Rows that the model did not adapt on. Parity and the impact ratio need no labels.
            max_gap: The largest gap that is accepted, or None. For a number it is in standard deviations.
            confidence: Of the intervals.
            criterion: Which gap to judge. By default the one that the model was made to close.
            min_ratio: The smallest impact ratio that is accepted, or None. By default 0.8 under demographic parity,
                or the model's own if that is higher.
            adverse: The positive label is the bad outcome. By default as the model was told.
            person: The column, or columns, that tell people apart, where one person has several rows.
            missing: The spellings of an unknown group, in place of the usual ones such as NA and Unknown.
        """
        request = self._request(max_gap, min_ratio, confidence, adverse, criterion)
        return Evidence.of(audit_model(self, rows, None, request, person, missing, Dialect(**dialect), True))
