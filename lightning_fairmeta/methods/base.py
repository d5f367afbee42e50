"""The one base class of the methods, which connects their parts to Lightning's hooks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_fairmeta import _lightning
from lightning_fairmeta.auditing.task_identity import SeenTasks
from lightning_fairmeta.backends.adapter import Adapter
from lightning_fairmeta.data.loaders import TrainingLoader
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import DivergedError, InputError, WarnOnce, check_amounts, check_counts, quoted, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Episodes, Rows, check_episodes, check_form, map_rows
from lightning_fairmeta.functional.networks import (
    build_of,
    flatten,
    freeze_only,
    frozen_names,
    named_weights,
    trainable,
    unflatten,
)
from lightning_fairmeta.functional.primal_dual import InnerLoop, MetaGradient
from lightning_fairmeta.labels import TargetType
from lightning_fairmeta.methods import checkpoints, subclassing, trainer_setup
from lightning_fairmeta.methods.batch_checks import BatchChecks
from lightning_fairmeta.methods.evaluation import Evaluator
from lightning_fairmeta.methods.figures import TrainingFigures
from lightning_fairmeta.methods.loader_arguments import LoaderArguments
from lightning_fairmeta.methods.optimizer import Descent, FlatAdam
from lightning_fairmeta.methods.schedules import Schedules
from lightning_fairmeta.processes import Processes
from lightning_fairmeta.serving.adapted_tasks import AdaptedTasks
from lightning_fairmeta.serving.adapting import Adapted, Learned
from lightning_fairmeta.serving.classifier import Architecture
from lightning_fairmeta.serving.model import AdaptedModel
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike

_WEIGHTS_AT_ONCE = 2**22
_NOT_FITTED = "The model has not been fitted. Call Trainer.fit, or load_from_checkpoint."


class MetaLearner(_lightning.QuickHooks, _lightning.LightningModule):
    """A method that learns on some tasks and is judged, after adapting, on others.

    A subclass gives `_meta_gradient` and `_update` for training, `query_logits` for evaluating, and
    `_adapt_to` for new tasks.

    Attributes:
        schema: How the data of the first fit was encoded. Like the default ``network``, it is None until then.
        learns_from: The splits that shape the model, and on whose tasks it therefore must not be tested.
        task_size_cap: Where set, the DataModule draws a task in proportion to its rows, up to this many.
        weight_argument: The constructor's argument that is a fixed weight on fairness, which a comparison tunes.
    """

    learns_from: ClassVar[tuple[str, ...]] = ("train",)
    task_size_cap: ClassVar[int | None] = None
    weight_argument: ClassVar[str | None] = None
    _fixed: ClassVar[dict[str, Any]] = {}
    """The arguments that a preset holds fixed."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        subclassing.complete_hooks(cls)

    def __init__(
        self,
        network: nn.Module | None,
        num_groups: int | None,
        hidden: Sequence[int],
        group_aware: bool,
        meta_lr: float,
        max_grad_norm: float | None,
        weight_decay: float = 0.0,
        target_type: TargetType | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__()
        if network is not None and not isinstance(network, nn.Module):
            raise InputError(f"network must be a torch.nn.Module, but is a {type(network).__name__}.")
        if isinstance(hidden, int):
            raise InputError(f"hidden={hidden} must be a list with each hidden layer's width, such as [{hidden}].")
        for width in hidden:
            check_counts(1, hidden=width)
        check_amounts(meta_lr=meta_lr, weight_decay=weight_decay, max_grad_norm=max_grad_norm or 0)
        if max_grad_norm == 0:
            raise InputError("max_grad_norm=0 would stop all learning. Give None for no clipping.")
        self._loader_arguments = LoaderArguments(num_groups, target_type, num_classes)
        self.automatic_optimization = False
        self.network: nn.Module = network  # type: ignore[assignment]
        self.schema: Schema = None  # type: ignore[assignment]
        widths = list(map(int, hidden)) if network is None else None
        self.architecture = Architecture(type(self).__name__, widths, bool(group_aware))
        self.seen_tasks, self.evaluator, self.warn_once, self.fitted = SeenTasks(), Evaluator(), WarnOnce(), False
        self._step_seed, self._figures = 0, TrainingFigures()
        self._rates: tuple[Tensor, ...] = ()
        self.backward_passes = 0
        self._frozen, self._optimized = frozen_names(network) if network is not None else [], list[list[str]]()
        self._checks, self._begun, self._added_at_start = BatchChecks(), False, list[tuple[Any, Tensor]]()
        self.meta_lr, self._weight_decay, self._max_grad_norm = float(meta_lr), float(weight_decay), max_grad_norm

    def _keep_plain_hparams(self) -> None:
        """Reduce the saved hyper-parameters to what the constructor takes and ``weights_only=True`` loads."""
        settings = {name: value for name, value in self.hparams.items() if name not in self._fixed}
        _lightning.replace_hparams(self, checkpoints.plain_settings(settings))

    # Sizing the model from its data

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # No hook runs early enough to set a default number of steps.
        _lightning.LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if hasattr(trainer, "fit_loop"):
            trainer_setup.prepare(trainer)

    @property
    def tasks_at_once(self) -> int:
        """How many tasks may be evaluated together. What a user's own network needs for each is not known."""
        return 0 if self.network is None or self.architecture.users_network else self._copies_at_once()

    def _copies_at_once(self) -> int:
        return _WEIGHTS_AT_ONCE // sum(weight.numel() for weight in self.network.parameters())

    def _episodic_data(self) -> EpisodicDataModule | None:
        data = _lightning.data_given_to(self.trainer)
        return data if isinstance(data, EpisodicDataModule) else None

    def setup(self, stage: str) -> None:
        self._figures, self._checks, self._begun, self._optimized = TrainingFigures(), BatchChecks(), False, []
        self.size_from_data(stage)
        if stage == "fit" and not trainable(self.network):
            raise InputError("The network has no parameter that requires a gradient, so there is nothing to learn.")

    def size_from_data(self, stage: str) -> None:
        """Build what depends on the data, unless an earlier fit or a checkpoint has."""
        data = self._episodic_data()
        if self.network is not None and any(map(nn.parameter.is_lazy, self.network.parameters())):
            raise InputError("The network has a lazy layer, such as LazyLinear. Call it once on some rows first.")
        # Without training tasks only a ckpt_path can size it, and Lightning loads that after this hook.
        if not self.fitted and (data is None or stage == "fit" or len(data.task_set.of("train"))):
            if data is not None:
                self._loader_arguments.check_against(data)
            self._step_seed = torch.initial_seed() % 2**31
            self._build(data.task_set.schema if data else self._schema_of_loader())

    def _schema_of_loader(self, with_shape: bool = False) -> Schema:
        schema = self._loader_arguments.schema()
        if self.architecture.users_network and not with_shape:
            return schema
        return replace(schema, feature_shape=list(self._first_batch(schema).support.features.shape[2:]))

    def _first_batch(self, schema: Schema) -> Episodes:
        batch = _lightning.first_batch(self.trainer)
        check_form(batch)
        check_episodes(batch := batch.to("cpu"), schema.num_groups, schema.label_type)
        return batch

    def _build(self, schema: Schema) -> None:
        """Take over a schema, and build what depends on it."""
        before, self.schema = self.schema, schema
        sized = before and before.sizes == schema.sizes
        if not sized and not self.architecture.users_network:
            self.network = self.architecture.build_network(schema).to(self.device, self.dtype)  # type: ignore[arg-type]

    def _network_rows(self, rows: Rows) -> Rows:
        """Give rows as the network takes them."""
        features = self.architecture.inputs(rows.features, rows.groups, self.schema.num_groups, self.network)
        return rows if features is rows.features else rows._replace(features=features)

    # Training

    def _learned_parameters(self) -> list[nn.Parameter]:
        return list(trainable(self.network).values())

    def _added_parameters(self) -> list[nn.Parameter]:
        """Give the parameters that a subclass or a constraint has brought. They learn, and do not adapt."""
        learned = set(self._learned_parameters())
        return [weight for weight in trainable(self).values() if weight not in learned]

    def _names_of(self, parameters: list[Any]) -> list[str]:
        names = {weight: name for name, weight in named_weights(self).items()}
        return [names[weight] for weight in parameters if weight in names]

    def configure_optimizers(self) -> Any:
        weights = named_weights(self)
        resumed = [[weights[name] for name in names] for names in self._optimized]
        learned, added, *_ = [*resumed, []] if resumed else (self._learned_parameters(), self._added_parameters())
        groups = [{"params": learned}, *[{"params": added, "weight_decay": 0.0, "own": True}] * bool(added)]
        return FlatAdam(groups, self.meta_lr, self._weight_decay)

    def on_fit_start(self) -> None:
        self._begin_fit()

    def _begin_fit(self) -> None:
        self.fitted = self._begun = True
        self._frozen = frozen_names(self.network)
        if data := self._episodic_data():
            self.seen_tasks.add_columns(data.task_table.task_columns_hash)
            for split in self.learns_from:
                self.seen_tasks.add(split, data.task_set.hashes(split))
            if seen := self.seen_tasks.among(data.task_set.hashes("val"), ["train"]):
                warn(f"The model trained on the validation tasks {quoted(seen)}, so their figures flatter it.")

    def on_train_start(self) -> None:
        if not self._begun:
            self._begin_fit()
        self._connect()
        self._added_at_start = [(weight, weight.detach().cpu().clone()) for weight in self._added_parameters()]
        self._schedules = Schedules()
        self.follow_schedules()
        warn(*trainer_setup.idle_tools(self.trainer, self))
        if loader := self._loader:
            self.seen_tasks.add("train", loader.sampler.table.hashes(loader.sampler.tasks))

    def _connect(self) -> None:
        """Tie the step to the layers as they are now. A callback may freeze, prune or hook one at any time."""
        if not trainable(self.network):
            raise InputError(f"The whole network was frozen at step {self.global_step}, so there is nothing to learn.")
        self._layers_in_use, self._frozen = list(self.modules()), frozen_names(self.network)
        self._build_in_use = build_of(self._layers_in_use)
        parameters = self._learned_parameters(), self._added_parameters()
        self._descend = Descent(*parameters, self.optimizers(), self._max_grad_norm)

    def _start_backend(self, adapter: Adapter, loop: InnerLoop) -> None:
        mixed = self.trainer.precision == "bf16-mixed"
        if adapter.start_training(self.network, loop, self._added_parameters(), self.warn_once, mixed):
            _lightning.slow_tqdm_bar(self.trainer)

    def follow_schedules(self) -> None:
        """Step the schedulers that are due."""
        self._schedules.follow(self)

    @property
    def _loader(self) -> TrainingLoader | None:
        """The loader that trains, unless it is the user's own."""
        return loader if isinstance(loader := self.trainer.train_dataloader, TrainingLoader) else None

    def training_step(self, batch: Episodes, batch_idx: int) -> Tensor:
        trainer: Any = self.trainer
        if (loader := self._loader) is None:
            batch = self._checks.admit(batch, self.schema)
        if build_of(self._layers_in_use) != self._build_in_use:
            self._connect()
        if batch_idx == 0:
            # After resuming, Lightning does not report the first end of an epoch.
            self.follow_schedules()
        episodes = self._training_episodes(batch)
        with self._seeded_dropout() if self.architecture.users_network else nullcontext():
            meta = self._meta_gradient(episodes)
        self._figures.add_decisions(meta.logits, episodes.query)
        step, every = trainer.global_step + 1, trainer.log_every_n_steps
        logged = (every > 0 and step % every == 0) or trainer.is_last_batch or step == trainer.max_steps
        sums = [self._figures.measure(self.schema)] if logged else []
        if trainer.world_size > 1:
            # Nothing here passes through DDP's hooks, so the processes agree in one exchange of their own.
            parts = [meta.gradient, meta.violations, meta.loss, *(own.to(meta.loss) for own in sums)]
            gradient, violations, loss, *sums = unflatten(Processes.of(trainer).mean(flatten(parts)), parts)
            meta = MetaGradient(gradient, violations, loss, meta.logits)
        self._update(meta)
        if loader and self.device.type == "cpu" and (upcoming := loader.upcoming()):
            self._expect(self._training_episodes(upcoming))
        self._figures.add_means(meta)
        if logged:
            self._log_figures(*sums)
        return meta.loss

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Add the gradient of a further term to the next meta-gradient."""
        self._descend.let_go()
        self.backward_passes += 1
        super().manual_backward(loss, *args, **kwargs)

    def _training_episodes(self, batch: Episodes) -> Episodes:
        return Episodes(self._network_rows(batch.support), self._network_rows(batch.query))

    def _meta_gradient(self, episodes: Episodes) -> MetaGradient:
        """Give the gradient of `_learned_parameters` on this process's episodes."""
        raise NotImplementedError

    def _expect(self, episodes: Episodes) -> None:
        """Prepare for the episodes that `_meta_gradient` will probably get next. This must change no result."""

    def _update(self, meta: MetaGradient) -> None:
        """Take a step by the means over all processes."""
        self._descend(meta.gradient)

    def _constraint_figures(self, violations: Tensor) -> dict[str, Tensor]:
        """Give what is logged about the constraint, from its mean violations."""
        return {}

    @contextmanager
    def _seeded_dropout(self) -> Iterator[None]:
        """Make dropout on the CPU a function of the step, so that a resumed run repeats it and processes differ."""
        key = np.random.SeedSequence([self._step_seed, self.global_step, self.global_rank])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(key.generate_state(1)[0]))
            yield

    def _log_figures(self, sums: Tensor) -> None:
        self._check_finite()
        figures = self._figures.report(sums)
        self._rates, self._figures = self._figures.rates, TrainingFigures()
        figures |= self._constraint_figures(figures.pop("violations"))
        for name, value in figures.items():
            self.log(f"train/{name}", value, prog_bar=name == "loss", batch_size=1)
        _lightning.keep_logged_in_place(self, "train/")

    def on_fit_end(self) -> None:
        if idle := [weight for weight, first in self._added_at_start if weight.detach().cpu().equal(first)]:
            warn(
                f"The parameters {quoted(self._names_of(idle))} did not learn, since no loss depends on them. Use "
                "them in the network or the constraint, or freeze them."
            )

    def on_train_end(self) -> None:
        if self._rates and (label_type := self.schema.label_type).is_nearly_constant(*self._rates):
            variety = label_type.describe_variety(*(float(rates.nanmean()) for rates in self._rates))
            rare = " Where a label is rare, rank rows by predict_proba. A network must give logits."
            warn(
                f"The model is nearly constant: on its training tasks {variety}. That makes every gap small without "
                f"being fair. Train for longer, or loosen the bound.{rare * label_type.has_favourable}"
            )

    def _check_finite(self) -> None:
        self._checks.finish(self.schema)
        learned = [*self.parameters(), *self.buffers(recurse=False)]
        if not self._figures.is_finite() or not all(tensor.isfinite().all() for tensor in learned):
            raise DivergedError(
                f"The loss or the weights were not finite by step {self.global_step}, so the run stops; earlier "
                "checkpoints stay as they are. Lower inner_lr or meta_lr, set max_grad_norm, or look for NaN in "
                "the features, the network or the constraint."
            )

    # Held-out tasks

    def query_logits(self, batch: Episodes, unlabelled: Rows | None = None) -> Tensor:
        """Adapt to each task and give the logits of its query rows."""
        raise NotImplementedError

    def on_validation_start(self) -> None:
        # The Tuner runs Lightning's loops before on_fit_start.
        if self.trainer.state.fn == "fit" and not self._begun:
            self._begin_fit()
        self.evaluator.start(self, "val")

    def validation_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluator.add(self, batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self.evaluator.finish(self, "val")

    def on_test_start(self) -> None:
        self.evaluator.start(self, "test")

    def test_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self.evaluator.finish(self, "test")

    def on_predict_start(self) -> None:
        self.on_test_start()

    def predict_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> pd.DataFrame:
        """Give each scored row's ``index``, ``task`` and ``score``; a score above .5 is a positive decision.

        Classes give the ``prediction`` and a score for each, and numbers the ``prediction``.
        With a loader of your own, ``task`` and ``index`` are the row's place in the batch.
        """
        return self.evaluator.predict(self, batch, batch_idx, dataloader_idx)

    # A new task

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError(
            "A method holds starting weights, and is no classifier yet. Give a task its model with adapt(rows), which "
            "has predict, export and export_onnx."
        )

    def adapt(
        self, rows: TableLike | Rows | None = None, unlabelled: TableLike | Rows | None = None, **dialect: Any
    ) -> AdaptedModel:
        """Give a new task its own model. This needs no Trainer and no training data.

        It leaves the model as it is, so threads may call it at once. Where there are no labelled rows, or they hold
        one class or one group, it warns and falls back on what was meta-learned.

        Args:
            rows: The task's labelled rows: a DataFrame or a path, or `Rows` for data that is no table.
            unlabelled: More rows of the task, with their group. `DecisionPDFM` measures the task's gap on them.
            dialect: The options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.
        """
        return self._learned().adapt(rows, unlabelled, Dialect(**dialect))

    def adapt_all(
        self,
        rows: TableLike | None = None,
        unlabelled: TableLike | None = None,
        *,
        task: str | int | Sequence[str | int] | None = None,
        verbose: bool = True,
        **dialect: Any,
    ) -> AdaptedTasks:
        """Give each task of a table the model that `adapt` would, in batches of tasks.

        What `adapt` would warn of is in the result's ``summary``.

        Args:
            rows: A DataFrame or a path, with each row's task and group. An empty or absent label means unlabelled.
            unlabelled: More such rows, whose labels are not read.
            task: The column, or columns, that name a row's task. By default those of training.
            verbose: Show a progress bar, and print the summary. Otherwise one warning names the tasks with cautions.
            dialect: The options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.
        """
        return self._learned().adapt_all(rows, unlabelled, task, verbose, Dialect(**dialect))

    def _learned(self) -> Learned:
        if not self.fitted:
            raise InputError(_NOT_FITTED)
        most = self._copies_at_once()
        return Learned(self.schema, self.architecture, self.seen_tasks, self.learns_from, self._adapt_to, most)

    def _on_device(self, support: Rows) -> Rows:
        return self._network_rows(map_rows(support, lambda part: part.to(self.device)))

    def _adapt_to(self, support: Rows, unlabelled: Rows) -> Adapted:
        """Adapt to a batch of new tasks, whose rows are on the CPU.

        Threads may call this at once, so it works on a copy: running a network on other weights swaps its own out.
        """
        raise NotImplementedError

    # Checkpoints and copies

    def _structure(self) -> dict[str, Any]:
        """Give the settings without which a checkpoint's weights would mean something else."""
        network = checkpoints.USERS_OWN if self.architecture.users_network else self.architecture.hidden
        return {"network": network, "group_aware": self.architecture.group_aware}

    def _checkpoint_entry(self) -> dict[str, Any]:
        """Give, in plain types, all that the model has learned beside its tensors."""
        if self.schema is None:
            raise InputError(_NOT_FITTED)
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "method": type(self).__name__,
            "structure": self._structure(),
            "schema": self.schema.to_plain(),
            "seen_tasks": self.seen_tasks.to_plain(),
            "step_seed": self._step_seed,
            "fitted": self.fitted,
            "frozen": self._frozen,
        }

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        """Take over an entry, and make room for the tensors of ``state``."""
        self.fitted, self.seen_tasks = entry.get("fitted", True), SeenTasks(entry["seen_tasks"])
        self._step_seed = entry["step_seed"]
        self._build(Schema.from_plain(entry["schema"]))
        self._frozen, self._optimized = entry.get("frozen", frozen_names(self.network)), []
        if resuming := _lightning.is_fitting(self):
            self._optimized = entry.get("optimized", [self._names_of(self._learned_parameters())])
        # A network that the user hands back, or a model frozen for inference, is as the user wants it.
        if (resuming or not self.architecture.users_network) and trainable(self.network):
            freeze_only(self.network, self._frozen)
        elif thawed := sorted(set(self._frozen) - set(frozen_names(self.network))) * (not self.architecture.corrected):
            warn(f"{quoted(thawed)} were frozen in training, but are not in the given network, so they will adapt too.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_finite()
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        # The groups that a callback has added are that callback's to restore.
        optimized = [self._names_of(group["params"]) for group in groups if group.get("own", group is groups[0])]
        checkpoint[checkpoints.KEY] = self._checkpoint_entry() | {"optimized": optimized}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = checkpoints.read_entry(checkpoint)
        checkpoints.check_structure(entry, self._structure())
        self._restore(entry, checkpoint["state_dict"])

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        # Under ddp_spawn the state dict is all that returns to the parent, whose model was never sized.
        state = super().state_dict(*args, **kwargs)
        if self.fitted and hasattr(state, "_metadata") and not args and not kwargs.get("prefix"):
            state._metadata[""][checkpoints.KEY] = self._checkpoint_entry()  # noqa: SLF001 (torch)
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if checkpoints.KEY in (metadata := getattr(state_dict, "_metadata", {}).get("", {})):
            self._restore(checkpoints.read_entry(metadata), state_dict)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # It holds this network's own tensors, and a copy makes another when it trains.
        return super().__getstate__() | dict.fromkeys(("_descend", "_layers_in_use", "_build_in_use", "_schedules"))
