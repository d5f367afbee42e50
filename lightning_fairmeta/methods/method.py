"""What a method is: a network, how it learns from episodes, and how it adapts to a task."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_fairmeta import _lightning
from lightning_fairmeta.backends.adapter import Adapter
from lightning_fairmeta.core.capacities import Capacities
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, WarnOnce, check_amounts, check_counts, quoted
from lightning_fairmeta.features.embedder import Collate, Embedder
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Episodes, Rows, map_rows
from lightning_fairmeta.functional.networks import frozen_names, trainable
from lightning_fairmeta.functional.primal_dual import InnerLoop, MetaGradient
from lightning_fairmeta.labels import TargetType
from lightning_fairmeta.methods import checkpoints
from lightning_fairmeta.methods.loader_arguments import LoaderArguments, first_batch
from lightning_fairmeta.methods.optimizer import Descent
from lightning_fairmeta.processes import Processes
from lightning_fairmeta.serving.adapted import AdaptedTasks
from lightning_fairmeta.serving.adapted_model import AdaptedModel
from lightning_fairmeta.serving.adapting import Adapted, Learned
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike

_WEIGHTS_AT_ONCE = 2**22
NOT_FITTED = "The model has not been fitted. Call Trainer.fit, or load_from_checkpoint."


class Method(_lightning.QuickHooks, _lightning.LightningModule):
    """A method that learns on some tasks and is judged, after adapting, on others.

    A subclass gives `_meta_gradient` and `_update` for training, and `_adapt_to` for held-out and new tasks alike.

    Attributes:
        schema: How the data of the first fit was encoded. Like the default ``network``, it is None until then.
        collate_fn: That of the data, for the items of a new task. A checkpoint does not hold it.
        learns_from: The splits that shape the model, and on whose tasks it therefore must not be tested.
        task_size_cap: Where set, the DataModule draws a task in proportion to its rows, up to this many.
        weight_argument: The constructor's argument that is a fixed weight on fairness, which a comparison tunes.
    """

    learns_from: ClassVar[tuple[str, ...]] = ("train",)
    task_size_cap: ClassVar[int | None] = None
    weight_argument: ClassVar[str | None] = None
    _fixed: ClassVar[dict[str, Any]] = {}
    """The arguments that a preset holds fixed."""
    _encoder: nn.Module | None = None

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
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        for name, module in {"network": network, "encoder": encoder}.items():
            if module is not None and not isinstance(module, nn.Module):
                raise InputError(f"{name} must be a torch.nn.Module, but is a {type(module).__name__}.")
        # It is no submodule, so it is neither trained nor stored, and stays where it is.
        vars(self)["_encoder"] = encoder
        self.collate_fn: Collate | None = None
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
        self.meta_lr = float(meta_lr)
        self._weight_decay = float(weight_decay)
        self._max_grad_norm = max_grad_norm
        self.seen_tasks = SeenTasks()
        self.warn_once = WarnOnce()
        self.fitted = False
        self.backward_passes = 0
        self._step_seed = 0
        self._frozen = [] if network is None else frozen_names(network)
        self._has_begun_fit = False

    def _keep_plain_hparams(self) -> None:
        """Reduce the saved hyper-parameters to what the constructor takes and ``weights_only=True`` loads."""
        settings = {name: value for name, value in self.hparams.items() if name not in self._fixed}
        _lightning.replace_hparams(self, checkpoints.plain_settings(settings))

    # Sizing the model from its data

    @property
    def tasks_at_once(self) -> int:
        """How many tasks may be evaluated together. What a user's own network needs for each is not known."""
        return 0 if self.network is None or self.architecture.users_network else self._copies_at_once()

    def _copies_at_once(self) -> int:
        return _WEIGHTS_AT_ONCE // sum(weight.numel() for weight in self.network.parameters())

    def _episodic_data(self) -> EpisodicDataModule | None:
        data = _lightning.data_given_to(self.trainer)
        return data if isinstance(data, EpisodicDataModule) else None

    def size_from_data(self, stage: str) -> None:
        """Build what depends on the data, unless an earlier fit or a checkpoint has."""
        data = self._episodic_data()
        if self.network is not None and any(map(nn.parameter.is_lazy, self.network.parameters())):
            raise InputError("The network has a lazy layer, such as LazyLinear. Call it once on some rows first.")
        embedder = self._embed(data, self._encoder) if self._encoder is not None else None
        if self.fitted:
            return
        if data is not None:
            # Without training tasks only a ckpt_path can size it, and Lightning loads that after this hook.
            if stage != "fit" and len(data.task_set.of("train")) == 0:
                return
            self._loader_arguments.check_against(data)
        self._step_seed = torch.initial_seed() % 2**31
        self._build(data.task_set.schema_for(embedder) if data else self._schema_of_loader())

    def _embed(self, data: EpisodicDataModule | None, encoder: nn.Module) -> Embedder:
        """Have all processes run the encoder over the data's items, on the Trainer's device."""
        if data is None or data.dataset is None:
            raise InputError("encoder= takes the items of a data set. Give one with EpisodicDataModule.from_dataset.")
        trainer = self.trainer
        home = next(encoder.parameters(), torch.zeros(())).device
        with torch.inference_mode(False):
            encoder.to(trainer.strategy.root_device)
            try:
                embedder = (self.fitted and self.schema.embedder) or data.dataset.embedder(encoder)
                verbose = trainer.is_global_zero and trainer.progress_bar_callback is not None
                data.dataset.embeddings(embedder, Processes.of(trainer), verbose)
            finally:
                encoder.to(home)
        if embedder.needs_collating:
            vars(self)["collate_fn"] = data.dataset.collate_fn or self.collate_fn
        return embedder

    def _schema_of_loader(self, with_shape: bool = False) -> Schema:
        schema = self._loader_arguments.schema()
        if self.architecture.users_network and not with_shape:
            return schema
        features = first_batch(self.trainer, schema).support.features
        return replace(schema, feature_shape=list(features.shape[2:]))

    def _build(self, schema: Schema) -> None:
        """Take over a schema, and build what depends on it."""
        has_right_size = self.schema is not None and self.schema.sizes == schema.sizes
        self.schema = schema
        if not has_right_size and not self.architecture.users_network:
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

    def _begin_fit(self) -> None:
        """Record which layers and tasks this fit learns from."""
        data = self._episodic_data()
        if data and data.check and (self.trainer.enable_validation or "val" in self.learns_from):
            self._check_validation_tasks(data)
        self.fitted = True
        self._has_begun_fit = True
        self._frozen = frozen_names(self.network)
        if data:
            store = data.task_set.store(self.schema)
            for split in self.learns_from:
                self.seen_tasks.add(split, data.task_table, data.task_set.of(split), store)

    def _check_validation_tasks(self, data: EpisodicDataModule) -> None:
        if seen := self.seen_tasks.among(data.task_set.hashes("val"), ["train"]):
            raise InputError(
                f"The model trained on the validation tasks {quoted(seen)}, so their figures would flatter it. Use the "
                "split and seed of its earlier fit, name unseen tasks in val_tasks, or give the data check=False."
            )

    def _connect(self) -> None:
        """Tie the step to the layers as they are now. A callback may freeze, prune or hook one at any time."""
        if not trainable(self.network):
            raise InputError(f"The whole network was frozen at step {self.global_step}, so there is nothing to learn.")
        self._frozen = frozen_names(self.network)
        learned = self._learned_parameters()
        self._descend = Descent(learned, self._added_parameters(), self.optimizers(), self._max_grad_norm)

    def _start_backend(self, adapter: Adapter, loop: InnerLoop) -> None:
        # A backend differentiates copies of the weights, so autograd does not run their hooks.
        self._descend.run_hooks_of(self._learned_parameters())
        if adapter.start_training(self.network, loop, self._added_parameters()):
            _lightning.slow_tqdm_bar(self.trainer)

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

    # Held-out tasks

    def query_logits(self, batch: Episodes, unlabelled: Rows | None = None) -> Tensor:
        """Adapt to each task as `adapt` does, and return the logits of its query rows."""
        support, query = batch
        if unlabelled is None:
            unlabelled = map_rows(support, lambda part: part[:, :0])
        # Users get their model in full precision, whatever the Trainer's.
        with torch.autocast(self.device.type, enabled=False):
            return self._adapt_to(support, unlabelled).logits(self._on_device(query), self.schema.label_type)

    # A new task

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError(
            "A method holds starting weights, and is no classifier yet. Give a task its model with adapt(rows), which "
            "has predict, export and export_onnx."
        )

    def adapt(
        self,
        rows: TableLike | Rows | None = None,
        unlabelled: TableLike | Rows | None = None,
        *,
        capacity: float | None = None,
        check: bool = True,
        **dialect: Any,
    ) -> AdaptedModel:
        """Give a new task its own model. This needs no Trainer and no training data.

        It leaves the model as it is, so threads may call it at once. Where the rows hold one class or one group,
        it falls back on what was meta-learned.

        Args:
            rows: The task's labelled rows: a DataFrame or a path, or `Rows` for data that is no table. With an
                ``encoder``, items as in training.
            unlabelled: More rows of the task, with their group. `DecisionPDFM` measures the task's gap on them.
            capacity: Select this share of the task's rows, in place of the fit's capacity or ``miss_cost``. It needs a
                method with a correction.
            check: Refuse rows that are plainly unlike those of training.
            dialect: The options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.
        """
        return self._learned().adapt(rows, unlabelled, Dialect.of(dialect), check, capacity)

    def adapt_all(
        self,
        rows: TableLike | None = None,
        unlabelled: TableLike | None = None,
        *,
        task: str | int | Sequence[str | int] | None = None,
        capacity: Capacities = None,
        verbose: bool = True,
        check: bool = True,
        **dialect: Any,
    ) -> AdaptedTasks:
        """Give each task of a table the model that `adapt` would, in batches of tasks.

        What `adapt` would warn of is in the result's ``summary``.

        Args:
            rows: A DataFrame or a path, with each row's task and group. An empty or absent label means unlabelled.
            unlabelled: More such rows, whose labels, if they have any, only serve to check the scores.
            task: The column, or columns, that name a row's task. By default those of training.
            capacity: The share of its rows that each task selects: one for all, or a dict or Series by the tasks'
                names. A task that it leaves out, or maps to None, keeps the fit's setting.
            verbose: Show a progress bar, and print the summary. Otherwise one warning names the tasks with cautions.
            check: Refuse rows that are plainly unlike those of training.
            dialect: The options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.
        """
        return self._learned().adapt_all(rows, unlabelled, task, verbose, Dialect.of(dialect), check, capacity)

    def _learned(self) -> Learned:
        if not self.fitted:
            raise InputError(NOT_FITTED)
        most = self._copies_at_once()
        schema = self.schema.with_embedder(self._encoder, self.collate_fn)
        return Learned(schema, self.architecture, self.seen_tasks, self._adapt_to, most)

    def _on_device(self, rows: Rows) -> Rows:
        return self._network_rows(map_rows(rows, lambda part: part.to(self.device)))

    def _adapt_to(self, support: Rows, unlabelled: Rows) -> Adapted:
        """Adapt to a batch of tasks, whose rows may be on any device.

        Threads may call this at once, so it works on a copy: running a network on other weights swaps its own out.
        """
        raise NotImplementedError
