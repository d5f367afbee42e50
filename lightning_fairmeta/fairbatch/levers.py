"""Which lever a Trainer's loader allows, and what each does at the steps of a fit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.coding import TrainingRows
from lightning_fairmeta.fairbatch.episodes import EpisodeDriver, EpisodeLoader
from lightning_fairmeta.fairbatch.held_out import HeldOutRows, check_order, contents_of, safe_rows
from lightning_fairmeta.fairbatch.loaders import is_indexed, obstacle_to_sampling, row_weights, with_batches
from lightning_fairmeta.fairbatch.logits import Forward, Model
from lightning_fairmeta.fairbatch.readers import IndexReader, Rows, keys_of
from lightning_fairmeta.fairbatch.sampler import FairBatchSampler
from lightning_fairmeta.fairbatch.sampling import SamplingDriver
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.fairbatch.step_check import StepCheck
from lightning_fairmeta.fairbatch.training_batches import TrainingBatches, parts_of
from lightning_fairmeta.fairbatch.validation import Validator
from lightning_fairmeta.fairbatch.weighting import WeightingDriver
from lightning_fairmeta.processes import Processes

Driver = SamplingDriver | WeightingDriver | EpisodeDriver


@dataclass
class Project:
    """What the callback was told, which holds for every loader of a run.

    Attributes:
        validates: Whether it was given ``val_groups``.
        order: Checksums of the training rows, where some are held back by their place.
    """

    settings: Settings
    targets: Any
    groups: Any
    forward: Forward
    validator: Validator
    validates: bool
    order: list[int] | None = None

    def model(self, trainer: Trainer, usual_forward: Forward = None) -> Model:
        """Return the module, with the way in which to get its logits."""
        names = tuple(key for key in keys_of(self.targets) + keys_of(self.groups) if isinstance(key, str))
        prepare = partial(_lightning.transfer_batch, trainer)
        precision = trainer.precision_plugin.forward_context
        return Model(trainer.lightning_module, self.forward or usual_forward, prepare, precision, names)

    def may_memorise(self, trainer: Trainer, loader: Any) -> bool:
        """Say whether the adaptive rule needs rows that the network has not learned. All processes agree."""
        rows = Processes.of(trainer).gather(len(loader.dataset))
        total = sum(rows) if self.settings.federated else rows[0]
        return not self.settings.published and safe_rows(trainer.lightning_module) > total

    def has_validation_rows(self, trainer: Trainer) -> bool:
        return self.validates and trainer.enable_validation

    def holds_back(self, trainer: Trainer, loader: Any) -> bool:
        return self.may_memorise(trainer, loader) and not self.has_validation_rows(trainer)

    def contents(self, trainer: Trainer, loader: Any) -> np.ndarray | None:
        """Return `contents_of` where rows are held back. Another loader may follow, with them in another order."""
        if not (is_indexed(loader) and self.holds_back(trainer, loader)):
            return None
        reloads = bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]
        return contents_of(loader, trainer.lightning_module, reloads)


class Lever(ABC):
    """A driver in a Trainer's fit, for as long as one loader is used.

    Attributes:
        loader: What to train on.
        forward: How the loader suggests getting logits.
        is_connected: Whether the driver has the module.
    """

    driver: Driver
    forward: Forward = None

    def __init__(self, project: Project, trainer: Trainer, loader: Any) -> None:
        self.project = project
        self.trainer = trainer
        self.loader = loader
        self.is_connected = False
        self._step_check: StepCheck | None = None

    @abstractmethod
    def connect(self) -> None:
        """Tie the driver to the module, unless that takes a batch."""

    def before_step(self, batch: Any) -> None:
        if not self.is_connected:
            self.connect()

    def before_backward(self, loss: Tensor) -> None:
        if self._step_check:
            self._step_check.after_step(loss, self.trainer.accumulate_grad_batches)

    def after_step(self) -> None:
        if self._step_check:
            self._step_check.close()
        if self.is_connected:
            self.driver.advance()

    def end_epoch(self) -> None:
        for controller in self.driver.controllers.values():
            controller.check_scores()

    def release(self) -> None:
        """Leave no hook on the module, and let go of the workers."""
        self.driver.disconnect()
        if self._step_check:
            self._step_check.close()

    def _begin_checks(self, driver: SamplingDriver | WeightingDriver, model: Model, reader: Any) -> None:
        """Check the rows' order and start the step check. ``reader`` gives the lots of any rows that are held back."""
        assert driver.labels
        project = self.project
        order = reader.checksums() if isinstance(reader, IndexReader) and not project.settings.federated else None
        if project.settings.check:
            check_order(project.order, order)
            self._step_check = StepCheck(model, driver.labels, isinstance(driver, WeightingDriver))
        project.order = order
        project.validator.labels = driver.labels
        self.is_connected = True

    def _validation_rows(self, model: Model) -> HeldOutRows:
        limit = self.trainer.limit_val_batches
        most_batches = limit if isinstance(limit, int) else np.inf
        loader = _lightning.first_validation_loader(self.trainer)
        return self.project.validator.steering_rows(loader, most_batches, model, Processes.of(self.trainer))


class EpisodeLever(Lever):
    """Changes the mix of groups in a meta-learner's episodes."""

    driver: EpisodeDriver
    forward = "query_logits"

    def __init__(self, project: Project, trainer: Trainer, loader: EpisodeLoader) -> None:
        super().__init__(project, trainer, loader)
        if project.targets is not None or project.validates:
            raise InputError("An EpisodicDataModule knows its labels and groups. Leave targets= and groups= out.")
        self.driver = EpisodeDriver(project.settings, loader, trainer.lightning_module, Processes.of(trainer))

    def connect(self) -> None:
        if self.project.forward is None and not hasattr(self.trainer.lightning_module, "query_logits"):
            raise InputError("Give FairBatch forward=, from (module, episodes) to the adapted query logits.")
        self.driver.steps = int(self.trainer.num_training_batches)
        self.driver.connect(self.project.model(self.trainer, self.forward))
        self.is_connected = True


class SamplingLever(Lever):
    """Chooses the rows, in a copy of the loader unless that has a `FairBatchSampler`."""

    driver: SamplingDriver

    def __init__(self, project: Project, trainer: Trainer, loader: Any, driver: SamplingDriver) -> None:
        sampler = fair_sampler(loader)
        super().__init__(project, trainer, loader if sampler else with_batches(loader, _Batches(driver)))
        self.forward = sampler.forward if sampler else None
        self.driver = driver
        driver.hold_back(project.holds_back(trainer, loader), project.contents(trainer, loader))

    def connect(self) -> None:
        project = self.project
        driver = self.driver
        driver.steps = int(self.trainer.num_training_batches)
        model = project.model(self.trainer, self.forward)
        project.validator.batch_labels = driver.connect(self.loader, model)
        self._begin_checks(driver, model, driver.reader if driver.holds_back else None)
        if project.has_validation_rows(self.trainer) and project.may_memorise(self.trainer, self.loader):
            driver.steer_by(self._validation_rows(model))

    def before_step(self, batch: Any) -> None:
        super().before_step(batch)
        if self._step_check and self.loader.in_order:
            step = self.driver.epoch * self.driver.steps + self.driver.position
            self._step_check.before_step(step, [batch], self.driver.current_labels)

    def before_backward(self, loss: Tensor) -> None:
        super().before_backward(loss)
        if self.project.settings.federated and loss.requires_grad:
            weight = self.driver.gradient_weight
            loss.register_hook(lambda gradient: gradient * weight)

    def end_epoch(self) -> None:
        # The driver ends a whole epoch with its last step, since a checkpoint may be written before this hook. A module
        # cuts one short by returning -1 from on_train_batch_start.
        trainer = self.trainer
        is_cut_short = trainer.is_last_batch and trainer.fit_loop.batch_idx + 1 < trainer.num_training_batches
        if self.driver.position and is_cut_short:
            self.driver.end_epoch()
        super().end_epoch()

    def release(self) -> None:
        super().release()
        if sampler := fair_sampler(self.loader):
            sampler.stepped_by_callback = False


class WeightsLever(Lever):
    """Weights the gradients of the rows that the loaders give."""

    driver: WeightingDriver

    def __init__(self, project: Project, trainer: Trainer, loader: Any, driver: WeightingDriver) -> None:
        self._batches = TrainingBatches(loader, project.targets, project.groups, partial(project.contents, trainer))
        super().__init__(project, trainer, self._batches.loader)
        self.driver = driver
        self._rows = 0
        self._has_trained = False

    def connect(self) -> None:
        """Wait for the first batch, which shows the labels and the head."""

    def _connect_by(self, first: Rows) -> None:
        project = self.project
        batches = self._batches
        model = project.model(self.trainer)
        keys = keys_of(project.targets)
        if isinstance(batches.reader, IndexReader):
            self.driver.labels, project.validator.batch_labels = batches.try_out(model, project.settings, keys)
        validation = partial(self._validation_rows, model) if project.has_validation_rows(self.trainer) else None
        self.driver.connect(model, first, keys, batches.rows, validation)
        self._begin_checks(self.driver, model, batches.reader if self.driver.holds_back else None)

    def before_step(self, batch: Any) -> None:
        batches = list(parts_of(batch, self.trainer.train_dataloader))
        parts = self._batches.read(batches)
        grouped = [place for place, part in enumerate(parts) if isinstance(part, Rows)]
        first = parts[grouped[0]]
        assert isinstance(first, Rows)
        if not self.is_connected:
            self._connect_by(first)
        self.driver.before_step(parts)
        self._rows = sum(part if isinstance(part, int) else len(part.groups) for part in parts[: grouped[-1] + 1])
        self._has_trained = False
        if self._step_check and (labels := self.driver.labels):
            self._step_check.before_step(self.driver.step, batches, lambda: labels.of(first.targets)[:, 0])

    def before_backward(self, loss: Tensor) -> None:
        super().before_backward(loss)
        self._has_trained = True

    def after_step(self) -> None:
        if self._has_trained:
            self.driver.check_step(self._rows)
        super().after_step()

    def end_epoch(self) -> None:
        trainer = self.trainer
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            is_unlimited = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
            self.driver.end_epoch(is_whole=trainer.is_last_batch and is_unlimited)
        super().end_epoch()


def choose_lever(project: Project, trainer: Trainer, loader: Any, earlier: Driver | None) -> Lever:
    """Choose the rows where that loses nothing, and else weight them. ``loader`` is None where there are several."""
    if isinstance(loader, EpisodeLoader):
        return EpisodeLever(project, trainer, loader)
    if project.targets is None and not fair_sampler(loader):
        raise InputError("With a DataLoader, give FairBatch targets= and groups=, in the data set's order.")
    if driver := _sampling_driver(project, trainer, loader):
        return SamplingLever(project, trainer, loader, driver)
    if not isinstance(earlier, WeightingDriver):
        earlier = WeightingDriver(project.settings, Processes.of(trainer))
    return WeightsLever(project, trainer, loader, earlier)


def _sampling_driver(project: Project, trainer: Trainer, loader: Any) -> SamplingDriver | None:
    settings = project.settings
    processes = Processes.of(trainer)
    if sampler := fair_sampler(loader):
        if settings.lever == "weights":
            raise InputError("A FairBatchSampler chooses the rows. Leave it or lever='weights' out.")
        given = None
        if project.targets is not None:
            given = TrainingRows.of_dataset(project.targets, project.groups, loader.dataset)
        return sampler.hand_over(settings, given, loader, processes)
    obstacle = "there are several loaders" if loader is None else obstacle_to_sampling(loader, processes.count)
    if obstacle and settings.needs_sampling:
        raise InputError(
            f"With {settings.needs_sampling} FairBatch chooses the rows, but {obstacle}. Leave that out, or train "
            "on one DataLoader with only batch_size and shuffle, or a WeightedRandomSampler."
        )
    if obstacle or settings.lever == "weights":
        return None
    rows = TrainingRows.of_dataset(project.targets, project.groups, loader.dataset)
    if rows.has_several_labels and not settings.needs_sampling:
        return None
    batch_size = loader.batch_sampler.batch_size
    return SamplingDriver(settings, rows, batch_size, len(loader), processes, row_weights(loader))


def fair_sampler(loader: Any) -> FairBatchSampler | None:
    sampler = getattr(loader, "batch_sampler", None)
    return sampler if isinstance(sampler, FairBatchSampler) else None


class _Batches:
    """The batch sampler in the copy of the user's loader."""

    def __init__(self, driver: SamplingDriver) -> None:
        self._driver = driver
        self._length = driver.steps

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        return self._driver.batches()
