"""The models of many tasks, as users get them: a mapping with a record of decisions."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd
from torch import Tensor, nn

from lightning_fairmeta.auditing.request import MIN_CELL
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.core.bounds import MinRatio
from lightning_fairmeta.core.capacities import Capacities
from lightning_fairmeta.core.codebook import code_tasks, find_columns, joint_key, normalise
from lightning_fairmeta.core.sums import Criterion
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.serving.adapted_model import AdaptedModel
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.folder import list_versions
from lightning_fairmeta.serving.history import audit_record
from lightning_fairmeta.serving.lineage import Lineage
from lightning_fairmeta.serving.merging import save_tasks
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.record import Record
from lightning_fairmeta.serving.replacing import about_lost_capacities
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.task import Task
from lightning_fairmeta.serving.task_checks import check_many_tasks, check_new_tasks
from lightning_fairmeta.serving.updating import update_tasks
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike
from lightning_fairmeta.tables.terminal import as_table, printable

_MOST_SHOWN = 20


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
        fit_capacity: float | None = None,
    ) -> None:
        super().__init__(network, architecture, schema, seen, tasks)
        self.fit_capacity = fit_capacity
        self.record = Record()
        self.lineage = Lineage()

    def _followed_by(self, tasks: Mapping[str, Task], record: Record) -> "AdaptedTasks":
        """Return the next models, which will save these as an earlier version."""
        later = self._with_tasks(tasks)
        later.record = record
        # Without their record, which the later models have too.
        earlier = self._with_tasks(self.tasks)
        earlier.version = self.version
        later.lineage = self.lineage.after(earlier, self.record.last_period)
        return later

    def _with_tasks(self, tasks: Mapping[str, Task]) -> "AdaptedTasks":
        return AdaptedTasks(self.network, self.architecture, self.schema, self.seen, tasks, self.fit_capacity)

    @property
    def versions(self) -> pd.DataFrame:
        """The versions in the folder that these models were last loaded from or saved to, with the current one last.

        Each has the time at which it was ``saved``, in UTC, and the ``last_period`` that was recorded by then.
        """
        return list_versions(self.lineage.revisions)

    @property
    def own_capacities(self) -> dict[str, float]:
        """The capacities that are not the fit's, by their task's key."""
        shares = {key: task.capacity for key, task in self.tasks.items()}
        return {key: share for key, share in shares.items() if share and share != self.fit_capacity}

    @cached_property
    def _keys(self) -> dict[str, str]:
        # The name of a task of several columns joins its parts.
        return {normalise(task.name): key for key, task in self.tasks.items()} | {key: key for key in self.tasks}

    @cached_property
    def _models(self) -> dict[str, AdaptedModel]:
        models = {}
        for key, task in self.tasks.items():
            alone = {AdaptedModel.KEY: replace(task, name=None, cautions=[])}
            models[key] = AdaptedModel(self.network, self.architecture, self.schema, self.seen, alone)
            models[key].version = self.version
        return models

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
    def _has_capacities(self) -> bool:
        return any(task.capacity for task in self.tasks.values())

    def _figures(self, task: Task) -> dict[str, Any]:
        if task.forecaster and self._has_capacities:
            return task.figures() | {"capacity": task.capacity}
        return task.figures()

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each task: the rows that it had, any forecast and ``capacity``, and its ``cautions``."""
        return pd.DataFrame(
            [self._figures(task) | {"cautions": " ".join(task.cautions)} for task in self.tasks.values()]
        )

    def __repr__(self) -> str:
        shown = sorted(self.tasks.values(), key=lambda task: not task.cautions)[:_MOST_SHOWN]
        cautions = dict.fromkeys(caution for task in shown for caution in task.cautions)
        numbers = {caution: str(number) for number, caution in enumerate(cautions, 1)}
        rows = []
        for task in shown:
            listed = ", ".join(numbers[caution] for caution in task.cautions)
            rows.append(self._figures(task) | {"cautions": listed})
        cautioned = sum(bool(task.cautions) for task in self.tasks.values())
        lines = [
            f"{self.architecture.method} at {counted(len(self), 'task')}, {cautioned:,} with cautions:",
            as_table(rows),
        ]
        if len(self) > len(shown):
            lines.append(f"The summary has {len(self) - len(shown):,} more.")
        return "\n".join(lines + [f"{number}: {printable(caution)}" for caution, number in numbers.items()])

    def task_columns_in(self, cells: pd.DataFrame) -> list[Any]:
        return find_columns(cells, self.seen.columns, "the task, which chooses a row's model")

    def key_for(self, key: str | None) -> str | None:
        return key if key in self.tasks else None

    def capacity_for(self, key: str | None) -> float | None:
        return self.fit_capacity if key is None else super().capacity_for(key)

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
        capacity: Capacities = None,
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
                A column ``version`` beside it says which rules made them.
            window: Hold the gap of the last so many periods, and not that of all so far.
            capacity: The share to select from now on: one for all tasks, or a mapping for some.
            check: Refuse rows that `predict` would refuse, and groups that are not spelled as in training.
            overwrite: Replace the counts of a period that is already recorded. Empty decisions withdraw it.
        """
        tasks, record = update_tasks(
            self, self.record, rows, period, decision, window, capacity, check, overwrite, Dialect.of(dialect)
        )
        return self._followed_by(tasks, record)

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

        The record stays. A task keeps its model, with a warning, if ``newer`` had only a few stray rows of it.

        Args:
            check: With False, take every new model, also one of few rows or with a name like that of another.
        """
        way_out = "Adapt all tasks together."
        if not self._is_of_same_fit(newer):
            raise InputError(f"The earlier models are of another fit. {way_out}")
        if not self.seen.has_columns(newer.seen.columns):
            raise InputError(
                f"The earlier tasks are of {quoted(self.seen.columns)}, not of {quoted(newer.seen.columns)}. {way_out}"
            )
        kept = {}
        if check:
            self._check_newer(newer)
            for key, task in newer.tasks.items():
                earlier = self.tasks.get(key)
                if earlier and not task.can_replace(earlier, self.architecture.corrected, self.schema.num_groups):
                    kept[key] = earlier
        if kept:
            warn(
                f"There are too few new rows of {quoted(task.name for task in kept.values())}, so the earlier model "
                "stays. To replace it, give more rows of each group, or pass check=False."
            )
        later = self._followed_by(self.tasks | newer.tasks | kept, self.record.followed_by(newer.record))
        later.seen = newer.seen
        names = {key: task.name for key, task in later.tasks.items()}
        warn(*about_lost_capacities(self.own_capacities, later.own_capacities, names))
        return later

    def _check_newer(self, newer: "AdaptedTasks") -> None:
        """Refuse models that contradict the record, or add a task which is probably a known one."""
        conflicts = self.record.conflicts_with(newer.record)
        if len(conflicts):
            raise InputError(
                f"Both have recorded the period {quoted(conflicts['period'].unique())} at "
                f"{quoted(conflicts['name'].unique())}, with other counts. To take the newer, pass check=False."
            )
        added = {key: task.name for key, task in newer.tasks.items() if key not in self.tasks}
        check_new_tasks(added, {key: task.name for key, task in self.tasks.items() if key not in newer.tasks})

    def _is_of_same_fit(self, other: "AdaptedTasks") -> bool:
        def settings(models: AdaptedTasks) -> tuple[Any, ...]:
            forecaster = next(iter(models.tasks.values())).forecaster
            # A task's own capacity takes the place of the fit's operating point.
            aim = replace(forecaster.aim, capacity=models.fit_capacity, miss_cost=1.0) if forecaster else None
            return models.architecture, models.schema, aim

        tensors = other.network.state_dict()
        same_tensors = (tensor.equal(tensors[name]) for name, tensor in self.network.state_dict().items())
        return settings(self) == settings(other) and all(same_tensors)

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Make these the current models of a folder, which keeps its record and its earlier versions.

        Where another job has changed a task since these models were loaded, its change stays. If both have changed
        one, nothing is saved: load the folder again, and repeat the update.

        Args:
            overwrite: Also replace the models of another fit or job, and the counts of a period that was mended.
        """
        self.lineage = save_tasks(Path(folder), self, self.record, self.lineage, overwrite)

    def to_files(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        description, tensors = super().to_files()
        return description | {"kind": self.kind, "fit_capacity": self.fit_capacity}, tensors

    @classmethod
    def from_files(cls, description: dict[str, Any], tensors: dict[str, Tensor], network: nn.Module | None) -> Self:
        models = super().from_files(description, tensors, network)
        models.fit_capacity = description["fit_capacity"]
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
