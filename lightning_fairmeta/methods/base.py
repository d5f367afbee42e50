"""The one base class of the methods, which connects their parts to Lightning's hooks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_fairmeta import _lightning
from lightning_fairmeta.auditing.task_identity import SeenTasks
from lightning_fairmeta.data.loaders import TrainingLoader
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.deploy.adapted_tasks import AdaptedTasks
from lightning_fairmeta.deploy.adapting import Adapted, Learned
from lightning_fairmeta.deploy.classifier import Architecture
from lightning_fairmeta.deploy.model import AdaptedModel
from lightning_fairmeta.errors import DivergedError, InputError, WarnOnce, check_amounts, check_counts, quoted, warn
from lightning_fairmeta.functional.episodes import Episodes, Rows, check_episodes, groups_are_labels, map_rows
from lightning_fairmeta.functional.measures import is_nearly_constant
from lightning_fairmeta.functional.networks import flatten, trainable, unflatten
from lightning_fairmeta.functional.primal_dual import MetaGradient
from lightning_fairmeta.methods import checkpoints, trainer_setup
from lightning_fairmeta.methods.evaluation import Evaluator
from lightning_fairmeta.methods.figures import TrainingFigures
from lightning_fairmeta.methods.optimizer import Descent, FlatAdam
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike
from lightning_fairmeta.tables.schema import Schema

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

    def __init__(
        self,
        network: nn.Module | None,
        num_groups: int | None,
        hidden: Sequence[int],
        group_aware: bool,
        meta_lr: float,
        max_grad_norm: float | None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        if network is not None and not isinstance(network, nn.Module):
            raise InputError(f"network must be a torch.nn.Module, but is a {type(network).__name__}.")
        if isinstance(hidden, int):
            raise InputError(f"hidden={hidden} must be a list with each hidden layer's width, such as [{hidden}].")
        for width in hidden:
            check_counts(1, hidden=width)
        check_counts(2, num_groups=2 if num_groups is None else num_groups)
        check_amounts(meta_lr=meta_lr, weight_decay=weight_decay, max_grad_norm=max_grad_norm or 0)
        if max_grad_norm == 0:
            raise InputError("max_grad_norm=0 would stop all learning. Give None for no clipping.")
        self.automatic_optimization = False
        self.network: nn.Module = network  # type: ignore[assignment]
        self.schema: Schema = None  # type: ignore[assignment]
        widths = list(map(int, hidden)) if network is None else None
        self.architecture = Architecture(type(self).__name__, widths, bool(group_aware))
        self.seen_tasks, self.evaluator, self.warn_once, self.fitted = SeenTasks(), Evaluator(), WarnOnce(), False
        self._num_groups, self._step_seed, self._figures = num_groups, 0, TrainingFigures()
        self._rates: tuple[Tensor, ...] = ()
        self._meta_lr, self._weight_decay, self._max_grad_norm = float(meta_lr), float(weight_decay), max_grad_norm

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
            trainer_setup.prepare(trainer)  # type: ignore[arg-type]

    @property
    def tasks_at_once(self) -> int:
        """How many tasks may be evaluated together. What a user's own network needs for each is not known."""
        sized = self.network is not None and not self.architecture.users_network
        return _WEIGHTS_AT_ONCE // sum(weight.numel() for weight in self.network.parameters()) if sized else 0

    def _episodic_data(self) -> EpisodicDataModule | None:
        data = _lightning.data_given_to(self.trainer)
        return data if isinstance(data, EpisodicDataModule) else None

    def setup(self, stage: str) -> None:
        """Size the model from the data, unless an earlier fit or a checkpoint has."""
        self._figures, data = TrainingFigures(), self._episodic_data()
        self.evaluator.forget_rows()
        # Without training tasks only a ckpt_path can size it, and Lightning loads that after this hook.
        if not self.fitted and (data is None or stage == "fit" or len(data.task_set.of("train"))):
            if data is not None and self._num_groups not in (None, data.num_groups):
                groups = quoted(data.task_table.groups.names)
                raise InputError(f"num_groups={self._num_groups}, but the data holds {groups}. Leave num_groups out.")
            self._step_seed = torch.initial_seed() % 2**31
            self._build(data.task_set.schema if data else self._schema_of_loader())
        if self.schema and not self._learned_parameters():
            raise InputError("The network has no parameter that requires a gradient, so there is nothing to learn.")

    def _schema_of_loader(self, with_shape: bool = False) -> Schema:
        if self._num_groups is None:
            raise InputError("With a loader of your own, give the model num_groups=. Or pass an EpisodicDataModule.")
        schema = Schema.of_codes(None, self._num_groups)
        if self.architecture.users_network and not with_shape:
            return schema
        return Schema.of_codes(list(self._first_batch(schema).support.features.shape[2:]), self._num_groups)

    def _first_batch(self, schema: Schema) -> Episodes:
        batch = _lightning.first_batch(self.trainer)
        check_episodes(batch, schema.num_groups, schema.label_type)
        return batch

    def _build(self, schema: Schema) -> None:
        """Take over a schema, and build what depends on it."""
        before, self.schema = self.schema, schema
        sized = before and (before.feature_shape, before.num_groups) == (schema.feature_shape, schema.num_groups)
        if not sized and not self.architecture.users_network:
            self.network = self.architecture.build_network(schema).to(self.device, self.dtype)  # type: ignore[arg-type]

    def _network_rows(self, rows: Rows) -> Rows:
        """Give rows as the network takes them."""
        features = self.architecture.inputs(rows.features, rows.groups, self.schema.num_groups, self.network)
        return rows if features is rows.features else rows._replace(features=features)

    # Training

    def _learned_parameters(self) -> list[nn.Parameter]:
        return list(trainable(self.network).values())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return FlatAdam(self._learned_parameters(), self._meta_lr, self._weight_decay)

    def on_fit_start(self) -> None:
        self.fitted = True
        if data := self._episodic_data():
            self.seen_tasks.add_columns(data.task_table.task_columns_hash)
            for split in self.learns_from:
                self.seen_tasks.add(split, data.task_set.hashes(split))
            if seen := self.seen_tasks.among(data.task_set.hashes("val"), ["train"]):
                warn(f"The model trained on the validation tasks {quoted(seen)}, so their figures flatter it.")

    def on_train_start(self) -> None:
        self._descend = Descent(self._learned_parameters(), self.optimizers(), self._max_grad_norm)
        if loader := self._loader:
            self.seen_tasks.add("train", loader.sampler.table.hashes(loader.sampler.tasks))

    @property
    def _loader(self) -> TrainingLoader | None:
        """The loader that trains, unless it is the user's own."""
        return loader if isinstance(loader := self.trainer.train_dataloader, TrainingLoader) else None

    def training_step(self, batch: Episodes, batch_idx: int) -> None:
        if (loader := self._loader) is None:
            check_episodes(batch, self.schema.num_groups, self.schema.label_type)
            if self.global_step == 0 and groups_are_labels(batch.query):
                warn("The first batch's groups equal its targets. Rows takes features, targets, groups and mask.")
        episodes, trainer = self._training_episodes(batch), self.trainer
        with self._seeded_dropout() if self.architecture.users_network else nullcontext():
            meta = self._meta_gradient(episodes)
        if trainer.world_size > 1:
            # Nothing here passes through DDP's hooks, so the processes agree in one exchange of their own.
            means = meta.gradient, meta.violations, meta.loss
            gradient, violations, loss = unflatten(self._average(flatten(means)), means)
            meta = MetaGradient(gradient, violations, loss, meta.logits)
        self._update(meta)
        if loader and self.device.type == "cpu" and (upcoming := loader.upcoming()):
            self._expect(self._training_episodes(upcoming))
        self._figures.add(meta, episodes.query)
        step, every = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        if (every > 0 and step % every == 0) or trainer.is_last_batch or step == trainer.max_steps:
            self._log_figures()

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

    def _average(self, values: Tensor) -> Tensor:
        return self.trainer.strategy.reduce(values, reduce_op="mean")

    def _log_figures(self) -> None:
        self._check_finite()
        figures = self._figures.report(self.schema, self._average)
        self._rates, self._figures = self._figures.rates, TrainingFigures()
        figures |= self._constraint_figures(figures.pop("violations"))
        for name, value in figures.items():
            self.log(f"train/{name}", value, prog_bar=name == "loss", batch_size=1)
        _lightning.keep_logged_in_place(self, "train/")

    def on_train_end(self) -> None:
        if self._rates and is_nearly_constant(*self._rates):
            selected, positive = (float(rates.nanmean()) for rates in self._rates)
            warn(
                f"The model is nearly constant: on its training tasks it selects {selected:.1%} of the rows, of which "
                f"{positive:.1%} are positive. That makes every gap small without being fair. Train for longer, loosen "
                "the bound, or rank rows by predict_proba where a label is rare. A network must give logits."
            )

    def _check_finite(self) -> None:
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

        With a loader of your own, ``task`` and ``index`` are the row's place in the batch.
        """
        return self.evaluator.predict(self, batch, batch_idx)

    # A new task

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
        most = self.tasks_at_once or _WEIGHTS_AT_ONCE // sum(weight.numel() for weight in self.network.parameters())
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
        }

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        """Take over an entry, and make room for the tensors of ``state``."""
        self.fitted, self.seen_tasks, self._step_seed = True, SeenTasks(entry["seen_tasks"]), entry["step_seed"]
        self._build(Schema.from_plain(entry["schema"]))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_finite()
        checkpoint[checkpoints.KEY] = self._checkpoint_entry()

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
        return super().__getstate__() | {"_descend": None}
