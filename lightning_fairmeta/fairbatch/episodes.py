"""Driving the controller from the training episodes of a meta-learner."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.controller import Controller
from lightning_fairmeta.fairbatch.decisions import Scored
from lightning_fairmeta.fairbatch.logits import Model
from lightning_fairmeta.fairbatch.measurement import Measurement
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.functional.episodes import Episodes
from lightning_fairmeta.processes import Processes

# Adapting to a batch of tasks costs one to three training steps.
_STEPS_PER_MEASUREMENT = 16
_EPISODES = 8
_BATCHES_OF_PUBLISHED_RULE = 8
_LEAST_WEIGHT = 1e-9
_NOMINAL_ROWS = 2**20
"""Episodes are drawn without end, so their cells count as large."""


@runtime_checkable
class EpisodeLoader(Protocol):
    """The training loader of an ``EpisodicDataModule``."""

    @property
    def group_names(self) -> list[Any]: ...
    @property
    def cell_shares(self) -> np.ndarray: ...
    def steer(self, weights: np.ndarray | None) -> None: ...
    def probe(self, number: int, episodes: int) -> Episodes: ...
    def __len__(self) -> int: ...


class EpisodeDriver:
    """Measures the adapted model on unsteered episodes, pooled over their tasks, and weighs the loader's cells."""

    def __init__(self, settings: Settings, loader: EpisodeLoader, module: Any, processes: Processes) -> None:
        for name in ("positive", "clean_share", "federated", "seed", "classes", "lever"):
            if getattr(settings, name) is not getattr(Settings, name):
                raise InputError(
                    f"FairBatch's {name}= is for a DataLoader. An EpisodicDataModule draws the rows and knows their "
                    "labels, so leave it out."
                )
        self.settings = settings
        self._loader = loader
        self._processes = processes
        self.group_names = list(loader.group_names)
        self.layout = CellLayout([0, 1], self.group_names, _NOMINAL_ROWS * loader.cell_shares, positive=1)
        self.layout.check(settings.criterion)
        constrained = _has_constraint(module)
        if constrained and settings.published and settings.check:
            raise InputError(
                "The model's own constraint sees the steered episodes, and under rule='published' that can widen the "
                "gap without end. Leave rule out, since the default one allows for it, or give check=False."
            )
        # The labels of all tasks together say little of the gap within each, and an episode keeps its labels.
        rule = settings.rule_for(self.layout, may_reverse=constrained, starts_ahead=False, moves_labels=False)
        self.controller = Controller(settings.of_outputs(1)[0], rule, "episodes")
        self.controllers = {"": self.controller}
        self.steps = len(loader)
        self._consumed = 0
        self._model: Model | None = None
        self._apply()

    def _apply(self) -> None:
        weights = self.layout.weights(self.controller.shares)
        self._loader.steer(np.maximum(weights, _LEAST_WEIGHT))

    def connect(self, model: Model) -> None:
        """Measure this model from now on."""
        self._model = model

    def disconnect(self) -> None:
        self._model = None

    def advance(self) -> None:
        """Count one batch as consumed, and measure if that is due."""
        epoch, position = divmod(self._consumed, self.steps)
        self._consumed += 1
        interval = self.steps if self.settings.published else min(self.steps, _STEPS_PER_MEASUREMENT)
        if (position + 1) % interval == 0:
            batches = _BATCHES_OF_PUBLISHED_RULE if self.settings.published else 1
            first = (self._consumed * self._processes.count + self._processes.rank) * batches
            scored = Scored.joined([self._score(first + number) for number in range(batches)])
            self.controller.update(scored.sums(self.layout, self.controller.settings, self._processes), epoch)
            self._apply()

    def _score(self, number: int) -> Scored:
        assert self._model is not None
        episodes = self._loader.probe(number, _EPISODES)
        targets = episodes.query.targets.numpy(force=True)
        groups = episodes.query.groups.numpy(force=True)
        mask = episodes.query.mask.numpy(force=True)
        logits = self._model.logits(episodes)
        if logits.shape != mask.shape:
            raise InputError(f"forward= gave shape {logits.shape}, but must give the query's logits, {mask.shape}.")
        return Scored(logits[mask][:, None], targets[mask].astype(int), groups[mask])

    def measure_last(self) -> dict[str, Measurement | None]:
        """Return the latest measurements, since adapting anew would cost too much."""
        return {"": self.controller.recent}

    @property
    def shares(self) -> dict[tuple[Any, Any], float]:
        return self.layout.named(self.controller.shares)

    def figures(self) -> dict[str, dict[str, float]]:
        return {"": self.controller.figures(self.shares)}

    def state_dict(self) -> dict[str, Any]:
        return self.controller.state_dict() | {"consumed": self._consumed}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.controller.load_state_dict(saved)
        self._consumed = saved["consumed"]
        self._apply()


def _has_constraint(module: Any) -> bool:
    """Say whether a meta-learner's multipliers are or can become positive."""
    settings = getattr(module, "hparams", {})
    rates = ("initial_multiplier", "inner_dual_lr", "meta_dual_lr")
    if all(name in settings for name in rates):
        return any(settings[name] > 0 for name in rates)
    if hasattr(module, "fit_correction"):
        module.fit_correction()
    return hasattr(module, "multipliers") and bool(module.multipliers.any())
