"""FairBatch for any Lightning project."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch import tracking
from lightning_fairmeta.fairbatch.agreement import Agreement
from lightning_fairmeta.fairbatch.calling import Forward, Model, check_forward
from lightning_fairmeta.fairbatch.columns import Columns, from_dataset
from lightning_fairmeta.fairbatch.episodes import EpisodeLoader, EpisodeSteering
from lightning_fairmeta.fairbatch.loaders import check_steerable, prefetch_depth, with_batches
from lightning_fairmeta.fairbatch.sampler import FairBatchSampler
from lightning_fairmeta.fairbatch.scoring import LoaderScorer
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.fairbatch.steering import RowSteering
from lightning_fairmeta.fairbatch.watch import Watch
from lightning_fairmeta.processes import Processes


class FairBatch(_lightning.Callback):
    """Closes a gap between groups by moving their shares of the training batches.

    The module and the loader stay as they are. Every few batches the model is measured on a sample of the training
    rows, and a (label, group) cell that lags gets more rows. Figures are logged under ``fairbatch/`` once an epoch.

    Args:
        targets: The name of the data set's column or key that holds the label, or its place in an item's tuple. Or
            each training row's label, in order; or a function from the data set to these, or its name to import.
            Leave it and ``groups`` out with an ``EpisodicDataModule`` or a loader built on `FairBatchSampler`.
        groups: Each row's group, likewise, and None or NaN where it is not known. Several columns give their
            intersections.
        criterion: ``"equal_opportunity"``, ``"equalized_odds"``, ``"demographic_parity"`` or ``"loss_parity"``.
        positive: The favourable label: 1 or True by default, and required for other labels.
        forward: A function of (module, batch), or the name of a method that takes the batch, which gives the logits.
            By default the module gets ``batch[0]``, or a dict's entries by their names.
        rule: ``"adaptive"``, or ``"published"`` for the paper's, which needs hundreds of epochs.
        tolerance: The gap that the adaptive rule aims to be within.
        alpha: The step of the published rule.
        clean_share: The share of the labels that you take to be right. If given, each epoch trains on the rows
            with the lowest losses only.
        warmup_epochs: The epochs on all rows before ``clean_share`` applies.
        federated: Each process holds its own private rows, which ``targets`` and ``groups`` describe.
        seed: Of the rows' order. By default it is torch's, so that ``seed_everything`` sets it.
        val_groups: As ``groups``, for the validation data set. Its gaps are then logged under ``fairbatch/val/``.
        val_targets: Its labels, where they are neither named by ``targets`` nor found in its batches.
        classes: The labels in the order of the model's outputs; by default sorted. One logit scores the second.
        max_gap: The largest gap that counts as closed, by default 0.05. It changes no training.

    Examples:
        >>> fair = FairBatch(targets=["no", "yes", "yes", "no"], groups=["f", "f", "m", "m"], positive="yes")
        >>> trainer = Trainer(callbacks=[fair], logger=False)
    """

    def __init__(
        self,
        targets: Any = None,
        groups: Any = None,
        criterion: str = "equal_opportunity",
        *,
        positive: Any = None,
        forward: Forward = None,
        rule: str = "adaptive",
        tolerance: float = 0.005,
        alpha: float = 0.005,
        clean_share: float | None = None,
        warmup_epochs: int = 5,
        federated: bool = False,
        seed: int | None = None,
        val_groups: Any = None,
        val_targets: Any = None,
        classes: Sequence[Any] | None = None,
        max_gap: float | None = None,
    ) -> None:
        if (targets is None) != (groups is None):
            raise InputError("FairBatch needs both targets= and groups=; or neither, with an EpisodicDataModule.")
        check_forward(forward)
        self._settings = Settings(
            criterion,
            positive,
            rule,
            tolerance,
            alpha,
            clean_share,
            warmup_epochs,
            federated,
            seed,
            classes,
            max_gap,
        )
        self._targets, self._groups, self._forward = targets, groups, forward
        self._watch = Watch(self._settings, val_groups, val_targets, targets)
        self._agreement: Agreement | None = None
        self._steering: RowSteering | EpisodeSteering | None = None
        self._saved: dict[str, Any] | None = None
        self._undo: Callable[[], None] | None = None
        self._loader: Any = None
        self._refusal: InputError | None = None
        self._scorer: LoaderScorer | None = None
        self._advance: Callable[[], bool] | None = None

    @property
    def shares(self) -> dict[tuple[Any, Any], float]:
        """The share of a batch that each (label, group) should have now. Empty before a fit in this process."""
        return self._steering.shares if self._steering else {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise InputError("overfit_batches repeats fixed batches, which FairBatch cannot steer. Leave one out.")
        if _lightning.is_one_of(trainer.strategy, "FSDPStrategy", "XLAFSDPStrategy"):
            raise InputError(
                "FairBatch scores the module between steps, when FSDP has sharded its weights. Use strategy='ddp'."
            )
        self._let_go()
        if trainer.global_step == 0:
            self._steering, self._watch.path = None, []
        self._undo = _lightning.intercept_training_loader(trainer, lambda loader: self._intercept(trainer, loader))

    def _intercept(self, trainer: Trainer, loader: Any) -> Any:
        self._advance = None
        try:
            self._loader, self._refusal = self._take_over(trainer, loader), None
        except InputError as error:
            # Only later does it show whether this is one of several loaders, which would be the real cause. A process
            # that waited until then would leave the others in a collective.
            if trainer.world_size > 1:
                raise
            self._loader, self._refusal = loader, error
        return self._loader

    def _take_over(self, trainer: Trainer, loader: Any) -> Any:
        """Give a loader that is steered, from where the checkpoint or the loader before it left off."""
        saved, processes = self.state_dict(), Processes.of(trainer)
        steering: RowSteering | EpisodeSteering
        if isinstance(loader, EpisodeLoader):
            if self._targets is not None or self._watch.validates:
                raise InputError("An EpisodicDataModule knows its labels and groups. Leave targets= and groups= out.")
            steering = EpisodeSteering(self._settings, loader, trainer.lightning_module, processes)
        elif sampler := _fair_sampler(loader):
            columns = None if self._targets is None else self._read_columns(loader)
            steering = sampler.hand_over(self._settings, columns, loader, processes)
        else:
            batch_size, weights = check_steerable(loader, processes.count, _lightning.users_sampler)
            steering = RowSteering(
                self._settings, self._read_columns(loader), batch_size, len(loader), processes, weights
            )
            loader = with_batches(loader, _Batches(steering))
        if saved:
            steering.load_state_dict(saved)
        self._steering, self._saved = steering, None
        return loader

    def _read_columns(self, loader: DataLoader) -> Columns:
        if self._targets is None:
            raise InputError("With a DataLoader, give FairBatch targets= and groups=, in the data set's order.")
        data: Any = loader.dataset
        targets, groups = from_dataset("targets", self._targets, data), from_dataset("groups", self._groups, data)
        return Columns.read(targets, groups, len(data))

    def _model(self, trainer: Trainer, forward: Forward) -> Model:
        named = (
            own
            for given in (self._targets, self._groups)
            for own in (given if isinstance(given, list) else [given])[:20]
        )
        prepare, precision = partial(_lightning.transfer_batch, trainer), trainer.precision_plugin.forward_context
        return Model(
            trainer.lightning_module, forward, prepare, precision, tuple(own for own in named if isinstance(own, str))
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._connect(trainer, pl_module)
        tracking.log_settings(trainer, self._settings)

    def _connect(self, trainer: Trainer, module: LightningModule) -> None:
        """Refuse a run that would not be steered, and tie the steering to the module."""
        if isinstance(loaders := trainer.train_dataloader, list | tuple | Mapping):
            raise InputError(
                f"FairBatch steers one training loader, but got a {type(loaders).__name__} of {len(loaders)}. Give "
                "several loaders' data sets to one DataLoader, joined with ConcatDataset."
            )
        if self._refusal is not None:
            raise self._refusal
        if self._loader is None:
            if not (_fair_sampler(loaders) or isinstance(loaders, EpisodeLoader)):
                raise InputError(
                    "FairBatch could not take over the training loader, so the run would not be steered. Build it as "
                    "DataLoader(data, batch_sampler=FairBatchSampler(targets, groups, batch_size))."
                )
            self._loader = self._take_over(trainer, loaders)
        steering, loader, forward = self._steering, self._loader, self._forward
        assert steering is not None
        steering.steps = int(trainer.num_training_batches)
        if isinstance(steering, EpisodeSteering):
            if forward is None and not hasattr(module, "query_logits"):
                raise InputError("Give FairBatch forward=, from (module, episodes) to the adapted query logits.")
            model = self._model(trainer, "query_logits" if forward is None else forward)
            self._advance = lambda: steering.advance(model)
            return
        if forward is None and (sampler := _fair_sampler(loader)):
            forward = sampler.forward
        model, labels = self._model(trainer, forward), steering.layout.labels
        scorer, self._agreement = LoaderScorer(loader, model, len(labels)), Agreement(model, len(labels))
        # Random transforms would otherwise use up numbers, and a resumed run twice as many.
        with torch.random.fork_rng(devices=[]):
            self._watch.learn(steering.layout, scorer.try_out(steering.sample_batches(), steering.pools.labels, labels))
        self._scorer, self._advance = scorer, lambda: steering.advance(scorer, prefetch_depth(loader))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._advance is None:
            self._connect(trainer, pl_module)
        if self._agreement and isinstance(steering := self._steering, RowSteering):
            step = steering.epoch * steering.steps + steering.position
            if self._agreement.is_due(step) and getattr(self._loader, "in_order", True):
                self._agreement.before_step(batch, steering.pools.labels[steering.current_rows])

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._agreement and self._agreement.waiting:
            self._agreement.after_step(loss.item() * trainer.accumulate_grad_batches)
        if self._settings.federated and isinstance(self._steering, RowSteering) and loss.requires_grad:
            weight = self._steering.gradient_weight
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # An epoch's work is done here too, since a checkpoint may be written before the hook at its end.
        if self._agreement:
            self._agreement.close()
        if self._advance is not None:
            self._advance()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch.validates:
            forward = self._forward or getattr(_fair_sampler(self._loader), "forward", None)
            self._watch.validate(trainer, self._model(trainer, forward))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (steering := self._steering) is None:
            return
        # A module cuts an epoch short by returning -1 from on_train_batch_start.
        cut_short = trainer.is_last_batch and trainer.fit_loop.batch_idx + 1 < trainer.num_training_batches
        if isinstance(steering, RowSteering) and steering.position and cut_short:
            steering.end_epoch(self._scorer)
        self._watch.note_training(trainer.global_step, figures := steering.figures())
        for name, value in figures.items():
            pl_module.log(f"fairbatch/{name}", value, sync_dist=trainer.world_size > 1, batch_size=1)
        steering.controller.warn()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (steering := self._steering) is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        last = steering.controller.recent
        if isinstance(steering, RowSteering) and self._scorer:
            with torch.random.fork_rng(devices=[]):
                last = steering.measure_last(self._scorer)
        steering.controller.warn(last, finished=True)
        if last is not None:
            self._watch.conclude(trainer, steering.controller, last, steering.shares)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._saved = None
        self._let_go()

    def _let_go(self) -> None:
        """Leave the Trainer as it was, and hold on to no loader, worker or module."""
        if self._undo is not None:
            self._undo()
        if isinstance(self._steering, RowSteering):
            self._steering.release()
        if self._agreement:
            self._agreement.close()
        self._watch.release()
        if sampler := _fair_sampler(self._loader):
            sampler.stepped_by_callback = False
        self._undo = self._loader = self._refusal = self._scorer = self._advance = self._agreement = None

    def state_dict(self) -> dict[str, Any]:
        return self._steering.state_dict() | {"path": list(self._watch.path)} if self._steering else self._saved or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._watch.path = list(state_dict.get("path", []))
        if self._steering is not None and self._loader is not None:
            self._steering.load_state_dict(state_dict)
        else:
            self._steering, self._saved = None, state_dict


class _Batches:
    """The batch sampler that the callback puts into its copy of the user's loader."""

    def __init__(self, steering: RowSteering) -> None:
        self._steering, self._length = steering, steering.steps

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        return self._steering.batches()


def _fair_sampler(loader: Any) -> FairBatchSampler | None:
    sampler = getattr(loader, "batch_sampler", None)
    return sampler if isinstance(sampler, FairBatchSampler) else None
