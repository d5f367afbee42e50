"""The models of many tasks, which share all that they have in common."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.codebook import CodedColumn, find_columns, joint_key, normalise, places_by_code
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.functional.networks import Weights, sharing_weights
from lightning_fairmeta.serving.classifier import Classifier, Routes
from lightning_fairmeta.serving.files import write_model
from lightning_fairmeta.serving.model import AdaptedModel
from lightning_fairmeta.serving.predictor import Predictor
from lightning_fairmeta.serving.record import TaskRecord
from lightning_fairmeta.serving.task_identity import code_tasks
from lightning_fairmeta.tables.dialect import Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.terminal import as_table, printable

_MOST_SHOWN = 20
_VALUES, _SIZES = "fairmeta.tasks.", "fairmeta.sizes."
_PLAIN = ("name", "labelled", "unlabelled", "cautions")


class Member(NamedTuple):
    """One task: the numbers of its rows, what was amiss with them, and the tensors that it does not share."""

    name: Any
    labelled: int
    unlabelled: int
    cautions: list[str]
    weights: Weights
    record: TaskRecord

    def figures(self) -> dict[str, Any]:
        forecaster = self.record.forecaster
        forecast = forecaster.figures() if forecaster and forecaster.learned else {}
        return {"task": self.name, "labelled": self.labelled, "unlabelled": self.unlabelled} | forecast


class AdaptedTasks(Predictor, Mapping[Any, AdaptedModel]):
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

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, shared: AdaptedModel, task_columns: list[str], members: Mapping[str, Member]) -> None:
        self.shared, self.task_columns, self.members = shared, task_columns, dict(sorted(members.items()))
        self.classifier, self._models = shared.classifier, dict[str, AdaptedModel]()
        # The name of a task of several columns joins its parts.
        self._keys = {normalise(member.name): key for key, member in members.items()} | {key: key for key in members}

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Any]:
        return (member.name for member in self.members.values())

    def __contains__(self, name: object) -> bool:
        return joint_key(name) in self._keys

    def __getitem__(self, name: Any) -> AdaptedModel:
        if name not in self:
            raise KeyError(f"There is no model of {name!r}. The tasks are {quoted(self)}.")
        return self._model(self._keys[joint_key(name)])

    def _model(self, key: str) -> AdaptedModel:
        if key not in self._models:
            shared, member = self.classifier, self.members[key]
            classifier = Classifier(sharing_weights(shared.network, member.weights), shared.architecture, shared.schema)
            self._models[key] = AdaptedModel(classifier, member.record)
        return self._models[key]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each task: the rows that it had, its forecast if the method gives one, and its ``cautions``."""
        members = self.members.values()
        return pd.DataFrame([member.figures() | {"cautions": " ".join(member.cautions)} for member in members])

    def __repr__(self) -> str:
        shown = sorted(self.members.values(), key=lambda member: not member.cautions)[:_MOST_SHOWN]
        cautions = dict.fromkeys(caution for member in shown for caution in member.cautions)
        numbers = {caution: str(number) for number, caution in enumerate(cautions, 1)}
        records = [
            member.figures() | {"cautions": ", ".join(map(numbers.__getitem__, member.cautions))} for member in shown
        ]
        doubted = sum(bool(member.cautions) for member in self.members.values())
        lines = [f"{self.classifier.architecture.method} at {counted(len(self), 'task')}, {doubted:,} with cautions:"]
        lines += [as_table(records), *[f"The summary has {len(self) - len(shown):,} more."] * (len(self) > len(shown))]
        return "\n".join(lines + [f"{number}: {printable(caution)}" for caution, number in numbers.items()])

    def find_task_columns(self, table: pd.DataFrame) -> list[Any]:
        return find_columns(table, self.task_columns, "the task, which chooses a row's model")

    def routes(self, tasks: CodedColumn) -> Routes:
        nameless, *places = places_by_code(tasks.codes, len(tasks.keys))
        if len(nameless):
            warn(f"No task is named in {counted(len(nameless), 'row')}. They get the rule for an unknown task.")
        pairs = zip(tasks.keys, places, strict=True)
        return [(own, self._model(key).classifier.network) for key, own in pairs if key in self.members]

    def record_of(self, key: str) -> TaskRecord:
        return self.members[key].record if key in self.members else self.shared.record

    @property
    def aim(self) -> Bounds | None:
        return next(iter(self.members.values())).record.aim

    def strangers(self, named: Mapping[str, Any]) -> list[Any]:
        return [name for key, name in named.items() if key not in self.members]

    def remarks_on(self, named: Mapping[str, Any]) -> list[str]:
        if not (strangers := self.strangers(named)):
            return []
        return [
            f"There is no model of {quoted(strangers)}, so the rule for an unknown task decides there, and may leave "
            "a wider gap." + " A leading zero counts: 041 is not 41." * any(str(name).isdigit() for name in strangers)
        ]

    def updated_by(self, newer: "AdaptedTasks") -> "AdaptedTasks":
        """Give these models, with those of ``newer`` added or in their place. Both must be of one checkpoint.

        A task keeps its model, with a warning, if ``newer`` had no row of it that could be used.
        """
        (settings, tensors), (other_settings, others) = map(AdaptedTasks._origin, (self, newer))
        way_out = "Adapt all tasks together, into a new folder."
        if settings != other_settings or not all(tensor.equal(others[name]) for name, tensor in tensors.items()):
            raise InputError(f"The earlier models are of another checkpoint. {way_out}")
        if joint_key(self.task_columns) != joint_key(newer.task_columns):
            raise InputError(
                f"The earlier tasks are of {quoted(self.task_columns)}, not of {quoted(newer.task_columns)}. {way_out}"
            )
        idle = (key for key, member in newer.members.items() if not len(member.record.used_rows))
        if kept := {key: self.members[key] for key in idle if key in self.members}:
            warn(
                f"No new row of {quoted(own.name for own in kept.values())} could be used, so the earlier model stays."
            )
        return AdaptedTasks(self.shared, self.task_columns, self.members | newer.members | kept)

    def rows_of(self, name: Any, table: Table) -> Table:
        """Give one task's rows. A table without the task column is taken to be all of that task."""
        cells = with_index_as_columns(table.cells)
        if not set(map(normalise, cells.columns)).issuperset(map(normalise, self.task_columns)):
            return table
        tasks, key = code_tasks(cells, self.task_columns), self._keys[joint_key(name)]
        if key not in tasks.keys:
            raise InputError(f"No row is of {name!r}. The rows are of {quoted(tasks.names)}.")
        return table._replace(cells=table.cells[tasks.codes == tasks.keys.index(key)])

    def _origin(self) -> tuple[Any, dict[str, Tensor]]:
        classifier, forecaster = self.classifier, next(iter(self.members.values())).record.forecaster
        return (
            classifier.architecture,
            classifier.schema,
            forecaster and forecaster.aim,
        ), classifier.network.state_dict()

    def save(self, folder: str | PathLike[str]) -> None:
        """Write all models as one JSON and one safetensors file. Those that were there stay whole until then."""
        description, tensors = self.shared.to_files()
        records = [member.record.to_files() for member in self.members.values()]
        pairs = list(zip(self.members.items(), records, strict=True))
        tasks = {key: {name: getattr(member, name) for name in _PLAIN} | plain for (key, member), (plain, _) in pairs}
        own = _packed([member.weights | more for (_, member), (_, more) in pairs])
        write_model(Path(folder), description | {"task_columns": self.task_columns, "tasks": tasks}, tensors | own)

    @classmethod
    def from_files(
        cls, description: dict[str, Any], tensors: dict[str, Tensor], network: nn.Module | None
    ) -> "AdaptedTasks":
        """Build what `save` wrote, around the user's own network if it had one."""
        members, unpacked = {}, _unpacked(tensors)
        shared = AdaptedModel.from_files(description, tensors, network)
        for (key, plain), own in zip(description["tasks"].items(), unpacked, strict=True):
            record = TaskRecord.from_files(plain, own, shared.classifier.schema.label_type)
            members[key] = Member(**{name: plain[name] for name in _PLAIN}, weights=own, record=record)
        return cls(shared, description["task_columns"], members)


def _packed(tasks: list[Weights]) -> dict[str, Tensor]:
    """Join the tasks' tensors of each name into one, with the number of values that is each task's."""
    packed = {}
    for name in dict.fromkeys(name for own in tasks for name in own):
        packed[_VALUES + name] = torch.cat([own[name].reshape(-1) for own in tasks if name in own])
        packed[_SIZES + name] = torch.tensor([own[name].numel() if name in own else 0 for own in tasks])
    return packed


def _unpacked(tensors: dict[str, Tensor]) -> Iterable[Weights]:
    """Take what `_packed` gave out of ``tensors``, and give each task's, flat."""
    names = [name.removeprefix(_VALUES) for name in tensors if name.startswith(_VALUES)]
    columns = [tensors.pop(_VALUES + name).split(tensors.pop(_SIZES + name).tolist()) for name in names]
    return (
        {name: part for name, part in zip(names, own, strict=True) if len(part)} for own in zip(*columns, strict=True)
    )
