"""The controller, from measurements to shares: a rule with its state, and the figures that are logged of them."""

import re
from typing import Any

import numpy as np
import torch

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import DivergedError, InputError
from lightning_fairmeta.fairbatch.cells import FULL_CELL, LEAST_SHOWN, CellLayout
from lightning_fairmeta.fairbatch.measurement import FIELDS, LIKE_PROBABILITY, LOSS, RIGHT, ROWS, Measurement
from lightning_fairmeta.fairbatch.migrations import FORMAT_VERSION
from lightning_fairmeta.fairbatch.rules import Rule
from lightning_fairmeta.fairbatch.settings import Settings

MEASURED_ROWS = 128
"""The least rows of a measurement."""
_MOST_RECENT = 8
"""Measurements in a logged figure. Over more, a gap that swings from side to side would cancel."""
_MEMORY = 0.95
"""The decay, for each measurement, of the sums that compare training and held-out rows."""
_Z_SCORES = (1.5, 3.0)
"""The z-scores of the generalisation error at which distrust leaves 0 and reaches 1."""
_HIDDEN_ERRORS = (0.15, 0.4)
"""The share of the errors that training rows must hide for a model to begin to memorise, and to do so fully."""
_MISLEADING = 0.5
_ROWS_TO_SUSPECT = 2000
"""An untrained network's few logits may all lie in [0, 1] by chance."""


class Controller:
    """Turns measurements into shares. Every process holds an equal one. ``source`` names what drives it.

    Training rows are many, but only held-out rows show the gap of a model that overfits. They steer in turns, and the
    more the training rows mislead, the more turns the held-out rows get.

    Attributes:
        distrust: How far the training rows mislead, from 0 to 1.
        memorising: How far the model has learned them by heart, from 0 to ``distrust``.
        held_sizes: The held-out rows of each cell, if there are any.
        held_batches: How many batches of them have been measured, so that a resumed run draws the next.
    """

    def __init__(self, settings: Settings, rule: Rule, source: str) -> None:
        self.settings = settings
        self.rule = rule
        self.state = rule.start()
        self._source = source
        self._recent: list[np.ndarray] = []
        self._recent_epoch = 0
        self.held_sizes: np.ndarray | None = None
        self.held_batches = 0
        self._compared = np.zeros((2, FIELDS, *self.layout.sizes.shape))
        self._credit = 0.5
        self.distrust = 0.0
        self.memorising = 0.0

    @property
    def layout(self) -> CellLayout:
        return self.rule.layout

    @property
    def shares(self) -> np.ndarray:
        """The share of a batch that each cell should have."""
        return self.state["shares"]

    @property
    def recent(self) -> Measurement | None:
        """The latest epoch's last measurements together."""
        return self.measurement(np.sum(self._recent, axis=0)) if self._recent else None

    def measurement(self, sums: np.ndarray) -> Measurement:
        """Return the `Measurement` of some sums, which are of held-out rows if the training rows mislead."""
        return Measurement(self.layout, sums, self.held_sizes if self.is_misled else None)

    @property
    def is_misled(self) -> bool:
        """Whether only the figures of held-out rows may be shown."""
        return self.distrust > _MISLEADING

    def trust(self) -> None:
        """Steer by training rows alone from now on, since there are too many to memorise."""
        self.held_sizes = None
        self.distrust = 0.0
        self.memorising = 0.0

    def is_held_out_turn(self, least_share: float) -> bool:
        """Say whether held-out rows steer next. They get at least a share of the turns."""
        self._credit += max(least_share, self.distrust)
        if self._credit < 1:
            return False
        self._credit -= 1
        return True

    def compare(self, training: np.ndarray | float = 0, held_out: np.ndarray | float = 0) -> None:
        """Add sums to those which show whether the training rows mislead."""
        self._compared = _MEMORY * self._compared + np.stack(np.broadcast_arrays(training, held_out))
        if self.held_sizes is not None:
            self._test_overfitting()

    def _test_overfitting(self) -> None:
        """Compare the errors on training and held-out rows over all cells. One label's also differ by the threshold."""
        training = Measurement(self.layout, self._compared[0])
        held_out = Measurement(self.layout, self._compared[1], self.held_sizes)
        weights = np.minimum(held_out.sums[ROWS], FULL_CELL) * (training.sums[ROWS] > 0)
        training_errors = np.nansum(weights * (1 - training.cell_means(RIGHT)))
        held_out_errors = np.nansum(weights * (1 - held_out.cell_means(RIGHT)))
        standard_error = np.sqrt(np.sum(weights**2 * (training.variances(RIGHT) + held_out.variances(RIGHT))))
        z_score = (held_out_errors - training_errors) / max(standard_error, 1e-12)
        hidden_share = 1 - training_errors / max(held_out_errors, 1e-12)
        self.distrust = float(np.interp(z_score, _Z_SCORES, (0, 1)))
        self.memorising = self.distrust * float(np.interp(hidden_share, _HIDDEN_ERRORS, (0, 1)))

    def update(
        self, sums: np.ndarray, epoch: int = 0, steering: np.ndarray | None = None, held_out: bool = False
    ) -> None:
        """Record the sums of a `Measurement`, and move the shares by them, or by ``steering`` where that is given."""
        if not np.isfinite(sums).all():
            # NaN is never above 0, so such rows would pass for fair decisions.
            raise DivergedError(
                "FairBatch measured logits that are not finite. Lower the learning rate, or look for NaN in the data."
            )
        if held_out or not self.is_misled:
            earlier = self._recent[1 - _MOST_RECENT :] if epoch == self._recent_epoch else []
            self._recent = [*earlier, sums]
            self._recent_epoch = epoch
        measured = Measurement(self.layout, sums if steering is None else steering)
        self.state = self.rule.update(self.state, measured, self.memorising)

    def regroup(self, places: np.ndarray) -> None:
        """Take the groups in another order, from each one's earlier place, or -1 for a new one."""
        self.state = {name: regrouped(values, places) for name, values in self.state.items()}
        self._recent = [regrouped(sums, places) for sums in self._recent]
        self._compared = regrouped(self._compared, places)

    def figures(self, shares: dict[tuple[Any, Any], float]) -> dict[str, float]:
        """Return the shares and the figures of the `recent` measurements. Small cells are left out."""
        small = {cell for cell, rows in self.layout.named(self.layout.sizes).items() if rows < LEAST_SHOWN}
        figures = _by_cell("share", shares, small)
        recent = self.recent
        if recent is not None:
            figures |= _by_cell("loss", self.layout.named(recent.cell_means(LOSS)), small)
            figures |= self.settings.figures(recent)
        if self.held_sizes is not None:
            figures["memorising"] = self.distrust
        return figures

    def check_scores(self) -> None:
        """Refuse scores that seem to be probabilities. Read as logits, they select every row and show no gap."""
        measured = self.recent
        if not self.settings.check or measured is None or len(self.layout.labels) > 2:
            return
        rows = measured.sums[ROWS].sum()
        if rows >= _ROWS_TO_SUSPECT and measured.sums[LIKE_PROBABILITY].sum() == rows and measured.is_constant():
            raise InputError(
                "Every score that FairBatch measured lies in [0, 1], so it sees one decision for all rows and no gap. "
                "If the module gives probabilities, hand over the logits with forward=. Otherwise give check=False."
            )

    def _identity(self) -> dict[str, Any]:
        """Return what a stored state must share with this run. None stands for the name of a small group."""
        sizes = zip(self.layout.groups, self.layout.sizes.sum(0), strict=True)
        return {
            "source": self._source,
            "criterion": str(self.settings.criterion),
            "rule": str(self.settings.rule),
            "labels": [str(label) for label in self.layout.labels],
            "groups": [str(group) if rows >= LEAST_SHOWN else None for group, rows in sizes],
            "positive": self.layout.positive,
        }

    def state_dict(self) -> dict[str, Any]:
        return self._identity() | {
            "format_version": FORMAT_VERSION,
            "state": {name: torch.tensor(values) for name, values in self.state.items()},
            "recent": torch.tensor(np.array(self._recent)),
            "recent_epoch": self._recent_epoch,
            "compared": torch.tensor(self._compared),
            "held_batches": self.held_batches,
            "credit": self._credit,
            "distrust": [self.distrust, self.memorising],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> np.ndarray:
        """Continue from a stored state, and return the place that each group has in it."""
        identity = self._identity()
        places = _earlier_places(saved["groups"], identity["groups"])
        for name, here in identity.items():
            is_same = places is not None if name == "groups" else _normalised(saved[name]) == _normalised(here)
            if not is_same:
                raise other_run(name, saved[name], here)
        assert places is not None
        self.state = {name: values.cpu().numpy() for name, values in saved["state"].items()}
        self._recent = list(saved["recent"].cpu().numpy())
        self._recent_epoch = saved["recent_epoch"]
        self._compared = np.zeros_like(self._compared) if saved["compared"] is None else saved["compared"].cpu().numpy()
        self.held_batches = saved["held_batches"]
        self._credit = saved["credit"]
        self.distrust, self.memorising = saved["distrust"]
        if (places != np.arange(len(places))).any():
            self.regroup(places)
        return places


def other_run(name: str, saved: Any, here: Any) -> InputError:
    """Return the error for a stored state that cannot be of this run."""
    return InputError(
        f"FairBatch's earlier state has {name}={saved!r}, but this run has {here!r}. Continue with the same data and "
        "arguments, or load only the weights and start a new run."
    )


def regrouped(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Reorder the last axis, of groups, with zeros for a place of -1."""
    return np.insert(values, values.shape[-1], 0, axis=-1)[..., places] if values.ndim else values


def _normalised(entry: Any) -> Any:
    return [normalise(name) for name in entry] if isinstance(entry, list) else entry


def _earlier_places(saved: list[Any], here: list[Any]) -> np.ndarray | None:
    """Find each group among the stored ones, or return None if they are others. Unnamed ones keep their order."""
    if len(saved) != len(here):
        return None
    named = {normalise(name): place for place, name in enumerate(saved) if name is not None}
    places = np.array([-1 if name is None else named.get(normalise(name), -1) for name in here])
    places[places < 0] = np.setdiff1d(np.arange(len(saved)), places)
    pairs = [(saved[place], name) for place, name in zip(places, here, strict=True)]
    return places if all(None in pair or normalise(pair[0]) == normalise(pair[1]) for pair in pairs) else None


def _by_cell(name: str, values: dict[tuple[Any, Any], float], hidden: set[tuple[Any, Any]]) -> dict[str, float]:
    named = {cell: value for cell, value in values.items() if cell not in hidden}
    keys = [f"{name}/{key_of(label)}/{key_of(group)}" for label, group in named]
    if len(set(keys)) < len(keys):
        keys = [f"{key}.{place}" for place, key in enumerate(keys)]
    return dict(zip(keys, named.values(), strict=True))


def key_of(name: Any) -> str:
    """Spell a label or a group with the characters that every logger takes."""
    return "_".join(map(key_of, name)) if isinstance(name, tuple) else re.sub(r"[^\w.-]", "_", str(name))
