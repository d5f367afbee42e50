"""What every method shares: its tie to the data, its evaluation and its checkpoints."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import pandas as pd
import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_fairmeta.data.loaders import EvaluationLoader, TrainingLoader
from lightning_fairmeta.data.reading import TableLike
from lightning_fairmeta.data.schema import Schema
from lightning_fairmeta.deploy.blueprint import Blueprint
from lightning_fairmeta.deploy.model import AdaptedModel
from lightning_fairmeta.deploy.rows import NewTask
from lightning_fairmeta.errors import DivergedError, InputError, check_amounts, check_counts, listing, notify
from lightning_fairmeta.functional.episodes import (
    Episodes,
    Rows,
    append_groups,
    check_episodes,
    clear_padding,
    count_constraints,
)
from lightning_fairmeta.functional.neighbours import Neighbours
from lightning_fairmeta.functional.networks import as_scores, build_mlp, evaluating
from lightning_fairmeta.methods import checkpoints, trainers
from lightning_fairmeta.methods.evaluation import MOSTLY, neighbours_of, record_episodes, summarise
from lightning_fairmeta.methods.outer_loop import seeded_step
from lightning_fairmeta.methods.progress import Progress
from lightning_fairmeta.methods.seen_tasks import SeenTasks
from lightning_fairmeta.namespaces import LightningModule

_ON_PROGRESS_BAR = ("train/loss", "val/accuracy", "val/disc")
_FLATTERED_BY_CONSTANTS = {f"val/{key}" for key in ("dbc", "disc", "true_gap", "opportunity_gap", "odds_gap", "cons")}


class MetaLearner(LightningModule):
    """A method that learns on some tasks and is judged, after adapting, on others.

    A subclass gives ``training_step``, ``configure_optimizers``, ``_query_logits`` and ``_adapted_network``.
    """

    network: nn.Module
    _held_out_from: ClassVar[tuple[str, ...]] = ("train",)
    """The splits that shape the model, and on whose tasks it therefore must not be tested."""
    _uses_unlabelled: ClassVar[bool] = False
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
        super().__init__()
        if network is not None and not isinstance(network, nn.Module):
            raise InputError(f"network must be a torch.nn.Module, but is a {type(network).__name__}.")
        if num_groups is not None:
            check_counts(2, num_groups=num_groups)
        if isinstance(hidden, int):
            raise InputError(f"hidden={hidden} must be a list with each hidden layer's width, such as [{hidden}].")
        for width in hidden:
            check_counts(1, hidden=width)
        check_amounts(max_grad_norm=max_grad_norm or 0)
        if max_grad_norm == 0:
            raise InputError("max_grad_norm=0 would stop all learning. Give None for no clipping.")
        self.automatic_optimization = False
        self._max_grad_norm, self._step_seed = max_grad_norm, 0
        self.network = network  # type: ignore[assignment]
        self._own_network = network is not None
        self._num_groups, self._hidden, self._group_aware = num_groups, [int(width) for width in hidden], group_aware
        self._schema: Schema | None = None
        self._seen = SeenTasks()
        self._fitted = False
        self._progress = Progress()
        self._records: list[pd.DataFrame] = []
        self._task_figures: dict[str, pd.DataFrame] = {}
        self._neighbours: dict[int, list[Neighbours | None]] = {}
        self._checks_batches = True
        self._said: set[str] = set()

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notify(message)

    def _keep_plain_settings(self, without: Sequence[str] = ()) -> None:
        """Reduce the saved hyper-parameters to what loads with ``weights_only=True``, less a preset's fixed ones."""
        for name in without:
            del self.hparams[name]
        for name, value in list(self.hparams.items()):
            try:
                self.hparams[name] = checkpoints.plain_setting(value)
            except TypeError:
                del self.hparams[name]
        self._hparams_initial = copy.deepcopy(self.hparams)

    @property
    def trainer(self) -> Trainer:
        return LightningModule.trainer.fget(self)  # type: ignore[attr-defined]

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # No hook runs early enough to set a default number of steps.
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if hasattr(trainer, "fit_loop"):
            trainers.prepare(trainer)  # type: ignore[arg-type]

    @property
    def _known_schema(self) -> Schema:
        if self._schema is None:
            raise InputError("The model has not been fitted. Call Trainer.fit, or load_from_checkpoint.")
        return self._schema

    def setup(self, stage: str) -> None:
        """Size the model from the data, unless an earlier fit or a checkpoint has."""
        self._progress, self._neighbours = Progress(), {}
        if self._fitted:
            return
        self._step_seed = torch.initial_seed() % 2**31
        data = trainers.episodic_data(self.trainer)
        if data is not None and self._num_groups not in (None, data.num_groups):
            raise InputError(
                f"num_groups={self._num_groups}, but the data holds {listing(data._schema.group_names)}. "
                "Leave num_groups out."
            )
        self._bind(data._schema if data else self._schema_of_loader())

    def _schema_of_loader(self) -> Schema:
        if self._num_groups is None:
            raise InputError("With a loader of your own, give the model num_groups=. Or pass an EpisodicDataModule.")
        shape = None if self._own_network else list(self._sample().support.features.shape[2:])
        return Schema.of_codes(shape, self._num_groups)

    def _sample(self) -> Episodes:
        """Give a batch like those to come."""
        batch = trainers.first_batch(self.trainer)
        check_episodes(batch, self._schema.num_groups if self._schema else self._num_groups or 2)
        return batch

    def _bind(self, schema: Schema) -> None:
        """Take over a schema, and build what depends on it."""
        before, self._schema = self._schema, schema
        if self._own_network:
            return
        if schema.feature_shape is None or len(schema.feature_shape) != 1:
            raise InputError(
                f"The default network takes flat rows, but a row has shape {tuple(schema.feature_shape or ())}. "
                "Give a network of your own with network=."
            )
        if before is None or (before.feature_shape, before.num_groups) != (schema.feature_shape, schema.num_groups):
            inputs = schema.feature_shape[0] + self._group_aware * count_constraints(schema.num_groups)
            self.network = build_mlp(inputs, self._hidden).to(self.device, self.dtype)  # type: ignore[arg-type]

    def _network_rows(self, rows: Rows) -> Rows:
        """Give rows as the network takes them."""
        features, dtype = rows.features, next(self.network.parameters()).dtype
        if features.dtype != dtype and (features.is_floating_point() or not self._own_network):
            features = features.to(dtype)
        if self._group_aware:
            features = append_groups(features, rows.groups, self._known_schema.num_groups)
        return rows if features is rows.features else rows._replace(features=features)

    def _network_support(self, support: Rows) -> Rows:
        """Give rows to adapt on. Those of one class are masked: they would only teach that one answer."""
        positives = (support.mask & (support.targets == 1)).sum(1, keepdim=True)
        mixed = (positives > 0) & (positives < support.mask.sum(1, keepdim=True))
        return self._network_rows(support._replace(mask=support.mask & mixed))

    def _training_episodes(self, batch: Episodes) -> Episodes:
        """Give a training batch as the network takes it. Only a user's own loader needs checking."""
        if self._checks_batches:
            check_episodes(batch, self._known_schema.num_groups)
        return Episodes(self._network_rows(batch.support), self._network_rows(batch.query))

    def on_fit_start(self) -> None:
        self._fitted = True
        if data := trainers.episodic_data(self.trainer):
            for split in self._held_out_from:
                self._seen.add(split, data._table.hashes(data._tasks(split)))
            if seen := self._seen.among(data._table.hashes(data._tasks("val")), ["train"]):
                notify(f"The model trained on the validation tasks {listing(seen)}, so their figures flatter it.")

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

    def _check_evaluation(self, split: str, shaping: Sequence[str]) -> None:
        """Refuse an evaluation whose figures would mislead."""
        if not self._fitted:
            notify("The model has not been fitted, so these figures are of its initial weights.")
        loaders = trainers.current_loader(self.trainer)
        for loader in loaders if isinstance(loaders, list | tuple) else [loaders]:
            if not isinstance(loader, EvaluationLoader):
                continue
            if self._known_schema.encoder and loader.store.schema != self._schema:
                raise InputError("This loader encodes rows unlike the model. Give the Trainer the DataModule itself.")
            if seen := self._seen.among(loader.table.hashes(loader.tasks), shaping):
                raise InputError(
                    f"The model learned from the {split} tasks {listing(seen)}, so its figures there would flatter it. "
                    f"Use the split and seed of its training, or name unseen tasks in {split}_tasks."
                )

    def on_validation_start(self) -> None:
        self._records = []
        if self.trainer.state.fn != "fit":
            self._check_evaluation("val", ["train"])

    def on_test_start(self) -> None:
        self._records = []
        self._check_evaluation("test", self._held_out_from)

    def on_predict_start(self) -> None:
        self.on_test_start()

    def _log_progress(self, **more: Tensor | None) -> None:
        """Log the figures since the last time. ``more`` adds some, or withholds one as None."""
        self._check_finite()
        figures = self._progress.report(
            self._known_schema.num_groups, lambda sums: trainers.average(self.trainer, sums)
        )
        for name, value in (figures | more).items():
            if value is not None:
                self.log(f"train/{name}", value, prog_bar=f"train/{name}" in _ON_PROGRESS_BAR, batch_size=1)

    def _check_finite(self) -> None:
        learned = [*self.parameters(), *self.buffers(recurse=False)]
        if not self._progress.is_finite() or not all(tensor.isfinite().all() for tensor in learned):
            raise DivergedError(
                f"The loss or the weights were not finite by step {self.global_step}, so the run stops; earlier "
                "checkpoints stay as they are. Lower inner_lr or meta_lr, set max_grad_norm, or look for NaN in "
                "the features, the network or the constraint."
            )

    def _query_logits(self, batch: Episodes, unlabelled: Sequence[Rows] = ()) -> Tensor:
        """Adapt to each task and give the logits of its query rows, leaving the model as it was."""
        raise NotImplementedError

    def _adapted_network(self, support: Rows, unlabelled: Rows | None) -> nn.Module:
        """Adapt to one task, and give a whole classifier that shares no tensor with the model."""
        raise NotImplementedError

    def adapt(self, rows: TableLike | Rows | None = None, unlabelled: TableLike | Rows | None = None) -> AdaptedModel:
        """Give a new task its own model. This needs no Trainer and no training data, and leaves the model as it is.

        Where there are no labelled rows, or they hold one class or one group, it warns and falls back on what
        was meta-learned.

        Args:
            rows: The task's labelled rows: a DataFrame or a path, or `Rows` for data that is no table.
            unlabelled: More rows of the task, with their group. `DecisionPDFM` measures the task's gap on them.
        """
        if not self._fitted:
            raise InputError("The model has not been fitted. Call Trainer.fit, or load_from_checkpoint.")
        task = NewTask.read(self._known_schema, rows, unlabelled)
        for remark in task.shortcomings(self._uses_unlabelled):
            notify(remark)
        support, others = (Rows(*(part.to(self.device) for part in own)) for own in (task.support, task.unlabelled))
        with evaluating(self):
            network = self._adapted_network(support, others)
        if not all(tensor.isfinite().all() for tensor in network.parameters()):
            raise DivergedError("Adapting gave weights that are not finite. Look for extreme values in the rows.")
        used = task.fingerprints(self._uses_unlabelled)
        site = AdaptedModel(network.cpu(), self._blueprint(), self._known_schema, used)
        self._check_adapted(site, task)
        return site

    def _check_adapted(self, site: AdaptedModel, task: NewTask) -> None:
        """Warn where the task's own rows show that the method missed its aim."""

    def _blueprint(self) -> Blueprint:
        """Describe what `_adapted_network` gives, so that it can be rebuilt without this class."""
        return Blueprint(type(self).__name__, None if self._own_network else self._hidden, bool(self._group_aware))

    def _checked_logits(self, batch: Episodes, batch_idx: int) -> Tensor:
        loader, unlabelled = trainers.current_loader(self.trainer), []
        if isinstance(loader, EvaluationLoader):
            unlabelled = loader.unlabelled(batch_idx) if self._uses_unlabelled else []
        else:
            check_episodes(batch, self._known_schema.num_groups)
            batch = Episodes(*map(clear_padding, batch))
        logits = self._query_logits(batch, unlabelled).cpu()
        if not (logits.isfinite() | ~batch.query.mask.cpu()).all():
            # NaN is never above 0, so these rows would pass for fair and constant decisions.
            raise DivergedError(
                "Adapting gave scores that are not finite. Lower inner_lr, or look for NaN in the data."
            )
        return logits

    def validation_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> None:
        logits, query = self._checked_logits(batch, batch_idx), Rows(*(part.cpu() for part in batch.query))
        loader = trainers.current_loader(self.trainer)
        if isinstance(loader, EvaluationLoader):
            tasks: list[Any] = [loader.table.task_names[draw.task] for draw in loader.batches[batch_idx]]
            # The draws are fixed, so their neighbours are found once.
            if batch_idx not in self._neighbours:
                self._neighbours[batch_idx] = neighbours_of(query)
            neighbours = self._neighbours[batch_idx]
        else:
            tasks = [f"{self.global_rank}.{dataloader_idx}.{batch_idx}.{place}" for place in range(len(logits))]
            neighbours = neighbours_of(query)
        self._records.append(record_episodes(logits, query, self._known_schema.num_groups, neighbours, tasks))

    def test_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> pd.DataFrame:
        """Give each scored row's ``index``, ``task`` and ``score``; a score above .5 is a positive decision.

        With a loader of your own, ``task`` and ``index`` are the row's place in the batch.
        """
        logits = self._checked_logits(batch, batch_idx)
        mask, loader = batch.query.mask.cpu(), trainers.current_loader(self.trainer)
        if isinstance(loader, EvaluationLoader):
            rows = loader.identify(batch_idx)
        else:
            rows = pd.DataFrame(mask.nonzero().flip(1).numpy(), columns=["index", "task"])
        return rows.assign(score=as_scores(logits[mask]).numpy())

    def _log_records(self, prefix: str) -> None:
        records = [frame for frame in trainers.gather(self.trainer, self._records) if len(frame)]
        self._records = []
        if records:
            self._task_figures[prefix] = pd.concat(records).groupby("task", sort=False).mean()
            figures = summarise(self._task_figures[prefix])
            if self.trainer.sanity_checking:
                # It covers only some tasks, before any training.
                del self._task_figures[prefix]
            elif figures["constant"] >= MOSTLY and (keys := trainers.monitored(self.trainer) & _FLATTERED_BY_CONSTANTS):
                self._say_once(
                    f"The model gives nearly all rows one decision, which {listing(sorted(keys))} rewards. "
                    "Monitor 'val/guarded_gap' instead, which is then 1."
                )
            for name, value in figures.items():
                key = f"{prefix}/{name}"
                self.log(key, torch.tensor(value, device=self.device), prog_bar=key in _ON_PROGRESS_BAR, sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        self._log_records("val")

    def on_test_epoch_end(self) -> None:
        self._log_records("test")

    def _structure(self) -> dict[str, Any]:
        """Give the settings without which a checkpoint's weights would mean something else."""
        return {"network": "your own" if self._own_network else self._hidden, "group_aware": bool(self._group_aware)}

    def _describe(self) -> dict[str, Any]:
        """Give, in plain types, all that the model has learned beside its tensors."""
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "method": type(self).__name__,
            "structure": self._structure(),
            "schema": self._known_schema.to_plain(),
            "seen_tasks": self._seen.to_plain(),
            "step_seed": self._step_seed,
        }

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        """Take over a description, and make room for the tensors of ``state``."""
        self._fitted, self._seen, self._step_seed = True, SeenTasks(entry["seen_tasks"]), entry["step_seed"]
        self._bind(Schema.from_plain(entry["schema"]))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        # Under ddp_spawn the state dict is all that returns to the parent, whose model was never sized.
        state = super().state_dict(*args, **kwargs)
        if self._fitted and hasattr(state, "_metadata") and not args and not kwargs.get("prefix"):
            state._metadata[""][checkpoints.KEY] = self._describe()
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        metadata = getattr(state_dict, "_metadata", {}).get("", {})
        if checkpoints.KEY in metadata:
            self._restore(checkpoints.read_entry(metadata), state_dict)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_finite()
        checkpoint[checkpoints.KEY] = self._describe()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = checkpoints.read_entry(checkpoint)
        for name, here in self._structure().items():
            if (saved := entry["structure"].get(name)) == here:
                continue
            advice = f"Hand it back with {name}=" if saved == "your own" else "Build the model as it was trained"
            raise InputError(
                f"The checkpoint is of a {entry['method']} whose {name} is {saved}, but this model's is {here}. "
                f"{advice}; a checkpoint holds weights and no code."
            )
        self._restore(entry, checkpoint["state_dict"])
