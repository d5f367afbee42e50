"""FairBatch for any Lightning project."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError, warn
from lightning_fairmeta.fairbatch import summary
from lightning_fairmeta.fairbatch.coding import TrainingRows
from lightning_fairmeta.fairbatch.columns import from_dataset
from lightning_fairmeta.fairbatch.episodes import EpisodeDriver, EpisodeLoader
from lightning_fairmeta.fairbatch.held_out import HeldOutRows, check_order, safe_rows
from lightning_fairmeta.fairbatch.loaders import is_indexed, obstacle_to_sampling, row_weights, with_batches
from lightning_fairmeta.fairbatch.logits import Forward, Model, check_forward
from lightning_fairmeta.fairbatch.measurement import GAP_OF
from lightning_fairmeta.fairbatch.migrations import current_state
from lightning_fairmeta.fairbatch.readers import IndexReader, KeyReader, Probe, Rows, keys_of
from lightning_fairmeta.fairbatch.sampler import FairBatchSampler
from lightning_fairmeta.fairbatch.sampling import SamplingDriver
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.fairbatch.step_check import StepCheck
from lightning_fairmeta.fairbatch.training_batches import TrainingBatches
from lightning_fairmeta.fairbatch.validation import Validator
from lightning_fairmeta.fairbatch.weighting import WeightingDriver
from lightning_fairmeta.processes import Processes


class FairBatch(_lightning.Callback):
    """Closes a gap between groups by moving their shares of the training batches.

    The module stays as it is. Every few batches the model is measured, and a (label, group) cell that lags gets more
    rows or more weight. A network that could memorise is also measured on rows that it does not train on. Figures are
    logged under ``fairbatch/`` once an epoch.

    Args:
        targets: The name of the data set's column or key that holds the label, or its place in an item's tuple. Or
            each training row's label, in order; or a function from the data set to these, or its name to import.
            Several columns of 0 and 1 are independent labels, and each gets its own gap closed.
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
            For a network that could memorise, half of its rows steer, and only the others are logged.
        val_targets: Its labels, where they are neither named by ``targets`` nor found in its batches.
        classes: The labels in the order of the model's outputs; by default sorted. One logit scores the second.
        max_gap: The largest gap that counts as closed, by default 0.05. It changes no training.
        check: Stop where the batches, the training step or the scores contradict what FairBatch was told.
        threshold: The probability above which a row will get the label ``positive``, if not the likeliest label.
        capacity: Or the share of the rows that will get it. Either may be a list, for several labels.
        lever: ``"sampling"`` chooses the rows, and ``"weights"`` weights their gradients and leaves the loader alone.
            By default it is sampling wherever the loader allows that.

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
        threshold: float | Sequence[float] | None = None,
        capacity: float | Sequence[float] | None = None,
        lever: str | None = None,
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
            threshold,
            capacity,
            lever,
        )
        self._targets = targets
        self._groups = groups
        self._forward = forward
        self._val_groups = val_groups
        self._val_targets = val_targets
        self._validator = Validator(self._settings, groups if val_groups is None else val_groups, val_targets, targets)
        # The step, gap and accuracy of each validation or, without val_groups, of each epoch.
        self._path: list[list[float]] = []
        # Checksums of the rows, where some are held back by their place.
        self._order: list[int] | None = None
        self._driver: SamplingDriver | WeightingDriver | EpisodeDriver | None = None
        self._saved: dict[str, Any] | None = None
        self._undo: list[Callable[[], None]] = []
        self._loader: Any = None
        self._batches: TrainingBatches | None = None
        self._step_check: StepCheck | None = None
        self._connected = False
        self._rows_to_weight = 0
        self._has_trained = False

    @property
    def shares(self) -> dict[tuple[Any, Any], float]:
        """The share of a batch that each (label, group) should have now. Empty before a fit in this process."""
        return self._driver.shares if self._driver else {}

    @property
    def _validates(self) -> bool:
        return self._val_groups is not None

    def for_transformers(self) -> Any:
        """Return a callback for Hugging Face's ``Trainer``. ``targets`` and ``groups`` must name its columns."""
        from lightning_fairmeta.fairbatch.hugging_face import TransformersCallback

        keys = keys_of(self._targets), keys_of(self._groups)
        if not all(keys) or not all(isinstance(key, str) for key in itertools.chain(*keys)):
            raise InputError("For Hugging Face's Trainer, give targets= and groups= as the names of columns.")
        if self._settings.needs_sampling:
            raise InputError(f"Hugging Face's Trainer chooses the rows, so leave {self._settings.needs_sampling} out.")
        self._driver = WeightingDriver(self._settings, Processes())
        return TransformersCallback(
            self._driver, KeyReader(self._targets, self._groups), self._forward, self._validator
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise InputError("overfit_batches repeats fixed batches, which FairBatch cannot steer. Leave one out.")
        if _lightning.is_one_of(trainer.strategy, "FSDPStrategy", "XLAFSDPStrategy"):
            raise InputError(
                "FairBatch scores the module between steps, when FSDP has sharded its weights. Use strategy='ddp'."
            )
        if self._validates and trainer.limit_val_batches and not trainer.enable_validation:
            raise InputError(
                "val_groups= would have no effect, since this fit does not validate. Give the module a validation_step "
                "and the fit a validation loader, or give the Trainer limit_val_batches=0."
            )
        self._let_go()
        if trainer.global_step == 0:
            self._driver = None
            self._path = []
            self._order = self._validator.steered = None
        self._undo = _lightning.intercept_training_loader(trainer, partial(self._take_over, trainer))

    def _take_over(self, trainer: Trainer, loader: Any) -> Any:
        """Return the loader to train on, and go on from where the checkpoint or the loader before it left off.

        ``loader`` is None where there are several.
        """
        saved = self.state_dict()
        earlier = self._driver
        if earlier:
            earlier.disconnect()
        processes = Processes.of(trainer)
        driver: SamplingDriver | WeightingDriver | EpisodeDriver | None
        self._batches = None
        if isinstance(loader, EpisodeLoader):
            if self._targets is not None or self._validates:
                raise InputError("An EpisodicDataModule knows its labels and groups. Leave targets= and groups= out.")
            driver = EpisodeDriver(self._settings, loader, trainer.lightning_module, processes)
        elif self._targets is None and not _fair_sampler(loader):
            raise InputError("With a DataLoader, give FairBatch targets= and groups=, in the data set's order.")
        elif driver := self._sampling_driver(trainer, loader):
            driver.hold_back(self._may_mislead(trainer, loader) and not self._steers_by_validation(trainer))
            loader = loader if _fair_sampler(loader) else with_batches(loader, _Batches(driver))
        else:
            self._batches = TrainingBatches(loader, self._targets, self._groups, self._may_reorder(trainer, loader))
            loader = self._batches.loader
            driver = earlier if isinstance(earlier, WeightingDriver) else WeightingDriver(self._settings, processes)
        if saved and driver is not earlier:
            driver.load_state_dict(saved)
        self._driver = driver
        self._loader = loader
        self._saved = None
        self._connected = False
        return loader

    def _sampling_driver(self, trainer: Trainer, loader: Any) -> SamplingDriver | None:
        """Return a driver that chooses a loader's rows, or None where their gradients are to be weighted."""
        settings = self._settings
        processes = Processes.of(trainer)
        if sampler := _fair_sampler(loader):
            if settings.lever == "weights":
                raise InputError("A FairBatchSampler chooses the rows. Leave it or lever='weights' out.")
            rows = None if self._targets is None else self._read_rows(loader.dataset)
            return sampler.hand_over(settings, rows, loader, processes)
        obstacle = "there are several loaders" if loader is None else obstacle_to_sampling(loader, processes.count)
        if obstacle and settings.needs_sampling:
            raise InputError(
                f"With {settings.needs_sampling} FairBatch chooses the rows, but {obstacle}. Leave that out, or train "
                "on one DataLoader with only batch_size and shuffle, or a WeightedRandomSampler."
            )
        if obstacle or settings.lever == "weights":
            return None
        rows = self._read_rows(loader.dataset)
        if rows.has_several_labels and not settings.needs_sampling:
            return None
        contents = Probe(loader).contents() if self._may_reorder(trainer, loader) else None
        batch_size = loader.batch_sampler.batch_size
        return SamplingDriver(settings, rows, batch_size, len(loader), processes, row_weights(loader), contents)

    def _may_mislead(self, trainer: Trainer, loader: Any) -> bool:
        """Say whether the adaptive rule needs rows that the network has not learned. All processes agree."""
        rows = Processes.of(trainer).gather(len(loader.dataset))
        total = sum(rows) if self._settings.federated else rows[0]
        return not self._settings.published and safe_rows(trainer.lightning_module) > total

    def _steers_by_validation(self, trainer: Trainer) -> bool:
        return self._validates and trainer.enable_validation

    def _may_reorder(self, trainer: Trainer, loader: Any) -> bool:
        """Say whether rows must be held back by their content, since the next loader may have them in another order."""
        reloads = trainer.reload_dataloaders_every_n_epochs and is_indexed(loader)  # type: ignore[attr-defined]
        return bool(reloads) and not self._steers_by_validation(trainer) and self._may_mislead(trainer, loader)

    def _read_rows(self, data: Any) -> TrainingRows:
        targets = from_dataset("targets", self._targets, data)
        return TrainingRows.read(targets, from_dataset("groups", self._groups, data), len(data))

    def _model(self, trainer: Trainer, usual_forward: Forward = None) -> Model:
        """Return the module, with the way in which to get its logits."""
        sampler = _fair_sampler(self._loader)
        forward = self._forward or (sampler.forward if sampler else usual_forward)
        names = tuple(key for key in keys_of(self._targets) + keys_of(self._groups) if isinstance(key, str))
        prepare = partial(_lightning.transfer_batch, trainer)
        return Model(trainer.lightning_module, forward, prepare, trainer.precision_plugin.forward_context, names)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._connect(trainer)
        summary.log_settings(trainer, self._settings)

    def _connect(self, trainer: Trainer) -> None:
        """Refuse a run that would not be steered, and tie the driver to the module unless that takes a batch."""
        module = trainer.lightning_module
        if self._loader is None and self._batches is None:
            loaders = trainer.train_dataloader
            is_steered = _fair_sampler(loaders) or isinstance(loaders, EpisodeLoader)
            if not (is_steered or isinstance(loaders, list | tuple | Mapping)):
                raise InputError(
                    "FairBatch could not take over the training loader, so the run would not be steered. Build it as "
                    "DataLoader(data, batch_sampler=FairBatchSampler(targets, groups, batch_size))."
                )
            self._take_over(trainer, loaders if is_steered else None)
        driver = self._driver
        if isinstance(driver, EpisodeDriver):
            if self._forward is None and not hasattr(module, "query_logits"):
                raise InputError("Give FairBatch forward=, from (module, episodes) to the adapted query logits.")
            driver.steps = int(trainer.num_training_batches)
            driver.connect(self._model(trainer, "query_logits"))
            self._connected = True
        elif isinstance(driver, SamplingDriver):
            driver.steps = int(trainer.num_training_batches)
            model = self._model(trainer)
            self._validator.batch_labels = driver.connect(self._loader, model)
            self._finish_connecting(driver, model, driver.reader if driver.holds_back else None)
            if self._steers_by_validation(trainer) and self._may_mislead(trainer, self._loader):
                driver.steer_by(self._steering_rows(trainer, model))

    def _connect_weights(
        self, trainer: Trainer, driver: WeightingDriver, batches: TrainingBatches, first: Rows
    ) -> None:
        model = self._model(trainer)
        keys = keys_of(self._targets)
        if isinstance(batches.reader, IndexReader):
            driver.labels, self._validator.batch_labels = batches.try_out(model, self._settings, keys)
        validation = partial(self._steering_rows, trainer, model) if self._steers_by_validation(trainer) else None
        driver.connect(model, first, keys, batches.rows, validation)
        self._finish_connecting(driver, model, batches.reader if driver.holds_back else None)

    def _finish_connecting(self, driver: SamplingDriver | WeightingDriver, model: Model, holder: Any) -> None:
        """Set up the checks. ``holder`` is the reader by whose lots rows are held back, if any are."""
        assert driver.labels
        order = holder.checksums() if isinstance(holder, IndexReader) and not self._settings.federated else None
        if self._settings.check:
            check_order(self._order, order)
            self._step_check = StepCheck(model, driver.labels, isinstance(driver, WeightingDriver))
        self._order = order
        self._validator.labels = driver.labels
        self._connected = True

    def _steering_rows(self, trainer: Trainer, model: Model) -> HeldOutRows:
        limit = trainer.limit_val_batches
        most_batches = limit if isinstance(limit, int) else np.inf
        loader = _lightning.first_validation_loader(trainer)
        return self._validator.steering_rows(loader, most_batches, model, Processes.of(trainer))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self._connected:
            self._connect(trainer)
        driver = self._driver
        if isinstance(driver, WeightingDriver) and self._batches:
            parts = self._batches.read(batch, trainer.train_dataloader)
            first, *others = (part for part in parts if isinstance(part, Rows))
            if not self._connected:
                self._connect_weights(trainer, driver, self._batches, first)
            driver.before_step(parts)
            self._rows_to_weight = sum(len(part.groups) for part in (first, *others))
            if self._step_check and first is parts[0] and (labels := driver.labels):
                later = [part.batch for part in others]
                self._step_check.before_step(driver.step, first.batch, lambda: labels.of(first.targets)[:, 0], later)
        elif self._step_check and isinstance(driver, SamplingDriver) and self._loader.in_order:
            step = driver.epoch * driver.steps + driver.position
            self._step_check.before_step(step, batch, driver.current_labels, [])
        self._has_trained = False

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._has_trained = True
        if self._step_check:
            self._step_check.after_step(loss, trainer.accumulate_grad_batches)
        if self._settings.federated and isinstance(self._driver, SamplingDriver) and loss.requires_grad:
            weight = self._driver.gradient_weight
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._step_check:
            self._step_check.close()
        if isinstance(self._driver, WeightingDriver) and self._has_trained:
            self._driver.check_step(self._rows_to_weight)
        # An epoch's work is done here too, since a checkpoint may be written before the hook at its end.
        if self._driver and self._connected:
            self._driver.advance()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        driver = self._driver
        if driver is None or not self._connected:
            return
        # A module cuts an epoch short by returning -1 from on_train_batch_start.
        cut_short = trainer.is_last_batch and trainer.fit_loop.batch_idx + 1 < trainer.num_training_batches
        if isinstance(driver, SamplingDriver) and driver.position and cut_short:
            driver.end_epoch()
        if isinstance(driver, WeightingDriver) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            is_unlimited = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
            driver.end_epoch(is_whole=trainer.is_last_batch and is_unlimited)
        for controller in driver.controllers.values():
            controller.check_scores()
        self._log(trainer, "fairbatch", driver.figures(), on_path=not self._validates)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._validates:
            return
        loader = _lightning.evaluation_loaders(trainer)[0]
        if trainer.sanity_checking:
            self._validator.rows_of(loader)
        else:
            figures = self._evaluate(trainer, loader, trainer.num_val_batches[0], is_test=False)
            self._log(trainer, "fairbatch/val", figures, on_path=trainer.state.fn == "fit")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._targets is None:
            return
        loader = _lightning.evaluation_loaders(trainer)[0]
        if self._validator.can_read(loader):
            figures = self._evaluate(trainer, loader, trainer.num_test_batches[0], is_test=True)
            self._log(trainer, "fairbatch/test", figures, on_path=False)
        else:
            warn(
                "FairBatch logs no test gaps, since it does not know the test rows' groups. Give groups= or "
                "val_groups= as the name or the place of a column that the test data has too."
            )

    def _evaluate(self, trainer: Trainer, loader: Any, batches: float, is_test: bool) -> dict[str, dict[str, float]]:
        if isinstance(self._driver, SamplingDriver | WeightingDriver):
            self._validator.training_groups = self._driver.group_names
        return self._validator.validate(loader, batches, self._model(trainer), Processes.of(trainer), is_test)

    def _log(self, trainer: Trainer, prefix: str, outputs: dict[str, dict[str, float]], on_path: bool) -> None:
        figures = summary.logged(prefix, outputs)
        for name, value in figures.items():
            trainer.lightning_module.log(name, value, sync_dist=trainer.world_size > 1, batch_size=1)
        if on_path and f"{prefix}/accuracy" in figures:
            gap = figures[f"{prefix}/{GAP_OF[self._settings.criterion]}"]
            self._path.append([float(trainer.global_step), gap, figures[f"{prefix}/accuracy"]])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        driver = self._driver
        if driver is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        splits = []
        for name, training in driver.measure_last().items():
            controller = driver.controllers[name]
            validation = self._validator.latest.get(name)
            summary.warn_of_outcome(controller, name, trainer.global_step, training, validation)
            shares = controller.layout.named(controller.shares) if name else driver.shares
            for split, measured in (("training", training), ("validation", validation)):
                if measured:
                    splits.append((f"{split} {name}".strip(), measured, shares))
        summary.log_summary(trainer, self._settings, splits, self._path)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._saved = None
        self._let_go()

    def _let_go(self) -> None:
        """Leave the Trainer as it was, and hold on to no loader, worker or module."""
        for undo in self._undo:
            undo()
        if self._driver:
            self._driver.disconnect()
        if self._step_check:
            self._step_check.close()
        self._validator.release()
        if sampler := _fair_sampler(self._loader):
            sampler.stepped_by_callback = False
        self._undo = []
        self._loader = self._batches = self._step_check = None
        self._connected = False

    def state_dict(self) -> dict[str, Any]:
        state = self._driver.state_dict() if self._driver else self._saved
        if not state:
            return {}
        return state | {"path": list(self._path), "order": self._order, "steered": self._validator.steered}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        saved = current_state(state_dict)
        self._path = list(saved["path"])
        self._order = saved["order"]
        self._validator.steered = saved["steered"]
        if self._driver is not None and (self._loader is not None or self._batches):
            self._driver.load_state_dict(saved)
        else:
            self._driver = None
            self._saved = saved


class _Batches:
    """The batch sampler that the callback puts into its copy of the user's loader."""

    def __init__(self, driver: SamplingDriver) -> None:
        self._driver = driver
        self._length = driver.steps

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        return self._driver.batches()


def _fair_sampler(loader: Any) -> FairBatchSampler | None:
    sampler = getattr(loader, "batch_sampler", None)
    return sampler if isinstance(sampler, FairBatchSampler) else None
