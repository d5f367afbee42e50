"""The part of a method that takes the steps of one fit."""

# ruff: noqa: SLF001 (Training is a part of a method)

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta import _lightning
from lightning_fairmeta.data.loaders import TrainingLoader
from lightning_fairmeta.errors import DivergedError
from lightning_fairmeta.functional.episodes import Episodes
from lightning_fairmeta.functional.networks import build_of
from lightning_fairmeta.methods import trainer_setup
from lightning_fairmeta.methods.batch_checks import BatchChecks
from lightning_fairmeta.methods.figures import logged_key
from lightning_fairmeta.methods.method import Method
from lightning_fairmeta.methods.schedules import Schedules
from lightning_fairmeta.methods.training_log import TrainingLog

_STEPS_TO_LEARN = 100
"""A parameter that has had no gradient for so long is taken to be unused. That leaves time for a rare constraint."""


class Training:
    """Has a model compute and apply each step's meta-gradient, and checks, averages and logs around that."""

    def __init__(self) -> None:
        self.log = TrainingLog()
        self.batch_checks = BatchChecks()
        self.schedules = Schedules()
        self._first_step = 0
        self._optimizer: Any = None
        self._layers: list[Any] = []
        self._build: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a model starts anew when it trains, and must not hold the labels and groups of the last batches.
        return vars(Training())

    def start(self, model: Method) -> None:
        """Prepare the steps, once the optimiser and the training loader exist."""
        if not model._has_begun_fit:
            model._begin_fit()
        self._connect(model)
        self._first_step = model.global_step
        self.log.watch(model._added_parameters())
        self.schedules = Schedules()
        self.schedules.follow(model)
        trainer_setup.check_tools(model.trainer, model)
        loader = _episodic_loader(model)
        if loader and model._episodic_data() is None:
            model.seen_tasks.add("train", loader.sampler.table, loader.sampler.tasks, loader.store)

    def follow_changes(self, model: Method) -> None:
        """Catch up with callbacks that change layers, and with the Tuner, which trains without any callback."""
        if self._optimizer is not model.optimizers():
            self.start(model)
        elif build_of(self._layers) != self._build:
            self._connect(model)

    def _connect(self, model: Method) -> None:
        model._connect()
        self._optimizer = model.optimizers()
        self._layers = list(model.modules())
        self._build = build_of(self._layers)

    def step(self, model: Method, batch: Episodes, batch_idx: int) -> Tensor:
        """Take one step on a batch of episodes, and return its mean loss."""
        loader = _episodic_loader(model)
        if loader is None:
            batch = self.batch_checks.admit(batch, model.schema)
        self.follow_changes(model)
        if batch_idx == 0:
            # After resuming, Lightning does not report the first end of an epoch.
            self.schedules.follow(model)
        episodes = model._training_episodes(batch)
        with _seeded_dropout(model) if model.architecture.users_network else nullcontext():
            meta = model._meta_gradient(episodes)
        meta = self.log.average(meta, episodes.query, model.schema, model.trainer)
        model._update(meta)
        upcoming = loader.upcoming() if loader and model.device.type == "cpu" else None
        if upcoming:
            model._expect(model._training_episodes(upcoming))
        self.log.add(meta)
        if model.global_step == self._first_step + _STEPS_TO_LEARN:
            self.log.check_learned(model)
        if self.log.is_due:
            self._log_figures(model)
        return meta.loss

    def check_finite(self, model: Method) -> None:
        """Stop a run whose loss or weights are no longer finite."""
        self.batch_checks.finish(model.schema)
        learned = [*model.parameters(), *model.buffers(recurse=False)]
        if not self.log.is_finite() or not all(tensor.isfinite().all() for tensor in learned):
            raise DivergedError(
                f"The loss or the weights were not finite by step {model.global_step}, so the run stops; earlier "
                "checkpoints stay as they are. Lower inner_lr or meta_lr, set max_grad_norm, or look for NaN in "
                "the features, the network or the constraint."
            )

    def _log_figures(self, model: Method) -> None:
        self.check_finite(model)
        figures = self.log.report()
        figures |= model._constraint_figures(figures.pop("violations"))
        for name, value in figures.items():
            model.log(logged_key("train", name), value, prog_bar=name == "loss", batch_size=1)
        _lightning.keep_logged_in_place(model, "train/")
        _lightning.keep_logged_in_place(model, "counts/train/")


def _episodic_loader(model: Method) -> TrainingLoader | None:
    """Return the loader that trains, unless it is the user's own."""
    loader = model.trainer.train_dataloader
    return loader if isinstance(loader, TrainingLoader) else None


@contextmanager
def _seeded_dropout(model: Method) -> Iterator[None]:
    """Make dropout a function of the step, so that a resumed run repeats it and processes differ."""
    key = np.random.SeedSequence([model._step_seed, model.global_step, model.global_rank])
    seed = int(key.generate_state(1)[0])
    gpus = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield
