"""The two forms in which users get a model: that of one task, and a mapping of many."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.auditing.rows import MIN_CELL
from lightning_fairmeta.core.bounds import MinRatio
from lightning_fairmeta.core.codebook import code_tasks, digest, find_columns, joint_key, normalise
from lightning_fairmeta.core.sums import Criterion
from lightning_fairmeta.correction.forecast import CONFIDENCE, Forecast, Forecaster
from lightning_fairmeta.errors import InputError, check_amounts, counted, quoted, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.networks import copied
from lightning_fairmeta.labels import NumberLabel
from lightning_fairmeta.outputs import ONNX_MODEL
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.history import audit_record
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.record import Record
from lightning_fairmeta.serving.routing import AnyRows, route
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.task import Task
from lightning_fairmeta.serving.task_checks import check_many_tasks, check_new_tasks, check_one_task
from lightning_fairmeta.serving.updating import update_tasks
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike
from lightning_fairmeta.tables.terminal import as_table, printable

_MOST_SHOWN = 20
_RECORD = "fairmeta.record."


class InUnit(nn.Module):
    """Gives a network's predictions in the label's unit."""

    def __init__(self, network: nn.Module, label: NumberLabel) -> None:
        super().__init__()
        self.network = network
        self.mean = label.mean
        self.scale = label.scale
        self.least = -math.inf if label.floor is None else label.floor

    def forward(self, features: Tensor) -> Tensor:
        return (self.network(features) * self.scale + self.mean).clamp(min=self.least)


class AdaptedModel(Model):
    """One task's classifier, from ``adapt`` or `load`. All that it gives includes the fairness correction.

    Rows are a DataFrame or a path. They need neither the label nor the task, nor the protected column unless the
    method was group-aware. For data that is no table they are a tensor of (rows, ...), or `Rows`.
    ``dialect`` takes the options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.

    Examples:
        >>> from pytorch_lightning import Trainer
        >>> from lightning_fairmeta import PDFM, EpisodicDataModule
        >>> data, model = EpisodicDataModule("adult-occupation", test_tasks=["Sales"]), PDFM()
        >>> Trainer(max_steps=2, devices=1, barebones=True).fit(model, data)
        >>> rows = data.rows_of("Sales")
        >>> site = model.adapt(rows[:20])
        >>> site.predict(rows[20:25]).shape, site.evaluate(rows[20:520]).rows
        ((5,), 500)
    """

    kind = "model"
    KEY = ""
    """That of its one task."""

    @property
    def task(self) -> Task:
        return self.tasks[self.KEY]

    @property
    def forecaster(self) -> Forecaster | None:
        return self.task.forecaster

    @property
    def rows_used(self) -> int:
        """The number of rows that it adapted on."""
        return self.task.rows_used(self.architecture.corrected)

    def __repr__(self) -> str:
        return f"<AdaptedModel: {self.architecture.method} adapted on {self.rows_used:,} rows>"

    def task_columns_in(self, cells: pd.DataFrame) -> list[Any]:
        return self.seen.columns_among(self.schema.other_columns(cells)) if self.schema.encoder else []

    def key_for(self, key: str | None) -> str:
        return self.KEY

    def strangers(self, named: Mapping[str, Any]) -> list[Any]:
        """One whose rows named no task may be of any."""
        return [name for key, name in named.items() if self.task.hashes and digest(key) not in self.task.hashes]

    def check_tasks(self, named: Mapping[str, Any], nameless: int) -> None:
        # A model without rows is the rule for any task.
        if self.rows_used:
            check_one_task(named, self.strangers(named), knows_its_task=bool(self.task.hashes))

    def encode(self, rows: AnyRows, *, check: bool = True, **dialect: Any) -> Tensor:
        """Return rows as the input of the module from `export`. An empty row is all NaN."""
        routed = route(self, rows, Dialect.of(dialect), check)
        count = len(routed.rows.index)
        if self.schema.encoder:
            self.schema.encoder.check_size(count)
        inputs = self.inputs(routed.rows, np.arange(count))
        if routed.empty is None:
            return inputs
        placed = inputs.new_full((len(routed.empty), inputs.shape[1]), torch.nan)
        placed[np.flatnonzero(~routed.empty)] = inputs
        return placed

    def export(self) -> nn.Module:
        """Return a copy of the whole classifier as a plain module, from `encode`'s tensor to logits or numbers."""
        classifier = copied(self.classifier_for(None))
        label_type = self.schema.label_type
        if isinstance(label_type, NumberLabel):
            return InUnit(classifier, label_type).eval()
        return classifier

    def export_onnx(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write one ONNX file, from a table's raw columns to ``score`` and ``prediction``. It needs the extra ``onnx``.

        It has an input of shape (rows,) for each column: float64 for numbers, with NaN where missing, and for dates, in
        seconds since 1970; and strings for categories, empty where missing. For classes, ``score`` has a column for
        each. For a number, both outputs are the prediction.

        Args:
            overwrite: Also replace a file that is no earlier export.
        """
        ONNX_MODEL.check(Path(path), overwrite)
        if find_spec("onnx") is None:
            raise InputError("This needs onnx. Install lightning-fairmeta with its extra 'onnx'.")
        from lightning_fairmeta.serving.onnx.export import as_onnx

        content = as_onnx(self.classifier_for(None), self.architecture, self.schema)
        with atomic_write(Path(path)) as file:
            file.write(content)

    def forecast(self, confidence: float = CONFIDENCE) -> Forecast:
        """Predict this task's true gap from the rows that the model adapted on, before any held-out row exists.

        The result has ``gap``, ``interval``, ``chance_met``, ``unlabelled_needed`` and ``cautions``; print it for a
        summary. It assumes a task like those of training, and warns where the rows contradict that.

        Args:
            confidence: Of the interval. It is also the chance that ``unlabelled_needed`` is to reach.
        """
        check_amounts(confidence=confidence)
        if not 0 < confidence < 1:
            raise InputError(f"confidence={confidence} must be a share below 1, such as 0.9.")
        self.architecture.require_correction("A forecast", ", or evaluate this model on held-out rows")
        if self.forecaster is None or not self.forecaster.learned:
            raise InputError(
                "This model was fitted by release 0.1.0, which did not store what a forecast needs. Refit it, or "
                "resume its checkpoint for a step, and adapt again."
            )
        warn(*self.forecaster.cautions)
        return self.forecaster.forecast(float(confidence))


class AdaptedTasks(Model, Mapping[Any, AdaptedModel]):
    """A mapping from each task's name to its `AdaptedModel`, from ``adapt_all`` or `load`. Print it for a summary.

    Rows are a DataFrame or a path, with the task column. Each is scored by its own task's model. A task without one
    gets the rule that was learned for an unknown task, and a warning names it.

    Examples:
        >>> from lightning_fairmeta import EpisodicDataModule, TaskCorrection
        >>> data = EpisodicDataModule("adult-occupation", test_tasks=["Sales", "Tech-support"])
        >>> fair = TaskCorrection("education-num", group_aware=True).fit(data, verbose=False)
        >>> rows = pd.concat([data.rows_of("Sales"), data.rows_of("Tech-support")])
        >>> sites = fair.adapt_all(rows[::2], verbose=False)
        >>> list(sites), sites.predict(rows[1::2]).shape
        (['Sales', 'Tech-support'], (3475,))
    """

    kind = "tasks"
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        network: nn.Module,
        architecture: Architecture,
        schema: Schema,
        seen: SeenTasks,
        tasks: Mapping[str, Task],
        record: Record | None = None,
    ) -> None:
        super().__init__(network, architecture, schema, seen, tasks)
        self.record = Record() if record is None else record

    @cached_property
    def _keys(self) -> dict[str, str]:
        # The name of a task of several columns joins its parts.
        return {normalise(task.name): key for key, task in self.tasks.items()} | {key: key for key in self.tasks}

    @cached_property
    def _models(self) -> dict[str, AdaptedModel]:
        shared = self.network, self.architecture, self.schema, self.seen
        return {
            key: AdaptedModel(*shared, {AdaptedModel.KEY: replace(task, name=None, cautions=[])})
            for key, task in self.tasks.items()
        }

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Iterator[Any]:
        return (task.name for task in self.tasks.values())

    def __contains__(self, name: object) -> bool:
        return joint_key(name) in self._keys

    def __getitem__(self, name: Any) -> AdaptedModel:
        if name not in self:
            raise KeyError(f"There is no model of {name!r}. The tasks are {quoted(self)}.")
        return self._models[self._keys[joint_key(name)]]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each task: the rows that it had, its forecast if the method gives one, and its ``cautions``."""
        return pd.DataFrame([task.figures() | {"cautions": " ".join(task.cautions)} for task in self.tasks.values()])

    def __repr__(self) -> str:
        shown = sorted(self.tasks.values(), key=lambda task: not task.cautions)[:_MOST_SHOWN]
        cautions = dict.fromkeys(caution for task in shown for caution in task.cautions)
        numbers = {caution: str(number) for number, caution in enumerate(cautions, 1)}
        rows = [task.figures() | {"cautions": ", ".join(numbers[said] for said in task.cautions)} for task in shown]
        doubted = sum(bool(task.cautions) for task in self.tasks.values())
        lines = [
            f"{self.architecture.method} at {counted(len(self), 'task')}, {doubted:,} with cautions:",
            as_table(rows),
        ]
        if len(self) > len(shown):
            lines.append(f"The summary has {len(self) - len(shown):,} more.")
        return "\n".join(lines + [f"{number}: {printable(caution)}" for caution, number in numbers.items()])

    def task_columns_in(self, cells: pd.DataFrame) -> list[Any]:
        return find_columns(cells, self.seen.columns, "the task, which chooses a row's model")

    def key_for(self, key: str | None) -> str | None:
        return key if key in self.tasks else None

    def strangers(self, named: Mapping[str, Any]) -> list[Any]:
        return [name for key, name in named.items() if key not in self.tasks]

    def check_tasks(self, named: Mapping[str, Any], nameless: int) -> None:
        check_many_tasks(named, nameless, {key: task.name for key, task in self.tasks.items()})

    def update(
        self,
        rows: TableLike,
        period: Any,
        decision: str | int | None = None,
        *,
        window: int | None = None,
        capacity: float | Mapping[Any, float] | None = None,
        check: bool = True,
        overwrite: bool = False,
        **dialect: Any,
    ) -> "AdaptedTasks":
        """Record a period's decisions, and return new models whose rules keep each task's total gap within the bound.

        These models stay as they are. The record holds counts, and never rows. Only demographic parity is steered.

        Args:
            rows: The people who were decided on, with their task and group: a DataFrame or a path.
            period: Its name, such as "2027-01". One that is already recorded at any of these tasks is refused.
            decision: The column of the decisions that were made. By default they are taken to be the models' own.
            window: Hold the gap of the last so many periods, and not that of all so far.
            capacity: The share to select from now on: one for all tasks, or a mapping for some.
            check: Refuse rows that `predict` would refuse, and groups that are not spelled as in training.
            overwrite: Replace the counts of a period that is already recorded.
        """
        tasks, record = update_tasks(
            self, self.record, rows, period, decision, window, capacity, check, overwrite, Dialect.of(dialect)
        )
        return AdaptedTasks(self.network, self.architecture, self.schema, self.seen, tasks, record)

    def history(
        self,
        *,
        max_gap: float | None = 0.1,
        min_ratio: MinRatio = "auto",
        confidence: float = 0.95,
        adverse: bool | None = None,
        criterion: Criterion | None = None,
        window: int = 3,
        min_cell: int = MIN_CELL,
    ) -> Audit:
        """Judge the decisions that `update` has recorded, as `audit` judges their log with ``period=``.

        The verdicts stay valid however often you look. The other arguments are those of `AdaptedTasks.audit`.

        Args:
            window: ``recent_verdict`` is of the last so many periods.
        """
        request = self._request(max_gap, min_ratio, confidence, adverse, criterion, min_cell)
        return audit_record(self, self.record, request, window)

    def updated_by(self, newer: "AdaptedTasks", *, check: bool = True) -> "AdaptedTasks":
        """Return these models, with those of ``newer`` added or in their place. Both must be of one fit.

        A task keeps its model, with a warning, if ``newer`` had only a few stray rows of it.

        Args:
            check: With False, take every new model, also one of few rows or with a name like that of another.
        """
        way_out = "Adapt all tasks together, into a new folder."
        if not self._has_origin_of(newer):
            raise InputError(f"The earlier models are of another fit. {way_out}")
        if not self.seen.has_columns(newer.seen.columns):
            raise InputError(
                f"The earlier tasks are of {quoted(self.seen.columns)}, not of {quoted(newer.seen.columns)}. {way_out}"
            )
        if check:
            added = {key: task.name for key, task in newer.tasks.items() if key not in self.tasks}
            check_new_tasks(added, {key: task.name for key, task in self.tasks.items() if key not in newer.tasks})
        corrected = self.architecture.corrected
        kept = {
            key: self.tasks[key]
            for key, task in newer.tasks.items()
            if check and key in self.tasks and not task.can_replace(self.tasks[key], corrected, self.schema.num_groups)
        }
        if kept:
            warn(
                f"There are too few new rows of {quoted(task.name for task in kept.values())}, so the earlier model "
                "stays. To replace it, give more rows of each group, or pass check=False."
            )
        return AdaptedTasks(self.network, self.architecture, self.schema, newer.seen, self.tasks | newer.tasks | kept)

    def _has_origin_of(self, other: "AdaptedTasks") -> bool:
        def settings(models: AdaptedTasks) -> tuple[Any, ...]:
            forecaster = next(iter(models.tasks.values())).forecaster
            return models.architecture, models.schema, forecaster and forecaster.aim

        tensors = other.network.state_dict()
        same_tensors = (tensor.equal(tensors[name]) for name, tensor in self.network.state_dict().items())
        return settings(self) == settings(other) and all(same_tensors)

    def to_files(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        description, tensors = super().to_files()
        values, columns = self.record.to_files()
        return description | {"record": values}, tensors | {_RECORD + name: column for name, column in columns.items()}

    @classmethod
    def from_files(cls, description: dict[str, Any], tensors: dict[str, Tensor], network: nn.Module | None) -> Self:
        columns = {name.removeprefix(_RECORD): tensors.pop(name) for name in list(tensors) if name.startswith(_RECORD)}
        models = super().from_files(description, tensors, network)
        if columns:
            models.record = Record.from_files(description["record"], columns)
        return models

    def rows_of(self, name: Any, table: Table) -> Table:
        """Return one task's rows. A table without the task column is taken to be all of that task."""
        cells = with_index_as_columns(table.cells)
        columns = self.seen.columns_among(cells.columns)
        if not columns:
            return table
        tasks = code_tasks(cells, columns)
        key = self._keys[joint_key(name)]
        if key not in tasks.keys:
            raise InputError(f"No row is of {name!r}. The rows are of {quoted(tasks.names)}.")
        return table._replace(cells=table.cells[tasks.codes == tasks.keys.index(key)])
