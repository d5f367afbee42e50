"""The controller, from measurements to shares: a rule with its state, and what the user is told of them."""

import re
from typing import Any

import numpy as np
import torch

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import DivergedError, InputError, WarnOnce, in_words
from lightning_fairmeta.fairbatch.measurement import GAP_OF, LIKE_PROBABILITY, LOSS, ROWS, Measurement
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
        self._warn_once = WarnOnce()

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
        """Return the shares that are drawn, and what the latest epoch's last measurements show."""
        figures = _by_cell("share", shares)
        recent = self.recent
        if recent is not None:
            figures |= _by_cell("loss", self.layout.named(recent.cell_means(LOSS))) | recent.figures()
        return figures

    def warn(self, last: Measurement | None = None, finished: bool = False) -> None:
        """Say, once each, what keeps the gap from closing or makes it look closed, by default of `recent`."""
        if finished and not self._recent:
            self._warn_once("The run ended before FairBatch's first update, so nothing was steered by a measurement.")
        measured = last or self.recent
        if measured is None:
            return
        rows = measured.sums[ROWS].sum()
        all_like_probabilities = len(self.layout.labels) == 2 and measured.sums[LIKE_PROBABILITY].sum() == rows
        if all_like_probabilities and measured.is_constant() and (finished or rows >= _ROWS_TO_SUSPECT):
            self._warn_once(
                "Every score that FairBatch measured lies in [0, 1], so it sees one decision for all rows and no gap. "
                "If the module gives probabilities, hand over the logits with forward=.",
                topic="constant",
            )
        elif finished and measured.is_nearly_constant():
            self._warn_once(
                "The model gave every row that FairBatch last measured, or nearly, the same decision, so its small "
                "gaps mean nothing. Train for longer, or check that forward= gives logits.",
                topic="constant",
            )
        name = in_words(GAP_OF[self.settings.criterion])
        direction = self.state.get("direction", 1)
        if direction != 1:
            remedy = "moves them the other way" if direction else "leaves them at the data's, having tried both ways"
            self._warn_once(
                f"The {name} widened as FairBatch moved the shares, since the model's own constraint "
                f"works against it. It now {remedy}. Compare with a run without FairBatch on validation tasks.",
            )
        bound = self.rule.at_bound(self.state)
        if bound.any() and (self.settings.published or measured.gap(self.settings.criterion) > self.settings.tolerance):
            self._warn_once(
                f"FairBatch has moved the shares of the (label, group) cells {self.layout.where(bound)} as far as its "
                f"rule goes, and the {name} on training rows is {measured.gap(self.settings.criterion):.3f}. If it "
                "stays open, train for longer, merge very small groups, or give the model features that tell the "
                "groups apart.",
                topic="bound",
            )

    def _identity(self) -> dict[str, Any]:
        return {
            "source": self._source,
            "criterion": str(self.settings.criterion),
            "rule": str(self.settings.rule),
            "labels": [str(label) for label in self.layout.labels],
            "groups": [str(group) for group in self.layout.groups],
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
            if list(map(normalise, np.ravel(saved[name]))) != list(map(normalise, np.ravel(here))):
                raise InputError(
                    f"FairBatch's earlier state has {name}={saved[name]!r}, but this run has {here!r}. Continue with "
                    "the same data and arguments, or load only the weights and start a new run."
                )
        self.state = {name: values.cpu().numpy() for name, values in saved["state"].items()}
        self._recent = list(saved["recent"].cpu().numpy())
        self._recent_epoch = saved["recent_epoch"]


def _by_cell(name: str, named: dict[tuple[Any, Any], float]) -> dict[str, float]:
    keys = [f"{name}/{_key(label)}/{_key(group)}" for label, group in named]
    if len(set(keys)) < len(keys):
        keys = [f"{key}.{place}" for place, key in enumerate(keys)]
    return dict(zip(keys, named.values(), strict=True))


def _key(name: Any) -> str:
    """Spell a label or a group with the characters that every logger takes."""
    return "_".join(map(_key, name)) if isinstance(name, tuple) else re.sub(r"[^\w.-]", "_", str(name))
