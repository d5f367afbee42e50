"""The part of the callback that judges a run: on validation rows as it goes, and once more at its end."""

from typing import Any

import numpy as np

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError, WarnOnce, quoted, warn
from lightning_fairmeta.fairbatch import tracking, verdict
from lightning_fairmeta.fairbatch.calling import Model
from lightning_fairmeta.fairbatch.cells import CellLayout, ordered_labels
from lightning_fairmeta.fairbatch.columns import Columns
from lightning_fairmeta.fairbatch.control import Controller
from lightning_fairmeta.fairbatch.held_out import HeldOut, Validation
from lightning_fairmeta.fairbatch.measuring import GAP_OF
from lightning_fairmeta.fairbatch.scoring import BatchLabels
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes


class Watch:
    """Logs the held-out gaps, and says whether the run has closed its own.

    Attributes:
        path: The step, gap and accuracy of each validation or, without ``val_groups``, of each epoch.
    """

    def __init__(self, settings: Settings, val_groups: Any, val_targets: Any, targets: Any) -> None:
        if val_groups is None and val_targets is not None:
            raise InputError("val_targets= needs val_groups= too.")
        # A name serves any data set. A function may well return the training labels whatever it is given.
        named = targets if isinstance(targets, str | int) else None
        self._settings, self._groups, self._targets = (
            settings,
            val_groups,
            named if val_targets is None else val_targets,
        )
        self.validates, self.path, self._warn_once = val_groups is not None, list[list[float]](), WarnOnce()
        self._training_targets = targets
        self._layout: CellLayout | None = None
        self._found: BatchLabels | None = None
        self._rows: HeldOut | None = None
        self._latest: Validation | None = None

    def learn(self, layout: CellLayout, found: BatchLabels | None) -> None:
        """Take the labels and groups of training, and where its batches hold the labels."""
        self._layout, self._found = layout, found

    def release(self) -> None:
        self._rows = self._latest = None

    def validate(self, trainer: Any, model: Model) -> None:
        loader, *others = _lightning.evaluation_loaders(trainer)
        if others:
            self._warn_once(
                f"val_groups is of the first validation loader, and FairBatch skips the other {len(others)}."
            )
        if self._rows is None or self._rows.loader is not loader:
            self._rows = HeldOut(loader, self._groups, self._targets)
        if trainer.sanity_checking:
            return
        most, labels = trainer.num_val_batches[0], self._labels()
        found = self._rows.measure(model, most, self._settings, labels, self._found, Processes.of(trainer))
        if unjudged := found.unjudged(self._settings.criterion, self._layout.groups if self._layout else []):
            self._warn_once(
                f"The validation gap says nothing of {quoted(unjudged)}, who lack the rows that it compares. "
                "So fair_accuracy is never positive."
            )
        figures = found.figures(self._settings, not unjudged)
        for name, value in figures.items():
            model.module.log(f"fairbatch/val/{name}", value, sync_dist=trainer.world_size > 1, batch_size=1)  # type: ignore[operator]
        if trainer.state.fn == "fit":
            self._latest = found
            self._note(trainer.global_step, figures)
        else:
            self.release()

    def _labels(self) -> list[Any] | None:
        """Give the labels of training, as far as they are known."""
        if self._layout is not None:
            return self._layout.labels
        if (
            self._training_targets is None
            or isinstance(self._training_targets, str | int)
            or callable(self._training_targets)
        ):
            return None
        columns = Columns.read(self._training_targets, [None] * len(self._training_targets))
        return ordered_labels(set(columns.targets), self._settings.classes or columns.order)

    def note_training(self, step: int, figures: dict[str, float]) -> None:
        if not self.validates and "accuracy" in figures:
            self._note(step, figures)

    def _note(self, step: int, figures: dict[str, float]) -> None:
        self.path.append([float(step), figures[GAP_OF[self._settings.criterion]], figures["accuracy"]])

    def conclude(
        self, trainer: Any, controller: Controller, last: np.ndarray, shares: dict[tuple[Any, Any], float]
    ) -> None:
        """Warn of an open gap, by the last validation or else by the ``last`` sums over training rows."""
        settings, measured = self._settings, {"training": (last, controller.layout)}
        remedies = verdict.remedies(settings, controller.layout, trainer.global_step, controller.at_bound)
        said = list(verdict.open_gap(settings, last, controller.layout, "training", remedies))
        if self._latest is None:
            said += verdict.memorised(last, controller.layout)
            said += ["val_groups= had no effect, since the run never validated."] * self.validates
        else:
            found = self._latest
            measured["validation"] = found.sums, found.layout
            remedies = remedies if said else [verdict.ONLY_IN_TRAINING]
            held_out = list(verdict.open_gap(settings, found.sums, found.layout, "validation", remedies))
            said = held_out or said
        warn(*said)
        tracking.log_summary(trainer, settings, shares, measured, self.path)
