"""The one model: a schema, a scorer, and the rules of any number of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from lightning_fairmeta.auditing.evidence import Evidence
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.auditing.rows import Request
from lightning_fairmeta.core.bounds import FOUR_FIFTHS, Bounds, MinRatio
from lightning_fairmeta.core.codebook import code_tasks, places_by_code
from lightning_fairmeta.core.sums import Criterion
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, Rows
from lightning_fairmeta.functional.networks import sharing_weights
from lightning_fairmeta.labels.base import Terms
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.files import Kind, write_model
from lightning_fairmeta.serving.model_audit import Decided, audit_model
from lightning_fairmeta.serving.rows import EncodedRows, encode_rows, read_for, require_table, warn_unscored
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.task import Task, pack_tasks, unpack_tasks
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike, stream_table

_CELLS_AT_ONCE = 18_000_000
_LEAST_ROWS_AT_ONCE = 500
# Narrow rows still widen inside a network or its trees.
_MOST_ROWS_AT_ONCE = 2**14

AnyRows = TableLike | Table | Rows | Tensor


class Routed(NamedTuple):
    """Encoded rows with their cells, the columns that name their tasks, and each row's classifier.

    Attributes:
        named: The names of the tasks that the rows name, by key.
        routes: The places of some rows, each with the classifier that scores them.
    """

    rows: EncodedRows
    cells: pd.DataFrame
    task_columns: list[Any]
    named: dict[str, Any]
    routes: list[tuple[np.ndarray, nn.Module]]


class Model(ABC):
    """Scores each row with the classifier of its task. A subclass says which task a row belongs to.

    Attributes:
        network: The classifier of a task without rows, on the CPU, with any correction inside.
        tasks: What each task has of its own, by its key.
    """

    kind: ClassVar[Kind]

    def __init__(
        self, network: nn.Module, architecture: Architecture, schema: Schema, seen: SeenTasks, tasks: Mapping[str, Task]
    ) -> None:
        self.network = network
        self.architecture = architecture
        self.schema = schema
        self.seen = seen
        self.tasks = dict(sorted(tasks.items()))
        self._classifiers: dict[str | None, nn.Module] = {None: network}

    @abstractmethod
    def task_columns_in(self, cells: pd.DataFrame) -> list[Any]:
        """Return the headers that name a row's task, if there are any."""

    @abstractmethod
    def key_for(self, key: str | None) -> str | None:
        """Return the key of the task whose rule decides a row of some task, or None for that of an unknown task."""

    @abstractmethod
    def strangers(self, named: Mapping[str, Any]) -> list[Any]:
        """Name those of some tasks, given by key, that the model was not adapted to."""

    @abstractmethod
    def remarks_on(self, named: Mapping[str, Any]) -> list[str]:
        """Say where rows of these tasks are scored by a rule that was not made for them."""

    def task_for(self, key: str) -> Task:
        chosen = self.key_for(key)
        return Task() if chosen is None else self.tasks[chosen]

    def classifier_for(self, key: str | None) -> nn.Module:
        chosen = self.key_for(key)
        if chosen is not None and chosen not in self._classifiers:
            self._classifiers[chosen] = sharing_weights(self.network, self.tasks[chosen].weights)
        return self._classifiers[chosen]

    @property
    def aim(self) -> Bounds | None:
        """The bounds that the model was made to keep, if it has a correction."""
        forecaster = next(iter(self.tasks.values())).forecaster
        return None if forecaster is None else forecaster.aim.bounds()

    # From rows to logits

    def parts(self, rows: TableLike | Table, dialect: Dialect) -> Iterator[Table]:
        """Read a table a part at a time, so that memory does not grow with its rows."""
        require_table(self.schema)
        if isinstance(rows, Table):
            return iter([rows])
        expected = self.schema.expected_columns
        # A cell's text takes the room of about two encoded values more.
        room = (self.schema.feature_shape or [1])[0] + 2 * len(expected.names)
        return stream_table(rows, dialect, expected, max(_LEAST_ROWS_AT_ONCE, _CELLS_AT_ONCE // room))

    def route(self, table: Table | Rows | Tensor, *, judged: bool = False) -> Routed:
        """Encode some rows. Those that are to be ``judged`` get their labels and groups, where they have any."""
        wanted = None if judged else False
        groups = True if self.architecture.group_aware else wanted
        if judged and isinstance(table, Table):
            table = table._replace(cells=with_index_as_columns(table.cells))
        rows = encode_rows(self.schema, table, Dialect(), labels=wanted, groups=groups)
        if isinstance(table, Table):
            cells = with_index_as_columns(table.cells)
        else:
            names = pd.Categorical.from_codes(rows.groups.numpy(), pd.Index(self.schema.group_names, dtype=object))
            cells = pd.DataFrame({self.schema.protected_columns[0]: names})
        columns = self.task_columns_in(cells)
        tasks = code_tasks(cells, columns)
        keys = [self.key_for(key) for key in (None, *tasks.keys)]
        if keys[0] is None and (nameless := (tasks.codes < 0).sum()):
            warn(f"No task is named in {nameless:,} rows. They get the rule for an unknown task.")
        chosen, distinct = pd.factorize(np.array(keys, dtype=object), use_na_sentinel=True)
        places = places_by_code(chosen[tasks.codes + 1], len(distinct))
        routes = [
            (own, self.classifier_for(key)) for own, key in zip(places, [None, *distinct], strict=True) if len(own)
        ]
        named = dict(zip(tasks.keys, tasks.names, strict=True)) if columns else {}
        return Routed(rows, cells, columns, named, routes)

    def _read(self, rows: AnyRows, dialect: dict[str, Any]) -> Routed:
        routed = self.route(
            rows if isinstance(rows, Rows | Tensor) else read_for(self.schema, rows, Dialect(**dialect))
        )
        warn_unscored(routed.rows.empty_rows)
        warn(*self.remarks_on(routed.named))
        return routed

    def inputs(self, rows: EncodedRows) -> Tensor:
        """Return rows as a classifier takes them."""
        count = self.schema.num_groups
        inputs = self.architecture.inputs(rows.features, rows.groups, count, self.network)
        unknown = (rows.groups < 0) | (rows.groups >= count)
        if self.architecture.group_aware and unknown.any():
            inputs[unknown, -self.schema.num_constraints :] = 1 / count
            names = rows.group_names[count:] + ([""] if (rows.groups < 0).any() else [])
            warn(
                f"{int(unknown.sum()):,} rows have a missing group or one that training did not see: {quoted(names)}. "
                "They are scored as midway between the known groups."
            )
        return inputs

    def _run(self, routed: Routed, run: Callable[[Any, Tensor], Tensor], shape: tuple[int, ...]) -> Tensor:
        """Run each row through its classifier, to an output of ``shape``."""
        if not routed.routes:
            return torch.zeros(0, *shape)
        inputs = self.inputs(routed.rows)
        step = min(max(1, VALUES_AT_ONCE // max(1, inputs[0].numel())), _MOST_ROWS_AT_ONCE)
        parts = []
        with torch.no_grad():
            for places, classifier in routed.routes:
                own = inputs if len(places) == len(inputs) else inputs[places]
                parts += [run(classifier, part) for part in own.split(step)]
        outputs = torch.cat(parts)[np.concatenate([places for places, _ in routed.routes]).argsort(kind="stable")]
        broken = outputs.isnan().reshape(len(inputs), -1).any(1).numpy()
        if broken.any():
            raise InputError(f"The rows at index {quoted(routed.rows.index[broken])} hold values too large to score.")
        return outputs

    def logits(self, routed: Routed) -> Tensor:
        label_type = self.schema.label_type
        return self._run(routed, lambda network, x: label_type.read_output(network(x), len(x)), label_type.shape)

    def predictions(self, routed: Routed) -> pd.DataFrame:
        """Return each row's ``prediction``, as the table spells it, and its scores."""
        return pd.DataFrame(self.schema.label_type.table(self.logits(routed)), routed.rows.index)

    def decide_in_parts(self, rows: AnyRows, dialect: Dialect) -> Iterator[Decided]:
        for part in [rows] if isinstance(rows, Rows | Tensor) else self.parts(rows, dialect):
            routed = self.route(part, judged=True)
            decisions = self.schema.label_type.decide(self.logits(routed)).double().numpy()
            yield Decided(routed.cells, routed.task_columns, routed.rows, decisions)

    # What users call

    def predict(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> pd.Series:
        """Return each row's decision as the table's own label, or as 0 and 1 where several values made up a class."""
        return self.predictions(self._read(rows, dialect))["prediction"]

    def predict_proba(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> Any:
        """Return each row's score from 0 to 1. The decision is positive exactly where it is above .5.

        Classes give a DataFrame with a column for each. A number has no probability, and is refused.
        """
        routed = self._read(rows, dialect)
        return self.schema.label_type.probabilities(self.logits(routed), routed.rows.index)

    def explain(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> pd.DataFrame:
        """Show what the fairness correction does to each row, where

            logit(score) = logit(score_before) + task_shift + correction

        ``task_shift`` is the same for all rows of a task: it follows the task's rate of positive labels, and the
        capacity or the costs. ``changed`` says whether the ``prediction`` would be another without ``correction``.

        Classes have these columns once for each class. For a number, ``prediction`` is the sum of
        ``prediction_before``, ``task_shift`` and ``correction``, in the label's unit.
        """
        self.architecture.require_correction("An explanation")
        label_type = self.schema.label_type
        routed = self._read(rows, dialect)
        terms = self._run(routed, FairRule.explain, (len(Terms._fields), *label_type.shape))
        return pd.DataFrame(label_type.explain(Terms(*terms.double().transpose(0, 1).contiguous())), routed.rows.index)

    def _request(
        self, max_gap: float | None, min_ratio: MinRatio, confidence: float, adverse: bool | None, criterion: str | None
    ) -> Request:
        architecture = self.architecture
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
        found = audit_model(self, rows, None, request, person, missing, Dialect(**dialect), with_drift=False)
        return Evidence.of(found)

    # Files

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model as one JSON and one safetensors file. An earlier one there stays whole until this one is."""
        tasks, packed = pack_tasks(self.tasks)
        description = {
            "architecture": asdict(self.architecture),
            "schema": self.schema.to_plain(),
            "seen_tasks": self.seen.to_plain(),
            "tasks": tasks,
        }
        write_model(Path(folder), self.kind, description, self.network.state_dict() | packed)

    @classmethod
    def from_files(cls, description: dict[str, Any], tensors: dict[str, Tensor], network: nn.Module | None) -> Self:
        """Build what `save` wrote, around the user's own network if it had one."""
        architecture = Architecture(**description["architecture"])
        schema = Schema.from_plain(description["schema"])
        tasks = unpack_tasks(description["tasks"], tensors, schema.label_type)
        classifier = architecture.build_adapted(schema, network).eval()
        if network is None:
            for pruned in [name.removesuffix("_orig") for name in tensors if name.endswith("_orig")]:
                layer, _, weight = pruned.rpartition(".")
                prune.identity(classifier.get_submodule(layer), weight)
        dtype = next(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
        classifier.to(dtype).load_state_dict(tensors)
        return cls(classifier, architecture, schema, SeenTasks.from_plain(description["seen_tasks"]), tasks)
