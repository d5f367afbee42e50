"""FairBatch for any Lightning project."""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from functools import partial
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError, warn
from lightning_fairmeta.fairbatch import summary
from lightning_fairmeta.fairbatch.episodes import EpisodeLoader
from lightning_fairmeta.fairbatch.levers import Driver, Lever, Project, choose_lever, fair_sampler
from lightning_fairmeta.fairbatch.logits import Forward, check_forward
from lightning_fairmeta.fairbatch.measurement import GAP_OF
from lightning_fairmeta.fairbatch.migrations import current_state
from lightning_fairmeta.fairbatch.readers import KeyReader, keys_of
from lightning_fairmeta.fairbatch.settings import Settings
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
        targets = _as_plain_list(targets)
        groups = _as_plain_list(groups)
        val_targets = _as_plain_list(val_targets)
        val_groups = _as_plain_list(val_groups)
        self._settings = Settings(
            criterion=criterion,
            positive=positive,
            rule=rule,
            tolerance=tolerance,
            alpha=alpha,
            clean_share=clean_share,
            warmup_epochs=warmup_epochs,
            federated=federated,
            seed=seed,
            classes=classes,
            max_gap=max_gap,
            check=check,
            threshold=threshold,
            capacity=capacity,
            lever=lever,
        )
        self._validator = Validator(self._settings, groups if val_groups is None else val_groups, val_targets, targets)
        self._project = Project(self._settings, targets, groups, forward, self._validator, val_groups is not None)
        # The step, gap and accuracy of each validation or, without val_groups, of each epoch.
        self._path: list[list[float]] = []
        self._lever: Lever | None = None
        # It outlives its lever, for the shares and for a fit that goes on.
        self._driver: Driver | None = None
        self._saved: dict[str, Any] | None = None
        self._undo: list[Callable[[], None]] = []

    @property
    def shares(self) -> dict[tuple[Any, Any], float]:
        """The share of a batch that each (label, group) should have now. Empty before a fit in this process."""
        return self._driver.shares if self._driver else {}

    def for_transformers(self) -> Any:
        """Return a callback for Hugging Face's ``Trainer``. ``targets`` and ``groups`` must name its columns."""
        from lightning_fairmeta.fairbatch.hugging_face import TransformersCallback

        reader = KeyReader(self._project.targets, self._project.groups)
        target_keys = keys_of(reader.targets)
        group_keys = keys_of(reader.groups)
        if not (target_keys and group_keys and all(isinstance(key, str) for key in target_keys + group_keys)):
            raise InputError("For Hugging Face's Trainer, give targets= and groups= as the names of columns.")
        if self._settings.needs_sampling:
            raise InputError(f"Hugging Face's Trainer chooses the rows, so leave {self._settings.needs_sampling} out.")
        self._driver = WeightingDriver(self._settings, Processes())
        return TransformersCallback(self._driver, reader, self._project.forward, self._validator)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise InputError("overfit_batches repeats fixed batches, which FairBatch cannot steer. Leave one out.")
        if _lightning.is_one_of(trainer.strategy, "FSDPStrategy", "XLAFSDPStrategy"):
            raise InputError(
                "FairBatch scores the module between steps, when FSDP has sharded its weights. Use strategy='ddp'."
            )
        if self._project.validates and trainer.limit_val_batches and not trainer.enable_validation:
            raise InputError(
                "val_groups= would have no effect, since this fit does not validate. Give the module a validation_step "
                "and the fit a validation loader, or give the Trainer limit_val_batches=0."
            )
        self._release()
        if trainer.global_step == 0:
            self._driver = None
            self._path = []
            self._project.order = None
            self._validator.steered = None
        self._undo = _lightning.intercept_training_loader(trainer, partial(self._take_over, trainer))

    def _take_over(self, trainer: Trainer, loader: Any) -> Any:
        """Return the loader to train on, and go on from where the checkpoint or the loader before it left off.

        ``loader`` is None where there are several.
        """
        saved = self.state_dict()
        if self._lever:
            self._lever.release()
        self._lever = choose_lever(self._project, trainer, loader, self._driver)
        if saved and self._lever.driver is not self._driver:
            self._lever.driver.load_state_dict(saved)
        self._driver = self._lever.driver
        self._saved = None
        return self._lever.loader

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._lever is None:
            loaders = trainer.train_dataloader
            is_steered = fair_sampler(loaders) or isinstance(loaders, EpisodeLoader)
            if not (is_steered or isinstance(loaders, list | tuple | Mapping)):
                raise InputError(
                    "FairBatch could not take over the training loader, so the run would not be steered. Build it as "
                    "DataLoader(data, batch_sampler=FairBatchSampler(targets, groups, batch_size))."
                )
            self._take_over(trainer, loaders if is_steered else None)
        assert self._lever
        self._lever.connect()
        summary.log_settings(trainer, self._settings)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._lever:
            self._lever.before_step(batch)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._lever:
            self._lever.before_backward(loss)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._lever:
            self._lever.after_step()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._lever and self._lever.is_connected:
            self._lever.end_epoch()
            self._log(trainer, "fairbatch", self._lever.driver.figures(), on_path=not self._project.validates)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._project.validates:
            return
        loader = _lightning.evaluation_loaders(trainer)[0]
        if trainer.sanity_checking:
            self._validator.rows_of(loader)
        else:
            figures = self._evaluate(trainer, loader, trainer.num_val_batches[0], is_test=False)
            self._log(trainer, "fairbatch/val", figures, on_path=trainer.state.fn == "fit")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._project.targets is None:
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
        if self._driver:
            self._validator.training_groups = self._driver.group_names
        model = self._project.model(trainer, self._lever.forward if self._lever else None)
        return self._validator.validate(loader, batches, model, Processes.of(trainer), is_test)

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
        self._release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._saved = None
        self._release()

    def _release(self) -> None:
        """Leave the Trainer as it was, and hold on to no loader, worker or module."""
        for undo in self._undo:
            undo()
        if self._lever:
            self._lever.release()
        self._validator.release()
        self._undo = []
        self._lever = None

    def state_dict(self) -> dict[str, Any]:
        state = self._driver.state_dict() if self._driver else self._saved
        if not state:
            return {}
        return state | {"path": list(self._path), "order": self._project.order, "steered": self._validator.steered}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        saved = current_state(state_dict)
        self._path = list(saved["path"])
        self._project.order = saved["order"]
        self._validator.steered = saved["steered"]
        if self._lever:
            self._lever.driver.load_state_dict(saved)
        else:
            self._driver = None
            self._saved = saved


def _as_plain_list(given: Any) -> Any:
    """Turn another kind of list, such as Hydra's, into Python's. Return anything else as it is."""
    return list(given) if isinstance(given, MutableSequence) else given
