"""The one model: a schema, a scorer, and the rules of any number of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from lightning_fairmeta.auditing.evidence import Evidence
from lightning_fairmeta.auditing.request import MIN_CELL, Request
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.core.bounds import FOUR_FIFTHS, Bounds, MinRatio
from lightning_fairmeta.core.sums import Criterion
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.errors import InputError, check_flags, quoted
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.functional.networks import sharing_weights
from lightning_fairmeta.labels.base import Terms
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.changes import Outcomes, changes_by
from lightning_fairmeta.serving.files import Kind, write_model
from lightning_fairmeta.serving.model_audit import Decided, audit_model
from lightning_fairmeta.serving.routing import AnyRows, Routed, route, route_for_audit, route_in_parts, route_table
from lightning_fairmeta.serving.rows import EncodedRows, read_for
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.task import Task, pack_tasks, unpack_tasks
from lightning_fairmeta.serving.training_rows import refuse_training_rows
from lightning_fairmeta.serving.version import version_of
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike


class Model(ABC):
    """Scores each row with the classifier of its task. A subclass says which task a row belongs to.

    Attributes:
        network: The classifier of a task without rows, on the CPU, with any correction inside.
        tasks: Each task's weights, forecaster and summary of its rows, by its key.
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
        """Return the names of the tasks that the model was not adapted to, among some names by key."""

    @abstractmethod
    def check_tasks(self, named: Mapping[str, Any], nameless: int) -> None:
        """Refuse rows of these tasks, and so many of none, where a rule that was made for another would decide."""

    def task_for(self, key: str) -> Task:
        chosen = self.key_for(key)
        return Task() if chosen is None else self.tasks[chosen]

    def profiles_for(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the profile of the rows from which each of some tasks got its rule, where there is one."""
        profiles = {key: self.task_for(key).profile for key in keys}
        return {key: profile.numpy() for key, profile in profiles.items() if len(profile)}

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

    @cached_property
    def version(self) -> str:
        """A short text that identifies these rules, such as ``v3f9c01b27a4e``. Saving and loading keep it.

        One task's model has the version of the `AdaptedTasks` that it was taken from.
        """
        return version_of(self.architecture, self.schema, self.network.state_dict(), self.tasks)

    # From rows to logits

    def inputs(self, rows: EncodedRows, places: np.ndarray) -> Tensor:
        """Return some rows as a classifier takes them. An unknown group is midway between the known ones."""
        count = self.schema.num_groups
        groups = rows.groups[places]
        inputs = self.architecture.inputs(rows.take(places), groups, count, self.network)
        if self.architecture.group_aware:
            inputs[(groups < 0) | (groups >= count), -self.schema.num_constraints :] = 1 / count
        return inputs

    def run(self, routed: Routed, run: Callable[[Any, Tensor], Tensor], shape: tuple[int, ...]) -> Tensor:
        """Run each row through its classifier, to an output of ``shape``."""
        if not routed.routes:
            return torch.zeros(0, *shape)
        rows = routed.rows
        parts = []
        with torch.no_grad():
            for key, places in routed.routes.items():
                classifier = self.classifier_for(key)
                parts += [run(classifier, self.inputs(rows, chunk)) for chunk in rows.in_chunks(places)]
        outputs = torch.cat(parts)[np.concatenate(list(routed.routes.values())).argsort(kind="stable")]
        broken = outputs.isnan().reshape(len(outputs), -1).any(1).numpy()
        if broken.any():
            raise InputError(f"The rows at index {quoted(rows.index[broken])} hold values too large to score.")
        return outputs

    def logits(self, routed: Routed) -> Tensor:
        label_type = self.schema.label_type
        return self.run(routed, lambda network, x: label_type.read_output(network(x), len(x)), label_type.shape)

    def _terms(self, routed: Routed) -> Tensor:
        """Return each row's `FairRule.explain`."""
        return self.run(routed, FairRule.explain, (len(Terms._fields), *self.schema.label_type.shape))

    def predict_in_parts(
        self, rows: TableLike, dialect: Dialect, check: bool = True
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Yield each part of a table, with its ``prediction`` and scores. A refusal may follow the last."""
        for cells, routed in route_in_parts(self, rows, dialect, check):
            predictions = pd.DataFrame(self.schema.label_type.table(self.logits(routed)), routed.rows.index)
            yield cells, routed.with_empty_rows(predictions)

    def decide_in_parts(self, rows: AnyRows | Table, dialect: Dialect) -> Iterator[Decided]:
        """Decide rows for an audit, with their labels and groups where they have any."""
        for cells, routed in route_for_audit(self, rows, dialect):
            decisions = self.schema.label_type.decide(self.logits(routed)).double().numpy()
            yield Decided(cells, self.task_columns_in(cells), routed.rows, decisions)

    # What users call

    def predict(self, rows: AnyRows, *, check: bool = True, **dialect: Any) -> pd.Series:
        """Return each row's decision as the table's own label, or as 0 and 1 where several values made up a class.

        An empty row gets no decision.

        Args:
            rows: A DataFrame, a path, or one row as a dict.
            check: Refuse rows that are plainly unlike those that the model saw, or are of another task.
        """
        routed = route(self, rows, Dialect.of(dialect), check)
        decisions = self.schema.label_type.predictions(self.logits(routed))
        return routed.with_empty_rows(pd.Series(decisions, routed.rows.index, name="prediction"))

    def predict_proba(self, rows: AnyRows, *, check: bool = True, **dialect: Any) -> Any:
        """Return each row's score from 0 to 1. The decision is positive exactly where it is above .5.

        Classes give a DataFrame with a column for each. A number has no probability, and is refused.
        """
        routed = route(self, rows, Dialect.of(dialect), check)
        return routed.with_empty_rows(self.schema.label_type.probabilities(self.logits(routed), routed.rows.index))

    def explain(self, rows: AnyRows, *, check: bool = True, **dialect: Any) -> pd.DataFrame:
        """Show what the fairness correction does to each row, where

            logit(score) = logit(score_before) + task_shift + task_head + correction

        ``task_shift`` is the same for all rows of a task: it follows the task's rate of positive labels, and the
        capacity or the costs. ``task_head`` is what the task's labelled rows taught about a row like this one.
        ``changed`` says whether the ``prediction`` would be another without ``correction``.

        Classes have these columns once for each class. For a number, ``prediction`` is the sum of
        ``prediction_before``, ``task_shift``, ``task_head`` and ``correction``, in the label's unit.
        """
        self.architecture.require_correction("An explanation")
        routed = route(self, rows, Dialect.of(dialect), check)
        terms = Terms(*self._terms(routed).double().transpose(0, 1).contiguous())
        columns = self.schema.label_type.explain(terms)
        return routed.with_empty_rows(pd.DataFrame(columns, routed.rows.index))

    def changes(
        self, rows: TableLike, by: str | int | Sequence[str | int] | None = None, *, check: bool = True, **dialect: Any
    ) -> pd.DataFrame:
        """Show who gains and who loses: the share selected without the fairness correction and with it.

        The result has ``column``, ``value``, ``rows``, ``selected_before`` and ``selected_after``. Numbers are put in
        ranges, and values of under 10 rows are pooled. Under a capacity, each task selects as many before as after.
        Classes have a row for each ``class``, and a number has ``mean_before`` and ``mean_after``.

        Args:
            rows: A DataFrame or a path.
            by: Any of its columns, also one that the model never saw. By default all but the task, the label, the
                scores and identifiers.
            check: Refuse rows that `predict` would refuse, and those that an estimator has memorised.
        """
        self.architecture.require_correction("changes")
        check_flags(check=check)
        table = read_for(self.schema, rows, Dialect.of(dialect))
        routed = route_table(self, table, check)
        if check:
            refuse_training_rows(self.schema, self.seen, routed.rows, routed.routes.values())
        cells = with_index_as_columns(table.cells)
        if routed.empty is not None:
            cells = cells[~routed.empty.to_numpy()]
        with_capacity = [places for key, places in routed.routes.items() if self.capacity_for(key)]
        outcomes = Outcomes.of(self._terms(routed), self.schema.label_type, with_capacity)
        return changes_by(table._replace(cells=cells), outcomes, self.schema, self.task_columns_in(cells), by)

    def capacity_for(self, key: str | None) -> float | None:
        """Return the share that a task's rule selects, if that is fixed. None is the key of an unknown task."""
        return None if key is None else self.tasks[key].capacity

    def _request(
        self,
        max_gap: float | None,
        min_ratio: MinRatio,
        confidence: float,
        adverse: bool | None,
        criterion: str | None,
        min_cell: int,
    ) -> Request:
        """Return the request of an audit, with the model's settings where the user gave none."""
        adverse = self.architecture.adverse if adverse is None else adverse
        criterion = criterion or self.architecture.criterion
        usual_ratio = FOUR_FIFTHS
        if self.aim and self.aim.min_ratio:
            usual_ratio = max(FOUR_FIFTHS, self.aim.min_ratio)
        return Request(max_gap, min_ratio, confidence, adverse, criterion, usual_ratio, min_cell)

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
        min_cell: int = MIN_CELL,
        check: bool = True,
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
            min_cell: No figure of fewer people is shown, though they count in the verdict.
            check: Rows that `predict` would refuse are never *met*.
        """
        request = self._request(max_gap, min_ratio, confidence, adverse, criterion, min_cell)
        return audit_model(self, rows, sensitive, request, person, missing, Dialect.of(dialect), check)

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
        min_cell: int = MIN_CELL,
        check: bool = True,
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
            min_cell: No figure of fewer people is shown, though they count in the verdict.
            check: Rows that `predict` would refuse are never *met*.
        """
        request = self._request(max_gap, min_ratio, confidence, adverse, criterion, min_cell)
        found = audit_model(self, rows, None, request, person, missing, Dialect.of(dialect), check, with_drift=False)
        return Evidence.of(found)

    # Files

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model as one JSON and one safetensors file. An earlier one there stays whole until this one is.

        Args:
            overwrite: Also replace what is no earlier version of this model.
        """
        write_model(Path(folder), self.kind, *self.to_files(), overwrite)

    def to_files(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the model in JSON's types, and its tensors."""
        tasks, packed = pack_tasks(self.tasks)
        description = {
            "version": self.version,
            "architecture": asdict(self.architecture),
            "schema": self.schema.to_plain(),
            "seen_tasks": self.seen.to_plain(),
            "tasks": tasks,
        }
        return description, self.network.state_dict() | packed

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
        model = cls(classifier, architecture, schema, SeenTasks.from_plain(description["seen_tasks"]), tasks)
        if "version" in description:
            model.version = description["version"]
        return model
