"""The controller, from measurements to shares: a rule with its state, and the figures that are logged of them."""

import re
from typing import Any

import numpy as np
import torch

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import DivergedError, InputError
from lightning_fairmeta.fairbatch.cells import LEAST_SHOWN
from lightning_fairmeta.fairbatch.measurement import LIKE_PROBABILITY, LOSS, ROWS, Measurement
from lightning_fairmeta.fairbatch.migrations import FORMAT_VERSION
from lightning_fairmeta.fairbatch.rules import Rule
from lightning_fairmeta.fairbatch.settings import Settings

_MOST_RECENT = 32
_ROWS_TO_SUSPECT = 2000
"""An untrained network's few logits may all lie in [0, 1] by chance."""


class Controller:
    """Turns measurements into shares. Every process holds an equal one. ``source`` names what drives it."""

    def __init__(self, settings: Settings, rule: Rule, source: str) -> None:
        self.settings = settings
        self.rule = rule
        self.layout = rule.layout
        self.state = rule.start()
        self._source = source
        self._recent: list[np.ndarray] = []
        self._recent_epoch = 0

    @property
    def shares(self) -> np.ndarray:
        """The share of a batch that each cell should have."""
        return self.state["shares"]

    @property
    def recent(self) -> Measurement | None:
        """The latest epoch's last measurements together."""
        return Measurement(self.layout, np.sum(self._recent, axis=0)) if self._recent else None

    def update(self, sums: np.ndarray, epoch: int = 0, steering: np.ndarray | None = None) -> None:
        """Record the sums of a `Measurement`, and move the shares by them, or by ``steering`` where that is given."""
        if not np.isfinite(sums).all():
            # NaN is never above 0, so such rows would pass for fair decisions.
            raise DivergedError(
                "FairBatch measured logits that are not finite. Lower the learning rate, or look for NaN in the data."
            )
        earlier = self._recent[1 - _MOST_RECENT :] if epoch == self._recent_epoch else []
        self._recent = [*earlier, sums]
        self._recent_epoch = epoch
        self.state = self.rule.update(self.state, Measurement(self.layout, sums if steering is None else steering))

    def figures(self, shares: dict[tuple[Any, Any], float]) -> dict[str, float]:
        """Return the shares that are drawn, and what the latest epoch's last measurements show, but of small cells."""
        small = {cell for cell, rows in self.layout.named(self.layout.sizes).items() if rows < LEAST_SHOWN}
        figures = _by_cell("share", shares, small)
        recent = self.recent
        if recent is not None:
            figures |= _by_cell("loss", self.layout.named(recent.cell_means(LOSS)), small) | recent.figures()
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
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, here in self._identity().items():
            if not _agree(saved[name], here):
                raise InputError(
                    f"FairBatch's earlier state has {name}={saved[name]!r}, but this run has {here!r}. Continue with "
                    "the same data and arguments, or load only the weights and start a new run."
                )
        self.state = {name: values.cpu().numpy() for name, values in saved["state"].items()}
        self._recent = list(saved["recent"].cpu().numpy())
        self._recent_epoch = saved["recent_epoch"]


def _agree(saved: Any, here: Any) -> bool:
    """Say whether two entries of an identity are the same, where a list may leave names out."""
    if not isinstance(here, list):
        return saved == here
    named = [pair for pair in zip(saved, here, strict=False) if None not in pair]
    return len(saved) == len(here) and all(normalise(first) == normalise(second) for first, second in named)


def _by_cell(name: str, values: dict[tuple[Any, Any], float], hidden: set[tuple[Any, Any]]) -> dict[str, float]:
    named = {cell: value for cell, value in values.items() if cell not in hidden}
    keys = [f"{name}/{_key(label)}/{_key(group)}" for label, group in named]
    if len(set(keys)) < len(keys):
        keys = [f"{key}.{place}" for place, key in enumerate(keys)]
    return dict(zip(keys, named.values(), strict=True))


def _key(name: Any) -> str:
    """Spell a label or a group with the characters that every logger takes."""
    return "_".join(map(_key, name)) if isinstance(name, tuple) else re.sub(r"[^\w.-]", "_", str(name))
