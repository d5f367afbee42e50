"""The DataModule."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta._lightning import LightningDataModule
from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.data.dataset import Items
from lightning_fairmeta.data.loaders import EvaluationLoader, TrainingLoader
from lightning_fairmeta.data.sampling import EvaluationSampler, TrainingSampler
from lightning_fairmeta.data.splits import LEFT_OUT, check_held_out, check_training_tasks, find_tasks
from lightning_fairmeta.data.store import RowStore
from lightning_fairmeta.data.table import TaskTable, built_in_named
from lightning_fairmeta.data.tasks import TaskSet
from lightning_fairmeta.data.ways import WaysTable, draw_tasks, ways_options
from lightning_fairmeta.errors import InputError, check_aligned, check_amounts, check_counts, check_flags, quoted, warn
from lightning_fairmeta.features import dataset_columns
from lightning_fairmeta.features.roles import Roles
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Episodes, Rows
from lightning_fairmeta.labels import TargetType, label_class
from lightning_fairmeta.processes import Processes
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.kinds import Kind
from lightning_fairmeta.tables.reading import ArrowTable

Name = str | int | float
Value = Name | bool
# Bounds on the sample of whole tasks that a correction holds in memory.
_MOST_TASKS = {"train": 200, "val": 40, "test": 40}
_MOST_VALUES = 2**24
_LEAST_BATCHES = 8
UNLABELLED = 0.5
"""The default share of a held-out task's other rows that a method with a correction gets without labels."""


class EpisodicDataModule(LightningDataModule):
    """One table of many small tasks, split by task and served as `Episodes`.

    A training episode has ``2 * shots`` support and ``4 * shots`` query rows of one task. A thin task gives a
    smaller, masked one. Validation and test score a task's rows outside the support, on fixed draws.

    Args:
        table: A path, a table of pandas, polars or pyarrow, or a built-in name: adult,
            adult-occupation, bank or communities.
        task: The column, or columns, that say which task a row belongs to.
        target: The label column.
        positive: The favourable label; by default 1, True or yes. A list makes one class of several values.
        sensitive: The protected column. Several form their intersections.
        drop: Columns that are no features.
        target_type: binary; multiclass, where each value of the label is a class; or continuous, for a number.
        kinds: Overrides what a column is taken for: number, category or date.
        missing: Codes that stand for a missing value, such as -999: a list for all features, or a list for each of
            some columns.
        check: Refuse a table that would give a misleading model, such as one with a copy of the label or of the
            protected column. It holds for every fit on this data.
        shots: Half the number of support rows.
        tasks_per_batch: Episodes in a training batch, on each process. Evaluation may use larger batches.
        steps_per_epoch: Batches between two validations.
        val_tasks: A share below 1, a count, or a name or list of names.
        test_tasks: The same, for the test.
        seed: Fixes the splits and every episode. ``seed_everything`` changes neither.
        episode_seed: Gives other training episodes, with the same splits and the same draws of held-out tasks.
        balance_classes: Draw shots support rows of each class, instead of rows as they come.
        min_rows: Tasks with fewer rows are left out.
        unlabelled: The share of a held-out task's other rows that a method may use without labels. They are not scored.
            By default half for a method that uses such rows, as DecisionPDFM does, and otherwise none.
        draws: Supports drawn for each held-out task. By default 5, and fewer where there are many tasks.
        max_scored_rows: The most rows scored in one draw.
        encoding: Of a text file, such as cp1250. This and the next five settle what the table leaves open.
        separator: Between a text file's cells.
        header_row: The line that names the columns, counted from 1.
        sheet: The name of a workbook's sheet.
        decimal: The decimal mark, a point or a comma.
        day_first: Whether 01/02/2024 is the first of February.

    Examples:
        >>> data = EpisodicDataModule("adult-occupation", shots=5)
        >>> data.describe()["split"].value_counts().to_dict()
        {'train': 10, 'val': 2, 'test': 2}
        >>> next(iter(data.train_dataloader())).query.mask.shape
        torch.Size([8, 20])
    """

    def __init__(
        self,
        table: str | Path | pd.DataFrame | ArrowTable,
        task: Name | list[Name] | None = None,
        target: Name | None = None,
        positive: Value | list[Value] | None = None,
        sensitive: Name | list[Name] | None = None,
        drop: Name | list[Name] | None = None,
        *,
        target_type: TargetType = "binary",
        kinds: Mapping[str, Kind] | None = None,
        missing: Value | list[Value] | Mapping[str, Value | list[Value]] | None = None,
        check: bool = True,
        shots: int = 10,
        tasks_per_batch: int = 8,
        steps_per_epoch: int = 200,
        val_tasks: float | str | list[Name] = 0.15,
        test_tasks: float | str | list[Name] = 0.15,
        seed: int = 0,
        episode_seed: int | None = None,
        balance_classes: bool = False,
        min_rows: int = 4,
        unlabelled: float | None = None,
        draws: int | None = None,
        max_scored_rows: int = 1500,
        encoding: str | None = None,
        separator: str | None = None,
        header_row: int | None = None,
        sheet: Name | None = None,
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
    ) -> None:
        super().__init__()
        check_counts(1, shots=shots, tasks_per_batch=tasks_per_batch, steps_per_epoch=steps_per_epoch)
        check_counts(1, max_scored_rows=max_scored_rows, draws=1 if draws is None else draws)
        check_counts(2, min_rows=min_rows)
        check_counts(0, seed=seed, episode_seed=0 if episode_seed is None else episode_seed)
        if unlabelled is not None:
            check_amounts(unlabelled=unlabelled)
            if unlabelled >= 1:
                raise InputError(f"unlabelled={unlabelled} would leave no row to score. Give a share below 1.")
        check_flags(check=check)
        check_held_out("val_tasks", val_tasks)
        check_held_out("test_tasks", test_tasks)
        self._source = table
        self.dataset: Items | None = None
        self._table_class: type[TaskTable] = TaskTable
        self._dialect = Dialect(encoding, separator, header_row, sheet, decimal, day_first)
        labels = label_class(target_type)
        labels.check_settings(positive, balance_classes)
        self._roles = Roles(
            as_list(task), target, positive, as_list(sensitive), as_list(drop), kinds or {}, labels, missing
        )
        self.check = check
        self.shots = int(shots)
        self.tasks_per_batch = int(tasks_per_batch)
        self.steps_per_epoch = int(steps_per_epoch)
        self.val_tasks = val_tasks
        self.test_tasks = test_tasks
        self.seed = int(seed)
        self.episode_seed = episode_seed
        self.balance_classes = balance_classes
        self.min_rows = min_rows
        self.unlabelled = unlabelled
        self.draws = draws
        self.max_scored_rows = max_scored_rows
        self._announced = False

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        tasks: Sequence[Any] | str | None = None,
        targets: Sequence[Any] | str | None = None,
        groups: Sequence[Any] | str | None = None,
        *,
        ways: int | None = None,
        features: str | Sequence[str] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> "EpisodicDataModule":
        """Serve a map-style data set, such as images or texts.

        An item is its features, a tuple that begins with them, or a dict, whose keys ``features`` names. ``tasks``,
        ``targets`` and ``groups`` each name a column or key, or hold one value for each item, in the data set's order.
        ``collate_fn`` makes a batch of items for a method's ``encoder``. ``options`` are those of the constructor.

        Without ``tasks``, it serves N-way episodes: each is of ``ways`` classes, by default 5, with ``shots`` support
        rows of each. ``val_tasks`` and ``test_tasks`` then hold out classes.
        """
        if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
            raise InputError(f"A {type(dataset).__name__} is no map-style data set: it needs __len__ and __getitem__.")
        if targets is None or groups is None:
            raise InputError("Give targets= and groups=, each with one value for each item of the data set.")
        if tasks is not None and ways is not None:
            raise InputError("ways= makes tasks out of the classes, but tasks= is given too. Leave out one of the two.")
        roles = {"tasks": tasks, "targets": targets, "groups": groups}
        given = {role: values for role, values in roles.items() if values is not None}
        keys = {role: key for role, key in given.items() if isinstance(key, str)}
        given |= {role: dataset_columns.from_dataset(role, key, dataset) for role, key in keys.items()}
        if leaking := set(as_list(features)) & {keys.get("targets"), keys.get("groups")}:
            raise InputError(f"features= names {quoted(leaking)}, which is the label or the group. Leave it out.")
        check_aligned(dataset=dataset, **given)
        columns = {}
        for name, values in given.items():
            if len(values) != len(dataset):
                raise InputError(f"{name} has {len(values)} values, but the data set has {len(dataset)} items.")
            items = values.tolist() if hasattr(values, "tolist") else values
            columns[name] = [item.tolist() if isinstance(item, torch.Tensor) else item for item in items]
        if tasks is None:
            options |= ways_options(options)
        frame = pd.DataFrame(columns)
        module = cls(frame, task="tasks", target="targets", sensitive="groups", **options)
        module.dataset = Items(dataset, as_list(features), collate_fn, keys)
        if tasks is None:
            ways = 5 if ways is None else ways
            module._source, names = draw_tasks(
                frame, ways, module.shots, module.val_tasks, module.test_tasks, module.seed
            )
            module._table_class = WaysTable
            module.val_tasks = names["val"]
            module.test_tasks = names["test"]
        return module

    @cached_property
    def task_table(self) -> TaskTable:
        """The table, which is read at first use."""
        return self._table_class(self._source, self._roles, self._dialect, self.dataset)

    @cached_property
    def task_set(self) -> TaskSet:
        """The table's tasks, which are split at first use."""
        return TaskSet(self.task_table, self.val_tasks, self.test_tasks, self.min_rows, self.seed, self.check)

    def with_settings(self, **changes: Any) -> "EpisodicDataModule":
        """Return a module with other settings over the same table, which is neither read nor warned of again."""
        variant = copy.copy(self)
        vars(variant).update(changes, task_table=self.task_table, _announced=True, trainer=None)
        vars(variant).pop("task_set", None)
        return variant

    def encoded_by(self, schema: Schema) -> "EpisodicDataModule":
        """Return a module that serves the same tasks as a model with that schema takes them."""
        variant = self.with_settings()
        variant.task_set.schema = schema
        return variant

    def unlabelled_share(self, corrected: bool) -> float:
        """Return ``unlabelled``, or else its default for a method with or without a correction."""
        if self.unlabelled is not None:
            return self.unlabelled
        return UNLABELLED if corrected else 0.0

    @property
    def num_features(self) -> int:
        """The number of values in an encoded row, for sizing a network of your own."""
        return int(np.prod(self.task_set.schema.feature_shape or 0))

    @property
    def num_outputs(self) -> int:
        """The number of values that a network must give for a row: one for each of several classes, or else one."""
        return self.task_table.labels.num_outputs

    @property
    def num_groups(self) -> int:
        """The number of protected groups."""
        return len(self.task_table.groups.keys)

    def describe(self) -> pd.DataFrame:
        """Return one row for each task: its split, its counts by label and group, and what was left out and why."""
        return self.task_set.describe(self.shots, self.balance_classes)

    def rows_of(self, task: Any) -> pd.DataFrame:
        """Return one task's usable rows as they stand in the table, to try ``adapt`` on a task that was held out."""
        return self.task_table.rows_of(find_tasks(self.task_table, [task], "rows_of"))

    def prepare_data(self) -> None:
        """Download a built-in data set, once for each node."""
        built_in = built_in_named(self._source)
        if built_in and built_in.remote:
            built_in.remote.fetch()

    def setup(self, stage: str | None = None) -> None:
        """Read and check the table, split its tasks, and fit the encoder."""
        if not self._announced and not self.task_table.quiet:
            self._warn_of_small_tasks()
        self._announced = True
        # A fitted model brings its own encoder, so a table for testing needs no training tasks. What a data set's
        # rows are depends on the method's encoder.
        if stage in (None, "fit") and self.dataset is None:
            _ = self.task_set.schema

    def train_dataloader(self) -> TrainingLoader:
        table = self.task_table
        tasks = self.task_set
        trainer = self.trainer
        check_training_tasks(table, tasks.splits)
        size_cap = getattr(trainer.lightning_module, "task_size_cap", None) if trainer else None
        seed = self.seed if self.episode_seed is None else int(self.episode_seed)
        sampler = TrainingSampler(table, tasks.of("train"), self.shots, self.balance_classes, seed, size_cap)
        store = self._store("train")
        if trainer:
            store = store.resident_on(trainer.strategy.root_device)
        done = trainer.global_step if trainer and trainer.state.fn == "fit" else 0
        processes = Processes.of(trainer)
        repeating = bool(getattr(trainer, "overfit_batches", 0))
        return TrainingLoader(store, sampler, self.tasks_per_batch, self.steps_per_epoch, processes, done, repeating)

    def val_dataloader(self) -> EvaluationLoader | list[Any]:
        fitting = self.trainer is None or self.trainer.state.fn == "fit"
        if fitting and not len(self.task_set.of("val")):
            return []
        return self.evaluation_loader("val", self.draws)

    def test_dataloader(self) -> EvaluationLoader:
        return self.evaluation_loader("test", self.draws)

    def predict_dataloader(self) -> EvaluationLoader:
        """Serve the first draw of each test task, so that no row is scored twice."""
        return self.evaluation_loader("test", times=1)

    def evaluation_loader(
        self, split: str, times: int | None, tasks_at_once: int = 0, most_draws: int | None = None
    ) -> EvaluationLoader:
        """Serve a split's tasks, each so many times, in batches of up to as many as the Trainer's model takes.

        With ``most_draws``, it serves no more than so many, evenly spread over the tasks.
        """
        table = self.task_table
        tasks = self.task_set.of(split)
        if not len(tasks):
            raise InputError(f"{split}_tasks holds no task. Give it a share, a count or names.")
        model: Any = self.trainer.lightning_module if self.trainer else None
        corrected = hasattr(model, "architecture") and model.architecture.corrected
        share = self.unlabelled_share(corrected)
        sampler = EvaluationSampler(table, self.shots, self.balance_classes, share, self.max_scored_rows, self.seed)
        draws = sampler.draw(split, tasks, times or min(5, max(1, 64 // len(tasks))))
        if most_draws:
            draws = draws[:: math.ceil(len(draws) / most_draws)]
        processes = Processes.of(self.trainer)
        # Each process keeps some batches, so that a sanity check and limit_val_batches still cover only a part.
        most = min(getattr(model, "tasks_at_once", tasks_at_once), len(draws) // (_LEAST_BATCHES * processes.count))
        loader = EvaluationLoader(table, self._store(split), draws, max(self.tasks_per_batch, most), processes)
        loader.suits_correction = corrected or self.unlabelled is not None
        return loader

    def whole_tasks(self, split: str, most_rows: int) -> list[Episodes]:
        """Return a split's tasks, each once with many query rows, the same on every process."""
        return list(self._whole_tasks(split, most_rows))

    def extended_tasks(self, split: str, most_rows: int, more_rows: int) -> list[Rows]:
        """Return the tasks of ``whole_tasks(split, most_rows)`` in its order, one by one, with up to ``more_rows``."""
        order = [draw.task for batch in self._whole_tasks(split, most_rows).batches for draw in batch]
        larger = self._whole_tasks(split, more_rows)
        positions = {draw.task: np.r_[draw.support, draw.scored] for batch in larger.batches for draw in batch}
        return [larger.store.gather(positions[task]) for task in order]

    def _whole_tasks(self, split: str, most_rows: int) -> EvaluationLoader:
        table = self.task_table
        store = self._store(split)
        shuffled = np.random.default_rng(self.seed).permutation(self.task_set.of(split))
        tasks = np.sort(shuffled[: _MOST_TASKS[split]])
        rows = min(most_rows, max(4 * self.shots, _MOST_VALUES // (store.row_size * max(1, len(tasks)))))
        draws = EvaluationSampler(table, self.shots, self.balance_classes, 0.0, rows, self.seed).draw(split, tasks, 1)
        return EvaluationLoader(table, store, draws, self.tasks_per_batch, Processes())

    def _warn_of_small_tasks(self) -> None:
        names = [self.task_table.task_names[task] for task in self.task_set.of(LEFT_OUT)]
        if names:
            warn(f"The task {quoted(names, 5)} has fewer than min_rows={self.min_rows} rows, and is left out.")

    def _store(self, split: str) -> RowStore:
        # A fitted model owns its encoder, whichever tasks this module would have fitted one on.
        schema = getattr(self.trainer.lightning_module, "schema", None) if self.trainer else None
        if not isinstance(schema, Schema):
            return self.task_set.store()
        store = self.task_set.store(schema)
        self.task_set.check_rows(schema, split)
        return store
