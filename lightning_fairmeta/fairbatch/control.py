"""A rule with its state, its recent measurements, and what the user is told of them."""

import re
from typing import Any

import numpy as np
import torch

from lightning_fairmeta.errors import DivergedError, InputError, WarnOnce
from lightning_fairmeta.fairbatch import measuring
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.measuring import FAVOURED, GAP_OF, LIKE_PROBABILITY, LOSS, RIGHT, ROWS
from lightning_fairmeta.fairbatch.settings import Settings

FORMAT_VERSION = 2
"""Version 1 holds the state of an adaptive rule that began at the data's shares. This one goes on from its offsets."""
_MOST_RECENT = 32
# An untrained network's few logits may all lie in [0, 1] by chance.
_ROWS_TO_SUSPECT = 2000


class Controller:
    """Turns measurements into shares. Every process holds an equal one. ``options`` are for `Settings.rule_for`."""

    def __init__(self, settings: Settings, layout: CellLayout, **options: bool) -> None:
        self.settings, self.layout = settings, layout
        self._rule = settings.rule_for(layout, **options)
        self._state = self._rule.start()
        self._recent: list[np.ndarray] = []
        self._recent_epoch = 0
        self._warn_once = WarnOnce()

    @property
    def shares(self) -> np.ndarray:
        """The share of a batch that each cell should have."""
        return self._state["shares"]

    @property
    def recent(self) -> np.ndarray | None:
        """The sums of the latest epoch's last measurements."""
        return np.sum(self._recent, axis=0) if self._recent else None

    @property
    def at_bound(self) -> bool:
        return bool(self._rule.at_bound(self._state).any())

    def update(self, sums: np.ndarray, epoch: int, steering: np.ndarray | None = None) -> None:
        """Record a measurement, and move the shares by it, or by ``steering`` where that is given."""
        if not np.isfinite(sums).all():
            # NaN is never above 0, so such rows would pass for fair decisions.
            raise DivergedError(
                "FairBatch measured logits that are not finite. Lower the learning rate, or look for NaN in the data."
            )
        earlier = self._recent[1 - _MOST_RECENT :] if epoch == self._recent_epoch else []
        self._recent, self._recent_epoch = [*earlier, sums], epoch
        self._state = self._rule.update(self._state, sums if steering is None else steering)

    def figures(self, shares: dict[tuple[Any, Any], float]) -> dict[str, float]:
        """Give the shares that are drawn, and what the latest epoch's last measurements show."""
        figures = _by_cell("share", shares)
        if (sums := self.recent) is not None:
            figures |= _by_cell("loss", self.layout.named(measuring.cell_means(sums, LOSS))) | measuring.gaps(
                sums, self.layout
            )
            figures["accuracy"] = measuring.overall_mean(sums, RIGHT, self.layout)
            if self.layout.positive is not None:
                figures["positive_rate"] = measuring.overall_mean(sums, FAVOURED, self.layout)
        return figures

    def warn(self, last: np.ndarray | None = None, finished: bool = False) -> None:
        """Say, once each, what keeps the gap from closing or makes it look closed. ``last`` are the final sums."""
        if finished and not self._recent:
            self._warn_once("The run ended before FairBatch's first update, so nothing was steered by a measurement.")
        if (sums := self.recent if last is None else last) is None:
            return
        name = GAP_OF[self.settings.criterion]
        gap, bound = measuring.gaps(sums, self.layout)[name], self._rule.at_bound(self._state)
        one_sided = len(self.layout.labels) == 2 and measuring.is_constant(sums, self.layout)
        if one_sided and sums[LIKE_PROBABILITY].sum() == sums[ROWS].sum() >= (1 if finished else _ROWS_TO_SUSPECT):
            self._warn_once(
                "Every score that FairBatch measured lies in [0, 1], so it sees one decision for all rows and no gap. "
                "If the module gives probabilities, hand over the logits with forward=.",
                topic="constant",
            )
        elif finished and measuring.is_nearly_constant(sums, self.layout):
            self._warn_once(
                "The model gave every row that FairBatch last measured, or nearly, the same decision, so its small "
                "gaps mean nothing. Train for longer, or check that forward= gives logits.",
                topic="constant",
            )
        if (direction := self._state.get("direction", 1)) != 1:
            remedy = "moves them the other way" if direction else "leaves them at the data's, having tried both ways"
            self._warn_once(
                f"The {name.replace('_', ' ')} widened as FairBatch moved the shares, since the model's own constraint "
                f"works against it. It now {remedy}. Compare with a run without FairBatch on validation tasks.",
            )
        if bound.any() and (self.settings.published or gap > self.settings.tolerance):
            self._warn_once(
                f"FairBatch has moved the shares of the (label, group) cells {self.layout.where(bound)} as far as its "
                f"rule goes, and the {name.replace('_', ' ')} on training rows is {gap:.3f}. If it stays open, train "
                "for longer, merge very small groups, or give the model features that tell the groups apart.",
                topic="bound",
            )

    def _identity(self) -> dict[str, Any]:
        return {
            "criterion": str(self.settings.criterion),
            "rule": str(self.settings.rule),
            "labels": [str(label) for label in self.layout.labels],
            "groups": [str(group) for group in self.layout.groups],
            "positive": self.layout.positive,
        }

    def state_dict(self) -> dict[str, Any]:
        return self._identity() | {
            "format_version": FORMAT_VERSION,
            "state": {name: torch.tensor(values) for name, values in self._state.items()},
            "recent": torch.tensor(np.array(self._recent)),
            "recent_epoch": self._recent_epoch,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved.get("format_version") not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"FairBatch's saved state has format version {saved.get('format_version')!r}, but this release reads "
                f"up to {FORMAT_VERSION}. Upgrade lightning-fairmeta."
            )
        for name, here in self._identity().items():
            if saved[name] != here:
                raise InputError(
                    f"FairBatch's earlier state has {name}={saved[name]!r}, but this run has {here!r}. Continue with "
                    "the same data and arguments, or load only the weights and start a new run."
                )
        self._state = self._rule.start() | {name: values.cpu().numpy() for name, values in saved["state"].items()}
        self._recent, self._recent_epoch = list(saved["recent"].cpu().numpy()), saved["recent_epoch"]


def _by_cell(name: str, named: dict[tuple[Any, Any], float]) -> dict[str, float]:
    keys = [f"{name}/{_key(label)}/{_key(group)}" for label, group in named]
    if len(set(keys)) < len(keys):
        keys = [f"{key}.{place}" for place, key in enumerate(keys)]
    return dict(zip(keys, named.values(), strict=True))


def _key(name: Any) -> str:
    """Spell a label or a group with the characters that every logger takes."""
    return "_".join(map(_key, name)) if isinstance(name, tuple) else re.sub(r"[^\w.-]", "_", str(name))
