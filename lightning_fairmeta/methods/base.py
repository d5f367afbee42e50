"""What every method shares: the bookkeeping of training, and adapting to a new task."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_fairmeta.auditing.task_identity import AdaptedTask, tasks_in
from lightning_fairmeta.data.loaders import TrainingLoader
from lightning_fairmeta.deploy.blueprint import Blueprint
from lightning_fairmeta.deploy.model import AdaptedModel
from lightning_fairmeta.deploy.rows import NewTask
from lightning_fairmeta.errors import DivergedError, InputError, check_amounts, quoted, warn
from lightning_fairmeta.functional.episodes import (
    Episodes,
    Rows,
    check_episodes,
)
from lightning_fairmeta.functional.networks import evaluating
from lightning_fairmeta.methods import trainers
from lightning_fairmeta.methods.bound import NOT_FITTED
from lightning_fairmeta.methods.evaluated import EvaluatedModule
from lightning_fairmeta.methods.outer_loop import seeded_step
from lightning_fairmeta.methods.progress import Progress
from lightning_fairmeta.namespaces import LightningModule
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike


class MetaLearner(EvaluatedModule):
    """A method that learns on some tasks and is judged, after adapting, on others.

    A subclass gives ``training_step``, ``configure_optimizers``, ``_query_logits`` and ``_adapted_network``.
    """

    _task_size_cap: ClassVar[int | None] = None
    """Where set, the DataModule draws a task in proportion to its rows, up to this many."""
    _weight_argument: ClassVar[str | None] = None
    """The constructor's argument that is a fixed weight on fairness, which a comparison tunes."""

    def __init__(
        self,
        network: nn.Module | None,
        num_groups: int | None,
        hidden: Sequence[int],
        group_aware: bool,
        max_grad_norm: float | None,
    ) -> None:
        super().__init__(network, num_groups, hidden, group_aware)
        check_amounts(max_grad_norm=max_grad_norm or 0)
        if max_grad_norm == 0:
            raise InputError("max_grad_norm=0 would stop all learning. Give None for no clipping.")
        self.automatic_optimization = False
        self._max_grad_norm, self._progress, self._checks_batches = max_grad_norm, Progress(), True

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._progress = Progress()

    @property
    def trainer(self) -> Trainer:
        return LightningModule.trainer.fget(self)  # type: ignore[attr-defined]

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # No hook runs early enough to set a default number of steps.
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if hasattr(trainer, "fit_loop"):
            trainers.prepare(trainer)  # type: ignore[arg-type]

    def _training_episodes(self, batch: Episodes) -> Episodes:
        """Give a training batch as the network takes it. Only a user's own loader needs checking."""
        if self._checks_batches:
            check_episodes(batch, self._known_schema.num_groups)
        return Episodes(self._network_rows(batch.support), self._network_rows(batch.query))

    def on_fit_start(self) -> None:
        self._fitted = True
        if data := trainers.episodic_data(self.trainer):
            self._seen.add_columns(data._table.task_columns_hash)
            for split in self._held_out_from:
                self._seen.add(split, data._table.hashes(data._tasks(split)))
            if seen := self._seen.among(data._table.hashes(data._tasks("val")), ["train"]):
                warn(f"The model trained on the validation tasks {quoted(seen)}, so their figures flatter it.")

    def on_train_start(self) -> None:
        loader = self.trainer.train_dataloader
        self._checks_batches = not isinstance(loader, TrainingLoader)
        if isinstance(loader, TrainingLoader):
            self._seen.add("train", loader.table.hashes(loader.sampler.tasks))

    def _seeded_step(self) -> AbstractContextManager[None]:
        return (
            seeded_step([self._step_seed, self.global_step, self.global_rank]) if self._own_network else nullcontext()
        )

    def __getstate__(self) -> dict[str, Any]:
        # These hold this network's own tensors, and a copy makes its own when it trains.
        return super().__getstate__() | {"_backend": None, "_outer": None}

    def _log_progress(self, **more: Tensor | None) -> None:
        """Log the figures since the last time. ``more`` adds some, or withholds one as None."""
        self._check_finite()
        figures = self._progress.report(
            self._known_schema.num_groups, lambda sums: trainers.average(self.trainer, sums)
        )
        for name, value in (figures | more).items():
            if value is not None:
                self.log(f"train/{name}", value, prog_bar=name == "loss", batch_size=1)

    def _check_finite(self) -> None:
        learned = [*self.parameters(), *self.buffers(recurse=False)]
        if not self._progress.is_finite() or not all(tensor.isfinite().all() for tensor in learned):
            raise DivergedError(
                f"The loss or the weights were not finite by step {self.global_step}, so the run stops; earlier "
                "checkpoints stay as they are. Lower inner_lr or meta_lr, set max_grad_norm, or look for NaN in "
                "the features, the network or the constraint."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_finite()
        super().on_save_checkpoint(checkpoint)

    def _adapted_network(self, support: Rows, unlabelled: Rows | None) -> nn.Module:
        """Adapt to one task, and give a whole classifier that shares no tensor with the model."""
        raise NotImplementedError

    def adapt(
        self, rows: TableLike | Rows | None = None, unlabelled: TableLike | Rows | None = None, **dialect: Any
    ) -> AdaptedModel:
        """Give a new task its own model. This needs no Trainer and no training data, and leaves the model as it is.

        Where there are no labelled rows, or they hold one class or one group, it warns and falls back on what
        was meta-learned.

        Args:
            rows: The task's labelled rows: a DataFrame or a path, or `Rows` for data that is no table.
            unlabelled: More rows of the task, with their group. `DecisionPDFM` measures the task's gap on them.
            dialect: The options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.
        """
        if not self._fitted:
            raise InputError(NOT_FITTED)
        task = NewTask.read(self._known_schema, rows, unlabelled, Dialect(**dialect))
        for remark in task.shortcomings(self._uses_unlabelled):
            warn(remark)
        named = tasks_in(task.unread, self._seen.columns)
        self._check_new(named)
        support, others = (Rows(*(part.to(self.device) for part in own)) for own in (task.support, task.unlabelled))
        with evaluating(self):
            network = self._adapted_network(support, others)
        if not all(tensor.isfinite().all() for tensor in network.parameters()):
            raise DivergedError("Adapting gave weights that are not finite. Look for extreme values in the rows.")
        used = task.fingerprints(self._uses_unlabelled)
        own_task = AdaptedTask(self._seen.columns, sorted(named))
        site = AdaptedModel(network.cpu(), self._blueprint(), self._known_schema, used, own_task)
        self._check_adapted(site, task)
        return site

    def _check_new(self, named: dict[str, Any]) -> None:
        """Warn where the rows name several tasks, or one that shaped the model."""
        if len(named) > 1:
            warn(
                f"The rows are of {len(named):,} tasks: {quoted(named.values(), 3)}. They get one model, and a small "
                "gap over them all can hide each task's own. Give one task's rows."
            )
        if seen := self._seen.among(named, self._held_out_from):
            warn(
                f"The model learned from {quoted(seen, 3)}, so evaluating it on those rows of the training table "
                "flatters it. Evaluate on rows collected since, or try it on one of the test tasks."
            )

    def _check_adapted(self, site: AdaptedModel, task: NewTask) -> None:
        """Warn where the task's own rows show that the method missed its aim."""

    def _blueprint(self) -> Blueprint:
        """Describe what `_adapted_network` gives, so that it can be rebuilt without this class."""
        return Blueprint(type(self).__name__, None if self._own_network else self._hidden, bool(self._group_aware))
