"""FairBatch for any Lightning project."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch import summary
from lightning_fairmeta.fairbatch.batch_labels import try_out
from lightning_fairmeta.fairbatch.batches import BatchDriver
from lightning_fairmeta.fairbatch.coding import TrainingRows
from lightning_fairmeta.fairbatch.columns import MOST_COLUMNS, from_dataset
from lightning_fairmeta.fairbatch.episodes import EpisodeDriver, EpisodeLoader
from lightning_fairmeta.fairbatch.loaders import check_steerable, with_batches
from lightning_fairmeta.fairbatch.logits import Forward, LoaderScorer, Model, check_forward
from lightning_fairmeta.fairbatch.loss_check import LossCheck
from lightning_fairmeta.fairbatch.measurement import GAP_OF
from lightning_fairmeta.fairbatch.migrations import current_state
from lightning_fairmeta.fairbatch.sampler import FairBatchSampler
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.fairbatch.validation import Validator
from lightning_fairmeta.processes import Processes


class FairBatch(_lightning.Callback):
    """Closes a gap between groups by moving their shares of the training batches.

    The module and the loader stay as they are. Every few batches the model is measured on a sample of the training
    rows, and a (label, group) cell that lags gets more rows. Figures are logged under ``fairbatch/`` once an epoch.

    Args:
        targets: The name of the data set's column or key that holds the label, or its place in an item's tuple. Or
            each training row's label, in order; or a function from the data set to these, or its name to import.
            Leave it and ``groups`` out with an ``EpisodicDataModule`` or a loader built on `FairBatchSampler`.
        groups: Each row's group, likewise. Letter case and spacing do not count, and None, NaN, "NA", "Unknown"
            and the like say that it is not known. Several columns give their intersections.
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
        check: Stop where the batches, the training step or the scores contradict what FairBatch was told.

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
        check: bool = True,
    ) -> None:
        if (targets is None) != (groups is None):
            raise InputError("FairBatch needs both targets= and groups=; or neither, with an EpisodicDataModule.")
        if val_groups is None and val_targets is not None:
            raise InputError("val_targets= needs val_groups= too.")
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
            check,
        )
        self._targets = targets
        self._groups = groups
        self._forward = forward
        self._validator = None if val_groups is None else Validator(self._settings, val_groups, val_targets, targets)
        # The step, gap and accuracy of each validation or, without val_groups, of each epoch.
        self._path: list[list[float]] = []
        self._driver: BatchDriver | EpisodeDriver | None = None
        self._saved: dict[str, Any] | None = None
        self._undo: Callable[[], None] | None = None
        self._loader: Any = None
        self._refusal: InputError | None = None
        self._loss_check: LossCheck | None = None
        self._connected = False

    @property
    def shares(self) -> dict[tuple[Any, Any], float]:
        """The share of a batch that each (label, group) should have now. Empty before a fit in this process."""
        return self._driver.shares if self._driver else {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise InputError("overfit_batches repeats fixed batches, which FairBatch cannot steer. Leave one out.")
        if _lightning.is_one_of(trainer.strategy, "FSDPStrategy", "XLAFSDPStrategy"):
            raise InputError(
                "FairBatch scores the module between steps, when FSDP has sharded its weights. Use strategy='ddp'."
            )
        if self._validator and trainer.limit_val_batches and not trainer.enable_validation:
            raise InputError(
                "val_groups= would have no effect, since this fit does not validate. Give the module a validation_step "
                "and the fit a validation loader, or give the Trainer limit_val_batches=0."
            )
        self._let_go()
        if trainer.global_step == 0:
            self._driver = None
            self._path = []
        self._undo = _lightning.intercept_training_loader(trainer, partial(self._intercept, trainer))

    def _intercept(self, trainer: Trainer, loader: Any) -> Any:
        self._connected = False
        self._refusal = None
        try:
            self._loader = self._take_over(trainer, loader)
        except InputError as error:
            # Only later does it show whether this is one of several loaders, which would be the real cause. A process
            # that waited until then would leave the others in a collective.
            if trainer.world_size > 1:
                raise
            self._loader = loader
            self._refusal = error
        return self._loader

    def _take_over(self, trainer: Trainer, loader: Any) -> Any:
        """Return a loader that is steered, from where the checkpoint or the loader before it left off."""
        saved = self.state_dict()
        processes = Processes.of(trainer)
        sampler = _fair_sampler(loader)
        driver: BatchDriver | EpisodeDriver
        if isinstance(loader, EpisodeLoader):
            if self._targets is not None or self._validator:
                raise InputError("An EpisodicDataModule knows its labels and groups. Leave targets= and groups= out.")
            driver = EpisodeDriver(self._settings, loader, trainer.lightning_module, processes)
        elif sampler:
            rows = None if self._targets is None else self._read_rows(loader.dataset)
            driver = sampler.hand_over(self._settings, rows, loader, processes)
        else:
            batch_size, weights = check_steerable(loader, processes.count, _lightning.users_sampler)
            rows = self._read_rows(loader.dataset)
            driver = BatchDriver(self._settings, rows, batch_size, len(loader), processes, weights)
            loader = with_batches(loader, _Batches(driver))
        if saved:
            driver.load_state_dict(saved)
        self._driver = driver
        self._saved = None
        return loader

    def _read_rows(self, data: Any) -> TrainingRows:
        if self._targets is None:
            raise InputError("With a DataLoader, give FairBatch targets= and groups=, in the data set's order.")
        targets = from_dataset("targets", self._targets, data)
        return TrainingRows.read(targets, from_dataset("groups", self._groups, data), len(data))

    def _model(self, trainer: Trainer, usual_forward: Forward = None) -> Model:
        """Return the module, with the way in which to get its logits."""
        sampler = _fair_sampler(self._loader)
        forward = self._forward or (sampler.forward if sampler else usual_forward)
        columns = [self._targets, self._groups]
        if isinstance(self._groups, list):
            columns += self._groups[:MOST_COLUMNS]
        names = tuple(column for column in columns if isinstance(column, str))
        prepare = partial(_lightning.transfer_batch, trainer)
        return Model(trainer.lightning_module, forward, prepare, trainer.precision_plugin.forward_context, names)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._connect(trainer, pl_module)
        summary.log_settings(trainer, self._settings)

    def _connect(self, trainer: Trainer, module: LightningModule) -> None:
        """Refuse a run that would not be steered, and tie the driver to the module."""
        loaders = trainer.train_dataloader
        if isinstance(loaders, list | tuple | Mapping):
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
        driver = self._driver
        assert driver is not None
        driver.steps = int(trainer.num_training_batches)
        if isinstance(driver, EpisodeDriver):
            if self._forward is None and not hasattr(module, "query_logits"):
                raise InputError("Give FairBatch forward=, from (module, episodes) to the adapted query logits.")
            driver.connect(self._model(trainer, "query_logits"))
        else:
            labels = driver.layout.labels
            scorer = LoaderScorer(self._loader, self._model(trainer), len(labels))
            batch_labels = try_out(scorer, driver.sample_batches(), driver.pools, self._settings.check)
            if self._validator:
                self._validator.training = driver.layout
                self._validator.batch_labels = batch_labels
            self._loss_check = LossCheck(scorer.model, len(labels)) if self._settings.check else None
            driver.connect(scorer)
        self._connected = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self._connected:
            self._connect(trainer, pl_module)
        driver = self._driver
        if self._loss_check and isinstance(driver, BatchDriver) and getattr(self._loader, "in_order", True):
            self._loss_check.before_step(driver.epoch * driver.steps + driver.position, batch, driver.current_labels)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._loss_check:
            self._loss_check.after_step(loss, trainer.accumulate_grad_batches)
        if self._settings.federated and isinstance(self._driver, BatchDriver) and loss.requires_grad:
            weight = self._driver.gradient_weight
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._loss_check:
            self._loss_check.close()
        # An epoch's work is done here too, since a checkpoint may be written before the hook at its end.
        if self._driver and self._connected:
            self._driver.advance()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._validator:
            figures = self._validator.validate(trainer, self._model(trainer))
            self._log(trainer, "fairbatch/val", figures, on_path=trainer.state.fn == "fit")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        driver = self._driver
        if driver is None:
            return
        # A module cuts an epoch short by returning -1 from on_train_batch_start.
        cut_short = trainer.is_last_batch and trainer.fit_loop.batch_idx + 1 < trainer.num_training_batches
        if isinstance(driver, BatchDriver) and driver.position and cut_short:
            driver.end_epoch()
        driver.controller.check_scores()
        self._log(trainer, "fairbatch", driver.figures(), on_path=self._validator is None)

    def _log(self, trainer: Trainer, prefix: str, figures: dict[str, float], on_path: bool) -> None:
        for name, value in figures.items():
            trainer.lightning_module.log(f"{prefix}/{name}", value, sync_dist=trainer.world_size > 1, batch_size=1)
        if on_path and "accuracy" in figures:
            gap = figures[GAP_OF[self._settings.criterion]]
            self._path.append([float(trainer.global_step), gap, figures["accuracy"]])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        driver = self._driver
        if driver is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        training = driver.measure_last()
        if training is None:
            return
        splits = {"training": training}
        if self._validator and self._validator.latest:
            splits["validation"] = self._validator.latest
        summary.warn_of_outcome(driver.controller, trainer.global_step, training, splits.get("validation"))
        summary.log_summary(trainer, self._settings, driver.shares, splits, self._path)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._saved = None
        self._let_go()

    def _let_go(self) -> None:
        """Leave the Trainer as it was, and hold on to no loader, worker or module."""
        if self._undo:
            self._undo()
        if self._driver:
            self._driver.connect(None)
        if self._loss_check:
            self._loss_check.close()
        if self._validator:
            self._validator.release()
        if sampler := _fair_sampler(self._loader):
            sampler.stepped_by_callback = False
        self._undo = self._loader = self._refusal = self._loss_check = None
        self._connected = False

    def state_dict(self) -> dict[str, Any]:
        if self._driver is None:
            return self._saved or {}
        return self._driver.state_dict() | {"path": list(self._path)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        saved = current_state(state_dict)
        self._path = list(saved["path"])
        if self._driver is not None and self._loader is not None:
            self._driver.load_state_dict(saved)
        else:
            self._driver = None
            self._saved = saved


class _Batches:
    """The batch sampler that the callback puts into its copy of the user's loader."""

    def __init__(self, driver: BatchDriver) -> None:
        self._driver = driver
        self._length = driver.steps

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        return self._driver.batches()


def _fair_sampler(loader: Any) -> FairBatchSampler | None:
    sampler = getattr(loader, "batch_sampler", None)
    return sampler if isinstance(sampler, FairBatchSampler) else None
